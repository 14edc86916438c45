//! Decides whether a run may leave the machine, and sends it to the team's server.

use repro_cache::remote::{Pushed, Remote};
use repro_cache::{Lease, LegacyRunExaminer, Store};
use repro_core::{Error, Result};
use repro_model::{Deviation, RunRecord, Taken};
use repro_runner::Recorded;

use crate::args::Consent;
use crate::progress::Gauge;
use crate::ui;

/// How many untracked files a message names.
const LISTED: usize = 50;

/// Why a run may not leave the machine, in a bundle or a push.
pub enum Refusal {
    Untracked(String),
    HadSecrets(String),
}

impl Refusal {
    pub fn of(recorded: &Recorded, consent: Consent) -> Option<Self> {
        let id = &recorded.record.id;
        let untracked = untracked_files(recorded);
        if !untracked.is_empty() && !consent.with_untracked {
            let lines = repro_model::first_of(LISTED, untracked.iter()).join("\n  ");
            return Some(Self::Untracked(format!(
                "run {id} holds files that git does not track:\n  {lines}"
            )));
        }
        // GitHub's own token expires with its job, so it needs no consent.
        let names = recorded.inputs.secrets.iter().map(String::as_str).filter(|name| *name != "GITHUB_TOKEN");
        let names = names.collect::<Vec<_>>().join(", ");
        let why = format!("run {id} was given the secrets {names}, and no scan finds every encoding of one");
        (!names.is_empty() && !consent.had_secrets).then_some(Self::HadSecrets(why))
    }

    pub fn reason(&self) -> &str {
        match self {
            Self::Untracked(reason) | Self::HadSecrets(reason) => reason,
        }
    }

    /// Returns the option that overrides this refusal.
    pub fn option(&self) -> &'static str {
        match self {
            Self::Untracked(_) => "--with-untracked",
            Self::HadSecrets(_) => "--had-secrets",
        }
    }

    fn error(&self) -> Error {
        let remedy = match self {
            Self::Untracked(_) => "commit or ignore them, and build again. To share them all the same",
            Self::HadSecrets(_) => "to share it all the same",
        };
        Error::with_hint(self.reason(), format!("{remedy}, pass {}", self.option()))
    }
}

/// Lists the untracked files that the run holds. It has some only if it checked the project out, or took an
/// action from it.
fn untracked_files(Recorded { inputs, .. }: &Recorded) -> Vec<&String> {
    let has_project = inputs.sources.is_some()
        || inputs.taken.values().flatten().any(|taken| matches!(taken, Taken::Checkout { .. }))
        || inputs.actions.values().any(|action| action.commit.is_empty());
    inputs.untracked.iter().filter(|path| has_project && *path != repro_envs::LOCK_FILE).collect()
}

pub fn check_may_leave(recorded: &Recorded, consent: Consent) -> Result<()> {
    Refusal::of(recorded, consent).map_or(Ok(()), |refusal| Err(refusal.error()))
}

/// Pushes a run, and tells the user what stays behind.
pub fn send(
    remote: &Remote,
    lease: &Lease,
    Recorded { record, inputs }: &Recorded,
    gauge: &Gauge,
) -> repro_cache::Result<Pushed> {
    let pushed = remote.push_run(lease, record, inputs, gauge)?;
    if let Some(causes) =
        Deviation::describe_all(&lease.store().deviations(record, &LegacyRunExaminer::default()))
    {
        ui::note(&format!("run {} does not speak for its commit: {causes}", record.id));
    }
    for key in &pushed.private_entries {
        ui::note(&format!("the entry `{key}` stays on this machine: it came of edits, --skip or --as-of"));
    }
    Ok(pushed)
}

/// Pushes a run at the end of a build, and returns its address. Untracked files are an error, and whatever
/// else goes wrong is only a warning.
pub fn push_built(store: &Store, record: &RunRecord, consent: Consent) -> Result<Option<String>> {
    let mut untracked = None;
    let mut attempt = || -> Result<Option<String>> {
        let lease = store.lease()?;
        let recorded = Recorded::load(&lease, record.clone())?;
        let refusal = Refusal::of(&recorded, consent);
        if let Some(refusal @ Refusal::Untracked(_)) = &refusal {
            untracked = Some(refusal.error());
            return Ok(None);
        }
        let gauge = Gauge::new("Pushing")?;
        let Some(remote) = store.remote() else { return Ok(None) };
        let push = |remote: &Remote| match &refusal {
            Some(refusal) => {
                ui::warning(&format!(
                    "{}. Without {}, only its layers are pushed",
                    refusal.reason(),
                    refusal.option()
                ));
                remote.push_layers(&lease, &recorded.inputs, &gauge)?;
                Ok(None)
            }
            None => Ok(Some(send(remote, &lease, &recorded, &gauge)?.url)),
        };
        Ok(remote.if_possible(push)?.flatten())
    };
    let url = attempt().unwrap_or_else(|fault| {
        ui::warning(&format!("run {} was not pushed: {fault}", record.id));
        None
    });
    untracked.map_or(Ok(url), Err)
}
