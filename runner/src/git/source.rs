//! The project's repository, as runs take it in.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use fs_err as fs;
use repro_cache::{Choice, Content, LAYER_MTIME, Lease, Screen, Stamps};
use repro_model::Digest;
use repro_sandbox::Files;

use super::origin::pushed_refs;
use super::repository::{Refs, Target};
use super::upstream::{Wanted, init_bare};
use super::{Edits, Repository, Revision, Upstream, submodules};
use crate::caching::new_place;
use crate::trigger::Trigger;
use crate::{Error, Plan, Result};

/// Where the sandbox sees the workspace's `origin`, and the objects behind it.
pub const ORIGIN_MOUNT: &str = "/run/repro/origin.git";
pub const OBJECTS_MOUNT: &str = "/run/repro/origin-objects";
/// git makes this file when a step fetches from `origin`. Only then does the record need that history.
pub const ORIGIN_USED: &str = "/run/repro/origin-used";

const ALL_REFS: &str = "+refs/*:refs/*";

pub struct Source<'a> {
    pub revision: Revision,
    pub edits: Edits,
    /// The project's copy in the store, which holds what `origin` reaches, less the edits.
    mirror: PathBuf,
    pushed: OnceLock<Refs>,
    pub lease: &'a Lease<'a>,
}

impl<'a> Source<'a> {
    pub fn new(plan: &Plan, lease: &'a Lease) -> Result<Self> {
        Self::of(plan.revision.clone(), &plan.project.id, lease)
    }

    pub fn of(revision: Revision, project: &str, lease: &'a Lease) -> Result<Self> {
        let mirror = lease.kept_directory("git", project)?;
        fs::create_dir_all(mirror.join("objects"))?;
        Ok(Self { edits: revision.edits.clone(), revision, mirror, pushed: OnceLock::new(), lease })
    }

    /// That of a run that is repeated. It has no repository, and only the objects that its record has.
    pub fn recorded(plan: &Plan, lease: &'a Lease, objects: Option<Digest>) -> Result<Self> {
        let mirror = lease.directory("mirror")?;
        fs::create_dir(mirror.join("objects"))?;
        objects.map(|tree| lease.copy_tree(tree, &mirror.join("objects"), LAYER_MTIME)).transpose()?;
        let revision = plan.revision.clone();
        Ok(Self { revision, edits: Edits::default(), mirror, pushed: OnceLock::new(), lease })
    }

    pub fn mirror_objects(&self) -> PathBuf {
        self.mirror.join("objects")
    }

    fn repository(&self) -> Result<&Repository> {
        self.revision.repository.as_ref().ok_or_else(|| Error::input("a repeated run has no repository"))
    }

    /// The repository as GitHub would have it at this event: what was pushed before, and the event's own refs.
    pub fn upstream(&self, trigger: &Trigger) -> Result<Upstream> {
        let repository = self.repository()?;
        let mut refs = match self.pushed.get() {
            // A runner has no ref that the server lacks.
            _ if trigger.is_real => self.revision.refs.clone(),
            Some(pushed) => pushed.clone(),
            None => {
                let pushed = pushed_refs(repository, &self.revision, self.lease)?;
                self.pushed.get_or_init(|| pushed).clone()
            }
        };
        for (name, commit) in trigger.own_refs(&self.revision) {
            // git cannot have both `a` and `a/b`.
            refs.retain(|other, _| {
                !Path::new(other).starts_with(&name) && !Path::new(&name).starts_with(other)
            });
            let annotated = self.revision.refs.get(&name).filter(|target| target.commit == commit);
            refs.insert(name, annotated.cloned().unwrap_or(Target::commit(&commit)));
        }
        Ok(Upstream::local(repository.clone(), refs, self.revision.default_ref()))
    }

    /// Reads the `ref` input, and returns the repository with that ref. The user's own ref serves where nothing
    /// tells whether the server has it.
    pub fn find(&self, trigger: &Trigger, name: &str) -> Result<Option<(Upstream, Wanted)>> {
        let head = &trigger.tested.head;
        let name = match name {
            "" => &trigger.git_ref,
            sha if sha == trigger.own_head("sha") => head,
            // The head may have the name of its base, as in a fork.
            branch if branch == trigger.own_head("ref") => {
                return self.named(trigger, &self.revision.qualify(branch)?, head).map(Some);
            }
            name => name,
        };
        let upstream = self.upstream(trigger)?;
        if let Some(wanted) = upstream.find(name) {
            return Ok(Some((upstream, wanted)));
        }
        let may_be_pushed = |name: &String| self.revision.remote.is_none() || name.starts_with("refs/tags/");
        let own = self.revision.qualify(name).ok().filter(may_be_pushed);
        let own = own.and_then(|name| Some((self.revision.refs.get(&name)?.clone(), name)));
        Ok(own.map(|(target, name)| (upstream.with_ref(&name, &target), Wanted { name: Some(name), target })))
    }

    /// The repository with `git_ref`, unless that is empty, at `commit`.
    pub fn named(&self, trigger: &Trigger, git_ref: &str, commit: &str) -> Result<(Upstream, Wanted)> {
        let upstream = self.upstream(trigger)?;
        if git_ref.is_empty() {
            return Ok((upstream, Wanted::commit(commit)));
        }
        let target = Target::commit(commit);
        Ok((upstream.with_ref(git_ref, &target), Wanted { name: Some(git_ref.into()), target }))
    }

    /// Brings the mirror up to date, and writes into `folder` the repository that steps see as `origin`.
    pub fn write_origin(
        &self,
        trigger: &Trigger,
        folder: &Path,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        let upstream = self.upstream(trigger)?;
        let committed = upstream.without_edits();
        let _lock = self.lease.store().lock(&self.mirror.to_string_lossy())?;
        let stamp = self.mirror.join("repro-state");
        let state = committed.state()?.hex();
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&state) {
            init_bare(&self.mirror)?;
            fs::write(&stamp, "")?;
            committed.fetch(
                &self.mirror,
                &["--prune".into()],
                &[ALL_REFS.into()],
                self.lease,
                should_stop,
            )?;
            fs::write(&stamp, state)?;
        }
        upstream.write_view(folder, OBJECTS_MOUNT.as_ref())?;
        upstream.export_edits(&folder.join("objects"))
    }

    /// Stores the objects behind `origin` for a record. The mirror will not do: it has those of earlier builds too.
    pub fn store_origin_objects(&self, trigger: &Trigger) -> Result<Digest> {
        let committed = self.upstream(trigger)?.without_edits();
        let name = format!("git/origin/{}", committed.state()?.hex());
        if let Some(named) = self.lease.find(&name)? {
            return Ok(named.content.digest());
        }
        let git_dir = self.lease.directory("origin")?;
        init_bare(&git_dir)?;
        committed.fetch(&git_dir, &["--no-auto-gc".into()], &[ALL_REFS.into()], self.lease, &|| false)?;
        let tree = self.lease.absorb(&git_dir.join("objects"))?;
        self.lease.set_name(&name, Content::Tree(tree))?;
        Ok(tree)
    }

    /// Stores the files of a commit, with those of the submodules that the user has.
    pub fn store_files(
        &self,
        commit: &str,
        screen: Screen,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<Digest> {
        let folder = self.lease.directory("files")?;
        submodules::extract_all(self.repository()?, commit, &folder, self.lease, should_stop)?;
        self.store_folder(&folder, screen)
    }

    /// Stores a folder without mtimes, and without the files in which `screen` finds something.
    pub fn store_folder(&self, folder: &Path, screen: Screen) -> Result<Digest> {
        let mut capture = self.lease.capture(Stamps::default(), &())?;
        capture.with_mtimes = false;
        capture.screen = screen;
        capture.unpacks = false;
        let place = new_place(&Files::under(folder)?, "".as_ref(), true)?;
        capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
        Ok(capture.finish()?.tree)
    }
}
