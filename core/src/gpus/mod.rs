//! Decides which NVIDIA GPUs a job is granted, and which of the host's files they need.

mod discover;

use std::fmt;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use repro_envs::RuntimeOverlay;
use repro_envs::image::Lookup;
use repro_sandbox::{Bind, Command, ROOT, Sandbox};

pub use self::discover::{Card, GpuDriver};
use crate::{Error, Result};

/// The folder in which a sandbox sees the driver's files.
const FOLDER: &str = "/run/repro/gpu";
const LOADER_CACHE: &str = "/etc/ld.so.cache";
const MAX_LOADER_CACHE_BYTES: u64 = 16 << 20;
const LDCONFIG: &str = "/sbin/ldconfig";
const LDCONFIG_TIMEOUT: Duration = Duration::from_secs(120);

/// The oldest driver on which each major version of CUDA runs, by NVIDIA's notes on minor version compatibility.
const OLDEST_DRIVERS: [(u32, (u32, u32)); 3] = [(11, (450, 80)), (12, (525, 60)), (13, (580, 65))];

pub fn oldest_driver_for(cuda: u32) -> Option<(u32, u32)> {
    OLDEST_DRIVERS.iter().rfind(|(major, _)| *major <= cuda).map(|(_, driver)| *driver)
}

/// Returns the driver with only the cards that `given` grants. `asker` names what needs GPUs, if anything does.
pub fn grant(given: Option<&Gpus>, asker: Option<&str>) -> Result<Option<GpuDriver>> {
    if given == Some(&Gpus::None) || given.is_none() && asker.is_none() {
        return Ok(None);
    }
    let refuse =
        |rest: &str| Err(Error::NoGpus(format!("{} asks for GPUs, {rest}", asker.unwrap_or("--gpus"))));
    let Some(mut driver) = GpuDriver::find()? else { return refuse("and this machine has none") };
    match given {
        Some(Gpus::These(numbers)) => {
            if let Some(absent) =
                numbers.iter().find(|wanted| !driver.cards.iter().any(|card| card.number == **wanted))
            {
                let all: Vec<String> = driver.cards.iter().map(|card| card.number.to_string()).collect();
                return refuse(&format!("and this machine has no GPU {absent}, only {}", all.join(", ")));
            }
            let (granted, others): (Vec<Card>, Vec<Card>) =
                driver.cards.into_iter().partition(|card| numbers.contains(&card.number));
            if others.iter().any(|other| granted.iter().any(|card| card.devices == other.devices)) {
                return refuse("and this machine's share one device, as under WSL2: pass --gpus all");
            }
            driver.cards = granted;
        }
        None => return refuse("which only --gpus all or --gpus N grants"),
        Some(_) => {}
    }
    Ok(Some(driver))
}

impl GpuDriver {
    /// Returns the cards of a Slurm job, to which Slurm gave these `numbers`.
    ///
    /// Slurm counts by its own list of device files, whose order need not be `nvidia-smi`'s. Where it confines a job,
    /// the job's cards are those that open. Elsewhere all jobs take its numbers for CUDA's, so this one must too.
    pub fn allotted(&self, numbers: Gpus) -> Gpus {
        let opens = |card: &&Card| {
            let mut nodes = card.devices.iter().filter(|(_, inside)| !inside.starts_with("/dev/dri"));
            nodes.all(|(host, _)| std::fs::File::open(host).is_ok())
        };
        let usable: Vec<u32> = self.cards.iter().filter(opens).map(|card| card.number).collect();
        if usable.is_empty() || usable.len() == self.cards.len() { numbers } else { Gpus::These(usable) }
    }

    /// Returns the path of each device node on the host, and its path in a sandbox.
    pub fn device_nodes(&self) -> Vec<(PathBuf, PathBuf)> {
        let all = self.shared_devices.iter().chain(self.cards.iter().flat_map(|card| &card.devices));
        all.cloned().collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Links the driver's files into the folders that the loader and the shell search. Returns the mounts that the
    /// links point at.
    pub fn mount_into(&self, runtime_overlay: &mut RuntimeOverlay) -> Result<Vec<Bind>> {
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let uses_lib64 = runtime_overlay.view.find(&multiarch).is_none()
            && runtime_overlay.view.find("/usr/lib64").is_some();
        let libraries = if uses_lib64 { "/usr/lib64" } else { &multiarch };
        let mut binds: Vec<Bind> =
            self.folders.iter().map(|(host, inside)| Bind::new(host, inside, false)).collect();
        for (name, file) in &self.files {
            let inside = Path::new(FOLDER).join(name);
            runtime_overlay.link(
                Path::new(if name.contains(".so") { libraries } else { "/usr/bin" }).join(name),
                &inside,
            )?;
            binds.push(Bind::new(file, inside, false));
        }
        Ok(binds)
    }

    /// Enters the driver's libraries in the sandbox's loader cache, as NVIDIA's container runtime does. The loader
    /// finds them without it, but Triton and others search `ldconfig -p`.
    pub fn update_loader_cache(&self, sandbox: &mut Sandbox) -> Result<()> {
        let cache = sandbox.files().read(LOADER_CACHE.as_ref(), MAX_LOADER_CACHE_BYTES).unwrap_or_default();
        let is_listed = |name: &String| memchr::memmem::find(&cache, name.as_bytes()).is_some();
        let is_current = self.files.keys().filter(|name| name.ends_with(".so.1")).all(is_listed);
        if is_current || sandbox.files().metadata(LDCONFIG.as_ref()).is_err() {
            return Ok(());
        }
        let command = Command {
            arguments: vec![LDCONFIG.into(), "-X".into()],
            directory: "/".into(),
            user: Some(ROOT),
            ..Command::default()
        };
        let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
        let process = sandbox.spawn(&command, [null.as_fd(); 3])?;
        // It fails where there can be no cache, as with musl or a read-only root, and the libraries still load.
        match sandbox.wait(process, LDCONFIG_TIMEOUT)? {
            Some(_) => Ok(()),
            None => Err(Error::NoGpus(format!("{LDCONFIG} did not end, so the GPU driver is not set up"))),
        }
    }
}

/// The value of `--gpus`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gpus {
    All,
    None,
    /// The cards that have these numbers on the host.
    These(Vec<u32>),
}

impl FromStr for Gpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "all" => Ok(Self::All),
            "none" => Ok(Self::None),
            list => {
                let numbers = list.split(',').map(|number| number.trim().parse());
                numbers
                    .collect::<Result<_, _>>()
                    .map(Self::These)
                    .or(Err("expected all, none, or numbers such as 0,1"))
            }
        }
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => out.write_str("all"),
            Self::None => out.write_str("none"),
            Self::These(numbers) => {
                out.write_str(&numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_slurm_job_has_the_cards_that_open_whatever_their_numbers() {
        let allotted = |nodes: [&str; 2]| {
            let card = |(number, node): (u32, &str)| Card {
                number,
                model: String::new(),
                devices: vec![(node.into(), "/dev/nvidia0".into())],
            };
            let driver = GpuDriver { cards: (0..).zip(nodes).map(card).collect(), ..GpuDriver::default() };
            driver.allotted(Gpus::These(vec![0]))
        };
        assert_eq!(allotted(["/dev/null/denied", "/dev/null"]), Gpus::These(vec![1]));
        assert_eq!(allotted(["/dev/null", "/dev/null"]), Gpus::These(vec![0]));
    }
}
