//! The commands that work on a run's record.

use clap::Args;

use super::{Grants, Secrets};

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
