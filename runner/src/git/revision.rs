//! The commit that a run builds, and the branches and tags around it.

use repro_cache::LAYER_MTIME;

use super::Repository;
use super::repository::{Refs, Target};
use crate::{Error, Project, Result};

#[derive(Debug, Clone, Default)]
pub struct Revision {
    /// Empty until a project that has no commits is given one.
    pub sha: String,
    pub parent: Option<String>,
    pub message: String,
    pub commit_time: i64,
    /// `--rev` chose it, so the working tree plays no part.
    pub is_fixed: bool,
    /// The branch that is checked out, or the branch or tag that `--rev` names.
    pub named_ref: Option<String>,
    pub default_branch: String,
    /// As a server would have them: `origin`'s branches, the local ones over those, and tags.
    pub refs: Refs,
}

impl Revision {
    pub fn of(project: &Project, rev: Option<&str>) -> Result<Self> {
        let mut revision = Self {
            sha: String::new(),
            parent: None,
            message: "Working tree".into(),
            commit_time: LAYER_MTIME.seconds,
            is_fixed: rev.is_some(),
            named_ref: None,
            default_branch: "main".into(),
            refs: Refs::new(),
        };
        if let Some(repository) = &project.repository {
            let refs = std::thread::scope(|scope| {
                let format = "--format=%(refname)\t%(objectname)\t%(*objectname)\t%(symref)\t%(HEAD)\t.";
                let refs = scope.spawn(move || {
                    repository
                        .git("for-each-ref")
                        .args([format, "refs/heads", "refs/tags", "refs/remotes/origin"])
                        .text()
                });
                revision.read_commit(repository, rev.unwrap_or("HEAD"))?;
                refs.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            revision.read_refs(&refs?, rev);
        }
        match rev {
            Some(rev) if project.repository.is_none() => Err(Error::input(format!(
                "cannot build `{rev}`: {} is not a repository's root",
                project.root.display()
            ))),
            Some(rev) if revision.sha.is_empty() => {
                Err(Error::input(format!("`{rev}` is no commit of this repository")))
            }
            _ => Ok(revision),
        }
    }

    fn read_commit(&mut self, repository: &Repository, rev: &str) -> Result<()> {
        let options = [
            "-1",
            "--ignore-missing",
            "--format=%ct %P%n%B",
            "--end-of-options",
            &format!("{rev}^{{commit}}"),
            "--",
        ];
        let text = repository.git("rev-list").args(options).text()?;
        let mut lines = text.splitn(3, '\n');
        let Some(sha) = lines.next().and_then(|line| line.strip_prefix("commit ")) else { return Ok(()) };
        let mut facts = lines.next().unwrap_or_default().split_whitespace();
        self.sha = sha.into();
        self.commit_time = facts.next().and_then(|time| time.parse().ok()).unwrap_or(self.commit_time);
        self.parent = facts.next().map(String::from);
        self.message = lines.next().unwrap_or_default().into();
        Ok(())
    }

    fn read_refs(&mut self, text: &str, rev: Option<&str>) {
        let (mut current, mut origin_default) = (None, None);
        for line in text.lines() {
            let [name, object, peeled, symbolic, head, _] = line.split('\t').collect::<Vec<_>>()[..] else {
                continue;
            };
            if !symbolic.is_empty() {
                origin_default = symbolic.strip_prefix("refs/remotes/origin/").or(origin_default);
                continue;
            }
            current = current.or((head == "*").then_some(name));
            let target = Target {
                object: object.into(),
                commit: if peeled.is_empty() { object } else { peeled }.into(),
            };
            // Local branches sort first, so they win.
            self.refs.entry(name.replacen("refs/remotes/origin/", "refs/heads/", 1)).or_insert(target);
        }
        let names_it = |name: &String| self.refs.get(name).is_some_and(|target| target.commit == self.sha);
        let named = rev.and_then(|rev| self.qualify(rev.trim_start_matches("origin/")).ok()).filter(names_it);
        self.named_ref = named.or(current.map(String::from).filter(names_it));
        let usual =
            ["main", "master"].into_iter().find(|name| self.refs.contains_key(&format!("refs/heads/{name}")));
        self.default_branch =
            origin_default.or(usual).or(current.map(crate::github::short_ref)).unwrap_or("main").into();
    }

    /// The ref of the default event. A commit that is not on the default branch must not pass for it.
    pub fn head_ref(&self) -> String {
        let default = format!("refs/heads/{}", self.default_branch);
        let is_elsewhere = self.refs.get(&default).is_some_and(|tip| tip.commit != self.sha);
        self.named_ref.clone().unwrap_or(if is_elsewhere { "refs/heads/detached".into() } else { default })
    }

    /// Makes a full ref of a name. It is a branch, unless only a tag has that name.
    pub fn qualify(&self, name: &str) -> Result<String> {
        let is_bad = |part: &str| {
            part.is_empty() || part.starts_with('.') || part.ends_with(".lock") || part.contains("..")
        };
        if name.split('/').any(is_bad)
            || name.contains(|letter: char| letter.is_control() || " ~^:?*[\\".contains(letter))
        {
            return Err(Error::input(format!(
                "`{}` is not a valid name for a branch or tag",
                name.escape_debug()
            )));
        }
        let (branch, tag) = (format!("refs/heads/{name}"), format!("refs/tags/{name}"));
        let is_tag = self.refs.contains_key(&tag) && !self.refs.contains_key(&branch);
        Ok(if name.starts_with("refs/") {
            name.into()
        } else if is_tag {
            tag
        } else {
            branch
        })
    }
}
