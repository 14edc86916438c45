//! The team's server. A replica keeps nothing of its own, so any number may share one storage.
//!
//! # Layout of the storage
//!
//! | Name | Holds |
//! |---|---|
//! | `format` | The version of all this. |
//! | `tokens/DIGEST` | What a token may do, under the token's SHA-256. |
//! | `trusts/ID` | A repository whose jobs are let in by their ID tokens. |
//! | `projects/KEY/packs/ID` | The frames of one upload. |
//! | `projects/KEY/log/ID` | Some of the project's facts: which packs hold what, and which entries and runs exist. |
//!
//! # Invariants
//!
//! - Each name but a trust's is written once. Nothing depends on a conditional write.
//! - A project's state is the union of its facts, in any order. A replica reads the new ones before it answers.
//! - A root, which is an entry, a run or a layer, names every pack that it needs. Among roots of one name, the
//!   lowest id wins.
//! - A writer adds its root, and then looks whether one of those packs is condemned. A collector condemns a pack,
//!   and then looks whether a root names it. One of them sees the other, so nothing acknowledged is ever lost.
//!   No condemnation is taken back.
//! - Projects share nothing, not even equal chunks.

mod collect;
mod error;
mod facts;
#[cfg(feature = "fixtures")]
pub mod fixtures;
mod history;
mod http;
mod log;
mod oidc;
mod pages;
mod project;
mod step_log;
mod storage;
mod tokens;

use std::collections::HashMap;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use serde_json::json;

pub use crate::error::{Error, Result};
pub use crate::http::Tls;
pub use crate::oidc::{Provider, Trust, Trusts};
use crate::project::Project;
pub use crate::storage::Storage;
pub use crate::tokens::{Token, Tokens};

pub struct Settings {
    pub max_bytes: u64,
    /// How long a root is kept after its last use.
    pub retention: Duration,
    /// How long an upload may take. A sixth of it is the time between collections, and between condemning a pack
    /// and deleting it.
    pub grace: Duration,
    /// The files of a certificate chain and of its key, in PEM.
    pub tls: Option<[PathBuf; 2]>,
    /// The address at which users reach the server. Without it, each request's headers say.
    pub public_url: Option<url::Url>,
    /// Takes each line of the log.
    pub log: fn(serde_json::Value),
}

pub struct Server {
    settings: Settings,
    storage: Arc<Storage>,
    tokens: Tokens,
    id_tokens: oidc::Verifier,
    projects: Mutex<HashMap<String, Arc<Project>>>,
    /// The bytes that the last collection left, plus those that this replica has received since.
    stored_bytes: AtomicU64,
    collecting: Mutex<()>,
    tls: Option<Tls>,
    http: http::Shared,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Server {
    pub fn new(storage: Storage, settings: Settings) -> Result<Self> {
        let storage = Arc::new(storage);
        let tls = settings.tls.as_ref().map(Tls::read).transpose()?;
        Ok(Self {
            settings,
            tokens: Tokens::new(storage.clone()),
            id_tokens: oidc::Verifier::new(storage.clone()),
            storage,
            projects: Mutex::default(),
            stored_bytes: AtomicU64::new(0),
            collecting: Mutex::default(),
            tls,
            http: http::Shared::default(),
        })
    }

    /// Serves until SIGINT or SIGTERM, and then lets the requests that have begun end.
    pub fn run(self, listener: TcpListener) -> Result<()> {
        let server = Arc::new(self);
        let (stop, stopped) = mpsc::channel::<()>();
        let collector = server.clone();
        // A collection may end at any point, so nothing waits for it.
        std::thread::spawn(move || collector.collect_for_ever());
        std::thread::scope(|scope| {
            let server = &server;
            scope.spawn(move || server.tidy_until(&stopped));
            // Dropping the sender ends that thread, before the scope waits for it.
            let _stop = stop;
            http::serve(server, listener, pages::routes(), pages::refusal)
        })?;
        server.log("stopped", json!({}));
        Ok(())
    }

    fn log(&self, event: &str, fields: serde_json::Value) {
        let mut line = json!({"time": jiff::Timestamp::now(), "event": event});
        for (name, value) in fields.as_object().into_iter().flatten() {
            line[name] = value.clone();
        }
        (self.settings.log)(line);
    }

    fn log_error(&self, work: &str, error: &Error) {
        self.log("error", json!({"work": work, "error": error.to_string()}));
    }

    fn project(&self, key: &str) -> Result<Arc<Project>> {
        let mut projects = locked(&self.projects);
        if let Some(known) = projects.get(key).filter(|known| !known.is_outdated()) {
            return Ok(known.clone());
        }
        let project = Arc::new(Project::new(self.storage.clone(), key)?);
        projects.insert(key.into(), project.clone());
        Ok(project)
    }

    fn all_projects(&self) -> Result<Vec<Arc<Project>>> {
        self.storage.folders("projects")?.iter().map(|key| self.project(key)).collect()
    }

    /// Merges each project's log, and writes its activity once a minute. It does both a last time when told to stop.
    fn tidy_until(&self, stopped: &mpsc::Receiver<()>) {
        const FLUSH: Duration = Duration::from_secs(60);
        let mut flushed = Instant::now();
        let mut is_last = false;
        while !is_last {
            is_last =
                stopped.recv_timeout(Duration::from_millis(250)) != Err(mpsc::RecvTimeoutError::Timeout);
            let is_due = is_last || flushed.elapsed() > FLUSH;
            if is_due {
                flushed = Instant::now();
            }
            let projects: Vec<_> = locked(&self.projects).values().cloned().collect();
            for project in projects {
                if is_due && let Err(error) = project.flush_activity() {
                    self.log_error("counting", &error);
                }
                if let Err(error) = project.tidy() {
                    self.log_error("merging the log", &error);
                }
            }
        }
    }
}
