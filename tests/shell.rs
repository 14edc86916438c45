//! `repro shell`

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::support::{Project, Run};

fn project() -> Project {
    let project = Project::with_job(
        "
        env: {LEVEL: job}
        steps:
          - uses: actions/checkout@v4
          - run: mkdir build; echo MADE=yes >> $GITHUB_ENV
          - {id: unit, working-directory: build, env: {LEVEL: step}, run: exit 1}
        ",
    );
    project.write("file", "content");
    project
}

#[test]
fn a_command_gets_the_cell_its_input_and_the_exit_status() {
    let project = project();
    let input = File::open(project.root.join("file")).unwrap();
    let mut command =
        project.command("shell --cell test -- sh -c 'cat - file; echo $LEVEL $PWD; ls build; exit 7'");
    let ended = command.start_with(input.into(), None).finish().code(7).says("cannot access 'build'");
    assert_eq!(ended.stdout, "contentcontentjob /home/runner/work/app/app\n");
    project.repro("shell --cell test -- absent").code(127).says("cannot run `absent`");
    project.repro("runs").code(0).says("no runs yet");
}

#[test]
fn a_failed_build_suggests_a_shell_where_the_step_failed() {
    let project = project();
    let failed = project.build("").code(1).says("exit code 1").stdout;
    let suggested =
        failed.lines().find_map(|line| line.trim().strip_prefix("repro shell")?.split('#').next()).unwrap();
    let ended =
        project.repro(&format!("shell {suggested} -- sh -c 'echo $LEVEL $MADE ${{PWD##*/}}'")).code(0);
    assert_eq!(ended.stdout, "step yes build\n");
}

#[test]
fn steps_with_one_name_go_by_their_numbers_and_see_what_they_need() {
    let jobs = "
        on: push
        jobs:
          plan: {runs-on: linux, outputs: {word: hello}, steps: [run: 'true']}
          test:
            runs-on: linux
            needs: plan
            steps: [{name: Same, run: 'echo ${{ needs.plan.outputs.word }} > file'}, {name: Same, run: exit 1}]";
    let project = Project::new(&crate::support::indented(jobs, 0));
    project.build("").code(1).says("--step 2");
    project.repro("shell --cell test --before Same").code(2).says("several steps");
    assert_eq!(project.repro("shell --cell test --before 2 -- cat file").code(0).stdout, "hello\n");
}

/// A user's terminal.
pub struct Terminal {
    pub controller: File,
    pub seen: String,
}

impl Terminal {
    pub fn open() -> Self {
        let controller = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&controller).unwrap();
        Self { controller: controller.into(), seen: String::new() }
    }

    pub fn end(&self) -> Stdio {
        ioctl_tiocgptpeer(&self.controller, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
            .unwrap()
            .into()
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.controller, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// Types `keys`, and reads until `expected` shows.
    pub fn exchange(&mut self, keys: &str, expected: &str) {
        self.controller.write_all(keys.as_bytes()).unwrap();
        self.seen.clear();
        while !self.seen.contains(expected) {
            let mut piece = [0; 1000];
            let count = self
                .controller
                .read(&mut piece)
                .unwrap_or_else(|_| panic!("no `{expected}` in {}", self.seen));
            self.seen += &String::from_utf8_lossy(&piece[..count]);
        }
    }
}

#[test]
fn the_shell_has_a_real_terminal() {
    let project = project();
    let mut terminal = Terminal::open();
    terminal.resize(31, 97);
    let running = project.command("shell --cell test").start_with(terminal.end(), Some(terminal.end()));
    terminal.exchange("", "runner@runner:~/work/app/app$");
    terminal.exchange("echo $(tty) $(stty size) $(cat file)\n", "/dev/pts/0 31 97 content");
    terminal.resize(40, 120);
    terminal
        .exchange("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re''sized\n", "resized");
    terminal.exchange("sh -c 'echo sleep\"\"ing; exec sleep 86407'\n", "sleeping");
    terminal.exchange("\x03", "app$");
    terminal.exchange("exit $?\n", "logout");
    running.finish().code(130);
    assert!(tcgetattr(&terminal.controller).unwrap().local_modes.contains(LocalModes::ICANON));
}

#[test]
fn colour_shows_only_on_a_terminal_without_no_color() {
    let project = Project::with_steps("- run: 'true'");
    project.build("").code(0).never_says("\x1b");
    for (no_color, has_colour) in [("", true), ("1", false)] {
        let mut terminal = Terminal::open();
        let mut command = project.command("build --cell test");
        command.env("TERM", "xterm").env("NO_COLOR", no_color);
        let running = command.start_with(Stdio::null(), Some(terminal.end()));
        drop(command);
        terminal.exchange("", "look around");
        running.finish().code(0);
        assert_eq!(terminal.seen.contains('\x1b'), has_colour);
    }
}
