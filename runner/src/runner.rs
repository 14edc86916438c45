//! The options of a command, and the plan that they apply to.

use std::path::{Path, PathBuf};

use repro_cache::Store;
use repro_core::{
    Error, Event, Gpus, Host, Interrupt, NetworkOptions, Reporter, Resources, Result, Secrets, read_text,
};
use repro_envs::{Pins, Sources};
use repro_model::Outcome;
use repro_plan::{Plan, Planner};
use serde_json::Value;

use crate::trial::Trial;

const MAX_NEEDS_BYTES: usize = 8 << 20;

pub struct Options {
    pub secrets: Secrets,
    pub sources: Sources,
    pub pins: Pins,
    /// The `if` of the selected jobs is ignored, and so is whether their workflow has the event.
    pub force: bool,
    pub no_needs: bool,
    /// The results and outputs of needed jobs, which then do not run.
    pub needs: Option<Value>,
    /// A needed cell that is not selected does not run, and its last green run stands for it.
    pub reuse_needs: bool,
    /// How many cells run at a time.
    pub jobs: usize,
    /// A matrix goes on after a cell of it has failed.
    pub no_fail_fast: bool,
    /// The server that has `owner/repository@ref`.
    pub actions_server: String,
    /// The ids or names of steps to leave out.
    pub skip: Vec<String>,
    pub no_step_cache: bool,
    /// The selection is broad, so a cell that cannot run is skipped rather than an error.
    pub all: bool,
    pub network: NetworkOptions,
    pub gpus: Option<Gpus>,
    /// The paths of the host that containers may mount.
    pub volumes: Vec<PathBuf>,
    pub resources: Resources,
    /// It is set while cells run only to try their pins.
    pub trial: Option<Trial>,
    /// What becomes of the kept files of the selected cells.
    pub keep: Keep,
    /// The time at which the clock of a shell starts.
    pub clock: Option<jiff::Timestamp>,
}

#[derive(Clone, Default)]
pub struct Keep {
    /// The ids of the selected cells. The jobs that they need run as in any build.
    pub cells: Vec<String>,
    /// They work among their kept files, and leave them for the next command.
    pub is_on: bool,
    /// Their kept files are dropped first.
    pub is_fresh: bool,
}

impl Options {
    /// The options of a command that is given none.
    pub fn new(sources: Sources, pins: Pins, actions_server: String) -> Self {
        Self {
            secrets: Secrets::default(),
            sources,
            pins,
            force: false,
            no_needs: false,
            needs: None,
            reuse_needs: false,
            jobs: 1,
            no_fail_fast: false,
            actions_server,
            skip: Vec::new(),
            no_step_cache: false,
            all: false,
            network: NetworkOptions::default(),
            gpus: None,
            volumes: Vec::new(),
            resources: Resources::default(),
            keep: Keep::default(),
            clock: None,
            trial: None,
        }
    }

    /// The same options, with another lock.
    pub fn with_pins(&self, pins: Pins) -> Self {
        Self {
            pins,
            secrets: self.secrets.clone(),
            sources: self.sources.clone(),
            needs: self.needs.clone(),
            actions_server: self.actions_server.clone(),
            skip: self.skip.clone(),
            network: self.network.clone(),
            gpus: self.gpus.clone(),
            volumes: self.volumes.clone(),
            trial: self.trial.clone(),
            keep: self.keep.clone(),
            ..*self
        }
    }

    pub fn read_needs(path: &Path) -> Result<Value> {
        let fault = |cause: &dyn std::fmt::Display| Error::input(format!("{}: {cause}", path.display()));
        let needs: Value =
            serde_json::from_str(&read_text(path, MAX_NEEDS_BYTES)?).map_err(|cause| fault(&cause))?;
        let is_sound = |job: &Value| {
            job.is_object() && serde_json::from_value::<Option<Outcome>>(job["result"].clone()).is_ok()
        };
        if !needs.as_object().is_some_and(|jobs| jobs.values().all(is_sound)) {
            return Err(fault(&r#"expected {"JOB": {"result": "success", "outputs": {...}}}"#));
        }
        Ok(needs)
    }

    /// This machine, with what the options grant.
    pub fn host<'a>(
        &'a self,
        store: &'a Store,
        reporter: &'a dyn Reporter,
        interrupt: &'a Interrupt,
    ) -> Host<'a> {
        Host {
            store,
            reporter,
            interrupt,
            secrets: &self.secrets,
            sources: &self.sources,
            pins: &self.pins,
            actions_server: &self.actions_server,
            network: &self.network,
            gpus: self.gpus.as_ref(),
            volumes: &self.volumes,
            resources: self.resources,
        }
    }
}

/// Builds, opens, exports or pins the cells of a plan. Each of those commands has a module.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub plan: &'a Plan,
    pub store: &'a Store,
    pub options: &'a Options,
    pub reporter: &'a dyn Reporter,
    pub interrupt: &'a Interrupt,
}

impl<'a> Runner<'a> {
    pub fn host(&self) -> Host<'a> {
        self.options.host(self.store, self.reporter, self.interrupt)
    }

    pub fn planner(&self) -> Planner<'a> {
        let Options { skip, force, no_needs, .. } = self.options;
        Planner { plan: self.plan, host: self.host(), skip, force: *force, no_needs: *no_needs }
    }

    pub(crate) fn report(&self, event: Event) {
        self.reporter.report(event);
    }
}
