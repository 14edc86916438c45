//! The routes for images.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bollard_stubs::models::{AuthConfig, ContainerConfig};
use hyper::StatusCode;
use repro_containers::{LocalImage, id_of, parse_name};
use repro_envs::dockerfile::check_platform;
use repro_envs::image::{ARCHITECTURE, ImageName, unversioned};
use repro_model::{Image, ImageConfig};
use serde_json::{Value, json};

use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::filters::Filters;
use crate::http::{Answer, Call, Sink};

/// An image has no date here, so that it is the same in every run.
const CREATED: &str = "1980-01-02T00:00:00Z";

/// Reports a failure in a stream whose head is gone.
pub fn stream_error(sink: &mut Sink, Fault { message, .. }: Fault) -> io::Result<()> {
    sink.send(json!({"error": message, "errorDetail": {"message": message}}))
}

/// Clients expect each message in a chunk of its own.
fn messages(all: Vec<Value>) -> Answer {
    Answer::stream("application/json", |sink| all.into_iter().try_for_each(|message| sink.send(message)))
}

/// Joins a repository and a tag or a digest, as a query gives them.
fn name_of(repository: &str, version: &str) -> Outcome<ImageName> {
    let mark = if version.contains(':') { '@' } else { ':' };
    let whole = if version.is_empty() {
        repository.into()
    } else {
        format!("{}{mark}{version}", unversioned(repository))
    };
    parse_name(&whole).map_err(Fault::invalid)
}

/// Takes in the login for the registry of `image` from a header, or without one a map of logins.
pub fn note_logins(daemon: &Daemon, header: &str, image: Option<&ImageName>) -> Outcome {
    let json = URL_SAFE_NO_PAD.decode(header.trim_end_matches('=')).unwrap_or_default();
    // Like Docker, this takes a header that it cannot read for no login.
    let logins: HashMap<String, AuthConfig> = match image {
        Some(image) => serde_json::from_slice(&json)
            .map(|login| [(image.registry().unwrap_or_default().into(), login)].into()),
        None => serde_json::from_slice(&json),
    }
    .unwrap_or_default();
    logins.into_iter().try_for_each(|(registry, login)| note_login(daemon, registry, login))
}

fn note_login(
    daemon: &Daemon,
    registry: String,
    AuthConfig { username, password, .. }: AuthConfig,
) -> Outcome {
    let Some(login) = username.zip(password).filter(|(_, password)| !password.is_empty()) else {
        return Ok(());
    };
    daemon.job.call(move |containers, _, _| {
        containers.images.log_in(&registry, login);
        Ok(())
    })
}

/// The registry is not asked, since a replay has no network. A wrong login fails the first pull or push.
pub fn log_in(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let login: AuthConfig = call.json()?;
    note_login(daemon, login.serveraddress.clone().unwrap_or_default(), login)?;
    Ok(Answer::json(json!({"Status": "Login Succeeded", "IdentityToken": ""})))
}

pub fn pull(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    if !call.get("fromSrc").is_empty() {
        return Err(Fault::unsupported("`docker import`"));
    } else if !call.get("platform").is_empty() {
        check_platform(call.get("platform")).map_err(Fault::invalid)?;
    }
    let name = name_of(call.get("fromImage"), call.get("tag"))?;
    note_logins(daemon, call.header("x-registry-auth"), Some(&name))?;
    let owned = name.clone();
    let pulled = daemon.job.call(move |containers, site, _| {
        let image = containers.pull(&owned, site)?;
        containers.images.add_local(&image, &[owned]);
        Ok(image.digest.unwrap_or(id_of(&image)))
    });
    let digest = pulled.map_err(|fault| Fault::absent(fault.message))?;
    Ok(messages(vec![
        json!({"status": format!("Digest: {digest}")}),
        json!({"status": format!("Status: Downloaded newer image for {name}")}),
    ]))
}

pub fn push(daemon: &Daemon, repository: &str, call: &Call) -> Outcome<Answer> {
    let named = name_of(repository, call.get("tag"))?;
    note_logins(daemon, call.header("x-registry-auth"), Some(&named))?;
    // Without a tag, every tag of the repository is pushed.
    let is_wanted = |name: &String| unversioned(name) == unversioned(&named.to_string());
    let all = if call.get("tag").is_empty() { list_local(daemon)? } else { Vec::new() };
    let mut names: Vec<String> = all.into_iter().flat_map(|local| local.names).filter(is_wanted).collect();
    if names.is_empty() {
        names.push(named.to_string());
    }
    let mut said = Vec::new();
    for name in names {
        let name = name_of(&name, "")?;
        let tag = name.version().to_owned();
        let digest =
            daemon.job.call(move |containers, site, meter| containers.push_tag(&name, site, meter))?;
        said.push(json!({"status": format!("{tag}: digest: {digest} size: 0")}));
        said.push(json!({"aux": {"Tag": tag, "Digest": digest, "Size": 0}}));
    }
    Ok(messages(said))
}

fn list_local(daemon: &Daemon) -> Outcome<Vec<LocalImage>> {
    daemon.job.call(|containers, _, _| Ok(containers.images.list_local()))
}

/// Returns the fields that a listing and an inspection share.
fn describe(daemon: &Daemon, LocalImage { id, names, image }: &LocalImage) -> Outcome<Value> {
    let layers = image.layers.clone();
    let size = daemon.job.call(move |containers, _, _| {
        let sizes =
            layers.iter().map(|layer| Ok(containers.lease().store().read_tree(layer.0)?.totals().bytes));
        sizes.sum::<repro_core::StepResult<u64>>()
    })?;
    let tags: Vec<&String> = names.iter().filter(|name| !name.contains('@')).collect();
    let digests: std::collections::BTreeSet<String> =
        names.iter().filter_map(|name| Some(format!("{}@{}", unversioned(name), image.digest?))).collect();
    Ok(json!({"Id": id, "RepoTags": tags, "RepoDigests": digests, "Size": size}))
}

pub fn inspect(daemon: &Daemon, name: &str) -> Outcome<Answer> {
    let local = daemon.find_image(name)?;
    let mut all = json!({
        "Created": CREATED, "Parent": "", "Comment": "", "Author": local.image.author.as_deref().unwrap_or_default(),
        "Architecture": ARCHITECTURE, "Os": "linux", "Config": local.image.config, "RootFS": {"Type": "layers", "Layers": local.image.layers},
    });
    for (key, value) in describe(daemon, &local)?.as_object().into_iter().flatten() {
        all[key] = value.clone();
    }
    Ok(Answer::json(all))
}

fn is_wanted(LocalImage { names, image, .. }: &LocalImage, filters: &Filters) -> bool {
    let fits = |pattern: &str| {
        let pattern = parse_name(pattern).map_or(pattern.into(), |name| {
            if unversioned(pattern) == pattern {
                unversioned(&name.to_string()).into()
            } else {
                name.to_string()
            }
        });
        let glob = globset::GlobBuilder::new(&pattern)
            .literal_separator(true)
            .build()
            .map(|glob| glob.compile_matcher());
        glob.is_ok_and(|glob| {
            names.iter().any(|name| glob.is_match(name) || glob.is_match(unversioned(name)))
        })
    };
    filters.allows("reference", fits) && filters.allows_labels(|key| image.config.labels.as_ref()?.get(key))
}

pub fn list(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["dangling", "label", "reference"])?;
    let mut shown = Vec::new();
    for local in list_local(daemon)? {
        if is_wanted(&local, &filters) && filters.allows_flag("dangling", local.names.is_empty()) {
            let image = shown.push_mut(describe(daemon, &local)?);
            image["Created"] = json!(CREATED.parse().map_or(0, jiff::Timestamp::as_second));
            image["Labels"] = json!(local.image.config.labels);
            image["ParentId"] = json!("");
            image["SharedSize"] = json!(-1);
            image["Containers"] = json!(-1);
        }
    }
    Ok(Answer::json(shown.into()))
}

fn add_local(daemon: &Daemon, image: Image, name: Option<ImageName>) -> Outcome {
    daemon.job.call(move |containers, _, _| {
        containers.images.add_local(&image, name.as_slice());
        Ok(())
    })
}

pub fn tag(daemon: &Daemon, name: &str, call: &Call) -> Outcome<Answer> {
    add_local(daemon, daemon.find_image(name)?.image, Some(name_of(call.get("repo"), call.get("tag"))?))?;
    Ok(Answer::empty(StatusCode::CREATED))
}

fn is_in_use(daemon: &Daemon, local: &LocalImage) -> bool {
    daemon.containers().iter().any(|container| id_of(&container.image) == local.id)
}

/// Takes these names from an image, and forgets the image if it has no other.
fn untag(daemon: &Daemon, local: LocalImage, names: Vec<String>) -> Outcome<Vec<Value>> {
    let is_last = names.len() == local.names.len();
    let untagged = names.iter().map(|name| json!({"Untagged": name}));
    let said = untagged.chain(is_last.then(|| json!({"Deleted": local.id}))).collect();
    daemon.job.call(move |containers, _, _| {
        containers
            .images
            .tags
            .retain(|name, image| !(names.contains(name) || is_last && id_of(image) == local.id));
        Ok(said)
    })
}

pub fn remove(daemon: &Daemon, name: &str, call: &Call) -> Outcome<Answer> {
    let local = daemon.find_image(name)?;
    let named = parse_name(name).map(|name| name.to_string()).ok().filter(|name| local.names.contains(name));
    let names = named.map_or(local.names.clone(), |name| vec![name]);
    let cause = match names.len() {
        _ if call.flag("force") => None,
        2.. => Some("image is referenced in multiple repositories"),
        count => {
            (count == local.names.len() && is_in_use(daemon, &local)).then_some("a container is using it")
        }
    };
    match cause {
        Some(cause) => {
            Err(Fault::conflict(format!("conflict: unable to delete {name} (must be forced) - {cause}")))
        }
        None => Ok(Answer::json(untag(daemon, local, names)?.into())),
    }
}

pub fn prune(daemon: &Daemon, call: &Call) -> Outcome<Answer> {
    let filters = call.filters(&["dangling", "label", "label!"])?;
    let takes_named = !filters.allows_flag("dangling", true);
    let mut said = Vec::new();
    for local in list_local(daemon)? {
        if (takes_named || local.names.is_empty())
            && is_wanted(&local, &filters)
            && !is_in_use(daemon, &local)
        {
            let names = local.names.clone();
            said.extend(untag(daemon, local, names)?);
        }
    }
    Ok(Answer::json(json!({"ImagesDeleted": said, "SpaceReclaimed": 0})))
}

pub fn commit(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let given: ContainerConfig = call.json()?;
    if call.all("changes").any(|change| !change.is_empty()) {
        return Err(Fault::unsupported("`docker commit --change`"));
    }
    let name = Some(call.get("repo"))
        .filter(|name| !name.is_empty())
        .map(|name| name_of(name, call.get("tag")))
        .transpose()?;
    let container = daemon.find(call.get("container"))?;
    let mut config = json!(container.config);
    for (key, value) in json!(given).as_object().into_iter().flatten().filter(|(_, value)| *value != "") {
        config[key] = value.clone();
    }
    let config: ImageConfig = serde_json::from_value(config).map_err(Fault::invalid)?;
    let is_paused_here = daemon.pause(&container, true).is_ok();
    let prepared = container.prepared.clone();
    let layer = daemon.job.call(move |containers, site, meter| containers.commit(&prepared, site, meter));
    if is_paused_here {
        daemon.pause(&container, false)?;
    }
    let author = Some(call.get("author").to_owned()).filter(|author| !author.is_empty());
    let mut image = Image { config, author, digest: None, ..container.image.clone() };
    image.layers.push(layer?);
    let id = id_of(&image);
    add_local(daemon, image, name)?;
    Ok(Answer::created(json!({"Id": id})))
}

pub fn save<'n>(daemon: &Daemon, names: impl Iterator<Item = &'n str>) -> Outcome<Answer> {
    let mut images: Vec<LocalImage> = Vec::new();
    for name in names {
        let mut local = daemon.find_image(name)?;
        let wanted = parse_name(name).map(|name| name.to_string()).ok();
        local.names.retain(|own| Some(own) == wanted.as_ref());
        match images.iter_mut().find(|known| known.id == local.id) {
            Some(known) => known.names.extend(local.names),
            None => images.push(local),
        }
    }
    let folder = daemon.job.call(move |containers, _, meter| containers.save(images, meter))?;
    Ok(Answer::stream("application/x-tar", move |sink| {
        let mut archive = tar::Builder::new(BufWriter::with_capacity(64 << 10, sink));
        archive.mode(tar::HeaderMode::Deterministic);
        let written = archive.append_dir_all("", &folder).and_then(|()| archive.into_inner()?.flush());
        repro_cache::remove_all(&folder).and(written)
    }))
}

pub fn load(daemon: &Daemon, mut call: Call) -> Outcome<Answer> {
    let mut archive = tempfile::NamedTempFile::new_in(&daemon.settings.folder)?;
    io::copy(&mut call.body, &mut archive)?;
    let names = daemon.job.call(move |containers, site, _| containers.load(archive.path(), site))?;
    let line = |name: String| json!({"stream": format!("Loaded image{}: {name}\n", if name.starts_with("sha256:") { " ID" } else { "" })});
    Ok(messages(names.into_iter().map(line).collect()))
}
