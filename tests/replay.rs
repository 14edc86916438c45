//! `replay`, `shell RUN`, `resume` and `diff`.

use std::path::Path;

use crate::support::packages::Site;
use crate::support::{Project, Run};

fn failing() -> Project {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - name: Prepare
          id: prepare
          run: |
            sudo rm /usr/bin/jq; sudo rm -r /usr/share/doc; sudo mkdir /usr/share/doc; echo kept > /tmp/note
            echo PASSED=on >> $GITHUB_ENV; echo word=hello >> $GITHUB_OUTPUT; echo $PWD/bin >> $GITHUB_PATH
        - {uses: lukka/get-cmake@v4}
        - {name: Build, run: mkdir -p out; make -s -f rules}
        - name: Test
          working-directory: out
          env: {OWN: "${{ steps.prepare.outputs.word }}"}
          run: touch begun; echo "> $(cat answer) $OWN $PASSED"; grep -q right answer
        - {uses: actions/cache/save@v4, with: {path: out, key: k}}
        - run: echo "> after $(ls | xargs)""#,
    );
    project
        .write("rules", "out/answer: source\n\tcp source out/answer\n")
        .write("source", "wrong")
        .write("old", "")
        .commit("files");
    project
}

#[test]
fn a_shell_opens_where_the_step_failed_or_before_any_step() {
    let project = failing();
    let run = project.build("--json").code(1).run();
    std::fs::remove_dir_all(project.root.join(".git")).unwrap();
    let look = "echo $OWN $PASSED ${PWD##*/} $(ls) $(cat /tmp/note) $(ls /usr/share/doc) $(command -v jq) $(command -v cmake | grep -c _temp)";
    assert_eq!(
        project.repro(&format!("shell {run} -- bash -c '{look}'")).code(0).stdout,
        "hello on out answer begun kept 1\n"
    );
    project.repro(&format!("shell {run} -- repro-step")).code(1).marks(&["wrong hello on"]);
    project.repro(&format!("shell {run} -- sh -c 'echo right > answer; repro-step'")).code(0);
    assert_eq!(project.repro(&format!("shell {run} --before Test -- ls")).code(0).stdout, "answer\n");
    project
        .repro(&format!(
            "shell {run} --before Prepare -- sh -c 'jq --version && git diff-index --quiet HEAD'"
        ))
        .code(0);
    project.repro(&format!("shell {run} --before Absent")).code(2).says("no step has");
}

#[test]
fn resume_asks_again_for_what_failed_to_arrive() {
    let project = Project::with_steps("- run: curl -fsS https://site.test/word");
    let site = Site::start();
    site.write("word", "> arrived\n");
    project.build("--add-host site.test=127.0.0.1:9").code(1).says("502");
    project.repro("replay last").code(1).says("502");
    project.repro(&format!("resume last {}", site.option())).code(0).marks(&["arrived"]);
}

#[test]
fn resume_takes_the_edits_and_saves_no_cache() {
    let project = failing();
    let red = project.build("--json").code(1).run();
    std::fs::remove_file(project.root.join("old")).unwrap();
    project.write("source", "right").write("new", "");
    let stale = project.repro(&format!("resume {red}")).code(1).marks(&["wrong hello on"]);
    stale.says("have not seen your edits to old, new, source").never_says("==> Prepare");
    let expected = ["right hello on", "after new out rules source"];
    let resumed =
        project.repro("resume last --from Build --json").code(0).marks(&expected).says("Cache not saved");
    assert!(resumed.json()["cells"][0]["repeats"]["resume"].is_string());
    project.repro("replay last").code(0).marks(&expected).says("The outcome matched");
    project.repro("resume last").code(2).says("has no failed step");
    project.repro(&format!("resume {red} --from 7")).code(2).says("cannot resume from a later one");
    project.repro(&format!("resume {red} --from 1")).code(1).says("jq");
    assert_eq!(project.repro("cache list --json").stdout.trim(), "[]");
}

#[test]
fn a_replay_takes_caches_artifacts_needs_and_origin_from_the_record() {
    let project = Project::new(&crate::support::indented(
        r#"
        on: push
        jobs:
          make:
            runs-on: ubuntu-latest
            outputs: {list: '["a"]'}
            steps:
              - run: echo made > made; echo cached > cached
              - {uses: actions/upload-artifact@v4, with: {path: made}}
              - {uses: actions/cache/save@v4, with: {path: cached, key: k}}
          test:
            needs: make
            runs-on: ubuntu-latest
            strategy: {matrix: {letter: "${{ fromJSON(needs.make.outputs.list) }}"}}
            steps:
              - uses: actions/checkout@v4
              - {uses: actions/download-artifact@v4, with: {name: artifact}}
              - {uses: actions/cache@v4, id: cache, with: {path: cached, key: k}}
              - {name: Left out, run: exit 1}
              - run: |
                  git fetch -q origin side; date +%N > time
                  echo ">" $(cat made cached) ${{ steps.cache.outputs.cache-hit }} ${{ matrix.letter }} ${{ vars.V }} $(git log -1 --format=%s FETCH_HEAD)
              - {uses: actions/upload-artifact@v4, with: {name: same, path: made}}
              - {uses: actions/upload-artifact@v4, with: {name: varying, path: time}}"#,
        0,
    ));
    project.git("checkout -qb side");
    project.commit("aside");
    project.git("update-ref refs/remotes/origin/side side");
    project.git("checkout -q main");
    let expected = ["made cached true a v aside"];
    project.build("--var V=v --skip 'Left out'").code(0).marks(&expected);
    project.repro("cache rm k").code(0);
    project.git("branch -D side");
    project.git("update-ref -d refs/remotes/origin/side");
    let replay = project
        .repro("replay last --json")
        .code(0)
        .marks(&expected)
        .says("artifact digests differ")
        .json()["replay"]
        .take();
    assert_eq!(
        [&replay["steps"], &replay["artifacts"]],
        [&serde_json::json!([]), &serde_json::json!(["varying"])]
    );
}

#[test]
fn a_replay_says_when_the_outcome_differs_and_diff_shows_variables() {
    let project = Project::with_script("test -n '${{ secrets.KEY }}${{ vars.FORCE }}'");
    let green = project.build("--secret KEY=hunter22 --json").code(0).run();
    let replayed =
        project.repro("replay last").code(1).says("the secret KEY is empty").says("The outcome differs");
    replayed.says("success → exit code 1");
    project.repro(&format!("replay {green} --secret KEY=hunter22")).code(0).says("The outcome matched");
    project.write("file", "").build("--var FORCE=1 --ref topic").code(0);
    let differences = project
        .repro(&format!("diff {green} last"))
        .code(0)
        .says("file was added")
        .says("vars.FORCE (none) → 1");
    differences.says("secrets.KEY given → (none)").says("refs/heads/main → refs/heads/topic");
    project.repro("diff last last").code(0).says("do not differ");
}

/// Runs each command of the page. One that is marked `# fails` must exit 1, or in a shell as ctest does.
#[test]
fn the_walk_through_works() {
    let page =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reproduce.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let project = Project::from_example("cmake");
    let commands = blocks.flat_map(str::lines).collect::<Vec<_>>();
    assert!(commands.len() > 6);
    project.commit("example");
    for command in commands {
        let script = format!("repro() {{ $REPRO \"$@\"; }}\n{command}");
        let failure = if command.starts_with("repro shell") { 8 } else { 1 };
        project.script("bash -ec", &script).finish().code(i32::from(command.contains("# fails")) * failure);
    }
}

#[test]
fn resume_lays_edits_on_the_checkout_of_the_runs_own_commit() {
    let project = Project::with_steps(
        r#"
        - {uses: actions/checkout@v4, with: {ref: main, path: base}}
        - {uses: actions/checkout@v4, with: {path: own}}
        - run: echo ">" $(cat base/file own/file); grep -q mended own/file"#,
    );
    project.write("file", "old\n").commit("old");
    project.git("checkout -qb topic");
    project.write("file", "new\n").commit("new");
    let red =
        project.repro("-C . build --cell test --add-host a.test=127.0.0.1:9").code(1).marks(&["old new"]);
    let next = red.stdout.lines().find_map(|line| line.trim().strip_prefix("repro resume ")).unwrap();
    assert!(next.contains("-C . --add-host"), "{next}");
    project.write("file", "mended\n").repro(&format!("resume {next}")).code(0).marks(&["old mended"]);
}
