//! Whole workflows: cells side by side, `fail-fast`, and reusable workflows.

use std::fs;

use rustix::process::Signal;

use crate::support::{Finished, Project, Run, processes_with, wait_until};

fn results(built: &Finished) -> String {
    let cells = built.json()["cells"].as_array().unwrap().clone();
    cells.iter().map(|cell| cell["result"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn fail_fast_cancels_the_rest_of_one_matrix() {
    let project = Project::with_jobs(
        r#"
        test:
          LINUX
          strategy: {matrix: {n: [1, 2, 3]}, max-parallel: 2}
          steps: [run: 'echo "the cause ${{ matrix.n }}"; test ${{ matrix.n }} != 1 && sleep ${{ vars.nap }}']
        other: {LINUX, concurrency: a, permissions: {}, environment: b, steps: [run: 'true']}"#,
    );
    let built =
        project.repro("build --all -j 8 --json --var nap=1000").code(1).says("[ci/test/1] the cause 1");
    assert_eq!(results(&built), "failure cancelled cancelled success");
    built.never_says("the cause 3").says("failed: exit code 1\n  the cause 1");
    assert_eq!(
        results(&project.repro("build --all --json --var nap=0").code(1)),
        "failure cancelled cancelled success"
    );
    assert_eq!(
        results(&project.repro("build --all --json --no-fail-fast --var nap=0").code(1)),
        "failure success success success"
    );
}

#[test]
fn cells_side_by_side_may_use_one_port_and_one_interrupt_cancels_all() {
    let listen = r#"perl -MIO::Socket -e '$| = 1; $s = IO::Socket::INET->new(LocalPort => 8080, Listen => 1) or die; print "bound\n"; sleep 7001'"#;
    let project = Project::with_job(&format!(
        "strategy: {{matrix: {{n: [1, 2, 3, 4]}}}}\nsteps:\n- run: |\n    {listen}"
    ));
    let running = project.command("build --all -j 3 --json").start();
    for cell in 1..=3 {
        running.wait_for(&format!("[ci/test/{cell}] bound"));
    }
    running.signal(Signal::INT);
    assert_eq!(results(&running.finish().code(130)), ["cancelled"; 4].join(" "));
    assert_eq!(processes_with("sleep 7001"), 0);
}

/// Returns the bytes of memory that the process and its descendants hold, with shared pages counted once.
fn memory(process: u32) -> u64 {
    let text = |path: String| fs::read_to_string(path).unwrap_or_default();
    let own = text(format!("/proc/{process}/smaps_rollup"));
    let own = own
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.map(|thread| text(format!("{}/children", thread.path().display()))).collect();
    own.unwrap_or(0) * 1024
        + children.split_whitespace().map(|child| memory(child.parse().unwrap())).sum::<u64>()
}

#[test]
fn the_largest_matrix_runs_in_little_memory_and_leaves_nothing() {
    let axis: Vec<_> = (0..16).collect();
    let project = Project::with_job(&format!(
        "strategy: {{matrix: {{a: {axis:?}, b: {axis:?}}}}}\nsteps: [run: sleep 7002 &]"
    ));
    project.repro("build --cell a=0,b=0").code(0);
    let running = project.command("build --all -j 8 --json").start();
    let mut peak = 0;
    wait_until(|| {
        peak = peak.max(memory(running.id()) / 1_000_000);
        running.has_ended()
    });
    assert_eq!(results(&running.finish().code(0)), ["success"; 256].join(" "));
    println!("peak: {peak} MB");
    assert!((1..300).contains(&peak), "{peak} MB");
    assert_eq!(processes_with("sleep\x007002"), 0);
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(project.home.to_str().unwrap()));
}

#[test]
fn a_layer_that_several_cells_need_is_built_once() {
    let project = Project::with_job(
        "strategy: {matrix: {n: [1, 2, 3]}}\nsteps: [run: test -e /opt/conda/envs/repro/share/lib]",
    );
    let site = crate::support::packages::Site::start();
    site.add_conda("channel", &[&format!("lib 1.{} 2020", fastrand::u32(..))]);
    project.declare(&format!("conda = ['lib']\nchannels = ['{}/channel']", site.url));
    project.repro("build --all -j 3").code(0);
    assert_eq!(site.served(".tar.bz2").len(), 1);
    project.repro("build --all -j 3 --locked").code(0);
}

#[test]
fn a_job_says_which_of_the_cells_that_it_needs_were_left_out() {
    let project = Project::with_jobs(
        r#"
        build: {runs-on: "${{ matrix.os }}", strategy: {matrix: {os: [ubuntu-latest, macos-14]}}, steps: [run: 'true']}
        test: {LINUX, needs: build, steps: [run: 'echo "> ${{ needs.build.result }} ${{ needs.build.outputs.v }}"'], if: always()}"#,
    );
    project
        .build("")
        .code(0)
        .says("runs without these cells that it needs:\n  ci/build/macos-14 needs macOS");
    project.write(
        "needs.json",
        "\u{feff}{\"build\": {\"result\": \"failure\", \"outputs\": {\"v\": \"1\"}}}\r\n",
    );
    project.build("--needs needs.json").code(0).marks(&["failure 1"]).never_says("ci/build");
    project
        .write("needs.json", r#"{"build": {"result": "fine"}}"#)
        .build("--needs needs.json")
        .code(2)
        .says("needs.json: expected");
}

const CALLED: &str = r#"
    on:
      workflow_call:
        inputs: {list: {type: string, required: true}, loud: {type: boolean, default: true}}
        secrets: {key: {}}
        outputs: {last: {value: "${{ jobs.each.outputs.n }}"}}
    jobs:
      each:
        runs-on: ubuntu-latest
        strategy: {matrix: {n: "${{ fromJSON(inputs.list) }}"}}
        outputs: {n: "${{ matrix.n }}"}
        steps: [run: 'echo "> ${{ matrix.n }} ${{ inputs.loud == true }} [${{ secrets.key }}] [${{ secrets.OUTER }}]"']"#;

#[test]
fn reusable_workflows_take_inputs_and_secrets_and_give_outputs() {
    let project = Project::with_jobs(
        r#"
        plan: {LINUX, outputs: {list: "[7]"}, steps: [run: 'true']}
        fixed: {uses: ./.github/workflows/called.yml, with: {list: "[1, 2]"}, secrets: {key: "${{ secrets.OUTER }}"}}
        late: {uses: ./.github/workflows/called.yml, needs: plan, with: {list: "${{ needs.plan.outputs.list }}", loud: false}, secrets: inherit}
        test: {LINUX, needs: [fixed, late], steps: [run: 'echo "> ${{ needs.fixed.outputs.last }} ${{ needs.late.outputs.last }}"']}"#,
    );
    project.yaml(".github/workflows/called.yml", CALLED);
    project.repro("build --all").code(0).never_says("called/each");
    project.repro("cells").says("ci/fixed/each/2").says("fixed / each (2)");
    project.build("--secret OUTER=hunter2").code(0).marks(&[
        "1 true [***] []",
        "2 true [***] []",
        "7 false [] [***]",
        "2 7",
    ]);
    project.repro("build --cell ci/fixed/each/2 --secret OUTER=hunter2").code(0).marks(&["2 true [***] []"]);
    project.repro("replay last --secret OUTER=hunter2").code(0).marks(&["2 true [***] []"]);
}

#[test]
fn a_cycle_and_a_missing_input_are_shown_at_their_lines() {
    let cycle = Project::with_jobs(
        "a: {LINUX, needs: test, steps: [run: x]}\ntest: {LINUX, needs: a, steps: [run: x]}",
    );
    cycle.build("").code(2).says("cycle").says("ci.yml:");
    let project = Project::with_jobs("test:\n  uses: ./.github/workflows/called.yml");
    project.yaml(".github/workflows/called.yml", CALLED).build("").code(2).says("`list`").says("ci.yml:4:");
    let endless = "on: workflow_call\njobs: {again: {uses: ./.github/workflows/called.yml}}";
    project.write(".github/workflows/called.yml", endless).build("").code(2).says("nest over 10 deep");
}

#[test]
fn a_job_that_outlasts_its_timeout_is_cancelled_but_the_run_is_not() {
    let project = Project::with_jobs(
        "
        slow: {LINUX, timeout-minutes: 0.002, steps: [{run: sleep 0.5, if: always()}]}
        plain: {LINUX, needs: slow, steps: [run: 'true']}
        report: {LINUX, needs: slow, if: '!cancelled()', steps: [run: 'true']}",
    );
    assert_eq!(
        results(&project.repro("build --all --json").code(1).says("timed out")),
        "cancelled skipped success"
    );
}
