//! Runs on the server.

use std::collections::BTreeSet;
use std::io;

use fs_err::File;
use repro_model::{Digest, RunInputs, RunRecord};
use reqwest::Method;
use url::Url;

use super::Remote;
use super::names::TREES;
use super::wire::{INPUTS, NewRun, NewTree, RECORD, RunSearch, SharedRun};
use crate::documents::{MAX_DOCUMENT_BYTES, parse_documents};
use crate::{Content, Entry, Error, Lease, Meter, Node, Result, Tree};

/// The parts of `SERVER/projects/KEY/runs/ID`.
pub struct RunAddress {
    pub server: Url,
    key: String,
    id: String,
}

impl RunAddress {
    pub fn parse(text: &str) -> Option<Self> {
        let mut server = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
        let path = server.path().to_owned();
        let (root, rest) = path.trim_end_matches('/').rsplit_once("/projects/")?;
        let (key, id) = rest.split_once("/runs/")?;
        server.set_path(root);
        server.set_query(None);
        Some(Self { server, key: key.into(), id: id.into() })
    }
}

#[derive(Debug, Default)]
pub struct Pushed {
    pub url: String,
    /// The keys of the entries that the server now has.
    pub entries: Vec<String>,
    /// The keys of the entries that stay on this machine.
    pub private_entries: Vec<String>,
}

fn file(path: String, (digest, size): (Digest, u64)) -> Entry {
    Entry::new(path, Node::File { mode: 0o644, size, digest, crc: None })
}

impl Remote {
    /// Sends a run's layers, and those package files of its layers and steps that the store has.
    pub fn push_layers(&self, lease: &Lease, inputs: &RunInputs, meter: &dyn Meter) -> Result<()> {
        let _span = tracing::info_span!("push_layers").entered();
        let project = self.writable()?;
        let layers = &inputs.environment.layers;
        let mut trees: Vec<Digest> = layers.iter().map(|layer| layer.id.0).collect();
        let of_layers = layers.iter().map(|layer| layer.packages.iter().collect());
        for packages in of_layers.chain([inputs.met.packages().collect::<Vec<_>>()]) {
            let mut files = Vec::new();
            for (digest, size) in
                packages.iter().map(|package| (package.sha256, package.size)).collect::<BTreeSet<_>>()
            {
                if lease.hold(Content::Object(digest))? && lease.store.has_whole(digest, size) {
                    files.push(file(digest.hex(), (digest, size)));
                }
            }
            if !files.is_empty() {
                trees.push(lease.add_tree(&Tree::new(files)?)?);
            }
        }
        for tree in trees {
            self.commit(lease.store, &[tree], "trees", &NewTree { project: project.clone(), tree }, meter)?;
        }
        Ok(())
    }

    /// Sends the entries that a run restored or saved, except private ones.
    pub fn push_entries(
        &self,
        lease: &Lease,
        run: &RunRecord,
        inputs: &RunInputs,
        meter: &dyn Meter,
    ) -> Result<Pushed> {
        let mut pushed = Pushed::default();
        for entry in lease.store.entries(Some(&run.project))? {
            if run.is_foreign || !inputs.entries.contains(&entry.identity()) {
                continue;
            } else if entry.is_private {
                pushed.private_entries.push(entry.key);
            } else {
                match self.push_entry(lease, &entry, meter) {
                    // A branch restores the default branch's entries, which its token need not be allowed to write.
                    Err(Error::Remote { status: Some(403), .. }) if entry.scope != run.git_ref => {}
                    sent => sent.map(|_| pushed.entries.push(entry.key))?,
                }
            }
        }
        Ok(pushed)
    }

    /// Sends a run with its layers and entries.
    pub fn push_run(
        &self,
        lease: &Lease,
        run: &RunRecord,
        inputs: &RunInputs,
        meter: &dyn Meter,
    ) -> Result<Pushed> {
        let _span = tracing::info_span!("push_run", run = %run.id).entered();
        let store = lease.store;
        let project = self.writable()?;
        self.push_layers(lease, inputs, meter)?;
        let mut pushed = self.push_entries(lease, run, inputs, meter)?;

        let batch = lease.batch()?;
        let record = RunRecord { imported: None, ..run.clone() }.to_json();
        let mut files = vec![
            file(RECORD.into(), batch.add(record.as_bytes())?),
            file(INPUTS.into(), batch.add(File::open(store.inputs_path(&run.id))?)?),
        ];
        for step in (0..run.steps.len()).filter(|step| store.log_path(&run.id, *step).exists()) {
            files.push(file(format!("logs/{step}"), batch.add(File::open(store.log_path(&run.id, step))?)?));
        }
        let mut trees = Vec::new();
        for (path, digest) in store.offered(&run.id) {
            let is_tree = path.starts_with(TREES);
            let content = if is_tree { Content::Tree(digest) } else { Content::Object(digest) };
            if lease.hold(content)? {
                if is_tree {
                    trees.push(digest);
                }
                files.push(file(path, (digest, store.open_object(digest)?.size()?)));
            }
        }
        let papers = batch.add_tree(&Tree::with_parents(files)?)?;
        batch.commit(Content::Tree(papers))?;
        let all = [&run.trees[..], &trees, &[papers]].concat();
        let id = self.commit(store, &all, "runs", &NewRun { project, papers, trees }, meter)?.id;
        pushed.url = self.url(&format!("projects/{}/runs/{id}", self.session()?.key)).into();
        Ok(pushed)
    }

    pub(super) fn runs(&self, search: &RunSearch) -> Result<Vec<SharedRun>> {
        let mut url = self.route("runs")?;
        url.query_pairs_mut().extend_pairs([
            ("id", &search.id),
            ("cell", &search.cell),
            ("ref", &search.git_ref),
        ]);
        self.ask(Method::GET, url)
    }

    /// Returns the project's runs whose ids start with `id`.
    pub fn find_runs(&self, id: &str) -> Result<Vec<SharedRun>> {
        self.runs(&RunSearch { id: id.to_lowercase(), ..RunSearch::default() })
    }

    /// Returns the runs that match this address, and directs all later requests to its project.
    pub fn runs_at(&self, address: &RunAddress) -> Result<Vec<SharedRun>> {
        self.select_project(&address.key)?;
        self.find_runs(&address.id)
    }

    /// Adds a run and its content to the store, as a bundle does.
    pub fn pull_run(&self, lease: &Lease, run: &SharedRun, meter: &dyn Meter) -> Result<RunRecord> {
        let _span = tracing::info_span!("pull_run", run = run.id).entered();
        let store = lease.store;
        let papers = self.read_tree(run.papers)?;
        let document = |path: &str| {
            let found = papers.object_at(path).filter(|(_, size)| *size <= MAX_DOCUMENT_BYTES);
            found.map(|(digest, _)| digest).ok_or_else(|| self.fault(format!("its run has no `{path}`")))
        };
        let take = |contents: Vec<Content>| match self.take(lease.batch()?, &contents, meter)? {
            true => Ok(()),
            false => Err(self.fault("it no longer has all of the run")),
        };
        let identity = document(RECORD)?;
        let inputs = document(INPUTS)?;
        if let Some(known) = store.imported_run(identity)? {
            return Ok(known);
        }
        take([identity, inputs].map(Content::Object).into())?;
        let inputs = store.read_object(inputs)?;
        let (record, _) = parse_documents(&store.read_object(identity)?, &inputs)
            .map_err(|cause| self.fault(format!("its run is not valid: {cause}")))?;
        let logs: Vec<_> = (0..record.steps.len())
            .filter_map(|step| Some((step, papers.object_at(&format!("logs/{step}"))?.0)))
            .collect();
        let trees = record.trees.iter().map(|tree| Content::Tree(*tree));
        take(trees.chain(logs.iter().map(|(_, log)| Content::Object(*log))).collect())?;

        let folder = lease.directory("run")?;
        fs_err::write(folder.join(INPUTS), inputs)?;
        for (step, log) in logs {
            io::copy(&mut store.open_object(log)?, &mut File::create(folder.join(format!("{step}.log")))?)?;
        }
        lease.import_run(record, identity, &folder)
    }
}
