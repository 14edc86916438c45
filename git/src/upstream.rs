//! A repository to check out from: one on this machine, or one on a server.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use fs_err as fs;
use repro_cache::Lease;
use repro_core::{Error, Host, Result};
use repro_model::Digest;

use crate::command::Git;
use crate::repository::quarantine::EditedCommit;
use crate::repository::{Refs, Target, init_bare};
use crate::{Address, Repository, retry};

#[derive(Clone)]
pub struct Upstream {
    location: Location,
    refs: Refs,
    default_ref: String,
}

#[derive(Clone)]
enum Location {
    Local(Repository),
    Remote { address: Address, token: Option<String> },
}

/// The ref or the commit to check out.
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
    pub(crate) fn local(repository: Repository, refs: Refs, default_ref: String) -> Self {
        Self { location: Location::Local(repository), refs, default_ref }
    }

    pub(crate) fn with_ref(mut self, name: &str, target: &Target) -> Self {
        self.refs.insert(name.into(), target.clone());
        self
    }

    /// Asks the server for its branches and tags. `token` is sent to it alone.
    pub fn remote(
        host: &Host,
        address: &Address,
        token: Option<String>,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<Self> {
        if host.pins.policy.offline {
            let name = address.full_name().unwrap_or_else(|| address.site());
            return Err(Error::input(format!("{name} cannot be fetched offline")));
        }
        let address = address.through(&host.network.hosts);
        let _span = tracing::info_span!("list_refs", server = address.site()).entered();
        let url = address.git_url();
        let site = address.site();
        let location = Location::Remote { address, token };
        let mut upstream = Self { location, refs: Refs::new(), default_ref: String::new() };
        let list = || upstream.git("/nonexistent".as_ref(), "ls-remote").args(["--symref", &url]);
        let listing = retry::run(&site, should_stop, list)?;
        for (value, name) in listing.lines().filter_map(|line| line.split_once('\t')) {
            match (value.strip_prefix("ref: "), name.strip_suffix("^{}")) {
                (Some(default), _) if name == "HEAD" => upstream.default_ref = default.into(),
                (None, Some(tag)) if let Some(target) = upstream.refs.get_mut(tag) => {
                    target.commit = value.into()
                }
                (None, None) => {
                    upstream.refs.insert(name.into(), Target::commit(value));
                }
                _ => {}
            }
        }
        Ok(upstream)
    }

    /// Resolves the `ref` input: a full commit id, a full ref, a branch, a tag, or nothing for the default branch.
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

    /// Lists the tags, each with its commit.
    pub fn tags(&self) -> Vec<(String, String)> {
        let tags =
            self.refs.iter().filter_map(|(name, target)| Some((name.strip_prefix("refs/tags/")?, target)));
        tags.map(|(name, target)| (name.into(), target.commit.clone())).collect()
    }

    pub(crate) fn repository(&self) -> Option<&Repository> {
        if let Location::Local(repository) = &self.location { Some(repository) } else { None }
    }

    /// Returns the commits with edits that the repository may have, with parents first.
    pub(crate) fn edited(&self) -> Vec<EditedCommit> {
        let quarantine = self.repository().and_then(|repository| repository.quarantine.as_ref());
        quarantine.map(|quarantine| quarantine.edited()).unwrap_or_default()
    }

    pub(crate) fn placeholder_of(&self, target: &Target) -> Target {
        let Some(quarantine) = self.repository().and_then(|repository| repository.quarantine.as_ref()) else {
            return target.clone();
        };
        Target {
            object: quarantine.placeholder_of(&target.object),
            commit: quarantine.placeholder_of(&target.commit),
        }
    }

    /// Returns the same repository, with its refs at placeholders instead of the commits with edits.
    pub(crate) fn without_edits(&self) -> Self {
        let refs =
            self.refs.iter().map(|(name, target)| (name.clone(), self.placeholder_of(target))).collect();
        Self { location: self.location.clone(), refs, default_ref: self.default_ref.clone() }
    }

    /// Writes into the folder `objects` the objects that [`Upstream::without_edits`] does not reach.
    pub(crate) fn export_edits(&self, objects: &Path) -> Result<()> {
        let Some(repository @ Repository { quarantine: Some(quarantine), .. }) = self.repository() else {
            return Ok(());
        };
        // A pull request's head has a ref of its own, so parents need no search.
        let is_named = |commit: &&EditedCommit| self.refs.values().any(|target| target.commit == commit.id);
        for commit in self.edited().iter().filter(is_named) {
            quarantine.export(repository, commit, objects)?;
        }
        Ok(())
    }

    fn packed_refs(&self) -> String {
        self.refs.iter().map(|(name, target)| format!("{} {name}\n", target.object)).collect()
    }

    /// Lists the commits at which a local repository's history is cut off.
    pub(crate) fn shallow(&self) -> Result<String> {
        Ok(self.repository().map(Repository::shallow).transpose()?.unwrap_or_default())
    }

    /// Returns a digest that changes whenever a fetch would give something else.
    pub(crate) fn state(&self) -> Result<Digest> {
        Ok(Digest::of(self.packed_refs() + &self.shallow()?))
    }

    /// Writes a bare repository with just our refs, which borrows the objects at `objects`.
    pub(crate) fn write_view(&self, folder: &Path, objects: &Path) -> Result<()> {
        init_bare(folder)?;
        fs::write(folder.join("HEAD"), format!("ref: {}\n", self.default_ref))?;
        fs::write(folder.join("packed-refs"), self.packed_refs())?;
        fs::write(folder.join("objects/info/alternates"), objects.as_os_str().as_bytes())?;
        let shallow = self.shallow()?;
        if !shallow.is_empty() {
            fs::write(folder.join("shallow"), shallow)?;
        }
        Ok(())
    }

    /// Creates a repository of our own, through which git reads the local one without its configuration.
    pub(crate) fn view(&self, lease: &Lease) -> Result<PathBuf> {
        let view = lease.directory("view")?;
        let objects = self.repository().map(Repository::objects).transpose()?.unwrap_or_default();
        self.write_view(&view, &objects)?;
        Ok(view)
    }

    fn git<'a>(&self, git_dir: &Path, name: &'static str) -> Git<'a> {
        let git = Git::isolated(git_dir, None, name);
        let Location::Remote { address, token } = &self.location else {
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

    /// Stores the files of a commit, and returns their tree, which the lease holds.
    pub fn store_files(&self, commit: &str, lease: &Lease, should_stop: &dyn Fn() -> bool) -> Result<Digest> {
        let git_dir = lease.directory("bare")?;
        let folder = lease.directory("files")?;
        init_bare(&git_dir)?;
        self.fetch(&git_dir, &["--depth=1".into()], &[commit.into()], lease, should_stop)?;
        Git::isolated(&git_dir, Some(&folder), "read-tree").args(["--reset", "-u", commit]).run()?;
        Ok(lease.absorb(&folder)?)
    }

    pub(crate) fn fetch(
        &self,
        git_dir: &Path,
        options: &[String],
        refspecs: &[String],
        lease: &Lease,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        // A local fetch is quick, so only a remote one is shown by `-v`.
        let _span = match &self.location {
            Location::Remote { address, .. } => {
                Some(tracing::info_span!("fetch_commits", server = address.site()).entered())
            }
            Location::Local(_) => None,
        };
        let url = match &self.location {
            Location::Remote { address, .. } => address.git_url().into(),
            Location::Local(_) => self.view(lease)?,
        };
        let fixed =
            ["--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--update-shallow"];
        let fetch = || {
            let git = self.git(git_dir, "fetch").setting("fetch.unpackLimit", "1").args(fixed);
            git.args(["--update-head-ok"]).args(options).args([&url]).args(refspecs)
        };
        match &self.location {
            Location::Remote { address, .. } => retry::run(&address.site(), should_stop, fetch).map(drop),
            Location::Local(_) => fetch().until(should_stop).run(),
        }
    }
}
