//! Makes a checkout's `.git`: its objects, its refs and its index.

use std::path::Path;

use fs_err as fs;
use repro_cache::{Content, Tree};
use repro_core::Result;
use repro_model::Digest;

use crate::command::Git;
use crate::repository::init_bare;
use crate::upstream::Wanted;
use crate::{Cloner, Upstream};

/// The version of what a `.git` holds. Raise it with any change to that, so that stored ones are made again.
const LAYOUT: u32 = 1;

impl Cloner<'_> {
    /// Fills `git_dir`. A local repository's history is fetched once, and copied from the store after that.
    pub(crate) fn write_history(&self, upstream: &Upstream, wanted: &Wanted, git_dir: &Path) -> Result<()> {
        if upstream.repository().is_none() {
            return self.fetch(upstream, wanted, git_dir);
        }
        let history = self.stored_history(upstream, wanted)?;
        self.lease.copy_tree(history, git_dir, self.mtime)?;
        self.write_edits(upstream, wanted, &self.lease.store().read_tree(history)?, git_dir)
    }

    /// Returns the stored tree of a `.git`, and fetches it if need be. It has placeholders instead of the commits
    /// with edits, so further edits do not make it stale.
    pub(crate) fn stored_history(&self, upstream: &Upstream, wanted: &Wanted) -> Result<Digest> {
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

    /// Writes into `git_dir` the refs, objects and index that replace each placeholder by its commit with edits.
    pub(crate) fn write_edits(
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
        // Children come first, since exporting one makes its parents reachable, unless the history is cut off there.
        for commit in edited.iter().rev() {
            if let Some(quarantine) = repository.quarantine.as_ref().filter(|_| named.contains(&&commit.id)) {
                quarantine.export(repository, commit, &git_dir.join("objects"))?;
                named.extend(commit.parents.iter().filter(|_| !shallow.contains(&commit.id)));
            }
        }
        if edited.iter().any(|commit| commit.id == wanted.target.commit) {
            let git =
                Git::isolated(&upstream.view(self.lease)?, None, "read-tree").setting("index.version", "2");
            git.env("GIT_INDEX_FILE", git_dir.join("index")).args([&wanted.target.commit]).run()?;
        }
        Ok(())
    }

    /// Fetches the same refs as `actions/checkout` does.
    fn fetch(&self, upstream: &Upstream, wanted: &Wanted, git_dir: &Path) -> Result<()> {
        init_bare(git_dir)?;
        let name = wanted.name.as_deref().unwrap_or_default();
        let object = &wanted.target.object;
        let tracking = name.replacen("refs/heads/", "refs/remotes/origin/", 1);
        let tracking = tracking.replacen("refs/pull/", "refs/remotes/pull/", 1);
        let all_branches = self.options.depth == 0;
        let all_tags = all_branches || self.options.tags;
        let is_covered =
            all_branches && name.starts_with("refs/heads/") || all_tags && name.starts_with("refs/tags/");
        let mut refspecs = vec![if name.is_empty() || is_covered {
            object.clone()
        } else {
            format!("+{object}:{tracking}")
        }];
        if all_branches {
            refspecs.push("+refs/heads/*:refs/remotes/origin/*".into());
        }
        if all_tags {
            refspecs.push("+refs/tags/*:refs/tags/*".into());
        }
        let depth = (self.options.depth > 0).then(|| format!("--depth={}", self.options.depth));
        let options: Vec<String> = depth.into_iter().chain(["--no-auto-gc".into()]).collect();
        upstream.fetch(git_dir, &options, &refspecs, self.lease, self.should_stop)?;

        let git = |name| Git::isolated(git_dir, None, name);
        git("pack-refs").args(["--all"]).run()?;
        // Build scripts read the branch's loose ref and `logs/HEAD`, since a checkout on GitHub has both.
        let commit = &wanted.target.commit;
        if name.starts_with("refs/heads/") {
            git("update-ref").args([name, commit]).run()?;
            fs::write(git_dir.join("HEAD"), format!("ref: {name}\n"))?;
        } else {
            fs::write(git_dir.join("HEAD"), format!("{commit}\n"))?;
        }
        let none = "0".repeat(commit.len());
        let time = repro_cache::LAYER_MTIME.seconds;
        fs::create_dir_all(git_dir.join("logs"))?;
        fs::write(
            git_dir.join("logs/HEAD"),
            format!("{none} {commit} runner <runner> {time} +0000\tcheckout\n"),
        )?;
        git("read-tree").setting("index.version", "2").args(["HEAD"]).run()?;
        fs::create_dir_all(git_dir.join("hooks"))?;
        fs::create_dir_all(git_dir.join("info"))?;
        Ok(())
    }
}
