//! Problem matchers, annotations and step summaries.

use crate::support::Project;

#[test]
fn matched_lines_become_annotations_in_the_summary() {
    let project = Project::with_script(
        r#"
        echo "a.c:1: error: before"
        echo "::add-matcher::gcc.json"
        printf "$PWD/src/a.c:3: warn"; sleep 0.1; echo "ing: unused $(echo hunter2)"
        echo "::remove-matcher owner=gcc::"
        echo "a.c:5: error: after"
        echo '# Report' >> $GITHUB_STEP_SUMMARY"#,
    );
    let pattern = r#"{"regexp": "^(.+):(\\d+): (warning|error): (.*)$", "file": 1, "line": 2, "severity": 3, "message": 4}"#;
    project.write(
        "gcc.json",
        format!("\u{feff}{{\"problemMatcher\": [{{\"owner\": \"gcc\", \"pattern\": [{pattern}]}}]}}\r\n"),
    );
    let built =
        project.build("--json --secret A=hunter2").code(0).says("  warning: src/a.c:3: unused ***").json();
    assert_eq!(built["cells"][0]["steps"][1]["annotations"].as_array().unwrap().len(), 1);
    project.repro("show last").says("# Report");
    project.write("gcc.json", "{").build("").code(1).says("the problem matchers in gcc.json cannot be read");
}
