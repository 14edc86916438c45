//! What the init does for root: it keeps root's namespaces, and answers [`Query`]s.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use rustix::fs::{OFlags, StatVfsMountFlags};
use rustix::mount::{MountAttrFlags, UnmountFlags, unmount};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use walkdir::WalkDir;

use super::knobs::{Cover, Knobs};
use super::mounts::{attach, bind, bind_at};
use super::{access, seal};
use crate::accounts::read_text;
use crate::protocol::{Channel, Query};
use crate::{Files, Network, Role, SocketKind, Spec, Users, runtime, sys};

/// Lists the paths that root has opened to `runner`, each ended by a NUL. It lies in the root filesystem, so that it
/// outlasts a restart of the sandbox.
const OPENED_PATHS: &str = "/var/lib/repro/writable";

pub struct Machine<'a> {
    spec: &'a Spec,
    /// The root directory, as root sees it.
    pub root: Option<OwnedFd>,
    pub ssh_port: Option<std::net::TcpListener>,
    namespaces: Option<Namespaces>,
    /// `/proc/sys` in [`Namespaces::unsealed`], from before it was protected.
    settings: Option<OwnedFd>,
    /// Once root has been asked for: the stand-ins for settings, and the [`Machine::fingerprints`] of that moment.
    prepared: Option<(Knobs, [u64; 2])>,
    /// The writable mounts on a guarded filesystem.
    opened: BTreeSet<PathBuf>,
}

struct Namespaces {
    /// The mounts as the init made them.
    unsealed: OwnedFd,
    /// Root's user namespace, if that is not the sandbox's own.
    roots_user: Option<OwnedFd>,
    roots_mounts: OwnedFd,
    /// The mounts that the init and its commands see.
    own_mounts: OwnedFd,
}

impl<'a> Machine<'a> {
    /// Moves the init into the mount namespace in which commands run.
    pub fn seal(spec: &'a Spec, settings: Option<OwnedFd>) -> io::Result<Self> {
        let open_root = || io::Result::Ok(Some(std::fs::File::open("/")?.into()));
        let mut machine = Self {
            spec,
            root: open_root()?,
            ssh_port: None,
            namespaces: None,
            settings,
            prepared: None,
            opened: BTreeSet::new(),
        };
        // With a shared id, root has no power over any mount. Nor has a container's, which lacks the capability.
        if spec.users == Users::Shared || spec.role != Role::Machine {
            // The root of the sandbox whose users these are has that capability, and could be handed these mounts.
            if spec.network == Network::Joined && spec.users.ids().is_some() {
                let [_, locked] = seal::locked_copy(false)?;
                seal::switch_to(&locked)?;
                machine.root = open_root()?;
            }
            return Ok(machine);
        }
        let unsealed = seal::current("mnt")?;
        let [user, locked] = seal::locked_copy(spec.users.ids().is_none())?;
        seal::switch_to(&locked)?;
        let Users::Guarded { writable } = &spec.users else {
            let own_mounts = seal::enter_copy()?;
            let roots_mounts = own_mounts.try_clone()?;
            machine.root = open_root()?;
            machine.namespaces = Some(Namespaces { unsealed, roots_user: None, roots_mounts, own_mounts });
            return Ok(machine);
        };
        machine.root = open_root()?;
        let own_mounts = seal::enter_copy()?;
        machine.namespaces =
            Some(Namespaces { unsealed, roots_user: Some(user), roots_mounts: locked, own_mounts });
        sys::set_read_only(fs::File::open("/")?.as_fd(), true)?;
        let earlier = read_text(OPENED_PATHS.as_ref());
        let paths: BTreeSet<&Path> = writable
            .iter()
            .map(PathBuf::as_path)
            .chain(earlier.split_terminator('\0').map(Path::new))
            .collect();
        paths.into_iter().try_for_each(|path| machine.open_to_runner(path).map(drop))?;
        Ok(machine)
    }

    /// Reads one query from the socket, and answers it.
    pub fn serve(&mut self, client: &Channel, is_host: bool) -> io::Result<()> {
        let (query, _) = client.receive()?;
        let mut descriptors = Vec::new();
        let mut send = |descriptor| {
            descriptors.push(descriptor);
            Vec::new()
        };
        let answer = match &query {
            Query::OpenSocket(_) | Query::CloneMount { .. } if !is_host => {
                Err(io::ErrorKind::PermissionDenied.into())
            }
            Query::OpenSocket(kind) => open_socket(*kind).map(&mut send),
            Query::CloneMount { path, is_writable, creates_folder } => {
                self.clone_mount(path, *is_writable, *creates_folder).map(&mut send)
            }
            Query::PrepareForRoot => self.prepare().map(|()| Vec::new()),
            Query::AllowWrites(path) => self.allow_writes(path).map(|()| Vec::new()),
            Query::ReleaseSshPort => {
                self.ssh_port = None;
                Ok(Vec::new())
            }
            Query::ListIgnored => Ok(self.ignored()),
            Query::ListAlterations => self.alterations(),
            Query::ListRefusals(access, paths) => Ok(Vec::from_iter(access::first_refusal(*access, paths))),
        };
        let attached = match (&query, &self.namespaces) {
            (Query::PrepareForRoot, Some(Namespaces { roots_user: Some(user), roots_mounts, .. })) => {
                vec![user.as_fd(), roots_mounts.as_fd()]
            }
            _ => descriptors.iter().map(AsFd::as_fd).collect(),
        };
        client.send(&answer.map_err(|error| error.to_string()), &attached)
    }

    fn clone_mount(&self, path: &Path, is_writable: bool, creates_folder: bool) -> io::Result<OwnedFd> {
        self.within(
            |all| &all.roots_mounts,
            || {
                // These follow no magic link, by which `/proc/1` would lead to what the init has of the host's.
                let files = Files::under("/".as_ref())?;
                let source = match files.resolve(path, OFlags::PATH) {
                    Err(_) if creates_folder => files.create_directory(path)?,
                    found => found?,
                };
                let flags =
                    if is_writable { MountAttrFlags::empty() } else { MountAttrFlags::MOUNT_ATTR_RDONLY };
                bind_at(source, "".as_ref(), flags)
            },
        )
    }

    /// Does `work` in the mount namespace that `choose` picks.
    fn within<T>(
        &self,
        choose: fn(&Namespaces) -> &OwnedFd,
        work: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(namespaces) = &self.namespaces else { return work() };
        seal::switch_to(choose(namespaces))?;
        let result = work();
        seal::switch_to(&namespaces.own_mounts)?;
        result
    }

    /// Covers the kernel's settings. That takes some milliseconds, so it waits until root is first asked for.
    fn prepare(&mut self) -> io::Result<()> {
        let Some(settings) = self.settings.take().filter(|_| self.namespaces.is_some()) else {
            return Ok(());
        };
        let cover = self.within(|all| &all.unsealed, || Cover::read(self.spec, &settings))?;
        let knobs = self.within(|all| &all.roots_mounts, || cover.lay(self.spec))?;
        self.prepared = Some((knobs, self.fingerprints()?));
        Ok(())
    }

    /// Hashes the mounts, and the settings of the sandbox's namespaces. Both last only as long as the sandbox.
    fn fingerprints(&self) -> io::Result<[u64; 2]> {
        let mut mounts = DefaultHasher::new();
        let mut hasher = DefaultHasher::new();
        self.within(|all| &all.roots_mounts, || fs::read("/proc/self/mountinfo"))?.hash(&mut mounts);
        if self.spec.users.ids().is_some() {
            let own_network = ["/proc/net/fib_trie", "/proc/net/route", "/proc/sys/net"];
            let network = own_network.into_iter().filter(|_| self.spec.network != Network::Host);
            let paths =
                network.chain(["/proc/sys/kernel", "/proc/sys/fs/mqueue"]).flat_map(WalkDir::new).flatten();
            for entry in paths.filter(|entry| is_own_setting(entry) || entry.depth() == 0) {
                std::fs::read(entry.path()).ok().hash(&mut hasher);
            }
            nix::unistd::gethostname()?.hash(&mut hasher);
        }
        Ok([mounts.finish(), hasher.finish()])
    }

    fn ignored(&self) -> Vec<String> {
        let Some((knobs, _)) = &self.prepared else { return Vec::new() };
        knobs
            .written()
            .into_iter()
            .chain(read_text(runtime::IGNORED.as_ref()).lines().map(String::from))
            .collect()
    }

    fn alterations(&self) -> io::Result<Vec<String>> {
        let Some((_, before)) = self.prepared else { return Ok(Vec::new()) };
        let now = self.fingerprints()?;
        let names = ["mounts", "network or kernel settings"].into_iter().enumerate();
        Ok(names.filter(|(index, _)| before[*index] != now[*index]).map(|(_, name)| name.into()).collect())
    }

    fn allow_writes(&mut self, path: &Path) -> io::Result<()> {
        if !self.open_to_runner(path)? {
            return Ok(());
        }
        self.within(
            |all| &all.roots_mounts,
            || {
                fs::create_dir_all(Path::new(OPENED_PATHS).with_file_name(""))?;
                let mut list = fs::OpenOptions::new().create(true).append(true).open(OPENED_PATHS)?;
                list.write_all(&[path.as_os_str().as_bytes(), b"\0"].concat())
            },
        )
    }

    /// Binds a read-only file or folder of the root filesystem onto itself, writable. Returns whether it did.
    fn open_to_runner(&mut self, path: &Path) -> io::Result<bool> {
        let is_read_only =
            |path| rustix::fs::statvfs(path).is_ok_and(|on| on.f_flag.contains(StatVfsMountFlags::RDONLY));
        if path.is_symlink() || !is_read_only(path) {
            return Ok(false);
        }
        // `chown -R` comes to a folder after its contents, whose mounts are then needless.
        for inner in self.opened.extract_if(path.to_owned().., |inner| inner.starts_with(path)) {
            unmount(&inner, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).ok();
        }
        let mount = bind(path, MountAttrFlags::empty())?;
        // The flag is locked on a mount of the host's files, which therefore stays as it is.
        if sys::set_read_only(mount.as_fd(), false).is_err() {
            return Ok(false);
        }
        attach(&mount, path)?;
        Ok(self.opened.insert(path.into()))
    }
}

fn open_socket(kind: SocketKind) -> io::Result<OwnedFd> {
    let family = |is_ipv6| if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let (family, kind) = match kind {
        SocketKind::Tcp { is_ipv6 } => (family(is_ipv6), SocketType::STREAM),
        SocketKind::Udp { is_ipv6 } => (family(is_ipv6), SocketType::DGRAM),
        SocketKind::Netlink => (AddressFamily::NETLINK, SocketType::RAW),
    };
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Whether the entry is a setting of the sandbox's namespaces, and not a stand-in or a counter.
fn is_own_setting(entry: &walkdir::DirEntry) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_setting =
        |found: std::fs::Metadata| found.is_file() && found.uid() == 0 && found.mode() & 0o200 != 0;
    entry.metadata().is_ok_and(is_setting)
        && entry.file_name() != "ns_last_pid"
        && rustix::fs::statfs(entry.path()).is_ok_and(|on| on.f_type == rustix::fs::PROC_SUPER_MAGIC)
}
