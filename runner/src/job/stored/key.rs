//! All that a step's result depends on, but for its pins.

use std::collections::HashSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use repro_cache::OPAQUE;
use repro_envs::CA_BUNDLE;
use repro_model::{Digest, Facts};
use repro_sandbox::{Command, Files};
use rustix::fs::FileType;

use super::survey::{Seen, survey};
use crate::actions::plain_path;
use crate::github::{HOME, TEMP};
use crate::glob::Glob;
use crate::installs::Install;
use crate::job::Job;
use crate::job::machine::Part;

/// With more to read, working out the key could cost more than the step.
const MAX_BYTES: u64 = 2 << 30;
/// More files than this are told apart only by their folders.
const MAX_NAMED: usize = 2000;

/// In the home folder. What these hold makes tools quicker, and changes no result.
const CACHES: [&str; 8] = [
    ".cache/pip",
    ".cache/uv",
    ".cache/ccache",
    ".cache/sccache",
    ".ccache",
    ".npm",
    "conda_pkgs_dir",
    ".conda/pkgs",
];
/// In the root filesystem. No install reads these.
const BYPRODUCTS: [&str; 4] = ["/var/log", "/var/cache/ldconfig", "/run", CA_BUNDLE];
/// The paths that these name are read too.
const SETTINGS: [&str; 3] = ["pip.conf", "uv.toml", ".condarc"];

/// Why a step may be stored.
pub enum Ground {
    Installs(Install),
    Declared(Glob),
}

#[derive(Default)]
pub struct Key {
    pub facts: Facts,
    /// The project's files that it covers.
    pub sources: HashSet<PathBuf>,
}

/// The runner's own files, which differ for each step.
pub fn is_runners(path: &Path) -> bool {
    let own = ["_step-", "_runner_file_commands", "_github_workflow", "_fetched", "_variables"];
    let is_own = |name: &str| own.iter().any(|start| name.starts_with(start));
    path.as_os_str()
        .as_bytes()
        .strip_prefix(TEMP.as_bytes())
        .is_some_and(|rest| rest.len() > 1 && rest[0] == b'/' && is_own(&String::from_utf8_lossy(&rest[1..])))
}

/// Whether it differs from run to run. It counts only for a script that names it.
fn is_fleeting(name: &str) -> bool {
    name.starts_with("GITHUB_") && name != "GITHUB_TOKEN" || name == "SOURCE_DATE_EPOCH"
}

fn digest(text: impl AsRef<[u8]>) -> String {
    Digest::of(text).hex()[..32].into()
}

/// What lies at `place` on the host. A link counts with the file that it leads to in the sandbox.
fn content(place: &Path, path: &Path, seen: &Seen, sandbox: Option<&Files>) -> io::Result<String> {
    let read = |file| Digest::of_reader(file).map(|(digest, _)| digest.hex());
    let content = match seen.kind() {
        FileType::RegularFile => read(std::fs::File::open(place)?)?,
        FileType::Symlink => {
            let file = sandbox.and_then(|files| files.open(path).ok()).map(read).transpose()?;
            format!("{:?} {file:?}", std::fs::read_link(place)?)
        }
        _ => rustix::fs::lgetxattr(place, OPAQUE, &mut [0]).is_ok().to_string(),
    };
    Ok(format!("{:o} {content}", seen.mode))
}

impl Job<'_> {
    /// Whether it is one of the project's files, or an action's, as it was checked out.
    pub(super) fn is_source(&self) -> impl Fn(&Path, &Seen) -> bool + Sync + use<> {
        let (mtime, checked_out) = (self.record.started.into(), self.stored.checked_out);
        let (workspace, actions) = (self.state.workspace().to_owned(), Path::new(HOME).join("work/_actions"));
        move |path, seen| {
            let is_untouched = seen.mtime == mtime && Some(seen.ctime) <= checked_out;
            is_untouched && path.as_os_str().as_bytes().starts_with(workspace.as_os_str().as_bytes())
                || path.starts_with(&actions)
        }
    }

    /// The error says why it has none.
    pub(super) fn key_of(&self, ground: &Ground, command: &Command, script: &str) -> io::Result<Key> {
        let (mut key, directory) = (Key::default(), Path::new(&command.directory));
        let mut add = |name: String, value: &dyn std::fmt::Debug| {
            _ = key.facts.insert(name, digest(format!("{value:?}")))
        };
        let shell: Vec<&String> = command.arguments.iter().filter(|word| !word.contains(TEMP)).collect();
        add("the script".into(), &(script, shell, directory, command.user));
        add(
            "the layers below".into(),
            &(&self.record.layers, self.gpus.as_ref().map(|driver| &driver.version)),
        );
        add("the day of --as-of".into(), &self.request.runner.options.pins.as_of());
        for (index, (name, root)) in self.stored.below.iter().enumerate() {
            add(format!("the result of stored step {} ({name})", index + 1), root);
        }
        let counts = |(name, value): &&(String, String)| {
            !is_fleeting(name) || script.contains(name) && !is_runners(value.as_ref())
        };
        let variables: Vec<_> = command.env.iter().filter(counts).collect();
        variables.iter().for_each(|(name, value)| add(format!("the variable {name}"), value));
        let shown =
            |path: &Path| path.strip_prefix(self.state.workspace()).unwrap_or(path).display().to_string();
        let mut texts = Vec::new();
        match ground {
            Ground::Installs(Install { words, files }) => {
                files.iter().for_each(|(path, content)| add(shown(path), content));
                texts.extend(
                    variables
                        .iter()
                        .filter(|(name, _)| !name.starts_with("RUNNER_") && !is_fleeting(name))
                        .map(|(_, value)| value.clone()),
                );
                texts.extend(
                    words.iter().filter_map(|word| word.split_once('=')).map(|(_, value)| value.to_owned()),
                );
            }
            Ground::Declared(_) => add("the processor".into(), &crate::host::describe(None).features),
        }

        let (mut files, sandbox, is_source) =
            (self.left_behind()?, self.machine.sandbox.files(), self.is_source());
        let is_setting = |path: &Path| SETTINGS.iter().any(|name| path.ends_with(name));
        for (path, ..) in files.iter().filter(|(path, seen, _)| is_setting(path) && !is_source(path, seen)) {
            texts.push(String::from_utf8_lossy(&sandbox.read(path, 1 << 20).unwrap_or_default()).into());
        }
        // Any word of a variable or a setting may name sources that the tools then read.
        let words = texts
            .iter()
            .flat_map(|text| text.split([':', ' ', '\n', '=', '"', '\'', ',']))
            .filter(|word| !word.is_empty());
        let named = words
            .filter_map(|word| plain_path(&directory.join(word)))
            .filter(|path| path.starts_with(self.state.workspace()));
        let named: HashSet<PathBuf> = named.filter(|path| sandbox.metadata(path).is_ok()).collect();
        let is_input = |path: &Path, seen: &Seen| match ground {
            Ground::Declared(inputs) => inputs.test(path, seen.kind().is_dir()).0,
            Ground::Installs(_) => named.iter().any(|start| path.starts_with(start)),
        };
        let mut holding = HashSet::new();
        for (path, ..) in files.iter().filter(|(path, seen, _)| is_source(path, seen)) {
            path.ancestors()
                .skip(1)
                .take_while(|above| {
                    !holding.contains(above.as_os_str()) && holding.insert(above.as_os_str().to_owned())
                })
                .count();
        }
        // A folder of the checkout is none of an earlier step's making, whatever that has put into it.
        files.retain(|(path, seen, _)| {
            !holding.contains(path.as_os_str()) && (!is_source(path, seen) || is_input(path, seen))
        });
        if files.iter().map(|(_, seen, _)| seen.size).sum::<u64>() > MAX_BYTES {
            return Err(io::Error::other("its inputs and what earlier steps left are over 2 GiB"));
        }
        files.par_sort_by(|left, right| left.0.cmp(&right.0));
        let folders = self.places();
        let read = |(path, seen, place): &(PathBuf, Seen, usize)| {
            let (folder, top, turn) = &folders[*place];
            let links = Some(sandbox).filter(|_| is_source(path, seen));
            Ok(format!(
                "{path:?} {turn} {}",
                content(&folder.join(path.strip_prefix(top).unwrap_or(path)), path, seen, links)?
            ))
        };
        let contents: Vec<String> = files.par_iter().map(read).collect::<io::Result<_>>()?;
        let depth =
            if files.len() > MAX_NAMED { self.state.workspace().iter().count() + 1 } else { usize::MAX };
        for ((path, seen, _), content) in files.iter().zip(contents) {
            let (name, is_source) =
                (shown(&path.iter().take(depth).collect::<PathBuf>()), is_source(path, seen));
            let fact = key
                .facts
                .entry(if is_source { name } else { format!("what an earlier step left at {name}") })
                .or_default();
            *fact = digest(format!("{fact} {content}"));
            key.sources.extend(is_source.then(|| path.clone()));
        }
        Ok(key)
    }

    /// The host's folders with all that is no stored result, where steps see each, and how many results lie below it.
    fn places(&self) -> Vec<(PathBuf, PathBuf, usize)> {
        let (mut all, mut below) = (
            Vec::from_iter(self.machine.folders().map(|bind| (bind.source.clone(), bind.target.clone(), 0))),
            0,
        );
        for part in self.machine.stack() {
            match part {
                Part::Upper(upper) if !self.stored.uppers.contains(&upper) => {
                    all.push((upper, "/".into(), below))
                }
                Part::Upper(_) => below += 1,
                Part::Stored(repro_model::Slice::Layer(id)) => {
                    below += usize::from(self.stored.below.iter().any(|(_, root)| *root == id.0))
                }
                Part::Stored(_) => {}
            }
        }
        all
    }

    /// Each file with the position of its folder among `places`.
    fn left_behind(&self) -> io::Result<Vec<(PathBuf, Seen, usize)>> {
        let unread: Vec<PathBuf> = CACHES
            .iter()
            .map(|name| Path::new(HOME).join(name))
            .chain(BYPRODUCTS.map(PathBuf::from))
            .collect();
        let counts = |path: &Path, seen: &Seen| {
            let is_unread = || unread.iter().any(|one| one.as_os_str() == path.as_os_str());
            let is_ignored = seen.kind().is_dir()
                && [".git", "__pycache__", ".ccache"].iter().any(|name| path.ends_with(name));
            !is_ignored && !is_unread() && !is_runners(path)
        };
        let mut all = Vec::new();
        for (index, (folder, top, _)) in self.places().iter().enumerate() {
            let is_kept = |(path, seen): &(PathBuf, Seen)| match seen.kind().is_dir() {
                // These are there only for what they hold.
                true => !unread.iter().any(|one| one.starts_with(path)),
                false => index < 2 || !super::is_recorders(path.strip_prefix("/").unwrap_or(path)),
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
