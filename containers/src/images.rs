//! The images that one job knows by name: those that it built, stand-ins, and those of registries.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use repro_cache::Screen;
use repro_core::{Error, Host, Result};
use repro_envs::image::{ImageName, Repository};
use repro_envs::{Base, Environment, NetworkError, Session};
use repro_model::{Digest, Image, ImageInputs, LayerId, Package};

use crate::registry::{Login, Registry};
use crate::{ImageSource, parse_name};

/// Supplies everything that a job's containers and builds take from outside the job.
pub trait ImageProvider {
    /// Finds an image that the job has not built. Also returns a note for the log, if a stand-in serves.
    fn image(
        &self,
        name: &ImageName,
        images: &mut JobImages,
        environment: &mut Environment,
    ) -> Result<(Image, Option<String>)>;

    /// Returns the layer with these apt lists or pins, if one is available.
    fn apt_lists(&self, lists: &AptLists, environment: &Environment) -> Result<Option<LayerId>>;

    /// Returns the tree that a replay must use for the instruction or cache mount `what`. `index` counts how often the
    /// job has reached it before.
    fn given_layer(&self, what: &str, index: usize) -> Option<Digest>;

    /// Returns what earlier jobs have stored under this name, if this job may use it. The job's lease then holds it.
    fn find_stored(&self, name: &str) -> Result<Option<Digest>>;

    /// Returns the digest of an image that is known to be in its registry already, and so is not pushed again.
    fn earlier_push(&self, name: &ImageName) -> Option<Digest>;
}

pub enum AptLists<'l> {
    /// The lists of a base that stands in for an image. Its sources may have to name the recorder.
    Sources { base: Base, has_recorder: bool },
    /// The preferences that hold apt to the pins of one system.
    Pins { system: &'l str, packages: &'l [Package] },
}

impl AptLists<'_> {
    /// Returns the layer's name in a record.
    pub fn name(&self) -> String {
        match self {
            Self::Sources { base, .. } => base.to_string(),
            Self::Pins { system, .. } => format!("pins of {system}"),
        }
    }
}

/// An image as Docker lists it.
pub struct LocalImage {
    pub id: Digest,
    pub names: Vec<String>,
    pub image: Image,
}

/// Only packing an image gives the id that Docker would give it, so this stands in.
pub fn id_of(image: &Image) -> Digest {
    Digest::of(serde_json::json!((&image.layers, &image.config, &image.author)).to_string())
}

pub struct JobImages<'a> {
    host: Host<'a>,
    cell: &'a str,
    /// Whether the user's own Docker login may be used for a registry that the job has not logged in to.
    may_use_host_logins: bool,
    /// The images that the job has built, tagged or had Docker pull, by their names and ids. They take precedence over all other images.
    pub tags: BTreeMap<String, Image>,
    /// The job's logins, by registry host. The key `None` is Docker Hub.
    logins: HashMap<Option<String>, Login>,
    /// The layers that hold a secret. This job uses them, but they are neither named in the store nor recorded.
    pub(crate) tainted: HashSet<LayerId>,
    /// The ports that the job's containers have published.
    pub published_ports: HashSet<u16>,
    /// The images and layers that the job has consumed so far, for its record.
    pub consumed: ImageInputs,
}

impl<'a> JobImages<'a> {
    pub fn new(host: Host<'a>, cell: &'a str, may_use_host_logins: bool) -> Self {
        Self {
            host,
            cell,
            may_use_host_logins,
            tags: BTreeMap::new(),
            logins: HashMap::new(),
            tainted: HashSet::new(),
            published_ports: HashSet::new(),
            consumed: ImageInputs::default(),
        }
    }

    /// Stores a login. `registry` may have a scheme and a path, which are ignored.
    pub fn log_in(&mut self, registry: &str, login: Login) {
        let host = registry.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let is_hub = host.is_empty() || format!(".{host}").ends_with(".docker.io");
        self.logins.insert((!is_hub).then(|| host.to_lowercase()), login);
    }

    /// Fails if the name means a registry that the job runs. The host would reach its own port of that number instead.
    pub(crate) fn check_outside(&self, name: &ImageName) -> Result<()> {
        let (host, port) = name.registry().and_then(|registry| registry.rsplit_once(':')).unwrap_or_default();
        let is_loopback = host == "localhost"
            || host.parse().is_ok_and(|address: std::net::Ipv4Addr| address.is_loopback());
        if is_loopback && port.parse().is_ok_and(|port| self.published_ports.contains(&port)) {
            return Err(Error::input(format!(
                "{name} is in a registry that runs within the job, which is not supported"
            )));
        }
        Ok(())
    }

    pub(crate) fn registry<'s>(&'s self, name: &'s ImageName) -> Registry<'s> {
        Registry {
            name,
            host: &self.host,
            login: self.logins.get(&name.registry().map(str::to_lowercase)),
            may_use_host_login: self.may_use_host_logins,
            connection: Default::default(),
        }
    }

    /// Pulls the image or reads it from the `project`, and pins it. Returns `None` for a base, which is not an image.
    pub fn obtain(
        &mut self,
        session: &Session,
        source: &ImageSource,
        project: &Path,
    ) -> Result<Option<Image>> {
        let (shown, obtained) = match source {
            ImageSource::Base(_) => return Ok(None),
            ImageSource::Registry(name) => {
                (name.to_string(), session.pull(self.cell, name, &self.registry(name)))
            }
            ImageSource::Local { shown, path, tag } => {
                (shown.clone(), session.load(self.cell, shown, &project.join(path), tag.as_deref()))
            }
        };
        let (image, pin) = obtained.map_err(|fault| {
            if self.host.interrupt.is_cancelled() { Error::Interrupted } else { fault.into() }
        })?;
        self.consumed.pins.insert(shown, pin);
        Ok(Some(image))
    }

    /// Fails unless the registry gives this job the manifest with the digest in `name`, whatever the store has.
    pub fn check_available(&self, name: &ImageName) -> Result<()> {
        let failed = |cause| repro_envs::Error::Image { name: name.to_string(), cause };
        let registry = self.registry(name);
        let manifest = registry.retry(|| registry.manifest(name.version())).map_err(failed)?;
        if Digest::of(manifest).to_string() != name.version() {
            return Err(failed(NetworkError::Refused("its manifest has another digest".into())).into());
        }
        Ok(())
    }

    /// Makes Docker know the image by its id, and by these names.
    pub fn add_local(&mut self, image: &Image, names: &[ImageName]) {
        let keys = names.iter().map(ToString::to_string).chain([id_of(image).to_string()]);
        self.tags.extend(keys.map(|key| (key, image.clone())));
    }

    fn describe(&self, image: &Image) -> LocalImage {
        let id = id_of(image);
        let names =
            self.tags.iter().filter(|(name, other)| id_of(other) == id && !name.starts_with("sha256:"));
        LocalImage { id, names: names.map(|(name, _)| name.clone()).collect(), image: image.clone() }
    }

    /// Finds an image as Docker does: by its name, or by the start of its id.
    pub fn find_local(&self, name: &str) -> Option<LocalImage> {
        let id = format!("sha256:{}", name.trim_start_matches("sha256:"));
        let by_id = || {
            self.tags
                .iter()
                .find(|(known, _)| id.len() >= 11 && known.starts_with(&id))
                .map(|(_, image)| image)
        };
        let by_name = parse_name(name).ok().and_then(|name| self.tags.get(&name.to_string()));
        by_name.or_else(by_id).map(|image| self.describe(image))
    }

    pub fn list_local(&self) -> Vec<LocalImage> {
        let mut seen = HashSet::new();
        self.tags.values().map(|image| self.describe(image)).filter(|local| seen.insert(local.id)).collect()
    }

    /// Returns the tags that are safe to record: those with no secret in their name, configuration or layers.
    pub fn tags_without_secrets(&self, screen: &Screen) -> BTreeMap<String, Image> {
        let is_clean = |tag @ (_, image): &(&String, &Image)| {
            !image.layers.iter().any(|layer| self.tainted.contains(layer))
                && !screen.finds(serde_json::json!(tag).to_string())
        };
        self.tags.iter().filter(is_clean).map(|(name, image)| (name.clone(), image.clone())).collect()
    }
}
