//! All that is known of a step's inputs before it runs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_cache::{LAYER_MTIME, OPAQUE};
use repro_containers::is_recorder_file;
use repro_core::{ACTIONS, EVENT_PATH, Glob, HOME, TEMP, glob};
use repro_envs::{CA_BUNDLE, LOCK_FILE};
use repro_model::{Digest, Facts};
use repro_sandbox::Command;
use rustix::fs::FileType;

use super::Inspector;
use super::survey::{Seen, survey};
use crate::handler::StepContext;
use crate::part::Part;
use crate::state::Variables;
use crate::tool_caches::CACHES;

/// The fact that tells which layers a step runs on.
const LAYERS: &str = "the layers below";
/// With more to read, working out the key could cost more than the step.
pub const MAX_BYTES: u64 = 2 << 30;
/// More files than this are told apart only by their folders.
const MAX_NAMED: usize = 2000;

/// In the root filesystem. No install reads these.
const BYPRODUCTS: [&str; 4] = ["/var/log", "/var/cache/ldconfig", "/run", CA_BUNDLE];

#[derive(Debug, thiserror::Error)]
#[error("its inputs and what earlier steps left are over 2 GiB")]
pub struct TooLarge;

/// Why a step may be stored.
#[derive(Clone, Copy)]
pub enum Ground<'g> {
    Installs,
    /// With the patterns of its `inputs`, one a line.
    Declared(&'g str),
}

#[derive(Default)]
pub struct Key {
    pub facts: Facts,
    /// The sources that `facts` has by name alone, with their sizes. Their contents count if the step opens them.
    pub unread: HashMap<PathBuf, u64>,
    /// The digests of the variables that differ from run to run. One counts if a file that the step opens names it.
    pub fleeting: BTreeMap<String, String>,
    /// How much was read for `facts`.
    pub bytes: u64,
    /// The sources that `inputs` covers, which the step may change.
    pub declared: HashSet<PathBuf>,
    /// The patterns of `inputs` that match nothing.
    pub unmatched: Vec<String>,
}

impl Key {
    /// Identifies the step within its job, and the layers that it runs on.
    pub fn place(&self, step: &StepContext) -> String {
        format!("{} {:?}", step.effects.tag(), self.facts.get(LAYERS))
    }

    fn add(&mut self, name: impl Into<String>, value: impl std::fmt::Debug) {
        let fact = self.facts.entry(name.into()).or_default();
        *fact = digest(format!("{fact} {value:?}"));
    }
}

/// A file, with the position of its folder among `places`.
type Found = (PathBuf, Seen, usize);

/// The runner's own files, which differ for each step.
pub fn is_runners(path: &Path) -> bool {
    let own = ["_step-", "_runner_file_commands", "_github_workflow", "_fetched", "_variables"];
    let is_own = |name: &str| own.iter().any(|start| name.starts_with(start));
    path.as_os_str()
        .as_bytes()
        .strip_prefix(TEMP.as_bytes())
        .is_some_and(|rest| rest.len() > 1 && rest[0] == b'/' && is_own(&String::from_utf8_lossy(&rest[1..])))
}

/// Whether the runner gives the variable another value in each run.
pub fn is_fleeting(name: &str, own: &Variables) -> bool {
    name.starts_with("GITHUB_") && !own.contains_key(name)
}

pub fn digest(text: impl AsRef<[u8]>) -> String {
    Digest::of(text).hex()[..32].into()
}

/// The kind and mode of what lies at `place` on the host, and where it leads if it is a link.
fn outside(place: &Path, seen: &Seen) -> io::Result<String> {
    let target = seen.kind().is_symlink().then(|| fs_err::read_link(place)).transpose()?;
    Ok(format!("{:o} {target:?}", seen.mode))
}

fn content(place: &Path, seen: &Seen) -> io::Result<String> {
    let inside = match seen.kind() {
        FileType::RegularFile => Digest::of_reader(fs_err::File::open(place)?)?.0.hex(),
        _ => rustix::fs::lgetxattr(place, OPAQUE, &mut [0]).is_ok().to_string(),
    };
    Ok(format!("{} {inside}", outside(place, seen)?))
}

/// Whether that came with a tool that was `copied` in, and is unchanged. In a later run, it lies in a layer.
pub fn is_of_tool(copied: &HashSet<PathBuf>, path: &Path, seen: &Seen) -> bool {
    (seen.kind().is_dir() || seen.mtime == LAYER_MTIME)
        && copied.contains(path.strip_prefix("/").unwrap_or(path))
}

impl Inspector<'_, '_> {
    /// Returns a test for the project's files as they were checked out, and for those of actions. All of those are watched.
    pub(super) fn is_source(&self) -> impl Fn(&Path, &Seen) -> bool + Sync + use<> {
        let mtime = self.job.run.started.into();
        let checked_out = self.history.checked_out;
        let workspace = self.workspace.to_owned();
        move |path, seen| {
            let is_untouched = seen.mtime == mtime && Some(seen.ctime) <= checked_out;
            is_untouched && path.starts_with(&workspace) || path.starts_with(ACTIONS)
        }
    }

    pub(super) fn shown(&self, path: &Path) -> String {
        match path.strip_prefix(self.workspace).unwrap_or(path).display().to_string() {
            within if within.is_empty() => "the workspace".into(),
            within => within,
        }
    }

    /// What a message calls one of that many files.
    pub(super) fn shown_among(&self, path: &Path, count: usize) -> String {
        let depth = if count > MAX_NAMED { self.workspace.iter().count() + 1 } else { usize::MAX };
        self.shown(&path.iter().take(depth).collect::<PathBuf>())
    }

    /// `own` is the step's `env` context. The error says why it has no key.
    pub(super) fn key_of(
        &self,
        ground: Ground,
        command: &Command,
        script: &str,
        own: &Variables,
    ) -> io::Result<Key> {
        let mut key = Key::default();
        let shell: Vec<&String> = command.arguments.iter().filter(|word| !word.contains(TEMP)).collect();
        key.add("the script", (script, shell, &command.directory, command.user));
        // The runner's tools come as they are called, so a result lists those that it needs.
        let tools = self.machine.environment.tool_layers();
        let mut layers = self.machine.environment.layer_ids();
        layers.retain(|layer| !tools.contains(layer));
        key.add(LAYERS, (&layers, self.job.spec.gpus.as_ref().map(|driver| &driver.version)));
        key.add("the kind of users", self.machine.ids().is_some());
        key.add("the day of --as-of", self.job.host.pins.as_of());
        // Another index may have another package under the same name.
        if let Some(indexes) = self.job.host.sources.indexes.identity() {
            key.add("your package indexes", indexes);
        }
        for (index, (name, root)) in self.history.below.iter().enumerate() {
            key.add(format!("the result of stored step {} ({name})", index + 1), root);
        }
        self.add_variables(&mut key, command, script, own);

        let is_source = self.is_source();
        let all = self.all_files(script)?;
        let mut holding = HashSet::new();
        for (path, ..) in all.iter().filter(|(path, seen, _)| is_source(path, seen)) {
            for above in path.ancestors().skip(1) {
                if !holding.insert(above) {
                    break;
                }
            }
        }
        // A folder of the checkout is none of an earlier step's making, whatever that has put into it.
        let is_of_checkout = |(path, seen, _): &&Found| {
            is_source(path, seen)
                || holding.contains(path.as_path())
                || seen.kind().is_dir() && path.ends_with(".git")
        };
        let (mut sources, left): (Vec<&Found>, Vec<&Found>) = all.iter().partition(is_of_checkout);
        if let Ground::Declared(patterns) = ground {
            key.add("the processor", repro_core::hardware::describe(None, Default::default()).features);
            let glob = self.glob(patterns)?;
            let matched = self.matches_of(patterns, &mut key.unmatched)?;
            let is_input = |(path, seen, _): &mut &Found| {
                !seen.kind().is_dir() && (matched.contains(&seen.inode) || glob.test(path, false).0)
            };
            let inputs: Vec<&Found> = sources.extract_if(.., is_input).collect();
            key.declared = inputs.iter().map(|(path, ..)| path.clone()).collect();
            self.add_contents(&mut key, inputs, "")?;
        }
        self.add_contents(&mut key, left, "what an earlier step left at ")?;
        self.add_names(&mut key, sources, script)?;
        Ok(key)
    }

    fn add_variables(&self, key: &mut Key, command: &Command, script: &str, own: &Variables) {
        for (name, value) in &command.env {
            let is_fleeting = is_fleeting(name, own);
            let value = match value.as_str() {
                EVENT_PATH if is_fleeting => digest(self.job.spec.payload.to_string()),
                // The files that take a step's outputs begin empty.
                path if is_fleeting && is_runners(path.as_ref()) => continue,
                value => digest(value),
            };
            if is_fleeting && !script.contains(name) {
                key.fleeting.insert(name.clone(), value);
            } else {
                key.add(format!("the variable {name}"), value);
            }
        }
    }

    fn glob(&self, patterns: &str) -> io::Result<Glob> {
        Glob::new(patterns, self.workspace, HOME.as_ref()).map_err(io::Error::other)
    }

    /// The inodes of what the patterns match, so that a file is known by whichever link it was reached.
    fn matches_of(&self, patterns: &str, unmatched: &mut Vec<String>) -> io::Result<HashSet<u64>> {
        let sandbox = self.machine.files();
        let mut idle = Vec::new();
        for line in glob::lines(patterns).filter(|line| !line.starts_with('!')) {
            idle.push((line, self.glob(line)?));
        }
        let mut inodes = HashSet::new();
        self.glob(patterns)?.walk(sandbox, true, &mut |path, _| {
            let found = sandbox.metadata(path)?;
            idle.retain(|(_, pattern)| !pattern.test(path, found.is_dir()).0);
            inodes.insert(found.ino());
            Ok(())
        })?;
        unmatched.extend(idle.into_iter().map(|(line, _)| line.to_owned()));
        Ok(inodes)
    }

    /// `label` goes before each file's name in a message.
    fn add_contents(&self, key: &mut Key, mut files: Vec<&Found>, label: &str) -> io::Result<()> {
        key.bytes += files.iter().map(|(_, seen, _)| seen.size).sum::<u64>();
        if key.bytes > MAX_BYTES {
            return Err(io::Error::other(TooLarge));
        }
        files.par_sort_by(|left, right| left.0.cmp(&right.0));
        let places = self.places();
        let read = |(path, seen, place): &&Found| {
            let (folder, top, turn) = &places[*place];
            Ok((*turn, content(&folder.join(path.strip_prefix(top).unwrap_or(path)), seen)?))
        };
        let contents: Vec<(usize, String)> = files.par_iter().map(read).collect::<io::Result<_>>()?;
        for ((path, ..), content) in files.iter().zip(contents) {
            key.add(format!("{label}{}", self.shown_among(path, files.len())), (path, content));
        }
        Ok(())
    }

    /// inotify does not tell of a `stat`, nor of an `open` that fails. So a step could have looked for any name.
    fn add_names(&self, key: &mut Key, sources: Vec<&Found>, script: &str) -> io::Result<()> {
        let places = self.places();
        let mut folders: BTreeMap<&std::ffi::OsStr, Vec<String>> = BTreeMap::new();
        for (path, seen, place) in sources {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            if seen.kind().is_file() {
                key.unread.insert(path.clone(), seen.size);
            }
            // The first run writes the lock, and the second is to reuse what that stored.
            if name == LOCK_FILE {
                continue;
            }
            let (folder, top, _) = &places[*place];
            let outside = outside(&folder.join(path.strip_prefix(top).unwrap_or(path)), seen)?;
            // As for `test -s FILE`. To count every size would be to count nearly every edit.
            let is_named = seen.kind().is_file() && script.contains(&*name.to_string_lossy());
            let entry = format!("{name:?} {outside} {:?}", is_named.then_some(seen.size));
            folders.entry(parent.as_os_str()).or_default().push(entry);
        }
        let count = folders.len();
        for (folder, mut entries) in folders {
            entries.sort();
            key.add(
                format!("the list of files in {}", self.shown_among(folder.as_ref(), count)),
                (folder, entries),
            );
        }
        Ok(())
    }

    /// The host's folders with all that is no stored result, where steps see each, and how many results lie below it.
    fn places(&self) -> Vec<(PathBuf, PathBuf, usize)> {
        let folders = self.machine.folders().iter();
        let mut all: Vec<_> = folders.map(|bind| (bind.source.clone(), bind.target.clone(), 0)).collect();
        let mut below = 0;
        for part in self.machine.stack() {
            match part {
                Part::Upper(upper) if !self.history.uppers.contains(&upper) => {
                    all.push((upper, "/".into(), below))
                }
                Part::Upper(_) => below += 1,
                Part::Stored(repro_model::Slice::Layer(id)) => {
                    below += usize::from(self.history.below.iter().any(|(_, root)| *root == id.0))
                }
                Part::Stored(_) => {}
            }
        }
        all
    }

    /// The sources, and what earlier steps left.
    fn all_files(&self, script: &str) -> io::Result<Vec<Found>> {
        let unread: Vec<PathBuf> = CACHES
            .iter()
            // `pip install -f $HOME/.cache/pip` takes more than speed from there.
            .filter(|name| !script.contains(*name))
            .map(|name| Path::new(HOME).join(name))
            .chain(BYPRODUCTS.map(PathBuf::from))
            .collect();
        let workspace = self.workspace;
        let counts = |path: &Path, seen: &Seen| {
            let is_unread = || unread.iter().any(|one| one.as_os_str() == path.as_os_str());
            let is_one_of = |names: &[&str]| names.iter().any(|name| path.ends_with(name));
            let is_ignored = if path.parent().is_some_and(|parent| parent.ends_with(".git")) {
                // A step that reads a repository in the workspace is not stored. Any other is known by its refs.
                path.starts_with(workspace)
                    || !is_one_of(&["HEAD", "packed-refs", "refs", "reftable", "config"])
            } else {
                seen.kind().is_dir() && is_one_of(&["__pycache__", ".ccache"])
            };
            !is_ignored && !is_unread() && !is_runners(path)
        };
        let mut all = Vec::new();
        for (index, (folder, top, _)) in self.places().iter().enumerate() {
            let is_kept = |(path, seen): &(PathBuf, Seen)| match seen.kind().is_dir() {
                _ if is_of_tool(&self.machine.copied, path, seen) => false,
                // These are there only for what they hold.
                true => !unread.iter().any(|one| one.starts_with(path)),
                false => index < 2 || !is_recorder_file(path.strip_prefix("/").unwrap_or(path)),
            };
            all.extend(
                survey(folder, top, &counts)?
                    .into_iter()
                    .filter(is_kept)
                    .map(|(path, seen)| (path, seen, index)),
            );
        }
        Ok(all)
    }
}
