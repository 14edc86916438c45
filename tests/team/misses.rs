//! Why a cache missed, on a machine that has never seen the entries, and on the pages.

use crate::support::Project;
use crate::support::files::fill;
use crate::support::team::{Seaweed, Team, machine};

const HASHED: &str = "
    - uses: actions/checkout@v4
    - uses: actions/cache@v4
      with: {path: out, key: \"deps-${{ vars.FLAVOUR }}-${{ hashFiles('locks/*') }}\"}
    - run: mkdir -p out; echo built > out/file";

/// Returns the text between the first `start` and the next `<`.
fn after<'a>(page: &'a str, start: &str) -> &'a str {
    page.split_once(start).unwrap_or_else(|| panic!("{page}")).1.split(['<', '"']).next().unwrap()
}

pub fn a_second_machine_learns_from_the_server_why_it_missed(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let first = Project::with_steps(HASHED).on_small_base();
    first.write("locks/a.txt", "1").write("locks/b.txt", "1").commit("locks");
    let build = |project: &Project, replica, options: &str| {
        team.run(project, replica, &format!("build --cell test {options}")).code(0).never_says("warning")
    };
    build(&first, 0, "--push --var FLAVOUR=plain").says("nothing has been saved for these paths yet");
    // Newer entries of other cells must not be the ones that the key is compared with.
    for number in 0..4 {
        team.run(
            machine().write("out/file", "other"),
            0,
            &format!("cache save --key deps-other-{number} out"),
        )
        .code(0);
    }
    let second = machine();
    second.git(&format!("pull -q {} main", first.root.display()));
    second.write("locks/b.txt", "2").commit("bump");
    let second = second.on_small_base();
    build(&second, 1, "--var FLAVOUR=plain")
        .says("locks/b.txt changed since the entry of today")
        .never_says("a.txt");
    second.repro("cache why deps-plain").code(0).says("locks/b.txt changed");

    // The miss was the second replica's, and the first one shows it.
    let list = team.page(0, "/projects/KEY/caches?q=deps-plain");
    let miss = team.page(0, &format!("/projects/KEY/caches/misses/{}", after(&list, "/caches/misses/")));
    assert!(
        miss.contains("<li>locks/b.txt changed</li>") && miss.contains("does not have this key"),
        "{miss}"
    );
    // Both replicas also agree on the history.
    for replica in 0..2 {
        assert!(team.page(replica, "/projects/KEY").contains("1 passed"));
    }
    // An uncommitted file is named on its own machine, and nowhere else.
    build(second.write("locks/unpublished.txt", "1"), 1, "--var FLAVOUR=plain")
        .says("locks/unpublished.txt was added");
    assert!(!team.page(1, "/projects/KEY/caches").contains("unpublished"));

    let restore = |options: &str| team.run(&machine(), 1, &format!("cache restore {options}")).code(1);
    team.run(machine().write("out", "data"), 0, "cache save --key topical --ref topic out").code(0);
    restore("--key topical out").says("in the scope of another ref, refs/heads/topic");
    let causes = restore("--key new --restore-key topi out --json").json()["causes"].take();
    assert_eq!([&causes[1]["key"], &causes[1]["saved_on"]], ["topical", "refs/heads/topic"], "{causes}");
    restore("--key deps-other-1 elsewhere").says("another path list: [out], not [elsewhere]");
    team.run(&machine(), 0, "cache rm deps-other-1").code(0);
    restore("--key deps-other-1 out").says("`deps-other-1` was removed from the server");
}

#[test]
fn an_evicted_entry_is_named_as_the_cause() {
    let team = Team::start(None, "--max-size 1MB");
    let own = machine();
    fill(&own.root.join("out"), 0..1, 1_500_000, 0);
    team.run(&own, 0, "cache save --key large out").code(0).says("The server has it too");
    team.collect();
    team.run(&machine(), 1, "cache restore --key large out")
        .code(1)
        .says("`large` was evicted from the server");
}

#[test]
fn only_what_was_not_sent_again_counts_as_saved() {
    let team = Team::start(None, "");
    let reused = || after(&team.page(0, "/projects/KEY/caches"), "id=\"reused\">").to_owned();
    // Zeros pack well and repeat their chunks, and the artifact repeats the cache. None of that was on the server.
    let project = Project::with_steps(
        "
        - {uses: actions/cache@v4, with: {path: out, key: k}}
        - run: mkdir out; head -c 5000000 /dev/zero > out/zeros; seq 300000 > out/numbers
        - {uses: actions/upload-artifact@v4, with: {name: out, path: out}}",
    );
    team.run(&project.on_small_base(), 0, "build --cell test --push").code(0).never_says("warning");
    assert_eq!(reused(), repro_cache::size(0));

    let own = machine();
    fill(&own.root.join("data"), 0..4, 500_000, 0);
    team.run(&own, 0, "cache save --key one data").code(0);
    assert_eq!(reused(), repro_cache::size(0));
    team.run(own.write("data/new", "new"), 0, "cache save --key two data").code(0);
    assert_eq!(reused(), repro_cache::size(2_000_000));
}
