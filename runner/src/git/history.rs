//! Makes a checkout's `.git`: its objects, its refs and its index.

use std::path::Path;

use fs_err as fs;
use repro_cache::{Content, Tree};
use repro_model::Digest;

use super::command::Git;
use super::upstream::{Wanted, init_bare};
use super::{Cloner, Upstream};
use crate::Result;

/// Raised with any change to what a `.git` holds, so that stored ones are made again.
const LAYOUT: u32 = 1;

impl Cloner<'_> {
    /// For a local repository it is made once, then copied from the store.
    pub(super) fn write_history(&self, upstream: &Upstream, wanted: &Wanted, git_dir: &Path) -> Result<()> {
        if upstream.repository().is_none() {
            return self.fetch(upstream, wanted, git_dir);
        }
        let history = self.stored_history(upstream, wanted)?;
        self.lease.copy_tree(history, git_dir, self.mtime)?;
        self.write_edits(upstream, wanted, &self.lease.store().read_tree(history)?, git_dir)
    }

    /// It has placeholders for the commits with edits, so it serves however the edits change.
    pub(super) fn stored_history(&self, upstream: &Upstream, wanted: &Wanted) -> Result<Digest> {
        let wanted = &Wanted { target: upstream.placeholder_of(&wanted.target), ..wanted.clone() };
        let upstream = &upstream.without_edits();
        let depth = self.options.depth;
        let tags = self.options.tags;
        let others = if depth == 0 || tags { upstream.state()?.hex() } else { upstream.shallow()? };
        let name = wanted.name.as_deref().unwrap_or_default();
        let identity = format!("{LAYOUT} {name} {} {depth} {tags} {others}", wanted.target.object);
        let key = format!("git/{}", Digest::of(identity).hex());
        if let Some(named) = self.lease.find(&key)? {
            return Ok(named.content.digest());
        }
        let fresh = self.lease.directory("git")?;
        self.fetch(upstream, wanted, &fresh)?;
        let tree = self.lease.absorb(&fresh)?;
        self.lease.set_name(&key, Content::Tree(tree))?;
        Ok(tree)
    }

    /// Writes into `git_dir` the files that put the commits with edits in the places of their placeholders.
    pub(super) fn write_edits(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        history: &Tree,
        git_dir: &Path,
    ) -> Result<()> {
        let edited = upstream.edited();
        let Some(repository) = upstream.repository().filter(|_| !edited.is_empty()) else { return Ok(()) };
        let mut named = Vec::new();
        let mut shallow = String::new();
        for entry in history.entries() {
            let names_commits = !entry.path.starts_with("objects") && entry.path != Path::new("index");
            let Some((digest, _)) = entry.node.object().filter(|_| names_commits) else { continue };
            let stored = String::from_utf8_lossy(&self.lease.store().read_object(digest)?).into_owned();
            let mut text = stored.clone();
            for commit in edited.iter().filter(|commit| stored.contains(&commit.placeholder)) {
                text = text.replace(&commit.placeholder, &commit.id);
                named.push(&commit.id);
            }
            if text != stored {
                let path = git_dir.join(&entry.path);
                fs::create_dir_all(path.parent().unwrap_or(git_dir))?;
                fs::write(path, &text)?;
            }
            if entry.path == Path::new("shallow") {
                shallow = text;
            }
        }
        for commit in edited.iter().rev() {
            if let Some(quarantine) = repository.quarantine.as_ref().filter(|_| named.contains(&&commit.id)) {
                quarantine.export(repository, commit, &git_dir.join("objects"))?;
                named.extend(commit.parents.iter().filter(|_| !shallow.contains(&commit.id)));
            }
        }
        if edited.iter().any(|commit| commit.id == wanted.target.commit) {
            let git = Git::own(&upstream.view(self.lease)?, None, "read-tree").setting("index.version", "2");
            git.env("GIT_INDEX_FILE", git_dir.join("index")).args([&wanted.target.commit]).bytes()?;
        }
        Ok(())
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
        let (all_branches, all_tags) =
            (self.options.depth == 0, self.options.depth == 0 || self.options.tags);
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
        let depth = (self.options.depth > 0).then(|| format!("--depth={}", self.options.depth));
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
