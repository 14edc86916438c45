//! `repro push` and `repro pull`, and the push at the end of a build.

use repro_cache::remote::{Pushed, Remote, RunAddress};
use repro_cache::{Examiner, Lease, Store, size};
use repro_model::{Deviation, RunRecord, Taken};
use repro_runner::{Error, Recorded, Result};
use serde_json::json;
use url::Url;

use crate::args::{Consent, Global};
use crate::failure::{Exit, SUCCESS};
use crate::ui::{self, Gauge, plain};
use crate::{json, settings};

const LISTED: usize = 50;

pub fn server(global: &Global) -> Result<Url> {
    settings::server(global)?
        .ok_or_else(|| Error::with_hint("there is no server", "pass --remote URL, or set REPRO_REMOTE"))
}

/// Why a run may not leave the machine, in a bundle or a push.
pub enum Kept {
    Untracked(String),
    HadSecrets(String),
}

impl Kept {
    pub fn of(recorded: &Recorded, consent: Consent) -> Option<Self> {
        let id = &recorded.record.id;
        let untracked = untracked_files(recorded);
        if !untracked.is_empty() && !consent.with_untracked {
            let lines = repro_model::first_of(LISTED, untracked.iter()).join("\n  ");
            return Some(Self::Untracked(format!(
                "run {id} holds files that git does not track:\n  {lines}"
            )));
        }
        let names = recorded.inputs.secrets.iter().map(String::as_str).filter(|name| *name != "GITHUB_TOKEN");
        let names = names.collect::<Vec<_>>().join(", ");
        let why = format!("run {id} was given the secrets {names}, and no scan finds every encoding of one");
        (!names.is_empty() && !consent.had_secrets).then_some(Self::HadSecrets(why))
    }

    /// The cause, and the option that overrides it.
    pub fn parts(&self) -> (&str, &'static str) {
        match self {
            Self::Untracked(why) => (why, "--with-untracked"),
            Self::HadSecrets(why) => (why, "--had-secrets"),
        }
    }

    fn error(&self) -> Error {
        let (why, option) = self.parts();
        let remedy = match self {
            Self::Untracked(_) => "commit or ignore them, and build again. To share them all the same",
            Self::HadSecrets(_) => "to share it all the same",
        };
        Error::with_hint(why, format!("{remedy}, pass {option}"))
    }
}

/// A run has them only if it checked the project out, or took an action from it.
fn untracked_files(Recorded { inputs, .. }: &Recorded) -> Vec<&String> {
    let has_project = inputs.sources.is_some()
        || inputs.taken.values().flatten().any(|taken| matches!(taken, Taken::Checkout { .. }))
        || inputs.actions.values().any(|action| action.commit.is_empty());
    inputs.untracked.iter().filter(|path| has_project && *path != repro_envs::LOCK_FILE).collect()
}

pub fn check_may_leave(recorded: &Recorded, consent: Consent) -> Result<()> {
    Kept::of(recorded, consent).map_or(Ok(()), |kept| Err(kept.error()))
}

fn send(
    remote: &Remote,
    lease: &Lease,
    Recorded { record, inputs }: &Recorded,
    gauge: &Gauge,
) -> repro_cache::Result<Pushed> {
    let pushed = remote.push_run(lease, record, inputs, gauge)?;
    if let Some(causes) = Deviation::describe_all(&lease.store().deviations(record, &Examiner::default())) {
        ui::note(&format!("run {} does not speak for its commit: {causes}", record.id));
    }
    for key in &pushed.private_entries {
        ui::note(&format!("the entry `{key}` stays on this machine: it came of edits, --skip or --as-of"));
    }
    Ok(pushed)
}

pub fn push(global: &Global, name: &str, consent: Consent) -> Exit {
    let (address, store) = (server(global)?, settings::store()?);
    let lease = store.lease()?;
    let recorded = super::recorded::load(global, &lease, name)?;
    check_may_leave(&recorded, consent)?;
    let remote = settings::remote(address, &recorded.record.project, true)?;
    let Pushed { url, entries, private_entries } = send(&remote, &lease, &recorded, &Gauge::new("Pushing")?)?;
    let (id, sent) = (&recorded.record.id, remote.sent());
    let document = json!({"run": id, "url": url, "entries": entries, "private_entries": private_entries, "sent_bytes": sent});
    ui::answer(global.json, &document, &plain(&format!("Run {id} is at {url} ({} sent)", size(sent))));
    Ok(SUCCESS)
}

/// Returns the run's address. Untracked files are an error, and whatever else goes wrong is only a warning.
pub fn push_built(store: &Store, record: &RunRecord, consent: Consent) -> Result<Option<String>> {
    let mut refusal = None;
    let mut attempt = || {
        let lease = store.lease()?;
        let recorded = Recorded::load(&lease, record.clone())?;
        let kept = Kept::of(&recorded, consent);
        if let Some(kept @ Kept::Untracked(_)) = &kept {
            refusal = Some(kept.error());
            return Ok(None);
        }
        let gauge = Gauge::new("Pushing")?;
        let work = |remote: &Remote| match kept.as_ref().map(Kept::parts) {
            Some((why, option)) => {
                ui::warning(&format!("{why}. Without {option}, only its layers are pushed"));
                remote.push_layers(&lease, &recorded.inputs, &gauge).map(|()| None)
            }
            None => send(remote, &lease, &recorded, &gauge).map(|pushed| Some(pushed.url)),
        };
        Result::<_>::Ok(
            store.remote().map(|remote| remote.if_possible(work)).transpose()?.flatten().flatten(),
        )
    };
    let url =
        attempt().inspect_err(|fault| ui::warning(&format!("run {} was not pushed: {fault}", record.id)));
    refusal.map_or(Ok(url.ok().flatten()), Err)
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
