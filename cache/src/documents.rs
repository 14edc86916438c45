//! The two JSON documents that describe a run, in a bundle or on a server.

use repro_model::{Digest, RecordError, RunInputs, RunRecord};

pub const RECORD: &str = "run.json";
pub const INPUTS: &str = "inputs.json";
/// A thin bundle has this third document.
pub const OMISSIONS: &str = "thin.json";
/// The limit on each document and each tree from another machine, since they are read into memory.
pub const MAX_DOCUMENT_BYTES: u64 = 512 << 20;

/// Parses the documents of a run from another machine. The error says why they are not valid.
///
/// The run must have ended. Its record must list every tree that either document refers to, because only the
/// listed trees travel with the run.
pub fn parse_documents(record: &[u8], inputs: &[u8]) -> Result<(RunRecord, RunInputs), String> {
    parse(record, inputs, |record, inputs| {
        inputs.trees().into_iter().chain(record.layers.iter().map(|layer| layer.0)).collect()
    })
}

/// Does the same for a thin bundle. Its record need list only the trees that are read before the rest is fetched.
pub fn parse_thin_documents(record: &[u8], inputs: &[u8]) -> Result<(RunRecord, RunInputs), String> {
    parse(record, inputs, |_, inputs| inputs.sources.iter().map(|(tree, _)| *tree).collect())
}

/// `needed` gives the trees that the record must list, beside those of its artifacts.
fn parse(
    record: &[u8],
    inputs: &[u8],
    needed: fn(&RunRecord, &RunInputs) -> Vec<Digest>,
) -> Result<(RunRecord, RunInputs), String> {
    let record = RunRecord::from_json(&String::from_utf8_lossy(record)).map_err(|error| error.to_string())?;
    let inputs: RunInputs =
        serde_json::from_slice(inputs).map_err(|error| RecordError::from(error).to_string())?;
    if !needed(&record, &inputs)
        .iter()
        .chain(record.artifacts.values())
        .all(|tree| record.trees.contains(tree))
        || record.result.is_none()
    {
        return Err("its record and its inputs disagree".into());
    }
    Ok((record, inputs))
}
