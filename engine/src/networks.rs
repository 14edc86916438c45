//! Docker's networks. Each is a bridge in the job's own sandbox, and a cable leads from there to each container.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use bollard_stubs::models::{EndpointSettings, NetworkCreateRequest};
use indexmap::IndexMap;
use ipnet::Ipv4Net;
use jiff::Timestamp;
use repro_model::Digest;
use repro_sandbox::{Cable, Neighbours, SandboxHandle};

use crate::fault::{Fault, Outcome};

pub const DEFAULT: &str = "bridge";
pub const HOST: &str = "host";
pub const NONE: &str = "none";
/// The job's own address in the default network, for which `host-gateway` stands.
pub const HOST_GATEWAY: Ipv4Addr = Ipv4Addr::new(172, 17, 0, 1);
const MAX_NETWORKS: usize = 256;

pub struct Network {
    pub id: String,
    pub created: Timestamp,
    pub request: NetworkCreateRequest,
    /// The bridge's own address. The networks `host` and `none` have no bridge.
    pub router: Option<Ipv4Net>,
    has_bridge: bool,
    /// The job's own sandbox is a container on this network, and so knows the others' names.
    pub has_job: bool,
    /// The running containers, by their ids.
    pub members: IndexMap<String, Member>,
}

pub struct Member {
    /// The container's own name comes first.
    pub names: Vec<String>,
    pub address: Ipv4Net,
    /// Pairs the name of each linked container with what this one calls it.
    links: Vec<(String, String)>,
    /// Once it is plugged in: its sandbox, and the names of its cable's port and card.
    plugged: Option<(Arc<SandboxHandle>, String, String)>,
}

pub struct Networks {
    pub all: Vec<Network>,
    /// There is none on the host's network.
    machine: Option<Arc<SandboxHandle>>,
    /// How many networks and cables have been made.
    made: usize,
}

impl Network {
    pub fn name(&self) -> &str {
        &self.request.name
    }

    pub fn is_predefined(&self) -> bool {
        [DEFAULT, HOST, NONE].contains(&self.name())
    }

    pub fn is_internal(&self) -> bool {
        self.request.internal == Some(true)
    }

    fn bridge(&self) -> String {
        if self.name() == DEFAULT { "docker0".into() } else { format!("br-{}", &self.id[..12]) }
    }

    /// Chooses the address that a container asks for, or else the lowest that is free.
    fn choose_address(&self, router: Ipv4Net, wanted: Option<&str>) -> Outcome<Ipv4Net> {
        let is_free = |address: &Ipv4Addr| {
            *address != router.addr() && self.members.values().all(|member| member.address.addr() != *address)
        };
        let range = self
            .request
            .ipam
            .iter()
            .flat_map(|ipam| ipam.config.iter().flatten())
            .find_map(|pool| pool.ip_range.as_ref()?.parse::<Ipv4Net>().ok());
        let address = match wanted.map(str::parse::<Ipv4Addr>) {
            Some(Ok(address)) if router.contains(&address) => {
                Some(address).filter(is_free).ok_or(Fault::forbidden("Address already in use"))?
            }
            Some(_) => {
                return Err(Fault::invalid(
                    "invalid endpoint settings: no configured subnet contains the IP address",
                ));
            }
            None => range
                .filter(|range| router.contains(range))
                .unwrap_or(router)
                .hosts()
                .find(is_free)
                .ok_or(Fault::failed("no available IPv4 addresses on this network"))?,
        };
        Ok(Ipv4Net::new_assert(address, router.prefix_len()))
    }
}

impl Networks {
    pub fn new(machine: Option<Arc<SandboxHandle>>) -> Self {
        let mut networks = Self { all: Vec::new(), machine, made: 0 };
        for (name, driver, router) in [
            (DEFAULT, "bridge", Some(Ipv4Net::new_assert(HOST_GATEWAY, 16))),
            (HOST, "host", None),
            (NONE, "null", None),
        ] {
            networks.add(
                NetworkCreateRequest { name: name.into(), driver: Some(driver.into()), ..Default::default() },
                router,
            );
        }
        networks
    }

    fn add(&mut self, request: NetworkCreateRequest, router: Option<Ipv4Net>) -> &mut Network {
        self.made += 1;
        let id = Digest::of(format!("network {}", self.made)).hex();
        self.all.push_mut(Network {
            id,
            created: Timestamp::now(),
            request,
            router,
            has_bridge: false,
            has_job: false,
            members: IndexMap::new(),
        })
    }

    pub fn create(&mut self, mut request: NetworkCreateRequest) -> Outcome<&mut Network> {
        let name = &request.name;
        if name.is_empty() || name.len() > 255 {
            return Err(Fault::invalid("a network's name must have 1 to 255 bytes"));
        } else if self.all.iter().any(|network| network.name() == name) {
            return Err(Fault::conflict(format!("network with name {name} already exists")));
        } else if self.all.len() == MAX_NETWORKS {
            return Err(Fault::failed(format!("there are {MAX_NETWORKS} networks, which is the limit")));
        }
        if let Some(driver) = request
            .driver
            .replace("bridge".into())
            .filter(|driver| !["", "bridge", "default"].contains(&&**driver))
        {
            return Err(Fault::unsupported(format!("the network driver `{driver}`")));
        } else if request.enable_ipv6 == Some(true) {
            return Err(Fault::unsupported("a network with IPv6"));
        }
        let router = self.choose_router(&request)?;
        Ok(self.add(request, Some(router)))
    }

    fn choose_router(&self, request: &NetworkCreateRequest) -> Outcome<Ipv4Net> {
        let is_free = |subnet: &Ipv4Net| {
            let mut others = self
                .all
                .iter()
                .filter_map(|network| network.router)
                .chain([repro_sandbox::GATEWAY.into(), Ipv4Addr::LOCALHOST.into()]);
            others.all(|other| !other.contains(subnet) && !subnet.contains(&other))
        };
        let pools = request.ipam.iter().flat_map(|ipam| ipam.config.iter().flatten());
        let pool =
            pools.into_iter().find(|pool| pool.subnet.as_ref().is_some_and(|subnet| !subnet.is_empty()));
        let subnet = match pool.and_then(|pool| pool.subnet.as_ref()) {
            Some(text) => {
                let subnet =
                    text.parse::<Ipv4Net>().ok().filter(|subnet| (8..=30).contains(&subnet.prefix_len()));
                let subnet = subnet.ok_or_else(|| Fault::invalid(format!("invalid subnet {text}")))?.trunc();
                Some(subnet).filter(is_free).ok_or(Fault::forbidden(
                    "invalid pool request: Pool overlaps with other one on this address space",
                ))?
            }
            None => {
                // These are Docker's default pools.
                let large = (17..32).map(|second| Ipv4Net::new_assert(Ipv4Addr::new(172, second, 0, 0), 16));
                let small =
                    (0..16).map(|third| Ipv4Net::new_assert(Ipv4Addr::new(192, 168, third * 16, 0), 20));
                large
                    .chain(small)
                    .find(is_free)
                    .ok_or(Fault::invalid("all predefined address pools have been fully subnetted"))?
            }
        };
        let address = match pool.and_then(|pool| pool.gateway.as_ref()).filter(|text| !text.is_empty()) {
            Some(text) => text.parse().ok().filter(|address: &Ipv4Addr| subnet.contains(address)),
            None => subnet.hosts().next(),
        };
        Ok(Ipv4Net::new_assert(
            address.ok_or(Fault::invalid("the gateway is not in the subnet"))?,
            subnet.prefix_len(),
        ))
    }

    /// Finds a network by its name, or by the start of its id.
    pub fn position(&self, name: &str) -> Outcome<usize> {
        let name = if name == "default" { DEFAULT } else { name };
        let by_id = || self.all.iter().position(|network| !name.is_empty() && network.id.starts_with(name));
        self.all
            .iter()
            .position(|network| network.name() == name)
            .or_else(by_id)
            .ok_or_else(|| Fault::absent(format!("network {name} not found")))
    }

    pub fn find(&self, name: &str) -> Outcome<&Network> {
        Ok(&self.all[self.position(name)?])
    }

    pub fn remove(&mut self, name: &str) -> Outcome<Network> {
        let position = self.position(name)?;
        let network = &self.all[position];
        if network.is_predefined() {
            return Err(Fault::forbidden(format!("{name} is a pre-defined network and cannot be removed")));
        } else if !network.members.is_empty() {
            return Err(Fault::forbidden(format!(
                "error while removing network: network {} has active endpoints",
                network.name()
            )));
        } else if network.has_bridge {
            self.machine()?.remove_device(&network.bridge())?;
        }
        let network = self.all.remove(position);
        self.announce();
        Ok(network)
    }

    fn machine(&self) -> Outcome<&SandboxHandle> {
        self.machine
            .as_deref()
            .ok_or(Fault::unsupported("a network of containers together with --network host"))
    }

    /// Makes a network's bridge, unless it is there.
    pub fn raise(&mut self, name: &str) -> Outcome<(usize, Ipv4Net)> {
        let position = self.position(name)?;
        let network = &self.all[position];
        let router = network.router.ok_or_else(|| {
            Fault::invalid(format!("a container cannot be connected to the network `{name}` and to others"))
        })?;
        if !network.has_bridge {
            self.machine()?.add_bridge(&network.bridge(), router).map_err(no_devices)?;
            self.all[position].has_bridge = true;
        }
        Ok((position, router))
    }

    /// Gives a container its address in a network.
    pub fn reserve(
        &mut self,
        network: &str,
        container: &str,
        mut names: Vec<String>,
        endpoint: &EndpointSettings,
    ) -> Outcome<Ipv4Addr> {
        let (position, router) = self.raise(network)?;
        let network = &mut self.all[position];
        let wanted = endpoint
            .ipam_config
            .as_ref()
            .and_then(|config| config.ipv4_address.as_deref())
            .filter(|text| !text.is_empty());
        let address = network.choose_address(router, wanted)?;
        names.extend(endpoint.aliases.iter().flatten().cloned());
        let link = |text: &String| {
            let (name, alias) = text.split_once(':').unwrap_or((text, text));
            (name.trim_start_matches('/').into(), alias.rsplit('/').next().unwrap_or_default().into())
        };
        let links = endpoint.links.iter().flatten().map(link).collect();
        network.members.insert(container.into(), Member { names, address, links, plugged: None });
        Ok(address.addr())
    }

    /// Lays the cables to a container for the addresses that it has been given. `card` is the number of its first.
    pub fn plug(&mut self, container: &str, sandbox: &Arc<SandboxHandle>, first_card: usize) -> Outcome {
        for position in 0..self.all.len() {
            let of_others = self
                .all
                .iter()
                .filter_map(|network| Some((network, network.members.get(container)?.plugged.as_ref()?)));
            let has_route = first_card > 0 || of_others.clone().any(|(network, _)| !network.is_internal());
            let is_free = |card: &String| of_others.clone().all(|(_, (.., own))| own != card);
            let card = (first_card..).map(|number| format!("eth{number}")).find(is_free).unwrap_or_default();
            let network = &self.all[position];
            let Some(member) = network.members.get(container).filter(|member| member.plugged.is_none())
            else {
                continue;
            };
            let cable = Cable {
                bridge: network.bridge(),
                port: format!("veth{:07x}", self.made),
                card,
                address: member.address,
                router: network
                    .router
                    .filter(|_| !has_route && !network.is_internal())
                    .map(|router| router.addr()),
            };
            self.made += 1;
            self.machine()?.plug(sandbox, &cable).map_err(no_devices)?;
            self.all[position].members[container].plugged = Some((sandbox.clone(), cable.port, cable.card));
        }
        self.announce();
        Ok(())
    }

    /// Takes a container that has stopped out of every network.
    pub fn release(&mut self, container: &str) {
        for member in self.all.iter_mut().filter_map(|network| network.members.shift_remove(container)) {
            // The kernel removes the cable some time after the container. Until then it would answer for the address.
            if let Some((machine, (_, port, _))) = self.machine.as_ref().zip(member.plugged) {
                machine.lower_device(&port).ok();
            }
        }
        self.announce();
    }

    /// Takes a running container out of one network.
    pub fn disconnect(&mut self, network: &str, container: &str) -> Outcome {
        let position = self.position(network)?;
        if let Some((sandbox, port, _)) =
            self.all[position].members.shift_remove(container).and_then(|member| member.plugged)
        {
            sandbox.set_neighbours(Neighbours { is_isolated: true, ..Neighbours::default() });
            self.machine()?.remove_device(&port)?;
        }
        self.announce();
        Ok(())
    }

    pub fn rename(&mut self, container: &str, name: &str) {
        for member in self.all.iter_mut().filter_map(|network| network.members.get_mut(container)) {
            member.names[0] = name.into();
        }
        self.announce();
    }

    /// Tells every sandbox which addresses and names it reaches.
    fn announce(&self) {
        let Some(machine) = &self.machine else { return };
        machine.set_neighbours(Neighbours { is_isolated: false, ..self.neighbours(None) });
        for (id, member) in self.all.iter().flat_map(|network| &network.members) {
            if let Some((sandbox, ..)) = &member.plugged {
                sandbox.set_neighbours(self.neighbours(Some(id)));
            }
        }
    }

    /// Works out what a container reaches, or else the job's own sandbox.
    fn neighbours(&self, container: Option<&str>) -> Neighbours {
        let own = self
            .all
            .iter()
            .filter(|network| container.map_or(network.has_job, |id| network.members.contains_key(id)));
        let mut names: HashMap<String, Vec<Ipv4Addr>> = HashMap::new();
        for network in own.clone() {
            let links = container.map_or(&[][..], |id| &network.members[id].links);
            let mut here: HashMap<String, Vec<Ipv4Addr>> = HashMap::new();
            for Member { names, address, .. } in network.members.values() {
                let linked = links
                    .iter()
                    .filter(|(name, _)| names.contains(name))
                    .flat_map(|(name, alias)| [name, alias]);
                // The default network resolves only links.
                for name in names.iter().filter(|_| network.name() != DEFAULT).chain(linked) {
                    let addresses = here.entry(name.to_lowercase()).or_default();
                    addresses.retain(|known| *known != address.addr());
                    addresses.push(address.addr());
                }
            }
            names.extend(here);
        }
        let subnets = self
            .all
            .iter()
            .filter(|network| network.has_bridge)
            .filter_map(|network| network.router)
            .collect();
        Neighbours { subnets, names, is_isolated: own.into_iter().all(Network::is_internal) }
    }
}

fn no_devices(cause: std::io::Error) -> Fault {
    Fault::failed(format!(
        "the container's network cannot be made, which needs the kernel's modules `bridge` and `veth`: {cause}"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn create(networks: &mut Networks, request: serde_json::Value) -> Result<String, String> {
        let network =
            networks.create(serde_json::from_value(request).unwrap()).map_err(|fault| fault.message)?;
        network.has_bridge = true;
        Ok(network.router.unwrap().to_string())
    }

    #[test]
    fn subnets_come_from_dockers_pools_and_never_overlap() {
        let networks = &mut Networks::new(None);
        let pool = |subnet: &str| json!({"Name": subnet, "IPAM": {"Config": [{"Subnet": subnet}]}});
        assert_eq!(create(networks, pool("172.18.5.0/24")).unwrap(), "172.18.5.1/24");
        assert_eq!(create(networks, json!({"Name": "next"})).unwrap(), "172.19.0.1/16");
        for subnet in ["172.16.0.0/12", "172.17.1.0/24", "198.18.0.0/15", "127.0.0.0/8"] {
            assert!(create(networks, pool(subnet)).unwrap_err().contains("overlaps"), "{subnet}");
        }
        assert!(create(networks, json!({"Name": "next"})).unwrap_err().contains("already exists"));
    }

    #[test]
    fn a_container_knows_the_names_on_its_own_networks_but_on_the_default_one_only_links() {
        let networks = &mut Networks::new(None);
        networks.all[0].has_bridge = true;
        create(networks, json!({"Name": "back", "Internal": true})).unwrap();
        for (network, name, endpoint) in [
            (DEFAULT, "old", json!({})),
            (DEFAULT, "web", json!({"Links": ["/old:/web/legacy"]})),
            ("back", "web", json!({})),
            ("back", "DB", json!({"Aliases": ["sql", "db"]})),
        ] {
            networks
                .reserve(network, name, vec![name.into()], &serde_json::from_value(endpoint).unwrap())
                .unwrap();
        }
        let known = |id| {
            let Neighbours { names, is_isolated, .. } = networks.neighbours(id);
            let mut names: Vec<String> =
                names.iter().map(|(name, addresses)| format!("{name}{addresses:?}")).collect();
            names.sort();
            (names.join(" "), is_isolated)
        };
        let of_back = "sql[172.18.0.3] web[172.18.0.2]";
        assert_eq!(
            known(Some("web")),
            (format!("db[172.18.0.3] legacy[172.17.0.2] old[172.17.0.2] {of_back}"), false)
        );
        assert_eq!(known(Some("DB")), (format!("db[172.18.0.3] {of_back}"), true));
        assert_eq!([known(Some("old")).0, known(None).0], ["", ""]);
    }
}
