//! The project's lock file, as this process reads and changes it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err as fs;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use repro_cache::NewFile;
use repro_model::{
    ACTION, BASE, Coverage, IMAGE, Lock, LockedAction, LockedImage, LockedLayer, Manager, Package, PinName,
    RecordedLayer, RunInputs, STEPS, StepPins,
};
use tracing::debug;

use crate::image_name::unversioned;
use crate::policy::is_called;
use crate::{Error, Policy, Result, Update};

pub const LOCK_FILE: &str = "repro.lock";
/// The prefix of the role of a base that is not part of its cell's stack.
pub(crate) const EXTRA_BASE_ROLE: &str = "base ";

/// The project's lock, shared by all the cells of this process.
pub struct Pins {
    pub policy: Policy,
    /// When the lock was read. An update trusts only the indexes that were fetched since.
    pub(crate) opened: std::time::Instant,
    /// The project's folder. Without one, changes stay in memory.
    folder: Option<PathBuf>,
    /// The packages that steps have from Ubuntu's archive, which unlike Debian's follow `--as-of`.
    of_ubuntu: HashSet<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lock: Lock,
    /// The keys that this process has resolved. An update resolves each only once.
    resolved: HashSet<String>,
    /// For each cell, the key of each role that it has used in this process.
    used: BTreeMap<String, BTreeMap<String, String>>,
    /// For each cell, the pins of its steps that it has lost by moving to another release.
    left_behind: BTreeMap<String, BTreeSet<Package>>,
    is_unwritable: bool,
    needs_fresh_indexes: bool,
}

/// What the lock has for a layer.
pub(crate) enum Pinned {
    Exactly(LockedLayer),
    /// The layer must be resolved. `packages` answered the earlier `request`, and stay as far as they fit.
    Preferably {
        packages: Vec<Package>,
        request: Vec<String>,
    },
}

impl Pins {
    /// Reads the lock in `folder`. Unless the policy forbids it, changes are written there.
    pub fn open(folder: &Path, policy: Policy) -> Result<Self> {
        let pins = Self::detached(read(folder)?.as_deref(), policy)?;
        Ok(Self { folder: Some(folder.into()).filter(|_| !pins.policy.locked), ..pins })
    }

    /// Parses a lock that is kept in memory and never written.
    pub fn detached(text: Option<&str>, policy: Policy) -> Result<Self> {
        Self::in_memory(text.map(Lock::parse).transpose()?.unwrap_or_default(), policy)
    }

    /// Uses a lock that is never written.
    pub fn in_memory(lock: Lock, policy: Policy) -> Result<Self> {
        if let Update::Packages(names) = &policy.update {
            let is_pinned = |name: &&String| {
                lock.packages().any(|one| is_called(&one.name, name))
                    || lock.actions.keys().chain(lock.images.keys()).any(|one| is_called(one, name))
                    || lock.steps.values().flat_map(StepPins::names).any(|one| is_called(one, name))
            };
            if let Some(name) = names.iter().find(|name| !is_pinned(name)) {
                return Err(Error::Invalid(format!("repro.lock has no package `{name}`")));
            }
        }
        for hold in policy.holds.iter().filter(|hold| hold.manager.is_none()) {
            if !lock.pinned().any(|(manager, package)| hold.is_for(manager, &package.name)) {
                return Err(Error::Invalid(format!(
                    "`{hold}` cannot be kept to: only conda and PyPI offer more than one release of a package"
                )));
            }
        }
        let of_apt = lock.steps.values().flat_map(|pins| &pins.apt);
        Ok(Self {
            of_ubuntu: of_apt.filter(|pin| pin.source == "ubuntu").map(|pin| pin.name.clone()).collect(),
            policy,
            opened: std::time::Instant::now(),
            folder: None,
            state: Mutex::new(State { lock, ..State::default() }),
        })
    }

    /// Replaces a lock that has a merge conflict with both of its sides, joined. Says whether it did.
    pub fn resolve_merge_conflict(folder: &Path) -> Result<bool> {
        match read(folder)?
            .filter(|text| matches!(Lock::parse(text), Err(repro_model::LockError::Conflict(_))))
        {
            Some(text) => {
                write(folder, &Lock::parse_merging(&text)?)?;
                Ok(true)
            }
            None => Ok(false),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock(&self) -> Lock {
        self.state().lock.clone()
    }

    /// Puts another lock in the place of this one. It fails if the file has changed since it was read.
    pub fn replace(&self, new: &Lock) -> Result<()> {
        let mut state = self.state();
        let known = state.lock.clone();
        let warning = self.change(&mut state, |lock| {
            if *lock == known {
                lock.clone_from(new);
            }
        })?;
        fail_if_unwritten(warning)?;
        let mut expected = new.clone();
        expected.prune();
        let changed = || "repro.lock was changed meanwhile, and is left as it is".into();
        fail_if_unwritten((state.lock != expected).then(changed))
    }

    /// Returns the day as of which the packages of conda, PyPI and Ubuntu are resolved.
    pub fn as_of(&self) -> Option<Date> {
        self.policy.as_of.or(self.state().lock.as_of.filter(|_| self.policy.update != Update::Everything))
    }

    /// Whether the user asked for newer pins.
    pub fn is_updating(&self) -> bool {
        self.policy.update != Update::Nothing
    }

    /// From now on, an index that an earlier command fetched is too old. It may lack the newest releases.
    pub(crate) fn require_fresh_indexes(&self) {
        self.state().needs_fresh_indexes = true;
    }

    pub(crate) fn needs_fresh_indexes(&self) -> bool {
        self.is_updating() || self.state().needs_fresh_indexes
    }

    /// Looks up the pins of the request `key`. `is_dated` says whether `--as-of` applies to it.
    pub(crate) fn find(&self, cell: &str, role: &str, key: &str, is_dated: bool) -> Pinned {
        let State { lock, resolved, .. } = &*self.state();
        let exact = lock.layers.get(key);
        let is_released = |package: &Package| {
            is_dated && self.policy.as_of.is_some() || self.policy.update.moves(&package.name)
        };
        match exact {
            Some(layer) if resolved.contains(key) || !layer.packages.iter().any(is_released) => {
                Pinned::Exactly(layer.clone())
            }
            _ => {
                // When a request changes, what the cell had in that role is kept as far as it fits.
                // A base's key stands for its release, so only what a mix has made of that very key may stay.
                let own = lock.cells.get(cell).and_then(|roles| roles.get(role));
                let own = own.filter(|own| role != BASE || own.starts_with(key));
                let before = exact.or_else(|| lock.layers.get(own?));
                let packages = before.iter().flat_map(|layer| &layer.packages);
                Pinned::Preferably {
                    packages: packages.filter(|one| !is_released(one)).cloned().collect(),
                    request: before.map(|layer| layer.request.clone()).unwrap_or_default(),
                }
            }
        }
    }

    /// Notes that the cell uses the layer. Returns what the lock then has, which is another process's
    /// layer if that came first, and a warning if the file could not be written.
    pub(crate) fn record(
        &self,
        cell: &str,
        role: &str,
        key: &str,
        layer: LockedLayer,
        was_resolved: bool,
    ) -> Result<(LockedLayer, Option<String>)> {
        let mut state = self.state();
        state.used.entry(cell.into()).or_default().insert(role.into(), key.into());
        if was_resolved {
            state.resolved.insert(key.into());
        }
        let known = state.lock.layers.get(key).cloned();
        let warning = self.change_cell(&mut state, cell, |lock| {
            if let Some(release) = layer.request.first().filter(|_| role == BASE) {
                lock.move_cell(cell, release);
                lock.systems.remove(cell);
            }
            lock.cells.entry(cell.into()).or_default().insert(role.into(), key.into());
            if lock.layers.get(key).is_none_or(|current| Some(current) == known.as_ref()) {
                lock.layers.insert(key.into(), layer.clone());
            }
        })?;
        Ok((state.lock.layers.get(key).cloned().unwrap_or(layer), warning))
    }

    /// Notes that the cell starts from an image of this system. Returns a warning if the file could not be written.
    pub(crate) fn record_system(&self, cell: &str, system: &str) -> Result<Option<String>> {
        self.change_cell(&mut self.state(), cell, |lock| {
            lock.move_cell(cell, system);
            lock.systems.insert(cell.into(), system.into());
        })
    }

    /// Makes a change that may move the cell to another release, and notes which pins its steps lose by that.
    fn change_cell(&self, state: &mut State, cell: &str, edit: impl Fn(&mut Lock)) -> Result<Option<String>> {
        let mut lost = state.lock.steps_of(cell).apt;
        let warning = self.change(state, edit)?;
        let kept = state.lock.steps_of(cell).apt;
        if kept.len() < lost.len() {
            lost.retain(|pin| !kept.contains(pin));
            state.left_behind.insert(cell.into(), lost);
        }
        Ok(warning)
    }

    /// Removes from `pins`, which were read before the cell's release was known, those of the release that it has left.
    pub fn drop_left_behind(&self, cell: &str, pins: &mut StepPins) {
        if let Some(lost) = self.state().left_behind.get(cell) {
            pins.apt.retain(|pin| !lost.contains(pin));
        }
    }

    /// Lists the cell's roles that a layer fills, each with that layer's request.
    pub(crate) fn roles_of(&self, cell: &str) -> BTreeMap<String, Vec<String>> {
        let lock = &self.state().lock;
        let roles = lock.cells.get(cell).into_iter().flatten();
        roles.filter_map(|(role, key)| Some((role.clone(), lock.layers.get(key)?.request.clone()))).collect()
    }

    /// Returns the release that the lock has for the cell in a role whose request starts with one.
    pub(crate) fn release_in(&self, cell: &str, role: &str) -> Option<crate::Base> {
        crate::Base::named(self.state().lock.release_in(cell, role)?)
    }

    /// Whether any cell has pins for the request `key`.
    pub(crate) fn has_layer(&self, key: &str) -> bool {
        self.state().lock.layers.contains_key(key)
    }

    /// Notes that the cell still uses what the lock has in that role.
    pub(crate) fn keep_role(&self, cell: &str, role: &str) {
        let State { lock, used, .. } = &mut *self.state();
        let key = lock.cells.get(cell).and_then(|roles| roles.get(role));
        used.entry(cell.into()).or_default().extend(key.map(|key| (role.into(), key.clone())));
    }

    /// Returns the pin of `owner/repository@ref`, unless an update has yet to move it.
    pub fn action(&self, name: &str) -> Option<LockedAction> {
        let State { lock, resolved, .. } = &*self.state();
        lock.actions.get(name).filter(|_| resolved.contains(name) || !self.policy.update.moves(name)).cloned()
    }

    /// Notes that the cell uses the action. Returns a warning if the file could not be written.
    pub fn record_action(&self, cell: &str, name: &str, action: &LockedAction) -> Result<Option<String>> {
        self.record_use(cell, name, ACTION, |lock| _ = lock.actions.insert(name.into(), action.clone()))
    }

    /// Returns the pin of an image, unless an update has yet to move it.
    pub fn image(&self, name: &str) -> Option<LockedImage> {
        let State { lock, resolved, .. } = &*self.state();
        lock.images.get(name).filter(|_| resolved.contains(name) || !self.policy.update.moves(name)).cloned()
    }

    pub(crate) fn record_image(&self, cell: &str, name: &str, image: &LockedImage) -> Result<Option<String>> {
        self.record_use(cell, name, IMAGE, |lock| _ = lock.images.insert(name.into(), image.clone()))
    }

    fn record_use(
        &self,
        cell: &str,
        name: &str,
        key: &str,
        pin: impl Fn(&mut Lock),
    ) -> Result<Option<String>> {
        let mut state = self.state();
        state.used.entry(cell.into()).or_default().insert(name.into(), key.into());
        state.resolved.insert(name.into());
        self.change(&mut state, |lock| {
            lock.cells.entry(cell.into()).or_default().insert(name.into(), key.into());
            pin(lock);
        })
    }

    /// Returns the pins that apply to the cell's steps.
    pub fn steps_of(&self, cell: &str) -> StepPins {
        self.still_holding(self.state().lock.steps_of(cell))
    }

    /// Removes from `pins` those that an update or `--as-of` moves.
    pub fn still_holding(&self, pins: StepPins) -> StepPins {
        pins.without(|manager, name| self.moves_in_steps(manager, name))
    }

    fn moves_in_steps(&self, manager: Manager, name: &str) -> bool {
        let is_dated = matches!(manager, Manager::Conda | Manager::Pypi)
            || manager == Manager::Apt && self.of_ubuntu.contains(name);
        self.policy.as_of.is_some() && is_dated || self.policy.update.moves(name)
    }

    /// Lists the packages of the cell's steps whose pins an update or `--as-of` moves.
    pub fn moving_in_steps_of(&self, cell: &str) -> BTreeSet<PinName> {
        let names = self.state().lock.steps_of(cell).versions().into_keys();
        names.filter(|(manager, name)| self.moves_in_steps(*manager, name)).collect()
    }

    /// Pins the packages that the cell's steps downloaded, and replaces the pins of the names in `released`.
    /// Returns a warning if the file could not be written.
    pub fn record_steps(
        &self,
        cell: &str,
        met: &StepPins,
        released: &BTreeSet<PinName>,
        coverage: &Coverage,
    ) -> Result<Option<String>> {
        let today = self.as_of().unwrap_or_else(|| Timestamp::now().to_zoned_datetime(TimeZone::UTC).date());
        let moves_all = self.policy.update == Update::Everything || self.policy.as_of.is_some();
        self.change(&mut self.state(), |lock| {
            let before = lock.steps_of(cell);
            let is_updated = |manager, name: &str| self.moves_in_steps(manager, name);
            let mut after = before.after_run(met, released, is_updated, coverage);
            if before.is_empty() || moves_all {
                after.resolved = Some(today);
            }
            if after != before {
                lock.set_steps(cell, after);
            }
        })
    }

    /// Removes the pins of the cell's steps. Returns a warning if the file could not be written.
    pub fn drop_steps(&self, cell: &str) -> Result<Option<String>> {
        self.change(&mut self.state(), |lock| lock.set_steps(cell, StepPins::default()))
    }

    /// Lists the cell's steps that the lock knows to install nothing.
    pub fn quiet_steps(&self, cell: &str) -> BTreeSet<String> {
        self.state().lock.quiet.get(cell).cloned().unwrap_or_default()
    }

    /// Records which of the cell's steps install nothing. Returns a warning if the file could not be written.
    pub fn record_quiet_steps(&self, cell: &str, steps: &BTreeSet<String>) -> Result<Option<String>> {
        self.change(&mut self.state(), |lock| _ = lock.quiet.insert(cell.into(), steps.clone()))
    }

    /// Replaces the cell's pins with those of a recorded run.
    pub fn adopt(&self, cell: &str, inputs: &RunInputs) -> Result<()> {
        let met = &inputs.met;
        let adopted = lock_of_run(cell, inputs)?;
        let mut warning = self.change(&mut self.state(), |lock| {
            // A record does not name its image's system, so any other image counts as another release.
            let is_known = |(name, pin): (&String, &LockedImage)| {
                lock.images.get(name) == Some(pin)
                    && lock.cells.get(cell).is_some_and(|roles| roles.contains_key(name))
            };
            if inputs.environment.image.is_none() || !adopted.images.iter().all(is_known) {
                lock.move_cell(cell, adopted.system_of(cell).unwrap_or_default());
                lock.systems.remove(cell);
            }
            lock.layers.extend(adopted.layers.clone());
            lock.actions.extend(adopted.actions.clone());
            lock.images.extend(adopted.images.clone());
            let roles = adopted.cells.values().flatten().filter(|(role, _)| *role != STEPS);
            lock.cells
                .entry(cell.into())
                .or_default()
                .extend(roles.map(|(role, key)| (role.clone(), key.clone())));
        })?;
        warning = warning.or(self.record_steps(
            cell,
            met,
            &met.versions().into_keys().collect(),
            &Coverage::default(),
        )?);
        fail_if_unwritten(warning)
    }

    /// Marks as used each of the cell's pins for which `stays(role, key)` is true, so that [`Self::tidy`] keeps
    /// it. A script may run any image, so an image stays until the cell uses another tag of it or an update
    /// moves it.
    pub fn keep(&self, cell: &str, stays: impl Fn(&str, &str) -> bool) {
        let State { lock, used, .. } = &mut *self.state();
        let used = used.entry(cell.into()).or_default();
        let replaced: HashSet<String> =
            used.iter().filter(|(_, key)| *key == IMAGE).map(|(name, _)| unversioned(name).into()).collect();
        let stays = |(role, key): &(&String, &String)| match key.as_str() {
            IMAGE => !replaced.contains(unversioned(role)) && !self.policy.update.moves(role),
            _ => *role != STEPS && (stays(role, key) || role.starts_with(EXTRA_BASE_ROLE)),
        };
        for (role, key) in lock.cells.get(cell).into_iter().flatten().filter(stays) {
            used.entry(role.clone()).or_insert_with(|| key.clone());
        }
    }

    /// Removes the pins that `cells` have not used. With `existing`, it also removes each other cell that this
    /// function rejects.
    pub fn tidy(&self, cells: &BTreeSet<String>, existing: Option<&dyn Fn(&str) -> bool>) -> Result<()> {
        let as_of = self.as_of();
        let mut state = self.state();
        let used = state.used.clone();
        let warning = self.change(&mut state, |lock| {
            lock.as_of = as_of;
            lock.cells.retain(|cell, _| existing.is_none_or(|exists| exists(cell)));
            for cell in cells {
                let steps = lock.cells.get_mut(cell).and_then(|roles| roles.remove_entry(STEPS));
                let roles = used.get(cell).cloned().unwrap_or_default();
                lock.cells.insert(cell.clone(), roles.into_iter().chain(steps).collect());
            }
        })?;
        fail_if_unwritten(warning.or(state.is_unwritable.then(|| "repro.lock cannot be written".into())))
    }

    /// Applies `edit` in memory, and then to the file as it is now, so that what other processes added is kept.
    /// Returns a warning if the file is not writable.
    fn change(&self, state: &mut State, edit: impl Fn(&mut Lock)) -> Result<Option<String>> {
        let edited = |mut lock: Lock| {
            edit(&mut lock);
            lock.prune();
            lock
        };
        let in_memory = edited(state.lock.clone());
        let is_same = in_memory == state.lock;
        state.lock = in_memory;
        let Some(folder) = self.folder.as_ref().filter(|_| !is_same && !state.is_unwritable) else {
            return Ok(None);
        };
        // Each write replaces the file, so processes take turns by locking its folder.
        let guard = fs::File::open(folder)?;
        debug!("locking the folder of repro.lock");
        guard.lock()?;
        let merged = edited(read(folder)?.as_deref().map(Lock::parse).transpose()?.unwrap_or_default());
        match write(folder, &merged) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                ) =>
            {
                state.is_unwritable = true;
                Ok(Some(format!(
                    "the pins are not kept, because {} cannot be written",
                    folder.join(LOCK_FILE).display()
                )))
            }
            written => {
                written?;
                state.lock = merged;
                Ok(None)
            }
        }
    }
}

/// Returns a lock that pins the cell as a recorded run had it.
pub fn lock_of_run(cell: &str, inputs: &RunInputs) -> Result<Lock> {
    let mut lock = Lock::default();
    let roles = lock.cells.entry(cell.into()).or_default();
    for (name, action) in inputs.actions.iter().filter(|(_, action)| !action.commit.is_empty()) {
        roles.insert(name.clone(), ACTION.into());
        lock.actions.insert(name.clone(), action.clone());
    }
    for (name, image) in &inputs.images.pins {
        roles.insert(name.clone(), IMAGE.into());
        lock.images.insert(name.clone(), image.clone());
    }
    let environment = &inputs.environment;
    let of_packages = environment.layers.iter().filter(|layer| layer.role != IMAGE).chain(&environment.aside);
    for RecordedLayer { role, key, id, request, recipe, packages, .. } in of_packages.cloned() {
        roles.insert(role, key.clone());
        lock.layers.insert(key, LockedLayer { request, recipe, digest: Some(id), packages });
    }
    lock.set_steps(cell, inputs.met.clone());
    // A record may come from anyone, and gets the checks that a lock does.
    Ok(Lock::parse(&lock.render())?)
}

/// Turns the warning of [`Pins::change`] into an error, for callers whose purpose is to write the lock.
fn fail_if_unwritten(warning: Option<String>) -> Result<()> {
    match warning {
        Some(cause) => Err(io::Error::other(cause).into()),
        None => Ok(()),
    }
}

fn read(folder: &Path) -> Result<Option<String>> {
    match fs::read_to_string(folder.join(LOCK_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::Invalid(error.to_string())),
        text => Ok(Some(text?)),
    }
}

fn write(folder: &Path, lock: &Lock) -> io::Result<()> {
    NewFile::write(&folder.join(LOCK_FILE), lock.render().as_bytes())
}

#[cfg(test)]
mod tests {
    use repro_model::Digest;

    use super::*;

    #[test]
    fn a_base_prefers_the_packages_of_a_mix_and_none_of_another_release() {
        let packages = vec![Package::new("libc6", "1", "amd64", "debian", "pool/a.deb", 1, Digest::of("a"))];
        let mut lock = Lock::default();
        lock.cells.entry("cell".into()).or_default().insert(BASE.into(), "base-1-mixed".into());
        lock.layers.insert(
            "base-1-mixed".into(),
            LockedLayer { packages: packages.clone(), ..LockedLayer::default() },
        );
        let pins = Pins::in_memory(lock, Policy::default()).unwrap();
        let preferred = |key| match pins.find("cell", BASE, key, false) {
            Pinned::Preferably { packages, .. } => packages,
            Pinned::Exactly(_) => panic!("the lock has no {key}"),
        };
        assert_eq!(preferred("base-1"), packages);
        assert_eq!(preferred("base-2"), []);
    }
}
