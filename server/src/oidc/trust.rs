//! The repositories whose jobs the server lets in.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use repro_model::Digest;
use serde::{Deserialize, Serialize};
use url::Url;

use super::keys::is_secure;
use crate::tokens::CACHE_LIFETIME;
use crate::{Error, Result, Storage, locked};

/// Lets the jobs of one repository work on one project.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trust {
    /// It follows from the issuer, the repository and the audience, so adding those again replaces the trust.
    pub id: String,
    pub project: String,
    pub provider: Provider,
    pub issuer: String,
    /// GitHub's `repository_id`, or GitLab's `project_id`.
    pub repository_id: String,
    /// The server's address, as jobs have it.
    pub audience: String,
}

/// Says which claims the issuer's tokens have.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    GitHub,
    GitLab,
}

pub struct Trusts {
    storage: Arc<Storage>,
    known: Mutex<Option<(Instant, Arc<[Trust]>)>>,
}

impl Trusts {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, known: Mutex::default() }
    }

    /// Stores `trust`, after giving it its id and its addresses their usual form.
    pub fn add(&self, trust: &mut Trust) -> Result<()> {
        let address = |text: &str| {
            let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            let url = url
                .filter(|url| url.query().is_none() && url.fragment().is_none() && url.username().is_empty());
            url.ok_or_else(|| {
                Error::invalid(format!("`{text}` is not of the form https://HOST[:PORT][/PATH]"))
            })
        };
        let issuer = address(&trust.issuer)?;
        if !is_secure(&issuer) {
            return Err(Error::invalid("an issuer needs https://, unless it is on this machine"));
        }
        trust.issuer = issuer.as_str().trim_end_matches('/').into();
        trust.audience = address(&trust.audience)?.as_str().trim_end_matches('/').into();
        let identity = serde_json::json!([trust.issuer, trust.repository_id, trust.audience]);
        trust.id = Digest::of(identity.to_string()).hex()[..12].into();
        self.storage
            .put(&format!("trusts/{}", trust.id), serde_json::to_vec(trust).map_err(Error::invalid)?.into())
    }

    /// Lists the trusts, by project.
    pub fn list(&self) -> Result<Vec<Trust>> {
        let mut trusts: Vec<Trust> = Vec::new();
        for (id, _) in self.storage.list("trusts")? {
            let Some(bytes) = self.storage.get(&format!("trusts/{id}"))? else { continue };
            let damaged = |cause| Error::Storage(format!("trusts/{id} is damaged: {cause}"));
            trusts.push(serde_json::from_slice(&bytes).map_err(damaged)?);
        }
        trusts.sort_by(|one, other| (&one.project, &one.id).cmp(&(&other.project, &other.id)));
        Ok(trusts)
    }

    /// Removes the trust with this id. Returns once no replica accepts its jobs.
    pub fn remove(&self, id: &str) -> Result<Trust> {
        let found = self.list()?.into_iter().find(|trust| trust.id == id);
        let trust = found.ok_or_else(|| Error::invalid("no trust has that id"))?;
        self.storage.delete(&format!("trusts/{id}"))?;
        std::thread::sleep(CACHE_LIFETIME);
        Ok(trust)
    }

    /// Returns the trusts as they were no longer than [`CACHE_LIFETIME`] before the call.
    pub(super) fn current(&self) -> Result<Arc<[Trust]>> {
        // Callers that wait for one slow listing all take its result, since they asked before it was outdated.
        let asked = Instant::now();
        let mut known = locked(&self.known);
        if let Some((_, trusts)) = known.as_ref().filter(|(read, _)| asked - *read < CACHE_LIFETIME) {
            return Ok(trusts.clone());
        }
        let begun = Instant::now();
        Ok(known.insert((begun, self.list()?.into())).1.clone())
    }
}
