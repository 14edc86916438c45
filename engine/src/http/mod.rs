//! Turns the connections to a socket into calls, each of which is answered on a thread that may block.

mod call;
mod sink;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

pub use self::call::Call;
pub use self::sink::Sink;
use crate::fault::{Fault, Outcome};

pub const API_VERSION: &str = "1.48";
/// Further connections wait until one closes.
const MAX_CONNECTIONS: usize = 256;

type Answerer = Arc<dyn Fn(Call) -> Outcome<Answer> + Send + Sync>;
type Writer = Box<dyn FnOnce(&mut Sink) -> io::Result<()>>;
type Outgoing = Either<Full<Bytes>, http_body_util::combinators::UnsyncBoxBody<Bytes, io::Error>>;

pub struct Answer {
    status: StatusCode,
    headers: Vec<(&'static str, String)>,
    body: Body,
}

enum Body {
    Whole(Vec<u8>),
    /// Writes the body once the head is on its way. If `may_take_over` is set and the client has asked for that, it
    /// gets the bare connection.
    Stream {
        write: Writer,
        may_take_over: bool,
    },
}

impl Answer {
    pub fn empty(status: StatusCode) -> Self {
        Self { status, headers: Vec::new(), body: Body::Whole(Vec::new()) }
    }

    pub fn done() -> Self {
        Self::empty(StatusCode::NO_CONTENT)
    }

    pub fn whole(kind: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self { body: Body::Whole(bytes.into()), ..Self::empty(StatusCode::OK) }.with("content-type", kind)
    }

    pub fn json(value: serde_json::Value) -> Self {
        Self::whole("application/json", format!("{value}\n"))
    }

    pub fn created(value: serde_json::Value) -> Self {
        Self { status: StatusCode::CREATED, ..Self::json(value) }
    }

    pub fn stream(kind: &str, write: impl FnOnce(&mut Sink) -> io::Result<()> + 'static) -> Self {
        let body = Body::Stream { write: Box::new(write), may_take_over: false };
        Self { body, ..Self::empty(StatusCode::OK) }.with("content-type", kind)
    }

    /// A stream that may also carry the client's input.
    pub fn duplex(kind: &str, write: impl FnOnce(&mut Sink) -> io::Result<()> + 'static) -> Self {
        let body = Body::Stream { write: Box::new(write), may_take_over: true };
        Self { body, ..Self::empty(StatusCode::OK) }.with("content-type", kind)
    }

    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

impl From<Fault> for Answer {
    fn from(Fault { status, message }: Fault) -> Self {
        Self { status, ..Self::json(serde_json::json!({"message": message})) }
    }
}

/// Accepts connections until the result is dropped.
pub fn serve(
    runtime: &Handle,
    socket: std::os::unix::net::UnixListener,
    answerer: Answerer,
) -> io::Result<JoinSet<()>> {
    let _context = runtime.enter();
    let socket = tokio::net::UnixListener::from_std(socket)?;
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = socket.accept().await else {
                // The process may be out of descriptors, and asking again at once would only spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let answerer = answerer.clone();
            // A thread that has taken the connection over keeps its permit.
            let permit = Arc::new(permit);
            let service = service_fn(move |request| {
                let (reply, response) = oneshot::channel();
                let held = (answerer.clone(), permit.clone(), Handle::current());
                // If no thread can start, the client sees its connection closed.
                std::thread::Builder::new()
                    .spawn(move || {
                        let (answerer, _permit, runtime) = held;
                        respond(request, &answerer, &runtime, reply);
                    })
                    .ok();
                response
            });
            let mut builder = hyper::server::conn::http1::Builder::new();
            tokio::spawn(
                builder
                    .title_case_headers(true)
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades(),
            );
        }
    });
    Ok(tasks)
}

fn respond(
    mut request: Request<Incoming>,
    answerer: &Answerer,
    runtime: &Handle,
    reply: oneshot::Sender<Response<Outgoing>>,
) {
    let upgrade = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let Answer { status, headers, body } =
        answerer(Call::new(request, runtime.clone())).unwrap_or_else(Answer::from);
    let head = |status, body: Outgoing| {
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let usual = [("api-version", API_VERSION.into()), ("ostype", "linux".into())];
        for (name, value) in usual.into_iter().chain(headers) {
            response.headers_mut().extend(
                HeaderValue::try_from(value)
                    .map(|value| (hyper::header::HeaderName::from_static(name), value)),
            );
        }
        response
    };
    match (body, upgrade) {
        (Body::Whole(bytes), _) => _ = reply.send(head(status, Either::Left(bytes.into()))),
        (Body::Stream { write, may_take_over: true }, Some(upgrade)) => {
            let mut response = head(StatusCode::SWITCHING_PROTOCOLS, Either::Left(Full::default()));
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
            response.headers_mut().insert(UPGRADE, HeaderValue::from_static("tcp"));
            reply.send(response).ok();
            // The work is done even if the client has gone.
            let mut sink = take_over(upgrade, runtime).unwrap_or_else(Sink::closed);
            write(&mut sink).ok();
        }
        (Body::Stream { write, .. }, _) => {
            let (sender, mut frames) = mpsc::channel::<io::Result<Frame<Bytes>>>(4);
            let frames = futures_util::stream::poll_fn(move |context| frames.poll_recv(context));
            reply.send(head(status, Either::Right(StreamBody::new(frames).boxed_unsync()))).ok();
            if let Err(error) = write(&mut Sink::Body(sender.clone())) {
                // This cuts the body short, so that the client cannot take it for whole.
                sender.blocking_send(Err(error)).ok();
            }
        }
    }
}

fn take_over(upgrade: OnUpgrade, runtime: &Handle) -> Option<Sink> {
    let parts = runtime.block_on(upgrade).ok()?.downcast::<TokioIo<tokio::net::UnixStream>>().ok()?;
    let socket: UnixStream = parts.io.into_inner().into_std().ok()?;
    socket.set_nonblocking(false).ok()?;
    // docker-py loses whatever arrives together with the head.
    let start = Instant::now();
    while repro_sandbox::unread_bytes(socket.as_fd()).ok()? > 0 && start.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Some(Sink::Connection { socket, first_input: parts.read_buf })
}
