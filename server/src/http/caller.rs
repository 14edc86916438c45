//! Extracts a request's token and project, and runs its work on a thread that may block.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;

use super::blocking;
use crate::facts::{Id, Root};
use crate::project::Project;
use crate::{Error, Result, Server, Token};

/// The sender of a request, whose token covers the project in the request's path.
pub struct Caller {
    pub server: Arc<Server>,
    pub token: Arc<Token>,
    pub project: Arc<Project>,
}

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let token = parts
            .extensions
            .get::<Arc<Token>>()
            .cloned()
            .ok_or_else(|| Error::Unauthorized("it needs a token".into()))?;
        let Path(path) = Path::<HashMap<String, String>>::from_request_parts(parts, server)
            .await
            .map_err(Error::invalid)?;
        let is_key = |key: &&String| {
            key.len() == 32 && key.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let key = path
            .get("key")
            .filter(is_key)
            .ok_or_else(|| Error::NotFound("there is no such project".into()))?;
        if !token.covers(key) {
            return Err(Error::Forbidden("the token is for another project".into()));
        }
        Ok(Self { server: server.clone(), project: server.project(key)?, token })
    }
}

impl Caller {
    /// Runs `work`, which holds content in memory, once few enough other requests do so.
    pub async fn heavy<T: Send + 'static>(
        self,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.server.http.heavy.clone().acquire_owned().await;
        blocking(move || {
            // The thread holds the permit, because it goes on even if the client disconnects.
            let _permit = permit;
            work(self)
        })
        .await
    }

    /// Runs `work` once this replica has read every fact that was written before the call.
    pub async fn synced<T: Send + 'static>(
        self,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let asked = Instant::now();
        blocking(move || {
            self.project.sync_since(asked)?;
            work(self)
        })
        .await
    }

    /// Finds a run by its id, or by a start of it that no other has. It checks no owner, since anyone in the project may
    /// follow a run's link.
    pub fn run(&self, id: &str) -> Result<(Id, Root)> {
        let mut found = self.project.runs_with_prefix(&id.to_lowercase())?;
        found.dedup_by(|(_, later), (_, first)| later.name == first.name);
        if found.len() > 1 {
            let names = repro_model::first_of(5, found.iter().map(|(_, root)| &root.name)).join(", ");
            return Err(Error::invalid(format!("several runs start with `{id}`: {names}")));
        }
        found.pop().ok_or_else(|| Error::NotFound("the project has no such run, or has evicted it".into()))
    }
}
