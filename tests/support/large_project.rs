//! A project of 50 cells and 2,000 commits, written straight into a server's storage.
//!
//! On `main`, all cells pass but these:
//!
//! | Cell | What it does |
//! |---|---|
//! | 3 | Fails and then passes, on every tenth of the newest 40 commits. |
//! | 7 | Fails from commit 1995 on. Its newest run has a log of 500,000 lines, and a run with edits passes. |
//! | 11, 12, 13 | On the newest commit, one times out, one fails with `continue-on-error`, and one is cancelled. |
//! | 49 | Fails on commit 100, and never runs again. |
//!
//! Commit 5 is run again last of all. Pull request 7 is red, and twelve branches are green.

use std::io::Write;

use jiff::{SignedDuration, Timestamp};
use repro_model::{CommitSummary, Deviation, Digest, LogGroup, Outcome, RunId, RunRecord, StepRecord};
use repro_server::Storage;
use serde_json::json;

pub const CELLS: usize = 50;
pub const COMMITS: usize = 2000;
pub const LOG_LINES: usize = 500_000;
pub const FIRST_ERROR: usize = 412_345;
const NEWEST: usize = COMMITS - 1;

/// The ids of the runs that have a part to play.
pub struct LargeProject {
    pub red: String,
    pub cancelled: String,
}

pub fn sha(commit: usize) -> String {
    Digest::of(commit.to_string()).hex()[..40].into()
}

struct Writer {
    blank: RunRecord,
    start: Timestamp,
    shas: Vec<String>,
}

impl Writer {
    fn run(&self, commit: usize, cell: usize, result: Outcome) -> RunRecord {
        const SUBJECTS: [&str; 4] =
            ["Reuse the solver's buffers", "Update the lock", "Parse dates lazily", "Drop a copy"];
        let time = self.start + SignedDuration::from_mins(20 * commit as i64);
        let step = |name: &str, outcome, duration_ms| StepRecord {
            duration_ms,
            exit_code: Some(if outcome == Outcome::Failure { 2 } else { 0 }),
            ..StepRecord::skipped(None, name.into()).ended_as(outcome)
        };
        // The build became slower 50 commits ago.
        let build = 60_000
            + 1000 * cell
            + (commit * 7919 + cell * 131) % 9000
            + if commit >= 1950 { 40_000 } else { 0 };
        let steps = vec![step("Build", Outcome::Success, build as u64), step("Test", result, 20_000)];
        RunRecord {
            cell: format!("test:shard={cell:02}"),
            name: format!("Test ({cell:02})"),
            sha: self.shas[commit].clone(),
            started: time + SignedDuration::from_secs(30),
            duration_ms: steps.iter().map(|step| step.duration_ms).sum(),
            result: Some(result),
            steps,
            commit: Some(CommitSummary {
                subject: format!("{} (c{commit})", SUBJECTS[commit % 4]),
                author: ["Ada Byron", "Grace Murray", "Edsger Wybe"][commit % 3].into(),
                // One author's clock is a day behind, so that only ancestry gives the right order.
                time: if commit == 1998 { time - SignedDuration::from_hours(24) } else { time },
                // A driver's clone is shallow, so its runs know one parent.
                ancestors: self.shas[commit.saturating_sub(1)..commit].into(),
                base_refs: Vec::new(),
            }),
            ..self.blank.clone()
        }
    }

    fn on_main(&self, commit: usize, cell: usize) -> Vec<RunRecord> {
        let mut failed = self.run(commit, cell, Outcome::Failure);
        vec![match (cell, commit) {
            (49, 101..) => return Vec::new(),
            (49, 100) | (7, 1995..) => failed,
            (3, 1960..) if commit.is_multiple_of(10) => {
                failed.started -= SignedDuration::from_secs(10);
                return vec![failed, self.run(commit, cell, Outcome::Success)];
            }
            (11, NEWEST) => {
                failed.steps[1].reason = Some("timed out after 5 minutes".into());
                failed
            }
            (12, NEWEST) => RunRecord { is_tolerated: true, ..failed },
            (13, NEWEST) => self.run(commit, cell, Outcome::Cancelled),
            _ => self.run(commit, cell, Outcome::Success),
        }]
    }

    fn others(&self) -> Vec<RunRecord> {
        let on = |git_ref: String, number: usize, result| {
            let mut run = RunRecord { git_ref, sha: sha(COMMITS + number), ..self.run(1990, 0, result) };
            run.commit.as_mut().unwrap().subject = format!("Try idea {number}");
            run
        };
        let mut runs = vec![
            RunRecord {
                deviations: Some([Deviation::Edits].into()),
                started: Timestamp::now(),
                ..self.run(NEWEST, 7, Outcome::Success)
            },
            RunRecord { started: Timestamp::now(), ..self.run(5, 7, Outcome::Success) },
            on("refs/pull/7/merge".into(), 0, Outcome::Failure),
        ];
        runs.extend(
            (1..=12).map(|number| on(format!("refs/heads/topic/{number}"), number, Outcome::Success)),
        );
        runs
    }
}

fn long_log() -> Vec<u8> {
    let mut log = Vec::new();
    for line in 1..=LOG_LINES {
        match line {
            1 => writeln!(log, "-- Collecting"),
            250_000 => writeln!(log, "the \x1b[1mneedle\x1b[0m in the middle"),
            FIRST_ERROR => writeln!(log, "src/solver.c:88: \x1b[1;31merror\x1b[0m: the matrix is singular"),
            LOG_LINES => writeln!(log, "1 test FAILED in 20 s"),
            _ => {
                writeln!(log, "tests/solver/test_cases.py::test_converges[case-{line}] \x1b[32mPASSED\x1b[0m")
            }
        }
        .unwrap();
    }
    log
}

/// Writes the project. All cells run on the newest `dense` commits, and only cells 7 and 49 on the others.
pub fn write(storage: &str, project: &str, dense: usize) -> LargeProject {
    let blank = json!({
        "format": RunRecord::FORMAT, "id": "00000000", "build": "00000000", "project": project,
        "workflow": ".github/workflows/ci.yml", "job": "test", "cell": "", "name": "", "matrix": null, "event": "push",
        "ref": "refs/heads/main", "sha": "", "started": Timestamp::now(), "duration_ms": 0, "base": "debian:12",
        "layers": [], "outputs": {}, "artifacts": {}, "steps": [], "trees": [], "is_replayable": true,
        "is_foreign": false, "deviations": [],
    });
    let writer = &Writer {
        blank: serde_json::from_value(blank).unwrap(),
        start: Timestamp::now() - SignedDuration::from_mins(20 * COMMITS as i64),
        shas: (0..COMMITS).map(sha).collect(),
    };
    let cells = |commit| (0..CELLS).filter(move |cell| commit + dense >= COMMITS || [7, 49].contains(cell));
    let main =
        (0..COMMITS).flat_map(|commit| cells(commit).flat_map(move |cell| writer.on_main(commit, cell)));
    let mut red = 0;
    let mut cancelled = 0;
    let runs = main.chain(writer.others()).enumerate().map(|(position, mut run)| {
        run.id = RunId::new((position as u32).wrapping_mul(2_654_435_761));
        if run.result == Some(Outcome::Cancelled) {
            cancelled = position;
        }
        if run.sha != writer.shas[NEWEST] || run.cell != "test:shard=07" || !run.is_clean() {
            return (run, Vec::new());
        }
        red = position;
        run.steps[1].groups = vec![LogGroup { title: "Collecting".into(), first: 1, last: 40 }];
        (run, vec![b"built\n".to_vec(), long_log()])
    });
    let ids = repro_server::fixtures::add_runs(Storage::open(storage).unwrap(), project, runs).unwrap();
    LargeProject { red: ids[red].clone(), cancelled: ids[cancelled].clone() }
}
