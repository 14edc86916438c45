//! A repository to check out from: one on this machine, or one on a server.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use fs_err as fs;
use repro_cache::Lease;
use repro_model::Digest;

use super::command::Git;
use super::quarantine::EditedCommit;
use super::repository::{Refs, Target};
use super::{Address, Repository};
use crate::Result;

#[derive(Clone)]
pub struct Upstream {
    place: Place,
    refs: Refs,
    default_ref: String,
}

#[derive(Clone)]
enum Place {
    Local(Repository),
    Remote { address: Address, token: Option<String> },
}

/// What to check out.
#[derive(Debug, Clone)]
pub struct Wanted {
    /// The full ref, unless a bare commit was asked for.
    pub name: Option<String>,
    pub target: Target,
}

impl Wanted {
    pub fn commit(sha: &str) -> Self {
        Self { name: None, target: Target::commit(sha) }
    }
}

impl Upstream {
    pub(super) fn local(repository: Repository, refs: Refs, default_ref: String) -> Self {
        Self { place: Place::Local(repository), refs, default_ref }
    }

    pub(super) fn with_ref(mut self, name: &str, target: &Target) -> Self {
        self.refs.insert(name.into(), target.clone());
        self
    }

    /// Asks the server for its branches and tags. `token` is sent to it alone.
    pub fn remote(address: Address, token: Option<String>, should_stop: &dyn Fn() -> bool) -> Result<Self> {
        let url = address.git_url();
        let place = Place::Remote { address, token };
        let mut upstream = Self { place, refs: Refs::new(), default_ref: String::new() };
        let listing = upstream
            .git("/nonexistent".as_ref(), "ls-remote")
            .args(["--symref", &url])
            .until(should_stop)
            .text()?;
        for (value, name) in listing.lines().filter_map(|line| line.split_once('\t')) {
            match (value.strip_prefix("ref: "), name.strip_suffix("^{}")) {
                (Some(default), _) if name == "HEAD" => upstream.default_ref = default.into(),
                (None, Some(tag)) if let Some(target) = upstream.refs.get_mut(tag) => {
                    target.commit = value.into()
                }
                (None, None) => drop(upstream.refs.insert(name.into(), Target::commit(value))),
                _ => {}
            }
        }
        Ok(upstream)
    }

    /// Reads the `ref` input: a commit in full, a full ref, a branch, a tag, or nothing for the default branch.
    pub fn find(&self, name: &str) -> Option<Wanted> {
        if name.len() == 40 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Some(Wanted::commit(&name.to_lowercase()));
        }
        let name = if name.is_empty() { &self.default_ref } else { name };
        ["", "refs/heads/", "refs/tags/"].into_iter().find_map(|prefix| {
            let (name, target) = self.refs.get_key_value(&format!("{prefix}{name}"))?;
            Some(Wanted { name: Some(name.clone()), target: target.clone() })
        })
    }

    pub(super) fn repository(&self) -> Option<&Repository> {
        if let Place::Local(repository) = &self.place { Some(repository) } else { None }
    }

    /// The commits with edits that it may have, parents first.
    pub(super) fn edited(&self) -> Vec<EditedCommit> {
        let quarantine = self.repository().and_then(|repository| repository.quarantine.as_ref());
        quarantine.map(|quarantine| quarantine.edited()).unwrap_or_default()
    }

    pub(super) fn placeholder_of(&self, target: &Target) -> Target {
        let Some(quarantine) = self.repository().and_then(|repository| repository.quarantine.as_ref()) else {
            return target.clone();
        };
        Target {
            object: quarantine.placeholder_of(&target.object),
            commit: quarantine.placeholder_of(&target.commit),
        }
    }

    /// The same, with placeholders for the commits with edits.
    pub(super) fn without_edits(&self) -> Self {
        let refs =
            self.refs.iter().map(|(name, target)| (name.clone(), self.placeholder_of(target))).collect();
        Self { place: self.place.clone(), refs, default_ref: self.default_ref.clone() }
    }

    /// Writes into the folder `objects` what its refs reach beyond [`Upstream::without_edits`].
    pub(super) fn export_edits(&self, objects: &Path) -> Result<()> {
        let Some(repository @ Repository { quarantine: Some(quarantine), .. }) = self.repository() else {
            return Ok(());
        };
        // A pull request's head has a ref of its own, so parents need no search.
        let is_named = |commit: &&EditedCommit| self.refs.values().any(|target| target.commit == commit.id);
        self.edited()
            .iter()
            .filter(is_named)
            .try_for_each(|commit| quarantine.export(repository, commit, objects))
    }

    fn packed_refs(&self) -> String {
        self.refs.iter().map(|(name, target)| format!("{} {name}\n", target.object)).collect()
    }

    /// The commits at which a local repository's history is cut off.
    pub(super) fn shallow(&self) -> Result<String> {
        Ok(self.repository().map(Repository::shallow).transpose()?.unwrap_or_default())
    }

    /// Changes whenever what can be fetched does.
    pub(super) fn state(&self) -> Result<Digest> {
        Ok(Digest::of(self.packed_refs() + &self.shallow()?))
    }

    /// Writes a bare repository with just our refs, which borrows the objects at `objects`.
    pub(super) fn write_view(&self, folder: &Path, objects: &Path) -> Result<()> {
        init_bare(folder)?;
        fs::write(folder.join("HEAD"), format!("ref: {}\n", self.default_ref))?;
        fs::write(folder.join("packed-refs"), self.packed_refs())?;
        fs::write(folder.join("objects/info/alternates"), objects.as_os_str().as_bytes())?;
        Ok(Some(self.shallow()?)
            .filter(|cut| !cut.is_empty())
            .map_or(Ok(()), |cut| fs::write(folder.join("shallow"), cut))?)
    }

    /// A repository of our own, through which git reads a local one without its configuration.
    pub(super) fn view(&self, lease: &Lease) -> Result<PathBuf> {
        let view = lease.directory("view")?;
        let objects = self.repository().map(Repository::objects).transpose()?.unwrap_or_default();
        self.write_view(&view, &objects).map(|()| view)
    }

    fn git<'a>(&self, git_dir: &Path, name: &'static str) -> Git<'a> {
        let git = Git::own(git_dir, None, name);
        let Place::Remote { address, token } = &self.place else {
            return git.env("GIT_ALLOW_PROTOCOL", "file");
        };
        // A workflow chooses the address, so it must not lead to the host's files or programs.
        let git = git.env("GIT_ALLOW_PROTOCOL", "https:http").env("GIT_ASKPASS", "").env("SSH_ASKPASS", "");
        let Some(token) = token else { return git };
        let basic = base64::engine::general_purpose::STANDARD.encode(format!("x-access-token:{token}"));
        git.setting(
            &format!("http.{}/.extraheader", address.site()),
            &format!("Authorization: Basic {basic}"),
        )
    }

    /// Stores the files of a commit, and holds their tree.
    pub fn store_files(&self, commit: &str, lease: &Lease, should_stop: &dyn Fn() -> bool) -> Result<Digest> {
        let (git_dir, folder) = (lease.directory("bare")?, lease.directory("files")?);
        init_bare(&git_dir)?;
        self.fetch(&git_dir, &["--depth=1".into()], &[commit.into()], lease, should_stop)?;
        Git::own(&git_dir, Some(&folder), "read-tree").args(["--reset", "-u", commit]).bytes()?;
        Ok(lease.absorb(&folder)?)
    }

    pub(super) fn fetch(
        &self,
        git_dir: &Path,
        options: &[String],
        refspecs: &[String],
        lease: &Lease,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        let url = match &self.place {
            Place::Remote { address, .. } => address.git_url().into(),
            Place::Local(_) => self.view(lease)?,
        };
        let fixed =
            ["--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--update-shallow"];
        let git = self
            .git(git_dir, "fetch")
            .setting("fetch.unpackLimit", "1")
            .args(fixed)
            .args(["--update-head-ok"]);
        git.args(options).args([url]).args(refspecs).until(should_stop).bytes().map(drop)
    }
}

/// The least that git takes for a repository. It has no hooks, and needs no process to make.
pub fn init_bare(folder: &Path) -> Result<()> {
    for name in ["objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        fs::create_dir_all(folder.join(name))?;
    }
    fs::write(folder.join("HEAD"), "ref: refs/heads/main\n")?;
    Ok(fs::write(folder.join("config"), "[uploadpack]\n\tallowAnySHA1InWant = true\n")?)
}
