//! Makes a lock that has some changes and lacks the others.

use std::collections::{BTreeMap, BTreeSet};

use repro_envs::{Hold, Policy};
use repro_model::{
    ACTION, IMAGE, Lock, LockedAction, LockedLayer, Manager, Package, SOURCE, STEPS, StepPins,
};

use super::changes::{
    BASE, Ends, Kind, by_name, follows_base, has_moved, has_other_python, layer_of, was_newest,
};
use super::search::Set;

/// Ends the key of a layer that is yet to be solved. No request has such a key, so its packages count as preferences.
pub const UNSOLVED: &str = "-mixed";

/// What a mix has of a change, if not the green side.
#[derive(Debug, Clone, PartialEq)]
pub enum Pick {
    Red,
    /// A release between the two.
    Release(String),
    /// A tag between an action's two commits.
    Tag(String, LockedAction),
    /// Whichever release fits, up to the red one.
    Loose,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Choice {
    pub picks: BTreeMap<usize, Pick>,
    /// Which end gives a layer that has the same packages at both.
    pub leans_red: bool,
}

impl From<&Set> for Choice {
    fn from(changes: &Set) -> Self {
        Self { picks: changes.iter().map(|change| (*change, Pick::Red)).collect(), leans_red: false }
    }
}

pub struct Mix {
    pub lock: Lock,
    pub policy: Policy,
}

impl Ends {
    pub fn mix(&self, choice: &Choice) -> Mix {
        let mut mixer = Mixer { ends: self, choice, holds: BTreeSet::new() };
        let mut lock = Lock { as_of: self.red.as_of, quiet: self.red.quiet.clone(), ..Lock::default() };
        // Where the ends differ, the cell's next run notes which system it got.
        lock.systems.clone_from(&self.red.systems);
        lock.systems.retain(|cell, system| self.green.systems.get(cell) == Some(system));
        for cell in self.red.cells.keys() {
            mixer.add_roles(&mut lock, cell);
            lock.set_steps(cell, mixer.steps(cell));
        }
        for (position, pick) in &choice.picks {
            let change = &self.changes[*position];
            let Some(manager) = change.kind.with_releases() else { continue };
            match (pick, change.range()) {
                (Pick::Release(version), _) => {
                    _ = mixer.holds.insert(Hold::exactly(manager, &change.name, version))
                }
                (Pick::Loose, Some([before, after]))
                    if repro_envs::releases::is_newer(manager, after, before) =>
                {
                    let specifier = format!("<={after}");
                    mixer.holds.insert(Hold { manager: Some(manager), name: change.name.clone(), specifier });
                }
                _ => {}
            }
        }
        Mix {
            lock,
            policy: Policy {
                holds: Vec::from_iter(mixer.holds),
                is_strict: true,
                keeps_runners: true,
                ..Policy::default()
            },
        }
    }

    /// The red end, with the green one's pins for the steps that it did not reach.
    pub fn all(&self) -> Choice {
        Choice { leans_red: true, ..Choice::from(&(0..self.changes.len()).collect()) }
    }
}

struct Mixer<'m> {
    ends: &'m Ends,
    choice: &'m Choice,
    holds: BTreeSet<Hold>,
}

/// Takes the value of one end, or the other's if that end has none.
fn of_side<T>([green, red]: [Option<T>; 2], is_red: bool) -> Option<T> {
    if is_red { red.or(green) } else { green.or(red) }
}

impl<'m> Mixer<'m> {
    fn locks(&self) -> [&'m Lock; 2] {
        [&self.ends.green, &self.ends.red]
    }

    /// Gives `None` if the name has not changed, and `Some(None)` for the green side.
    fn pick(&self, kind: Kind, name: &str) -> Option<Option<&'m Pick>> {
        self.ends.position(kind, name).map(|position| self.choice.picks.get(&position))
    }

    fn is_red(&self, kind: Kind, name: &str) -> bool {
        self.pick(kind, name) == Some(Some(&Pick::Red))
    }

    /// Which end's base the cell has, if they differ. All of apt's packages and the runner's tools then come from that end.
    fn base_of(&self, cell: &str) -> Option<usize> {
        let position = self.ends.position(Kind::Base, BASE)?;
        self.ends.changes[position].cells.contains(cell).then(|| self.is_red(Kind::Base, BASE).into())
    }

    fn add_roles(&self, lock: &mut Lock, cell: &str) {
        let locks = self.locks();
        let roles: BTreeMap<&String, &String> =
            locks.iter().filter_map(|end| end.cells.get(cell)).flatten().collect();
        let mut keys = BTreeMap::new();
        for (role, key) in roles.into_iter().filter(|(role, _)| *role != STEPS) {
            let mut key = key.clone();
            if key == ACTION {
                let pin = match self.pick(Kind::Action, role) {
                    Some(Some(Pick::Tag(_, pin))) => Some(pin),
                    _ => of_side(locks.map(|end| end.actions.get(role)), self.is_red(Kind::Action, role)),
                };
                lock.actions.extend(pin.map(|pin| (role.clone(), pin.clone())));
            } else if key == IMAGE {
                let pin = of_side(locks.map(|end| end.images.get(role)), self.is_red(Kind::Image, role));
                lock.images.extend(pin.map(|pin| (role.clone(), pin.clone())));
            } else if let Some((own, layer)) = self.layer(cell, role) {
                lock.layers.insert(own.clone(), layer);
                key = own;
            } else {
                continue;
            }
            keys.insert(role.clone(), key);
        }
        lock.cells.insert(cell.into(), keys);
    }

    fn layer(&self, cell: &str, role: &str) -> Option<(String, LockedLayer)> {
        let sides = self.locks().map(|end| layer_of(end, cell, role));
        let whole =
            |side: Option<(&String, &LockedLayer)>| side.map(|(key, layer)| (key.clone(), layer.clone()));
        let manager = Manager::of_layer(of_side(sides, true)?.0);
        if let Some(side) = self.base_of(cell).filter(|_| follows_base(role, manager)) {
            return whole(sides[side]);
        }
        let [Some((_, green)), Some((key, red))] = sides else { return whole(of_side(sides, true)) };
        let packages = by_name([&green.packages, &red.packages]);
        let any_moved = packages.values().any(has_moved);
        let is_change =
            |sides: &[Vec<&Package>; 2]| has_moved(sides) || !any_moved && sides.iter().any(Vec::is_empty);
        let pick = |name: &str| self.pick(manager.into(), name).flatten();
        let picks: Vec<_> =
            packages.iter().filter(|(_, sides)| is_change(sides)).map(|(name, _)| pick(name)).collect();
        if picks.iter().all(|pick| *pick == Some(&Pick::Red)) && (self.choice.leans_red || !picks.is_empty())
        {
            return whole(sides[1]);
        } else if picks.iter().all(Option::is_none) {
            return whole(sides[0]);
        }
        let chosen = packages.iter().flat_map(|(name, sides)| match pick(name) {
            // The solver decides whether a package that one end lacks is needed.
            _ if !is_change(sides) => &sides[usize::from(sides[0].is_empty())][..],
            None => &sides[0],
            Some(Pick::Red) => &sides[1],
            Some(_) => &[],
        });
        let packages = chosen.map(|package| (*package).clone()).collect();
        let key = if any_moved { format!("{key}{UNSOLVED}") } else { key.clone() };
        Some((key, LockedLayer { packages, digest: None, ..red.clone() }))
    }

    fn steps(&mut self, cell: &str) -> StepPins {
        let ends = self.locks().map(|end| end.steps_of(cell));
        let python =
            has_other_python(self.locks(), cell).then(|| usize::from(self.is_red(Kind::Conda, "python")));
        let mut mixed = StepPins { resolved: ends[1].resolved, ..StepPins::default() };
        for (index, (manager, packages)) in mixed.by_manager_mut().into_iter().enumerate() {
            for (name, sides) in by_name(ends.each_ref().map(|end| end.by_manager()[index].1)) {
                let is_withheld =
                    manager == Manager::Pypi && sides[0].is_empty() && was_newest(&ends[0], name);
                let taken = match (self.base_of(cell), self.pick(manager.into(), name)) {
                    (Some(side), _) if manager == Manager::Apt => vec![side],
                    (_, Some(None)) if is_withheld => {
                        self.holds.insert(Hold::of_all(manager, name));
                        Vec::new()
                    }
                    (_, Some(None)) if has_moved(&sides) => vec![0],
                    (_, Some(Some(Pick::Red))) if has_moved(&sides) => vec![1],
                    (_, None | Some(None | Some(Pick::Red))) => vec![0, 1],
                    (_, Some(Some(_))) => Vec::new(),
                };
                // A wheel for the other end's Python would not install, so only its version can be kept.
                let fits = |side: usize, pin: &Package| {
                    let is_binary =
                        manager == Manager::Pypi && pin.build != SOURCE && !pin.build.ends_with("-any");
                    !is_binary || python.is_none_or(|python| python == side)
                };
                let all =
                    taken.iter().flat_map(|side| sides[*side].iter().map(|pin| (fits(*side, pin), *pin)));
                match all.clone().next() {
                    Some((_, pin)) if all.clone().all(|(fits, _)| !fits) => {
                        self.holds.insert(Hold::exactly(manager, name, &pin.version));
                    }
                    _ => packages.extend(all.filter(|(fits, _)| *fits).map(|(_, pin)| pin.clone())),
                }
            }
            // The same file may have been listed on two days.
            let mut seen = BTreeSet::new();
            packages.retain(|pin| seen.insert((pin.sha256, pin.system.clone())));
        }
        for (side, end) in ends.iter().enumerate() {
            let is_taken = |manager: Manager, name: &str| match self.pick(manager.into(), name) {
                None => true,
                Some(None) => side == 0,
                Some(Some(pick)) => side == 1 && *pick == Pick::Red,
            };
            let files = end.downloads.iter().filter(|file| is_taken(Manager::Download, &file.url));
            let requests = end.requests.iter().filter(|request| is_taken(request.manager, &request.name));
            mixed.add(StepPins { downloads: files.cloned().collect(), ..StepPins::default() });
            mixed.requests.extend(requests.cloned());
        }
        mixed
    }
}

#[cfg(test)]
mod tests {
    use repro_model::{Digest, PinRequest};

    use super::super::changes::shown;
    use super::*;

    /// Makes the lock of a cell from lines of `PLACE NAME VERSION [BUILD]`. A place is a manager of steps, a kind of
    /// layer after a `/`, or `upgrade` for a request that found nothing newer.
    fn lock(lines: &[&str]) -> Lock {
        let mut lock = Lock::default();
        let mut steps = StepPins::default();
        for line in lines {
            let [place, name, version, build @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else {
                panic!()
            };
            let build = build.first().unwrap_or(&"py3-none-any");
            let file = format!("pool/{:.3}/{name}", name);
            let package = Package::new(
                name,
                version,
                build,
                "own",
                &file,
                1,
                Digest::of([*name, version, build].concat()),
            );
            match *place {
                "pypi" => _ = steps.pypi.insert(package),
                "apt" => _ = steps.apt.insert(package),
                "upgrade" => {
                    let asks = "--upgrade".into();
                    let request = PinRequest {
                        step: "a".into(),
                        manager: Manager::Pypi,
                        name: package.name,
                        asks,
                        got: None,
                    };
                    steps.requests.insert(request);
                }
                layer => {
                    let key = format!("{}-1", &layer[1..]);
                    lock.cells.entry("cell".into()).or_default().insert(layer[1..].into(), key.clone());
                    lock.layers.entry(key).or_default().packages.push(package);
                }
            }
        }
        lock.set_steps("cell", steps);
        lock
    }

    fn changes(ends: &Ends) -> Vec<String> {
        let side = |versions| shown(versions).unwrap_or("-".into());
        ends.changes
            .iter()
            .map(|one| format!("{} {} > {}", one.name, side(&one.before), side(&one.after)))
            .collect()
    }

    fn mixed(ends: &Ends, picks: &[(&str, Pick)]) -> String {
        let position = |name: &str| ends.changes.iter().position(|change| change.name == name).unwrap();
        let picks = picks.iter().map(|(name, pick)| (position(name), pick.clone())).collect();
        let Mix { lock, policy } = ends.mix(&Choice { picks, leans_red: false });
        let unsolved = lock.layers.keys().filter(|key| key.ends_with(UNSOLVED)).cloned();
        let pins = lock.packages().map(|pin| format!("{}={}", pin.name, pin.version));
        Vec::from_iter(pins.chain(policy.holds.iter().map(Hold::to_string)).chain(unsolved)).join(" ")
    }

    #[test]
    fn conda_libraries_that_take_the_same_step_move_together() {
        let green = lock(&["/conda app 1", "/conda libgcc 1", "/conda libgomp 1", "/conda libz 1"]);
        let red = lock(&["/conda app 2", "/conda libgcc 2", "/conda libgomp 2", "/conda libz 3"]);
        assert_eq!(Ends::new(green, red, &[]).groups(0..4), [[0].into(), [1, 2].into(), [3].into()]);
    }

    #[test]
    fn a_layer_of_pypi_is_searched_before_the_conda_environment_below_it() {
        let green = lock(&["/conda a 1", "/conda c 1", "/pip b 1", "/pip d 1"]);
        let red = lock(&["/conda a 2", "/conda c 2", "/pip b 2", "/pip d 2"]);
        let ends = Ends::new(green, red, &["c"]);
        assert_eq!(changes(&ends), ["b 1 > 2", "d 1 > 2", "c 1 > 2", "a 1 > 2"]);
        assert_eq!(ends.borders(), [2]);
    }

    #[test]
    fn a_package_of_one_end_is_pinned_in_every_mix() {
        let green =
            lock(&["pypi a 1", "pypi b 1", "pypi later 1", "/conda c 1", "/conda d 1", "/conda old 1"]);
        let red = lock(&["pypi a 2", "pypi b 2", "pypi new 1", "/conda c 2", "/conda d 1 h2"]);
        let ends = Ends::new(green, red, &["b"]);
        assert_eq!(changes(&ends), ["b 1 > 2", "a 1 > 2", "c 1 > 2", "d 1 py3-none-any > 1 h2"]);
        assert_eq!(mixed(&ends, &[("b", Pick::Red)]), "c=1 d=1 old=1 a=1 b=2 later=1 new=1");
        let between = Pick::Release("1.5".into());
        assert_eq!(
            mixed(&ends, &[("c", between), ("a", Pick::Loose)]),
            "d=1 old=1 b=1 later=1 new=1 c==1.5 a<=2 conda-1-mixed"
        );
        assert_eq!(ends.mix(&ends.all()).lock.layers, ends.red.layers);
    }

    #[test]
    fn a_package_that_only_left_a_layer_is_a_change() {
        let ends = Ends::new(
            lock(&["/conda pip 1", "/conda tools 1", "/conda wheel 1"]),
            lock(&["/conda pip 1"]),
            &[],
        );
        assert_eq!(changes(&ends), ["tools 1 > -", "wheel 1 > -"]);
        assert_eq!(mixed(&ends, &[("tools", Pick::Red)]), "pip=1 wheel=1");
    }

    #[test]
    fn an_upgrade_at_the_red_end_alone_is_a_change() {
        let green =
            lock(&["/base libssl 1", "/base libc 1", "/conda pip 1", "upgrade pip -", "apt libssl-dev 1"]);
        let red = lock(&[
            "/base libssl 1",
            "/base libc 2",
            "/conda pip 1",
            "pypi pip 2",
            "apt libssl 2",
            "apt libssl-dev 2",
        ]);
        let ends = Ends::new(green, red, &["libc"]);
        assert_eq!(changes(&ends), ["pip 1 > 2", "libssl 1 > 2", "libssl-dev 1 > 2", "libc 1 > 2"]);
        assert_eq!((ends.borders(), ends.groups(0..3)), (vec![3], vec![[0].into(), [1, 2].into()]));
        assert_eq!(mixed(&ends, &[]), "libssl=1 libc=1 pip=1 libssl=1 libssl-dev=1 pip<0");
    }

    #[test]
    fn wheels_follow_their_python() {
        let green = lock(&["/conda python 3.12.1", "pypi same 1 cp312", "pypi moved 1 cp312"]);
        let red = lock(&["/conda python 3.13.0", "pypi same 1 cp313", "pypi moved 2 cp313"]);
        let ends = Ends::new(green, red, &[]);
        assert_eq!(changes(&ends), ["moved 1 > 2", "python 3.12.1 > 3.13.0"]);
        assert_eq!(mixed(&ends, &[("python", Pick::Red)]), "python=3.13.0 same=1 moved==1");
    }
}
