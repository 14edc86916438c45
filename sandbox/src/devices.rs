//! Sets up the devices of a network namespace.
//!
//! The host may do so too, through sockets that were made inside, since it owns the sandbox's user namespace.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use ipnet::Ipv4Net;
use nix::errno::Errno;
use nix::libc::{self, __c_anonymous_ifr_ifru as Setting};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netdevice, recv, sendto, socket};

use crate::{GATEWAY, SANDBOX_ADDRESS};

pub const CARD: &str = "eth0";
/// A locally administered address, which ends with [`SANDBOX_ADDRESS`].
pub const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0x42, 198, 18, 0, 2];
const ADD_BRIDGE: libc::c_ulong = 0x89a0;

/// A socket through which devices are configured.
pub struct Devices(pub OwnedFd);

/// A pair of devices that joins a sandbox to a bridge in another.
pub struct Cable {
    pub bridge: String,
    /// The names of its ends at the bridge, and in the sandbox.
    pub port: String,
    pub card: String,
    pub address: Ipv4Net,
    /// The bridge's address, if the sandbox's default route is to lead there.
    pub router: Option<Ipv4Addr>,
}

impl Cable {
    /// As with Docker it follows from the address, so a neighbour's cache stays right when that is given out again.
    pub fn hardware_address(address: Ipv4Addr) -> [u8; 6] {
        let [first, second, third, fourth] = address.octets();
        [0x02, 0x42, first, second, third, fourth]
    }
}

impl Devices {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket(AddressFamily::INET, SocketType::DGRAM, None)?))
    }

    pub fn raise(&self, device: &str) -> io::Result<()> {
        let flags = libc::IFF_UP | libc::IFF_MULTICAST;
        self.configure(device, libc::SIOCSIFFLAGS, Setting { ifru_flags: flags as _ })
    }

    pub fn lower(&self, device: &str) -> io::Result<()> {
        self.configure(device, libc::SIOCSIFFLAGS, Setting { ifru_flags: 0 })
    }

    /// Gives the sandbox its own address.
    ///
    /// The card is a bridge with no ports, so no packet leaves through it. Where the kernel has no bridges, the
    /// loopback takes the address.
    pub fn add_card(&self) -> io::Result<()> {
        let own = Ipv4Net::new_assert(SANDBOX_ADDRESS, 24);
        if self.add_bridge(CARD, own).is_err() {
            return self.set_address("lo:2", own);
        }
        self.add_default_route(GATEWAY)
    }

    pub fn add_gateway(&self) -> io::Result<()> {
        self.set_address("lo:1", GATEWAY.into())
    }

    pub fn add_bridge(&self, bridge: &str, own: Ipv4Net) -> io::Result<()> {
        let name = name_of(bridge);
        // SAFETY: the call reads a name of the length that `name` has.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), ADD_BRIDGE as _, name.as_ptr()) })?;
        let mut ifru_hwaddr = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
        ifru_hwaddr.sa_data[..6]
            .copy_from_slice(&Cable::hardware_address(own.addr()).map(|byte| byte as libc::c_char));
        self.configure(bridge, libc::SIOCSIFHWADDR, Setting { ifru_hwaddr })?;
        self.set_address(bridge, own)?;
        self.raise(bridge)
    }

    pub fn set_address(&self, device: &str, own: Ipv4Net) -> io::Result<()> {
        self.configure(device, libc::SIOCSIFADDR, Setting { ifru_addr: address(own.addr()) })?;
        self.configure(device, libc::SIOCSIFNETMASK, Setting { ifru_netmask: address(own.netmask()) })
    }

    pub fn add_default_route(&self, router: Ipv4Addr) -> io::Result<()> {
        // SAFETY: all zeros are a valid route.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = address(router);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: the call reads one `rtentry`, whose only pointer is null.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCADDRT as _, &route) })
            .map(drop)?)
    }

    fn configure(&self, device: &str, call: libc::c_ulong, ifr_ifru: Setting) -> io::Result<()> {
        let request = libc::ifreq { ifr_name: name_of(device), ifr_ifru };
        // SAFETY: these calls read one `ifreq`, and of its union only the field that the caller set.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), call as _, &request) }).map(drop)?)
    }
}

/// A socket for the two changes that no `ioctl` makes.
pub struct Netlink(pub OwnedFd);

/// `VETH_INFO_PEER`, which the libc crate lacks.
const PEER: u16 = 1;

impl Netlink {
    /// Creates the cable's devices, with its card in the network namespace `guest`. Only the port is raised.
    pub fn add_cable(&self, cable: &Cable, guest: BorrowedFd) -> io::Result<()> {
        // By default the kernel makes a queue for each core, which takes milliseconds.
        let queues = [libc::IFLA_NUM_TX_QUEUES, libc::IFLA_NUM_RX_QUEUES]
            .map(|kind| attribute(kind, &1u32.to_ne_bytes()))
            .concat();
        let card = [
            link(&cable.card, 0),
            attribute(libc::IFLA_ADDRESS, &Cable::hardware_address(cable.address.addr())),
            attribute(libc::IFLA_NET_NS_FD, &guest.as_raw_fd().to_ne_bytes()),
            queues.clone(),
        ];
        let details = [
            attribute(libc::IFLA_INFO_KIND, b"veth"),
            attribute(libc::IFLA_INFO_DATA, &attribute(PEER, &card.concat())),
        ];
        let port = [
            link(&cable.port, libc::IFF_UP as u32),
            attribute(libc::IFLA_MASTER, &netdevice::name_to_index(&self.0, &cable.bridge)?.to_ne_bytes()),
            attribute(libc::IFLA_LINKINFO, &details.concat()),
            queues,
        ];
        self.request(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &port.concat())
    }

    pub fn remove(&self, device: &str) -> io::Result<()> {
        self.request(libc::RTM_DELLINK, 0, &link(device, 0))
    }

    fn request(&self, kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<()> {
        const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16;
        let message =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        // With an address, the kernel checks only the sender's rights, and not those of the socket's creator.
        sendto(&self.0, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        let mut answer = [0; HEADER_BYTES + 4];
        recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [.., first, second, third, fourth] = answer;
        match i32::from_ne_bytes([first, second, third, fourth]) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}

/// Encodes an `ifinfomsg` that sets these flags, and the device's name.
fn link(name: &str, flags: u32) -> Vec<u8> {
    [
        &[0; 8][..],
        &flags.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes()),
    ]
    .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn name_of(device: &str) -> [libc::c_char; libc::IFNAMSIZ] {
    std::array::from_fn(|index| device.as_bytes().get(index).map_or(0, |byte| *byte as libc::c_char))
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}
