//! Makes the Python of `actions/setup-python` from conda-forge's packages.
//!
//! GitHub's Python is a plain build with pip, and its prefix holds nothing else. Steps have that prefix on
//! `PATH`, `PKG_CONFIG_PATH` and `LD_LIBRARY_PATH`, so the libraries that conda's Python needs are installed
//! in a folder of their own, where they cannot stand in for the system's. `files/hosted.py` does the rest.

use std::collections::HashSet;

use rattler_conda_types::RepoDataRecord;
use repro_model::Package;

use super::{CondaSpec, Prefix};
use crate::Result;
use crate::build_sandbox::{BuildSandbox, Task};

/// The first version of the conda recipe that kept Python's libraries apart.
const SINCE_RECIPE: u32 = 2;
/// The package that tkinter needs. conda's tk expects the system to have it, which GitHub's runners do and a
/// base does not.
const X11: &str = "xorg-libx11";

impl CondaSpec {
    /// Creates the spec of a Python like GitHub's. `packages` are a Python and its pip.
    pub fn hosted_python(prefix: &str, packages: Vec<String>) -> Self {
        // An optional package is no part of the request, so the locks of 0.1.0 still answer it.
        Self {
            is_hosted_python: true,
            follows_releases: true,
            optional: vec![X11.into()],
            ..Self::users(prefix, packages)
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Interpreter {
    CPython,
    PyPy,
}

impl Interpreter {
    /// Finds the interpreter among the packages. A Python before 3.6 gives `None`, and stays as conda installs
    /// it.
    pub fn of(packages: &[Package]) -> Option<Self> {
        let python = packages.iter().find(|package| package.name == "python")?;
        let minor: u32 = python.version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        let is_pypy = packages.iter().any(|package| package.name.starts_with("pypy"));
        (minor >= 6).then_some(if is_pypy { Self::PyPy } else { Self::CPython })
    }

    /// Returns the prefix for the packages that are not Python itself.
    pub fn libraries(self, prefix: &str) -> String {
        match self {
            Self::CPython => format!("{prefix}/.conda"),
            // PyPy finds its libraries only beside its own, and GitHub sets no LD_LIBRARY_PATH for it.
            Self::PyPy => prefix.into(),
        }
    }
}

impl Prefix {
    /// Whether the `lib` of a hosted Python holds only libpython. It does not in a run that 0.1.0 recorded.
    pub fn has_only_libpython(&self) -> bool {
        self.layer.recipe >= SINCE_RECIPE
            && Interpreter::of(&self.layer.packages) == Some(Interpreter::CPython)
    }
}

/// Whether the package is Python itself, and not a library that it needs.
pub fn is_own(package: &str) -> bool {
    ["pip", "cpython", "libpython"].contains(&package)
        || package.starts_with("python")
        || package.starts_with("pypy")
}

/// Leaves out what only conda's pip depends on, such as setuptools, wheel and packaging.
pub fn without_extras(records: Vec<RepoDataRecord>) -> Vec<RepoDataRecord> {
    let name_of = |record: &RepoDataRecord| record.package_record.name.as_normalized().to_owned();
    let mut pending: Vec<String> =
        records.iter().map(name_of).filter(|name| is_own(name) || name == X11).collect();
    let mut needed = HashSet::new();
    while let Some(name) = pending.pop() {
        if needed.insert(name.clone()) && name != "pip" {
            let found = records.iter().filter(|record| name_of(record) == name);
            let dependencies = found.flat_map(|record| &record.package_record.depends);
            pending.extend(dependencies.map(|spec| CondaSpec::name_of(spec).to_owned()));
        }
    }
    records.into_iter().filter(|record| needed.contains(&name_of(record))).collect()
}

/// Runs `files/hosted.py`, which gives the prefix the layout of GitHub's Python.
pub fn convert(
    sandbox: &mut BuildSandbox,
    prefix: &str,
    libraries: &str,
    packages: &[Package],
) -> Result<()> {
    sandbox.write("hosted.py", include_str!("files/hosted.py"))?;
    sandbox.write("_gdbm.py", include_str!("files/_gdbm.py"))?;
    sandbox.write("_dbm.py", include_str!("files/_dbm.py"))?;
    let own = packages.iter().map(|package| package.name.as_str()).filter(|name| is_own(name));
    let arguments = [prefix, libraries].into_iter().chain(own);
    let script = r#"python=$1/bin/python; shift; exec "$python" hosted.py "$@""#;
    sandbox.run(Task::script("Arranging Python as GitHub has it", script, arguments))?;
    Ok(())
}
