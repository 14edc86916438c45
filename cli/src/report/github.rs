//! Writes step outputs and the step summary, when this process is a step on GitHub.

use std::io::Write;

use repro_cache::Store;
use repro_core::{CellResult, Error, Result};
use repro_model::{Deviation, Difference, Digest, Level, Outcome, RunRecord, Side};
use repro_runner::Recorded;

use crate::history;
use crate::ui::{self, Out};

/// GitHub drops the whole summary if it is larger than this.
const MAX_SUMMARY_BYTES: usize = 1 << 20;
const LOG_BYTES: u64 = 6 << 10;
const LOG_LINES: usize = 30;
const DIFFERENCES: usize = 20;

/// The command lines with which someone on another machine can use a run.
#[derive(Default)]
pub struct RunCommands {
    /// The command that replays the run.
    pub replay: Option<String>,
    /// The command that takes the run's pins into `repro.lock`.
    pub pins: Option<String>,
    /// The reason why no command replays the run.
    pub why_not: Option<String>,
}

impl RunCommands {
    pub fn at(url: &str) -> Self {
        let url = shlex::try_quote(url).unwrap_or_default();
        Self {
            replay: Some(format!("repro replay {url}")),
            pins: Some(format!("repro lock --from {url}")),
            why_not: None,
        }
    }
}

/// Adds to the file that this variable names, if it is set.
fn append(variable: &str, text: &str) -> Result<()> {
    let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) else { return Ok(()) };
    let file = fs_err::OpenOptions::new().create(true).append(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|cause| Error::Machine(format!("{variable}: {cause}")))
}

pub fn set_output(name: &str, value: &str) -> Result<()> {
    if name.contains(['\n', '\r', '=']) || name.contains("<<") {
        ui::warning(&format!("GitHub takes no output with the name `{}`", name.escape_debug()));
        return Ok(());
    }
    // The digest is a safe delimiter, since no text can contain its own digest.
    let end = Digest::of(value).hex();
    append("GITHUB_OUTPUT", &format!("{name}<<{end}\n{value}\n{end}\n"))
}

/// Escapes text so that Markdown shows it literally.
fn inline(text: &str) -> String {
    let escaped = |letter: char| match letter {
        _ if letter.is_control() => " ".into(),
        _ if "\\`*_[]<>&|~$#@!".contains(letter) => format!("\\{letter}"),
        _ => letter.to_string(),
    };
    text.chars().map(escaped).collect()
}

/// Puts text in a code block, with a fence longer than any run of backticks in it.
fn block(text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}\n\n", text.trim_end())
}

/// Reports an error that ended the build before it had results.
pub fn report_error(out: Out, fault: &Error) -> Result<()> {
    ui::github::annotate_own(out, Level::Error, "repro", &fault.to_string());
    append(
        "GITHUB_STEP_SUMMARY",
        &format!("### repro could not run the cell\n\n{}", block(&fault.to_string())),
    )
}

#[derive(Default)]
pub struct Summary {
    /// What repro says about each cell. This is written first, so that it survives the size limit.
    own: Vec<String>,
    /// The summaries that the steps wrote.
    of_steps: Vec<String>,
}

impl Summary {
    /// Adds one cell's result. A green run to compare it with is looked for on `refs`. `adds_pins` says that
    /// the run used packages or downloads which the lock lacks.
    pub fn add(
        &mut self,
        store: &Store,
        result: &CellResult,
        refs: &[String],
        commands: &RunCommands,
        adds_pins: bool,
    ) {
        let record = result.record.as_ref();
        let mut text = String::new();
        if result.result == Outcome::Failure || record.is_some_and(|record| record.error.is_some()) {
            text += &format!("### {} failed\n\n", inline(&result.cell.name));
            let cause = record.and_then(|record| record.error.as_deref()).or(result.reason.as_deref());
            text.extend(cause.map(block));
            text.extend(record.map(|record| failure(store, record, refs, commands)));
        }
        if let Some(causes) = record.and_then(|record| Deviation::describe_all(record.deviations.as_ref()?)) {
            text += &format!("{} does not speak for its commit: {causes}.\n\n", inline(&result.cell.name));
        }
        if adds_pins {
            let what = format!(
                "{} met packages or downloads that `repro.lock` does not pin.",
                inline(&result.cell.name)
            );
            text += &match &commands.pins {
                Some(line) => {
                    format!("{what} To pin them, run this and commit the result:\n\n{}", block(line))
                }
                None => {
                    format!("{what} With `--push`, `repro lock --from` could take them from this run.\n\n")
                }
            };
        }
        self.own.push(text);
        let of_steps =
            record.iter().flat_map(|record| &record.steps).filter_map(|step| step.summary.as_ref());
        self.of_steps.extend(of_steps.map(|summary| format!("{summary}\n\n")));
    }

    pub fn write(self) -> Result<()> {
        const CUT: &str = "The rest is left out, since a summary has at most 1 MiB.\n";
        let used = std::env::var_os("GITHUB_STEP_SUMMARY").and_then(|path| fs_err::metadata(path).ok());
        let room = MAX_SUMMARY_BYTES.saturating_sub(used.map_or(0, |file| file.len() as usize) + CUT.len());
        let mut text = String::new();
        for part in self.own.into_iter().chain(self.of_steps) {
            if text.len() + part.len() > room {
                text += CUT;
                break;
            }
            text += &part;
        }
        append("GITHUB_STEP_SUMMARY", &text)
    }
}

fn failure(store: &Store, record: &RunRecord, refs: &[String], commands: &RunCommands) -> String {
    let mut text = String::new();
    if let Some(position) = record.first_failure() {
        let step = &record.steps[position];
        let cause = step.reason.clone().or(step.exit_code.map(|code| format!("exit code {code}")));
        let cause = cause.map(|cause| format!(": {}", inline(&cause))).unwrap_or_default();
        text += &format!("Step {}, **{}**, failed{cause}\n\n", position + 1, inline(step.name.trim()));
        let log = super::end_of_log(store, record, position, LOG_BYTES);
        let lines: Vec<&str> = log.lines().collect();
        if !lines.is_empty() {
            text += &block(&lines[lines.len().saturating_sub(LOG_LINES)..].join("\n"));
        }
    }
    text += &match since_green(store, record, refs) {
        Ok(Some((green, differences))) if differences.is_empty() => {
            format!("Nothing that is recorded has changed since the last green run, {green}.\n\n")
        }
        Ok(Some((green, differences))) => {
            let lines = repro_model::first_of(DIFFERENCES, differences.iter());
            format!("Since the last green run, {green}:\n\n{}", block(&lines.join("\n")))
        }
        Ok(None) if store.remote().is_none() => {
            "Without a server, there is no green run to compare it with.\n\n".into()
        }
        Ok(None) => "The server gave no green run to compare it with.\n\n".into(),
        Err(fault) => format!("It cannot be compared with a green run: {}\n\n", inline(&fault.to_string())),
    };
    text + &match (&commands.replay, &commands.why_not) {
        (Some(line), _) if record.is_replayable => format!("To replay it:\n\n{}", block(line)),
        (_, Some(why)) => format!("There is nothing to replay: {}.\n\n", inline(why)),
        _ if !record.is_replayable => "This run cannot be replayed.\n\n".into(),
        _ => "To replay such a run elsewhere, pass `--push`, or keep what `repro bundle last` writes.\n\n"
            .into(),
    }
}

/// Returns a Markdown reference to the last green run, and the differences from it. The server is asked
/// first, since a runner's own store is usually empty.
fn since_green(store: &Store, red: &RunRecord, refs: &[String]) -> Result<Option<(String, Vec<Difference>)>> {
    let lease = store.lease()?;
    let load = |record: &RunRecord| Recorded::load(&lease, record.clone());
    if let Some(remote) = store.remote()
        && let Some(green) = remote.if_possible(|remote| remote.last_green(&lease, red, refs))?.flatten()
    {
        let before =
            Side { record: &green.record, inputs: &green.inputs, files: green.sources.source_facts() };
        return Ok(Some((
            format!("[{}](<{}>)", green.record.id, green.url),
            load(red)?.differences_since(&before, store)?,
        )));
    }
    let Some(green) = history::last_green(store, red) else { return Ok(None) };
    Ok(Some((green.id.to_string(), load(red)?.differences_from(&load(&green)?, store)?)))
}

#[cfg(test)]
mod tests {
    use super::{block, inline};

    #[test]
    fn users_text_stays_text() {
        assert_eq!(inline("<b>*a*\n[x](y)"), r"\<b\>\*a\* \[x\](y)");
        assert_eq!(block("a\n````\n<b>"), "`````\na\n````\n<b>\n`````\n\n");
    }
}
