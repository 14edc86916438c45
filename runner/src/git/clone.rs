//! Makes a checkout in a directory that no step has seen.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Content, Lease, Mtime};
use repro_model::Digest;

use super::command::Git;
use super::upstream::{Wanted, init_bare};
use super::{Address, ORIGIN_USED, Upstream, work_tree};
use crate::Result;

/// Raised with any change to what a `.git` holds, so that stored ones are made again.
const LAYOUT: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Submodules {
    None,
    Direct,
    Recursive,
}

#[derive(Clone, Copy)]
pub struct Cloner<'a> {
    pub lease: &'a Lease<'a>,
    /// How many commits of history, or 0 for all of every branch and tag.
    pub depth: u32,
    pub tags: bool,
    pub submodules: Submodules,
    /// The repository's address is real, so submodules can be found relative to it.
    pub has_server: bool,
    /// What every file gets.
    pub mtime: Mtime,
    /// A site, and the token for it.
    pub token: Option<(&'a str, &'a str)>,
    pub should_stop: &'a dyn Fn() -> bool,
    /// The checkouts so far, those of submodules included.
    pub written: &'a RefCell<Vec<PathBuf>>,
}

impl Cloner<'_> {
    /// Fills the empty `folder`. Its `origin` is `address`, which git reads from `local_origin` if that is given.
    pub fn clone(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        local_origin: Option<&str>,
        folder: &Path,
    ) -> Result<()> {
        let git_dir = folder.join(".git");
        fs::create_dir(&git_dir)?;
        self.history(upstream, wanted, &git_dir)?;
        let mut config = Config::new(address, local_origin, wanted);
        config.write(&git_dir)?;

        let git = |name| Git::own(&git_dir, Some(folder), name).until(self.should_stop);
        let gitlinks = match upstream.work_tree_for(wanted).zip(upstream.repository()) {
            Some((source, repository)) => work_tree::copy(repository, source, folder, git)?,
            None => work_tree::extract(folder, git, self.submodules != Submodules::None)?,
        };
        work_tree::stamp(folder, self.mtime)?;
        if self.submodules != Submodules::None && !gitlinks.is_empty() {
            self.clone_submodules(upstream, wanted, address, folder, &gitlinks, &mut config)?;
            config.write(&git_dir)?;
        }
        self.written.borrow_mut().push(folder.into());
        Ok(())
    }

    /// Brings each index up to date with its files' times. Until then, equal checkouts have equal bytes.
    pub fn refresh(&self) -> Result<()> {
        self.written.take().iter().try_for_each(|folder| {
            let git = Git::own(&folder.join(".git"), Some(folder), "update-index").until(self.should_stop);
            git.args(["-q", "--ignore-submodules", "--refresh"]).bytes().map(drop)
        })
    }

    /// Writes objects, refs and the index. For a local repository they are made once, then copied from the store.
    fn history(&self, upstream: &Upstream, wanted: &Wanted, git_dir: &Path) -> Result<()> {
        if upstream.repository().is_none() {
            return self.fetch(upstream, wanted, git_dir);
        }
        Ok(self.lease.copy_tree(self.stored_history(upstream, wanted)?, git_dir, self.mtime)?)
    }

    pub(super) fn stored_history(&self, upstream: &Upstream, wanted: &Wanted) -> Result<Digest> {
        let others =
            if self.depth == 0 || self.tags { upstream.state()?.hex() } else { upstream.shallow()? };
        let (name, object) = (wanted.name.as_deref().unwrap_or_default(), &wanted.target.object);
        let key = format!(
            "git/{}",
            Digest::of(format!("{LAYOUT} {name} {object} {} {} {others}", self.depth, self.tags)).hex()
        );
        let tree = match self.lease.find(&key)? {
            Some(named) => named.content.digest(),
            None => {
                let fresh = self.lease.directory("git")?;
                self.fetch(upstream, wanted, &fresh)?;
                let tree = self.lease.absorb(&fresh)?;
                self.lease.set_name(&key, Content::Tree(tree))?;
                tree
            }
        };
        Ok(tree)
    }

    /// Asks for the refs that `actions/checkout` does.
    fn fetch(&self, upstream: &Upstream, wanted: &Wanted, git_dir: &Path) -> Result<()> {
        init_bare(git_dir)?;
        let (name, object) = (wanted.name.as_deref().unwrap_or_default(), &wanted.target.object);
        let tracking = name.replacen("refs/heads/", "refs/remotes/origin/", 1).replacen(
            "refs/pull/",
            "refs/remotes/pull/",
            1,
        );
        let (all_branches, all_tags) = (self.depth == 0, self.depth == 0 || self.tags);
        let is_covered =
            all_branches && name.starts_with("refs/heads/") || all_tags && name.starts_with("refs/tags/");
        let refspecs = [
            Some(if name.is_empty() || is_covered {
                object.clone()
            } else {
                format!("+{object}:{tracking}")
            }),
            all_branches.then(|| "+refs/heads/*:refs/remotes/origin/*".into()),
            all_tags.then(|| "+refs/tags/*:refs/tags/*".into()),
        ];
        let refspecs: Vec<String> = refspecs.into_iter().flatten().collect();
        let depth = (self.depth > 0).then(|| format!("--depth={}", self.depth));
        let options: Vec<String> = depth.into_iter().chain(["--no-auto-gc".into()]).collect();
        upstream.fetch(git_dir, &options, &refspecs, self.lease, self.should_stop)?;

        let git = |name| Git::own(git_dir, None, name);
        git("pack-refs").args(["--all"]).bytes()?;
        // Build scripts read the branch's own file, and depend on `logs/HEAD`, as a checkout on GitHub has both.
        let commit = &wanted.target.commit;
        if name.starts_with("refs/heads/") {
            git("update-ref").args([name, commit]).bytes()?;
            fs::write(git_dir.join("HEAD"), format!("ref: {name}\n"))?;
        } else {
            fs::write(git_dir.join("HEAD"), format!("{commit}\n"))?;
        }
        let (none, time) = ("0".repeat(commit.len()), repro_cache::LAYER_MTIME.seconds);
        fs::create_dir_all(git_dir.join("logs"))?;
        fs::write(
            git_dir.join("logs/HEAD"),
            format!("{none} {commit} runner <runner> {time} +0000\tcheckout\n"),
        )?;
        git("read-tree").setting("index.version", "2").args(["HEAD"]).bytes()?;
        Ok(["hooks", "info"].iter().try_for_each(|name| fs::create_dir_all(git_dir.join(name)))?)
    }
}

/// The text of a checkout's `.git/config`.
pub(super) struct Config(String);

impl Config {
    pub fn new(address: &Address, local_origin: Option<&str>, wanted: &Wanted) -> Self {
        // The index is written outside the sandbox, where files have another owner.
        let core = "[core]\n\trepositoryformatversion = 0\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n";
        let mut config = Self(format!("{core}[gc]\n\tauto = 0\n"));
        let url = address.git_url();
        config.section(
            "remote",
            "origin",
            &[("url", &url), ("fetch", "+refs/heads/*:refs/remotes/origin/*")],
        );
        if let Some(path) = local_origin {
            config.section("url", path, &[("insteadOf", &url)]);
            let noting = format!("touch {ORIGIN_USED} 2> /dev/null; git upload-pack");
            config.section("remote", "origin", &[("uploadpack", &noting)]);
        }
        if let Some(branch) = wanted.name.as_ref().and_then(|name| name.strip_prefix("refs/heads/")) {
            config.section(
                "branch",
                branch,
                &[("remote", "origin"), ("merge", &format!("refs/heads/{branch}"))],
            );
        }
        config
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn section(&mut self, section: &str, name: &str, values: &[(&str, &str)]) {
        let quoted = |text: &str| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        self.0 += &format!("[{section} {}]\n", quoted(name));
        self.0.extend(values.iter().map(|(key, value)| format!("\t{key} = {}\n", quoted(value))));
    }

    fn write(&self, git_dir: &Path) -> Result<()> {
        Ok(fs::write(git_dir.join("config"), &self.0)?)
    }
}
