//! `repro bundle`

use std::path::Path;

use repro_cache::{Lease, is_bundle, size};
use repro_core::{Error, Result};
use repro_envs::{Pins, Policy};
use repro_runner::{Part, Recorded, ThinBundle};
use serde_json::json;

use crate::args::{Bundle, Global, Grants, Secrets};
use crate::failure::{Exit, SUCCESS};
use crate::output_file::would_lose;
use crate::progress::{Gauge, Live};
use crate::ui::{self, plain};
use crate::{history, settings, setup, sharing, signals};

/// A thin bundle above this size gets a note on what makes it large.
const LARGE_BYTES: u64 = 2_000_000;
/// The note names at most this many parts, each of at least a twentieth of that size.
const LISTED: usize = 5;

pub fn run(global: &Global, Bundle { run, output, thin, force, consent }: &Bundle) -> Exit {
    let store = settings::store()?;
    let lease = store.lease()?;
    // A run that may not leave is refused before anything is fetched for it.
    let found = history::read(global, &lease, run)?;
    sharing::check_may_leave(&found, *consent)?;
    if output.exists() && !output.is_file() {
        return Err(Error::input(format!(
            "{} is no regular file, and cannot take a bundle",
            output.display()
        ))
        .into());
    }
    if !force && would_lose(output, is_bundle)? {
        let message = format!("{} is there already, and is no bundle", output.display());
        return Err(Error::with_hint(message, "choose another name, or pass --force").into());
    }
    let recorded = history::make_whole(global, &lease, found.record)?;
    let (bytes, parts) = write(&lease, &recorded, output, *thin)?;
    let Recorded { record, inputs } = recorded;
    if !inputs.secrets.is_empty() {
        ui::warning("this run had secrets. Their usual encodings are left out, but no scan finds every one");
    }
    if !record.is_replayable {
        ui::warning("this run cannot be replayed");
    }
    let document = json!({
        "run": record.id, "path": output.to_string_lossy(), "bytes": bytes, "left_out": inputs.left_out,
        "thin": thin, "parts": parts,
    });
    ui::answer(
        global.json,
        &document,
        &plain(&format!("Run {} is in {} ({})", record.id, output.display(), size(bytes))),
    );
    Ok(SUCCESS)
}

/// Writes a bundle, and returns its size. For a thin one, it also returns what that still carries.
pub fn write(lease: &Lease, recorded: &Recorded, path: &Path, is_thin: bool) -> Result<(u64, Vec<Part>)> {
    let gauge = &Gauge::new("Bundling")?;
    if !is_thin {
        return Ok((lease.write_bundle(&recorded.record, path, gauge)?, Vec::new()));
    }
    let pins = Pins::detached(None, Policy::default())?;
    let options = setup::basic_options(&Secrets::default(), &Grants::default(), pins)?;
    let reporter = &Live::new(None);
    let host = &options.host(lease.store(), reporter, signals::watch()?);
    let ThinBundle { bytes, parts } = recorded.write_thin_bundle(host, lease, path, gauge)?;
    if bytes > LARGE_BYTES {
        let large = parts.iter().take(LISTED).filter(|part| part.bytes >= LARGE_BYTES / 20);
        let lines: String = large.map(|part| format!("\n  {:>9}  {}", size(part.bytes), part.name)).collect();
        ui::note(&format!(
            "the bundle carries what cannot be fetched again. Before compression, that is:{lines}"
        ));
    }
    Ok((bytes, parts))
}
