//! `--executor slurm`, on real Slurm.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::secrets::SECRET_IN_ARTIFACT;
use crate::support::slurm::{NODES, Slurm};
use crate::support::team::{Team, bytes_in};
use crate::support::{Finished, Project, Run, WORKFLOW, processes_with, wait_until, workflow};

const GRAPH: &str = r#"
    test:
      LINUX
      timeout-minutes: 5
      strategy: {fail-fast: false, matrix: {word: [one, "it's $(odd)"]}}
      outputs: {said: "${{ steps.say.outputs.said }}"}
      steps:
      - uses: actions/checkout@v4
      - id: say
        env: {WORD: "${{ matrix.word }}", KEY: "${{ secrets.KEY }}"}
        run: echo "> $WORD $(cat edit) $KEY ${#KEY}" | tee out; echo "said=yes" >> $GITHUB_OUTPUT; echo "$WORD" > word
      - {uses: actions/upload-artifact@v4, with: {name: "word-${{ strategy.job-index }}", path: word}}
      - {run: exit 7, if: matrix.word != 'one'}
    report:
      LINUX
      needs: test
      if: always()
      steps:
      - uses: actions/download-artifact@v4
      - run: echo "> ${{ needs.test.result }} ${{ needs.test.outputs.said }}" $(cat word-*/word)
    release: {LINUX, needs: test, steps: [run: x]}"#;

/// Returns the parts of each cell's result that must not depend on where it ran.
fn comparable(built: &Finished) -> Vec<Value> {
    let step = |step: &Value| json!([step["name"], step["conclusion"], step["exit_code"]]);
    let cell = |cell: &Value| {
        let steps: Vec<Value> = cell["steps"].as_array().unwrap().iter().map(step).collect();
        json!([cell["id"], cell["result"], cell["rootfs"], cell["outputs"], steps])
    };
    built.json()["cells"].as_array().unwrap().iter().map(cell).collect()
}

fn results(built: &Finished) -> Vec<String> {
    comparable(built).iter().map(|cell| cell[1].as_str().unwrap().into()).collect()
}

/// Checks that [`GRAPH`] ends the same here and on the cluster, and returns the cluster's build. `run` builds with
/// the given arguments, on the cluster if its flag is `true`.
fn compare(slurm: &Slurm, project: &Project, run: impl Fn(&str, bool) -> Finished) -> Finished {
    project.write("edit", "edited");
    let arguments = "build --all --json --secret KEY=hunter22";
    let here = run(arguments, false).code(1);
    let there = run(arguments, true).code(1);
    assert_eq!(results(&there), ["success", "failure", "success", "skipped"], "{}", there.stderr);
    assert_eq!(comparable(&there), comparable(&here));
    assert!(there.json()["cells"][0]["rootfs"].as_str().unwrap().starts_with("sha256:"));

    slurm.wait_until_idle();
    let mut jobs = slurm.jobs("%j %T %l");
    assert_eq!(jobs.pop().unwrap(), "ci/report COMPLETED UNLIMITED");
    jobs.sort();
    assert!(jobs[0].ends_with(" FAILED 35:00") && jobs[1] == "ci/test/one COMPLETED 35:00", "{jobs:?}");
    assert_eq!(fs::read_dir(slurm.spool()).unwrap().count(), 0);
    let marks = ["one edited *** 8", "it's $(odd) edited *** 8", "failure yes one it's $(odd)"];
    for (index, mark) in marks.into_iter().enumerate() {
        assert!(there.stderr.contains(mark), "{}", there.stderr);
        project.repro(&format!("logs {}", there.json()["cells"][index]["run"])).code(0).marks(&[mark]);
    }
    there.never_says("hunter22").never_says("warning:")
}

#[test]
fn a_matrix_and_the_job_that_needs_it_end_as_they_do_here() {
    let project = Project::with_jobs(GRAPH);
    let Some(slurm) = Slurm::start() else { return };
    let slurm = slurm.with_store_of(&project);
    // A wrapper around `sbatch` notes its arguments and its script.
    let folder = project.folder.path();
    let sbatch = crate::support::tools::installed("sbatch").unwrap();
    let noting = format!(
        "#!/bin/sh\necho \"$*\" >> {folder:?}/calls\ntee -a {folder:?}/calls | exec {sbatch:?} \"$@\"\n"
    );
    project.write("../sbatch.sh", noting).sh("install ../sbatch.sh ../sbatch");
    let built = compare(&slurm, &project, |arguments, is_there| {
        let mut build = project.command(arguments);
        build.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
        if is_there {
            slurm.submit(&mut build).env("REPRO_TOKEN", "hunter23").finish()
        } else {
            build.finish()
        }
    });
    let calls = project.read("../calls");
    assert_eq!(calls.matches("--export=NONE").count(), 3, "{calls}");
    assert!(calls.contains("--dependency=afterany:1:2") && !calls.contains("hunter2"), "{calls}");
    let red = &built.json()["cells"][1]["run"];
    project.repro(&format!("replay {red} --secret KEY=hunter22")).code(1).says("The outcome matched");
}

#[test]
#[ignore = "fills three stores and a server, with 3 GB"]
fn nodes_with_empty_stores_share_their_work_through_the_server() {
    let project = Project::with_jobs(GRAPH);
    let team = Team::start(None, "");
    let Some(slurm) = Slurm::start() else { return };
    // One node builds the base, and the submitter gets that and its pins.
    let first = Project::with_steps("- run: 'true'").with_own_store();
    let mut build = team.client(&first, 0, &team.admin, "build --all --json --sbatch=--nodelist=n1");
    let built = slurm.submit(&mut build).finish().code(0).says("Installing the toolchain");
    assert!(first.read("repro.lock").contains("digest = "));
    first.repro("replay last").code(0);
    first.repro("store verify").code(0);
    assert!(!slurm.store_of("n2").exists());

    // The other node takes the base from the server, with no mirror in reach.
    let mut build =
        team.client(&first, 1, &team.admin, "build --all --json --locked --push --sbatch=--nodelist=n2");
    build.env("REPRO_DEBIAN_MIRROR", "http://127.0.0.1:9").env_remove("REPRO_DEBIAN_SECURITY_MIRROR");
    let again = slurm.submit(&mut build).finish().code(0).says("Taking the base layer from the server");
    assert_eq!(comparable(&again), comparable(&built));
    assert!(again.json()["cells"][0]["url"].as_str().unwrap().contains("/runs/"));
    assert!(NODES.iter().all(|node| bytes_in(&slurm.store_of(node)) > 100_000_000));

    let Some(second) = Slurm::start() else { return };
    for node in NODES {
        fs::rename(slurm.store_of(node), second.store_of(node)).unwrap();
    }
    compare(&second, &project, |arguments, is_there| match is_there {
        true => second.submit(&mut team.client(&project, 0, &team.admin, arguments)).finish(),
        false => project.repro(arguments),
    });
}

/// Creates a project with two cells that run `sleep MARKER`, and a job that needs them. `more` adds values to the
/// matrix.
fn waiting(marker: &str, more: &str) -> Project {
    Project::with_jobs(&format!(
        r#"
        test:
          LINUX
          strategy: {{fail-fast: false, matrix: {{n: [1, 2{more}]}}}}
          steps:
          - run: echo '>' waiting ${{{{ matrix.n }}}}; sleep {marker}
          - {{if: always(), run: echo '>' tidied}}
        after: {{LINUX, needs: test, if: "!cancelled()", steps: [run: "echo '>' ${{{{ needs.test.result }}}}"]}}"#
    ))
}

#[test]
fn a_killed_job_and_a_lost_node_are_failed_cells() {
    let project = waiting("86431", "");
    let Some(slurm) = Slurm::start() else { return };
    let slurm = slurm.with_store_of(&project);
    let running = slurm.submit(&mut project.command("build --all --json")).start();
    running.wait_for("> waiting 1").wait_for("> waiting 2");
    // The first node's job is found by its command line and Slurm's variables.
    let is_its = |process: &fs::DirEntry| {
        let [words, variables] = ["cmdline", "environ"].map(|name| {
            String::from_utf8_lossy(&fs::read(process.path().join(name)).unwrap_or_default()).into_owned()
        });
        words.contains(&format!("slurm-job\0{}", slurm.spool().display()))
            && variables.contains("SLURMD_NODENAME=n1")
    };
    let job = fs::read_dir("/proc").unwrap().flatten().find(is_its).unwrap();
    kill_process(Pid::from_raw(job.file_name().to_str().unwrap().parse().unwrap()).unwrap(), Signal::KILL)
        .unwrap();
    slurm.call("scontrol update NodeName=n2 State=DOWN Reason=test");

    let built =
        running.finish().code(1).says("without a result (FAILED)").says("(NODE_FAIL)").says("> failure");
    assert_eq!(results(&built), ["failure", "failure", "success"]);
    project.repro(&format!("logs {}", built.run())).code(0).marks(&["waiting 1"]);
    wait_until(|| processes_with("86431") == 0);
}

#[test]
fn ctrl_c_cancels_the_jobs_that_run_and_those_that_wait() {
    let project = waiting("86432", ", 3");
    let Some(slurm) = Slurm::start() else { return };
    let slurm = slurm.with_store_of(&project);
    let running = slurm.submit(&mut project.command("build --all --json")).start();
    wait_until(|| running.printed().matches("> waiting").count() == 2 || running.has_ended());
    wait_until(|| slurm.jobs("%i").len() == 3 || running.has_ended());
    running.signal(Signal::INT);
    let built = running.finish().code(130);
    assert_eq!(results(&built)[..3], ["cancelled"; 3]);
    assert_eq!(built.stderr.matches("> tidied").count(), 2, "{}", built.stderr);
    slurm.wait_until_idle();
    assert_eq!(slurm.jobs("%T").last().unwrap(), "CANCELLED");
    assert_eq!((slurm.jobs("%i").len(), processes_with("86432")), (3, 0));
    assert_eq!(fs::read_dir(slurm.spool()).unwrap().count(), 0);
}

#[test]
fn what_a_job_asks_for_is_passed_on_and_its_secrets_wait_in_private_files() {
    let project = Project::with_steps("- run: 'true'");
    let Some(slurm) = Slurm::start() else { return };
    let build =
        |options: &str| slurm.submit(&mut project.command(&format!("build --cell test {options}"))).start();
    let held = build("--gpus 0,1 --partition brief --time-limit 12 --sbatch=--hold --secret KEY=hunter22");
    wait_until(|| !slurm.jobs("%i").is_empty() || held.has_ended());
    let job = slurm.call("scontrol show job");
    for wanted in ["gpu:2", "Partition=brief", "TimeLimit=00:12:00", "JobName=ci/test"] {
        assert!(job.contains(wanted), "{job}{}", held.printed());
    }
    let files = walkdir::WalkDir::new(slurm.spool()).into_iter().flatten();
    let with_secret =
        files.filter(|file| fs::read_to_string(file.path()).is_ok_and(|text| text.contains("hunter22")));
    let modes: Vec<u32> =
        with_secret.map(|file| file.metadata().unwrap().permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600]);
    held.signal(Signal::TERM);
    held.finish().code(130);
    assert_eq!(slurm.jobs("%T"), ["CANCELLED"]);
    assert_eq!(fs::read_dir(slurm.spool()).unwrap().count(), 0);

    project.write(WORKFLOW, workflow("container: {image: none.test/a, options: --gpus 2}\nsteps: [run: x]"));
    build("").finish().code(3).says("asks for GPUs, which only --gpus all grants");
    let held = build("--gpus all --sbatch=--hold");
    wait_until(|| slurm.jobs("%i").len() == 2 || held.has_ended());
    assert!(slurm.jobs("%b")[1].ends_with("gpu:2"), "{}", held.printed());
    held.signal(Signal::INT);
    held.finish().code(130);

    project.set_script("true");
    build("--partition none").finish().code(3).says("invalid partition specified: none");
    build("--partition brief --time-limit 61").finish().code(1).says("it can never start: Partition");
    build("--sbatch=mem").finish().code(2).says("`mem` is no option");
    project.build("--partition brief").code(2).says("--partition needs --executor slurm");
}

#[test]
fn an_artifact_with_a_secret_passes_whole_from_node_to_node() {
    let project = Project::with_jobs(SECRET_IN_ARTIFACT).on_small_base();
    let Some(slurm) = Slurm::start() else { return };
    let slurm = slurm.with_store_of(&project);
    let mut build = project.command("build --all --secret KEY=hunter22");
    slurm.submit(&mut build).finish().code(1).says("> 9").never_says("hunter22");
    project.repro("artifacts last").code(0).says("lacks what held a secret: key");
}
