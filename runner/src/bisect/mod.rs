//! `repro bisect`: finds what turned a cell red, by running it with mixes of two runs' pins.
//!
//! `changes` lists what differs between two locks, and `mix` makes a lock of some of that. `trials` runs the cell with
//! one, and `verdict` judges the run. `search` chooses the mixes, for `packages` and for `keep_green`. `commits` takes
//! over if the source is at fault.

mod changes;
mod commits;
mod finding;
mod journal;
mod keep_green;
mod line;
mod mix;
mod packages;
mod releases;
mod search;
mod subject;
mod trials;
mod verdict;

use std::path::PathBuf;

use jiff::civil::Date;
use repro_core::{Error, Result};
use repro_envs::{Policy, Update, lock_of_run};
use repro_model::{Aspect, Digest, Outcome, Taken};
use repro_plan::{Plan, PlannedCell};

use self::changes::Ends;
pub use self::changes::Kind;
use self::commits::{Commits, plan_at};
use self::finding::IF_FLAKY;
pub use self::finding::{Cause, Culprit, Finding};
use self::journal::Journal;
pub use self::keep_green::{Held, KeepGreen, KeptGreen};
use self::mix::{Choice, Mix};
use self::subject::Subject;
pub use self::trials::{News, Setting};
use self::trials::{Request, Trials, Tried};
use self::verdict::Failure;
pub use self::verdict::Verdict;
use crate::recorded::Recorded;
use crate::trial::{Pinning, TestCommand};

pub struct Bisection<'a> {
    pub setting: Setting<'a>,
    /// The workflows that the user chose, for planning other commits.
    pub workflows: &'a [PathBuf],
    /// A script that tests in the place of the step that failed.
    pub command: Option<String>,
}

impl Bisection<'_> {
    pub fn between(&self, green: &Recorded, red: &Recorded) -> Result<Finding> {
        let [from, to] = [green, red].map(|run| &run.record);
        if !self.may_be_green(from.result) {
            return Err(Error::with_hint(
                format!("run {} is not green", from.id),
                "name the green run first, then the red one. If it fails for another cause, add `-- COMMAND` with a test that it passes",
            ));
        } else if to.result == Some(Outcome::Success) {
            return Err(Error::input(format!("run {} is not red", to.id)));
        } else if from.cell != to.cell {
            return Err(Error::input(format!(
                "run {} is of {}, and run {} of {}",
                from.id, from.cell, to.id, to.cell
            )));
        } else if let Some(run) = [from, to].into_iter().find(|run| !run.is_replayable && run.error.is_none())
        {
            return Err(Error::input(format!(
                "the record of run {} does not say what its steps installed",
                run.id
            )));
        }
        self.with_journal(&format!("{} {}", from.id, to.id), |trials| self.search(trials, green, red))
    }

    /// Makes a red run of the cell as it is now, and a green one as of `day`.
    pub fn since(&self, plan: &Plan, cell: &PlannedCell, day: Date) -> Result<Finding> {
        let id = cell.cell.id.as_str();
        let lock = plan.pins(Policy::default(), true)?.lock();
        // What is newest changes from day to day.
        let today = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date();
        self.with_journal(&format!("{} {id} {day} {today} {:?}", plan.project.id, plan.event), |trials| {
            let run = |label: String, plan: &Plan, policy: Policy| {
                let mix = Mix { lock: lock.clone(), policy };
                let subject = Subject::Planned(plan, id);
                match trials.run_one(Request {
                    label,
                    subject,
                    mix,
                    pinning: Pinning::Usual,
                    may_be_quick: false,
                })? {
                    Tried { verdict: Verdict::Untestable { why, .. }, run: None } => Err(Error::input(why)),
                    tried => Ok(tried),
                }
            };
            trials.stage("Making a red run and a green one");
            let mut red = run("today".into(), plan, Policy::default())?;
            if red.verdict == Verdict::Green && lock.cells.contains_key(id) {
                red = run(
                    "today, without the lock".into(),
                    plan,
                    Policy { update: Update::Everything, ..Policy::default() },
                )?;
            }
            if red.verdict == Verdict::Green {
                return Ok(Finding::none(format!("{id} is green today"), IF_FLAKY));
            }
            let dated = Policy { as_of: Some(day), ..Policy::default() };
            let mut green = run(format!("as of {day}"), plan, dated.clone())?;
            let repository = plan
                .project
                .repository
                .as_ref()
                .filter(|_| green.verdict != Verdict::Green && !plan.revision.sha.is_empty());
            let then = repository
                .map(|repository| repository.commit_at(repro_model::end_of_day(day), &plan.revision.sha))
                .transpose()?;
            if let Some(commit) = then.flatten().filter(|commit| *commit != plan.revision.head) {
                let plan = plan_at(trials, self.workflows, Some(&commit), plan.event.clone())?;
                green = run(format!("commit {commit:.10} as of {day}"), &plan, dated)?;
            }
            if let Some(run) = green.run.as_ref().filter(|run| !self.may_be_green(run.result)) {
                let hint = format!("try an earlier day. `repro logs {}` shows the failure", run.id);
                return Ok(Finding::none(format!("{id} is not green as of {day} either"), hint));
            }
            let [green, red] = [trials.load(&green)?, trials.load(&red)?];
            if red.record.cell != green.record.cell {
                let hint = format!("pass --cell {}", red.record.cell);
                return Ok(Finding::none(format!("{} fails, which {id} needs", red.record.cell), hint));
            }
            self.search(trials, &green, &red)
        })
    }

    /// With a command, a run that failed may be the green end, since the search repeats it with that command first.
    fn may_be_green(&self, result: Option<Outcome>) -> bool {
        result == Some(Outcome::Success) || self.command.is_some() && result == Some(Outcome::Failure)
    }

    /// The journal outlasts an interrupt or an error, and not a result.
    fn with_journal(
        &self,
        identity: &str,
        work: impl FnOnce(&mut Trials) -> Result<Finding>,
    ) -> Result<Finding> {
        let lease = self.setting.store.lease()?;
        // A run that lacked a secret or a host says nothing of one that has it.
        let options = self.setting.options;
        let hosts = std::collections::BTreeSet::from_iter(options.network.hosts.keys());
        let journal = Journal::open(&lease, &format!("{identity} {:?} {hosts:?}", options.secrets.names()))?;
        let mut trials = Trials::new(self.setting, &lease, journal);
        if trials.journal.count() > 0 {
            trials.stage("Going on with the search that was stopped");
        }
        let finding = work(&mut trials)?;
        trials.journal.close()?;
        Ok(Finding { runs: trials.made(), ..finding })
    }

    fn search(&self, trials: &mut Trials, green: &Recorded, red: &Recorded) -> Result<Finding> {
        let id = &red.record.id;
        let cell = &red.record.cell;
        let Some((failure, (position, name))) = Failure::of(trials.lease, &red.record)?
            .and_then(|failure| Some((failure.clone(), failure.step?)))
        else {
            let cause = red.record.error.as_deref().unwrap_or("it was cancelled");
            return Err(Error::input(format!("run {id} did not fail in a step: {cause}")));
        };
        let described = failure.described.clone();
        trials.command =
            self.command.clone().map(|script| TestCommand { cell: cell.clone(), position, name, script });
        trials.expected = Some(failure.with_any_code(self.command.is_some()));

        trials.stage("Checking that both runs repeat");
        let ends = Ends::new(lock_of_run(cell, &green.inputs)?, lock_of_run(cell, &red.inputs)?, &[]);
        let request = |label: &str, of, choice: &Choice, pinning| Request {
            label: label.into(),
            subject: Subject::Recorded(of),
            mix: ends.mix(choice),
            pinning,
            may_be_quick: false,
        };
        let requests = [
            request("the green run", green, &Choice::default(), Pinning::Fixed),
            request("the red run", red, &ends.all(), Pinning::Fixed),
        ];
        let repeated = trials.run(&requests)?;
        for (tried, original, wanted) in
            [(&repeated[0], green, Verdict::Green), (&repeated[1], red, Verdict::Red)]
        {
            if tried.verdict != wanted {
                return Ok(self.unrepeated(tried, original, &described));
            }
        }
        let mut good = trials.load(&repeated[0])?;
        let bad = trials.load(&repeated[1])?;
        trials.expected = Failure::of(trials.lease, &bad.record)?;

        let differences = red.differences_from(green, self.setting.store)?;
        let has_other_source =
            differences.iter().any(|one| [Aspect::Source, Aspect::Variable].contains(&one.kind));
        if has_other_source || artifacts_of(green) != artifacts_of(red) || green.record.sha != red.record.sha
        {
            let mut crossed = request(
                "the red run's source, with the green run's pins",
                red,
                &Choice::default(),
                Pinning::Following,
            );
            crossed.mix.policy.is_strict = false;
            // With the same pins on both sides, that would be the red run once more.
            let crossed =
                if ends.changes.is_empty() { repeated[1].clone() } else { trials.run_one(crossed)? };
            match (&crossed.verdict, &crossed.run) {
                (Verdict::Green, _) => good = trials.load(&crossed)?,
                (Verdict::Red, Some(run)) => {
                    let commits = Commits { trials, workflows: self.workflows, green, red, pins: &good };
                    return commits.bisect([good.record.id.clone(), run.id.clone()]);
                }
                // The new source cannot do with the old pins. The old source may still show the fault of the new ones.
                _ => {
                    let other = trials.run_one(request(
                        "the green run's source, with the red run's pins",
                        green,
                        &ends.all(),
                        Pinning::Fixed,
                    ))?;
                    if other.verdict == Verdict::Red {
                        return packages::bisect(trials, green, [&good, &trials.load(&other)?]);
                    }
                    let reason = "neither run's source fails in that way with the other's pins, so both have a part in the fault";
                    return Ok(Finding::none(
                        reason,
                        format!("`repro diff {} {id}` shows what differs", green.record.id),
                    ));
                }
            }
        }
        packages::bisect(trials, red, [&good, &bad])
    }

    fn unrepeated(&self, tried: &Tried, original: &Recorded, failure: &str) -> Finding {
        let id = &original.record.id;
        let now = match &tried.verdict {
            Verdict::Green => "is green",
            Verdict::Red => failure,
            Verdict::Untestable { why, .. } => why,
        };
        let run = tried.run.as_ref().map(|run| format!(" as run {}", run.id)).unwrap_or_default();
        let lacks_secret =
            original.inputs.secrets.iter().find(|name| self.setting.options.secrets.get(name).is_none());
        let had_cache = original
            .inputs
            .taken
            .values()
            .flatten()
            .any(|taken| matches!(taken, Taken::Cache { found: Some(_) }));
        let hint = match lacks_secret {
            _ if self.command.is_some() => "the command stands for the whole step that failed. It must pass for the green run, and fail for the red one".into(),
            Some(name) => format!("that run had a secret: pass --secret {name}"),
            None if had_cache => format!("that run restored a cache, which a trial does not. Or, {IF_FLAKY}"),
            None => IF_FLAKY.into(),
        };
        let verb = if tried.verdict == Verdict::Green { "it " } else { "" };
        Finding::none(format!("run {id} does not repeat{run}: {verb}{now}"), hint)
    }
}

/// The artifacts that a run took from the jobs that it needs.
fn artifacts_of(run: &Recorded) -> Vec<Digest> {
    let taken = run.inputs.taken.values().flatten();
    taken.filter(|taken| matches!(taken, Taken::Artifact { .. })).filter_map(Taken::tree).collect()
}
