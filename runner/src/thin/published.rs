//! The actions and images of a run that anyone can fetch. They are asked for without any login.

use repro_cache::Lease;
use repro_containers::{ImageSource, JobImages};
use repro_core::{Error, Event, Host, Result, Secrets};
use repro_envs::image::{ImageName, unversioned};
use repro_envs::{Pins, Policy, defaults};
use repro_model::{Digest, RunInputs};

/// An action or an image, with the trees that the run has of it.
pub struct Published {
    /// Its name in the lock.
    pub name: String,
    pub trees: Vec<Digest>,
    source: Source,
}

enum Source {
    Action { repository: String, commit: String },
    Image(ImageName),
}

impl Published {
    /// Lists the actions and images that may be public.
    pub fn all_of(inputs: &RunInputs) -> Vec<Self> {
        let mut all = Vec::new();
        for (name, action) in inputs.actions.iter().filter(|(_, action)| !action.commit.is_empty()) {
            let repository = name.split('@').next().unwrap_or_default().into();
            let source = Source::Action { repository, commit: action.commit.clone() };
            all.push(Self { name: name.clone(), trees: vec![action.digest], source });
        }
        for (name, pin) in &inputs.images.pins {
            let Ok(ImageSource::Registry(exact)) =
                ImageSource::parse(&format!("oci:{}@{}", unversioned(name), pin.digest))
            else {
                continue;
            };
            // A registry may redirect its client anywhere, so a record does not get to choose just any.
            let is_known = exact.registry().is_none_or(|host| defaults::PUBLIC_REGISTRIES.contains(&host));
            let is_file = matches!(ImageSource::parse(name), Ok(ImageSource::Local { .. }));
            let images = inputs.images.named.values().chain(&inputs.environment.image);
            let layers =
                images.filter(|image| image.digest == Some(pin.digest)).flat_map(|image| &image.layers);
            if is_known && !is_file {
                let trees = layers.map(|layer| layer.0).collect();
                all.push(Self { name: name.clone(), trees, source: Source::Image(exact) });
            }
        }
        all
    }

    /// Returns the trees that the server's content gives, which the lease then holds. The server is always asked, so
    /// the store's copy of something private is never taken for it.
    pub fn fetch(&self, host: &Host, lease: &Lease) -> Result<Vec<Digest>> {
        let pins = &Pins::detached(None, Policy { offline: host.pins.policy.offline, ..Policy::default() })?;
        let host = Host { secrets: &Secrets::default(), pins, ..*host };
        let fetched = match &self.source {
            _ if pins.policy.offline => Err(Error::Machine("the network is off".into())),
            Source::Action { repository, commit } => {
                repro_plan::fetch::repository(&host, lease, "", repository, commit)
                    .map(|action| vec![action.digest])
            }
            Source::Image(name) => pull(name, &host, lease),
        };
        host.report(Event::TaskEnded);
        if host.interrupt.is_cancelled() { Err(Error::Interrupted) } else { fetched }
    }
}

fn pull(name: &ImageName, host: &Host, lease: &Lease) -> Result<Vec<Digest>> {
    let mut images = JobImages::new(*host, "", false);
    images.check_available(name)?;
    let image = images.obtain(&host.session(lease), &ImageSource::Registry(name.clone()), "".as_ref())?;
    Ok(image.into_iter().flat_map(|image| image.layers).map(|layer| layer.0).collect())
}
