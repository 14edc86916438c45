//! A cell's stack of layers, and the variables that go with it.

use std::collections::HashMap;

use repro_model::{Image, ImageConfig, LayerId, Package, RecordedEnvironment, RecordedLayer};
use url::Url;

use crate::conda::{self, CondaRecipe};
use crate::debian::{self, BaseRecipe, lists};
use crate::image::{View, mountable};
use crate::layer::{Recipe, identify};
use crate::pins::{EXTRA_BASE_ROLE, Pinned};
use crate::pypi::{PipRecipe, uv_spec};
use crate::{
    Base, ClientSettings, CondaSpec, Error, Gateway, Layer, Prefix, Requirements, Result, RuntimeOverlay,
    Session, Spec,
};

/// The prefix that gets the Python, conda and pip packages of `repro.toml`.
const DECLARED: &str = "/opt/conda/envs/repro";

pub struct Environment<'a> {
    pub session: Session<'a>,
    pub(crate) cell: String,
    /// The base release. For an image it is the image's own release, or the oldest base if that release is
    /// unknown.
    pub base: Base,
    /// The image at the bottom of the stack, with the view of its files. It is `None` on a base.
    pub image: Option<(Image, View)>,
    /// The bases that the cell uses outside its stack, to build a layer on or to stand in for an image.
    extra_bases: Vec<Layer>,
    /// The stack, from the bottom up. Setup actions add to it.
    pub layers: Vec<Layer>,
    /// apt's lists, which lie above the first layers, outside the digest.
    pub lists: Vec<LayerId>,
    /// The folders to put at the front of `PATH`, in order.
    pub path: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The declared conda environment, whose activation scripts are yet to run.
    pub declared: Option<String>,
    /// The `X.Y` version of the CUDA toolkit.
    pub cuda: Option<String>,
    /// The settings that point pip, uv and npm at the user's indexes.
    pub clients: ClientSettings,
    /// While it is set, new layers get the newest packages, and the lock is neither read nor changed.
    pub takes_newest: bool,
    channels: Option<Vec<String>>,
    /// How many of the layers make up the system, on which a source package is built.
    pub(crate) system: usize,
    /// How many layers there were before the first step.
    prepared: usize,
    /// How often each role has been used.
    roles: HashMap<String, u32>,
    /// The layers of the run that is being repeated. Each answers the same request as it did then.
    recorded: Vec<RecordedLayer>,
}

impl<'a> Environment<'a> {
    /// Starts a stack with the layers of the image, or else with the base.
    pub(crate) fn start(
        session: Session<'a>,
        cell: &str,
        spec: &Spec,
        base: Base,
        image: Option<(Image, View)>,
    ) -> Result<Self> {
        let mut environment = Self {
            session,
            cell: cell.into(),
            base,
            image,
            extra_bases: Vec::new(),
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
            Some((image, view)) => {
                if let Some(warning) =
                    session.pins.record_system(cell, &view.system(session.lease.store())?)?
                {
                    session.warn(warning);
                }
                let layers = mountable(session.lease, &image.layers)?
                    .into_iter()
                    .map(|id| Layer::of_image(&session, id));
                environment.layers = layers.collect::<Result<_>>()?;
            }
            None => {
                environment.add(repro_model::BASE, &BaseRecipe(base))?;
            }
        }
        Ok(environment)
    }

    /// Takes the layers so far as the system.
    pub(crate) fn end_system(&mut self) {
        self.system = self.layers.len();
    }

    /// Adds the declared packages, which are the last before the first step.
    pub(crate) fn finish(&mut self, spec: &Spec) -> Result<()> {
        self.add_declared(spec)?;
        self.prepared = self.layers.len();
        Ok(())
    }

    /// Restores an earlier run's environment as it was when it had `count` layers.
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
        let base = match &image {
            Some((_, view)) => Spec::default().on_image(view, session.lease.store())?.base(),
            None => base,
        };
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
            extra_bases: Vec::new(),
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

    /// Adds those of an earlier run's layers that the stack lacks.
    pub fn add_recorded(&mut self, layers: &[RecordedLayer]) -> Result<()> {
        for layer in layers {
            if self.layers.iter().all(|known| known.id != layer.id) {
                self.layers.push(Layer::recorded(&self.session, layer)?);
            }
        }
        Ok(())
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
            aside: self.extra_bases.iter().map(Layer::record).collect(),
        }
    }

    /// Gives apt its lists. With `pins`, its sources name the recorder, and it prefers those versions. An image
    /// keeps its own sources.
    pub fn add_lists(&mut self, pins: Option<&[Package]>) -> Result<()> {
        let own = if self.image.is_none() { self.lists_of(self.base, pins.is_some())? } else { None };
        let pinned = self.pinned_lists(pins.unwrap_or_default())?;
        self.lists.extend(own.into_iter().chain(pinned));
        Ok(())
    }

    /// Returns the tree of a base's apt lists, or `None` if they are neither stored nor reachable.
    pub fn lists_of(&self, base: Base, is_recorded: bool) -> Result<Option<LayerId>> {
        lists::for_steps(&self.session, base, is_recorded)
    }

    /// Returns the tree that makes apt prefer these pins, which all belong to one system.
    pub fn pinned_lists(&self, pins: &[Package]) -> Result<Option<LayerId>> {
        if pins.is_empty() { Ok(None) } else { lists::pinned(&self.session, pins).map(Some) }
    }

    /// Maps the lock's name for each archive of the bases to its addresses on this machine.
    pub fn mirrors(&self) -> Result<HashMap<String, Vec<Url>>> {
        debian::ARCHIVES
            .iter()
            .map(|name| Ok(((*name).into(), debian::roots_for_steps(&self.session, name, self.base)?)))
            .collect()
    }

    /// Writes the runtime overlay, which is mounted above apt's lists.
    pub fn runtime_overlay(&self, gateway: Option<Gateway>) -> Result<RuntimeOverlay> {
        let overlay = match &self.image {
            Some((_, view)) => RuntimeOverlay::of_image(self.session.lease, view.clone(), gateway),
            None => {
                RuntimeOverlay::of_base(self.session.lease, &self.layers[0].folder(&self.session)?, gateway)
            }
        };
        overlay?.with_clients(&self.clients)
    }

    /// Finds or builds a base that is pinned for this cell, without adding it to the stack.
    fn base_layer(&mut self, base: Base) -> Result<Layer> {
        // The prefix keeps this role apart from that of an image with the same name.
        let role = format!("{EXTRA_BASE_ROLE}{base}");
        let own = self.layers.first().filter(|_| self.image.is_none() && base == self.base);
        if let Some(known) = own.or(self.extra_bases.iter().find(|layer| layer.role == role)) {
            return Ok(known.clone());
        }
        let layer = self.find(&role, &BaseRecipe(base))?;
        self.extra_bases.push(layer.clone());
        Ok(layer)
    }

    /// Presents a base as an image, so that it can replace one.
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
        let mut recipe = CondaRecipe { spec, base: self.base, base_layer: None };
        if self.image.as_ref().is_some_and(|(_, view)| !view.has_glibc()) {
            return Err(Error::Unavailable(format!(
                "{} needs the GNU C library, which the image lacks",
                spec.packages.join(", ")
            )));
        }
        // A base is needed only to build the layer. On an image it costs an extra layer, so it is skipped if
        // possible.
        if !self.is_recorded(&recipe) && (self.image.is_none() || !self.session.is_stored(&recipe)?) {
            let base = if self.image.is_some() { self.base.as_debian() } else { self.base };
            recipe.base_layer = Some(self.base_layer(base)?);
        }
        Ok(recipe)
    }

    /// Whether the repeated run supplies this layer. Offline, any recorded layer may, since `find` also matches
    /// by role.
    fn is_recorded(&self, recipe: &dyn Recipe) -> bool {
        let key = identify(recipe).1;
        self.recorded.iter().any(|layer| layer.key == key || self.session.pins.policy.offline)
    }

    /// Finds or builds the recipe's layer, and puts it on the stack unless it is there already.
    pub(crate) fn add(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let layer = self.find(role, recipe)?;
        if !self.layers.iter().any(|known| known.id == layer.id) {
            self.layers.push(layer.clone());
        }
        Ok(layer)
    }

    /// Counts a use of `role`, and returns its name in the lock: `pip`, then `pip-2`, and so on.
    fn next_role(&mut self, role: &str) -> String {
        let count = self.roles.entry(role.into()).or_default();
        *count += 1;
        if *count == 1 { role.into() } else { format!("{role}-{count}") }
    }

    /// Finds or builds the recipe's layer, without adding it to the stack.
    fn find(&mut self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        // Only the project's own packages are unpinned. The tools that install them keep their pins.
        let is_unpinned = self.takes_newest && ["environment", "pip"].contains(&role);
        let role = self.next_role(role);
        if is_unpinned {
            self.session.pins.keep_role(&self.cell, &role);
        }
        // Another release of repro may word the request differently, so offline the role alone is enough.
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
        if let Some(channels) = self.channels.as_ref().filter(|_| spec.is_project_environment) {
            spec.channels.clone_from(channels);
        }
        let recipe = self.conda_recipe(&spec)?;
        let layer = match (self.add(role, &recipe), self.session.pins.as_of()) {
            (Err(Error::Unsolvable { .. }), Some(day)) if spec.follows_releases => {
                // The second attempt fills the same role as the first.
                self.roles.entry(role.into()).and_modify(|count| *count -= 1);
                let undated =
                    CondaSpec { follows_releases: false, is_project_environment: false, ..spec.clone() };
                let layer = self.add(role, &CondaRecipe { spec: &undated, ..recipe })?;
                self.session.note(format!(
                    "`{}` was not on offer on {day}, so it comes as it is today",
                    spec.packages[0]
                ));
                layer
            }
            (added, _) => added?,
        };
        Ok(Prefix { path: conda::prefix_of(&spec, &layer.packages), layer })
    }

    /// Adds PyPI packages to an environment that has Python.
    pub fn add_pip(&mut self, prefix: &Prefix, requirements: &Requirements) -> Result<()> {
        if requirements.is_empty() {
            return Ok(());
        }
        let spec = uv_spec();
        let below = self.layers[..self.system].iter().chain([&prefix.layer]).cloned().collect();
        let mut pip = PipRecipe { requirements, prefix, below, uv: None, uv_pins: Vec::new() };
        // A record has the layer that uv built, but not uv itself.
        if PipRecipe::can_use_uv(prefix) && !self.is_recorded(&pip) {
            if self.session.is_stored(&pip)? {
                // uv is not needed now, but its pins must stay in the lock.
                let role = self.next_role("installer");
                self.session.pins.keep_role(&self.cell, &role);
                let key = identify(&CondaRecipe { spec: &spec, base: self.base, base_layer: None }).1;
                if let Pinned::Exactly(locked) = self.session.pins.find("", "", &key, false) {
                    pip.uv_pins = locked.packages;
                }
            } else {
                let recipe = self.conda_recipe(&spec)?;
                let uv = self.find("installer", &recipe)?;
                pip.uv_pins.clone_from(&uv.packages);
                pip.uv = Some(uv);
            }
        }
        self.add("pip", &pip)?;
        Ok(())
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.layers.iter().any(|layer| layer.role == role)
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

/// Pairs an image with the view of its files.
pub fn with_view(session: &Session, image: Option<Image>) -> Result<Option<(Image, View)>> {
    let Some(image) = image else { return Ok(None) };
    if image.layers.is_empty() {
        return Err(Error::Unavailable("the image has no files, so no step can run in it".into()));
    }
    let view = View::of(session.lease.store(), &image.layers)?;
    Ok(Some((image, view)))
}
