//! Splits one step's output into text and workflow commands, in bounded memory.

use std::io;

use repro_workflow::Command;

use super::Log;
use super::mask::HeldBack;

/// A line that is longer than this counts as text, even if it starts like a command.
const MAX_COMMAND_BYTES: usize = 1 << 20;
/// How much of a line problem matchers see.
const MAX_MATCHED_BYTES: usize = 8 << 10;

pub struct Stream {
    /// The step whose log this goes to.
    pub step: usize,
    /// The current line, while it may still be a command. `None` once it is known to be text.
    candidate: Option<Vec<u8>>,
    /// The line that ends a `::stop-commands::`.
    resume: Option<String>,
    held: HeldBack,
    /// The current line of text. It is collected only while there are problem matchers.
    line: Vec<u8>,
}

type OnCommand<'a> = &'a mut dyn FnMut(Command, &mut Log) -> io::Result<()>;

impl Stream {
    pub fn new(step: usize) -> Self {
        Self { step, candidate: Some(Vec::new()), resume: None, held: HeldBack::default(), line: Vec::new() }
    }

    /// Takes the next piece of output. Text goes to the log at once, even if it is only part of a line.
    pub fn feed(&mut self, bytes: &[u8], log: &mut Log, on_command: OnCommand) -> io::Result<()> {
        // Text is passed on in runs, since a write for each line would be slow.
        let mut text_start = 0;
        let mut line_start = 0;
        let line_ends = memchr::memchr_iter(b'\n', bytes).map(|newline| newline + 1);
        for end in line_ends.chain((!bytes.ends_with(b"\n")).then_some(bytes.len())) {
            let line = &bytes[line_start..end];
            let is_whole = line.ends_with(b"\n");
            let is_blank_line = is_whole && line.trim_ascii().is_empty();
            let candidate = self.candidate.take();
            if let Some(mut start) =
                candidate.filter(|start| !start.is_empty() || !is_blank_line && Command::may_start(line))
            {
                self.text(&bytes[text_start..line_start], false, log, on_command)?;
                text_start = end;
                start.extend_from_slice(line);
                if !Command::may_start(&start) || start.len() > MAX_COMMAND_BYTES {
                    self.text(&start, false, log, on_command)?;
                } else if is_whole {
                    self.whole_line(&start, log, on_command)?;
                } else {
                    self.candidate = Some(start);
                }
            }
            if is_whole {
                self.candidate = Some(Vec::new());
            }
            line_start = end;
        }
        self.text(&bytes[text_start..], false, log, on_command)
    }

    /// Ends the stream, and passes on the bytes that were held back.
    pub fn finish(&mut self, log: &mut Log, on_command: OnCommand) -> io::Result<()> {
        if let Some(line) = self.candidate.replace(Vec::new()) {
            self.whole_line(&line, log, on_command)?;
        }
        self.text(b"", true, log, on_command)
    }

    fn whole_line(&mut self, line: &[u8], log: &mut Log, on_command: OnCommand) -> io::Result<()> {
        let text = String::from_utf8_lossy(line);
        if self.resume.take_if(|resume| text.trim_start().starts_with(&*resume)).is_some() {
            return Ok(());
        }
        match Command::parse(&text).filter(|_| self.resume.is_none()) {
            Some(command) if command.name == "stop-commands" => {
                self.resume = Some(format!("::{}::", command.data));
                Ok(())
            }
            Some(command) => on_command(command, log),
            None => self.text(line, false, log, on_command),
        }
    }

    fn text(&mut self, bytes: &[u8], is_last: bool, log: &mut Log, on_command: OnCommand) -> io::Result<()> {
        let shown = log.masker.stream(&mut self.held, bytes, is_last);
        log.write_masked(self.step, &shown)?;
        if log.matchers.is_empty() {
            return Ok(());
        }
        for piece in shown.split_inclusive(|byte| *byte == b'\n').chain(is_last.then_some(&b"\n"[..])) {
            self.line.extend(piece.iter().take(MAX_MATCHED_BYTES - self.line.len()));
            if piece.ends_with(b"\n")
                && let Some(problem) = log.matchers.take_line(&std::mem::take(&mut self.line))
            {
                on_command(problem, log)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::{Event, Masker, Reporter};

    impl Reporter for Mutex<Vec<u8>> {
        fn report(&self, event: Event) {
            if let Event::Output(bytes) = event {
                self.lock().unwrap().extend(bytes);
            }
        }
    }

    #[test]
    fn the_result_is_the_same_however_the_output_is_cut() {
        let output = b"a secret\n\n  ::add-mask::secret\n: a secret \xff\n::unknown::x\n\
            ::stop-commands::go\n::add-mask::a\n::go::\nsec::add-mask::b\n::add-mask::end";
        for size in 1..=output.len() {
            let shown = Mutex::new(Vec::new());
            let mut log = Log::new(Masker::default(), &shown, None);
            let mut stream = Stream::new(0);
            let mut masks = Vec::new();
            let mut on_command = |command: Command, log: &mut Log| {
                log.masker.add(&command.data).unwrap();
                masks.push(command.data);
                Ok(())
            };
            for piece in output.chunks(size) {
                stream.feed(piece, &mut log, &mut on_command).unwrap();
            }
            stream.finish(&mut log, &mut on_command).unwrap();
            let expected = b"a secret\n\n: a *** \xff\n::unknown::x\n::add-mask::a\nsec::add-mask::b\n";
            assert_eq!(shown.lock().unwrap().escape_ascii().to_string(), expected.escape_ascii().to_string());
            assert_eq!(masks, ["secret", "end"]);
        }
    }
}
