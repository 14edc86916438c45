//! The routes for volumes.

use bollard_stubs::models::VolumeCreateRequest;
use serde_json::{Value, json};

use crate::container::Volume;
use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::http::{Answer, Call};

/// Where Docker would keep a volume. No step finds anything there.
pub fn mountpoint(volume: &Volume) -> String {
    format!("/var/lib/docker/volumes/{}/_data", volume.name)
}

pub fn describe(volume: &Volume) -> Value {
    json!({
        "Name": volume.name, "Driver": "local", "Mountpoint": mountpoint(volume), "CreatedAt": format!("{:.0}", volume.created),
        "Labels": volume.labels, "Scope": "local", "Options": {},
    })
}

pub fn list(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["dangling", "driver", "label", "name"])?;
    let mut all = daemon.volumes();
    all.retain(|volume| {
        filters.allows_name(&volume.name)
            && filters.allows_labels(|key| volume.labels.get(key))
            && filters.allows("driver", |driver| driver == "local")
            && filters.allows_flag("dangling", !daemon.is_in_use(volume))
    });
    Ok(Answer::json(
        json!({"Volumes": all.iter().map(|volume| describe(volume)).collect::<Value>(), "Warnings": null}),
    ))
}

pub fn create(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let VolumeCreateRequest { name, driver, driver_opts, labels, .. } = call.json()?;
    if driver.is_some_and(|driver| !["", "local"].contains(&&*driver))
        || driver_opts.is_some_and(|all| !all.is_empty())
    {
        return Err(Fault::unsupported("a volume with a driver or with options"));
    }
    Ok(Answer::created(describe(
        &*daemon.create_volume(&name.unwrap_or_default(), labels.unwrap_or_default())?,
    )))
}

pub fn remove(daemon: &Daemon, name: &str, call: &Call) -> Outcome<Answer> {
    match daemon.find_volume(name) {
        Err(_) if call.flag("force") => {}
        found => daemon.remove_volume(&*found?)?,
    }
    Ok(Answer::done())
}

pub fn prune(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["all", "label", "label!"])?;
    let takes_named = filters.has("all") && filters.allows_flag("all", true);
    let mut removed = daemon.volumes();
    removed.retain(|volume| {
        (takes_named || volume.is_anonymous)
            && filters.allows_labels(|key| volume.labels.get(key))
            && daemon.remove_volume(volume).is_ok()
    });
    Ok(Answer::json(
        json!({"VolumesDeleted": removed.iter().map(|volume| &volume.name).collect::<Vec<_>>(), "SpaceReclaimed": 0}),
    ))
}
