//! Looks for a screen's texts inside archives and compressed files, and inside those that they hold.
//!
//! Everything is streamed, except a zip file within another archive. Its list of members is at its end, so it is
//! first copied to an unnamed file.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;

use repro_model::Digest;

use crate::screen::Scan;
use crate::sparse::fill;
use crate::{Entry, Meter, Result, Screen, Store};

/// The limit on nested formats. A `.tar.gz` file has two.
const MAX_DEPTH: usize = 8;
/// The limit on the bytes that are read for one file, at all depths together.
const MAX_BYTES: u64 = 32 << 30;
/// The base-2 logarithm of the memory that a decoder may use, which is 128 MiB.
const MAX_WINDOW_LOG: u32 = 27;
/// A zip file of up to this size is copied to memory.
const SPOOLED_BYTES: usize = 8 << 20;
/// This many bytes at the start of a file are enough to tell its format.
const HEAD: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Zip,
    Tar,
}

impl Format {
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // The second pattern is a skippable frame, with which the output of `pzstd` begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => Some(Self::Bzip2),
            [b'P', b'K', 3, 4, ..] => Some(Self::Zip),
            _ => (head.get(257..262) == Some(b"ustar")).then_some(Self::Tar),
        }
    }
}

impl Store {
    /// Returns the first path in the tree whose name, link target or content may hold one of the screen's texts.
    pub fn first_secret_in(&self, tree: Digest, screen: &Screen) -> Result<Option<PathBuf>> {
        if screen.is_empty() {
            return Ok(None);
        }
        for Entry { path, node, .. } in self.read_tree(tree)?.entries() {
            let content = node.object().map(|(digest, _)| self.open_object(digest)).transpose()?;
            if screen.finds(format!("{path:?} {node:?}"))
                || content.is_some_and(|file| screen.may_be_within(file, &()))
            {
                return Ok(Some(path.clone()));
            }
        }
        Ok(None)
    }
}

impl Screen {
    /// Whether the stream holds a text, at any depth, or has a part that cannot be searched.
    pub fn may_be_within(&self, mut content: impl Read, meter: &dyn Meter) -> bool {
        !self.is_empty() && Search::new(self, meter).stream(&mut content, 0).is_err()
    }

    /// Like [`Screen::may_be_within`] for an archive, and false for any other file. It leaves the file at its
    /// start.
    pub(crate) fn may_be_packed_in(&self, mut file: &File, meter: &dyn Meter) -> io::Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let format = Format::of(fill(&mut file, &mut [0; HEAD])?);
        file.rewind()?;
        let search = Search::new(self, meter);
        let searched = match format {
            None => return Ok(false),
            Some(Format::Zip) => search.zip(file, 0),
            Some(format) => search.unpack(format, &mut file, 0),
        };
        file.rewind()?;
        Ok(searched.is_err())
    }
}

/// Searches one file. Any error ends the search, and means that the file may hold one of the texts.
struct Search<'a> {
    screen: &'a Screen,
    meter: &'a dyn Meter,
    bytes_left: Cell<u64>,
}

/// Passes a stream on, and fails once one of the screen's texts has appeared in it.
struct ScanningReader<'a> {
    search: &'a Search<'a>,
    scan: Scan<'a>,
    source: &'a mut dyn Read,
    /// After one failure every read fails, in case a decoder has swallowed the error.
    has_failed: bool,
}

impl Read for ScanningReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.source.read(buffer) {
            // All that a truncated file can give has been seen.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(0),
            result => result,
        };
        let count =
            count.inspect_err(|error| self.has_failed |= error.kind() != io::ErrorKind::Interrupted)?;
        let left = self.search.bytes_left.get().checked_sub(count as u64);
        self.search.bytes_left.set(left.unwrap_or(0));
        self.has_failed |=
            left.is_none() || self.search.meter.should_stop() || self.scan.finds(&buffer[..count]);
        if self.has_failed { Err(io::Error::other("it may hold a secret")) } else { Ok(count) }
    }
}

impl<'a> Search<'a> {
    fn new(screen: &'a Screen, meter: &'a dyn Meter) -> Self {
        Self { screen, meter, bytes_left: Cell::new(MAX_BYTES) }
    }

    fn stream(&self, source: &mut dyn Read, depth: usize) -> io::Result<()> {
        let mut reader = ScanningReader { search: self, scan: self.screen.scan(), source, has_failed: false };
        let mut buffer = [0; HEAD];
        let head = fill(&mut reader, &mut buffer)?;
        if let Some(format) = Format::of(head) {
            self.unpack(format, &mut head.chain(&mut reader), depth)?;
        }
        // The raw bytes are searched too, including any that the decoder left unread.
        io::copy(&mut reader, &mut io::sink()).map(drop)
    }

    fn unpack(&self, format: Format, packed: &mut dyn Read, depth: usize) -> io::Result<()> {
        if depth >= MAX_DEPTH {
            return Err(io::Error::other("it is nested too deeply"));
        }
        let mut packed = BufReader::with_capacity(32 << 10, packed);
        match format {
            Format::Gzip => self.stream(&mut flate2::bufread::MultiGzDecoder::new(packed), depth + 1),
            Format::Bzip2 => self.stream(&mut bzip2::bufread::MultiBzDecoder::new(packed), depth + 1),
            Format::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                self.stream(&mut decoder, depth + 1)
            }
            Format::Xz => {
                let flags = liblzma::stream::CONCATENATED;
                let state = liblzma::stream::Stream::new_stream_decoder(1 << MAX_WINDOW_LOG, flags)?;
                self.stream(&mut liblzma::bufread::XzDecoder::new_stream(packed, state), depth + 1)
            }
            Format::Zip => {
                let mut copy = tempfile::spooled_tempfile(SPOOLED_BYTES);
                io::copy(&mut packed, &mut copy)?;
                self.zip(copy, depth)
            }
            Format::Tar => {
                let mut has_bad_header = false;
                for member in tar::Archive::new(&mut packed).entries()?.raw(true) {
                    let Ok(mut member) = member else {
                        has_bad_header = true;
                        break;
                    };
                    self.stream(&mut member, depth + 1)?;
                }
                // A header that cannot be read hides nothing if the file ends there.
                if has_bad_header && !packed.fill_buf()?.is_empty() {
                    return Err(io::Error::other("it is damaged"));
                }
                Ok(())
            }
        }
    }

    fn zip(&self, packed: impl Read + Seek, depth: usize) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(packed))?;
        (0..archive.len()).try_for_each(|index| self.stream(&mut archive.by_index(index)?, depth + 1))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const FORMATS: [Format; 6] =
        [Format::Gzip, Format::Zstd, Format::Xz, Format::Bzip2, Format::Zip, Format::Tar];

    fn pack(content: Vec<u8>, format: &Format) -> Vec<u8> {
        let content = content.as_slice();
        let read = |mut encoder: Box<dyn Read + '_>| {
            let mut packed = Vec::new();
            encoder.read_to_end(&mut packed).map(|_| packed).unwrap()
        };
        match format {
            Format::Gzip => read(Box::new(flate2::read::GzEncoder::new(content, Default::default()))),
            Format::Zstd => zstd::encode_all(content, 1).unwrap(),
            Format::Xz => read(Box::new(liblzma::read::XzEncoder::new(content, 0))),
            Format::Bzip2 => read(Box::new(bzip2::read::BzEncoder::new(content, bzip2::Compression::fast()))),
            Format::Zip => {
                let mut archive = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
                for (name, content) in [("first", &b"plain"[..]), ("second", content)] {
                    archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
                    archive.write_all(content).unwrap();
                }
                archive.finish().unwrap().into_inner()
            }
            Format::Tar => {
                let mut archive = tar::Builder::new(Vec::new());
                for content in [b"plain", content] {
                    let mut header = tar::Header::new_gnu();
                    header.set_size(content.len() as u64);
                    archive.append_data(&mut header, "n".repeat(200), content).unwrap();
                }
                archive.into_inner().unwrap()
            }
        }
    }

    const SECRET: &str = "hunter2 hunter2 hunter2 hunter2";

    /// Searches the bytes both as a file and as a stream, and checks that the two agree.
    fn is_unsafe(packed: &[u8]) -> bool {
        let screen = Screen::new(&[SECRET]);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(packed).and_then(|()| file.rewind()).unwrap();
        let found = screen.may_be_within(packed, &());
        assert_eq!(screen.may_be_packed_in(&file, &()).unwrap() || screen.finds(packed), found);
        found
    }

    #[test]
    fn what_cannot_be_searched_is_unsafe_but_a_truncated_file_can_be() {
        let nested = |depth| vec![Format::Gzip; depth].iter().fold(b"plain".to_vec(), pack);
        assert!(!is_unsafe(&nested(MAX_DEPTH)));
        assert!(is_unsafe(&nested(MAX_DEPTH + 1)));
        assert!(is_unsafe(b"PK\x03\x04 and no list of members"));
        let whole = [Format::Tar, Format::Gzip].iter().fold(b"plain".repeat(1000), pack);
        assert!(!is_unsafe(&whole[..whole.len() - 20]));

        let screen = Screen::new(&[SECRET]);
        let search = Search { bytes_left: Cell::new(4000), ..Search::new(&screen, &()) };
        assert!(search.stream(&mut whole.as_slice(), 0).is_err());
    }

    proptest! {
        #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_text_is_found_in_any_nest_of_archives_and_only_then(
            layers in prop::collection::vec(prop::sample::select((0..FORMATS.len()).collect::<Vec<_>>()), 1..5),
            before in 0..20_000_usize,
            has_secret: bool,
        ) {
            let content = "x".repeat(before) + if has_secret { SECRET } else { "hunter2" };
            let packed = layers.iter().map(|index| &FORMATS[*index]).fold(content.into_bytes(), pack);
            prop_assert_eq!(is_unsafe(&packed), has_secret);
        }
    }
}
