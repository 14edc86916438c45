//! Passes a request on, to the user's mirror for it or else to its own server.

use std::io::{self, Read};

use hyper::StatusCode;
use hyper::header::HeaderMap;
use url::Url;

use crate::bodies::Blob;
use crate::call::{Answer, Body, Outcome, Refusal, Request};
use crate::upstream::{Chooser, MAX_REDIRECTS, redirect_of};
use crate::{Mirror, Recorder};

impl Recorder<'_> {
    /// Finds the mirror that serves an address. `--add-host` wins over a mirror.
    fn mirror_for(&self, url: &Url) -> Option<&Mirror> {
        let is_added = self.settings.hosts.contains_key(url.host_str().unwrap_or_default());
        self.settings.mirrors.find(url).filter(|_| !is_added)
    }

    /// Returns the store's name for the content at an address. It depends on where the request really goes.
    pub(crate) fn name_of(&self, kind: &str, url: &Url, variant: &str) -> String {
        let real = match self.mirror_for(url) {
            Some(mirror) => Ok(mirror.root.to_string()),
            None => self.destination(url).map(|real| real.url.to_string()),
        };
        format!("{kind}/{}", repro_model::Digest::of(format!("{url} {real:?} {variant}")).hex())
    }

    /// Passes a request on. A body that the client would have unpacked arrives unpacked.
    pub(crate) fn forward(&self, request: &Request, body: Option<reqwest::Body>) -> Outcome<Answer<'_>> {
        let Request { method, url, .. } = request;
        if self.settings.offline {
            let known = if self.tape.is_loaded() { "the recording" } else { "the store" };
            return Err(Refusal::Unreachable(format!(
                "{method} {url} is not in {known}, and the network is off"
            )));
        }
        if let Some(mirror) = self.mirror_for(url) {
            return self.ask_mirror(mirror, request, body);
        }
        let sent = self.destination(url).and_then(|destination| match destination.chooser {
            Chooser::Archive if body.is_none() => self.ask_archive(request, &destination.url),
            _ => self.exchange(request, destination, body).map_err(|failed| failed.cause),
        });
        sent.map_err(|cause| Refusal::Unreachable(format!("cannot reach {url}: {cause}")))
    }

    /// Passes a request on, and follows any redirects. Also returns the address that answered.
    pub(crate) fn follow(&self, request: &Request) -> Outcome<(Answer<'_>, Url)> {
        let mut current = request.clone();
        for _ in 0..MAX_REDIRECTS {
            let answer = self.forward(&current, None)?;
            match redirect_of(&answer, &current.url) {
                Some(next) => {
                    let range = current.headers.remove("range");
                    current = Request { method: current.method.clone(), ..current.get(next) };
                    current.headers.extend(range.map(|range| (hyper::header::RANGE, range)));
                }
                None => return Ok((answer, current.url)),
            }
        }
        Err(Refusal::Unreachable(format!("{} redirects more than {MAX_REDIRECTS} times", request.url)))
    }

    /// Fetches a whole file for the recorder's own use.
    pub(crate) fn fetch(&self, request: &Request) -> Outcome<(Blob, HeaderMap, Url)> {
        match self.follow(request)? {
            (Answer { status: StatusCode::OK, headers, body: Body::Stream(mut body), .. }, url) => {
                let mut draft = self.bodies.draft()?;
                let mut buffer = vec![0; crate::deliver::PIECE];
                loop {
                    match body
                        .read(&mut buffer)
                        .map_err(|cause| Refusal::Unreachable(format!("cannot read {url}: {cause}")))?
                    {
                        0 => return Ok((draft.finish()?, headers, url)),
                        count => io::Write::write_all(&mut draft, &buffer[..count])?,
                    }
                }
            }
            (answer, _) => Err(Refusal::Status(answer.status, answer.headers)),
        }
    }
}
