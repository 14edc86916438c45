//! The machine that a run is on, and what its user grants to the run.

use std::collections::HashMap;
use std::path::PathBuf;

use repro_cache::{Lease, Store};
use repro_envs::{Observer, Pins, Progress, Session, Sources};
use repro_sandbox::Network;

use crate::{Event, Gpus, HTTP, Interrupt, Reporter, Resources, Secrets};

/// The resources and permissions of a run. They come from the command line and the settings, never from a record.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub store: &'a Store,
    pub reporter: &'a dyn Reporter,
    pub interrupt: &'a Interrupt,
    pub secrets: &'a Secrets,
    /// The mirrors that packages come from.
    pub sources: &'a Sources,
    /// The lock, and how it may be used.
    pub pins: &'a Pins,
    /// The server from which `owner/repository@ref` is fetched.
    pub actions_server: &'a str,
    pub network: &'a NetworkOptions,
    pub gpus: Option<&'a Gpus>,
    /// The paths of this machine that containers may mount.
    pub volumes: &'a [PathBuf],
    pub resources: Resources,
}

#[derive(Clone, Default)]
pub struct NetworkOptions {
    /// Steps share the host's network, and nothing is recorded.
    pub uses_host_network: bool,
    pub allow_writes: bool,
    /// Maps a host name to the `ADDRESS:PORT` that its requests go to.
    pub hosts: HashMap<String, String>,
}

impl Host<'_> {
    pub fn report(&self, event: Event) {
        self.reporter.report(event);
    }

    pub fn note(&self, text: &str) {
        self.report(Event::Note(text));
    }

    pub fn warn(&self, text: &str) {
        self.report(Event::Warning(text));
    }

    /// Shows that work of unknown size has begun. [`Event::TaskEnded`] ends it.
    pub fn begin_task(&self, title: impl Into<String>) {
        self.progress(Progress::Task { title: title.into(), bytes: None });
    }

    /// Returns what `repro_envs` needs to find or build layers. `lease` holds those layers afterwards.
    pub fn session<'s>(&'s self, lease: &'s Lease<'s>) -> Session<'s> {
        Session {
            lease,
            network: &HTTP,
            observer: self,
            sources: self.sources,
            pins: self.pins,
            ownership: repro_cache::Ownership::Ignored,
        }
    }

    /// Returns the kind of network that a job's sandboxes get.
    pub fn sandbox_network(&self) -> Network {
        if self.network.uses_host_network { Network::Host } else { Network::Gateway }
    }
}

impl Observer for Host<'_> {
    fn progress(&self, progress: Progress) {
        self.report(Event::Progress(progress));
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.is_cancelled()
    }
}
