//! Takes a sandbox's connections, and turns them into [`Call`]s.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;

use crate::call::Call;
use crate::dns::{NameServer, Resolver};
use crate::{Authority, State, locked};

/// Further connections wait until one closes.
const MAX_CONNECTIONS: usize = 256;
/// On a port other than 80 or 443, a client that is silent for this long is taken to speak another protocol, in
/// which the server speaks first.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);
const TLS_HANDSHAKE: u8 = 0x16;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The sockets of a sandbox's gateway.
pub struct GatewaySockets {
    /// Receives DNS queries.
    pub names: std::net::UdpSocket,
    pub listeners: [std::net::TcpListener; 2],
    /// Returns where a peer meant to connect, if its connection was redirected to a listener.
    pub destination: Arc<dyn Fn(SocketAddr) -> Option<SocketAddr> + Send + Sync>,
    pub neighbours: Box<Resolver>,
    /// Identifies the system of the sandbox's image, which its apt packages are for. `None` is the job's own.
    pub system: Option<String>,
}

/// Keeps a gateway served. Dropping it closes the sockets.
pub struct AttachedGateway(#[expect(dead_code, reason = "held for its tasks")] JoinSet<()>);

pub struct Server {
    runtime: Option<Runtime>,
    shared: Arc<Shared>,
    calls: Mutex<mpsc::UnboundedReceiver<Call>>,
    pub stop: CancellationToken,
}

struct Shared {
    authority: Authority,
    names: NameServer,
    state: Arc<Mutex<State>>,
    calls: mpsc::UnboundedSender<Call>,
    permits: Arc<Semaphore>,
}

impl Server {
    pub fn new(
        authority: Authority,
        address: Ipv4Addr,
        added: Vec<String>,
        state: Arc<Mutex<State>>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let (calls, waiting) = mpsc::unbounded_channel();
        let permits = Semaphore::new(MAX_CONNECTIONS).into();
        let shared = Shared { authority, names: NameServer { address, added }, state, calls, permits }.into();
        Ok(Self { runtime: Some(runtime), shared, calls: waiting.into(), stop: CancellationToken::new() })
    }

    /// Waits for `work` on the calling thread. It is an error if the run ends first.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let done =
            self.runtime.as_ref().and_then(|runtime| runtime.block_on(self.stop.run_until_cancelled(work)));
        done.ok_or_else(|| io::Error::other("the run has ended"))
    }

    pub fn certificate(&self) -> &str {
        &self.shared.authority.certificate
    }

    pub fn next_call(&self) -> Option<Call> {
        self.wait(locked(&self.calls).recv()).ok()?
    }

    pub fn attach(&self, sockets: GatewaySockets) -> io::Result<AttachedGateway> {
        let GatewaySockets { names, listeners, destination, neighbours, system } = sockets;
        let mut tasks = JoinSet::new();
        let _context = self.runtime.as_ref().map(Runtime::enter);
        names.set_nonblocking(true)?;
        let names = UdpSocket::from_std(names)?;
        let shared = self.shared.clone();
        tasks.spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, peer)) = names.recv_from(&mut query).await {
                if let Some(answer) = shared.names.answer(&query[..length], &neighbours) {
                    names.send_to(&answer, peer).await.ok();
                }
            }
        });
        for listener in listeners {
            listener.set_nonblocking(true)?;
            let own = listener.local_addr()?;
            let listener = TcpListener::from_std(listener)?;
            let shared = self.shared.clone();
            let destination = destination.clone();
            let system = system.clone();
            tasks.spawn(async move {
                loop {
                    let Ok((stream, peer)) = listener.accept().await else {
                        // The process may be out of descriptors, and asking again at once would only spin.
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        continue;
                    };
                    let shared = shared.clone();
                    let system = system.clone();
                    let wanted = destination(peer).unwrap_or(own);
                    let permit = shared.permits.clone().acquire_owned().await;
                    tokio::spawn(async move {
                        let _permit = permit;
                        shared.connection(stream, wanted, system).await.ok();
                    });
                }
            });
        }
        Ok(AttachedGateway(tasks))
    }
}

impl Drop for Server {
    /// A name that is still being looked up must not hold the run up.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Shared {
    /// Serves one connection. Its first bytes tell TLS from plain HTTP and from other protocols.
    async fn connection(
        &self,
        stream: TcpStream,
        wanted: SocketAddr,
        system: Option<String>,
    ) -> Result<(), Failure> {
        stream.set_nodelay(true)?;
        let mut start = [0; 4];
        let port = wanted.port();
        let timeout = match port {
            80 | 443 => Duration::MAX,
            // These are the ports of FTP, SSH and SMTP.
            21 | 22 | 25 | 587 => Duration::ZERO,
            _ => GREETING_TIMEOUT,
        };
        match tokio::time::timeout(timeout, stream.peek(&mut start)).await.map(Result::ok) {
            Ok(None | Some(0)) => Ok(()),
            Ok(_) if start[0] == TLS_HANDSHAKE => {
                let hello = LazyConfigAcceptor::new(Default::default(), stream).await?;
                let name =
                    hello.client_hello().server_name().map_or_else(|| wanted.ip().to_string(), String::from);
                self.requests(hello.into_stream(self.authority.server(&name)?).await?, "https", system).await
            }
            Ok(_) if start[0].is_ascii_uppercase() && start != *b"SSH-" => {
                self.requests(stream, "http", system).await
            }
            _ => {
                let protocol =
                    [(21, "ftp"), (22, "ssh"), (9418, "git")].into_iter().find(|(known, _)| *known == port);
                let protocol = protocol.map(|(_, name)| format!(" ({name})")).unwrap_or_default();
                locked(&self.state).notice(format!(
                    "a connection to port {port}{protocol} was refused, because only HTTP and HTTPS can be recorded: \
                     use one of those, or pass --network host"
                ));
                Ok(())
            }
        }
    }

    async fn requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        scheme: &'static str,
        system: Option<String>,
    ) -> Result<(), Failure> {
        let calls = self.calls.clone();
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let (reply, response) = oneshot::channel();
            // A request that names no host gets no reply, which closes its connection.
            if let Ok(call) = Call::new(request, scheme, system.clone(), reply) {
                calls.send(call).ok();
            }
            response
        });
        let mut connection = hyper::server::conn::http1::Builder::new();
        Ok(connection
            .title_case_headers(true)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
            .await?)
    }
}
