//! Updates of the lock that hold a package back.

use super::project_of;
use crate::step_pins::pins;
use crate::support::packages::Site;

#[test]
fn an_update_takes_what_stays_green_and_names_the_rest() {
    let site = Site::start();
    site.release(&["a 1 2019", "bad 1 2019", "plugin 1 2019"]);
    let project = project_of("a bad plugin", "bad.VERSION == '1'");
    let host = site.option();
    project.build(&host).code(0);
    site.release(&[
        "a 2 2020 wanted",
        "wanted 1 2020",
        "bad 2 2020 extra",
        "extra 1 2020",
        "plugin 2 2020 bad>=2",
    ]);

    let command = format!("lock --update a bad plugin --keep-green --json {host}");
    let result = project.repro(&command).code(0).json();
    assert_eq!(pins(&project), "a 2, bad 1, plugin 1, wanted 1");
    let held = result["held"].as_array().unwrap();
    assert_eq!(Vec::from_iter(held.iter().map(|one| one["name"].as_str().unwrap())), ["bad", "plugin"]);
    project.repro(&format!("logs {}", held[0]["run"].as_str().unwrap())).says("AssertionError");
    project.build(&format!("--locked {host}")).code(0);
    project.repro(&format!("lock --check {host}")).code(0);

    let lock = project.read("repro.lock");
    project.write("test.py", "assert False").repro(&command).code(2).says("is red before any update");
    assert_eq!(project.read("repro.lock"), lock);
    project.write("test.py", "").repro(&command).code(0);
    assert_eq!(pins(&project), "a 2, bad 2, extra 1, plugin 2, wanted 1");
}

#[test]
fn a_layer_that_cells_share_keeps_what_either_needs() {
    let site = Site::start();
    site.add_conda("own", &["a 1 2019", "b 1 2019", "c 1 2019"]);
    let project = crate::support::Project::with_job(
        "strategy: {matrix: {tool: [a, c]}}\nsteps:\n- run: ${{ matrix.tool }} | grep 1",
    );
    project.declare(&format!("conda = ['a', 'b', 'c']\nchannels = ['{}/own']", site.url));
    project.repro("lock").code(0);
    site.add_conda("own", &["a 2 2020", "b 2 2020", "c 2 2020"]);
    let update = project.repro("lock --update a b c --keep-green -j 2").code(0).says("b 1 → 2");
    update.says("Held back: a 1 → 2, with which ci/test/a fails in run").says("Held back: c 1 → 2");
    project.repro("lock --check").code(0);
    project.repro("build --all --locked").code(0);
}

#[test]
fn a_range_holds_a_package_back_by_hand() {
    let site = Site::start();
    site.release(&[
        "lib 1.0 2019",
        "lib 1.5 2020",
        "lib 1.9 2020 yanked",
        "lib 2.0 2021",
        "app 1 2019 lib",
        "app 2 2021 lib>=2",
    ]);
    let project = project_of("app", "app.VERSION == '1'");
    let lock = |arguments: &str| project.repro(&format!("lock {} {arguments}", site.option()));
    lock("").code(0);
    assert_eq!(pins(&project), "app 2, lib 2.0");
    lock("--update 'Lib<2'").code(0);
    // pip had to fetch the newer `app` to learn that it does not fit.
    assert_eq!(pins(&project), "app 1, app 2, lib 1.5");
    project.build(&format!("--locked {}", site.option())).code(0);
    lock("--update 'lib<<2'").code(2).says("is no range of versions");
    lock("--update 'absent<2'").code(2).says("has no package `absent`");
    lock("--keep-green").code(2);
    lock("--update -j 2").code(2);
}
