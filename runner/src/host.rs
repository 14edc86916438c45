//! What about this machine could change a run's outcome.

use std::io::{BufRead, BufReader};

use repro_model::Host;

use crate::gpus::Driver;

/// `granted` has the GPUs that the run may use.
pub fn describe(granted: Option<&Driver>) -> Host {
    // The first processor stands for all.
    let lines =
        std::fs::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let first: Vec<String> = lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let field = |names: [&str; 2]| {
        let pairs = first.iter().filter_map(|line| line.split_once(':'));
        pairs.into_iter().find(|(name, _)| names.contains(&name.trim())).unwrap_or_default().1.trim()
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
