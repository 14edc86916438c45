//! Starts and stops the containers of the job's `services`.

use repro_containers::Service;
use repro_core::{Error, Event, Result, StepResult};
use repro_engine::{RunningService, SERVICE_NETWORK, Services};
use repro_model::Image;
use repro_workflow::Object;

use super::Worker;
use crate::handler::{StartedServices, StepContext};

impl<'a> Worker<'a> {
    /// Gets the services' images, and so pins them.
    pub fn pull_services(&mut self, step: &mut StepContext<'_, 'a>) -> Result<Vec<Image>> {
        let services = &self.job.spec.services;
        let (docker, mut context) = self.docker(step);
        let pull = |Service { image: name, login, .. }: &Service| {
            if let Some(login) = login {
                docker.containers.images.log_in(name.registry().unwrap_or_default(), login.clone());
            }
            let image = docker.containers.pull(name, &mut context.site())?;
            // As on GitHub, a step can run a client from the service's image. A tag that a step has made stays.
            if !docker.containers.images.tags.contains_key(&name.to_string()) {
                docker.containers.images.add_local(&image, std::slice::from_ref(name));
            }
            Ok(image)
        };
        services.iter().map(pull).collect()
    }

    pub(super) fn start_service_containers(
        &mut self,
        step: &mut StepContext<'_, 'a>,
    ) -> Result<StartedServices> {
        let _span = tracing::info_span!("start services").entered();
        let job = self.job;
        if job.host.network.uses_host_network {
            return Err(Error::input("`services` need a network of the job's own: leave out --network host"));
        }
        let files_of =
            |service: &Service| job.spec.start.as_ref()?.snapshot.service_files.get(&service.id).cloned();
        let wanted = job.spec.services.iter().zip(self.pull_services(step)?);
        let wanted = wanted.map(|(service, image)| (service.clone(), image, files_of(service))).collect();
        job.host.begin_task("Starting the services");
        self.docker.services =
            Some(self.docker.engine(&mut self.machine, job, &self.pinning)?.start_services(wanted));
        let limits = step.limits;
        let waited = self.wait(step, |worker| {
            limits.stop().is_some() || worker.docker.services.as_ref().and_then(Services::outcome).is_some()
        });
        job.host.report(Event::TaskEnded);
        waited?;

        let mut started = StartedServices { network: SERVICE_NETWORK.into(), ..StartedServices::default() };
        let Some(services) = &self.docker.services else { return Ok(started) };
        match services.outcome() {
            Some(Ok(notes)) => notes.iter().for_each(|note| job.host.warn(&step.log.masker.mask(note))),
            Some(Err(cause)) => started.failure = Some(step.log.masker.mask(cause)),
            None => {}
        }
        for service @ RunningService { id, ports, .. } in services.all() {
            let mut context =
                Object::from_iter([("id", service.container_id()), ("network", SERVICE_NETWORK)]);
            context.set(
                "ports",
                ports.iter().map(|(inner, outer)| (inner.to_string(), outer.to_string())).collect::<Object>(),
            );
            started.context.set(id, context);
        }
        Ok(started)
    }

    /// Ends all containers, and prints the log of each service.
    pub(super) fn stop_service_containers(&mut self, step: &mut StepContext<'_, 'a>) -> StepResult {
        let started =
            self.docker.services.iter().filter(|services| matches!(services.outcome(), Some(Ok(_))));
        let lasted = started.flat_map(Services::all).try_for_each(RunningService::check_lifetime);
        self.docker.kill_all();
        let position = step.effects.step;
        for service in self.docker.services.iter().flat_map(Services::all) {
            step.log.group(position, Some(&format!("The log of the service {}", service.id)))?;
            service.log().try_for_each(|line| step.log.line(position, &line))?;
            step.log.group(position, None)?;
        }
        lasted
    }
}
