//! A cell's stack of layers, and the variables that go with it.

use std::collections::HashMap;

use repro_model::{Image, ImageConfig, LayerId, Package, RecordedEnvironment, RecordedLayer};
use url::Url;

use crate::conda::{self, CONDA_ROOT, CondaRecipe};
use crate::debian::{self, BaseRecipe, lists};
use crate::image::{View, mountable};
use crate::layer::{Recipe, identify};
use crate::pins::BASE_ASIDE;
use crate::pypi::PipRecipe;
use crate::{
    Base, ClientSettings, CondaSpec, Error, Fittings, Gateway, Layer, Prefix, Requirements, Result, Session,
    Spec, Tool, toolchain,
};

/// Where `repro.toml`'s Python, conda and pip packages go.
const DECLARED: &str = "/opt/conda/envs/repro";

pub struct Environment<'a> {
    pub session: Session<'a>,
    cell: String,
    /// For an image, the release that it is, else the oldest.
    pub base: Base,
    /// What it starts from, unless that is a base, and what that shows.
    pub image: Option<(Image, View)>,
    /// The bases that are no part of the stack.
    aside: Vec<Layer>,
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
    /// What leads pip, uv and npm to the user's indexes.
    pub clients: ClientSettings,
    /// While it is set, new layers get the newest packages, and the lock is neither read nor changed.
    pub takes_newest: bool,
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
    pub fn prepare(session: Session<'a>, cell: &str, spec: &Spec, image: Option<Image>) -> Result<Self> {
        let image = with_view(&session, image)?;
        let spec = &image
            .as_ref()
            .map_or(Ok(spec.clone()), |(_, view)| spec.on_image(view, session.lease.store()))?;
        let plan = toolchain::Plan::new(spec)?;
        let mut environment = Self {
            session,
            cell: cell.into(),
            base: spec.base(),
            image,
            aside: Vec::new(),
            layers: Vec::new(),
            lists: Vec::new(),
            path: Vec::new(),
            variables: Vec::new(),
            declared: None,
            cuda: None,
            clients: ClientSettings::new(),
            takes_newest: false,
            channels: spec.channels.clone(),
            system: 0,
            prepared: 0,
            roles: HashMap::new(),
            recorded: Vec::new(),
        };
        match &environment.image {
            Some((image, _)) => {
                let layers = mountable(session.lease, &image.layers)?
                    .into_iter()
                    .map(|id| Layer::of_image(&session, id));
                environment.layers = layers.collect::<Result<_>>()?;
            }
            None => drop(environment.add("base", &BaseRecipe(spec.base()))?),
        }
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
        let RecordedEnvironment {
            layers,
            system,
            lists,
            path,
            variables,
            declared,
            cuda,
            channels,
            image,
            ..
        } = recorded.clone();
        let image = with_view(&session, image)?;
        let of_image = |(_, view): &(Image, View)| {
            Spec::default().on_image(view, session.lease.store()).map(|spec| spec.base())
        };
        let base = image.as_ref().map_or(Ok(base), of_image)?;
        let present = layers.get(..count).filter(|present| (1..=present.len()).contains(&system));
        let present = present.ok_or_else(|| Error::Invalid("the run's record names no base".into()))?;
        Ok(Self {
            layers: present.iter().map(|layer| Layer::recorded(&session, layer)).collect::<Result<_>>()?,
            cell: cell.into(),
            prepared: count,
            roles: HashMap::new(),
            recorded: layers,
            clients: recorded.clients.clone(),
            takes_newest: false,
            image,
            aside: Vec::new(),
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
            clients: self.clients.clone(),
            as_of: self.session.pins.as_of(),
            image: self.image.as_ref().map(|(image, _)| image.clone()),
            aside: self.aside.iter().map(Layer::record).collect(),
        }
    }

    /// Gives apt its lists. With `pins`, its sources name the recorder, and it prefers those versions. An image
    /// keeps its own sources.
    pub fn add_lists(&mut self, pins: Option<&[Package]>) -> Result<()> {
        let own = self.image.is_none().then(|| self.lists_of(self.base, pins.is_some())).transpose()?;
        let pinned = self.pinned_lists(pins.unwrap_or_default())?;
        self.lists.extend(own.flatten().into_iter().chain(pinned));
        Ok(())
    }

    /// A base's lists, if they can be had.
    pub fn lists_of(&self, base: Base, is_recorded: bool) -> Result<Option<LayerId>> {
        lists::for_steps(&self.session, base, is_recorded)
    }

    /// What makes apt prefer the pins of one system.
    pub fn pinned_lists(&self, pins: &[Package]) -> Result<Option<LayerId>> {
        (!pins.is_empty()).then(|| lists::pinned(&self.session, pins)).transpose()
    }

    /// Where this machine finds the archives of the bases, by what the lock calls them.
    pub fn mirrors(&self) -> Result<HashMap<String, Url>> {
        let names = ["debian", "debian-security", "ubuntu"];
        names.iter().map(|name| Ok(((*name).into(), debian::root_of(&self.session, name)?))).collect()
    }

    /// Writes the directory that goes above the lists.
    pub fn fittings(&self, gateway: Option<Gateway>) -> Result<Fittings> {
        let fittings = match &self.image {
            Some((_, view)) => Fittings::of_image(self.session.lease, view.clone(), gateway),
            None => Fittings::of_base(self.session.lease, &self.layers[0].path, gateway),
        };
        fittings?.with_clients(&self.clients)
    }

    /// A base, pinned for this cell, that need not be part of the stack.
    fn base_layer(&mut self, base: Base) -> Result<Layer> {
        // An image may have the same name.
        let role = format!("{BASE_ASIDE}{base}");
        let own = self.layers.first().filter(|_| self.image.is_none() && base == self.base);
        if let Some(known) = own.or(self.aside.iter().find(|layer| layer.role == role)) {
            return Ok(known.clone());
        }
        self.find(&role, &BaseRecipe(base)).inspect(|layer| self.aside.push(layer.clone()))
    }

    /// A base in the place of an image.
    pub fn stand_in(&mut self, base: Base) -> Result<Image> {
        let mut config = ImageConfig { cmd: Some(vec!["bash".into()]), ..ImageConfig::default() };
        config.set_variable("PATH", ImageConfig::PATH);
        Ok(Image {
            layers: vec![self.base_layer(base)?.id],
            config,
            base: Some(base.to_string()),
            ..Image::default()
        })
    }

    fn conda_recipe<'s>(&mut self, spec: &'s CondaSpec) -> Result<CondaRecipe<'s>> {
        let mut recipe = CondaRecipe { spec, base: self.base, workbench: None };
        if self.image.as_ref().is_some_and(|(_, view)| !view.has_glibc()) {
            return Err(Error::Unavailable(format!(
                "{} needs the GNU C library, which the image lacks",
                spec.packages.join(", ")
            )));
        }
        if !self.is_recorded(&recipe) && (self.image.is_none() || !self.session.is_at_hand(&recipe)?) {
            let base = if self.image.is_some() { self.base.as_debian() } else { self.base };
            recipe.workbench = Some(self.base_layer(base)?);
        }
        Ok(recipe)
    }

    fn is_recorded(&self, recipe: &dyn Recipe) -> bool {
        let key = identify(recipe).1;
        self.recorded.iter().any(|layer| layer.key == key || self.session.pins.policy.offline)
    }

    pub(crate) fn add(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let layer = self.find(role, recipe)?;
        if !self.layers.iter().any(|known| known.id == layer.id) {
            self.layers.push(layer.clone());
        }
        Ok(layer)
    }

    /// A role that is used again gets a number.
    fn next_role(&mut self, role: &str) -> String {
        let count = self.roles.entry(role.into()).and_modify(|count| *count += 1).or_insert(1);
        if *count == 1 { role.into() } else { format!("{role}-{count}") }
    }

    /// A layer that need not be part of the stack.
    fn find(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        // The tools that install a layer stay pinned.
        let is_unpinned = self.takes_newest && ["environment", "pip"].contains(&role);
        if is_unpinned {
            let next = self.roles.get(role).map_or(role.into(), |count| format!("{role}-{}", count + 1));
            self.session.pins.keep_role(&self.cell, &next);
        }
        let role = self.next_role(role);
        // Another release of repro may word the same request otherwise.
        let by_role =
            || self.recorded.iter().find(|layer| layer.role == role && self.session.pins.policy.offline);
        let key = (!self.recorded.is_empty()).then(|| identify(recipe).1);
        match self.recorded.iter().find(|layer| Some(&layer.key) == key.as_ref()).or_else(by_role) {
            Some(recorded) => Layer::recorded(&self.session, recorded),
            None if is_unpinned => self.session.newest_layer(&role, recipe),
            None => self.session.layer(&self.cell, &role, recipe),
        }
    }

    /// Adds a conda environment. `repro.toml`'s channels replace those that a project's own spec lists.
    pub fn add_conda(&mut self, role: &str, mut spec: CondaSpec) -> Result<Prefix> {
        if let Some(channels) = self.channels.as_ref().filter(|_| spec.is_users) {
            spec.channels.clone_from(channels);
        }
        let recipe = self.conda_recipe(&spec)?;
        let layer = self.add(role, &recipe)?;
        Ok(Prefix { path: conda::prefix_of(&spec, &layer.packages), layer })
    }

    /// Adds PyPI packages to an environment that has Python.
    pub fn add_pip(&mut self, prefix: &Prefix, requirements: &Requirements) -> Result<()> {
        if requirements.is_empty() {
            return Ok(());
        }
        let spec = CondaSpec::tool("/opt/repro/uv", ["uv=0.11"]);
        let below = self.layers[..self.system].iter().chain([&prefix.layer]).cloned().collect();
        let mut pip = PipRecipe { requirements, prefix, below, uv: None };
        // A record has what uv made, and not uv itself.
        if PipRecipe::can_use_uv(prefix) && !self.is_recorded(&pip) {
            if self.session.is_at_hand(&pip)? {
                let role = self.next_role("installer");
                self.session.pins.keep_role(&self.cell, &role);
            } else {
                let recipe = self.conda_recipe(&spec)?;
                pip.uv = Some(self.find("installer", &recipe)?);
            }
        }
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

fn with_view(session: &Session, image: Option<Image>) -> Result<Option<(Image, View)>> {
    if image.as_ref().is_some_and(|image| image.layers.is_empty()) {
        return Err(Error::Unavailable("the image has no files, so no step can run in it".into()));
    }
    image.map(|image| View::of(session.lease.store(), &image.layers).map(|view| (image, view))).transpose()
}
