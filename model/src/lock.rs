//! `repro.lock`: the packages of each layer, and the layers of each cell.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write;

use indexmap::{IndexMap, IndexSet};
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::{Digest, LayerId, LockedImage, StepPins};

const FORMAT: u32 = 2;
/// The role of a cell that names an entry of [`Lock::steps`].
pub const STEPS: &str = "steps";
pub const ACTION: &str = "action";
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
    /// By a key that is derived from the pins.
    #[serde(default)]
    pub steps: BTreeMap<String, StepPins>,
    /// By `owner/repository@ref`. A cell that uses one has that name as a role, with the key [`ACTION`].
    #[serde(default)]
    pub actions: BTreeMap<String, LockedAction>,
    /// A cell that uses one has its name as a role, with the key [`IMAGE`].
    #[serde(default)]
    pub images: BTreeMap<String, LockedImage>,
    /// For each cell, short digests of its last steps, which were seen to install nothing. `repro lock` need not
    /// run those.
    #[serde(default)]
    pub quiet: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockedAction {
    pub commit: String,
    /// Of the tree of that commit's files.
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

/// One file of an archive, a channel or an index. No field names a mirror.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// An architecture, a conda build string, or a wheel's tags.
    pub build: String,
    /// Such as `debian`, `conda-forge` or `pypi`, or an address that the project gave.
    pub source: String,
    /// Its path within the source.
    pub file: String,
    pub size: u64,
    #[serde(with = "bare_hex")]
    pub sha256: Digest,
    /// The day of the list that had it, by which a snapshot of Debian's archive is found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed: Option<Date>,
    /// A short checksum of its files in the layer, which tells the package at fault if a rebuild differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<String>,
    /// The system of the image that apt installed it in, unless that was the job's own sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}

impl Package {
    pub fn new(
        name: &str,
        version: &str,
        build: &str,
        source: &str,
        file: &str,
        size: u64,
        sha256: Digest,
    ) -> Self {
        let [name, version, build, source, file] = [name, version, build, source, file].map(String::from);
        Self { name, version, build, source, file, size, sha256, listed: None, installed: None, system: None }
    }

    /// From the fields of its stanza in a Debian index.
    pub fn of_stanza<'t>(
        field: impl Fn(&str) -> Option<&'t str>,
        source: &str,
        listed: Option<Date>,
    ) -> Option<Self> {
        let [name, version, build, file, size, digest] =
            ["Package", "Version", "Architecture", "Filename", "Size", "SHA256"].map(field);
        let (size, digest) = (size?.parse().ok()?, Digest::from_hex(digest?).ok()?);
        Some(Self { listed, ..Self::new(name?, version?, build?, source, file?, size, digest) })
    }

    pub fn is_same_pin(&self, other: &Self) -> bool {
        (self.sha256, &self.system) == (other.sha256, &other.system)
    }

    pub fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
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
        // These become parts of paths and of command lines.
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

    /// Both sides of a merge conflict, joined. Where they disagree, ours wins.
    pub fn parse_merging(text: &str) -> Result<Self, LockError> {
        let side = |wanted: char| {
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
        let (ours, mut joined) = (side('<')?, side('=')?);
        joined.as_of = ours.as_of;
        joined.layers.extend(ours.layers);
        joined.steps.extend(ours.steps);
        joined.actions.extend(ours.actions);
        joined.images.extend(ours.images);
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

    pub fn steps_of(&self, cell: &str) -> StepPins {
        self.cells.get(cell).and_then(|roles| self.steps.get(roles.get(STEPS)?)).cloned().unwrap_or_default()
    }

    pub fn set_steps(&mut self, cell: &str, pins: StepPins) {
        let roles = self.cells.entry(cell.into()).or_default();
        roles.remove(STEPS);
        if !pins.is_empty() {
            // Cells that got the same on different days share one table.
            let undated = StepPins { resolved: None, ..pins.clone() };
            let key = format!("{STEPS}-{}", &Digest::of(inline(&undated)).hex()[..10]);
            roles.insert(STEPS.into(), key.clone());
            self.steps.insert(key, pins);
        }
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
        self.quiet.retain(|cell, steps| self.cells.contains_key(cell) && !steps.is_empty());
    }

    /// Layers stand in the order in which cells first use them, so a changed request keeps its place.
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
        (!self.actions.is_empty()).then(|| write_table(out, "actions", &self.actions)).transpose()?;
        (!self.images.is_empty()).then(|| write_table(out, "images", &self.images)).transpose()?;
        (!self.quiet.is_empty()).then(|| write_table(out, "quiet", &self.quiet)).transpose()?;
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
            layer.digest.map(|digest| writeln!(out, "digest = \"{}\"", digest.0)).transpose()?;
            write_list(out, "packages", &layer.packages)?;
        }
        for (key, pins) in order.iter().filter_map(|key| self.steps.get_key_value(*key)) {
            writeln!(out, "\n[steps.{}]", quoted(key))?;
            pins.resolved.map(|day| writeln!(out, "resolved = \"{day}\"")).transpose()?;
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

pub(crate) mod bare_hex {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::Digest;

    pub fn serialize<S: Serializer>(digest: &Digest, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&digest.hex())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Digest, D::Error> {
        Digest::from_hex(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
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
                let (url, sha256, content_type) = (format!("http://{cell}"), Digest::of(key), Some(key.clone()));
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
