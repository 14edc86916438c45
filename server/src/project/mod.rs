//! One replica's view of a project. Its large indexes are SQLite's temporary files, which go with the process.

mod clean;
mod commit;
mod content;
mod misses;
mod near;
mod pieces;
mod roots;
mod runs;
mod step_logs;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::civil::Date;
use rusqlite::Connection;

pub use self::misses::MissedKey;
pub use self::roots::Namespace;
pub use self::step_logs::StepLog;
use crate::facts::{Fact, Facts, Id, Tally};
use crate::history::History;
use crate::log::Log;
use crate::{Result, Storage, locked};

const DAY: Duration = Duration::from_secs(86400);
/// The log remembers a drop for this long. A view that is a day behind is rebuilt, so none misses a drop.
const DROP_RETENTION: Duration = DAY.saturating_mul(7);

pub struct Project {
    pub key: String,
    storage: Arc<Storage>,
    log: Log,
    state: Mutex<State>,
    pieces: Mutex<Connection>,
    roots: Mutex<Connection>,
    /// Holds the ids of the applied facts. It stays locked while facts are applied, so that none counts as applied
    /// before its effect shows.
    applied: Mutex<HashSet<Id>>,
    examined: clean::Examined,
    history: Mutex<History>,
    /// The runs that are not in `history` yet, because their records must be read first.
    unread_runs: Mutex<BTreeSet<Id>>,
    misses: Mutex<misses::Misses>,
    outlines: step_logs::Outlines,
}

/// How the project's cache was used on one day.
#[derive(Clone, Copy, Default)]
pub struct Day {
    pub tally: Tally,
    /// The bytes that pushes did not send, because the server had them from earlier ones.
    pub reused: u64,
}

#[derive(Default)]
struct State {
    /// Maps each pack to its size. A recipe counts as a pack of size zero.
    packs: HashMap<Id, u64>,
    /// Maps each condemned pack to the first fact that condemns it.
    condemned: HashMap<Id, Id>,
    /// Maps each dropped pack or root to a fact that drops it.
    dropped: HashMap<Id, Id>,
    /// Maps a root to the time of its last use.
    used: HashMap<Id, Timestamp>,
    days: BTreeMap<Date, Day>,
    /// The activity that this replica has counted, and has not written to the log yet.
    unwritten_tally: Tally,
    unwritten_reused: u64,
    unwritten_uses: HashSet<Id>,
    /// The oldest fact about activity, which decides when the log is next compacted.
    oldest_activity: Option<Id>,
}

/// Creates a temporary database. SQLite makes one for an empty path, and deletes it when it is closed.
fn scratch(schema: &str) -> Result<Mutex<Connection>> {
    let connection = Connection::open("")?;
    connection
        .execute_batch(&format!("PRAGMA journal_mode = MEMORY; PRAGMA cache_size = -8000; {schema}"))?;
    Ok(connection.into())
}

pub fn day_of(time: Timestamp) -> Date {
    jiff::tz::Offset::UTC.to_datetime(time).date()
}

impl Project {
    pub fn new(storage: Arc<Storage>, key: &str) -> Result<Self> {
        Ok(Self {
            key: key.into(),
            log: Log::new(storage.clone(), format!("projects/{key}/log")),
            storage,
            state: Mutex::default(),
            pieces: scratch(pieces::SCHEMA)?,
            roots: scratch(roots::SCHEMA)?,
            applied: Mutex::default(),
            examined: clean::Examined::default(),
            history: Mutex::default(),
            unread_runs: Mutex::default(),
            misses: Mutex::default(),
            outlines: step_logs::Outlines::default(),
        })
    }

    pub fn is_outdated(&self) -> bool {
        self.log.idle() > DAY
    }

    pub fn sync(&self) -> Result<()> {
        self.sync_since(Instant::now())
    }

    pub fn sync_since(&self, asked: Instant) -> Result<()> {
        self.log.sync(asked, &|facts| self.apply(facts))
    }

    pub fn tidy(&self) -> Result<()> {
        self.log.tidy(&|facts| self.apply(facts))
    }

    fn append(&self, id: Id, fact: Fact) -> Result<()> {
        self.log.append(vec![(id, fact)], &|facts| self.apply(facts))
    }

    /// Adds a fact about these ids, unless there are none.
    pub fn append_about(&self, fact: fn(Vec<Id>) -> Fact, ids: Vec<Id>) -> Result<()> {
        if ids.is_empty() { Ok(()) } else { self.append(Id::new(), fact(ids)) }
    }

    fn apply(&self, facts: Facts) -> Result<()> {
        let mut applied = locked(&self.applied);
        for (id, fact) in facts {
            if applied.contains(&id) || locked(&self.state).dropped.contains_key(&id) {
                continue;
            }
            match fact {
                Fact::Pack(frames) => {
                    self.add_frames(id, &frames)?;
                    locked(&self.state)
                        .packs
                        .insert(id, frames.iter().map(|frame| u64::from(frame.length)).sum());
                }
                Fact::Recipe(digest, chunks) => {
                    self.add_recipe(id, digest, &chunks)?;
                    locked(&self.state).packs.insert(id, 0);
                }
                Fact::Root(root) => {
                    self.add_root(id, &root)?;
                    self.add_to_history(id, &root);
                }
                Fact::CacheUse { reused, misses } => {
                    locked(&self.misses).apply(misses);
                    let mut state = locked(&self.state);
                    let day = state.days.entry(day_of(id.time())).or_default();
                    day.reused = day.reused.saturating_add(reused);
                }
                Fact::Lost(lost) => locked(&self.misses).apply_losses(id.time(), lost),
                Fact::Condemned(packs) => {
                    let State { condemned, dropped, .. } = &mut *locked(&self.state);
                    for pack in packs.into_iter().filter(|pack| !dropped.contains_key(pack)) {
                        condemned.entry(pack).or_insert(id);
                    }
                }
                Fact::Dropped(ids) => {
                    for gone in ids {
                        // `dropped` keeps this fact from being applied again.
                        applied.remove(&gone);
                        self.apply_drop(gone, id)?;
                    }
                }
                Fact::Activity(tally, roots) => {
                    let State { days, used, oldest_activity, .. } = &mut *locked(&self.state);
                    days.entry(day_of(id.time())).or_default().tally.add(tally);
                    *oldest_activity = Some(oldest_activity.map_or(id, |oldest| oldest.min(id)));
                    for root in roots {
                        used.entry(root).and_modify(|time| *time = id.time().max(*time)).or_insert(id.time());
                    }
                }
            }
            applied.insert(id);
        }
        Ok(())
    }

    fn apply_drop(&self, gone: Id, fact: Id) -> Result<()> {
        let mut state = locked(&self.state);
        state.dropped.insert(gone, fact);
        state.condemned.remove(&gone);
        state.used.remove(&gone);
        let is_pack = state.packs.remove(&gone).is_some();
        drop(state);
        if is_pack {
            return self.remove_pieces(gone);
        }
        if let Some(root) = self.root(gone)? {
            self.remove_from_history(gone, &root);
        }
        self.remove_root(gone)
    }

    /// Adds to the project's activity, and marks `root` as used now.
    pub fn count(&self, tally: Tally, root: Option<Id>) {
        let mut state = locked(&self.state);
        state.unwritten_tally.add(tally);
        if let Some(root) = root {
            state.unwritten_uses.insert(root);
            state.used.insert(root, Timestamp::now());
        }
    }

    pub fn count_reused(&self, bytes: u64) {
        let mut state = locked(&self.state);
        state.unwritten_reused = state.unwritten_reused.saturating_add(bytes);
    }

    pub fn flush_activity(&self) -> Result<()> {
        let misses = locked(&self.misses).take_unwritten();
        let mut state = locked(&self.state);
        let tally = std::mem::take(&mut state.unwritten_tally);
        let roots = std::mem::take(&mut state.unwritten_uses);
        let reused = std::mem::take(&mut state.unwritten_reused);
        drop(state);
        let mut facts = Vec::new();
        if tally != Tally::default() || !roots.is_empty() {
            facts.push((Id::new(), Fact::Activity(tally, Vec::from_iter(roots))));
        }
        if reused > 0 || !misses.is_empty() {
            facts.push((Id::new(), Fact::CacheUse { reused, misses }));
        }
        if facts.is_empty() { Ok(()) } else { self.log.append(facts, &|facts| self.apply(facts)) }
    }

    pub fn days(&self) -> BTreeMap<Date, Day> {
        let state = locked(&self.state);
        let mut days = state.days.clone();
        let today = days.entry(day_of(Timestamp::now())).or_default();
        today.tally.add(state.unwritten_tally);
        today.reused = today.reused.saturating_add(state.unwritten_reused);
        days
    }

    pub fn bytes(&self) -> u64 {
        locked(&self.state).packs.values().sum()
    }

    pub fn bytes_of<'a>(&self, packs: impl Iterator<Item = &'a Id>) -> u64 {
        let state = locked(&self.state);
        packs.filter_map(|pack| state.packs.get(pack)).sum()
    }

    /// Returns the packs that a new root may rely on.
    pub fn usable_packs(&self) -> Vec<Id> {
        let state = locked(&self.state);
        state.packs.keys().filter(|pack| state.is_usable(pack)).copied().collect()
    }

    pub fn condemned_before(&self, wait: Duration) -> HashSet<Id> {
        locked(&self.state)
            .condemned
            .iter()
            .filter(|(_, fact)| fact.age() >= wait)
            .map(|(pack, _)| *pack)
            .collect()
    }

    fn pack_name(&self, pack: Id) -> String {
        format!("projects/{}/packs/{pack}", self.key)
    }

    pub fn delete_pack(&self, pack: Id) -> Result<()> {
        self.storage.delete(&self.pack_name(pack))
    }

    /// Returns the packs in the storage that the log does not know of. Deletes any that the log says are dropped.
    pub fn stray_packs(&self) -> Result<Vec<Id>> {
        let listed = self.storage.list(&format!("projects/{}/packs", self.key))?;
        let state = locked(&self.state);
        let is_stray = |pack: &Id| !state.packs.contains_key(pack) && !state.condemned.contains_key(pack);
        let strays = listed.iter().filter_map(|(name, _)| Id::parse(name)).filter(is_stray);
        let (dropped, strays): (Vec<_>, _) = strays.partition(|pack| state.dropped.contains_key(pack));
        drop(state);
        for pack in dropped {
            self.delete_pack(pack)?;
        }
        Ok(strays)
    }

    /// Rewrites the log about once a day, without what is dropped, and without activity older than `kept`.
    pub fn compact_log(&self, kept: Duration) -> Result<()> {
        let state = locked(&self.state);
        let has_old_drops = state.dropped.values().any(|fact| fact.age() > DROP_RETENTION + DAY);
        if !has_old_drops
            && state.oldest_activity.is_none_or(|oldest| oldest.age() < kept.saturating_add(DAY))
        {
            return Ok(());
        }
        drop(state);
        let keep = |id: Id, fact: &mut Fact| {
            let state = locked(&self.state);
            match fact {
                Fact::Dropped(_) => id.age() < DROP_RETENTION,
                Fact::Activity(..) | Fact::CacheUse { .. } | Fact::Lost(_) => id.age() < kept,
                Fact::Condemned(packs) => {
                    packs.retain(|pack| !state.dropped.contains_key(pack));
                    !packs.is_empty()
                }
                _ => !state.dropped.contains_key(&id),
            }
        };
        self.sync()?;
        self.log.rewrite(&keep, &|facts| self.apply(facts))?;
        let mut state = locked(&self.state);
        state.dropped.retain(|_, fact| fact.age() < DROP_RETENTION);
        state.oldest_activity = None;
        Ok(())
    }
}

impl State {
    fn is_usable(&self, pack: &Id) -> bool {
        self.packs.contains_key(pack) && !self.condemned.contains_key(pack)
    }
}
