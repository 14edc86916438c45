//! Inputs from the record of an earlier run.

use std::collections::HashSet;
use std::path::Path;

use repro_builtins::{AvailableArtifact, CheckoutRequest, left_out_of_artifact};
use repro_cache::{CacheEntry, CacheRequest, Content, LAYER_MTIME, Meter, Screen};
use repro_containers::{AptLists, ImageProvider, JobImages};
use repro_core::{Error, Limits, Result, StepError, StepResult};
use repro_envs::image::ImageName;
use repro_envs::{Environment, Session};
use repro_git::short_ref;
use repro_job::{
    ArtifactQuery, Cache, CacheAnswer, Checkout, CheckoutSite, InputKey, JobInputs, Origin, PoolAccess,
    Restored,
};
use repro_model::{
    Digest, Exchange, Found, Image, LayerId, LockedAction, RunInputs, RunRecord, StepPins, StoredStep, Taken,
};

use super::checkout::{address_of, names_project};
use super::live::LiveInputs;
use super::{ABOUT_ARTIFACTS, unstored_artifacts};

/// Where a job may turn for what its record lacks.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Reach {
    Nowhere,
    /// To the network, as far as the user allows. What the store has under names, such as caches, is not for this job.
    Network,
    NetworkAndStore,
}

pub struct RecordedInputs<'a> {
    pub record: &'a RunRecord,
    pub inputs: &'a RunInputs,
    pub reach: Reach,
    pub live: LiveInputs<'a>,
    /// The project's files with their edits, for the actions among them.
    pub edited_files: Option<Digest>,
    /// The project's folder, if the user stands in it.
    pub root: Option<&'a Path>,
    /// Whether the layers, packages, actions and images are those of the host's lock. The job then has no caches.
    pub takes_new_pins: bool,
}

impl RecordedInputs<'_> {
    fn is_exact(&self) -> bool {
        self.reach == Reach::Nowhere
    }

    /// The live inputs, if the job may go at least that far.
    fn live_within(&self, reach: Reach) -> Option<&LiveInputs<'_>> {
        (self.reach >= reach).then_some(&self.live)
    }

    /// What the recorded run took in at this step, from that one on.
    fn taken_from(&self, key: InputKey) -> &[Taken] {
        self.inputs.taken.get(&key.step).and_then(|all| all.get(key.index..)).unwrap_or_default()
    }
}

impl JobInputs for RecordedInputs<'_> {
    fn environment<'e>(
        &self,
        session: Session<'e>,
        images: &mut JobImages,
        pins: &StepPins,
    ) -> Result<Environment<'e>> {
        if self.takes_new_pins {
            return self.live.environment(session, images, pins);
        }
        let spec = self.live.spec;
        let recorded = &self.inputs.environment;
        let layers = spec.start.as_ref().map_or(recorded.prepared, |start| start.snapshot.layers);
        let mut environment = Environment::recorded(session, spec.id(), spec.base(), recorded, layers)?;
        // A job that has only the recorded responses must ask for what the recorded run asked for.
        if !self.is_exact() && !self.live.host.pins.policy.offline {
            self.live.lead_clients(&mut environment, self.root);
        }
        Ok(environment)
    }

    fn responses(&self) -> Option<Vec<Exchange>> {
        (!self.takes_new_pins).then(|| self.inputs.exchanges.clone())
    }

    fn origin(&self) -> Result<Origin> {
        let folder = self.live.lease.directory("origin-objects")?;
        if let Some([_, objects]) = self.inputs.origin {
            self.live.lease.copy_tree(objects, &folder, LAYER_MTIME)?;
        }
        Ok(Origin { view: self.inputs.origin.map(|[view, _]| view), objects: folder })
    }

    /// An exact repeat takes no new file. Any other may take all of the working tree.
    fn may_bring(&self, _: &Screen) -> bool {
        !self.is_exact()
    }

    fn lacks_action(&self, _: &str) -> bool {
        false
    }

    fn action(
        &self,
        name: &str,
        remote: Option<(&str, &str)>,
        screen: Screen,
        limits: Limits,
    ) -> Result<LockedAction> {
        let Some(pin) = self.inputs.actions.get(name).filter(|_| remote.is_none() || !self.takes_new_pins)
        else {
            let live = self
                .live_within(Reach::Network)
                .ok_or_else(|| Error::input("the run's record does not have this action"))?;
            return live.action(name, remote, screen, limits);
        };
        // Only the project's own files have no commit.
        let digest = self.edited_files.filter(|_| pin.commit.is_empty()).unwrap_or(pin.digest);
        self.live.lease.require(Content::Tree(digest))?;
        Ok(LockedAction { digest, ..pin.clone() })
    }

    fn checkout(
        &self,
        key: InputKey,
        request: &CheckoutRequest,
        site: &CheckoutSite,
    ) -> StepResult<Checkout> {
        let LiveInputs { spec, lease, .. } = self.live;
        address_of(request)?;
        let head = spec.payload["pull_request"]["head"]["repo"]["full_name"].as_str().unwrap_or_default();
        let is_own = names_project(request, spec, head);
        let (tree, git_ref, commit) = match self.taken_from(key).first() {
            Some(Taken::Checkout { tree, git_ref, commit }) => (*tree, git_ref, commit),
            _ if is_own => return Err(StepError::failed("the run's record has no checkout for this step")),
            _ if self.is_exact() => {
                return Err(StepError::failed(format!("{} cannot be fetched offline", request.repository)));
            }
            _ => return self.live.checkout(key, request, site),
        };
        let folder = lease.directory("checkout")?;
        lease.copy_tree(tree, &folder, site.mtime.into())?;
        let how = self.inputs.checkout.clone();
        Ok(Checkout {
            folder,
            tree,
            git_ref: git_ref.clone(),
            commit: commit.clone(),
            left_out: Vec::new(),
            message: format!(
                "Checked out {} at {commit:.10} {}, from the record",
                request.repository,
                short_ref(git_ref)
            ),
            warning: None,
            is_under_test: is_own && commit == how.as_ref().map_or(&spec.sha, |how| &how.commit),
            how,
            // What a record holds is not for the host's git to read.
            needs_refresh: true,
        })
    }

    fn restore_cache(&self, key: InputKey, cache: &Cache, lookup_only: bool) -> Result<CacheAnswer> {
        if let Some(Taken::Cache { found: Some((key, tree)) }) = self.taken_from(key).first()
            && !self.takes_new_pins
        {
            cache.write(*tree)?;
            return Ok(CacheAnswer::Given {
                key: key.clone(),
                tree: *tree,
                note: format!("Cache `{key}` restored from the record"),
            });
        }
        self.live_within(Reach::NetworkAndStore)
            .map_or(Ok(CacheAnswer::Nothing), |live| live.restore_cache(key, cache, lookup_only))
    }

    fn find_cache(&self, request: &CacheRequest, meter: &dyn Meter) -> Result<Option<Restored>> {
        self.live_within(Reach::NetworkAndStore).map_or(Ok(None), |live| live.find_cache(request, meter))
    }

    /// A record does not hold what its compiler cache gave, so a job that follows one compiles everything.
    fn compiled_objects(&self, _: &Environment, _: &RunRecord) -> Result<Option<Vec<CacheEntry>>> {
        Ok(None)
    }

    fn artifacts(&self, key: InputKey, query: &ArtifactQuery) -> Result<Vec<AvailableArtifact>> {
        let mut all = Vec::new();
        // The parts of a composite action share one record, and may each have taken the same.
        let mut seen = HashSet::new();
        for taken in self.taken_from(key) {
            if let Taken::Artifact { id, name, tree } = taken
                && seen.insert((id, name))
            {
                // One that this job has uploaded again is whole.
                let is_own = query.record.artifacts.contains_key(name);
                let lacking = if is_own { Vec::new() } else { left_out_of_artifact(self.inputs, name) };
                all.push(AvailableArtifact { id: *id, name: name.clone(), tree: *tree, lacking, is_own });
            }
        }
        if !all.is_empty() || self.is_exact() {
            return Ok(all);
        }
        // The job goes on with the recorded run's build.
        if let Some(live) = self.live_within(Reach::NetworkAndStore) {
            all = live.stored_artifacts(&self.record.build, query.record)?;
        }
        all.extend(self.live.stored_artifacts(&query.record.build, query.record)?);
        all.extend(unstored_artifacts(query));
        Ok(all)
    }

    fn lacking_files(&self, artifact: &str) -> Option<Vec<String>> {
        Some(left_out_of_artifact(self.inputs, artifact))
    }

    fn accepts_partial_artifacts(&self) -> bool {
        self.is_exact()
    }

    fn recall(
        &self,
        question: &str,
        index: usize,
        ask: &mut dyn FnMut() -> StepResult<Vec<Found>>,
    ) -> StepResult<Vec<Found>> {
        let is_live = match self.takes_new_pins {
            true => !question.starts_with(ABOUT_ARTIFACTS),
            false => self.reach == Reach::NetworkAndStore,
        };
        if is_live {
            return ask();
        }
        Ok(self.inputs.lookups.get(question).and_then(|all| all.get(index)).cloned().unwrap_or_default())
    }

    fn given_step(&self, tag: &str) -> Option<StoredStep> {
        self.inputs.reused.get(tag).filter(|_| self.is_exact()).cloned()
    }

    fn install_pool(&self) -> Option<PoolAccess<'_>> {
        self.live.pool
    }

    fn find_shared(&self, name: &str) -> Result<Option<Digest>> {
        self.live_within(Reach::NetworkAndStore).map_or(Ok(None), |live| live.find_shared(name))
    }
}

impl ImageProvider for RecordedInputs<'_> {
    fn image(
        &self,
        name: &ImageName,
        images: &mut JobImages,
        environment: &mut Environment,
    ) -> Result<(Image, Option<String>)> {
        let recorded = self.inputs.images.named.get(&name.to_string()).filter(|_| !self.takes_new_pins);
        match (recorded, self.live_within(Reach::Network)) {
            (Some(image), _) => Ok((image.clone(), None)),
            (None, Some(live)) => live.image(name, images, environment),
            (None, None) => Err(Error::input(format!("the run's record does not have the image {name}"))),
        }
    }

    fn apt_lists(&self, lists: &AptLists, environment: &Environment) -> Result<Option<LayerId>> {
        let recorded = self.inputs.images.lists.get(&lists.name()).filter(|_| !self.takes_new_pins);
        match (recorded, self.live_within(Reach::Network)) {
            (None, Some(live)) => live.apt_lists(lists, environment),
            (recorded, _) => Ok(recorded.copied()),
        }
    }

    fn given_layer(&self, what: &str, index: usize) -> Option<Digest> {
        *self.inputs.images.reused.get(what).filter(|_| self.is_exact())?.get(index)?
    }

    fn find_stored(&self, name: &str) -> Result<Option<Digest>> {
        self.live_within(Reach::NetworkAndStore).map_or(Ok(None), |live| live.find_stored(name))
    }

    fn earlier_push(&self, name: &ImageName) -> Option<Digest> {
        self.inputs.images.pushed.get(&name.to_string()).filter(|_| self.is_exact()).copied()
    }
}
