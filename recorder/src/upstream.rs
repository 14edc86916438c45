//! Requests to real servers, through the host's proxy and under the host's trust.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::Method;
use hyper::body::{Buf, Bytes};
use hyper::header::{HeaderMap, HeaderValue};
use repro_net::{Patience, Setback, apt_proxy};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, redirect};
use url::{Position, Url};

use crate::call::{Answer, Body, Request, text};
use crate::{Recorder, guard};

pub const MAX_REDIRECTS: usize = 20;
/// These headers concern one connection only, so they are not passed on.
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
/// These headers are not passed on, so that a client's own cache cannot keep a body out of the record.
const CONDITIONS: [&str; 2] = ["if-none-match", "if-modified-since"];

/// Says who chose an address, which decides how far it is trusted.
#[derive(Clone, Copy, PartialEq)]
pub enum Chooser {
    /// A step asked for it, so it must not be private.
    Step,
    /// The user's configuration names it as a mirror.
    Mirror,
    /// It is one of apt's archives, which must not fall silent.
    Archive,
    /// It is one of apt's archives, for which the host's apt names a proxy.
    AptProxy,
    /// The user named it with `--add-host`.
    User,
}

/// The address that a request really goes to.
pub struct Destination {
    pub url: Url,
    pub chooser: Chooser,
}

/// Why a request got no answer. It names no address.
pub struct Unanswered {
    pub cause: String,
    pub setback: Option<Setback>,
}

impl From<String> for Unanswered {
    fn from(cause: String) -> Self {
        Self { cause, setback: None }
    }
}

/// Holds a client for each [`Chooser`], which is made when it is first needed.
#[derive(Default)]
pub struct Upstream([OnceLock<Result<Client, String>>; 5]);

/// Resolves names only to public addresses, except the names of the host's proxies.
struct PublicResolver;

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

impl Resolve for PublicResolver {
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
    fn client(&self, chooser: Chooser, limits_silence: bool) -> Result<&Client, String> {
        let build = || {
            let builder = Client::builder().redirect(redirect::Policy::none()).no_gzip().no_zstd();
            let builder = builder.connect_timeout(Duration::from_secs(20));
            let builder = match limits_silence || [Chooser::Archive, Chooser::AptProxy].contains(&chooser) {
                true => builder.read_timeout(Patience::usual().silence()),
                false => builder,
            };
            let builder = match chooser {
                Chooser::Step => builder.dns_resolver(Arc::new(PublicResolver)),
                Chooser::Mirror | Chooser::Archive => builder,
                Chooser::AptProxy => builder.proxy(apt_proxy::proxy()),
                Chooser::User => builder.no_proxy(),
            };
            builder.build().map_err(|error| repro_model::root_cause(&error))
        };
        self.0[chooser as usize].get_or_init(build).as_ref().map_err(String::clone)
    }
}

impl Recorder<'_> {
    /// Works out where a request really goes, and refuses a private address that only a step chose.
    pub(crate) fn destination(&self, url: &Url) -> Result<Destination, String> {
        let host = url.host_str().unwrap_or_default();
        if let Some(address) = self.settings.hosts.get(host) {
            let real = Url::parse(&format!("http://{address}{}", &url[Position::BeforePath..]));
            return Ok(Destination { url: real.map_err(|error| error.to_string())?, chooser: Chooser::User });
        }
        match self.settings.archives.real_addresses(url).into_iter().next() {
            Some(real) => Ok(Destination { url: real, chooser: Chooser::Archive }),
            None if guard::names_private(url) || is_proxy(host) => Err(PRIVATE.into()),
            None => Ok(Destination { url: url.clone(), chooser: Chooser::Step }),
        }
    }

    /// Sends one request to its destination.
    pub(crate) fn exchange(
        &self,
        request: &Request,
        Destination { url: real, chooser }: Destination,
        body: Option<reqwest::Body>,
    ) -> Result<Answer<'_>, Unanswered> {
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
        let mut builder = self
            .upstream
            .client(chooser, self.settings.limits_silence)?
            .request(method.clone(), real)
            .headers(headers);
        if let Some(body) = body {
            builder = builder.body(body);
        }
        // No address is logged here, since that of a mirror may hold a token.
        tracing::debug!("waiting for the server");
        // `send` starts timers, so it must be called inside the runtime.
        let sent = self.server.wait(async { builder.send().await }).map_err(|ended| ended.to_string())?;
        let response = sent.map_err(|error| Unanswered {
            setback: Setback::of_error(&error),
            cause: repro_model::root_cause(&error.without_url()),
        })?;

        let status = response.status();
        let mut headers = without_hops(response.headers().clone());
        let mut body: Box<dyn Read> = Box::new(Reader { recorder: self, response, piece: Bytes::new() });
        if unpacks && text(&headers, "content-encoding") == "gzip" && text(&headers, "content-length") != "0"
        {
            headers.remove("content-encoding");
            headers.remove("content-length");
            body = Box::new(flate2::read::MultiGzDecoder::new(body));
        }
        Ok(Answer { headers, ..Answer::new(status, Body::Stream(body)) })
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

/// Reads a response's body on a thread that may block.
struct Reader<'a, 'r> {
    recorder: &'a Recorder<'r>,
    response: reqwest::Response,
    piece: Bytes,
}

impl Read for Reader<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let next = self.recorder.server.wait(self.response.chunk())?;
            match next.map_err(|error| io::Error::other(repro_model::root_cause(&error)))? {
                Some(piece) => self.piece = piece,
                None => break,
            }
        }
        (&mut self.piece).reader().read(buffer)
    }
}
