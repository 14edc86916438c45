//! Inputs from the project, the store and the network, as they are now.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use repro_builtins::{ActionLocation, AvailableArtifact, CheckoutRequest, lacking_files};
use repro_cache::{CacheEntry, CacheRequest, Lease, Meter, Screen};
use repro_containers::{AptLists, ImageProvider, ImageSource, JobImages};
use repro_core::{Error, Event, Host, Limits, Result, StepResult, blame};
use repro_envs::image::ImageName;
use repro_envs::{Base, Environment, Session};
use repro_job::{
    ArtifactQuery, Cache, CacheAnswer, Checkout, CheckoutSite, InputKey, JobInputs, Origin, PoolAccess,
    Restored,
};
use repro_model::{
    Digest, Exchange, Found, Image, LayerId, LockedAction, RecordedEnvironment, RunId, RunRecord, StepPins,
    StoredStep,
};
use repro_plan::{JobSpec, Planner, analysis, fetch};

use super::checkout::{LiveProject, Staging, names_project};
use super::unstored_artifacts;
use crate::compiler_cache;

/// How many folders below the project's root a `uv.lock` is looked for.
const UV_LOCK_DEPTH: usize = 3;

pub struct LiveInputs<'a> {
    pub(super) host: Host<'a>,
    pub(super) lease: &'a Lease<'a>,
    pub(super) spec: &'a JobSpec,
    /// Without a project, these inputs can only fill in for a record.
    project: Option<LiveProject<'a>>,
    /// Why each repository could not be fetched. That counts only if a step that uses it is reached.
    unfetched: RefCell<BTreeMap<String, Error>>,
    pub reads_caches: bool,
    /// The project's folder, and the `[images]` of its `repro.toml`.
    pub root: Option<&'a Path>,
    pub stand_ins: &'a [(String, ImageSource)],
    pub pool: Option<PoolAccess<'a>>,
    /// Another build, whose artifacts the job sees beside those of its own.
    pub earlier_build: Option<RunId>,
    pub after_setup: Option<AfterSetup<'a>>,
}

/// What a job that starts from another's snapshot takes from that job, beside the snapshot.
#[derive(Clone, Copy)]
pub struct AfterSetup<'a> {
    /// The name of its base, which may have stood in for the one that the spec asks for.
    pub base: &'a str,
    pub environment: &'a RecordedEnvironment,
    /// The repository that steps see as `origin`.
    pub origin: Digest,
}

impl<'a> LiveInputs<'a> {
    pub fn new(
        host: Host<'a>,
        lease: &'a Lease<'a>,
        spec: &'a JobSpec,
        project: Option<LiveProject<'a>>,
    ) -> Self {
        Self {
            host,
            lease,
            spec,
            project,
            unfetched: RefCell::default(),
            reads_caches: true,
            root: project.map(|project| project.plan.project.root.as_path()),
            stand_ins: project.map_or(&[], |project| &project.plan.config.images),
            pool: None,
            earlier_build: None,
            after_setup: None,
        }
    }

    /// Fetches and pins the actions of the steps that may run.
    pub fn fetch_actions(&mut self, planner: &Planner) {
        let unfetched = self.unfetched.get_mut();
        let mut read = |location: &ActionLocation| {
            if let ActionLocation::Remote { repository, git_ref, .. } = location
                && let name = fetch::name_of(repository, git_ref)
                && !unfetched.contains_key(&name)
                && let Err(fault) =
                    fetch::repository(&self.host, self.lease, self.spec.id(), repository, git_ref)
            {
                self.host.warn(&format!("a step that uses {name} will fail if it is reached: {fault}"));
                unfetched.insert(name, fault);
            }
            planner.peek(location).ok()?
        };
        let mut walk =
            analysis::Walk { spec: self.spec, open: &["needs"], read: &mut read, visit: &mut |_, _, _| {} };
        walk.over(self.spec.steps());
    }

    /// Why an action could not be fetched, if any could not.
    pub fn take_first_fault(&mut self) -> Option<Error> {
        self.unfetched.get_mut().pop_first().map(|(_, fault)| fault)
    }

    fn project(&self) -> Result<LiveProject<'a>> {
        self.project.ok_or_else(|| Error::input("the run's record does not have this action"))
    }

    /// Points the steps' installers at the user's own indexes. `root` is the project's folder.
    pub(super) fn lead_clients(&self, environment: &mut Environment, root: Option<&Path>) {
        if environment.clients.is_empty() {
            let has_uv_lock = || root.is_some_and(|root| has_uv_lock(root, UV_LOCK_DEPTH));
            environment.clients =
                self.host.sources.indexes.client_settings(!self.host.network.uses_host_network, has_uv_lock);
            environment.variables.extend(repro_envs::client_variable(&environment.clients));
        }
    }

    /// The artifacts that the store has of a build, as the job with this record sees them.
    pub(super) fn stored_artifacts(
        &self,
        build: &RunId,
        record: &RunRecord,
    ) -> Result<Vec<AvailableArtifact>> {
        let is_own = *build == record.build;
        let mut all = Vec::new();
        for found in self.lease.artifacts(build)?.into_iter().filter(|found| found.project == record.project)
        {
            let lacking = if is_own { Vec::new() } else { lacking_files(self.lease, build, &found)? };
            all.push(AvailableArtifact {
                id: Some(found.id),
                name: found.name,
                tree: found.tree,
                lacking,
                is_own,
            });
        }
        Ok(all)
    }
}

impl JobInputs for LiveInputs<'_> {
    fn environment<'e>(
        &self,
        session: Session<'e>,
        images: &mut JobImages,
        pins: &StepPins,
    ) -> Result<Environment<'e>> {
        let declared = &self.spec.declared;
        if let Some(container) = &self.spec.container
            && let Some(login) = &container.login
        {
            images.log_in(container.image.registry().unwrap_or_default(), login.clone());
        }
        if let Some(AfterSetup { base, environment, .. }) = self.after_setup {
            let base = Base::named(base).unwrap_or(self.spec.base());
            let count = environment.layers.len();
            return Ok(Environment::recorded(session, self.spec.id(), base, environment, count)?);
        }
        let image = match &declared.image {
            Some(source) => images.obtain(&session, source, self.root.unwrap_or("".as_ref()))?,
            None => None,
        };
        let prepared = Environment::prepare(session, self.spec.id(), &declared.spec, image);
        let mut environment = prepared.map_err(|error| blame(error, &declared.origins))?;
        self.lead_clients(&mut environment, self.root);
        let mut pins = pins.clone();
        session.pins.drop_left_behind(self.spec.id(), &mut pins);
        environment
            .add_lists((!self.host.network.uses_host_network).then(|| pins.apt_in(None)).as_deref())?;
        Ok(environment)
    }

    fn responses(&self) -> Option<Vec<Exchange>> {
        None
    }

    fn origin(&self) -> Result<Origin> {
        let view = self.after_setup.map(|setup| setup.origin);
        Ok(Origin { view, objects: self.project()?.source.mirror_objects() })
    }

    fn may_bring(&self, secrets: &Screen) -> bool {
        let edited = self.project.iter().flat_map(|project| &project.source.revision.edits.changed);
        let files = edited.filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_file()));
        files.filter_map(|path| std::fs::File::open(path).ok()).any(|file| secrets.may_be_within(file, &()))
    }

    fn lacks_action(&self, name: &str) -> bool {
        self.unfetched.borrow().contains_key(name)
    }

    fn action(
        &self,
        name: &str,
        remote: Option<(&str, &str)>,
        screen: Screen,
        limits: Limits,
    ) -> Result<LockedAction> {
        if let Some(fault) = self.unfetched.borrow_mut().remove(name) {
            return Err(fault);
        }
        if let Some((repository, git_ref)) = remote {
            return fetch::repository(&self.host, self.lease, self.spec.id(), repository, git_ref);
        }
        let LiveProject { source, trigger, .. } = self.project()?;
        let digest = source.store_files(&trigger.tested.sha, screen, &|| limits.stop().is_some())?;
        Ok(LockedAction { commit: String::new(), digest })
    }

    fn checkout(&self, _: InputKey, request: &CheckoutRequest, site: &CheckoutSite) -> StepResult<Checkout> {
        let staging = Staging { host: &self.host, lease: self.lease, request, site };
        match self
            .project
            .filter(|project| names_project(request, self.spec, project.trigger.own_head("repo/full_name")))
        {
            Some(project) => staging.of_project(project),
            None => staging.of_other(),
        }
    }

    fn restore_cache(&self, _: InputKey, cache: &Cache, lookup_only: bool) -> Result<CacheAnswer> {
        if !self.reads_caches {
            return Ok(CacheAnswer::Nothing);
        }
        Ok(CacheAnswer::Searched(cache.restore(lookup_only)?.into()))
    }

    fn find_cache(&self, request: &CacheRequest, meter: &dyn Meter) -> Result<Option<Restored>> {
        if !self.reads_caches {
            return Ok(None);
        }
        let entry = self.lease.find_entry(request, false, meter)?;
        Ok(Some(Restored { lookup: self.host.store.note_lookup(request, entry.as_ref())?, entry }))
    }

    fn compiled_objects(
        &self,
        environment: &Environment,
        record: &RunRecord,
    ) -> Result<Option<Vec<CacheEntry>>> {
        let find = || compiler_cache::find(self.lease, self.spec, &environment.system_layers(), record);
        self.reads_caches.then(find).transpose()
    }

    fn artifacts(&self, _: InputKey, query: &ArtifactQuery) -> Result<Vec<AvailableArtifact>> {
        let build = query.run_id.map_or(query.record.build.clone(), RunId::new);
        // Steps know the earlier build by `github.run_id`.
        let earlier = self.earlier_build.as_ref().filter(|_| query.run_id.is_none());
        let of_earlier = earlier.map(|build| self.stored_artifacts(build, query.record)).transpose()?;
        Ok([
            of_earlier.unwrap_or_default(),
            self.stored_artifacts(&build, query.record)?,
            unstored_artifacts(query),
        ]
        .concat())
    }

    fn lacking_files(&self, _: &str) -> Option<Vec<String>> {
        None
    }

    fn accepts_partial_artifacts(&self) -> bool {
        false
    }

    fn recall(
        &self,
        _: &str,
        _: usize,
        ask: &mut dyn FnMut() -> StepResult<Vec<Found>>,
    ) -> StepResult<Vec<Found>> {
        ask()
    }

    fn given_step(&self, _: &str) -> Option<StoredStep> {
        None
    }

    fn install_pool(&self) -> Option<PoolAccess<'_>> {
        self.pool
    }

    fn find_shared(&self, name: &str) -> Result<Option<Digest>> {
        Ok(self.lease.find_shared(name, Timestamp::MIN)?.map(|named| named.content.digest()))
    }
}

impl ImageProvider for LiveInputs<'_> {
    fn image(
        &self,
        name: &ImageName,
        images: &mut JobImages,
        environment: &mut Environment,
    ) -> Result<(Image, Option<String>)> {
        let stand_in = ImageSource::stand_in(self.stand_ins, name);
        let image = match stand_in.cloned().unwrap_or(ImageSource::Registry(name.clone())) {
            ImageSource::Base(base) => environment.stand_in(base).map_err(Error::from),
            other => images
                .obtain(&environment.session, &other, self.root.unwrap_or("".as_ref()))
                .map(Option::unwrap_or_default),
        };
        self.host.report(Event::TaskEnded);
        Ok((image?, stand_in.map(|source| format!("{source} stands in for {name}, as repro.toml says"))))
    }

    fn apt_lists(&self, lists: &AptLists, environment: &Environment) -> Result<Option<LayerId>> {
        let layer = match *lists {
            AptLists::Sources { base, has_recorder } => environment.lists_of(base, has_recorder)?,
            AptLists::Pins { packages, .. } => environment.pinned_lists(packages)?,
        };
        self.host.report(Event::TaskEnded);
        Ok(layer)
    }

    fn given_layer(&self, _: &str, _: usize) -> Option<Digest> {
        None
    }

    fn find_stored(&self, name: &str) -> Result<Option<Digest>> {
        Ok(self.lease.find(name)?.map(|named| named.content.digest()))
    }

    fn earlier_push(&self, _: &ImageName) -> Option<Digest> {
        None
    }
}

fn has_uv_lock(folder: &Path, depth: usize) -> bool {
    let is_searched = |entry: &std::fs::DirEntry| {
        let name = entry.file_name();
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !name.as_encoded_bytes().starts_with(b".")
            && name != "node_modules"
    };
    let below = || folder.read_dir().into_iter().flatten().flatten().filter(is_searched);
    folder.join("uv.lock").exists() || depth > 0 && below().any(|entry| has_uv_lock(&entry.path(), depth - 1))
}
