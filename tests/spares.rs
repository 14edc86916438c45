//! The spare copies that are prepared after a run for the next one, and the clean-up in the background.

use std::fs;

use crate::support::files::{await_empty_scratch, fill, snapshot};
use crate::support::{Project, Run};

/// Waits for the work that earlier commands left, and counts the spares.
fn spares(project: &Project) -> usize {
    project.repro("store stats").code(0);
    await_empty_scratch(&project.home);
    let kept = fs::read_dir(project.home.join("cache")).unwrap().flatten();
    kept.filter(|kept| kept.file_name().to_string_lossy().starts_with("spare-"))
        .map(|kept| fs::read_dir(kept.path()).unwrap().count())
        .sum()
}

#[test]
fn a_second_restore_moves_a_spare_that_equals_a_copy() {
    let project = Project::empty().with_own_store();
    let out = project.root.join("out");
    fill(&out, 0..1100, 50, 1);
    let original = snapshot(&out);
    project.sh("$REPRO cache save --key k out; rm -r out");
    assert_eq!(spares(&project), 0);
    project.command("cache restore --key k out").env("REPRO_NO_BACKGROUND", "1").finish().code(0);
    assert_eq!(spares(&project), 0);
    let rounds =
        [("rm -r out", false), ("echo spoilt > out/0/0; rm -r out", true), ("rm -r out; mkdir out", true)];
    for (clear, has_spare) in rounds {
        project.sh(clear);
        let inodes = project.sh("stat -c %i $REPRO_HOME/cache/spare-*/*/files/0/0/0 || true").stdout;
        assert_eq!(!inodes.is_empty(), has_spare, "{clear}");
        project.sh("$REPRO cache restore --key k out; stat -c %i out/0/0").says(&inodes);
        assert_eq!((spares(&project), snapshot(&out) == original), (1, true), "{clear}");
    }
    project.repro("cache save --key other out").code(0).says(": 0 hashed");
    project.repro("store gc --max-size 2MB").code(0);
    assert_eq!(
        (spares(&project), project.repro("cache list --json").json().as_array().unwrap().len()),
        (0, 2)
    );
}

#[test]
fn a_large_checkout_and_a_cache_follow_edits_and_git_sees_them() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, with: {key: k, path: build}}
        - run: |
            echo ">" $(git diff-files --name-only) / $(git status --porcelain) / $(cat files/0/1 | wc -c) $(ls build | wc -l)
            echo ">" $(git ls-files -s files/0/3 files/0/4 files/1/100 | cut -d ' ' -f 1,3 | sed 's/ 0//')
            old=$(find . -type f ! -path './.git/*' ! -path './build/*' ! -newermt '-2 minutes'); [ -z "$old" ]
            git fsck --no-progress; [ -e build/0 ] || cp -r files/. build; echo spoilt > files/0/2; mv build moved; mv moved build"#,
    );
    fill(&project.root.join("files"), 0..1100, 50, 1);
    project
        .write(".gitignore", "build\nrepro.lock")
        .sh("find files -type f | xargs touch -d 2020-01-01; mkdir -p build");
    project.commit("files");
    let build = |sizes: &str, tracked: &str| {
        project.build("").code(0).marks(&[sizes, tracked]);
        repro_cache::Store::open(&project.home).unwrap().await_tidying().unwrap();
    };
    let committed = "100644 files/0/3 100644 files/0/4 100644 files/1/100";
    build("/ / 50 0", committed);
    build("/ / 50 11", committed);
    project.sh("echo edit > files/0/1; rm -r files/1/100; chmod +x files/0/3; rm files/0/4; mkdir files/0/4; touch files/0/4/new");
    build("/ / 5 11", "100755 files/0/3 100644 files/0/4/new");
    project.git("checkout -f");
    build("/ / 50 11", committed);
}

#[test]
fn a_checkout_stores_a_lost_object_again() {
    let project = Project::with_steps("- uses: actions/checkout@v4\n- run: echo '>' $(cat files/lost)");
    let text = format!("lost in {}", project.root.display());
    fill(&project.root.join("files"), 0..1100, 50, 1);
    project.write("files/lost", &text).commit("files");
    let build = || {
        project.build("").code(0).marks(&[&text]);
        repro_cache::Store::open(&project.home).unwrap().await_tidying().unwrap();
    };
    build();
    crate::support::objects::lose(&project.home, &text);
    // This run has a spare, and the next finds none.
    build();
    build();
    let stored = repro_cache::Store::open(&project.home).unwrap().read_object(repro_model::Digest::of(&text));
    assert_eq!(stored.unwrap(), text.as_bytes());
}
