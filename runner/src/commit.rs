//! Describes the commit that a run is filed under.

use jiff::Timestamp;
use repro_core::Result;
use repro_git::Revision;
use repro_model::CommitSummary;
use repro_plan::JobSpec;
use serde_json::Value;

/// Returns `None` for a project that has no repository.
pub fn summary(revision: &Revision, spec: &JobSpec) -> Result<Option<CommitSummary>> {
    let Some(repository) = revision.repository.as_ref().filter(|_| !spec.sha.is_empty()) else {
        return Ok(None);
    };
    // Only pages need these, so a repository that lacks some of its history must not fail the run.
    let (author, mut ancestors) =
        repository.author_and_ancestors(&spec.sha, CommitSummary::MAX_ANCESTORS).unwrap_or_default();
    // CI's clone has one commit. Where a push brought several, only the event says what came before them.
    if ancestors.len() == 1 {
        ancestors.extend(previous_tip(&spec.payload, &spec.sha).filter(|tip| *tip != ancestors[0]));
    }
    let masker = spec.masker()?;
    Ok(Some(CommitSummary {
        subject: CommitSummary::first_line(&masker.mask(subject(&spec.payload, &revision.message))),
        author: CommitSummary::first_line(&masker.mask(&author)),
        time: Timestamp::from_second(revision.commit_time).unwrap_or_default(),
        ancestors,
        base_refs: spec.cache.scopes.iter().skip(1).cloned().collect(),
    }))
}

/// Returns where the branch stood before the push of `sha`, unless that push created or rewrote it.
fn previous_tip(payload: &Value, sha: &str) -> Option<String> {
    let before = payload["before"].as_str().filter(|before| before.bytes().any(|digit| digit != b'0'))?;
    (payload["after"] == sha && payload["forced"] == false).then(|| before.into())
}

/// GitHub's merge commit of a pull request has only two hashes for a message, so the title stands in for it.
fn subject<'a>(payload: &'a Value, message: &'a str) -> &'a str {
    let request = &payload["pull_request"];
    let is_merge = request["head"]["sha"]
        .as_str()
        .is_some_and(|head| message.starts_with(&format!("Merge {head} into")));
    request["title"].as_str().filter(|_| is_merge).unwrap_or(message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_plain_push_of_this_commit_names_an_ancestor() {
        let tip = |before: &str, after: &str, forced: bool| {
            previous_tip(&json!({"before": before, "after": after, "forced": forced}), "bb")
        };
        assert_eq!(tip("aa", "bb", false), Some("aa".into()));
        assert_eq!(
            [tip("aa", "bb", true), tip("00", "bb", false), tip("aa", "cc", false)],
            [None, None, None]
        );
    }

    #[test]
    fn a_pull_requests_title_replaces_only_the_message_of_its_merge() {
        let payload = json!({"pull_request": {"title": "Mend it", "head": {"sha": "aa"}}});
        assert_eq!(subject(&payload, "Merge aa into bb"), "Mend it");
        assert_eq!(subject(&payload, "Merge two lists"), "Merge two lists");
    }
}
