//! Searches among the packages of PyPI.

use rustix::process::Signal;

use super::{bisect, culprits, green_then_red, project_of, proof};
use crate::step_pins::PIP;
use crate::support::packages::Site;
use crate::support::{Project, Run};

#[test]
fn one_culprit_among_64_takes_at_most_ten_runs_and_leaves_the_project_alone() {
    let site = Site::start();
    let names: Vec<String> = (0..64).map(|number| format!("p{number:02}")).collect();
    let release = |end: &str| site.release(&Vec::from_iter(names.iter().map(|name| format!("{name} {end}"))));
    release("1.0 2020");
    let project = project_of(&names.join(" "), "eval('p%d.VERSION' % 41) == '1.0'");
    let runs = green_then_red(&project, &site.option(), || release("2.0 2021"));
    let state = || (project.read("repro.lock"), project.git("status --porcelain --ignored"));
    let before = state();

    let found = bisect(&project, &site, &runs.replace(&runs[9..], "last"));
    assert_eq!(culprits(&found), ["pypi p41 1.0 2.0"]);
    assert_eq!(found["culprits"][0]["released"], "2021-06-01");
    assert_eq!(found["culprits"][0]["pin"], "p41<2.0");
    assert_eq!(proof(&project, &found), ["p41 1.0 2.0"]);
    let listed = project.repro("runs --json").json();
    assert_eq!(listed.as_array().unwrap().len() - 2, found["runs"]);
    assert!(found["runs"].as_u64().unwrap() <= 10, "{found}");
    assert_eq!(listed[0]["deviations"], serde_json::json!(["trial"]));
    assert_eq!(state(), before);
    assert_eq!(project.repro("show --json last").run(), runs[9..]);
    project.repro(&format!("replay {}", found["red"].as_str().unwrap())).code(1).says("The outcome matched");
    // The runs in between had the other packages in place before their step.
    project
        .repro(&format!("logs {}", listed[2]["run"].as_str().unwrap()))
        .says("64 of its packages are taken");
}

#[test]
fn the_walk_names_the_first_bad_release_and_goes_on_after_an_interrupt() {
    let site = Site::start();
    site.release(&["lib 1.0 2018", "other 1.0 2018"]);
    let project = project_of("lib other", "lib.VERSION < '1.4'");
    let runs = green_then_red(&project, &site.option(), || {
        site.release(&[
            "lib 1.1 2019",
            "lib 1.2 2019",
            "lib 1.3 2019 absent",
            "lib 1.4rc1 2020",
            "lib 1.4 2020 yanked",
        ]);
        site.release(&["lib 1.5 2021", "lib 1.6 2021", "other 2.0 2021"]);
    });
    let command = format!("bisect {runs} {}", site.option());
    let stopped = project.command(&command).start();
    stopped.wait_for("Searching among 2 changes").signal(Signal::INT);
    stopped.finish().code(130).says("the same command goes on from here");

    let text =
        project.repro(&format!("{command} -j 2")).code(0).says("earlier").says("The culprit is lib 1.4");
    text.says("2020-06-01").says("1.3, so the first bad one may be").says("repro lock --update 'lib<1.3'");
    let [green, red] = [&runs[..8], &runs[9..]];
    project.repro(&format!("bisect {red} {green}")).code(2).says("is not green");
    project.repro(&format!("bisect {green} {green}")).code(2).says("is not red");
}

#[test]
fn packages_that_fail_only_together_are_both_named() {
    let site = Site::start();
    site.release(&["a 1 2019", "b 1 2019", "c 1 2019"]);
    let project = project_of("a b c", "a.VERSION < '3' or c.VERSION < '2'");
    let runs = green_then_red(&project, &site.option(), || {
        site.release(&["a 2 2020", "a 3 2020", "b 2 2020", "c 2 2020"])
    });
    let found = bisect(&project, &site, &runs);
    assert_eq!(culprits(&found), ["pypi a 2 3", "pypi c 1 2"]);
    assert_eq!(proof(&project, &found), ["a 2 3", "c 1 2"]);
}

#[test]
fn packages_that_must_move_together_do_even_if_one_step_installs_and_tests() {
    let site = Site::start();
    site.release(&["app 1 2019 core==1", "core 1 2019", "b 1 2019"]);
    let project =
        Project::with_script(&format!("{PIP} app b\npython -c 'import app; assert app.VERSION < \"3\"'"));
    let runs = green_then_red(&project, &site.option(), || {
        site.release(&[2, 3, 4].map(|version| format!("app {version} 2020 core=={version}")));
        site.release(&["core 2 2020", "core 3 2020", "core 4 2020", "b 2 2020"]);
    });
    let found = bisect(&project, &site, &runs);
    assert_eq!(culprits(&found), ["pypi app 2 3", "pypi core 2 3"]);
    assert_eq!(proof(&project, &found), ["app 2 3", "core 2 3"]);
}

#[test]
fn a_day_stands_for_the_green_run_and_a_command_for_the_test() {
    let site = Site::start();
    site.release(&["lib 1 2019", "lib 2 2021", "other 1 2019", "other 2 2021"]);
    let project = project_of("lib other", "lib.VERSION == '1'").on("ubuntu-26.04");
    project.commit("label");
    let command = "-- python -c 'import other; assert other.VERSION == \"1\"'";
    let found = bisect(&project, &site, &format!("--cell test --since 2020-01-01 {command}"));
    assert_eq!(culprits(&found), ["pypi other 1 2"]);
    assert!(!project.root.join("repro.lock").exists());
    project.repro(&format!("replay {}", found["red"].as_str().unwrap())).code(1).says("The outcome matched");
    let late = format!("bisect --cell test --since 2022-01-01 {}", site.option());
    project.repro(&late).code(1).says("is not green as of 2022-01-01 either");
}

#[test]
fn a_command_finds_a_new_failure_in_a_cell_that_was_never_green() {
    let site = Site::start();
    site.release(&["lib 1 2019", "lib 2 2021", "other 1 2019", "other 2 2021"]);
    let project = project_of("lib other", "False").on("ubuntu-26.04");
    project.commit("label");
    let run_as_of = |day| project.build(&format!("--json --as-of {day} {}", site.option())).code(1).run();
    let runs = format!("{} {}", run_as_of("2020-01-01"), run_as_of("2022-01-01"));
    project.repro(&format!("bisect {runs}")).code(2).says("add `-- COMMAND`");
    let failing = format!("bisect {runs} {} -- false", site.option());
    project.repro(&failing).code(1).says("It must pass for the green run");

    let command = "-- python -c 'import other; assert other.VERSION == \"1\"'";
    for ends in [&runs, "--cell test --since 2020-01-01"] {
        assert_eq!(culprits(&bisect(&project, &site, &format!("{ends} {command}"))), ["pypi other 1 2"]);
    }
}

#[test]
fn a_flaky_end_is_no_culprit_until_it_is_repeated() {
    let site = Site::start();
    site.release(&["lib 1 2019", "other 1 2019"]);
    // The server fails a run of the new release only at each third request.
    let count = std::sync::atomic::AtomicUsize::new(0);
    let dice = crate::support::server::Server::start(move |request| {
        let is_due = count.fetch_add(1, std::sync::atomic::Ordering::SeqCst).is_multiple_of(3);
        request.respond(tiny_http::Response::empty(if is_due { 404 } else { 204 })).ok();
    });
    let project = project_of(
        "lib other",
        "lib.VERSION == '1' or __import__('os').system('curl -fsI http://dice.test/') == 0",
    );
    let options = dice.named("dice.test");
    let runs = green_then_red(&project, &format!("{} {options}", site.option()), || {
        site.release(&["lib 2 2020", "other 2 2020"])
    });
    let once = project.repro(&format!("bisect --json {runs} {options} {}", site.option())).code(1);
    assert!(culprits(&once.says("does not repeat").says("--repeat").json()).is_empty());
    assert_eq!(culprits(&bisect(&project, &site, &format!("{runs} {options} --repeat 3"))), ["pypi lib 1 2"]);
}
