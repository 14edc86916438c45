//! The web pages, in a browser. The screenshots stay in `target/tmp`.

use std::process::Command;

use crate::support::team::Team;
use crate::support::{Project, Run, indented, tools};

const SCRIPT: &str = "<script>document.title='ran'</script>";

#[test]
fn pages_show_runs_and_keep_users_text_as_text() {
    let Some(chromium) = tools::installed("chromium") else { return };
    let team = Team::start(None, "");
    let workflow = r#"
        on: push
        jobs:
          test:
            name: ${{ vars.NAME }}test (${{ matrix.python }}, ${{ matrix.cc }})
            runs-on: ubuntu-latest
            strategy: {matrix: {python: ["3.12", "3.13"], cc: [gcc, cc]}}
            steps:
              - uses: actions/checkout@v4
              - {uses: actions/cache@v4, with: {path: out, key: "${{ matrix.cc }}"}}
              - {name: Build, run: mkdir -p out; cp page.html out; seq 500000 > out/numbers}
              - {uses: actions/upload-artifact@v4, with: {name: "it's & ${{ strategy.job-index }}", path: out}}
              - {name: Test, run: "cat page.html; ! grep -s ${{ matrix.python }} broken"}"#;
    let project = Project::new(&indented(workflow, 0)).on_small_base();
    let build =
        |options: &str| team.run(&project, 0, &format!("build --all --no-fail-fast --push --json {options}"));
    for broken in ["", "", "3.13"] {
        project.write("page.html", SCRIPT).write("broken", broken).commit("change");
        build("").code(i32::from(!broken.is_empty()));
    }
    let red = build(&format!("--cell python=3.13,cc=gcc --ref topic --var \"NAME={SCRIPT}\"")).code(1).json();
    let red = red["cells"][0]["url"].as_str().unwrap();
    let grid = red.split("/runs/").next().unwrap();
    let path = red.strip_prefix(&team.url(0)).unwrap();

    let open = |url: &str, picture: &str| {
        let mut browser = Command::new(&chromium);
        let profile = tempfile::tempdir().unwrap();
        browser.args([
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
        ]);
        browser.args([
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1000,540",
            "--hide-scrollbars",
            "--dump-dom",
        ]);
        browser.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        browser.args(rustix::process::getuid().is_root().then_some("--no-sandbox"));
        browser.arg(format!("--user-data-dir={}", profile.path().display()));
        browser.arg(format!("--screenshot={}/{picture}.png", env!("CARGO_TARGET_TMPDIR")));
        browser
            .arg(url.replacen("://", &format!("://me:{}@", team.admin), 1))
            .finish()
            .code(0)
            .never_says("<script")
            .never_says("<title>ran")
    };
    open(&team.url(1), "projects").says("git.test/team/app");
    let page = open(grid, "grid").says("Hit rate: <b>69% of 13</b>").stdout;
    assert_eq!(["mark success", "mark failure"].map(|class| page.matches(class).count()), [10, 2]);
    open(&format!("{grid}?ref=refs/heads/topic"), "topic")
        .says("&lt;script&gt;document.title='ran'&lt;/script&gt;test (3.13, gcc)");
    let page = open(red, "run")
        .says(&format!("repro replay {red}<"))
        .says("<pre>&lt;script&gt;")
        .says("broken changed")
        .stdout;

    let get = |path: &str| team.request(&format!("GET {path}")).bearer_auth(&team.admin).send().unwrap();
    let log = get(&format!("{path}/logs/4"));
    assert!(
        log.headers()["content-type"] == "text/plain; charset=utf-8"
            && log.headers()["x-content-type-options"] == "nosniff"
    );
    assert!(log.text().unwrap().starts_with(SCRIPT));
    let artifact = get(page.split('"').find(|text| text.contains("/artifacts/")).unwrap());
    assert_eq!(
        artifact.headers()["content-disposition"],
        "attachment; filename*=UTF-8''it%27s%20%26%202.tar"
    );
    tar::Archive::new(artifact).unpack(project.root.join("got")).unwrap();
    assert_eq!(
        (project.read("got/page.html").as_str(), project.read("got/numbers").lines().count()),
        (SCRIPT, 500_000)
    );
}
