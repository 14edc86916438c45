//! A layer of PyPI packages in a conda environment.
//!
//! uv chooses versions and finds files, with the network. We download and check them. Installing, and
//! building source packages, happens with no network, from the pinned files alone.

mod faults;
mod locate;
mod requirements;

use fs_err as fs;
use repro_model::{LayerId, Manager, Package, RecipeParameters, SOURCE, normalised};

pub use self::requirements::Requirements;
use crate::build_sandbox::{BuildSandbox, Task};
use crate::bytecode::{NewFiles, compile_bytecode};
use crate::complaint::release_pins;
use crate::layer::Recipe;
use crate::{CondaSpec, Error, Layer, Prefix, Result, Session};

/// Starts the `build` field of a pin that is needed only to build the source package whose name follows.
const BUILDS: &str = "builds ";
pub const RECIPE: u32 = 3;

pub struct PipRecipe<'a> {
    pub requirements: &'a Requirements,
    pub prefix: &'a Prefix,
    /// The system, whose compilers build source packages, and the environment.
    pub below: Vec<Layer>,
    /// The layer with uv. Without it, the environment's own pip does the work.
    pub uv: Option<Layer>,
    /// The packages of that layer. The lock has them even where a stored result makes the layer needless.
    pub uv_pins: Vec<Package>,
}

pub fn uv_spec() -> CondaSpec {
    CondaSpec::tool("/opt/repro/uv", ["uv=0.11"])
}

impl PipRecipe<'_> {
    /// Whether the environment's Python is at least 3.7, which uv needs.
    pub fn can_use_uv(prefix: &Prefix) -> bool {
        release_of(prefix, "python") >= Some((3, 7))
    }

    /// Whether the environment's pip would build a source package that has no `pyproject.toml` without isolation.
    fn pip_skips_isolation(&self) -> bool {
        let release = |name| release_of(self.prefix, name);
        // An older setuptools has no backend that uv could call.
        release("setuptools") >= Some((40, 8))
            && release("pip").is_some_and(|pip| pip < (23, 1) || pip < (25, 3) && release("wheel").is_some())
    }

    /// Makes uv isolate a build only where the environment's pip would.
    fn isolate_as_pip(&self, sandbox: &BuildSandbox) -> Result<()> {
        if self.uv.is_some() && self.pip_skips_isolation() {
            sandbox.write("sitecustomize.py", include_str!("files/sitecustomize.py"))?;
        }
        Ok(())
    }

    fn build_sandbox<'s>(&self, session: &Session<'s>, online: bool) -> Result<BuildSandbox<'s>> {
        if online {
            session.require_network("what PyPI has")?;
        }
        BuildSandbox::on(session, &self.below, self.uv_folder(session)?, online)
    }

    fn uv_folder(&self, session: &Session) -> Result<Option<std::path::PathBuf>> {
        Ok(self.uv.as_ref().map(|uv| session.lease.checkout(uv.id)).transpose()?)
    }

    /// Creates the task for one stage of `files/pip.sh`.
    fn task(&self, session: &Session, title: &str, arguments: &[&str]) -> Task {
        let task = Task::script(title, include_str!("files/pip.sh"), arguments.iter().copied());
        let day = session.pins.as_of().map(|day| repro_model::end_of_day(day).to_string());
        let python = &session.sources.indexes.python;
        let root = |position: &usize| python.all[*position].root.to_string();
        let main = &python.of_uv.as_ref().map(root);
        let extra = &python.extra.iter().map(root).reduce(|all, next| format!("{all} {next}"));
        let settings = [
            ("UV_EXCLUDE_NEWER", &day),
            ("UV_INDEX_URL", main),
            ("PIP_INDEX_URL", main),
            ("UV_EXTRA_INDEX_URL", extra),
            ("PIP_EXTRA_INDEX_URL", extra),
        ];
        let is_online = arguments.first() != Some(&"install");
        let settings = settings
            .into_iter()
            .filter(|_| is_online)
            .filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let task = settings.fold(task, |task, (name, value)| task.env(name, value));
        let task =
            task.env("PREFIX", &self.prefix.path).env("TOOL", if self.uv.is_some() { "uv" } else { "pip" });
        if is_online { task.online() } else { task }
    }

    /// Chooses the releases and their files, and finds what builds each source package.
    fn resolve_online(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>> {
        let mut sandbox = self.build_sandbox(session, true)?;
        self.isolate_as_pip(&sandbox)?;
        let chosen = self.choose(session, &mut sandbox, preferred)?;
        let mut packages = self.locate(session, &mut sandbox, &chosen, preferred)?;
        let sources: Vec<Package> =
            packages.iter().filter(|package| package.build == SOURCE && self.uv.is_some()).cloned().collect();
        for source in sources {
            let role = format!("{BUILDS}{}", source.name);
            let mut helpers: Vec<Package> =
                preferred.iter().filter(|package| package.build == role).cloned().collect();
            if helpers.is_empty() || !preferred.iter().any(|package| package.sha256 == source.sha256) {
                // Only a trial build reveals all of a source package's build requirements.
                let release = format!("{}=={}", source.name, source.version);
                let task =
                    self.task(session, &format!("Finding what builds {}", source.name), &["try", &release]);
                let log =
                    faults::attempt(session, &mut sandbox, &task)?.map_err(|failure| task.error(failure))?;
                let mut needed = releases(&log, "Installing build requirement: ");
                needed.sort();
                needed.dedup_by(|left, right| left.0 == right.0);
                helpers = self.locate(session, &mut sandbox, &needed, &[])?;
            }
            packages.extend(helpers.into_iter().map(|helper| Package { build: role.clone(), ..helper }));
        }
        Ok(packages)
    }

    /// Solves the requirements. Returns the names and versions that must be added to the environment.
    fn choose(
        &self,
        session: &Session,
        sandbox: &mut BuildSandbox,
        preferred: &[Package],
    ) -> Result<Vec<(String, String)>> {
        let mut preferred: Vec<Package> =
            preferred.iter().filter(|package| !package.build.starts_with(BUILDS)).cloned().collect();
        // Hashes are checked against the files that are chosen, in `locate`.
        let without_hashes =
            |line: &String| format!("{}\n", line.split(" --hash").next().unwrap_or_default());
        sandbox.write(
            "requirements.txt",
            self.requirements.lines.iter().map(without_hashes).collect::<String>(),
        )?;
        let policy = &session.pins.policy;
        let holds = policy.holds.iter().filter(|hold| hold.is_for(Manager::Pypi, &hold.name));
        loop {
            let pins = preferred.iter().map(|package| format!("{}=={}\n", package.name, package.version));
            let pins = pins.chain(holds.clone().map(|hold| hold.for_pip() + "\n"));
            sandbox.write(
                "constraints.txt",
                self.requirements.constraints.iter().map(without_hashes).chain(pins).collect::<String>(),
            )?;
            match faults::attempt(
                session,
                sandbox,
                &self.task(session, "Solving the PyPI packages", &["choose"]),
            )? {
                Ok(output) => return Ok(releases(&output, " + ")),
                Err((_, output)) if !policy.is_strict && release_pins(&mut preferred, &output) => {}
                Err((_, cause)) => return Err(Error::Unsolvable { what: "the PyPI packages", cause }),
            }
        }
    }
}

/// Returns the first two numbers of a conda package's version.
fn release_of(prefix: &Prefix, name: &str) -> Option<(u32, u32)> {
    let mut numbers = prefix.layer.version_of(name)?.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

/// Collects each `NAME==VERSION` that follows `marker` on a line.
fn releases(output: &str, marker: &str) -> Vec<(String, String)> {
    let pairs = output.lines().filter_map(|line| line.split_once(marker)?.1.split_once("=="));
    pairs
        .filter_map(|(name, version)| Some((normalised(name), version.split_whitespace().next()?.into())))
        .collect()
}

impl Recipe for PipRecipe<'_> {
    fn kind(&self) -> &'static str {
        "pip"
    }

    fn version(&self) -> u32 {
        RECIPE
    }

    fn request(&self) -> Vec<String> {
        let constraints = self.requirements.constraints.iter().map(|line| format!("within {line}"));
        self.requirements.lines.iter().cloned().chain(constraints).collect()
    }

    fn below(&self) -> &[Layer] {
        &self.below
    }

    fn is_dated(&self) -> bool {
        true
    }

    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>> {
        if self.uv.is_none() && session.pins.as_of().is_some() {
            return Err(Error::Undated(
                "the pip of Python 3.6 knows no dates. Install these packages in a step, or use a later Python".into(),
            ));
        }
        session.without_logins(|session| self.resolve_online(session, preferred))
    }

    fn parameters(&self, _: &[Package]) -> Option<RecipeParameters> {
        // An option or an address may lead to files that the usual indexes lack.
        let is_plain =
            self.requirements.lines.iter().all(|line| !line.starts_with('-') && !line.contains("://"));
        let knows_installer = !self.uv_pins.is_empty() || !Self::can_use_uv(self.prefix);
        (is_plain && knows_installer).then(|| RecipeParameters::Pip {
            below: self.below.iter().map(|layer| layer.id).collect(),
            prefix: self.prefix.path.clone(),
            uv: self.uv_pins.clone(),
        })
    }

    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId> {
        session.without_logins(|session| self.download(session, packages))?;
        let upper = session.lease.directory("upper")?;
        let mut sandbox =
            BuildSandbox::above(session, &self.below, self.uv_folder(session)?, false, upper.clone())?;
        let mut wanted = String::new();
        for package in packages {
            let folder = match package.build.strip_prefix(BUILDS) {
                Some(source) => format!("helpers/{}", normalised(source)),
                None if package.build == SOURCE => format!("sources/{}", package.name),
                None => "wheels".into(),
            };
            if !folder.starts_with("helpers") {
                wanted += &format!("{}=={}\n", package.name, package.version);
            }
            let folder = sandbox.inputs().join(folder);
            fs::create_dir_all(&folder)?;
            session.lease.store().open_object(package.sha256)?.copy_to(&folder.join(package.file_name()))?;
        }
        sandbox.write("wanted.txt", wanted)?;
        self.isolate_as_pip(&sandbox)?;
        sandbox.run(self.task(session, "Installing the PyPI packages", &["install"]))?;
        let prefix = &self.prefix.path;
        let on_host = &upper.join(prefix.trim_start_matches('/'));
        let python = self.prefix.layer.version_of("python");
        // As with pip, bytecode that a wheel brings is compiled again.
        compile_bytecode(&mut sandbox, &NewFiles { prefix, on_host, python, shipped: &[] })?;
        sandbox.into_layer_of(prefix.as_ref())
    }
}
