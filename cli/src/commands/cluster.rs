//! `--executor slurm`: what a build tells its nodes, and the command that they run.

use std::env;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use clap::Parser;
use repro_cache::remote::Remote;
use repro_cache::{Lease, Store};
use repro_envs::Pins;
use repro_model::{Digest, Outcome, RunRecord};
use repro_runner::gpus::Gpus;
use repro_runner::slurm::{Cluster, End, Fault, Messenger, Order, Settings};
use repro_runner::{Error, Interrupt, Options, Plan, Recorded, Result, Runner};

use crate::args::{Arguments, Build, Command, Executor, Global, Placement};
use crate::failure::{BAD_INPUT, Exit, FAILED, INTERRUPTED, SUCCESS, classify};
use crate::{settings, signals, ui};

/// The variables that say where programs, packages and servers are. One that ends with `_` stands for all that start so.
const PASSED: [&str; 14] = [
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

fn is_passed(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let fits =
        |known: &&str| name.eq_ignore_ascii_case(known) || known.ends_with('_') && name.starts_with(known);
    is_plain && PASSED.iter().any(fits)
}

/// `None` if cells run here.
pub fn cluster(global: &Global, build: &Build) -> Result<Option<Cluster>> {
    let Placement { executor, partition, time_limit, sbatch, spool, node_store } = &build.placement;
    if *executor == Executor::Local {
        let given = [
            ("--partition", partition.is_some()),
            ("--time-limit", time_limit.is_some()),
            ("--sbatch", !sbatch.is_empty()),
            ("--spool", spool.is_some()),
            ("--node-store", node_store.is_some()),
        ];
        let idle = given.into_iter().find(|(_, is_given)| *is_given);
        return idle
            .map_or(Ok(None), |(option, _)| Err(Error::input(format!("{option} needs --executor slurm"))));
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
    if build.dry_run {
        return Ok(None);
    }
    if settings::server(global)?.is_none() {
        ui::note("without a server, each node builds its own layers: set REPRO_REMOTE to share them");
    }
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let settings = Settings {
        program: env::current_exe()?,
        arguments: build.node_options(global),
        variables: variables.filter(|(name, _)| is_passed(name)).collect(),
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
    let (interrupt, messenger) = (signals::watch()?, Messenger::new(folder)?);
    let (mut end, mut code) = (None, FAILED);
    let ended = messenger.during(|| {
        super::store::within_limit(|| {
            end = Some(
                work(folder, &messenger, interrupt, &mut code)
                    .unwrap_or_else(|cause| End::Broke(fault(&cause))),
            );
            Ok(if interrupt.is_cancelled() { INTERRUPTED } else { code })
        })
    })?;
    // Slurm ends a job with SIGTERM, and knows better why.
    end.filter(|_| !interrupt.is_aborted()).map(|end| messenger.end(end)).transpose()?;
    Ok(ended)
}

fn fault(cause: &Error) -> Fault {
    let (code, hint) = classify(cause);
    Fault { is_input: code == BAD_INPUT, message: cause.to_string(), hint: hint.map(String::from) }
}

fn work(folder: &Path, reporter: &Messenger, interrupt: &Interrupt, code: &mut u8) -> Result<End> {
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
    let project = repro_runner::Project::find(".".as_ref())?.within(order.event.real.as_ref());
    claim(&settings::home()?)?;
    let rev = build.situation.rev.as_deref();
    let plan = Plan::new(project, &global.workflows, rev, order.event.clone(), settings::home)?;
    let basic =
        super::options(&build.steps, Pins::detached(Some(&order.lock), super::policy(&build.steps))?)?;
    let gpus = basic.gpus.clone().map(|asked| if asked == Gpus::None { asked } else { allotted_gpus() });
    let options = &Options { secrets: order.secrets.clone(), gpus, ..basic };
    let store = &settings::patient_store(&global, &plan.project.id, build.steps.offline)?;
    let lease = store.lease()?;
    let result =
        match order.carry_out(&Runner { plan: &plan, store, options, reporter, interrupt }, &lease, folder) {
            Ok(ran) => ran?,
            Err(cause) => return Ok(End::Refused(fault(&cause))),
        };
    *code = if result.result == Outcome::Success { SUCCESS } else { FAILED };
    let record = result.record.as_ref().filter(|record| record.rootfs.is_some() && !interrupt.is_aborted());
    let shared = share(store, &lease, record.ok_or(Error::Interrupted)?, &build)?;
    order.deliver(&plan, &lease, folder, &result, &shared)
}

fn allotted_gpus() -> Gpus {
    env::var("SLURM_JOB_GPUS").ok().and_then(|numbers| numbers.parse().ok()).unwrap_or(Gpus::All)
}

/// The store may lie where anyone could have made its folder first.
fn claim(home: &Path) -> Result<()> {
    let cannot = |cause: &dyn std::fmt::Display| {
        Error::Machine(format!(
            "{} cannot be this node's store: {cause}. Choose another with --node-store",
            home.display()
        ))
    };
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(home).map_err(|cause| cannot(&cause))?;
    let (user, owner) = (rustix::process::getuid().as_raw(), home.symlink_metadata()?.uid());
    if [user, 0].contains(&owner) { Ok(()) } else { Err(cannot(&"it is another user's")) }
}

/// Sends the server what other nodes can use, and returns the layers that it then has.
fn share(store: &Store, lease: &Lease, record: &RunRecord, build: &Build) -> Result<Vec<Digest>> {
    let recorded = Recorded::load(lease, record.clone())?;
    let (inputs, may_leave) =
        (&recorded.inputs, super::share::Kept::of(&recorded, build.consent()).is_none());
    let push = |remote: &Remote| {
        remote.push_layers(lease, inputs, &())?;
        match (may_leave, build.push) {
            // Only the node knows the indexes that the run read.
            (true, true) => remote.push_run(lease, record, inputs, &()).map(drop),
            (true, false) => remote.push_entries(lease, record, inputs, &()).map(drop),
            (false, _) => Ok(()),
        }
    };
    let is_pushed = store.remote().map(|remote| remote.if_possible(push)).transpose()?.flatten().is_some();
    Ok(inputs.environment.layers.iter().map(|layer| layer.id.0).filter(|_| is_pushed).collect())
}
