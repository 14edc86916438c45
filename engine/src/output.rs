//! What a container prints: its log, and the clients that follow it.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use crate::locked;
use crate::process::Stream;

/// Past this the log takes no more, but clients that follow it still get everything.
const MAX_LOG_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: usize = 16 << 20;
const CUT: &[u8] = b"\n[repro keeps only 1 GiB of a container's log]\n";
/// A piece's stream, whether it starts a line, its time in nanoseconds, and its length.
const HEADER_BYTES: usize = 1 + 1 + 8 + 4;

/// At most one line of one stream.
#[derive(Debug, PartialEq)]
pub struct Piece {
    pub stream: Stream,
    pub starts_line: bool,
    pub time: Timestamp,
    pub bytes: Vec<u8>,
}

pub type Pieces = Arc<[Piece]>;

pub struct Output {
    /// It has no name, so it is gone with its container.
    log: Arc<File>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    length: u64,
    /// For each stream, whether its last line has yet to end.
    is_within_line: [bool; 2],
    followers: Vec<(u64, SyncSender<Pieces>)>,
    last_follower: u64,
}

/// Reads the log up to where it ended at some moment.
#[derive(Clone)]
pub struct History {
    log: Arc<File>,
    position: u64,
    end: u64,
}

impl Output {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { log: tempfile::tempfile_in(folder)?.into(), state: Mutex::default() })
    }

    /// This waits for a follower that is slow, as a pipe would.
    pub fn write(&self, stream: Stream, bytes: &[u8]) {
        let time = Timestamp::now();
        let mut state = locked(&self.state);
        let is_within_line = &mut state.is_within_line[stream as usize - 1];
        let piece = |line: &[u8]| {
            let starts_line = !std::mem::replace(is_within_line, !line.ends_with(b"\n"));
            Piece { stream, starts_line, time, bytes: line.into() }
        };
        let pieces: Pieces = bytes.split_inclusive(|byte| *byte == b'\n').map(piece).collect();
        if state.length < MAX_LOG_BYTES {
            let mut encoded = Vec::new();
            pieces.iter().for_each(|piece| piece.encode(&mut encoded));
            if state.length + encoded.len() as u64 >= MAX_LOG_BYTES {
                Piece { stream, starts_line: false, time, bytes: CUT.into() }.encode(&mut encoded);
            }
            // On a full disk the job is about to fail with a better message.
            if self.log.write_all_at(&encoded, state.length).is_ok() {
                state.length += encoded.len() as u64;
            }
        }
        let followers = state.followers.clone();
        drop(state);
        for (gone, _) in followers.into_iter().filter(|(_, follower)| follower.send(pieces.clone()).is_err())
        {
            locked(&self.state).followers.retain(|(number, _)| *number != gone);
        }
    }

    /// Tells the followers that the container has stopped.
    pub fn close(&self) {
        locked(&self.state).followers.clear();
    }

    pub fn history(&self) -> History {
        History { log: self.log.clone(), position: 0, end: locked(&self.state).length }
    }

    /// Returns what has been printed, and what will be until the next [`Self::close`].
    pub fn follow(&self) -> (History, Receiver<Pieces>) {
        let (sender, receiver) = sync_channel(8);
        let mut state = locked(&self.state);
        state.last_follower += 1;
        let number = state.last_follower;
        state.followers.push((number, sender));
        (History { log: self.log.clone(), position: 0, end: state.length }, receiver)
    }
}

impl Piece {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.stream as u8, self.starts_line.into()]);
        out.extend((self.time.as_nanosecond() as i64).to_le_bytes());
        out.extend((self.bytes.len() as u32).to_le_bytes());
        out.extend(&self.bytes);
    }

    fn decode(reader: &mut impl Read) -> Option<Self> {
        let mut header = [0; HEADER_BYTES];
        reader.read_exact(&mut header).ok()?;
        let mut bytes = vec![0; u32::from_le_bytes(*header.last_chunk()?) as usize];
        reader.read_exact(&mut bytes).ok()?;
        Some(Self {
            stream: if header[0] == Stream::Errors as u8 { Stream::Errors } else { Stream::Output },
            starts_line: header[1] != 0,
            time: Timestamp::from_nanosecond(i64::from_le_bytes(*header[2..].first_chunk()?).into()).ok()?,
            bytes,
        })
    }
}

impl Read for History {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min((self.end - self.position) as usize);
        let count = self.log.read_at(&mut buffer[..wanted], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl History {
    fn pieces(self) -> impl Iterator<Item = Piece> {
        let mut reader = BufReader::new(self);
        std::iter::from_fn(move || Piece::decode(&mut reader))
    }

    /// Returns whole lines, so that no secret lies across two. Only one past [`MAX_LINE_BYTES`] is cut.
    pub fn lines(self) -> impl Iterator<Item = String> {
        let mut pieces = self.pieces();
        let mut open = [Vec::new(), Vec::new()];
        std::iter::from_fn(move || {
            let whole = pieces.find_map(|Piece { stream, bytes, .. }| {
                let line = &mut open[stream as usize - 1];
                line.extend(bytes);
                (line.ends_with(b"\n") || line.len() > MAX_LINE_BYTES).then(|| std::mem::take(line))
            });
            let line = whole.or_else(|| open.iter_mut().find(|line| !line.is_empty()).map(std::mem::take))?;
            Some(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n']).into())
        })
    }

    /// Returns the pieces of the last `lines` lines, or of all.
    pub fn tail(self, lines: Option<usize>) -> impl Iterator<Item = Piece> {
        let all = || self.clone().pieces().filter(|piece| piece.starts_line).count();
        let skipped = lines.map_or(0, |lines| all().saturating_sub(lines));
        let mut begun = 0;
        self.pieces().skip_while(move |piece| {
            begun += usize::from(piece.starts_line);
            begun <= skipped
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_gives_back_whole_lines_however_they_were_cut() {
        let mut random = fastrand::Rng::with_seed(21);
        for _ in 0..200 {
            let text: Vec<u8> = (0..random.usize(..60)).map(|_| *random.choice(b"ab\n").unwrap()).collect();
            let output = Output::new(&std::env::temp_dir()).unwrap();
            text.chunks(random.usize(1..9)).for_each(|chunk| output.write(Stream::Errors, chunk));
            let lines: Vec<&[u8]> = text.split_inclusive(|byte| *byte == b'\n').collect();
            let count = random.usize(..30);
            let tail: Vec<u8> = output.history().tail(Some(count)).flat_map(|piece| piece.bytes).collect();
            assert_eq!(tail, lines[lines.len().saturating_sub(count)..].concat());
            assert_eq!(
                output.history().lines().collect::<Vec<_>>(),
                str::from_utf8(&text).unwrap().lines().collect::<Vec<_>>()
            );
        }
    }

    #[test]
    fn a_follower_gets_what_the_history_lacks_until_the_container_stops() {
        let output = Output::new(&std::env::temp_dir()).unwrap();
        output.write(Stream::Output, b"old\n");
        let (history, new) = output.follow();
        output.write(Stream::Output, b"new\n");
        output.close();
        output.write(Stream::Output, b"next run\n");
        assert_eq!(history.tail(None).flat_map(|piece| piece.bytes).collect::<Vec<_>>(), b"old\n");
        assert_eq!(new.iter().map(|pieces| pieces[0].bytes.clone()).collect::<Vec<_>>(), [b"new\n"]);
    }
}
