//! The changes that lead from one lock to another.
//!
//! A package that only one of them has is usually no change by itself. It comes and goes with those that need it, and
//! a run that failed may not have got as far as installing it.

use std::collections::{BTreeMap, BTreeSet};

use repro_envs::{RUNNER_ROLE, TOOL_ROLE, names_in_complaint};
use repro_model::{Digest, Lock, LockedLayer, Manager, Package, StepPins, normalised};
use serde::Serialize;

use super::search::Set;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Pypi,
    Conda,
    Apt,
    Download,
    Action,
    Image,
    /// Another release of the operating system or of the runner, with all its packages and tools.
    Base,
    /// No pin is of this kind, but a culprit may be.
    Commit,
}

impl From<Manager> for Kind {
    fn from(manager: Manager) -> Self {
        match manager {
            Manager::Apt => Self::Apt,
            Manager::Conda => Self::Conda,
            Manager::Pypi => Self::Pypi,
            Manager::Download => Self::Download,
        }
    }
}

impl Kind {
    /// The manager, if its indexes list a package's earlier releases too.
    pub fn with_releases(self) -> Option<Manager> {
        [Manager::Pypi, Manager::Conda].into_iter().find(|manager| Self::from(*manager) == self)
    }
}

pub use repro_model::BASE;

/// What must be built anew for each mix of such changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cost {
    Nothing,
    /// A layer of PyPI packages, on which nothing else is built. Unlike conda's, most of its mixes can be solved.
    TopLayer,
    Layer,
    /// A layer of the system, and all that is built on it.
    System,
}

#[derive(Debug, Clone)]
pub struct Change {
    pub kind: Kind,
    pub name: String,
    /// The versions that only the green lock has, and those that only the red one has. Where only the build differs,
    /// it follows the version after a space.
    pub before: BTreeSet<String>,
    pub after: BTreeSet<String>,
    pub cells: BTreeSet<String>,
    cost: Cost,
    /// Packages that need each other's exact versions share this. For apt it is the folder of their source package.
    family: Option<String>,
}

impl Change {
    /// The two versions, if each side has one.
    pub fn range(&self) -> Option<[&str; 2]> {
        let only = |all: &BTreeSet<String>| all.len() == 1;
        let [before, after] = [self.before.first()?, self.after.first()?];
        (only(&self.before) && only(&self.after) && !before.contains(' ')).then_some([before, after])
    }
}

/// Joins a side's versions for display.
pub fn shown(versions: &BTreeSet<String>) -> Option<String> {
    (!versions.is_empty()).then(|| Vec::from_iter(versions.iter().map(String::as_str)).join(", "))
}

pub struct Ends {
    pub green: Lock,
    pub red: Lock,
    /// The likeliest culprits come first, and the costly changes last.
    pub changes: Vec<Change>,
}

pub type ByName<'p> = BTreeMap<&'p str, [Vec<&'p Package>; 2]>;

/// Lists each name's packages at the green end and at the red one.
pub fn by_name<'p, I: IntoIterator<Item = &'p Package>>(sides: [I; 2]) -> ByName<'p> {
    let mut all = ByName::new();
    for (side, packages) in sides.into_iter().enumerate() {
        for package in packages {
            all.entry(&package.name).or_default()[side].push(package);
        }
    }
    all
}

/// Whether both ends have the name, and the red one has a file that the green one lacks.
pub fn has_moved([green, red]: &[Vec<&Package>; 2]) -> bool {
    !green.is_empty() && red.iter().any(|new| green.iter().all(|old| old.sha256 != new.sha256))
}

/// Whether a step asked for a newer release of this package than it had, and there was none.
pub fn was_newest(pins: &StepPins, name: &str) -> bool {
    let mut own =
        pins.requests.iter().filter(|request| request.manager == Manager::Pypi && request.name == name);
    own.any(|request| request.got.is_none() && request.asks.contains("--upgrade"))
}

pub fn layer_of<'l>(lock: &'l Lock, cell: &str, role: &str) -> Option<(&'l String, &'l LockedLayer)> {
    lock.layers.get_key_value(lock.cells.get(cell)?.get(role)?)
}

/// Whether a layer is a part of the runner, and so changes with its release.
pub fn follows_base(role: &str, manager: Manager) -> bool {
    manager == Manager::Apt || role.starts_with(TOOL_ROLE)
}

fn layer_packages<'l>(lock: &'l Lock, cell: &str) -> impl Iterator<Item = (Manager, &'l Package)> + use<'l> {
    let layers =
        lock.cells.get(cell).into_iter().flatten().filter_map(|(_, key)| lock.layers.get_key_value(key));
    layers.flat_map(|(key, layer)| layer.packages.iter().map(|package| (Manager::of_layer(key), package)))
}

fn short(digest: Digest) -> String {
    format!("{:.19}", digest.to_string())
}

#[derive(Default)]
struct Found(BTreeMap<(Kind, String), Change>);

impl Found {
    fn add(
        &mut self,
        kind: Kind,
        name: &str,
        cell: &str,
        [before, after]: [BTreeSet<String>; 2],
    ) -> &mut Change {
        let change = self.0.entry((kind, name.into())).or_insert_with(|| Change {
            kind,
            name: name.into(),
            before: BTreeSet::new(),
            after: BTreeSet::new(),
            cells: BTreeSet::new(),
            cost: if kind == Kind::Base { Cost::System } else { Cost::Nothing },
            family: None,
        });
        change.before.extend(before);
        change.after.extend(after);
        change.cells.insert(cell.into());
        change
    }

    fn add_one(&mut self, kind: Kind, name: &str, cell: &str, sides: [Option<String>; 2]) {
        if let [Some(before), Some(after)] = sides
            && before != after
        {
            self.add(kind, name, cell, [[before].into(), [after].into()]);
        }
    }

    fn add_package(&mut self, manager: Manager, cell: &str, sides: &[Vec<&Package>; 2]) -> &mut Change {
        let described = |describe: fn(&Package) -> String| {
            let [green, red] =
                sides.each_ref().map(|side| side.iter().map(|one| describe(one)).collect::<BTreeSet<_>>());
            [&green - &red, &red - &green]
        };
        let forms: [fn(&Package) -> String; 3] = [
            |package| package.version.clone(),
            |package| format!("{} {}", package.version, package.build),
            |package| format!("{} {}", package.version, short(package.sha256)),
        ];
        let versions =
            forms.into_iter().map(described).find(|sides| sides.iter().any(|side| !side.is_empty()));
        let any = sides.iter().flatten().next().expect("a name has a package");
        let change = self.add(manager.into(), &any.name, cell, versions.unwrap_or_default());
        let folder =
            any.file.rsplit_once('/').filter(|_| manager == Manager::Apt && any.file.starts_with("pool/"));
        change.family = folder.and_then(|(folder, _)| folder.rsplit('/').next()).map(String::from);
        // A lock does not name a conda package's source, but libraries of one source take the same step.
        if manager == Manager::Conda && any.name.starts_with("lib") {
            change.family = Some(format!("{:?}", (&change.before, &change.after)));
        }
        change
    }

    /// Adds the changes of a cell's layers. Returns whether it has another base.
    fn add_layers(&mut self, locks: [&Lock; 2], cell: &str) -> bool {
        // One Debian stands in for two runners, which differ in their compilers and tools.
        let releases = [BASE, RUNNER_ROLE]
            .map(|role| locks.map(|lock| layer_of(lock, cell, role)?.1.request.first().cloned()));
        let moved = releases.into_iter().find(|[green, red]| green != red);
        self.add_one(Kind::Base, BASE, cell, moved.unwrap_or_default());
        let has_other_base =
            self.0.get(&(Kind::Base, BASE.into())).is_some_and(|base| base.cells.contains(cell));
        for role in locks[1].cells[cell].keys() {
            self.add_one(
                Kind::Action,
                role,
                cell,
                locks.map(|lock| Some(lock.actions.get(role)?.commit.clone())),
            );
            self.add_one(
                Kind::Image,
                role,
                cell,
                locks.map(|lock| Some(lock.images.get(role)?.digest.to_string())),
            );
            let [Some((_, green)), Some((key, red))] = locks.map(|lock| layer_of(lock, cell, role)) else {
                continue;
            };
            let manager = Manager::of_layer(key);
            if has_other_base && follows_base(role, manager) {
                continue;
            }
            let packages = by_name([&green.packages, &red.packages]);
            // If nothing else has moved, the packages that came or went are the changes.
            let any_moved = packages.values().any(has_moved);
            for sides in packages.values() {
                if has_moved(sides) || !any_moved && sides.iter().any(Vec::is_empty) {
                    self.add_package(manager, cell, sides).cost = match manager {
                        Manager::Apt => Cost::System,
                        Manager::Pypi => Cost::TopLayer,
                        Manager::Conda | Manager::Download => Cost::Layer,
                    };
                }
            }
        }
        has_other_base
    }

    fn add_steps(&mut self, locks: [&Lock; 2], cell: &str, has_other_base: bool) {
        let [green, red] = locks.map(|lock| lock.steps_of(cell));
        let has_other_python = has_other_python(locks, cell);
        for ((manager, old), (_, new)) in green.by_manager().into_iter().zip(red.by_manager()) {
            for (name, sides) in by_name([old, new]) {
                let is_same_release =
                    || sides[1].iter().all(|new| sides[0].iter().any(|old| old.version == new.version));
                let follows = match manager {
                    Manager::Apt => has_other_base,
                    Manager::Pypi => has_other_python && is_same_release(),
                    _ => false,
                };
                if has_moved(&sides) && !follows {
                    self.add_package(manager, cell, &sides);
                } else if manager == Manager::Pypi && sides[0].is_empty() && was_newest(&green, name) {
                    let had = layer_packages(locks[0], cell).find(|(_, package)| package.name == name);
                    self.add_package(manager, cell, &sides)
                        .before
                        .extend(had.map(|(_, had)| had.version.clone()));
                }
            }
        }
        for file in &red.downloads {
            let old = green.downloads.iter().find(|old| old.url == file.url);
            self.add_one(
                Kind::Download,
                &file.url,
                cell,
                [old, Some(file)].map(|file| Some(file?.sha256.to_string())),
            );
        }
    }
}

/// Whether the cell has another minor version of Python at each end, so that it needs other wheels.
pub fn has_other_python(locks: [&Lock; 2], cell: &str) -> bool {
    let [green, red] = locks.map(|lock| {
        let steps = lock.steps_of(cell);
        let all = layer_packages(lock, cell).map(|(_, package)| package).chain(&steps.conda);
        let minor =
            |python: &Package| python.version.split('.').take(2).map(String::from).collect::<Vec<_>>();
        all.filter(|package| package.name == "python").map(minor).collect::<BTreeSet<_>>()
    });
    !red.is_subset(&green) && !green.is_empty()
}

/// A step's apt may have upgraded a package of the system at the red end alone. Only a pin keeps it from doing so at
/// the green end now.
fn pin_upgraded(green: &mut Lock, red: &Lock, cell: &str) {
    let mut own = green.steps_of(cell);
    let upgraded = red.steps_of(cell).apt_in(None);
    let is_upgraded = |had: &Package| {
        upgraded.iter().any(|new| new.name == had.name && new.sha256 != had.sha256)
            && own.apt.iter().all(|pin| pin.name != had.name)
    };
    let had =
        layer_packages(green, cell).filter(|(manager, had)| *manager == Manager::Apt && is_upgraded(had));
    let had: Vec<Package> = had.map(|(_, had)| had.clone()).collect();
    if !had.is_empty() {
        own.apt.extend(had);
        green.set_steps(cell, own);
    }
}

impl Ends {
    /// `suspects` are the names that most likely cause a failure, in that order.
    pub fn new(mut green: Lock, red: Lock, suspects: &[&str]) -> Self {
        let mut found = Found::default();
        for cell in red.cells.keys() {
            let has_other_base = found.add_layers([&green, &red], cell);
            if !has_other_base {
                pin_upgraded(&mut green, &red, cell);
            }
            found.add_steps([&green, &red], cell, has_other_base);
        }
        let mut changes: Vec<Change> = found.0.into_values().collect();
        let rank =
            |change: &Change| suspects.iter().position(|name| *name == change.name).unwrap_or(usize::MAX);
        changes.sort_by_cached_key(|change| (change.cost, rank(change)));
        Self { green, red, changes }
    }

    pub fn position(&self, kind: Kind, name: &str) -> Option<usize> {
        self.changes.iter().position(|change| change.kind == kind && change.name == name)
    }

    /// The positions of the changes that cost more to mix than those before them.
    pub fn borders(&self) -> Vec<usize> {
        (1..self.changes.len())
            .filter(|next| self.changes[next - 1].cost < self.changes[*next].cost)
            .collect()
    }

    /// Sorts these changes into the groups that are known to move together.
    pub fn groups(&self, changes: impl IntoIterator<Item = usize>) -> Vec<Set> {
        let mut groups: Vec<Set> = Vec::new();
        for position in changes {
            let family = &self.changes[position].family;
            let is_kin = |group: &&mut Set| group.iter().any(|other| self.changes[*other].family == *family);
            match groups.iter_mut().filter(|_| family.is_some()).find(is_kin) {
                Some(group) => _ = group.insert(position),
                None => groups.push([position].into()),
            }
        }
        groups.sort_by_key(|group| group.last().copied());
        groups
    }

    /// The changes that a solver's complaint names.
    pub fn named_in(&self, complaint: &str) -> Set {
        let words: BTreeSet<String> = names_in_complaint(complaint).map(normalised).collect();
        (0..self.changes.len())
            .filter(|index| words.contains(&normalised(&self.changes[*index].name)))
            .collect()
    }
}
