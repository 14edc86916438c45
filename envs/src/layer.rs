//! From a request to pins, and from pins to a layer.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use repro_cache::Content;
use repro_model::{Digest, LayerId, LockedLayer, Package, RecipeParameters, RecordedLayer};
use tracing::{debug, info, info_span};

use crate::base::ARCHITECTURE;
use crate::pins::Pinned;
use crate::{Error, Policy, Result, Session, compare, edits};

/// For this long, the same request from any project gets the same pins, and so the same layer.
const REUSE_PINS: SignedDuration = SignedDuration::from_hours(24);

/// How to make one kind of layer.
pub(crate) trait Recipe {
    fn kind(&self) -> &'static str;

    /// The recipe's version. Raise it with any change to what the recipe puts into layers, so that stored ones
    /// are built again.
    fn version(&self) -> u32 {
        1
    }

    /// Describes the request as lines of text. Equal requests on equal stacks share their pins.
    fn request(&self) -> Vec<String>;

    /// The packages that the recipe adds to any request. They shape new pins, and leave a lock's pins alone.
    fn implied(&self) -> Vec<&str> {
        Vec::new()
    }

    /// The layers that this one is built on, and only works on.
    fn below(&self) -> &[Layer] {
        &[]
    }

    /// Whether `--as-of` applies.
    fn is_dated(&self) -> bool {
        false
    }

    /// Chooses the packages, keeping as many of `preferred` as fit.
    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>>;

    /// Downloads the packages and builds a layer from them. The lease holds the layer.
    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId>;

    /// What a record needs to build the layer again from these packages. A thin bundle carries a layer without any.
    fn parameters(&self, _packages: &[Package]) -> Option<RecipeParameters> {
        None
    }
}

/// A layer that the lease holds.
#[derive(Debug, Clone)]
pub struct Layer {
    pub id: LayerId,
    pub packages: Vec<Package>,
    /// A digest of the request, the packages and the layers below. It does not depend on the build's output.
    pub(crate) inputs: Digest,
    /// The name under which the lock lists this layer for its cell.
    pub role: String,
    /// The version of the recipe that built it.
    pub(crate) recipe: u32,
    key: String,
    pub(crate) request: Vec<String>,
    parameters: Option<RecipeParameters>,
}

/// Returns the digest of a request and the layers below it, and the key under which the lock has that request.
pub(crate) fn identify(recipe: &dyn Recipe) -> (Digest, String) {
    let identity =
        identity_of(recipe.kind(), &recipe.request(), recipe.below().iter().map(|layer| layer.inputs));
    (identity, format!("{}-{}", recipe.kind(), &identity.hex()[..10]))
}

impl Layer {
    pub(crate) fn record(&self) -> RecordedLayer {
        let Self { id, packages, inputs, role, recipe, key, request, parameters } = self.clone();
        RecordedLayer { role, key, id, inputs, request, recipe, packages, parameters }
    }

    pub(crate) fn recorded(session: &Session, recorded: &RecordedLayer) -> Result<Self> {
        let RecordedLayer { role, key, id, inputs, request, packages, recipe, parameters } = recorded.clone();
        session.lease.require(Content::Tree(id.0))?;
        Ok(Self { id, packages, inputs, role, recipe, key, request, parameters })
    }

    /// Holds a layer of an image, which has no request and no packages.
    pub(crate) fn of_image(session: &Session, id: LayerId) -> Result<Self> {
        session.lease.require(Content::Tree(id.0))?;
        Ok(Self {
            id,
            packages: Vec::new(),
            inputs: id.0,
            role: repro_model::IMAGE.into(),
            recipe: 1,
            key: String::new(),
            request: Vec::new(),
            parameters: None,
        })
    }

    /// Returns a folder from which the host can read the layer's files.
    pub fn folder(&self, session: &Session) -> Result<PathBuf> {
        Ok(session.lease.checkout_with_owners(self.id, session.ownership)?.remove(0).path)
    }

    pub fn version_of(&self, name: &str) -> Option<&str> {
        self.packages.iter().find(|package| package.name == name).map(|package| package.version.as_str())
    }
}

impl Session<'_> {
    /// Returns the layer that fills `role` in `cell`. It is resolved unless the lock pins it, and built unless
    /// the store has it.
    pub(crate) fn layer(&self, cell: &str, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let _span = info_span!("layer", role).entered();
        let request = recipe.request();
        let (identity, key) = identify(recipe);
        let version = recipe.version();
        let (mut locked, mut was_resolved) = match self.pins.find(cell, role, &key, recipe.is_dated()) {
            Pinned::Exactly(locked) => (locked, false),
            Pinned::Preferably { .. } if self.pins.policy.locked => {
                return Err(Error::NotLocked(format!("the {role} layer of {cell}: {}", request.join(", "))));
            }
            Pinned::Preferably { packages: preferred, request: before } => {
                let packages = match edits::edited_names(&before, &request) {
                    edited if edited.is_empty() || preferred.is_empty() => {
                        self.resolve(recipe, identity, &preferred)?
                    }
                    edited => {
                        self.pins.require_fresh_indexes();
                        edits::follow(&edited, &preferred, &|pins| self.resolve_anew(recipe, pins))?
                    }
                };
                (LockedLayer { request, recipe: version, digest: None, packages }, true)
            }
        };
        loop {
            let layer = self.layer_of(role, recipe, &locked)?;
            let id = layer.id;
            match locked.digest.filter(|_| locked.recipe == version) {
                Some(expected) if expected != id => {
                    self.warn(compare::explain(self.lease, role, expected, id, &layer.packages)?)
                }
                Some(_) => {}
                // The digest is from another version of the recipe. Its pins still hold, so `--locked` accepts
                // it as it is.
                None if self.pins.policy.locked && locked.digest.is_some() => {}
                None => {
                    locked.recipe = version;
                    locked.digest = Some(id);
                    compare::add_checksums(self.lease.store(), id, &mut locked.packages)?;
                }
            }
            let (recorded, warning) = self.pins.record(cell, role, &key, locked, was_resolved)?;
            if let Some(warning) = warning {
                self.warn(warning);
            }
            if inputs_of(identity, &recorded.packages) == layer.inputs {
                return Ok(layer);
            }
            // Another process pinned this request first, so go round again with its pins.
            locked = recorded;
            was_resolved = false;
        }
    }

    /// Returns the layer with the newest packages that the recipe allows. The lock is neither read nor changed.
    pub(crate) fn newest_layer(&self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let _span = info_span!("layer", role).entered();
        self.pins.require_fresh_indexes();
        let packages = self.resolve_anew(recipe, &[])?;
        let unlocked =
            LockedLayer { request: recipe.request(), recipe: recipe.version(), digest: None, packages };
        self.layer_of(role, recipe, &unlocked)
    }

    fn layer_of(&self, role: &str, recipe: &dyn Recipe, locked: &LockedLayer) -> Result<Layer> {
        let (identity, key) = identify(recipe);
        let inputs = inputs_of(identity, &locked.packages);
        let id = self.build(recipe, inputs, locked)?;
        // A layer that differs from the lock's would differ on the next machine too.
        let is_repeatable =
            locked.recipe != recipe.version() || locked.digest.is_none_or(|known| known == id);
        Ok(Layer {
            id,
            packages: locked.packages.clone(),
            inputs,
            role: role.into(),
            recipe: recipe.version(),
            key,
            request: locked.request.clone(),
            parameters: recipe.parameters(&locked.packages).filter(|_| is_repeatable),
        })
    }

    /// Resolves the request, or reuses the store's answer to the same question if that is recent.
    fn resolve(&self, recipe: &dyn Recipe, identity: Digest, preferred: &[Package]) -> Result<Vec<Package>> {
        let day = self.pins.as_of().filter(|_| recipe.is_dated());
        let Policy { holds, is_strict, .. } = &self.pins.policy;
        if *is_strict || !holds.is_empty() {
            return self.resolve_anew(recipe, preferred);
        }
        let question = (
            identity,
            recipe.version(),
            day,
            preferred,
            format!("{:?}{}", self.sources, recipe.implied().join(" ")),
        );
        let name = format!("pins/{}", digest_of(&question).hex());
        let _lock = self.exclusively(&name, recipe.kind())?;
        if let Some(known) = self.lease.find(&name)?.filter(|_| !self.pins.is_updating())
            && (self.pins.policy.offline || Timestamp::now().duration_since(known.since) < REUSE_PINS)
            && let Ok(packages) =
                serde_json::from_slice(&self.lease.store().read_object(known.content.digest())?)
        {
            debug!("reusing a recent solution");
            return Ok(packages);
        }
        let packages = self.resolve_anew(recipe, preferred)?;
        let batch = self.lease.batch()?;
        let content = Content::Object(batch.add(to_json(&packages).as_slice())?.0);
        batch.commit(content)?;
        self.lease.set_name(&name, content)?;
        Ok(packages)
    }

    fn resolve_anew(&self, recipe: &dyn Recipe, preferred: &[Package]) -> Result<Vec<Package>> {
        info!(kind = recipe.kind(), pins = preferred.len(), "resolving packages");
        let mut packages = recipe.resolve(self, preferred)?;
        if self.pins.policy.is_strict {
            check_kept(preferred, &packages)?;
        }
        for package in &mut packages {
            // A pin that stays keeps its line in the lock.
            *package = preferred
                .iter()
                .find(|kept| kept.sha256 == package.sha256 && kept.build == package.build)
                .unwrap_or(package)
                .clone();
        }
        packages.sort();
        Ok(packages)
    }

    /// Whether the layer is pinned, and is in the store or on its server. If so, the tools that build it are not
    /// needed.
    pub(crate) fn is_stored(&self, recipe: &dyn Recipe) -> Result<bool> {
        match self.pins.find("", "", &identify(recipe).1, recipe.is_dated()) {
            Pinned::Exactly(LockedLayer { recipe: version, digest: Some(id), .. })
                if version == recipe.version() =>
            {
                self.obtain(id, recipe)
            }
            _ => Ok(false),
        }
    }

    /// Makes the lease hold a layer that the lock names, if the store or its server has it.
    fn obtain(&self, id: LayerId, recipe: &dyn Recipe) -> Result<bool> {
        // The layer is named by its digest and not by its request, so one project's lock cannot choose another's
        // layers.
        let name = format!("layer/locked/{}", id.0.hex());
        let content = Content::Tree(id.0);
        if self.lease.find(&name)?.is_some() {
            return Ok(true);
        }
        let is_held =
            self.lease.obtain(&[content], &self.server_meter(&format!("the {} layer", recipe.kind())))?;
        if is_held {
            self.lease.set_name(&name, content)?;
        }
        Ok(is_held)
    }

    /// Returns the layer for the pins in `locked`: from the store, else from the server, else newly built.
    fn build(&self, recipe: &dyn Recipe, inputs: Digest, locked: &LockedLayer) -> Result<LayerId> {
        let name = name_of(recipe.version(), inputs);
        let stored = || Ok::<_, Error>(self.lease.find(&name)?.map(|named| LayerId(named.content.digest())));
        let expected = locked.digest.filter(|_| locked.recipe == recipe.version());
        if let Some(id) = stored()?.filter(|id| expected.is_none_or(|expected| expected == *id)) {
            debug!("the store has the layer");
            return Ok(id);
        }
        let _lock = self.exclusively(&name, recipe.kind())?;
        if let Some(id) = expected
            && self.obtain(id, recipe)?
        {
            return Ok(id);
        }
        // Another process may have built it while this one waited for the lock.
        let id = match stored()? {
            Some(id) => id,
            None => {
                info!(kind = recipe.kind(), packages = locked.packages.len(), "building the layer");
                recipe.build(self, &locked.packages)?
            }
        };
        self.lease.set_name(&name, Content::Tree(id.0))?;
        Ok(id)
    }
}

/// Fails if a resolver has taken another version of a package than its pin.
fn check_kept(pins: &[Package], chosen: &[Package]) -> Result<()> {
    let has_moved = |package: &&Package| {
        let mut own = pins.iter().filter(|pin| pin.name == package.name).peekable();
        own.peek().is_some() && own.all(|pin| pin.version != package.version)
    };
    let moved: Vec<&str> = chosen.iter().filter(has_moved).map(|package| package.name.as_str()).collect();
    if moved.is_empty() {
        return Ok(());
    }
    Err(Error::Unsolvable {
        what: "the pins",
        cause: format!("other versions are needed of {}", moved.join(", ")),
    })
}

/// Derives a recipe's version from a text that decides what the recipe puts into layers.
pub(crate) fn version_of_text(text: &str) -> u32 {
    let [first, second, third, ..] = Digest::of(text).0;
    // The high byte keeps it apart from the versions that are counted.
    u32::from_be_bytes([1, first, second, third])
}

/// `below` has the inputs of each layer below.
pub(crate) fn identity_of(kind: &str, request: &[String], below: impl Iterator<Item = Digest>) -> Digest {
    digest_of(&(ARCHITECTURE, kind, request, Vec::from_iter(below)))
}

/// Returns the store's name for the layer that a version of a recipe has built from these inputs.
pub(crate) fn name_of(version: u32, inputs: Digest) -> String {
    format!("layer/{version}/{}", inputs.hex())
}

pub(crate) fn inputs_of(identity: Digest, packages: &[Package]) -> Digest {
    digest_of(&(identity, packages.iter().map(|package| package.sha256).collect::<Vec<_>>()))
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("there are only text keys")
}

pub(crate) fn digest_of(value: &impl serde::Serialize) -> Digest {
    Digest::of(to_json(value))
}
