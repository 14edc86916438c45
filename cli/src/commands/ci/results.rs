//! What a cell leaves in its artifact: its result for the jobs that need it, and its pins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fs_err as fs;
use jiff::Timestamp;
use repro_core::{Error, Result, check_format};
use repro_model::{Deviations, Outcome, RunInputs};
use repro_runner::Recorded;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::ui;

const FORMAT: u64 = 1;
const RESULT: &str = "result.json";
const PINS_SUFFIX: &str = ".pins.json";
/// The folder for the cell's artifacts for which the driver has no upload step.
pub const EXTRA_ARTIFACTS: &str = "artifacts";
const MAX_BYTES: u64 = 64 << 20;

/// What a cell tells the jobs that need it.
#[derive(Serialize, Deserialize)]
pub struct CellReport {
    pub job: String,
    /// The digest of a reusable workflow's inputs, which tells its calls apart.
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

/// Lists the subfolders of `folder` in order. A missing folder has none.
pub fn folders_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut folders: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    folders
}

impl CellReport {
    pub fn write(&self, folder: &Path) -> Result<()> {
        write(&folder.join(RESULT), self)
    }

    /// Reads the reports of this call that were downloaded into `folder`, each with its own folder, in the
    /// order in which their cells ended.
    pub fn all_in(folder: &Path, call: &str) -> Result<Vec<(Self, PathBuf)>> {
        let read = |folder: PathBuf| Ok((read::<Self>(&folder.join(RESULT))?, folder));
        // `download-artifact` gives an artifact no folder of its own if it is the only one.
        let folders = if folder.join(RESULT).is_file() { vec![folder.into()] } else { folders_in(folder) };
        let mut all = folders.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        all.retain(|(report, _)| report.call == call);
        all.sort_by_key(|(report, _)| report.ended);
        Ok(all)
    }
}

/// Completes the `needs` context. GitHub gives the jobs' results, and the cells' reports add their outputs.
pub fn needs(mut given: Map<String, Value>, cells: &[(CellReport, PathBuf)]) -> Value {
    for (job, entry) in &mut given {
        let result = serde_json::from_value(entry["result"].clone()).unwrap_or(Outcome::Skipped);
        // A job that is skipped when it is run again still has its earlier artifacts.
        let own = cells
            .iter()
            .map(|(report, _)| report)
            .filter(|report| report.job == *job && result != Outcome::Skipped);
        let outputs = entry.get("outputs").and_then(Value::as_object).cloned();
        if outputs.is_none() && result == Outcome::Success && own.clone().next().is_none() {
            ui::warning(&format!(
                "job `{job}` has no outputs here, since its artifacts are gone: run all jobs again"
            ));
        }
        let mut outputs = outputs.unwrap_or_default();
        let is_clean = own.clone().all(|report| report.deviations.is_empty());
        let set = own.flat_map(|report| &report.outputs).filter(|(_, value)| !value.is_empty());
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
    // `repro lock --from` needs none of these, and they would leave the machine in an artifact.
    let inputs = RunInputs {
        workflow: String::new(),
        context: Map::new(),
        variables: Vec::new(),
        exchanges: Vec::new(),
        failure: None,
        ..inputs.clone()
    };
    let name = format!("{}{PINS_SUFFIX}", record.id);
    write(&folder.join(&name), &Pins { cell: record.cell.clone(), inputs })?;
    Ok(name)
}

/// Reads a cell's id and its pins, if `name` is a file that [`write_pins`] wrote.
pub fn read_pins(name: &str) -> Result<Option<(String, RunInputs)>> {
    if !name.ends_with(PINS_SUFFIX) {
        return Ok(None);
    }
    let Pins { cell, inputs } = read(name.as_ref())?;
    Ok(Some((cell, inputs)))
}
