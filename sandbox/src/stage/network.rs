//! Sets up the devices of a new network namespace.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc::{self, __c_anonymous_ifr_ifru as Setting};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::{GATEWAY, SANDBOX_ADDRESS};

pub const CARD: &str = "eth0";
/// A locally administered address, which ends with [`SANDBOX_ADDRESS`].
pub const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0x42, 198, 18, 0, 2];
const ADD_BRIDGE: libc::c_ulong = 0x89a0;

/// A socket through which devices are configured.
pub struct Devices(OwnedFd);

impl Devices {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket(AddressFamily::INET, SocketType::DGRAM, None)?))
    }

    pub fn raise(&self, device: &str) -> io::Result<()> {
        let flags = libc::IFF_UP | libc::IFF_MULTICAST;
        self.configure(device, libc::SIOCSIFFLAGS, Setting { ifru_flags: flags as _ })
    }

    /// Gives the sandbox its own address and the gateway's.
    ///
    /// The card is a bridge with no ports, so no packet leaves through it. Where the kernel has no bridges, the
    /// loopback takes both addresses.
    pub fn add_card(&self) -> io::Result<()> {
        let name = name_of(CARD);
        // SAFETY: the call reads a name of the length that `name` has.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), ADD_BRIDGE as _, name.as_ptr()) } != 0 {
            // The loopback answers for all of an address's class C network.
            return self.configure(
                "lo:1",
                libc::SIOCSIFADDR,
                Setting { ifru_addr: address(SANDBOX_ADDRESS) },
            );
        }
        let mut ifru_hwaddr = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
        ifru_hwaddr.sa_data[..6].copy_from_slice(&HARDWARE_ADDRESS.map(|byte| byte as libc::c_char));
        self.configure(CARD, libc::SIOCSIFHWADDR, Setting { ifru_hwaddr })?;
        self.configure(CARD, libc::SIOCSIFADDR, Setting { ifru_addr: address(SANDBOX_ADDRESS) })?;
        self.raise(CARD)?;
        self.add_default_route()?;
        self.configure("lo:1", libc::SIOCSIFADDR, Setting { ifru_addr: address(GATEWAY) })?;
        self.configure("lo:1", libc::SIOCSIFNETMASK, Setting { ifru_netmask: address(Ipv4Addr::BROADCAST) })
    }

    fn add_default_route(&self) -> io::Result<()> {
        // SAFETY: all zeros are a valid route.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = address(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = address(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = address(GATEWAY);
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

fn name_of(device: &str) -> [libc::c_char; libc::IFNAMSIZ] {
    std::array::from_fn(|index| device.as_bytes().get(index).map_or(0, |byte| *byte as libc::c_char))
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}
