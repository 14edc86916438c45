//! The messages between the host and the sandbox, and the socket that carries them.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use repro_model::Usage;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Failure;
use crate::{Access, Command, Exit};

/// A message from the host to the init. The host's first message is not one of these, but the [`crate::Spec`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Starts a command. Its standard input, output and error travel with the message. Under a seed it has a name.
    Spawn(Command, Option<u64>),
    /// `target` is what `kill` takes.
    Signal { target: i32, signal: i32 },
}

/// A message from the launcher or the init to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The launcher is in its user namespace, and waits for the host to map a range of ids into it.
    Unmapped,
    /// The sandbox has started. These travel with the message, in this order: its root directory, its sockets for
    /// Docker and for tools, a socket for [`Query`]s, the listener for its system calls if it has one, and any gateway's sockets.
    Ready {
        intercepts_calls: bool,
    },
    Failed(Failure),
    /// The kernel refuses what a seed or a clock needs, for this reason.
    NotDeterministic(String),
    Spawned(Result<i32, String>),
    Exited(i32, Exit, Usage),
}

/// A message to the init from `sudo`, or from any thread of the host. The answer is a `Result<Vec<String>, String>`.
#[derive(Serialize, Deserialize)]
pub enum Query {
    /// Gets the machine ready for root. With [`crate::Users::Guarded`], root's user and mount namespaces travel with
    /// the answer.
    PrepareForRoot,
    /// Lets `runner` write to this path of a guarded root filesystem.
    AllowWrites(PathBuf),
    /// Lists the settings that were accepted and have no effect.
    ListIgnored,
    /// Lists what root has set up that a new sandbox would lack.
    ListAlterations,
    /// Stops listening on port 22, where a step's own server is about to.
    ReleaseSshPort,
    /// Lists the first of these paths at which `runner` would be refused, with the cause.
    ListRefusals(Access, Vec<PathBuf>),
    /// Creates a socket in the sandbox's network, which travels with the answer. Only the host may ask.
    OpenSocket(SocketKind),
    /// Creates a detached copy of the mounts at a path, as root sees them, which travels with the answer. Only the
    /// host may ask.
    CloneMount { path: PathBuf, is_writable: bool, creates_folder: bool },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum SocketKind {
    Tcp { is_ipv6: bool },
    Udp { is_ipv6: bool },
    Netlink,
}

const MAX_DESCRIPTORS: usize = 8;
/// Limits a message, to far more than the arguments and variables of a process can hold.
const MAX_BYTES: usize = 64 << 20;

/// Carries messages over a socket. Each is a length and then a body, and descriptors travel with the length.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let frame = [&body.len().to_ne_bytes()[..], &body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let mut rest = frame.as_slice();
        while !rest.is_empty() {
            let sent =
                retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL))?;
            rest = &rest[sent..];
            // Only the first write carries the descriptors.
            control.clear();
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; size_of::<usize>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let first = retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        (&self.0).read_exact(&mut length[first.bytes..])?;
        let length = Some(usize::from_ne_bytes(length)).filter(|length| *length <= MAX_BYTES);
        let mut body = vec![0; length.ok_or_else(|| io::Error::other("a message is larger than 64 MiB"))?];
        (&self.0).read_exact(&mut body)?;
        Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, descriptors))
    }

    pub fn ask(&self, query: &Query) -> io::Result<(Vec<String>, Vec<OwnedFd>)> {
        self.send(query, &[])?;
        let (answer, descriptors) = self.receive::<Result<Vec<String>, String>>()?;
        Ok((answer.map_err(io::Error::other)?, descriptors))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
