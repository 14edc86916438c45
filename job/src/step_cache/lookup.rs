//! Looks for a stored result that still holds.

use std::collections::{BTreeSet, HashSet};

use jiff::Timestamp;
use repro_cache::Content;
use repro_core::{StepResult, listed};
use repro_model::{Facts, StepPins, StoredStep};

use super::Inspector;
use super::key::Key;
use super::names::{Names, hold};

pub enum Lookup {
    Hit(Box<StoredStep>),
    /// If the step has a result, this says why that does not serve.
    Miss(Option<String>),
}

impl Inspector<'_, '_> {
    /// `step` identifies the step, and `pins` are those that the job is held to.
    pub(super) fn look_up(
        &self,
        step: &str,
        key: &Key,
        pins: &StepPins,
        is_private: bool,
    ) -> StepResult<Lookup> {
        let lease = self.job.lease;
        let inputs = self.job.inputs;
        let spec = self.job.spec;
        let in_scopes = |whole: &Facts| -> Vec<Names> {
            spec.cache
                .scopes
                .iter()
                .map(|scope| Names::new(&spec.project, scope, step, &key.facts, whole))
                .collect()
        };
        let names = in_scopes(&Facts::new());
        let local =
            names.iter().flat_map(|names| [&names.known, &names.latest]).map(|name| inputs.find_stored(name));
        // The server is asked only if nothing here serves.
        let shared = std::iter::once_with(|| inputs.find_shared(names[0].shared()));
        let mut tried = HashSet::new();
        let mut why = None;
        for found in local.chain(shared) {
            let mut pending = Vec::from_iter(found?);
            while let Some(digest) = pending.pop() {
                if !tried.insert(digest) {
                    continue;
                }
                let text = lease.store().read_object(digest).unwrap_or_default();
                let Ok(stored) = serde_json::from_slice::<StoredStep>(&text) else { continue };
                let Ok(whole) = self.whole_key(key, &stored.opened, &stored.variables) else { continue };
                let names = in_scopes(&whole);
                let content = Content::Object(digest);
                let cause = match self.why_stale(&stored, &whole, pins) {
                    Some(cause) => cause,
                    None if hold(lease, &stored, (!is_private).then_some((&names[0], content)))? => {
                        names[0].set(lease, content)?;
                        return Ok(Lookup::Hit(stored.into()));
                    }
                    None => "its result has left the store".into(),
                };
                why.get_or_insert(cause);
                // An earlier run may have opened the same files, as they are now.
                for names in names.iter().rev() {
                    pending.extend(inputs.find_stored(&names.former())?);
                    pending.extend(inputs.find_stored(&names.whole)?);
                }
            }
        }
        Ok(Lookup::Miss(why))
    }

    /// `whole` is the key that the result would have now.
    fn why_stale(&self, stored: &StoredStep, whole: &Facts, pins: &StepPins) -> Option<String> {
        let mut changed = changes(&stored.key, whole);
        let tools = self.machine.environment.tool_layers();
        changed.extend(
            stored.tools.iter().any(|tool| !tools.contains(tool)).then(|| "a tool of the runner".into()),
        );
        if changed.is_empty() {
            let unpinned = stored.met.clone().beyond(pins);
            let downloads = stored.met.downloads.iter();
            let moved = downloads.filter(|file| !pins.downloads.iter().any(|pin| pin.sha256 == file.sha256));
            let names: BTreeSet<&String> = unpinned.names().chain(moved.map(|file| &file.url)).collect();
            changed.extend(names.iter().map(|name| format!("the pin of {name}")));
        }
        if !changed.is_empty() {
            return Some(format!("{} changed", listed(&changed)));
        }
        let is_old = stored.expires.is_some_and(|end| end < Timestamp::now());
        (is_old && !self.job.host.pins.policy.offline)
            .then(|| "the package lists that it fetched are over a day old".into())
    }
}

fn changes(before: &Facts, now: &Facts) -> Vec<String> {
    let names = now.keys().chain(before.keys().filter(|name| !now.contains_key(*name)));
    names.filter(|name| before.get(*name) != now.get(*name)).cloned().collect()
}
