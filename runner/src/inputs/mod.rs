//! The two sources that a job can take its inputs from.
//!
//! A build has the live one. A replay has the recorded one alone. A resumed run has the recorded one, which turns to the
//! live one for what the record lacks.

mod checkout;
mod live;
mod recorded;

pub use self::checkout::LiveProject;
pub use self::live::{AfterSetup, LiveInputs};
pub use self::recorded::{Reach, RecordedInputs};
use repro_builtins::AvailableArtifact;
use repro_job::ArtifactQuery;

/// Starts what a JavaScript action asks about artifacts, as a record words it.
pub const ABOUT_ARTIFACTS: &str = r#"["artifacts""#;

/// The artifacts that the job has uploaded, and that the store does not have.
fn unstored_artifacts(query: &ArtifactQuery) -> Vec<AvailableArtifact> {
    let uploads = query.record.artifacts.iter().filter(|_| query.has_unstored);
    uploads
        .map(|(name, tree)| AvailableArtifact {
            id: None,
            name: name.clone(),
            tree: *tree,
            lacking: Vec::new(),
            is_own: true,
        })
        .collect()
}
