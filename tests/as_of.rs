//! What `--as-of` does to the runner, to the tools of setup actions and to the branches that steps clone.

use crate::support::Project;
use crate::support::server::Server;

/// On this day `ubuntu-latest` named Ubuntu 24.04.
const DAY: &str = "2025-04-27";

#[test]
fn ubuntu_latest_is_the_release_of_the_day_in_a_run_a_replay_and_a_lock() {
    let project = Project::with_script("echo '>' $ImageOS $(command -v conda)");
    let then = ["ubuntu24 /usr/bin/conda"];
    let run = project.build(&format!("--as-of {DAY} --json")).code(0).marks(&then).run();
    project.repro(&format!("replay {run}")).code(0).marks(&then);
    project.build("").code(0).marks(&["ubuntu26"]);
    project.repro(&format!("lock --as-of {DAY}")).code(0);
    project.build("--locked").code(0).marks(&then);
    project.repro("lock --update").code(0);
    project.build("--locked").code(0).marks(&["ubuntu26"]);
}

#[test]
fn bisect_names_the_move_of_the_label() {
    let project = Project::with_script("command -v conda");
    let found = project.repro(&format!("bisect --cell test --since {DAY} --json")).code(0).json();
    let [culprit] = &found["culprits"].as_array().unwrap()[..] else { panic!("{found}") };
    let named = ["kind", "last_good", "first_bad"].map(|field| culprit[field].as_str().unwrap());
    assert_eq!(named, ["base", "ubuntu:24.04", "ubuntu:26.04"]);
}

#[test]
fn a_setup_action_gives_the_release_of_the_day_or_says_that_there_was_none() {
    let steps = "- {uses: astral-sh/setup-uv@v6, with: {version: '${{ vars.UV }}', enable-cache: false}}\n\
                 - run: echo '>' $(uv --version | grep -o ' 0\\.[0-9]*')";
    let project = Project::with_steps(steps).on("ubuntu-26.04");
    let build = |version: &str| project.build(&format!("--as-of {DAY} --var UV={version}")).code(0);
    build("latest").marks(&["0.6"]).never_says("was not on offer");
    build("0.9").marks(&["0.9"]).says("`uv 0.9.*` was not on offer on 2025-04-27");
}

#[test]
fn a_branch_that_a_step_clones_is_of_the_day_and_later_commits_stay_within_reach() {
    let library = Project::empty();
    let commit = |day: &str| {
        library.sh(&format!("GIT_COMMITTER_DATE={day}T12:00Z git -c user.name=T -c user.email=t@localhost commit --allow-empty -qm {day}"));
        library.git("rev-parse HEAD")
    };
    let [.., newest] = ["2025-01-01", DAY, "2025-04-28"].map(commit);
    library.git("tag v2");
    let server = Server::git(library.folder.path().into(), None);
    let project = Project::with_script(&format!(
        "git clone -q https://git.test/app whole; git clone -q --depth 1 https://git.test/app shallow
         show() {{ git -C $1 log -1 --format=%s $2; }}
         echo '>' $(show whole) $(show shallow) $(show whole v2) $(show whole {newest})
         test $(git ls-remote https://git.test/app main | wc -l) = 1"
    ));
    let then = ["2025-04-27 2025-04-27 2025-04-28 2025-04-28"];
    for allows_filter in [false, true] {
        library.git(&format!("config uploadpack.allowFilter {allows_filter}"));
        project.build(&format!("--as-of {DAY} {}", server.named("git.test"))).code(0).marks(&then);
    }
    project.repro("replay last").code(0).marks(&then);

    let today = ["2025-04-28 2025-04-28 2025-04-28 2025-04-28"];
    let project = project.on("ubuntu-26.04");
    let host = server.named("git.test");
    project
        .build(&format!("--as-of 2024-01-01 {host}"))
        .code(0)
        .marks(&today)
        .says("has no commit of that day");
    // A clean run must see what GitHub would.
    project.repro(&format!("lock --as-of {DAY} {host}")).code(0);
    project.build(&host).code(0).marks(&today);
}

#[test]
#[ignore = "installs a Rust of 1 GB"]
fn rust_and_its_crates_are_of_the_day_unless_cargo_lock_names_them() {
    let project = Project::with_script(
        r#"
        version() { cargo tree -p itoa --depth 0; }
        cargo new -q app; cd app; echo 'itoa = "1"' >> Cargo.toml
        echo ">" $(rustc --version | cut -d' ' -f2) $(version)
        cargo update -q itoa --precise 1.0.15; echo ">" $(version)"#,
    );
    project
        .on("ubuntu-26.04")
        .build("--as-of 2025-02-01")
        .code(0)
        .marks(&["1.84.0 itoa v1.0.14", "itoa v1.0.15"]);
}
