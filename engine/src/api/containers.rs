//! The routes that create, list, start, stop and remove containers.

use std::sync::Arc;
use std::time::Duration;

use bollard_stubs::models::ContainerCreateBody;
use hyper::StatusCode;
use repro_containers::{id_of, parse_name};
use repro_envs::dockerfile::check_platform;
use repro_sandbox::Signal;
use serde_json::{Value, json};

use super::describe;
use crate::container::{Container, Mount, Source, State};
use crate::daemon::{Daemon, parse_signal};
use crate::fault::{Fault, Outcome};
use crate::filters::Filters;
use crate::http::{Answer, Call};
use crate::networks::HOST;

/// The settings that have no effect, and that a client is warned of.
const IGNORED: [&str; 20] = [
    "CapAdd",
    "CgroupParent",
    "CpuQuota",
    "CpusetCpus",
    "Devices",
    "Dns",
    "DnsSearch",
    "GroupAdd",
    "Memory",
    "NanoCpus",
    "OomScoreAdj",
    "PidMode",
    "PidsLimit",
    "Privileged",
    "Runtime",
    "SecurityOpt",
    "StorageOpt",
    "Sysctls",
    "UTSMode",
    "Ulimits",
];

pub fn create(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let config: ContainerCreateBody = call.json()?;
    if !call.get("platform").is_empty() {
        check_platform(call.get("platform")).map_err(Fault::invalid)?;
    }
    let container = daemon.create(call.get("name"), config, None)?;
    Ok(Answer::created(json!({"Id": container.id, "Warnings": warnings_of(daemon, &container)})))
}

fn warnings_of(daemon: &Daemon, container: &Container) -> Vec<String> {
    let given = json!(container.host_config);
    let unset = [Value::Null, json!(false), json!(0), json!(-1), json!(""), json!([]), json!({})];
    let ignored = IGNORED.iter().filter(|name| !unset.contains(&given[**name]));
    let has_path =
        |mount: &Mount| matches!(&mount.source, Source::Job { path, .. } if !path.ends_with("docker.sock"));
    let uses_host = container.network_mode() == HOST || container.mounts.iter().any(has_path);
    let of_host =
        "the host's paths and network are here those of the job's container, and on GitHub they are not";
    let of_host = (daemon.settings.is_container && uses_host).then(|| of_host.into());
    ignored.map(|name| format!("{name} has no effect under repro")).chain(of_host).collect()
}

fn is_wanted(daemon: &Daemon, container: &Container, filters: &Filters) -> bool {
    let is_in_network = |wanted: &str| {
        let name = daemon.networks().find(wanted).map(|network| network.name().to_owned());
        name.is_ok_and(|name| container.state().endpoints.contains_key(&name))
    };
    let is_of_image = |wanted: &str| {
        let shown = |name: &str| parse_name(name).map(|name| name.to_string()).ok();
        shown(wanted) == shown(container.config.image.as_deref().unwrap_or_default())
            || daemon.find_image(wanted).is_ok_and(|found| found.id == id_of(&container.image))
    };
    let has_volume = |wanted: &str| {
        container.mounts.iter().any(|mount| {
            mount.target.as_os_str() == wanted
                || matches!(&mount.source, Source::Volume(volume) if volume.name == wanted)
        })
    };
    let name = container.name();
    (filters.allows_name(&name) || filters.allows_name(&format!("/{name}")))
        && filters.allows_labels(|key| container.label(key))
        && filters.allows("id", |start| container.id.starts_with(start))
        && filters.allows("status", |status| container.state().status.word() == status)
        && filters.allows("health", |health| describe::health_of(&container.state()) == health)
        && filters.allows("exited", |code| {
            let state = container.state();
            !state.status.is_running() && state.exit_code.to_string() == code
        })
        && filters.allows("publish", |port| {
            container
                .state()
                .published
                .iter()
                .any(|own| port.split('/').next() == Some(&own.address.port().to_string()))
        })
        && filters.allows("network", is_in_network)
        && filters.allows("ancestor", is_of_image)
        && filters.allows("volume", has_volume)
}

pub fn list(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&[
        "ancestor", "exited", "health", "id", "label", "name", "network", "publish", "status", "volume",
    ])?;
    let limit = call.get("limit").parse().ok().filter(|limit| *limit > 0);
    let shows_all = call.flag("all") || filters.has("status") || limit.is_some();
    let all = daemon.containers();
    let shown = all.iter().rev().filter(|container| shows_all || container.state().status.is_running());
    let shown =
        shown.filter(|container| is_wanted(daemon, container, &filters)).take(limit.unwrap_or(usize::MAX));
    Ok(Answer::json(shown.map(|container| describe::in_brief(daemon, container)).collect()))
}

pub fn control(daemon: &Arc<Daemon>, container: &Arc<Container>, verb: &str, call: &Call) -> Outcome<Answer> {
    let signal = parse_signal(call.get("signal"))?;
    let seconds = call.get("t").parse().ok();
    let has_changed = match verb {
        "start" => daemon.start(container)?,
        "stop" => daemon.stop(container, signal, seconds)?,
        "restart" => daemon.restart(container, signal, seconds).map(|()| true)?,
        "kill" => daemon.kill(container, signal.unwrap_or(Signal::SIGKILL)).map(|()| true)?,
        "rename" => daemon.rename(container, call.get("name")).map(|()| true)?,
        _ => daemon.pause(container, verb == "pause").map(|()| true)?,
    };
    Ok(if has_changed { Answer::done() } else { Answer::empty(StatusCode::NOT_MODIFIED) })
}

/// The head of the answer tells a client that the wait has begun, so that it may now start the container.
pub fn wait(container: Arc<Container>, call: &Call) -> Outcome<Answer> {
    let exits = container.state().exits;
    let is_over: Box<dyn Fn(&State) -> bool> = match call.get("condition") {
        "" | "not-running" => Box::new(move |state| !state.status.is_running() || state.exits > exits),
        "next-exit" => Box::new(move |state| state.exits > exits || state.is_removed),
        "removed" => Box::new(|state| state.is_removed),
        other => return Err(Fault::invalid(format!("invalid condition: {other:?}"))),
    };
    Ok(Answer::stream("application/json", move |sink| {
        while !container.wait_until(Duration::from_secs(1), &is_over) {
            if sink.is_closed() {
                return Ok(());
            }
        }
        let code = container.state().exit_code;
        sink.send(json!({"StatusCode": code}))
    }))
}

pub fn top(container: &Container) -> Outcome<Answer> {
    let all = container.run()?.sandbox.lock().processes()?.list();
    // Process 1 is the sandbox's init.
    let rows = all.iter().filter(|process| process.id != 1).map(|process| {
        json!([process.id.to_string(), process.parent.to_string(), process.arguments.join(" ")])
    });
    Ok(Answer::json(json!({"Titles": ["PID", "PPID", "CMD"], "Processes": rows.collect::<Value>()})))
}

pub fn remove(daemon: &Daemon, container: &Container, call: &Call) -> Outcome<Answer> {
    if call.flag("link") {
        return Err(Fault::unsupported("removing a link"));
    }
    daemon.remove(container, call.flag("force"), call.flag("v")).map(|()| Answer::done())
}

pub fn prune(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["label", "label!"])?;
    let mut removed = daemon.containers();
    removed.retain(|container| {
        is_wanted(daemon, container, &filters) && daemon.remove(container, false, false).is_ok()
    });
    Ok(Answer::json(
        json!({"ContainersDeleted": removed.iter().map(|container| &container.id).collect::<Vec<_>>(), "SpaceReclaimed": 0}),
    ))
}
