//! What a step passes to later ones, through workflow commands and the `GITHUB_*` files.

use std::io;
use std::path::PathBuf;

use indexmap::IndexMap;
use repro_core::{Log, TEMP, absent_as_none};
use repro_model::{Annotation, Level, Outcome, TestReport, TestResult, Usage};
use repro_sandbox::Files;
use repro_workflow::{Command, assignments};

/// The `github` properties that name the files, and so also their variables.
const FILES: [&str; 5] = ["env", "output", "path", "state", "step_summary"];
/// A runner offers these too. What steps write there is only for GitHub's attestations.
pub const UNREAD_FILES: [&str; 2] = ["artifacts", "artifacts_list"];
/// The limit on each file, and on all that commands set.
const MAX_BYTES: usize = 8 << 20;
/// GitHub's limits.
const MAX_SUMMARY_BYTES: usize = 1 << 20;
const MAX_ANNOTATIONS: usize = 50;
const MAX_ANNOTATION_BYTES: usize = 4096;
/// How many of a step's failed tests get an annotation.
const MAX_TEST_ANNOTATIONS: usize = 10;

#[derive(Default)]
pub struct Effects {
    /// The step's position in the record.
    pub step: usize,
    /// Tells apart the steps of its composite action, and its `pre`. The step itself has 0.
    pub part: usize,
    /// Names the JavaScript action whose later stages get `state`.
    pub owner: String,
    pub state: IndexMap<String, String>,
    /// `ACTIONS_ALLOW_UNSECURE_COMMANDS` is set.
    pub allow_unsafe: bool,
    /// As on GitHub, the step cannot pass on `NODE_OPTIONS`.
    pub blocks_node_options: bool,
    pub debug: bool,
    pub env: IndexMap<String, String>,
    pub outputs: IndexMap<String, String>,
    pub path: Vec<String>,
    pub annotations: Vec<Annotation>,
    pub summary: Option<String>,
    pub tests: Option<TestReport>,
    /// The step was due, and this is its action, which is skipped.
    pub skipped_action: Option<String>,
    pub exit_code: Option<i32>,
    pub usage: Option<Usage>,
    /// How long the step took when it last ran, if its stored result was taken instead.
    pub saved_ms: Option<u64>,
    /// Why the step fails, whatever its exit code.
    pub fault: Option<String>,
    /// The step's process goes on in the background.
    pub is_detached: bool,
    echo: bool,
    bytes: usize,
}

impl Effects {
    pub fn new(step: usize) -> Self {
        Self { step, ..Self::default() }
    }

    /// The name and the path of each of the step's files.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        FILES.into_iter().chain(UNREAD_FILES).map(|name| (name, self.file(name)))
    }

    pub fn create_files(&self, files: &Files) -> io::Result<()> {
        self.files().try_for_each(|(_, path)| files.write(&path, b""))
    }

    fn file(&self, name: &str) -> PathBuf {
        format!("{TEMP}/_runner_file_commands/{name}_{}", self.tag()).into()
    }

    /// Identifies the step, or the part of one, among all of the job's.
    pub fn tag(&self) -> String {
        if self.part == 0 { self.step.to_string() } else { format!("{}-{}", self.step, self.part) }
    }

    /// Takes in what a part of the step has to show.
    pub fn absorb(&mut self, part: Self) {
        self.usage = Usage::total(self.usage, part.usage);
        self.annotations.extend(
            part.annotations.into_iter().take(MAX_ANNOTATIONS.saturating_sub(self.annotations.len())),
        );
        if let Some(tests) = part.tests {
            self.tests.get_or_insert_default().merge(tests);
        }
        if let Some(summary) = part.summary {
            let whole = self.summary.get_or_insert_default();
            if whole.len() < MAX_SUMMARY_BYTES {
                whole.push_str(&summary);
            }
        }
    }

    pub fn command(&mut self, command: Command, log: &mut Log, files: &Files) -> io::Result<()> {
        if self.echo && !["add-mask", "matched"].contains(&command.name) {
            log.line(self.step, &format!("::{}::{}", command.name, command.data))?;
        }
        match command.name {
            "error" => self.annotate(Level::Error, &command.data, Some(&command), log),
            "warning" => self.annotate(Level::Warning, &command.data, Some(&command), log),
            "notice" => self.annotate(Level::Notice, &command.data, Some(&command), log),
            "group" => log.group(self.step, Some(&command.data)),
            "endgroup" => log.group(self.step, None),
            "debug" if self.debug => log.line(self.step, &format!("debug: {}", command.data)),
            "matched" => {
                let level = match command.property("severity").unwrap_or_default().to_lowercase().as_str() {
                    "" | "error" => Level::Error,
                    "warning" => Level::Warning,
                    "notice" => Level::Notice,
                    _ => return Ok(()),
                };
                self.keep(level, &command.data, Some(&command), log);
                Ok(())
            }
            _ => {
                let fault = self.change(command, log, files).err();
                self.fault = self.fault.take().or(fault);
                Ok(())
            }
        }
    }

    fn change(&mut self, command: Command, log: &mut Log, files: &Files) -> Result<(), String> {
        let name = || command.property("name").ok_or(format!("`::{}` needs `name=`", command.name));
        match command.name {
            "add-mask" => log.mask(&command.data),
            "echo" => {
                self.echo = command.data.trim().eq_ignore_ascii_case("on");
                Ok(())
            }
            "set-env" | "add-path" if !self.allow_unsafe => Err(format!(
                "GitHub has disabled `::{}`: write to $GITHUB_ENV or $GITHUB_PATH, or set ACTIONS_ALLOW_UNSECURE_COMMANDS to true",
                command.name
            )),
            "set-env" => self.set("env", name()?, &command.data),
            "add-path" => self.set("path", "", &command.data),
            "set-output" => self.set("output", name()?, &command.data),
            "save-state" => self.set("state", name()?, &command.data),
            "add-matcher" => log.matchers.add(files, &command.data),
            "remove-matcher" => log.matchers.remove(files, command.property("owner"), &command.data),
            _ => Ok(()),
        }
    }

    /// Does what a line in the named file does.
    pub fn set(&mut self, file: &str, name: &str, value: &str) -> Result<(), String> {
        self.bytes += name.len() + value.len() + 100;
        if self.bytes > MAX_BYTES {
            return Err(format!("the step sets more than {} MiB of variables and outputs", MAX_BYTES >> 20));
        }
        match file {
            "output" => drop(self.outputs.insert(name.into(), value.into())),
            _ if name.contains(['\0', '=']) || value.contains('\0') => {
                return Err(format!(
                    "`{}` cannot be a variable: it holds a NUL, or its name holds `=`",
                    name.escape_debug()
                ));
            }
            "env" => drop(self.env.insert(name.into(), value.into())),
            "state" => drop(self.state.insert(name.into(), value.into())),
            "path" => self.path.push(value.into()),
            _ => {}
        }
        Ok(())
    }

    pub fn annotate(
        &mut self,
        level: Level,
        message: &str,
        details: Option<&Command>,
        log: &mut Log,
    ) -> io::Result<()> {
        let heading = self.keep(level, message, details, log);
        log.line(self.step, &format!("{heading}{message}"))
    }

    pub fn add_test(&mut self, mut test: TestResult, log: &Log) {
        for text in [&mut test.suite, &mut test.name].into_iter().chain(&mut test.message) {
            // Masking comes first, or the start of a secret could be left.
            let masked = log.masker.mask(text);
            *text = masked[..masked.floor_char_boundary(TestResult::MAX_TEXT_BYTES)].to_owned();
        }
        self.tests.get_or_insert_default().add(test);
    }

    /// Shows the totals of the step's tests and the first that failed. Returns the totals, without the tests.
    pub fn close_tests(&mut self, log: &mut Log) -> io::Result<TestReport> {
        let tests = self.tests.get_or_insert_default();
        let failed = tests.cases.iter().filter(|test| test.outcome == Outcome::Failure);
        let headings: Vec<String> = failed.take(MAX_TEST_ANNOTATIONS).map(TestResult::heading).collect();
        let totals = TestReport { cases: Vec::new(), ..*tests };
        for heading in headings {
            self.annotate(Level::Error, &heading, None, log)?;
        }
        log.line(self.step, &format!("Tests: {}", totals.totals()))?;
        Ok(totals)
    }

    /// Adds an annotation without printing it, and returns its heading.
    fn keep(&mut self, level: Level, message: &str, details: Option<&Command>, log: &Log) -> String {
        let kept = |text: &str| {
            let text = log.masker.mask(text);
            text[..text.floor_char_boundary(MAX_ANNOTATION_BYTES)].to_owned()
        };
        let property = |key| details.and_then(|command| command.property(key));
        let file = property("file").map(kept);
        let line = property("line").and_then(|line| line.parse().ok());
        let annotation =
            Annotation { level, message: kept(message), title: property("title").map(kept), file, line };
        let heading = annotation.heading();
        if self.annotations.len() < MAX_ANNOTATIONS {
            self.annotations.push(annotation);
        }
        heading
    }

    /// Takes in the step's files once it has ended. One that it deleted counts as empty.
    pub fn read_files(&mut self, files: &Files, log: &mut Log) -> io::Result<()> {
        for name in FILES {
            let content = absent_as_none(files.read(&self.file(name), MAX_BYTES as u64))
                .map_err(|error| error.to_string());
            let text = content.map(|bytes| String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned());
            let result = match (name, text) {
                ("step_summary", Ok(text)) if text.len() <= MAX_SUMMARY_BYTES => {
                    self.summary = Some(log.masker.mask(&text)).filter(|summary| !summary.is_empty());
                    continue;
                }
                ("step_summary", _) => {
                    self.annotate(
                        Level::Warning,
                        "the step summary is dropped: it must be a file of at most 1 MiB",
                        None,
                        log,
                    )?;
                    continue;
                }
                (_, text) => text.and_then(|text| self.take(name, text.trim_start_matches('\u{feff}'))),
            };
            self.fault = self
                .fault
                .take()
                .or(result.err().map(|fault| format!("GITHUB_{}: {fault}", name.to_uppercase())));
        }
        let is_blocked =
            |name: &String| self.blocks_node_options && name.eq_ignore_ascii_case("NODE_OPTIONS");
        if self.env.keys().any(is_blocked) {
            self.env.retain(|name, _| !is_blocked(name));
            self.annotate(
                Level::Error,
                "as on GitHub, a step cannot pass NODE_OPTIONS on: set it under `env`",
                None,
                log,
            )?;
        }
        Ok(())
    }

    /// `path` has one directory a line, and the others have assignments.
    fn take(&mut self, file: &str, text: &str) -> Result<(), String> {
        if file == "path" {
            return text
                .lines()
                .filter(|line| !line.is_empty())
                .try_for_each(|line| self.set(file, "", line));
        }
        assignments(text).try_for_each(|found| found.and_then(|(name, value)| self.set(file, name, &value)))
    }
}
