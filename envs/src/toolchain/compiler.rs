//! gcc and clang: the distribution's where it has the version, else conda-forge's.

use std::ops::RangeInclusive;

use super::command;
use crate::conda::SUBDIR;
use crate::{Base, Compiler, CondaSpec, Environment, Error, Result};

const CONDA_GCC: RangeInclusive<u32> = 9..=15;
const CONDA_CLANG: RangeInclusive<u32> = 12..=21;

impl Compiler {
    /// Returns the family's name, the version, and whether the distribution packages that version.
    fn on(self, base: Base) -> (&'static str, u32, bool) {
        let release = base.release();
        match self {
            Self::Gcc(version) => ("gcc", version, release.gcc.contains(&version)),
            Self::SealedGcc(version) => ("gcc", version, false),
            Self::Clang(version) => ("clang", version, release.clang.contains(&version)),
            Self::AnyClang => ("clang", release.clang[0], true),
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

    pub(super) fn apt_packages(self, base: Base) -> Vec<String> {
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
            environment.add_conda(&role, CondaSpec::tool(&prefix, packages))?;
            let headers = if self.apt_packages(environment.base).is_empty() {
                environment.base.release().gcc[0]
            } else {
                12
            };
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
        let as_cc = (self != Self::AnyClang).then(|| command(["as_cc", family]));
        [command(["unversioned", family, &version.to_string()])].into_iter().chain(as_cc).collect()
    }
}
