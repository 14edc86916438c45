//! A cell's files, kept from one run to the next.
//!
//! They lie in a folder of the store that can be evicted: the home folder, `/tmp`, the changes to the root filesystem,
//! and the [`Ledger`] that describes them. A job deletes the ledger before it touches the files, and writes it once
//! its sandbox is gone. So files without a ledger were left by a kill, and are dropped.

mod changes;
mod commands;
mod ledger;
mod sources;
mod steps;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fs_err as fs;
use repro_cache::{Lease, Lock, folder_size};
use repro_core::{Error, HOME, Host, Result};
use repro_envs::{Environment, LOCK_FILE, RuntimeOverlay};
use repro_model::{Digest, RunId, RunInputs, Slice};
use repro_plan::JobSpec;
use repro_sandbox::{Bind, Files};

use self::changes::Alterations;
pub use self::changes::{Refusal, SourceChange};
use self::ledger::{FORMAT, KeptPart, Ledger};
pub(crate) use self::sources::Sources;
use self::sources::Update;
use self::steps::Edits;
pub(crate) use self::steps::{KeptStep, PassedOn, Present, Verdict, Work, WorkKind};
use crate::part::Part;

const LEDGER: &str = "ledger.json";
/// Holds all else, so that one rename drops it.
const FILES: &str = "files";
const POLL: Duration = Duration::from_millis(50);
/// The files are measured only after a job of this length. A shorter one adds little, and would notice the time.
const LONG_JOB: Duration = Duration::from_secs(10);

/// The kept files of one cell in one working tree. No other command can use them while this lives.
pub struct KeptFiles {
    folder: PathBuf,
    /// Scripts from this position on always run.
    pub(crate) first_test: usize,
    state: Mutex<State>,
    _lock: Lock,
}

pub(crate) struct State {
    pub ledger: Ledger,
    /// Whether the job goes on from files that an earlier one left.
    pub is_continued: bool,
    /// How often the job has checked out the commit under test.
    pub own_checkouts: usize,
    /// The sources that the job's steps have changed so far, by their paths in the sandbox.
    altered: BTreeSet<String>,
    /// How the sources stood when a shell opened.
    before_shell: Option<Alterations>,
    began: Instant,
}

impl State {
    fn new(ledger: Ledger, is_continued: bool) -> Self {
        Self {
            ledger,
            is_continued,
            own_checkouts: 0,
            altered: BTreeSet::new(),
            before_shell: None,
            began: Instant::now(),
        }
    }
}

impl KeptFiles {
    /// Waits until no other command uses the files of this cell of the project at `root`.
    pub fn open(host: &Host, lease: &Lease, root: &Path, cell: &str, first_test: usize) -> Result<Self> {
        let identity = format!("kept files of {cell} in {}", root.display());
        let mut has_told = false;
        let lock = loop {
            if let Some(lock) = host.store.try_lock(&identity)? {
                break lock;
            } else if host.interrupt.is_cancelled() {
                return Err(Error::Interrupted);
            } else if !std::mem::replace(&mut has_told, true) {
                host.note(&format!("waiting for another command that is using the kept files of {cell}"));
            }
            std::thread::sleep(POLL);
        };
        Ok(Self {
            folder: lease.kept_directory("kept", identity)?,
            first_test,
            state: State::new(Ledger::default(), false).into(),
            _lock: lock,
        })
    }

    /// Drops the files. They are deleted when the lease ends.
    pub fn clear(&self, lease: &Lease) -> Result<()> {
        [LEDGER, FILES].iter().try_for_each(|name| Ok(lease.discard(&self.folder.join(name))?))
    }

    /// Returns the folders of the sandbox that the host can read, with their paths there, if `run` was the last to use them.
    pub fn folders_after(&self, run: &RunId) -> Result<Option<[(&'static str, Files); 2]>> {
        if self.read_ledger().is_none_or(|ledger| ledger.run.as_ref() != Some(run)) {
            return Ok(None);
        }
        Ok(Some([
            (HOME, Files::under(&self.directory("home")?)?),
            ("/tmp", Files::under(&self.directory("tmp")?)?),
        ]))
    }

    /// Lists the project's files that the job's shell has changed.
    pub fn changes(&self, lease: &Lease) -> Result<Vec<SourceChange>> {
        let state = self.state();
        let Some((place, before)) = state.ledger.sources.as_ref().zip(state.before_shell.as_ref()) else {
            return Ok(Vec::new());
        };
        let home = &Files::under(&self.directory("home")?)?;
        changes::since(Sources { lease, home, place }, &state.ledger.checkouts[place], before)
    }

    /// Copies one of the [`Self::changes`] to the working tree at `root`.
    pub fn write_back(
        &self,
        lease: &Lease,
        change: &SourceChange,
        root: &Path,
    ) -> Result<Result<(), Refusal>> {
        let place = &self.state().ledger.sources.clone().unwrap_or_default();
        change.write_back(Sources { lease, home: &Files::under(&self.directory("home")?)?, place }, root)
    }

    /// Whether the job went on from files that an earlier one left.
    pub fn is_continued(&self) -> bool {
        self.state().is_continued
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_ledger(&self) -> Option<Ledger> {
        let ledger: Ledger = serde_json::from_slice(&fs::read(self.folder.join(LEDGER)).ok()?).ok()?;
        (ledger.format == FORMAT).then_some(ledger)
    }

    /// Takes up the files if they fit the job, and gives `environment` their layers. Otherwise it drops them.
    pub(crate) fn begin(&self, spec: &JobSpec, host: &Host, environment: &mut Environment) -> Result<()> {
        let lease = environment.session.lease;
        let facts = ledger::facts_of(spec, self.first_test);
        let mut found = self.read_ledger();
        let cause = match &found {
            Some(ledger) => ledger.why_outdated(&facts, environment, spec, &host.pins.lock()),
            None => self
                .folder
                .join(FILES)
                .exists()
                .then(|| "the last command in them did not end in order".into()),
        };
        if let Some(cause) = cause {
            host.note(&afresh(&cause));
            found = None;
        }
        match &found {
            Some(ledger) => {
                environment.add_recorded(&ledger.layers)?;
                fs::remove_file(self.folder.join(LEDGER))?;
            }
            None => self.clear(lease)?,
        }
        let is_continued = found.is_some();
        *self.state() =
            State::new(Ledger { format: FORMAT, facts, ..found.unwrap_or_default() }, is_continued);
        Ok(())
    }

    /// Returns the kept folder with this name, which is made if need be.
    pub(crate) fn directory(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder.join(FILES).join(name);
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// The root filesystem as the last job left it. It is empty for a job that starts afresh.
    pub(crate) fn stack(&self) -> Vec<Part> {
        let part = |part: &KeptPart| match part {
            KeptPart::Layer(id) => Part::Stored(Slice::Layer(*id)),
            KeptPart::Upper(name) => Part::Upper(self.folder.join(FILES).join(name)),
        };
        self.state().ledger.stack.iter().map(part).collect()
    }

    pub(crate) fn install_commands(&self, overlay: &mut RuntimeOverlay) -> Result<Bind> {
        commands::install(overlay, &self.directory("folders")?)
    }

    /// Gives a kept checkout the files of `tree`, and outdates the steps that those bear on. Returns `None` if there is no
    /// such checkout yet.
    pub(crate) fn update_checkout(&self, sources: Sources, tree: Digest) -> Result<Option<Update>> {
        let _span = tracing::info_span!("update kept sources").entered();
        let mut state = self.state();
        let State { ledger, is_continued, .. } = &mut *state;
        let start_afresh = |cause: String| Error::StartAgain(afresh(&cause));
        let Some(checkout) = ledger.checkouts.get(sources.place).filter(|_| *is_continued) else {
            if ledger.checkouts.keys().any(|place| place.starts_with(sources.place)) {
                ledger.obstacle = Some("the job checks out over an earlier checkout".into());
            }
            // The checkout would delete what the steps that are skipped have made.
            let is_late = *is_continued && sources.home.list(sources.place).is_ok_and(|all| !all.is_empty());
            return if is_late { Err(start_afresh("the job has yet to check out".into())) } else { Ok(None) };
        };
        let update = sources.update(checkout, tree);
        let update =
            update.map_err(|cause| start_afresh(format!("the sources cannot be updated: {cause}")))?;
        let folder = Path::new(HOME).join(sources.place);
        let whole = |paths: &BTreeSet<PathBuf>| {
            // The lock comes and goes with the runs themselves, and its pins are compared apart.
            let paths = paths.iter().filter(|path| *path != Path::new(LOCK_FILE));
            paths.map(|path| folder.join(path).to_string_lossy().into_owned()).collect()
        };
        let edits = Edits {
            edited: whole(&update.edited),
            renamed: whole(&update.renamed),
            restored: whole(&update.restored),
            in_git: whole(&update.in_git),
        };
        ledger.steps.note_edits(&edits).map_err(start_afresh)?;
        Ok(Some(update))
    }

    /// The checkout now has the files of `tree`. With `is_under_test`, those are the project's.
    pub(crate) fn note_checkout(&self, sources: Sources, tree: Digest, is_under_test: bool) -> Result<()> {
        let checkout = sources.stamp(tree)?;
        let State { ledger, own_checkouts, altered, .. } = &mut *self.state();
        ledger.checkouts.insert(sources.place.into(), checkout);
        altered.clear();
        if is_under_test {
            *own_checkouts += 1;
            ledger.sources.get_or_insert(sources.place.into());
        }
        Ok(())
    }

    /// Lists the sources that have been changed since the checkout, and that no earlier call has listed.
    pub(crate) fn newly_altered(&self, lease: &Lease, home: &Files) -> Result<BTreeSet<String>> {
        let State { ledger, altered, .. } = &mut *self.state();
        let mut new = BTreeSet::new();
        for (place, checkout) in &ledger.checkouts {
            let tree = lease.store().read_tree(checkout.tree)?;
            let entries = Sources { lease, home, place }.altered(checkout, &tree).into_iter();
            let paths = entries
                .map(|entry| Path::new(HOME).join(place).join(&entry.path).to_string_lossy().into_owned());
            new.extend(paths.filter(|path| altered.insert(path.clone())));
        }
        Ok(new)
    }

    /// A shell is about to open before the step at this position, or in the place of the one that failed there.
    pub(crate) fn note_shell(&self, lease: &Lease, home: &Files, position: usize) -> Result<()> {
        let mut state = self.state();
        state.ledger.steps.note_shell(position);
        let Some(place) = &state.ledger.sources else { return Ok(()) };
        let before = changes::alterations(Sources { lease, home, place }, &state.ledger.checkouts[place])?;
        state.before_shell = Some(before);
        Ok(())
    }

    /// Writes the ledger of a job whose sandbox is gone, and whose root filesystem was `stack`. A shell has no `run`.
    pub(crate) fn end(
        &self,
        host: &Host,
        lease: &Lease,
        stack: &[Part],
        consumed: &RunInputs,
        run: Option<&RunId>,
    ) -> Result<()> {
        let mut state = self.state();
        let must_measure = !state.is_continued || state.began.elapsed() > LONG_JOB;
        let ledger = &mut state.ledger;
        let part = |part: &Part| match part {
            Part::Stored(Slice::Layer(id)) => Some(KeptPart::Layer(*id)),
            Part::Stored(Slice::Changes(_)) => None,
            Part::Upper(folder) => Some(KeptPart::Upper(folder.file_name()?.to_string_lossy().into())),
        };
        ledger.stack = stack.iter().filter_map(part).collect();
        ledger.layers.clone_from(&consumed.environment.layers);
        ledger.locked = ledger::locked_layers(&ledger.layers, &host.pins.lock());
        ledger.met.add(consumed.met.clone());
        ledger.run = run.cloned().or(ledger.run.take());
        if must_measure {
            let bytes = folder_size(&self.folder);
            lease.count_growth(bytes.saturating_sub(std::mem::replace(&mut ledger.bytes, bytes)))?;
        }
        // Half a ledger does not parse, and so counts as none.
        Ok(fs::write(self.folder.join(LEDGER), serde_json::to_vec(ledger).map_err(std::io::Error::other)?)?)
    }
}

/// Words the news that the kept files are dropped.
pub(crate) fn afresh(cause: &str) -> String {
    format!("starting afresh without the kept files, because {cause}")
}
