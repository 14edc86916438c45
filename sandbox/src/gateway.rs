//! The one way out of a sandbox's own network: sockets that are made inside, and served from outside.
//!
//! They listen on ports 53, 80 and 443 of one address. Listening on more would take those ports from the
//! sandbox's own servers. So the host sees each `connect`, and turns one that is meant for anywhere else to
//! port 80. Where the kernel does not allow that, only the three ports work. Nothing is granted either way.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::sys;

/// From the range that is set aside for benchmarks, which no real server has.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Without an address beside 127.0.0.1, `getaddrinfo` may find nothing.
const OWN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const PORTS: [u16; 2] = [80, 443];

pub struct Gateway {
    pub names: UdpSocket,
    pub listeners: [TcpListener; 2],
    pub destinations: Destinations,
}

/// Where the connections that were turned to the gateway were meant to go, by their own port.
#[derive(Clone, Default)]
pub struct Destinations(Arc<Mutex<HashMap<u16, SocketAddr>>>);

impl Destinations {
    pub fn take(&self, peer: SocketAddr) -> Option<SocketAddr> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&peer.port())
    }

    /// Makes a thread's call of `connect` for it, if it must be turned.
    fn turn(
        &self,
        thread: u32,
        [descriptor, pointer, length, ..]: [u64; 6],
    ) -> Option<rustix::io::Result<()>> {
        let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
        let remote = RemoteIoVec { base: pointer as usize, len: bytes.len().min(length as u32 as usize) };
        let caller = nix::unistd::Pid::from_raw(thread.cast_signed());
        process_vm_readv(caller, &mut [IoSliceMut::new(&mut bytes)], &[remote]).ok()?;
        let wanted = address(&bytes).filter(|wanted| must_turn(*wanted))?;

        let status = std::fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
        let process = pidfd_open(Pid::from_raw(process)?, PidfdFlags::empty()).ok()?;
        let socket = pidfd_getfd(process, descriptor as i32, PidfdGetfdFlags::empty()).ok()?;
        sockopt::socket_type(&socket).ok().filter(|kind| *kind == SocketType::STREAM)?;
        let gateway: IpAddr = if wanted.is_ipv6() { GATEWAY.to_ipv6_mapped().into() } else { GATEWAY.into() };
        // Held from before the connection can be accepted.
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = rustix::net::connect(&socket, &SocketAddr::new(gateway, PORTS[0]));
        let own = rustix::net::getsockname(&socket).ok().and_then(|own| SocketAddr::try_from(own).ok());
        known.extend(own.map(|own| (own.port(), SocketAddr::new(wanted.ip().to_canonical(), wanted.port()))));
        Some(result)
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn address(bytes: &[u8; 28]) -> Option<SocketAddr> {
    let address: IpAddr = match u16::from_ne_bytes([bytes[0], bytes[1]]).into() {
        libc::AF_INET => Ipv4Addr::from(<[u8; 4]>::try_from(&bytes[4..8]).ok()?).into(),
        libc::AF_INET6 => Ipv6Addr::from(<[u8; 16]>::try_from(&bytes[8..24]).ok()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([bytes[2], bytes[3]])))
}

fn must_turn(wanted: SocketAddr) -> bool {
    let address = wanted.ip().to_canonical();
    let is_served = address == GATEWAY && PORTS.contains(&wanted.port());
    !(address.is_loopback() || address.is_unspecified() || address == OWN || is_served)
}

/// Runs in the sandbox.
pub(crate) fn open() -> io::Result<Vec<OwnedFd>> {
    sys::add_loopback_address(OWN)?;
    let mut sockets: Vec<OwnedFd> = vec![UdpSocket::bind((GATEWAY, 53))?.into()];
    for port in PORTS {
        let listener = TcpListener::bind((GATEWAY, port))?;
        rustix::net::listen(&listener, 4096)?;
        sockets.push(listener.into());
    }
    sockets.extend(sys::hand_over_connects().ok());
    Ok(sockets)
}

impl Gateway {
    /// Takes what [`open`] made. A thread answers the sandbox's calls until its last process is gone.
    pub(crate) fn from_descriptors(descriptors: Vec<OwnedFd>) -> Option<Self> {
        let mut descriptors = descriptors.into_iter();
        let (names, listeners) =
            (descriptors.next()?.into(), [descriptors.next()?.into(), descriptors.next()?.into()]);
        let destinations = Destinations::default();
        if let Some(calls) = descriptors.next() {
            let destinations = destinations.clone();
            std::thread::spawn(move || {
                let mut waiting = [PollFd::new(&calls, PollFlags::IN)];
                while rustix::io::retry_on_intr(|| poll(&mut waiting, None)).is_ok()
                    && !waiting[0].revents().contains(PollFlags::HUP)
                {
                    // It fails if the caller was interrupted meanwhile.
                    sys::answer_call(calls.as_fd(), |thread, arguments| destinations.turn(thread, arguments))
                        .ok();
                }
            });
        }
        Some(Self { names, listeners, destinations })
    }
}
