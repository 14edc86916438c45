//! Looks for a screen's texts inside archives and compressed files, and inside those that they hold.
//!
//! All is streamed. Only a zip file within another archive is copied, to a file with no name, since its list of
//! members is at its end.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use crate::screen::Scan;
use crate::sparse::fill;
use crate::{Meter, Screen};

/// How many layers are unpacked. A `.tar.gz` has two.
const MAX_DEPTH: usize = 8;
/// How much is read for one file, in all its layers together.
const MAX_BYTES: u64 = 32 << 30;
/// A decoder may use 2 to this power in bytes, which is 128 MiB.
const MAX_WINDOW_LOG: u32 = 27;
/// A zip file of up to this size is copied to memory.
const SPOOLED_BYTES: usize = 8 << 20;
/// Enough of a file's start to tell its format.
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
            // The second is a frame to skip, with which `pzstd` begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => Some(Self::Bzip2),
            [b'P', b'K', 3, 4, ..] => Some(Self::Zip),
            _ => (head.get(257..262) == Some(b"ustar")).then_some(Self::Tar),
        }
    }
}

impl Screen {
    /// Whether the stream holds a text, at any depth, or has a part that cannot be searched.
    pub fn may_be_within(&self, mut content: impl Read, meter: &dyn Meter) -> bool {
        !self.is_empty() && Search::new(self, meter).stream(&mut content, 0).is_err()
    }

    /// The same for what an archive holds, and false for any other file. The file is left at its start.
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
        file.rewind().map(|()| searched.is_err())
    }
}

/// Any error ends it, and means that the file is not known to be free of the texts.
struct Search<'a> {
    screen: &'a Screen,
    meter: &'a dyn Meter,
    bytes_left: Cell<u64>,
}

/// Passes a stream on, and fails once a text has gone by.
struct Watched<'a> {
    search: &'a Search<'a>,
    scan: Scan<'a>,
    source: &'a mut dyn Read,
    /// Every later read fails too, in case a decoder has swallowed the error.
    has_failed: bool,
}

impl Read for Watched<'_> {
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
        let mut watched = Watched { search: self, scan: self.screen.scan(), source, has_failed: false };
        let mut buffer = [0; HEAD];
        let head = fill(&mut watched, &mut buffer)?;
        if let Some(format) = Format::of(head) {
            self.unpack(format, &mut head.chain(&mut watched), depth)?;
        }
        io::copy(&mut watched, &mut io::sink()).map(drop)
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
                let searched =
                    tar::Archive::new(&mut packed).entries()?.raw(true).try_for_each(|member| match member {
                        Ok(mut member) => self.stream(&mut member, depth + 1).map_err(Some),
                        Err(_) => Err(None),
                    });
                match searched {
                    Err(Some(error)) => Err(error),
                    // A header that cannot be read hides nothing if the file ends there.
                    Err(None) if !packed.fill_buf()?.is_empty() => Err(io::Error::other("it is damaged")),
                    _ => Ok(()),
                }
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

    /// A file and a stream must agree.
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
