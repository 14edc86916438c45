//! Describes the parts of this machine that could change a run's outcome.

use std::io::{BufRead, BufReader};

use repro_model::{Host, IdMap, Mapping};

use crate::GpuDriver;

/// The ids, cores and memory that a job gets. The default is one id and no limits.
#[derive(Debug, Clone, Copy, Default)]
pub struct Resources {
    pub ids: Option<IdMap>,
    pub cores: Option<usize>,
    /// The limit in bytes.
    pub memory: Option<u64>,
}

impl Resources {
    /// Narrows these to what a recorded run had. Limits that the user gives now stay as they are.
    #[must_use]
    pub fn like(self, recorded: &Host) -> Self {
        let can_limit = |bytes: &u64| repro_sandbox::Allotment::new(None, Some(*bytes)).is_ok();
        Self {
            ids: self.ids.filter(|_| recorded.users == Some(Mapping::Range)),
            cores: self.cores.or(Some(recorded.cores).filter(|cores| (1..available_cores()).contains(cores))),
            memory: self.memory.or_else(|| recorded.memory.filter(can_limit)),
        }
    }
}

fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(0, usize::from)
}

/// Describes this machine as a job gets it. `granted` has the GPUs that the job may use.
pub fn describe(granted: Option<&GpuDriver>, resources: Resources) -> Host {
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
        cores: available_cores().min(resources.cores.unwrap_or(usize::MAX)),
        memory: resources.memory,
        users: Some(if resources.ids.is_some() { Mapping::Range } else { Mapping::One }),
        driver: granted.map(|driver| driver.version.clone()).unwrap_or_default(),
        gpus: granted.iter().flat_map(|driver| &driver.cards).map(|card| card.model.clone()).collect(),
    }
}
