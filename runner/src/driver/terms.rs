//! The names by which a driver and `repro ci run` understand each other.

use std::path::Path;

/// The variables of the step.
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
/// These have a name after them.
pub const SECRET: &str = "REPRO_SECRET_";
pub const VAR: &str = "REPRO_VAR_";

/// Within [`FOLDER`]: the artifacts that were downloaded, each in a folder of its name.
pub const NEEDED: &str = "needed";
pub const DOWNLOADED: &str = "downloaded";

/// Both a folder to upload, within [`FOLDER`], and the output that names its artifact.
pub const CELL: &str = "repro-cell";
pub const BUNDLE: &str = "repro-bundle";

/// The same for one of the cell's own artifacts, counted from 1.
pub fn upload(number: usize) -> String {
    format!("repro-artifact-{number}")
}

/// The output that says for how many days it is kept.
pub fn upload_days(number: usize) -> String {
    format!("{}-days", upload(number))
}

/// How the names of the artifacts with a job's results begin.
pub fn results_of(workflow: &str, job: &str) -> String {
    let stem = Path::new(workflow).file_stem().unwrap_or_default();
    format!("{CELL}.{}.{job}.", repro_workflow::slug(&stem.to_string_lossy()))
}
