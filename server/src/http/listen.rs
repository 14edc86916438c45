//! Takes connections, with or without TLS, until it is told to stop.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::either::Either as Stream;

use super::Routes;
use super::bodies::PIECE;
use super::browsers::RefusalPage;
use crate::{Error, Result, Server};

/// Limits a TLS handshake, the wait for a request's headers, and so the life of an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// Limits the wait for the requests that are under way when the server is told to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Tls(TlsAcceptor);

impl Tls {
    pub(crate) fn read([chain, key]: &[PathBuf; 2]) -> Result<Self> {
        let about = |path: &PathBuf, cause: &dyn std::fmt::Display| {
            Error::invalid(format!("{}: {cause}", path.display()))
        };
        let certificates = CertificateDer::pem_file_iter(chain)
            .and_then(Iterator::collect)
            .map_err(|cause| about(chain, &cause))?;
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| about(key, &cause))?;
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().map_err(Error::invalid)?;
        let config = builder.with_no_client_auth().with_single_cert(certificates, secret);
        Ok(Self(Arc::new(config.map_err(|cause| about(chain, &cause))?).into()))
    }
}

/// Serves the API and `pages`, until SIGINT or SIGTERM.
pub fn serve(
    server: &Arc<Server>,
    listener: std::net::TcpListener,
    pages: Routes,
    refusal: RefusalPage,
) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(128).enable_all().build()?;
    let served = runtime.block_on(accept(server, listener, super::router(server, pages, refusal)));
    runtime.shutdown_background();
    served
}

async fn accept(server: &Arc<Server>, listener: std::net::TcpListener, router: axum::Router) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let connections = GracefulShutdown::new();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let scheme = if server.tls.is_some() { "https" } else { "http" };
    server.log("listening", serde_json::json!({"address": format!("{scheme}://{}", listener.local_addr()?)}));
    let interrupted = pin!(interrupt.recv());
    let terminated = pin!(terminate.recv());
    let mut stop = select(interrupted, terminated);
    while let Either::Right((accepted, _)) = select(&mut stop, pin!(listener.accept())).await {
        let Ok((stream, _)) = accepted else {
            // The process may be out of descriptors, and asking again at once would only spin.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let tls = server.tls.as_ref().map(|tls| tls.0.clone());
        let watcher = connections.watcher();
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true).ok()?;
            let stream = match tls {
                Some(tls) => Stream::Left(timeout(HEADER_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?),
                None => Stream::Right(stream),
            };
            let mut http = hyper::server::conn::http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(PIECE);
            watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await.ok()
        });
    }
    drop(listener);
    server.log("stopping", serde_json::json!({}));
    timeout(SHUTDOWN_TIMEOUT, connections.shutdown()).await.ok();
    Ok(())
}
