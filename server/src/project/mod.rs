//! One project, as a replica sees it. What is large lies in SQLite's temporary files, which die with the process.

mod clean;
mod content;
mod pieces;
mod roots;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::civil::Date;
use rusqlite::Connection;

pub use self::roots::Shelf;
use crate::facts::{Fact, Facts, Id, Tally};
use crate::log::Log;
use crate::{Result, Storage, locked};

/// How far back a cell's last green run is looked for.
pub const SEARCHED_RUNS: u32 = 200;

const DAY: Duration = Duration::from_secs(86400);
/// How long the log says that something is dropped. A view that is a day behind is read anew.
const REMEMBERED: Duration = DAY.saturating_mul(7);

pub struct Project {
    pub key: String,
    storage: Arc<Storage>,
    log: Log,
    state: Mutex<State>,
    pieces: Mutex<Connection>,
    roots: Mutex<Connection>,
    /// Held while facts are applied, so that none counts as known before it shows.
    applied: Mutex<HashSet<Id>>,
    examined: clean::Examined,
}

#[derive(Default)]
struct State {
    /// With their sizes.
    packs: HashMap<Id, u64>,
    /// Each with the id of the first fact that says so.
    condemned: HashMap<Id, Id>,
    dropped: HashMap<Id, Id>,
    used: HashMap<Id, Timestamp>,
    days: BTreeMap<Date, Tally>,
    /// What this replica has yet to write of its activity.
    counted: (Tally, HashSet<Id>),
    /// When the oldest fact was written that a rewrite may leave out one day.
    oldest_activity: Option<Id>,
}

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
        let (log, (state, applied)) =
            (Log::new(storage.clone(), format!("projects/{key}/log")), Default::default());
        let (pieces, roots) = (scratch(pieces::SCHEMA)?, scratch(roots::SCHEMA)?);
        Ok(Self {
            key: key.into(),
            storage,
            log,
            state,
            pieces,
            roots,
            applied,
            examined: Default::default(),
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
    pub fn state_of(&self, fact: fn(Vec<Id>) -> Fact, ids: Vec<Id>) -> Result<()> {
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
                Fact::Root(root) => self.add_root(id, &root)?,
                Fact::Condemned(packs) => {
                    let State { condemned, dropped, .. } = &mut *locked(&self.state);
                    let packs = packs.into_iter().filter(|pack| !dropped.contains_key(pack));
                    packs.for_each(|pack| _ = condemned.entry(pack).or_insert(id));
                }
                Fact::Dropped(ids) => ids.into_iter().try_for_each(|gone| {
                    applied.remove(&gone);
                    self.apply_drop(gone, id)
                })?,
                Fact::Activity(tally, roots) => {
                    let State { days, used, oldest_activity, .. } = &mut *locked(&self.state);
                    days.entry(day_of(id.time())).or_default().add(tally);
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
        if is_pack { self.remove_pieces(gone) } else { self.remove_root(gone) }
    }

    /// `root` counts as used now.
    pub fn count(&self, tally: Tally, root: Option<Id>) {
        let State { counted, used, .. } = &mut *locked(&self.state);
        counted.0.add(tally);
        counted.1.extend(root);
        used.extend(root.map(|root| (root, Timestamp::now())));
    }

    pub fn flush_activity(&self) -> Result<()> {
        let (tally, roots) = std::mem::take(&mut locked(&self.state).counted);
        if tally == Tally::default() && roots.is_empty() {
            Ok(())
        } else {
            self.append(Id::new(), Fact::Activity(tally, Vec::from_iter(roots)))
        }
    }

    pub fn days(&self) -> BTreeMap<Date, Tally> {
        let state = locked(&self.state);
        let mut days = state.days.clone();
        days.entry(day_of(Timestamp::now())).or_default().add(state.counted.0);
        days
    }

    pub fn bytes(&self) -> u64 {
        locked(&self.state).packs.values().sum()
    }

    pub fn bytes_of<'a>(&self, packs: impl Iterator<Item = &'a Id>) -> u64 {
        let state = locked(&self.state);
        packs.filter_map(|pack| state.packs.get(pack)).sum()
    }

    /// Those that a new root may rely on.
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

    /// Packs in the storage that the log does not know of. Those that it says are dropped are deleted.
    pub fn stray_packs(&self) -> Result<Vec<Id>> {
        let listed = self.storage.list(&format!("projects/{}/packs", self.key))?;
        let state = locked(&self.state);
        let is_stray = |pack: &Id| !state.packs.contains_key(pack) && !state.condemned.contains_key(pack);
        let strays = listed.iter().filter_map(|(name, _)| Id::parse(name)).filter(is_stray);
        let (dropped, strays): (Vec<_>, _) = strays.partition(|pack| state.dropped.contains_key(pack));
        drop(state);
        dropped.into_iter().try_for_each(|pack| self.delete_pack(pack)).map(|()| strays)
    }

    /// About once a day, writes the log anew without what is dropped, and without activity older than `kept`.
    pub fn forget(&self, kept: Duration) -> Result<()> {
        let state = locked(&self.state);
        let has_old_drops = state.dropped.values().any(|fact| fact.age() > REMEMBERED + DAY);
        if !has_old_drops
            && state.oldest_activity.is_none_or(|oldest| oldest.age() < kept.saturating_add(DAY))
        {
            return Ok(());
        }
        drop(state);
        let keep = |id: Id, fact: &mut Fact| {
            let state = locked(&self.state);
            match fact {
                Fact::Dropped(_) => id.age() < REMEMBERED,
                Fact::Activity(..) => id.age() < kept,
                Fact::Condemned(packs) => {
                    packs.retain(|pack| !state.dropped.contains_key(pack));
                    !packs.is_empty()
                }
                _ => !state.dropped.contains_key(&id),
            }
        };
        self.sync().and_then(|()| self.log.rewrite(&keep, &|facts| self.apply(facts)))?;
        let mut state = locked(&self.state);
        state.dropped.retain(|_, fact| fact.age() < REMEMBERED);
        state.oldest_activity = None;
        Ok(())
    }
}

impl State {
    fn is_usable(&self, pack: &Id) -> bool {
        self.packs.contains_key(pack) && !self.condemned.contains_key(pack)
    }
}
