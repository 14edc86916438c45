//! A release's package lists, each verified back to a signature.

use std::collections::HashMap;
use std::io::BufReader;
use std::path::Path;

use deb822_fast::Paragraph;
use jiff::Timestamp;
use liblzma::read::XzDecoder;
use percent_encoding::percent_decode_str;
use repro_cache::{Content, Entry, Node, Tree};
use repro_model::{Digest, LayerId};
use url::Url;

use super::base::{ARCHITECTURE, Base};
use super::index::Index;
use super::{Mirror, signature};
use crate::download::{self, Download, shown};
use crate::{Error, NetworkError, Result, Session};

/// Ubuntu's runners have `universe` and `multiverse` too.
const COMPONENTS: [&str; 3] = ["main", "contrib", "non-free"];
const MAX_RELEASE_BYTES: u64 = 16 << 20;

pub struct Archive(Vec<Suite>);

struct Suite {
    root: Url,
    name: String,
    in_release: Vec<u8>,
    /// The uncompressed `Packages` files, in the order of [`COMPONENTS`]. The lease holds them.
    lists: Vec<Download>,
}

impl Archive {
    pub fn fetch(session: &Session, base: Base, mirror: &Mirror) -> Result<Self> {
        let (main, security) = mirror.addresses();
        let suites = [(&main, ""), (&main, "-updates"), (&security, "-security")];
        let fetch = |(root, suffix): &(&Url, &str)| {
            Suite::fetch(session, root, format!("{}{suffix}", base.codename()))
        };
        download::each(&suites, fetch).map(Self)
    }

    /// The packages of `main`.
    pub fn index(&self, session: &Session) -> Result<Index> {
        let mut index = Index::default();
        for suite in &self.0 {
            index.read(
                BufReader::new(session.lease.store().open_object(suite.lists[0].digest)?),
                &suite.root,
            )?;
        }
        Ok(index)
    }

    /// Stores a tree in which apt finds its sources, and its lists as after `apt-get update`.
    pub fn store_lists(&self, session: &Session) -> Result<LayerId> {
        let batch = session.lease.batch()?;
        let source = |suite: &Suite| format!("deb {} {} {}\n", suite.root, suite.name, COMPONENTS.join(" "));
        let sources: String = self.0.iter().map(source).collect();
        let mut files = vec![("etc/apt/sources.list".to_owned(), batch.add(sources.as_bytes())?)];
        for suite in &self.0 {
            files.push((list_path(&suite.url("InRelease")?), batch.add(suite.in_release.as_slice())?));
            files.extend(suite.lists.iter().map(|list| (list_path(&list.url), (list.digest, list.size))));
        }
        let entry = |path: &str, node| Entry { path: Path::new(path).into(), mtime: None, node };
        let directories = ["etc", "etc/apt", "var", "var/lib", "var/lib/apt", "var/lib/apt/lists"];
        let directories = directories.map(|path| entry(path, Node::Directory { mode: 0o755, opaque: false }));
        let files = files
            .into_iter()
            .map(|(path, (digest, size))| entry(&path, Node::File { mode: 0o644, size, digest }));
        let digest = batch.add_tree(&Tree::new(files.chain(directories).collect())?)?;
        batch.commit(Content::Tree(digest))?;
        Ok(LayerId(digest))
    }
}

impl Suite {
    fn fetch(session: &Session, root: &Url, name: String) -> Result<Self> {
        let mut suite = Self { root: root.clone(), name, in_release: Vec::new(), lists: Vec::new() };
        let url = suite.url("InRelease")?;
        suite.in_release = session.fetch(&url, MAX_RELEASE_BYTES)?;
        let untrusted = |cause: String| Error::Untrusted { url: shown(&url), cause };
        let text = signature::verified_text(&suite.in_release).map_err(|cause| untrusted(cause.into()))?;
        let release: Paragraph = text.parse().map_err(|error| untrusted(format!("{error}")))?;
        let field = |name| release.get(name).unwrap_or_default();
        if field("Codename") != suite.name {
            return Err(untrusted(format!("it describes `{}`, not `{}`", field("Codename"), suite.name)));
        }
        let expiry = jiff::fmt::rfc2822::parse(&field("Valid-Until").replace("UTC", "+0000"));
        if expiry.is_ok_and(|expiry| expiry.timestamp() < Timestamp::now()) {
            session.warn(format!(
                "the mirror is out of date: {} expired on {}",
                shown(&url),
                field("Valid-Until")
            ));
        }

        let files: HashMap<&str, (Digest, u64)> = field("SHA256").lines().filter_map(listed_file).collect();
        let file = |path: &str| {
            let (digest, size) =
                files.get(path).ok_or_else(|| Error::InvalidIndex(format!("no `{path}` is listed")))?;
            Ok::<_, Error>(Download { url: suite.url(path)?, digest: *digest, size: *size })
        };
        let list = |component| {
            let path = format!("{component}/binary-{ARCHITECTURE}/Packages");
            let plain = file(&path)?;
            if !session.lease.hold(Content::Object(plain.digest))? {
                unpack_list(session, &file(&format!("{path}.xz"))?, plain.digest)?;
            }
            Ok(plain)
        };
        suite.lists = COMPONENTS.into_iter().map(list).collect::<Result<_>>()?;
        Ok(suite)
    }

    fn url(&self, path: &str) -> Result<Url> {
        join(&self.root, &format!("dists/{}/{path}", self.name))
    }
}

fn join(root: &Url, path: &str) -> Result<Url> {
    root.join(path).map_err(|error| Error::InvalidIndex(format!("`{path}`: {error}")))
}

fn listed_file(line: &str) -> Option<(&str, (Digest, u64))> {
    let [digest, size, path] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    Some((path, (Digest::from_hex(digest).ok()?, size.parse().ok()?)))
}

fn unpack_list(session: &Session, packed: &Download, plain: Digest) -> Result<()> {
    // By its hash, a list stays the one that was signed even while the mirror updates.
    let url = join(&packed.url, &format!("by-hash/SHA256/{}", packed.digest.hex()))?;
    match session.download(&Download { url, ..packed.clone() }) {
        Err(Error::Download { cause: NetworkError::Status(400..500), .. }) => session.download(packed)?,
        result => result?,
    }
    let batch = session.lease.batch()?;
    batch.add_expected(XzDecoder::new(session.lease.store().open_object(packed.digest)?), plain)?;
    Ok(batch.commit(Content::Object(plain))?)
}

/// Where apt keeps its copy of `url`.
fn list_path(url: &Url) -> String {
    let address =
        percent_decode_str(&url[url::Position::BeforeHost..]).decode_utf8_lossy().replace(['[', ']'], "");
    let escape = |byte: u8| match byte {
        b'/' => "_".into(),
        _ if !byte.is_ascii_graphic() || br#"\|{}<>"^~_=!@#$%&*"#.contains(&byte) => format!("%{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    format!("var/lib/apt/lists/{}", address.bytes().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_are_named_as_apt_names_them() {
        let url = "https://user:word@m.example:8443/my_mirror/dists/trixie/InRelease".parse().unwrap();
        assert_eq!(
            super::list_path(&url),
            "var/lib/apt/lists/m.example:8443_my%5fmirror_dists_trixie_InRelease"
        );
    }
}
