//! Finds earlier runs: in the store, in a bundle, or on the team's server.

use std::path::Path;

use repro_cache::remote::RunAddress;
use repro_cache::{Lease, LegacyRunExaminer, RunQuery, Store};
use repro_core::{Error, Result};
use repro_envs::{LOCK_FILE, Pins, Policy};
use repro_model::{Outcome, RunRecord};
use repro_runner::Recorded;

use crate::args::{Global, Grants, Secrets};
use crate::progress::{Gauge, Live};
use crate::{settings, setup, signals, ui};

/// Finds a run as [`find`] does, and holds all that it takes to run it. What a thin bundle left out is fetched.
pub fn load(global: &Global, lease: &Lease, name: &str) -> Result<Recorded> {
    make_whole(global, lease, find(global, lease.store(), name)?)
}

/// Finds a run only to read its inputs, its sources and its logs. It fetches nothing for a thin bundle.
pub fn read(global: &Global, lease: &Lease, name: &str) -> Result<Recorded> {
    let record = find(global, lease.store(), name)?;
    Ok(Recorded { inputs: lease.inputs_to_read(&record)?, record })
}

/// Under `--offline`, makes a thin bundle's run whole from the store alone or fails, so that [`load`] fetches nothing.
pub fn check_offline(global: &Global, name: &str, offline: bool) -> Result<()> {
    if offline {
        let store = settings::store()?;
        let run = find(global, &store, name)?;
        complete(global, &store, &run, true)?;
    }
    Ok(())
}

/// Does for a run that has been found what [`load`] does.
pub fn make_whole(global: &Global, lease: &Lease, mut record: RunRecord) -> Result<Recorded> {
    if record.imported.is_some() {
        complete(global, lease.store(), &record, false)?;
        // Completing a run changes its record, in this process or in another.
        let query = RunQuery { project: None, id_prefix: record.id.as_str(), limit: 1 };
        record = lease.store().runs(query)?.pop().unwrap_or(record);
    }
    let mut recorded = Recorded::load(lease, record)?;
    recorded.take_failure_of_replay(lease)?;
    recorded.differing_layers().iter().for_each(|warning| ui::warning(warning));
    Ok(recorded)
}

/// Gets what the run's thin bundle left out, if it came in one.
fn complete(global: &Global, store: &Store, run: &RunRecord, offline: bool) -> Result<()> {
    if !store.is_thin(&run.id) {
        return Ok(());
    }
    // The lock of the project that the user stands in may vouch for layers. A replay does not depend on that lock, so
    // one that cannot be read counts as none.
    let project = setup::project()?;
    let policy = || Policy { offline, ..Policy::default() };
    let lock = fs_err::read_to_string(project.root.join(LOCK_FILE)).ok();
    let pins = Pins::detached(lock.as_deref(), policy()).or_else(|_| Pins::detached(None, policy()))?;
    let options = setup::basic_options(&Secrets::default(), &Grants::default(), pins)?;
    let store = &settings::shared_store(global, &project.id, offline || lock.is_none())?;
    let reporter = &Live::new(None);
    Recorded::complete(&options.host(store, reporter, signals::watch()?), &store.lease()?, &run.id)
}

/// Fills in the run's deviations, which records of an older format lack, so that it can be shown as clean or
/// not.
pub fn with_deviations(store: &Store, run: RunRecord, examiner: &LegacyRunExaminer) -> RunRecord {
    RunRecord { deviations: Some(store.deviations(&run, examiner)), ..run }
}

/// Finds the run that the user named. `last` is the store's latest run if that came from another machine,
/// else the project's latest. An id may belong to any project.
pub fn find(global: &Global, store: &Store, name: &str) -> Result<RunRecord> {
    // An id wins over a file of the same name.
    let is_id = name.len() <= 8 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut found = match name {
        "last" => {
            let project = setup::project()?.id;
            let foreign = latest(store, None)?.filter(|run| run.is_foreign);
            foreign.into_iter().chain(latest(store, Some(&project))?).take(1).collect()
        }
        address if address.contains("://") => vec![fetch(global, store, address)?],
        path if !is_id && Path::new(path).is_file() => {
            vec![store.lease()?.read_bundle(path.as_ref(), &Gauge::new("Reading the bundle")?)?]
        }
        prefix => store.runs(RunQuery { project: None, id_prefix: &prefix.to_lowercase(), limit: 2 })?,
    };
    match (found.pop(), found.is_empty()) {
        (Some(run), true) => Ok(run),
        (Some(_), false) => {
            Err(Error::with_hint(format!("several runs start with `{name}`"), "give more of the id"))
        }
        (None, _) => Err(Error::with_hint(
            format!("there is no run or bundle `{name}`"),
            "`repro runs` lists the project's runs",
        )),
    }
}

/// Finds the latest run that is no trial, so that `last` means the same after a search as before it.
fn latest(store: &Store, project: Option<&str>) -> Result<Option<RunRecord>> {
    let mut limit = 1;
    loop {
        let runs = store.runs(RunQuery { project, id_prefix: "", limit })?;
        let is_all = runs.len() < limit as usize;
        match runs.into_iter().find(|run| !run.is_trial()) {
            None if !is_all => limit *= 32,
            found => return Ok(found),
        }
    }
}

/// Pulls a run from the server. `name` is the run's address, or the start of its id.
pub fn fetch(global: &Global, store: &Store, name: &str) -> Result<RunRecord> {
    let project = setup::project()?.id;
    let remote;
    let mut found;
    if name.contains("://") {
        let invalid = || {
            Error::input(format!("`{name}` is not a run's address, which ends with /projects/KEY/runs/ID"))
        };
        let address = RunAddress::parse(name).ok_or_else(invalid)?;
        if let Some(own) = settings::server(global)?.filter(|own| own.origin() != address.server.origin()) {
            let own = own.origin().ascii_serialization();
            let other = address.server.origin().ascii_serialization();
            let hint = format!("if it is for both, pass --remote {other}");
            return Err(Error::with_hint(
                format!("the token is for {own}, and is not sent to {other}"),
                hint,
            ));
        }
        remote = settings::remote(address.server.clone(), &project, true)?;
        found = remote.runs_at(&address)?;
    } else {
        remote = settings::remote(settings::required_server(global)?, &project, true)?;
        found = remote.find_runs(name)?;
    }
    match (found.pop(), found.is_empty()) {
        (Some(run), true) => Ok(remote.pull_run(&store.lease()?, &run, &Gauge::new("Pulling")?)?),
        (Some(_), false) => Err(Error::with_hint(
            format!("several runs on the server start with `{name}`"),
            "give its address",
        )),
        (None, _) => Err(remote.fault(format!("it has no run `{name}`, or has evicted it")).into()),
    }
}

/// Finds the latest clean, successful run of the same cell that was made on this machine.
pub fn last_green(store: &Store, red: &RunRecord) -> Option<RunRecord> {
    green_runs(store, red).next()
}

/// Lists all such runs, the newest first.
pub fn green_runs(store: &Store, like: &RunRecord) -> impl Iterator<Item = RunRecord> {
    let runs =
        store.runs(RunQuery { project: Some(&like.project), id_prefix: "", limit: 1000 }).unwrap_or_default();
    let examiner = LegacyRunExaminer::default();
    let is_green = move |run: &RunRecord| {
        run.cell == like.cell
            && run.result == Some(Outcome::Success)
            && run.repeats.is_none()
            && !run.is_foreign
            && store.deviations(run, &examiner).is_empty()
    };
    runs.into_iter().filter(is_green)
}
