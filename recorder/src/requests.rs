//! Works out what a step asked for, from the indexes that it read and from what a witness saw at those moments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use repro_model::{EVERY_PACKAGE, Manager, PinRequest, Versions, normalised};

use crate::Recorder;

/// Sees the step from the side of its sandbox.
pub trait Witness: Send + Sync {
    /// What the clients of that manager are asking for. For conda and PyPI the recorder calls it while one waits
    /// for an index. apt reads its lists from the disk, so for apt it is called when the step has ended.
    fn wishes(&self, manager: Manager) -> Wishes;
}

/// Names are as the user wrote them, in lower case.
#[derive(Debug, Default, PartialEq)]
pub struct Wishes {
    /// The packages that the command names itself, or in a file.
    pub names: BTreeSet<String>,
    /// The version specifiers that stand beside each name.
    pub specifiers: BTreeMap<String, BTreeSet<String>>,
    /// The named packages are to be upgraded.
    pub upgrades: bool,
    /// The options that sway the choice of every package.
    pub options: BTreeSet<String>,
    /// The client installs the build tools of a source package, which one with a warm cache would not.
    pub is_for_build: bool,
}

impl Wishes {
    fn is_named(&self, name: &str) -> bool {
        self.names.iter().any(|written| normalised(written) == normalised(name))
    }

    fn asks(&self, name: &str, manager: Manager) -> String {
        let own = self.specifiers.iter().filter(|(written, _)| normalised(written) == normalised(name));
        let mut parts: BTreeSet<&str> = own.flat_map(|(_, all)| all).map(String::as_str).collect();
        parts.extend((self.upgrades && self.is_named(name)).then_some("--upgrade"));
        // conda and apt do not say which packages they looked at, so their options get a request of their own.
        if manager == Manager::Pypi || name == EVERY_PACKAGE {
            parts.extend(self.options.iter().map(String::as_str));
        }
        let (options, specifiers): (Vec<&str>, Vec<&str>) =
            parts.iter().partition(|part| part.starts_with("--"));
        [specifiers, options].concat().join(" ")
    }
}

/// One reading of an index.
pub struct Lookup {
    manager: Manager,
    /// The projects on a page of a Python index. Other indexes have every name.
    projects: BTreeSet<String>,
    wishes: Arc<Wishes>,
}

impl Lookup {
    fn requests(&self, met: &Versions) -> Vec<PinRequest> {
        let Self { manager, projects, wishes } = self;
        let versions_of = |name: &str| met.get(&(*manager, name.into()));
        let mut names = wishes.names.clone();
        names.extend((!wishes.options.is_empty()).then(|| EVERY_PACKAGE.into()));
        match manager {
            Manager::Pypi => {
                names = projects.clone();
                // From time to time pip looks for a newer release of itself.
                names.retain(|name| name != "pip" || wishes.is_named(name) || versions_of(name).is_some());
                names.retain(|name| !wishes.is_for_build || !wishes.asks(name, *manager).is_empty());
            }
            Manager::Conda => {
                names.extend(met.keys().filter(|(own, _)| own == manager).map(|(_, name)| name.clone()));
            }
            Manager::Apt | Manager::Download => {}
        }
        let requests_for = |name: String| {
            let asks = wishes.asks(&name, *manager);
            let versions =
                versions_of(&name).map_or(vec![None], |all| all.iter().cloned().map(Some).collect());
            let request = PinRequest { step: String::new(), manager: *manager, name, asks, got: None };
            versions.into_iter().map(move |got| PinRequest { got, ..request.clone() })
        };
        names.into_iter().flat_map(requests_for).collect()
    }
}

impl Recorder<'_> {
    pub(crate) fn note_lookup(&self, manager: Manager, projects: BTreeSet<String>) {
        let Some(witness) = &self.settings.witness else { return };
        let wishes = witness.wishes(manager);
        let lookups = &mut self.state().lookups;
        // One command reads hundreds of pages, all with the same wishes.
        let known = lookups.last().map(|last| &last.wishes).filter(|last| ***last == wishes).cloned();
        lookups.push(Lookup { manager, projects, wishes: known.unwrap_or_else(|| wishes.into()) });
    }

    /// Counts the step's requests as met. They get the step's name from the job.
    pub(crate) fn note_requests(&self) {
        self.note_lookup(Manager::Apt, BTreeSet::new());
        let mut state = self.state();
        let met = state.met.versions();
        for lookup in std::mem::take(&mut state.lookups) {
            state.met.requests.extend(lookup.requests(&met));
        }
    }
}
