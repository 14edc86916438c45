//! Small workflows that pass on GitHub, and check for themselves what they find.

use std::fs;

use crate::support::{Project, shared};

#[test]
fn each_case_reaches_its_end() {
    let Some(folder) = shared::folder("cases/verdict") else { return };
    let cases: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let project = Project::new(&fs::read_to_string(case).unwrap());
        project.repro("build --all").code(0).says("REACHED-42");
    }
}
