//! `repro lock --update --keep-green`: takes the updates with which the cells stay green.

use std::collections::{BTreeMap, HashMap};

use repro_core::{Error, Result};
use repro_envs::{Pins, Policy};
use repro_model::{Lock, RunId};
use repro_plan::{Plan, PlannedCell};
use serde::Serialize;

use super::changes::{Change, Ends, Kind, shown};
use super::journal::Journal;
use super::mix::{Choice, UNSOLVED};
use super::packages::{answer, label};
use super::search::{Answer, Oracle, Search, Set};
use super::subject::Subject;
use super::trials::{Request, Setting, Trials, Tried};
use super::verdict::Verdict;
use crate::lock::Locked;
use crate::runner::Runner;
use crate::trial::Pinning;

/// An update that was not taken.
#[derive(Serialize)]
pub struct Held {
    pub kind: Kind,
    pub name: String,
    pub kept: Option<String>,
    pub refused: Option<String>,
    pub cell: String,
    /// The run that failed with it.
    pub run: Option<RunId>,
}

pub struct KeptGreen {
    pub lock: Lock,
    pub locked: Locked,
    pub held: Vec<Held>,
    pub runs: usize,
}

pub struct KeepGreen<'k> {
    pub setting: Setting<'k>,
    pub plan: &'k Plan,
    pub cells: &'k [&'k PlannedCell],
    /// Pins the cells in a lock, as `repro lock` does, and removes what they do not use.
    pub pin: &'k dyn Fn(Runner, &[&PlannedCell]) -> Result<Locked>,
}

/// One cell, with the changes that bear on it.
struct CellMixes<'c> {
    trials: &'c Trials<'c>,
    ends: &'c Ends,
    plan: &'c Plan,
    cell: &'c str,
    own: Set,
    tried: HashMap<Set, Tried>,
}

impl Oracle for CellMixes<'_> {
    fn width(&self) -> usize {
        self.trials.setting.options.jobs
    }

    fn test(&mut self, sets: &[Set], _: bool) -> Result<Vec<Answer>> {
        let request = |set: &Set| Request {
            label: format!("{}: {}", self.cell, label(self.ends, &set.into(), self.own.len())),
            subject: Subject::Planned(self.plan, self.cell),
            mix: mix_for_lock(self.ends, set),
            pinning: Pinning::FixedIfPinned,
            may_be_quick: false,
        };
        let tried = self.trials.run(&sets.iter().map(request).collect::<Vec<_>>())?;
        let answers = tried.iter().map(|tried| answer(self.ends, &tried.verdict)).collect();
        self.tried.extend(sets.iter().cloned().zip(tried));
        Ok(answers)
    }
}

/// A lock cannot say that a package has no pin and must not move, so a mix for one has no holds.
fn mix_for_lock(ends: &Ends, taken: &Set) -> super::mix::Mix {
    let mut mix = ends.mix(&Choice { leans_red: true, ..taken.into() });
    mix.policy.holds.clear();
    mix
}

impl KeepGreen<'_> {
    fn pinned(&self, lock: Lock, policy: Policy, cells: &[&PlannedCell]) -> Result<(Lock, Locked)> {
        let Setting { store, options, reporter, interrupt, .. } = self.setting;
        let options =
            &crate::Options { all: true, jobs: 1, ..options.with_pins(Pins::in_memory(lock, policy)?) };
        let locked = (self.pin)(Runner { plan: self.plan, store, options, reporter, interrupt }, cells)?;
        Ok((options.pins.lock(), locked))
    }

    /// Returns the new lock, and writes nothing. The setting's pins have the present one, and the update.
    pub fn update(&self) -> Result<KeptGreen> {
        let pins = &self.setting.options.pins;
        let unmoved = Policy { offline: pins.policy.offline, ..Policy::default() };
        // Requests that were edited since the lock was written are no update that could be held back.
        let (old, _) = self.pinned(pins.lock(), unmoved.clone(), self.cells)?;
        let (new, locked) = self.pinned(old.clone(), pins.policy.clone(), self.cells)?;
        if !locked.faults.is_empty() {
            return Ok(KeptGreen { lock: pins.lock(), locked, held: Vec::new(), runs: 0 });
        }
        let lease = self.setting.store.lease()?;
        let trials = &Trials::new(self.setting, &lease, Journal::default());
        let ends = &Ends::new(old, new.clone(), &[]);
        let mut cells: Vec<CellMixes> =
            self.cells.iter().filter_map(|cell| self.mixes(trials, ends, cell, &locked)).collect();
        let mut taken: Set = (0..ends.changes.len()).collect();
        let mut held = Vec::new();
        trials.stage(&format!("Trying {} update{}", taken.len(), if taken.len() == 1 { "" } else { "s" }));
        // What one cell holds back, the others must be green without.
        let mut count = usize::MAX;
        while std::mem::replace(&mut count, taken.len()) > taken.len() {
            for cell in &mut cells {
                held.extend(cell.hold_back(&mut taken)?);
            }
        }
        if held.is_empty() {
            return Ok(KeptGreen { lock: new, locked, held, runs: trials.made() });
        }

        let is_base_held =
            |(position, change): (usize, &Change)| change.kind == Kind::Base && !taken.contains(&position);
        if ends.green.as_of != ends.red.as_of && ends.changes.iter().enumerate().any(is_base_held) {
            return Err(Error::with_hint(
                "a cell fails on today's `ubuntu-latest`, and a lock without a day cannot hold that label back",
                "name the older release in `runs-on`, or as `base` in repro.toml, and update again",
            ));
        }
        let mut lock = mix_for_lock(ends, &taken).lock;
        for cell in &cells {
            cell.drop_unused(&mut lock, &taken)?;
        }
        let is_unsolved = |cell: &&PlannedCell| {
            let mut own = lock.cells.iter().filter(|(id, _)| cell.covers(id));
            own.any(|(_, roles)| roles.values().any(|key| key.ends_with(UNSOLVED)))
        };
        let is_chosen = |cell: &&PlannedCell| self.cells.iter().any(|chosen| chosen.cell.id == cell.cell.id);
        let due: Vec<&PlannedCell> =
            self.plan.cells.iter().filter(|cell| is_chosen(cell) || is_unsolved(cell)).collect();
        let (solved, locked) = self.pinned(lock.clone(), Policy { is_strict: true, ..unmoved }, &due)?;
        let moved = Ends::new(lock, solved.clone(), &[]).changes;
        if let Some(change) = moved.iter().find(|change| change.range().is_some()) {
            return Err(Error::Machine(format!(
                "{} does not stay as it was tested, so repro.lock is left as it is",
                change.name
            )));
        }
        Ok(KeptGreen { lock: solved, locked, held, runs: trials.made() })
    }

    fn mixes<'c>(
        &'c self,
        trials: &'c Trials<'c>,
        ends: &'c Ends,
        cell: &'c PlannedCell,
        locked: &Locked,
    ) -> Option<CellMixes<'c>> {
        let has_needs = cell.with_callers().any(|cell| !cell.job().needs.is_empty());
        let bears =
            |position: &usize| has_needs || ends.changes[*position].cells.iter().any(|id| cell.covers(id));
        let own: Set = (0..ends.changes.len()).filter(bears).collect();
        let is_due = !own.is_empty() && locked.pinned.iter().any(|id| cell.covers(id));
        is_due.then(|| CellMixes {
            trials,
            ends,
            plan: self.plan,
            cell: cell.cell.id.as_str(),
            own,
            tried: HashMap::new(),
        })
    }
}

impl CellMixes<'_> {
    /// Takes out of `taken` what turns this cell red.
    fn hold_back(&mut self, taken: &mut Set) -> Result<Vec<Held>> {
        let ends = self.ends;
        let due = &self.own & taken;
        if self.test(std::slice::from_ref(&due), true)? == [Answer::Green] {
            return Ok(Vec::new());
        }
        self.test(&[Set::new()], true)?;
        match &self.tried[&Set::new()] {
            Tried { verdict: Verdict::Green, .. } => {}
            Tried { verdict: Verdict::Untestable { why, .. }, run: None } => {
                let message = format!("{} cannot show which updates keep it green: {why}", self.cell);
                return Err(Error::with_hint(
                    message,
                    "choose the cells with --cell, or their event with --event",
                ));
            }
            Tried { run, .. } => {
                let run = run.as_ref().map(|run| run.id.to_string()).unwrap_or_default();
                let message = format!(
                    "{} is red before any update, in run {run}, so repro.lock is left as it is",
                    self.cell
                );
                return Err(Error::with_hint(message, "mend it, or choose other cells with --cell"));
            }
        }
        let groups = Search::new(self, ends.borders()).hold_back(ends.groups(due.iter().copied()))?;
        taken.retain(|position| groups.iter().all(|group| !group.contains(position)));
        let green = &self.own & taken;
        let mut held = BTreeMap::new();
        for group in &groups {
            let run =
                self.tried.get(&(&green | group)).and_then(|tried| Some(tried.run.as_ref()?.id.clone()));
            held.extend(group.iter().map(|position| (*position, run.clone())));
        }
        let describe = |(position, run): (usize, Option<RunId>)| {
            let change = &ends.changes[position];
            let [kept, refused] = [&change.before, &change.after].map(shown);
            Held { kind: change.kind, name: change.name.clone(), kept, refused, cell: self.cell.into(), run }
        };
        Ok(held.into_iter().map(describe).collect())
    }

    /// A mix pins what either end needs. This drops the pins of one end that the cell's green run went without.
    fn drop_unused(&self, lock: &mut Lock, taken: &Set) -> Result<()> {
        let Some(tried) = self.tried.get(&(&self.own & taken)) else { return Ok(()) };
        let run = self.trials.load(tried)?;
        let cell = &run.record.cell;
        let met = run.inputs.met.versions();
        let ends = [&self.ends.green, &self.ends.red].map(|end| end.steps_of(cell).versions());
        let is_unused = |manager, name: &str| {
            let name = (manager, name.to_owned());
            !met.contains_key(&name) && ends[0].contains_key(&name) != ends[1].contains_key(&name)
        };
        lock.set_steps(cell, lock.steps_of(cell).without(is_unused));
        Ok(())
    }
}
