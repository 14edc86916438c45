//! A whole cell that checks out a large project, beside a shallow clone of it.

use std::fs;

use crate::measure::{Given, compare_sizes, once, shell};
use crate::{commit, project, repro, scale};

const WORKFLOW: &str = "on: push\njobs: {test: {runs-on: ubuntu-latest, steps: [uses: actions/checkout@v4, run: cat edited src/0/0.c]}}";

fn project_of(files: usize) -> tempfile::TempDir {
    let project = project(WORKFLOW);
    let mut random = fastrand::Rng::new();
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
    project
}

pub fn run() {
    fastrand::seed(3);
    let files = 30_000 * scale();
    let make = |given: &Given| (0..given.pieces()).map(|_| project_of(files / given.pieces())).collect();
    let projects: Vec<Vec<_>> = Given::all().iter().map(make).collect();
    let clones = tempfile::tempdir().unwrap();
    let mut peer = || {
        rustix::fs::sync();
        let mut clone = shell(&clones, r#"git clone -q --depth 1 "file://$0" $$; cat $$/src/0/0.c"#);
        once(clone.arg(projects[Given::Whole as usize][0].path()), 0, "int value_0")
    };
    let build = |project: &tempfile::TempDir| {
        let edit = format!("edit {}", fastrand::u32(..));
        fs::write(project.path().join("edited"), &edit).unwrap();
        rustix::fs::sync();
        once(&mut repro(project.path(), "build --cell test"), 0, &format!("{edit}int value_0"))
    };
    for project in projects.iter().flatten() {
        build(project);
    }
    compare_sizes(
        &format!("Check out {files} files again, after an edit"),
        5,
        ("`git clone --depth 1`", &mut peer),
        ("`repro build`", &|given| projects[given as usize].iter().map(build).sum()),
    );
}
