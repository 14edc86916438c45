//! `repro push` and `repro pull`, and the push at the end of a build.

use repro_cache::remote::{Pushed, Remote, RunAddress};
use repro_cache::{Examiner, Lease, Store, size};
use repro_model::{Deviation, RunInputs, RunRecord};
use repro_runner::{Error, Recorded, Result};
use serde_json::json;
use url::Url;

use crate::args::Global;
use crate::failure::{Exit, SUCCESS};
use crate::ui::{self, Gauge, plain};
use crate::{json, settings};

const LISTED: usize = 50;

pub fn server(global: &Global) -> Result<Url> {
    settings::server(global)?
        .ok_or_else(|| Error::with_hint("there is no server", "pass --remote URL, or set REPRO_REMOTE"))
}

/// Why a run may not leave the machine.
pub fn why_kept(Recorded { record, inputs }: &Recorded, had_secrets: bool) -> Option<String> {
    let names: Vec<&str> =
        inputs.secrets.iter().map(String::as_str).filter(|name| *name != "GITHUB_TOKEN").collect();
    let why = format!(
        "run {} was given the secrets {}, and no scan finds every encoding of one",
        record.id,
        names.join(", ")
    );
    (!names.is_empty() && !had_secrets).then_some(why)
}

fn send(
    remote: &Remote,
    lease: &Lease,
    Recorded { record, inputs }: &Recorded,
    gauge: &Gauge,
) -> repro_cache::Result<Pushed> {
    let RunInputs { untracked, .. } = inputs;
    if !untracked.is_empty() {
        let lines = repro_model::first_of(LISTED, untracked.iter()).join("\n  ");
        ui::note(&format!("run {} holds files that git does not track:\n  {lines}", record.id));
    }
    let pushed = remote.push_run(lease, record, inputs, gauge)?;
    if let Some(causes) = Deviation::describe_all(&lease.store().deviations(record, &Examiner::default())) {
        ui::note(&format!("run {} does not speak for its commit: {causes}", record.id));
    }
    for key in &pushed.private_entries {
        ui::note(&format!("the entry `{key}` stays on this machine: it came of edits, --skip or --as-of"));
    }
    Ok(pushed)
}

pub fn push(global: &Global, name: &str, had_secrets: bool) -> Exit {
    let (address, store) = (server(global)?, settings::store()?);
    let lease = store.lease()?;
    let recorded = super::recorded::load(global, &lease, name)?;
    if let Some(why) = why_kept(&recorded, had_secrets) {
        return Err(Error::with_hint(why, "to push it all the same, pass --had-secrets").into());
    }
    let remote = settings::remote(address, &recorded.record.project, true)?;
    let Pushed { url, entries, private_entries } = send(&remote, &lease, &recorded, &Gauge::new("Pushing")?)?;
    let (id, sent) = (&recorded.record.id, remote.sent());
    let document = json!({"run": id, "url": url, "entries": entries, "private_entries": private_entries, "sent_bytes": sent});
    ui::answer(global.json, &document, &plain(&format!("Run {id} is at {url} ({} sent)", size(sent))));
    Ok(SUCCESS)
}

/// Returns the run's address. What goes wrong is only a warning.
pub fn push_built(store: &Store, record: &RunRecord, had_secrets: bool) -> Option<String> {
    let attempt = || {
        let (lease, gauge) = (store.lease()?, Gauge::new("Pushing")?);
        let recorded = Recorded::load(&lease, record.clone())?;
        let work = |remote: &Remote| match why_kept(&recorded, had_secrets) {
            Some(why) => {
                ui::warning(&format!("{why}. Without --had-secrets, only its layers are pushed"));
                remote.push_layers(&lease, &recorded.inputs, &gauge).map(|()| None)
            }
            None => send(remote, &lease, &recorded, &gauge).map(|pushed| Some(pushed.url)),
        };
        Result::<_>::Ok(
            store.remote().map(|remote| remote.if_possible(work)).transpose()?.flatten().flatten(),
        )
    };
    attempt().inspect_err(|fault| ui::warning(&format!("run {} was not pushed: {fault}", record.id))).ok()?
}

/// `name` is a run's address, or the start of its id.
pub fn fetch(global: &Global, store: &Store, name: &str) -> Result<RunRecord> {
    let project = super::project()?.id;
    let (remote, mut found);
    if name.contains("://") {
        let invalid = || {
            Error::input(format!("`{name}` is not a run's address, which ends with /projects/KEY/runs/ID"))
        };
        let address = RunAddress::parse(name).ok_or_else(invalid)?;
        if let Some(own) = settings::server(global)?.filter(|own| own.origin() != address.server.origin()) {
            let [own, other] = [&own, &address.server].map(|url| url.origin().ascii_serialization());
            let hint = format!("if it is for both, pass --remote {other}");
            return Err(Error::with_hint(
                format!("the token is for {own}, and is not sent to {other}"),
                hint,
            ));
        }
        remote = settings::remote(address.server.clone(), &project, true)?;
        found = remote.runs_at(&address)?;
    } else {
        remote = settings::remote(server(global)?, &project, true)?;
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

pub fn pull(global: &Global, name: &str) -> Exit {
    let store = settings::store()?;
    let run = super::runs::judged(&store, fetch(global, &store, name)?, &Examiner::default());
    let text = format!("Run {} of {} is in the store: `repro replay {0}` repeats it", run.id, run.cell);
    ui::answer(global.json, &json!({"cells": [json::run(&run)]}), &plain(&text));
    Ok(SUCCESS)
}
