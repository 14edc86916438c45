//! Decides which pins move when a step asks for something that the lock has no answer to.
//!
//! A resolver that sees only pinned files may fail, or settle for an older release in silence, and a script may go on
//! after either. So nothing is concluded from the attempt that raised the doubt. The cell starts again, and the step runs
//! with no pins at all. That probe shows what GitHub would install. If it moved other pins too, trials follow, which
//! look for the fewest of those that must move for the edited requests to get the same.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use repro_model::{EVERY_PACKAGE, Manager, PinName, PinRequest, StepPins, Versions, first_of, normalised};

/// Each trial runs the cell up to the step once more. After these, the pins that are still in question all move.
const MAX_TRIALS: usize = 6;
/// A resolver names the packages in conflict within this much of its last output.
const COMPLAINT_BYTES: usize = 1500;
const NAMED: usize = 5;

/// What a step did with packages. `background` steps that overlap share one turn.
#[derive(Default)]
pub struct Turn {
    pub first_step: usize,
    pub last_step: usize,
    pub name: String,
    pub met: StepPins,
    /// What the job had met before.
    pub earlier: StepPins,
    /// The Python packages that it installed. pip also fetches releases that it then discards.
    pub installed: Versions,
    pub has_failed: bool,
    /// Its requests may be incomplete.
    pub has_gap: bool,
    /// The end of what it printed. That only says which pins to try first.
    pub output: String,
}

impl Turn {
    pub fn has_met(&self, name: &PinName) -> bool {
        [&self.met, &self.earlier].iter().any(|met| met.versions().contains_key(name))
    }
}

/// Why the pins may have given a step other packages than GitHub would.
#[derive(Debug, Default, PartialEq)]
pub struct Doubt {
    /// The requests and packages that the lock lacks, in words. There are none if the step only failed to install.
    pub news: BTreeSet<String>,
    /// The names that are to get what GitHub would give them.
    pub wanted: BTreeSet<PinName>,
    concerns_apt: bool,
}

/// What follows a turn, each with what the user should hear.
pub enum Next {
    GoOn(Option<String>),
    StartAgain(String),
}

/// The pins of a cell's steps, over all attempts to run it.
#[derive(Default)]
pub struct PinSearch {
    pins: StepPins,
    released: BTreeSet<PinName>,
    /// The steps before this one have what they ask for.
    settled: usize,
    search: Option<Search>,
}

struct Search {
    steps: RangeInclusive<usize>,
    doubt: Doubt,
    /// `None` while the probe runs.
    probe: Option<Turn>,
    /// The pins that were found to be in the way.
    unfit: Vec<PinName>,
    /// The others that the probe moved. Releasing the first `enough` will do, and fewer than `fewest` will not.
    suspects: Vec<PinName>,
    fewest: usize,
    enough: usize,
    /// How many of them the current trial releases.
    trying: usize,
    trials: usize,
}

fn listed<'n>(names: impl IntoIterator<Item = &'n PinName>) -> String {
    let names: Vec<&String> = names.into_iter().map(|(_, name)| name).collect();
    first_of(NAMED, names.into_iter()).join(", ")
}

impl PinSearch {
    pub fn new(pins: StepPins) -> Self {
        Self { pins, ..Self::default() }
    }

    /// Lets go of the pins that were for a release which the cell has left.
    pub fn drop_left_behind(&mut self, lock: &repro_envs::Pins, cell: &str) {
        lock.drop_left_behind(cell, &mut self.pins);
    }

    /// The names whose pins are to be replaced by what the steps meet.
    pub fn released(&self) -> BTreeSet<PinName> {
        self.released.iter().chain(self.search.iter().flat_map(Search::released)).cloned().collect()
    }

    /// What the next attempt holds its steps to.
    pub fn pins(&self) -> StepPins {
        let released: BTreeSet<&PinName> = self.search.iter().flat_map(Search::released).collect();
        // apt's preferences are there before the first step, so a probe lifts them for all.
        let lifts_apt =
            self.search.as_ref().is_some_and(|search| search.probe.is_none() && search.doubt.concerns_apt);
        self.pins.clone().without(|manager, name| {
            lifts_apt && manager == Manager::Apt || released.contains(&(manager, name.into()))
        })
    }

    /// The steps whose indexes hide nothing in the next attempt.
    pub fn probed_steps(&self) -> Option<RangeInclusive<usize>> {
        self.search.as_ref().filter(|search| search.probe.is_none()).map(|search| search.steps.clone())
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    pub fn doubt(&self, turn: &Turn) -> Option<Doubt> {
        if self.search.is_some() || turn.last_step < self.settled {
            return None;
        }
        let pinned = self.pins.versions();
        let unpinned = turn.met.clone().beyond(&self.pins).versions();
        let mut found = None;
        for manager in [Manager::Apt, Manager::Conda, Manager::Pypi] {
            let requests = || turn.met.requests.iter().filter(|request| request.manager == manager);
            let names = || pinned.keys().filter(|(own, _)| *own == manager);
            // A Python index has a page for each name. The others show a resolver every pin at once.
            let had_a_say = match manager {
                Manager::Pypi => requests().any(|request| pinned.contains_key(&request.pin_name())),
                _ => requests().next().is_some() && names().next().is_some(),
            };
            let edits: Vec<&PinRequest> =
                requests().filter(|request| self.is_new(request, &pinned, turn)).collect();
            let added = unpinned.keys().filter(|name| name.0 == manager && !self.released.contains(name));
            let added: Vec<&PinName> = added.collect();
            if !had_a_say
                || edits.is_empty() && added.is_empty() && !self.failed_to_install(manager, &pinned, turn)
            {
                continue;
            }
            let doubt: &mut Doubt = found.get_or_insert_default();
            doubt.concerns_apt |= manager == Manager::Apt;
            for request in &edits {
                let space = if request.asks.starts_with("--") { " " } else { "" };
                doubt.news.insert(format!("{}{space}{}", request.name, request.asks));
                doubt.wanted.insert(request.pin_name());
                doubt.wanted.extend(names().filter(|_| request.name == EVERY_PACKAGE).cloned());
            }
            if edits.is_empty() {
                doubt.news.extend(added.iter().map(|(_, name)| name.clone()));
                doubt.wanted.extend(added.into_iter().cloned());
            }
        }
        found
    }

    fn is_new(&self, request: &PinRequest, pinned: &Versions, turn: &Turn) -> bool {
        let name = request.pin_name();
        let is_known = |request: &PinRequest| self.pins.requests.iter().any(|known| known.asks_as(request));
        let is_for_name =
            |other: &&PinRequest| (other.manager, &other.name) == (request.manager, &request.name);
        if is_known(request) || self.released.contains(&name) {
            return false;
        }
        let Some(versions) = pinned.get(&name) else { return !self.pins.requests.is_empty() };
        if turn.has_gap || !self.pins.requests.iter().any(|known| is_for_name(&known)) {
            // There is nothing sure to compare it with, so a pin stays for as long as it fits.
            let specifiers =
                request.asks.split(' ').filter(|part| !part.is_empty() && !part.starts_with("--"));
            let fits = |specifier: &str| {
                let specifier = specifier.split(';').next().unwrap_or_default();
                versions.iter().any(|version| !repro_envs::specifier::excludes(specifier, version))
            };
            return specifiers.map(fits).reduce(|one, other| one || other) == Some(false);
        }
        // Each conda command of a step counts as asking for all that the step fetched.
        let is_echo = request.manager == Manager::Conda && request.asks.is_empty();
        !(is_echo && turn.met.requests.iter().filter(is_for_name).any(is_known))
    }

    /// A request may have changed where it cannot be seen, as in a program that computes it.
    fn failed_to_install(&self, manager: Manager, pinned: &Versions, turn: &Turn) -> bool {
        let is_denied = |request: &PinRequest| {
            let name = request.pin_name();
            request.manager == manager && pinned.contains_key(&name) && !turn.has_met(&name)
        };
        let used_to_install = || {
            self.pins.requests.iter().any(|known| known.step == turn.name && is_denied(known))
                && !turn.met.versions().keys().any(|(own, _)| *own == manager)
        };
        turn.has_failed && (turn.met.requests.iter().any(is_denied) || used_to_install())
    }

    /// Begins a search. The cell must start again, for the reason that this returns.
    pub fn look_into(&mut self, doubt: Doubt, turn: Turn) -> String {
        let cause = match first_of(NAMED, doubt.news.iter()).join(", ") {
            news if news.is_empty() => "failed without the packages that are pinned for it".into(),
            news => format!("now asks for {news}"),
        };
        // The earlier steps get the same again, and their stored results serve.
        self.pins.add(turn.earlier);
        self.search = Some(Search {
            steps: turn.first_step..=turn.last_step,
            doubt,
            probe: None,
            unfit: Vec::new(),
            suspects: Vec::new(),
            fewest: 0,
            enough: 0,
            trying: 0,
            trials: 0,
        });
        format!(
            "step {} {cause}, so the cell starts again to see what it gets without pins",
            turn.first_step + 1
        )
    }

    /// Takes a search further, if one is waiting for this turn.
    pub fn advance(&mut self, turn: Turn) -> Next {
        let Some(search) = self.search.as_mut().filter(|search| turn.last_step >= *search.steps.end()) else {
            return Next::GoOn(None);
        };
        let end = turn.last_step + 1;
        let again = match &search.probe {
            None => search.after_probe(turn, &self.pins),
            Some(probe) => search.after_trial(matches(probe, &turn, &search.doubt.wanted), &turn.output),
        };
        if let Some(cause) = again {
            return Next::StartAgain(cause);
        }
        let released: BTreeSet<PinName> = search.released().cloned().collect();
        let unfit = listed(released.difference(&search.doubt.wanted));
        self.pins = self.pins.clone().without(|manager, name| released.contains(&(manager, name.into())));
        self.released.extend(released);
        self.settled = end;
        self.search = None;
        Next::GoOn((!unfit.is_empty()).then(|| format!("the pins of {unfit} no longer fit, and move too")))
    }
}

/// Whether the trial gave the wanted names what the probe did.
fn matches(probe: &Turn, trial: &Turn, wanted: &BTreeSet<PinName>) -> bool {
    let earlier = trial.earlier.versions();
    let is_same = |expected: &Versions, found: &Versions| {
        let mut expected = expected.iter().filter(|(name, _)| wanted.contains(name));
        expected.all(|(name, versions)| match found.get(name) {
            Some(found) => found == versions,
            None => earlier.get(name).is_some_and(|found| found.is_superset(versions)),
        })
    };
    (probe.has_failed || !trial.has_failed)
        && is_same(&probe.met.versions(), &trial.met.versions())
        && is_same(&probe.installed, &trial.installed)
}

impl Search {
    fn released(&self) -> impl Iterator<Item = &PinName> {
        self.doubt.wanted.iter().chain(&self.unfit).chain(&self.suspects[..self.trying])
    }

    fn after_probe(&mut self, probe: Turn, pins: &StepPins) -> Option<String> {
        let mut met = probe.earlier.clone();
        met.add(probe.met.clone());
        let has_all_of_apt = pins.clone().beyond(&met).apt.is_empty();
        let pinned = pins.versions();
        let moved = met.beyond(pins).versions().into_keys();
        self.suspects =
            moved.filter(|name| pinned.contains_key(name) && !self.doubt.wanted.contains(name)).collect();
        self.enough = self.suspects.len();
        self.probe = Some(probe);
        match self.suspects.as_slice() {
            [] if has_all_of_apt || !self.doubt.concerns_apt => None,
            [] => Some("the cell starts again with its other pins".into()),
            moved => {
                Some(format!("that moved {} too, so the cell starts again with those pins", listed(moved)))
            }
        }
    }

    fn after_trial(&mut self, has_matched: bool, output: &str) -> Option<String> {
        self.trials += 1;
        let is_last = self.trials >= MAX_TRIALS;
        // A step whose result is chance could fail with what has served before.
        if self.trying == self.enough || has_matched && (self.trying <= 1 || is_last) {
            return None;
        }
        if has_matched {
            self.enough = self.trying;
        } else {
            self.fewest = self.trying + 1;
        }
        let named = if self.trying == 0 { self.put_first(output) } else { 0 };
        self.trying = match () {
            () if is_last => self.enough,
            () if self.fewest == self.enough => {
                self.suspects.truncate(self.enough);
                self.unfit.extend(self.suspects.pop());
                self.fewest = 0;
                self.enough = self.suspects.len();
                0
            }
            () if (1..self.enough).contains(&named) => named,
            () => self.fewest.midpoint(self.enough),
        };
        let tried = listed(self.unfit.iter().chain(&self.suspects[..self.trying]));
        Some(format!("to find which pins are in the way, the cell starts again without those of {tried}"))
    }

    /// Moves the suspects that the end of the output names to the front, and counts them.
    fn put_first(&mut self, output: &str) -> usize {
        let end = &output[output.floor_char_boundary(output.len().saturating_sub(COMPLAINT_BYTES))..];
        let words = end.split(|letter: char| !letter.is_alphanumeric() && !"-_.+".contains(letter));
        let words: BTreeSet<String> = words.map(normalised).collect();
        let is_named = |(_, name): &PinName| words.contains(&normalised(name));
        self.suspects.sort_by_key(|name| !is_named(name));
        self.suspects.iter().filter(|name| is_named(name)).count()
    }
}

#[cfg(test)]
mod tests {
    use repro_model::{Digest, Package};

    use super::*;

    /// From words such as `app=1`, each with what was asked after a colon.
    fn met(words: &str) -> StepPins {
        let mut met = StepPins::default();
        for word in words.split_whitespace() {
            let (pin, asks) = word.split_once(':').unwrap_or((word, ""));
            let (name, version) = pin.split_once('=').unwrap();
            met.pypi.insert(Package::new(name, version, "any", "pypi", pin, 1, Digest::of(pin)));
            met.requests.insert(PinRequest {
                step: "install".into(),
                manager: Manager::Pypi,
                name: name.into(),
                asks: asks.into(),
                got: Some(version.into()),
            });
        }
        met
    }

    fn turn(words: &str) -> Turn {
        Turn { name: "install".into(), met: met(words), ..Turn::default() }
    }

    fn news(pinning: &PinSearch, turn: &Turn) -> Option<String> {
        pinning.doubt(turn).map(|doubt| Vec::from_iter(doubt.news).join(" "))
    }

    #[test]
    fn only_an_edit_a_new_package_or_a_failed_install_raises_doubt() {
        let pinning = PinSearch::new(met("app=1:==1 lib=1"));
        assert_eq!(news(&pinning, &turn("app=1:==1 lib=1")), None);
        assert_eq!(news(&pinning, &Turn { has_failed: true, ..turn("app=1:==1 lib=1") }), None);
        assert_eq!(news(&pinning, &turn("app=1 lib=1")).unwrap(), "app");
        assert_eq!(news(&pinning, &turn("app=1:==1 lib=1:--upgrade")).unwrap(), "lib --upgrade");
        assert_eq!(news(&pinning, &turn("lib=1 new=1")).unwrap(), "new");
        assert_eq!(news(&pinning, &turn("new=1")), None);
        let mut denied = Turn { has_failed: true, ..turn("lib=1") };
        denied.met.pypi.clear();
        assert_eq!(news(&pinning, &denied).unwrap(), "");
    }

    #[test]
    fn a_pin_without_a_request_stays_while_it_fits() {
        let pinning = PinSearch::new(StepPins { requests: BTreeSet::new(), ..met("app=1.1.1") });
        for (asks, is_doubted) in
            [("", false), ("==1.1.1", false), (">=1,<2", false), ("==2.0.0", true), ("~=1.2", true)]
        {
            assert_eq!(pinning.doubt(&turn(&format!("app=1.1.1:{asks}"))).is_some(), is_doubted, "{asks}");
        }
    }

    /// `app` gets release 2 only if none of `needed` is pinned. Returns what moves, and how often the cell starts.
    fn search(libraries: usize, needed: &[usize], output: &str) -> (String, usize) {
        let names: Vec<String> = (0..libraries).map(|number| format!("lib{number:02}")).collect();
        let locked = names.iter().map(|name| format!("{name}=1 ")).collect::<String>();
        let mut pinning = PinSearch::new(met(&format!("app=1:==1 {locked}")));
        let first = turn(&format!("app=1 {locked}"));
        pinning.look_into(pinning.doubt(&first).unwrap(), first);
        for attempts in 2.. {
            let pins =
                if pinning.probed_steps().is_some() { Versions::new() } else { pinning.pins().versions() };
            let is_pinned = |name: &String| pins.contains_key(&(Manager::Pypi, name.clone()));
            let got = names.iter().map(|name| format!("{name}={} ", if is_pinned(name) { 1 } else { 2 }));
            let app = if needed.iter().any(|index| is_pinned(&names[*index])) { 1 } else { 2 };
            let turn =
                Turn { output: output.into(), ..turn(&format!("app={app} {}", got.collect::<String>())) };
            if let Next::GoOn(_) = pinning.advance(turn) {
                assert_eq!(app, 2);
                return (
                    pinning.released().into_iter().map(|(_, name)| name).collect::<Vec<_>>().join(" "),
                    attempts,
                );
            }
        }
        unreachable!()
    }

    #[test]
    fn only_the_pins_that_are_in_the_way_move() {
        assert_eq!(search(0, &[], ""), ("app".into(), 2));
        assert_eq!(search(40, &[], ""), ("app".into(), 3));
        assert_eq!(search(40, &[17], "app 2 depends on lib17>=2"), ("app lib17".into(), 4));
        assert_eq!(search(8, &[5], "").0, "app lib05");
        assert_eq!(search(3, &[0, 2], "").0, "app lib00 lib02");
    }

    #[test]
    fn a_search_always_ends_soon_with_what_github_would_install() {
        for needed in 0..64_usize {
            let needed: Vec<usize> = (0..6).filter(|bit| needed >> bit & 1 == 1).map(|bit| bit * 7).collect();
            assert!(search(40, &needed, "").1 <= MAX_TRIALS + 3);
        }
    }
}
