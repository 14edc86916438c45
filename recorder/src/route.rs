//! Decides where a request's answer comes from.

use std::io::Read;

use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Bytes, Incoming};
use hyper::{Method, StatusCode};
use repro_model::{Digest, Exchange};

use crate::call::{Answer, Call, Outcome, Refusal, Request};
use crate::{Recorder, guard};

/// A request's body is read whole up to this size. A larger one is a write, and is streamed.
const MAX_BODY_BYTES: usize = 16 << 20;

enum Sent {
    Whole(Bytes),
    Streamed(Incoming),
}

impl Recorder<'_> {
    pub(crate) fn serve(&self, Call { request, body, reply }: Call) {
        if request.url.host_str() == Some(crate::LOCAL_HOST) {
            return drop(
                self.serve_locally(request.clone(), body, reply)
                    .map_err(|fault| self.refuse(&request, fault)),
            );
        }
        let mut exchange = Exchange {
            step: self.state().step,
            method: request.method.to_string(),
            url: request.url.to_string(),
            range: Some(request.header("range").to_owned()).filter(|range| !range.is_empty()),
            variant: Digest::of(request.header("accept")).hex()[..8].into(),
            ..Exchange::default()
        };
        let answer = self.receive(&request, body).and_then(|sent| {
            let small = if let Sent::Whole(bytes) = &sent { Some(&**bytes) } else { None };
            let writes = guard::writes(&request, small);
            // What a write sends may be a secret, which even a digest would help to guess.
            exchange.request =
                small.filter(|bytes| !bytes.is_empty() && !writes).map(|bytes| identity(&request, bytes));
            match self.replay(&exchange)? {
                Some(answer) => Ok(answer),
                None => self.route(&request, sent, writes),
            }
        });
        self.deliver(
            &request,
            answer.unwrap_or_else(|refusal| self.refuse(&request, refusal)),
            exchange,
            reply,
        );
    }

    fn receive(&self, request: &Request, body: Incoming) -> Outcome<Sent> {
        let is_small = body.size_hint().upper().is_some_and(|size| size <= MAX_BODY_BYTES as u64);
        if !is_small && guard::writes(request, None) {
            return Ok(Sent::Streamed(body));
        }
        let whole = self.server.wait(Limited::new(body, MAX_BODY_BYTES).collect()).ok().and_then(Result::ok);
        let unread =
            || Refusal::Denied(format!("the body of a read of {} is cut, or over 16 MiB", request.url));
        whole.map(|whole| Sent::Whole(whole.to_bytes())).ok_or_else(unread)
    }

    fn route(&self, request: &Request, sent: Sent, writes: bool) -> Outcome<Answer<'_>> {
        let Request { method, url, .. } = request;
        if writes && !self.settings.allow_writes {
            return Err(Refusal::Denied(format!(
                "{method} {url} was not sent, because a local run never publishes: pass --allow-writes to let it through"
            )));
        }
        let note = |answer: &Answer| self.note_live(url.as_str(), answer);
        match sent {
            Sent::Whole(bytes)
                if bytes.is_empty() && !writes && [Method::GET, Method::HEAD].contains(method) =>
            {
                // What `latest` leads to is pinned as that download, even if it looks like a package.
                let is_archive = [".conda", ".tar.bz2", ".tgz"].iter().any(|end| url.path().ends_with(end));
                if is_archive && self.state().redirects.contains_key(url.as_str()) {
                    return self.download(request);
                }
                let kinds = [Self::apt, Self::conda, Self::pypi, Self::npm];
                let known = kinds.iter().find_map(|kind| kind(self, request).transpose());
                known.unwrap_or_else(|| self.download(request))
            }
            Sent::Whole(bytes) => self.forward(request, Some(bytes.into())).inspect(note),
            Sent::Streamed(body) => self.forward(request, Some(reqwest::Body::wrap(body))).inspect(note),
        }
    }

    pub(crate) fn refuse(&self, request: &Request, refusal: Refusal) -> Answer<'_> {
        let (status, message) = match refusal {
            Refusal::Status(status, headers) => {
                let mut answer = Answer::text(status, String::new());
                answer.headers.extend(
                    headers.get("www-authenticate").map(|how| (hyper::header::WWW_AUTHENTICATE, how.clone())),
                );
                return answer;
            }
            Refusal::Fatal(fault) => {
                self.state().fault.get_or_insert(fault);
                return cut_for_curl(
                    request,
                    Answer::text(StatusCode::FORBIDDEN, "repro: the run cannot go on\n".into()),
                );
            }
            Refusal::Denied(message) => (None, message),
            // Clients try again after a 502, which is of no use without a network.
            Refusal::Unreachable(message) if self.settings.offline => (Some(StatusCode::FORBIDDEN), message),
            Refusal::Unreachable(message) => (Some(StatusCode::BAD_GATEWAY), message),
        };
        let answer = Answer::text(status.unwrap_or(StatusCode::FORBIDDEN), format!("repro: {message}\n"));
        self.state().notice(message);
        if status.is_some() { cut_for_curl(request, answer) } else { answer }
    }
}

/// Unless told otherwise, curl takes any whole response for a success.
fn cut_for_curl<'a>(request: &Request, mut answer: Answer<'a>) -> Answer<'a> {
    answer.is_cut = request.header("user-agent").starts_with("curl/");
    answer
}

/// The digest of a request's decoded body, without what names git's version.
fn identity(request: &Request, body: &[u8]) -> Digest {
    let mut plain = Vec::new();
    let is_unpacked = request.header("content-encoding") == "gzip"
        && flate2::read::GzDecoder::new(body).take(4 * MAX_BODY_BYTES as u64).read_to_end(&mut plain).is_ok();
    let mut rest = if is_unpacked { &plain } else { body };
    let mut kept = Vec::new();
    // Each of git's packets starts with its length, in four hexadecimal digits.
    while let Some(length) =
        rest.get(..4).and_then(|digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())
        && let Some((packet, after)) = rest.split_at_checked(length.max(4))
    {
        let words = packet[4..].split(u8::is_ascii_whitespace);
        kept.extend(
            words.filter(|word| !word.starts_with(b"agent=") && !word.starts_with(b"session-id=")).flatten(),
        );
        rest = after;
    }
    Digest::of([&kept, rest].concat())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_body_is_known_whatever_its_packing_and_gits_version() {
        let request = Request {
            method: Method::POST,
            url: "http://a.test".parse().unwrap(),
            headers: Default::default(),
        };
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packed.write_all(b"0013agent=git/2.47\n0001000bwant a\n0000").unwrap();
        let known = identity(&request.clone().with("content-encoding", "gzip"), &packed.finish().unwrap());
        assert_eq!(known, identity(&request, b"0012agent=git/2.9\n0001000bwant a\n0000"));
        assert_ne!(known, identity(&request, b"0012agent=git/2.9\n0001000bwant b\n0000"));
    }
}
