//! `repro build` without a selector: the list on a terminal, and `--failed`.

use rustix::termios::{LocalModes, tcgetattr};

use crate::shell::Terminal;
use crate::support::{Project, Run, Running};

/// A cell is red while a file has its name.
fn project() -> Project {
    Project::with_jobs(
        r#"
        test:
          LINUX
          strategy: {fail-fast: false, matrix: {part: [alpha, beta, gamma]}}
          steps:
          - uses: actions/checkout@v4
          - run: echo "> ${{ matrix.part }}"; test ! -e ${{ matrix.part }}
        windows: {runs-on: windows-latest, steps: [run: exit 0]}"#,
    )
}

fn open_list(project: &Project, terminal: &mut Terminal) -> Running {
    terminal.resize(24, 100);
    let mut command = project.script("sh -c", r#"exec "$REPRO" build 2>&0"#);
    let running = command.env("TERM", "xterm").env_remove("CI").start_with(terminal.end(), None);
    terminal.exchange("", "(gamma)");
    // Until the list waits for a key, the terminal would echo it and hold it back.
    crate::support::wait_until(|| {
        !tcgetattr(&terminal.controller).unwrap().local_modes.contains(LocalModes::ICANON)
    });
    running
}

#[test]
fn a_terminal_gets_a_list_and_a_script_an_error() {
    let project = project();
    project.repro("build").code(2).says("required arguments").says("--cell <SELECTOR>");
    let mut terminal = Terminal::open();
    let mut unattended = project.script("sh -c", r#"exec "$REPRO" build 2>&0"#);
    unattended.env("TERM", "xterm").env("CI", "true").start_with(terminal.end(), None).finish().code(2);

    let running = open_list(&project, &mut terminal);
    assert!(!terminal.seen.contains("windows"), "{}", terminal.seen);
    terminal.exchange("beta\r", "`--cell ci/test/beta` selects it");
    running.finish().code(0).marks(&["beta"]);

    // The cell that ran last is now the default.
    let running = open_list(&project, &mut terminal);
    terminal.exchange("\r", "selects it");
    running.finish().code(0).marks(&["beta"]);

    for key in ["\x1b", "\x03"] {
        let mut terminal = Terminal::open();
        let running = open_list(&project, &mut terminal);
        terminal.exchange(key, "\x1b[?25h");
        running.finish().code(130).marks(&[]);
        assert!(tcgetattr(&terminal.controller).unwrap().local_modes.contains(LocalModes::ICANON));
    }
}

#[test]
fn failed_runs_the_cells_that_were_last_red() {
    let project = project();
    project.repro("build --failed").code(2).says("no cell was red");
    project.write("alpha", "").write("gamma", "").commit("red");
    project.repro("build --all").code(1).marks(&["alpha", "beta", "gamma"]);
    let red = project.repro("build --failed --cell part=gamma --json").code(1).marks(&["gamma"]).run();
    project.repro("build --failed --cell part=beta").code(2).says("none of these cells");

    project.git("rm -q gamma");
    project.repro("build --failed").code(1).marks(&["alpha", "gamma"]);
    // Replaying an old failure says nothing of the cell as it is now.
    project.repro(&format!("replay {red}")).code(1);
    project.git("rm -q alpha");
    project.repro("build --failed").code(0).marks(&["alpha"]);
    project.repro("build --failed").code(2);
}
