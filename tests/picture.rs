//! Makes the README's picture from what the commands really print.

use std::path::Path;

use anstyle::AnsiColor;
use anstyle_svg::{Term, WIN10_CONSOLE};

use crate::support::{Project, Run};

const WORKFLOW: &str = "
on: push
jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - {uses: actions/setup-python@v5, with: {python-version: '3.11'}}
      - {name: Install, run: pip install -q flask==2.2.2}
      - {name: Test, run: python test.py}
";

/// Runs the command, and returns its prompt with the paragraphs of its output that have one of the `wanted` texts.
fn scene(project: &Project, arguments: &str, code: i32, wanted: &[&str]) -> String {
    let mut command = project.script("bash -c", &format!("$REPRO {arguments} 2>&1"));
    let printed = command.env("CLICOLOR_FORCE", "1").finish().code(code).stdout;
    let paragraph = |text: &&str| {
        printed
            .split("\n\n")
            .find(|one| one.contains(text))
            .unwrap_or_else(|| panic!("no `{text}` in {printed}"))
    };
    let shown: Vec<&str> = wanted.iter().map(paragraph).collect();
    format!("\x1b[1;36m$ repro {arguments}\x1b[0m\n\x1b[2m...\x1b[0m\n{}\n", shown.join("\n\n").trim_end())
}

#[test]
#[ignore = "bisects packages of PyPI"]
fn a_red_cell_is_bisected_and_replayed() {
    let project = Project::new(WORKFLOW);
    project.write("test.py", "import flask\n").commit("test");
    let scenes = [
        scene(&project, "build --cell test", 1, &["exit code 1"]),
        scene(&project, "bisect --cell test --since 2023-06-01", 0, &["werkzeug<3.0.0"]),
        scene(&project, "replay last", 1, &["The outcome matched"]),
    ];
    let terminal = Term::new().palette(WIN10_CONSOLE).fg_color(AnsiColor::BrightWhite.into());
    let picture = terminal.min_width_px(620).render_svg(&scenes.join("\n"));
    std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("terminal.svg"), picture).unwrap();
}
