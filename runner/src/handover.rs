//! Joins a build whose other cells run on other machines.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use repro_cache::{Choice, IfPresent, Lease, Place, Stamps, random_run_id};
use repro_core::Result;
use repro_model::Digest;
use repro_plan::PlannedCell;

/// How long the store keeps an artifact that it was only handed.
const KEPT: SignedDuration = SignedDuration::from_hours(24);

/// Makes a copy of the folder an artifact of the cell's build.
pub fn receive_artifact(
    lease: &Lease,
    project: &str,
    cell: &PlannedCell,
    name: &str,
    folder: &Path,
) -> Result<()> {
    let (build, _) = cell.workflow.begin_build(lease.store(), project, random_run_id)?;
    let tree = store_folder(lease, folder)?;
    lease.add_artifact_of(
        (project, &build, &build),
        name,
        tree,
        Timestamp::now() + KEPT,
        IfPresent::Merge,
    )?;
    Ok(())
}

fn store_folder(lease: &Lease, folder: &Path) -> Result<Digest> {
    let mut capture = lease.capture(Stamps::default(), &())?;
    capture.with_mtimes = false;
    let directory = fs_err::File::open(folder)?.into_parts().0.into();
    let place = Place { directory, name: ".".into(), shown: folder.into() };
    capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
    Ok(capture.finish()?.tree)
}
