//! The options that concern images, volumes and GPUs.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use repro_runner::gpus::Gpus;

use super::{SELECTOR, Situation, Steps, Words, words};

/// What of this machine a cell may use.
#[derive(Args, Clone, Default)]
pub struct Devices {
    /// Grant NVIDIA GPUs. `none` runs a cell that asks for them without any
    #[arg(long, value_name = "all|none|N,...")]
    pub gpus: Option<Gpus>,
    /// Grant a path of this machine that a container's `volumes` ask for
    #[arg(long = "allow-volume", value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub volumes: Vec<PathBuf>,
}

impl Devices {
    /// The options that grant these again.
    pub fn options(&self) -> Words {
        [words("--gpus", self.gpus.as_ref().map(Gpus::to_string)), words("--allow-volume", &self.volumes)]
            .concat()
    }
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
