//! Turns an image's layers into trees. Each is downloaded, checked, decompressed and stored in one pass.

use std::io::{self, BufReader, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use rayon::prelude::*;
use repro_cache::{Batch, Content};
use repro_model::{Digest, Hasher, LayerId};

use super::archive::{Archive, blame, check_growth, decompressed};
use super::manifest::{Descriptor, Source};
use super::{Changes, RECIPE, View};
use crate::{Error, NetworkError, Progress, Result, Session};

const AT_ONCE: usize = 4;
const ATTEMPTS: u32 = 4;
const PIECE: usize = 256 << 10;

impl<'a> Session<'a> {
    /// What a layer becomes depends on those below it, so each is stored under the digests of them all.
    pub(super) fn unpack(&self, source: Source, blobs: &[Descriptor]) -> Result<Vec<LayerId>> {
        let chain = blobs.iter().scan(String::new(), |chain, blob| {
            *chain = Digest::of(format!("{chain} {}", blob.digest)).hex();
            Some(format!("layer/image/{RECIPE}/{chain}"))
        });
        let names: Vec<String> = chain.collect();
        let mut layers = Vec::new();
        while let Some(known) =
            names.get(layers.len()).map(|name| self.lease.find(name)).transpose()?.flatten()
        {
            layers.push(LayerId(known.content.digest()));
        }
        let (missing, names) = (&blobs[layers.len()..], &names[layers.len()..]);
        if missing.is_empty() {
            return Ok(layers);
        }
        let bytes = Some(missing.iter().fold(0u64, |sum, blob| sum.saturating_add(blob.size)));
        self.observer.progress(Progress::Task { title: format!("Pulling {}", source.shown), bytes });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(AT_ONCE).build().map_err(io::Error::other)?;
        let read: Vec<_> = pool.install(|| {
            missing.par_iter().with_max_len(1).map(|blob| self.read_layer(source, blob)).collect()
        });
        self.task("Storing the layers")?;
        let (mut view, mut special) = (View::of(self.lease.store(), &layers)?, 0);
        for (read, name) in read.into_iter().zip(names) {
            let blame = |error| blame(&format!("layer {} of {}", layers.len() + 1, source.shown), error);
            let ((batch, archive), mut changes) = (read.map_err(blame)?, Changes::on(&view));
            special += archive.special;
            let tree = archive
                .apply(&mut changes, "".as_ref(), true)
                .and_then(|()| changes.finish())
                .map_err(blame)?;
            let digest = batch.add_tree(&tree)?;
            batch.commit(Content::Tree(digest))?;
            self.lease.set_name(name, Content::Tree(digest))?;
            view.push(tree);
            layers.push(LayerId(digest));
        }
        if special > 0 {
            self.note(format!(
                "the device nodes and pipes of {} are left out: {special} in all",
                source.shown
            ));
        }
        Ok(layers)
    }

    fn read_layer(&self, source: Source, blob: &Descriptor) -> Result<(Batch<'a>, Archive)> {
        let mut attempt = 1;
        loop {
            let (batch, (sender, receiver)) = (self.lease.batch()?, sync_channel(4));
            let read = std::thread::scope(|scope| {
                let fetching = scope.spawn(|| self.fetch_layer(source, blob, sender));
                let archive = Archive::read(&batch, Pieces(receiver, io::Cursor::default()));
                fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(archive)
            });
            match read {
                Err(Error::Image { cause, .. }) if cause.may_pass() && attempt < ATTEMPTS => {
                    self.pause(Duration::from_millis(200) * 2u32.pow(attempt))?;
                    attempt += 1;
                }
                read => return read.map(|archive| (batch, archive)),
            }
        }
    }

    /// A wrong digest counts before any other fault, which it would explain.
    fn fetch_layer(&self, source: Source, blob: &Descriptor, pieces: SyncSender<Vec<u8>>) -> Result<()> {
        let body = source.repository.blob(blob.digest).map_err(|cause| source.failed(cause))?.take(blob.size);
        let (received, mut fault, mut hasher) = (std::cell::Cell::new(0), None, Hasher::default());
        let mut body = Watched(body, |result: &io::Result<&[u8]>| match result {
            Ok(bytes) => {
                hasher.update(bytes);
                received.set(received.get() + bytes.len() as u64);
                self.observer.progress(Progress::Bytes(bytes.len() as i64));
                self.check_interrupt().map_err(io::Error::other)
            }
            Err(cause) => Err(io::Error::other(fault.get_or_insert(cause.to_string()).clone())),
        });
        let sent = decompressed(BufReader::with_capacity(PIECE, &mut body)).and_then(|mut plain| {
            let mut length = 0;
            loop {
                let mut piece = Vec::with_capacity(PIECE);
                length += plain.by_ref().take(PIECE as u64).read_to_end(&mut piece)? as u64;
                check_growth(received.get(), length)?;
                if piece.is_empty() || pieces.send(piece).is_err() {
                    return Ok(());
                }
            }
        });
        drop(pieces);
        io::copy(&mut body, &mut io::sink()).ok();
        self.check_interrupt()?;
        if let Some(cause) = fault {
            self.observer.progress(Progress::Bytes(-received.get().cast_signed()));
            return Err(source.failed(NetworkError::Connection(cause)));
        }
        source.check(blob.digest, hasher.finish()).and(sent.map_err(Error::from))
    }
}

/// Shows each read to a function, which may fail it.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(&io::Result<&[u8]>) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.0.read(buffer).map(|count| &buffer[..count]);
        (self.1)(&result).and(result.map(<[u8]>::len))
    }
}

struct Pieces(Receiver<Vec<u8>>, io::Cursor<Vec<u8>>);

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.position() == self.1.get_ref().len() as u64 {
            self.1 = io::Cursor::new(self.0.recv().unwrap_or_default());
        }
        self.1.read(buffer)
    }
}
