//! `--executor slurm`: what a build tells its nodes, and the command that they run.

use std::env;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use clap::Parser;
use repro_cache::remote::Remote;
use repro_cache::{Lease, Store};
use repro_core::gpus::Gpus;
use repro_core::{Error, Interrupt, Result};
use repro_envs::Pins;
use repro_model::{Digest, Outcome, RunRecord};
use repro_plan::Plan;
use repro_runner::slurm::{Cluster, End, Fault, Messenger, Order, Settings};
use repro_runner::{Attempt, Options, Recorded, Runner};

use crate::args::{Arguments, Build, Command, Executor, Global, Placement};
use crate::failure::{BAD_INPUT, Exit, FAILED, INTERRUPTED, SUCCESS, classify};
use crate::io_error::cannot;
use crate::{settings, setup, sharing, signals, ui};

/// The variables that a node inherits: they say where programs, packages and servers are. A name that ends
/// with `_` is a prefix.
const INHERITED_VARIABLES: [&str; 14] = [
    "PATH",
    "HOME",
    "REPRO_",
    "CONDARC",
    "CONDA_CHANNEL_ALIAS",
    "PIP_",
    "UV_",
    "DOCKER_CONFIG",
    "SSL_CERT_",
    "GIT_SSL_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

fn is_inherited(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let fits =
        |known: &&str| name.eq_ignore_ascii_case(known) || known.ends_with('_') && name.starts_with(known);
    is_plain && INHERITED_VARIABLES.iter().any(fits)
}

/// Checks the options that say where cells run.
pub fn check(build: &Build) -> Result<()> {
    let Placement { executor, partition, time_limit, sbatch, spool, node_store } = &build.placement;
    if *executor == Executor::Local {
        let given = [
            ("--partition", partition.is_some()),
            ("--time-limit", time_limit.is_some()),
            ("--sbatch", !sbatch.is_empty()),
            ("--spool", spool.is_some()),
            ("--node-store", node_store.is_some()),
        ];
        return match given.into_iter().find(|(_, is_given)| *is_given) {
            Some((option, _)) => Err(Error::input(format!("{option} needs --executor slurm"))),
            None => Ok(()),
        };
    }
    if let Some(word) = sbatch.iter().find(|word| !word.starts_with('-')) {
        return Err(Error::with_hint(
            format!("--sbatch: `{word}` is no option"),
            "write it as --sbatch=--NAME=VALUE",
        ));
    }
    if node_store.as_ref().is_some_and(|path| !path.starts_with('/')) {
        return Err(Error::input("--node-store needs an absolute path"));
    }
    Ok(())
}

/// Returns the cluster that the options describe, or `None` if the cells run on this machine.
pub fn cluster(global: &Global, build: &Build) -> Result<Option<Cluster>> {
    check(build)?;
    let Placement { executor, partition, time_limit, sbatch, spool, node_store } = &build.placement;
    if *executor == Executor::Local {
        return Ok(None);
    }
    if settings::server(global)?.is_none() {
        ui::note("without a server, each node builds its own layers: set REPRO_REMOTE to share them");
    }
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let settings = Settings {
        program: env::current_exe().map_err(cannot("find the path of this program"))?,
        arguments: build.node_options(global),
        variables: variables.filter(|(name, _)| is_inherited(name)).collect(),
        partition: partition.clone(),
        minutes: *time_limit,
        sbatch: sbatch.clone(),
        spool: spool.clone().map_or_else(settings::spool, Ok)?,
        node_store: node_store
            .clone()
            .unwrap_or(format!("/var/tmp/repro-{}-%N", rustix::process::getuid().as_raw())),
    };
    Cluster::new(settings).map(Some)
}

/// Runs one cell, as the Slurm job whose folder this is.
pub fn job(folder: &Path) -> Exit {
    let interrupt = signals::watch()?;
    let messenger = Messenger::new(folder)?;
    let mut end = None;
    let mut code = FAILED;
    let ended = messenger.during(|| {
        super::store::within_limit(|| {
            end = Some(
                run_order(folder, &messenger, interrupt, &mut code)
                    .unwrap_or_else(|cause| End::Broke(fault(&cause))),
            );
            Ok(if interrupt.is_cancelled() { INTERRUPTED } else { code })
        })
    })?;
    // An abort means that Slurm sent SIGTERM. The submitter then asks Slurm, which knows the reason.
    if let Some(end) = end
        && !interrupt.is_aborted()
    {
        messenger.end(end)?;
    }
    Ok(ended)
}

fn fault(cause: &Error) -> Fault {
    let (code, hint) = classify(cause);
    Fault { is_input: code == BAD_INPUT, message: cause.to_string(), hint: hint.map(String::from) }
}

fn run_order(folder: &Path, reporter: &Messenger, interrupt: &Interrupt, code: &mut u8) -> Result<End> {
    let _span = tracing::info_span!("slurm_job").entered();
    let order = Order::take(folder)?;
    env::set_current_dir(&order.directory).map_err(|cause| {
        Error::Machine(format!(
            "this node does not see the project at {}: {cause}",
            order.directory.display()
        ))
    })?;
    let words = ["repro", "build", "--all"].map(String::from).into_iter().chain(order.arguments.clone());
    let Ok(Arguments { command: Command::Build(build), global }) = Arguments::try_parse_from(words) else {
        return Err(Error::Machine("this node's repro does not know the build's options".into()));
    };
    let project = repro_git::Project::find(".".as_ref())?
        .within(order.event.real.as_ref().and_then(|real| real.address()));
    create_private_store(&settings::home()?)?;
    let rev = build.situation.rev.as_deref();
    let plan = Plan::new(project, &global.workflows, rev, order.event.clone(), settings::home)?;
    let basic =
        setup::options(&build.steps, Pins::detached(Some(&order.lock), setup::policy(&build.steps))?)?;
    let gpus = basic.gpus.clone().map(|asked| if asked == Gpus::None { asked } else { allotted_gpus() });
    let options = &Options { secrets: order.secrets.clone(), gpus, ..basic };
    let store = &settings::patient_store(&global, &plan.project.id, build.steps.offline)?;
    let lease = store.lease()?;
    let result = match order.carry_out(
        &Runner { plan: &plan, store, options, reporter, interrupt },
        &lease,
        folder,
    )? {
        Attempt::Ran(result) => result,
        Attempt::Broke(cause) => return Err(cause),
        Attempt::Refused(cause) => return Ok(End::Refused(fault(&cause))),
    };
    *code = if result.result == Outcome::Success { SUCCESS } else { FAILED };
    let record = result.record.as_ref().filter(|record| record.rootfs.is_some() && !interrupt.is_aborted());
    let shared = share(store, &lease, record.ok_or(Error::Interrupted)?, &build)?;
    order.deliver(&plan, &lease, folder, &result, &shared)
}

fn allotted_gpus() -> Gpus {
    let numbers =
        env::var("SLURM_JOB_GPUS").ok().and_then(|numbers| numbers.parse().ok()).unwrap_or(Gpus::All);
    // A driver that cannot be used is reported when the cell asks for it.
    match repro_core::GpuDriver::find() {
        Ok(Some(driver)) => driver.allotted(numbers),
        _ => numbers,
    }
}

/// Creates the node's store, and checks its owner. It may lie in a shared folder such as `/var/tmp`, where
/// another user could have created it first.
fn create_private_store(home: &Path) -> Result<()> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::Machine(format!(
            "{} cannot be this node's store: {cause}. Choose another with --node-store",
            home.display()
        ))
    };
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(home).map_err(|cause| unusable(&cause))?;
    let user = rustix::process::getuid().as_raw();
    let owner = fs_err::symlink_metadata(home).map_err(|cause| unusable(&cause))?.uid();
    if [user, 0].contains(&owner) { Ok(()) } else { Err(unusable(&"it is another user's")) }
}

/// Sends the server what other nodes can use, and returns the layers that the server then has.
fn share(store: &Store, lease: &Lease, record: &RunRecord, build: &Build) -> Result<Vec<Digest>> {
    let recorded = Recorded::load(lease, record.clone())?;
    let inputs = &recorded.inputs;
    let may_leave = sharing::Refusal::of(&recorded, build.consent()).is_none();
    let push = |remote: &Remote| {
        remote.push_layers(lease, inputs, &())?;
        match (may_leave, build.push) {
            // Only the node knows the indexes that the run read.
            (true, true) => remote.push_run(lease, record, inputs, &()).map(drop),
            (true, false) => remote.push_entries(lease, record, inputs, &()).map(drop),
            (false, _) => Ok(()),
        }
    };
    let Some(remote) = store.remote() else { return Ok(Vec::new()) };
    if remote.if_possible(push)?.is_none() {
        return Ok(Vec::new());
    }
    Ok(inputs.environment.layers.iter().map(|layer| layer.id.0).collect())
}
