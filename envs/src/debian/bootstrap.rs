//! Installs a base's packages without privileges.
//!
//! The essential packages are unpacked from outside. That is enough to run the new system's own
//! dpkg and apt in a sandbox with no network, and they do the rest.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::Path;

use fs_err as fs;
use repro_model::{LayerId, Package, RecipeParameters};
use repro_sandbox::Files;

use super::index::{self, Index};
use super::suite::Suite;
use super::{deb, download, lists, resolve};
use crate::build_sandbox::{BuildSandbox, Task};
use crate::layer::Recipe;
use crate::{Base, Error, Result, Session};

/// The files that are written before any package is installed.
const SETTINGS: [(&str, &str); 5] = [
    ("etc/apt/apt.conf.d/90repro", include_str!("files/apt.conf")),
    ("etc/dpkg/dpkg.cfg.d/repro", "force-unsafe-io\nforce-confdef\nforce-confold\n"),
    ("etc/environment", "DEBIAN_FRONTEND=noninteractive\n"),
    ("etc/pip.conf", "[global]\nbreak-system-packages = true\n"),
    ("var/lib/dpkg/status", ""),
];

pub struct BaseRecipe(pub Base);

impl Recipe for BaseRecipe {
    fn kind(&self) -> &'static str {
        "base"
    }

    fn request(&self) -> Vec<String> {
        vec![self.0.to_string()]
    }

    fn implied(&self) -> Vec<&str> {
        self.0.packages()
    }

    fn is_dated(&self) -> bool {
        self.0.is_ubuntu()
    }

    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>> {
        let mut index = Index::default();
        for fetched in lists::fetch(session, Suite::of_base(session, self.0)?)? {
            // Some of the base is in Ubuntu's second component, `universe`.
            for list in &fetched.lists[..if self.0.is_ubuntu() { 2 } else { 1 }] {
                let list = BufReader::new(session.lease.store().open_object(list.digest)?);
                index.read(list, &fetched.suite.source, fetched.date)?;
            }
        }
        let pinned = index_of(session, preferred)?;
        // Each pin replaces the archive's version in the index. The replaced versions are kept in reserve.
        let newest = pinned.packages().filter_map(|package| index.replace(package.clone()));
        let mut newest: BTreeMap<String, index::Package> =
            newest.map(|package| (package.pin.name.clone(), package)).collect();
        loop {
            // A pin that breaks a dependency is replaced by the newest version, one pin each round.
            let unmet = match resolve::closure(&index, self.0, &self.0.packages()) {
                Ok(packages) => return Ok(packages),
                Err(unmet) => unmet,
            };
            let (_, package) =
                newest.extract_if(.., |name, _| unmet.involves(name)).next().ok_or_else(|| unmet.error())?;
            index.replace(package);
        }
    }

    fn parameters(&self, _: &[Package]) -> Option<RecipeParameters> {
        Some(RecipeParameters::Base { release: self.0.to_string() })
    }

    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId> {
        let essential =
            resolve::closure(&index_of(session, packages)?, self.0, &[]).map_err(|unmet| unmet.error())?;
        let is_essential = |package: &Package| essential.iter().any(|one| one.name == package.name);
        let (essential, rest): (Vec<_>, Vec<_>) = packages.iter().cloned().partition(is_essential);
        let root = session.lease.directory("root")?;
        let inputs = session.lease.directory("inputs")?;
        session.task("Unpacking packages")?;
        deb::write_all(session, &essential, &inputs.join("essential"))?;
        for link in deb::MERGED {
            fs::create_dir_all(root.join("usr").join(link))?;
            fs::os::unix::fs::symlink(Path::new("usr").join(link), root.join(link))?;
        }
        for Package { name, .. } in essential {
            let file = inputs.join(format!("essential/{name}.deb"));
            deb::unpack(&file, &root).map_err(|cause| Error::Unpack { package: name, cause })?;
        }
        let files = Files::under(&root)?;
        for (path, text) in SETTINGS {
            files.write(path.as_ref(), text.as_bytes())?;
        }

        let mut sandbox = BuildSandbox::in_directory(session, root, inputs.clone())?;
        let mut run = |stage, title| {
            let task = Task::script(title, include_str!("files/bootstrap.sh"), [stage]).by_root();
            sandbox.run(task.env("RUNNER_ID", repro_model::RUNNER_ID).env("SUDO", repro_sandbox::SUDO))
        };
        // dpkg uses one core, so the other packages are decompressed meanwhile, where no script can plant a link.
        let aside = session.lease.directory("rest")?;
        std::thread::scope(|scope| {
            let decompressing = scope.spawn(|| deb::write_all(session, &rest, &aside));
            run("essential", "Installing the essential packages")?;
            decompressing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        fs::rename(aside, inputs.join("rest"))?;
        deb::link_as_cached(&rest, "../rest".as_ref(), &inputs.join("cached"))?;
        run("rest", "Installing the toolchain")?;
        files.write("etc/profile".as_ref(), include_bytes!("files/profile.sh"))?;
        let id = sandbox.into_layer()?;
        // A machine that builds its base builds on it too, so the checkout for builds gets the objects' inodes.
        session.lease.checkout(id)?;
        Ok(id)
    }
}

/// Downloads pinned packages, and builds an index from their own control files.
fn index_of(session: &Session, packages: &[Package]) -> Result<Index> {
    download(session, packages)?;
    let mut index = Index::default();
    for package in packages {
        index.read(
            deb::stanza(session.lease.store(), package)?.as_bytes(),
            &package.source,
            package.listed,
        )?;
    }
    Ok(index)
}
