//! Fetches a file of a known digest for the host itself, by the rules that a step's request follows.
//!
//! So an address from a stranger's bundle reaches no private address, and a login goes only to its own mirror.

use std::io::{self, Read, Write};

use hyper::{Method, StatusCode};
use repro_cache::Content;
use repro_model::{Digest, RemoteFile};
use repro_net::Setback;
use url::Url;

use crate::Recorder;
use crate::bodies::Blob;
use crate::call::{Body, Refusal, Request, text};
use crate::deliver::PIECE;
use crate::pypi_page::{ACCEPTED, Page};

/// A page of a Python index is read up to this size.
const MAX_PAGE_BYTES: u64 = 256 << 20;

/// One place that may have a file.
#[derive(Clone)]
pub enum FileSource {
    File(Url),
    /// The page of a Python index, and the name of the file on it.
    PythonPage(Url, String),
}

impl FileSource {
    pub fn url(&self) -> &Url {
        let (Self::File(url) | Self::PythonPage(url, _)) = self;
        url
    }
}

/// Why a place did not give the file.
pub enum Unfetched {
    /// The place answered, and does not have the file.
    Absent(String),
    /// The place did not answer properly, and another attempt may succeed.
    Passing(String, Setback),
    Store(repro_cache::Error),
}

impl From<Refusal> for Unfetched {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Fatal(crate::Fault::Store(error)) => Self::Store(error),
            Refusal::Fatal(fault) => Self::Absent(format!("{fault:?}")),
            Refusal::Denied(cause) => Self::Absent(cause),
            Refusal::Unreachable(cause) => Self::Passing(cause, Setback::Unreachable),
            Refusal::Status(status, headers) => {
                let cause = format!("the server answered with status {}", status.as_u16());
                match Setback::of_answer(status, &headers) {
                    Some(setback) => Self::Passing(cause, setback),
                    None => Self::Absent(cause),
                }
            }
        }
    }
}

fn get(url: &Url) -> Request {
    Request { method: Method::GET, url: url.clone(), headers: Default::default(), system: None }
        .with_own_agent()
}

impl Recorder<'_> {
    /// Holds the file if this place has given it to the store before. That the store has its digest is not enough,
    /// since knowing a digest must not give access to private content.
    pub fn has_fetched(&self, source: &FileSource, file: &RemoteFile) -> repro_cache::Result<bool> {
        for name in [self.name_of("package", source.url(), ""), self.name_of_fetched(source, file.digest)] {
            if self.bodies.lease.find(&name)?.is_some_and(|named| named.content.digest() == file.digest) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The name has the digest in it, so no request of a step is ever answered by it.
    fn name_of_fetched(&self, source: &FileSource, digest: Digest) -> String {
        self.name_of("package", source.url(), &digest.hex())
    }

    /// Fetches the file into the store, and holds it. `progress` is told how many bytes arrive.
    pub fn refetch(
        &self,
        source: &FileSource,
        file: &RemoteFile,
        progress: &dyn Fn(i64),
    ) -> Result<(), Unfetched> {
        let url = match source {
            FileSource::File(url) => url.clone(),
            FileSource::PythonPage(page, name) => self.find_on_page(page, name)?,
        };
        let wanted = Blob { digest: file.digest, size: file.size };
        let mut found = self.download_at_most(&get(&url), wanted, progress)?;
        // Some servers pack a file whatever the request says. The run's client got it unpacked.
        if found.is_some_and(|(_, is_encoded)| is_encoded) {
            found = self.download_at_most(&get(&url).with("accept-encoding", "gzip"), wanted, progress)?;
        }
        if let Some((other, _)) = found {
            let what = if other.size > file.size { "a larger file".into() } else { other.digest.to_string() };
            return Err(Unfetched::Absent(format!("it has changed: expected {}, got {what}", file.digest)));
        }
        let name = self.name_of_fetched(source, file.digest);
        self.bodies.lease.set_name(&name, Content::Object(file.digest)).map_err(Unfetched::Store)
    }

    fn find_on_page(&self, page: &Url, name: &str) -> Result<Url, Unfetched> {
        let request = get(page).with("accept", ACCEPTED).with("accept-encoding", "gzip");
        let (answer, url) = self.follow(&request)?;
        let (StatusCode::OK, Body::Stream(body)) = (answer.status, answer.body) else {
            return Err(Refusal::Status(answer.status, answer.headers).into());
        };
        let mut bytes = Vec::new();
        body.take(MAX_PAGE_BYTES).read_to_end(&mut bytes).map_err(cut_short)?;
        let files = Page::read(&bytes, text(&answer.headers, "content-type"), &url).map(|page| page.files);
        let listed = files.into_iter().flatten().find(|file| file.filename == name);
        let found = listed.and_then(|file| file.url.parse().ok());
        found.ok_or_else(|| Unfetched::Absent(format!("the index does not list {name}")))
    }

    /// Stores the answer if it is `wanted`. Otherwise returns what came, and whether that had a content encoding.
    fn download_at_most(
        &self,
        request: &Request,
        wanted: Blob,
        progress: &dyn Fn(i64),
    ) -> Result<Option<(Blob, bool)>, Unfetched> {
        let (answer, _) = self.follow(request)?;
        let (StatusCode::OK, Body::Stream(body)) = (answer.status, answer.body) else {
            return Err(Refusal::Status(answer.status, answer.headers).into());
        };
        let mut body = body.take(wanted.size.saturating_add(1));
        let batch = self.bodies.lease.batch().map_err(Unfetched::Store)?;
        let mut object = batch.object();
        let mut buffer = vec![0; PIECE];
        let mut received = 0;
        let ended = loop {
            match body.read(&mut buffer) {
                Ok(0) => break Ok(()),
                Ok(count) => {
                    object.write_all(&buffer[..count]).map_err(Refusal::from)?;
                    received += count as i64;
                    progress(count as i64);
                }
                Err(cause) => break Err(cut_short(cause)),
            }
        };
        let added = object.finish().map_err(Refusal::from)?;
        let found = Blob { digest: added.digest, size: added.size };
        if found == wanted {
            batch.commit(Content::Object(found.digest)).map_err(Unfetched::Store)?;
            return Ok(None);
        }
        progress(-received);
        ended.map(|()| Some((found, answer.headers.contains_key("content-encoding"))))
    }
}

fn cut_short(cause: io::Error) -> Unfetched {
    Unfetched::Passing(format!("the download was cut short: {cause}"), Setback::Broken)
}
