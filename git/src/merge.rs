//! Merges two commits as a server does: with no working tree, and none of the user's merge drivers or settings.

use std::path::Path;

use fs_err as fs;
use repro_core::Result;

use crate::command::{Git, failure};
use crate::repository::init_bare;
use crate::{Quarantine, Repository};

#[derive(Debug, PartialEq)]
pub enum Merged {
    Tree(String),
    /// The merge fails, and these paths are in conflict.
    Conflict(Vec<String>),
}

pub fn merge(repository: &Repository, quarantine: &Quarantine, base: &str, head: &str) -> Result<Merged> {
    let git_dir = quarantine.directory("merge")?;
    init_bare(&git_dir)?;
    fs::create_dir(git_dir.join("info"))?;
    // This overrides any merge driver that the project's `.gitattributes` names.
    fs::write(git_dir.join("info/attributes"), "* !merge\n")?;
    let shallow = repository.shallow()?;
    if !shallow.is_empty() {
        fs::write(git_dir.join("shallow"), shallow)?;
    }
    let work_tree = quarantine.directory("merging")?;
    let merger = Merger { git_dir: &git_dir, work_tree: &work_tree, objects: &quarantine.objects()? };
    match merger.in_memory(base, head)? {
        Some(merged) => Ok(merged),
        None => merger.in_work_tree(base, head),
    }
}

struct Merger<'a> {
    git_dir: &'a Path,
    work_tree: &'a Path,
    objects: &'a Path,
}

impl Merger<'_> {
    fn git(&self, name: &'static str) -> Git<'static> {
        Git::isolated(self.git_dir, Some(self.work_tree), name).env("GIT_OBJECT_DIRECTORY", self.objects)
    }

    /// Merges with `git merge-tree`. Returns `None` if git is older than 2.38, and lacks these options.
    fn in_memory(&self, base: &str, head: &str) -> Result<Option<Merged>> {
        let options = ["--write-tree", "-z", "--name-only", "--no-messages", base, head];
        let output = self.git("merge-tree").args(options).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut fields = text.split_terminator('\0').map(String::from);
        match (output.status.code(), fields.next()) {
            (Some(0), Some(tree)) => Ok(Some(Merged::Tree(tree))),
            (Some(1), Some(_)) => Ok(Some(Merged::Conflict(fields.collect()))),
            (Some(129), _) => Ok(None),
            _ => Err(failure("merge-tree", &output)),
        }
    }

    /// Merges in a scratch working tree, for an old git. It writes only the files that it has to merge.
    fn in_work_tree(&self, base: &str, head: &str) -> Result<Merged> {
        let ancestors = self.git("merge-base").args(["--all", base, head]).text()?;
        self.git("read-tree").args([base]).run()?;
        let output = self.git("merge-recursive").args(ancestors.lines()).args(["--", base, head]).output()?;
        if output.status.success() {
            return Ok(Merged::Tree(self.git("write-tree").text()?));
        }
        let unmerged = self.git("ls-files").args(["-z", "--unmerged"]).text()?;
        let mut paths: Vec<String> =
            unmerged.split('\0').filter_map(|entry| Some(entry.split_once('\t')?.1.into())).collect();
        paths.dedup();
        if paths.is_empty() { Err(failure("merge-recursive", &output)) } else { Ok(Merged::Conflict(paths)) }
    }
}

#[cfg(test)]
mod tests {
    use super::{Merged, Merger};

    #[test]
    fn an_old_git_merges_as_a_new_one_does() {
        let folder = tempfile::tempdir().unwrap();
        let script = r#"
            git init -q -b main; git config user.name T; git config user.email t@localhost
            save() { git add -A; git commit -qm "$1"; git rev-parse HEAD; }
            seq 20 > old; echo a > same; save first > /dev/null
            git switch -qc topic; echo 21 >> old; save topic
            echo c > same; save clash
            git switch -q main; git mv old new; echo b > same; save base"#;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-ec", script]).current_dir(&folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let commits = String::from_utf8(shell.output().unwrap().stdout).unwrap();
        let [topic, clash, base] = commits.lines().collect::<Vec<_>>()[..] else { panic!("{commits}") };
        for head in [topic, clash] {
            let git_dir = tempfile::tempdir().unwrap();
            let work_tree = tempfile::tempdir().unwrap();
            super::init_bare(git_dir.path()).unwrap();
            let objects = &folder.path().join(".git/objects");
            let merger = Merger { git_dir: git_dir.path(), work_tree: work_tree.path(), objects };
            let new = merger.in_memory(base, head).unwrap();
            let old = merger.in_work_tree(base, head).unwrap();
            assert_eq!(old == Merged::Conflict(vec!["same".into()]), head == clash);
            assert!(new.is_none_or(|new| new == old));
        }
    }
}
