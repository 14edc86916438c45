//! The job graph, on an executor that runs nothing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use repro_cache::Store;
use repro_core::{CellResult, Event, Interrupt, Reporter, Result};
use repro_envs::{Pins, Policy, Sources};
use repro_git::Project;
use repro_model::{Deviation, Outcome, RunRecord};
use repro_plan::{EventOptions, Plan};

use crate::executor::{Attempt, Executor};
use crate::planned::PlannedJob;
use crate::record::unsaved_record;
use crate::runner::{Options, Runner};

/// A cell fails if its id has `bad` in it. Its outputs are evaluated, and `needs` is all that they can read.
#[derive(Default)]
struct FakeExecutor {
    /// The cells that it was given, each with the deviations that it inherited.
    started: Mutex<Vec<(String, Vec<Deviation>)>>,
    running: AtomicUsize,
    most_at_once: AtomicUsize,
}

impl Executor for FakeExecutor {
    fn run(&self, PlannedJob { spec, cell, .. }: PlannedJob) -> Attempt {
        self.most_at_once.fetch_max(self.running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        self.started.lock().unwrap().push((spec.id().into(), cell.inherited().into_iter().collect()));
        let outputs =
            spec.body().unwrap().outputs.iter().flat_map(|outputs| outputs.pairs(&spec.context).unwrap());
        let record = RunRecord {
            outputs: outputs.collect(),
            deviations: Some(cell.inherited()),
            ..unsaved_record(&spec)
        };
        let result = if spec.id().contains("bad") { Outcome::Failure } else { Outcome::Success };
        self.running.fetch_sub(1, Ordering::SeqCst);
        Ok(CellResult {
            tolerated: spec.is_tolerated().unwrap(),
            record: Some(record),
            ..CellResult::new(&spec.cell, result)
        })
        .into()
    }
}

impl Reporter for FakeExecutor {
    fn report(&self, _: Event) {}
}

/// Builds the cells that `selector` names. `jobs` has the id and the further fields of each job of the workflow `ci`.
fn build(
    jobs: &[(&str, &str)],
    selector: &str,
    change: impl FnOnce(&mut Options),
) -> (Result<Vec<CellResult>>, FakeExecutor) {
    let folder = tempfile::tempdir().unwrap();
    let workflows = folder.path().join("app/.github/workflows");
    let job = |(id, fields): &(&str, &str)| {
        let machine = if fields.contains("runs-on") { "" } else { "runs-on: ubuntu-latest," };
        format!("  {id}: {{{machine} steps: [run: a], {fields}}}\n")
    };
    std::fs::create_dir_all(&workflows).unwrap();
    std::fs::write(
        workflows.join("ci.yml"),
        format!("on: push\njobs:\n{}", jobs.iter().map(job).collect::<String>()),
    )
    .unwrap();
    let home = folder.path().join("store");
    let store = &Store::open(&home).unwrap();
    let plan =
        &mut Plan::new(Project::find(&workflows).unwrap(), &[], None, EventOptions::default(), move || {
            Ok(home.clone())
        })
        .unwrap();
    plan.presume(selector);
    assert_eq!(plan.faults().map(|(_, fault)| fault.to_string()).next(), None);
    let pins = Pins::detached(None, Policy::default()).unwrap();
    let mut options =
        Options { all: selector == "ci", ..Options::new(Sources::discover().unwrap(), pins, String::new()) };
    change(&mut options);
    let executor = FakeExecutor::default();
    let runner =
        Runner { plan, store, options: &options, reporter: &executor, interrupt: &Interrupt::default() };
    (runner.build(&plan.select(selector).unwrap(), &executor), executor)
}

/// Checks each cell's result, in the order in which they ended.
#[track_caller]
fn check(
    jobs: &[(&str, &str)],
    selector: &str,
    change: impl FnOnce(&mut Options),
    expected: &str,
) -> FakeExecutor {
    let (results, executor) = build(jobs, selector, change);
    let shown = |result: &CellResult| {
        format!("{}={}", &result.cell.id.as_str()["ci/".len()..], result.result.as_str())
    };
    assert_eq!(results.unwrap().iter().map(shown).collect::<Vec<_>>().join(" "), expected);
    executor
}

#[test]
fn a_job_runs_after_those_that_it_needs_and_no_others_run() {
    let jobs = [("last", "needs: middle"), ("middle", "needs: first"), ("first", ""), ("aside", "")];
    check(&jobs, "ci/last", |_| (), "first=success middle=success last=success");
}

#[test]
fn a_failure_skips_all_later_jobs_but_those_that_ask_for_it() {
    let jobs = [
        ("bad", ""),
        ("next", "needs: bad"),
        ("later", "needs: next"),
        ("alarm", "needs: next, if: failure()"),
        ("tidy", "needs: bad, if: \"always() && needs.bad.result == 'failure'\""),
    ];
    check(&jobs, "ci", |_| (), "bad=failure next=skipped later=skipped alarm=success tidy=success");
}

#[test]
fn one_cell_of_a_matrix_from_needs_is_selected_by_its_id() {
    let jobs = [
        ("list", "outputs: {all: '[1, 2]'}"),
        ("test", "needs: list, strategy: {matrix: {n: '${{ fromJSON(needs.list.outputs.all) }}'}}"),
    ];
    check(&jobs, "ci/test/2", |_| (), "list=success test/2=success");
    for (absent, message) in [
        ("ci/test/3", "the run led to no cell `ci/test/3`. There were:\n  ci/test/1\n  ci/test/2"),
        ("ci/test/2/deeper", "the run led to no cell `ci/test/2/deeper`. There were:\n  ci/test/1"),
    ] {
        assert_eq!(build(&jobs, absent, |_| ()).0.err().unwrap().to_string(), message);
    }
}

#[test]
fn a_tolerated_failure_holds_nothing_back() {
    check(
        &[("bad", "continue-on-error: true"), ("next", "needs: bad")],
        "ci",
        |_| (),
        "bad=failure next=success",
    );
}

#[test]
fn fail_fast_cancels_the_rest_of_its_own_matrix() {
    let jobs = [("test", "strategy: {matrix: {n: [bad, good]}}"), ("aside", "")];
    check(&jobs, "ci", |_| (), "test/bad=failure test/good=cancelled aside=success");
    check(
        &jobs,
        "ci",
        |options| options.no_fail_fast = true,
        "test/bad=failure test/good=success aside=success",
    );
}

#[test]
fn a_matrix_comes_from_the_outputs_of_a_needed_job() {
    let jobs = [
        ("make", "outputs: {list: '[1, 2]'}"),
        ("test", "needs: make, strategy: {matrix: {n: '${{ fromJSON(needs.make.outputs.list) }}'}}"),
    ];
    check(&jobs, "ci", |_| (), "make=success test/1=success test/2=success");
}

#[test]
fn max_parallel_holds_whatever_room_there_is() {
    let jobs = [("test", "strategy: {max-parallel: 1, matrix: {n: [1, 2, 3]}}")];
    let executor =
        check(&jobs, "ci", |options| options.jobs = 3, "test/1=success test/2=success test/3=success");
    assert_eq!(executor.most_at_once.into_inner(), 1);
}

#[test]
fn a_job_that_is_forced_or_goes_without_its_needs_is_not_clean() {
    let jobs = [("first", ""), ("test", "needs: first, if: false")];
    let change = |options: &mut Options| {
        options.force = true;
        options.no_needs = true;
    };
    let started = check(&jobs, "ci/test", change, "test=success").started.into_inner().unwrap();
    assert!(
        [Deviation::Needs, Deviation::Forced].iter().all(|deviation| started[0].1.contains(deviation)),
        "{started:?}"
    );
}

#[test]
fn it_is_an_error_if_nothing_of_the_selection_runs() {
    for (fields, cause) in [("if: false", "does not run on `push`"), ("runs-on: windows-latest", "Windows")] {
        let (results, executor) = build(&[("test", fields)], "ci/test", |_| ());
        let error = results.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(executor.started.into_inner().unwrap(), []);
    }
}
