//! Both protocols of the cache.

use std::collections::HashMap;

use repro_cache::{CacheRequest, Content};
use repro_model::Found;
use repro_recorder::{LocalAnswer, LocalCall};
use serde_json::json;

use super::blobs::{Holds, address};
use super::{Fields, ok, refusal, tarball, unknown};
use crate::caching::{Restored, check_keys};
use crate::job::{ActionStep, Keyed, StepError, StepResult, Wanted};

impl ActionStep<'_, '_> {
    pub(super) fn cache_v1(&mut self, path: &[&str], call: &LocalCall) -> StepResult<LocalAnswer> {
        let query: HashMap<_, _> = call.url().query_pairs().collect();
        let given = |name: &str| query.get(name).map_or("", AsRef::as_ref);
        Ok(match (call.method(), path) {
            ("GET", ["cache"]) => match self
                .find_archive(given("keys").split(',').map(String::from).collect(), given("version"))?
            {
                Some((key, url)) => {
                    ok(json!({"cacheKey": key, "cacheVersion": given("version"), "archiveLocation": url}))
                }
                None => LocalAnswer::Empty(204),
            },
            // A client asks this only to explain a miss, which the log does already.
            ("GET", ["caches"]) => ok(json!({"totalCount": 0, "artifactCaches": []})),
            ("POST", ["caches"]) => match self.reserve(call)? {
                Some(number) => LocalAnswer::Json(201, json!({"cacheId": number})),
                None => refusal(409, "already_exists", "the entry exists, or this job may not save it"),
            },
            ("PATCH", ["caches", number]) => {
                let start = call
                    .header("content-range")
                    .strip_prefix("bytes ")
                    .and_then(|range| range.split('-').next()?.parse().ok());
                let start = start
                    .ok_or_else(|| StepError::failed("a part of a cache upload has no Content-Range"))?;
                self.blob(number)?.write_at(start, &call.body).map(|()| LocalAnswer::Empty(204))?
            }
            ("POST", ["caches", number]) => {
                self.commit(number, &Fields::of(call)?.text("size")).map(|()| LocalAnswer::Empty(204))?
            }
            _ => unknown(call.url().path()),
        })
    }

    pub(super) fn cache_v2(&mut self, method: &str, call: &LocalCall) -> StepResult<LocalAnswer> {
        if method == "CreateCacheEntry" {
            let reserved =
                self.reserve(call)?.map(|number| json!({"ok": true, "signed_upload_url": address(number)}));
            return Ok(ok(reserved.unwrap_or(json!({"ok": false}))));
        }
        let fields = Fields::of(call)?;
        let named = (fields.text("key"), fields.text("version"));
        Ok(match method {
            "GetCacheEntryDownloadURL" => {
                let others = fields
                    .get("restore_keys")
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|key| key.as_str().map(String::from));
                let found = self.find_archive([named.0].into_iter().chain(others).collect(), &named.1)?;
                ok(found.map_or(
                    json!({"ok": false}),
                    |(key, url)| json!({"ok": true, "matched_key": key, "signed_download_url": url}),
                ))
            }
            "FinalizeCacheEntryUpload" => {
                let number = self.upload(|holds| matches!(holds, Holds::NewEntry { key, version, .. } if (key, version) == (&named.0, &named.1)));
                self.commit(&number, &fields.text("size_bytes"))?;
                ok(json!({"ok": true, "entry_id": number}))
            }
            _ => unknown(method),
        })
    }

    /// The client's version, a digest of its paths, stands for them.
    fn archive_request(&mut self, mut keys: Vec<String>, version: &str) -> StepResult<CacheRequest> {
        let key = keys.drain(..1).collect::<String>();
        check_keys(&key, &keys)?;
        Ok(self.cache_request(&Wanted {
            key: Keyed::default().text(&key),
            restore_keys: keys,
            paths: format!("@actions/cache {version}"),
        }))
    }

    /// Returns the entry's key, and its address.
    fn find_archive(&mut self, keys: Vec<String>, version: &str) -> StepResult<Option<(String, String)>> {
        let (own, request) = (keys[0].clone(), self.archive_request(keys.clone(), version)?);
        let look = |step: &mut Self| {
            if !step.may_use_cache("read")? {
                return Ok(Vec::new());
            }
            let entry = step.lease().find_entry(&request, false, &step.limits)?;
            let restored =
                Restored { lookup: step.lease().store().note_lookup(&request, entry.as_ref())?, entry };
            step.print(&restored.describe())?;
            step.note_restored(restored.entry.as_ref());
            Ok(restored
                .entry
                .into_iter()
                .map(|entry| Found { id: 0, name: entry.key, tree: entry.tree })
                .collect())
        };
        let Some(Found { name, tree, .. }) = self.recall(&json!(["cache", version, keys]), look)?.pop()
        else {
            return Ok(None);
        };
        Ok(Some((if name == request.key { own } else { name }, address(self.new_blob(Holds::Entry(tree))?))))
    }

    fn reserve(&mut self, call: &LocalCall) -> StepResult<Option<usize>> {
        let fields = Fields::of(call)?;
        let (key, version) = (fields.text("key"), fields.text("version"));
        let request = self.archive_request(vec![key.clone()], &version)?;
        // A run that saves nothing lets the action believe that it does, so that it goes on as it did.
        if self.saves()
            && (self.lease().store().entry_of(&request)?.is_some() || !self.may_use_cache("write-only")?)
        {
            return Ok(None);
        }
        self.new_blob(Holds::NewEntry {
            key,
            version,
            is_tarball: call.header("user-agent").contains("actions/cache"),
        })
        .map(Some)
    }

    fn commit(&mut self, number: &str, size: &str) -> StepResult {
        let blob = self.blob(number)?;
        let Holds::NewEntry { key, version, is_tarball } = blob.holds.clone() else {
            return Err(StepError::failed("an action ended a cache upload that it had not begun"));
        };
        let (file, request, lease) =
            (blob.take(size)?, self.archive_request(vec![key], &version)?, self.lease());
        if !self.may_save_cache()? {
            return Ok(());
        }
        if self.screen().may_be_within(tarball::unpacked(&file)?, &self.limits) {
            return Err(StepError::failed(format!(
                "the cache `{}` is not saved, because it holds a secret, or an archive that cannot be searched for one",
                request.key
            )));
        }
        let batch = lease.batch()?;
        let tree = tarball::split(&batch, &file, is_tarball)?;
        let (digest, new) = (batch.add_tree(&tree)?, repro_cache::size(batch.new_bytes()));
        batch.commit(Content::Tree(digest))?;
        lease.add_entry(&request, digest, tree.totals())?;
        self.note_saved(&request)?;
        self.print(&format!("Cache saved as `{}` ({}): {new} new", request.key, tree.totals()))
    }
}
