//! The targets for what describes a container or a service.

use repro_containers::{JobContainer, Service};
use repro_services::{CommandLine, Unit};

/// The input is JSON, which is read as a job's `container` and as one of its `services`.
pub fn container(data: &[u8]) -> bool {
    let Ok(value) = serde_json::from_slice::<serde_json::Value>(data) else { return false };
    let value = value.into();
    let container = JobContainer::read(&value, false);
    let mut volumes = container.iter().flatten().flat_map(|container| &container.volumes);
    assert!(volumes.all(|volume| volume.target.is_absolute()));
    container.is_ok() | Service::read("db", &value).is_ok()
}

/// The input is a unit file. A valid one has commands to start with.
pub fn unit(data: &[u8]) -> bool {
    let unit = Unit::parse("db@main.service", &String::from_utf8_lossy(data));
    assert!(unit.duration("TimeoutSec").is_none_or(|limit| !limit.is_zero()));
    let assignments = unit.words("Environment");
    let pairs = assignments.iter().filter_map(|word| word.split_once('='));
    let variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let commands = unit.all("ExecStart");
    !commands.is_empty() && commands.iter().all(|line| CommandLine::parse(line, &variables).is_ok())
}
