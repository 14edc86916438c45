//! What a client shows the server: a token that it was given, or an ID token that it gets from GitHub's runner.

use std::io::Read;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use repro_model::root_cause;
use reqwest::blocking::Client;
use serde::Deserialize;
use url::Url;

/// GitHub's ID tokens last a few minutes, and a job may take hours.
const RENEW_AFTER: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: u64 = 64 << 10;

pub enum Credentials {
    /// One of the server's tokens, or an ID token that lasts as long as its job, as GitLab's do.
    Token(String),
    GitHub(IdTokens),
}

/// The service from which a job with `id-token: write` gets ID tokens.
pub struct IdTokens {
    pub url: String,
    pub request_token: String,
    /// Is told each ID token before its first use, so that it can keep it out of logs.
    pub hide: fn(&str),
    current: Mutex<Option<(Instant, String)>>,
}

impl Credentials {
    pub(super) fn token(&self, server: &Url, patience: Duration) -> Result<String, String> {
        let source = match self {
            Self::Token(token) => return Ok(token.clone()),
            Self::GitHub(source) => source,
        };
        let mut current = source.current();
        if let Some((_, token)) = current.as_ref().filter(|(since, _)| since.elapsed() < RENEW_AFTER) {
            return Ok(token.clone());
        }
        let begun = Instant::now();
        let token = source.request(server, patience);
        let token =
            token.map_err(|cause| format!("GitHub gave no ID token for it: {}", root_cause(&*cause)))?;
        (source.hide)(&token);
        *current = Some((begun, token.clone()));
        Ok(token)
    }

    /// Forgets a token that the server has refused. Returns whether the next one will be another.
    pub(super) fn renew(&self) -> bool {
        let Self::GitHub(source) = self else { return false };
        *source.current() = None;
        true
    }
}

impl IdTokens {
    pub fn new(url: String, request_token: String, hide: fn(&str)) -> Self {
        Self { url, request_token, hide, current: Mutex::default() }
    }

    fn current(&self) -> MutexGuard<'_, Option<(Instant, String)>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, server: &Url, patience: Duration) -> Result<String, Box<dyn std::error::Error>> {
        #[derive(Deserialize)]
        struct Answer {
            value: String,
        }
        let _span = tracing::debug_span!("id_token").entered();
        let mut url = Url::parse(&self.url)?;
        // The audience is the address that the token is sent to, and never the server's choice. So no server can
        // obtain a token that another service would accept.
        url.query_pairs_mut().append_pair("audience", server.as_str().trim_end_matches('/'));
        let client =
            Client::builder().timeout(patience).redirect(reqwest::redirect::Policy::none()).build()?;
        let response = client.get(url).bearer_auth(&self.request_token).send()?;
        if !response.status().is_success() {
            return Err(format!("it answered with status {}", response.status()).into());
        }
        Ok(serde_json::from_reader::<_, Answer>(response.take(MAX_ANSWER_BYTES))?.value)
    }
}
