//! Finds out how two builds of a layer differ, and which packages are at fault.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use repro_cache::{Content, Entry, Lease, Node, Store, Tree};
use repro_model::{Hasher, LayerId, Package};
use serde::{Deserialize, Serialize};

use crate::Result;

/// How many files a warning lists.
const SHOWN: usize = 10;

/// A layer's paths, each with what it is and the package that brought it. As text it is one path a
/// line, so that listings from two machines can be compared.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Listing(BTreeMap<String, Listed>);

#[derive(Debug, PartialEq, Serialize)]
struct Listed {
    content: String,
    package: Option<String>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Difference {
    /// `added`, `removed` or `changed`.
    pub change: &'static str,
    pub path: String,
    pub package: Option<String>,
}

impl Listing {
    /// Lists the files of a stored layer.
    pub fn of(store: &Store, layer: LayerId) -> Result<Self> {
        let tree = store.read_tree(layer.0)?;
        let owners = owners(store, &tree)?;
        let listed = |Entry { path, node, .. }: &Entry| {
            let content = match node {
                Node::File { mode, digest, .. } => format!("file {mode:o} {}", digest.hex()),
                Node::Directory { mode, opaque } => {
                    format!("directory {mode:o}{}", if *opaque { " opaque" } else { "" })
                }
                Node::Link(target) => format!("link {}", escaped(target)),
                Node::Deleted => "deleted".into(),
            };
            let package = owners.get(path).filter(|_| !matches!(node, Node::Directory { .. })).cloned();
            (format!("/{}", escaped(path)), Listed { content, package })
        };
        Ok(Self(tree.entries().iter().map(listed).collect()))
    }

    /// Parses the text that [`fmt::Display`] writes. The error is the number of the malformed line.
    pub fn parse(text: &str) -> Result<Self, usize> {
        let entry = |(index, line): (usize, &str)| match line.split('\t').collect::<Vec<_>>()[..] {
            [path, content, package] => Ok((
                path.into(),
                Listed { content: content.into(), package: (package != "-").then(|| package.into()) },
            )),
            _ => Err(index + 1),
        };
        text.trim_start_matches('\u{feff}').lines().enumerate().map(entry).collect::<Result<_, _>>().map(Self)
    }

    pub fn differences(&self, after: &Self) -> Vec<Difference> {
        let difference = |path: &String| {
            let (change, listed) = match (self.0.get(path), after.0.get(path)) {
                (Some(old), Some(new)) => (Some("changed").filter(|_| old.content != new.content)?, new),
                (Some(old), None) => ("removed", old),
                (None, new) => ("added", new?),
            };
            Some(Difference { change, path: path.clone(), package: listed.package.clone() })
        };
        self.0
            .keys()
            .chain(after.0.keys())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter_map(difference)
            .collect()
    }

    /// Computes a short checksum of each package's installed files.
    fn checksums(&self) -> HashMap<String, String> {
        let mut hashers: HashMap<&str, Hasher> = HashMap::new();
        for (path, listed) in &self.0 {
            if let Some(package) = &listed.package {
                hashers
                    .entry(package)
                    .or_default()
                    .update(format!("{path}\t{}\n", listed.content).as_bytes());
            }
        }
        hashers
            .into_iter()
            .map(|(package, hasher)| (package.into(), hasher.finish().hex()[..8].into()))
            .collect()
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (path, listed) in &self.0 {
            writeln!(out, "{path}\t{}\t{}", listed.content, listed.package.as_deref().unwrap_or("-"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:8}{}", self.change, self.path)?;
        if let Some(package) = &self.package {
            write!(out, " ({package})")?;
        }
        Ok(())
    }
}

fn escaped(path: &Path) -> String {
    path.as_os_str().as_encoded_bytes().escape_ascii().to_string()
}

/// Finds the package that owns each path, from the records that dpkg, conda and pip keep in the layer.
fn owners(store: &Store, tree: &Tree) -> Result<HashMap<PathBuf, String>> {
    #[derive(Default, Deserialize)]
    struct CondaRecord {
        name: String,
        files: Vec<PathBuf>,
    }
    let mut owners = HashMap::new();
    for Entry { path, node, .. } in tree.entries() {
        let Node::File { digest, .. } = node else { continue };
        let Some(folder) = path.parent() else { continue };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let above = folder.parent().unwrap_or(folder);
        let text =
            || Ok::<_, crate::Error>(String::from_utf8_lossy(&store.read_object(*digest)?).into_owned());
        if let Some(package) = name.strip_suffix(".list").filter(|_| folder == "var/lib/dpkg/info") {
            let package = package.split(':').next().unwrap_or_default();
            for line in text()?.lines().map(|line| line.trim_start_matches('/')) {
                // Older packages list paths that lead into /usr through a link.
                owners.extend(
                    [line.into(), Path::new("usr").join(line)].map(|path| (path, package.to_owned())),
                );
            }
        } else if (folder.ends_with("conda-meta") || folder.ends_with(".conda-meta"))
            && name.ends_with(".json")
        {
            let record: CondaRecord = serde_json::from_str(&text()?).unwrap_or_default();
            owners.extend(record.files.iter().map(|file| (above.join(file), record.name.clone())));
        } else if name == "RECORD" && folder.extension().is_some_and(|extension| extension == "dist-info") {
            let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
            let package = repro_model::normalised(folder_name.split('-').next().unwrap_or_default());
            for file in text()?.lines().filter_map(|line| line.split(',').next()) {
                // conda's record of the same file, which sorts first, wins.
                owners.entry(above.join(file)).or_insert_with(|| package.clone());
            }
        }
    }
    Ok(owners)
}

/// Gives each pin the checksum of the files that its package installed in `layer`.
pub(crate) fn add_checksums(store: &Store, layer: LayerId, packages: &mut [Package]) -> Result<()> {
    let name = format!("checksums/{}", layer.0.hex());
    let lease = store.lease()?;
    let checksums: HashMap<String, String> = match lease.find(&name)? {
        Some(known) => {
            serde_json::from_slice(&store.read_object(known.content.digest())?).unwrap_or_default()
        }
        None => {
            let checksums = Listing::of(store, layer)?.checksums();
            let batch = lease.batch()?;
            let content =
                Content::Object(batch.add(serde_json::to_vec(&checksums).unwrap_or_default().as_slice())?.0);
            batch.commit(content)?;
            lease.set_name(&name, content)?;
            checksums
        }
    };
    for package in packages {
        package.installed = checksums.get(&package.name).cloned();
    }
    Ok(())
}

/// Explains why the `built` layer differs from the `expected` one in the lock.
pub(crate) fn explain(
    lease: &Lease,
    role: &str,
    expected: LayerId,
    built: LayerId,
    pins: &[Package],
) -> Result<String> {
    let mut rebuilt = pins.to_vec();
    add_checksums(lease.store(), built, &mut rebuilt)?;
    let changed = rebuilt.iter().zip(pins).filter(|(new, old)| new.installed != old.installed);
    let changed: Vec<&str> = changed.map(|(package, _)| package.name.as_str()).collect();
    let fault =
        if changed.is_empty() { "files that install scripts wrote".into() } else { changed.join(", ") };
    let mut message = format!("the {role} layer differs from the one in repro.lock, because of {fault}");
    if lease.hold(Content::Tree(expected.0))? {
        let differences =
            Listing::of(lease.store(), expected)?.differences(&Listing::of(lease.store(), built)?);
        message.extend(differences.iter().take(SHOWN).map(|difference| format!("\n  {difference}")));
        message += &format!("\nTo list all files, run `repro layer diff {} {}`", expected.0, built.0);
    } else {
        message += &format!(
            "\nTo list the files, run `repro layer files {} > listing` where the lock was made, and here `repro layer diff listing {}`",
            expected.0, built.0
        );
    }
    Ok(message)
}
