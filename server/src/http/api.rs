//! The routes of `docs/api.md`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::routing::{delete, get, post};
use axum::{Extension, Json};
use repro_cache::remote::wire::{
    self, Access, Committed, Digests, MAX_BODY_BYTES, NewEntry, NewRun, NewTree, RunSearch, Search, Session,
    SharedEntry, SharedRun, project_key,
};
use repro_cache::{Totals, check_keys};
use repro_model::{Digest, RunRecord};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bodies::{PIECE, Spool, spooled};
use super::{Caller, Routes, blocking, require};
use crate::collect::Collected;
use crate::facts::{Fact, Id, Kind, Root, Run, Scope, Tally};
use crate::project::{Namespace, SEARCHED_RUNS};
use crate::{Error, Result, Server, Token};

const MAX_REFS: usize = 8;
const MAX_TREES: usize = 1000;

pub fn routes() -> Routes {
    let of_project = Routes::new()
        .route("/missing", post(missing))
        .route("/chunks", post(add_chunks))
        .route("/objects", post(add_object))
        .route("/layouts", post(layouts))
        .route("/fetch", post(fetch))
        .route("/trees", post(add_tree))
        .route("/entries", get(entries).post(add_entry).delete(remove_entries))
        .route("/lookup", post(look_up))
        .route("/runs", get(runs).post(add_run))
        .route("/runs/{id}", delete(remove_run));
    Routes::new()
        .route("/session", get(session))
        .route("/collect", post(collect))
        .nest("/projects/{key}", of_project)
}

#[derive(Deserialize)]
struct SessionQuery {
    project: Option<String>,
}

async fn session(
    Extension(token): Extension<Arc<Token>>,
    Query(query): Query<SessionQuery>,
) -> Result<Json<Session>> {
    let project =
        token.project.clone().or(query.project).ok_or_else(|| Error::invalid("name a `project`"))?;
    Ok(Json(Session { key: project_key(&project), project, scope: token.scope }))
}

async fn collect(
    State(server): State<Arc<Server>>,
    Extension(token): Extension<Arc<Token>>,
) -> Result<Json<Collected>> {
    require(&token, Access::Admin)?;
    if token.project.is_some() {
        return Err(Error::Forbidden("collection needs a token for every project".into()));
    }
    blocking(move || server.collect(true)).await.map(Json)
}

/// Receives the whole body before waiting for a turn at `work`, so that a slow client holds up no other.
async fn with_body<T: Send + 'static>(
    caller: Caller,
    access: Access,
    body: Body,
    work: impl FnOnce(Caller, Spool) -> Result<T> + Send + 'static,
) -> Result<T> {
    require(&caller.token, access)?;
    let spool = Spool::receive(body, MAX_BODY_BYTES).await?;
    caller.heavy(|caller| work(caller, spool)).await
}

fn large_json(answer: &impl Serialize) -> Result<Body> {
    spooled(|out| serde_json::to_writer(out, answer).map_err(|cause| Error::Io(cause.into())))
}

async fn missing(caller: Caller, body: Body) -> Result<Body> {
    with_body(caller, Access::Write, body, |caller, spool| {
        let wanted: Digests = spool.json()?;
        check_count(wanted.trees.len(), MAX_TREES, "trees")?;
        caller.project.sync()?;
        large_json(&Digests { digests: caller.project.survey(&wanted)?.missing, ..Digests::default() })
    })
    .await
}

fn check_count(count: usize, limit: usize, what: &str) -> Result<()> {
    if count > limit {
        Err(Error::TooLarge(format!("a request names at most {limit} {what}")))
    } else {
        Ok(())
    }
}

async fn add_chunks(caller: Caller, body: Body) -> Result<Json<Value>> {
    with_body(caller, Access::Write, body, |Caller { server, project, .. }, spool| {
        if server.stored_bytes.load(Ordering::Relaxed) > server.settings.max_bytes.saturating_mul(2) {
            return Err(Error::Full);
        }
        let pack = spool.bytes()?;
        let size = pack.len() as u64;
        project.add_pack(pack)?;
        server.stored_bytes.fetch_add(size, Ordering::Relaxed);
        server.http.metrics.received.inc_by(size);
        Ok(Json(json!({})))
    })
    .await
}

async fn add_object(caller: Caller, body: Body) -> Result<Json<Value>> {
    with_body(caller, Access::Write, body, |caller, spool| {
        let object: wire::NewObject = spool.json()?;
        check_count(object.chunks.len(), wire::MAX_DIGESTS, "chunks")?;
        caller.project.add_object(object)?;
        Ok(Json(json!({})))
    })
    .await
}

async fn layouts(caller: Caller, body: Body) -> Result<Body> {
    with_body(caller, Access::Read, body, |caller, spool| {
        large_json(&caller.project.layouts(&spool.json::<Digests>()?.digests)?)
    })
    .await
}

async fn fetch(caller: Caller, body: Body) -> Result<Body> {
    with_body(caller, Access::Read, body, |Caller { server, project, .. }, spool| {
        let digests = spool.json::<Digests>()?.digests;
        spooled(|out| {
            let bytes = project.fetch(&digests, out)?;
            server.http.metrics.sent.inc_by(bytes);
            Ok(())
        })
    })
    .await
}

impl Caller {
    /// Adds a root whose content is the first of `trees`, and which keeps all of them in the storage.
    fn commit(
        &self,
        project: String,
        scope: Scope,
        name: String,
        kind: Kind,
        trees: Vec<Digest>,
    ) -> Result<Json<Committed>> {
        if project_key(&project) != self.project.key {
            return Err(Error::invalid("`project` is not the project of this route"));
        }
        check_count(trees.len(), MAX_TREES, "trees")?;
        let root = Root { project, scope, name: name.clone(), tree: trees[0], packs: Vec::new(), kind };
        Ok(Json(Committed { created: self.project.commit(root, trees)?, id: name }))
    }

    /// Checks the token's access, and parses a small JSON body.
    async fn small_json<T: serde::de::DeserializeOwned>(&self, access: Access, body: Body) -> Result<T> {
        require(&self.token, access)?;
        Spool::receive(body, PIECE).await?.json()
    }

    /// Drops these roots. An admin token that is limited to some refs may remove only the roots of those refs.
    fn remove(&self, roots: &[(Id, Root)]) -> Result<()> {
        for (_, root) in roots {
            self.token.scope_for(&root.scope.git_ref)?;
        }
        self.project.append_about(Fact::Dropped, roots.iter().map(|(id, _)| *id).collect())
    }
}

async fn add_tree(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let NewTree { project, tree } = caller.small_json(Access::Write, body).await?;
    caller
        .heavy(move |caller| caller.commit(project, Scope::default(), tree.hex(), Kind::Tree, vec![tree]))
        .await
}

async fn add_entry(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let NewEntry { project, git_ref, key, paths, tree } = caller.small_json(Access::Write, body).await?;
    let scope = caller.token.scope_for(&git_ref)?;
    let kind = Kind::Entry { paths, totals: Totals::default() };
    check_keys(&key, &[]).map_err(Error::Invalid)?;
    caller.heavy(move |caller| caller.commit(project, scope, key, kind, vec![tree])).await
}

async fn add_run(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let NewRun { project, papers, trees } = caller.small_json(Access::Write, body).await?;
    let add = move |caller: Caller| {
        let read = |papers| {
            let (record, digest) = caller.project.record(&papers)?;
            Ok((caller.project.deviations(&record, &papers)?.is_empty(), record, digest))
        };
        let (is_clean, record, digest) =
            caller.project.tree(papers).and_then(read).map_err(|error| match error {
                Error::NotFound(_) => Error::Incomplete,
                other => other,
            })?;
        let RunRecord { id, cell, name: title, sha, started, git_ref, repeats, .. } = record;
        if [&cell, &title, &sha, &git_ref].iter().any(|text| text.len() > 1024) {
            return Err(Error::TooLarge("a run's names have at most 1024 bytes".into()));
        }
        let result = record.result.ok_or_else(|| Error::invalid("the run has not ended"))?;
        let run =
            Run { cell, title, sha, result, started, is_repeat: repeats.is_some() || record.is_foreign };
        let scope = caller.token.scope_for(&git_ref)?;
        let name = format!("{id}-{}", &digest.hex()[..16]);
        caller.commit(
            project,
            scope,
            name,
            Kind::Run { run, is_clean },
            [vec![papers], record.trees, trees].concat(),
        )
    };
    caller.heavy(add).await
}

fn shared_entry((id, root): (Id, Root)) -> Option<SharedEntry> {
    let Root {
        scope: Scope { git_ref, owner }, name: key, tree, kind: Kind::Entry { paths, totals }, ..
    } = root
    else {
        return None;
    };
    Some(SharedEntry { git_ref, own: owner.is_some(), key, paths, tree, totals, created: id.time() })
}

async fn look_up(caller: Caller, body: Body) -> Result<Json<Option<SharedEntry>>> {
    let Search { refs, key, restore_keys, paths } = caller.small_json(Access::Read, body).await?;
    check_keys(&key, &restore_keys).map_err(Error::Invalid)?;
    check_count(refs.len(), MAX_REFS, "refs")?;
    let search = move |Caller { server, token, project }| {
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
        let entry = found.and_then(shared_entry);
        if let Some(entry) = &entry {
            project.count(Tally { hits: 1, restored: entry.totals.bytes, ..Tally::default() }, id);
            server.http.metrics.hits.inc();
        } else {
            project.count(Tally { misses: 1, ..Tally::default() }, id);
            server.http.metrics.misses.inc();
        }
        Ok(Json(entry))
    };
    caller.synced(search).await
}

async fn entries(caller: Caller) -> Result<Json<Vec<SharedEntry>>> {
    let list = |Caller { token, project, .. }| {
        let readable = project.latest_entries(1000)?.into_iter().filter(|(_, root)| token.reads(&root.scope));
        Ok(Json(readable.filter_map(shared_entry).collect()))
    };
    caller.synced(list).await
}

#[derive(Deserialize)]
struct Key {
    key: String,
}

async fn remove_entries(caller: Caller, Query(Key { key }): Query<Key>) -> Result<Json<Vec<SharedEntry>>> {
    require(&caller.token, Access::Admin)?;
    let remove = move |caller: Caller| {
        let found = caller.project.entries_named(&key)?;
        caller.remove(&found)?;
        Ok(Json(found.into_iter().filter_map(shared_entry).collect()))
    };
    caller.synced(remove).await
}

async fn runs(
    caller: Caller,
    Query(RunSearch { id, cell, git_ref }): Query<RunSearch>,
) -> Result<Json<Vec<SharedRun>>> {
    let search = move |Caller { token, project, .. }| {
        let of_cell = token
            .scopes_of(&git_ref)
            .map(|scope| project.in_namespace(Namespace::of_runs(&scope, &cell), SEARCHED_RUNS));
        let mut found = match (id.is_empty(), cell.is_empty()) {
            (false, _) => project.runs_with_prefix(&id)?,
            (true, false) => of_cell.collect::<Result<Vec<_>>>()?.concat(),
            (true, true) => project.latest_runs(100)?,
        };
        found.dedup_by(|(_, later), (_, first)| later.name == first.name);
        if id.is_empty() {
            found.retain(|(_, root)| token.reads(&root.scope));
        } else {
            // Anyone in the project may fetch a run by its id, and that counts as a use.
            for (root, _) in &found {
                project.count(Tally::default(), Some(*root));
            }
        }
        let mut shared = Vec::new();
        for (_, root) in found {
            let Some(Run { cell, title, sha, result, started, is_repeat }) = root.kind.run().cloned() else {
                continue;
            };
            shared.push(SharedRun {
                clean: project.is_clean(&root)?,
                id: root.name,
                git_ref: root.scope.git_ref,
                own: root.scope.owner.is_some(),
                cell,
                name: title,
                sha,
                result,
                started,
                repeat: is_repeat,
                papers: root.tree,
            });
        }
        Ok(Json(shared))
    };
    caller.synced(search).await
}

async fn remove_run(caller: Caller, Path((_, id)): Path<(String, String)>) -> Result<Json<Value>> {
    require(&caller.token, Access::Admin)?;
    let remove = move |caller: Caller| {
        caller.run(&id)?;
        caller.remove(&caller.project.runs_with_prefix(&id)?)?;
        Ok(Json(json!({})))
    };
    caller.synced(remove).await
}
