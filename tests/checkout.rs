//! The built-in `actions/checkout`.

mod commit;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::server::Server;
use crate::support::{Project, WORKFLOW, indented, workflow};

/// Returns a workflow that checks out with these inputs, then runs the script.
fn checkout(with: &str, script: &str) -> String {
    let script = indented(script, 6);
    workflow(&format!(
        "steps:\n  - uses: actions/checkout@v4\n    with: {{{with}}}\n  - shell: bash\n    run: |\n{script}"
    ))
}

/// Gives the project an `origin` beside it, with all its branches and tags.
fn push_all(project: &Project) {
    project.git("init -q --bare -b main ../origin.git");
    project.git("remote add origin ../origin.git");
    project.git("push -q origin --tags refs/heads/*");
}

#[test]
fn the_working_tree_is_committed_with_its_edits_and_nothing_private() {
    // `git cat-file -e` exits 1 for an absent object, and 128 if it cannot read the repository.
    let project = Project::with_script(
        r#"
        echo ">" $(LC_ALL=C ls) $(cat kept) $(readlink link) $(stat -c %a tool kept)
        git diff-index --exit-code HEAD
        test $(stat -c %.9Y kept tool .github | sort -u | wc -l) = 1; test $(stat -c %Y kept) -gt 1700000000
        test -z "$(git stash list; ls .git/hooks; find .git -type f -links +1; grep -r 'hunter2\|/scratch/' .git /run/repro/origin*)"
        test $(git rev-parse HEAD) = $GITHUB_SHA
        test $(git rev-parse HEAD@{0}) = $(cat .git/refs/heads/main); grep -q $GITHUB_SHA .git/logs/HEAD
        for repository in .git /run/repro/origin.git; do
          git -C $repository cat-file -e $(echo stashed | git hash-object --stdin) && exit 1; test $? = 1
        done
        git fetch -q --deepen 1; echo ">" $(git diff --no-renames --name-status HEAD^)
        "#,
    );
    project
        .write("kept", "old")
        .write("gone", "")
        .write("tool", "")
        .write("moved/file", "")
        .write(".gitignore", "ignored");
    fs::set_permissions(project.root.join("tool"), Permissions::from_mode(0o700)).unwrap();
    fs::File::open(project.root.join("tool")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    project.commit("files");
    project.write("kept", "stashed\n").git("stash -q");
    project.git("remote add origin https://user:hunter2@git.example/team/app");
    project
        .write(".git/hooks/pre-commit", "hunter2")
        .write("kept", "new")
        .write("added", "")
        .write("ignored", "");
    project
        .write("repro.lock", "version = 1")
        .write("../elsewhere/file", "")
        .write("staged", "")
        .git("add staged");
    fs::remove_file(project.root.join("gone")).unwrap();
    fs::remove_dir_all(project.root.join("moved")).unwrap();
    symlink(project.folder.path().join("elsewhere"), project.root.join("moved")).unwrap();
    symlink("kept", project.root.join("link")).unwrap();
    project.build("").code(0).marks(&[
        "added kept link moved staged tool new kept 755 644",
        "A added D gone M kept A link A moved D moved/file A staged",
    ]);
}

fn with_history(project: &Project) -> String {
    let second = project.write("file", "two").commit("second");
    project.git("tag -a v1 -m v1");
    project.git("branch old");
    project.write("file", "three").commit("third");
    push_all(project);
    project.write("file", "edited");
    second
}

const HISTORY: &str = r#"echo ">" $(cat file) $(git rev-list --count HEAD) $(git tag) $(git for-each-ref --format='%(refname:short)' refs/heads refs/remotes)"#;

#[test]
fn ref_and_depth_choose_the_history() {
    let project = Project::new("");
    let second = with_history(&project);
    for (with, expected) in [
        ("", "edited 1 main origin/main"),
        ("fetch-depth: 2", "edited 2 main origin/main"),
        ("fetch-depth: 0", "edited 4 v1 main origin/main origin/old"),
        ("fetch-tags: true", "edited 1 v1 main origin/main"),
        ("ref: old", "two 1 old origin/old"),
        ("ref: v1", "two 1 v1"),
        (&format!("ref: '{second}'"), "two 1"),
    ] {
        project.write(WORKFLOW, checkout(with, HISTORY));
        project.build("").code(0).marks(&[expected]);
    }
    project
        .write(WORKFLOW, checkout("ref: absent", "true"))
        .build("")
        .code(1)
        .says("has no branch, tag or full commit id");
}

#[test]
fn origin_can_be_fetched_from_but_not_pushed_to() {
    let project = Project::with_script(
        r#"
        git fetch -q --unshallow --tags origin; echo ">" $(git describe --abbrev=0) $(git show origin/old:file)
        sudo git push origin HEAD:refs/heads/pushed
        "#,
    );
    with_history(&project);
    project.build("").code(1).marks(&["v1 two"]).says("hint: `origin` is a read-only copy");
    assert_eq!(project.git("branch --list pushed"), "");
}

#[test]
fn rev_builds_a_commit_with_its_own_workflow() {
    let project = Project::with_script(&format!("{HISTORY}\ngit diff-index --quiet HEAD"));
    with_history(&project);
    project.write(WORKFLOW, "broken");
    project.build("--rev old").code(0).marks(&["two 1 old origin/old"]);
    project.build("--rev HEAD").code(0).marks(&["three 1 main origin/main"]);
    project.build("--rev absent").code(2).says("`absent` is no commit");
}

#[test]
fn shallow_clones_worktrees_and_sparse_checkouts_work() {
    let project = Project::new(&checkout(
        "fetch-depth: 0",
        "git fetch -q origin; echo '>' $(cat deep/file) $(git rev-list --count HEAD)",
    ));
    project.write("deep/file", "here").commit("second");
    project.git(&format!("clone -q --depth 1 file://{} ../shallow", project.root.display()));
    project.git("worktree add -q --detach ../linked");
    project.git("sparse-checkout set .github");
    for (folder, expected) in [("../shallow", "here 1"), ("../linked", "here 2"), (".", "here 2")] {
        project.build(&format!("-C {folder}")).code(0).marks(&[expected]).never_says("warning");
    }
}

#[test]
fn a_folder_that_is_no_repositorys_root_is_one_commit() {
    let project = Project::empty();
    let listing = checkout("", "echo '>' $(ls) $(git rev-list --count HEAD) $(git status --porcelain)");
    project.write(".gitignore", "*.o").write("outer", "");
    for folder in ["inner", "../plain"] {
        project
            .write(&format!("{folder}/{WORKFLOW}"), &listing)
            .write(&format!("{folder}/a.c"), "")
            .write(&format!("{folder}/a.o"), "");
    }
    project.build("-C inner").code(0).marks(&["a.c 1"]);
    let library = library(&project, "library");
    project.git(&format!("submodule add -q {} inner/lib", library.root.display()));
    project
        .write("inner/lib/new", "")
        .write(&format!("inner/{WORKFLOW}"), listing.replace("$(ls)", "$(ls lib)"));
    project.build("-C inner").code(0).marks(&["file new 1"]);
    project.build("-C ../plain").code(0).marks(&["a.c a.o 1"]);
    project.write(WORKFLOW, &listing).build("").code(0).marks(&["inner outer 1"]);
}

#[test]
fn path_and_clean_decide_what_is_replaced() {
    let project = Project::with_steps(
        r#"
        - {uses: actions/checkout@v4, id: first, with: {path: a/b, ssh-user: me}}
        - run: touch a/b/built; echo changed > a/b/src/file; echo "> ${{ steps.first.outputs.ref }}"
        - {uses: actions/checkout@v4, with: {path: a/b, clean: false}}
        - run: echo ">" $(ls a/b) $(cat a/b/src/file)
        - uses: actions/checkout@v4
        - run: echo ">" $(ls)
        - {uses: actions/checkout@v4, with: {path: ../escape}}
        "#,
    );
    project.write("src/file", "original");
    (project.build("").code(1).marks(&["refs/heads/main", "built src original", "src"]))
        .says("the input `ssh-user` is not supported")
        .says("`../escape` is not within the workspace");
}

/// Creates a repository, linked under `server/team/`, whose `file` holds its name.
fn library(project: &Project, name: &str) -> Project {
    let library = Project::empty();
    library.write("file", name).commit("first");
    fs::create_dir_all(project.folder.path().join("server/team")).unwrap();
    symlink(library.root.join(".git"), project.folder.path().join(format!("server/team/{name}.git")))
        .unwrap();
    library
}

#[test]
fn submodules_come_from_the_users_clones_or_from_their_server() {
    let project = Project::empty();
    let outer = library(&project, "outer");
    let inner = library(&project, "inner");
    outer.git(&format!("submodule add -q {} inner", inner.root.display()));
    outer.git("config -f .gitmodules submodule.inner.url ../inner.git");
    outer.commit("second");
    let server = Server::git(project.folder.path().join("server"), None);
    project.git(&format!("submodule add -q {}/team/outer.git lib/outer", server.url));
    let script = "echo '>' $(find lib -name file | sort -r | xargs -r cat) $(git submodule status --recursive | grep -c '^ ')";
    project.write(WORKFLOW, checkout("submodules: '${{ vars.depth }}'", script)).commit("first");
    project.write("lib/outer/file", "edited");
    project.build("").code(0).marks(&["0"]);
    project.build("--var depth=true").code(0).marks(&["edited 1"]);
    project.build("--var depth=recursive").code(0).marks(&["inneredited 2"]);
    drop(server);
    project.build("--var depth=true --rev HEAD").code(0).marks(&["outer 1"]);
}

#[test]
fn a_submodule_follows_added_hosts_and_is_not_fetched_offline() {
    let project = Project::new(&checkout("submodules: true", "echo '>' $(cat lib/file)"));
    let library = library(&project, "lib");
    let commit = library.git("rev-parse HEAD");
    let server = Server::git(project.folder.path().join("server"), None);
    project.write(".gitmodules", "[submodule \"lib\"]\npath = lib\nurl = https://git.test/team/lib\n");
    fs::create_dir(project.root.join("lib")).unwrap();
    project.git(&format!("update-index --add --cacheinfo 160000,{commit},lib"));
    project.commit("first");
    let host = server.named("git.test");
    project.build(&host).code(0).marks(&["lib"]);
    project
        .build(&format!("{host} --offline"))
        .code(1)
        .says("lib is not checked out, and cannot be fetched offline");
}

#[test]
fn another_repository_is_fetched_with_the_token() {
    let project = Project::empty();
    let other = library(&project, "other");
    other.git("tag -a v1 -m v1");
    other.write("file", "newer").commit("second");
    let server =
        Server::git(project.folder.path().join("server"), Some("Basic eC1hY2Nlc3MtdG9rZW46aHVudGVyMg=="));
    let with = "repository: team/other, ref: '${{ vars.ref }}', token: '${{ secrets.KEY }}', path: other";
    let script = "cd other; grep -i authorization .git/config && exit 1; echo '>' $(cat file) $(git branch --show-current)";
    project.write(WORKFLOW, checkout(&format!("{with}, github-server-url: '{}'", server.url), script));
    project.build("--secret KEY=hunter2").code(0).marks(&["newer main"]);
    project.build("--secret KEY=hunter2 --var ref=v1").code(0).marks(&["other"]);
    project.build("").code(1).says("`git ls-remote` failed");

    let local = format!("{with}, github-server-url: 'file://{}/server'", project.folder.path().display());
    project.write(WORKFLOW, checkout(&local, script)).build("").code(1).says("is not a repository");
}

#[test]
fn other_branches_get_none_of_the_working_tree() {
    let project = Project::new(&checkout(
        "ref: '${{ vars.ref }}', fetch-depth: 0",
        "echo '>' $(cat file) $GITHUB_REF_NAME $(git rev-list --count origin/main..)",
    ));
    project.write("file", "base").commit("second");
    project.git("switch -q -c topic");
    project.write("file", "edited");
    project.build("--var ref=main").code(0).marks(&["base topic 0"]);
    project.commit("third");
    project.git("switch -q --detach");
    project.build("").code(0).marks(&["edited detached 1"]);
}

#[test]
fn a_relative_submodule_of_a_project_with_no_server_is_not_guessed() {
    let project = Project::new(&checkout("submodules: true", "true"));
    project
        .write(".gitmodules", "[submodule \"lib\"]\npath = lib\nurl = ../lib\n")
        .write("lib/.keep", "")
        .git("add .gitmodules");
    project.git(&format!("update-index --add --cacheinfo 160000,{},lib", "1".repeat(40)));
    project.git("commit -q -m second");
    project.build("").code(1).says("git submodule update --init");
}
