//! Creates a container from what a client asks for.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Condvar, Mutex};

use bollard_stubs::models::{
    ContainerCreateBody, EndpointSettings, HealthConfig, HostConfig, HostConfigLogConfig,
};
use indexmap::IndexMap;
use jiff::Timestamp;
use repro_containers::ContainerSpec;
use repro_model::{Image, ImageConfig};
use repro_sandbox::Options;
use rustix::thread::CapabilitySet;

use super::Daemon;
use crate::container::{Container, State};
use crate::fault::{Fault, Outcome, check_name};
use crate::output::Output;
use crate::ports::{Binding, Port};
use crate::{locked, networks};

const MAX_CONTAINERS: usize = 1024;

impl Daemon {
    /// `image` is given for a service. Any other container's must be one that Docker knows.
    pub fn create(
        &self,
        name: &str,
        mut config: ContainerCreateBody,
        image: Option<Image>,
    ) -> Outcome<Arc<Container>> {
        let _creating = locked(&self.creating);
        let id = self.new_id();
        let name = if name.is_empty() { format!("repro_{}", &id[..6]) } else { self.check_free(name)? };
        if self.containers().len() == MAX_CONTAINERS {
            return Err(Fault::failed(format!("there are {MAX_CONTAINERS} containers, which is the limit")));
        }
        let is_service = image.is_some();
        let image = match (image, config.image.clone().unwrap_or_default()) {
            (Some(image), _) => image,
            (None, wanted) if wanted.is_empty() => return Err(Fault::invalid("no image specified")),
            (None, wanted) => self.find_image(&wanted)?.image,
        };
        let mut host_config = config.host_config.take().unwrap_or_default();
        let has_gpus = host_config.device_requests.as_ref().is_some_and(|requests| !requests.is_empty());
        if has_gpus && !self.settings.has_chosen_gpus {
            return Err(Fault::invalid(
                "`--gpus` needs `repro build --gpus all`, or `--gpus none` to run without any",
            ));
        }
        // A variable of the client's own goes before those that lead to the recorder's CA.
        let own_variables: Vec<_> = pairs_of(config.env.iter().flatten()).collect();
        let dropped = dropped_capabilities(&host_config)?;
        complete(&mut config, &image.config)?;
        let endpoints = self.endpoints_of(&mut config, &mut host_config);
        if config.hostname.as_ref().is_none_or(String::is_empty) {
            let is_of_job = endpoints.contains_key(networks::HOST);
            config.hostname = Some(if is_of_job { repro_sandbox::HOSTNAME } else { &id[..12] }.into());
        }
        // Clients read a log only if it has one of Docker's own formats.
        if host_config.log_config.as_ref().and_then(|log| log.typ.as_ref()).is_none_or(String::is_empty) {
            host_config.log_config =
                Some(HostConfigLogConfig { typ: Some("json-file".into()), config: Some(HashMap::new()) });
        }
        let bindings = bindings_of(&mut config, &host_config)?;
        let (mounts, unfilled) = self.mounts_of(&config, &host_config)?;

        let terminal = config.tty.filter(|has| *has).map(|_| ("TERM".into(), "xterm".into()));
        let spec = ContainerSpec {
            image: Image { config: ImageConfig::default(), ..image.clone() },
            arguments: config.entrypoint.iter().chain(&config.cmd).flatten().cloned().collect(),
            env: terminal.into_iter().chain(pairs_of(config.env.iter().flatten())).collect(),
            user: config.user.clone(),
            directory: config.working_dir.clone().filter(|path| !path.is_empty()),
            options: Options {
                hostname: config.hostname.clone(),
                mounts: mounts.iter().map(|mount| self.for_sandbox(mount)).collect(),
                is_read_only: host_config.readonly_rootfs == Some(true),
            },
            has_gpus,
            shared_memory: host_config
                .shm_size
                .and_then(|bytes| bytes.try_into().ok())
                .filter(|bytes| *bytes > 0),
            replaces_user_switchers: true,
            ..ContainerSpec::default()
        };
        let prepared = self.job.call(move |containers, site, _| {
            let mut prepared = containers.prepare(spec, site)?;
            let env: IndexMap<_, _> = prepared.command.env.drain(..).chain(own_variables).collect();
            prepared.command.env.extend(env);
            prepared.command.dropped_capabilities = dropped.bits();
            for (folder, target) in unfilled {
                containers.fill_volume(&folder, &prepared, &target)?;
            }
            Ok(prepared)
        })?;
        let container = Arc::new(Container {
            id: id.clone(),
            created: Timestamp::now(),
            output: Output::new(&self.settings.folder)?,
            operation: Mutex::default(),
            state: State { name, endpoints, ..State::default() }.into(),
            changed: Condvar::new(),
            prepared: prepared.into(),
            config,
            host_config,
            image,
            mounts,
            bindings,
            is_service,
        });
        locked(&self.containers).insert(id, container.clone());
        self.announce(&container, "create", &[]);
        Ok(container)
    }

    pub fn find_image(&self, name: &str) -> Outcome<repro_containers::LocalImage> {
        let wanted = name.to_owned();
        let found = self.job.call(move |containers, _, _| Ok(containers.images.find_local(&wanted)))?;
        let shown = || repro_containers::parse_name(name).map_or(name.into(), |name| name.to_string());
        found.ok_or_else(|| Fault::absent(format!("No such image: {}", shown())))
    }

    fn check_free(&self, name: &str) -> Outcome<String> {
        let name = name.trim_start_matches('/');
        check_name("container", name)?;
        match self.containers().iter().find(|other| other.name() == name) {
            Some(other) => Err(Fault::conflict(format!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{}\".",
                other.id
            ))),
            None => Ok(name.into()),
        }
    }

    pub fn rename(&self, container: &Container, name: &str) -> Outcome {
        let _creating = locked(&self.creating);
        let name = self.check_free(name)?;
        self.networks().rename(&container.id, &name);
        container.update(|state| state.name = name);
        self.announce(container, "rename", &[]);
        Ok(())
    }

    /// Lists the networks that a new container is to join. One that shares another's network has none.
    fn endpoints_of(
        &self,
        config: &mut ContainerCreateBody,
        host: &mut HostConfig,
    ) -> IndexMap<String, EndpointSettings> {
        let mode = match host.network_mode.as_deref().unwrap_or_default() {
            _ if config.network_disabled == Some(true) => networks::NONE,
            "" | "default" => networks::DEFAULT,
            other => other,
        };
        let mode = host.network_mode.insert(mode.to_owned()).clone();
        let known = self.networks();
        // A network that is missing fails the start, as with Docker.
        let named = |name: String| known.find(&name).map_or(name, |network| network.name().into());
        let mut endpoints = IndexMap::new();
        if !mode.starts_with("container:") {
            endpoints.insert(named(mode), EndpointSettings::default());
            let more =
                config.networking_config.take().and_then(|all| all.endpoints_config).unwrap_or_default();
            endpoints.extend(
                more.into_iter()
                    .filter(|_| config.network_disabled != Some(true))
                    .map(|(name, endpoint)| (named(name), endpoint)),
            );
        }
        if let Some((_, first)) = endpoints.first_mut().filter(|_| host.links.is_some()) {
            first.links.get_or_insert_default().extend(host.links.iter().flatten().cloned());
        }
        endpoints
    }
}

/// Splits variables into names and values. One that has no value is left out.
pub fn pairs_of<'v>(
    variables: impl IntoIterator<Item = &'v String>,
) -> impl Iterator<Item = (String, String)> {
    variables
        .into_iter()
        .filter_map(|text| text.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
}

/// Fills in from the image what the client has left open.
fn complete(config: &mut ContainerCreateBody, image: &ImageConfig) -> Outcome {
    let or_images = |own: &mut Option<String>, of_image: &Option<String>| {
        *own = Some(own.take().filter(|text| !text.is_empty()).or(of_image.clone()).unwrap_or_default());
    };
    or_images(&mut config.user, &image.user);
    or_images(&mut config.working_dir, &image.working_dir);
    or_images(&mut config.stop_signal, &image.stop_signal);
    if config.entrypoint.as_ref().is_none_or(Vec::is_empty) {
        config.cmd = config.cmd.take().filter(|words| !words.is_empty()).or(image.cmd.clone());
        config.entrypoint = config.entrypoint.take().or(image.entrypoint.clone());
    }
    config.entrypoint.take_if(|words| *words == [""]);
    if config.entrypoint.iter().chain(&config.cmd).all(Vec::is_empty) {
        return Err(Fault::invalid("no command specified"));
    } else if let Some(path) =
        config.working_dir.as_ref().filter(|path| !path.is_empty() && !path.starts_with('/'))
    {
        return Err(Fault::invalid(format!(
            "the working directory '{path}' is invalid, it needs to be an absolute path"
        )));
    }
    let env = config.env.get_or_insert_default();
    let name_of = |variable: &String| variable.split('=').next().map(String::from);
    let set: BTreeSet<_> = env.iter().map(name_of).collect();
    env.extend(image.env.iter().flatten().filter(|variable| !set.contains(&name_of(variable))).cloned());
    config.labels = Some(
        image
            .labels
            .iter()
            .flatten()
            .map(|(key, value)| (key.clone(), value.clone()))
            .chain(config.labels.take().unwrap_or_default())
            .collect(),
    );
    for (own, of_image) in
        [(&mut config.exposed_ports, &image.exposed_ports), (&mut config.volumes, &image.volumes)]
    {
        let all: BTreeSet<String> =
            own.iter().flatten().chain(of_image.iter().flat_map(|set| set.keys())).cloned().collect();
        *own = (!all.is_empty()).then(|| all.into_iter().collect());
    }
    if let Some(Ok(of_image)) = image.healthcheck.clone().map(serde_json::from_value::<HealthConfig>) {
        let own = config.healthcheck.take().unwrap_or_default();
        let or = |own: Option<i64>, of_image| own.filter(|value| *value != 0).or(of_image);
        config.healthcheck = Some(HealthConfig {
            test: own.test.filter(|words| !words.is_empty()).or(of_image.test),
            interval: or(own.interval, of_image.interval),
            timeout: or(own.timeout, of_image.timeout),
            retries: or(own.retries, of_image.retries),
            start_period: or(own.start_period, of_image.start_period),
            start_interval: or(own.start_interval, of_image.start_interval),
        });
    }
    for flag in [
        &mut config.tty,
        &mut config.open_stdin,
        &mut config.stdin_once,
        &mut config.attach_stdin,
        &mut config.attach_stdout,
        &mut config.attach_stderr,
    ] {
        flag.get_or_insert(false);
    }
    Ok(())
}

fn bindings_of(config: &mut ContainerCreateBody, host: &HostConfig) -> Outcome<Vec<Binding>> {
    let mut bindings = Vec::new();
    for (port, wanted) in host.port_bindings.iter().flatten() {
        for binding in wanted.iter().flatten() {
            let [address, numbers] =
                [&binding.host_ip, &binding.host_port].map(|text| text.as_deref().unwrap_or_default());
            bindings.push(Binding::parse(Port::parse(port)?, address, numbers)?);
        }
    }
    let exposed = config
        .exposed_ports
        .iter()
        .flatten()
        .map(|port| Port::parse(port))
        .collect::<Outcome<BTreeSet<_>>>()?;
    for port in exposed.iter().filter(|_| host.publish_all_ports == Some(true)) {
        if bindings.iter().all(|binding| binding.port != *port) {
            bindings.push(Binding::parse(*port, "", "")?);
        }
    }
    // Fixed ports go first, so that none is assigned away. The order is also the same in every run.
    bindings.sort_by_key(|binding| (binding.numbers.len(), binding.port));
    let all: BTreeSet<Port> =
        exposed.into_iter().chain(bindings.iter().map(|binding| binding.port)).collect();
    config.exposed_ports = (!all.is_empty()).then(|| all.iter().map(Port::to_string).collect());
    Ok(bindings)
}

fn dropped_capabilities(host: &HostConfig) -> Outcome<CapabilitySet> {
    let parse = |names: &Option<Vec<String>>| {
        let one = |name: &String| match name.to_uppercase().trim_start_matches("CAP_") {
            "ALL" => Ok(CapabilitySet::all()),
            bare => CapabilitySet::from_name(bare)
                .ok_or_else(|| Fault::invalid(format!("unknown capability: {name:?}"))),
        };
        names.iter().flatten().map(one).collect::<Outcome<CapabilitySet>>()
    };
    let added = Some(parse(&host.cap_add)?).filter(|added| !added.is_all()).unwrap_or(CapabilitySet::empty());
    Ok(if host.privileged == Some(true) { CapabilitySet::empty() } else { parse(&host.cap_drop)? - added })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_command_is_combined_with_the_images_as_docker_does() {
        let image = serde_json::from_value(
            json!({"Entrypoint": ["entry"], "Cmd": ["usual"], "Env": ["A=1", "B=1", "C=1"]}),
        )
        .unwrap();
        for (request, expected) in [
            (json!({}), "entry usual"),
            (json!({"Cmd": ["own"]}), "entry own"),
            (json!({"Entrypoint": ["other"]}), "other"),
            (json!({"Entrypoint": [""], "Cmd": ["own"]}), "own"),
            (json!({"Entrypoint": []}), "usual"),
        ] {
            let mut config: ContainerCreateBody = serde_json::from_value(request).unwrap();
            config.env = Some(vec!["A=2".into(), "B".into()]);
            complete(&mut config, &image).unwrap();
            assert_eq!(
                config.entrypoint.into_iter().chain(config.cmd).flatten().collect::<Vec<_>>().join(" "),
                expected
            );
            assert_eq!(config.env.unwrap(), ["A=2", "B", "C=1"]);
        }
    }
}
