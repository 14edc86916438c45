//! `actions/cache`, with its `restore` and `save`, and the same work for other actions' `cache` inputs.

use super::{Action, Post, Role};
use crate::caching::path_list;
use crate::job::{ActionStep, Keyed, StepError, StepResult, Wanted};

#[derive(PartialEq)]
pub enum Cache {
    Both,
    Restore,
    Save,
}

impl Action for Cache {
    fn inputs(&self) -> &'static [&'static str] {
        // The last two concern archives, and there are none.
        &[
            "path",
            "key",
            "restore-keys",
            "lookup-only",
            "fail-on-cache-miss",
            "enablecrossosarchive",
            "upload-chunk-size",
        ]
    }

    fn role(&self) -> Role {
        if *self == Self::Save { Role::Other } else { Role::Restore }
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let wanted =
            Wanted { key: step.key(), restore_keys: restore_keys(step), paths: step.input("path").into() };
        let key = wanted.key.whole();
        let lacks = [("key", key.is_empty()), ("path", path_list(&wanted.paths).is_empty())];
        if let Some((input, _)) = lacks.into_iter().find(|(_, lacks)| *lacks) {
            let message = format!("the input `{input}` is required");
            // A save never fails a job, and its key is empty when the restore step did not run.
            return if *self == Self::Save {
                step.warn(&message).map(|()| None)
            } else {
                Err(StepError::Failed(message))
            };
        }
        if *self == Self::Save {
            return step.save_cache(&wanted).map(|()| None);
        }

        let matched = step.restore_cache(&wanted, step.flag("lookup-only", false)?)?;
        step.set_output("cache-primary-key", &key)?;
        match &matched {
            Some(matched) => {
                step.set_output("cache-matched-key", matched)?;
                step.set_output("cache-hit", &(*matched == key).to_string())?;
            }
            None if step.flag("fail-on-cache-miss", false)? => {
                return Err(StepError::failed(format!(
                    "`fail-on-cache-miss` is set, and `{key}` has no entry"
                )));
            }
            None => {}
        }
        Ok((*self == Self::Both).then(|| saving(wanted, matched == Some(key))))
    }
}

pub fn restore_keys(step: &ActionStep) -> Vec<String> {
    step.input("restore-keys")
        .lines()
        .map(str::trim)
        .filter(|key| !key.is_empty())
        .map(String::from)
        .collect()
}

pub fn saving(wanted: Wanted, was_hit: bool) -> Post {
    let run = move |step: &mut ActionStep| match was_hit {
        true => step.print("Cache not saved: its key was a hit"),
        false => step.save_cache(&wanted),
    };
    Post { only_after_success: true, run: Box::new(run) }
}

/// A package manager's folders, under a key that ends with the hash of a project's files.
pub struct ToolCache {
    /// With `falls_back`, this is the restore key.
    pub prefix: Keyed,
    pub falls_back: bool,
    pub hash: String,
    pub paths: String,
}

impl ToolCache {
    pub fn wanted(self) -> Wanted {
        let restore_keys = Vec::from_iter(self.falls_back.then(|| self.prefix.whole()));
        Wanted { key: self.prefix.value("the dependency files", &self.hash), restore_keys, paths: self.paths }
    }

    /// Restores, sets `cache-hit`, and returns the step that saves.
    pub fn restore(self, step: &mut ActionStep) -> StepResult<Post> {
        let wanted = self.wanted();
        let is_hit = step.restore_cache(&wanted, false)? == Some(wanted.key.whole());
        step.set_output("cache-hit", &is_hit.to_string())?;
        Ok(saving(wanted, is_hit))
    }
}

/// The start of a tool's key. What it caches may have been compiled on this base.
pub fn key_for(step: &ActionStep, tool: &str) -> Keyed {
    let base = step.request().base().to_string().replace(':', "");
    Keyed::default().text(tool).text("-").value("the base", &base).text("-")
}

/// The hash of `cache-dependency-path`, else of the first of `usual` that matches. None at all is a failure.
pub fn dependency_hash(step: &ActionStep, usual: &[&str]) -> StepResult<String> {
    let given = [step.input("cache-dependency-path")];
    let patterns = if given == [""] { usual } else { &given };
    let found = patterns
        .iter()
        .map(|pattern| step.hash_files(pattern))
        .find(|hash| !hash.as_ref().is_ok_and(String::is_empty));
    found.unwrap_or_else(|| {
        let advice = "check the project out first, or set `cache-dependency-path`";
        Err(StepError::failed(format!(
            "`cache` needs a file that matches {}: {advice}",
            patterns.join(" or ")
        )))
    })
}

/// The folder that a variable names, else `name` in the user's cache folder.
pub fn folder(step: &ActionStep, variable: &str, name: &str) -> String {
    let usual = || format!("{}/{name}", step.variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into()));
    step.variable(variable).unwrap_or_else(usual)
}
