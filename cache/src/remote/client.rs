//! Requests to the team's server: how long they may take, and when they are tried again.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use reqwest::blocking::Client;
use reqwest::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::wire::{API, Complaint, Session};
use crate::{Error, Result};

const CONNECTIONS: usize = 4;
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A connection that moves fewer bytes in a second is too slow.
const SLOWEST: u64 = 64 << 10;
const MAX_ANSWER_BYTES: usize = 64 << 20;

pub struct RemoteSettings {
    pub address: Url,
    pub token: String,
    /// What this machine calls the project. A token that names one overrides it.
    pub project: String,
    /// How long the server may be silent.
    pub patience: Duration,
    /// Is told of the first failure in work that can do without the server.
    pub warn: fn(&str),
}

pub struct Remote {
    settings: RemoteSettings,
    http: OnceLock<Result<Client, String>>,
    session: Mutex<Option<Session>>,
    is_given_up: AtomicBool,
    sent: AtomicU64,
}

pub(super) struct Call<'a> {
    pub method: Method,
    pub url: Url,
    pub body: &'a [u8],
    /// What the server needs for its own part, beyond the usual.
    pub work: Duration,
}

impl Remote {
    pub fn new(settings: RemoteSettings) -> Self {
        let (http, session, is_given_up, sent) = Default::default();
        Self { settings, http, session, is_given_up, sent }
    }

    /// The bytes of all requests' bodies so far.
    pub fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// For work that can do without the server. After one failure, no more is tried.
    pub fn if_possible<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        match (!self.is_given_up.load(Ordering::Relaxed)).then(|| work(self)).transpose() {
            Err(fault @ Error::Remote { .. }) => {
                if !self.is_given_up.swap(true, Ordering::Relaxed) {
                    (self.settings.warn)(&format!("{fault}. Going on without it"));
                }
                Ok(None)
            }
            result => result,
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

    /// Makes the project with this key the one that routes lead to.
    pub(super) fn turn_to(&self, key: &str) -> Result<()> {
        let session = self.session()?;
        *self.session.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Session { key: key.into(), ..session });
        Ok(())
    }

    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.settings.address.clone();
        url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
        url
    }

    /// One of the project's routes.
    pub(super) fn route(&self, name: &str) -> Result<Url> {
        Ok(self.url(&format!("{API}/projects/{}/{name}", self.session()?.key)))
    }

    pub fn fault(&self, cause: impl ToString) -> Error {
        self.refusal(None, cause.to_string())
    }

    pub(super) fn refusal(&self, status: Option<StatusCode>, cause: String) -> Error {
        let server = self.settings.address.origin().ascii_serialization();
        Error::Remote { server, status: status.map(|status| status.as_u16()), cause }
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, method: Method, url: Url) -> Result<T> {
        self.parse(&self.call(&Call { method, url, body: &[], work: Duration::ZERO })?)
    }

    pub(super) fn post<T: DeserializeOwned>(
        &self,
        name: &str,
        body: &impl Serialize,
        work: Duration,
    ) -> Result<T> {
        self.parse(&self.post_bytes(name, &serde_json::to_vec(body)?, work)?)
    }

    pub(super) fn post_bytes(&self, name: &str, body: &[u8], work: Duration) -> Result<Vec<u8>> {
        self.call(&Call { method: Method::POST, url: self.route(name)?, body, work })
    }

    fn parse<T: DeserializeOwned>(&self, answer: &[u8]) -> Result<T> {
        serde_json::from_slice(answer)
            .map_err(|cause| self.fault(format!("its answer is not repro's: {cause}")))
    }

    /// Any request may be repeated. One that timed out is not, since that would multiply the wait.
    fn call(&self, call: &Call) -> Result<Vec<u8>> {
        let (start, mut attempt) = (Instant::now(), 1);
        loop {
            let begun = Instant::now();
            let (status, cause) = match self.attempt(call) {
                Ok((status, answer)) if status.is_success() => return Ok(answer),
                Ok((status, answer)) => {
                    let complaint = serde_json::from_slice::<Complaint>(&answer);
                    (
                        Some(status),
                        complaint.map_or(format!("it answered with status {status}"), |it| it.error),
                    )
                }
                Err(_) if begun.elapsed() >= self.settings.patience => {
                    return Err(self.fault("it is too slow, or does not answer"));
                }
                Err(cause) => (None, root_cause(&*cause)),
            };
            let may_pass = status.is_none_or(|status| matches!(status.as_u16(), 408 | 429 | 500..=504));
            if !may_pass || attempt == ATTEMPTS || attempt > 1 && start.elapsed() > self.settings.patience {
                return Err(self.refusal(status, cause));
            }
            std::thread::sleep(FIRST_PAUSE * 2u32.pow(attempt - 1));
            attempt += 1;
        }
    }

    fn attempt(&self, call: &Call) -> Result<(StatusCode, Vec<u8>), Box<dyn std::error::Error>> {
        let RemoteSettings { token, patience, .. } = &self.settings;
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
        // The client's own limit is on each silence. A request's is on the whole.
        let is_long = !call.work.is_zero() || call.body.len() > 512 << 10;
        let request = if is_long { request.timeout(allowed(call.body.len())) } else { request };
        let (start, mut response) = (Instant::now(), request.body(call.body.to_vec()).send()?);
        let (mut answer, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        while let count @ 1.. = response.read(&mut buffer)? {
            answer.extend(&buffer[..count]);
            if start.elapsed() > allowed(call.body.len() + answer.len()) || answer.len() > MAX_ANSWER_BYTES {
                return Err(io::Error::other("its answer does not end").into());
            }
        }
        Ok((response.status(), answer))
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Runs `work` on the items, as many at a time as there should be connections. Stops at the first error.
pub(super) fn each<T: Sync, U: Send>(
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
