//! NVIDIA GPUs: which are granted, and what of the host they need.

mod discover;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use repro_envs::image::Lookup;
use repro_envs::{CudaVersion, Fittings};
use repro_sandbox::Bind;
use repro_workflow::{JobBody, StepBody};

pub use self::discover::{Card, Driver};
use crate::job::with_matrix;
use crate::{Error, Plan, PlannedCell, Result};

/// Where a sandbox has the driver's files.
const FOLDER: &str = "/run/repro/gpu";

/// The oldest driver on which each major version of CUDA runs, by NVIDIA's notes on minor version compatibility.
const OLDEST_DRIVERS: [(u32, (u32, u32)); 3] = [(11, (450, 80)), (12, (525, 60)), (13, (580, 65))];

pub fn oldest_driver_for(cuda: u32) -> Option<(u32, u32)> {
    OLDEST_DRIVERS.iter().rfind(|(major, _)| *major <= cuda).map(|(_, driver)| *driver)
}

impl Plan {
    /// Each major version of CUDA that a cell has, with the first such cell. It comes from `repro.toml`, from
    /// `Jimver/cuda-toolkit`, or from the tag of an image named `cuda`.
    pub fn cuda_versions(&self) -> BTreeMap<u32, String> {
        let of_cell = |cell: &PlannedCell| {
            let JobBody::Steps(body) = &cell.job().body else { return None };
            let context = with_matrix(&self.context(&cell.workflow, &self.revision.sha), cell);
            let of_action = body.steps.iter().find_map(|step| match &step.body {
                StepBody::Uses { action, with }
                    if action.value.to_string().to_lowercase().starts_with("jimver/cuda-toolkit") =>
                {
                    with.as_ref()?.get("cuda")?.text(&context).ok()
                }
                _ => None,
            });
            let image =
                body.container.as_ref().and_then(|own| own.get("image").unwrap_or(own).text(&context).ok());
            let of_image =
                image.and_then(|name| Some(name.split_once("/cuda:")?.1.split('-').next()?.to_owned()));
            let declared = self.config.declared(self, cell, &context).ok()?.spec.cuda;
            Some((
                declared.or_else(|| CudaVersion::parse(&of_action.or(of_image)?))?.major,
                cell.cell.id.to_string(),
            ))
        };
        self.cells.iter().rev().filter_map(of_cell).collect()
    }
}

/// The driver with only the cards that `given` grants. `asker` is what needs some, if anything does.
pub(crate) fn grant(given: Option<&Gpus>, asker: Option<&str>) -> Result<Option<Driver>> {
    if given == Some(&Gpus::None) || given.is_none() && asker.is_none() {
        return Ok(None);
    }
    let refuse =
        |rest: &str| Err(Error::NoGpus(format!("{} asks for GPUs, {rest}", asker.unwrap_or("--gpus"))));
    let Some(mut driver) = Driver::find()? else { return refuse("and this machine has none") };
    match given {
        Some(Gpus::These(numbers)) => {
            if let Some(absent) =
                numbers.iter().find(|wanted| !driver.cards.iter().any(|card| card.number == **wanted))
            {
                let all: Vec<String> = driver.cards.iter().map(|card| card.number.to_string()).collect();
                return refuse(&format!("and this machine has no GPU {absent}, only {}", all.join(", ")));
            }
            driver.cards.retain(|card| numbers.contains(&card.number));
        }
        None => return refuse("which only --gpus all or --gpus N grants"),
        Some(_) => {}
    }
    Ok(Some(driver))
}

impl Driver {
    /// Where each node is on the host, and in a sandbox.
    pub(crate) fn device_nodes(&self) -> Vec<(PathBuf, PathBuf)> {
        let all = self.shared_devices.iter().chain(self.cards.iter().flat_map(|card| &card.devices));
        all.cloned().collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Links its files to where the loader and the shell look, and returns the mounts that they lead to.
    pub(crate) fn fit(&self, fittings: &mut Fittings) -> Result<Vec<Bind>> {
        let debians = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let is_other = fittings.view.find(&debians).is_none() && fittings.view.find("/usr/lib64").is_some();
        let libraries = if is_other { "/usr/lib64" } else { &debians };
        let mut binds = Vec::new();
        for (name, file) in &self.files {
            let inside = Path::new(FOLDER).join(name);
            fittings.link(
                Path::new(if name.contains(".so") { libraries } else { "/usr/bin" }).join(name),
                &inside,
            )?;
            binds.push(Bind::new(file, inside, false));
        }
        Ok(binds)
    }
}

/// The value of `--gpus`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gpus {
    All,
    None,
    /// By their numbers on the host.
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
