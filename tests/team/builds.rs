//! Builds and runs that pass through the server.

use std::fs;

use crate::support::packages::Site;
use crate::support::small::is_full;
use crate::support::team::{Seaweed, Team, machine};
use crate::support::{Project, Run};

pub fn another_machine_builds_and_replays_with_only_the_server_in_reach(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let site = Site::start();
    site.add_wheel("lib", "1.0", "");
    site.add_conda("own", &["app 1 2019"]);
    site.write("tool.sh", "echo tool");
    let install = match is_full() {
        true => "sudo apt-get install -qq hello; pip install -qi https://site.test/simple lib; hello",
        false => "true",
    };
    let steps = r#"
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, id: cache, with: {path: out, key: built}}
        - run: INSTALL; mkdir -p out; test -e out/a || head -c 9 /dev/urandom > out/a
        - {uses: actions/upload-artifact@v4, with: {path: out}}
        - run: echo ">" $(app) $(curl -sS https://site.test/tool.sh | sh) ${{ steps.cache.outputs.cache-hit }}; test ! -e red"#;
    let first = Project::with_steps(&steps.replace("INSTALL", install));
    let host = site.option();
    let base = first.small_base();
    first.declare(&format!("{base}\nconda = ['app']\nchannels = ['{}/own']", site.url)).commit("declared");
    let green = team
        .run(&first, 0, &format!("build --cell test --push --json {host}"))
        .code(0)
        .never_says("warning:")
        .json();
    first.commit("locked");
    let push = format!("build --cell test --push --json {host}");
    team.run(first.write("red", ""), 0, &push).code(2).says("holds files that git does not track:\n  red");
    let red = team.run(&first, 0, &format!("{push} --with-untracked")).code(1);
    let red = red.json()["cells"][0]["url"].take();
    drop(site);
    fs::remove_dir_all(first.layout("small").0).ok();

    let second = machine();
    second.git(&format!("pull -q {}", first.root.display()));
    let cut_off = |arguments: &str| {
        let mut command = team.client(&second, 1, &team.admin, arguments);
        command
            .env("REPRO_DEBIAN_MIRROR", "http://127.0.0.1:9")
            .env_remove("REPRO_DEBIAN_SECURITY_MIRROR")
            .finish()
    };
    let expected = ["app 1 tool true"];
    let built = cut_off(&format!("build --cell test --locked --json {host}")).code(0).marks(&expected);
    assert_eq!(
        built.says("from the server").never_says("Downloading").never_says("warning:").rootfs(),
        green["cells"][0]["rootfs"]
    );
    second.build(&format!("--locked --offline {host}")).code(0).marks(&expected);

    let red = red.as_str().unwrap();
    cut_off(&format!("replay {red}")).code(2).says("is not sent to");
    let by_link = |arguments: &str| second.command(arguments).env("REPRO_TOKEN", &team.admin).finish();
    by_link(&format!("replay {red}")).code(1).marks(&expected).says("The outcome matched");
    by_link(&format!("diff {} {red}", green["cells"][0]["url"].as_str().unwrap()))
        .code(0)
        .says("red was added");
    by_link(&format!("artifacts {red} -o got")).code(0);
    assert!(second.root.join("got/artifact/a").exists());
    cut_off(&format!("pull {}", &green["cells"][0]["run"].as_str().unwrap()[..6]))
        .code(0)
        .says("is in the store");
    cut_off("pull 0123456789").code(3).says("it has no run");

    // A layer that the server lacks is built from its package files. That needs a Debian base, which only the full
    // form has.
    if is_full() {
        let lock = second.read("repro.lock");
        let digest = lock.lines().rfind(|line| line.starts_with("digest = ")).unwrap();
        second.write("repro.lock", lock.replace(digest, ""));
        cut_off("shell --cell test -- app").code(0).says("Taking packages from the server").says("app 1");
    }
    second.repro("store verify").code(0);
}

#[test]
#[ignore = "pushes and pulls a base and Python"]
fn pip_packages_come_from_the_server_without_their_installer() {
    let team = Team::start(None, "");
    let second = machine();
    let first = Project::with_steps("- run: python -c 'import six'");
    first.declare("python = '3.11'\npip = ['six']").commit("declared");
    team.run(&first, 0, "build --cell test --push").code(0);
    first.commit("locked");
    second.git(&format!("pull -q {}", first.root.display()));
    team.run(&second, 1, "build --cell test --locked").code(0).never_says("Downloading");
    team.run(&second, 1, "lock").code(0);
    assert_eq!(second.read("repro.lock"), first.read("repro.lock"));
}

#[test]
fn entries_of_edits_and_runs_with_secrets_stay_on_the_machine() {
    let team = Team::start(None, "");
    let other = machine();
    let project = Project::with_steps(
        "- {uses: actions/cache@v4, with: {path: out, key: 'k${{ vars.KEY }}', restore-keys: '${{ vars.FROM }}'}}\n\
         - run: echo ${{ vars.KEY }} > out\n- {name: Extra, run: 'true'}",
    ).on_small_base();
    let build = |options: &str| team.run(&project, 0, &format!("build --cell test --push {options}")).code(0);
    let shared = || {
        let entries = team.run(&other, 1, "cache list --json").json();
        entries
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["key"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    build("--var KEY=skip --skip Extra").says("the entry `kskip` stays on this machine");
    build("--var KEY=dated --as-of 2024-01-01").says("`kdated` stays");
    project.write("edit", "");
    build("--var KEY=edited").says("`kedited` stays");
    fs::remove_file(project.root.join("edit")).unwrap();
    build("--var KEY=heir --var FROM=kedit").says("`kheir` stays");
    build("--var KEY=secret --secret KEY=hunter22").says("only its layers are pushed").never_says("Pushed");
    team.run(&project, 0, "push last").code(2).says("--had-secrets");
    team.run(&project, 0, "build --cell test --var KEY=unpushed").code(0);
    assert_eq!(shared(), "");

    team.run(&project, 0, "push last").code(0).says("/runs/");
    build("--var KEY=token --secret GITHUB_TOKEN=hunter22").says("Pushed ci/test");
    build("--var KEY=secret --secret KEY=hunter22 --had-secrets");
    assert_eq!(shared(), "ksecret ktoken kunpushed");
    project.build("--push").code(2).says("there is no server");
}
