//! What any thread of the host may do with a sandbox's network and mounts.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use ipnet::Ipv4Net;

use crate::devices::{Devices, Netlink};
use crate::protocol::{Channel, Query};
use crate::{Cable, Destinations, Neighbours, SocketKind};

/// It keeps the sandbox's network namespace alive, but none of its processes or mounts.
pub struct SandboxHandle {
    pub(crate) users: OwnedFd,
    pub(crate) network: OwnedFd,
    pub(crate) destinations: Destinations,
    /// The socket for queries to the init. A sandbox that takes this one's place puts its own here.
    pub(crate) init: Mutex<Arc<Mutex<Channel>>>,
}

impl SandboxHandle {
    fn ask(&self, query: &Query) -> io::Result<OwnedFd> {
        let init = self.init.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let (_, mut descriptors) = init.lock().unwrap_or_else(PoisonError::into_inner).ask(query)?;
        descriptors.pop().ok_or_else(|| io::Error::other("a descriptor did not arrive"))
    }

    pub fn socket(&self, kind: SocketKind) -> io::Result<OwnedFd> {
        self.ask(&Query::OpenSocket(kind))
    }

    /// Returns a mount that shows another sandbox what this one has at `path`.
    pub fn clone_mount(&self, path: &Path, is_writable: bool, creates_folder: bool) -> io::Result<OwnedFd> {
        self.ask(&Query::CloneMount { path: path.into(), is_writable, creates_folder })
    }

    pub fn set_neighbours(&self, neighbours: Neighbours) {
        self.destinations.set_neighbours(neighbours);
    }

    fn devices(&self) -> io::Result<Devices> {
        self.socket(SocketKind::Udp { is_ipv6: false }).map(Devices)
    }

    pub fn add_bridge(&self, name: &str, address: Ipv4Net) -> io::Result<()> {
        self.devices()?.add_bridge(name, address)
    }

    /// Joins `guest` to one of this sandbox's bridges.
    pub fn plug(&self, guest: &Self, cable: &Cable) -> io::Result<()> {
        Netlink(self.socket(SocketKind::Netlink)?).add_cable(cable, guest.network.as_fd())?;
        let devices = guest.devices()?;
        devices.set_address(&cable.card, cable.address)?;
        devices.raise(&cable.card)?;
        cable.router.map_or(Ok(()), |router| devices.add_default_route(router))
    }

    /// Takes a device down, which is much quicker than removing it.
    pub fn lower_device(&self, name: &str) -> io::Result<()> {
        self.devices()?.lower(name)
    }

    pub fn remove_device(&self, name: &str) -> io::Result<()> {
        Netlink(self.socket(SocketKind::Netlink)?).remove(name)
    }
}
