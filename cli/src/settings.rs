//! Settings that come from environment variables, and the store and the server that they name.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use repro_cache::Store;
use repro_cache::remote::{Credentials, IdTokens, Remote, RemoteSettings};
use repro_core::{Error, Result, diagnostics};
use repro_plan::GitHubRun;
use url::Url;

use crate::args::Global;

fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Returns the store's folder: `REPRO_HOME`, else `repro` under the XDG data directory.
pub fn home() -> Result<PathBuf> {
    let xdg = || variable("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data = || xdg().or_else(|| Some(env::home_dir()?.join(".local/share")));
    let home = variable("REPRO_HOME").map(PathBuf::from).or_else(|| Some(data()?.join("repro")));
    home.ok_or_else(|| {
        Error::with_hint("this user has no home folder", "set REPRO_HOME to a folder for the store")
    })
}

/// Returns the default folder through which a build and its Slurm jobs exchange files.
pub fn spool() -> Result<PathBuf> {
    let xdg = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = xdg.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache
        .ok_or_else(|| Error::with_hint("this user has no home folder", "pass --spool DIR"))?
        .join("repro/slurm"))
}

/// Returns the run on GitHub Actions that this process is a step of, if there is one.
pub fn real_run() -> Option<GitHubRun> {
    GitHubRun::find(|name| variable(name)?.into_string().ok())
}

pub fn store() -> Result<Store> {
    Ok(Store::open(&home()?)?.tidying_later(variable("REPRO_NO_BACKGROUND").is_none()))
}

/// Returns the size that the store is kept within.
pub fn max_size() -> Result<u64> {
    const DEFAULT: u64 = 50_000_000_000;
    let parse = |text: std::ffi::OsString| crate::args::size(&text.to_string_lossy());
    variable("REPRO_MAX_SIZE")
        .map_or(Ok(DEFAULT), parse)
        .map_err(|fault| Error::input(format!("REPRO_MAX_SIZE: {fault}")))
}

/// Sets for how long requests are tried again, and has the waits shown.
pub fn configure_requests() -> Result<()> {
    let limit = text("REPRO_PATIENCE").map(|time| crate::args::duration(&time)).transpose();
    let limit = limit.map_err(|fault| Error::input(format!("REPRO_PATIENCE: {fault}")))?;
    repro_core::net::configure(limit, crate::ui::note);
    Ok(())
}

/// Returns the address from which actions and reusable workflows are fetched.
pub fn actions_server() -> String {
    variable("REPRO_ACTIONS_SERVER")
        .map_or(repro_envs::defaults::GITHUB.into(), |address| address.to_string_lossy().trim().into())
}

/// Returns the address of the team's server, if one is set.
pub fn server(global: &Global) -> Result<Option<Url>> {
    let given = global.remote.clone().or_else(|| Some(variable("REPRO_REMOTE")?.to_string_lossy().into()));
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme()) && url.username().is_empty() && url.password().is_none()
    };
    let invalid = || {
        Error::with_hint(
            "the remote is not of the form http[s]://HOST[:PORT]",
            "its token goes in REPRO_TOKEN",
        )
    };
    let given = given.filter(|text| !text.trim().is_empty());
    given.map(|text| Url::parse(text.trim()).ok().filter(is_plain).ok_or_else(invalid)).transpose()
}

/// Returns the address of the team's server, for a command that cannot do without one.
pub fn required_server(global: &Global) -> Result<Url> {
    server(global)?
        .ok_or_else(|| Error::with_hint("there is no server", "pass --remote URL, or set REPRO_REMOTE"))
}

fn text(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_string_lossy().trim().to_owned())
}

/// Returns `REPRO_TOKEN`, or else the source of ID tokens that GitHub gives a job with `id-token: write`.
fn credentials() -> Option<Credentials> {
    let of_github = || {
        let request_token = text("ACTIONS_ID_TOKEN_REQUEST_TOKEN")?;
        diagnostics::hide(&request_token);
        Some(IdTokens::new(text("ACTIONS_ID_TOKEN_REQUEST_URL")?, request_token, diagnostics::hide))
    };
    text("REPRO_TOKEN").map(Credentials::Token).or_else(|| of_github().map(Credentials::GitHub))
}

pub fn has_credentials() -> bool {
    credentials().is_some()
}

/// Makes a client of the server. It waits longer for an answer if the work cannot do without the server
/// (`is_needed`).
pub fn remote(address: Url, project: &str, is_needed: bool) -> Result<Remote> {
    let patience = text("REPRO_REMOTE_TIMEOUT").map(|time| crate::args::duration(&time)).transpose();
    let patience = patience.map_err(|fault| Error::input(format!("REPRO_REMOTE_TIMEOUT: {fault}")))?;
    Ok(Remote::new(RemoteSettings {
        address,
        credentials: credentials().unwrap_or(Credentials::Token(String::new())),
        project: project.into(),
        patience: patience.unwrap_or(Duration::from_secs(if is_needed { 30 } else { 4 })),
        warn: crate::ui::warning,
    }))
}

/// Opens the store. It takes what it lacks from the team's server, unless the work is `offline`.
pub fn shared_store(global: &Global, project: &str, offline: bool) -> Result<Store> {
    store_with_server(global, project, offline, false)
}

/// Opens the store as [`shared_store`] does, but waits longer for the server. This suits unattended work,
/// whose results go through the server.
pub fn patient_store(global: &Global, project: &str, offline: bool) -> Result<Store> {
    store_with_server(global, project, offline, true)
}

fn store_with_server(global: &Global, project: &str, offline: bool, is_needed: bool) -> Result<Store> {
    let remote = server(global)?
        .filter(|_| !offline)
        .map(|address| remote(address, project, is_needed))
        .transpose()?;
    Ok(store()?.with_remote(remote))
}
