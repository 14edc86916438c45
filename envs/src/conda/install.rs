//! Installs pinned conda packages. rattler links the files, and their scripts run in a sandbox.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use rattler::install::Installer;
use rattler::package_cache::PackageCache;
use rattler_conda_types::package::{DistArchiveIdentifier, IndexJson};
use rattler_conda_types::{PackageRecord, RepoDataRecord};
use rayon::prelude::*;
use repro_cache::remove_all;
use repro_model::{Digest, LayerId, Package};
use repro_sandbox::Files;
use serde_json::{Value, json};
use tracing::debug;
use url::Url;

use super::hosted::{self, Interpreter};
use super::{CondaSpec, channels, prefix_of};
use crate::address::join;
use crate::build_sandbox::{BuildSandbox, Task};
use crate::bytecode::{NewFiles, Shipped, compile_bytecode};
use crate::session::POLL_INTERVAL;
use crate::{Error, Layer, Result, Session};

/// How many files and archives are worked on at a time, which bounds the memory used.
const CONCURRENCY: usize = 8;

pub fn install(session: &Session, spec: &CondaSpec, packages: &[Package], base: &Layer) -> Result<LayerId> {
    let address = |package: &Package| {
        join(&channels::address(&package.source, &session.sources.indexes)?, &package.file)
    };
    session.download_packages(packages, |package| session.download_package(package, address(package)?))?;
    session.task(format!("Installing {} conda packages", packages.len()))?;
    let upper = session.lease.directory("upper")?;
    let scratch = session.lease.directory("conda")?;
    let on_host = |prefix: &str| upper.join(prefix.trim_start_matches('/'));
    let mut records =
        packages.par_iter().map(|package| record(session, package, &scratch)).collect::<Result<Vec<_>>>()?;

    let prefix = &prefix_of(spec, packages);
    let interpreter = Interpreter::of(packages).filter(|_| spec.is_hosted_python);
    let libraries = &interpreter.map_or(prefix.clone(), |interpreter| interpreter.libraries(prefix));
    if interpreter.is_some() {
        // A lock from 0.1.0 still lists the extra packages.
        records = hosted::without_extras(records);
    }
    let prefix_for = |name: &str| if hosted::is_own(name) { prefix } else { libraries };
    let mut by_prefix: BTreeMap<&String, Vec<RepoDataRecord>> = BTreeMap::new();
    for record in &records {
        by_prefix
            .entry(prefix_for(record.package_record.name.as_normalized()))
            .or_default()
            .push(record.clone());
    }
    let mut shipped = Vec::new();
    for (prefix, records) in by_prefix {
        link(session, records.clone(), &on_host(prefix), prefix, &scratch.join("cache"))?;
        let files = Files::under(&on_host(prefix))?;
        let is_here = |package: &&Package| {
            records.iter().any(|record| record.package_record.name.as_normalized() == package.name)
        };
        for package in packages.iter().filter(is_here) {
            shipped.push(shipped_files(&normalise_record(&files, package)?, prefix));
        }
        // conda knows an environment by this file.
        files.write("conda-meta/history".as_ref(), b"")?;
    }
    remove_all(&scratch)?;

    let mut sandbox = BuildSandbox::above(session, std::slice::from_ref(base), None, false, upper.clone())?;
    for record in PackageRecord::sort_topologically(records) {
        let package = &record.package_record;
        run_link_script(&mut sandbox, prefix_for(package.name.as_normalized()), package)?;
    }
    if let Some(script) = &spec.finish {
        sandbox.run(
            Task::script("Finishing the installation", script, [prefix])
                .env("MACHINE", std::env::consts::ARCH),
        )?;
    }
    let mut folder = Path::new(if spec.leaves_prefix { "/" } else { prefix });
    if interpreter.is_some() {
        hosted::convert(&mut sandbox, prefix, libraries, packages)?;
        // The tool cache's mark lies beside the prefix.
        folder = folder.parent().unwrap_or(folder);
    }
    let python =
        packages.iter().find(|package| package.name == "python").map(|python| python.version.as_str());
    compile_bytecode(
        &mut sandbox,
        &NewFiles { prefix, on_host: &on_host(prefix), python, shipped: &shipped },
    )?;
    sandbox.into_layer_of(folder)
}

fn run_link_script(sandbox: &mut BuildSandbox, prefix: &str, package: &PackageRecord) -> Result<()> {
    let name = package.name.as_normalized();
    let script = format!("{prefix}/bin/.{name}-post-link.sh");
    if sandbox.files().metadata(script.as_ref()).is_ok() {
        let title = format!("Running the link script of {name}");
        let task = Task::script(&title, include_str!("files/post-link.sh"), [script]);
        let task = task.env("PREFIX", prefix).env("PKG_NAME", name).env("PKG_VERSION", &package.version);
        sandbox.run(task.env("PKG_BUILDNUM", package.build_number))?;
    }
    Ok(())
}

/// Reads the package's own record. Its address is that of a link to the stored file, because rattler tells a
/// package's format by the file's name.
fn record(session: &Session, package: &Package, folder: &Path) -> Result<RepoDataRecord> {
    let fault =
        |cause: String| Error::Unpack { package: package.name.clone(), cause: io::Error::other(cause) };
    let path = folder.join(package.file_name());
    session.lease.store().open_object(package.sha256)?.link_or_copy_to(&path)?;
    let index: IndexJson = rattler_package_streaming::seek::read_package_file(&path)
        .map_err(|error| fault(error.to_string()))?;
    let index = IndexJson { subdir: package.file.split('/').next().map(String::from), ..index };
    let record =
        PackageRecord::from_index_json(index, Some(package.size), Some(package.sha256.0.into()), None);
    Ok(RepoDataRecord {
        package_record: record.map_err(|error| fault(error.to_string()))?,
        identifier: DistArchiveIdentifier::try_from_path(&path)
            .ok_or_else(|| fault("its name is not a conda package's".into()))?,
        url: Url::from_file_path(&path).map_err(|()| fault("the store's path is not absolute".into()))?,
        channel: Some(package.source.clone()),
    })
}

/// Links the packages' files into `target` on the host, patched to work at `prefix` in the sandbox.
fn link(
    session: &Session,
    records: Vec<RepoDataRecord>,
    target: &Path,
    prefix: &str,
    cache: &Path,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(2 * CONCURRENCY)
        .enable_time()
        .build()?;
    let installer = Installer::new()
        .with_package_cache(PackageCache::new(cache))
        .with_alternative_target_prefix(prefix)
        .with_io_concurrency_limit(CONCURRENCY)
        .with_max_concurrent_requests(CONCURRENCY)
        .with_execute_link_scripts(false);
    debug!(packages = records.len(), "linking conda packages");
    let mut work = Box::pin(installer.install(target, records));
    loop {
        // The timeout only hands control back, to look for an interruption. The work then goes on.
        match runtime.block_on(async { tokio::time::timeout(POLL_INTERVAL, &mut work).await }) {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(error)) => {
                let causes =
                    std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                let cause = io::Error::other(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
                return Err(Error::Unpack { package: "the conda packages".into(), cause });
            }
            Err(_still_working) => session.check_interrupt()?,
        }
    }
}

/// Rewrites the package's record in `conda-meta` without the paths and times of this installation, or of the
/// package's build. Returns the record.
fn normalise_record(prefix: &Files, package: &Package) -> Result<Value> {
    let path =
        Path::new("conda-meta").join(format!("{}-{}-{}.json", package.name, package.version, package.build));
    let mut record: Value = serde_json::from_slice(&prefix.read(&path, 1 << 30)?).map_err(io::Error::from)?;
    let channel = channels::public_address(&package.source)?;
    record["url"] = json!(join(&channel, &package.file)?.as_str());
    record["channel"] = json!(channel.as_str().trim_end_matches('/'));
    if let Value::Object(fields) = &mut record {
        fields.retain(|field, _| {
            !["extracted_package_dir", "package_tarball_full_path", "link"].contains(&field.as_str())
        });
    }
    for list in ["/files", "/paths_data/paths"] {
        if let Some(Value::Array(items)) = record.pointer_mut(list) {
            items.sort_by_cached_key(|item| item.get("_path").unwrap_or(item).to_string());
            for fields in items.iter_mut().filter_map(Value::as_object_mut) {
                fields.retain(|field, _| field != "prefix_placeholder");
            }
        }
    }
    prefix.write(&path, record.to_string().as_bytes())?;
    Ok(record)
}

/// Collects the Python sources and bytecode that a record of `conda-meta` lists.
fn shipped_files(record: &Value, prefix: &str) -> Shipped {
    let file = |entry: &Value| {
        let path = entry["_path"].as_str().filter(|path| path.ends_with(".py") || path.ends_with(".pyc"))?;
        Some((Path::new(prefix).join(path), Digest::from_hex(entry["sha256"].as_str()?).ok()?))
    };
    record["paths_data"]["paths"].as_array().into_iter().flatten().filter_map(file).collect()
}
