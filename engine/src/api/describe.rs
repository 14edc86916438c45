//! A container as `docker inspect` and `docker ps` show it.

use jiff::Timestamp;
use repro_containers::id_of;
use serde_json::{Map, Value, json};

use super::networks::hardware_address;
use super::volumes::mountpoint;
use crate::container::{Container, Mount, Source, State, Status};
use crate::daemon::Daemon;
use crate::networks::DEFAULT;
use crate::ports::Published;

/// Go's time for something that has not happened.
const NEVER: &str = "0001-01-01T00:00:00Z";

pub fn in_full(daemon: &Daemon, container: &Container) -> Value {
    let networks = networks_of(daemon, container);
    let state = container.state();
    let time = |time: Option<Timestamp>| time.map_or(NEVER.into(), |time| time.to_string());
    let mut ports = Map::new();
    for port in container.config.exposed_ports.iter().flatten().filter(|_| state.run.is_some()) {
        let own = state.published.iter().filter(|published| published.port.to_string() == *port);
        let own: Vec<Value> = own.map(|Published { address, .. }| json!({"HostIp": address.ip(), "HostPort": address.port().to_string()})).collect();
        ports.insert(port.clone(), json!((!own.is_empty()).then_some(own)));
    }
    let of_default = |key: &str| networks.get(DEFAULT).map_or(json!(""), |endpoint| endpoint[key].clone());
    let arguments = &container.prepared.command.arguments;
    let mut all = json!({
        "Id": container.id, "Created": container.created, "Path": arguments[0], "Args": arguments[1..],
        "Name": format!("/{}", state.name), "Image": id_of(&container.image), "RestartCount": state.restarts,
        "Driver": "overlay2", "Platform": "linux", "ExecIDs": null,
        "State": {
            "Status": state.status.word(), "Running": state.status.is_running(), "Paused": state.status == Status::Paused,
            "Restarting": state.status == Status::Restarting, "OOMKilled": false, "Dead": false, "Pid": 0,
            "ExitCode": state.exit_code, "Error": state.error, "StartedAt": time(state.started), "FinishedAt": time(state.finished),
        },
        "Config": container.config, "HostConfig": container.host_config, "Mounts": mounts_of(container),
        "NetworkSettings": {
            "Ports": ports, "IPAddress": of_default("IPAddress"), "Gateway": of_default("Gateway"),
            "MacAddress": of_default("MacAddress"), "Networks": networks,
        },
    });
    if let Some(health) = &state.health {
        all["State"]["Health"] = json!(health);
    }
    // Docker writes these even if they are not set, and clients rely on that.
    for (part, key) in [
        ("Config", "Cmd"),
        ("Config", "Entrypoint"),
        ("Config", "Volumes"),
        ("HostConfig", "Binds"),
        ("HostConfig", "PortBindings"),
    ] {
        all[part][key] = all[part][key].take();
    }
    all
}

pub fn in_brief(daemon: &Daemon, container: &Container) -> Value {
    let networks = networks_of(daemon, container);
    let state = container.state();
    let published = state.published.iter().map(|Published { port, address }| {
        json!({"IP": address.ip(), "PrivatePort": port.number, "PublicPort": address.port(), "Type": port.protocol()})
    });
    json!({
        "Id": container.id, "Names": [format!("/{}", state.name)], "Image": container.config.image, "ImageID": id_of(&container.image),
        "Command": container.prepared.command.arguments.join(" "), "Created": container.created.as_second(),
        "Ports": published.collect::<Value>(), "Labels": container.config.labels, "State": state.status.word(),
        "Status": status_line(&state), "HostConfig": {"NetworkMode": container.network_mode()},
        "NetworkSettings": {"Networks": networks}, "Mounts": mounts_of(container),
    })
}

pub fn health_of(state: &State) -> String {
    state.health.as_ref().and_then(|health| health.status).map_or("none".into(), |status| status.to_string())
}

fn status_line(state: &State) -> String {
    let age = |time: Option<Timestamp>| {
        format!("{} seconds", time.map_or(0, |time| Timestamp::now().duration_since(time).as_secs()))
    };
    match (state.status, &*health_of(state)) {
        (Status::Created, _) => "Created".into(),
        (Status::Paused, _) => format!("Up {} (Paused)", age(state.started)),
        (Status::Running, "none") => format!("Up {}", age(state.started)),
        (Status::Running, "starting") => format!("Up {} (health: starting)", age(state.started)),
        (Status::Running, health) => format!("Up {} ({health})", age(state.started)),
        (Status::Restarting, _) => format!("Restarting ({}) {} ago", state.exit_code, age(state.finished)),
        (Status::Exited, _) => format!("Exited ({}) {} ago", state.exit_code, age(state.finished)),
    }
}

fn mounts_of(container: &Container) -> Value {
    let describe = |Mount { source, target, is_writable }: &Mount| {
        let mut mount = match source {
            Source::Job { path, .. } => json!({"Type": "bind", "Source": path}),
            Source::Volume(volume) => {
                json!({"Type": "volume", "Name": volume.name, "Source": mountpoint(volume), "Driver": "local"})
            }
            Source::Tmpfs(_) => json!({"Type": "tmpfs", "Source": ""}),
        };
        mount["Destination"] = json!(target);
        mount["Propagation"] = json!(if mount["Type"] == "bind" { "rprivate" } else { "" });
        mount["RW"] = json!(is_writable);
        mount["Mode"] = json!(if *is_writable { "rw" } else { "ro" });
        mount
    };
    container.mounts.iter().map(describe).collect()
}

fn networks_of(daemon: &Daemon, container: &Container) -> Map<String, Value> {
    let endpoints = container.state().endpoints.clone();
    let known = daemon.networks();
    let mut all = Map::new();
    for (name, endpoint) in endpoints {
        let network = known.find(&name).ok();
        let member = network.and_then(|network| network.members.get(&container.id));
        let router = network.and_then(|network| network.router).filter(|_| member.is_some());
        let described = json!({
            "IPAMConfig": endpoint.ipam_config, "Links": endpoint.links, "Aliases": endpoint.aliases, "DriverOpts": endpoint.driver_opts,
            "NetworkID": network.map_or("", |network| &network.id), "EndpointID": member.map_or("", |_| &container.id),
            "Gateway": router.map(|router| router.addr().to_string()).unwrap_or_default(),
            "IPAddress": member.map(|member| member.address.addr().to_string()).unwrap_or_default(),
            "IPPrefixLen": member.map_or(0, |member| member.address.prefix_len()),
            "MacAddress": member.map(hardware_address).unwrap_or_default(), "DNSNames": member.map(|member| &member.names),
            "GlobalIPv6Address": "", "IPv6Gateway": "",
        });
        all.insert(name, described);
    }
    all
}
