//! A cell's stack of layers, and the variables that go with it.

use std::collections::HashMap;
use std::path::PathBuf;

use repro_model::{LayerId, Package, RecordedEnvironment, RecordedLayer};
use url::Url;

use crate::conda::{self, CONDA_ROOT, CondaRecipe};
use crate::debian::{self, BaseRecipe, lists};
use crate::layer::{Recipe, identify};
use crate::pypi::PipRecipe;
use crate::{
    Base, CondaSpec, Error, Gateway, Layer, Prefix, Requirements, Result, Session, Spec, Tool, host_files,
    toolchain,
};

/// Where `repro.toml`'s Python, conda and pip packages go.
const DECLARED: &str = "/opt/conda/envs/repro";

pub struct Environment<'a> {
    pub(crate) session: Session<'a>,
    cell: String,
    pub base: Base,
    /// From the bottom up. Setup actions add to it.
    pub layers: Vec<Layer>,
    /// apt's lists, which lie above the first layers, outside the digest.
    pub lists: Vec<LayerId>,
    /// For the front of `PATH`, the first first.
    pub path: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The declared conda environment, whose activation scripts are yet to run.
    pub declared: Option<String>,
    /// The `X.Y` of the toolkit.
    pub cuda: Option<String>,
    channels: Option<Vec<String>>,
    /// How many of the layers make up the system, on which a source package is built.
    system: usize,
    /// How many were there before any step.
    prepared: usize,
    roles: HashMap<String, u32>,
    /// The layers of an earlier run, which serve the requests that they served then.
    recorded: Vec<RecordedLayer>,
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
            lists: Vec::new(),
            path: Vec::new(),
            variables: Vec::new(),
            declared: None,
            cuda: None,
            channels: spec.channels.clone(),
            system: 0,
            prepared: 0,
            roles: HashMap::new(),
            recorded: Vec::new(),
        };
        environment.add("base", &BaseRecipe(spec.base()))?;
        plan.install(&mut environment, spec)?;
        environment.system = environment.layers.len();
        for tool in &spec.tools {
            environment.add_tool(*tool)?;
        }
        environment.add_declared(spec)?;
        environment.prepared = environment.layers.len();
        Ok(environment)
    }

    /// An earlier run's environment, as it was when it had `count` layers.
    pub fn recorded(
        session: Session<'a>,
        cell: &str,
        base: Base,
        recorded: &RecordedEnvironment,
        count: usize,
    ) -> Result<Self> {
        let RecordedEnvironment { layers, system, lists, path, variables, declared, cuda, channels, .. } =
            recorded.clone();
        let present = layers.get(..count).filter(|present| (1..=present.len()).contains(&system));
        let present = present.ok_or_else(|| Error::Invalid("the run's record names no base".into()))?;
        Ok(Self {
            layers: present.iter().map(|layer| Layer::recorded(&session, layer)).collect::<Result<_>>()?,
            cell: cell.into(),
            prepared: count,
            roles: HashMap::new(),
            recorded: layers,
            session,
            base,
            lists,
            path,
            variables,
            declared,
            cuda,
            channels,
            system,
        })
    }

    pub fn record(&self) -> RecordedEnvironment {
        RecordedEnvironment {
            layers: self.layers.iter().map(Layer::record).collect(),
            prepared: self.prepared,
            system: self.system,
            lists: self.lists.clone(),
            path: self.path.clone(),
            variables: self.variables.clone(),
            declared: self.declared.clone(),
            cuda: self.cuda.clone(),
            channels: self.channels.clone(),
        }
    }

    /// Gives apt its lists. With `pins`, its sources name the recorder, and it prefers those versions.
    pub fn add_lists(&mut self, pins: Option<&[Package]>) -> Result<()> {
        self.lists.extend(lists::for_steps(&self.session, self.base, pins.is_some())?);
        let pins = pins.filter(|pins| !pins.is_empty());
        self.lists.extend(pins.map(|pins| lists::pinned(&self.session, pins)).transpose()?);
        Ok(())
    }

    /// Where this machine finds the archives of the base, by what the lock calls them.
    pub fn mirrors(&self) -> Result<HashMap<String, Url>> {
        let names: &[&str] = if self.base.is_ubuntu() { &["ubuntu"] } else { &["debian", "debian-security"] };
        names.iter().map(|name| Ok(((*name).into(), debian::root_of(&self.session, name)?))).collect()
    }

    /// Writes the directory that goes above the lists.
    pub fn host_files(&self, gateway: Option<Gateway>) -> Result<PathBuf> {
        host_files::lay_out(self.session.lease, &self.layers[0].path, gateway)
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
        // Another release of repro may word the same request otherwise.
        let by_role =
            || self.recorded.iter().find(|layer| layer.role == role && self.session.pins.policy.offline);
        let key = (!self.recorded.is_empty()).then(|| identify(recipe).1);
        match self.recorded.iter().find(|layer| Some(&layer.key) == key.as_ref()).or_else(by_role) {
            Some(recorded) => Layer::recorded(&self.session, recorded),
            None => self.session.layer(&self.cell, &role, recipe),
        }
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
        let below = self.layers[..self.system].iter().chain([&prefix.layer]).cloned().collect();
        let mut pip = PipRecipe { requirements, prefix, below, uv: None };
        // A record has what uv made, and not uv itself.
        let key = identify(&pip).1;
        let is_recorded =
            self.recorded.iter().any(|layer| layer.key == key || self.session.pins.policy.offline);
        pip.uv = (PipRecipe::can_use_uv(prefix) && !is_recorded)
            .then(|| self.find("installer", &recipe))
            .transpose()?;
        self.add("pip", &pip).map(drop)
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.layers.iter().any(|layer| layer.role == role)
    }

    pub fn add_tool(&mut self, tool: Tool) -> Result<()> {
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
            self.declared = Some(prefix.path);
        }
        Ok(())
    }
}
