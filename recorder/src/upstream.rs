//! Requests to real servers, through the host's proxy and under the host's trust.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::body::{Buf, Bytes};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, redirect};
use url::{Position, Url};

use crate::bodies::Blob;
use crate::call::{Answer, Body, Outcome, Refusal, Request, text};
use crate::{Mirror, Recorder, guard};

pub const MAX_REDIRECTS: usize = 20;
/// These concern one connection only.
const HOP_HEADERS: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "expect",
    "alt-svc",
];
/// A client's own cache must not keep a body out of the record.
const CONDITIONS: [&str; 2] = ["if-none-match", "if-modified-since"];

/// Who chose an address.
#[derive(Clone, Copy)]
pub enum Chooser {
    Step,
    /// The user's configuration names it as a mirror.
    Mirror,
    /// `--add-host`.
    User,
}

/// A client for each [`Chooser`], made when it is first needed.
#[derive(Default)]
pub struct Upstream([OnceLock<Result<Client, String>>; 3]);

/// Resolves no name to a private address, but for those of the host's proxies.
struct Guarded;

const PRIVATE: &str =
    "it is on the host's loopback or link-local. To let steps reach it, pass --add-host NAME=ADDRESS:PORT";

fn is_proxy(name: &str) -> bool {
    let values = ["http_proxy", "https_proxy", "all_proxy"]
        .into_iter()
        .flat_map(|name| [name.into(), name.to_uppercase()]);
    let mut values = values.filter_map(|variable: String| std::env::var(variable).ok());
    values.any(|value| {
        let address = format!("http://{}", value.rsplit("://").next().unwrap_or_default());
        Url::parse(&address).is_ok_and(|url| url.host_str() == Some(name))
    })
}

impl Resolve for Guarded {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<_> =
                found.filter(|found| !guard::is_private(found.ip()) || is_proxy(name.as_str())).collect();
            if allowed.is_empty() { Err(PRIVATE.into()) } else { Ok(Box::new(allowed.into_iter()) as Addrs) }
        })
    }
}

impl Upstream {
    fn client(&self, chooser: Chooser) -> Result<&Client, String> {
        let build = || {
            let builder = Client::builder().redirect(redirect::Policy::none()).no_gzip().no_zstd();
            let builder = builder.connect_timeout(Duration::from_secs(20));
            let builder = match chooser {
                Chooser::Step => builder.dns_resolver(Arc::new(Guarded)),
                Chooser::Mirror => builder,
                Chooser::User => builder.no_proxy(),
            };
            builder.build().map_err(|error| root_cause(&error))
        };
        self.0[chooser as usize].get_or_init(build).as_ref().map_err(String::clone)
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl Recorder<'_> {
    /// `--add-host` wins over a mirror.
    fn mirror_for(&self, url: &Url) -> Option<&Mirror> {
        let is_added = self.settings.hosts.contains_key(url.host_str().unwrap_or_default());
        self.settings.mirrors.find(url).filter(|_| !is_added)
    }

    /// Where a request really goes.
    pub(crate) fn destination(&self, url: &Url) -> Result<(Url, Chooser), String> {
        let host = url.host_str().unwrap_or_default();
        if let Some(address) = self.settings.hosts.get(host) {
            let real = Url::parse(&format!("http://{address}{}", &url[Position::BeforePath..]));
            return Ok((real.map_err(|error| error.to_string())?, Chooser::User));
        }
        match self.settings.archives.real_address(url) {
            Some(real) => Ok((real, Chooser::Mirror)),
            None if guard::names_private(url) || is_proxy(host) => Err(PRIVATE.into()),
            None => Ok((url.clone(), Chooser::Step)),
        }
    }

    /// What the store calls the content at an address.
    pub(crate) fn name_of(&self, kind: &str, url: &Url, variant: &str) -> String {
        let real = match self.mirror_for(url) {
            Some(mirror) => Ok(mirror.root.to_string()),
            None => self.destination(url).map(|(real, _)| real.to_string()),
        };
        format!("{kind}/{}", repro_model::Digest::of(format!("{url} {real:?} {variant}")).hex())
    }

    /// Passes a request on. A body that the client would have unpacked arrives unpacked.
    pub(crate) fn forward(&self, request: &Request, body: Option<reqwest::Body>) -> Outcome<Answer<'_>> {
        let Request { method, url, .. } = request;
        if self.settings.offline {
            let known = if self.tape.is_there() { "the recording" } else { "the store" };
            return Err(Refusal::Unreachable(format!(
                "{method} {url} is not in {known}, and the network is off"
            )));
        }
        if let Some(mirror) = self.mirror_for(url) {
            return self.ask_mirror(mirror, request, body);
        }
        let sent = self.destination(url).and_then(|destination| self.exchange(request, destination, body));
        sent.map_err(|cause| Refusal::Unreachable(format!("cannot reach {url}: {cause}")))
    }

    /// Sends one request to its destination. An error names no address.
    pub(crate) fn exchange(
        &self,
        request: &Request,
        (real, chooser): (Url, Chooser),
        body: Option<reqwest::Body>,
    ) -> Result<Answer<'_>, String> {
        let Request { method, url, .. } = request;
        let mut headers = without_hops(request.headers.clone());
        for name in CONDITIONS.into_iter().chain(["host", "accept-encoding"]) {
            headers.remove(name);
        }
        if let (Chooser::User, Ok(host)) = (chooser, url[Position::BeforeHost..Position::AfterPort].parse()) {
            headers.insert("host", host);
        }
        let unpacks = request.header("accept-encoding").contains("gzip")
            && method == Method::GET
            && request.header("range").is_empty();
        headers
            .insert("accept-encoding", HeaderValue::from_static(if unpacks { "gzip" } else { "identity" }));
        let builder = self.upstream.client(chooser)?.request(method.clone(), real).headers(headers);
        let builder = body.into_iter().fold(builder, reqwest::RequestBuilder::body);
        let sent = self.server.wait(async { builder.send().await }).map_err(|ended| ended.to_string())?;
        let response = sent.map_err(|error| root_cause(&error.without_url()))?;

        let (status, mut headers) = (response.status(), without_hops(response.headers().clone()));
        let mut body: Box<dyn Read> = Box::new(Reader { recorder: self, response, piece: Bytes::new() });
        if unpacks && text(&headers, "content-encoding") == "gzip" && text(&headers, "content-length") != "0"
        {
            headers.remove("content-encoding");
            headers.remove("content-length");
            body = Box::new(flate2::read::MultiGzDecoder::new(body));
        }
        Ok(Answer { headers, ..Answer::new(status, Body::Stream(body)) })
    }

    /// The same, through any redirects. Also returns the address that answered.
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
                let (mut draft, mut buffer) = (self.bodies.draft()?, vec![0; crate::deliver::PIECE]);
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

pub fn redirect_of(answer: &Answer, asked: &Url) -> Option<Url> {
    let location = answer.headers.get("location").filter(|_| answer.status.is_redirection())?;
    let mut target = asked.join(location.to_str().ok()?).ok()?;
    target.set_fragment(None);
    Some(target)
}

fn without_hops(mut headers: HeaderMap) -> HeaderMap {
    for name in HOP_HEADERS {
        headers.remove(name);
    }
    headers
}

struct Reader<'a, 'r> {
    recorder: &'a Recorder<'r>,
    response: reqwest::Response,
    piece: Bytes,
}

impl Read for Reader<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let next = self.recorder.server.wait(self.response.chunk())?;
            match next.map_err(|error| io::Error::other(root_cause(&error)))? {
                Some(piece) => self.piece = piece,
                None => break,
            }
        }
        (&mut self.piece).reader().read(buffer)
    }
}
