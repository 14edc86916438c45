//! Whose cache entries a job may read, and who may read those that it saves.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use jiff::civil::Date;
use serde_json::Value as Json;

#[derive(Clone, Default)]
pub struct CachePolicy {
    /// The nearest `cache-mode`: the job's, its workflow's, or a caller's.
    pub mode: Option<String>,
    /// The refs whose stored steps and layers the job may read, in order. It saves under the first.
    pub scopes: Vec<String>,
    /// The refs whose `actions/cache` entries the job may read, in order. It saves under the first.
    pub entry_scopes: Vec<String>,
    /// The job is not what CI would run for its commit, so what it saves never leaves this machine.
    pub is_private: bool,
}

/// The refs whose entries a run on `own` may read, in order.
pub fn cache_scopes(own: &str, base_branch: &str, default_branch: &str) -> Vec<String> {
    let branches = [base_branch, default_branch].into_iter().filter(|name| !name.is_empty());
    let all: IndexSet<String> =
        [own.to_owned()].into_iter().chain(branches.map(|name| format!("refs/heads/{name}"))).collect();
    all.into_iter().collect()
}

impl CachePolicy {
    /// The policy of a job at this event, with these values of `--skip` and `--as-of`.
    pub fn new(git_ref: &str, payload: &Json, skip: &[String], as_of: Option<Date>) -> Self {
        let text = |pointer| payload.pointer(pointer).and_then(Json::as_str).unwrap_or_default();
        let scopes =
            cache_scopes(git_ref, text("/pull_request/base/ref"), text("/repository/default_branch"));
        // With either option, the cached folders get other content under the same key. Such entries have a scope of
        // their own, so that only runs with the same options find them.
        let skipped: BTreeSet<_> = skip.iter().map(|step| format!(" --skip {step}")).collect();
        let options: String = skipped.into_iter().chain(as_of.map(|day| format!(" --as-of {day}"))).collect();
        let own = (!options.is_empty()).then(|| format!("{git_ref} with{options}"));
        // Today's entries would bring today's packages into a run of another day.
        let usual = scopes.iter().filter(|_| as_of.is_none()).cloned();
        Self {
            mode: None,
            is_private: own.is_some(),
            entry_scopes: own.into_iter().chain(usual).collect(),
            scopes,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unusual_options_get_a_scope_of_their_own() {
        let payload =
            json!({"pull_request": {"base": {"ref": "next"}}, "repository": {"default_branch": "main"}});
        let policy = |skip: &[String], as_of| CachePolicy::new("refs/pull/1/merge", &payload, skip, as_of);
        let usual = ["refs/pull/1/merge", "refs/heads/next", "refs/heads/main"];
        assert_eq!(policy(&[], None).entry_scopes, usual);
        assert!(!policy(&[], None).is_private);

        let skipping = policy(&["b".into(), "a".into()], None);
        assert_eq!(skipping.entry_scopes[..2], ["refs/pull/1/merge with --skip a --skip b", usual[0]]);
        let dated = policy(&[], "2020-12-22".parse().ok());
        assert_eq!(dated.entry_scopes, ["refs/pull/1/merge with --as-of 2020-12-22"]);
        assert!(skipping.is_private && dated.is_private && dated.scopes == usual);
    }
}
