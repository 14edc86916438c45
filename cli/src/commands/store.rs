//! `repro store`, and the collection that runs by itself.

use jiff::Timestamp;
use repro_cache::{Collected, Item, Stats, Usage, Verdict, size};

use crate::args::{Global, Store};
use crate::failure::{Exit, FAILED, INTERRUPTED, SUCCESS};
use crate::progress::Gauge;
use crate::settings;
use crate::ui::{self, plain};

pub fn run(global: &Global, command: &Store) -> Exit {
    let store = settings::store()?.tidying_later(false);
    tracing::debug_span!("await_tidying").in_scope(|| store.await_tidying())?;
    match command {
        Store::Stats => {
            let stats = store.stats()?;
            ui::answer(global.json, &stats, &stats_report(&stats, settings::max_size()?));
        }
        Store::Verify { repair } => {
            let verdict = store.verify(*repair, &Gauge::new("Verifying")?)?;
            ui::answer(global.json, &verdict, &plain(&verdict_report(&verdict, *repair)));
            if verdict.left > 0 {
                ui::hint(match (verdict.index_faults.is_empty(), repair) {
                    (false, _) => "a damaged index cannot be repaired: delete the store",
                    (true, false) => "`repro store verify --repair` drops all this",
                    (true, true) => "running cells use some of this: repair again when they have ended",
                });
                return Ok(FAILED);
            }
        }
        Store::Gc { max_size } => {
            let limit = max_size.map_or_else(settings::max_size, Ok)?;
            let collected = store.collect(limit)?;
            ui::answer(global.json, &collected, &collection_report(&collected));
            if collected.bytes > limit {
                ui::note("running cells use what is left");
            }
        }
    }
    Ok(SUCCESS)
}

/// Runs a command that adds to the store, then keeps the store within its limit. What the command used stays.
pub fn within_limit(command: impl FnOnce() -> Exit) -> Exit {
    let limit = settings::max_size()?;
    let since = Timestamp::now();
    // The first connection to the index must read its write-ahead log. Opening the store on another thread
    // does that while the command is still asking git about the project.
    let (code, store) = std::thread::scope(|scope| {
        let store = scope.spawn(settings::store);
        (command(), store.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let code = code?;
    if code != INTERRUPTED {
        let _span = tracing::debug_span!("keep_store_within", limit).entered();
        match store.and_then(|store| Ok(store.keep_within(limit, since)?)) {
            Ok(Some(collected)) if !collected.evicted.is_empty() => {
                ui::note(&format!(
                    "the store outgrew REPRO_MAX_SIZE ({}). {}",
                    size(limit),
                    collection_report(&collected)
                ));
            }
            Ok(_) => {}
            Err(fault) => ui::warning(&format!("the store could not be kept within its size: {fault}")),
        }
    }
    Ok(code)
}

fn collection_report(Collected { evicted, freed_bytes, bytes }: &Collected) -> String {
    let items = if evicted.len() == 1 { "item" } else { "items" };
    format!(
        "Evicted {} {items} and freed {}. The store holds {}",
        evicted.len(),
        size(*freed_bytes),
        size(*bytes)
    )
}

fn stats_report(stats: &Stats, limit: u64) -> String {
    let row = |name: &str, usage: &Usage| {
        vec![plain(name), usage.count.to_string(), size(usage.logical_bytes), size(usage.real_bytes)]
    };
    let kinds =
        stats.kinds.iter().map(|(kind, usage)| row(kind.name(), usage)).chain([row("total", &stats.total)]);
    let mut parts = vec![ui::titled_table(&["KIND", "COUNT", "LOGICAL", "REAL"], kinds)];
    if !stats.projects.is_empty() {
        let projects = stats.projects.iter().map(|(project, usage)| row(project, usage));
        parts.push(ui::titled_table(&["PROJECT", "COUNT", "LOGICAL", "REAL"], projects));
    }
    parts.push(format!(
        "The limit is {}. `repro store gc` would free {} that nothing uses",
        size(limit),
        size(stats.unused_bytes)
    ));
    parts.join("\n\n")
}

fn verdict_report(verdict: &Verdict, repair: bool) -> String {
    let fate = if repair { "dropped" } else { "broken" };
    let broken = |Item { kind, name, project, .. }: &Item| {
        let owner = project.as_ref().map(|project| format!(" of {project}")).unwrap_or_default();
        format!("{fate}: the {} `{name}`{owner}", kind.name())
    };
    let mut lines = Vec::new();
    for digest in &verdict.damaged_objects {
        lines.push(format!("damaged: the object {digest}"));
    }
    for digest in &verdict.damaged_checkouts {
        lines.push(format!("damaged: the checkout of the layer {digest}"));
    }
    for fault in &verdict.index_faults {
        lines.push(format!("damaged: the index: {fault}"));
    }
    lines.extend(verdict.broken.iter().map(broken));
    let state = match (lines.is_empty(), verdict.left) {
        (true, _) => "is sound",
        (false, 0) => "is repaired",
        (false, _) => "is damaged",
    };
    lines.push(format!(
        "The store {state} ({} objects, {})",
        verdict.checked.files,
        size(verdict.checked.bytes)
    ));
    lines.join("\n")
}
