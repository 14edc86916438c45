//! Finds the file of each release, wherever this machine's indexes keep it.

use std::cmp::Reverse;
use std::path::Path;

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use repro_cache::Content;
use repro_model::{Digest, Package, SOURCE, normalised};
use serde::Deserialize;
use url::Url;

use super::{PipRecipe, faults};
use crate::build_sandbox::{BuildSandbox, INPUTS};
use crate::download::{self, Download};
use crate::{Error, Result, Session};

const MAX_FILE_BYTES: u64 = 8 << 30;

/// What `uv pip compile` writes (PEP 751). It lists only the wheels that fit the interpreter.
#[derive(Deserialize)]
struct PyLock {
    #[serde(default)]
    packages: Vec<Release>,
}

#[derive(Deserialize)]
struct Release {
    name: String,
    sdist: Option<PyLockFile>,
    #[serde(default)]
    wheels: Vec<PyLockFile>,
}

#[derive(Deserialize)]
struct PyLockFile {
    url: String,
    size: Option<u64>,
    #[serde(default)]
    hashes: IndexMap<String, String>,
}

/// A file of a release.
struct ReleaseFile {
    project: String,
    name: String,
    /// Where to download the file. It is `None` if the lease holds the file already.
    url: Option<Url>,
    digest: Option<Digest>,
    size: Option<u64>,
}

impl PipRecipe<'_> {
    /// Pins one file of each release: the one that was pinned before, else the best that its hashes allow.
    pub(super) fn locate(
        &self,
        session: &Session,
        sandbox: &mut BuildSandbox,
        releases: &[(String, String)],
        preferred: &[Package],
    ) -> Result<Vec<Package>> {
        let found = self.offers(session, sandbox, releases)?;
        download::in_parallel(releases.iter().collect(), |(name, version)| {
            let allowed = self.requirements.hashes_of(name);
            let is_allowed = |digest: Digest| allowed.is_empty() || allowed.contains(&digest.hex().as_str());
            let rank = |file: &&ReleaseFile| {
                (
                    preferred.iter().any(|pin| Some(pin.sha256) == file.digest),
                    preference(&file.name),
                    Reverse(file.name.clone()),
                )
            };
            let refused = || {
                Error::Unavailable(format!(
                    "no file of {name} {version} has a digest that its `--hash` options allow"
                ))
            };
            let file = found
                .iter()
                .filter(|file| file.project == *name && file.digest.is_none_or(is_allowed))
                .max_by_key(rank)
                .ok_or_else(refused)?;
            let (digest, size) = match (file.digest.zip(file.size), &file.url) {
                (None, Some(url)) => session.download_unknown(url, MAX_FILE_BYTES)?,
                (known, _) => known.ok_or_else(refused)?,
            };
            if let Some(expected) = file.digest.filter(|expected| *expected != digest) {
                return Err(Error::WrongDigest { url: file.name.clone(), expected, found: digest });
            }
            let tags =
                file.name.strip_suffix(".whl").map(|stem| stem.splitn(3, '-').last().unwrap_or_default());
            if !is_allowed(digest) {
                return Err(refused());
            }
            Ok(Package::new(name, version, tags.unwrap_or(SOURCE), "pypi", &file.name, size, digest))
        })
    }

    /// Makes the lease hold the pinned files.
    pub(super) fn download(&self, session: &Session, packages: &[Package]) -> Result<()> {
        let mut missing: Vec<Package> = session.missing(packages)?.into_iter().cloned().collect();
        if let Some(first) = missing.first() {
            session.require_network(first.file_name())?;
        }
        let mut found = Vec::new();
        while !missing.is_empty() {
            // Different source packages may need different versions of one build requirement. uv takes one
            // version of a project at a time, so each round takes one.
            let mut round = IndexMap::new();
            missing.retain(|package| {
                *round.entry(package.name.clone()).or_insert(package.version.clone()) != package.version
            });
            found.extend(self.offers(
                session,
                &mut self.build_sandbox(session, true)?,
                &round.into_iter().collect::<Vec<_>>(),
            )?);
        }
        session.download_packages(packages, |package| {
            match found.iter().find(|file| file.name == package.file) {
                Some(ReleaseFile { url: Some(url), .. }) => session.download(&Download {
                    url: url.clone(),
                    digest: package.sha256,
                    size: package.size,
                })?,
                Some(ReleaseFile { digest: Some(found), .. }) => {
                    return Err(Error::WrongDigest {
                        url: package.file.clone(),
                        expected: package.sha256,
                        found: *found,
                    });
                }
                _ => return Err(Error::Unavailable(format!("the index no longer has {}", package.file))),
            }
            session.keep_package(package.sha256)
        })
    }

    /// Lists the files that the indexes have for these releases.
    fn offers(
        &self,
        session: &Session,
        sandbox: &mut BuildSandbox,
        releases: &[(String, String)],
    ) -> Result<Vec<ReleaseFile>> {
        if releases.is_empty() {
            return Ok(Vec::new());
        }
        let options = self.requirements.lines.iter().filter(|line| line.starts_with('-'));
        sandbox.write("requirements.txt", options.map(|line| format!("{line}\n")).collect::<String>())?;
        sandbox.write(
            "releases.txt",
            releases.iter().map(|(name, version)| format!("{name}=={version}\n")).collect::<String>(),
        )?;
        let task = self.task(session, "Finding the PyPI files", &["locate"]);
        faults::attempt(session, sandbox, &task)?.map_err(|failure| task.error(failure))?;
        if self.uv.is_none() {
            return downloaded_by_pip(session, sandbox, releases);
        }
        let text = sandbox.files().read(&Path::new(INPUTS).join("pylock.toml"), 64 << 20)?;
        let lock: PyLock = toml::from_slice(&text).map_err(|error| Error::InvalidIndex(error.to_string()))?;
        let mut found = Vec::new();
        for Release { name: project, sdist, wheels } in lock.packages {
            for file in wheels.into_iter().chain(sdist) {
                let url = Url::parse(&file.url)
                    .map_err(|error| Error::InvalidIndex(format!("{}: {error}", file.url)))?;
                let name = percent_decode_str(url.path())
                    .decode_utf8_lossy()
                    .rsplit('/')
                    .next()
                    .unwrap_or_default()
                    .into();
                let digest = file.hashes.get("sha256").and_then(|hex| Digest::from_hex(hex).ok());
                found.push(ReleaseFile {
                    project: project.clone(),
                    name,
                    url: Some(self.with_credentials(url)),
                    digest,
                    size: file.size,
                });
            }
        }
        Ok(found)
    }

    /// Puts back the credentials of the file's index, which uv leaves out of the addresses that it writes.
    fn with_credentials(&self, mut url: Url) -> Url {
        let words = self.requirements.lines.iter().flat_map(|text| text.split([' ', '=']));
        if let Some(index) =
            words.filter_map(|word| Url::parse(word).ok()).find(|index| index.origin() == url.origin())
        {
            url.set_username(index.username()).and_then(|()| url.set_password(index.password())).ok();
        }
        url
    }
}

fn downloaded_by_pip(
    session: &Session,
    sandbox: &BuildSandbox,
    releases: &[(String, String)],
) -> Result<Vec<ReleaseFile>> {
    let folder = Path::new(INPUTS).join("found");
    let mut found = Vec::new();
    for (name, _) in sandbox.files().list(&folder)? {
        let batch = session.lease.batch()?;
        let (digest, size) = batch.add(sandbox.files().open(&folder.join(&name))?)?;
        batch.commit(Content::Object(digest))?;
        let name = name.to_string_lossy().into_owned();
        let is_its = |(project, version): &&(String, String)| {
            normalised(&name).starts_with(&normalised(&format!("{project}-{version}")))
        };
        let project = releases.iter().find(is_its).map(|(project, _)| project.clone()).unwrap_or_default();
        found.push(ReleaseFile { project, name, url: None, digest: Some(digest), size: Some(size) });
    }
    Ok(found)
}

/// Ranks a file as installers do: wheels before source, the most specific first, then the newest C library.
fn preference(file: &str) -> (bool, bool, bool, Option<u32>) {
    let glibc = file.rsplit_once("manylinux_2_").and_then(|(_, rest)| rest.split('_').next()?.parse().ok());
    (
        file.ends_with(".whl"),
        !file.ends_with("-any.whl"),
        !file.contains("-none-") && !file.contains("-abi3-"),
        glibc,
    )
}
