//! The sandbox's `journalctl`. A unit's journal is all that it has printed, so options that filter by time or by
//! priority show everything.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use repro_sandbox::Files;

use crate::arguments::{Arguments, Known};
use crate::unit::{Unit, full_name};
use crate::{fault, print, state};

const OPTIONS: Known = &[
    "--all -a",
    "--boot -b",
    "--catalog -x",
    "--follow -f",
    "--full -l",
    "--lines -n=",
    "--no-hostname",
    "--no-pager",
    "--no-tail",
    "--output -o=",
    "--pager-end -e",
    "--priority -p=",
    "--quiet -q",
    "--since -S=",
    "--system",
    "--unit -u=",
    "--until -U=",
    "--utc",
];
/// With `--lines`, at most this much is read from the end of a log.
const MAX_TAIL_BYTES: u64 = 16 << 20;
const TICK: Duration = Duration::from_millis(100);

pub fn run(words: &[String]) -> io::Result<u8> {
    let arguments = Arguments::parse(words, OPTIONS)?;
    if let Some(filter) = arguments.operands.first() {
        return Err(fault(format!("repro's sandbox does not support the filter `{filter}`: pass --unit")));
    }
    let real_name = |given| Unit::load(&full_name(given)).map_or(full_name(given), |unit| unit.name);
    let mut units: Vec<String> = arguments.values("--unit").map(real_name).collect();
    if units.is_empty() {
        units = state::units_with(&Files::under("/".as_ref())?, "log");
    }
    let lines = arguments.values("--lines").last().and_then(|count| count.parse().ok());
    let mut logs = Vec::new();
    for unit in &units {
        logs.extend(print_log(unit, lines)?);
    }
    if logs.is_empty() {
        print("-- No entries --")?;
    }
    while arguments.has("--follow") {
        std::thread::sleep(TICK);
        logs.iter_mut().try_for_each(|log| io::copy(log, &mut io::stdout()).map(drop))?;
    }
    Ok(0)
}

/// Prints a unit's log, or its last lines. Returns the log, read to its end, if there is one.
pub fn print_log(unit: &str, lines: Option<usize>) -> io::Result<Option<std::fs::File>> {
    let Ok(mut log) = std::fs::File::open(state::file_of(unit, "log")) else { return Ok(None) };
    let Some(count) = lines else { return io::copy(&mut log, &mut io::stdout()).map(|_| Some(log)) };
    let mut tail = Vec::new();
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(MAX_TAIL_BYTES)))?;
    log.read_to_end(&mut tail)?;
    let all: Vec<&[u8]> = tail.split_inclusive(|byte| *byte == b'\n').collect();
    io::stdout().write_all(&all[all.len().saturating_sub(count)..].concat())?;
    Ok(Some(log))
}
