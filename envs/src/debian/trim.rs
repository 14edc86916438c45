//! Cuts apt's lists down to some of their packages, for a thin bundle.

use std::io::{BufRead, BufReader};

use repro_cache::{Content, Entry, Lease, Node, Tree};
use repro_model::LayerId;

use super::lists::{APT_HOST, APT_LISTS};
use crate::Result;

/// Stores a copy of a tree of lists in which only the packages that `is_kept` names remain.
///
/// Only the lists that name the recorder change. They are not signed, so their release files can follow.
pub fn trim_lists(lease: &Lease, lists: LayerId, is_kept: &dyn Fn(&str) -> bool) -> Result<LayerId> {
    let store = lease.store();
    let mut entries = store.read_tree(lists.0)?.entries().to_vec();
    let start = format!("{APT_LISTS}/{APT_HOST}_");
    let object_of = |entry: &Entry, end: &str| {
        let path = entry.path.to_string_lossy();
        entry.node.object().filter(|_| path.starts_with(&start) && path.ends_with(end))
    };
    let batch = lease.batch()?;
    let mut changes = Vec::new();
    for entry in &mut entries {
        let Some((old_digest, old_size)) = object_of(entry, "_Packages") else { continue };
        let kept = kept_stanzas(BufReader::new(store.open_object(old_digest)?), is_kept)?;
        let (digest, size) = batch.add(kept.as_slice())?;
        entry.node = Node::File { mode: 0o644, size, digest, crc: None };
        changes.push((format!(" {} {old_size} ", old_digest.hex()), format!(" {} {size} ", digest.hex())));
    }
    for entry in &mut entries {
        let Some((old_digest, _)) = object_of(entry, "_Release") else { continue };
        let text = String::from_utf8_lossy(&store.read_object(old_digest)?).into_owned();
        let text = changes.iter().fold(text, |text, (old, new)| text.replace(old, new));
        let (digest, size) = batch.add(text.as_bytes())?;
        entry.node = Node::File { mode: 0o644, size, digest, crc: None };
    }
    let tree = batch.add_tree(&Tree::new(entries)?)?;
    batch.commit(Content::Tree(tree))?;
    Ok(LayerId(tree))
}

fn kept_stanzas(mut list: impl BufRead, is_kept: &dyn Fn(&str) -> bool) -> std::io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    let mut stanza = Vec::new();
    let mut is_wanted = false;
    loop {
        let start = stanza.len();
        let count = list.read_until(b'\n', &mut stanza)?;
        let line = &stanza[start..];
        if let Some(name) = line.strip_prefix(b"Package:") {
            is_wanted = is_kept(String::from_utf8_lossy(name).trim());
        } else if count == 0 || line == b"\n" {
            if std::mem::take(&mut is_wanted) {
                kept.extend_from_slice(&stanza);
            }
            stanza.clear();
        }
        if count == 0 {
            return Ok(kept);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stanza_stays_or_goes_whole() {
        let list = "Package: a\nDepends: b\n\nVersion: 1\nPackage: b\n\nPackage: c\nDescription: x\n Package: a\n\nPackage: a\nVersion: 2";
        let kept = super::kept_stanzas(list.as_bytes(), &|name| name != "c").unwrap();
        let expected = "Package: a\nDepends: b\n\nVersion: 1\nPackage: b\n\nPackage: a\nVersion: 2";
        assert_eq!(String::from_utf8(kept).unwrap(), expected);
    }
}
