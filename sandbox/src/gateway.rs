//! The one way out of a sandbox's own network: sockets that are made inside, and served from outside.
//!
//! They listen on ports 53, 80 and 443 of one address. Listening on more would take those ports from the
//! sandbox's own servers. So the host sees each `connect`, and redirects one that is meant for anywhere else to
//! port 80. Where the kernel does not allow that, only the three ports work. The redirection is no security
//! boundary: the sandbox has no other route either way.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ipnet::Ipv4Net;
use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// The gateway's address. It is in the range that is reserved for benchmarks, so no real server has it.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The address of the sandbox's network card.
pub const SANDBOX_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const DNS_PORT: u16 = 53;
const PORTS: [u16; 2] = [80, 443];
pub(crate) const SSH_PORT: u16 = 22;

/// The sockets that the host serves for a sandbox.
pub struct Gateway {
    /// Receives DNS queries.
    pub names: UdpSocket,
    pub listeners: [TcpListener; 2],
    pub destinations: Destinations,
}

/// Knows where the connections of one network namespace are meant to go.
#[derive(Clone, Default)]
pub struct Destinations {
    /// Maps the source port of each redirected connection to its original destination.
    redirected: Arc<Mutex<HashMap<u16, SocketAddr>>>,
    neighbours: Arc<Mutex<Neighbours>>,
}

/// The containers that a sandbox reaches without its gateway.
#[derive(Clone, Default)]
pub struct Neighbours {
    pub subnets: Vec<Ipv4Net>,
    /// The names are in lower case.
    pub names: HashMap<String, Vec<Ipv4Addr>>,
    /// The sandbox reaches nothing else.
    pub is_isolated: bool,
}

impl Destinations {
    fn neighbours(&self) -> MutexGuard<'_, Neighbours> {
        self.neighbours.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_neighbours(&self, neighbours: Neighbours) {
        *self.neighbours() = neighbours;
    }

    /// Returns the addresses of a name, unless that is for the gateway to resolve.
    pub fn resolve(&self, name: &str) -> Option<Vec<Ipv4Addr>> {
        let neighbours = self.neighbours();
        neighbours.names.get(name).cloned().or(neighbours.is_isolated.then(Vec::new))
    }

    fn is_direct(&self, wanted: SocketAddr) -> bool {
        let Neighbours { subnets, is_isolated, .. } = &*self.neighbours();
        *is_isolated
            || matches!(wanted.ip().to_canonical(), IpAddr::V4(address) if subnets.iter().any(|subnet| subnet.contains(&address)))
    }

    /// Removes and returns the original destination of the connection from `peer`, if it was redirected.
    pub fn take(&self, peer: SocketAddr) -> Option<SocketAddr> {
        self.redirected.lock().unwrap_or_else(PoisonError::into_inner).remove(&peer.port())
    }

    /// Connects a thread's socket to the gateway, in place of the thread's own `connect`, and returns the result.
    /// Returns `None` if the original call should go ahead.
    pub(crate) fn redirect(
        &self,
        thread: u32,
        [descriptor, pointer, length, ..]: [u64; 6],
    ) -> Option<rustix::io::Result<()>> {
        let wanted = read_address(thread, pointer, length)
            .filter(|wanted| must_redirect(*wanted) && !self.is_direct(*wanted))?;
        let socket = socket_of(thread, descriptor, SocketType::STREAM)?;
        let gateway: IpAddr = if wanted.is_ipv6() { GATEWAY.to_ipv6_mapped().into() } else { GATEWAY.into() };
        // Lock before connecting, so that whoever accepts the connection waits for its destination.
        let mut known = self.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let result = rustix::net::connect(&socket, &SocketAddr::new(gateway, PORTS[0]));
        let own = rustix::net::getsockname(&socket).ok().and_then(|own| SocketAddr::try_from(own).ok());
        if let Some(own) = own {
            known.insert(own.port(), SocketAddr::new(wanted.ip().to_canonical(), wanted.port()));
        }
        Some(result)
    }
}

/// Lets a server that is about to bind every address share port 53, 80 or 443 with the gateway, which keeps what is sent
/// to its own address. A second such web server is still refused.
pub(crate) fn share_port(thread: u32, [descriptor, pointer, length, ..]: [u64; 6]) -> Option<()> {
    let wanted = read_address(thread, pointer, length).filter(|wanted| wanted.ip().is_unspecified())?;
    if wanted.port() == DNS_PORT {
        return sockopt::set_socket_reuseaddr(socket_of(thread, descriptor, SocketType::DGRAM)?, true).ok();
    }
    PORTS.contains(&wanted.port()).then_some(())?;
    let table = if wanted.is_ipv6() { "tcp6" } else { "tcp" };
    let sockets = std::fs::read_to_string(format!("/proc/{thread}/net/{table}")).ok()?;
    if sockets.contains(&format!("00000000:{:04X} 00000000", wanted.port())) {
        return None;
    }
    sockopt::set_socket_reuseport(socket_of(thread, descriptor, SocketType::STREAM)?, true).ok()
}

pub(crate) fn read_address(thread: u32, pointer: u64, length: u64) -> Option<SocketAddr> {
    let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
    let remote = RemoteIoVec { base: pointer as usize, len: bytes.len().min(length as u32 as usize) };
    let caller = nix::unistd::Pid::from_raw(thread.cast_signed());
    process_vm_readv(caller, &mut [IoSliceMut::new(&mut bytes)], &[remote]).ok()?;
    parse_address(&bytes)
}

/// Returns a copy of a thread's descriptor, if that is a socket of this kind.
fn socket_of(thread: u32, descriptor: u64, kind: SocketType) -> Option<OwnedFd> {
    // `pidfd_open` takes a process, and the notification names only a thread.
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
    let process = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
    let socket = pidfd_getfd(process, descriptor as i32, PidfdGetfdFlags::empty()).ok()?;
    (sockopt::socket_type(&socket) == Ok(kind)).then_some(socket)
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn parse_address(bytes: &[u8; 28]) -> Option<SocketAddr> {
    let address: IpAddr = match u16::from_ne_bytes([bytes[0], bytes[1]]).into() {
        libc::AF_INET => Ipv4Addr::from(<[u8; 4]>::try_from(&bytes[4..8]).ok()?).into(),
        libc::AF_INET6 => Ipv6Addr::from(<[u8; 16]>::try_from(&bytes[8..24]).ok()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([bytes[2], bytes[3]])))
}

fn must_redirect(wanted: SocketAddr) -> bool {
    let address = wanted.ip().to_canonical();
    let is_served = address == GATEWAY && PORTS.contains(&wanted.port());
    !(address.is_loopback() || address.is_unspecified() || address == SANDBOX_ADDRESS || is_served)
}

/// Creates the gateway's sockets. The init calls this inside the sandbox, and passes the result to the host.
pub(crate) fn open() -> io::Result<Vec<OwnedFd>> {
    let names = UdpSocket::bind((GATEWAY, DNS_PORT))?;
    sockopt::set_socket_reuseaddr(&names, true)?;
    let mut sockets: Vec<OwnedFd> = vec![names.into()];
    for port in PORTS {
        let listener = TcpListener::bind((GATEWAY, port))?;
        // A longer backlog than the default, for installers that open many connections at once.
        rustix::net::listen(&listener, 4096)?;
        sockopt::set_socket_reuseport(&listener, true)?;
        sockets.push(listener.into());
    }
    Ok(sockets)
}

impl Gateway {
    /// Takes the result of [`open`].
    pub(crate) fn new(
        mut sockets: impl Iterator<Item = OwnedFd>,
        destinations: Destinations,
    ) -> Option<Self> {
        let names = sockets.next()?.into();
        let listeners = [sockets.next()?.into(), sockets.next()?.into()];
        Some(Self { names, listeners, destinations })
    }
}
