//! What the environment says.

use std::env;
use std::path::PathBuf;

use repro_cache::Store;

use repro_runner::{Error, Result};

fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// `REPRO_HOME`, else `repro` under the XDG data directory.
pub fn home() -> Result<PathBuf> {
    let xdg = || variable("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data = || xdg().or_else(|| Some(env::home_dir()?.join(".local/share")));
    let home = variable("REPRO_HOME").map(PathBuf::from).or_else(|| Some(data()?.join("repro")));
    home.ok_or_else(|| {
        Error::with_hint("this user has no home folder", "set REPRO_HOME to a folder for the store")
    })
}

pub fn store() -> Result<Store> {
    Ok(Store::open(&home()?)?)
}

/// The size that the store is kept within.
pub fn max_size() -> Result<u64> {
    const DEFAULT: u64 = 50_000_000_000;
    let parse = |text: std::ffi::OsString| crate::args::size(&text.to_string_lossy());
    variable("REPRO_MAX_SIZE")
        .map_or(Ok(DEFAULT), parse)
        .map_err(|fault| Error::input(format!("REPRO_MAX_SIZE: {fault}")))
}
