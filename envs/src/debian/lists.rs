//! apt's sources and lists, as after `apt-get update`. They lie above the layers, outside the digest.

use jiff::{SignedDuration, Timestamp};
use repro_cache::{Batch, Content, Entry, Named, Node, Tree};
use repro_model::{Digest, LayerId, Package};
use tracing::info;

use super::deb;
use super::suite::{Fetched, Suite, dated_root_of};
use crate::address::apt_file_name;
use crate::base::ARCHITECTURE;
use crate::{Base, Error, Result, Session, download};

/// Mirrors drop a package once a newer one replaces it, so older lists would lead apt to missing files.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(24);

/// In a step's sources, this name stands for the recorder.
pub const APT_HOST: &str = "apt.repro.internal";
pub const APT_LISTS: &str = "var/lib/apt/lists";
/// How the names start of apt's lists for the archive in the runner's layer.
pub const LOCAL_LISTS: &str = "_usr_lib_repro_archive_._";

/// The files of a tree, each as its path, digest and size.
type Files = Vec<(String, (Digest, u64))>;

pub fn fetch(session: &Session, suites: Vec<Suite>) -> Result<Vec<Fetched>> {
    session.task("Fetching package lists")?;
    info!(suites = suites.len(), "fetching apt's lists");
    download::in_parallel(suites, |suite| suite.fetch(session))
}

/// Returns the base's lists for steps to use, and refreshes them if they are old. There are none if they are
/// neither stored nor reachable.
pub fn for_steps(session: &Session, base: Base, is_recorded: bool) -> Result<Option<LayerId>> {
    let sources = session.sources;
    let mirror = if base.is_ubuntu() {
        dated_root_of(session, "ubuntu", base)?.to_string()
    } else if base.ended_on().is_some() {
        dated_root_of(session, "debian", base)?.to_string()
    } else {
        format!("{:?}", sources.debian)
    };
    let name = format!("apt-lists/{base}/{ARCHITECTURE}/{is_recorded}/{}", Digest::of(mirror).hex());
    let is_fresh = |named: &Named| Timestamp::now().duration_since(named.since) < MAX_AGE;
    let mut known = session.lease.find(&name)?;
    // The recorder's lists name no mirror, so a teammate's will do.
    let day =
        session.pins.as_of().filter(|_| base.is_ubuntu()).or(base.ended_on()).map(|day| format!("/{day}"));
    let shared_name = format!("apt-lists/{base}/{ARCHITECTURE}{}", day.unwrap_or_default());
    let shared = |since| if is_recorded { session.lease.find_shared(&shared_name, since) } else { Ok(None) };
    if known.is_none() {
        known =
            shared(if session.pins.policy.offline { Timestamp::MIN } else { Timestamp::now() - MAX_AGE })?;
    }
    if !known.as_ref().is_some_and(is_fresh) && !session.pins.policy.offline {
        // Another process may refresh the lists during this wait, so they are looked up again after it.
        let _lock = session.exclusively(&name, "apt's lists")?;
        known = session.lease.find(&name)?;
        if !known.as_ref().is_some_and(is_fresh) {
            let content = match Suite::of_base(session, base).and_then(|suites| fetch(session, suites)) {
                Ok(suites) if is_recorded => Content::Tree(store_for_recorder(session, &suites)?.0),
                Ok(suites) => Content::Tree(store(session, &suites, false)?.0),
                Err(error @ Error::Download { .. }) => {
                    session.warn(format!("apt's package lists could not be refreshed: {error}"));
                    match known {
                        Some(stale) => stale.content,
                        // The server's lists get no local name, so that other projects never take them for this
                        // machine's own.
                        None => {
                            return Ok(shared(Timestamp::MIN)?.map(|named| LayerId(named.content.digest())));
                        }
                    }
                }
                Err(error) => return Err(error),
            };
            // Naming even stale lists again puts off the next attempt.
            session.lease.set_name(&name, content)?;
            known = session.lease.find(&name)?;
        }
    }
    if is_recorded && let Some(named) = &known {
        session.lease.offer(&shared_name, named.content);
    }
    Ok(known.map(|named| LayerId(named.content.digest())))
}

/// Stores lists that point apt at the recorder. repro has checked their signatures in apt's place, so they never
/// expire and name no mirror.
fn store_for_recorder(session: &Session, suites: &[Fetched]) -> Result<LayerId> {
    let batch = session.lease.batch()?;
    let mut files = Files::new();
    let mut sources = String::new();
    for Fetched { suite, lists, description, foreign_architectures, foreign_lists, .. } in suites {
        let lists =
            suite.components.iter().zip(lists).map(|(name, list)| (name.as_str(), (list.digest, list.size)));
        sources += &add_suite(
            &batch,
            &mut files,
            &suite.source,
            &suite.name,
            // The recorder fetches another architecture's lists only if a step asks for them.
            &format!(
                "{description}Architectures: {ARCHITECTURE} {}\nSHA256:\n{foreign_lists}",
                foreign_architectures.join(" ")
            ),
            &lists.collect::<Vec<_>>(),
        )?;
    }
    files.push(("etc/apt/sources.list".into(), batch.add(sources.as_bytes())?));
    publish(batch, files)
}

/// Stores a suite of the pinned packages, built from their own files, with apt's preference for their versions.
/// So apt can still install a version that the archive has dropped.
pub fn pinned(session: &Session, pins: &[Package]) -> Result<LayerId> {
    let (of_others, own): (Vec<Package>, Vec<Package>) =
        pins.iter().cloned().partition(|pin| pin.source.contains("://"));
    super::download(session, &own)?;
    // Third parties' packages are never downloaded here: only steps reach those repositories.
    let absent = session.missing(&of_others)?;
    let at_hand: Vec<&Package> = pins.iter().filter(|pin| !absent.contains(pin)).collect();
    let name = format!("apt-lists/pinned/{}", Digest::of(format!("{pins:?} {}", at_hand.len())).hex());
    if let Some(known) = session.lease.find(&name)? {
        return Ok(LayerId(known.content.digest()));
    }
    let batch = session.lease.batch()?;
    let mut files = Files::new();
    let stanzas =
        at_hand.iter().map(|pin| deb::stanza(session.lease.store(), pin)).collect::<Result<String>>()?;
    let description = &format!(
        "Origin: repro\nSuite: pinned\nDate: Wed, 02 Jan 1980 00:00:00 +0000\nArchitectures: {ARCHITECTURE}\nSHA256:\n"
    );
    // The recorder serves the pins of every system at once, so each system's suite needs its own name.
    let system = pins
        .first()
        .and_then(|pin| pin.system.as_ref())
        .map(|system| format!("-{:.8}", Digest::of(system).hex()));
    let line = add_suite(
        &batch,
        &mut files,
        "pinned",
        &format!("pinned{}", system.unwrap_or_default()),
        description,
        &[("main", batch.add(stanzas.as_bytes())?)],
    )?;
    // A file's name, from which a third party's pin is made, lacks the version's epoch.
    let prefer = |Package { name, version, build, .. }: &Package| {
        let name = if [ARCHITECTURE, "all"].contains(&build.as_str()) {
            name.clone()
        } else {
            format!("{name}:{build}")
        };
        ["", "*:"]
            .map(|epoch| format!("Package: {name}\nPin: version {epoch}{version}\nPin-Priority: 990\n\n"))
    };
    files.push(("etc/apt/sources.list.d/repro-pins.list".into(), batch.add(line.as_bytes())?));
    files.push((
        "etc/apt/preferences.d/repro-pins".into(),
        batch.add(pins.iter().flat_map(prefer).collect::<String>().as_bytes())?,
    ));
    let tree = publish(batch, files)?;
    session.lease.set_name(&name, Content::Tree(tree.0))?;
    Ok(tree)
}

/// Adds a suite of the recorder's with a list for each component, and returns its line for apt's sources.
/// `description` is the start of its release file, and ends within the field `SHA256`.
fn add_suite(
    batch: &Batch,
    files: &mut Files,
    archive: &str,
    name: &str,
    description: &str,
    lists: &[(&str, (Digest, u64))],
) -> Result<String> {
    let root = format!("http://{APT_HOST}/{archive}");
    let components = lists.iter().map(|list| list.0).collect::<Vec<_>>().join(" ");
    let mut release = format!("Components: {components}\n{description}");
    for (component, (digest, size)) in lists {
        let path = format!("{component}/binary-{ARCHITECTURE}/Packages");
        release += &format!(" {} {size} {path}\n", digest.hex());
        files.push((list_path(&format!("{root}/dists/{name}/{path}")), (*digest, *size)));
    }
    files.push((list_path(&format!("{root}/dists/{name}/Release")), batch.add(release.as_bytes())?));
    Ok(format!("deb [trusted=yes] {root} {name} {components}\n"))
}

/// Stores the tree in which apt finds these suites. With `trusted`, apt checks no signatures itself.
pub fn store(session: &Session, suites: &[Fetched], trusted: bool) -> Result<LayerId> {
    let batch = session.lease.batch()?;
    let sources: String = suites.iter().map(|fetched| fetched.suite.line(trusted)).collect();
    let mut files = vec![("etc/apt/sources.list".to_owned(), batch.add(sources.as_bytes())?)];
    for Fetched { suite, in_release, lists, .. } in suites {
        let path = |url| list_path(&suite.apt_address(url));
        files.push((
            list_path(&suite.apt_address(&suite.url("InRelease")?)),
            batch.add(in_release.as_slice())?,
        ));
        files.extend(lists.iter().map(|list| (path(&list.url), (list.digest, list.size))));
    }
    publish(batch, files)
}

fn publish(batch: Batch, mut files: Files) -> Result<LayerId> {
    files.sort();
    files.dedup();
    let entry = |(path, (digest, size)): (String, _)| {
        Entry::new(path, Node::File { mode: 0o644, size, digest, crc: None })
    };
    let digest = batch.add_tree(&Tree::with_parents(files.into_iter().map(entry).collect())?)?;
    batch.commit(Content::Tree(digest))?;
    Ok(LayerId(digest))
}

/// Returns the path at which apt keeps its copy of the file at `address`.
fn list_path(address: &str) -> String {
    format!("{APT_LISTS}/{}", apt_file_name(address))
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_are_named_as_apt_names_them() {
        let address = "https://user:word@m.example:8443/my_mirror/dists/trixie/InRelease";
        assert_eq!(
            super::list_path(address),
            "var/lib/apt/lists/m.example:8443_my%5fmirror_dists_trixie_InRelease"
        );
    }
}
