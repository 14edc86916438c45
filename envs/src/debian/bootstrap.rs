//! Installs a base's packages without privileges.
//!
//! The essential packages are unpacked from outside. That is enough to run the new system's own
//! dpkg and apt in a sandbox with no network, and they do the rest.

use std::io::{Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fs_err::{self as fs, File};
use rayon::prelude::*;
use repro_cache::{LAYER_MTIME, remove_all};
use repro_model::LayerId;
use repro_sandbox::{Bind, Command, Exit, Files, Network, Root, Sandbox, Spec};

use super::deb;
use super::index::Package;
use super::resolve::Plan;
use crate::normalise::normalise;
use crate::session::PATIENCE;
use crate::{Error, Result, Session};

/// Raise it with any change to what a base holds, so that stored bases are built again.
pub const RECIPE: u32 = 1;

const SCRIPT: &str = include_str!("files/bootstrap.sh");
/// Written before any package is installed.
const SETTINGS: [(&str, &str); 5] = [
    ("etc/apt/apt.conf.d/90repro", include_str!("files/apt.conf")),
    ("etc/dpkg/dpkg.cfg.d/repro", "force-unsafe-io\nforce-confdef\nforce-confold\n"),
    ("etc/environment", "DEBIAN_FRONTEND=noninteractive\n"),
    ("etc/pip.conf", "[global]\nbreak-system-packages = true\n"),
    ("var/lib/dpkg/status", ""),
];
/// Written over what the packages brought.
const OVERRIDES: [(&str, &str); 1] = [("etc/profile", include_str!("files/profile.sh"))];

pub fn run(session: &Session, plan: &Plan) -> Result<LayerId> {
    let (root, inputs) = (session.lease.directory("root")?, session.lease.directory("packages")?);
    session.task("Unpacking packages")?;
    let essential = decompress(session, &plan.essential, &inputs.join("essential"))?;
    decompress(session, &plan.rest, &inputs.join("rest"))?;
    for link in deb::MERGED {
        fs::create_dir_all(root.join("usr").join(link))?;
        fs::os::unix::fs::symlink(Path::new("usr").join(link), root.join(link))?;
    }
    for (package, file) in plan.essential.iter().zip(essential) {
        deb::unpack(&file, &root).map_err(|cause| Error::Unpack { package: package.name.clone(), cause })?;
    }
    let files = Files::under(&root)?;
    let write = |(path, text): &(&str, &str)| files.write(path.as_ref(), text.as_bytes());
    SETTINGS.iter().try_for_each(write)?;
    install(session, &root, &inputs)?;
    OVERRIDES.iter().try_for_each(write)?;
    remove_all(&inputs)?;

    session.task("Storing the layer")?;
    normalise(&root)?;
    Ok(LayerId(session.lease.absorb(&root)?))
}

fn decompress(session: &Session, packages: &[Package], folder: &Path) -> Result<Vec<PathBuf>> {
    fs::create_dir(folder)?;
    let one = |package: &Package| {
        session.check_interrupt()?;
        let path = folder.join(format!("{}.deb", package.name));
        deb::decompress(
            session.lease.store().open_object(package.file.digest)?,
            &mut File::create_new(&path)?,
        )
        .map_err(|cause| Error::Unpack { package: package.name.clone(), cause })?;
        Ok(path)
    };
    packages.par_iter().with_max_len(1).map(one).collect()
}

fn install(session: &Session, root: &Path, inputs: &Path) -> Result<()> {
    let packages = Path::new(repro_sandbox::RUNTIME_DIRECTORY).join("packages");
    let binds = vec![Bind { source: inputs.into(), target: packages.clone(), writable: false }];
    let mut sandbox =
        Sandbox::start(&Spec { root: Root::Directory(root.into()), binds, network: Network::None })?;
    let env = [
        ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
        ("HOME", "/root"),
        ("LC_ALL", "C.UTF-8"),
        ("TZ", "UTC"),
        ("DEBIAN_FRONTEND", "noninteractive"),
        ("SOURCE_DATE_EPOCH", &LAYER_MTIME.seconds.to_string()),
        // Bytecode then comes only from the packages' own compiling, in a fixed order.
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONHASHSEED", "0"),
        ("RUNNER_ID", &repro_sandbox::USER_ID.to_string()),
        ("SUDO", repro_sandbox::SUDO),
    ];
    for (stage, task) in
        [("essential", "Installing the essential packages"), ("rest", "Installing the toolchain")]
    {
        session.task(task)?;
        let command = Command {
            arguments: ["/bin/sh", "-c", SCRIPT, "bootstrap", stage].map(String::from).into(),
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            directory: packages.to_string_lossy().into(),
            as_root: true,
            terminal: false,
        };
        let log_path = inputs.join(format!("{stage}.log"));
        let (nothing, log) =
            (std::io::pipe()?.0, fs::OpenOptions::new().create(true).append(true).open(&log_path)?);
        let process = sandbox.spawn(&command, [nothing.as_fd(), log.as_fd(), log.as_fd()])?;
        loop {
            match sandbox.wait(process, PATIENCE)? {
                Some(Exit::Code(0)) => break,
                Some(exit) => {
                    return Err(Error::Bootstrap { task, status: exit.code(), output: tail(&log_path)? });
                }
                None => session.check_interrupt()?,
            }
        }
    }
    Ok(())
}

fn tail(log: &Path) -> Result<String> {
    let (mut file, mut end) = (File::open(log)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(2000)))?;
    file.read_to_end(&mut end)?;
    Ok(String::from_utf8_lossy(&end).trim_end().into())
}
