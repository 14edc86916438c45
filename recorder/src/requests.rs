//! Works out what a step asked for, from the indexes that it read and from what an observer saw at those moments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use repro_model::{EVERY_PACKAGE, Manager, PinRequest, Versions, normalised};

use crate::Recorder;

/// Looks into a step's sandbox to learn what its installers were asked for.
pub trait InstallObserver: Send + Sync {
    /// Returns what this manager's clients were asked to install. For conda and PyPI, the recorder calls it while a
    /// client waits for an index. apt reads its lists from the disk, so for apt it is called when the step has ended.
    fn requested(&self, manager: Manager) -> Requested;
}

/// Describes what an installer was asked for. Names are as the user wrote them, in lower case.
#[derive(Debug, Default, PartialEq)]
pub struct Requested {
    /// The packages that the command names itself, or in a file.
    pub names: BTreeSet<String>,
    /// The version specifiers that stand beside each name.
    pub specifiers: BTreeMap<String, BTreeSet<String>>,
    /// The named packages are to be upgraded.
    pub upgrades: bool,
    /// The options that affect the choice of every package.
    pub options: BTreeSet<String>,
    /// The client installs the build tools of a source package, which one with a warm cache would not.
    pub is_for_build: bool,
}

impl Requested {
    fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|written| normalised(written) == normalised(name))
    }

    /// Returns the specifiers and options that apply to one package, as one line.
    fn asks(&self, name: &str, manager: Manager) -> String {
        let own = self.specifiers.iter().filter(|(written, _)| normalised(written) == normalised(name));
        let mut parts: BTreeSet<&str> = own.flat_map(|(_, all)| all).map(String::as_str).collect();
        if self.upgrades && self.is_named(name) {
            parts.insert("--upgrade");
        }
        // conda and apt do not say which packages they looked at, so their options get a request of their own.
        if manager == Manager::Pypi || name == EVERY_PACKAGE {
            parts.extend(self.options.iter().map(String::as_str));
        }
        let (options, specifiers): (Vec<&str>, Vec<&str>) =
            parts.iter().partition(|part| part.starts_with("--"));
        [specifiers, options].concat().join(" ")
    }
}

/// Records that a client read an index, and what it had been asked for at that moment.
pub struct Lookup {
    manager: Manager,
    /// The projects on a page of a Python index. Other indexes have every name.
    projects: BTreeSet<String>,
    requested: Arc<Requested>,
}

impl Lookup {
    fn requests(&self, met: &Versions) -> Vec<PinRequest> {
        let Self { manager, projects, requested } = self;
        let versions_of = |name: &str| met.get(&(*manager, name.into()));
        let mut names = requested.names.clone();
        if !requested.options.is_empty() {
            names.insert(EVERY_PACKAGE.into());
        }
        match manager {
            Manager::Pypi => {
                names = projects.clone();
                // From time to time pip looks for a newer release of itself.
                names.retain(|name| name != "pip" || requested.is_named(name) || versions_of(name).is_some());
                names.retain(|name| !requested.is_for_build || !requested.asks(name, *manager).is_empty());
            }
            Manager::Conda => {
                names.extend(met.keys().filter(|(own, _)| own == manager).map(|(_, name)| name.clone()));
            }
            Manager::Apt | Manager::Download => {}
        }
        let requests_for = |name: String| {
            let asks = requested.asks(&name, *manager);
            let versions =
                versions_of(&name).map_or(vec![None], |all| all.iter().cloned().map(Some).collect());
            let request = PinRequest { step: String::new(), manager: *manager, name, asks, got: None };
            versions.into_iter().map(move |got| PinRequest { got, ..request.clone() })
        };
        names.into_iter().flat_map(requests_for).collect()
    }
}

impl Recorder<'_> {
    /// Returns what the running installers were asked for. Call it while the client still waits for its answer.
    pub(crate) fn requested(&self, manager: Manager) -> Option<Requested> {
        self.settings.observer.as_ref().map(|observer| observer.requested(manager))
    }

    pub(crate) fn note_lookup(
        &self,
        manager: Manager,
        projects: BTreeSet<String>,
        requested: Option<Requested>,
    ) {
        let Some(requested) = requested else { return };
        let lookups = &mut self.state().lookups;
        // One command reads hundreds of pages, all for the same request.
        let known = lookups.last().map(|last| &last.requested).filter(|last| ***last == requested).cloned();
        lookups.push(Lookup { manager, projects, requested: known.unwrap_or_else(|| requested.into()) });
    }

    /// Counts the step's requests as met. They get the step's name from the job.
    pub(crate) fn note_requests(&self) {
        self.note_lookup(Manager::Apt, BTreeSet::new(), self.requested(Manager::Apt));
        let mut state = self.state();
        let met = state.met.versions();
        for lookup in std::mem::take(&mut state.lookups) {
            state.met.requests.extend(lookup.requests(&met));
        }
    }
}
