//! The commit under test: what GitHub would have after `git add -A`, a commit and a push.

use std::fs;

use super::{checkout, push_all};
use crate::support::{Finished, Project, WORKFLOW};

/// Returns the words of the first line that starts with `> `.
fn words(built: &Finished) -> Vec<String> {
    let line = built.stdout.lines().chain(built.stderr.lines()).find_map(|line| line.strip_prefix("> "));
    line.unwrap().split(' ').map(String::from).collect()
}

/// Returns whether the last run's record holds the text. It searches the workspace's top folder and git's objects in
/// a shell on that run, and the bundle's raw bytes.
fn is_in_last_record(project: &Project, text: &str) -> bool {
    let search = format!(
        "for dir in .git /run/repro/origin.git; do git --git-dir $dir cat-file --batch-all-objects --batch; done \
         2> /dev/null | cat - $(ls -Ap | grep -v /) | grep -ac {text} || true"
    );
    project.repro("bundle last -o ../last.repro --with-untracked").code(0);
    let bundle = fs::read(project.root.join("../last.repro")).unwrap();
    String::from_utf8_lossy(&bundle).contains(text)
        || project.repro(&format!("shell last -- sh -c '{search}'")).code(0).stdout != "0\n"
}

#[test]
fn bytes_and_modes_are_those_of_a_clone() {
    let project = Project::with_script(
        r#"
        echo ">" $(stat -c %a script tool) $(cat crlf lf run.bat | tr '\r\n' RN) $(cat coded local assumed new.coded)
        test -z "$(git status --porcelain)"; git fetch -q origin"#,
    );
    project.sh(r#"
        echo 'run.bat eol=crlf' > .gitattributes; echo '*coded filter=rot' >> .gitattributes
        git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'
        git config core.autocrlf true; git config core.safecrlf false
        printf 'a\r\n' > crlf; echo b > lf; echo c > run.bat; echo plaintext > coded
        echo shared | tee local > assumed; touch script tool; chmod +x tool"#);
    project.commit("files");
    project.sh("
        git config core.fileMode false; chmod +x script; chmod -x tool
        git update-index --skip-worktree local .github/workflows/ci.yml; git update-index --assume-unchanged assumed
        echo my-settings | tee local assumed .github/workflows/ci.yml; echo plaintext > new.coded");
    project.build("").code(0).marks(&["644 755 aNbNcRN cynvagrkg shared shared cynvagrkg"]);
    assert!(is_in_last_record(&project, "cynvagrkg"));
    assert!(!is_in_last_record(&project, "plaintext"));
    assert!(!is_in_last_record(&project, "my-settings"));

    // A change of attributes alone changes files.
    project.write(".gitattributes", "lf eol=crlf\n*coded filter=rot");
    project.build("").code(0).says("> 644 755 aNbRNcN ");
}

#[test]
fn edits_are_a_repeatable_commit_that_only_the_cell_has() {
    let project = Project::new(&checkout(
        "fetch-depth: '${{ vars.depth }}'",
        r#"
        echo ">" $GITHUB_SHA $(git log --format=%H) $(git ls-files new)
        git diff --exit-code; git diff-index --exit-code HEAD; test -z "$(git status --porcelain)"; git fsck --no-dangling
        test "$(git rev-parse HEAD origin/topic | uniq) $(git log -1 --format=%s)" = \
          "$(jq -r '.after + " " + .head_commit.message' $GITHUB_EVENT_PATH)"
        if [ ${{ vars.depth }} = 1 ]; then
          if git cat-file -e ${{ github.event.before }}; then exit 1; fi
        fi
        if [ ${{ vars.depth }} != 0 ]; then git fetch -q --unshallow origin; fi
        test "$(git diff --name-only origin/main...HEAD | xargs)" = "file new""#,
    ));
    let first = project.write("file", "old").commit("second");
    project.git("switch -q -c topic");
    push_all(&project);
    project
        .write("file", "edited")
        .write("new", "")
        .write(".git/hooks/post-index-change", "#!/bin/sh\ntouch .git/hooked");
    project.sh("chmod +x .git/hooks/*; git config core.splitIndex true");
    let contents = || project.sh("find .git -type f | sort | xargs sha256sum").stdout;
    let untouched = contents();

    let built = project.build("--var depth=1 --json").code(0);
    let edits = &words(&built)[0];
    assert_eq!(words(&built), [edits, edits, "new"]);
    assert_eq!(built.json()["cells"][0]["sha"], first);
    project.sh("touch -d 2020-01-01 file new");
    assert_eq!(words(&project.build("--var depth=2").code(0)), [edits, edits, &first, "new"]);
    project.build("--var depth=0").code(0).says(&format!("> {edits} {edits} {first} "));
    project.build("--var depth=1").code(0);
    project.repro("replay last").code(0).says(edits);
    assert_eq!(contents(), untouched);
}

#[test]
fn the_same_edits_are_checked_out_again_without_git_and_any_other_input_is_seen() {
    let project = Project::new(&checkout(
        "fetch-depth: '${{ vars.depth }}'",
        r#"echo ">" $(cat new) $(git branch --show-current) $(git rev-list --count HEAD) $(git status --porcelain)"#,
    ));
    let build = |depth: u32| project.build(&format!("--var depth={depth} -vv")).code(0);
    project.write("new", "one");
    build(1).marks(&["one main 1"]).says("read-tree");
    build(1).marks(&["one main 1"]).never_says("read-tree");
    build(2).marks(&["one main 2"]);
    project.write("new", "two");
    build(2).marks(&["two main 2"]);
    project.git("switch -q -c topic");
    build(2).marks(&["two topic 2"]);
}

#[test]
fn an_edit_that_holds_a_secret_stays_out_of_the_store() {
    let project = Project::with_steps(
        "- uses: actions/checkout@v4\n- run: git fetch -q origin; git show HEAD:.env | grep -qF '${{ secrets.KEY }}'",
    );
    let secret = format!("key{:016x}", fastrand::u64(..));
    project.write(".env", format!("{}KEY={secret}\n", "A=1\n".repeat(16_378))).write("other", "fine");
    project.build(&format!("--secret KEY={secret}")).code(0).says("the record leaves out");
    let search =
        "git show HEAD:other; git cat-file -e HEAD:.env; git -C /run/repro/origin.git cat-file -e HEAD:.env";
    let failed = "cat .env; git show HEAD:.env; git -C /run/repro/origin.git show HEAD:.env";
    project.repro(&format!("shell last -- sh -c '{search}; {failed}'")).says("fine").never_says(&secret);
}

/// Creates a project whose `origin/main` has renamed a function, while the local `main` is behind and `topic` is
/// checked out. Also returns the commit of `origin/main`.
fn diverged(workflow: &str) -> (Project, String) {
    let project = Project::new(workflow);
    project.write("lib.sh", "old() { :; }\n").write("notes", "one\n").commit("second");
    project.git("branch topic");
    let base = project.write("lib.sh", "new() { :; }\n").write("notes", "two\n").commit("rename");
    push_all(&project);
    project.git("reset -q --hard topic");
    project.git("switch -q topic");
    (project, base)
}

#[test]
fn a_pull_request_is_merged_into_what_origin_has() {
    let (project, base) = diverged(&checkout(
        "fetch-depth: 0",
        r#"
        echo ">" $GITHUB_SHA $(git rev-parse HEAD HEAD^1 origin/main HEAD^2 origin/topic) \
          $(jq -r '.pull_request | .base.sha, .head.sha' $GITHUB_EVENT_PATH)
        git fsck --no-dangling; git diff-index --exit-code HEAD
        . ./lib.sh; . ./test.sh"#,
    ));
    let head = project.write("test.sh", "old\n").commit("test");
    let built = project.build("--event pull_request --json").code(1).says("old: command not found");
    let merge = &words(&built)[0];
    assert_eq!(words(&built), [merge, merge, &base, &base, &head, &head, &base, &head].map(String::as_str));
    assert_eq!(built.json()["cells"][0]["sha"], head);
    project.build("--event pull_request --rev topic").code(1).says(merge);

    // A resumed run has the base's files too, and the commit that a new build has.
    project.write("test.sh", "new\n");
    let resumed = words(&project.repro("resume last").code(0).says("your edits to test.sh:"));
    project.repro("replay last").code(0);
    assert_eq!(words(&project.build("--event pull_request").code(0)), resumed);
    assert!(resumed[0] == resumed[1] && resumed[0] != *merge && resumed[7] != head);

    let refused = project.write("notes", "three\n").build("--event pull_request").code(2);
    refused.says("conflicts with origin/main, so GitHub would not test it:\n  notes\n").never_says("lib.sh");
    project.repro("cells --event pull_request").code(0);
    project.build("--event pull_request --dry-run").code(2).says("notes");
    project.write("../event.json", r#"{"pull_request": {"base": {"ref": "absent"}}}"#);
    project.build("--event pull_request --payload ../event.json").code(2).says("origin/absent, is not in");
}

#[test]
fn a_pull_request_takes_its_workflows_and_actions_from_the_merge() {
    let caller = |event: &str, word: &str| {
        format!(
            "on: {event}\njobs:\n  test:\n    runs-on: ubuntu-latest\n    steps:\n    - uses: actions/checkout@v4\n    \
             - uses: $/act\n    - run: echo '>' {word} $GITHUB_REF $(ls); test $GITHUB_SHA = $(git rev-parse HEAD)\n"
        )
    };
    let action = |word| format!("runs: {{using: composite, steps: [{{shell: sh, run: echo '>' {word}}}]}}");
    for (event, expected) in [
        ("pull_request", "new refs/pull/1/merge act mine"),
        ("pull_request_target", "new refs/heads/main act"),
    ] {
        let project = Project::new(&caller(event, "old"));
        project.write("act/action.yml", action("old")).commit("second");
        project.git("branch topic");
        project.write(WORKFLOW, caller(event, "new")).write("act/action.yml", action("new")).commit("third");
        project.git("switch -q topic");
        project.write("mine", "").build("").code(0).marks(&["new", expected]);
        project.build(&format!("--event {event}")).code(0).marks(&["new", expected]);
    }
}

#[test]
fn a_push_starts_from_what_origin_has() {
    let project = Project::with_script(
        r#"echo ">" $(jq -r '.before, .created, .commits[].message' $GITHUB_EVENT_PATH)"#,
    );
    let first = project.git("rev-parse HEAD");
    let tip = project.commit("pushed");
    project.git("tag v1");
    push_all(&project);
    project.build("").code(0).marks(&[&format!("{first} false pushed")]);
    project.commit("one");
    project.commit("two");
    project.build("").code(0).marks(&[&format!("{tip} false one two")]);
    project.build("--ref topic").code(0).marks(&[&format!("{} true one two", "0".repeat(40))]);

    project.build("--ref v1").code(2).says(&format!("the tag v1 is at {tip:.10}")).says("--rev v1");
    project.build("--rev v1").code(0);
}

#[test]
fn what_was_never_pushed_is_in_no_checkout_and_no_record() {
    let project = Project::new(&checkout(
        "fetch-depth: 0",
        "git fetch -q --tags origin; echo '>' $(git for-each-ref --format='%(refname:short)')",
    ));
    project.git("tag v1");
    project.git("branch shared");
    push_all(&project);
    project.git("switch -q -c mine");
    project.write("plans", "unpushed").commit("mine");
    project.git("tag draft");
    // The mirror of `origin` now has this branch.
    project.build("").code(0).marks(&["mine origin/main origin/mine origin/shared v1"]);
    assert!(is_in_last_record(&project, "unpushed"));
    project.git("switch -q main");
    project.build("").code(0).marks(&["main origin/main origin/shared v1"]);
    assert!(!is_in_last_record(&project, "unpushed"));

    // Only a remote on this machine can be asked for its tags.
    project.git("tag local");
    project.build("").code(0).marks(&["main origin/main origin/shared v1"]);
    project.git("remote set-url origin https://git.example/team/app");
    project.build("").code(0).marks(&["main origin/main origin/shared local v1"]);
    project.git("remote remove origin");
    project.build("").code(0).marks(&["main origin/main local v1"]);
}

#[test]
fn a_sparse_checkout_has_only_what_it_names() {
    let project = Project::new("");
    for path in ["top", "a/beside", "a/b/deep/file", "a/c/file", "d/file.md"] {
        project.write(path, "");
    }
    let script = "echo '>' $(find * -type f | sort); changes=$(git status --porcelain); test -z \"$changes\"";
    for (with, expected) in [
        (r#"sparse-checkout: "a/b\na/b/deep/""#, "a/b/deep/file a/beside top"),
        ("sparse-checkout: '*.md', sparse-checkout-cone-mode: false", "d/file.md"),
    ] {
        project
            .write(WORKFLOW, checkout(with, script))
            .build("")
            .code(0)
            .marks(&[expected])
            .never_says("warning");
    }
}

#[test]
fn files_in_lfs_are_pointers_unless_they_are_asked_for() {
    let project = Project::new(&checkout(
        "lfs: '${{ vars.lfs }}'",
        "echo '>' $(head -c 7 data.bin) $(git status --porcelain)",
    ));
    let name = repro_model::Digest::of("content").hex();
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{name}\nsize 7\n");
    project.write(".gitattributes", "*.bin filter=lfs -text").write("../pointer", pointer);
    project.git("config filter.lfs.clean 'cat > /dev/null; cat ../pointer'");
    project.write("data.bin", "content").commit("data");
    project.build("").code(0).marks(&["version"]);
    project.build("--var lfs=true").code(1).says("the LFS file data.bin is not in your repository");
    project.write(&format!(".git/lfs/objects/{}/{}/{name}", &name[..2], &name[2..4]), "content");
    project.build("--var lfs=true").code(0).marks(&["content"]);
}
