//! Gives an install step a head start, from what the same step installed under other pins.
//!
//! A wheel's files do not depend on which other packages are installed. So the pinned ones that earlier runs have
//! are put in place first. The step then runs all the same: its installer checks that they fit together, and adds the
//! rest. It may still end with a package that it would not have installed, so such a run only guides a search.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use repro_cache::{Content, Entry, Lease, Tree};
use repro_core::Result;
use repro_model::{Digest, Package, SOURCE, StepPins, StoredStep, normalised};

use crate::tool_caches::CACHES;

/// What the install steps of several runs of one job have left.
#[derive(Default)]
pub struct InstallPool {
    donors: Mutex<Vec<Donor>>,
}

/// A job adds its steps' results to the pool, and takes from it only if `may_draw` is set.
#[derive(Clone, Copy)]
pub struct PoolAccess<'a> {
    pub pool: &'a InstallPool,
    pub may_draw: bool,
}

/// A file or a folder, with the position of its tree among a result's root, home folder and `/tmp`.
type Placed = (usize, Entry);

/// The result of one step in one run.
struct Donor {
    /// Identifies the step, and the layers that it ran on.
    place: String,
    step: StoredStep,
    distributions: Vec<Distribution>,
    /// All that belongs to no distribution, such as a virtual environment. A step that had a head start has `None`.
    rest: Option<Vec<Placed>>,
}

struct Distribution {
    pin: Package,
    entries: Vec<Placed>,
}

fn parts(step: &StoredStep) -> [Digest; 3] {
    [step.root, step.folders[0], step.folders[1]]
}

impl InstallPool {
    fn donors(&self) -> MutexGuard<'_, Vec<Donor>> {
        self.donors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds the result of a step that installed from PyPI alone. `is_whole` says that the step had no head start.
    pub(crate) fn add(&self, lease: &Lease, place: String, step: &StoredStep, is_whole: bool) -> Result<()> {
        let StepPins { apt, conda, pypi, downloads, .. } = &step.met;
        if pypi.is_empty() || !apt.is_empty() || !conda.is_empty() || !downloads.is_empty() {
            return Ok(());
        }
        let mut distributions = Vec::new();
        let mut rest = Vec::new();
        for (part, digest) in parts(step).into_iter().enumerate() {
            let tree = lease.store().read_tree(digest)?;
            let mut claimed = HashSet::new();
            for (pin, folder, record) in tree.entries().iter().filter_map(|entry| record_of(entry, pypi)) {
                let paths = with_parents(listed_paths(&lease.store().read_object(record)?, folder));
                let entries = paths.iter().filter_map(|path| Some((part, tree.get(path)?.clone())));
                distributions.push(Distribution { pin: pin.clone(), entries: entries.collect() });
                claimed.extend(paths);
            }
            // Leftover bytecode would keep the folder of a package that is gone, and Python would import that.
            let is_byproduct = |path: &Path| {
                path.iter().any(|name| name == "__pycache__")
                    || CACHES.iter().any(|cache| path.starts_with(cache))
            };
            let others = tree.entries().iter().map(|entry| entry.path.clone());
            let others = with_parents(others.filter(|path| !claimed.contains(path) && !is_byproduct(path)));
            rest.extend(others.iter().filter_map(|path| Some((part, tree.get(path)?.clone()))));
        }
        self.donors().push(Donor {
            place,
            step: step.clone(),
            distributions,
            rest: is_whole.then_some(rest),
        });
        Ok(())
    }

    /// Puts together what the step is known to install under these pins. Only its files and `met` are meant for use.
    pub(crate) fn draw(&self, lease: &Lease, place: &str, pins: &StepPins) -> Result<Option<StoredStep>> {
        let all = self.donors();
        let donors: Vec<&Donor> = all.iter().filter(|donor| donor.place == place).collect();
        let Some((first, rest)) = donors.iter().find_map(|donor| Some((donor, donor.rest.as_ref()?))) else {
            return Ok(None);
        };
        for tree in donors.iter().flat_map(|donor| parts(&donor.step)) {
            if !lease.hold(Content::Tree(tree))? {
                return Ok(None);
            }
        }
        // A package that some mix went without may not be needed in this one either.
        let is_always_there = |name: &str| {
            let mut whole = donors.iter().filter(|donor| donor.rest.is_some());
            whole.all(|donor| donor.distributions.iter().any(|one| one.pin.name == name))
        };
        let is_only_pin = |pin: &Package| pins.pypi.iter().filter(|other| other.name == pin.name).eq([pin]);
        let mut chosen = BTreeMap::new();
        for found in donors.iter().flat_map(|donor| &donor.distributions) {
            if found.pin.build != SOURCE && is_only_pin(&found.pin) && is_always_there(&found.pin.name) {
                chosen.entry(&found.pin.name).or_insert(found);
            }
        }

        let mut files = BTreeMap::<(usize, &Path), &Entry>::new();
        for (part, entry) in chosen.values().flat_map(|found| &found.entries) {
            let earlier = files.insert((*part, &entry.path), entry);
            // Where two packages have a file of one name, only the installer knows which of them wins.
            let is_bytecode = entry.path.extension().is_some_and(|kind| kind == "pyc");
            if !is_bytecode && earlier.is_some_and(|earlier| earlier.node.object() != entry.node.object()) {
                return Ok(None);
            }
        }
        for (part, entry) in rest {
            files.entry((*part, &entry.path)).or_insert(entry);
        }
        let tree = |wanted: usize| {
            let entries =
                files.iter().filter(|((part, _), _)| *part == wanted).map(|(_, entry)| (*entry).clone());
            lease.add_tree(&Tree::new(entries.collect())?)
        };
        let (Ok(root), Ok(home), Ok(tmp)) = (tree(0), tree(1), tree(2)) else { return Ok(None) };
        let met = StepPins {
            pypi: chosen.values().map(|found| found.pin.clone()).collect(),
            ..StepPins::default()
        };
        Ok(Some(StoredStep { root, folders: [home, tmp], met, ..first.step.clone() }))
    }
}

/// If the entry is the `RECORD` of one of these packages, returns that pin, the folder that it is installed in, and
/// the file's content.
fn record_of<'e, 'p>(
    entry: &'e Entry,
    pins: &'p BTreeSet<Package>,
) -> Option<(&'p Package, &'e Path, Digest)> {
    let folder = entry.path.parent().filter(|_| entry.path.ends_with("RECORD"))?;
    let (name, version) = folder.file_name()?.to_str()?.strip_suffix(".dist-info")?.rsplit_once('-')?;
    let site =
        folder.parent().filter(|site| site.ends_with("site-packages") || site.ends_with("dist-packages"))?;
    let pin = pins.iter().find(|pin| pin.name == normalised(name) && pin.version == version)?;
    Some((pin, site, entry.node.object()?.0))
}

/// Reads the paths in a `RECORD`, which are relative to `site`, and may lead above it.
fn listed_paths(record: &[u8], site: &Path) -> Vec<PathBuf> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(record);
    let rows = reader.records().map_while(std::result::Result::ok);
    rows.filter_map(|row| repro_core::plain_path(&site.join(row.get(0)?))).collect()
}

fn with_parents(paths: impl IntoIterator<Item = PathBuf>) -> HashSet<PathBuf> {
    let mut all = HashSet::new();
    for path in paths {
        for above in path.ancestors().filter(|above| !above.as_os_str().is_empty()) {
            if !all.insert(above.to_owned()) {
                break;
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use repro_cache::{Node, Store};

    use super::*;

    /// Makes the result of a step that installed each `NAME VERSION [FILE...]` in a virtual environment.
    fn result(lease: &Lease, packages: &[&str]) -> StoredStep {
        let batch = lease.batch().unwrap();
        let file = |path: String, content: &str| {
            let (digest, size) = batch.add(content.as_bytes()).unwrap();
            Entry::new(path, Node::File { mode: 0o644, size, digest, crc: None })
        };
        let mut entries = vec![file("env/pyvenv.cfg".into(), "")];
        for package in packages {
            let [name, version, more @ ..] = &package.split(' ').collect::<Vec<_>>()[..] else { panic!() };
            let record = format!("{name}-{version}.dist-info/RECORD");
            let module = format!("{name}/v{version}.py");
            let own: Vec<&str> = more.iter().copied().chain([module.as_str()]).collect();
            let listed: String = own.iter().map(|path| format!("\"{path}\",,\r\n")).collect();
            let listed = format!("{listed}{record},,\r\n../bin/{name},,\r\n");
            entries.push(file(format!("env/site-packages/{record}"), &listed));
            entries.push(file(format!("env/bin/{name}"), package));
            entries.push(file(format!("env/site-packages/{name}/__pycache__/late.pyc"), ""));
            entries.extend(own.iter().map(|path| file(format!("env/site-packages/{path}"), package)));
        }
        let root = batch.add_tree(&Tree::with_parents(entries).unwrap()).unwrap();
        batch.commit(Content::Tree(root)).unwrap();
        let empty = lease.add_tree(&Tree::default()).unwrap();
        let step = serde_json::json!({
            "key": {}, "met": pins(packages), "duration_ms": 0, "root": root, "folders": [empty, empty],
            "deleted": [[], []], "is_renewed": false, "env": {}, "path": [], "outputs": {}, "annotations": [],
            "exchanges": [],
        });
        serde_json::from_value(step).unwrap()
    }

    fn pins(packages: &[&str]) -> StepPins {
        let pin = |package: &&str| {
            let [name, version, ..] = package.split(' ').collect::<Vec<_>>()[..] else { panic!() };
            Package::new(name, version, "py3-none-any", "pypi", name, 1, Digest::of([name, version].concat()))
        };
        StepPins { pypi: packages.iter().map(pin).collect(), ..StepPins::default() }
    }

    #[test]
    fn a_mix_has_the_files_of_its_pins_and_no_others() {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let pool = InstallPool::default();
        for packages in [&["a 1", "b 1 both", "c 1", "old 1"][..], &["a 2 both", "b 2", "c 2"]] {
            pool.add(&lease, "step".into(), &result(&lease, packages), true).unwrap();
        }
        let files = |place, packages: &[&str]| {
            let step = pool.draw(&lease, place, &pins(packages)).unwrap()?;
            let tree = store.read_tree(step.root).unwrap();
            let paths = tree
                .entries()
                .iter()
                .map(|entry| entry.path.to_str().unwrap().replace("env/site-packages", ""));
            Some(paths.filter(|path| !path.is_empty()).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(
            files("step", &["a 1", "b 2", "c 1.5", "old 1"]).unwrap(),
            "env env/bin env/bin/a env/bin/b env/pyvenv.cfg /a /a/v1.py /a-1.dist-info /a-1.dist-info/RECORD \
             /b /b/v2.py /b-2.dist-info /b-2.dist-info/RECORD"
        );
        assert_eq!(files("step", &["a 2", "b 1"]), None);
        assert_eq!(files("another step", &["a 1"]), None);
    }
}
