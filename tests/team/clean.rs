//! Only clean runs speak for a commit.

use serde_json::{Value, json};

use crate::support::Project;
use crate::support::team::Team;

/// Returns each cell's `clean` field and the names of its deviations.
fn verdicts(document: &Value) -> Vec<String> {
    let verdict = |cell: &Value| format!("{} {}", cell["clean"], cell["deviations"]).replace('"', "");
    document["cells"].as_array().unwrap().iter().map(verdict).collect()
}

#[test]
fn a_green_run_with_edits_or_skipped_steps_leaves_its_commit_red() {
    let team = Team::start(None, "");
    let project = Project::with_steps("- uses: actions/checkout@v4\n- {id: check, run: grep -q good state}");
    let project = project.on_small_base();
    let push = |options: &str| team.run(&project, 0, &format!("build --cell test --push --json {options}"));
    project.write("state", "good").commit("green");
    let green = push("").code(0);
    assert_eq!(verdicts(&green.json()), ["true []"]);
    project.write("state", "bad").commit("red");
    let red = push("").code(1).run();

    assert_eq!(verdicts(&push("--skip check").code(0).json()), ["false [skip]"]);
    project.write("state", "good again");
    let edited = push("").code(0).says("does not speak for its commit: it had uncommitted edits");
    assert_eq!(verdicts(&edited.json()), ["false [edits]"]);
    let local = |arguments: String| verdicts(&project.repro(&format!("{arguments} --json")).json());
    assert_eq!(local(format!("resume {red}")), ["false [resumed]"]);
    assert_eq!(local(format!("replay {}", edited.run())), ["false [edits]"]);
    assert_eq!(local(format!("replay {}", green.run())), ["true []"]);
    assert_eq!(local(format!("show {}", edited.run())), ["false [edits]"]);
    project.git("checkout state");
    assert_eq!(local("build --cell test --as-of 2020-01-01".into()), ["false [as-of]"]);

    let get = |path: &str| team.request(&format!("GET {path}")).bearer_auth(&team.admin).send().unwrap();
    let page = get("/projects/KEY").text().unwrap();
    let (commits, apart) = page.split_once("id=\"commits\"").unwrap().1.split_once("id=\"apart\"").unwrap();
    assert_eq!(["1 passed", "1 failed"].map(|words| commits.matches(words).count()), [1, 1]);
    assert_eq!(apart.matches("not clean").count(), 2);
    let listed: Vec<Value> = serde_json::from_str(&get("~/runs").text().unwrap()).unwrap();
    assert_eq!(
        json!(Vec::from_iter(listed.iter().map(|run| &run["clean"]))),
        json!([false, false, true, true])
    );
    let again = push("").code(1).says(&format!("Since the last green run (repro diff {}", green.run()));
    let page_of =
        |run: Value| get(run["cells"][0]["url"].as_str().unwrap().strip_prefix(&team.url(0)).unwrap());
    assert!(page_of(again.json()).text().unwrap().contains(&format!("/runs/{}-", green.run())));
    assert!(page_of(edited.json()).text().unwrap().contains("does not speak for its commit"));
}

#[test]
fn what_an_unclean_run_hands_on_is_not_clean_either() {
    let project = Project::with_jobs(
        "
        make:
          LINUX
          steps:
            - {id: patch, run: 'true'}
            - {run: echo made > out}
            - {uses: actions/upload-artifact@v4, with: {name: out, path: out}}
            - {uses: actions/cache/save@v4, with: {key: out, path: out}}
        after: {LINUX, needs: make, steps: [run: 'true']}
        beside: {LINUX, steps: [{uses: actions/download-artifact@v4, with: {name: out}}]}
        cached: {LINUX, steps: [{uses: actions/cache/restore@v4, with: {key: out, path: out}}]}
        never: {LINUX, if: false, steps: [run: 'true']}",
    );
    let project = project.on_small_base();
    let build = |options: &str| verdicts(&project.repro(&format!("build --json {options}")).code(0).json());
    let tainted = ["false [skip]", "false [needs]", "false [artifact]", "false [cache]", "false null"];
    assert_eq!(build("--all --skip patch"), tainted);
    project.repro("cache rm out").code(0);
    assert_eq!(build("--all")[..4], ["true []"; 4]);
    assert_eq!(build("--cell after --no-needs"), ["false [needs]"]);
    assert_eq!(build("--cell never --force"), ["false [forced]"]);
    assert_eq!(build("--cell make --force"), ["true []"]);
}

#[test]
fn a_shallow_clone_still_names_its_commits_parent() {
    let project = Project::with_steps("- run: 'true'").on_small_base();
    let parent = project.git("rev-parse HEAD");
    project.commit("'Mend it'");
    let clone = Project::empty();
    clone.git(&format!("pull -q --depth 1 file://{} main", project.root.display()));
    let commit_of = |project: &Project| {
        let run = project.build("--json").code(0).run();
        let store = repro_cache::Store::open(&project.home).unwrap();
        let mut found =
            store.runs(repro_cache::RunQuery { project: None, id_prefix: &run, limit: 1 }).unwrap();
        found.remove(0).commit.unwrap()
    };
    assert_eq!(commit_of(&project).ancestors, Vec::from_iter(project.git("rev-list HEAD~").lines()));
    let shallow = commit_of(&clone);
    assert_eq!([shallow.subject, shallow.author, shallow.ancestors.join(" ")], ["Mend it", "Test", &parent]);
}
