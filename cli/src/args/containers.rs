//! The options that concern images, volumes and hardware.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use repro_core::gpus::Gpus;

use super::{SELECTOR, Situation, Steps};

/// What of this machine a cell may use.
#[derive(Args, Clone, Default)]
pub struct Devices {
    /// Grant NVIDIA GPUs. `none` runs a cell that asks for them without any
    #[arg(long, value_name = "all|none|N,...")]
    pub gpus: Option<Gpus>,
    /// Grant a path of this machine that a container's `volumes` ask for
    #[arg(long = "allow-volume", value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub volumes: Vec<PathBuf>,
    /// Give each cell at most this many cores
    #[arg(long, value_name = "N")]
    pub cpus: Option<NonZeroUsize>,
    /// Give each cell at most this much memory, such as 7GB, and no swap
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub memory: Option<u64>,
}

fn memory(text: &str) -> Result<u64, &'static str> {
    // With less, the sandbox itself would be killed, and no step.
    const LEAST: u64 = 32_000_000;
    Some(super::size(text)?).filter(|bytes| *bytes >= LEAST).ok_or("a cell needs at least 32MB")
}

#[derive(Args)]
pub struct Export {
    #[arg(long, value_name = "SELECTOR", help = SELECTOR)]
    pub cell: String,
    /// The OCI image layout to write, or to add the image to
    #[arg(short, long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub output: PathBuf,
    /// The image's name within the layout
    #[arg(long, default_value = "latest")]
    pub tag: String,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub situation: Situation,
}
