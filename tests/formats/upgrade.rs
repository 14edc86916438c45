//! The upgrade of a store of format 1 may be killed before any of its writes.

use std::collections::HashMap;
use std::fs;

use super::unpacked;
use crate::support::images::has;
use crate::support::{Project, Run};

/// The system calls that change a file. The `?` allows a name that this processor lacks.
const WRITES: &str = "?mkdir,mkdirat,?unlink,unlinkat,?rename,renameat,renameat2,?chmod,fchmod,fchmodat,\
                      write,pwrite64,ftruncate,fsync,fdatasync,syncfs";

/// Opens the store under strace, which gets these options too. Returns the writes that it saw.
fn traced(project: &Project, options: &str) -> String {
    let program = env!("CARGO_BIN_EXE_repro");
    let arguments = format!("-o ../trace -e trace={WRITES} {options} {program:?} show last");
    project.command_of("strace".as_ref(), &arguments).finish();
    project.read("../trace")
}

/// Returns each write that succeeded, as the name of its call and its number among the calls of that name.
fn writes_in(trace: &str) -> Vec<(&str, usize)> {
    let mut counts = HashMap::new();
    let mut writes = Vec::new();
    for (call, rest) in trace.lines().filter_map(|line| line.split_once('(')) {
        let number = *counts.entry(call).and_modify(|count| *count += 1).or_insert(1);
        if !rest.contains(" = -1 ") {
            writes.push((call, number));
        }
    }
    writes
}

fn names_in_store(project: &Project) -> Vec<String> {
    let entries = project.home.read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_store_opens_whole_wherever_its_upgrade_was_killed() {
    if !has("strace") {
        return;
    }
    let archive = super::folder().join("1.tgz");
    let format_of = |project: &Project| fs::read_to_string(project.home.join("format")).unwrap();
    let unhurt = unpacked(&archive);
    let trace = traced(&unhurt, "");
    let mut formats_left = Vec::new();
    for (call, number) in writes_in(&trace) {
        let project = unpacked(&archive);
        let cut = traced(&project, &format!("-e inject={call}:signal=KILL:when={number}"));
        assert!(cut.ends_with("+++ killed by SIGKILL +++\n"), "{cut}");
        formats_left.push(format_of(&project));

        project.repro("show last --json").code(0).outcomes("success success success success success");
        assert_eq!(names_in_store(&project), names_in_store(&unhurt), "after {call} {number}");
        project.sh("rm -r files; $REPRO cache restore --key files files; echo new > files/new");
        assert_eq!(project.read("files/link"), "content\n");
        project.repro("cache save --key packed files").code(0);
        project.repro("store verify").code(0);
    }
    formats_left.dedup();
    assert_eq!(formats_left, ["repro-store 1\n", "repro-store 2\n"]);
}
