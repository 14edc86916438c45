//! The commands that work on a run's record.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::{Build, Grants, Secrets};

pub const RUN: &str =
    "An id, a unique prefix of one, `last`, a bundle's path, or a run's address on the server";

#[derive(Args)]
pub struct Resume {
    #[arg(help = RUN)]
    pub run: String,
    /// Begin at this earlier step, by id, name or number
    #[arg(long, value_name = "STEP")]
    pub from: Option<String>,
    /// Use only the recording and the store
    #[arg(long)]
    pub offline: bool,
    /// Let a run that came in a bundle fetch what its recording lacks
    #[arg(long, conflicts_with = "offline")]
    pub online: bool,
    #[command(flatten)]
    pub grants: Grants,
    #[command(flatten)]
    pub secrets: Secrets,
}

pub const HAD_SECRETS: &str =
    "Share a run that was given secrets, though no scan finds every encoding of one";
pub const WITH_UNTRACKED: &str = "Share a run that holds files which git does not track";

/// What the user allows to leave the machine with a run.
#[derive(Args, Clone, Copy)]
pub struct Consent {
    #[arg(long, help = HAD_SECRETS)]
    pub had_secrets: bool,
    #[arg(long, help = WITH_UNTRACKED)]
    pub with_untracked: bool,
}

impl Build {
    pub fn consent(&self) -> Consent {
        Consent { had_secrets: self.had_secrets, with_untracked: self.with_untracked }
    }
}

#[derive(Args)]
pub struct Bundle {
    #[arg(help = RUN)]
    pub run: String,
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub output: PathBuf,
    /// Leave out what a replay can fetch again by its digest
    #[arg(long)]
    pub thin: bool,
    /// Replace FILE even if it is no bundle
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub consent: Consent,
}
