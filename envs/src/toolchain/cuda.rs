//! The CUDA toolkit, laid out as NVIDIA's installer does it.

use super::command;
use crate::conda::{self, DEFAULT_CHANNEL, SUBDIR};
use crate::spec::cuda::{CLASHING_GLIBC, FROM_DEBIAN};
use crate::{Base, Compiler, CondaSpec, CudaVersion, Environment, Error, Layer, Prefix, Result, Spec};

/// From each CUDA version on, the newest gcc that nvcc accepts.
const NEWEST_GCC: [((u32, u32), u32); 8] = [
    ((0, 0), 8),
    ((11, 0), 9),
    ((11, 1), 10),
    ((11, 4), 11),
    ((12, 0), 12),
    ((12, 4), 13),
    ((12, 8), 14),
    ((13, 0), 15),
];

/// Every toolkit from conda has these parts.
const CORE: [&str; 12] = [
    "cuda-cccl",
    "cuda-crt",
    "cuda-cudart",
    "cuda-cuobjdump",
    "cuda-driver",
    "cuda-nvcc",
    "cuda-nvrtc",
    "cuda-profiler-api",
    "cuda-thrust",
    "libcublas",
    "libcurand",
    "libcusparse",
];
/// The rest of a whole toolkit, by conda's names.
const REST: [&str; 17] = [
    "cuda-cupti-dev",
    "cuda-cuxxfilt",
    "cuda-gdb",
    "cuda-nvdisasm",
    "cuda-nvml-dev",
    "cuda-nvprune",
    "cuda-nvtx",
    "cuda-nvtx-dev",
    "cuda-opencl-dev",
    "cuda-sanitizer-api",
    "libcufft-dev",
    "libcufile-dev",
    "libcusolver-dev",
    "libnpp-dev",
    "libnvfatbin-dev",
    "libnvjitlink-dev",
    "libnvjpeg-dev",
];
const GROUPS: [&str; 5] =
    ["cuda-command-line-tools", "cuda-compiler", "cuda-libraries", "cuda-toolkit", "cuda-tools"];

/// Returns what one of NVIDIA's packages adds to the core of a toolkit, or `None` if repro does not have it.
pub fn packages_of_part(part: &str) -> Option<Vec<&'static str>> {
    let part = part.trim_end_matches("-dev");
    let found: Vec<_> =
        REST.into_iter().filter(|name| GROUPS.contains(&part) || name.starts_with(part)).collect();
    (!found.is_empty() || CORE.contains(&part)).then_some(found)
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Debian,
    CondaForge,
    /// Channels or apt sources that the project names, with NVIDIA's names for the packages.
    Channels,
    AptSources,
}

pub struct Toolkit {
    version: CudaVersion,
    origin: Origin,
    /// The packages beyond the core.
    rest: Vec<&'static str>,
    /// The gcc that must be the default for nvcc's sake, if the project's or the base's will not do.
    pub host: Option<Compiler>,
}

impl Toolkit {
    pub fn new(version: CudaVersion, spec: &Spec, base: Base, has_rest: bool) -> Result<Self> {
        let has_channels = spec.channels.iter().flatten().any(|channel| channel != DEFAULT_CHANNEL);
        let origin = match version.debian_base() {
            _ if version.major >= 12 => Origin::CondaForge,
            Some(only) if only == base => Origin::Debian,
            _ if !spec.apt_sources.is_empty() => Origin::AptSources,
            _ if has_channels => Origin::Channels,
            Some(only) => {
                return Err(Error::Unavailable(format!(
                    "CUDA {version} comes only with {only}, and the base is {base}"
                )));
            }
            // `install` lists what is within reach.
            None => Origin::CondaForge,
        };
        let newest =
            NEWEST_GCC.iter().rfind(|(from, _)| *from <= version.lowest()).map_or(0, |(_, gcc)| *gcc);
        if let Some(gcc) = spec.gcc.filter(|gcc| *gcc > newest) {
            return Err(Error::Unavailable(format!(
                "CUDA {version} takes gcc up to {newest} as its host compiler, not gcc {gcc}"
            )));
        }
        let host = if version.major <= 12 && base.release().glibc >= CLASHING_GLIBC {
            Some(Compiler::SealedGcc(spec.gcc.unwrap_or(newest.min(12))))
        } else {
            // CMake's older module hands `cc` to nvcc, so that must be gcc even where clang is declared.
            let own = base.release().gcc[0];
            (spec.gcc.is_none() && (own > newest || spec.clang.is_some()))
                .then_some(Compiler::Gcc(own.min(newest).max(9)))
        };
        let is_asked_for = |name| {
            spec.cuda_parts.is_empty()
                || spec
                    .cuda_parts
                    .iter()
                    .filter_map(|part| packages_of_part(part))
                    .flatten()
                    .any(|one| one == name)
        };
        Ok(Self {
            version,
            origin,
            rest: REST.into_iter().filter(|name| has_rest && is_asked_for(*name)).collect(),
            host: host.filter(|_| version.major >= 12 || origin != Origin::CondaForge),
        })
    }

    pub fn apt_package(&self) -> Option<String> {
        match self.origin {
            Origin::Debian => Some("nvidia-cuda-toolkit".into()),
            Origin::AptSources => {
                Some(format!("cuda-toolkit-{}", self.version.to_string().replace('.', "-")))
            }
            Origin::CondaForge | Origin::Channels => None,
        }
    }

    /// Lists the driver's packages that apt must take as installed. Debian's toolkit depends on them, but they
    /// belong to the host's kernel and not in a layer.
    pub fn driver_packages(&self) -> Option<String> {
        let names = format!("libcuda.so.1 (= 999), libnvidia-ml.so.1 (= 999), libcuda-{}-1", self.version);
        (self.origin == Origin::Debian).then_some(names)
    }

    /// Adds conda's layer if it is needed. Returns the commands that lay the toolkit out and try it.
    pub fn install(&self, environment: &mut Environment, spec: &Spec) -> Result<Vec<String>> {
        let mut version = self.version.to_string();
        let mut commands = Vec::new();
        match self.origin {
            Origin::Debian => commands.push(command(["debian_cuda", &version])),
            Origin::AptSources => {}
            Origin::CondaForge | Origin::Channels => {
                let (first, prefix) = self.conda_layer(environment, spec)?;
                version = first.split('.').take(2).collect::<Vec<_>>().join(".");
                commands.push(command(["conda_cuda", &version, &prefix.path]));
                commands.extend(self.borrow_missing(environment, &prefix.layer, &version)?);
            }
        }
        let home = format!("/usr/local/cuda-{version}");
        commands.push(command(
            ["cuda_links", &home, "/usr/local/cuda"].into_iter().chain(spec.cuda_path.as_deref()),
        ));
        commands.push(command(["prove_cuda"]));
        if matches!(self.host, Some(Compiler::SealedGcc(_))) {
            let base = environment.base;
            environment.session.note(format!("CUDA {version} cannot read the headers of {base}, so gcc has its own, and does not see apt's libraries"));
        }
        environment.path.push("/usr/local/cuda/bin".into());
        environment.variables.extend(["CUDA_HOME", "CUDA_PATH"].map(|name| (name.into(), home.clone())));
        environment.cuda = Some(version);
        Ok(commands)
    }

    /// conda-forge, or a mirror of it, may lack a part for one release. Those that work with any release come from another of
    /// that line. Returns the commands that put them in place.
    fn borrow_missing(
        &self,
        environment: &mut Environment,
        toolkit: &Layer,
        version: &str,
    ) -> Result<Vec<String>> {
        let major = self.version.major;
        // From 12.9 on, NVTX lacks the headers of its version 2.
        let has_old_nvtx = CudaVersion::parse(version).is_some_and(|own| own.lowest() < (12, 9));
        let next = (major + 1).to_string();
        let mut commands = Vec::new();
        for (name, end) in
            [("cuda-gdb", &*next), ("cuda-nvtx-dev", if has_old_nvtx { "12.9" } else { &next })]
        {
            if self.origin == Origin::CondaForge
                && self.rest.contains(&name)
                && toolkit.version_of(name).is_none()
            {
                let spec =
                    CondaSpec::tool(&format!("/opt/repro/{name}"), [format!("{name} >={major},<{end}")]);
                commands.push(command(["cuda_borrowed", &environment.add_conda(name, spec)?.path]));
            }
        }
        Ok(commands)
    }

    /// Adds the toolkit's conda layer. Returns nvcc's version and the prefix.
    fn conda_layer(&self, environment: &mut Environment, spec: &Spec) -> Result<(String, Prefix)> {
        let version = self.version;
        let libraries = ["cuda-cccl", "libcublas-dev", "libcurand-dev", "libcusparse-dev"].map(String::from);
        let (compiler, more) = match self.origin {
            Origin::Channels => (
                "cuda-nvcc",
                vec![format!("cuda-cudart-dev={version}"), format!("cuda-driver-dev={version}")],
            ),
            _ => ("cuda-nvcc-impl", vec!["cuda-cudart-static".into(), format!("cuda-driver-dev_{SUBDIR}")]),
        };
        let packages = [format!("{compiler}={version}")].into_iter().chain(more).chain(libraries);
        let mut wanted = CondaSpec::tool("/opt/repro/cuda-{version}", packages);
        wanted.optional = ["cuda-nvrtc-dev", "cuda-cuobjdump", "cuda-profiler-api"].map(String::from).into();
        wanted.optional.extend(self.rest.iter().map(|name| (*name).into()));
        wanted.requests_optional = !self.rest.is_empty();
        wanted.channels = spec.channels.clone().unwrap_or(wanted.channels);
        let channels = wanted.channels.clone();
        match environment.add_conda("cuda", wanted) {
            Ok(prefix) => Ok((prefix.layer.version_of(compiler).unwrap_or_default().into(), prefix)),
            Err(Error::Unsolvable { cause, .. }) => {
                let debian = FROM_DEBIAN.iter().map(|((major, minor), _)| format!("{major}.{minor}"));
                let served = conda::versions(&environment.session, &channels, compiler)?;
                let others = served.iter().map(|(major, minor)| format!("{major}.{minor}"));
                let (same, others): (Vec<_>, Vec<_>) = others.partition(|other| version.admits(other));
                let reach = debian.chain(others).collect::<Vec<_>>().join(", ");
                let cause = if same.is_empty() { String::new() } else { format!("\n{cause}") };
                Err(Error::Unavailable(format!(
                    "CUDA {version} is not to be had. Within reach: {reach}.{cause}\nIn repro.toml, name a channel or an apt \
                     source that has it, or choose another with `cuda` and put it in its place with `cuda-path`"
                )))
            }
            Err(other) => Err(other),
        }
    }
}
