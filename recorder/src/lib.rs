//! A sandbox's only way out. It records, pins and replays HTTP and HTTPS.
//!
//! `server` takes connections on an async runtime, and hands each request to a thread of its own. There `route`
//! finds the answer: on the tape, in the store, or upstream. `deliver` sends it, and notes the exchange.
//!
//! Bodies wait in the lease's working space until the run ends. Only then is every secret known that they must
//! not hold, and only then do they enter the store.
//!
//! A package or a download is *met* once a step has fetched or installed it. What a run has met becomes its pins.

mod apt;
mod archives;
mod authority;
mod bodies;
mod call;
mod cargo;
mod conda;
mod deliver;
mod dns;
mod downloads;
mod forward;
mod git;
mod guard;
mod live;
mod local;
mod mirrors;
mod npm;
mod outgoing;
mod pypi;
mod pypi_page;
mod recording;
mod refetch;
mod refuse;
mod releases;
mod requests;
mod route;
mod server;
mod tape;
mod trim;
mod upstream;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use indexmap::IndexSet;
use jiff::Timestamp;
use repro_cache::{Lease, Result, Screen};
use repro_model::{Digest, Exchange, Manager, PinName, StepPins, Versions};

pub use crate::archives::Archives;
pub use crate::authority::Authority;
use crate::bodies::Bodies;
pub use crate::bodies::tree_of_bodies;
pub use crate::cargo::yank_newer_versions;
pub use crate::git::{Packets, copy_pack};
pub use crate::guard::is_private;
pub use crate::live::Live;
pub use crate::local::{LOCAL_HOST, LocalRequest, LocalResponse};
pub use crate::mirrors::{Mirror, Mirrors, Protocol};
pub use crate::pypi::Distribution;
pub use crate::recording::Recording;
pub use crate::refetch::{FileSource, Unfetched};
pub use crate::releases::IndexReader;
pub use crate::requests::{InstallObserver, Requested};
use crate::server::Server;
pub use crate::server::{AttachedGateway, GatewaySockets};
use crate::tape::Tape;
pub use crate::trim::{ListedFile, PythonPage, trim_conda_index, trim_npm_document};
use crate::upstream::Upstream;

/// Only the user's own options go in here. A record gives nothing but the tape and the pins.
#[derive(Default)]
pub struct Settings {
    /// Maps a host name to the `ADDRESS:PORT` that gets its requests, as plain HTTP.
    pub hosts: HashMap<String, String>,
    pub allow_writes: bool,
    pub offline: bool,
    /// No pin may be added, so a stored index that has all the pins is as good as a new one.
    pub locked: bool,
    /// Fetches again whatever the store knows only by its address.
    pub refresh: bool,
    /// Hides the packages that were released after this time.
    pub as_of: Option<Timestamp>,
    /// The same for crates and the commits of branches. They have no pins, so a day that only the lock has is not theirs.
    pub unpinned_as_of: Option<Timestamp>,
    pub pins: StepPins,
    /// Hides the releases that lie outside a range, also in the steps that have no pins.
    pub holds: Option<Box<dyn Holds>>,
    /// During these steps, the indexes of conda and PyPI are not narrowed to the pins.
    pub unpinned_steps: Option<RangeInclusive<usize>>,
    /// Tells what steps ask installers for. Without one, no such request is noted.
    pub observer: Option<Arc<dyn InstallObserver>>,
    /// Gives up on a server that falls silent. A step's own client decides that for itself.
    pub limits_silence: bool,
    pub archives: Archives,
    pub mirrors: Mirrors,
    /// Holds an earlier run's exchanges, which answer requests before any server does.
    pub tape: Option<Vec<Exchange>>,
    /// The tape and the pins are someone else's, so the digests that they name are not believed.
    pub is_foreign: bool,
}

/// Ranges of versions that packages must stay within. Equal ones have equal debug output.
pub trait Holds: std::fmt::Debug + Send + Sync {
    fn admits(&self, manager: Manager, name: &str, version: &str) -> bool;

    /// Whether the package is held to one release, which is then offered even if it has been yanked.
    fn is_exact(&self, manager: Manager, name: &str) -> bool;
}

pub struct Recorder<'a> {
    settings: Settings,
    bodies: Bodies<'a>,
    tape: Tape,
    server: Server,
    upstream: Upstream,
    lists: Mutex<apt::Lists>,
    state: Arc<Mutex<State>>,
    /// Whether the current step is one of [`Settings::unpinned_steps`].
    is_unpinned: AtomicBool,
    local_calls: Mutex<VecDeque<LocalRequest>>,
}

#[derive(Default)]
struct State {
    step: usize,
    exchanges: Vec<Exchange>,
    notices: IndexSet<String>,
    fault: Option<Fault>,
    /// The packages and files that steps have fetched or installed.
    met: StepPins,
    /// The system of a container that shares the job's own gateway.
    system: Option<String>,
    /// For each pinned name that an index was narrowed for, whether any index had the pinned file.
    narrowed: HashMap<PinName, bool>,
    /// Lists each time that the current step read an index.
    lookups: Vec<requests::Lookup>,
    /// The Python packages that steps installed after reading an index.
    installed: Versions,
    pypi: pypi::Seen,
    conda: conda::Seen,
    /// Maps the tip of a branch to its commit of the day, if it had one.
    dated_tips: HashMap<String, Option<String>>,
    /// Maps the target of each redirect to the address that the step first asked for.
    redirects: HashMap<String, String>,
    /// The addresses whose answers no pin holds, and which may differ in the next run.
    live: IndexSet<Live>,
}

/// Why a run cannot go on.
#[derive(Debug)]
pub enum Fault {
    /// A pinned file has changed. `name` is what `repro lock --update` takes.
    Moved {
        url: String,
        name: String,
        expected: Digest,
        found: Digest,
    },
    /// [`Settings::as_of`] cannot be kept, for this reason.
    Undated(String),
    Store(repro_cache::Error),
}

/// Tells what a step has installed in the sandbox. Requests do not, since a client with a warm cache makes none.
pub trait Installed {
    /// The Python distributions that this step installed.
    fn distributions(&self) -> Vec<Distribution>;
    /// The contents of the files in `conda-meta` that this step wrote.
    fn conda_records(&self) -> Vec<serde_json::Value>;
    /// The name, version and architecture of each package that this step had dpkg install.
    fn debs(&self) -> BTreeSet<[String; 3]>;
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Recorder<'a> {
    /// Creates a recorder whose name server resolves every name to `address`.
    pub fn new(
        lease: &'a Lease<'a>,
        mut settings: Settings,
        authority: Authority,
        address: Ipv4Addr,
    ) -> Result<Self> {
        let state = Arc::<Mutex<State>>::default();
        let server =
            Server::new(authority, address, settings.hosts.keys().cloned().collect(), state.clone())?;
        let taped = settings.tape.iter().flatten().filter_map(|exchange| Some(exchange.body?.0));
        let bodies = Bodies::new(lease, settings.is_foreign.then(|| taped.collect()))?;
        Ok(Self {
            tape: Tape::new(settings.tape.take()),
            bodies,
            settings,
            server,
            upstream: Upstream::default(),
            lists: Mutex::default(),
            state,
            is_unpinned: AtomicBool::new(false),
            local_calls: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// Returns the pins that the indexes of conda and PyPI are narrowed to in the current step.
    fn index_pins(&self) -> &StepPins {
        static NONE: LazyLock<StepPins> = LazyLock::new(StepPins::default);
        if self.is_unpinned.load(Ordering::SeqCst) { &NONE } else { &self.settings.pins }
    }

    /// Answers requests while `work` runs.
    pub fn serve_during<T>(&self, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while let Some(call) = self.server.next_call() {
                    scope.spawn(move || self.serve(call));
                }
            });
            // Stops those threads even if `work` panics, or the scope would wait for ever.
            let _stop = self.server.stop.drop_guard_ref();
            work()
        })
    }

    /// Returns the authority's certificate, in PEM.
    pub fn certificate(&self) -> &str {
        self.server.certificate()
    }

    /// Starts listening at a sandbox's gateway.
    pub fn attach(&self, sockets: GatewaySockets) -> std::io::Result<AttachedGateway> {
        self.server.attach(sockets)
    }

    pub fn begin_step(&self, position: usize) {
        let is_unpinned =
            self.settings.unpinned_steps.as_ref().is_some_and(|steps| steps.contains(&position));
        self.is_unpinned.store(is_unpinned, Ordering::SeqCst);
        let mut state = self.state();
        state.step = position;
        state.system = None;
        state.narrowed.clear();
    }

    /// Works out what the step has installed on a system, and what it asked for. `None` is the job's own system.
    pub fn end_step(&self, installed: &dyn Installed, system: Option<String>) {
        self.note_debs(&installed.debs(), system);
        self.note_conda(installed);
        self.note_pypi(installed);
        self.note_requests();
    }

    /// Returns the Python packages that steps have installed from an index since the last call.
    pub fn take_installed(&self) -> Versions {
        std::mem::take(&mut self.state().installed)
    }

    /// Says which system the apt packages are for that come through the job's own gateway, until the step ends.
    pub fn set_system(&self, system: Option<String>) {
        self.state().system = system;
    }

    /// Returns what has been met so far, and forgets it, so that the caller can tell what later work meets.
    pub fn take_used_pins(&self) -> StepPins {
        std::mem::take(&mut self.state().met)
    }

    /// Counts these as met.
    pub fn add_used_pins(&self, met: StepPins) {
        self.state().met.add(met);
    }

    /// Returns how many requests have been answered.
    pub fn answered(&self) -> usize {
        self.state().exchanges.len()
    }

    /// Reports whether a notice or a fault is waiting, or whether any answer from number `first` on was cut short,
    /// refused, or a server's error.
    pub fn had_trouble_since(&self, first: usize) -> bool {
        let state = self.state();
        !state.notices.is_empty()
            || state.fault.is_some()
            || state.exchanges.iter().skip(first).any(tape::is_trouble)
    }

    /// Counts these as the current step's. The lease must hold their bodies.
    pub fn add_exchanges(&self, exchanges: Vec<Exchange>) {
        let State { step, exchanges: all, .. } = &mut *self.state();
        all.extend(exchanges.into_iter().map(|exchange| Exchange { step: *step, ..exchange }));
    }

    /// Returns the messages for the user since the last call, such as refusals.
    pub fn take_notices(&self) -> IndexSet<String> {
        std::mem::take(&mut self.state().notices)
    }

    pub fn take_fault(&self) -> Option<Fault> {
        self.state().fault.take()
    }

    /// Returns the pinned names that this step's indexes were narrowed for, and whether each pinned file was listed.
    pub fn narrowed(&self) -> HashMap<PinName, bool> {
        self.state().narrowed.clone()
    }

    /// Returns what the steps have installed and downloaded so far, except anything that holds a secret.
    pub fn met(&self, screen: &Screen) -> StepPins {
        let mut met = self.state().met.clone();
        met.downloads.retain(|file| {
            !screen.finds(format!("{file:?}"))
                && recording::masked_url(&file.url, screen) == file.url
                && !self.bodies.holds_secret(file.sha256, screen)
        });
        for packages in [&mut met.apt, &mut met.conda, &mut met.pypi] {
            packages.retain(|package| !screen.finds(format!("{package:?}")));
        }
        met.requests.retain(|request| !screen.finds(format!("{request:?}")));
        met
    }
}

impl State {
    fn notice(&mut self, text: String) {
        const MAX_NOTICES: usize = 20;
        if self.notices.len() < MAX_NOTICES {
            self.notices.insert(text);
        }
    }

    fn note_narrowed(&mut self, name: PinName, is_offered: bool) {
        *self.narrowed.entry(name).or_default() |= is_offered;
    }
}
