//! The routes of `docs/api.md`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json};
use repro_cache::remote::wire::{
    self, Access, Committed, Digests, GreenSearch, MAX_BODY_BYTES, Naming, NewEntry, NewRun, NewTree,
    RunSearch, Session, SharedEntry, SharedRun, project_key,
};
use repro_cache::{Totals, check_keys};
use repro_model::Digest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::bodies::{Spool, large_json};
use super::{Caller, MAX_REFS, Routes, blocking, check_count, lookups, require};
use crate::collect::Collected;
use crate::facts::{Commit, Id, Kind, Root, Run, Scope, Tally};
use crate::project::{Namespace, Project};
use crate::{Error, Result, Server, Token};

const MAX_TREES: usize = 1000;
/// How many of a cell's runs are listed.
const RUNS_OF_CELL: u32 = 200;

pub fn routes() -> Routes {
    let of_project = Routes::new()
        .route("/missing", post(missing))
        .route("/chunks", post(add_chunks))
        .route("/objects", post(add_object))
        .route("/layouts", post(layouts))
        .route("/fetch", post(fetch))
        .route("/trees", post(add_tree))
        .route("/entries", get(entries).post(add_entry).delete(remove_entries))
        .route("/lookup", post(lookups::look_up))
        .route("/near", post(lookups::near))
        .route("/misses", post(lookups::add_miss))
        .route("/green", post(green))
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

async fn missing(caller: Caller, body: Body) -> Result<Body> {
    with_body(caller, Access::Write, body, |caller, spool| {
        let wanted: Digests = spool.json()?;
        check_count(wanted.trees.len(), MAX_TREES, "trees")?;
        caller.project.sync()?;
        large_json(&Digests { digests: caller.project.survey(&wanted)?.missing, ..Digests::default() })
    })
    .await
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

async fn fetch(caller: Caller, body: Body) -> Result<Response> {
    with_body(caller, Access::Read, body, |Caller { server, project, .. }, spool| {
        let frames = project.fetch(&spool.json::<Digests>()?.digests)?;
        server.http.metrics.sent.inc_by(frames.iter().map(|part| part.len() as u64).sum());
        server.http.answers.of(frames)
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
        reused_bytes: u64,
    ) -> Result<Json<Committed>> {
        if project_key(&project) != self.project.key {
            return Err(Error::invalid("`project` is not the project of this route"));
        }
        check_count(trees.len(), MAX_TREES, "trees")?;
        let root = Root { project, scope, name: name.clone(), tree: trees[0], packs: Vec::new(), kind };
        let created = self.project.commit(root, trees)?;
        // The figure is the client's, so it is held to what a storage of this size could hold even when packed tightly.
        self.project.count_reused(reused_bytes.min(self.server.settings.max_bytes.saturating_mul(100)));
        Ok(Json(Committed { created, id: name }))
    }

    /// Drops these roots. An admin token that is limited to some refs may remove only the roots of those refs.
    fn remove(&self, roots: &[(Id, Root)]) -> Result<()> {
        for (_, root) in roots {
            self.token.scope_for(&root.scope.git_ref)?;
        }
        self.project.drop_roots(roots.iter().map(|(id, _)| *id).collect(), false)
    }
}

async fn add_tree(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let Naming { named: NewTree { project, tree }, reused_bytes } =
        caller.small_json(Access::Write, body).await?;
    let add = move |caller: Caller| {
        caller.commit(project, Scope::default(), tree.hex(), Kind::Tree, vec![tree], reused_bytes)
    };
    caller.heavy(add).await
}

async fn add_entry(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let Naming { named, reused_bytes } = caller.small_json(Access::Write, body).await?;
    let NewEntry { project, git_ref, key, paths, tree, origin } = named;
    let scope = caller.token.scope_for(&git_ref)?;
    let totals = Totals::default();
    let kind = match origin {
        Some(origin) => Kind::DescribedEntry { paths, totals, origin },
        None => Kind::Entry { paths, totals },
    };
    check_keys(&key, &[]).map_err(Error::Invalid)?;
    caller.heavy(move |caller| caller.commit(project, scope, key, kind, vec![tree], reused_bytes)).await
}

async fn add_run(caller: Caller, body: Body) -> Result<Json<Committed>> {
    let Naming { named: NewRun { project, papers, trees }, reused_bytes } =
        caller.small_json(Access::Write, body).await?;
    let add = move |caller: Caller| {
        let read = |papers| {
            let (record, digest) = caller.project.record(&papers)?;
            Ok((caller.project.describe(&record, &papers)?, record, digest))
        };
        let (mut details, record, digest) =
            caller.project.tree(papers).and_then(read).map_err(|error| match error {
                Error::NotFound(_) => Error::Incomplete,
                other => other,
            })?;
        let run = Run::of(&record)?;
        let scope = caller.token.scope_for(&record.git_ref)?;
        if let Some(commit) = &mut details.commit {
            caller.project.history().trim_ancestors(&scope, commit);
        }
        let kind = Kind::DescribedRun { run, details: details.into() };
        let name = Run::name_of(&record, digest);
        caller.commit(project, scope, name, kind, [vec![papers], record.trees, trees].concat(), reused_bytes)
    };
    caller.heavy(add).await
}

fn shared_entry((id, root): (Id, Root)) -> Option<SharedEntry> {
    root.into_shared_entry(id)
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
            .map(|scope| project.in_namespace(Namespace::of_runs(&scope, &cell), RUNS_OF_CELL));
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
        let shared = found.into_iter().filter_map(|(_, root)| shared_run(&project, root).transpose());
        shared.collect::<Result<_>>().map(Json)
    };
    caller.synced(search).await
}

fn shared_run(project: &Project, root: Root) -> Result<Option<SharedRun>> {
    let Some(Run { cell, title, sha, result, started, is_repeat }) = root.kind.run().cloned() else {
        return Ok(None);
    };
    Ok(Some(SharedRun {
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
    }))
}

async fn green(caller: Caller, body: Body) -> Result<Json<Option<SharedRun>>> {
    let GreenSearch { cell, refs, sha, commit } = caller.small_json(Access::Read, body).await?;
    check_count(refs.len(), MAX_REFS, "refs")?;
    let search = move |Caller { token, project, .. }| {
        project.read_old_runs()?;
        let scopes: Vec<Scope> = refs.iter().flat_map(|git_ref| token.scopes_of(git_ref)).collect();
        let unknown = || Commit { time: jiff::Timestamp::now(), ..Commit::default() };
        let Commit { ancestors, time, .. } = commit.as_ref().map_or_else(unknown, Commit::of);
        let found =
            project.history().nearest_green(&scopes, &cell, &sha, &ancestors, time).map(|it| it.run.root);
        let root = found.map(|id| project.root(id)).transpose()?.flatten();
        Ok(Json(root.map(|root| shared_run(&project, root)).transpose()?.flatten()))
    };
    caller.synced(search).await
}

async fn remove_run(caller: Caller, Path((_, id)): Path<(String, String)>) -> Result<Json<Value>> {
    require(&caller.token, Access::Admin)?;
    let remove = move |caller: Caller| {
        if caller.run(&id)?.1.name != id {
            return Err(Error::NotFound("a run is removed by its whole id".into()));
        }
        caller.remove(&caller.project.runs_with_prefix(&id)?)?;
        Ok(Json(json!({})))
    };
    caller.synced(remove).await
}
