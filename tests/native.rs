//! A cell that cannot be solved, and leaving it to GitHub's own runners.

use serde_json::json;

use crate::support::Project;
use crate::support::packages::Site;

#[test]
fn a_cell_that_cannot_be_solved_stops_no_other_and_can_stay_native() {
    let site = Site::start();
    let mut packages: Vec<String> = (1..=12).map(|n| format!("odd {n} 2019 absent{n}")).collect();
    packages.push("even 1 2019".into());
    site.add_conda("own", &Vec::from_iter(packages.iter().map(String::as_str)));
    let project = Project::with_jobs(
        "
        test: {LINUX, strategy: {matrix: {tool: [odd, even]}}, steps: [run: echo own step]}
        only: {LINUX, strategy: {matrix: {tool: [odd]}}, steps: [run: 'true']}
        other: {LINUX, steps: [run: 'true']}",
    );
    let keys = format!("channels = ['{}/own']\nconda = ['${{{{ matrix.tool }}}}']", site.url);
    project.declare(&keys);
    let failed = project.repro("lock --json").code(3).says("native = true");
    assert_eq!(failed.json()["cells"], json!(["ci/other", "ci/test/even"]));
    let cause = failed.json()["unpinned"][0]["reason"].take();
    assert!(
        cause.as_str().is_some_and(|text| text.contains("absent") && text.lines().count() < 8),
        "{cause}"
    );
    project.repro("build --cell tool=even --locked").code(0);

    project.declare(&format!("{keys}\n[[env]]\nwhen = \"matrix.tool == 'odd'\"\nnative = true"));
    project.repro("lock").code(0);
    project.repro("lock --check").code(0);
    let cells = project.repro("cells --json").code(0).json();
    assert_eq!([0, 1].map(|index| cells[index]["runnable"].clone()), [false, true]);
    project.repro("build --all --locked").code(0).says("is left out by `native` in repro.toml");
    project.repro("build --cell ci/test/odd").code(2).says("is left out by `native`");

    let init = format!(
        "ci init --json --actions team/repro@v1 --binary-url https://files.test/r --binary-sha256 {:064}",
        0
    );
    let jobs = project.repro(&init).code(0).json()["drivers"][0]["jobs"].take();
    assert_eq!([0, 1, 2].map(|index| jobs[index]["runs"].clone()), ["mixed", "native", "sandboxed"]);
    let driver = repro_workflow::read_document(&project.read(".github/workflows/repro-ci.yml")).unwrap();
    let steps = driver["jobs"]["test"]["steps"].as_array().unwrap();
    let condition = |script: &str| {
        let step = steps.iter().find(|step| step["run"].as_str().is_some_and(|run| run.contains(script)));
        step.unwrap()["if"].as_str().unwrap()
    };
    assert!(condition("ci run").ends_with("&& !(matrix.tool == 'odd') }}"), "{}", condition("ci run"));
    let fits = condition("ci run").trim_start_matches("${{ ").trim_end_matches(" }}");
    assert_eq!(condition("echo own step"), format!("${{{{ !({fits}) }}}}"));
}
