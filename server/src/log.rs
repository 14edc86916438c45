//! A project's facts in the storage, as segments that never change.
//!
//! A segment is a header line, its encoding, and the SHA-256 of that.
//!
//! Anyone may merge segments into new ones. The last of those names the ones that they replace, which are deleted
//! only after longer than a listing may take. So a listing that misses a segment has what replaced it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use repro_model::Digest;
use serde::{Deserialize, Serialize};

use crate::facts::{Fact, Facts, Id};
use crate::{Error, Result, Storage, locked};

const HEADER: &[u8] = b"repro-log 2\n";
/// Version 2 only adds a kind of root.
const FIRST_HEADER: &[u8] = b"repro-log 1\n";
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

pub type Apply<'a> = &'a dyn Fn(Facts) -> Result<()>;
type Waiting = Vec<(Facts, mpsc::Sender<Result<(), String>>)>;

pub struct Log {
    storage: Arc<Storage>,
    folder: String,
    segments: Mutex<Segments>,
    /// When the latest listing began that was read to its end.
    synced: Mutex<Option<Instant>>,
    waiting: Mutex<Waiting>,
    writing: Mutex<()>,
    has_grown: AtomicBool,
}

#[derive(Default)]
struct Segments {
    /// Those that were applied, with their sizes and the time of that.
    read: HashMap<Id, (u64, Instant)>,
    /// Since when each is known to be replaced.
    replaced: HashMap<Id, Instant>,
}

impl Log {
    pub fn new(storage: Arc<Storage>, folder: String) -> Self {
        let (segments, synced, waiting, writing, has_grown) = Default::default();
        Self { storage, folder, segments, synced, waiting, writing, has_grown }
    }

    fn name(&self, id: Id) -> String {
        format!("{}/{id}", self.folder)
    }

    /// Applies all that was written before it was `asked`. Callers that wait together share one listing.
    pub fn sync(&self, asked: Instant, apply: Apply) -> Result<()> {
        let mut synced = locked(&self.synced);
        for _ in 0..8 {
            if synced.is_some_and(|begun| begun > asked) {
                return Ok(());
            }
            let (begun, listed) = (Instant::now(), self.storage.list(&self.folder)?);
            let mut is_whole = begun.elapsed() < MAX_LISTING;
            let listed: HashMap<Id, u64> =
                listed.into_iter().filter_map(|(name, size)| Some((Id::parse(&name)?, size))).collect();
            let mut segments = locked(&self.segments);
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
            *synced = is_whole.then_some(begun).or(*synced);
        }
        let failure = || Error::Storage("it lists the log too slowly".into());
        synced.filter(|begun| *begun > asked).map(drop).ok_or_else(failure)
    }

    /// How long ago the last sync was. One that is under way counts as now.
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
        let sound = body.split_last_chunk().filter(|(body, sum)| Digest::of(body).0 == **sum);
        let (body, _) = sound.ok_or_else(|| Error::Storage(format!("{} is damaged", self.name(id))))?;
        Ok(Some(postcard::from_bytes(body)?))
    }

    fn note(&self, id: Id, size: u64, Segment { replaces, facts }: Segment, apply: Apply) -> Result<()> {
        apply(facts)?;
        let (mut segments, now) = (locked(&self.segments), Instant::now());
        segments.read.insert(id, (size, now));
        replaces.into_iter().for_each(|old| _ = segments.replaced.entry(old).or_insert(now));
        Ok(())
    }

    fn write(&self, segment: Segment, apply: Apply) -> Result<()> {
        let body = postcard::to_stdvec(&segment)?;
        let (id, bytes) = (Id::new(), [HEADER, &body, &Digest::of(&body).0].concat());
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
        let result = written.try_recv().unwrap_or_else(|_| {
            let (facts, senders): (Vec<_>, Vec<_>) =
                std::mem::take(&mut *locked(&self.waiting)).into_iter().unzip();
            let segment = Segment { facts: facts.into_iter().flatten().collect(), ..Segment::default() };
            let result = self.write(segment, apply).map_err(|fault| fault.to_string());
            senders.iter().for_each(|sender| _ = sender.send(result.clone()));
            result
        });
        result.map_err(Error::Storage)
    }

    /// Those that are not replaced, the smallest first.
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
        due.iter().for_each(|(id, _)| _ = segments.read.remove(id));
        drop(segments);
        due.into_iter().try_for_each(|(id, _)| self.storage.delete(&self.name(id)))?;
        if !self.has_grown.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let mut sum = 0;
        let is_alike = |(size, _): &(u64, Id)| (*size < FULL_BYTES.min(2 * sum + 4096), sum += size).0;
        let small: Vec<Id> = self.live().into_iter().take_while(is_alike).map(|(_, id)| id).collect();
        if small.len() < MERGED_AT_ONCE { Ok(()) } else { self.merge(small, &|_, _| true, apply) }
    }

    /// Writes the whole log anew, with the facts that `keep` wants. It may also shorten them.
    pub fn rewrite(&self, keep: &dyn Fn(Id, &mut Fact) -> bool, apply: Apply) -> Result<()> {
        self.merge(self.live().into_iter().map(|(_, id)| id).collect(), keep, apply)
    }

    fn merge(&self, inputs: Vec<Id>, keep: &dyn Fn(Id, &mut Fact) -> bool, apply: Apply) -> Result<()> {
        let (mut merged, mut replaces, mut seen, mut bytes) =
            (Segment::default(), Vec::new(), HashSet::new(), 0);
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
            // What it replaced may outlast it, if a replica died before deleting that.
            replaces.extend(
                segment.replaces.into_iter().filter(|old| locked(&self.segments).replaced.contains_key(old)),
            );
            replaces.push(input);
        }
        self.write(Segment { replaces, ..merged }, apply)
    }
}
