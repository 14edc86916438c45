//! `repro build --keep`

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::{KEEP, c_project};
use crate::support::packages::Site;
use crate::support::{Project, Run, WORKFLOW};

#[test]
fn an_edit_rebuilds_only_what_it_touches() {
    let project = c_project();
    let all = ["configure", "a", "b", "plain one"];
    let first = project.build("--keep --json").code(0).marks(&all);
    assert_eq!(first.json()["cells"][0]["deviations"], json!(["kept"]));
    project.build(KEEP).code(0).marks(&["plain one"]).never_says("afresh");
    project.write("word.h", "#define WORD \"two\"\n");
    project.build(KEEP).code(0).marks(&["b", "plain two"]).says("Updated among the kept files: word.h");
    project.write("word.h", "#error no\n").build(KEEP).code(1).says("repro shell --cell ci/test --keep");
    project.repro("replay last").code(2).says("among kept files");
    project.git("checkout word.h");
    project.build(KEEP).code(0).marks(&["b", "plain one"]);

    // The step with `mkdir build` runs again, among what it made before.
    project
        .write("rules", project.read("rules") + "\n")
        .build(KEEP)
        .code(0)
        .marks(&["configure", "plain one"]);
    project.git("mv a.c c.c");
    project.write("rules", project.read("rules").replace("a.o", "c.o"));
    project.build(KEEP).code(0).marks(&["configure", "c", "plain one"]);

    let all = ["configure", "c", "b", "plain one"];
    project.write(WORKFLOW, project.read(WORKFLOW).replace("cp rules", "cp -f rules"));
    project.build(KEEP).code(0).marks(&all).says("afresh without the kept files, because step 2 has changed");
    project.build("--keep --fresh").code(0).marks(&all);
    project.build("").code(0).marks(&all);
    project.build(KEEP).code(0).marks(&["plain one"]);
    project.build("--fresh").code(0);
    project.build(KEEP).code(0).marks(&all).never_says("afresh");
    project.build("--keep --secret KEY=hunter2-hunter2").code(2).says("with secrets cannot keep its files");
}

#[test]
fn installs_are_skipped_until_their_requirements_pins_or_layers_change() {
    let site = Site::start();
    site.release(&["one 1.0 2020", "two 1.0 2020"]);
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/setup-python@v5, with: {python-version-file: version}}
        - run: pip install -i http://site.test/simple --trusted-host site.test -r needs.txt
        - name: Test
          run: python -c 'import app, one, sys; print(">", app.WORD, one.VERSION, sys.version_info[1])'"#,
    );
    project
        .write("version", "3.12\n")
        .write("needs.txt", "one\ntwo\n")
        .write("app.py", "WORD = 'a'\n")
        .commit("app");
    let build = || project.build(&format!("--keep {}", site.option()));
    // The first kept run takes the stored step of this one, and must still learn what that step reads.
    project.build(&site.option()).code(0);
    build().code(0).marks(&["a 1.0 12"]).says("its stored result is taken");
    // Python's bytecode would hide an edit of the same size within the same second.
    for word in ["b", "c"] {
        project.write("app.py", format!("WORD = '{word}'\n"));
        build().code(0).marks(&[&format!("{word} 1.0 12")]).never_says("afresh").never_says("satisfied");
    }

    site.release(&["one 2.0 2021"]);
    project.repro(&format!("lock --update one {}", site.option())).code(0);
    build().code(0).marks(&["c 2.0 12"]).says("repro.lock has another pin for one");
    project.write("needs.txt", "two\n");
    build().code(1).says("step 3 reads needs.txt, which has changed").says("No module named 'one'");
    project.write("version", "3.12 \n");
    build().code(1).says("step 2 reads version, which has changed");
}

#[test]
fn what_files_cannot_keep_is_done_again() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, with: {path: cached, key: "${{ github.run_id }}"}}
        - run: echo "> patch"; sed -i 's/^/patched /' word; mkdir cached; touch cached/file
        - run: echo "> serve"; (sleep 86399 &) > /dev/null 2>&1; cp word copy
        - {name: Test, run: 'echo "> $(cat word), $(cat copy), $(pgrep -c sleep)"; test -e cached/file'}"#,
    );
    project.write("word", "one\n").commit("word");
    let all = ["patch", "serve", "patched one, patched one, 1"];
    project.build(KEEP).code(0).marks(&all);
    project.build(KEEP).code(0).marks(&all).says("Put back, since a step or a shell had changed them: word");
    project.repro("cache list").code(0).never_says("cached");

    project.set_script(
        "echo '> link'; ln -s word link; mkdir twice; mkdir twice 2> /dev/null || echo '> refused'",
    );
    project.build(KEEP).code(0).marks(&["link", "refused"]);
    let again = project.build(KEEP).code(0).marks(&["link", "link", "refused"]);
    again.says("step 2 has met what it made in an earlier run");
    project.write(WORKFLOW, project.read(WORKFLOW).replace("ln -s", "ln -sf"));
    project.build(KEEP).code(0).marks(&["link", "refused"]).never_says("afresh");
    project.set_script("echo the table already exists; false").build(KEEP).code(1).says("afresh");
    project.build(KEEP).code(1).never_says("afresh");
}

#[test]
fn habits_of_real_workflows_give_what_fresh_files_give() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: cp link linked
        - run: python3 generate.py > generated
        - run: cp -r source stage; mkdir -p out; cp word out/app
        - if: hashFiles('off') == ''
          run: echo on > switch
        - run: chmod +x script; echo made > new; mv new settings
        - name: Test
          run: |
            python3 -c 'import helper'; mv out/app final
            echo ">" $(./script) $(cat linked generated stage/file final settings switch 2> /dev/null)"#,
    );
    project.write("script", "#!/bin/sh\necho ran").write("settings", "tracked\n").write("word", "word\n");
    project.write("source/file", "first\n").write("helper.py", "WORD = 'a'").write("generate.py", "");
    symlink("word", project.root.join("link")).unwrap();
    project.commit("files");
    let gives = |expected| project.build(KEEP).code(0).marks(&[expected]);
    gives("ran word first word made on");
    gives("ran word first word made on").never_says("afresh");
    project.write("source/file", "second\n").write("generate.py", "import helper; print(helper.WORD)");
    gives("ran word a second word made on").never_says("afresh");
    project.write("helper.py", "WORD = 'b'");
    gives("ran word b second word made on").never_says("afresh");
    project.sh("ln -sf source/file link");
    gives("ran second b second word made on").never_says("afresh");
    project.write("off", "off");
    gives("ran second b second word made").says("step 5 has left files, and is skipped now");
}

#[test]
fn a_wheel_that_is_built_again_is_installed_again() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/setup-python@v5, with: {python-version: '3.12'}}
        - run: mkdir -p out; zip -qr out/app-1-py3-none-any.whl app.py app-1.dist-info
        - run: pip install --no-index --find-links out app
        - {name: Test, run: "cd /; python -c 'import app'"}"#,
    );
    project.write("app-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: app\nVersion: 1\n");
    project.write("app-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
    project.write("app-1.dist-info/RECORD", "").write("app.py", "print('> one')").commit("app");
    project.build(KEEP).code(0).marks(&["one"]);
    project.write("app.py", "print('> two')").build(KEEP).code(0).marks(&["two"]).never_says("afresh");
}

#[test]
fn after_random_edits_and_switches_the_kept_sources_are_a_fresh_checkouts() {
    const LIST: &str = "find . -name .git -prune -o -name repro.lock -o -printf '%y %m %p %l\\n' | sort
        find . -name .git -prune -o -type f ! -name repro.lock -exec sha256sum {} + | sort
        git rev-parse HEAD; git status --porcelain";
    let project = Project::with_script(&format!("{LIST}\necho damage >> a || true"));
    let listing = |arguments| {
        let run = project.build(&format!("--json {arguments}")).code(0).never_says("afresh").run();
        project.repro(&format!("logs {run} --step 2")).code(0).stdout
    };
    project.write("a", "first").write(".gitignore", "/repro.lock\n").commit("a");
    project.git("branch other");
    let random = &mut fastrand::Rng::with_seed(7);
    let names = ["a", "b", "sub/c", "sub/deep/d", "other/e"];
    for round in 0..8 {
        for _ in 0..3 {
            let [one, other] = [(); 2].map(|()| project.root.join(names[random.usize(1..names.len())]));
            fs::create_dir_all(other.parent().unwrap()).unwrap();
            match random.u8(..5) {
                0 => fs::remove_file(other).ok(),
                1 => fs::rename(one, other).ok(),
                2 => symlink("nowhere", other).ok(),
                _ if other.is_symlink() => fs::remove_file(other).ok(),
                _ => fs::write(other, round.to_string()).ok(),
            };
        }
        if round % 3 == 2 {
            project.commit("round");
            project.git(if round % 2 == 0 { "switch -q other" } else { "switch -q main" });
        }
        assert_eq!(listing(KEEP), listing(""), "round {round}");
    }
}

#[test]
fn an_ordinary_user_keeps_roots_files_and_the_store_can_evict_them() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: echo "> make"; sudo mkdir /srv; sudo cp word /srv/word
        - {name: Test, run: 'echo "> $(cat /srv/word) $(stat -c %u /srv/word)"'}"#,
    );
    project.write("word", "one").declare(&project.small_base()).commit("word");
    let Some(mut first) = project.with_subordinate_ids("build --cell test --keep") else { return };
    first.finish().code(0).marks(&["make", "one 0"]);
    let run = |arguments| project.with_subordinate_ids(arguments).unwrap().finish().code(0);
    run("build --cell test --keep").marks(&["one 0"]);
    project.write("word", "two");
    run("build --cell test --keep").marks(&["make", "two 0"]).never_says("afresh");
    run("store gc --max-size 0");
    let left = project.folder.path().join("own-store/cache").read_dir().unwrap().flatten();
    assert_eq!(left.filter(|folder| folder.file_name().to_string_lossy().starts_with("kept-")).count(), 0);
}
