//! The routes of the Docker Engine API.

mod build;
mod containers;
mod describe;
mod files;
mod images;
mod networks;
mod streams;
mod system;
mod volumes;

use std::sync::Arc;

use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::http::{Answer, Call};

pub fn answer(daemon: &Arc<Daemon>, call: Call) -> Outcome<Answer> {
    let method = call.method.clone();
    let path = call.path.clone();
    let _span = tracing::debug_span!("docker", %method, path).entered();
    let parts: Vec<&str> = path.trim_matches('/').split('/').collect();
    match (method.as_str(), &parts[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok(system::ping()),
        ("GET", ["version"]) => Ok(system::version()),
        ("GET", ["info"]) => system::info(daemon),
        ("GET", ["events"]) => system::events(daemon, &call),
        ("POST", ["auth"]) => images::log_in(daemon, call),

        ("POST", ["build"]) => build::of_upload(daemon, call),
        ("POST", _) if path == crate::buildx::ROUTE => build::of_plugin(daemon, call),
        ("POST", ["commit"]) => images::commit(daemon, call),
        ("GET", ["images", "json"]) => images::list(daemon, &call),
        ("GET", ["images", "get"]) => images::save(daemon, call.all("names")),
        ("POST", ["images", "create"]) => images::pull(daemon, &call),
        ("POST", ["images", "load"]) => images::load(daemon, call),
        ("POST", ["images", "prune"]) => images::prune(daemon, &call),
        // An image's name may have slashes.
        ("GET", ["images", name @ .., "json"]) => images::inspect(daemon, &name.join("/")),
        ("GET", ["images", name @ .., "get"]) => images::save(daemon, [&*name.join("/")].into_iter()),
        ("POST", ["images", name @ .., "tag"]) => images::tag(daemon, &name.join("/"), &call),
        ("POST", ["images", name @ .., "push"]) => images::push(daemon, &name.join("/"), &call),
        ("DELETE", ["images", name @ ..]) => images::remove(daemon, &name.join("/"), &call),

        ("GET", ["containers", "json"]) => containers::list(daemon, &call),
        ("POST", ["containers", "create"]) => containers::create(daemon, call),
        ("POST", ["containers", "prune"]) => containers::prune(daemon, &call),
        ("DELETE", ["containers", name]) => containers::remove(daemon, &*daemon.find(name)?, &call),
        ("GET", ["containers", name, "json"]) => {
            Ok(Answer::json(describe::in_full(daemon, &*daemon.find(name)?)))
        }
        ("GET", ["containers", name, "top"]) => containers::top(&*daemon.find(name)?),
        ("GET", ["containers", name, "logs"]) => streams::logs(daemon.find(name)?, &call),
        ("GET", ["containers", name, "export"]) => Ok(files::export(daemon, daemon.find(name)?)),
        ("GET" | "HEAD", ["containers", name, "archive"]) => files::get(daemon, daemon.find(name)?, &call),
        ("PUT", ["containers", name, "archive"]) => files::put(daemon, &*daemon.find(name)?, call),
        ("POST", ["containers", name, "attach"]) => streams::attach(daemon.find(name)?, &call),
        ("POST", ["containers", name, "resize"]) => {
            streams::resize(daemon.find(name)?.run()?.terminal.as_ref(), &call)
        }
        ("POST", ["containers", name, "wait"]) => containers::wait(daemon.find(name)?, &call),
        ("POST", ["containers", name, "exec"]) => streams::create_exec(daemon, daemon.find(name)?, call),
        (
            "POST",
            [
                "containers",
                name,
                verb @ ("start" | "stop" | "restart" | "kill" | "pause" | "unpause" | "rename"),
            ],
        ) => containers::control(daemon, &daemon.find(name)?, verb, &call),
        ("POST", ["exec", id, "start"]) => streams::start_exec(daemon.find_exec(id)?, call),
        ("POST", ["exec", id, "resize"]) => {
            streams::resize(crate::locked(&daemon.find_exec(id)?.terminal).as_ref(), &call)
        }
        ("GET", ["exec", id, "json"]) => Ok(streams::inspect_exec(&*daemon.find_exec(id)?)),

        ("GET", ["networks"]) => networks::list(daemon, &call),
        ("POST", ["networks", "create"]) => networks::create(daemon, call),
        ("POST", ["networks", "prune"]) => networks::prune(daemon, &call),
        ("GET", ["networks", name]) => Ok(Answer::json(networks::describe(daemon.networks().find(name)?))),
        ("DELETE", ["networks", name]) => networks::remove(daemon, name).map(|()| Answer::done()),
        ("POST", ["networks", name, "connect"]) => networks::connect(daemon, name, call),
        ("POST", ["networks", name, "disconnect"]) => networks::disconnect(daemon, name, call),

        ("GET", ["volumes"]) => volumes::list(daemon, &call),
        ("POST", ["volumes", "create"]) => volumes::create(daemon, call),
        ("POST", ["volumes", "prune"]) => volumes::prune(daemon, &call),
        ("GET", ["volumes", name]) => Ok(Answer::json(volumes::describe(&*daemon.find_volume(name)?))),
        ("DELETE", ["volumes", name]) => volumes::remove(daemon, name, &call),

        // Scripts leave any swarm as they tidy up, and expect this answer.
        ("POST", ["swarm", "leave"]) => {
            Err(Fault::new(hyper::StatusCode::SERVICE_UNAVAILABLE, "This node is not part of a swarm"))
        }
        // No build cache is the job's alone, so there is nothing to free.
        ("POST", ["build", "prune"]) => {
            Ok(Answer::json(serde_json::json!({"CachesDeleted": [], "SpaceReclaimed": 0})))
        }
        _ => Err(Fault::unsupported(format!("`{method} {path:.300}` of the Docker Engine API"))),
    }
}
