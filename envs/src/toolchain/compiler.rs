//! gcc and clang: the distribution's where it has the version, else conda-forge's.

use std::ops::RangeInclusive;

use super::command;
use crate::conda::SUBDIR;
use crate::{Base, Compiler, CondaSpec, Environment, Error, Result};

pub const CONDA_GCC: RangeInclusive<u32> = 9..=15;
pub const CONDA_CLANG: RangeInclusive<u32> = 12..=22;

impl Compiler {
    /// Returns the family's name, the version, and whether the distribution packages that version.
    fn on(self, base: Base) -> (&'static str, u32, bool) {
        let release = base.release();
        match self {
            Self::Gcc(version) => ("gcc", version, release.gcc.contains(&version)),
            Self::SealedGcc(version) => ("gcc", version, false),
            Self::Clang(version) => ("clang", version, release.clang.contains(&version)),
        }
    }

    pub(super) fn check(self, base: Base) -> Result<()> {
        let (family, version, is_packaged) = self.on(base);
        let range = if family == "gcc" { CONDA_GCC } else { CONDA_CLANG };
        if is_packaged || range.contains(&version) {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "{family} {version} is not to be had on {base}. Within reach: {} to {}",
            range.start(),
            range.end()
        )))
    }

    pub(crate) fn apt_packages(self, base: Base) -> Vec<String> {
        match self.on(base) {
            ("gcc", version, true) if version != base.release().gcc[0] => {
                vec![format!("gcc-{version}"), format!("g++-{version}")]
            }
            ("clang", version, true) => {
                // Where the sanitizers' libraries are a package of their own, it is only recommended.
                let is_split = version >= 14 && !matches!(base, Base::Ubuntu2004 | Base::Ubuntu2204);
                [format!("clang-{version}")]
                    .into_iter()
                    .chain(is_split.then(|| format!("libclang-rt-{version}-dev")))
                    .collect()
            }
            // The newest C++ library's headers are beyond an old clang.
            ("clang", ..16, false) if base.release().gcc[0] > 12 => vec!["libstdc++-12-dev".into()],
            _ => Vec::new(),
        }
    }

    /// Lists the packages with a clang's sanitizers, OpenMP and libc++, where it comes from.
    pub(crate) fn runtimes(self, base: Base) -> Vec<String> {
        let names: &[&str] = match self.on(base) {
            ("clang", _, true) => &["libc++-#-dev", "libc++abi-#-dev", "libomp-#-dev"],
            ("clang", _, false) => {
                &["compiler-rt=#", "llvm-openmp=#", "libcxx=#", "libcxxabi=#", "libcxx-devel=#"]
            }
            _ => &[],
        };
        names.iter().map(|name| name.replace('#', &self.on(base).1.to_string())).collect()
    }

    pub(super) fn is_packaged(self, base: Base) -> bool {
        self.on(base).2
    }

    /// Returns the gcc whose C++ library a clang from conda uses.
    pub(crate) fn gcc_of_headers(self, base: Base) -> u32 {
        if self.apt_packages(base).is_empty() { base.release().gcc[0] } else { 12 }
    }

    /// Adds conda's layer if it is needed. Returns the commands that put the compiler in place and try it.
    pub(super) fn install(self, environment: &mut Environment) -> Result<Vec<String>> {
        let (family, number, is_packaged) = self.on(environment.base);
        let version = number.to_string();
        let role = format!("{family}-{number}");
        let mut commands = Vec::new();
        if !is_packaged {
            let prefix = format!("/opt/repro/{role}");
            let packages = match family {
                "gcc" => vec![format!("gxx_impl_{SUBDIR}={version}"), format!("sysroot_{SUBDIR}=2.17")],
                _ => vec![format!("clang-{version}")],
            };
            let optional = self.runtimes(environment.base);
            environment.add_conda(&role, CondaSpec { optional, ..CondaSpec::tool(&prefix, packages) })?;
            let headers = self.gcc_of_headers(environment.base);
            commands.push(match self {
                Self::Gcc(_) => command(["conda_gcc", &version, &prefix, "system"]),
                Self::SealedGcc(_) => command(["conda_gcc", &version, &prefix, "sealed"]),
                _ => command(["conda_clang", &version, &prefix, &headers.to_string()]),
            });
        }
        commands.push(command([
            "prove",
            &format!("{}-{version}", if family == "gcc" { "g++" } else { "clang++" }),
        ]));
        Ok(commands)
    }

    /// Returns the commands that give the compiler its unversioned names.
    pub(super) fn make_default(self, base: Base) -> Vec<String> {
        let (family, version, _) = self.on(base);
        vec![command(["unversioned", family, &version.to_string()]), command(["as_cc", family])]
    }
}
