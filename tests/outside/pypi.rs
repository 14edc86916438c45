//! The index from which a layer's Python packages come.

use std::process::Command;

use super::SHORT_PATIENCE;
use crate::support::flaky::{Fault, Flaky};
use crate::support::packages::Site;
use crate::support::{Project, Run};

/// Calls `check` with the build of a project that declares a package of its own index, and with the front of that index.
fn with_index(check: impl FnOnce(&dyn Fn() -> Command, &Flaky)) {
    let site = Site::start();
    site.release(&["alpha 1.0 2024"]);
    let front = Flaky::before(&site.url);
    let project = Project::with_steps(r#"- run: python -c 'import alpha; print(">", alpha.VERSION)'"#);
    project.declare("python = '3.12'\npip = ['alpha']");
    let build = || {
        let mut command = project.command("build --cell test");
        command.env("PIP_INDEX_URL", format!("{}/simple", front.url));
        command
    };
    check(&build, &front);
    front.assert_spent();
}

#[test]
fn a_layer_names_a_fault_of_its_index_that_lasts_and_gets_through_those_that_pass() {
    with_index(|build, front| {
        front.spoil("/alpha/", &[Fault::Unavailable; 40]);
        build().env("REPRO_PATIENCE", "1s").finish().code(3).says("from the Python index").says("status 503");
        front.spoil("/alpha/", &[]).spoil(".whl", &[Fault::Lose; 40]);
        build().finish().code(3).says("404");

        // These are more than uv gets through by itself.
        let faults = [Fault::Limit(0), Fault::Cut, Fault::Unavailable, Fault::Unavailable, Fault::Limit(0)];
        front.spoil(".whl", &[Fault::Redirect, Fault::Cut, Fault::Limit(1)]).spoil("/alpha/", &faults);
        build().finish().code(0).marks(&["1.0"]);
    });
}

#[test]
#[ignore = "waits for a silent server"]
fn a_layer_is_built_from_an_index_that_stalls() {
    with_index(|build, front| {
        front.spoil("/alpha/", &[Fault::Stall]).spoil(".whl", &[Fault::Stall]);
        build().envs([SHORT_PATIENCE]).finish().code(0).marks(&["1.0"]);
    });
}
