//! The git server from which actions come.

use super::SHORT_PATIENCE;
use crate::support::flaky::{Fault, Flaky};
use crate::support::images::has;
use crate::support::server::publisher;
use crate::support::{Project, Run};

/// Calls `check` with a project that uses an action, and the front of that action's server.
fn with_action(check: impl FnOnce(&Project, &Flaky)) {
    if !has("busybox") {
        return;
    }
    let mut project =
        Project::with_job("container: box\nsteps: [uses: team/tools@main]").with_own_store().boxed();
    let (tools, server) = publisher(&mut project);
    tools
        .write("action.yml", "runs: {using: composite, steps: [{shell: sh, run: echo '> ran'}]}")
        .commit("first");
    let front = Flaky::before(&server.url);
    project.actions_server.clone_from(&front.url);
    check(&project, &front);
    front.assert_spent();
}

#[test]
fn an_action_is_fetched_through_limits_and_cuts_and_a_lost_one_is_named() {
    with_action(|project, front| {
        front.spoil("/info/refs", &[Fault::Lose]);
        project.build("").code(3).says("team/tools").says("not found");
        front.spoil("/info/refs", &[Fault::Limit(3600)]);
        project.build("").code(3).says("asks to be left alone for 3600 s");
        front.spoil("/info/refs", &[Fault::Limit(2), Fault::Cut, Fault::Redirect]);
        front.spoil("/git-upload-pack", &[Fault::Unavailable]);
        project.build("").code(0).says("Trying again in 2 s").marks(&["ran"]);
    });
}

#[test]
#[ignore = "waits for a silent server"]
fn an_action_is_fetched_from_a_server_that_stalls() {
    with_action(|project, front| {
        front.spoil("/git-upload-pack", &[Fault::Stall]);
        project.command("build --cell test").envs([SHORT_PATIENCE]).finish().code(0).marks(&["ran"]);
    });
}
