//! The facts that a project's log records.
//!
//! They are encoded with [postcard], so the order of fields and variants here is part of the stored format.

mod runs;

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use repro_cache::Totals;
use repro_cache::remote::wire::SharedEntry;
use repro_model::Digest;
use serde::{Deserialize, Serialize};

pub use self::runs::{Commit, Run, RunDetails, Verdict};

/// Identifies a fact or a log segment.
/// Six bytes of the time in milliseconds precede ten random ones, so ids sort by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// Returns an id that sorts after every earlier one of this process.
    pub fn new() -> Self {
        static LAST: Mutex<u128> = Mutex::new(0);
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random[6..]).expect("the system has randomness");
        let now = Timestamp::now().as_millisecond() as u128;
        let mut last = crate::locked(&LAST);
        *last = (now << 80 | u128::from_be_bytes(random)).max(*last + 1);
        Self(last.to_be_bytes())
    }

    pub fn parse(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }

    pub fn time(self) -> Timestamp {
        Timestamp::from_millisecond((u128::from_be_bytes(self.0) >> 80) as i64).unwrap_or_default()
    }

    pub fn age(self) -> Duration {
        Timestamp::now().duration_since(self.time()).try_into().unwrap_or_default()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

pub type Facts = Vec<(Id, Fact)>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Fact {
    /// The pack with the fact's id holds these frames, in order.
    Pack(Vec<Packed>),
    /// These chunks were checked to make up the object. It is collected as a pack is.
    Recipe(Digest, Vec<Digest>),
    Root(Box<Root>),
    /// No new root may rely on these packs.
    Condemned(Vec<Id>),
    /// These roots and packs are gone.
    Dropped(Vec<Id>),
    /// One replica counted this activity, and saw these roots used.
    Activity(Tally, Vec<Id>),
    /// One replica saw these misses, and was told of so many bytes that pushes did not have to send again.
    CacheUse {
        reused: u64,
        misses: Vec<Miss>,
    },
    /// These entries were dropped.
    Lost(Vec<Lost>),
}

/// Describes lookups of one key that did not find exactly that key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Miss {
    pub scope: Scope,
    pub key: String,
    pub paths: Vec<String>,
    /// When the latest of them was, and the key that it fell back to.
    pub at: Timestamp,
    pub matched: Option<String>,
    /// How many they were. A report of causes has none, since its lookup is counted already.
    pub lookups: u64,
    /// The causes that a client reported, as JSON.
    pub causes: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lost {
    pub scope: Scope,
    pub key: String,
    pub paths: Vec<String>,
    /// This is false if someone removed the entry.
    pub is_evicted: bool,
}

/// Describes one chunk in a pack.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Packed {
    pub digest: Digest,
    /// The chunk's size once it is unpacked.
    pub size: u32,
    /// The length of the chunk's frame in the pack.
    pub length: u32,
}

/// An entry, a run or a layer. It keeps the packs that it names in the storage.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Root {
    pub project: String,
    pub scope: Scope,
    /// An entry's key, a run's id, or a tree's digest.
    pub name: String,
    /// The content. For a run, this is the tree of its papers: its record, inputs and logs.
    pub tree: Digest,
    pub packs: Vec<Id>,
    pub kind: Kind,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scope {
    pub git_ref: String,
    /// The id of the only token that may read the root, if it is private.
    pub owner: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Kind {
    Tree,
    Entry {
        paths: Vec<String>,
        totals: Totals,
    },
    /// Only version 1 of the log has these. The run's papers tell whether it was clean.
    UnjudgedRun(Run),
    /// A run whose other details only its papers tell. None is written any more.
    Run {
        run: Run,
        is_clean: bool,
    },
    DescribedRun {
        run: Run,
        details: Box<RunDetails>,
    },
    /// An entry with the tree that says what its key was made of.
    DescribedEntry {
        paths: Vec<String>,
        totals: Totals,
        origin: Digest,
    },
}

/// An entry of either kind.
pub struct EntryView<'a> {
    pub paths: &'a [String],
    pub totals: Totals,
    pub origin: Option<Digest>,
}

impl Kind {
    pub fn run(&self) -> Option<&Run> {
        match self {
            Self::UnjudgedRun(run) | Self::Run { run, .. } | Self::DescribedRun { run, .. } => Some(run),
            Self::Tree | Self::Entry { .. } | Self::DescribedEntry { .. } => None,
        }
    }

    pub fn entry(&self) -> Option<EntryView<'_>> {
        match self {
            Self::Entry { paths, totals } => Some(EntryView { paths, totals: *totals, origin: None }),
            Self::DescribedEntry { paths, totals, origin } => {
                Some(EntryView { paths, totals: *totals, origin: Some(*origin) })
            }
            _ => None,
        }
    }
}

impl Root {
    /// Returns the root as the API shows an entry, or `None` if it is no entry.
    pub fn into_shared_entry(self, id: Id) -> Option<SharedEntry> {
        let EntryView { paths, totals, .. } = self.kind.entry()?;
        Some(SharedEntry {
            git_ref: self.scope.git_ref,
            own: self.scope.owner.is_some(),
            key: self.name,
            paths: paths.into(),
            tree: self.tree,
            totals,
            created: id.time(),
        })
    }
}

/// Counts how a project's cache was used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub hits: u64,
    pub misses: u64,
    /// The total size of the entries that were hit.
    pub restored: u64,
    /// Only the first release counted this: the total size of what was pushed.
    pub offered: u64,
    /// The bytes that were uploaded.
    pub received: u64,
}

impl Tally {
    pub fn add(&mut self, more: Self) {
        self.hits = self.hits.saturating_add(more.hits);
        self.misses = self.misses.saturating_add(more.misses);
        self.restored = self.restored.saturating_add(more.restored);
        self.offered = self.offered.saturating_add(more.offered);
        self.received = self.received.saturating_add(more.received);
    }
}
