//! Searches among commits.

use super::{bisect, culprits, project_of};
use crate::step_pins::PIP;
use crate::support::packages::Site;
use crate::support::{Project, WORKFLOW};

#[test]
fn commits_are_bisected_with_the_pins_held_and_a_changed_source_can_be_innocent() {
    let site = Site::start();
    site.release(&["lib 1 2019"]);
    let project = project_of("lib", "lib.VERSION == '1' and not __import__('os').path.exists('bug')");
    let build =
        |options: &str, code| project.build(&format!("--json {} {options}", site.option())).code(code).run();
    let green = build("", 0);
    // No commit has a lock, so without the green run's pins each would get the new release, and fail.
    std::fs::remove_file(project.root.join("repro.lock")).unwrap();
    site.release(&["lib 2 2020"]);
    let good = project.write("notes", "one").commit("harmless");
    let red_by_package = build("--rev HEAD", 1);
    let bad = project.write("bug", "").commit("harmful");
    project.write("notes", "two").commit("later");
    let red_by_both = build("--rev HEAD", 1);

    let found = bisect(&project, &site, &format!("{green} {red_by_package}"));
    assert_eq!((culprits(&found), &found["cause"]), (vec!["pypi lib 1 2".into()], &"environment".into()));
    let found = bisect(&project, &site, &format!("{green} {red_by_both}"));
    assert_eq!(
        (culprits(&found), &found["cause"]),
        (vec![format!("commit harmful {good} {bad}")], &"source".into())
    );
    assert_eq!(project.git("status --porcelain --ignored"), "");
}

#[test]
fn an_artifact_of_a_needed_job_is_not_blamed_on_a_package() {
    let site = Site::start();
    site.release(&["lib 1 2019"]);
    site.write("built.txt", &format!("good {}", site.url));
    let project = Project::with_jobs(&format!(
        "make:
  LINUX
  steps: [run: curl -fsSO https://site.test/built.txt, {{uses: actions/upload-artifact@v4, with: {{path: built.txt}}}}]
test:
  LINUX
  needs: make
  steps: [run: {PIP} lib, uses: actions/download-artifact@v4, run: grep -r good .]"
    ));
    let build = |code| {
        project.build(&format!("--json {}", site.option())).code(code).json()["cells"][1]["run"].take()
    };
    let green = build(0);
    site.release(&["lib 2 2020"]);
    site.write("built.txt", "bad");
    project.repro(&format!("lock {} --update lib https://site.test/built.txt", site.option())).code(0);
    let search = project.repro(&format!("bisect {green} {} {}", build(1), site.option()));
    search.code(1).says("the source is at fault").says("artifacts");
}

#[test]
fn a_merged_branch_is_entered_and_broken_commits_are_passed_over() {
    let project = Project::with_script("test ! -e bug");
    let green = project.build("--json").code(0).run();
    let workflow = project.read(WORKFLOW);
    project.git("checkout -qb topic");
    project.write(WORKFLOW, "jobs: [").commit("broken");
    let good = project.write(WORKFLOW, workflow).commit("mended");
    let bad = project.write("bug", "").commit("harmful");
    project.write("a", "").commit("later");
    project.git("checkout -q main");
    project.write("b", "").commit("beside");
    project.git("merge -q --no-ff -m merge topic");
    project.write("c", "").commit("after");
    let red = project.build("--json").code(1).run();
    let found = project.repro(&format!("bisect {green} {red} -j 3 --json")).code(0).says("untestable").json();
    assert_eq!(culprits(&found), [format!("commit harmful {good} {bad}")]);
    assert_eq!(found["culprits"][0]["author"], "Test");

    project.git("rm -q bug");
    project.commit("mend");
    let green = project.build("--json").code(0).run();
    project.commit("nothing");
    let edited = project.write("bug", "").build("--json").code(1).run();
    project.repro(&format!("bisect {green} {edited}")).code(1).says("the red run's uncommitted edits are");
}
