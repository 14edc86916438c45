//! Tokens. The storage has only their digests.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use globset::GlobBuilder;
use jiff::Timestamp;
use repro_cache::remote::wire::{Access, project_key};
use repro_model::Digest;
use serde::{Deserialize, Serialize};

use crate::facts::Scope;
use crate::{Error, Result, Storage, locked};

const PREFIX: &str = "repro_";
/// A replica caches a token for this long before it reads the storage again.
pub(crate) const CACHE_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Token {
    /// The start of the token's digest.
    pub id: String,
    pub name: Option<String>,
    pub scope: Access,
    /// The only project that the token covers. Without one, it covers every project.
    pub project: Option<String>,
    /// Patterns of the refs that the token may write. Without any, what it writes is private to it.
    pub refs: Vec<String>,
    /// Whether `refs` are names and no patterns. An ID token's ref is one, and a branch may be called `{a,main}`.
    #[serde(skip)]
    pub has_literal_refs: bool,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
}

pub struct Tokens {
    storage: Arc<Storage>,
    known: Mutex<HashMap<Digest, (Instant, Arc<Token>)>>,
}

fn matcher(pattern: &str) -> Result<globset::GlobMatcher> {
    let glob = GlobBuilder::new(pattern).literal_separator(true).build();
    Ok(glob
        .map_err(|cause| Error::invalid(format!("`{pattern}` is no pattern of refs: {}", cause.kind())))?
        .compile_matcher())
}

impl Tokens {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, known: Mutex::default() }
    }

    /// Stores `token`, and returns its secret, which nothing keeps.
    /// A pattern without `refs/` is taken to match branches.
    pub fn create(&self, token: &mut Token) -> Result<String> {
        for pattern in
            token.refs.iter_mut().filter(|pattern| !pattern.starts_with("refs/") && *pattern != "**")
        {
            pattern.insert_str(0, "refs/heads/");
        }
        for pattern in &token.refs {
            matcher(pattern)?;
        }
        let mut random = [0; 32];
        aws_lc_rs::rand::fill(&mut random).map_err(std::io::Error::other)?;
        let secret = format!("{PREFIX}{}", hex::encode(random));
        let digest = Digest::of(&secret).hex();
        token.id = digest[..12].into();
        self.storage
            .put(&format!("tokens/{digest}"), serde_json::to_vec(token).map_err(Error::invalid)?.into())?;
        Ok(secret)
    }

    fn read(&self, digest: &str) -> Result<Option<Token>> {
        let parse = |bytes: axum::body::Bytes| serde_json::from_slice(&bytes);
        let token = self.storage.get(&format!("tokens/{digest}"))?.map(parse).transpose();
        token.map_err(|cause| Error::Storage(format!("tokens/{digest} is damaged: {cause}")))
    }

    /// Lists the tokens, the oldest first.
    pub fn list(&self) -> Result<Vec<Token>> {
        let listed =
            self.storage.list("tokens")?.into_iter().filter_map(|(digest, _)| self.read(&digest).transpose());
        let mut tokens = listed.collect::<Result<Vec<_>>>()?;
        tokens.sort_by_key(|token| token.created);
        Ok(tokens)
    }

    /// Revokes the token with this id or secret. Returns once no replica accepts it.
    pub fn revoke(&self, given: &str) -> Result<Token> {
        let start = if given.starts_with(PREFIX) { Digest::of(given).hex() } else { given.to_lowercase() };
        let found = self
            .storage
            .list("tokens")?
            .into_iter()
            .find(|(digest, _)| start.len() >= 12 && digest.starts_with(&start));
        let digest = found.map(|(digest, _)| digest).ok_or_else(|| Error::invalid("no token has that id"))?;
        let token = self.read(&digest)?.ok_or_else(|| Error::invalid("no token has that id"))?;
        self.storage.delete(&format!("tokens/{digest}"))?;
        std::thread::sleep(CACHE_LIFETIME);
        Ok(token)
    }

    /// Checks a secret against the cache alone. `None` means that [`Self::check`] must read the storage.
    pub(crate) fn check_cached(&self, secret: &str) -> Option<Result<Arc<Token>>> {
        let known = locked(&self.known)
            .get(&Digest::of(secret))
            .filter(|(read, _)| read.elapsed() < CACHE_LIFETIME)
            .cloned();
        known.map(|(_, token)| unexpired(token))
    }

    pub(crate) fn check(&self, secret: &str) -> Result<Arc<Token>> {
        let digest = Digest::of(secret);
        // The cache's time runs from before the read, so that no entry outlives the wait in `revoke`.
        let begun = Instant::now();
        let token = if secret.starts_with(PREFIX) { self.read(&digest.hex())? } else { None };
        let token = Arc::new(
            token.ok_or_else(|| Error::Unauthorized("the token is unknown, or was revoked".into()))?,
        );
        locked(&self.known).insert(digest, (begun, token.clone()));
        unexpired(token)
    }
}

fn unexpired(token: Arc<Token>) -> Result<Arc<Token>> {
    match token.expires {
        Some(end) if end <= Timestamp::now() => Err(Error::Unauthorized("the token has expired".into())),
        _ => Ok(token),
    }
}

impl Token {
    pub(crate) fn covers(&self, key: &str) -> bool {
        self.project.as_deref().is_none_or(|own| project_key(own) == key)
    }

    /// Returns the scope in which the token writes for this ref, or an error if it may not.
    pub(crate) fn scope_for(&self, git_ref: &str) -> Result<Scope> {
        let grants = |pattern: &String| match self.has_literal_refs {
            true => pattern == git_ref,
            false => matcher(pattern).is_ok_and(|pattern| pattern.is_match(git_ref)),
        };
        if self.refs.is_empty() || self.refs.iter().any(grants) {
            return Ok(Scope {
                git_ref: git_ref.into(),
                owner: self.refs.is_empty().then(|| self.id.clone()),
            });
        }
        Err(Error::Forbidden(format!("the token may write only {}, not {git_ref}", self.refs.join(", "))))
    }

    /// Returns the scope in which the token's misses on this ref are listed. It is private unless the token may write
    /// the ref.
    pub(crate) fn scope_of_misses(&self, git_ref: &str) -> Scope {
        let written = self.scope_for(git_ref).ok().filter(|_| self.scope >= Access::Write);
        written.unwrap_or_else(|| Scope { git_ref: git_ref.into(), owner: Some(self.id.clone()) })
    }

    /// Returns the scopes that the token reads for this ref: any private one first, and then the shared one.
    pub(crate) fn scopes_of(&self, git_ref: &str) -> impl Iterator<Item = Scope> {
        let owners = self.refs.is_empty().then(|| Some(self.id.clone())).into_iter().chain([None]);
        owners.map(move |owner| Scope { git_ref: git_ref.into(), owner })
    }

    pub(crate) fn reads(&self, scope: &Scope) -> bool {
        self.scope == Access::Admin || scope.owner.as_ref().is_none_or(|owner| *owner == self.id)
    }
}
