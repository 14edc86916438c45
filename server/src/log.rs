//! A project's facts in the storage, as segments that never change.
//!
//! A segment is a header line, the encoded facts, and the SHA-256 of those.
//!
//! Anyone may merge segments into new ones. The last of those names the ones that they replace, which are deleted
//! only after longer than a listing may take. So a listing that misses a segment has what replaced it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use repro_model::Digest;
use serde::{Deserialize, Serialize};

use crate::facts::{Fact, Facts, Id};
use crate::{Error, Result, Storage, locked};

const HEADER: &[u8] = b"repro-log 2\n";
/// Version 1 is still read, since version 2 only adds kinds of facts and of roots.
const FIRST_HEADER: &[u8] = b"repro-log 1\n";
/// A slower listing may have missed both a segment and its replacement, so it is repeated.
const MAX_LISTING: Duration = Duration::from_secs(3);
const DELETE_AFTER: Duration = Duration::from_secs(4);
/// A segment of this size is merged only when the whole log is written anew.
const FULL_BYTES: u64 = 2 << 20;
const MERGED_AT_ONCE: usize = 12;

#[derive(Default, Serialize, Deserialize)]
struct Segment {
    replaces: Vec<Id>,
    facts: Facts,
}

/// Adds facts to a replica's view of the project.
pub type Apply<'a> = &'a dyn Fn(Facts) -> Result<()>;
/// Holds the facts that are still to be written, each batch with the channel that its caller waits on.
type Waiting = Vec<(Facts, mpsc::Sender<Result<(), String>>)>;

pub struct Log {
    storage: Arc<Storage>,
    folder: String,
    segments: Mutex<Segments>,
    /// The start time of the latest listing that was applied completely.
    synced: Mutex<Option<Instant>>,
    waiting: Mutex<Waiting>,
    writing: Mutex<()>,
    has_grown: AtomicBool,
}

#[derive(Default)]
struct Segments {
    /// Holds the size of each applied segment, and the time when it was applied.
    read: HashMap<Id, (u64, Instant)>,
    /// Holds the time since which each of these segments is known to be replaced.
    replaced: HashMap<Id, Instant>,
}

enum SyncError {
    /// The listing may have missed a segment. Another attempt may not.
    Incomplete,
    Failed(Error),
}

impl Log {
    pub fn new(storage: Arc<Storage>, folder: String) -> Self {
        Self {
            storage,
            folder,
            segments: Mutex::default(),
            synced: Mutex::default(),
            waiting: Mutex::default(),
            writing: Mutex::default(),
            has_grown: AtomicBool::new(false),
        }
    }

    fn name(&self, id: Id) -> String {
        format!("{}/{id}", self.folder)
    }

    /// Applies every fact that was written before `asked`. Callers that wait together share one listing.
    pub fn sync(&self, asked: Instant, apply: Apply) -> Result<()> {
        let _span = tracing::debug_span!("sync", log = self.folder).entered();
        let mut synced = locked(&self.synced);
        let is_current = |synced: Option<Instant>| synced.is_some_and(|begun| begun > asked);
        if is_current(*synced) {
            return Ok(());
        }
        let attempt = || {
            let begun = Instant::now();
            if self.apply_listing(begun, apply).map_err(SyncError::Failed)? {
                *synced = Some(begun);
            }
            if is_current(*synced) { Ok(()) } else { Err(SyncError::Incomplete) }
        };
        let at_once = ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(7);
        match attempt.retry(at_once).when(|error| matches!(error, SyncError::Incomplete)).call() {
            Ok(()) => Ok(()),
            Err(SyncError::Incomplete) => Err(Error::Storage("it lists the log too slowly".into())),
            Err(SyncError::Failed(error)) => Err(error),
        }
    }

    /// Lists the segments, and applies the new ones. Returns whether that is certain to have missed none.
    fn apply_listing(&self, begun: Instant, apply: Apply) -> Result<bool> {
        let listed = self.storage.list(&self.folder)?;
        let mut is_whole = begun.elapsed() < MAX_LISTING;
        let listed: HashMap<Id, u64> =
            listed.into_iter().filter_map(|(name, size)| Some((Id::parse(&name)?, size))).collect();
        let mut segments = locked(&self.segments);
        // Forget the deleted segments. One that was noted during the listing may only be too new to show.
        segments.read.retain(|id, (_, since)| listed.contains_key(id) || *since > begun);
        segments.replaced.retain(|id, since| listed.contains_key(id) || *since > begun);
        let new: Vec<_> = listed.into_iter().filter(|(id, _)| !segments.read.contains_key(id)).collect();
        drop(segments);
        for (id, size) in new {
            match self.read(id)? {
                Some(segment) => self.note(id, size, segment, apply)?,
                None => is_whole = false,
            }
        }
        Ok(is_whole)
    }

    /// Returns the time since the last sync, or zero while one is under way.
    pub fn idle(&self) -> Duration {
        self.synced
            .try_lock()
            .ok()
            .and_then(|synced| *synced)
            .map(|begun| begun.elapsed())
            .unwrap_or_default()
    }

    fn read(&self, id: Id) -> Result<Option<Segment>> {
        let Some(bytes) = self.storage.get(&self.name(id))? else { return Ok(None) };
        let body = bytes.strip_prefix(HEADER).or(bytes.strip_prefix(FIRST_HEADER)).ok_or_else(|| {
            Error::Storage(format!("{} has a later format than this repro reads", self.name(id)))
        })?;
        let intact = body.split_last_chunk().filter(|(body, sum)| Digest::of(body).0 == **sum);
        let (body, _) = intact.ok_or_else(|| Error::Storage(format!("{} is damaged", self.name(id))))?;
        Ok(Some(postcard::from_bytes(body)?))
    }

    fn note(&self, id: Id, size: u64, Segment { replaces, facts }: Segment, apply: Apply) -> Result<()> {
        apply(facts)?;
        let mut segments = locked(&self.segments);
        let now = Instant::now();
        segments.read.insert(id, (size, now));
        for old in replaces {
            segments.replaced.entry(old).or_insert(now);
        }
        Ok(())
    }

    fn write(&self, segment: Segment, apply: Apply) -> Result<()> {
        let body = postcard::to_stdvec(&segment)?;
        let id = Id::new();
        let bytes = [HEADER, &body, &Digest::of(&body).0].concat();
        let size = bytes.len() as u64;
        self.storage.put(&self.name(id), bytes.into())?;
        self.has_grown.store(true, Ordering::Relaxed);
        self.note(id, size, segment, apply)
    }

    /// Returns once the facts are durable and applied. Callers that wait together share one segment.
    pub fn append(&self, facts: Facts, apply: Apply) -> Result<()> {
        let (sender, written) = mpsc::channel();
        locked(&self.waiting).push((facts, sender));
        let _one_at_a_time = locked(&self.writing);
        // The previous holder of the lock may have written these facts along with its own.
        let result = written.try_recv().unwrap_or_else(|_| {
            let (facts, senders): (Vec<_>, Vec<_>) =
                std::mem::take(&mut *locked(&self.waiting)).into_iter().unzip();
            let segment = Segment { facts: facts.into_iter().flatten().collect(), ..Segment::default() };
            let result = self.write(segment, apply).map_err(|error| error.to_string());
            for sender in senders {
                sender.send(result.clone()).ok();
            }
            result
        });
        result.map_err(Error::Storage)
    }

    /// Returns the size and id of each segment that is not replaced, the smallest first.
    fn live(&self) -> Vec<(u64, Id)> {
        let Segments { read, replaced } = &*locked(&self.segments);
        let mut live: Vec<_> = read
            .iter()
            .filter(|(id, _)| !replaced.contains_key(id))
            .map(|(id, (size, _))| (*size, *id))
            .collect();
        live.sort();
        live
    }

    /// Keeps listings short: deletes what is replaced, and merges segments of about one size.
    pub fn tidy(&self, apply: Apply) -> Result<()> {
        let mut segments = locked(&self.segments);
        let due: Vec<_> = segments.replaced.extract_if(|_, since| since.elapsed() > DELETE_AFTER).collect();
        for (id, _) in &due {
            segments.read.remove(id);
        }
        drop(segments);
        for (id, _) in due {
            self.storage.delete(&self.name(id))?;
        }
        if !self.has_grown.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        // Stop at a segment that is much larger than all smaller ones together, so that each fact is rewritten seldom.
        let mut small = Vec::new();
        let mut sum = 0;
        for (size, id) in self.live() {
            if size >= FULL_BYTES.min(2 * sum + 4096) {
                break;
            }
            sum += size;
            small.push(id);
        }
        if small.len() < MERGED_AT_ONCE { Ok(()) } else { self.merge(small, &|_, _| true, apply) }
    }

    /// Rewrites the whole log with only the facts that `keep` accepts. `keep` may also shorten a fact.
    pub fn rewrite(&self, keep: &dyn Fn(Id, &mut Fact) -> bool, apply: Apply) -> Result<()> {
        self.merge(self.live().into_iter().map(|(_, id)| id).collect(), keep, apply)
    }

    fn merge(&self, inputs: Vec<Id>, keep: &dyn Fn(Id, &mut Fact) -> bool, apply: Apply) -> Result<()> {
        let mut merged = Segment::default();
        let mut replaces = Vec::new();
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for input in inputs {
            let Some(segment) = self.read(input)? else { continue };
            for (id, mut fact) in segment.facts {
                if bytes > FULL_BYTES as usize {
                    self.write(std::mem::take(&mut merged), apply)?;
                    bytes = 0;
                }
                if seen.insert(id) && keep(id, &mut fact) {
                    bytes += postcard::to_stdvec(&fact)?.len();
                    merged.facts.push((id, fact));
                }
            }
            // The segments that this one replaced may still exist, if a replica died before deleting them.
            replaces.extend(
                segment.replaces.into_iter().filter(|old| locked(&self.segments).replaced.contains_key(old)),
            );
            replaces.push(input);
        }
        self.write(Segment { replaces, ..merged }, apply)
    }
}
