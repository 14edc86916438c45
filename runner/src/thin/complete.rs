//! Gets back all that a thin bundle left out, and makes its run an ordinary one.

use std::collections::{BTreeSet, HashSet};

use repro_cache::{Lease, RunQuery, ThinParts};
use repro_core::{Error, Host, Result};
use repro_model::{Digest, RemoteFile, RunId, first_of};

use super::fetch::fetch_all;
use super::layers::Unbuilt;
use super::published::Published;
use super::wheels::{self, Object};
use crate::Recorded;

/// How many packages an error names.
const LISTED: usize = 30;

impl Recorded {
    /// Fetches, checks and builds what the thin bundle of this run left out. Of the lock in `host`, only the layers
    /// count: the store and its server may give those by their digests.
    pub fn complete(host: &Host, lease: &Lease, id: &RunId) -> Result<()> {
        let store = lease.store();
        let _alone = store.lock(&format!("thin run {id}"))?;
        // Another process may have done the work while this one waited.
        if !store.is_thin(id) {
            return Ok(());
        }
        let _span = tracing::info_span!("complete_thin_run", run = %id).entered();
        let record = store.runs(RunQuery { project: None, id_prefix: id.as_str(), limit: 1 })?.pop();
        let record = record.ok_or_else(|| Error::input(format!("run {id} was evicted")))?;
        let mut run = Self { inputs: lease.inputs_to_read(&record)?, record };
        let ThinParts { omissions, listings } = store.thin_parts(id)?;
        // These are the trees that the run has a right to.
        let mut proven: BTreeSet<Digest> = run.record.trees.iter().copied().collect();
        let mut objects = objects_in(lease, &proven)?;

        let mut gone = run.fetch_published(host, lease, &mut proven)?;
        let unbuilt = Unbuilt::find(&run, host, lease, &mut proven)?;
        let mut seen = HashSet::new();
        let files = omissions.files.iter().chain(&unbuilt.files).filter(|file| seen.insert(file.digest));
        let files: Vec<RemoteFile> = files.cloned().collect();
        gone.extend(fetch_all(host, lease, &files, omissions.python_index.as_deref())?);
        if !gone.is_empty() {
            gone.sort();
            let lines = first_of(LISTED, gone.iter()).join("\n  ");
            return Err(Error::Gone(format!(
                "cannot fetch what the thin bundle of run {id} left out:\n  {lines}"
            )));
        }
        unbuilt.build(&mut run, host, lease, &mut proven)?;

        objects.extend(files.iter().map(|file| (file.digest, file.size)));
        let listed = listings.iter().flat_map(|tree| tree.objects());
        let mut lacking: HashSet<Object> = listed.filter(|object| !objects.contains(object)).collect();
        for wheel in files.iter().filter(|file| wheels::is_wheel(&file.location)) {
            if !lacking.is_empty() {
                for member in wheels::members(lease, wheel.digest, &lacking, true)? {
                    lacking.remove(&member);
                }
            }
        }
        let invalid = |digest: Digest| {
            Error::input(format!(
                "the thin bundle of run {id} is not valid: it lacks {digest}, and cannot fetch it"
            ))
        };
        if let Some((digest, _)) = lacking.into_iter().next() {
            return Err(invalid(digest));
        }
        for tree in &listings {
            proven.insert(lease.add_tree(tree)?);
        }
        let needed = run.needed_trees();
        if let Some(tree) = needed.difference(&proven).next() {
            return Err(invalid(*tree));
        }
        // The recorder reads a response by its digest alone.
        let bodies = objects_in(lease, &run.inputs.bodies)?;
        let mut responses = run.inputs.exchanges.iter().filter_map(|exchange| exchange.body);
        if let Some((digest, _)) = responses.find(|body| !bodies.contains(body)) {
            return Err(invalid(digest));
        }
        run.record.trees = needed.into_iter().collect();
        Ok(lease.complete_run(&run.record, &run.inputs)?)
    }

    /// Fetches the actions and images that are not `proven` yet. Returns a line for each that is not to be had.
    fn fetch_published(
        &self,
        host: &Host,
        lease: &Lease,
        proven: &mut BTreeSet<Digest>,
    ) -> Result<Vec<String>> {
        let mut gone = Vec::new();
        for published in Published::all_of(&self.inputs) {
            if published.trees.iter().all(|tree| proven.contains(tree)) {
                continue;
            }
            match published.fetch(host, lease) {
                Ok(trees) if published.trees.iter().all(|tree| trees.contains(tree)) => proven.extend(trees),
                Ok(_) => gone.push(format!("{}: it has other files than the run had", published.name)),
                Err(error @ (Error::Interrupted | Error::Store(_))) => return Err(error),
                Err(cause) => gone.push(format!("{}: {cause}", published.name)),
            }
        }
        Ok(gone)
    }

    /// Returns a warning if the run does not have the layers that it ran on.
    pub fn differing_layers(&self) -> Option<String> {
        let roles = &self.inputs.thinned.differing_layers;
        (!roles.is_empty()).then(|| {
            format!(
                "run {} came in a thin bundle, and these layers were built from the same packages but have other \
                 files than it had: {}. Only a full bundle from the machine that ran it has those",
                self.record.id,
                roles.join(", ")
            )
        })
    }
}

fn objects_in<'t>(lease: &Lease, trees: impl IntoIterator<Item = &'t Digest>) -> Result<HashSet<Object>> {
    let mut objects = HashSet::new();
    for tree in trees {
        objects.extend(lease.store().read_tree(*tree)?.objects());
    }
    Ok(objects)
}
