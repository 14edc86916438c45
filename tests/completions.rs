//! Completions of cells, steps and runs, by pressing Tab in real shells.

use std::path::Path;

use crate::shell::Terminal;
use crate::support::{Project, Run, images};

const HOSTILE: &str = "Zap $(touch made); it's: `touch made` \"*\"!";

/// `start` runs the shell with no settings, and `load` loads the file `script` and defines `show`, which prints its
/// arguments in brackets.
fn completes(shell: &str, start: &str, load: &str) {
    if !images::has(&format!("{shell} setsid")) {
        return;
    }
    let project = Project::with_jobs(&format!(
        "
        lint: {{LINUX, steps: [{{name: Format, run: 'true'}}]}}
        test:
          LINUX
          strategy: {{matrix: {{std: [17]}}}}
          steps:
          - {{id: configure, run: 'true'}}
          - {{name: 'For C++${{{{ matrix.std }}}} only', run: 'true'}}
          - {{name: {HOSTILE:?}, run: 'true'}}"
    ));
    let run = project.build("--json").code(0).run();
    project.write("script", project.repro(&format!("completions {shell}")).code(0).stdout);
    project.write("load", load).write("red.repro", "");
    let folder = Path::new(env!("CARGO_BIN_EXE_repro")).parent().unwrap();
    let mut terminal = Terminal::open();
    terminal.resize(50, 250);
    let mut command = project.script("sh -c", &format!("exec setsid --wait --ctty {start} >&0 2>&0"));
    command.env("PATH", format!("{}:/usr/bin:/bin", folder.display())).env("TERM", "dumb");
    let running = command.env("HOME", project.folder.path()).start_with(terminal.end(), None);
    drop(command);
    terminal.exchange("source ./load; show ready\r", "<ready>");

    for (typed, expected) in [
        ("build --cell ci/t", "ci/test/17"),
        ("build --cell=ci/l", "--cell=ci/lint"),
        ("shell --cell test --before Fo", "For C++17 only"),
        ("shell --cell lint --before Fo", "Format"),
        ("build --skip conf", "configure"),
        ("logs last --step For\\ C", "For C++17 only"),
        ("logs last --step Z", HOSTILE),
        ("logs last --step 'Z", HOSTILE),
        ("logs last --step \"Z", HOSTILE),
        (&format!("show {}", &run[..3]), &run),
        ("diff last la", "last"),
        ("replay red.r", "red.repro"),
        ("build --reuse", "--reuse-needs"),
    ] {
        // Ctrl-A and Ctrl-E go to the start and the end, so that `show` gets the completed words.
        terminal.exchange(&format!("repro {typed}\t\x01show \x05 end\r"), "<end>");
        assert!(terminal.seen.contains(&format!("<{expected}><end>")), "{typed}:\n{}", terminal.seen);
    }
    terminal.exchange("show bye; exit 0\r", "<bye>");
    running.finish().code(0);
    assert!(!project.root.join("made").exists());
}

#[test]
fn bash_completes_cells_steps_and_runs() {
    completes("bash", "bash --norc -i", "source ./script; show() { printf '<%s>' \"$@\"; echo; }");
}

#[test]
fn zsh_completes_cells_steps_and_runs() {
    let load = "bindkey -e; autoload compinit; compinit -uD; source ./script; show() { printf '<%s>' \"$@\"; echo; }";
    completes("zsh", "zsh -fi", load);
}

#[test]
fn fish_completes_cells_steps_and_runs() {
    completes(
        "fish",
        "fish --no-config -i",
        "source ./script; function show; printf '<%s>' $argv; echo; end",
    );
}
