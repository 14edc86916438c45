//! The routes that find a cache entry, and that explain a miss.

use axum::Json;
use axum::body::Body;
use jiff::Timestamp;
use repro_cache::remote::wire::{Access, MAX_MISS_BYTES, MissReport, NearSearch, Search, SharedEntry};
use repro_cache::{Cause, check_keys};
use serde_json::{Value, json};

use super::bodies::{Spool, large_json};
use super::{Caller, MAX_REFS, check_count, require};
use crate::facts::{Miss, Tally};
use crate::project::Namespace;
use crate::{Error, Result};

/// The most bytes of paths with which a miss is listed.
const MAX_PATHS_BYTES: usize = 4096;

fn check(search: &Search) -> Result<()> {
    check_keys(&search.key, &search.restore_keys).map_err(Error::Invalid)?;
    check_count(search.refs.len(), MAX_REFS, "refs")
}

pub async fn look_up(caller: Caller, body: Body) -> Result<Json<Option<SharedEntry>>> {
    let search: Search = caller.small_json(Access::Read, body).await?;
    check(&search)?;
    let find = move |Caller { server, token, project }| {
        let Search { refs, key, restore_keys, paths } = search;
        // As on GitHub, the exact key wins, then the key as a prefix, then each restore key as a prefix.
        let search_in = |namespace| {
            let by_prefix =
                [&key].into_iter().chain(&restore_keys).map(|prefix| project.newest(namespace, prefix));
            std::iter::once(project.winner(namespace, &key)).chain(by_prefix).find_map(Result::transpose)
        };
        let scopes = refs.iter().flat_map(|git_ref| token.scopes_of(git_ref));
        let found =
            scopes.map(|scope| Namespace::of_entries(&scope, &paths)).find_map(search_in).transpose()?;
        let id = found.as_ref().map(|(id, _)| *id);
        let entry = found.and_then(|(id, root)| root.into_shared_entry(id));
        if let Some(entry) = &entry {
            project.count(Tally { hits: 1, restored: entry.totals.bytes, ..Tally::default() }, id);
            server.http.metrics.hits.inc();
        } else {
            project.count(Tally { misses: 1, ..Tally::default() }, id);
            server.http.metrics.misses.inc();
        }
        let matched = entry.as_ref().map(|entry| entry.key.clone());
        let size: usize = paths.iter().chain(refs.first()).map(|text| text.len() + 1).sum();
        if let Some(git_ref) = refs.first().filter(|_| is_miss(&key, &matched) && size <= MAX_PATHS_BYTES) {
            let scope = token.scope_of_misses(git_ref);
            project.count_miss(Miss {
                scope,
                key,
                paths,
                at: Timestamp::now(),
                matched,
                lookups: 1,
                causes: None,
            });
        }
        Ok(Json(entry))
    };
    caller.synced(find).await
}

/// A key whose entries end with the time of their save is always found as a prefix, which is no miss.
fn is_miss(key: &str, matched: &Option<String>) -> bool {
    matched.as_ref().is_none_or(|matched| matched != key && !(key.ends_with('-') && matched.starts_with(key)))
}

pub async fn near(caller: Caller, body: Body) -> Result<Body> {
    let question: NearSearch = caller.small_json(Access::Read, body).await?;
    check(&question.search)?;
    let answer = move |Caller { token, project, .. }| {
        project.sync()?;
        large_json(&project.near_misses(&token, &question)?)
    };
    caller.heavy(answer).await
}

pub async fn add_miss(caller: Caller, body: Body) -> Result<Json<Value>> {
    require(&caller.token, Access::Write)?;
    let MissReport { git_ref, key, paths, matched, causes } =
        Spool::receive(body, MAX_MISS_BYTES).await?.json()?;
    check_keys(&key, &[]).map_err(Error::Invalid)?;
    serde_json::from_value::<Vec<Cause>>(causes.clone()).map_err(Error::invalid)?;
    let scope = caller.token.scope_of_misses(&git_ref);
    let add = move |caller: Caller| {
        if is_miss(&key, &matched) {
            let causes = Some(causes.to_string());
            caller.project.report_miss(Miss {
                scope,
                key,
                paths,
                at: Timestamp::now(),
                matched,
                lookups: 0,
                causes,
            })?;
        }
        Ok(Json(json!({})))
    };
    caller.synced(add).await
}
