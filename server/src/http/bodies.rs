//! Bodies that take little memory, however slowly the other side moves.

use std::io::{self, BufWriter, Read, Seek, Write};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use repro_cache::remote::wire::Access;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::SpooledTempFile;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;

use super::{Caller, require};
use crate::{Error, Result};

pub const PIECE: usize = 64 << 10;
/// Limits the wait for the next piece of a request's body.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Limits the time for all of a request's body.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(600);

/// Holds a request's body: in memory while it is small, and otherwise in a file.
pub struct Spool(SpooledTempFile);

impl Spool {
    pub async fn receive(body: Body, limit: usize) -> Result<Self> {
        let too_large = || Error::TooLarge(format!("this request's body has at most {} KiB", limit >> 10));
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let start = Instant::now();
        let mut pieces = body.into_data_stream();
        let mut spool = SpooledTempFile::new(PIECE);
        let mut size = 0;
        let timeout = || IDLE_TIMEOUT.min(TOTAL_TIMEOUT.saturating_sub(start.elapsed()));
        while let Some(piece) =
            tokio::time::timeout(timeout(), pieces.next()).await.map_err(|_| Error::Stalled)?
        {
            let piece = piece.map_err(Error::invalid)?;
            size += piece.len();
            if size > limit {
                return Err(too_large());
            }
            spool.write_all(&piece)?;
        }
        Ok(Self(spool))
    }

    pub fn bytes(mut self) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(self.0.stream_position()? as usize);
        self.0.rewind()?;
        self.0.read_to_end(&mut bytes)?;
        Ok(bytes.into())
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_slice(&self.bytes()?).map_err(Error::invalid)
    }
}

impl Caller {
    /// Checks the token's access, and parses a small JSON body.
    pub(super) async fn small_json<T: DeserializeOwned>(&self, access: Access, body: Body) -> Result<T> {
        require(&self.token, access)?;
        Spool::receive(body, PIECE).await?.json()
    }
}

pub fn large_json(answer: &impl Serialize) -> Result<Body> {
    spooled(|out| serde_json::to_writer(out, answer).map_err(|cause| Error::Io(cause.into())))
}

/// Runs `write` to its end, and returns what it wrote as a body.
pub fn spooled(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Body> {
    let mut spool = BufWriter::with_capacity(PIECE, SpooledTempFile::new(PIECE));
    write(&mut spool)?;
    let mut spool = spool.into_inner().map_err(io::Error::from)?;
    spool.rewind()?;
    Ok(match spool.into_inner() {
        tempfile::SpooledData::InMemory(bytes) => bytes.into_inner().into(),
        tempfile::SpooledData::OnDisk(file) => {
            Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file), PIECE))
        }
    })
}

/// Returns a body of any size, which is sent while `write` runs. If `write` fails, the connection is cut.
pub async fn streamed(
    caller: Caller,
    write: impl FnOnce(&Caller, &mut dyn Write) -> Result<()> + Send + 'static,
) -> Body {
    let permit = caller.server.http.streams.clone().acquire_owned().await;
    let (sender, mut pieces) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let _permit = permit;
        let mut out = BufWriter::with_capacity(PIECE, Pipe(sender));
        let written = write(&caller, &mut out).and_then(|()| Ok(out.flush()?));
        out.into_parts().0.send(written.map(|()| None)).ok();
    });
    // The writer ends a complete body with `None`. A channel that closes without one is an error.
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|piece| piece.unwrap_or(Err(Error::Stalled)).transpose())
    }))
}

/// Carries a body from a blocking thread to its connection.
struct Pipe(mpsc::Sender<Result<Option<Bytes>>>);

impl Pipe {
    fn send(&self, piece: Result<Option<Bytes>>) -> io::Result<()> {
        let sent = tokio::runtime::Handle::current().block_on(self.0.send_timeout(piece, 6 * IDLE_TIMEOUT));
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Ok(Some(Bytes::copy_from_slice(bytes))))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
