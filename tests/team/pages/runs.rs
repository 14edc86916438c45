//! The pages of runs that really ran, with markup wherever a user can put it.

use serde_json::Value;

use crate::support::browser::Browser;
use crate::support::team::Team;
use crate::support::{Project, indented, tools};

const MARKUP: &str = "<img src=x id=injected>\"'><script>document.title='ran'</script>";

const WORKFLOW: &str = r#"
    on: push
    jobs:
      test:
        name: Test ${{ vars.MARKUP }}
        runs-on: ubuntu-latest
        env: {MARKUP: "${{ vars.MARKUP }}"}
        steps:
          - uses: actions/checkout@v4
          - {uses: actions/cache@v4, with: {path: out, key: "${{ vars.MARKUP }}-${{ hashFiles('locks/*') }}"}}
          - {name: Build, run: mkdir -p out; echo "$MARKUP" > out/page.html; seq 500000 > out/numbers}
          - {uses: actions/upload-artifact@v4, with: {name: "it's & more", path: out}}
          - {name: Lint, run: exit 4, continue-on-error: true}
          - {name: "Check ${{ vars.MARKUP }}", run: sh check.sh}
          - {uses: mikepenz/action-junit-report@v5, if: always(), with: {report_paths: report.xml}}
      step: {runs-on: ubuntu-latest, steps: [{name: Wait, run: sleep 600, timeout-minutes: 0.005}]}
      job: {runs-on: ubuntu-latest, timeout-minutes: 0.03, steps: [{name: Wait, run: sleep 600}]}
      allowed: {runs-on: ubuntu-latest, continue-on-error: true, steps: [{name: Try, run: exit 5}]}"#;

const CHECK: &str = r#"
    echo "$MARKUP"
    echo "::group::Setup $MARKUP"; echo folded; echo "::endgroup::"
    echo "-- no title"
    printf '10%%\r20%%\r\n\033]0;never ended\nstill shown\n'
    for hue in 1 2 3 4 5 6 0 7; do printf "\033[3${hue}mtext \033[0;4${hue}mfilled\033[0m "; done; printf '\033[90mgrey\033[0m\n'
    printf '## Timings\n\n| Part | Time |\n|---|---|\n| **solver** | 3 s |\n\n[go](javascript:alert) %s\n' "$MARKUP" >> "$GITHUB_STEP_SUMMARY"
    test -e broken || exit 0
    echo "::error file=src/a.c,line=3,title=$MARKUP::no such $MARKUP"
    exit 3"#;

const REPORT: &str = r#"<testsuite name="solver"><testcase name="fine"/>
    <testcase name="odd &lt;img src=x id=injected>"><failure message="got &lt;script>"/></testcase></testsuite>"#;

impl Browser {
    /// Asserts that the selected elements show the markup as text, and that none of it became an element.
    #[track_caller]
    fn shows_markup(&mut self, selector: &str) -> &mut Self {
        assert_eq!(self.count("script, img, #injected, a[href^='javascript']"), 0);
        self.shows(selector, &[MARKUP])
    }
}

#[test]
fn a_run_opens_at_its_failure_and_users_text_stays_text() {
    let Some(chromium) = tools::installed("chromium") else { return };
    let team = Team::start(None, "");
    let project = Project::new(&indented(WORKFLOW, 0)).on_small_base();
    let markup = shlex::try_quote(MARKUP).unwrap();
    let build = |options: &str| {
        team.run(&project, 0, &format!("build --push --json --var MARKUP={markup} {options}"))
    };
    let lock = "locks/<img src=x id=injected>";
    let first = project
        .write("check.sh", indented(CHECK, 0))
        .write("report.xml", REPORT)
        .write(lock, "1")
        .commit("old");
    let green = project.commit("green");
    build("--cell test").code(0);
    project.write("broken", "").write(lock, "2").commit(&markup);
    let cells = build("--all --no-fail-fast").code(1).json()["cells"].take();
    // Running an older commit last must not make it the newest, nor the one to compare with.
    build(&format!("--cell test --rev {first} --ref main")).code(0);
    let url = |id: &str| {
        cells.as_array().unwrap().iter().find(|cell| cell["job"] == id).unwrap()["url"].as_str().unwrap()
    };
    let red = url("test");
    let home = red.split("/runs/").next().unwrap();

    let browser = &mut Browser::start(&chromium, &team.admin);
    browser.open(home).shows_markup(".failing").shows_markup("#commits");
    browser.shows("#commits td:first-child", &[MARKUP, "· Test ·", "green", "old"]);
    browser.follow("#commits", "injected").shows_markup("h1").shows_markup("tbody");
    browser
        .follow("header", "Trends")
        .shows_markup("tbody")
        .follow("tbody", "injected")
        .shows_markup("h1")
        .shows_markup("#runs");

    browser
        .open(red)
        .shows_markup("h1")
        .shows_markup("#annotations")
        .shows_markup(".markdown")
        .shows_markup("#failure .log");
    browser.shows(
        "#failure",
        &["failed: exit code 3", "odd <img src=x id=injected>", "got <script>", "error: src/a.c:3:"],
    );
    browser.shows("#changes", &["nearest ancestor", &format!("green {green:.7}"), "broken was added"]);
    browser.shows(
        "#steps",
        &["! allowed to fail Lint exit code 4; continue-on-error", "✗ failed Check", "1 passed, 1 failed"],
    );
    assert_eq!(browser.audit("failure").texts(".markdown :is(h5, td strong)")[..2], ["Timings", "solver"]);
    // The commands on the page are ones that work.
    let commands = browser.texts("#commands pre");
    let run = |line: &str| team.run(&project, 0, line.strip_prefix("repro ").unwrap());
    run(&commands[0]).code(1).says("The outcome matched");
    run(&format!("{} -- ls", commands[1])).code(0).says("broken");
    run(&commands[2]).says("broken was added");
    let artifact = browser.eval("document.querySelector('#artifacts a').pathname");

    browser.follow("#steps", "Check").shows_markup("h1").shows_markup("#L1").audit("colours");
    assert_eq!(browser.texts("details:not([open]) summary"), [format!("Setup {MARKUP} (2 lines)")]);
    assert_eq!(browser.eval("document.querySelector('#L5 samp').innerText"), "10%\n20%");
    browser
        .shows(".log > .line", &["-- no title", "never ended", "still shown"])
        .shows(".focus", &["no such"]);
    assert_eq!(browser.count(".filled"), 6);
    browser.submit("q", MARKUP).shows_markup("mark");

    let endings = [
        ("step", "◷ timed out step", "“Wait” timed out after 0.005 minutes"),
        ("job", "◷ timed out job", "The job timed out"),
        ("allowed", "! allowed to fail allowed", "“Try” failed: exit code 5. The job has continue-on-error"),
    ];
    for (cell, title, headline) in endings {
        browser.open(url(cell)).shows("h1, #failure h2", &[title, headline]);
    }

    browser.follow("header", "Caches").shows("#rate", &["33% of 3"]).shows_markup("#misses").audit("caches");
    browser
        .follow("#misses", "injected")
        .shows_markup("pre")
        .shows("#causes li", &[&format!("{lock} changed")])
        .audit("miss");
    downloads(&team, &project, red, &artifact);
}

fn downloads(team: &Team, project: &Project, run: &str, artifact: &Value) {
    let get = |path: &str| team.request(&format!("GET {path}")).bearer_auth(&team.admin).send().unwrap();
    let path = run.strip_prefix(&team.url(0)).unwrap();
    for (query, expected) in
        [("", "10%\r20%\r\n\x1b]0;never"), ("?plain", "10%\n20%\n0;never ended\nstill shown\ntext filled")]
    {
        let log = get(&format!("{path}/logs/5{query}"));
        assert_eq!(log.headers()["content-type"], "text/plain; charset=utf-8");
        assert_eq!(log.headers()["x-content-type-options"], "nosniff");
        let text = log.text().unwrap();
        assert!(text.starts_with(MARKUP) && text.contains(expected), "{text:?}");
    }
    let artifact = get(artifact.as_str().unwrap());
    assert_eq!(
        artifact.headers()["content-disposition"],
        "attachment; filename*=UTF-8''it%27s%20%26%20more.tar"
    );
    tar::Archive::new(artifact).unpack(project.root.join("got")).unwrap();
    assert_eq!(project.read("got/page.html").trim(), MARKUP);
    assert_eq!(project.read("got/numbers").lines().count(), 500_000);
}
