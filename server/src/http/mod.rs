//! Routes, and what every request goes through: the token's check, the log and the metrics.

mod answers;
mod api;
mod bodies;
mod browsers;
mod caller;
mod listen;
mod lookups;
mod metrics;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use repro_cache::remote::wire::{API, Access, ErrorBody};
use serde_json::json;
use tokio::sync::Semaphore;

use self::answers::Answers;
pub use self::bodies::streamed;
pub use self::browsers::root_from;
use self::browsers::{Message, RefusalPage};
pub use self::caller::Caller;
pub use self::listen::{Tls, serve};
use self::metrics::Metrics;
use crate::oidc::is_id_token;
use crate::{Error, Result, Server, Token};

/// Limits the requests that hold content in memory at one time. The bodies of the others wait in files.
const HEAVY_AT_ONCE: usize = 8;
const STREAMS_AT_ONCE: usize = 8;
const MAX_REFS: usize = 8;
const SECURITY_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

pub type Routes = Router<Arc<Server>>;

/// The state that all requests share.
pub struct Shared {
    heavy: Arc<Semaphore>,
    streams: Arc<Semaphore>,
    answers: Answers,
    metrics: Metrics,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            heavy: Semaphore::new(HEAVY_AT_ONCE).into(),
            streams: Semaphore::new(STREAMS_AT_ONCE).into(),
            answers: Answers::default(),
            metrics: Metrics::new(),
        }
    }
}

fn router(server: &Arc<Server>, pages: Routes, refusal: RefusalPage) -> Router {
    let metrics = async |State(server): State<Arc<Server>>| server.metrics_page();
    pages
        .nest(&format!("/{API}"), api::routes())
        .route("/metrics", get(metrics))
        .fallback(browsers::unknown_route)
        .layer(from_fn_with_state(server.clone(), authenticate))
        // A layer wraps only the routes above it, so this one needs no token.
        .route("/healthz", get(async || "ok\n"))
        .layer(from_fn_with_state(refusal, browsers::show_refusals))
        .layer(from_fn_with_state(server.clone(), observe))
        .with_state(server.clone())
}

/// Returns the token that a request presents.
///
/// A browser gives the token as a password. It would send that along with another site's form too, so a password
/// counts only in a GET.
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
    let secret = secret_of(&request).ok_or_else(|| Error::Unauthorized(NONE.into()))?;
    let token = match server.tokens.check_cached(&secret) {
        Some(known) => known?,
        None if is_id_token(&secret) => blocking(move || server.id_tokens.check(&secret)).await?.into(),
        None => blocking(move || server.tokens.check(&secret)).await?,
    };
    request.extensions_mut().insert(token.clone());
    let mut response = next.run(request).await;
    // `observe` logs the token's id.
    response.extensions_mut().insert(token);
    Ok(response)
}

/// Adds the security headers to a response, and records it in the log and the metrics.
async fn observe(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let start = Instant::now();
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let mut response = next.run(request).await;
    let status = response.status().as_u16();
    let elapsed = start.elapsed();
    let fixed = [
        (header::CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(fixed.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if route != "/healthz" {
        let token = response.extensions().get::<Arc<Token>>().map(|token| &token.id);
        let milliseconds = elapsed.as_micros() as f64 / 1000.0;
        let error = response.extensions().get::<Cause>();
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

/// Carries an error's full message from a response to the log.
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
            Self::NewerFormat(_) | Self::Storage(_) | Self::Issuer(_) | Self::Scratch(_) | Self::Io(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        // The storage's messages may name its addresses, so only the log gets them.
        let error =
            if status.as_u16() == 503 { "it failed, and its log says why".into() } else { self.to_string() };
        let challenge =
            (status.as_u16() == 401).then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"repro\"")]);
        let cause = axum::Extension(Cause(self.to_string()));
        (status, challenge, cause, axum::Extension(Message(error.clone())), Json(ErrorBody { error }))
            .into_response()
    }
}

/// Runs `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}

fn require(token: &Token, access: Access) -> Result<()> {
    let needed = if access == Access::Admin { "admin" } else { "write" };
    if token.scope < access {
        Err(Error::Forbidden(format!("that needs a token with the scope {needed}")))
    } else {
        Ok(())
    }
}

fn check_count(count: usize, limit: usize, what: &str) -> Result<()> {
    if count > limit {
        Err(Error::TooLarge(format!("a request names at most {limit} {what}")))
    } else {
        Ok(())
    }
}
