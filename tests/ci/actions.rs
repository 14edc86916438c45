//! The actions in `actions/`.

use std::fs;

use repro_model::Digest;

use crate::support::act::{Act, Log, ORIGIN, in_repository};
use crate::support::packages::Site;
use crate::support::team::Team;
use crate::support::{Project, Run, tools};

#[test]
fn the_cache_action_misses_saves_and_hits_on_the_server() {
    let Some(act) = Act::start() else { return };
    let team = Team::start(None, "");
    let project = Project::with_job(&format!(
        r#"
        env: {{REPRO_REMOTE: "{}", REPRO_TOKEN: "${{{{ secrets.REPRO_TOKEN }}}}", REPRO_HOME: "${{{{ vars.STORE }}}}"}}
        steps:
        - {{uses: team/repro/actions/setup@v1, with: {{url: "{}", sha256: "{}"}}}}
        - id: both
          uses: team/repro/actions/cache@v1
          with: {{path: "out\n!out/*.tmp", key: "it's $(odd)-${{{{ vars.KEY }}}}", restore-keys: "none\nit's $(odd)-"}}
        - run: echo "> [${{{{ steps.both.outputs.cache-hit }}}}]" $(cat out/*); mkdir -p out; echo ${{{{ vars.KEY }}}} | tee out/a out/b.tmp
        - {{uses: team/repro/actions/cache/save@v1, with: {{path: out, key: early}}, if: vars.KEY == 1}}
        - id: half
          uses: team/repro/actions/cache/restore@v1
          with: {{path: out, key: "${{{{ vars.LOOK || 'ear' }}}}", lookup-only: true, fail-on-cache-miss: true}}
        - run: test "${{{{ steps.half.outputs.cache-matched-key }}}} $(cat out/a)" = "early ${{{{ vars.KEY }}}}""#,
        team.url(0),
        act.url,
        act.sha256
    ));
    project.git(&format!("remote add origin {ORIGIN}"));
    // Each run has an empty store.
    let run = |options: &str| {
        let store = tempfile::tempdir().unwrap();
        let options = format!("push -s REPRO_TOKEN={} --var STORE={:?} {options}", team.admin, store.path());
        act.command(&project, "ci.yml", &options).finish()
    };
    assert_eq!(Log::of(&run("--var KEY=1").code(0).says("The server has it too")).marks(), ["[]"]);
    assert_eq!(Log::of(&run("--var KEY=1").code(0).says("its key was a hit")).marks(), ["[true] 1"]);
    let failed = run("--var KEY=2 --var LOOK=none")
        .code(1)
        .says("`fail-on-cache-miss` is set, and `none` has no entry");
    assert_eq!(Log::of(&failed).marks(), ["[false] 1"]);
    let entries = team.run(&project, 1, "cache list --json").json();
    let keys: Vec<_> = entries.as_array().unwrap().iter().map(|entry| &entry["key"]).collect();
    assert_eq!(keys, ["it's $(odd)-1", "early"]);
}

#[test]
fn in_a_cell_the_cache_action_is_the_built_in_one() {
    let project = Project::with_steps(
        "- {id: cache, uses: team/repro/actions/cache@v1, with: {path: out, key: k}}\n\
         - run: echo '>' [${{ steps.cache.outputs.cache-hit }}] | tee out",
    );
    project.build("").code(0).marks(&["[]"]);
    project.build("").code(0).marks(&["[true]"]);
}

#[test]
fn setup_checks_the_sum_and_lifts_apparmor_only_on_githubs_own_runners() {
    let Some(_) = tools::installed("curl") else { return };
    let project = Project::empty();
    let site = Site::start();
    let program = "#!/bin/sh\necho repro 1\n";
    site.write("repro", program);
    // The fake `sysctl` reports AppArmor's restriction, and the fake `sudo` only prints its arguments.
    project.write("sysctl.sh", "#!/bin/sh\necho 1\n").write("sudo.sh", "#!/bin/sh\necho \"> sudo $*\"\n");
    project.sh("install -D sysctl.sh bin/sysctl; install sudo.sh bin/sudo");
    let root = project.root.display();
    let sum = Digest::of(program).hex();
    let setup = |variables: &str| {
        let usual = format!(
            "-u ACT -u RUNNER_TOOL_CACHE PATH={root}/bin:/usr/bin:/bin RUNNER_OS=Linux RUNNER_ENVIRONMENT=self-hosted
             RUNNER_TEMP={root} GITHUB_PATH=path GITHUB_OUTPUT=output REPRO_SETUP_URL={}/repro REPRO_SETUP_SHA256={sum}",
            site.url
        );
        let script = in_repository("actions/setup/install.sh");
        project.command_of("env".as_ref(), &format!("{usual} {variables} bash {script:?}")).finish()
    };
    let other = "0".repeat(64);
    setup(&format!("REPRO_SETUP_SHA256={other}"))
        .code(1)
        .says(&format!("has the SHA-256 {sum}"))
        .never_says("repro 1");
    assert_eq!(fs::read_dir(project.root.join("repro").join(other)).unwrap().count(), 0);
    setup("REPRO_SETUP_SHA256=").code(1).says("must be 64 hexadecimal digits");
    setup(&format!("REPRO_SETUP_URL={}/none", site.url)).code(1).says("cannot download");
    setup("RUNNER_OS=macOS").code(1).says("only on Linux");
    assert!(!project.root.join("path").exists());

    site.served("");
    setup("").code(0).says("repro 1").says("stays as it is").marks(&[]);
    assert_eq!(project.read("path"), format!("{root}/repro/{sum}\n"));
    setup("RUNNER_ENVIRONMENT=github-hosted ACT=true").code(0).marks(&[]);
    let lifted = ["sudo -n sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"];
    setup("RUNNER_ENVIRONMENT=github-hosted").code(0).marks(&lifted);
    assert_eq!(site.served(""), ["repro"]);
}
