//! A step's request, and the answer or refusal that it gets.

use std::io::{self, Read};

use hyper::body::Incoming;
use hyper::header::{AsHeaderName, HOST, HeaderMap, HeaderValue, IntoHeaderName};
use hyper::{Method, Response, StatusCode};
use repro_model::{Digest, INDEX_HEADER, Package};
use tokio::sync::oneshot;
use url::Url;

use crate::Fault;
use crate::bodies::Blob;

pub type Reply = oneshot::Sender<Response<crate::outgoing::Outgoing>>;

/// A request that is waiting for its response.
pub struct Call {
    pub request: Request,
    pub body: Incoming,
    pub reply: Reply,
}

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// See [`crate::GatewaySockets::system`].
    pub system: Option<String>,
}

impl Call {
    pub fn new(
        request: hyper::Request<Incoming>,
        scheme: &str,
        system: Option<String>,
        reply: Reply,
    ) -> Result<Self, url::ParseError> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let url = Url::parse(&format!("{scheme}://{}{path}", text(&parts.headers, HOST)))?;
        Ok(Self {
            request: Request { method: parts.method, url, headers: parts.headers, system },
            body,
            reply,
        })
    }
}

/// Returns a header's value, or an empty string if it is absent.
pub fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        text(&self.headers, name)
    }

    /// Returns the last part of the path, decoded.
    pub fn file_name(&self) -> String {
        file_name(&self.url)
    }

    /// Returns a GET of the whole of `url`, with this request's headers. Credentials go only to the same origin.
    pub fn get(&self, url: Url) -> Self {
        let mut headers = self.headers.clone();
        headers.remove("range");
        headers.remove("if-range");
        if url.origin() != self.url.origin() {
            headers.remove("authorization");
            headers.remove("cookie");
        }
        Self { method: Method::GET, url, headers, system: self.system.clone() }
    }

    /// Sets repro's own user agent, because some servers leave out the times of releases for an old client.
    pub fn with_own_agent(self) -> Self {
        self.with("user-agent", concat!("repro/", env!("CARGO_PKG_VERSION")))
    }

    pub fn with(mut self, name: impl IntoHeaderName, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }
}

pub fn file_name(url: &Url) -> String {
    percent_encoding::percent_decode_str(url.path().rsplit('/').next().unwrap_or_default())
        .decode_utf8_lossy()
        .into()
}

/// A response that has yet to be checked, noted and sent.
pub struct Answer<'a> {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body<'a>,
    pub expected: Option<Expected>,
    /// Runs once the whole body is known to be right, before the client has all of it.
    pub on_complete: Option<Box<dyn FnOnce(Blob) + 'a>>,
    /// The connection ends after the body, as if more were to come.
    pub is_cut: bool,
}

/// The digest that a body must have.
pub struct Expected {
    pub digest: Digest,
    /// Names the pin that demands the digest. Without one, an index gave it.
    pub pin: Option<String>,
}

pub enum Body<'a> {
    /// The whole of a file, of which the client may ask for a range.
    Whole(Blob),
    /// A recorded body, which is sent as it is, whatever range the client asks for.
    Exact(Blob),
    Stream(Box<dyn Read + 'a>),
}

impl<'a> Answer<'a> {
    pub fn new(status: StatusCode, body: Body<'a>) -> Self {
        Self { status, headers: HeaderMap::new(), body, expected: None, on_complete: None, is_cut: false }
    }

    pub fn text(status: StatusCode, text: String) -> Self {
        let length = text.len().to_string();
        let answer = Self::new(status, Body::Stream(Box::new(io::Cursor::new(text))));
        answer.with("content-type", "text/plain").with("content-length", &length)
    }

    pub fn whole(blob: Blob) -> Self {
        Self::new(StatusCode::OK, Body::Whole(blob)).with("content-type", "application/octet-stream")
    }

    /// Marks the answer as an index, which no client may cache, or it would not see pins change.
    pub fn into_index(mut self) -> Self {
        for name in ["etag", "last-modified", "expires", "age"] {
            self.headers.remove(name);
        }
        self.with("cache-control", "no-store").with(INDEX_HEADER, "1")
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        if let Ok(value) = HeaderValue::from_str(value) {
            self.headers.insert(name, value);
        }
        self
    }

    pub fn expecting(self, pin: Option<&Package>) -> Self {
        let pinned = pin.map(|pin| Expected { digest: pin.sha256, pin: Some(pin.name.clone()) });
        Self { expected: pinned.or(self.expected), ..self }
    }

    /// Adds to the work that runs once the whole body is known to be right.
    pub fn on_complete(mut self, more: impl FnOnce(Blob) + 'a) -> Self {
        let earlier = self.on_complete.take();
        self.on_complete = Some(Box::new(move |blob| {
            if let Some(earlier) = earlier {
                earlier(blob);
            }
            more(blob);
        }));
        self
    }
}

/// Says why a request does not get a server's answer.
pub enum Refusal {
    /// The recorder does not allow the request, or does not accept the answer.
    Denied(String),
    /// A real client would have got no response at all.
    Unreachable(String),
    /// The server gave this status to a request that the recorder made itself.
    Status(StatusCode, HeaderMap),
    /// The run cannot go on.
    Fatal(Fault),
}

impl Refusal {
    pub fn undated(index: &Url) -> Self {
        Self::Fatal(Fault::Undated(format!("{index} does not say when its packages were released")))
    }
}

pub type Outcome<T> = Result<T, Refusal>;

impl From<repro_cache::Error> for Refusal {
    fn from(error: repro_cache::Error) -> Self {
        Self::Fatal(Fault::Store(error))
    }
}

/// Treats an I/O error as the store's, where bodies are kept. Map a connection's error to
/// [`Refusal::Unreachable`] instead.
impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        repro_cache::Error::from(error).into()
    }
}
