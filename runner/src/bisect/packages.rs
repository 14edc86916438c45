//! Finds the changes of the environment that turn a cell red, and then the first bad release of each.

use std::collections::BTreeMap;

use repro_core::{Error, Result};
use repro_envs::lock_of_run;
use repro_envs::releases::is_newer;
use repro_model::{Aspect, Manager, first_of};
use repro_plan::fetch;

use super::changes::{Change, Ends, Kind, shown};
use super::finding::{Cause, Culprit, Finding, IF_FLAKY};
use super::line::Line;
use super::mix::{Choice, Pick};
use super::releases::{Catalog, History, repository_of};
use super::search::{Answer, Oracle, Reduced, Search, Set};
use super::subject::Subject;
use super::trials::{Request, Trials, Tried};
use super::verdict::Verdict;
use crate::recorded::Recorded;
use crate::trial::Pinning;

/// How many changes a trial's label names.
const NAMED: usize = 3;
/// How many releases are tried in between untestable ones.
const GUESSES: usize = 8;

/// `green` and `red` are trials on the sources of `subject`.
pub fn bisect(trials: &Trials, subject: &Recorded, [green, red]: [&Recorded; 2]) -> Result<Finding> {
    let setting = trials.setting;
    let differences = red.differences_from(green, setting.store)?;
    let suspects = differences.iter().filter(|difference| difference.kind <= Aspect::Download);
    let suspects: Vec<&str> = suspects.map(|difference| difference.name.as_str()).collect();
    let cell = &red.record.cell;
    let ends = &Ends::new(lock_of_run(cell, &green.inputs)?, lock_of_run(cell, &red.inputs)?, &suspects);
    if ends.changes.is_empty() {
        let reason = "no package, download, action or image differs between a green run and a red one";
        let hint =
            format!("`repro diff {} {}` shows what does. Or, {IF_FLAKY}", green.record.id, red.record.id);
        return Ok(Finding::none(reason, hint));
    }
    let host = setting.options.host(setting.store, setting.reporter, setting.interrupt);
    let catalog = Catalog { host, lease: trials.lease, runs: [green, red] };
    let is_one_source = green.inputs.taken == red.inputs.taken && green.inputs.lookups == red.inputs.lookups;
    let mut mixes =
        Mixes { trials, subject, ends, catalog, histories: BTreeMap::new(), saw_green: is_one_source };
    let all = Choice::from(&(0..ends.changes.len()).collect());
    trials.assume(&mixes.request(&all, false), &red.record);
    loop {
        let count = ends.changes.len();
        trials.stage(&format!(
            "The environment is at fault. Searching among {count} change{}",
            if count == 1 { "" } else { "s" }
        ));
        let reduced = Search::new(&mut mixes, ends.borders()).reduce(ends.groups(0..count))?;
        let finding = mixes.walk_all(reduced)?;
        if finding.reason.is_none() || !trials.end_head_starts() {
            return Ok(finding);
        }
    }
}

struct Mixes<'m> {
    trials: &'m Trials<'m>,
    subject: &'m Recorded,
    ends: &'m Ends,
    catalog: Catalog<'m>,
    histories: BTreeMap<usize, History>,
    saw_green: bool,
}

pub fn answer(ends: &Ends, verdict: &Verdict) -> Answer {
    match verdict {
        Verdict::Green => Answer::Green,
        Verdict::Red => Answer::Red,
        Verdict::Untestable { complaint, .. } => {
            Answer::Untestable(ends.named_in(complaint.as_deref().unwrap_or_default()))
        }
    }
}

/// Says which changes a mix has.
pub fn label(ends: &Ends, choice: &Choice, total: usize) -> String {
    let one = |(position, pick): (&usize, &Pick)| {
        let change = &ends.changes[*position];
        let version = match pick {
            Pick::Loose => "as it fits".into(),
            _ => version(change, Some(pick)).map_or("removed".into(), |version| format!("{version:.19}")),
        };
        format!("{} {version}", change.name)
    };
    match choice.picks.len() {
        0 => "no change".into(),
        count if count > NAMED && choice.picks.values().all(|pick| *pick == Pick::Red) => {
            format!("{count} of {total} changes")
        }
        _ => first_of(NAMED, choice.picks.iter().map(one).collect::<Vec<_>>().iter()).join(", "),
    }
}

fn version(change: &Change, pick: Option<&Pick>) -> Option<String> {
    match pick {
        None => shown(&change.before),
        Some(Pick::Red | Pick::Loose) => shown(&change.after),
        Some(Pick::Release(name) | Pick::Tag(name, _)) => Some(name.clone()),
    }
}

impl Oracle for Mixes<'_> {
    fn width(&self) -> usize {
        self.trials.setting.options.jobs
    }

    fn test(&mut self, sets: &[Set], may_be_last: bool) -> Result<Vec<Answer>> {
        // The proof must be a run without a head start. If this set can be the proof, that saves making it twice.
        let mut is_proof = may_be_last;
        for change in sets.iter().flatten().filter(|_| may_be_last) {
            is_proof = is_proof && self.history(*change)?.between.is_empty();
        }
        let choices: Vec<Choice> = sets.iter().map(Choice::from).collect();
        let tried = self.run(&choices, !is_proof)?;
        self.saw_green |= tried.iter().any(|tried| tried.verdict == Verdict::Green);
        Ok(tried.iter().map(|tried| answer(self.ends, &tried.verdict)).collect())
    }
}

impl Mixes<'_> {
    fn request(&self, choice: &Choice, may_be_quick: bool) -> Request<'_> {
        Request {
            label: label(self.ends, choice, self.ends.changes.len()),
            subject: Subject::Recorded(self.subject),
            mix: self.ends.mix(choice),
            pinning: Pinning::Fixed,
            may_be_quick,
        }
    }

    fn run(&self, choices: &[Choice], may_be_quick: bool) -> Result<Vec<Tried>> {
        self.trials.run(&choices.iter().map(|choice| self.request(choice, may_be_quick)).collect::<Vec<_>>())
    }

    fn history(&mut self, position: usize) -> Result<&History> {
        if !self.histories.contains_key(&position) {
            let change = &self.ends.changes[position];
            let history = match self.catalog.history(change) {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(fault) => {
                    self.catalog.host.warn(&format!(
                        "the releases of {} cannot be listed, so none is tried: {fault}",
                        change.name
                    ));
                    History::default()
                }
                Ok(history) => history,
            };
            self.histories.insert(position, history);
        }
        Ok(&self.histories[&position])
    }

    /// Walks each culprit's releases in turn, with the others bad, and then proves the result.
    fn walk_all(&mut self, Reduced { culprits, companions }: Reduced) -> Result<Finding> {
        let mut bad = Choice::from(&culprits.iter().flatten().chain(&companions).copied().collect());
        let mut last_good = Vec::new();
        let mut found = Vec::new();
        for group in &culprits {
            let walked = self.walk(group, &companions, &bad)?;
            for position in group {
                let sides = [&walked.good, &walked.bad].map(|choice| choice.picks.get(position));
                let untested = if Some(position) == walked.leader.as_ref() {
                    walked.untested.clone()
                } else {
                    Vec::new()
                };
                found.push(self.culprit(*position, sides, untested)?);
            }
            last_good.push(walked.good);
            bad = walked.bad;
        }
        // A package that ends up the same in both runs has no part in the fault.
        found.retain(|culprit| culprit.last_good != culprit.first_bad);
        let near = last_good.last().cloned().unwrap_or_default();
        let mut good = near.clone();
        for (group, choice) in culprits.iter().zip(&last_good) {
            good.picks.retain(|position, _| !group.contains(position));
            good.picks
                .extend(choice.picks.clone().into_iter().filter(|(position, _)| group.contains(position)));
        }
        // The green end ran on its own sources. Unless a mix was green on these too, that must now be seen.
        if self.saw_green {
            self.trials.assume(&self.request(&Choice::default(), false), &self.catalog.runs[0].record);
        }
        let mut proof = self.run(&[good, bad], false)?;
        // The last good releases of several culprits need not fit together.
        if matches!(proof[0].verdict, Verdict::Untestable { .. }) {
            proof[0] = self.run(&[near], false)?.remove(0);
        }
        let [green, red] = [&proof[0], &proof[1]];
        let id = |tried: &Tried| tried.run.as_ref().map(|run| run.id.clone());
        if (&green.verdict, &red.verdict) != (&Verdict::Green, &Verdict::Red) {
            let names = Vec::from_iter(found.iter().map(|culprit| culprit.name.as_str())).join(" and ");
            return Ok(Finding::none(
                format!("the search led to {names}, but a last green and red run did not confirm that"),
                IF_FLAKY,
            ));
        }
        Ok(Finding {
            culprits: found,
            moved_along: companions
                .iter()
                .map(|position| self.ends.changes[*position].name.clone())
                .collect(),
            cause: Some(Cause::Environment),
            green: id(green),
            red: id(red),
            ..Finding::default()
        })
    }

    fn walk(&mut self, group: &Set, companions: &Set, bad: &Choice) -> Result<Walked> {
        let mut good = bad.clone();
        good.picks.retain(|position, _| !group.contains(position));
        let mut walked = Walked { leader: None, good, bad: bad.clone(), untested: Vec::new() };
        let mut versions = Vec::new();
        for &position in group {
            if self.history(position)?.between.len() > versions.len() {
                versions = self.history(position)?.between.clone();
                walked.leader = Some(position);
            }
        }
        let Some(leader) = walked.leader else { return Ok(walked) };
        let name = &self.ends.changes[leader].name;
        let plural = if versions.len() == 1 { "" } else { "s" };
        self.trials.stage(&format!("Walking the {} release{plural} of {name} in between", versions.len()));
        let followers = &(group | companions) - &Set::from([leader]);
        let mut line = Line::new(versions.len() + 1, GUESSES);
        while let points @ [_, ..] = &line.next(self.width())[..] {
            let mut choices = Vec::new();
            for point in points {
                let mut choice = bad.clone();
                choice.picks.insert(leader, self.pick(leader, &versions[point - 1])?);
                // The others of its group are known not to fit a release but their own.
                choice.picks.extend(
                    group.iter().filter(|other| **other != leader).map(|other| (*other, Pick::Loose)),
                );
                choices.push(choice);
            }
            let tried = self.run(&choices, true)?;
            for ((point, choice), tried) in points.iter().zip(choices).zip(tried) {
                let (choice, verdict) = self.loosened(choice, tried, leader, &followers)?;
                let is_red =
                    matches!(verdict, Verdict::Green | Verdict::Red).then_some(verdict == Verdict::Red);
                line.note(*point, is_red);
                if line.good == *point {
                    walked.good = choice;
                } else if line.bad == *point {
                    walked.bad = choice;
                }
            }
        }
        walked.untested = versions[line.good..line.bad - 1].into();
        Ok(walked)
    }

    fn pick(&self, position: usize, version: &str) -> Result<Pick> {
        let change = &self.ends.changes[position];
        if change.kind != Kind::Action {
            return Ok(Pick::Release(version.into()));
        }
        let pin =
            fetch::fetch_anew(&self.catalog.host, self.trials.lease, repository_of(&change.name), version)?;
        Ok(Pick::Tag(version.into(), pin))
    }

    /// If a release in between needs other versions of some changed packages, lets the solver choose those. Returns
    /// the choice with the versions that it took.
    fn loosened(
        &self,
        mut choice: Choice,
        mut tried: Tried,
        leader: usize,
        followers: &Set,
    ) -> Result<(Choice, Verdict)> {
        while let Verdict::Untestable { complaint: Some(complaint), .. } = &tried.verdict {
            let named = &self.ends.named_in(complaint) | followers;
            let may_move = |position: &usize| {
                *position != leader && self.ends.changes[*position].kind.with_releases().is_some()
            };
            let before = choice.clone();
            choice.picks.extend(named.into_iter().filter(may_move).map(|position| (position, Pick::Loose)));
            if choice == before {
                break;
            }
            tried = self.run(std::slice::from_ref(&choice), true)?.remove(0);
        }
        if matches!(tried.verdict, Verdict::Green | Verdict::Red) {
            let run = self.trials.load(&tried)?;
            let lock = lock_of_run(&run.record.cell, &run.inputs)?;
            choice.picks.retain(|position, pick| {
                let change = &self.ends.changes[*position];
                let mut got = lock
                    .pinned()
                    .filter(|(manager, pin)| change.kind == (*manager).into() && pin.name == change.name);
                match got.next().filter(|_| *pick == Pick::Loose).map(|(_, pin)| &pin.version) {
                    Some(version) if change.before.contains(version) => return false,
                    Some(version) if change.after.contains(version) => *pick = Pick::Red,
                    Some(version) => *pick = Pick::Release(version.clone()),
                    None => {}
                }
                true
            });
        }
        Ok((choice, tried.verdict))
    }

    fn culprit(
        &mut self,
        position: usize,
        sides: [Option<&Pick>; 2],
        untested: Vec<String>,
    ) -> Result<Culprit> {
        let change = &self.ends.changes[position];
        let history = self.history(position)?;
        let named = |pick| {
            version(change, pick).map(|version| history.tags.get(&version).cloned().unwrap_or(version))
        };
        let [last_good, first_bad] = sides.map(named);
        let first_doubtful = untested.first().or(first_bad.as_ref());
        Ok(Culprit {
            kind: change.kind,
            name: change.name.clone(),
            released: first_bad
                .as_deref()
                .and_then(|version| history.day_of(version))
                .map(|day| day.to_string()),
            author: None,
            pin: last_good.as_deref().zip(first_doubtful).and_then(|(good, bad)| pin_line(change, good, bad)),
            untested,
            last_good,
            first_bad,
        })
    }
}

/// The two neighbours at which a walk ended.
struct Walked {
    /// The change whose releases were walked, if any has some.
    leader: Option<usize>,
    good: Choice,
    bad: Choice,
    untested: Vec<String>,
}

/// Words the request that keeps a project on the good side.
fn pin_line(change: &Change, good: &str, bad: &str) -> Option<String> {
    let name = &change.name;
    match (change.kind, change.kind.with_releases()) {
        _ if good.contains(',') => None,
        (_, Some(Manager::Conda)) if good.contains(' ') => Some(format!("{name}={}", good.replace(' ', "="))),
        _ if good.contains(' ') => None,
        (_, Some(manager)) if is_newer(manager, bad, good) => Some(format!("{name}<{bad}")),
        (_, Some(_)) => Some(format!("{name}>={good}")),
        (Kind::Apt, _) => Some(format!("{name}={good}")),
        (Kind::Action, _) => Some(format!("uses: {}@{good}", repository_of(name))),
        (Kind::Image, _) => Some(format!("{}@{good}", name.split('@').next()?)),
        (Kind::Base, _) => Some(format!("base = \"{good}\"")),
        _ => None,
    }
}
