//! Serves the project's repository to runs, as the server would have it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fs_err as fs;
use repro_cache::{Choice, Content, Lease, Screen, Stamps};
use repro_core::{Error, Result, new_place};
use repro_model::Digest;
use repro_sandbox::Files;

use crate::clone::submodules;
use crate::origin::pushed_refs;
use crate::repository::{Refs, Target, init_bare};
use crate::upstream::Wanted;
use crate::{OBJECTS_MOUNT, Repository, Revision, Tested, Upstream};

const ALL_REFS: &str = "+refs/*:refs/*";

/// What an event does to the repository on the server.
pub struct EventRefs {
    /// The event's own ref, in full.
    pub git_ref: String,
    pub tested: Arc<Tested>,
    /// The event really happened on GitHub, so the runner's checkout has only refs that the server has.
    pub is_real: bool,
    /// The refs that the event puts on the server, with their commits. Later ones win.
    pub pushed: Vec<(String, String)>,
    /// The commit and the branch of a pull request's head. They are empty unless the working tree stands for it.
    pub head_sha: String,
    pub head_ref: String,
}

pub struct Source<'a> {
    pub revision: Revision,
    /// The project's copy in the store. It holds the objects that `origin` reaches, except those of the edits.
    mirror: PathBuf,
    pushed: OnceLock<Refs>,
    pub lease: &'a Lease<'a>,
}

impl<'a> Source<'a> {
    pub fn new(revision: Revision, project: &str, lease: &'a Lease) -> Result<Self> {
        let mirror = lease.kept_directory("git", project)?;
        fs::create_dir_all(mirror.join("objects"))?;
        Ok(Self { revision, mirror, pushed: OnceLock::new(), lease })
    }

    pub fn mirror_objects(&self) -> PathBuf {
        self.mirror.join("objects")
    }

    fn repository(&self) -> Result<&Repository> {
        self.revision.repository.as_ref().ok_or_else(|| Error::input("the project has no repository"))
    }

    /// Returns the repository as GitHub would have it at this event: with the earlier pushes, and the event's refs.
    pub fn upstream(&self, event: &EventRefs) -> Result<Upstream> {
        let repository = self.repository()?;
        let mut refs = match self.pushed.get() {
            // A runner has no ref that the server lacks.
            _ if event.is_real => self.revision.refs.clone(),
            Some(pushed) => pushed.clone(),
            None => {
                let pushed = pushed_refs(repository, &self.revision, self.lease)?;
                self.pushed.get_or_init(|| pushed).clone()
            }
        };
        for (name, commit) in event.pushed.clone() {
            // git cannot have both `a` and `a/b`.
            refs.retain(|other, _| {
                !Path::new(other).starts_with(&name) && !Path::new(&name).starts_with(other)
            });
            let annotated = self.revision.refs.get(&name).filter(|target| target.commit == commit);
            refs.insert(name, annotated.cloned().unwrap_or(Target::commit(&commit)));
        }
        Ok(Upstream::local(repository.clone(), refs, self.revision.default_ref()))
    }

    /// Resolves the `ref` input, and returns the repository with that ref. If it is unknown whether the server has
    /// the ref, the user's own is used.
    pub fn find(&self, event: &EventRefs, name: &str) -> Result<Option<(Upstream, Wanted)>> {
        let head = &event.tested.head;
        let name = match name {
            "" => &event.git_ref,
            sha if sha == event.head_sha => head,
            // The head may have the name of its base, as in a fork.
            branch if branch == event.head_ref => {
                return self.named(event, &self.revision.qualify(branch)?, head).map(Some);
            }
            name => name,
        };
        let upstream = self.upstream(event)?;
        if let Some(wanted) = upstream.find(name) {
            return Ok(Some((upstream, wanted)));
        }
        let may_be_pushed = |name: &String| self.revision.remote.is_none() || name.starts_with("refs/tags/");
        let own = self.revision.qualify(name).ok().filter(may_be_pushed);
        let own = own.and_then(|name| Some((self.revision.refs.get(&name)?.clone(), name)));
        Ok(own.map(|(target, name)| (upstream.with_ref(&name, &target), Wanted { name: Some(name), target })))
    }

    /// Returns the repository with `git_ref` set to `commit`. If `git_ref` is empty, the bare commit is checked out.
    pub fn named(&self, event: &EventRefs, git_ref: &str, commit: &str) -> Result<(Upstream, Wanted)> {
        let upstream = self.upstream(event)?;
        if git_ref.is_empty() {
            return Ok((upstream, Wanted::commit(commit)));
        }
        let target = Target::commit(commit);
        Ok((upstream.with_ref(git_ref, &target), Wanted { name: Some(git_ref.into()), target }))
    }

    /// Brings the mirror up to date, and writes into `folder` the repository that steps see as `origin`.
    pub fn write_origin(
        &self,
        event: &EventRefs,
        folder: &Path,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        let upstream = self.upstream(event)?;
        let committed = upstream.without_edits();
        let _lock = self.lease.store().lock(&self.mirror.to_string_lossy())?;
        let stamp = self.mirror.join("repro-state");
        let state = committed.state()?.hex();
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&state) {
            init_bare(&self.mirror)?;
            // The stamp is cleared first, so that an interrupted fetch is repeated.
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
    pub fn store_origin_objects(&self, event: &EventRefs) -> Result<Digest> {
        let committed = self.upstream(event)?.without_edits();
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
