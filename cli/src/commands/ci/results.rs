//! What a cell leaves in its artifact: its result for the jobs that need it, and its pins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fs_err as fs;
use jiff::Timestamp;
use repro_model::{Deviations, Outcome, RunInputs};
use repro_runner::driver::check_format;
use repro_runner::{Error, Recorded, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::ui;

const FORMAT: u64 = 1;
const RESULT: &str = "result.json";
const PINS_SUFFIX: &str = ".pins.json";
/// Holds the cell's artifacts for which the driver has no step.
pub const SPARE: &str = "artifacts";
const MAX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Left {
    pub job: String,
    /// Tells apart the calls of one reusable workflow.
    pub call: String,
    pub result: Outcome,
    pub outputs: BTreeMap<String, String>,
    pub ended: Timestamp,
    /// The artifacts, of this cell and of those before it, that may hold a secret.
    #[serde(default)]
    pub with_secrets: BTreeSet<String>,
    #[serde(default)]
    pub deviations: Deviations,
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let fault = |cause: &dyn std::fmt::Display| Error::input(format!("{}: {cause}", path.display()));
    if fs::metadata(path).map_err(|cause| fault(&cause))?.len() > MAX_BYTES {
        return Err(fault(&"it is larger than 64 MiB"));
    }
    let text = fs::read_to_string(path).map_err(|cause| fault(&cause))?;
    let document =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| fault(&cause))?;
    check_format(&path.to_string_lossy(), &document, FORMAT)?;
    serde_json::from_value(document).map_err(|cause| fault(&cause))
}

fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let mut document = json!(content);
    document["format"] = json!(FORMAT);
    Ok(fs::write(path, document.to_string())?)
}

/// The folders within one, which may be absent.
pub fn folders_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut folders: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    folders
}

impl Left {
    pub fn write(&self, folder: &Path) -> Result<()> {
        write(&folder.join(RESULT), self)
    }

    /// Those of this call that were downloaded into `folder`, in the order in which they ended.
    pub fn all_in(folder: &Path, call: &str) -> Result<Vec<(Self, PathBuf)>> {
        let read = |folder: PathBuf| Ok((read::<Self>(&folder.join(RESULT))?, folder));
        let mut all = folders_in(folder).into_iter().map(read).collect::<Result<Vec<_>>>()?;
        all.retain(|(left, _)| left.call == call);
        all.sort_by_key(|(left, _)| left.ended);
        Ok(all)
    }
}

/// Completes the `needs` context, of which GitHub gave the results, with what the cells left.
pub fn needs(mut given: Map<String, Value>, cells: &[(Left, PathBuf)]) -> Value {
    for (job, entry) in &mut given {
        let result = serde_json::from_value(entry["result"].clone()).unwrap_or(Outcome::Skipped);
        // A job that is skipped when it is run again still has its earlier artifacts.
        let own =
            cells.iter().map(|(left, _)| left).filter(|left| left.job == *job && result != Outcome::Skipped);
        let outputs = entry.get("outputs").and_then(Value::as_object).cloned();
        if outputs.is_none() && result == Outcome::Success && own.clone().next().is_none() {
            ui::warning(&format!(
                "job `{job}` has no outputs here, since its artifacts are gone: run all jobs again"
            ));
        }
        let mut outputs = outputs.unwrap_or_default();
        let is_clean = own.clone().all(|left| left.deviations.is_empty());
        let set = own.flat_map(|left| &left.outputs).filter(|(_, value)| !value.is_empty());
        outputs.extend(set.map(|(name, value)| (name.clone(), json!(value))));
        *entry = json!({"result": result, "outputs": outputs, "clean": is_clean});
    }
    given.into()
}

#[derive(Serialize, Deserialize)]
struct Pins {
    cell: String,
    inputs: RunInputs,
}

/// Writes what `repro lock --from` reads of a run, and returns the file's name.
pub fn write_pins(folder: &Path, Recorded { record, inputs }: &Recorded) -> Result<String> {
    let (workflow, context, variables, exchanges, failure) = Default::default();
    let inputs = RunInputs { workflow, context, variables, exchanges, failure, ..inputs.clone() };
    let name = format!("{}{PINS_SUFFIX}", record.id);
    write(&folder.join(&name), &Pins { cell: record.cell.clone(), inputs })?;
    Ok(name)
}

/// The cell and its pins, if this names such a file.
pub fn read_pins(name: &str) -> Result<Option<(String, RunInputs)>> {
    let pins = name.ends_with(PINS_SUFFIX).then(|| read::<Pins>(name.as_ref())).transpose()?;
    Ok(pins.map(|pins| (pins.cell, pins.inputs)))
}
