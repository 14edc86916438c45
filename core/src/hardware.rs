//! Describes the parts of this machine that could change a run's outcome.

use std::io::{BufRead, BufReader};

use repro_model::Host;

use crate::GpuDriver;

/// Describes this machine. `granted` has the GPUs that the run may use.
pub fn describe(granted: Option<&GpuDriver>) -> Host {
    // Only the first processor is read, since the others are taken to be the same.
    let lines = fs_err::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let first: Vec<String> = lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let field = |names: [&str; 2]| {
        let mut pairs = first.iter().filter_map(|line| line.split_once(':'));
        pairs.find(|(name, _)| names.contains(&name.trim())).map_or("", |(_, value)| value.trim())
    };
    Host {
        architecture: std::env::consts::ARCH.into(),
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        processor: field(["model name", "CPU part"]).into(),
        features: field(["flags", "Features"]).split_whitespace().map(String::from).collect(),
        cores: std::thread::available_parallelism().map_or(0, usize::from),
        driver: granted.map(|driver| driver.version.clone()).unwrap_or_default(),
        gpus: granted.iter().flat_map(|driver| &driver.cards).map(|card| card.model.clone()).collect(),
    }
}
