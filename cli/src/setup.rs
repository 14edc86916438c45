//! Turns the command line into the runner's project, plan and options.

use std::env;

use repro_core::{Error, NetworkOptions, Resources, Result, Secrets};
use repro_envs::{Pins, Policy, Sources};
use repro_git::Project;
use repro_plan::{EventOptions, Plan};
use repro_runner::Options;

use crate::args::{self, Global, Grants, Situation, Steps};
use crate::{settings, ui, users};

pub fn project() -> Result<Project> {
    Ok(Project::find(".".as_ref())?.within(settings::real_run().and_then(|real| real.address())))
}

pub fn plan(global: &Global, situation: &Situation) -> Result<Plan> {
    let _span = tracing::info_span!("plan").entered();
    Plan::new(project()?, &global.workflows, situation.rev.as_deref(), event(situation)?, settings::home)
}

pub fn event(situation: &Situation) -> Result<EventOptions> {
    let mut event = EventOptions {
        name: situation.event.clone(),
        git_ref: situation.git_ref.clone(),
        inputs: situation.inputs.clone(),
        vars: situation.vars.clone(),
        ..EventOptions::default()
    };
    if let Some(path) = &situation.payload {
        event.read_payload(path)?;
    }
    // With --rev, the commit must not pass for that of the run on GitHub, whose ref has caches.
    if situation.rev.is_none()
        && let Some(real) = settings::real_run()
    {
        event.follow(real)?;
    }
    Ok(event)
}

/// Selects cells with `choose`. If that fails, broken workflows are the likely cause, so their errors are
/// shown in full. Otherwise each broken workflow gets one line.
pub fn select<'a, T>(plan: &'a Plan, choose: impl FnOnce(&'a Plan) -> Result<T>) -> Result<T> {
    let mut faults: Vec<_> = plan.faults().collect();
    // With no cells at all, a fault says more than "no cell matches" would.
    let chosen = match faults.pop_if(|_| plan.cells.is_empty()) {
        Some((file, fault)) => Err(Error::Workflow(file.clone(), fault.clone().into())),
        None => choose(plan),
    };
    if chosen.is_err() {
        for (file, fault) in faults {
            ui::diagnostic(file, fault);
        }
        return chosen;
    }
    faults.dedup_by_key(|(file, _)| &file.path);
    for (file, fault) in faults {
        ui::warning(&format!("{} has errors, which `repro cells` shows: {fault}", file.path));
    }
    chosen
}

pub fn policy(steps: &Steps) -> Policy {
    Policy { locked: steps.locked, offline: steps.offline, as_of: steps.as_of, ..Policy::default() }
}

/// Returns the options of `shell` and `export`, for which `--as-of` leaves the lock unchanged.
pub fn run_options(plan: &Plan, steps: &Steps) -> Result<Options> {
    options(steps, plan.pins(policy(steps), steps.as_of.is_some())?)
}

pub fn options(steps: &Steps, pins: Pins) -> Result<Options> {
    let mut options = basic_options(&steps.secrets, &steps.grants, pins)?;
    options.skip = steps.skip.clone();
    options.network.uses_host_network = steps.network.as_deref() == Some("host");
    options.no_step_cache = steps.no_step_cache;
    Ok(options)
}

/// Returns options with the user's secrets and grants, and the defaults for the rest.
pub fn basic_options(given: &args::Secrets, grants: &Grants, pins: Pins) -> Result<Options> {
    let mut secrets = Secrets::default();
    for file in &given.files {
        secrets.read_file(file)?;
    }
    for secret in &given.given {
        match secret.split_once('=') {
            Some((name, value)) => secrets.set(name, value)?,
            None => {
                let unset =
                    |_| Error::input(format!("--secret {secret}: the environment has no such variable"));
                secrets.set(secret, &env::var(secret).map_err(unset)?)?;
            }
        }
    }
    for warning in secrets.too_short() {
        ui::warning(&warning);
    }
    Ok(Options {
        secrets,
        network: NetworkOptions {
            uses_host_network: false,
            allow_writes: grants.allow_writes,
            hosts: grants.hosts.iter().cloned().collect(),
        },
        gpus: grants.devices.gpus.clone(),
        volumes: grants.devices.volumes.clone(),
        resources: Resources {
            ids: users::ids(),
            cores: grants.devices.cpus.map(usize::from),
            memory: grants.devices.memory,
        },
        ..Options::new(Sources::discover()?.adopt(), pins, settings::actions_server())
    })
}
