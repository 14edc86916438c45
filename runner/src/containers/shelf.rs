//! The images that one job knows by name: those that it built, stand-ins, and those of registries.

use std::collections::{BTreeMap, HashMap, HashSet};

use repro_cache::Screen;
use repro_envs::image::ImageName;
use repro_envs::{Environment, Session};
use repro_model::{Image, ImageInputs, LayerId};

use super::ImageSource;
use super::registry::{Login, Registry};
use crate::job::Request;
use crate::{Error, Event, Result, Runner};

pub struct Shelf<'a> {
    request: &'a Request<'a>,
    /// What the job has built or tagged. These go before all others.
    pub tags: BTreeMap<String, Image>,
    /// By registry. `None` is Docker Hub.
    logins: HashMap<Option<String>, Login>,
    /// Layers that hold a secret. They serve this job, and get no name and no place in the record.
    pub tainted: HashSet<LayerId>,
    pub inputs: ImageInputs,
}

pub fn parse_name(text: &str) -> Result<ImageName> {
    Ok(ImageName::parse(text.trim().trim_start_matches("docker://"))?)
}

/// How a run would get the image.
pub fn describe(runner: &Runner, name: &ImageName) -> String {
    match ImageSource::stand_in(&runner.plan.config.images, name) {
        Some(source) => format!("replaced by {source}"),
        None => match runner.options.pins.image(&name.to_string()) {
            Some(pin) => format!("pinned at {:.12}", pin.digest.hex()),
            None => "pulled, and then pinned".into(),
        },
    }
}

impl<'a> Shelf<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        let (logins, tainted) = Default::default();
        let recorded = request.repeat.map(|repeat| repeat.of.inputs.images.clone()).unwrap_or_default();
        let tags = request.repeat.and_then(|repeat| repeat.snapshot()).map(|snapshot| snapshot.tags.clone());
        let inputs = ImageInputs { reused: Default::default(), pushed: Default::default(), ..recorded };
        Self { request, tags: tags.unwrap_or_default(), logins, tainted, inputs }
    }

    /// `registry` is as people write it, with or without a scheme and a path.
    pub fn log_in(&mut self, registry: &str, login: Login) {
        let host = registry.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let is_hub = host.is_empty() || format!(".{host}").ends_with(".docker.io");
        self.logins.insert((!is_hub).then(|| host.to_lowercase()), login);
    }

    pub fn registry<'s>(&'s self, name: &'s ImageName) -> Registry<'s> {
        let Runner { options, interrupt, .. } = *self.request.runner;
        Registry {
            name,
            docker_hub: &options.sources.docker_hub,
            hosts: &options.network.hosts,
            login: self.logins.get(&name.registry().map(str::to_lowercase)),
            may_use_own_login: !self.request.repeat.is_some_and(|repeat| repeat.of.record.is_foreign),
            interrupt,
            connection: Default::default(),
        }
    }

    /// Pulls or reads the image, and pins it. A base is none.
    pub fn obtain(&mut self, session: &Session, source: &ImageSource) -> Result<Option<Image>> {
        let Request { runner, cell, .. } = self.request;
        let cell = cell.cell.id.as_str();
        let (shown, obtained) = match source {
            ImageSource::Base(_) => return Ok(None),
            ImageSource::Registry(name) => (name.to_string(), session.pull(cell, name, &self.registry(name))),
            ImageSource::Local { shown, path, tag } => (
                shown.clone(),
                session.load(cell, shown, &runner.plan.project.root.join(path), tag.as_deref()),
            ),
        };
        let (image, pin) = obtained.map_err(|fault| {
            if runner.interrupt.is_cancelled() { Error::Interrupted } else { fault.into() }
        })?;
        self.inputs.pins.insert(shown, pin);
        Ok(Some(image))
    }

    /// Also says which stand-in it is, the first time.
    pub fn find(
        &mut self,
        environment: &mut Environment,
        name: &ImageName,
    ) -> Result<(Image, Option<String>)> {
        let (runner, shown) = (self.request.runner, name.to_string());
        if let Some(known) = self.tags.get(&shown).or(self.inputs.named.get(&shown)) {
            return Ok((known.clone(), None));
        }
        if self.request.repeat.is_some_and(|repeat| repeat.is_replay()) {
            return Err(Error::input(format!("the run's record does not have the image {shown}")));
        }
        let stand_in = ImageSource::stand_in(&runner.plan.config.images, name);
        let image = match stand_in.cloned().unwrap_or(ImageSource::Registry(name.clone())) {
            ImageSource::Base(base) => environment.stand_in(base).map_err(Error::from),
            other => self.obtain(&environment.session, &other).map(Option::unwrap_or_default),
        };
        runner.report(Event::TaskEnded);
        let image = self.inputs.named.entry(shown).or_insert(image?).clone();
        Ok((image, stand_in.map(|source| format!("{source} stands in for {name}, as repro.toml says"))))
    }

    /// The tags that a record may have.
    pub fn tags_without_secrets(&self, screen: &Screen) -> BTreeMap<String, Image> {
        let is_clean = |tag: &(&String, &Image)| {
            !tag.1.layers.iter().any(|layer| self.tainted.contains(layer))
                && !screen.finds(serde_json::json!(tag).to_string())
        };
        self.tags.iter().filter(is_clean).map(|(name, image)| (name.clone(), image.clone())).collect()
    }
}
