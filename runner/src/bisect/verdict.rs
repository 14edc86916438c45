//! Says whether a run failed in the way that is being looked into.

use std::io;

use repro_cache::Lease;
use repro_core::Result;
use repro_model::{Outcome, RunRecord};

/// How much of the end of a failed step's log is read.
const COMPLAINT_BYTES: u64 = 8 << 10;

/// What pip, uv, conda, mamba, apt and our own solvers print when the pins do not fit together. An install may be in the
/// same step as the tests, and exit with the same code.
const UNSOLVABLE: [&str; 12] = [
    "ERROR: Cannot install",
    "ERROR: Could not find a version that satisfies",
    "ERROR: ResolutionImpossible",
    "requires a different Python",
    "No solution found when resolving",
    "UnsatisfiableError",
    "PackagesNotFoundError",
    "ResolvePackageNotFound",
    "Could not solve for environment specs",
    "The following packages have unmet dependencies",
    "E: Unable to correct problems",
    " cannot be solved:",
];

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Green,
    Red,
    /// `complaint` is what a solver said, if one found no solution.
    Untestable {
        why: String,
        complaint: Option<String>,
    },
}

/// Where and how a run failed.
#[derive(Debug, Clone)]
pub struct Failure {
    pub cell: String,
    /// The step's position and its name, unless the run failed outside its steps.
    pub step: Option<(usize, String)>,
    /// `None` stands for any code.
    pub exit_code: Option<i32>,
    pub described: String,
    complaint: Option<String>,
    /// A server failed to answer one of the step's requests.
    lost_request: bool,
    lacked_room: bool,
}

impl Failure {
    pub fn of(lease: &Lease, run: &RunRecord) -> Result<Option<Self>> {
        if run.result == Some(Outcome::Success) {
            return Ok(None);
        }
        let cut_short = || run.steps.iter().position(|step| step.outcome == Outcome::Cancelled);
        let position = run.first_failure().or_else(|| cut_short().filter(|_| run.has_timed_out()));
        let step = position.map(|position| &run.steps[position]);
        let log = position.map(|position| lease.store().end_of_log(&run.id, position, COMPLAINT_BYTES));
        let log = String::from_utf8_lossy(&log.transpose()?.unwrap_or_default()).into_owned();
        let said = format!("{log}\n{}", run.error.as_deref().unwrap_or_default());
        let start = UNSOLVABLE.iter().filter_map(|phrase| said.find(phrase)).min();
        let exchanges = lease.inputs(run).map(|inputs| inputs.exchanges).unwrap_or_default();
        let mut of_step = exchanges.iter().filter(|exchange| Some(exchange.step) == position);
        let error = run.error.as_deref().and_then(|error| error.lines().next()).map(String::from);
        Ok(Some(Self {
            cell: run.cell.clone(),
            step: position.zip(step.map(|step| step.name.clone())),
            exit_code: step.and_then(|step| step.exit_code),
            described: error.or(step.map(|step| step.failure())).unwrap_or("it was cancelled".into()),
            complaint: start.map(|start| said[start..].into()),
            lacked_room: repro_cache::says_no_room(&said),
            lost_request: of_step.any(|exchange| exchange.is_cut || matches!(exchange.status, 429 | 500..)),
        }))
    }

    /// With `holds`, the failure no longer says which code the step exits with.
    pub fn with_any_code(self, holds: bool) -> Self {
        Self { exit_code: self.exit_code.filter(|_| !holds), ..self }
    }

    /// Whether `run` failed in the step that `expected` did. At another commit that step may have another position, or
    /// another name.
    fn is_at(&self, expected: &Self, run: &RunRecord) -> bool {
        let (Some((position, name)), Some((usual, wanted))) = (&self.step, &expected.step) else {
            return false;
        };
        let is_in_place = run.steps.get(*usual).is_some_and(|step| step.name == *wanted);
        let is_renamed = run.steps.iter().all(|step| step.name != *wanted);
        self.cell == expected.cell
            && if is_in_place || is_renamed { position == usual } else { name == wanted }
    }
}

/// Without an `expected` failure, any is red but that of a solver. A run that found the disk full has no verdict, and
/// nor would later ones, so that is an error.
pub fn judge(lease: &Lease, run: &RunRecord, expected: Option<&Failure>) -> Result<Verdict> {
    let Some(failure) = Failure::of(lease, run)? else {
        let step = expected.and_then(|expected| expected.step.as_ref());
        let is_skipped = |(position, name): &&(usize, String)| {
            run.steps
                .get(*position)
                .is_some_and(|step| step.name == *name && step.outcome == Outcome::Skipped)
        };
        return Ok(step.filter(is_skipped).map_or(Verdict::Green, |(_, name)| Verdict::Untestable {
            why: format!("`{name}` was skipped"),
            complaint: None,
        }));
    };
    if failure.lacked_room && !expected.is_some_and(|expected| expected.lacked_room) {
        let cause = format!("run {} had no room to write, and so has no verdict", run.id);
        return Err(io::Error::new(io::ErrorKind::StorageFull, cause).into());
    }
    let untestable = |why: String| Verdict::Untestable { why, complaint: failure.complaint.clone() };
    let is_usual = |expected: &Failure| expected.complaint.is_some() && failure.is_at(expected, run);
    if failure.complaint.is_some() && !expected.is_some_and(is_usual) {
        return Ok(untestable("the pins do not fit together".into()));
    }
    let Some(expected) = expected else { return Ok(Verdict::Red) };
    let has_other_code = expected.exit_code.is_some_and(|code| failure.exit_code != Some(code));
    Ok(if !failure.is_at(expected, run) || has_other_code {
        untestable(failure.described.clone())
    } else if failure.lost_request && !expected.lost_request {
        untestable("a server did not answer".into())
    } else {
        Verdict::Red
    })
}
