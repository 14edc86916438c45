//! What the engine says of itself, and its events.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use repro_envs::image::ARCHITECTURE;
use serde_json::json;

use crate::container::Status;
use crate::daemon::Daemon;
use crate::events::Event;
use crate::fault::Outcome;
use crate::filters::Filters;
use crate::http::{API_VERSION, Answer, Call};

/// The release of Docker whose API this is. Clients choose what to ask for by it.
const VERSION: &str = "28.0.4";

pub fn ping() -> Answer {
    Answer::whole("text/plain; charset=utf-8", "OK").with("builder-version", "1").with("swarm", "inactive")
}

fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub fn version() -> Answer {
    let mut all = json!({
        "ApiVersion": API_VERSION, "MinAPIVersion": "1.24", "Os": "linux", "Arch": ARCHITECTURE, "KernelVersion": kernel(),
        "GitCommit": "", "GoVersion": "", "BuildTime": "",
    });
    all["Components"] = json!([{"Name": "Engine", "Version": VERSION, "Details": all.clone()}]);
    all["Version"] = VERSION.into();
    all["Platform"] = json!({"Name": concat!("repro ", env!("CARGO_PKG_VERSION"))});
    Answer::json(all)
}

pub fn info(daemon: &Daemon) -> Outcome<Answer> {
    let statuses: Vec<Status> =
        daemon.containers().iter().map(|container| container.state().status).collect();
    let count = |wanted: &[Status]| statuses.iter().filter(|status| wanted.contains(status)).count();
    let memory = rustix::system::sysinfo();
    Ok(Answer::json(json!({
        "ID": "repro", "Name": repro_sandbox::HOSTNAME, "ServerVersion": VERSION, "OperatingSystem": "repro",
        "OSType": "linux", "Architecture": std::env::consts::ARCH, "KernelVersion": kernel(),
        "NCPU": repro_sandbox::available_cores().len(), "MemTotal": memory.totalram * u64::from(memory.mem_unit),
        "Containers": statuses.len(), "ContainersRunning": count(&[Status::Running, Status::Restarting]),
        "ContainersPaused": count(&[Status::Paused]), "ContainersStopped": count(&[Status::Created, Status::Exited]),
        "Images": daemon.job.call(|containers, _, _| Ok(containers.images.list_local().len()))?,
        "Driver": "overlay2", "DriverStatus": [], "LoggingDriver": "json-file", "CgroupDriver": "none",
        "Plugins": {"Volume": ["local"], "Network": ["bridge", "host", "null"], "Log": ["json-file"]},
        "Swarm": {"LocalNodeState": "inactive"}, "Runtimes": {}, "SecurityOptions": [], "Labels": [], "Debug": false,
        "IndexServerAddress": repro_containers::HUB_ACCOUNT, "SystemTime": Timestamp::now(), "ExperimentalBuild": false,
        "DockerRootDir": "/var/lib/docker", "IPv4Forwarding": true,
    })))
}

pub fn events(daemon: &Arc<Daemon>, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["container", "event", "image", "label", "network", "type", "volume"])?;
    let until = call.time("until")?;
    let since = call.time("since")?.or(until.map(|_| Timestamp::MIN)).unwrap_or_else(Timestamp::now);
    let daemon = daemon.clone();
    Ok(Answer::stream("application/json", move |sink| {
        let mut last = 0;
        while !sink.is_closed() {
            let is_over = until.is_some_and(|until| Timestamp::now() > until);
            for event in daemon.events.after(&mut last, Duration::from_millis(if is_over { 0 } else { 200 }))
            {
                if event.time >= since
                    && until.is_none_or(|until| event.time <= until)
                    && is_wanted(&event, &filters)
                {
                    let Event { kind, action, id, attributes, time } = event;
                    sink.send(json!({
                        "Type": kind, "Action": action, "status": action, "id": id, "from": attributes.get("image"),
                        "Actor": {"ID": id, "Attributes": attributes}, "scope": "local",
                        "time": time.as_second(), "timeNano": time.as_nanosecond() as i64,
                    }))?;
                }
            }
            if is_over {
                break;
            }
        }
        Ok(())
    }))
}

fn is_wanted(Event { kind, action, id, attributes, .. }: &Event, filters: &Filters) -> bool {
    let has = |key: &str, wanted: &str| attributes.get(key).is_some_and(|own| own == wanted);
    let is_about = |own: &&str| {
        filters.allows(own, |wanted| own == kind && (id.starts_with(wanted) || has("name", wanted)))
    };
    ["container", "network", "volume"].iter().all(is_about)
        && filters.allows("type", |wanted| wanted == *kind)
        && filters.allows("event", |wanted| wanted == action || action.split(':').next() == Some(wanted))
        && filters.allows("image", |wanted| has("image", wanted))
        && filters.allows_labels(|key| attributes.get(key))
}
