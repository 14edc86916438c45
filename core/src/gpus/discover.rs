//! Finds NVIDIA's driver and cards: where WSL2 puts them, in a CDI specification, or else through the loader's cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use crate::{Error, Result};

/// The folders with CDI specifications. A file in the later folder wins.
const CDI_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const SHARED_DEVICES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

/// The prefixes of the driver's libraries. The toolkit's libraries, such as `libcudart`, come with the cell.
const LIBRARIES: [&str; 5] = ["libcuda.", "libcudadebugger.", "libnvidia-", "libnvcuvid.", "libnvoptix."];

/// WSL2 has this one node for all cards, and mounts Windows' driver in these two folders.
const WSL_DEVICE: &str = "/dev/dxg";
const WSL_LIBRARIES: &str = "/usr/lib/wsl/lib";
const WSL_DRIVERS: &str = "/usr/lib/wsl/drivers";

/// A device node on the host, and its path in a sandbox.
type Device = (PathBuf, PathBuf);

#[derive(Debug, Clone, Default)]
pub struct GpuDriver {
    pub version: String,
    pub cards: Vec<Card>,
    pub(super) shared_devices: Vec<Device>,
    /// Maps each name of the driver's libraries and programs to the file on the host.
    pub(super) files: BTreeMap<String, PathBuf>,
    /// Pairs each folder that the libraries look into with its path in a sandbox.
    pub(super) folders: Vec<(PathBuf, PathBuf)>,
}

#[derive(Debug, Clone)]
pub struct Card {
    /// The card's index, as `nvidia-smi` shows it.
    pub number: u32,
    pub model: String,
    pub(super) devices: Vec<Device>,
}

/// A Container Device Interface specification, or one device within it.
#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Specification {
    kind: String,
    name: String,
    devices: Vec<Specification>,
    container_edits: Edits,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    device_nodes: Vec<Edit>,
    mounts: Vec<Edit>,
}

/// A device node or a mount that a container needs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edit {
    #[serde(alias = "containerPath")]
    path: PathBuf,
    host_path: Option<PathBuf>,
}

/// The folder that stands for `/` in the paths of the driver's files.
struct DriverRoot(PathBuf);

impl GpuDriver {
    /// Finds this machine's driver. Returns `None` if there is no card.
    pub fn find() -> Result<Option<Self>> {
        let root = DriverRoot(std::env::var_os("REPRO_DRIVER_ROOT").unwrap_or("/".into()).into());
        let mut driver = match root.by_wsl()? {
            Some(driver) => driver,
            None => root.by_cdi_or_loader()?,
        };
        if driver.cards.is_empty() {
            return Ok(None);
        }
        let Some(library) = driver.files.get("libcuda.so.1") else {
            return Err(Error::NoGpus(
                "this machine has GPUs, but their driver's libcuda.so.1 is not to be found".into(),
            ));
        };
        if driver.version.is_empty() {
            driver.version = version_of(library);
        }
        // The linker looks for this name, which not every host has.
        driver.files.insert("libcuda.so".into(), library.clone());
        Ok(Some(driver))
    }
}

fn version_of(library: &Path) -> String {
    name_of(library).trim_start_matches("libcuda.so.").into()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let mut all: Vec<PathBuf> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    all.sort();
    all
}

impl DriverRoot {
    fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        if path.starts_with(&self.0) {
            path.into()
        } else {
            self.0.join(path.strip_prefix("/").unwrap_or(path))
        }
    }

    fn device(&self, path: &Path, host: Option<&PathBuf>) -> Option<Device> {
        let inside = crate::plain_path(path).filter(|path| path.starts_with("/dev"))?;
        Some((self.at(host.unwrap_or(&inside)), inside)).filter(|(host, _)| host.exists())
    }

    /// Returns the node and the model of each card that the kernel module lists, in bus order.
    fn listed(&self) -> Vec<(PathBuf, String)> {
        let card = |folder: PathBuf| {
            let text = fs_err::read_to_string(folder.join("information")).ok()?;
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
            Some((format!("/dev/nvidia{}", field("Device Minor:")?).into(), field("Model:")?.into()))
        };
        sorted_entries(&self.at("/proc/driver/nvidia/gpus")).into_iter().filter_map(card).collect()
    }

    fn card(&self, number: u32, devices: Vec<Device>) -> Card {
        let listed =
            self.listed().into_iter().find(|(node, _)| devices.iter().any(|(_, inside)| inside == node));
        Card { number, model: listed.map_or("NVIDIA GPU".into(), |(_, model)| model), devices }
    }

    fn specification(&self) -> Result<Option<Specification>> {
        let files = CDI_FOLDERS.iter().flat_map(|folder| sorted_entries(&self.at(folder))).rev();
        for file in files.filter(|file| file.extension().is_some_and(|kind| kind == "yaml" || kind == "json"))
        {
            let text = fs_err::read_to_string(&file).unwrap_or_default();
            // Only NVIDIA's files are parsed, so that another vendor's invalid file is no error.
            if text.contains("nvidia.com/gpu") {
                let found: Specification = serde_yaml::from_str(&text)
                    .map_err(|cause| Error::NoGpus(format!("{}: {cause}", file.display())))?;
                if found.kind == "nvidia.com/gpu" {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    }

    /// A specification names each library with its version, so an upgrade of the driver leaves it stale.
    fn by_cdi_or_loader(&self) -> Result<GpuDriver> {
        let Some(specified) = self.specification()?.map(|found| self.by_cdi(&found)) else {
            return Ok(self.by_loader());
        };
        let module = fs_err::read_to_string(self.at("/proc/driver/nvidia/version")).ok();
        let fits_module = |library: &PathBuf| {
            module.as_ref().is_none_or(|text| text.split_whitespace().any(|word| word == version_of(library)))
        };
        if !specified.cards.is_empty() && specified.files.get("libcuda.so.1").is_some_and(fits_module) {
            return Ok(specified);
        }
        let loaded = self.by_loader();
        let is_better = specified.cards.is_empty() || loaded.files.contains_key("libcuda.so.1");
        Ok(if is_better { loaded } else { specified })
    }

    /// Under WSL2 the kernel lists no cards, and no file's name has the driver's version, so `nvidia-smi` is asked.
    fn by_wsl(&self) -> Result<Option<GpuDriver>> {
        let libraries = self.at(WSL_LIBRARIES);
        let device =
            self.device(WSL_DEVICE.as_ref(), None).filter(|_| libraries.join("libcuda.so.1").exists());
        let Some(device) = device else { return Ok(None) };
        let mut query = Command::new(libraries.join("nvidia-smi"));
        query.args(["--query-gpu=driver_version,name", "--format=csv,noheader"]);
        let output = tracing::debug_span!("nvidia_smi").in_scope(|| query.output());
        let output =
            output.map_err(|cause| Error::NoGpus(format!("WSL2's nvidia-smi does not start: {cause}")))?;
        let listing = String::from_utf8_lossy(&output.stdout);
        if !output.status.success() {
            return Err(Error::NoGpus(format!("WSL2's nvidia-smi fails: {:.200}", listing.trim())));
        }
        let mut driver = GpuDriver::default();
        for (number, (version, model)) in (0..).zip(listing.lines().filter_map(|line| line.split_once(','))) {
            driver.version = version.trim().into();
            driver.cards.push(Card { number, model: model.trim().into(), devices: vec![device.clone()] });
        }
        let is_needed = |name: &str| {
            ["libdxcore.so", "nvidia-smi"].contains(&name)
                || LIBRARIES.iter().any(|start| name.starts_with(start))
        };
        let files = sorted_entries(&libraries).into_iter().map(|file| (name_of(&file), file));
        driver.files = files.filter(|(name, _)| is_needed(name)).collect();
        // Those libraries only load the real ones, by their paths in Windows' store of drivers.
        driver.folders = vec![(self.at(WSL_DRIVERS), WSL_DRIVERS.into())];
        Ok(Some(driver))
    }

    fn by_cdi(&self, found: &Specification) -> GpuDriver {
        let nodes = |edits: &Edits| -> Vec<Device> {
            edits
                .device_nodes
                .iter()
                .filter_map(|node| self.device(&node.path, node.host_path.as_ref()))
                .collect()
        };
        let card = |device: &Specification| {
            Some(self.card(device.name.parse().ok()?, nodes(&device.container_edits)))
        };
        let mut driver = GpuDriver { shared_devices: nodes(&found.container_edits), ..GpuDriver::default() };
        driver.cards =
            found.devices.iter().filter_map(card).filter(|card| !card.devices.is_empty()).collect();
        for Edit { path, host_path } in &found.container_edits.mounts {
            let name = name_of(path);
            let file = self.at(host_path.as_ref().unwrap_or(path));
            let is_program = path.parent().is_some_and(|folder| folder.ends_with("bin"));
            let Some(file) = file.canonicalize().ok().filter(|_| is_program || name.contains(".so")) else {
                continue;
            };
            // A container runtime would run `ldconfig` for the short names. The host has them beside the file.
            let stem = name.split(".so").next().unwrap_or_default();
            let beside = sorted_entries(file.parent().unwrap_or(&file))
                .into_iter()
                .filter(|other| name_of(other).starts_with(stem));
            let others = beside
                .filter(|other| other.canonicalize().is_ok_and(|real| real == file))
                .map(|other| name_of(&other));
            let first = name.contains(".so.").then(|| format!("{stem}.so.1"));
            driver.files.extend(others.chain(first).chain([name.clone()]).map(|name| (name, file.clone())));
        }
        driver
    }

    fn by_loader(&self) -> GpuDriver {
        let is_card = |path: &PathBuf| {
            name_of(path).strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok())
        };
        let present = sorted_entries(&self.at("/dev"))
            .into_iter()
            .filter(is_card)
            .map(|path| Path::new("/dev").join(name_of(&path)));
        let nodes: indexmap::IndexSet<PathBuf> =
            self.listed().into_iter().map(|(node, _)| node).chain(present).collect();
        let cards = (0..).zip(nodes.iter().filter_map(|node| self.device(node, None)));
        let cards: Vec<Card> = cards.map(|(number, device)| self.card(number, vec![device])).collect();
        if cards.is_empty() {
            return GpuDriver::default();
        }
        let cache = tracing::debug_span!("ldconfig")
            .in_scope(|| Command::new("/sbin/ldconfig").arg("-pC").arg(self.at("/etc/ld.so.cache")).output());
        let cache =
            String::from_utf8_lossy(&cache.map(|output| output.stdout).unwrap_or_default()).into_owned();
        let library = |line: &str| {
            let (entry, path) = line.trim().split_once(" => ")?;
            let (name, kind) = entry.split_once(' ')?;
            (kind.contains("64") && LIBRARIES.iter().any(|start| name.starts_with(start)))
                .then(|| (name.to_owned(), self.at(path)))
        };
        let libraries: Vec<_> = cache.lines().filter_map(library).collect();
        // A driver with a prefix of its own, as on Google's Kubernetes nodes, has its programs there.
        let prefixes = libraries.iter().filter_map(|(_, path)| path.ancestors().nth(2)).map(Path::to_owned);
        let mut programs = prefixes.chain([self.at("/usr")]).map(|prefix| prefix.join("bin/nvidia-smi"));
        let program = programs.find(|path| path.exists()).map(|path| (name_of(&path), path));
        let mut files = BTreeMap::new();
        // Of two entries with one name, the loader takes the first.
        for (name, path) in libraries.into_iter().rev().chain(program) {
            if let Ok(real) = path.canonicalize() {
                files.insert(name_of(&real), real.clone());
                files.insert(name, real);
            }
        }
        let shared_devices =
            SHARED_DEVICES.iter().filter_map(|path| self.device(path.as_ref(), None)).collect();
        GpuDriver { cards, shared_devices, files, ..GpuDriver::default() }
    }
}
