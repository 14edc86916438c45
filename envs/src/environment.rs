//! A cell's stack of layers, and the variables that go with it.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::conda::{self, CONDA_ROOT, CondaRecipe};
use crate::debian::{BaseRecipe, lists};
use crate::layer::Recipe;
use crate::pypi::PipRecipe;
use crate::{
    Base, CondaSpec, Layer, Prefix, Requirements, Result, Session, Spec, Tool, host_files, toolchain,
};

/// Where `repro.toml`'s Python, conda and pip packages go.
const DECLARED: &str = "/opt/conda/envs/repro";

pub struct Environment<'a> {
    pub(crate) session: Session<'a>,
    cell: String,
    pub base: Base,
    /// From the bottom up. Setup actions add to it.
    pub layers: Vec<Layer>,
    /// What goes above the layers for this run: apt's lists and the host's files.
    pub run_directories: Vec<PathBuf>,
    /// For the front of `PATH`, the first first.
    pub path: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The declared conda environment, whose activation scripts are yet to run.
    pub declared: Option<Prefix>,
    /// The `X.Y` of the toolkit.
    pub cuda: Option<String>,
    channels: Option<Vec<String>>,
    /// How many of the layers make up the system, on which a source package is built.
    system: usize,
    roles: HashMap<String, u32>,
}

impl<'a> Environment<'a> {
    /// Finds or builds all that `spec` declares. The session's lease holds it.
    pub fn prepare(session: Session<'a>, cell: &str, spec: &Spec) -> Result<Self> {
        let plan = toolchain::Plan::new(spec)?;
        let mut environment = Self {
            session,
            cell: cell.into(),
            base: spec.base(),
            layers: Vec::new(),
            run_directories: Vec::new(),
            path: Vec::new(),
            variables: Vec::new(),
            declared: None,
            cuda: None,
            channels: spec.channels.clone(),
            system: 0,
            roles: HashMap::new(),
        };
        environment.add("base", &BaseRecipe(spec.base()))?;
        plan.install(&mut environment, spec)?;
        environment.system = environment.layers.len();
        for tool in &spec.tools {
            environment.add_tool(*tool)?;
        }
        environment.add_declared(spec)?;
        environment.run_directories.extend(lists::for_steps(&session, spec.base())?);
        environment.run_directories.push(host_files::lay_out(session.lease, &environment.layers[0].path)?);
        Ok(environment)
    }

    pub(crate) fn add(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let layer = self.find(role, recipe)?;
        if !self.layers.iter().any(|known| known.id == layer.id) {
            self.layers.push(layer.clone());
        }
        Ok(layer)
    }

    /// A layer that need not be part of the stack. A role that is used again gets a number.
    fn find(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let count = self.roles.entry(role.into()).and_modify(|count| *count += 1).or_insert(1);
        let role = if *count == 1 { role.into() } else { format!("{role}-{count}") };
        self.session.layer(&self.cell, &role, recipe)
    }

    /// Adds a conda environment. `repro.toml`'s channels replace those that a project's own spec lists.
    pub fn add_conda(&mut self, role: &str, mut spec: CondaSpec) -> Result<Prefix> {
        if let Some(channels) = self.channels.as_ref().filter(|_| spec.is_users) {
            spec.channels.clone_from(channels);
        }
        let layer =
            self.add(role, &CondaRecipe { spec: &spec, base: self.base, workbench: self.layers[0].clone() })?;
        Ok(Prefix { path: conda::prefix_of(&spec, &layer.packages), layer })
    }

    /// Adds PyPI packages to an environment that has Python.
    pub fn add_pip(&mut self, prefix: &Prefix, requirements: &Requirements) -> Result<()> {
        if requirements.is_empty() {
            return Ok(());
        }
        let spec = CondaSpec::tool("/opt/repro/uv", ["uv=0.11"]);
        let recipe = CondaRecipe { spec: &spec, base: self.base, workbench: self.layers[0].clone() };
        let uv = PipRecipe::can_use_uv(prefix).then(|| self.find("installer", &recipe)).transpose()?;
        let below = self.layers[..self.system].iter().chain([&prefix.layer]).cloned().collect();
        self.add("pip", &PipRecipe { requirements, prefix, below, uv }).map(drop)
    }

    fn add_tool(&mut self, tool: Tool) -> Result<()> {
        let (role, spec) = tool.spec();
        let prefix = self.add_conda(role, spec)?.path;
        if tool == Tool::Conda {
            self.variables.push(("CONDA".into(), CONDA_ROOT.into()));
        }
        self.path.push(format!("{prefix}/{}", if tool == Tool::Conda { "condabin" } else { "bin" }));
        Ok(())
    }

    fn add_declared(&mut self, spec: &Spec) -> Result<()> {
        let named_python = spec.conda.iter().any(|package| CondaSpec::name_of(package) == "python");
        let default = (!spec.pip.is_empty() && !named_python).then(|| self.base.release().python);
        let python =
            spec.python.as_deref().or(default).map(|version| CondaSpec::versioned("python", version));
        let pip = (python.is_some() || named_python).then(|| "pip".to_owned());
        let packages: Vec<String> = python.into_iter().chain(spec.conda.iter().cloned()).chain(pip).collect();
        if !packages.is_empty() {
            let prefix = self.add_conda("conda", CondaSpec::users(DECLARED, packages))?;
            self.add_pip(&prefix, &spec.pip)?;
            self.path.insert(0, format!("{DECLARED}/bin"));
            self.variables
                .extend(["CONDA_PREFIX", "CMAKE_PREFIX_PATH"].map(|name| (name.into(), DECLARED.into())));
            self.declared = Some(prefix);
        }
        Ok(())
    }
}
