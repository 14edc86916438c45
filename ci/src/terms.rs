//! The names of the variables, folders and outputs that a driver and `repro ci run` share.

use std::path::Path;

/// The first of the variables that a driver sets for `repro ci run`. It holds the original workflow's path.
pub const WORKFLOW: &str = "REPRO_WORKFLOW";
pub const JOB: &str = "REPRO_JOB";
pub const MATRIX: &str = "REPRO_MATRIX";
/// The `needs` context. A job that has no `outputs` there leaves them in its cells' artifacts.
pub const NEEDS: &str = "REPRO_NEEDS";
pub const INPUTS: &str = "REPRO_INPUTS";
pub const VARS: &str = "REPRO_VARS";
pub const VOLUMES: &str = "REPRO_VOLUMES";
/// How many steps stand ready to upload the cell's artifacts.
pub const UPLOADS: &str = "REPRO_UPLOADS";
pub const OPTIONS: &str = "REPRO_OPTIONS";
pub const FOLDER: &str = "REPRO_FOLDER";
/// The prefix of each variable that passes a secret. The secret's name follows it.
pub const SECRET: &str = "REPRO_SECRET_";
/// The prefix of each variable that passes an entry of `vars`.
pub const VAR: &str = "REPRO_VAR_";

/// The folder within [`FOLDER`] for the results of needed jobs, each in a folder named after its artifact.
pub const NEEDED: &str = "needed";
/// The folder within [`FOLDER`] for the artifacts that the job's steps download.
pub const DOWNLOADED: &str = "downloaded";

/// Starts the names of the artifacts that only keep a pattern from matching a single one.
pub const MARKER: &str = "repro-marker.";

/// Names both the folder within [`FOLDER`] that has the cell's result, and the output that names its artifact.
pub const CELL: &str = "repro-cell";
/// Names the folder and the output for the run's bundle, as [`CELL`] does for the result.
pub const BUNDLE: &str = "repro-bundle";

/// Names the folder and the output for one of the cell's own artifacts, counted from 1.
pub fn upload(number: usize) -> String {
    format!("repro-artifact-{number}")
}

/// Names the output that says for how many days that artifact is kept.
pub fn upload_days(number: usize) -> String {
    format!("{}-days", upload(number))
}

/// Returns the prefix of the names of the artifacts that hold a job's results.
pub fn results_of(workflow: &str, job: &str) -> String {
    let stem = Path::new(workflow).file_stem().unwrap_or_default();
    format!("{CELL}.{}.{job}.", repro_workflow::slug(&stem.to_string_lossy()))
}
