//! A whole cell that checks out a large project, beside a shallow clone of it.

use std::fs;

use crate::measure::{compare, once, shell};
use crate::{commit, project, repro, scale};

const WORKFLOW: &str = "on: push\njobs: {test: {runs-on: ubuntu-latest, steps: [uses: actions/checkout@v4, run: cat edited src/0/0.c]}}";

pub fn run() {
    let (project, files, mut random) = (project(WORKFLOW), 30_000 * scale(), fastrand::Rng::with_seed(3));
    for number in 0..files {
        let folder = project.path().join(format!("src/{}", number / 30));
        let text: String = (0..random.usize(10..300))
            .map(|line| format!("int value_{line} = {};\n", random.u16(..)))
            .collect();
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{number}.c")), text))
            .unwrap();
    }
    commit(project.path());
    once(&mut shell(&project, "git gc -q; sleep 2; git status"), 0, "");
    let clones = tempfile::tempdir().unwrap();
    let mut peer = || {
        rustix::fs::sync();
        once(
            shell(&clones, r#"git clone -q --depth 1 "file://$0" $$; cat $$/src/0/0.c"#).arg(project.path()),
            0,
            "int value_0",
        )
    };
    let mut ours = || {
        let edit = format!("edit {}", random.u32(..));
        fs::write(project.path().join("edited"), &edit).unwrap();
        rustix::fs::sync();
        once(&mut repro(project.path(), "build --cell test"), 0, &format!("{edit}int value_0"))
    };
    ours();
    compare(
        &format!("Check out {files} files again, after an edit"),
        5,
        &mut [("`git clone --depth 1`", &mut peer), ("`repro build`", &mut ours)],
    );
}
