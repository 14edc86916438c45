//! All that is known of a cell's kept files, and whether a job can go on from them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use repro_cache::{Content, Lease};
use repro_envs::{Environment, LOCK_FILE};
use repro_model::{Digest, LayerId, Lock, RecordedLayer, RunId, StepPins};
use repro_plan::JobSpec;
use repro_workflow::{StepBody, Template};
use serde::{Deserialize, Serialize};

use super::sources::KeptCheckout;
use super::steps::KeptSteps;

/// The files can be made again, so a ledger of another format is dropped and never migrated.
pub const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    pub format: u32,
    /// Why no job can go on from these files, if none can.
    pub obstacle: Option<String>,
    /// The digest of each thing whose change drops the files, by its description.
    pub facts: BTreeMap<String, Digest>,
    /// The root filesystem, from the bottom up.
    pub stack: Vec<KeptPart>,
    pub layers: Vec<RecordedLayer>,
    /// The digest of what the lock had for each of those, by the layer's key.
    pub locked: BTreeMap<String, Digest>,
    /// The files of each action that came from a repository.
    pub actions: BTreeMap<String, Digest>,
    pub met: StepPins,
    /// The checkouts, by their places in the home folder.
    pub checkouts: BTreeMap<PathBuf, KeptCheckout>,
    /// The place of the one that has the project's files.
    pub sources: Option<PathBuf>,
    pub steps: KeptSteps,
    /// The last run among these files.
    pub run: Option<RunId>,
    /// How much of their size the store has been told of.
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum KeptPart {
    Layer(LayerId),
    /// The name of a folder with what steps have changed.
    Upper(String),
}

/// Describes the job's setup, which ends before the step at `first_test`.
pub fn facts_of(spec: &JobSpec, first_test: usize) -> BTreeMap<String, Digest> {
    let source = &spec.file.source;
    let of_job = spec.body().ok().and_then(|body| body.env.as_ref());
    let env: Vec<String> =
        spec.workflow().env.iter().chain(of_job).map(|env| as_written(env, source)).collect();
    let fixed = [
        ("the job's `env`", format!("{:?}", (env, &spec.declared.vars))),
        ("the cell's matrix", serde_json::json!(spec.cell.matrix).to_string()),
        ("the event", spec.event.clone()),
        ("the sandbox's kind of users", format!("{:?}", spec.resources.ids)),
        ("the version of repro", env!("CARGO_PKG_VERSION").into()),
    ];
    let steps = spec.steps().iter().take(first_test).zip(1..).map(|(step, number)| {
        let (action, body) = match &step.body {
            StepBody::Run { script, .. } => (String::new(), Some(script)),
            StepBody::Uses { action, with } => (action.value.to_string(), with.as_ref()),
            StepBody::Wait(_) | StepBody::Cancel(_) => (String::new(), None),
        };
        let texts = body.into_iter().chain(&step.env).map(|template| as_written(template, source));
        (format!("step {number}"), format!("{action} {:?}", Vec::from_iter(texts)))
    });
    let all = fixed.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(steps);
    all.map(|(name, value)| (name, Digest::of(value))).collect()
}

/// A text or a mapping, with its expressions as they stand in `source`.
fn as_written(template: &Template, source: &str) -> String {
    let keys = template.keys().unwrap_or_default();
    if keys.is_empty() {
        return template.written(source);
    }
    let entries =
        keys.iter().map(|key| (&key.value, template.get(&key.value).map(|value| value.written(source))));
    format!("{:?}", Vec::from_iter(entries))
}

/// Returns the digest of the lock's packages for each of these layers.
pub fn locked_layers(layers: &[RecordedLayer], lock: &Lock) -> BTreeMap<String, Digest> {
    let packages = |key| lock.layers.get(key).map(|layer| &layer.packages);
    layers
        .iter()
        .map(|layer| (layer.key.clone(), Digest::of(format!("{:?}", packages(&layer.key)))))
        .collect()
}

impl Ledger {
    /// Says why a job with these facts and first layers cannot go on from the files. Otherwise the lease holds all
    /// that they stand on.
    pub fn why_outdated(
        &self,
        facts: &BTreeMap<String, Digest>,
        environment: &Environment,
        spec: &JobSpec,
        lock: &Lock,
    ) -> Option<String> {
        let changed = self.facts.iter().find(|(name, digest)| facts.get(*name) != Some(digest));
        let changed = changed.map(|(name, _)| format!("{name} has changed"));
        let locked = locked_layers(&self.layers, lock);
        let new = environment.layers.iter().find(|layer| self.layers.iter().all(|kept| kept.id != layer.id));
        let repinned = self.layers.iter().find(|layer| locked.get(&layer.key) != self.locked.get(&layer.key));
        let role = new.map(|layer| &layer.role).or(repinned.map(|layer| &layer.role));
        let moved = || moved_pin(&self.met, &spec.pins.first_pins()?);
        self.obstacle
            .clone()
            .or(changed)
            .or(role.map(|role| format!("the layer `{role}` has changed")))
            .or_else(|| moved().map(|name| format!("{LOCK_FILE} has another pin for {name}")))
            .or_else(|| {
                self.lacks_content(environment.session.lease)
                    .then(|| "the store has evicted a part of them".into())
            })
    }

    fn lacks_content(&self, lease: &Lease) -> bool {
        let stacked = self.stack.iter().filter_map(|part| match part {
            KeptPart::Layer(id) => Some(id.0),
            KeptPart::Upper(_) => None,
        });
        let layers = self.layers.iter().map(|layer| layer.id.0);
        let mut trees = stacked.chain(layers).chain(self.checkouts.values().map(|checkout| checkout.tree));
        !trees.all(|tree| lease.hold(Content::Tree(tree)).unwrap_or(false))
    }
}

/// Names something that steps have `met`, and that the lock now pins otherwise.
fn moved_pin(met: &StepPins, pins: &StepPins) -> Option<String> {
    let pinned = pins.versions();
    let package = met
        .versions()
        .into_iter()
        .find(|(name, versions)| pinned.get(name).is_some_and(|pinned| pinned.is_disjoint(versions)));
    let download = met
        .downloads
        .iter()
        .find(|file| pins.downloads.iter().any(|pin| pin.url == file.url && pin.sha256 != file.sha256));
    package.map(|((_, name), _)| name).or(download.map(|file| file.url.clone()))
}
