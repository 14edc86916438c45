//! apt's sources and lists, as after `apt-get update`. They lie above the layers, outside the digest.

use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use percent_encoding::percent_decode_str;
use repro_cache::{Content, Entry, Named, Node, Tree};
use repro_model::{Digest, LayerId};

use super::Base;
use super::base::ARCHITECTURE;
use super::suite::{Fetched, Suite};
use crate::{Error, Result, Session, download};

/// Mirrors drop a package once a newer one replaces it, so older lists would lead apt to missing files.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(24);

pub fn fetch(session: &Session, suites: Vec<Suite>) -> Result<Vec<Fetched>> {
    session.task("Fetching package lists")?;
    download::each(suites, |suite| suite.fetch(session))
}

/// A directory with the base's lists for steps to use, if they can be had.
pub fn for_steps(session: &Session, base: Base) -> Result<Option<PathBuf>> {
    let sources = session.sources;
    let mirror = if base.is_ubuntu() { sources.ubuntu.to_string() } else { format!("{:?}", sources.debian) };
    let name = format!("apt-lists/{base}/{ARCHITECTURE}/{}", Digest::of(mirror).hex());
    let is_fresh = |named: &Named| Timestamp::now().duration_since(named.since) < MAX_AGE;
    let mut known = session.lease.find(&name)?;
    if !known.as_ref().is_some_and(is_fresh) && !session.pins.policy.offline {
        let _lock = session.exclusively(&name, "apt's lists")?;
        known = session.lease.find(&name)?;
        if !known.as_ref().is_some_and(is_fresh) {
            let content = match Suite::of_base(session, base).and_then(|suites| fetch(session, suites)) {
                Ok(suites) => Some(Content::Tree(store(session, &suites, false)?.0)),
                Err(error @ Error::Download { .. }) => {
                    session.warn(format!("apt's package lists could not be refreshed: {error}"));
                    known.map(|stale| stale.content)
                }
                Err(error) => return Err(error),
            };
            // Naming even stale lists again puts off the next attempt.
            content.map(|content| session.lease.set_name(&name, content)).transpose()?;
            known = session.lease.find(&name)?;
        }
    }
    Ok(known.map(|named| session.lease.checkout(LayerId(named.content.digest()))).transpose()?)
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
    files.sort();
    files.dedup();
    let entry = |path: &str, node| Entry { path: Path::new(path).into(), mtime: None, node };
    let directories = ["etc", "etc/apt", "var", "var/lib", "var/lib/apt", "var/lib/apt/lists"];
    let directories = directories.map(|path| entry(path, Node::Directory { mode: 0o755, opaque: false }));
    let files = files
        .into_iter()
        .map(|(path, (digest, size))| entry(&path, Node::File { mode: 0o644, size, digest, crc: None }));
    let digest = batch.add_tree(&Tree::new(files.chain(directories).collect())?)?;
    batch.commit(Content::Tree(digest))?;
    Ok(LayerId(digest))
}

/// Where apt keeps its copy of the file at `address`.
fn list_path(address: &str) -> String {
    let (site, path) = address.split_once("://").unwrap_or_default().1.split_once('/').unwrap_or_default();
    let host = site.rsplit('@').next().unwrap_or_default().replace(['[', ']'], "");
    let escape = |byte: u8| match byte {
        b'/' => "_".into(),
        _ if !byte.is_ascii_graphic() || br#"\|{}[]<>"^~_=!@#$%&*"#.contains(&byte) => format!("%{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    format!(
        "var/lib/apt/lists/{}",
        percent_decode_str(&format!("{host}/{path}")).map(escape).collect::<String>()
    )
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
