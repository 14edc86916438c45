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
/// How long a replica believes what it has read of a token.
const BELIEVED: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Token {
    /// The start of its digest.
    pub id: String,
    pub name: Option<String>,
    pub scope: Access,
    /// Without one, it is good for every project.
    pub project: Option<String>,
    /// Patterns of the refs that it may write.
    pub refs: Vec<String>,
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

    /// Returns the token itself, which nothing keeps. A pattern that is no full ref is one of branches.
    pub fn create(&self, token: &mut Token) -> Result<String> {
        for pattern in
            token.refs.iter_mut().filter(|pattern| !pattern.starts_with("refs/") && *pattern != "**")
        {
            pattern.insert_str(0, "refs/heads/");
        }
        token.refs.iter().try_for_each(|pattern| matcher(pattern).map(drop))?;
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

    /// The oldest first.
    pub fn list(&self) -> Result<Vec<Token>> {
        let listed =
            self.storage.list("tokens")?.into_iter().filter_map(|(digest, _)| self.read(&digest).transpose());
        let mut tokens = listed.collect::<Result<Vec<_>>>()?;
        tokens.sort_by_key(|token| token.created);
        Ok(tokens)
    }

    /// Takes an id, or the token itself. Returns once no replica accepts it.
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
        std::thread::sleep(BELIEVED);
        Ok(token)
    }

    /// The answer, if it takes no look at the storage.
    pub(crate) fn recall(&self, secret: &str) -> Option<Result<Arc<Token>>> {
        let known = locked(&self.known)
            .get(&Digest::of(secret))
            .filter(|(read, _)| read.elapsed() < BELIEVED)
            .cloned();
        known.map(|(_, token)| unexpired(token))
    }

    pub(crate) fn check(&self, secret: &str) -> Result<Arc<Token>> {
        let (digest, begun) = (Digest::of(secret), Instant::now());
        let token = secret.starts_with(PREFIX).then(|| self.read(&digest.hex())).transpose()?.flatten();
        let token = Arc::new(token.ok_or(Error::Unauthorized("the token is unknown, or was revoked"))?);
        locked(&self.known).insert(digest, (begun, token.clone()));
        unexpired(token)
    }
}

fn unexpired(token: Arc<Token>) -> Result<Arc<Token>> {
    match token.expires {
        Some(end) if end <= Timestamp::now() => Err(Error::Unauthorized("the token has expired")),
        _ => Ok(token),
    }
}

impl Token {
    pub(crate) fn covers(&self, key: &str) -> bool {
        self.project.as_deref().is_none_or(|own| project_key(own) == key)
    }

    /// Where it writes what claims to be of this ref.
    pub(crate) fn scope_for(&self, git_ref: &str) -> Result<Scope> {
        let grants = |pattern: &String| matcher(pattern).is_ok_and(|pattern| pattern.is_match(git_ref));
        if self.refs.is_empty() || self.refs.iter().any(grants) {
            return Ok(Scope {
                git_ref: git_ref.into(),
                owner: self.refs.is_empty().then(|| self.id.clone()),
            });
        }
        Err(Error::Forbidden(format!("the token may write only {}, not {git_ref}", self.refs.join(", "))))
    }

    /// What it reads of this ref, in order.
    pub(crate) fn scopes_of(&self, git_ref: &str) -> impl Iterator<Item = Scope> {
        let owners = self.refs.is_empty().then(|| Some(self.id.clone())).into_iter().chain([None]);
        owners.map(move |owner| Scope { git_ref: git_ref.into(), owner })
    }

    pub(crate) fn reads(&self, scope: &Scope) -> bool {
        self.scope == Access::Admin || scope.owner.as_ref().is_none_or(|owner| *owner == self.id)
    }
}
