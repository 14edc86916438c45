//! A step's request, and what may become of it.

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
}

impl Call {
    pub fn new(
        request: hyper::Request<Incoming>,
        scheme: &str,
        reply: Reply,
    ) -> Result<Self, url::ParseError> {
        let (parts, body) = request.into_parts();
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let url = Url::parse(&format!("{scheme}://{}{path}", text(&parts.headers, HOST)))?;
        Ok(Self { request: Request { method: parts.method, url, headers: parts.headers }, body, reply })
    }
}

/// Empty if it is absent.
pub fn text(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        text(&self.headers, name)
    }

    /// The last part of the path, decoded.
    pub fn file_name(&self) -> String {
        file_name(&self.url)
    }

    /// A plain GET of another address. Credentials go only to the same host.
    pub fn get(&self, url: Url) -> Self {
        let mut headers = self.headers.clone();
        for name in ["range", "if-range"] {
            headers.remove(name);
        }
        for name in ["authorization", "cookie"].into_iter().filter(|_| url.origin() != self.url.origin()) {
            headers.remove(name);
        }
        Self { method: Method::GET, url, headers }
    }

    /// Some servers answer an old client without the times of releases.
    pub fn in_own_name(self) -> Self {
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

pub struct Answer<'a> {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body<'a>,
    /// What the body must be, and the name of the pin that says so, if one does.
    pub expected: Option<(Digest, Option<String>)>,
    /// Runs once the whole body is known to be right, before the client has all of it.
    pub then: Option<Box<dyn FnOnce(Blob) + 'a>>,
    /// The connection ends after the body, as if more were to come.
    pub is_cut: bool,
}

pub enum Body<'a> {
    /// The whole of a file, of which the client may ask for a range.
    Whole(Blob),
    /// To be sent as it is.
    Exact(Blob),
    Stream(Box<dyn Read + 'a>),
}

impl<'a> Answer<'a> {
    pub fn new(status: StatusCode, body: Body<'a>) -> Self {
        Self { status, headers: HeaderMap::new(), body, expected: None, then: None, is_cut: false }
    }

    pub fn text(status: StatusCode, text: String) -> Self {
        let length = text.len().to_string();
        let answer = Self::new(status, Body::Stream(Box::new(io::Cursor::new(text))));
        answer.with("content-type", "text/plain").with("content-length", &length)
    }

    pub fn whole(blob: Blob) -> Self {
        Self::new(StatusCode::OK, Body::Whole(blob)).with("content-type", "application/octet-stream")
    }

    /// No client may rely on an index that it kept, or it would not see pins change.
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
        Self { expected: pin.map(|pin| (pin.sha256, Some(pin.name.clone()))).or(self.expected), ..self }
    }

    /// Adds to what runs once the body is known.
    pub fn and_then(mut self, more: impl FnOnce(Blob) + 'a) -> Self {
        let earlier = self.then.take();
        self.then = Some(Box::new(move |blob| {
            earlier.into_iter().for_each(|earlier| earlier(blob));
            more(blob);
        }));
        self
    }
}

/// Why a request gets no answer of a server's.
pub enum Refusal {
    Denied(String),
    /// A real client would have got no response at all.
    Unreachable(String),
    /// The server answered a request of the recorder's own like this.
    Status(StatusCode, HeaderMap),
    Fatal(Fault),
}

impl Refusal {
    pub fn undated(index: &Url) -> Self {
        Self::Fatal(Fault::Undated(index.to_string()))
    }
}

pub type Outcome<T> = Result<T, Refusal>;

impl From<repro_cache::Error> for Refusal {
    fn from(error: repro_cache::Error) -> Self {
        Self::Fatal(Fault::Store(error))
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        repro_cache::Error::from(error).into()
    }
}
