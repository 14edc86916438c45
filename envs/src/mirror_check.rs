//! Asks the servers that a first build will use whether they answer.

use std::collections::BTreeSet;

use url::Url;

use crate::address::{join, redacted, web_address};
use crate::{Base, Mirror, Network, NetworkError, Result, Sources, Spec, conda, debian, user_config};

/// One server, and how it answered.
pub struct Checked {
    pub name: String,
    pub address: String,
    pub fault: Option<NetworkError>,
    /// Whether the fault leaves a cell without any base.
    pub is_fatal: bool,
    /// Says how to set another server. It is there if this one has a fault, or is a poor choice.
    pub advice: Option<String>,
}

struct Target {
    name: String,
    root: Url,
    /// The server that a build turns to if `root` takes no connection.
    fallback: Option<Url>,
    /// The path below `root` that is asked for.
    path: String,
    /// The statuses of failure that still show a working server.
    tolerated: &'static [u16],
    /// The base that needs this server.
    base: Option<Base>,
    how_to_set: String,
}

fn by_key(key: &str, value: &str, variable: &str) -> String {
    let file = user_config::path().unwrap_or("~/.config/repro/config.toml".into());
    format!("put `{key} = \"{value}\"` under `[mirrors]` in {}, or set {variable}", file.display())
}

fn of_base(sources: &Sources, base: Base) -> Result<Vec<Target>> {
    let has_fallback = base.ended_on().is_some() && !base.is_ubuntu() && sources.debian != Mirror::Snapshots;
    let target = |archive, suffix: &str, how_to_set| {
        Ok(Target {
            name: format!("{base}{}", suffix.replace('-', " ")),
            root: debian::root_for(sources, archive, base)?,
            fallback: has_fallback.then(|| debian::root_of(sources, archive)).transpose()?,
            path: format!("dists/{}{suffix}/InRelease", base.release().codename),
            tolerated: &[],
            base: Some(base),
            how_to_set,
        })
    };
    let targets = if base.is_ubuntu() {
        vec![target("ubuntu", "", by_key("ubuntu", "URL", "REPRO_UBUNTU_MIRROR"))]
    } else if base.ended_on().is_some() {
        vec![target("debian", "", by_key("debian-snapshots", "URL", "REPRO_DEBIAN_SNAPSHOTS"))]
    } else {
        let security = by_key("debian-security", "URL", "REPRO_DEBIAN_SECURITY_MIRROR");
        vec![
            target("debian", "", by_key("debian", "URL", "REPRO_DEBIAN_MIRROR")),
            target("debian-security", "-security", security),
        ]
    };
    targets.into_iter().collect()
}

fn of_indexes(sources: &Sources, has_images: bool) -> Result<Vec<Target>> {
    let target = |name: &str, root, path: &str, tolerated, how_to_set: &str| Target {
        name: name.into(),
        root,
        fallback: None,
        path: path.into(),
        tolerated,
        base: None,
        how_to_set: how_to_set.into(),
    };
    let channel = conda::channel_address("conda-forge", &sources.indexes)?;
    let mut targets = vec![target(
        "conda-forge",
        channel,
        "noarch/repodata.json",
        &[],
        "set `channel_alias` in ~/.condarc",
    )];
    let python = sources
        .indexes
        .python
        .all
        .iter()
        .map(|index| ("Python index", index, "pip/", "set `index-url` in pip.conf"));
    let npm = sources
        .indexes
        .npm
        .values()
        .map(|index| ("npm registry", index, "npm", "set `registry` in ~/.npmrc"));
    for (name, index, path, how_to_set) in python.chain(npm).filter(|(_, index, ..)| index.root.has_host()) {
        // The login is not sent, so a server that asks for it is in order.
        let tolerated: &[u16] = if index.login.is_some() { &[401, 403, 404] } else { &[404] };
        targets.push(target(name, index.root.clone(), path, tolerated, how_to_set));
    }
    if has_images {
        let host = sources.docker_hub.split(':').next().unwrap_or_default();
        let is_local = host == "localhost" || host.parse().is_ok_and(|it: std::net::IpAddr| it.is_loopback());
        let root =
            web_address(&format!("{}://{}", if is_local { "http" } else { "https" }, sources.docker_hub))?;
        targets.push(target(
            "Docker Hub",
            root,
            "v2/",
            &[401],
            &by_key("docker-hub", "HOST", "REPRO_DOCKER_HUB"),
        ));
    }
    Ok(targets)
}

/// Checks the archives of these cells' bases and the package indexes, and Docker Hub if a cell `has_images`.
pub fn check(
    network: &dyn Network,
    sources: &Sources,
    cells: &[Spec],
    has_images: bool,
) -> Result<Vec<Checked>> {
    let choices: Vec<[Base; 2]> = cells.iter().map(Spec::bases).collect();
    let bases = |position: usize| choices.iter().map(move |pair| pair[position]);
    let of_bases = |bases: Vec<Base>| -> Result<Vec<Target>> {
        let mut seen = BTreeSet::new();
        let each =
            bases.into_iter().filter(|base| seen.insert(base.to_string())).map(|base| of_base(sources, base));
        Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    };
    let mut first = of_bases(bases(0).collect())?;
    first.extend(of_indexes(sources, has_images)?);
    let mut answers = ask(network, first)?;
    // A build asks for the Debian that stands in only if Ubuntu fails.
    let needed = choices.iter().filter(|[wanted, _]| fails(&answers, *wanted)).map(|[_, stand_in]| *stand_in);
    let stand_ins = needed.filter(|base| !bases(0).any(|asked| asked == *base)).collect();
    answers.extend(ask(network, of_bases(stand_ins)?)?);

    let hopeless: Vec<Base> = choices
        .iter()
        .filter(|pair| pair.iter().all(|base| fails(&answers, *base)))
        .flatten()
        .copied()
        .collect();
    let report = |(target, fault): (Target, Option<NetworkError>)| {
        let is_fatal = fault.is_some() && target.base.is_some_and(|base| hopeless.contains(&base));
        let is_slow = sources.debian == Mirror::Snapshots
            && target.base.is_some_and(|base| !base.is_ubuntu() && base.ended_on().is_none())
            && !target.path.contains("-security");
        let problem = match &fault {
            Some(NetworkError::Busy { .. }) => Some("it is busy, and a build will wait for it"),
            Some(_) if !is_fatal && target.base.is_some() => Some("Debian will stand in for it"),
            Some(_) => Some("what a build needs from there will fail"),
            None => is_slow
                .then_some("Debian's snapshot service limits rates, so a first build takes minutes longer"),
        };
        let advice = problem.map(|problem| format!("{problem}. For another server, {}.", target.how_to_set));
        Checked { name: target.name, address: redacted(&target.root), fault, is_fatal, advice }
    };
    Ok(answers.into_iter().map(report).collect())
}

type Answers = Vec<(Target, Option<NetworkError>)>;

fn fails(answers: &Answers, base: Base) -> bool {
    // A build waits for a server that is busy.
    let lasts = |fault: &NetworkError| !matches!(fault, NetworkError::Busy { .. });
    answers.iter().any(|(target, fault)| target.base == Some(base) && fault.as_ref().is_some_and(lasts))
}

fn ask(network: &dyn Network, targets: Vec<Target>) -> Result<Answers> {
    crate::download::in_parallel(targets, |mut target| {
        let mut fault = network.probe(&join(&target.root, &target.path)?).err();
        if let (Some(NetworkError::Unreachable(_)), Some(mirror)) = (&fault, &target.fallback)
            && network.probe(&join(mirror, &target.path)?).is_ok()
        {
            target.root = mirror.clone();
            fault = None;
        }
        let is_tolerated =
            matches!(fault, Some(NetworkError::Status(status)) if target.tolerated.contains(&status));
        Ok((target, fault.filter(|_| !is_tolerated)))
    })
}
