//! From a request to pins, and from pins to a layer.

use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use repro_cache::Content;
use repro_model::{Digest, LayerId, LockedLayer, Package, RecordedLayer};

use crate::debian::ARCHITECTURE;
use crate::pins::Pinned;
use crate::{Error, Result, Session, compare, edits};

/// For this long, the same request from any project gets the same pins, and so the same layer.
const REUSE_PINS: SignedDuration = SignedDuration::from_hours(24);

/// How to make one kind of layer.
pub(crate) trait Recipe {
    fn kind(&self) -> &'static str;

    /// Raise it with any change to what the recipe puts into layers, so that stored ones are built again.
    fn version(&self) -> u32 {
        1
    }

    /// What is asked for, in words. Equal requests on equal stacks share their pins.
    fn request(&self) -> Vec<String>;

    /// The layers that the result holds changes to.
    fn below(&self) -> &[Layer] {
        &[]
    }

    /// Whether `--as-of` applies.
    fn is_dated(&self) -> bool {
        false
    }

    /// Chooses the packages, keeping as many of `preferred` as fit.
    fn resolve(&self, session: &Session, preferred: &[Package]) -> Result<Vec<Package>>;

    /// Downloads the packages, and makes of them a layer that the lease holds.
    fn build(&self, session: &Session, packages: &[Package]) -> Result<LayerId>;
}

/// A layer that is ready to mount.
#[derive(Debug, Clone)]
pub struct Layer {
    pub id: LayerId,
    pub path: PathBuf,
    pub packages: Vec<Package>,
    /// Covers the request, the packages and the layers below, but not what the build made of them.
    pub(crate) inputs: Digest,
    /// Its place in the lock.
    pub(crate) role: String,
    /// The version of the recipe that built it.
    pub(crate) recipe: u32,
    key: String,
    request: Vec<String>,
}

/// The identity of a request on its stack, and the key that the lock has it under.
pub(crate) fn identify(recipe: &dyn Recipe) -> (Digest, String) {
    let below: Vec<Digest> = recipe.below().iter().map(|layer| layer.inputs).collect();
    let identity = digest_of(&(ARCHITECTURE, recipe.kind(), recipe.request(), &below));
    (identity, format!("{}-{}", recipe.kind(), &identity.hex()[..10]))
}

impl Layer {
    pub(crate) fn record(&self) -> RecordedLayer {
        let Self { id, packages, inputs, role, recipe, key, request, path: _ } = self.clone();
        RecordedLayer { role, key, id, inputs, request, recipe, packages }
    }

    pub(crate) fn recorded(session: &Session, recorded: &RecordedLayer) -> Result<Self> {
        let RecordedLayer { role, key, id, inputs, request, packages, recipe } = recorded.clone();
        Ok(Self { id, path: session.lease.checkout(id)?, packages, inputs, role, recipe, key, request })
    }

    /// One of an image's.
    pub(crate) fn of_image(session: &Session, id: LayerId) -> Result<Self> {
        let (role, (packages, key, request)) = (repro_model::IMAGE.into(), Default::default());
        Ok(Self {
            id,
            path: session.lease.checkout(id)?,
            packages,
            inputs: id.0,
            role,
            recipe: 1,
            key,
            request,
        })
    }

    pub fn version_of(&self, name: &str) -> Option<&str> {
        self.packages.iter().find(|package| package.name == name).map(|package| package.version.as_str())
    }
}

/// Lets go of the pins that a solver's `complaint` names, else of all. False if there were none left.
pub(crate) fn release_pins(preferred: &mut Vec<Package>, complaint: &str) -> bool {
    let words: Vec<&str> =
        complaint.split(|letter: char| !letter.is_alphanumeric() && !"-_.+".contains(letter)).collect();
    let before = preferred.len();
    preferred.retain(|package| !words.contains(&package.name.as_str()));
    if preferred.len() == before {
        preferred.clear();
    }
    before > 0
}

impl Session<'_> {
    /// The layer that fills `role` in `cell`: pinned if the lock has it, and stored if the store has it.
    pub(crate) fn layer(&self, cell: &str, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
        let (request, (identity, key)) = (recipe.request(), identify(recipe));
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
                    self.warn(compare::explain(self.lease, role, expected, &layer)?)
                }
                Some(_) => {}
                // The pins of a lock from another release still hold, so a check of that lock passes.
                None if self.pins.policy.locked && locked.digest.is_some() => {}
                None => {
                    (locked.recipe, locked.digest) = (version, Some(id));
                    compare::add_checksums(self.lease.store(), id, &mut locked.packages)?;
                }
            }
            let (recorded, warning) = self.pins.record((cell, role, &key), locked, was_resolved)?;
            warning.into_iter().for_each(|warning| self.warn(warning));
            if inputs_of(identity, &recorded.packages) == layer.inputs {
                return Ok(layer);
            }
            // Another process pinned this request first.
            (locked, was_resolved) = (recorded, false);
        }
    }

    /// The layer with the newest packages that the recipe allows. The lock has no say in it, and does not change.
    pub(crate) fn newest_layer(&self, role: &str, recipe: &dyn Recipe) -> Result<Layer> {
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
        Ok(Layer {
            id,
            path: self.lease.checkout(id)?,
            packages: locked.packages.clone(),
            inputs,
            role: role.into(),
            recipe: recipe.version(),
            key,
            request: locked.request.clone(),
        })
    }

    fn resolve(&self, recipe: &dyn Recipe, identity: Digest, preferred: &[Package]) -> Result<Vec<Package>> {
        let day = self.pins.as_of().filter(|_| recipe.is_dated());
        let question = (identity, recipe.version(), day, preferred, format!("{:?}", self.sources));
        let name = format!("pins/{}", digest_of(&question).hex());
        let _lock = self.exclusively(&name, recipe.kind())?;
        if let Some(known) = self.lease.find(&name)?.filter(|_| !self.pins.is_updating())
            && (self.pins.policy.offline || Timestamp::now().duration_since(known.since) < REUSE_PINS)
            && let Ok(packages) =
                serde_json::from_slice(&self.lease.store().read_object(known.content.digest())?)
        {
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
        let mut packages = recipe.resolve(self, preferred)?;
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

    /// Whether the layer is pinned, and stored here or on the server. Then nothing that builds it is needed.
    pub(crate) fn is_at_hand(&self, recipe: &dyn Recipe) -> Result<bool> {
        match self.pins.find("", "", &identify(recipe).1, recipe.is_dated()) {
            Pinned::Exactly(LockedLayer { recipe: version, digest: Some(id), .. })
                if version == recipe.version() =>
            {
                self.obtain(id, recipe)
            }
            _ => Ok(false),
        }
    }

    fn obtain(&self, id: LayerId, recipe: &dyn Recipe) -> Result<bool> {
        // Only a lock that has this digest leads to it. What one project's lock says never counts for another.
        let (name, content) = (format!("layer/locked/{}", id.0.hex()), Content::Tree(id.0));
        if self.lease.find(&name)?.is_some() {
            return Ok(true);
        }
        let is_held =
            self.lease.obtain(&[content], &self.fetching(&format!("the {} layer", recipe.kind())))?;
        is_held.then(|| self.lease.set_name(&name, content)).transpose()?;
        Ok(is_held)
    }

    fn build(&self, recipe: &dyn Recipe, inputs: Digest, locked: &LockedLayer) -> Result<LayerId> {
        let name = format!("layer/{}/{}", recipe.version(), inputs.hex());
        let stored = || Ok::<_, Error>(self.lease.find(&name)?.map(|named| LayerId(named.content.digest())));
        let expected = locked.digest.filter(|_| locked.recipe == recipe.version());
        if let Some(id) = stored()?.filter(|id| expected.is_none_or(|expected| expected == *id)) {
            return Ok(id);
        }
        let _lock = self.exclusively(&name, recipe.kind())?;
        if let Some(id) = expected
            && self.obtain(id, recipe)?
        {
            return Ok(id);
        }
        let id = stored()?.map_or_else(|| recipe.build(self, &locked.packages), Ok)?;
        self.lease.set_name(&name, Content::Tree(id.0))?;
        Ok(id)
    }
}

fn inputs_of(identity: Digest, packages: &[Package]) -> Digest {
    digest_of(&(identity, packages.iter().map(|package| package.sha256).collect::<Vec<_>>()))
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("there are only text keys")
}

fn digest_of(value: &impl serde::Serialize) -> Digest {
    Digest::of(to_json(value))
}
