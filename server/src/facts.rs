//! What a project's log says. The encoding is [postcard]'s, with fields and variants in the order declared here.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use repro_cache::Totals;
use repro_model::{Digest, Outcome};
use serde::{Deserialize, Serialize};

/// Six bytes of the time in milliseconds, and ten random ones. So ids sort by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// Later than any that this process has made.
    pub fn new() -> Self {
        static LAST: Mutex<u128> = Mutex::new(0);
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random[6..]).expect("the system has randomness");
        let (now, mut last) = (Timestamp::now().as_millisecond() as u128, crate::locked(&LAST));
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
    /// What one replica counted, and the roots that it saw used.
    Activity(Tally, Vec<Id>),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Packed {
    pub digest: Digest,
    pub size: u32,
    /// The frame's.
    pub length: u32,
}

/// What keeps content in the storage.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Root {
    pub project: String,
    pub scope: Scope,
    /// An entry's key, a run's id, or a tree's digest.
    pub name: String,
    /// A run's is that of its papers.
    pub tree: Digest,
    pub packs: Vec<Id>,
    pub kind: Kind,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub git_ref: String,
    /// The token that alone reads it.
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
    Run {
        run: Run,
        is_clean: bool,
    },
}

impl Kind {
    pub fn run(&self) -> Option<&Run> {
        match self {
            Self::UnjudgedRun(run) | Self::Run { run, .. } => Some(run),
            Self::Tree | Self::Entry { .. } => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub cell: String,
    pub title: String,
    pub sha: String,
    pub result: Outcome,
    pub started: Timestamp,
    /// It replays or resumes another.
    pub is_repeat: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub hits: u64,
    pub misses: u64,
    /// The sizes of the entries that were hit.
    pub restored: u64,
    /// The sizes of what was pushed, and the bytes that this took.
    pub offered: u64,
    pub received: u64,
}

impl Tally {
    pub fn add(&mut self, more: Self) {
        let Self { hits, misses, restored, offered, received } = self;
        let all = [hits, misses, restored, offered, received].into_iter();
        for (own, more) in all.zip([more.hits, more.misses, more.restored, more.offered, more.received]) {
            *own = own.saturating_add(more);
        }
    }

    /// What nobody had to build, or to send.
    pub fn saved(&self) -> u64 {
        self.restored.saturating_add(self.offered.saturating_sub(self.received))
    }
}
