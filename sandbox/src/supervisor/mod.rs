//! A thread of the host that completes the system calls which the kernel cannot complete in a sandbox.
//!
//! | Call | The supervisor |
//! |---|---|
//! | `connect` | sends it to the [gateway](crate::gateway). |
//! | `bind` | lets a server share ports 80 and 443 with the gateway, and take port 22 from the init. |
//! | `rename` | lifts a folder out of the overlay's lower layers, where it cannot be renamed. |
//! | `chown`, with one id | remembers the owner, or lets `runner` write to what it was given. |
//! | `chmod o+w`, on a guarded filesystem | lets `runner` write there. |
//!
//! With a seed or a clock, it also serves [`crate::determinism`].
//!
//! It reaches files only through [`crate::Files`], and through the caller's own descriptors.

mod caller;
pub(crate) mod calls;
mod owners;
mod rename;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use nix::libc;
use repro_model::RUNNER_ID;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::calls::{CHMOD, CHOWN, Calls, Naming, RENAME};
use crate::determinism::Interceptor;
use crate::files::is_on_overlay;
use crate::protocol::{Channel, Query};
use crate::seccomp::{self, Call, Selector, Verdict};
use crate::{Destinations, Role, Spec, Users, gateway};

/// Selects the calls that a sandbox's init has intercepted.
pub fn selectors(spec: &Spec) -> Vec<Selector> {
    let all = |calls: Calls| calls.iter().map(|(number, _)| Selector::from(*number));
    let mut selectors = Vec::new();
    if spec.network.has_gateway() {
        selectors.push(libc::SYS_connect.into());
        // The lengths of both kinds of internet address have this bit.
        selectors.push(Selector { number: libc::SYS_bind, only: Some((2, 16, 16)), unless: None });
    }
    if spec.role != Role::Build {
        selectors.extend(all(RENAME));
        selectors.extend(all(CHOWN).filter(|_| spec.users.ids().is_none()));
    }
    if matches!(spec.users, Users::Guarded { .. }) {
        selectors.extend(CHMOD.iter().map(|&(number, naming)| Selector {
            number,
            only: Some((naming.rest() as u8, libc::S_IWOTH, libc::S_IWOTH)),
            unless: None,
        }));
    }
    selectors
}

pub struct Supervisor {
    pub users: Users,
    pub role: Role,
    pub destinations: Destinations,
    /// The socket for queries to the init.
    pub init: Arc<Mutex<Channel>>,
}

impl Supervisor {
    /// Answers calls on a new thread, until the sandbox's last process is gone.
    pub fn start(self, listener: OwnedFd, interceptor: Option<Interceptor>) -> std::io::Result<()> {
        let listener = Arc::new(listener);
        let for_answers = listener.clone();
        let answer = move |call: Call| {
            let verdict = self.decide(&call);
            seccomp::respond(for_answers.as_fd(), &call, verdict.map(|result| result.map(|()| 0)));
        };
        let Some(mut interceptor) = interceptor else {
            return spawn(move || {
                while let Ok(call) = next_call(&listener, None) {
                    call.into_iter().for_each(&answer);
                }
            });
        };
        // Some answers wait for the init, whose own reads then wait for the interceptor. So each has a thread.
        let (sender, receiver) = mpsc::channel();
        spawn(move || receiver.into_iter().for_each(answer))?;
        spawn(move || {
            while let Ok(call) = next_call(&listener, interceptor.tick(listener.as_fd())) {
                if let Some(other) = call.and_then(|call| interceptor.serve(listener.as_fd(), call)) {
                    sender.send(other).ok();
                }
            }
        })
    }

    fn decide(&self, call: &Call) -> Verdict {
        let naming_in =
            |calls: Calls| calls.iter().find(|(number, _)| *number == call.number).map(|row| row.1);
        if let Some(naming) = naming_in(RENAME) {
            // Whatever comes of this, the kernel then makes the call, and checks the caller's rights.
            rename::prepare(call, naming, self.users.ids()).ok();
            None
        } else if let Some(naming) = naming_in(CHOWN) {
            self.change_owner(call, naming)
        } else if let Some(naming) = naming_in(CHMOD) {
            if call.apparent_uid() == Some(0) {
                self.allow_writes(&call.open(naming).ok()?);
            }
            None
        } else if call.number == libc::SYS_bind {
            let [_, pointer, length, ..] = call.arguments;
            if gateway::read_address(call.thread, pointer, length)?.port() == gateway::SSH_PORT {
                self.ask(&Query::ReleaseSshPort);
            }
            gateway::share_port(call.thread, call.arguments);
            None
        } else {
            self.destinations.redirect(call.thread, call.arguments)
        }
    }

    /// Only root's call needs help. Any other user may name only itself, which the kernel allows.
    fn change_owner(&self, call: &Call, naming: Naming) -> Verdict {
        call.apparent_uid().filter(|uid| *uid == 0)?;
        let file = match call.open(naming) {
            Ok(file) => file,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
            // A path such as `/dev/stdout` leads through `/proc`, to nothing that has an owner to remember.
            Err(_) => return Some(Ok(())),
        };
        let id = |position: usize| Some(call.arguments[position] as u32).filter(|id| *id != u32::MAX);
        let uid = id(naming.rest());
        let gid = id(naming.rest() + 1);
        if self.role == Role::Container && is_on_overlay(&file) {
            return Some(owners::remember(call, &file, [uid, gid]));
        }
        if matches!(self.users, Users::Guarded { .. }) && [uid, gid].contains(&Some(RUNNER_ID)) {
            self.allow_writes(&file);
        }
        Some(Ok(()))
    }

    fn ask(&self, query: &Query) {
        self.init.lock().unwrap_or_else(PoisonError::into_inner).ask(query).ok();
    }

    fn allow_writes(&self, file: &OwnedFd) {
        if let Ok(path) = std::fs::read_link(caller::path_to(file))
            && is_on_overlay(file)
        {
            // If the init refuses, the path stays read-only, and a write says so.
            self.ask(&Query::AllowWrites(path));
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}

/// Waits at most that long for a call. It fails once the sandbox's last process is gone.
fn next_call(listener: &OwnedFd, timeout: Option<Duration>) -> rustix::io::Result<Option<Call>> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut waiting = [PollFd::new(listener, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut waiting, timeout.as_ref()))?;
    let events = waiting[0].revents();
    if events.contains(PollFlags::HUP) {
        return Err(rustix::io::Errno::PIPE);
    }
    Ok(events.contains(PollFlags::IN).then(|| seccomp::receive(listener.as_fd())).flatten())
}
