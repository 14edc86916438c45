//! Drivers that really run, under act.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::act::{ACTIONS, Act, Log, ORIGIN};
use crate::support::images::has;
use crate::support::issuer::Issuer;
use crate::support::packages::Site;
use crate::support::team::{Team, machine};
use crate::support::{Project, Run, WORKFLOW, indented};

const GRAPH: &str = r#"
    name: CI
    on: [push, pull_request]
    jobs:
      plan:
        runs-on: ubuntu-latest
        outputs: {words: "${{ steps.plan.outputs.words }}"}
        steps:
        - uses: actions/checkout@v4
        - id: plan
          run: echo "words=$(cat words.json)" >> "$GITHUB_OUTPUT"; echo "> ${{ github.event_name }} ${{ github.ref }} ${{ github.repository }}"
        - {uses: actions/upload-artifact@v4, with: {name: words, path: words.json}}
      test:
        runs-on: ubuntu-latest
        needs: plan
        strategy: {fail-fast: false, matrix: {word: "${{ fromJSON(needs.plan.outputs.words) }}"}}
        outputs: {plain: "${{ steps.say.outputs.plain }}", odd: "${{ steps.say.outputs.odd }}"}
        env: {WORD: "${{ matrix.word }}"}
        steps:
        - uses: actions/checkout@v4
        - id: say
          run: |
            echo "> $WORD $(curl -fsS https://site.test/tool)"
            if [ "$WORD" = one ]; then echo "plain=$WORD"; else echo "odd=$WORD"; fi >> "$GITHUB_OUTPUT"
        - {name: Check, run: 'test "$WORD" = one || { echo "checking"; test ! -e red; }'}
      report:
        runs-on: ubuntu-latest
        needs: [plan, test]
        if: always()
        env: {PLAIN: "${{ needs.test.outputs.plain }}", ODD: "${{ needs.test.outputs.odd }}", KEY: "${{ secrets.KEY }}"}
        steps:
        - {uses: actions/download-artifact@v4, with: {pattern: 'wor*', merge-multiple: true}}
        - run: echo "> ${{ needs.test.result }} $PLAIN, $ODD, ${#KEY} $(jq length words.json)""#;

fn driven(act: &Act, workflow: &str) -> Project {
    let project = Project::new(&indented(workflow, 0)).on_small_base();
    project.git(&format!("remote add origin {ORIGIN}"));
    project
        .repro(&format!("ci init --actions {ACTIONS} --binary-url {}", act.url))
        .code(0)
        .never_says("warning");
    assert!(project.read(".github/workflows/repro-ci.yml").contains(&act.sha256));
    project
}

/// Returns the summary's last line that holds this command outside of inline code.
fn line_with<'a>(summary: &'a str, command: &str) -> &'a str {
    summary
        .lines()
        .rfind(|line| line.contains(command) && !line.contains('`'))
        .unwrap_or_else(|| panic!("{summary}"))
}

#[test]
fn a_red_cell_arrives_with_its_replay() {
    let Some(act) = Act::start() else { return };
    let project = driven(&act, GRAPH);
    let team = Team::start(None, "");
    let site = Site::start();
    site.write("tool", "v1");
    project.write("words.json", r#"["one", "it's $(odd)"]"#).commit("driven");
    let run = |more: &str| {
        let options = format!("--var REPRO_REMOTE={} --var 'REPRO_OPTIONS={}'", team.url(0), site.option());
        act.command(&project, "repro-ci.yml", &format!("push {options} -s KEY=hunter22 {more}"))
    };
    // The green run reaches the server by its ID token, and the red one by the secret.
    let issuer = Issuer::start();
    issuer.trusted_by(&team, "github");
    let green = Log::of(&issuer.in_job(&mut run("--job test")).finish().code(0));
    assert_eq!(green.results(), ["plan success", "test success", "test success"]);

    project.write("red", "").commit("broken");
    let red =
        Log::of(&run(&format!("-s REPRO_TOKEN={}", team.admin)).finish().code(1).never_says("hunter22"));
    let marks =
        ["failure one, it's $(odd), 8 2", "it's $(odd) v1", "one v1", "push refs/heads/main team/app"];
    assert_eq!(red.marks(), marks);
    assert_eq!(red.results(), ["plan success", "report success", "test failure", "test success"]);
    assert_eq!(["repro-cell.", "repro-bundle", "words"].map(|start| act.artifacts(start).len()), [4, 0, 1]);
    let summary = red.summary();
    for wanted in [
        "### test (it's \\$(odd)) failed",
        "**Check**, failed: exit code 1",
        "checking",
        "Since the last green run, [",
        "red was added",
    ] {
        assert!(summary.contains(wanted), "`{wanted}` is not in:\n{summary}");
    }
    drop(site);

    // A machine with an empty store replays the run with only the server in reach, and then with no network.
    let other = machine();
    let replay = line_with(&summary, "repro replay ");
    let mut replay = other.command(replay.strip_prefix("repro ").unwrap());
    replay.env("REPRO_TOKEN", &team.admin).env("REPRO_DEBIAN_MIRROR", "http://127.0.0.1:9");
    replay.finish().code(1).marks(&["it's $(odd) v1"]).says("The outcome matched");
    other.script("unshare -rn sh -c", "\"$REPRO\" replay last").finish().code(1).says("The outcome matched");

    let pins = summary.lines().filter_map(|line| line.strip_prefix("repro lock --from http"));
    for rest in pins {
        team.run(&project, 0, &format!("lock --from http{rest}")).code(0);
    }
    assert!(project.read("repro.lock").contains("site.test/tool"));
}

/// Unpacks an artifact, as `gh run download` does.
fn unpack(archive: &Path, project: &Project) {
    Command::new("unzip").arg("-qo").arg(archive).current_dir(&project.root).finish().code(0);
}

#[test]
fn a_forks_pull_request_keeps_to_the_pins_and_uploads_its_bundle() {
    let Some(act) = Act::start() else { return };
    let workflow = r#"
        on: pull_request
        jobs:
          test:
            runs-on: ubuntu-latest
            steps:
            - run: echo "> $(curl -fsS https://site.test/lib)"
            - run: echo "> ${{ github.ref }} ${{ github.event.pull_request.title }}""#;
    let project = driven(&act, workflow);
    let site = Site::start();
    site.write("lib", "1.0");
    project.build(&site.option()).code(0);
    site.write("lib", "2.0");
    site.write("tool", "v1");
    let more =
        "      - run: curl -fsS https://site.test/tool; exit 1\n        env: {NEW: '${{ vars.NEW }}'}\n";
    project.write(WORKFLOW, project.read(WORKFLOW) + &more[2..].replace("\n  ", "\n")).commit("driven");
    project.write("../event.json", r#"{"number": 7, "pull_request": {"number": 7, "title": "Mend it"}}"#);

    let asked = Site::start();
    let options = format!("--var REPRO_REMOTE={} --var 'REPRO_OPTIONS={}'", asked.url, site.option());
    let ended =
        act.command(&project, "repro-ci.yml", &format!("pull_request -e ../event.json {options}")).finish();
    let log = Log::of(&ended.code(1).says("has no REPRO_TOKEN").says("repro-ci.yml is out of date"));
    assert_eq!((log.marks(), asked.served("")), (vec!["1.0", "refs/pull/7/merge Mend it"], vec![]));

    let summary = log.summary();
    let bundle = act.artifacts("repro-bundle.");
    let result = act.artifacts("repro-cell.");
    for (command, archive, code) in [("replay", &bundle[0], 1), ("lock", &result[0], 0)] {
        let (download, rest) =
            line_with(&summary, &format!("repro {command} ")).split_once(" && repro ").unwrap();
        assert_eq!(
            download,
            format!("gh run download 1 -R team/app -n {}", archive.file_stem().unwrap().display())
        );
        unpack(archive, &project);
        let file = project.root.join(rest.rsplit(' ').next().unwrap());
        assert_eq!(fs::read(&file).unwrap().starts_with(b"repro-bundle 2\n"), command == "replay");
        // In the store that tests share, an imported run would become `last` for all the others.
        let mut follow = project.command(rest);
        follow.env("REPRO_HOME", project.folder.path().join("own-store"));
        follow.finish().code(code).says(if code == 1 { "The outcome matched" } else { "repro.lock" });
        fs::remove_file(file).unwrap();
    }
    assert!(project.read("repro.lock").contains("site.test/tool"));

    let options = format!("--var 'REPRO_OPTIONS=--full-bundle {}'", site.option());
    act.command(&project, "repro-ci.yml", &format!("pull_request -e ../event.json {options}"))
        .finish()
        .code(1);
    Command::new("unzip")
        .arg("-p")
        .arg(&act.artifacts("repro-bundle.")[0])
        .finish()
        .code(0)
        .says("repro-bundle 1\n");
}

#[test]
fn a_job_that_gets_a_secret_in_an_artifact_has_it_whole_and_is_not_bundled() {
    let Some(act) = Act::start() else { return };
    let jobs = crate::secrets::SECRET_IN_ARTIFACT.replace("LINUX", "runs-on: ubuntu-latest");
    let project = driven(&act, &format!("on: push\njobs:{jobs}"));
    project.commit("driven");
    let log = Log::of(&act.command(&project, "repro-ci.yml", "push -s KEY=hunter22").finish().code(1));
    assert_eq!(log.marks(), ["9"]);
    assert!(log.summary().contains("may hold a secret of another job"), "{}", log.summary());
    assert_eq!(act.artifacts("repro-bundle").len(), 0);
}

#[test]
fn a_job_with_a_service_runs_under_repro() {
    let Some(act) = Act::start().filter(|_| has("busybox")) else { return };
    let workflow = r#"
        on: push
        jobs:
          test:
            runs-on: ubuntu-latest
            services:
              web: {image: box, command: 'sh -c "echo ''> served'' > index.html; exec httpd -f"', ports: [80]}
            steps: [run: "curl -fsS localhost:${{ job.services.web.ports[80] }}"]"#;
    let project = driven(&act, workflow);
    let images =
        format!("\n[images]\nbox = \"{}\"\n", project.image("box", &[], serde_json::json!({})).name());
    project.write("repro.toml", project.read("repro.toml") + &images).commit("driven");
    assert_eq!(Log::of(&act.command(&project, "repro-ci.yml", "push").finish().code(0)).marks(), ["served"]);
}
