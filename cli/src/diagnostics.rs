//! The diagnostic log, which `-v` and `REPRO_LOG` turn on.

use std::io::{self, Write};

use repro_core::{Error, Result, diagnostics};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::fmt::time::Uptime;
use tracing_subscriber::prelude::*;

use crate::ui::{self, Out};

const VARIABLE: &str = "REPRO_LOG";

/// Starts the log, if the user asks for one. `verbose` is the number of `-v` options.
pub fn start(verbose: u8) -> Result<()> {
    let level = match (verbose, std::env::var(VARIABLE).unwrap_or_default().trim()) {
        (0, "") => LevelFilter::OFF,
        (0, name) => name.parse().map_err(|_| {
            Error::with_hint(format!("{VARIABLE}: `{name}` is no level"), "write off, info or debug")
        })?,
        (1, _) => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    if level == LevelFilter::OFF {
        return Ok(());
    }
    diagnostics::begin();
    diagnostics::hide(std::env::var("REPRO_TOKEN").unwrap_or_default().trim());
    // The last span that was opened and not closed is where a run waits.
    let lines = tracing_subscriber::fmt::layer()
        .with_span_events(FmtSpan::NEW | FmtSpan::CLOSE)
        .with_timer(Uptime::default())
        .with_target(false)
        .with_ansi(false)
        .with_writer(|| MaskedLine);
    // Libraries stay silent, since they log whole headers and addresses.
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("repro", level)).init();
    Ok(())
}

/// The subscriber writes each line in one call, so no secret is split between two.
struct MaskedLine;

impl Write for MaskedLine {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        Out::Stderr.line(ui::plain(diagnostics::mask(&String::from_utf8_lossy(line)).trim()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
