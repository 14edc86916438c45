//! `repro export`.

use std::fs;

use serde_json::json;

use crate::support::images::{has, layer, skopeo, unpack};
use crate::support::{Project, Run};

#[test]
fn an_export_has_the_same_bytes_from_any_store_and_others_read_it() {
    if !has("busybox skopeo umoci") {
        return;
    }
    let project = Project::with_job(
        "container: box\nenv: {TOKEN: '${{ secrets.TOKEN }}'}\nsteps: [uses: actions/checkout@v4, run: exit 1]",
    );
    let source = project
        .image("box", &[&layer(&["a=content", "b=>a", "bin/.wh.vi="])], json!({"Env": ["OWN=kept"]}))
        .name();
    project.write("repro.toml", format!("[images]\nbox = '{source}'\n[[env]]\nvars = {{DECLARED = 'too'}}"));
    let exported =
        project.repro("export --cell test -o ../one --secret TOKEN=not-for-images --json").code(0).json();
    project
        .unprivileged("export --cell test -o ../two")
        .finish()
        .code(0)
        .says(exported["digest"].as_str().unwrap());
    project.sh("diff -r ../one ../two");

    let config = skopeo(&format!("inspect --config {}", project.layout("one").name())).json();
    let names: Vec<&str> = config["config"]["Env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it.as_str().unwrap().split('=').next().unwrap())
        .collect();
    assert_eq!(names, ["OWN", "DECLARED", "PATH"]);
    let root = unpack(&project.layout("one"));
    assert_eq!(
        (fs::read_to_string(root.join("b")).unwrap(), root.join("bin/vi").exists()),
        ("content".into(), false)
    );

    project.repro("export --cell test -o ../one --tag v2").code(0);
    assert_eq!(project.read("../one/index.json").matches("ref.name").count(), 2);
    project.repro("export --cell test -o .").code(2).says("it has other files");
    project.repro("export --cell test -o ../one --tag a/b").code(2).says("is no tag");
}

#[test]
#[ignore = "packs and unpacks a base, which takes 2 GB"]
fn an_exported_cell_runs_as_a_container_with_its_tools() {
    let project = Project::with_steps("- {uses: actions/setup-python@v5, with: {python-version: '3.12'}}");
    project.repro("export --cell test -o ../one").code(0);
    project.repro("export --cell test -o ../two").code(0);
    project.sh("diff -r ../one ../two");
    assert!(unpack(&project.layout("one")).join("usr/bin/make").exists());

    let user = Project::with_job("container: cell\nsteps: [run: 'sudo -E python -V; cc --version']")
        .with_own_store();
    user.stand_in("cell", &project.layout("one").name()).build("").code(0).says("Python 3.12");
}
