//! The routes for networks.

use std::collections::HashMap;

use bollard_stubs::models::{NetworkConnectRequest, NetworkDisconnectRequest};
use hyper::StatusCode;
use repro_sandbox::Cable;
use serde_json::{Map, Value, json};

use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::filters::Filters;
use crate::http::{Answer, Call};
use crate::networks::{Member, Network};

pub fn hardware_address(member: &Member) -> String {
    Cable::hardware_address(member.address.addr()).map(|byte| format!("{byte:02x}")).join(":")
}

pub fn describe(network: &Network) -> Value {
    let Network { id, created, request, router, members, .. } = network;
    let member = |(id, member): (&String, &Member)| {
        let endpoint = json!({
            "Name": member.names[0], "EndpointID": id, "MacAddress": hardware_address(member),
            "IPv4Address": member.address.to_string(), "IPv6Address": "",
        });
        (id.clone(), endpoint)
    };
    let pools: Vec<Value> = router
        .iter()
        .map(|router| json!({"Subnet": router.trunc().to_string(), "Gateway": router.addr()}))
        .collect();
    json!({
        "Name": request.name, "Id": id, "Created": created, "Scope": "local", "Driver": request.driver,
        "EnableIPv4": true, "EnableIPv6": false, "IPAM": {"Driver": "default", "Options": null, "Config": pools},
        "Internal": network.is_internal(), "Attachable": request.attachable == Some(true), "Ingress": false, "ConfigOnly": false,
        "Containers": members.iter().map(member).collect::<Map<_, _>>(),
        "Options": request.options.clone().unwrap_or_default(), "Labels": request.labels.clone().unwrap_or_default(),
    })
}

fn is_wanted(network: &Network, filters: &Filters) -> bool {
    filters.allows_name(network.name())
        && filters.allows_labels(|key| network.request.labels.as_ref()?.get(key))
        && filters.allows("id", |start| network.id.starts_with(start))
        && filters.allows("driver", |driver| network.request.driver.as_deref() == Some(driver))
        && filters.allows("type", |kind| (kind == "builtin") == network.is_predefined())
        && filters.allows("scope", |scope| scope == "local")
        && filters.allows_flag("dangling", !network.is_predefined() && network.members.is_empty())
}

pub fn list(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["dangling", "driver", "id", "label", "name", "scope", "type"])?;
    Ok(Answer::json(
        daemon.networks().all.iter().filter(|network| is_wanted(network, &filters)).map(describe).collect(),
    ))
}

fn announce(daemon: &Daemon, action: &str, network: &Network) {
    daemon.events.add(
        "network",
        action,
        &network.id,
        HashMap::from([("name".into(), network.name().into())]),
    );
}

pub fn create(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let request = call.json()?;
    let mut networks = daemon.networks();
    let network = networks.create(request)?;
    announce(daemon, "create", network);
    Ok(Answer::created(json!({"Id": network.id, "Warning": ""})))
}

pub fn remove(daemon: &Daemon, name: &str) -> Outcome {
    announce(daemon, "destroy", &daemon.networks().remove(name)?);
    Ok(())
}

pub fn prune(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["label", "label!"])?;
    let mut removed: Vec<String> = daemon
        .networks()
        .all
        .iter()
        .filter(|network| is_wanted(network, &filters))
        .map(|network| network.name().into())
        .collect();
    removed.retain(|name| remove(daemon, name).is_ok());
    Ok(Answer::json(json!({"NetworksDeleted": removed})))
}

pub fn connect(daemon: &Daemon, name: &str, mut call: Call) -> Outcome<Answer> {
    let NetworkConnectRequest { container, endpoint_config } = call.json()?;
    daemon.connect(&*daemon.find(&container)?, name, endpoint_config.unwrap_or_default())?;
    Ok(Answer::empty(StatusCode::OK))
}

pub fn disconnect(daemon: &Daemon, name: &str, mut call: Call) -> Outcome<Answer> {
    let container = daemon.find(&call.json::<NetworkDisconnectRequest>()?.container)?;
    let _operation = crate::locked(&container.operation);
    let name = daemon.networks().find(name)?.name().to_owned();
    let was_connected = container.update(|state| state.endpoints.shift_remove(&name));
    was_connected.ok_or_else(|| {
        Fault::failed(format!("container {} is not connected to network {name}", container.id))
    })?;
    daemon.networks().disconnect(&name, &container.id)?;
    Ok(Answer::empty(StatusCode::OK))
}
