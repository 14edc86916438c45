//! `repro push` and `repro pull`

use repro_cache::remote::Pushed;
use repro_cache::{LegacyRunExaminer, size};
use serde_json::json;

use crate::args::{Consent, Global};
use crate::failure::{Exit, SUCCESS};
use crate::progress::Gauge;
use crate::sharing::{check_may_leave, send};
use crate::ui::{self, plain};
use crate::{history, json, settings};

pub fn push(global: &Global, name: &str, consent: Consent) -> Exit {
    let address = settings::required_server(global)?;
    let store = settings::store()?;
    let lease = store.lease()?;
    let recorded = history::load(global, &lease, name)?;
    check_may_leave(&recorded, consent)?;
    let remote = settings::remote(address, &recorded.record.project, true)?;
    let Pushed { url, entries, private_entries } = send(&remote, &lease, &recorded, &Gauge::new("Pushing")?)?;
    let id = &recorded.record.id;
    let sent = remote.sent();
    let document = json!({"run": id, "url": url, "entries": entries, "private_entries": private_entries, "sent_bytes": sent});
    ui::answer(global.json, &document, &plain(&format!("Run {id} is at {url} ({} sent)", size(sent))));
    Ok(SUCCESS)
}

pub fn pull(global: &Global, name: &str) -> Exit {
    let store = settings::store()?;
    let run = history::with_deviations(
        &store,
        history::fetch(global, &store, name)?,
        &LegacyRunExaminer::default(),
    );
    let text = format!("Run {} of {} is in the store: `repro replay {0}` repeats it", run.id, run.cell);
    ui::answer(global.json, &json!({"cells": [json::run(&run)]}), &plain(&text));
    Ok(SUCCESS)
}
