//! A build's results, in the forms that CI systems read.

pub mod github;
pub mod junit;

use repro_cache::Store;
use repro_model::RunRecord;

/// Returns the end of a step's log, without colours.
fn end_of_log(store: &Store, record: &RunRecord, step: usize, bytes: u64) -> String {
    let end = store.end_of_log(&record.id, step, bytes).unwrap_or_default();
    String::from_utf8_lossy(&anstream::adapter::strip_bytes(&end).into_vec()).into()
}
