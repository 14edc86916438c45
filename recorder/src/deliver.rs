//! Sends an answer, and notes the exchange.
//!
//! A client never has a whole body before that body is checked and noted. So a step cannot end before its
//! requests count, and none can use content that a pin refuses.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use hyper::header::HeaderMap;
use hyper::{Method, Response, StatusCode};
use repro_model::{Exchange, Hasher};

use crate::bodies::Blob;
use crate::call::{Answer, Body, Expected, Outcome, Refusal, Reply, Request, text};
use crate::outgoing::{BodySender, outgoing};
use crate::{Fault, Recorder};

pub const PIECE: usize = 256 << 10;
/// These headers are not recorded, because they may hold credentials, or describe one moment.
const UNRECORDED: [&str; 5] = ["set-cookie", "authentication-info", "authorization", "date", "age"];

impl Recorder<'_> {
    pub(crate) fn deliver(
        &self,
        request: &Request,
        mut answer: Answer,
        mut exchange: Exchange,
        reply: Reply,
    ) {
        let mut status = answer.status;
        let mut part = None;
        if let Body::Whole(blob) = answer.body {
            // Clients may keep a file, but must ask each time, so that each use is seen.
            let tag = format!("\"{}\"", blob.digest.hex());
            answer = answer.with("content-length", &blob.size.to_string()).with("accept-ranges", "bytes");
            if !answer.headers.contains_key(repro_model::INDEX_HEADER) {
                answer = answer.with("etag", &tag).with("cache-control", "max-age=0");
            }
            part = range(request.header("range"), blob.size);
            if request.header("if-none-match") == tag {
                status = StatusCode::NOT_MODIFIED;
                part = Some(0..0);
            } else if let Some(Range { start, end }) = part {
                status =
                    if start < end { StatusCode::PARTIAL_CONTENT } else { StatusCode::RANGE_NOT_SATISFIABLE };
            }
            // The record has the whole file, from which any part can be served again.
            exchange.method = Method::GET.to_string();
            exchange.range = None;
        }
        if answer.is_cut {
            answer.headers.remove("content-length");
        }
        exchange.status = answer.status.as_u16();
        let recorded = answer.headers.iter().filter(|(name, _)| !UNRECORDED.contains(&name.as_str()));
        exchange.headers = recorded
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()))
            .collect();

        let (out, channel) = outgoing();
        let mut response = Response::new(channel);
        *response.status_mut() = status;
        *response.headers_mut() = answer.headers.clone();
        tracing::debug!(status = status.as_u16(), "answering");
        if let (Some(part), Body::Whole(blob)) = (&part, &answer.body) {
            describe_part(response.headers_mut(), status, part, blob.size);
        }
        let is_brief = request.method == Method::HEAD || part.is_some();
        let sent = match answer.body {
            Body::Whole(blob) if is_brief => {
                if let Some(on_complete) = answer.on_complete {
                    on_complete(blob);
                }
                self.note(exchange, blob, false);
                reply.send(response).ok();
                let file = self.bodies.open(blob.digest).map_err(Refusal::from);
                file.and_then(|file| self.send_part(file, part.unwrap_or(0..0), &out))
            }
            _ => self.send_whole(request, answer, exchange, || drop(reply.send(response)), &out),
        };
        if let Err(refusal) = sent {
            // It is too late for another answer, so this only notes the notice or the fault.
            self.refuse(request, refusal);
            // What was sent must leave before the connection is cut.
            self.server.wait(async { tokio::time::sleep(std::time::Duration::from_millis(20)).await }).ok();
            self.server.wait(out.send(Err(io::ErrorKind::ConnectionAborted.into()))).ok();
        }
    }

    fn note(&self, exchange: Exchange, blob: Blob, is_cut: bool) {
        self.state().exchanges.push(Exchange { body: Some((blob.digest, blob.size)), is_cut, ..exchange });
    }

    /// Sends a piece of a body. Returns false if the client is gone, or the run has ended.
    pub(crate) fn send(&self, out: &BodySender, piece: Vec<u8>) -> bool {
        piece.is_empty() || self.server.wait(out.send(Ok(piece.into()))).is_ok_and(|sent| sent.is_ok())
    }

    pub(crate) fn send_part(
        &self,
        mut file: impl Read + Seek,
        mut part: Range<u64>,
        out: &BodySender,
    ) -> Outcome<()> {
        file.seek(SeekFrom::Start(part.start))?;
        loop {
            let mut piece = vec![0; part.end.saturating_sub(part.start).min(PIECE as u64) as usize];
            file.read_exact(&mut piece)?;
            part.start += piece.len() as u64;
            if piece.is_empty() || !self.send(out, piece) {
                return Ok(());
            }
        }
    }

    /// Sends a body while hashing it. `begin` sends the response's head.
    fn send_whole(
        &self,
        request: &Request,
        answer: Answer,
        exchange: Exchange,
        begin: impl FnOnce(),
        out: &BodySender,
    ) -> Outcome<()> {
        let Answer { status, headers, body, expected, on_complete, is_cut } = answer;
        let (mut source, stored): (Box<dyn Read>, _) = match body {
            Body::Whole(blob) | Body::Exact(blob) => (Box::new(self.bodies.open(blob.digest)?), Some(blob)),
            Body::Stream(stream) => (stream, None),
        };
        let length = text(&headers, "content-length").parse::<u64>().ok();
        let mut draft = if stored.is_none() { Some(self.bodies.draft()?) } else { None };
        let mut hasher = Hasher::default();
        // A response without a body is whole once its head is sent, so then the head waits until the exchange is noted.
        let mut begin = Some(begin);
        let has_body = length != Some(0) && request.method != Method::HEAD && status.as_u16() != 204;
        if has_body && let Some(begin) = begin.take() {
            begin();
        }
        let mut received = 0;
        let mut last = Vec::new();
        let mut buffer = vec![0; PIECE];
        let fault = loop {
            let piece = match source.read(&mut buffer) {
                Ok(0) => break None,
                Ok(count) => &buffer[..count],
                Err(cause) => {
                    break Some(Refusal::Unreachable(format!("cannot read {}: {cause}", request.url)));
                }
            };
            draft.as_mut().map_or(&mut hasher as &mut dyn Write, |draft| draft).write_all(piece)?;
            received += piece.len() as u64;
            // The last piece is held back until the body is checked. Without a length, the client waits for the end
            // of the stream anyway.
            if length.is_some_and(|length| received >= length) {
                last.extend(piece);
            } else if !self.send(out, piece.into()) {
                break Some(hung_up());
            }
        };
        let blob = match (stored, draft) {
            (Some(blob), _) if fault.is_some() || hasher.finish() == blob.digest => blob,
            (Some(blob), _) => return Err(repro_cache::Error::Damaged(blob.digest).into()),
            (None, draft) => draft.map_or_else(|| self.bodies.add(&[]), |draft| draft.finish())?,
        };
        let is_whole = fault.is_none()
            && status == StatusCode::OK
            && (request.method == Method::GET || stored.is_some());
        if is_whole {
            check(request, expected, blob)?;
            if let Some(on_complete) = on_complete {
                on_complete(blob);
            }
        }
        self.note(exchange, blob, is_cut || fault.is_some() && stored.is_none());
        if let Some(begin) = begin {
            begin();
        }
        self.send(out, last);
        fault.or(is_cut.then(hung_up)).map_or(Ok(()), Err)
    }
}

/// Returns a refusal that ends the connection, and gives the user no notice.
fn hung_up() -> Refusal {
    Refusal::Status(StatusCode::BAD_GATEWAY, HeaderMap::new())
}

/// Checks a body against the digest that a pin or an index demands.
pub fn check(request: &Request, expected: Option<Expected>, blob: Blob) -> Outcome<()> {
    let url = request.url.to_string();
    let found = blob.digest;
    match expected.filter(|expected| expected.digest != found) {
        Some(Expected { digest: expected, pin: Some(name) }) => {
            Err(Refusal::Fatal(Fault::Moved { url, name, expected, found }))
        }
        Some(Expected { digest: expected, pin: None }) => {
            Err(Refusal::Denied(format!("{url} has the digest {found}, and its index says {expected}")))
        }
        None => Ok(()),
    }
}

/// Parses a `Range` header with one range. Any other form gives `None`, which asks for the whole file.
pub fn range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (start, "") => Some(start.parse().ok()?..size),
        (start, end) => Some(start.parse().ok()?..size.min(end.parse::<u64>().ok()?.saturating_add(1))),
    }
}

/// Sets the headers of a response that has only `part` of a file of `size` bytes.
pub fn describe_part(headers: &mut HeaderMap, status: StatusCode, part: &Range<u64>, size: u64) {
    headers.insert("content-length", part.end.saturating_sub(part.start).into());
    let which = if part.is_empty() { "*".into() } else { format!("{}-{}", part.start, part.end - 1) };
    if status == StatusCode::NOT_MODIFIED {
        headers.remove("content-length");
    } else if let Ok(value) = format!("bytes {which}/{size}").parse() {
        headers.insert("content-range", value);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_are_read_as_http_says() {
        let headers = ["bytes=2-4", "bytes=2-", "bytes=-3", "bytes=-30", "bytes=5-99", "bytes=0-1,4-5", ""];
        let ranges = [Some(2..5), Some(2..10), Some(7..10), Some(0..10), Some(5..10), None, None];
        assert_eq!(headers.map(|header| super::range(header, 10)), ranges);
    }
}
