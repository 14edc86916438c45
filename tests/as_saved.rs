//! Files as people save them, folders as people name them, and repositories in unusual states.

use std::fs;

use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::{Project, Run, WORKFLOW};

#[test]
fn line_ends_a_byte_order_mark_and_blank_lines_change_nothing() {
    let site = Site::start();
    site.add_conda("one", &["app 1 2019", "app 2 2019"]);
    site.add_wheel("lib", "1", "");
    site.add_wheel("lib", "2", "");
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: mamba-org/setup-micromamba@v2, with: {environment-file: environment.yml}}
        - shell: bash -el {0}
          env: {KEY: "${{ secrets.KEY }}"}
          run: |
            library=$(/opt/conda/envs/repro/bin/python -c 'import lib; print(lib.VERSION)')
            echo ">" $(app) $library $LEVEL ${#KEY}"#,
    );
    project
        .write(
            "environment.yml",
            format!("name: dev\nchannels:\n- {}/one\ndependencies:\n- app=1\n", site.url),
        )
        .write("requirements.txt", format!("--index-url {}/simple\nlib<2\n", site.url))
        .write("secrets", "KEY=seven-7\n")
        .declare("python = '3.11'\npip = ['-r requirements.txt']\nvars = { LEVEL = 'high' }");
    let build = |options: &str| {
        let built = project.build(&format!("--json --secret-file secrets {options}"));
        built.code(0).marks(&["app 1 1 high 7"]).rootfs()
    };
    let rootfs = build("");
    let names = [WORKFLOW, "repro.toml", "repro.lock", "environment.yml", "requirements.txt", "secrets"];
    let clean = names.map(|name| (name, project.read(name)));
    let forms: [fn(&str) -> String; _] = [
        |text| text.replace('\n', "\r\n"),
        |text| format!("\u{feff}{text}"),
        |text| format!("\n\n{}", text.replace('\n', "\n\n")),
        |text| text.trim_end().into(),
        |text| format!("\u{feff}\r\n{}", text.trim_end().replace('\n', "\r\n")),
    ];
    for form in forms {
        for (name, text) in &clean {
            project.write(name, form(text));
        }
        assert_eq!(build("--locked --offline"), rootfs);
        assert_eq!(project.read("repro.lock"), form(&clean[2].1));
    }
}

#[test]
fn spaces_commas_colons_and_other_letters_work_in_every_path() {
    if !has("busybox") {
        return;
    }
    const ODD: &str = "a b,c:d é=日\\'";
    let mut project = Project::with_job(
        r#"
        container: box
        defaults: {run: {working-directory: "in é, x:y"}}
        steps:
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, with: {key: "k ${{ hashFiles('in é, x:y/*') }}", path: "in é, x:y/out ü"}}
        - run: test -d 'out ü' && echo '> cached'; mkdir -p 'out ü'; cp a* 'out ü'; echo ">" $(cat out*/*) $(cd out*; echo *)
        - {uses: actions/upload-artifact@v4, with: {name: "é, ü", path: "in é, x:y/out ü"}}"#,
    )
    .boxed();
    project.write("in é, x:y/a ñ,;", "content").commit("odd");
    let folder = project.folder.path().join(ODD);
    fs::create_dir(&folder).and_then(|()| fs::rename(&project.root, folder.join(ODD))).unwrap();
    project.root = folder.join(ODD);
    project.home = folder.join("store: é, 1");
    let repro = |arguments: &str| project.command(arguments).env("TMPDIR", &folder).finish().code(0);

    repro("build --cell test").marks(&["content a ñ,;"]);
    repro("build --cell test").marks(&["cached", "content a ñ,;"]);
    repro("bundle last -o '../run: é, 1'");
    repro("replay '../run: é, 1'").says("The outcome matched");
    repro("artifacts last -o 'to: é, 1'");
    assert_eq!(project.read("to: é, 1/é, ü/a ñ,;"), "content");
    repro("cache save --key é 'to: é, 1'");
    fs::remove_dir_all(project.root.join("to: é, 1")).unwrap();
    repro("cache restore --key é 'to: é, 1'");
    assert_eq!(project.read("to: é, 1/é, ü/a ñ,;"), "content");
    repro("store verify");
}

#[test]
fn a_repository_with_no_commit_and_a_detached_head_are_built() {
    let project = Project::empty();
    project.set_script(r#"echo ">" $(cat file) $GITHUB_REF_NAME $(git rev-list --count HEAD)"#);
    project.write("file", "untracked").build("").code(0).marks(&["untracked main 1"]);
    project.git("add -A");
    project.write("file", "staged").build("").code(0).marks(&["staged main 1"]);
    let first = project.commit("first");
    project.write("file", "later").commit("second");
    project.git(&format!("checkout -q {first}"));
    project.build("").code(0).marks(&["staged detached 1"]);
}
