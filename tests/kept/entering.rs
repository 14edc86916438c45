//! `repro shell --keep` and `repro cp`, and what a person has in a cell.

use std::fs;
use std::process::Stdio;

use super::{KEEP, c_project};
use crate::shell::Terminal;
use crate::support::{Project, Run};

#[test]
fn a_shell_has_the_present_edits_and_writes_back_only_what_loses_nothing() {
    let project = c_project();
    let shell = |arguments: &str| project.command(&format!("shell --cell test --keep {arguments}"));
    assert_eq!(shell("-- build/app").finish().code(0).marks(&["configure", "a", "b"]).stdout, "one\n");
    project.write("word.h", "#define WORD \"two\"\n").write("old", "").commit("old");
    project.write("notes", "mine\n").write("draft", "the only copy");
    assert_eq!(shell("--before Build -- build/app").finish().code(0).stdout, "one\n");
    assert_eq!(shell("-- build/app").finish().code(0).marks(&["b"]).stdout, "two\n");

    let format = "sed -i s/two/six/ word.h; rm old; mv draft renamed; echo theirs > notes; touch a.c new";
    let listed = shell(&format!("-- sh -c '{format}'")).finish().code(0).says("--write-back");
    listed.says("Changed in the cell:\n  draft (deleted)\n  notes\n  old (deleted)\n  word.h\n");
    assert!(project.read("word.h").contains("two"));

    let (input, keys) = std::io::pipe().unwrap();
    let running =
        shell(&format!("--write-back -- sh -c '{format}; echo ready; cat'")).start_with(input.into(), None);
    running.wait_for("ready\n");
    project.write("notes", "saved meanwhile\n");
    drop(keys);
    running.finish().code(1).says("notes is not copied, because the working tree's file is no longer");
    assert_eq!([project.read("notes"), project.read("draft")], ["saved meanwhile\n", "the only copy"]);
    assert!(!project.root.join("old").exists() && !project.root.join("new").exists());
    project.build(KEEP).code(0).says("> plain six");

    project.write("a.c", "#error typo\n");
    assert_eq!(shell("-- build/app").finish().code(1).says("the command is not run").stdout, "");
}

#[test]
fn cp_takes_files_out_of_a_red_a_green_and_a_kept_run() {
    let project = Project::with_script(
        "mkdir -p out/deep; cp word out/deep/report; ln -s /etc/passwd out/link; grep ok word",
    );
    let beside = project.folder.path();
    for (word, arguments, code) in [("red", "", 1), ("ok", "", 0), ("kept", KEEP, 1)] {
        project.write("word", word).build(arguments).code(code);
        let copied = project.repro(&format!("cp last:out ../{word} --json")).code(0).json();
        assert_eq!(copied["files"], 1);
        assert_eq!(fs::read_link(beside.join(word).join("link")).unwrap().to_str(), Some("/etc/passwd"));
        project.repro("cp last:/home/runner/work/app/app/out/deep/report ..").code(0);
        assert_eq!(project.read("../report"), word);
        assert_eq!(project.read(&format!("../{word}/deep/report")), word);
        project.repro("cp last:absent ..").code(2).says("has no /home/runner/work/app/app/absent");
    }
    assert_eq!(project.sh("$REPRO cp last:word /dev/stdout | cat").stdout, "kept");
    project.repro("cp last:out ../kept").code(0);
    project.repro("cp last:out ../kept").code(2).says("is there already");
    let older = project.build("--keep --json").run();
    project.build(KEEP).code(1);
    project.repro(&format!("cp {older}:word ..")).code(2).says("no longer kept");
}

#[test]
fn on_a_terminal_errors_lead_into_the_working_tree_and_a_shell_has_an_editor() {
    let project = c_project();
    project.write("a.c", "#error typo\n");
    project.build(KEEP).code(1).says("/home/runner/work/app/app/a.c:1:");
    let place = format!("{}/a.c:1:", project.root.canonicalize().unwrap().display());
    for arguments in ["build --cell test --keep", "logs last"] {
        let mut terminal = Terminal::open();
        let running = project.command(arguments).start_with(Stdio::null(), Some(terminal.end()));
        terminal.exchange("", &place);
        running.finish();
    }

    let mut terminal = Terminal::open();
    terminal.resize(24, 80);
    let mut command = project.command("shell --cell test --keep");
    let running =
        command.stdin(terminal.end()).stdout(terminal.end()).stderr(terminal.end()).spawn().unwrap();
    drop(command);
    terminal.exchange("", "app$");
    terminal.exchange("make -sC build\n", &place);
    terminal.exchange("less --version\n", "Mark Nudelman");
    terminal.exchange("nano a.c\n", "Exit");
    terminal.exchange("//\x13", "Wrote");
    terminal.exchange("\x18", "app$");
    terminal.exchange("exit\n", "Copy that to your working tree?");
    terminal.exchange("y", "Copied 1 of 1");
    assert!(running.wait_with_output().unwrap().status.success());
    assert_eq!(project.read("a.c"), "//#error typo\n");
}

/// Returns the manual's command that ends with a call of this program, for the project of `examples/cmake`.
fn from_manual(program: &str) -> &'static str {
    let mut lines = include_str!("../../docs/daily.md").lines();
    lines.find(|line| line.starts_with("repro shell ") && line.contains(&format!(" -- {program} "))).unwrap()
}

#[test]
fn the_manuals_gdb_and_clangd_run_in_the_cell() {
    let project = Project::from_example("cmake");
    project.declare("vars = { CMAKE_EXPORT_COMPILE_COMMANDS = 'ON' }").commit("first");
    let manual = |program| from_manual(program).replacen("repro", "\"$REPRO\"", 1);
    project
        .sh(&format!("printf 'break main\\nrun\\nbacktrace\\n' | {}", manual("gdb")))
        .says("#0  ")
        .says(" main (");

    let root = project.root.canonicalize().unwrap();
    let file = format!("file://{}/tests/primes_test.cpp", root.display());
    let text = project.read("tests/primes_test.cpp");
    let line = text.lines().position(|line| line.contains("primes.h")).unwrap();
    let document = serde_json::json!({"uri": file, "languageId": "cpp", "version": 1, "text": text});
    let position =
        serde_json::json!({"textDocument": {"uri": file}, "position": {"line": line, "character": 12}});
    let (input, mut requests) = std::io::pipe().unwrap();
    let server = project.script("bash -ec", &manual("clangd")).start_with(input.into(), None);
    for mut message in [
        serde_json::json!({"id": 1, "method": "initialize", "params": {"capabilities": {}}}),
        serde_json::json!({"method": "textDocument/didOpen", "params": {"textDocument": document}}),
        serde_json::json!({"id": 2, "method": "textDocument/definition", "params": position}),
    ] {
        message["jsonrpc"] = "2.0".into();
        let message = message.to_string();
        std::io::Write::write_all(
            &mut requests,
            format!("Content-Length: {}\r\n\r\n{message}", message.len()).as_bytes(),
        )
        .unwrap();
    }
    server.wait_for("{\"id\":2,");
    assert!(
        server.printed().contains(&format!("file://{}/src/primes.h", root.display())),
        "{}",
        server.printed()
    );
}
