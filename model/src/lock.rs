//! `repro.lock`: the packages of each layer, and the layers of each cell.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write;

use indexmap::{IndexMap, IndexSet};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::{Digest, LayerId, LockedImage, Manager, Package, StepPins};

const FORMAT: u32 = 2;
/// The role under which a cell names its entry of [`Lock::steps`].
pub const STEPS: &str = "steps";
/// The role of the layer that a cell starts from, unless it starts from an image.
pub const BASE: &str = "base";
/// The key of a role that names an entry of [`Lock::actions`].
pub const ACTION: &str = "action";
/// The key of a role that names an entry of [`Lock::images`].
pub const IMAGE: &str = "image";

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Lock {
    /// New conda and PyPI pins are taken as they stood on this day.
    pub as_of: Option<Date>,
    /// For each cell, the key of the layer that fills each role, such as `base` or `python`.
    #[serde(default)]
    pub cells: BTreeMap<String, BTreeMap<String, String>>,
    #[serde(default)]
    pub layers: BTreeMap<String, LockedLayer>,
    /// The pins of steps, under keys that are derived from the pins.
    #[serde(default)]
    pub steps: BTreeMap<String, StepPins>,
    /// The actions, by `owner/repository@ref`. A cell that uses one has that name as a role, with the key
    /// [`ACTION`].
    #[serde(default)]
    pub actions: BTreeMap<String, LockedAction>,
    /// The images, by name. A cell that uses one has that name as a role, with the key [`IMAGE`].
    #[serde(default)]
    pub images: BTreeMap<String, LockedImage>,
    /// For each cell that starts from an image, that image's distribution and version.
    #[serde(default)]
    pub systems: BTreeMap<String, String>,
    /// For each cell, short digests of its last steps, which were seen to install nothing. `repro lock` need not
    /// run those.
    #[serde(default)]
    pub quiet: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockedAction {
    pub commit: String,
    /// The digest of the tree of that commit's files.
    pub digest: Digest,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LockedLayer {
    /// What was asked for, in words. The layer's key is derived from it.
    pub request: Vec<String>,
    /// The version of the recipe that gave `digest`.
    pub recipe: u32,
    pub digest: Option<LayerId>,
    pub packages: Vec<Package>,
}

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("repro.lock has a merge conflict at line {0}")]
    Conflict(usize),
    #[error("repro.lock has format {0}, and this repro reads up to format {FORMAT}")]
    Newer(u32),
    #[error("repro.lock is damaged: {0}")]
    Damaged(String),
}

impl Lock {
    pub fn parse(text: &str) -> Result<Self, LockError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
            #[serde(flatten)]
            lock: Lock,
        }
        #[derive(Deserialize)]
        struct OnlyVersion {
            version: u32,
        }
        if let Some(line) = text.lines().position(|line| line.starts_with("<<<<<<<")) {
            return Err(LockError::Conflict(line + 1));
        }
        // A newer format may not parse at all, and must still be reported as newer rather than as damaged.
        let lock = match toml::from_str(text) {
            Ok(Versioned { version: 1..=FORMAT, lock }) => lock,
            Ok(Versioned { version, .. }) => return Err(LockError::Newer(version)),
            Err(error) => {
                return Err(match toml::from_str(text) {
                    Ok(OnlyVersion { version }) if version > FORMAT => LockError::Newer(version),
                    _ => LockError::Damaged(error.to_string().trim().into()),
                });
            }
        };
        // Names, versions and files become parts of paths and of command lines, so they must be plain.
        let is_plain = |part: &str| {
            !part.is_empty() && !part.starts_with(['.', '-']) && !part.contains(['/', '\0', '\n'])
        };
        let is_sound = |package: &&Package| {
            [&package.name, &package.version].iter().all(|part| is_plain(part))
                && package.file.trim_start_matches("./").split('/').all(is_plain)
        };
        let is_commit = |text: &str| text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        if let Some((name, _)) = lock.actions.iter().find(|(_, action)| !is_commit(&action.commit)) {
            return Err(LockError::Damaged(format!("the entry of `{name}` names no commit in full")));
        }
        let unsound = lock.packages().find(|package| !is_sound(package));
        match unsound {
            Some(package) => Err(LockError::Damaged(format!(
                "the entry of `{}` is not a plain name and path",
                package.name
            ))),
            None => Ok(lock),
        }
    }

    /// Parses both sides of a merge conflict and joins them. Where they disagree, our side wins.
    pub fn parse_merging(text: &str) -> Result<Self, LockError> {
        let side = |wanted: char| {
            // `current` is the side that the line belongs to. Lines outside a conflict belong to both.
            let mut current = wanted;
            let keep = |line: &&str| {
                let marker = ["<<<<<<<", "|||||||", "=======", ">>>>>>>"]
                    .iter()
                    .position(|mark| line.starts_with(mark));
                current = marker.map_or(current, |index| ['<', '|', '=', wanted][index]);
                marker.is_none() && current == wanted
            };
            Self::parse(&text.lines().filter(keep).collect::<Vec<_>>().join("\n"))
        };
        let ours = side('<')?;
        let mut joined = side('=')?;
        joined.as_of = ours.as_of;
        joined.layers.extend(ours.layers);
        joined.steps.extend(ours.steps);
        joined.actions.extend(ours.actions);
        joined.images.extend(ours.images);
        joined.systems.extend(ours.systems);
        joined.quiet.extend(ours.quiet);
        for (cell, roles) in ours.cells {
            joined.cells.entry(cell).or_default().extend(roles);
        }
        Ok(joined)
    }

    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        let of_steps = self.steps.values().flat_map(StepPins::packages);
        self.layers.values().flat_map(|layer| &layer.packages).chain(of_steps)
    }

    /// Lists each pinned package, with its manager.
    pub fn pinned(&self) -> impl Iterator<Item = (Manager, &Package)> {
        let of_layers =
            self.layers.iter().map(|(key, layer)| (Manager::of_layer(key), layer.packages.iter()));
        let of_layers = of_layers.flat_map(|(manager, packages)| packages.map(move |one| (manager, one)));
        let of_steps = self.steps.values().flat_map(StepPins::by_manager);
        let of_steps =
            of_steps.flat_map(|(manager, packages)| packages.iter().map(move |one| (manager, one)));
        of_layers.chain(of_steps)
    }

    pub fn steps_of(&self, cell: &str) -> StepPins {
        self.cells.get(cell).and_then(|roles| self.steps.get(roles.get(STEPS)?)).cloned().unwrap_or_default()
    }

    pub fn set_steps(&mut self, cell: &str, pins: StepPins) {
        let roles = self.cells.entry(cell.into()).or_default();
        roles.remove(STEPS);
        if !pins.is_empty() {
            // The key leaves the date out, so that cells which got the same pins on different days share one table.
            let undated = StepPins { resolved: None, ..pins.clone() };
            let key = format!("{STEPS}-{}", &Digest::of(inline(&undated)).hex()[..10]);
            roles.insert(STEPS.into(), key.clone());
            self.steps.insert(key, pins);
        }
    }

    /// Returns the first line of the request that fills a role. For a base and a runner, that is its release.
    pub fn release_in(&self, cell: &str, role: &str) -> Option<&str> {
        self.layers.get(self.cells.get(cell)?.get(role)?)?.request.first().map(String::as_str)
    }

    /// Returns the release that the cell's pins of apt are for: that of its image, or else of its base.
    pub fn system_of(&self, cell: &str) -> Option<&str> {
        self.systems.get(cell).map(String::as_str).or_else(|| self.release_in(cell, BASE))
    }

    /// Drops the cell's pins of apt if they are for another release than `system`, since apt would prefer them there
    /// too. Those of its containers name their own systems, and stay.
    pub fn move_cell(&mut self, cell: &str, system: &str) {
        if self.system_of(cell).is_none_or(|before| before == system) {
            return;
        }
        let mut steps = self.steps_of(cell);
        steps.apt.retain(|pin| pin.system.is_some());
        self.set_steps(cell, steps);
        self.cells
            .entry(cell.into())
            .or_default()
            .retain(|role, key| role != BASE && !key.starts_with("apt-"));
    }

    /// Drops what no cell uses.
    pub fn prune(&mut self) {
        self.cells.retain(|_, roles| !roles.is_empty());
        let used: HashSet<&String> = self.cells.values().flat_map(BTreeMap::values).collect();
        self.layers.retain(|key, _| used.contains(key));
        self.steps.retain(|key, _| used.contains(key));
        let is_role = |name: &String| self.cells.values().any(|roles| roles.contains_key(name));
        self.actions.retain(|name, _| is_role(name));
        self.images.retain(|name, _| is_role(name));
        self.systems.retain(|cell, _| self.cells.contains_key(cell));
        self.quiet.retain(|cell, steps| self.cells.contains_key(cell) && !steps.is_empty());
    }

    /// Returns the file's text. Layers are written in the order in which cells first use them, so a layer whose
    /// request changes keeps its place and the diff stays small.
    pub fn render(&self) -> String {
        let mut text =
            format!("# Written by repro. Commit it, and change it with `repro lock`.\nversion = {FORMAT}\n");
        self.write(&mut text).expect("writing to memory cannot fail");
        text
    }

    fn write(&self, out: &mut String) -> std::fmt::Result {
        if let Some(day) = self.as_of {
            writeln!(out, "as-of = \"{day}\"")?;
        }
        write_table(out, "cells", &self.cells)?;
        if !self.actions.is_empty() {
            write_table(out, "actions", &self.actions)?;
        }
        if !self.images.is_empty() {
            write_table(out, "images", &self.images)?;
        }
        if !self.systems.is_empty() {
            write_table(out, "systems", &self.systems)?;
        }
        if !self.quiet.is_empty() {
            write_table(out, "quiet", &self.quiet)?;
        }
        let order: IndexSet<&String> = self
            .cells
            .values()
            .flat_map(BTreeMap::values)
            .chain(self.layers.keys())
            .chain(self.steps.keys())
            .collect();
        let layers: IndexMap<_, _> = order.iter().filter_map(|key| self.layers.get_key_value(*key)).collect();
        for (key, layer) in layers {
            writeln!(
                out,
                "\n[layers.{}]\nrequest = {}\nrecipe = {}",
                quoted(key),
                inline(&layer.request),
                layer.recipe
            )?;
            if let Some(LayerId(digest)) = layer.digest {
                writeln!(out, "digest = \"{digest}\"")?;
            }
            write_list(out, "packages", &layer.packages)?;
        }
        for (key, pins) in order.iter().filter_map(|key| self.steps.get_key_value(*key)) {
            writeln!(out, "\n[steps.{}]", quoted(key))?;
            if let Some(day) = pins.resolved {
                writeln!(out, "resolved = \"{day}\"")?;
            }
            for (manager, packages) in
                pins.by_manager().into_iter().filter(|(_, packages)| !packages.is_empty())
            {
                write_list(out, manager.as_str(), packages)?;
            }
            if !pins.downloads.is_empty() {
                write_list(out, "downloads", &pins.downloads)?;
            }
            if !pins.requests.is_empty() {
                write_list(out, "requests", &pins.requests)?;
            }
        }
        Ok(())
    }
}

fn write_table(out: &mut String, name: &str, rows: &BTreeMap<String, impl Serialize>) -> std::fmt::Result {
    writeln!(out, "\n[{name}]")?;
    rows.iter().try_for_each(|(key, value)| writeln!(out, "{} = {}", quoted(key), inline(value)))
}

fn write_list(
    out: &mut String,
    name: &str,
    items: impl IntoIterator<Item = impl Serialize>,
) -> std::fmt::Result {
    writeln!(out, "{name} = [")?;
    items.into_iter().try_for_each(|item| writeln!(out, "  {},", inline(&item)))?;
    writeln!(out, "]")
}

fn quoted(key: &str) -> String {
    serde_json::Value::from(key).to_string()
}

fn inline(value: &impl Serialize) -> String {
    let mut text = String::new();
    value.serialize(toml::ser::ValueSerializer::new(&mut text)).expect("the lock's values are all TOML");
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn lock(cells: &[(String, String, Vec<String>)]) -> Lock {
        let mut lock = Lock::default();
        for (cell, key, names) in cells {
            let package =
                |name: &String| Package::new(name, "1", "any", "debian", "pool/a.deb", 1, Digest::of(name));
            let packages = names.iter().map(package).collect();
            let layer = LockedLayer {
                request: vec![cell.clone()],
                recipe: 1,
                digest: Some(LayerId(Digest::of(key))),
                packages,
            };
            lock.cells.entry(cell.clone()).or_default().insert("base".into(), key.clone());
            lock.layers.insert(key.clone(), layer);
        }
        lock
    }

    #[test]
    fn the_format_is_fixed() {
        let text = lock(&[("ci/test".into(), "base-1".into(), vec!["apt".into()])]).render();
        let expected = format!(
            "version = 2\n\n[cells]\n\"ci/test\" = {{ base = \"base-1\" }}\n\n[layers.\"base-1\"]\nrequest = [\"ci/test\"]\n\
             recipe = 1\ndigest = \"{}\"\npackages = [\n  {{ name = \"apt\", version = \"1\", build = \"any\", \
             source = \"debian\", file = \"pool/a.deb\", size = 1, sha256 = \"{}\" }},\n]\n",
            Digest::of("base-1"),
            Digest::of("apt").hex()
        );
        assert_eq!(text.split_once('\n').unwrap().1, expected);
        assert!(matches!(Lock::parse("version = 3\ncells = 5"), Err(LockError::Newer(3))));
        assert!(matches!(Lock::parse(&text.replace("pool/", "../")), Err(LockError::Damaged(_))));
    }

    #[test]
    fn a_cell_that_moves_to_another_release_loses_only_its_own_pins_of_apt() {
        let cell = "debian:12";
        let mut lock = lock(&[(cell.into(), "base-1".into(), Vec::new())]);
        let roles = [("apt", "apt-1"), ("conda", "conda-1")].map(|(role, key)| (role.into(), key.into()));
        lock.cells.get_mut(cell).unwrap().extend(roles);
        let own = Package::new("sl", "1", "amd64", "debian", "pool/sl.deb", 1, Digest::of("sl"));
        let of_container = Package { system: Some("debian:11".into()), ..own.clone() };
        lock.set_steps(cell, StepPins { apt: [own, of_container.clone()].into(), ..StepPins::default() });
        let moved = |lock: &Lock, system| {
            let mut moved = lock.clone();
            moved.move_cell(cell, system);
            moved
        };
        assert_eq!(moved(&lock, "debian:12"), lock);
        let after = moved(&lock, "debian:13");
        assert_eq!(Vec::from_iter(after.cells[cell].keys()), ["conda", "steps"]);
        assert_eq!(after.steps_of(cell).apt, [of_container].into());

        lock.systems.insert(cell.into(), "debian:13".into());
        assert_eq!(Lock::parse(&lock.render()).unwrap(), lock);
        assert_eq!(moved(&lock, "debian:13"), lock);
        assert_eq!(moved(&lock, "debian:12").cells, after.cells);
    }

    #[test]
    fn a_conflict_is_named_and_can_be_joined() {
        let text = "version = 1\n[cells]\n<<<<<<< ours\na = { x = \"1\" }\n||||||| old\na = { x = \"0\" }\n=======\n\
                    a = { x = \"2\", y = \"3\" }\n>>>>>>> theirs\nb = { x = \"4\" }\n";
        assert!(matches!(Lock::parse(text), Err(LockError::Conflict(3))));
        let joined =
            Lock::parse("version = 1\n[cells]\na = { x = \"1\", y = \"3\" }\nb = { x = \"4\" }").unwrap();
        assert_eq!(Lock::parse_merging(text).unwrap(), joined);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_lock_reads_back_as_written(
            cells in prop::collection::vec(("[a-c/.\"' é]{1,5}", "[a-c]", prop::collection::vec("[a-z][a-z+.\"]{0,4}", 0..4)), 0..5),
        ) {
            let mut lock = lock(&cells);
            for (cell, key, _) in &cells {
                let url = format!("http://{cell}");
                let sha256 = Digest::of(key);
                let content_type = Some(key.clone());
                let downloads = [crate::Download { url, size: 1, sha256, content_type, disposition: None }].into();
                let pypi = lock.layers[key].packages.iter().cloned().collect();
                let request = crate::PinRequest {
                    step: cell.clone(),
                    manager: crate::Manager::Pypi,
                    name: key.clone(),
                    asks: format!("=={cell}"),
                    got: Some(key.clone()),
                };
                let resolved = Some(Date::constant(2026, 1, 2));
                lock.set_steps(cell, StepPins { pypi, downloads, requests: [request].into(), resolved, ..StepPins::default() });
                lock.quiet.insert(cell.clone(), [key.clone()].into());
            }
            prop_assert_eq!(&Lock::parse(&lock.render()).unwrap(), &lock);
            prop_assert_eq!(Lock::parse(&lock.render().replace('\n', "\r\n")).unwrap(), lock);
        }
    }
}
