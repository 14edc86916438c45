//! A part of a job's root filesystem.

use std::path::PathBuf;

use repro_model::Slice;

#[derive(Clone)]
pub enum Part {
    Stored(Slice),
    /// A folder with what steps have changed.
    Upper(PathBuf),
}
