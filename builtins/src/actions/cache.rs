//! `actions/cache`, with its `restore` and `save`, and the same work for other actions' `cache` inputs.

use repro_core::{StepError, StepResult};

use crate::{Action, ActionContext, CacheKey, CacheQuery, Post, Role, path_list};

#[derive(PartialEq)]
pub enum Cache {
    Both,
    Restore,
    Save,
}

impl Action for Cache {
    fn inputs(&self) -> &'static [&'static str] {
        // The last two inputs concern archives, which repro does not make.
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

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let query = CacheQuery {
            key: step.key(),
            restore_keys: restore_keys(step),
            paths: step.input("path").into(),
        };
        let key = query.key.whole();
        let required = [("key", key.is_empty()), ("path", path_list(&query.paths).is_empty())];
        if let Some((input, _)) = required.into_iter().find(|(_, is_missing)| *is_missing) {
            let message = format!("the input `{input}` is required");
            // A save never fails a job, and its key is empty when the restore step did not run.
            if *self == Self::Save {
                step.warn(&message)?;
                return Ok(None);
            }
            return Err(StepError::Failed(message));
        }
        if *self == Self::Save {
            step.job.save_cache(&query)?;
            return Ok(None);
        }

        let matched = step.job.restore_cache(&query, step.flag("lookup-only", false)?)?;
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
        Ok((*self == Self::Both).then(|| save_at_end(query, matched == Some(key))))
    }
}

pub fn restore_keys(step: &ActionContext) -> Vec<String> {
    step.input_lines("restore-keys").map(String::from).collect()
}

/// Returns the post step that saves the cache, unless its exact key was restored.
pub fn save_at_end(query: CacheQuery, was_hit: bool) -> Post {
    let run = move |step: &mut ActionContext| match was_hit {
        true => step.print("Cache not saved: its key was a hit"),
        false => step.job.save_cache(&query),
    };
    Post { only_after_success: true, run: Box::new(run) }
}

/// A package manager's folders, under a key that ends with the hash of a project's files.
pub struct ToolCache {
    /// The start of the key.
    pub prefix: CacheKey,
    /// Whether `prefix` also serves as a restore key.
    pub falls_back: bool,
    pub hash: String,
    pub paths: String,
}

impl ToolCache {
    pub fn into_query(self) -> CacheQuery {
        let restore_keys = Vec::from_iter(self.falls_back.then(|| self.prefix.whole()));
        CacheQuery {
            key: self.prefix.value("the dependency files", &self.hash),
            restore_keys,
            paths: self.paths,
        }
    }

    /// Restores the cache, sets `cache-hit`, and returns the post step that saves it.
    pub fn restore(self, step: &mut ActionContext) -> StepResult<Post> {
        let query = self.into_query();
        let is_hit = step.job.restore_cache(&query, false)? == Some(query.key.whole());
        step.set_output("cache-hit", &is_hit.to_string())?;
        Ok(save_at_end(query, is_hit))
    }
}

/// Starts the key of a tool's cache. The key names the base, because cached packages may have been compiled on it.
pub fn key_for(step: &ActionContext, tool: &str) -> CacheKey {
    let base = step.settings.base.to_string().replace(':', "");
    CacheKey::default().text(tool).text("-").value("the base", &base).text("-")
}

/// Hashes the files of `cache-dependency-path`, or else of the first pattern in `usual` that matches. Fails if no file
/// matches.
pub fn dependency_hash(step: &ActionContext, usual: &[&str]) -> StepResult<String> {
    let given = [step.input("cache-dependency-path")];
    let patterns = if given == [""] { usual } else { &given };
    let found = patterns
        .iter()
        .map(|pattern| step.job.hash_files(pattern))
        .find(|hash| !hash.as_ref().is_ok_and(String::is_empty));
    found.unwrap_or_else(|| {
        let advice = "check the project out first, or set `cache-dependency-path`";
        Err(StepError::failed(format!(
            "`cache` needs a file that matches {}: {advice}",
            patterns.join(" or ")
        )))
    })
}

/// Returns the folder that the variable names, or else `name` in the user's cache folder.
pub fn folder(step: &ActionContext, variable: &str, name: &str) -> String {
    let usual = || format!("{}/{name}", step.job.variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into()));
    step.job.variable(variable).unwrap_or_else(usual)
}
