//! `actions/cache` in workflows.

use crate::support::{Project, WORKFLOW, indented, workflow};

/// Creates a project whose job checks out, caches with these inputs, prints `cache-hit` and `out/origin`, and then
/// runs `script`.
fn cached(with: &str, script: &str) -> Project {
    let project = Project::empty();
    set_steps(&project, with, script);
    project.write("requirements.txt", "one").commit("first");
    project
}

fn set_steps(project: &Project, with: &str, script: &str) {
    let steps = format!(
        r#"steps:
  - uses: actions/checkout@v4
  - {{uses: actions/cache@v4, id: cache, with: {{{with}}}}}
  - run: echo "> [${{{{ steps.cache.outputs.cache-hit }}}}] $(cat out/origin 2> /dev/null)"
  - run: |
{}"#,
        indented(script, 6)
    );
    project.write(WORKFLOW, workflow(&steps));
}

const STAMP: &str = "mkdir -p out; echo $GITHUB_REF_NAME $(cat requirements.txt) > out/origin";
const HASHED: &str =
    r#"path: out, key: "deps-${{ runner.os }}-${{ hashFiles('*.txt') }}", restore-keys: deps-"#;

#[test]
fn a_miss_saves_a_hit_restores_and_a_fallback_names_the_file() {
    let project = cached(HASHED, STAMP);
    project
        .build("")
        .code(0)
        .marks(&["[] "])
        .says("nothing has been saved")
        .says("Cache saved as `deps-Linux-");
    project.build("").code(0).marks(&["[true] main one"]).says("Cache not saved");
    project.write("requirements.txt", "two").write("extra.txt", "");
    let cause = "extra.txt was added, requirements.txt changed since the entry of today at";
    project.build("").code(0).marks(&["[false] main one"]).says(cause);
    let why = project.repro("cache why deps-").code(0).says("fell back to deps-Linux-");
    why.says("requirements.txt changed").says("runner.os = `Linux`").says("hashFiles('*.txt') = `");
    project.write("requirements.txt", "three").build("").code(0).marks(&["[false] main two"]);
}

#[test]
fn refs_read_their_own_then_the_base_then_the_default_branch() {
    let project = cached("path: out, key: 'k-${{ github.ref_name }}', restore-keys: k-", STAMP);
    project.build("--ref release").code(0).marks(&["[] "]);
    project.build("").code(0).marks(&["[] "]).says("in the scope of another ref, refs/heads/release");
    project.build("--ref topic").code(0).marks(&["[false] main one"]);
    project.write("event.json", r#"{"pull_request": {"base": {"ref": "release"}}}"#);
    project.build("--event pull_request --payload event.json").code(0).marks(&["[false] release one"]);
    project.build("--event pull_request --payload event.json").code(0).marks(&["[true] 1/merge one"]);
    assert_eq!(project.repro("cache list --json").json()[0]["ref"], "refs/pull/1/merge");
}

#[test]
fn other_causes_of_a_miss_are_named() {
    let project = cached("path: out, key: k", "mkdir out; touch out/a; test -z '${{ vars.FAIL }}'");
    project.build("--var FAIL=1 --json").code(1).outcomes("success success success failure skipped");
    project.build("").code(0).says("a job saves only if it succeeds");
    set_steps(&project, "path: other, key: k", "true");
    let missed = project.build("").code(0).says("another path list: [out], not [other]");
    missed.says("warning: nothing matches the paths to cache: other");
    project.repro("cache rm k").code(0);
    set_steps(&project, r#"path: out, key: "k${{ hashFiles('absent.*') }}""#, "true");
    let missed = project.build("").code(0).says("removed with `repro cache rm`");
    missed.says("warning: hashFiles('absent.*') matches no file");
}

#[test]
fn restore_and_save_are_steps_of_their_own() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - if: hashFiles('absent') != ''
          run: exit 1
        - uses: actions/cache/restore@v3
          id: look
          with: {path: out, key: "k-${{ hashFiles('input') }}", restore-keys: k-, lookup-only: true}
        - run: test ! -e out; echo "> ${{ steps.look.outputs.cache-matched-key != '' }}"; mkdir out
        - uses: actions/cache/save@v5
          with: {path: out, key: "${{ steps.look.outputs.cache-primary-key }}"}
        - {uses: actions/cache/restore@main, with: {path: out, key: never, fail-on-cache-miss: true}}"#,
    );
    let first = project.write("input", "1").build("").code(1).marks(&["false"]).never_says("matches no file");
    first.says("`fail-on-cache-miss` is set, and `never` has no entry").says("Cache saved");
    project.write("input", "2").build("").code(1).marks(&["true"]).says("input changed since");
}

#[test]
fn paths_of_every_form_come_back_as_they_were_whatever_steps_do_to_them() {
    let project = Project::with_steps(
        r#"
        - uses: actions/cache@v1
          id: cache
          with:
            key: k
            path: |
              ~/.tool
              /opt/tool
              /usr/share/common-licenses/BSD
              src/**/*.o
              !~/.tool/logs
        - if: steps.cache.outputs.cache-hit != 'true'
          run: |
            mkdir -p ~/.tool/{logs,empty} /opt/tool src/deep
            touch ~/.tool/logs/a src/deep/{a.o,a.c} ~/.tool/$'\xff'
            echo 'echo tool' > /opt/tool/run; chmod 750 /opt/tool/run; ln -s run /opt/tool/link
            touch -hd '2001-02-03 04:05:06.123456789' /opt/tool/{run,link,.}
            echo ours > /usr/share/common-licenses/BSD
        - if: steps.cache.outputs.cache-hit == 'true'
          run: |
            stat -c '> %N %a %y' /opt/tool{,/run,/link}
            echo ">" $(ls -b ~/.tool) $(ls src/deep) $(cat /usr/share/common-licenses/BSD) $(/opt/tool/link)
            echo broken >> /opt/tool/run; mv ~/.tool ~/moved; rm -r src"#,
    );
    project.build("").code(0);
    for _ in 0..2 {
        project.build("").code(0).marks(&[
            "'/opt/tool' 755 2001-02-03 04:05:06.123456789 +0000",
            "'/opt/tool/run' 750 2001-02-03 04:05:06.123456789 +0000",
            "'/opt/tool/link' -> 'run' 777 2001-02-03 04:05:06.123456789 +0000",
            r"empty \377 a.o ours tool",
        ]);
    }
}

#[test]
fn a_save_after_a_restore_reads_only_what_the_steps_changed() {
    let script = "mkdir -p out; for n in {1..50}; do [ -e out/$n ] || echo $n > out/$n; done; cp requirements.txt out/1";
    let project = cached(HASHED, script);
    project.build("").code(0).says("50 hashed");
    project.write("requirements.txt", "two").build("").code(0).says("): 1 hashed");
}

#[test]
fn no_link_of_a_step_makes_a_save_or_an_upload_read_the_host() {
    let project = Project::with_steps(
        r#"
        - run: |
            mkdir out; touch out/empty; ln -s $HOST/secret out/file; ln -s $HOST out/folder; ln -s $HOST through
            ln -s ../../../../../../../../..$HOST out/up; ln -s /proc/1/root$HOST magic; ln -s /proc proc
          env: {HOST: "${{ vars.HOST }}"}
        - uses: actions/cache/save@v4
          with: {key: k, path: "out\nthrough/*\nthrough/secret\nproc/*\nproc/version"}
        - {uses: actions/cache/save@v4, with: {key: m, path: "magic/*"}}
        - {uses: actions/upload-artifact@v4, with: {path: "out\nthrough\nproc/version"}}"#,
    );
    project.write("../host/secret", "of the host alone");
    let host = project.folder.path().join("host");
    project
        .build(&format!("--var HOST={}", host.display()))
        .code(0)
        .says("`k` (4 files, 0 B)")
        .never_says("as `m`");
    let store = repro_cache::Store::open(&project.home).unwrap();
    assert!(store.read_object(repro_model::Digest::of("of the host alone")).is_err());
    assert_eq!(project.repro("artifacts last --json").json()[0]["bytes"], 0);
}

#[test]
fn a_secret_in_a_key_is_not_stored_and_still_tells_entries_apart() {
    let project = cached("path: out, key: 'k-${{ secrets.SALT }}'", STAMP);
    project.build("--secret SALT=hunter2").code(0).marks(&["[] "]);
    project.build("--secret SALT=hunter2").code(0).marks(&["[true] main one"]);
    project.build("--secret SALT=hunter3").code(0).marks(&["[] "]).says("secrets.SALT changed");
    project.repro("cache list").says("k-***").never_says("hunter");
    project.repro("cache why k- --json").code(0).never_says("hunter");
}

#[test]
fn a_shell_restores_and_never_saves_and_a_bad_key_fails_its_step() {
    let project = cached(HASHED, STAMP);
    project.repro("shell --cell test -- true").code(0);
    project.build("").code(0).marks(&["[] "]);
    project.repro("shell --cell test -- cat out/origin").code(0).says("main one");
    set_steps(&project, "path: out, key: 'a,b'", "true");
    project.build("").code(1).says("holds a comma");
}

#[test]
fn what_a_run_with_skipped_steps_saves_is_no_hit_for_a_whole_run() {
    let project = Project::with_steps(
        r#"
        - {uses: actions/cache@v4, id: cache, with: {path: out, key: k}}
        - run: mkdir -p out; touch out/base
        - {name: Install, if: steps.cache.outputs.cache-hit != 'true', run: touch out/tool}
        - run: echo "> [${{ steps.cache.outputs.cache-hit }}]" $(ls out)"#,
    );
    project.build("--skip Install").code(0).marks(&["[] base"]);
    project.build("--skip Install").code(0).marks(&["[true] base"]);
    project.build("").code(0).marks(&["[] base tool"]).says("with --skip Install");
    project.build("").code(0).marks(&["[true] base tool"]);
}
