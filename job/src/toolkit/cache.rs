//! Both protocols of the cache.

use std::collections::HashMap;

use repro_builtins::{CacheKey, CacheQuery};
use repro_cache::{CacheRequest, Content};
use repro_core::{StepError, StepResult};
use repro_model::Found;
use repro_recorder::{LocalRequest, LocalResponse};
use serde_json::json;

use super::blobs::{BlobKind, address};
use super::{Fields, Service, ok, refusal, tarball, unknown};
use crate::cache_entry::check_keys;
use crate::caches::{READ, WRITE_ONLY};

impl Service<'_, '_> {
    pub(super) fn cache_v1(&mut self, path: &[&str], call: &LocalRequest) -> StepResult<LocalResponse> {
        let query: HashMap<_, _> = call.url().query_pairs().collect();
        let given = |name: &str| query.get(name).map_or("", AsRef::as_ref);
        Ok(match (call.method(), path) {
            ("GET", ["cache"]) => match self
                .find_archive(given("keys").split(',').map(String::from).collect(), given("version"))?
            {
                Some((key, url)) => {
                    ok(json!({"cacheKey": key, "cacheVersion": given("version"), "archiveLocation": url}))
                }
                None => LocalResponse::Empty(204),
            },
            // A client asks this only to explain a miss, which the log does already.
            ("GET", ["caches"]) => ok(json!({"totalCount": 0, "artifactCaches": []})),
            ("POST", ["caches"]) => match self.reserve(call)? {
                Some(number) => LocalResponse::Json(201, json!({"cacheId": number})),
                None => refusal(409, "already_exists", "the entry exists, or this job may not save it"),
            },
            ("PATCH", ["caches", number]) => {
                let start = call
                    .header("content-range")
                    .strip_prefix("bytes ")
                    .and_then(|range| range.split('-').next()?.parse().ok());
                let start = start
                    .ok_or_else(|| StepError::failed("a part of a cache upload has no Content-Range"))?;
                self.blobs.get(number)?.write_at(start, &call.body).map(|()| LocalResponse::Empty(204))?
            }
            ("POST", ["caches", number]) => {
                self.commit(number, &Fields::of(call)?.text("size")).map(|()| LocalResponse::Empty(204))?
            }
            _ => unknown(call.url().path()),
        })
    }

    pub(super) fn cache_v2(&mut self, method: &str, call: &LocalRequest) -> StepResult<LocalResponse> {
        if method == "CreateCacheEntry" {
            let reserved =
                self.reserve(call)?.map(|number| json!({"ok": true, "signed_upload_url": address(number)}));
            return Ok(ok(reserved.unwrap_or(json!({"ok": false}))));
        }
        let fields = Fields::of(call)?;
        let key = fields.text("key");
        let version = fields.text("version");
        Ok(match method {
            "GetCacheEntryDownloadURL" => {
                let others = fields.get("restore_keys").as_array().into_iter().flatten();
                let others = others.filter_map(|key| key.as_str().map(String::from));
                match self.find_archive([key].into_iter().chain(others).collect(), &version)? {
                    Some((key, url)) => {
                        ok(json!({"ok": true, "matched_key": key, "signed_download_url": url}))
                    }
                    None => ok(json!({"ok": false})),
                }
            }
            "FinalizeCacheEntryUpload" => {
                let number = self.blobs.latest(|kind| {
                    matches!(kind, BlobKind::NewEntry { key: own, version: of_own, .. } if *own == key && *of_own == version)
                });
                self.commit(&number, &fields.text("size_bytes"))?;
                ok(json!({"ok": true, "entry_id": number}))
            }
            _ => unknown(method),
        })
    }

    /// A client never names its paths. Its `version` is a digest of them, and stands for them here.
    fn archive_request(&mut self, mut keys: Vec<String>, version: &str) -> StepResult<CacheRequest> {
        let key = keys.remove(0);
        check_keys(&key, &keys)?;
        let query = CacheQuery {
            key: CacheKey::default().text(&key),
            restore_keys: keys,
            paths: format!("@actions/cache {version}"),
        };
        Ok(self.caches.request(&query, &self.step))
    }

    /// Returns the entry's key, and its address.
    fn find_archive(&mut self, keys: Vec<String>, version: &str) -> StepResult<Option<(String, String)>> {
        let request = self.archive_request(keys.clone(), version)?;
        let search = |Self { job, caches, step, .. }: &mut Self| {
            // An entry would take the place of newer kept files.
            if job.is_continued() || !caches.mode_allows(READ, step)? {
                return Ok(Vec::new());
            }
            let Some(restored) = job.inputs.find_cache(&request, &step.limits)? else {
                return Ok(Vec::new());
            };
            step.print(&restored.describe())?;
            caches.note_restored(restored.entry.as_ref(), step);
            Ok(Vec::from_iter(restored.entry.map(|entry| Found { id: 0, name: entry.key, tree: entry.tree })))
        };
        let Some(Found { name, tree, .. }) = self.recall(&json!(["cache", version, keys]), search)?.pop()
        else {
            return Ok(None);
        };
        // A stored key has its secrets disguised, and the action must still find it equal to its own.
        let key = if name == request.key { keys[0].clone() } else { name };
        Ok(Some((key, address(self.blobs.add(BlobKind::Entry(tree), self.job.lease)?))))
    }

    /// Returns the number of the upload, unless the entry is not wanted.
    fn reserve(&mut self, call: &LocalRequest) -> StepResult<Option<usize>> {
        let fields = Fields::of(call)?;
        let key = fields.text("key");
        let version = fields.text("version");
        let request = self.archive_request(vec![key.clone()], &version)?;
        let lease = self.job.lease;
        // A job that saves nothing lets the action believe that it does, so that the action goes its usual way.
        if self.job.outputs.caches
            && (lease.store().entry_of(&request)?.is_some()
                || !self.caches.mode_allows(WRITE_ONLY, &mut self.step)?)
        {
            return Ok(None);
        }
        let is_tarball = call.header("user-agent").contains("actions/cache");
        self.blobs.add(BlobKind::NewEntry { key, version, is_tarball }, lease).map(Some)
    }

    fn commit(&mut self, number: &str, size: &str) -> StepResult {
        let blob = self.blobs.get(number)?;
        let BlobKind::NewEntry { key, version, is_tarball } = blob.kind.clone() else {
            return Err(StepError::failed("an action ended a cache upload that it had not begun"));
        };
        let file = blob.take(size)?;
        let request = self.archive_request(vec![key], &version)?;
        if !self.caches.may_save(&mut self.step)? {
            return Ok(());
        }
        if self.step.log.masker.screen().may_be_within(tarball::unpacked(&file)?, &self.step.limits) {
            return Err(StepError::failed(format!(
                "the cache `{}` is not saved, because it holds a secret, or an archive that cannot be searched for one",
                request.key
            )));
        }
        let lease = self.job.lease;
        let batch = lease.packing_batch()?;
        let tree = tarball::split(&batch, &file, is_tarball)?;
        let digest = batch.add_tree(&tree)?;
        let new = repro_cache::size(batch.new_bytes()?);
        batch.commit(Content::Tree(digest))?;
        lease.add_entry(&request, digest, tree.totals())?;
        self.caches.note_saved(&request, &mut self.step)?;
        self.step.print(&format!("Cache saved as `{}` ({}): {new} new", request.key, tree.totals()))
    }
}
