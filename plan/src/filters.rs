//! Whether an event's branch, tag and path filters would have started a workflow.

use fancy_regex::Regex;
use repro_git::Revision;
use repro_workflow::{Diagnostic, Filter};

use crate::trigger::NO_COMMIT;
use crate::{Plan, PlannedWorkflow, Trigger};

/// Returns a warning that points at the filter which rules the event out, if one does.
pub fn why_not_started(plan: &Plan, workflow: &PlannedWorkflow) -> Option<Diagnostic> {
    let trigger = &workflow.trigger;
    let filters = &workflow.model().trigger(&trigger.name)?.filters;
    let of = |kind: &str| filters.iter().find(|filter| filter.key.value.starts_with(kind));
    let warning = |filter: &Filter, cause: String| {
        Some(Diagnostic::warning(filter.key.span, format!("GitHub would not start this workflow: {cause}")))
    };
    let base = Some(trigger.pull_request("base/ref")).filter(|base| !base.is_empty());
    let short = repro_git::short_ref(&trigger.git_ref);
    let is_tag = base.is_none() && trigger.git_ref.starts_with("refs/tags/");
    let own = if is_tag { "tags" } else { "branches" };
    let other = if is_tag { "branches" } else { "tags" };
    match (of(own), of(other), base.unwrap_or(short)) {
        (Some(filter), _, name) if !passes(filter, name) => {
            return warning(filter, format!("`{name}` is not among its {own}"));
        }
        (None, Some(filter), _) => return warning(filter, format!("it starts only on {other}")),
        _ => {}
    }
    let filter = of("paths").filter(|_| !is_tag)?;
    let changed = changed_paths(&plan.revision, trigger)?;
    if changed.iter().any(|path| passes(filter, path)) {
        return None;
    }
    warning(filter, "none of its paths has changed".into())
}

/// Lists the paths that the event changes, or returns `None` if the repository cannot tell. A push is compared with
/// the branch's old tip. A pull request or a new branch is compared with the commit that it forked from.
fn changed_paths(revision: &Revision, trigger: &Trigger) -> Option<Vec<String>> {
    let repository = revision.repository.as_ref()?;
    let fork_from = |other: &str| repository.merge_base(other, &revision.head).ok()?;
    let since = match (trigger.pull_request("base/sha"), trigger.payload["before"].as_str()) {
        ("", Some(NO_COMMIT)) => {
            fork_from(&revision.remote.as_ref()?.branches.get(&revision.default_ref())?.commit)?
        }
        ("", before) => before?.into(),
        (base, _) => fork_from(base)?,
    };
    let files =
        repository.changes(&since, &revision.head).ok()?.into_iter().filter(|change| !change.is_folder());
    Some(files.map(|change| change.path.to_string_lossy().into()).collect())
}

/// Whether the filter lets `name` through. The last pattern that matches decides.
fn passes(filter: &Filter, name: &str) -> bool {
    let last = filter.patterns.iter().rfind(|pattern| matches(pattern.trim_start_matches('!'), name));
    last.is_some_and(|pattern| !pattern.starts_with('!')) != filter.key.value.ends_with("-ignore")
}

/// Matches one of GitHub's filter patterns, in which `?` and `+` apply to the character before them, as in a regex.
fn matches(mut pattern: &str, name: &str) -> bool {
    let mut expression = String::from("^");
    while let Some(first) = pattern.chars().next() {
        let wild = [("**/", "(?:.*/)?"), ("**", ".*"), ("*", "[^/]*")]
            .into_iter()
            .find(|(sign, _)| pattern.starts_with(sign));
        let (length, text) = match (wild, first, pattern[first.len_utf8()..].chars().next()) {
            (Some((sign, text)), ..) => (sign.len(), text.into()),
            (_, '?' | '+' | '[' | ']' | '-', _) => (1, first.to_string()),
            (_, '\\', Some(escaped)) => {
                (1 + escaped.len_utf8(), fancy_regex::escape(&escaped.to_string()).into())
            }
            _ => (first.len_utf8(), fancy_regex::escape(&first.to_string()).into()),
        };
        expression += &text;
        pattern = &pattern[length..];
    }
    Regex::new(&(expression + "$")).and_then(|regex| regex.is_match(name)).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_follow_githubs_rules() {
        for (pattern, name, other) in [
            ("feature/*", "feature/a", "feature/a/b"),
            ("**.js", "src/a.js", "src/ajs"),
            ("**/docs/**", "docs/a/b", "mydocs/a"),
            ("*.jsx?", "a.js", "a.jsxx"),
            ("v[1-2].[0-9]+", "v2.10", "v3.1"),
            (r"c\+\+", "c++", "cc"),
        ] {
            assert!(super::matches(pattern, name) && !super::matches(pattern, other), "{pattern}");
        }
    }
}
