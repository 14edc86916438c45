//! Carries what steps print to the log files and to the user.

mod groups;
mod mask;
mod matchers;
mod stream;

use std::io::{self, Write};

use fs_err as fs;
use repro_cache::Store;
use repro_model::RunId;

pub use self::mask::{MIN_SCREENED, Masker, diagnostics};
pub use self::stream::Stream;
use crate::{Event, Reporter};

const TAIL_BYTES: usize = 16 << 10;

/// A job's output. Everything that is shown or kept goes through here, so that it is masked.
pub struct Log<'a> {
    pub masker: Masker,
    pub matchers: matchers::Matchers,
    pub groups: groups::Groups,
    reporter: &'a dyn Reporter,
    /// The run whose log files are written. A shell has none, since it leaves no record.
    run: Option<(&'a Store, RunId)>,
    /// The step that was logged last, and its open file.
    file: Option<(usize, fs::File)>,
    /// The step whose output so far ends in the middle of a line.
    open_line: Option<usize>,
    tail: Vec<u8>,
}

impl<'a> Log<'a> {
    pub fn new(masker: Masker, reporter: &'a dyn Reporter, run: Option<(&'a Store, RunId)>) -> Self {
        Self {
            masker,
            matchers: Default::default(),
            groups: Default::default(),
            reporter,
            run,
            file: None,
            open_line: None,
            tail: Vec::new(),
        }
    }

    /// Passes an event to the reporter. The caller must have masked any secret in it.
    pub fn report(&self, event: Event) {
        self.reporter.report(event);
    }

    /// Whether this is a run that leaves a record.
    pub fn is_kept(&self) -> bool {
        self.run.is_some()
    }

    /// Returns the last few kilobytes of the masked output.
    pub fn tail(&self) -> String {
        String::from_utf8_lossy(&self.tail).into()
    }

    pub fn forget_tail(&mut self) {
        self.tail.clear();
    }

    /// Adds a line of our own to a step's log.
    pub fn line(&mut self, step: usize, text: &str) -> io::Result<()> {
        let start = if self.open_line == Some(step) { "\n" } else { "" };
        self.write_masked(step, format!("{start}{}\n", self.masker.mask(text)).as_bytes())
    }

    /// Opens a group of lines with this title, or closes it.
    pub fn group(&mut self, step: usize, title: Option<&str>) -> io::Result<()> {
        self.reporter.report(Event::Group(title.map(|title| self.masker.mask(title)).as_deref()));
        self.groups.close(step);
        if let Some(title) = title {
            self.line(step, &format!("-- {title}"))?;
            self.groups.open(step, &self.masker.mask(title));
        }
        Ok(())
    }

    /// Adds a secret to the masker, and tells the reporter of it.
    pub fn mask(&mut self, secret: &str) -> Result<(), String> {
        self.masker.add(secret)?;
        self.reporter.report(Event::Mask(secret));
        Ok(())
    }

    fn write_masked(&mut self, step: usize, bytes: &[u8]) -> io::Result<()> {
        let Some(last) = bytes.last() else { return Ok(()) };
        self.open_line = (*last != b'\n').then_some(step);
        self.groups.count(step, bytes);
        self.tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.reporter.report(Event::Output(bytes));
        let Some((store, run)) = &self.run else { return Ok(()) };
        let file = match &mut self.file {
            Some((open, file)) if *open == step => file,
            other => {
                let file =
                    fs::OpenOptions::new().create(true).append(true).open(store.log_path(run, step))?;
                &mut other.insert((step, file)).1
            }
        };
        file.write_all(bytes)
    }
}
