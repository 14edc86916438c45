//! Routes, and what every request goes through: the token's check, the log and the metrics.

mod api;
mod bodies;
mod listen;
mod metrics;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequestParts, MatchedPath, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use repro_cache::remote::wire::{API, Access, Complaint};
use serde_json::json;
use tokio::sync::Semaphore;

pub use self::bodies::streamed;
pub use self::listen::{Tls, serve};
use self::metrics::Metrics;
use crate::project::Project;
use crate::{Error, Result, Server, Token, pages};

/// How many requests at a time may hold content in memory. The bodies of others wait in files.
const HEAVY_AT_ONCE: usize = 8;
const STREAMS_AT_ONCE: usize = 8;
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

pub type Routes = Router<Arc<Server>>;

pub struct Shared {
    heavy: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    metrics: Metrics,
}

impl Default for Shared {
    fn default() -> Self {
        let [heavy, streams] = [HEAVY_AT_ONCE, STREAMS_AT_ONCE].map(|count| Semaphore::new(count).into());
        Self { heavy, streams, metrics: Metrics::new() }
    }
}

fn router(server: &Arc<Server>) -> Router {
    let unknown = async || Error::NotFound("there is no such route".into());
    let metrics = async |State(server): State<Arc<Server>>| server.metrics_page();
    (pages::routes()
        .nest(&format!("/{API}"), api::routes())
        .route("/metrics", get(metrics))
        .fallback(unknown))
    .layer(from_fn_with_state(server.clone(), authenticate))
    .route("/healthz", get(async || "ok\n"))
    .layer(from_fn_with_state(server.clone(), observe))
    .with_state(server.clone())
}

/// A browser gives the token as a password. It would send that along with another site's form too, so there it
/// counts only for reading.
fn secret_of(request: &Request) -> Option<String> {
    let (scheme, given) = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_lowercase().as_str() {
        "bearer" => Some(given.trim().into()),
        "basic" if request.method() == Method::GET => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(given.trim()).ok()?).ok()?;
            pair.rsplit(':').map(str::trim).find(|part| !part.is_empty()).map(String::from)
        }
        _ => None,
    }
}

async fn authenticate(
    State(server): State<Arc<Server>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    const NONE: &str = "it needs a token: set REPRO_TOKEN, or in a browser give it as the password";
    let secret = secret_of(&request).ok_or(Error::Unauthorized(NONE))?;
    let token = match server.tokens.recall(&secret) {
        Some(known) => known?,
        None => blocking(move || server.tokens.check(&secret)).await?,
    };
    request.extensions_mut().insert(token.clone());
    let mut response = next.run(request).await;
    response.extensions_mut().insert(token);
    Ok(response)
}

async fn observe(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let (start, method, path) = (Instant::now(), request.method().clone(), request.uri().path().to_owned());
    let mut response = next.run(request).await;
    let (status, elapsed) = (response.status().as_u16(), start.elapsed());
    let fixed = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if route != "/healthz" {
        let token = response.extensions().get::<Arc<Token>>().map(|token| &token.id);
        let (milliseconds, error) =
            (elapsed.as_micros() as f64 / 1000.0, response.extensions().get::<Cause>());
        server.log(
            "request",
            json!({
                "method": method.as_str(), "path": path, "status": status, "ms": milliseconds, "token": token,
                "error": error.map(|cause| &cause.0),
            }),
        );
    }
    server.http.metrics.note_request(route, status, elapsed);
    response
}

#[derive(Clone)]
struct Cause(String);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Stalled => StatusCode::REQUEST_TIMEOUT,
            Self::Incomplete => StatusCode::CONFLICT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Full => StatusCode::INSUFFICIENT_STORAGE,
            Self::NewerFormat(_) | Self::Storage(_) | Self::Scratch(_) | Self::Io(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        // The storage's own words may name its addresses.
        let error =
            if status.as_u16() == 503 { "it failed, and its log says why".into() } else { self.to_string() };
        let challenge =
            (status.as_u16() == 401).then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"repro\"")]);
        (status, challenge, axum::Extension(Cause(self.to_string())), Json(Complaint { error }))
            .into_response()
    }
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}

/// A request to a project that its token covers.
pub struct Caller {
    pub server: Arc<Server>,
    pub token: Arc<Token>,
    pub project: Arc<Project>,
}

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let token =
            parts.extensions.get::<Arc<Token>>().cloned().ok_or(Error::Unauthorized("it needs a token"))?;
        let Path(path) = Path::<HashMap<String, String>>::from_request_parts(parts, server)
            .await
            .map_err(Error::invalid)?;
        let is_key = |key: &&String| {
            key.len() == 32 && key.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let key = path
            .get("key")
            .filter(is_key)
            .ok_or_else(|| Error::NotFound("there is no such project".into()))?;
        if !token.covers(key) {
            return Err(Error::Forbidden("the token is for another project".into()));
        }
        Ok(Self { server: server.clone(), project: server.project(key)?, token })
    }
}

fn require(token: &Token, access: Access) -> Result<()> {
    let needed = if access == Access::Admin { "admin" } else { "write" };
    if token.scope < access {
        Err(Error::Forbidden(format!("that needs a token with the scope {needed}")))
    } else {
        Ok(())
    }
}

impl Caller {
    /// For work that holds content in memory.
    pub async fn heavy<T: Send + 'static>(
        self,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.server.http.heavy.clone().acquire_owned().await;
        blocking(move || (work(self), turn).0).await
    }
}
