//! Turns an image's layers into trees. Each is downloaded, checked, decompressed and stored in one pass.

use std::io::{self, BufReader, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use rayon::prelude::*;
use repro_cache::{Batch, Content};
use repro_model::{Digest, Hasher, LayerId};
use tracing::{Span, debug, debug_span, info};

use super::archive::{Archive, as_unpack_error};
use super::manifest::{Descriptor, Source};
use super::{Changes, RECIPE, View};
use crate::compression::{check_growth, decompressed};
use crate::{NetworkError, Progress, Result, Session};

const AT_ONCE: usize = 4;
const PIECE: usize = 256 << 10;

impl<'a> Session<'a> {
    /// Stores each blob as a tree. That tree depends on the layers below, so it is named by the chain of all
    /// their digests.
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
        let missing = &blobs[layers.len()..];
        let names = &names[layers.len()..];
        if missing.is_empty() {
            return Ok(layers);
        }
        let bytes = Some(missing.iter().fold(0u64, |sum, blob| sum.saturating_add(blob.size)));
        self.observer.progress(Progress::Task { title: format!("Pulling {}", source.shown), bytes });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(AT_ONCE).build().map_err(io::Error::other)?;
        info!(layers = missing.len(), bytes, "pulling layers");
        // The pool's threads do not inherit the caller's span.
        let span = Span::current();
        let read: Vec<_> = pool.install(|| {
            missing
                .par_iter()
                .with_max_len(1)
                .map(|blob| span.in_scope(|| self.read_layer(source, blob)))
                .collect()
        });
        self.task("Storing the layers")?;
        let mut view = View::of(self.lease.store(), &layers)?;
        let mut special = 0;
        for (read, name) in read.into_iter().zip(names) {
            let name_layer =
                |error| as_unpack_error(&format!("layer {} of {}", layers.len() + 1, source.shown), error);
            let (batch, archive) = read.map_err(name_layer)?;
            let mut changes = Changes::on(&view);
            special += archive.special;
            let tree = archive
                .apply(&mut changes, "".as_ref(), true)
                .and_then(|()| changes.finish())
                .map_err(name_layer)?;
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
        let _span = debug_span!("blob", digest = %blob.digest, bytes = blob.size).entered();
        source.retry(|| {
            debug!("reading the blob");
            let batch = self.lease.batch()?;
            let (sender, receiver) = sync_channel(4);
            // One thread downloads and decompresses while this one hashes and stores the files.
            let archive = std::thread::scope(|scope| {
                let fetching = scope.spawn(|| self.fetch_layer(source, blob, sender));
                let archive =
                    Archive::read(&batch, ChannelReader { pieces: receiver, current: io::Cursor::default() });
                // A failed download cuts the archive short, so its error is the one to report.
                fetching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(archive)
            })?;
            Ok((batch, archive))
        })
    }

    /// Downloads and decompresses a blob, and sends it on in pieces. A wrong digest is reported before any fault
    /// in the data, which it would explain.
    fn fetch_layer(&self, source: Source, blob: &Descriptor, pieces: SyncSender<Vec<u8>>) -> Result<()> {
        let body = source.repository.blob(blob.digest).map_err(|cause| source.failed(cause))?.take(blob.size);
        let received = std::cell::Cell::new(0);
        let mut fault = None;
        let mut hasher = Hasher::default();
        let inspect = |result: &io::Result<&[u8]>| match result {
            Ok(bytes) => {
                hasher.update(bytes);
                received.set(received.get() + bytes.len() as u64);
                self.observer.progress(Progress::Bytes(bytes.len() as i64));
                self.check_interrupt().map_err(io::Error::other)
            }
            Err(cause) => Err(io::Error::other(fault.get_or_insert(cause.to_string()).clone())),
        };
        let mut body = Inspected { stream: body, inspect };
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
        // Closing the channel ends the reader's stream. The rest of the blob is still read, to complete its
        // digest.
        drop(pieces);
        io::copy(&mut body, &mut io::sink()).ok();
        self.check_interrupt()?;
        if let Some(cause) = fault {
            self.observer.progress(Progress::Bytes(-received.get().cast_signed()));
            return Err(source.failed(NetworkError::Connection(cause)));
        }
        source.check(blob.digest, hasher.finish())?;
        Ok(sent?)
    }
}

/// Shows the result of each read to a function, which may turn it into an error.
struct Inspected<R, F> {
    stream: R,
    inspect: F,
}

impl<R: Read, F: FnMut(&io::Result<&[u8]>) -> io::Result<()>> Read for Inspected<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.stream.read(buffer).map(|count| &buffer[..count]);
        (self.inspect)(&result)?;
        result.map(<[u8]>::len)
    }
}

/// Reads the pieces that another thread sends as one stream, which ends when the sender is dropped.
struct ChannelReader {
    pieces: Receiver<Vec<u8>>,
    current: io::Cursor<Vec<u8>>,
}

impl Read for ChannelReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = io::Cursor::new(self.pieces.recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}
