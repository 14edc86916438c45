//! `repro bisect`, and the updates of the lock that keep cells green.

mod faults;
mod kinds;
mod packages;
mod source;
mod updates;

use serde_json::Value;

use crate::step_pins::PIP;
use crate::support::Project;
use crate::support::packages::Site;

/// Creates a project that installs these packages in one step, and asserts a Python expression of them in the next.
fn project_of(packages: &str, assertion: &str) -> Project {
    let project = Project::with_steps(&format!(
        "- uses: actions/checkout@v4\n- {{name: Install, run: {PIP} {packages}}}\n- {{name: Test, run: python test.py}}"
    ));
    project
        .write("test.py", format!("import {}\nassert {assertion}\n", packages.replace(' ', ", ")))
        .commit("test");
    project
}

/// Builds the cell, calls `publish`, and builds it again with the newest releases. Returns `GREEN RED`.
fn green_then_red(project: &Project, options: &str, publish: impl FnOnce()) -> String {
    let green = project.build(&format!("--json {options}")).code(0).run();
    publish();
    let red = project.build(&format!("--json --event schedule --force {options}")).code(1).run();
    format!("{green} {red}")
}

fn bisect(project: &Project, site: &Site, arguments: &str) -> Value {
    project.repro(&format!("bisect --json {} {arguments}", site.option())).code(0).json()
}

/// Lists each culprit as `KIND NAME LAST_GOOD FIRST_BAD`.
fn culprits(found: &Value) -> Vec<String> {
    let line = |culprit: &Value| {
        ["kind", "name", "last_good", "first_bad"]
            .map(|field| culprit[field].as_str().unwrap_or("-"))
            .join(" ")
    };
    let mut lines: Vec<String> = found["culprits"].as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}

/// Lists the packages in which the two runs of the proof differ, as `NAME BEFORE AFTER`.
fn proof(project: &Project, found: &Value) -> Vec<String> {
    let [green, red] = ["green", "red"].map(|end| found[end].as_str().unwrap());
    let differences =
        project.repro(&format!("diff --json {green} {red}")).code(0).json()["differences"].take();
    let line =
        |one: &Value| ["name", "before", "after"].map(|field| one[field].as_str().unwrap_or("-")).join(" ");
    let mut lines: Vec<String> = differences.as_array().unwrap().iter().map(line).collect();
    lines.sort();
    lines
}
