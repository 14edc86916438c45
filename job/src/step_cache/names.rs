//! The names under which the results of steps are stored, and how a result gets them.

use std::ops::Range;

use repro_cache::{Content, Lease};
use repro_core::{Masker, Result};
use repro_model::{Digest, Exchange, Facts, StoredStep};
use repro_recorder::tree_of_bodies;

/// What a result is called for those who read one ref's caches.
#[derive(Clone)]
pub struct Names {
    /// Named after its whole key. This keeps the results for earlier contents of its files, as for another branch.
    pub whole: String,
    /// Named after what is known of its key before it runs. A server's clients find it by this one.
    pub known: String,
    /// Named after its step, so that a miss can be explained.
    pub latest: String,
}

impl Names {
    /// `step` identifies the step among all of the project's. `known` and `whole` are the two stages of its key.
    pub fn new(project: &str, scope: &str, step: &str, known: &Facts, whole: &Facts) -> Self {
        let owner = Digest::of(format!("{project} {scope}")).hex();
        let name = |own: String| {
            format!("layer/step/{owner:.16}/{}", Digest::of(format!("{} {own}", StoredStep::FORMAT)).hex())
        };
        Self {
            whole: name(format!("whole {whole:?}")),
            known: name(format!("known {known:?}")),
            latest: name(format!("latest {step}")),
        }
    }

    /// Names the result that had the whole key before the present one. It has other pins, to which a user often
    /// goes back after an update.
    pub fn former(&self) -> String {
        format!("{}-former", self.whole)
    }

    pub fn set(&self, lease: &Lease, content: Content) -> Result<()> {
        if let Some(present) = lease.find(&self.whole)?.filter(|present| present.content != content) {
            lease.set_name(&self.former(), present.content)?;
        }
        for name in [&self.whole, &self.known, &self.latest] {
            lease.set_name(name, content)?;
        }
        Ok(())
    }

    /// The name on a server, which keeps projects and refs apart by itself.
    pub fn shared(&self) -> &str {
        self.known.rsplit('/').next().unwrap_or(&self.known)
    }
}

/// A result that waits for the end of the job, when every secret is known.
pub struct UnpublishedStep {
    pub(super) step: StoredStep,
    pub(super) names: Names,
    /// The positions of its requests in the job's recording.
    pub(super) exchanges: Range<usize>,
    /// How much the masker knew when its files were screened.
    pub(super) screened: usize,
    pub(super) is_private: bool,
}

impl UnpublishedStep {
    /// Gives the result its names, unless it holds a secret. The lease holds the bodies of `recording`.
    pub fn publish(&self, lease: &Lease, recording: &[Exchange], masker: &Masker) -> Result<()> {
        let exchanges = recording.get(self.exchanges.clone()).unwrap_or_default().to_vec();
        let bodies =
            lease.add_tree(&tree_of_bodies(exchanges.iter().filter_map(|exchange| exchange.body))?)?;
        let step = StoredStep { exchanges, bodies: Some(bodies), ..self.step.clone() };
        let text = serde_json::json!(step).to_string();
        let screen = masker.screen();
        let may_hold_secret = |tree| !matches!(lease.store().first_secret_in(tree, &screen), Ok(None));
        if screen.finds(&text) || self.screened != masker.size() && step.trees().any(may_hold_secret) {
            return Ok(());
        }
        let batch = lease.batch()?;
        let content = Content::Object(batch.add(text.as_bytes())?.0);
        batch.commit(content)?;
        self.names.set(lease, content)?;
        hold(lease, &step, (!self.is_private).then_some((&self.names, content)))?;
        Ok(())
    }
}

/// Says whether the store or its server has all the trees of a result, and keeps them beyond the run. With `shared`, a
/// push of the run takes the result along.
pub fn hold(lease: &Lease, step: &StoredStep, shared: Option<(&Names, Content)>) -> Result<bool> {
    let trees: Vec<Content> = step.trees().map(Content::Tree).collect();
    if !lease.obtain(&trees, &())? {
        return Ok(false);
    }
    for tree in trees {
        let name = format!("layer/of-step/{}", tree.digest().hex());
        if lease.find(&name)?.is_none() {
            lease.set_name(&name, tree)?;
        }
        if shared.is_some() {
            lease.offer(&name, tree);
        }
    }
    if let Some((names, content)) = shared {
        lease.offer(names.shared(), content);
    }
    Ok(true)
}
