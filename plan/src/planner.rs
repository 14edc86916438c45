//! Makes a [`JobSpec`] of a planned cell.

use std::collections::BTreeMap;
use std::sync::Arc;

use repro_builtins::ActionLocation;
use repro_cache::Lease;
use repro_containers::Volume;
use repro_core::{Event, Host, Result};
use repro_workflow::WorkflowCall;
use repro_workflow::expr::Context;

use crate::configure::own_action;
use crate::spec::names_of_step;
use crate::{
    CachePolicy, Definition, JobSpec, PinMode, Plan, PlannedCell, PlannedWorkflow, fetch, github, with_matrix,
};

/// A plan, with the options that decide which of its jobs and steps run.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub plan: &'a Plan,
    pub host: Host<'a>,
    /// The ids or names of steps to leave out.
    pub skip: &'a [String],
    /// The `if` of the selected jobs is ignored, and so is whether their workflow has the event.
    pub force: bool,
    /// The jobs that the selected ones need do not run.
    pub no_needs: bool,
}

impl Planner<'_> {
    /// Makes the cell's spec, without GPUs. `context` is the workflow's context, with `needs`.
    pub fn spec(&self, cell: &PlannedCell, context: &Context) -> Result<JobSpec> {
        let Self { plan, host, .. } = *self;
        let workflow = &cell.workflow;
        let trigger = &workflow.trigger;
        let context = with_matrix(context, &cell.cell)
            .with("runner", github::runner_context(context, &cell.cell.runs_on))
            .with("job", github::job_context(host.pins, cell, context));
        let mut cache =
            CachePolicy::new(&trigger.git_ref, &trigger.payload, self.skip, host.pins.policy.as_of);
        cache.mode = cell.cache_mode();
        cache.is_private |= plan.revision.edits.is_any;
        let mut spec = JobSpec {
            project: plan.project.id.clone(),
            sha: plan.revision.sha.clone(),
            commit_time: plan.revision.commit_time,
            event: trigger.name.clone(),
            git_ref: trigger.git_ref.clone(),
            payload: trigger.payload.clone(),
            short_name: workflow.short_name.clone(),
            home: workflow.home().cloned(),
            build: workflow.build().map_or((0, 0), |(run, number)| (run.number(), number)),
            declared: plan.declared(&cell.cell, &context)?,
            given_secrets: host.secrets.clone(),
            passed_secrets: workflow.passed_secrets(host.secrets)?,
            replacements: plan.config.actions.clone(),
            is_foreign: false,
            resources: host.resources,
            cache,
            ..JobSpec::new(workflow.file.clone(), cell.cell.clone(), context)
        };
        spec.declared.spec.latest = host.pins.latest_ubuntu(spec.id());
        spec.left_out = self.steps_left_out(&spec);
        // Offline, a nightly job keeps its pins, since it cannot get newer releases.
        spec.pins = self.pin_mode(&spec, spec.event == "schedule" && !host.pins.policy.offline);
        spec.read_containers()?;
        if let Some(container) = &spec.container {
            // With a range of ids, the container would leave files in the user's folder that the user cannot delete.
            let is_of_host =
                |volume: &Volume| volume.source.as_ref().is_some_and(|source| source.starts_with('/'));
            if !host.volumes.is_empty()
                && container.volumes.iter().any(|volume| volume.is_writable && is_of_host(volume))
            {
                spec.resources.ids = None;
            }
        }
        spec.configure(&plan.config, &|path| plan.file(path));
        Ok(spec)
    }

    /// How the job's steps are pinned. A nightly job takes the newest releases, unless `repro.toml` says otherwise.
    pub fn pin_mode(&self, spec: &JobSpec, is_nightly: bool) -> PinMode {
        match spec.declared.pins {
            Some(false) => PinMode::Newest("repro.toml has `pins = false`"),
            None if is_nightly => PinMode::Newest("the event is `schedule`"),
            _ => PinMode::Following(self.host.pins.steps_of(spec.id())),
        }
    }

    fn steps_left_out(&self, spec: &JobSpec) -> BTreeMap<usize, String> {
        let mut left_out = BTreeMap::new();
        // `--skip` comes last, so that it is the reason for a step which both name.
        for (why, list) in [("skipped by repro.toml", &spec.declared.skip[..]), ("--skip", self.skip)] {
            for (position, step) in spec.steps().iter().enumerate().filter(|_| !list.is_empty()) {
                if names_of_step(position, step, &spec.context).iter().any(|name| list.contains(name)) {
                    left_out.insert(position, why.into());
                }
            }
        }
        left_out
    }

    /// Reads an action's definition from the project or the store, without fetching anything.
    pub fn peek(&self, location: &ActionLocation) -> Result<Option<Definition>> {
        let Self { plan, host, .. } = self;
        match location {
            ActionLocation::Workspace(folder)
            | ActionLocation::Beside(folder)
            | ActionLocation::Replaced(folder) => own_action(folder, &|path| plan.file(path)),
            ActionLocation::Remote { repository, git_ref, folder } => {
                let name = fetch::name_of(repository, git_ref);
                let tree = host.pins.action(&name).and_then(|pin| host.store.read_tree(pin.digest).ok());
                let tree = tree.unwrap_or_default();
                Definition::read(&format!("{name}/{folder}"), |file| {
                    fetch::file_in(host.store, &tree, folder, file)
                })
            }
        }
    }

    /// Returns the workflow that the cell calls. One from another repository is fetched and pinned.
    pub fn called(
        &self,
        lease: &Lease,
        cell: &PlannedCell,
        call: &WorkflowCall,
        context: &Context,
    ) -> Result<Arc<PlannedWorkflow>> {
        let store = self.host.store;
        let read = |repository: &str, git_ref: &str, path: &str| {
            let tree =
                fetch::repository(&self.host, lease, cell.cell.id.as_str(), repository, git_ref)?.digest;
            fetch::file_in(store, &store.read_tree(tree)?, "", path)
        };
        self.plan.called(cell, call, context, &read)
    }

    /// Warns of each `[[step]]` that matches no script in the plan's workflows.
    pub fn warn_about_config(&self) {
        let config = &self.plan.config;
        for warning in config.unused_steps(self.plan.cells.iter().flat_map(PlannedCell::steps)) {
            self.host.report(Event::Diagnostic(&config.file, &warning));
        }
    }
}
