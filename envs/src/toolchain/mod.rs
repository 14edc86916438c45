//! Compilers and CUDA, chosen together with the base and put where workflows look for them.
//!
//! Packages come first: the distribution's in one apt layer, and each of conda's in a layer of its
//! own. A last layer holds the links and wrappers. Building that one compiles a program with each
//! compiler, so a set that does not work is refused before any step.

mod compiler;
mod cuda;

use std::collections::BTreeSet;

use repro_model::{LayerId, Package};

use self::cuda::Toolkit;
use crate::build_sandbox::{BuildSandbox, Task};
use crate::debian::{AptRecipe, STAND_IN};
use crate::layer::Recipe;
use crate::{Base, Compiler, Environment, Layer, Result, Session, Spec};

pub struct Plan {
    compilers: BTreeSet<Compiler>,
    /// The compilers that also get the plain names. The last becomes `cc`.
    defaults: Vec<Compiler>,
    toolkit: Option<Toolkit>,
}

impl Plan {
    /// Refuses what cannot work, before anything is downloaded.
    pub fn new(spec: &Spec) -> Result<Self> {
        let base = spec.base();
        let toolkit = spec.cuda.map(|version| Toolkit::new(version, spec)).transpose()?;
        let gcc = toolkit.as_ref().and_then(|toolkit| toolkit.host).or(spec.gcc.map(Compiler::Gcc));
        // A job that only names `clang` gets it under that name, but not as `cc`.
        let named =
            spec.compilers.iter().filter(|named| **named == Compiler::AnyClang && spec.clang.is_none());
        let defaults: Vec<Compiler> =
            named.copied().chain(spec.clang.map(Compiler::Clang)).chain(gcc).collect();
        let wanted =
            spec.compilers.iter().filter(|named| **named != Compiler::AnyClang && named.check(base).is_ok());
        let own = Compiler::Gcc(base.release().gcc[0]);
        let compilers: BTreeSet<Compiler> = wanted
            .chain(&defaults)
            .copied()
            .filter(|compiler| *compiler != own || gcc == Some(own))
            .collect();
        for compiler in &compilers {
            compiler.check(base)?;
        }
        Ok(Self { compilers, defaults, toolkit })
    }

    pub fn install(&self, environment: &mut Environment, spec: &Spec) -> Result<()> {
        let base = environment.base;
        let of_compilers = self.compilers.iter().flat_map(|compiler| compiler.apt_packages(base));
        let of_toolkit = self.toolkit.iter().filter_map(Toolkit::apt_package);
        // Debian 11 has no pipx.
        let named = spec.packaged.iter().filter(|name| (**name, base) != ("pipx", Base::Debian11));
        let packages: BTreeSet<String> = (spec.apt.iter().cloned().chain(named.map(|name| (*name).into())))
            .chain(of_compilers)
            .chain(of_toolkit)
            .collect();
        if !packages.is_empty() {
            let below = environment.layers.clone();
            let packages = packages.into_iter().collect();
            let provided = self.toolkit.as_ref().and_then(Toolkit::driver_packages);
            let recipe = AptRecipe { base, below: &below, packages, sources: &spec.apt_sources, provided };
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
        let script = [STAND_IN, include_str!("files/links.sh"), &self.commands.join("\n")].join("\n");
        let task = Task::script("Trying the compilers", &script, [""; 0]).by_root();
        sandbox.run(task.env("MACHINE", std::env::consts::ARCH))?;
        sandbox.into_layer()
    }
}
