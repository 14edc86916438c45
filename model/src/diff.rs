//! What differs between two runs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::{Digest, Facts, Host, INDEX_HEADER, RunInputs, RunRecord, Taken};

/// The kind of a difference. The kinds that most often cause a failure come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Aspect {
    Package,
    Download,
    Source,
    Variable,
    Cache,
    Host,
    /// An answer that is recorded and never pinned, such as an API's.
    Response,
    Artifact,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Difference {
    pub kind: Aspect,
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// One of the two runs that are compared.
pub struct Side<'a> {
    pub record: &'a RunRecord,
    pub inputs: &'a RunInputs,
    /// What each of the project's files held.
    pub files: Facts,
}

/// Lists what differs between two runs, with the likeliest causes of a failure first.
///
/// `failure_log` is the end of the failed step's log. Packages that it names come first, followed by those whose
/// versions moved furthest.
pub fn differences(before: &Side, after: &Side, failure_log: &str) -> Vec<Difference> {
    let mut all: Vec<Difference> = before
        .facts()
        .iter()
        .zip(after.facts())
        .flat_map(|((kind, old), (_, new))| compare(*kind, old, &new))
        .collect();
    all.extend(before.inputs.host.differences(&after.inputs.host));
    // A rebuild of one version matters only where the version stayed.
    for difference in all.iter_mut().filter(|difference| difference.kind == Aspect::Package) {
        let versions =
            [&difference.before, &difference.after].map(|side| side.as_deref().map(without_builds));
        if versions[0] != versions[1] {
            [difference.before, difference.after] = versions;
        }
    }
    let failure_log = failure_log.to_lowercase().replace('_', "-");
    let words: BTreeSet<&str> =
        failure_log.split(|letter: char| !letter.is_alphanumeric() && letter != '-').collect();
    all.sort_by_key(|Difference { kind, name, before, after }| {
        // The fewer leading parts two versions share, the further the package moved.
        let alike = before
            .as_ref()
            .zip(after.as_ref())
            .map(|(old, new)| old.split('.').zip(new.split('.')).take_while(|(old, new)| old == new).count());
        let is_named = words.contains(name.to_lowercase().replace('_', "-").as_str());
        (*kind, (*kind == Aspect::Package).then(|| (Reverse(is_named), alike.unwrap_or(usize::MAX))))
    });
    all
}

fn without_builds(versions: &str) -> String {
    let plain: BTreeSet<&str> =
        versions.split(", ").filter_map(|version| version.split(' ').next()).collect();
    Vec::from_iter(plain).join(", ")
}

fn compare(kind: Aspect, before: &Facts, after: &Facts) -> Vec<Difference> {
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let difference = |name: &String| {
        let before = before.get(name).cloned();
        let after = after.get(name).cloned();
        // A failed run stops early, so what it never reached says nothing.
        let is_unreached =
            after.is_none() && [Aspect::Cache, Aspect::Response, Aspect::Artifact].contains(&kind);
        (before != after && !is_unreached).then(|| Difference { kind, name: name.clone(), before, after })
    };
    names.into_iter().filter_map(difference).collect()
}

fn short(digest: Digest) -> String {
    format!("sha256:{}", &digest.hex()[..12])
}

impl Side<'_> {
    fn facts(&self) -> [(Aspect, Facts); 7] {
        let RunInputs { met, taken, exchanges, .. } = self.inputs;
        let mut files = self.files.clone();
        files.insert(self.record.workflow.clone(), short(Digest::of(&self.inputs.workflow)));
        // A change to the lock already shows as a change of packages.
        files.remove("repro.lock");
        let restored = taken.iter().flat_map(|(step, all)| all.iter().map(move |one| (step, one)));
        let restored = restored.filter_map(|(step, taken)| match taken {
            Taken::Cache { found } => Some((
                format!("the cache of step {}", step + 1),
                found.as_ref().map_or("a miss".into(), |(key, _)| key.clone()),
            )),
            Taken::Artifact { name, tree, .. } => Some((format!("the artifact {name}"), short(*tree))),
            Taken::Checkout { .. } => None,
        });
        let actions = self.inputs.actions.iter().filter(|(_, action)| !action.commit.is_empty());
        let actions = actions.map(|(name, action)| (name.clone(), format!("{:.10}", action.commit)));
        let images = self.inputs.images.pins.iter().map(|(name, pin)| (name.clone(), short(pin.digest)));
        let pinned: BTreeSet<Digest> = met
            .packages()
            .map(|package| package.sha256)
            .chain(met.downloads.iter().map(|file| file.sha256))
            .collect();
        // Indexes change all the time, and show in the packages.
        let answers = exchanges
            .iter()
            .filter(|exchange| !exchange.headers.iter().any(|(name, _)| name == INDEX_HEADER));
        let answers = answers.filter_map(|exchange| {
            let digest = exchange.body.map(|(digest, _)| digest).filter(|digest| !pinned.contains(digest))?;
            let answer =
                if exchange.status == 200 { short(digest) } else { format!("status {}", exchange.status) };
            (exchange.range.is_none() && exchange.status / 100 != 3).then(|| (exchange.url.clone(), answer))
        });
        [
            (Aspect::Package, self.packages().into_iter().chain(actions).chain(images).collect()),
            (
                Aspect::Download,
                met.downloads.iter().map(|file| (file.url.clone(), short(file.sha256))).collect(),
            ),
            (Aspect::Source, files),
            (Aspect::Variable, self.variables()),
            (Aspect::Cache, restored.collect()),
            (Aspect::Response, answers.collect()),
            (
                Aspect::Artifact,
                self.record.artifacts.iter().map(|(name, tree)| (name.clone(), short(*tree))).collect(),
            ),
        ]
    }

    fn packages(&self) -> Facts {
        let of_layers = self.inputs.environment.layers.iter().flat_map(|layer| &layer.packages);
        let mut versions: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for package in of_layers.chain(self.inputs.met.packages()) {
            versions
                .entry(package.name.clone())
                .or_default()
                .insert(format!("{} {}", package.version, package.build));
        }
        for (name, version) in self.inputs.exchanges.iter().filter_map(|exchange| npm_package(&exchange.url))
        {
            versions.entry(name).or_default().insert(version.into());
        }
        versions.into_iter().map(|(name, all)| (name, Vec::from_iter(all).join(", "))).collect()
    }

    fn variables(&self) -> Facts {
        let Self { record, inputs, .. } = self;
        let own = [("the event", &record.event), ("the ref", &record.git_ref), ("the base", &record.base)];
        let mut facts: Facts = own.into_iter().map(|(name, value)| (name.into(), value.clone())).collect();
        for name in ["inputs", "vars", "matrix", "needs"] {
            if let Some(value) = inputs.context.get(name) {
                flatten(name.into(), value, &mut facts);
            }
        }
        facts.extend(inputs.variables.iter().map(|(name, value)| (format!("env.{name}"), value.clone())));
        facts.extend(inputs.secrets.iter().map(|name| (format!("secrets.{name}"), "given".into())));
        facts.extend(inputs.skipped.iter().map(|number| (format!("step {number}"), "left out".into())));
        let conditions = record.conditions.facts();
        facts.extend(conditions.map(|(name, value)| (format!("the {}", name.to_lowercase()), value)));
        facts
    }
}

/// Reads a package's name and version from a URL of the form `…/NAME/-/NAME-VERSION.tgz`.
pub fn npm_package(url: &str) -> Option<(String, &str)> {
    let (folder, file) = url.strip_suffix(".tgz")?.rsplit_once("/-/")?;
    let (above, name) = folder.rsplit_once('/')?;
    let scope = above.rsplit('/').next().filter(|scope| scope.starts_with('@'));
    let version = file.strip_prefix(name)?.strip_prefix('-')?;
    Some((scope.map_or(name.into(), |scope| format!("{scope}/{name}")), version))
}

/// Adds a fact for each leaf of `value`, under its dotted path.
fn flatten(name: String, value: &Value, facts: &mut Facts) {
    match value {
        Value::Null => {}
        Value::Object(object) => {
            for (key, value) in object {
                flatten(format!("{name}.{key}"), value, facts);
            }
        }
        other => {
            facts.insert(name, other.as_str().map_or_else(|| other.to_string(), String::from));
        }
    }
}

impl Host {
    /// Describes this host. Of the processor's many features, it lists only those that `other` lacks.
    fn facts(&self, other: &Self) -> Facts {
        let only_here: Vec<&str> = self.features.difference(&other.features).map(String::as_str).collect();
        let facts = [
            ("the architecture", self.architecture.clone()),
            ("the kernel", self.kernel.clone()),
            ("the processor", self.processor.clone()),
            ("the processor's features", only_here.join(" ")),
            ("the number of cores", self.cores.to_string()),
            ("the memory limit", self.memory.map(|bytes| format!("{} MiB", bytes >> 20)).unwrap_or_default()),
            ("the users", self.users.unwrap_or(crate::Mapping::One).describe().into()),
            ("the GPU driver", self.driver.clone()),
            ("the GPUs", self.gpus.join(", ")),
        ];
        facts
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }

    pub fn differences(&self, after: &Self) -> Vec<Difference> {
        compare(Aspect::Host, &self.facts(after), &after.facts(self))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = &self.name;
        match (self.kind, &self.before, &self.after) {
            (Aspect::Source, Some(_), Some(_)) => write!(out, "{name} changed"),
            (Aspect::Source, None, _) => write!(out, "{name} was added"),
            (Aspect::Source, _, None) => write!(out, "{name} was deleted"),
            (_, before, after) => {
                let [before, after] = [before, after].map(|side| side.as_deref().unwrap_or("(none)"));
                write!(out, "{name} {before} → {after}")
            }
        }
    }
}
