//! One request of a client.

use std::io::{self, Read};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use hyper::{HeaderMap, Method, Request, StatusCode};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use crate::fault::{Fault, Outcome};
use crate::filters::Filters;

const MAX_JSON_BYTES: u64 = 16 << 20;
/// Limits an archive or a build's context.
const MAX_UPLOAD_BYTES: u64 = 64 << 30;

pub struct Call {
    pub method: Method,
    /// It is decoded, and has no version in front.
    pub path: String,
    query: Vec<(String, String)>,
    headers: HeaderMap,
    pub body: Upload,
}

/// A request's body. Reading it fails past [`MAX_UPLOAD_BYTES`].
pub struct Upload {
    frames: Incoming,
    rest: Bytes,
    received: u64,
    runtime: Handle,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            if self.received.saturating_add(self.frames.size_hint().lower()) > MAX_UPLOAD_BYTES {
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, "the request is larger than 64 GiB"));
            }
            let Some(frame) = self.runtime.block_on(self.frames.frame()) else { return Ok(0) };
            self.rest = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            self.received += self.rest.len() as u64;
        }
        let count = buffer.len().min(self.rest.len());
        buffer[..count].copy_from_slice(&self.rest.split_to(count));
        Ok(count)
    }
}

impl Drop for Upload {
    /// A client that is still sending would see a broken pipe in place of the answer.
    fn drop(&mut self) {
        if self.frames.size_hint().lower() <= MAX_JSON_BYTES {
            io::copy(&mut self.take(MAX_JSON_BYTES), &mut io::sink()).ok();
        }
    }
}

impl Call {
    pub(super) fn new(request: Request<Incoming>, runtime: Handle) -> Self {
        let (parts, frames) = request.into_parts();
        let path = percent_encoding::percent_decode_str(parts.uri.path()).decode_utf8_lossy();
        let versioned = path
            .strip_prefix("/v1.")
            .map(|rest| rest.trim_start_matches(|digit: char| digit.is_ascii_digit()));
        Self {
            method: parts.method,
            path: versioned.unwrap_or(&path).into(),
            query: url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            headers: parts.headers,
            body: Upload { frames, rest: Bytes::new(), received: 0, runtime },
        }
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// Returns a parameter of the query, which is empty if it is absent.
    pub fn get<'c>(&'c self, name: &'c str) -> &'c str {
        self.all(name).next().unwrap_or_default()
    }

    pub fn flag(&self, name: &str) -> bool {
        !["", "0", "no", "false", "none"].contains(&&*self.get(name).to_lowercase())
    }

    /// Reads a time, which is given in seconds. Clients write 0 for none.
    pub fn time(&self, name: &str) -> Outcome<Option<jiff::Timestamp>> {
        let text = self.get(name);
        if ["", "0"].contains(&text) {
            return Ok(None);
        }
        let since =
            format!("PT{text}S").parse().ok().and_then(|since| jiff::Timestamp::from_duration(since).ok());
        since.map(Some).ok_or_else(|| Fault::invalid(format!("`{name}` is no time")))
    }

    pub fn filters(&self, known: &[&str]) -> Outcome<Filters> {
        Filters::parse(self.get("filters"), known)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Reads the body. An empty one counts as `null`.
    pub fn json<T: DeserializeOwned + Default>(&mut self) -> Outcome<T> {
        let mut bytes = Vec::new();
        let announced = self.body.frames.size_hint().lower();
        if announced > MAX_JSON_BYTES
            || self.body.by_ref().take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_JSON_BYTES
        {
            return Err(Fault::new(StatusCode::PAYLOAD_TOO_LARGE, "the request is larger than 16 MiB"));
        }
        parse_json(&bytes)
    }

    /// Reads a parameter of the query that holds JSON.
    pub fn json_in<T: DeserializeOwned + Default>(&self, name: &str) -> Outcome<T> {
        parse_json(self.get(name).as_bytes())
    }
}

fn parse_json<T: DeserializeOwned + Default>(bytes: &[u8]) -> Outcome<T> {
    let parsed = if bytes.is_empty() { Ok(None) } else { serde_json::from_slice(bytes) };
    parsed
        .map(Option::unwrap_or_default)
        .map_err(|cause| Fault::invalid(format!("invalid JSON: {:.300}", cause.to_string())))
}
