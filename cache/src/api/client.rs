//! Requests to the team's server: how long they may take, and when they are tried again.

use std::collections::HashSet;
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use repro_model::{Digest, root_cause};
use repro_net::{Patience, Setback};
use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::credentials::Credentials;
use super::wire::{API, ErrorBody, Session};
use crate::{Error, Result};

const CONNECTIONS: usize = 4;
/// A connection that moves fewer bytes than this in a second is too slow.
const SLOWEST: u64 = 64 << 10;
const MAX_ANSWER_BYTES: usize = 64 << 20;

pub struct RemoteSettings {
    pub address: Url,
    pub credentials: Credentials,
    /// What this machine calls the project. A token that names one overrides it.
    pub project: String,
    /// How long the server may be silent, or go on failing.
    pub patience: Duration,
    /// Receives a warning about the first failure in work that can do without the server.
    pub warn: fn(&str),
}

pub struct Remote {
    settings: RemoteSettings,
    http: OnceLock<Result<Client, String>>,
    session: Mutex<Option<Session>>,
    is_given_up: AtomicBool,
    sent: AtomicU64,
    /// The objects and chunks that this client has offered to the server so far.
    offered: Mutex<HashSet<Digest>>,
}

pub(crate) struct Call<'a> {
    pub method: Method,
    pub url: Url,
    pub body: &'a [u8],
    /// The extra time that the server may need to process this request.
    pub work: Duration,
}

/// Why one attempt at a request failed.
struct Failure {
    /// The status of the server's answer, if there was one.
    status: Option<StatusCode>,
    cause: String,
    /// It is there if another attempt may succeed.
    setback: Option<Setback>,
}

impl Remote {
    pub fn new(settings: RemoteSettings) -> Self {
        Self {
            settings,
            http: OnceLock::new(),
            session: Mutex::new(None),
            is_given_up: AtomicBool::new(false),
            sent: AtomicU64::new(0),
            offered: Mutex::default(),
        }
    }

    /// Returns how many bytes of request bodies have been sent so far.
    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// Returns whether this client offers the content for the first time.
    pub(crate) fn is_first_offer(&self, digest: Digest) -> bool {
        self.offered.lock().unwrap_or_else(PoisonError::into_inner).insert(digest)
    }

    /// Runs work that can do without the server. If the server fails, this warns and returns `None`, and from then
    /// on returns `None` without trying.
    pub fn if_possible<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        if self.is_given_up.load(Ordering::Relaxed) {
            return Ok(None);
        }
        match work(self) {
            Err(fault @ Error::Remote { .. }) => {
                if !self.is_given_up.swap(true, Ordering::Relaxed) {
                    (self.settings.warn)(&format!("{fault}. Going on without it"));
                }
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub fn session(&self) -> Result<Session> {
        let mut known = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(session) = &*known {
            return Ok(session.clone());
        }
        let mut url = self.url(&format!("{API}/session"));
        url.query_pairs_mut().append_pair("project", &self.settings.project);
        Ok(known.insert(self.ask(Method::GET, url)?).clone())
    }

    /// Directs later requests to the project with this key.
    pub(crate) fn select_project(&self, key: &str) -> Result<()> {
        let session = self.session()?;
        *self.session.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Session { key: key.into(), ..session });
        Ok(())
    }

    pub(crate) fn url(&self, path: &str) -> Url {
        let mut url = self.settings.address.clone();
        url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
        url
    }

    /// Returns the URL of one of the project's routes.
    pub(crate) fn route(&self, name: &str) -> Result<Url> {
        Ok(self.url(&format!("{API}/projects/{}/{name}", self.session()?.key)))
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        self.refusal(None, cause.to_string())
    }

    pub(crate) fn refusal(&self, status: Option<StatusCode>, cause: String) -> Error {
        let server = self.settings.address.origin().ascii_serialization();
        Error::Remote { server, status: status.map(|status| status.as_u16()), cause }
    }

    pub(crate) fn ask<T: DeserializeOwned>(&self, method: Method, url: Url) -> Result<T> {
        self.parse(&self.call(&Call { method, url, body: &[], work: Duration::ZERO })?)
    }

    pub(crate) fn post<T: DeserializeOwned>(
        &self,
        name: &str,
        body: &impl Serialize,
        work: Duration,
    ) -> Result<T> {
        self.parse(&self.post_bytes(name, &serde_json::to_vec(body)?, work)?)
    }

    /// Posts to a route that an older server lacks. Returns the default answer for such a server.
    pub(crate) fn post_if_known<T: DeserializeOwned + Default>(
        &self,
        name: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        match self.post(name, body, Duration::ZERO) {
            Err(Error::Remote { status: Some(404), .. }) => Ok(T::default()),
            answer => answer,
        }
    }

    pub(crate) fn post_bytes(&self, name: &str, body: &[u8], work: Duration) -> Result<Vec<u8>> {
        self.call(&Call { method: Method::POST, url: self.route(name)?, body, work })
    }

    fn parse<T: DeserializeOwned>(&self, answer: &[u8]) -> Result<T> {
        serde_json::from_slice(answer)
            .map_err(|cause| self.fault(format!("its answer is not repro's: {cause}")))
    }

    /// Sends a request, and tries again after a transient failure. Every route is safe to repeat.
    fn call(&self, call: &Call) -> Result<Vec<u8>> {
        let _span = tracing::debug_span!("request", method = %call.method, path = call.url.path()).entered();
        let server = self.settings.address.host_str().unwrap_or_default();
        Patience(self.settings.patience.min(Patience::usual().0))
            .retry(server, &|| false, |failure: &Failure| failure.setback, || self.attempt(call))
            .map_err(|failure| self.refusal(failure.status, failure.cause))
    }

    fn attempt(&self, call: &Call) -> Result<Vec<u8>, Failure> {
        let start = Instant::now();
        match self.exchange(call) {
            Ok((status, _, answer)) if status.is_success() => Ok(answer),
            Ok((status, headers, answer)) => {
                let is_renewed = status == StatusCode::UNAUTHORIZED && self.settings.credentials.renew();
                let complaint = serde_json::from_slice::<ErrorBody>(&answer);
                Err(Failure {
                    status: Some(status),
                    cause: complaint.map_or(format!("it answered with status {status}"), |it| it.error),
                    // A new token gets the few attempts that a new connection gets. A full server stays full.
                    setback: Setback::of_answer(status, &headers)
                        .filter(|_| status != StatusCode::INSUFFICIENT_STORAGE)
                        .or(is_renewed.then_some(Setback::Unreachable)),
                })
            }
            // Repeating a request that timed out would multiply the wait.
            Err(_) if start.elapsed() >= self.settings.patience => Err(Failure {
                status: None,
                cause: "it is too slow, or does not answer".into(),
                setback: None,
            }),
            Err(cause) => Err(Failure {
                status: None,
                cause: root_cause(&*cause),
                setback: match cause.downcast_ref() {
                    Some(error) => Setback::of_error(error),
                    None if cause.is::<io::Error>() => Some(Setback::Broken),
                    // GitHub gave no ID token. That seldom passes, so it gets only a few attempts.
                    None => Some(Setback::Unreachable),
                },
            }),
        }
    }

    /// Sends a request once, and reads the whole answer.
    fn exchange(&self, call: &Call) -> Result<(StatusCode, HeaderMap, Vec<u8>), Box<dyn std::error::Error>> {
        let RemoteSettings { address, credentials, patience, .. } = &self.settings;
        let token = credentials.token(address, *patience)?;
        let build = || {
            let builder = Client::builder().user_agent(concat!("repro/", env!("CARGO_PKG_VERSION")));
            // Loading the host's CAs takes longer than a lookup does.
            let builder =
                if self.settings.address.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
            builder
                .timeout(*patience)
                .redirect(reqwest::redirect::Policy::none())
                .build()
                .map_err(|error| root_cause(&error))
        };
        let http = self.http.get_or_init(build).as_ref().map_err(String::as_str)?;
        let allowed = |bytes: usize| *patience + call.work + Duration::from_secs(bytes as u64 / SLOWEST);
        self.sent.fetch_add(call.body.len() as u64, Ordering::Relaxed);
        let request = http.request(call.method.clone(), call.url.clone()).bearer_auth(token);
        // The client's timeout limits each silence. A long request instead gets a limit on its whole duration.
        let is_long = !call.work.is_zero() || call.body.len() > 512 << 10;
        let request = if is_long { request.timeout(allowed(call.body.len())) } else { request };
        let start = Instant::now();
        let mut response = request.body(call.body.to_vec()).send()?;
        let mut answer = Vec::new();
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = response.read(&mut buffer)? {
            answer.extend(&buffer[..count]);
            if start.elapsed() > allowed(call.body.len() + answer.len()) || answer.len() > MAX_ANSWER_BYTES {
                return Err(io::Error::other("its answer does not end").into());
            }
        }
        Ok((response.status(), response.headers().clone(), answer))
    }
}

/// Runs `work` on the items, [`CONNECTIONS`] at a time. It stops at the first error.
pub(crate) fn in_parallel<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync + Send,
) -> Result<Vec<U>> {
    use rayon::prelude::*;
    if items.len() < 2 {
        return items.iter().map(work).collect();
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build().map_err(io::Error::other)?;
    pool.install(|| items.par_iter().with_max_len(1).map(work).collect())
}
