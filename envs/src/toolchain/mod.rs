//! Compilers and CUDA, chosen together with the base and put where workflows look for them.
//!
//! Packages come first: the distribution's in one apt layer, and each of conda's in a layer of its
//! own. A last layer holds the links and wrappers. Building that one compiles a program with each
//! compiler, so a set that does not work is refused before any step.

mod compiler;
mod cuda;

use std::collections::BTreeSet;

use repro_model::{LayerId, Package};

pub use self::compiler::{CONDA_CLANG, CONDA_GCC};
use self::cuda::Toolkit;
pub use self::cuda::packages_of_part;
use crate::build_sandbox::{BuildSandbox, Task};
use crate::debian::{AptRecipe, STAND_IN};
use crate::layer::Recipe;
use crate::{Base, Compiler, Environment, Layer, Result, Session, Spec};

pub const LINKS_SCRIPT: &str = include_str!("files/links.sh");

pub struct Plan {
    compilers: BTreeSet<Compiler>,
    /// The compilers that also get the plain names. The last becomes `cc`.
    defaults: Vec<Compiler>,
    toolkit: Option<Toolkit>,
    inherited: Inherited,
}

/// What release 0.1.0 locked for a cell: the requests of its apt layer and of its links.
#[derive(Clone, Default)]
pub struct Inherited {
    pub apt: Vec<String>,
    pub links: Vec<String>,
}

impl Inherited {
    fn conda_compilers(&self) -> impl Iterator<Item = Compiler> {
        self.links.iter().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            ["conda_gcc", version, _, "system"] => version.parse().ok().map(Compiler::Gcc),
            ["conda_clang", version, ..] => version.parse().ok().map(Compiler::Clang),
            _ => None,
        })
    }
}

impl Plan {
    /// Refuses what cannot work, before anything is downloaded.
    pub fn new(spec: &Spec, base: Base, inherited: Option<&Inherited>) -> Result<Self> {
        let toolkit =
            spec.cuda.map(|version| Toolkit::new(version, spec, base, inherited.is_none())).transpose()?;
        let inherited = inherited.cloned().unwrap_or_default();
        let gcc = toolkit.as_ref().and_then(|toolkit| toolkit.host).or(spec.gcc.map(Compiler::Gcc));
        let defaults: Vec<Compiler> = spec.clang.map(Compiler::Clang).into_iter().chain(gcc).collect();
        let compilers: BTreeSet<Compiler> =
            defaults.iter().copied().chain(inherited.conda_compilers()).collect();
        for compiler in &compilers {
            compiler.check(base)?;
        }
        Ok(Self { compilers, defaults, toolkit, inherited })
    }

    pub fn install(&self, environment: &mut Environment, spec: &Spec) -> Result<()> {
        let base = environment.base;
        let of_compilers = self.compilers.iter().flat_map(|compiler| compiler.apt_packages(base));
        let of_toolkit = self.toolkit.iter().filter_map(Toolkit::apt_package);
        let inherited = self.inherited.apt.iter().filter(|line| !line.contains(' '));
        let packages: BTreeSet<String> =
            spec.apt.iter().chain(inherited).cloned().chain(of_compilers).chain(of_toolkit).collect();
        if !packages.is_empty() {
            let packaged = self.compilers.iter().filter(|compiler| compiler.is_packaged(base));
            let recipe = AptRecipe {
                base,
                below: &environment.layers.clone(),
                packages: packages.into_iter().collect(),
                optional: packaged.flat_map(|compiler| compiler.runtimes(base)).collect(),
                sources: &spec.apt_sources,
                provided: self.toolkit.as_ref().and_then(Toolkit::driver_packages),
                unregistered: None,
            };
            environment.add("apt", &recipe)?;
        }
        let mut commands = Vec::new();
        for compiler in &self.compilers {
            commands.extend(compiler.install(environment)?);
        }
        commands.extend(self.defaults.iter().flat_map(|compiler| compiler.make_default(base)));
        if let Some(toolkit) = &self.toolkit {
            commands.extend(toolkit.install(environment, spec)?);
        }
        if commands.iter().all(|command| self.inherited.links.contains(command)) {
            commands.clone_from(&self.inherited.links);
        }
        if !commands.is_empty() {
            let below = environment.layers.clone();
            environment.add("links", &Links { commands, below: &below })?;
        }
        Ok(())
    }
}

/// Quotes a call of a function in `files/links.sh`.
fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::Quoter::new().allow_nul(true).join(words).unwrap_or_default()
}

struct Links<'a> {
    commands: Vec<String>,
    below: &'a [Layer],
}

impl Recipe for Links<'_> {
    fn kind(&self) -> &'static str {
        "links"
    }

    fn version(&self) -> u32 {
        2
    }

    fn request(&self) -> Vec<String> {
        self.commands.clone()
    }

    fn below(&self) -> &[Layer] {
        self.below
    }

    fn resolve(&self, _: &Session, _: &[Package]) -> Result<Vec<Package>> {
        Ok(Vec::new())
    }

    fn build(&self, session: &Session, _: &[Package]) -> Result<LayerId> {
        let mut sandbox = BuildSandbox::on(session, self.below, None, false)?;
        sandbox.write("proof.cpp", include_str!("files/proof.cpp"))?;
        sandbox.write("proof.cu", include_str!("files/proof.cu"))?;
        let script = [STAND_IN, LINKS_SCRIPT, &self.commands.join("\n")].join("\n");
        let task = Task::script("Trying the compilers", &script, [""; 0]).by_root();
        sandbox.run(task.env("MACHINE", std::env::consts::ARCH))?;
        sandbox.into_layer()
    }
}
