//! Decides where a request's answer comes from.

use http_body_util::{BodyExt, Limited};
use hyper::Method;
use hyper::body::{Body as _, Bytes, Incoming};
use repro_model::{Digest, Exchange, PRIVATE_HEADER};
use tracing::{debug, debug_span};

use crate::call::{Answer, Call, Outcome, Refusal, Request};
use crate::{Recorder, git, guard};

/// A request's body is read whole up to this size. A larger one is a write, and is streamed.
const MAX_BODY_BYTES: usize = 16 << 20;

enum RequestBody {
    Whole(Bytes),
    Streamed(Incoming),
}

impl Recorder<'_> {
    pub(crate) fn serve(&self, Call { request, body, reply }: Call) {
        // The span has the address as the step gave it, so a mirror shows only as its alias. A query may hold a token.
        let Request { method, url, .. } = &request;
        let _span = debug_span!("request", %method, host = url.host_str(), path = url.path()).entered();
        debug!("received");
        if url.host_str() == Some(crate::LOCAL_HOST) {
            if let Err(refusal) = self.serve_locally(request.clone(), body, reply) {
                self.refuse(&request, refusal);
            }
            return;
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
            let small = if let RequestBody::Whole(bytes) = &sent { Some(&**bytes) } else { None };
            let writes = guard::writes(&request, small);
            // What a write sends may be a secret, which even a digest would help to guess.
            exchange.request =
                small.filter(|bytes| !bytes.is_empty() && !writes).map(|bytes| identity(&request, bytes));
            match self.replay(&exchange)? {
                Some(answer) => Ok(answer),
                None => self.route(&request, sent, writes).map(|answer| self.mark_private(&request, answer)),
            }
        });
        let answer = answer.unwrap_or_else(|refusal| self.refuse(&request, refusal));
        self.deliver(&request, answer, exchange, reply);
        debug!("finished");
    }

    /// Marks an answer that only this user could get, so that a thin bundle does not leave it out.
    fn mark_private<'s>(&self, request: &Request, answer: Answer<'s>) -> Answer<'s> {
        let is_added = self.settings.hosts.contains_key(request.url.host_str().unwrap_or_default());
        let has_login = ["authorization", "cookie"].iter().any(|name| request.headers.contains_key(*name));
        if is_added || has_login { answer.with(PRIVATE_HEADER, "1") } else { answer }
    }

    fn receive(&self, request: &Request, body: Incoming) -> Outcome<RequestBody> {
        let is_small = body.size_hint().upper().is_some_and(|size| size <= MAX_BODY_BYTES as u64);
        if !is_small && guard::writes(request, None) {
            return Ok(RequestBody::Streamed(body));
        }
        let whole = self.server.wait(Limited::new(body, MAX_BODY_BYTES).collect()).ok().and_then(Result::ok);
        let unread =
            || Refusal::Denied(format!("the body of a read of {} is cut, or over 16 MiB", request.url));
        whole.map(|whole| RequestBody::Whole(whole.to_bytes())).ok_or_else(unread)
    }

    fn route(&self, request: &Request, sent: RequestBody, writes: bool) -> Outcome<Answer<'_>> {
        let Request { method, url, .. } = request;
        if writes && !self.settings.allow_writes {
            return Err(Refusal::Denied(format!(
                "{method} {url} was not sent, because a local run never publishes: pass --allow-writes to let it through"
            )));
        }
        let note = |answer: &Answer| self.note_live(url.as_str(), answer);
        match sent {
            RequestBody::Whole(bytes)
                if bytes.is_empty() && !writes && [Method::GET, Method::HEAD].contains(method) =>
            {
                // The target of a redirect, such as one from `latest`, is pinned as the original download, even if it
                // looks like a package.
                let is_archive = [".conda", ".tar.bz2", ".tgz"].iter().any(|end| url.path().ends_with(end));
                if is_archive && self.state().redirects.contains_key(url.as_str()) {
                    return self.download(request);
                }
                let kinds = [Self::apt, Self::conda, Self::pypi, Self::npm, Self::cargo];
                let known = kinds.iter().find_map(|kind| kind(self, request).transpose());
                known.unwrap_or_else(|| self.download(request))
            }
            RequestBody::Whole(bytes) => {
                match self.settings.unpinned_as_of.filter(|_| git::lists_refs(request, &bytes)) {
                    Some(moment) => self.refs_as_of(request, bytes, moment).inspect(note),
                    None => self.forward(request, Some(bytes.into())).inspect(note),
                }
            }
            RequestBody::Streamed(body) => {
                self.forward(request, Some(reqwest::Body::wrap(body))).inspect(note)
            }
        }
    }
}

/// Returns the digest of a request's decoded body. It leaves out git's version and session, which differ between runs.
fn identity(request: &Request, body: &[u8]) -> Digest {
    let plain = git::decoded(request, body);
    let mut packets = git::Packets(&plain);
    let words = packets.by_ref().flat_map(|packet| packet.split(u8::is_ascii_whitespace));
    let kept = words.filter(|word| !word.starts_with(b"agent=") && !word.starts_with(b"session-id="));
    let kept: Vec<u8> = kept.flatten().copied().collect();
    Digest::of([&kept, packets.0].concat())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_body_is_known_whatever_its_packing_and_gits_version() {
        let request = Request {
            system: None,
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
