//! The reasons why a run's result may differ from CI's result for the same commit.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A way in which a run differs from the one that CI makes of its commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Deviation {
    Edits,
    Skip,
    AsOf,
    Resumed,
    Forced,
    Needs,
    Artifact,
    Cache,
    Trial,
    Flake,
    Clock,
    Kept,
    /// The run ended too early to tell, or a later release named the cause.
    #[serde(other)]
    Unknown,
}

/// All the deviations of one run. The run is clean if the set is empty.
pub type Deviations = BTreeSet<Deviation>;

impl Deviation {
    fn describe(self) -> &'static str {
        match self {
            Self::Edits => "it had uncommitted edits",
            Self::Skip => "--skip left steps out",
            Self::AsOf => "it used --as-of",
            Self::Resumed => "it was resumed",
            Self::Forced => "only --force started it",
            Self::Needs => "a job that it needs did not run, or was not clean",
            Self::Artifact => "it took an artifact of a run that was not clean",
            Self::Cache => "it restored a private cache entry, which `repro cache rm` removes",
            Self::Trial => "it only tried a mix of pins",
            Self::Flake => "`repro flake` made it, or the run that it repeats",
            Self::Clock => "its clock was set",
            Self::Kept => "it ran among kept files",
            Self::Unknown => "its record does not show that it was clean",
        }
    }

    /// Joins the causes into one clause. Returns `None` for a clean run.
    pub fn describe_all(deviations: &Deviations) -> Option<String> {
        let causes: Vec<&str> = deviations.iter().map(|deviation| deviation.describe()).collect();
        (!causes.is_empty()).then(|| causes.join(", and "))
    }
}
