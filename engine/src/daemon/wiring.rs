//! Gives a container its networks, its names and its published ports.

use std::net::Ipv4Addr;
use std::sync::Arc;

use bollard_stubs::models::EndpointSettings;
use repro_sandbox::{Network, SandboxHandle};

use super::Daemon;
use crate::container::Container;
use crate::fault::{Fault, Outcome};
use crate::locked;
use crate::networks::{self, HOST_GATEWAY};
use crate::ports::{Binding, Proxy, Published};

impl Daemon {
    /// Returns the container's kind of network, and the sandbox whose network that is if it is another's.
    pub(super) fn network_of(&self, container: &Container) -> Outcome<(Network, Option<Arc<SandboxHandle>>)> {
        let mode = container.network_mode();
        Ok(match mode.strip_prefix("container:") {
            _ if mode == networks::NONE => (Network::None, None),
            _ if !self.settings.has_network => {
                if !container.bindings.is_empty() || ![networks::DEFAULT, networks::HOST].contains(&mode) {
                    return Err(Fault::unsupported(
                        "a published port or a network of containers together with --network host",
                    ));
                }
                (Network::Host, None)
            }
            Some(other) => (Network::Joined, Some(self.find(other)?.run()?.handle.clone())),
            None if mode == networks::HOST => (Network::Joined, Some(self.settings.machine.clone())),
            None => (Network::Unplugged, None),
        })
    }

    pub(super) fn reserve_addresses(&self, container: &Container) -> Outcome<Vec<Ipv4Addr>> {
        let endpoints = container.state().endpoints.clone();
        let names = names_of(container);
        let mut networks = self.networks();
        endpoints
            .iter()
            .map(|(network, endpoint)| networks.reserve(network, &container.id, names.clone(), endpoint))
            .collect()
    }

    pub fn connect(&self, container: &Container, network: &str, endpoint: EndpointSettings) -> Outcome {
        let _operation = locked(&container.operation);
        let names = names_of(container);
        let mut networks = self.networks();
        let (position, _) = networks.raise(network)?;
        let network = networks.all[position].name().to_owned();
        if [networks::HOST, networks::NONE].contains(&container.network_mode())
            || container.network_mode().starts_with("container:")
        {
            return Err(Fault::invalid(
                "container sharing network namespace with another container or host cannot be connected to any other network",
            ));
        } else if let Ok(run) = container.run() {
            if container.state().endpoints.contains_key(&network) {
                return Err(Fault::forbidden(format!(
                    "endpoint with name {} already exists in network {network}",
                    container.name()
                )));
            }
            networks.reserve(&network, &container.id, names, &endpoint)?;
            networks.plug(&container.id, &run.handle, 0)?;
        }
        container.update(|state| state.endpoints.insert(network, endpoint));
        Ok(())
    }

    pub(super) fn hosts_of(&self, container: &Container, addresses: &[Ipv4Addr]) -> Outcome<String> {
        let mut text = String::from("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
        for extra in container.host_config.extra_hosts.iter().flatten() {
            let (name, address) = extra
                .split_once(['=', ':'])
                .ok_or_else(|| Fault::invalid(format!("invalid extra host: {extra}")))?;
            if address == "host-gateway" && self.settings.has_network {
                self.networks().raise(networks::DEFAULT)?;
            }
            text += &format!("{}\t{name}\n", address.replace("host-gateway", &HOST_GATEWAY.to_string()));
        }
        let hostname = container.config.hostname.as_deref().unwrap_or_default();
        let without_card = addresses.is_empty().then_some(Ipv4Addr::new(127, 0, 1, 1));
        text.extend(addresses.iter().chain(&without_card).map(|address| format!("{address}\t{hostname}\n")));
        Ok(text)
    }

    /// A container publishes nothing unless one of its networks leads outside.
    pub(super) fn publish(
        &self,
        container: &Container,
        handle: &Arc<SandboxHandle>,
    ) -> Outcome<Option<Proxy>> {
        let place_in = |network: &networks::Network| {
            Some((network.members.get(&container.id)?.address.addr(), network.router?.addr()))
        };
        let place = self.networks().all.iter().filter(|network| !network.is_internal()).find_map(place_in);
        let Some((address, router)) = place else { return Ok(None) };
        let _publishing = locked(&self.publishing);
        let taken: Vec<Published> =
            self.containers().iter().flat_map(|other| other.state().published.clone()).collect();
        let mut proxy = Proxy::new(self.runtime.clone(), handle.clone(), address);
        let machine = Some(&*self.settings.machine);
        for binding in &container.bindings {
            // On GitHub the ports are the host's, which a job's container reaches only at a bridge's address.
            match (self.settings.is_container, container.is_service) {
                (false, _) => proxy.publish(binding, machine, &taken)?,
                (true, false) => proxy.publish(
                    &Binding { address: Some(router.into()), ..binding.clone() },
                    machine,
                    &taken,
                )?,
                (true, true) => proxy.publish(binding, None, &taken)?,
            }
        }
        container.update(|state| state.published.clone_from(&proxy.published));
        Ok(Some(proxy))
    }
}

/// Lists the names by which the other containers of a network know this one.
fn names_of(container: &Container) -> Vec<String> {
    [container.name(), container.id[..12].into()]
        .into_iter()
        .chain(container.config.hostname.clone())
        .collect()
}
