//! One module for each command, and what several share.

mod artifacts;
mod build;
mod cache;
mod cells;
mod ci;
mod cluster;
mod doctor;
mod export;
mod layer;
mod lock;
mod man;
mod recorded;
mod runs;
mod serve;
mod share;
mod shell;
mod store;

use std::env;

use clap::CommandFactory;
use repro_envs::{Pins, Policy, Sources, Update};
use repro_runner::{Error, EventOptions, NetworkOptions, Options, Plan, Project, Result, Secrets};

pub use self::recorded::last_green;
use crate::args::{self, Arguments, Command, Global, Grants, Situation, Steps};
use crate::failure::{Exit, SUCCESS};
use crate::settings;
use crate::ui::{self, Out};

pub fn run(Arguments { command, global }: &Arguments) -> Exit {
    if let Some(directory) = &global.directory {
        env::set_current_dir(directory)
            .map_err(|error| Error::input(format!("-C {}: {error}", directory.display())))?;
    }
    if settings::real_run().is_some() && matches!(command, Command::Build(_) | Command::Ci(args::Ci::Run)) {
        ui::github::guard_output();
    }
    match command {
        Command::Cells(situation) => cells::run(global, situation),
        Command::Build(arguments) => store::within_limit(|| build::run(global, arguments)),
        Command::Shell(arguments) => store::within_limit(|| shell::run(global, arguments)),
        Command::Lock(arguments) => store::within_limit(|| lock::run(global, arguments)),
        Command::Export(arguments) => store::within_limit(|| export::run(global, arguments)),
        Command::Replay { run, secrets, devices } => {
            store::within_limit(|| recorded::replay(global, run, secrets, devices))
        }
        Command::Resume(arguments) => store::within_limit(|| recorded::resume(global, arguments)),
        Command::Diff { before, after } => recorded::diff(global, before, after),
        Command::Bundle(arguments) => recorded::bundle(global, arguments),
        Command::Push { run, consent } => share::push(global, run, *consent),
        Command::Pull { run } => store::within_limit(|| share::pull(global, run)),
        Command::Serve(arguments) => serve::serve(arguments),
        Command::Token(arguments) => serve::token(global, arguments),
        Command::Artifacts(arguments) => artifacts::run(global, arguments),
        Command::Cache(arguments) => cache::run(global, arguments),
        Command::Store(command) => store::run(global, command),
        Command::Layer(command) => layer::run(global, command),
        Command::Runs { limit } => runs::list(global, *limit),
        Command::Show { run } => runs::show(global, run),
        Command::Logs { run, step } => runs::logs(global, run, step.as_deref()),
        Command::Ci(command) => ci::run(global, command),
        Command::SlurmJob { folder } => cluster::job(folder),
        Command::Doctor => doctor::run(global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "repro", &mut script);
            Out::Stdout.raw(&script);
            Ok(SUCCESS)
        }
        Command::Man { output } => man::run(output),
    }
}

fn project() -> Result<Project> {
    Ok(Project::find(".".as_ref())?.within(settings::real_run().as_ref()))
}

fn plan(global: &Global, situation: &Situation) -> Result<Plan> {
    Plan::new(project()?, &global.workflows, situation.rev.as_deref(), event(situation)?, settings::home)
}

fn event(situation: &Situation) -> Result<EventOptions> {
    let mut event = EventOptions {
        name: situation.event.clone(),
        git_ref: situation.git_ref.clone(),
        inputs: situation.inputs.clone(),
        vars: situation.vars.clone(),
        ..EventOptions::default()
    };
    situation.payload.as_deref().map(|path| event.read_payload(path)).transpose()?;
    // Another commit must not pass for the real run's, whose ref has caches.
    settings::real_run().filter(|_| situation.rev.is_none()).map(|real| event.follow(real)).transpose()?;
    Ok(event)
}

/// Makes a selection. If it fails, broken workflows are the likely cause, so they are shown in full.
/// Otherwise each gets a line.
fn select<'a, T>(plan: &'a Plan, choose: impl FnOnce(&'a Plan) -> Result<T>) -> Result<T> {
    let mut faults: Vec<_> = plan.faults().collect();
    let chosen = match faults.pop_if(|_| plan.cells.is_empty()) {
        Some((file, fault)) => Err(Error::Workflow(file.clone(), fault.clone().into())),
        None => choose(plan),
    };
    if chosen.is_err() {
        faults.iter().for_each(|(file, fault)| ui::diagnostic(file, fault));
        return chosen;
    }
    faults.dedup_by_key(|(file, _)| &file.path);
    for (file, fault) in faults {
        ui::warning(&format!("{} has errors, which `repro cells` shows: {fault}", file.path));
    }
    chosen
}

fn policy(steps: &Steps) -> Policy {
    Policy { locked: steps.locked, offline: steps.offline, as_of: steps.as_of, update: Update::Nothing }
}

/// The options of `shell`, for which `--as-of` leaves the lock unchanged.
fn run_options(plan: &Plan, steps: &Steps) -> Result<Options> {
    options(steps, plan.pins(policy(steps), steps.as_of.is_some())?)
}

fn options(steps: &Steps, pins: Pins) -> Result<Options> {
    let mut options = basic_options(&steps.secrets, &steps.grants, pins)?;
    (options.skip, options.network.is_hosts) = (steps.skip.clone(), steps.network.as_deref() == Some("host"));
    options.no_step_cache = steps.no_step_cache;
    Ok(options)
}

fn basic_options(given: &args::Secrets, grants: &Grants, pins: Pins) -> Result<Options> {
    let mut secrets = Secrets::default();
    given.files.iter().try_for_each(|file| secrets.read_file(file))?;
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
    secrets.too_short().for_each(|warning| ui::warning(&warning));
    Ok(Options {
        secrets,
        sources: Sources::discover()?,
        pins,
        network: NetworkOptions {
            is_hosts: false,
            allow_writes: grants.allow_writes,
            hosts: grants.hosts.iter().cloned().collect(),
        },
        gpus: grants.devices.gpus.clone(),
        volumes: grants.devices.volumes.clone(),
        skip: Vec::new(),
        no_step_cache: false,
        force: false,
        no_needs: false,
        needs: None,
        jobs: 1,
        cluster: None,
        no_fail_fast: false,
        actions_server: settings::actions_server(),
        all: false,
    })
}
