//! What a browser gets that a program does not: refusals as pages, and forgiveness for a trailing slash.

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use crate::Error;

/// Renders a refusal from its status, its message, and the address that was asked for.
pub type RefusalPage = fn(StatusCode, &str, &Uri) -> String;

/// Carries the message that a client may see from a response to [`show_refusals`].
#[derive(Clone)]
pub struct Message(pub String);

/// Returns the relative address of the server's root, as seen from a page. All links are relative, so that they work
/// behind a proxy that serves the pages below any path.
pub fn root_from(uri: &Uri) -> String {
    match uri.path().matches('/').count() {
        0 | 1 => "./".into(),
        slashes => "../".repeat(slashes - 1),
    }
}

/// Answers a request that matches no route.
pub async fn unknown_route(method: Method, uri: Uri) -> Response {
    let path = uri.path().trim_matches('/');
    if method == Method::GET && uri.path().ends_with('/') && !path.is_empty() {
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        return Redirect::permanent(&format!("{}{path}{query}", root_from(&uri))).into_response();
    }
    Error::NotFound("there is no such route".into()).into_response()
}

pub async fn show_refusals(State(page): State<RefusalPage>, request: Request, next: Next) -> Response {
    let accepted = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let is_browser = accepted.is_some_and(|types| types.contains("text/html"));
    let uri = request.uri().clone();
    let response = next.run(request).await;
    if !is_browser || response.status().as_u16() < 400 {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let message = match parts.extensions.get::<Message>() {
        Some(Message(message)) => message.clone(),
        // The framework refuses a malformed path or query by itself, in a line of plain text.
        None => String::from_utf8_lossy(&axum::body::to_bytes(body, 4096).await.unwrap_or_default()).into(),
    };
    parts.headers.remove(header::CONTENT_LENGTH);
    parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
    let body = Body::from(page(parts.status, &message, &uri));
    Response::from_parts(parts, body)
}
