//! A layer of apt packages. It rewrites dpkg's database, so it belongs to the stack that it was built on.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use repro_model::{Digest, LayerId, Package, RecipeParameters};

use super::suite::{Fetched, Suite};
use super::{AptSource, deb, download, lists};
use crate::build_sandbox::{BuildSandbox, INPUTS, Task};
use crate::complaint::release_pins;
use crate::layer::{Recipe, version_of_text};
use crate::{Base, Error, Layer, Result, Session};

pub struct AptRecipe<'a> {
    pub base: Base,
    pub below: &'a [Layer],
    /// The packages as apt takes them: `NAME` or `NAME=VERSION`.
    pub packages: Vec<String>,
    /// Packages that come along, unless they conflict. They are no part of the request.
    pub optional: Vec<String>,
    pub sources: &'a [AptSource],
    /// Dependencies that count as met, written as in a `Provides` field.
    pub provided: Option<String>,
    pub unregistered: Option<Unregistered>,
}

/// Makes a layer that has only the packages' new files, and leaves dpkg's database alone. Any number of those can lie
/// on one system, in any order.
pub struct Unregistered {
    /// The scripts that run before and after apt.
    pub prepare: String,
    pub finish: String,
}

/// Defines the shell function `stand_in`.
pub const STAND_IN: &str = include_str!("files/stand-in.sh");

/// Runs the task as root with repro's apt settings, which a base has but an image lacks.
fn for_apt(task: Task) -> Task {
    task.by_root().env("APT_CONFIG", format!("{INPUTS}/apt.conf"))
}

impl AptRecipe<'_> {
    fn build_sandbox<'s>(&self, session: &Session<'s>, lists: Option<PathBuf>) -> Result<BuildSandbox<'s>> {
        let mut sandbox = BuildSandbox::on(session, self.below, lists, false)?;
        sandbox.write("apt.conf", include_str!("files/apt.conf"))?;
        if let Some(provided) = &self.provided {
            let script = format!("{STAND_IN}\nstand_in repro-provided \"$1\"");
            sandbox.run(Task::script("Preparing apt", &script, [provided]).by_root())?;
        }
        Ok(sandbox)
    }
}

impl Recipe for AptRecipe<'_> {
    fn kind(&self) -> &'static str {
        "apt"
    }

    fn request(&self) -> Vec<String> {
        self.packages.iter().cloned().chain(self.sources.iter().map(|source| source.line.clone())).collect()
    }

    fn below(&self) -> &[Layer] {
        self.below
    }

    fn version(&self) -> u32 {
        self.unregistered
            .as_ref()
            .map_or(1, |scripts| version_of_text(&[&*scripts.prepare, &scripts.finish].concat()))
    }

    fn implied(&self) -> Vec<&str> {
        self.optional.iter().map(String::as_str).collect()
    }

    fn is_dated(&self) -> bool {
        self.base.is_ubuntu()
    }

    /// Asks the stack's own apt what it would download.
    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>> {
        let mut suites = Suite::of_base(session, self.base)?;
        suites.extend(self.sources.iter().map(Suite::third_party).collect::<Result<Vec<_>>>()?);
        let suites = lists::fetch(session, suites)?;
        let lists = session.lease.checkout(lists::store(session, &suites, true)?)?;
        let mut sandbox = self.build_sandbox(session, Some(lists))?;
        download(session, preferred)?;
        let mut preferred = preferred.to_vec();
        let mut optional = &self.optional[..];
        loop {
            let stanzas = preferred.iter().map(|package| deb::stanza(session.lease.store(), package));
            sandbox.write("Packages", stanzas.collect::<Result<String>>()?)?;
            let task = Task::script(
                "Choosing apt packages",
                include_str!("files/choose.sh"),
                self.packages.iter().chain(optional),
            );
            let output = match sandbox.attempt(for_apt(task))? {
                Ok(output) => {
                    return output.lines().filter_map(|line| pin(line, &suites, &preferred)).collect();
                }
                Err((_, output)) => output,
            };
            let has_released = !session.pins.policy.is_strict && release_pins(&mut preferred, &output);
            if !has_released && std::mem::take(&mut optional).is_empty() {
                return Err(Error::Unsolvable { what: "the apt packages", cause: output });
            }
        }
    }

    fn parameters(&self, _: &[Package]) -> Option<RecipeParameters> {
        Some(RecipeParameters::Apt {
            below: self.below.iter().map(|layer| layer.id).collect(),
            provided: self.provided.clone(),
            scripts: self.unregistered.as_ref().map(|own| [own.prepare.clone(), own.finish.clone()]),
        })
    }

    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId> {
        download(session, packages)?;
        let mut sandbox = self.build_sandbox(session, None)?;
        session.task("Unpacking packages")?;
        deb::write_all(session, packages, sandbox.inputs())?;
        let files = packages.iter().map(|package| format!("./{}.deb", package.name));
        let install = r#"apt-get install --no-install-recommends --allow-downgrades "$@""#;
        let install = for_apt(Task::script("Installing apt packages", install, files));
        let Some(Unregistered { prepare, finish }) = &self.unregistered else {
            sandbox.run(install)?;
            return sandbox.into_layer();
        };
        let own = |title, script| {
            Task::script(title, script, [""; 0]).by_root().env("MACHINE", std::env::consts::ARCH)
        };
        for task in
            [own("Preparing the installation", prepare), install, own("Finishing the installation", finish)]
        {
            sandbox.run(task)?;
        }
        sandbox.into_layer_of_new_files()
    }
}

/// Parses apt's line `'ADDRESS' NAME_VERSION_ARCHITECTURE.deb SIZE SHA256:DIGEST`. Any other line gives `None`.
fn pin(line: &str, suites: &[Fetched], preferred: &[Package]) -> Option<Result<Package>> {
    let (address, rest) = line.strip_prefix('\'')?.split_once("' ")?;
    let read = || {
        let [file, size, digest] = rest.split(' ').collect::<Vec<_>>()[..] else { return None };
        let digest = Digest::from_hex(digest.strip_prefix("SHA256:")?).ok()?;
        if let Some(kept) = preferred.iter().find(|package| package.sha256 == digest) {
            return Some(kept.clone());
        }
        let [address, file] = [address, file].map(|text| percent_decode_str(text).decode_utf8_lossy());
        let [name, version, build] = file.strip_suffix(".deb")?.split('_').collect::<Vec<_>>()[..] else {
            return None;
        };
        // Where suites share an archive, the package is in it on the day of the newest list.
        let within = suites
            .iter()
            .filter_map(|fetched| Some((fetched, address.strip_prefix(fetched.suite.root.as_str())?)));
        let (fetched, path) =
            within.max_by_key(|(fetched, path)| (std::cmp::Reverse(path.len()), fetched.date))?;
        let package =
            Package::new(name, version, build, &fetched.suite.source, path, size.parse().ok()?, digest);
        Some(Package { listed: fetched.date, ..package })
    };
    Some(read().ok_or_else(|| Error::InvalidIndex(format!("apt gave no SHA-256 or no known source: {line}"))))
}
