//! Published ports. They listen in the job's own network, and never on the host.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use repro_sandbox::{SandboxHandle, SocketKind};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::fault::{Fault, Outcome};

/// Docker assigns ports from here upwards.
const FIRST_ASSIGNED: u16 = 32768;
/// The gateway has these on one address of its own.
const SHARED: [u16; 2] = [80, 443];
const MAX_CONNECTIONS: usize = 4096;
const MAX_DATAGRAM_BYTES: usize = 1 << 16;

/// A port of a container, such as `5432/tcp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port {
    pub number: u16,
    pub is_udp: bool,
}

impl Port {
    pub fn parse(text: &str) -> Outcome<Self> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let number = number.parse().ok().filter(|_| ["tcp", "udp"].contains(&protocol));
        let number = number.ok_or_else(|| Fault::invalid(format!("invalid port specification: {text:?}")))?;
        Ok(Self { number, is_udp: protocol == "udp" })
    }

    pub fn protocol(self) -> &'static str {
        if self.is_udp { "udp" } else { "tcp" }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}/{}", self.number, self.protocol())
    }
}

/// A request to publish a port.
#[derive(Debug, Clone)]
pub struct Binding {
    pub port: Port,
    /// `None` means every address.
    pub address: Option<IpAddr>,
    /// The first of these that is free is taken.
    pub numbers: std::ops::RangeInclusive<u16>,
}

impl Binding {
    pub fn parse(port: Port, address: &str, numbers: &str) -> Outcome<Self> {
        let invalid = || Fault::invalid(format!("invalid port specification: \"{address}:{numbers}\""));
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        Ok(Self {
            port,
            address: (!address.is_empty()).then(|| address.parse()).transpose().map_err(|_| invalid())?,
            numbers: match numbers {
                "" | "0" => FIRST_ASSIGNED..=u16::MAX,
                _ => first.parse().map_err(|_| invalid())?..=last.parse().map_err(|_| invalid())?,
            },
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Published {
    pub port: Port,
    pub address: SocketAddr,
}

/// Passes on what reaches one container's published ports.
pub struct Proxy {
    pub published: Vec<Published>,
    tasks: JoinSet<()>,
    runtime: Handle,
    container: Arc<SandboxHandle>,
    address: Ipv4Addr,
}

/// Where a listener's clients are passed on to.
#[derive(Clone)]
struct Backend {
    container: Arc<SandboxHandle>,
    address: SocketAddr,
}

impl Proxy {
    /// `address` is the container's own.
    pub fn new(runtime: Handle, container: Arc<SandboxHandle>, address: Ipv4Addr) -> Self {
        Self { published: Vec::new(), tasks: JoinSet::new(), runtime, container, address }
    }

    /// Listens in `machine`. Without one the port only gets its number. `taken` has the ports of other containers.
    pub fn publish(
        &mut self,
        binding: &Binding,
        machine: Option<&SandboxHandle>,
        taken: &[Published],
    ) -> Outcome {
        let Binding { port, address, numbers } = binding.clone();
        let first = address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        for number in numbers.clone() {
            let wanted = SocketAddr::new(first, number);
            let collides = |other: &Published| {
                let addresses = [other.address.ip(), first];
                let overlaps = addresses[0] == first || addresses.iter().any(IpAddr::is_unspecified);
                (other.address.port(), other.port.is_udp, other.address.is_ipv6())
                    == (number, port.is_udp, first.is_ipv6())
                    && overlaps
            };
            if taken.iter().chain(&self.published).any(collides) {
                continue;
            }
            match self.listen(machine, Published { port, address: wanted }) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
                listened => listened
                    .map_err(|cause| Fault::failed(format!("failed to bind host port {wanted}: {cause}")))?,
            }
            if address.is_none() {
                // The kernel may have no IPv6.
                self.listen(machine, Published { port, address: (Ipv6Addr::UNSPECIFIED, number).into() })
                    .ok();
            }
            return Ok(());
        }
        Err(Fault::failed(format!("Bind for {first}:{} failed: port is already allocated", numbers.start())))
    }

    fn listen(
        &mut self,
        machine: Option<&SandboxHandle>,
        published @ Published { port, address }: Published,
    ) -> io::Result<()> {
        if let Some(machine) = machine {
            let is_ipv6 = address.is_ipv6();
            let socket = machine.socket(if port.is_udp {
                SocketKind::Udp { is_ipv6 }
            } else {
                SocketKind::Tcp { is_ipv6 }
            })?;
            if is_ipv6 {
                sockopt::set_ipv6_v6only(&socket, true)?;
            }
            sockopt::set_socket_reuseaddr(&socket, !port.is_udp)?;
            sockopt::set_socket_reuseport(&socket, !port.is_udp && SHARED.contains(&address.port()))?;
            rustix::io::ioctl_fionbio(&socket, true)?;
            rustix::net::bind(&socket, &address)?;
            let backend =
                Backend { container: self.container.clone(), address: (self.address, port.number).into() };
            let _context = self.runtime.enter();
            if port.is_udp {
                self.tasks.spawn(backend.pass_datagrams(UdpSocket::from_std(socket.into())?.into()));
            } else {
                rustix::net::listen(&socket, 4096)?;
                self.tasks.spawn(backend.pass_connections(TcpListener::from_std(socket.into())?));
            }
        }
        self.published.push(published);
        Ok(())
    }
}

impl Drop for Proxy {
    /// The ports are free when this returns.
    fn drop(&mut self) {
        self.runtime.block_on(self.tasks.shutdown());
    }
}

impl Backend {
    /// Returns a socket of the container's network.
    async fn socket(&self, kind: SocketKind) -> io::Result<OwnedFd> {
        let container = self.container.clone();
        let socket = tokio::task::spawn_blocking(move || container.socket(kind)).await??;
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(socket)
    }

    /// As with Docker's own proxy, a connection is accepted and then closed if nothing listens in the container.
    async fn pass_connections(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            let Ok((mut client, _)) = listener.accept().await else {
                // The process may be out of descriptors, and asking again at once would only spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let backend = self.clone();
            connections.spawn(async move {
                let socket = backend.socket(SocketKind::Tcp { is_ipv6: false }).await?;
                let mut server = TcpSocket::from_std_stream(socket.into()).connect(backend.address).await?;
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 64 << 10, 64 << 10).await
            });
        }
    }

    async fn pass_datagrams(self, listener: Arc<UdpSocket>) {
        let mut servers: HashMap<SocketAddr, Arc<UdpSocket>> = HashMap::new();
        let mut answers = JoinSet::new();
        let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
        while let Ok((length, client)) = listener.recv_from(&mut buffer).await {
            // Nothing says when a client is done, so all start afresh once there are too many.
            if servers.len() == 256 {
                servers.clear();
                answers.shutdown().await;
            }
            if !servers.contains_key(&client)
                && let Ok(server) = self.connect_udp().await
            {
                servers.insert(client, server.clone());
                let listener = listener.clone();
                answers.spawn(async move {
                    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
                    loop {
                        if let Ok(length) = server.recv(&mut buffer).await {
                            listener.send_to(&buffer[..length], client).await.ok();
                        }
                    }
                });
            }
            if let Some(server) = servers.get(&client) {
                server.send(&buffer[..length]).await.ok();
            }
        }
    }

    async fn connect_udp(&self) -> io::Result<Arc<UdpSocket>> {
        let server = UdpSocket::from_std(self.socket(SocketKind::Udp { is_ipv6: false }).await?.into())?;
        server.connect(self.address).await?;
        Ok(server.into())
    }
}
