//! `runs`, `show`, `logs`, `doctor` and `completions`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{Project, Run};

#[test]
fn a_run_leaves_a_record_with_its_logs() {
    let project = Project::with_steps(
        "- {name: Greet, run: printf 'hello\\377'}\n- {id: unit, run: echo oops >&2; exit 4}",
    );
    let built = project.build("--json").code(1).says("hello").json();
    let cell = &built["cells"][0];
    let id = cell["run"].as_str().unwrap();
    assert_eq!([&cell["id"], &cell["name"], &cell["result"]], ["ci/test", "test", "failure"]);
    assert!(cell["rootfs"].as_str().unwrap().starts_with("sha256:"));
    let fields =
        ["id", "outcome", "conclusion", "exit_code", "cached"].map(|field| cell["steps"][1][field].clone());
    assert_eq!(json!(fields), json!(["unit", "failure", "failure", 4, false]));

    assert_eq!(project.repro("show last --json").code(0).json(), built);
    assert_eq!(Project::empty().repro(&format!("show {} --json", &id[..7])).code(0).json(), built);
    assert_eq!(project.repro("runs --json").code(0).json(), built["cells"]);
    project.repro("runs").code(0).says(&format!("{id}  failed"));
    assert_eq!(
        project.repro("logs last").code(0).stdout,
        "==> Greet\nhello\u{fffd}\n==> Run echo oops >&2; exit 4\noops\n"
    );
    assert_eq!(project.repro("logs last --step unit").code(0).stdout, "oops\n");
    assert_eq!(
        project.repro("logs last --json").code(0).json()[0],
        json!({"id": null, "name": "Greet", "log": "hello\u{fffd}"})
    );
    project.repro("logs last --step absent").code(2).says("has no step");
    Project::empty().repro("show last").code(2).says("there is no run or bundle `last`");
}

#[test]
fn output_streams_before_its_line_or_step_ends() {
    let project = Project::with_steps("- {name: Wait, run: printf partial; sleep 86408}");
    project.command("build --cell test").start().wait_for("partial");
}

#[test]
fn doctor_passes_here_and_names_a_missing_feature() {
    let project = Project::empty();
    assert_eq!(project.repro("doctor --json").code(0).json()["ok"], true);

    // A user namespace of the test's own can lower its limits, and no one else's.
    let script = "echo 0 > /proc/sys/user/max_pid_namespaces; exec \"$0\" doctor";
    let mut limited = Command::new("unshare");
    limited
        .args(["-Ur", "sh", "-c", script, env!("CARGO_BIN_EXE_repro")])
        .env("REPRO_HOME", project.folder.path().join("store"));
    (limited.finish().code(1))
        .says("ok         mount namespace\nfailed     PID namespace")
        .says("not tried  overlay")
        .says("sudo sysctl user.max_pid_namespaces=15000");
}

#[test]
fn a_store_of_a_newer_format_is_refused_by_name() {
    let project = Project::empty().with_own_store();
    project.repro("runs").code(0);
    fs::write(project.home.join("format"), "repro-store 3\n").unwrap();
    project.repro("runs").code(3).says("has format 3, and this repro reads up to format 2");
}

#[test]
fn completions_work_in_bash() {
    let project = Project::empty();
    project.write("script", project.repro("completions bash").code(0).stdout);
    let complete = ". ./script; COMP_WORDS=(repro build --secret-); COMP_CWORD=2; _repro repro --secret- build; echo $COMPREPLY";
    let completed = Command::new("bash").args(["-c", complete]).current_dir(&project.root).finish().code(0);
    assert_eq!(completed.stdout, "--secret-file\n");
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let mut command = Project::with_steps("- run: x").command("completions bash");
    command
        .current_dir("/")
        .start_with(std::process::Stdio::null(), Some(full.into()))
        .finish()
        .code(3)
        .says("cannot write the output");
}
