//! `repro bisect`

use clap::Args;

use super::{Grants, RUN, SELECTOR, Secrets, Situation};

#[derive(Args)]
pub struct Bisect {
    #[arg(help = format!("A run that passed, or in which COMMAND passes. {RUN}"), required_unless_present = "since", requires = "red")]
    #[arg(conflicts_with_all = ["cell", "since", "Situation"])]
    pub green: Option<String>,
    /// A run of the same cell that failed
    pub red: Option<String>,
    #[arg(long, value_name = "SELECTOR", help = SELECTOR, requires = "since")]
    pub cell: Option<String>,
    /// Make the green run as of this day, and the red one as of today
    #[arg(long, value_name = "YYYY-MM-DD", requires = "cell")]
    pub since: Option<jiff::civil::Date>,
    /// Let runs that came from elsewhere use the network, which a search needs
    #[arg(long)]
    pub online: bool,
    #[command(flatten)]
    pub pace: Pace,
    /// Run this in the place of the step that failed, and no later step
    #[arg(last = true)]
    pub command: Vec<String>,
    #[command(flatten)]
    pub grants: Grants,
    #[command(flatten)]
    pub secrets: Secrets,
    #[command(flatten)]
    pub situation: Situation,
}

/// How a search runs its trials.
#[derive(Args)]
pub struct Pace {
    /// How many mixes are tried at a time [default: 1]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: Option<u16>,
    /// For a flaky cell: a mix is green only if it passes N times [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub repeat: Option<u16>,
}
