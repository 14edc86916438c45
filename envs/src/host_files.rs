//! The little that a cell takes from its host: how to resolve names, and which CAs to trust.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::Lease;
use repro_sandbox::{Files, HOSTNAME};

use crate::{Result, defaults};

/// Where a cell finds the CAs that it trusts.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const MAX_BUNDLE_BYTES: u64 = 16 << 20;

/// What answers for names and servers in the place of the host's network.
#[derive(Clone, Copy)]
pub struct Gateway<'a> {
    pub address: Ipv4Addr,
    /// In PEM.
    pub authority: &'a str,
}

/// Writes a directory to stack above `base`.
pub fn lay_out(lease: &Lease, base: &Path, gateway: Option<Gateway>) -> Result<PathBuf> {
    let directory = lease.directory("host-files")?;
    let files = Files::under(&directory)?;
    let write = |path: &str, content: &[u8]| files.write(path.as_ref(), content);
    write("etc/hostname", format!("{HOSTNAME}\n").as_bytes())?;
    let hosts =
        format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {HOSTNAME}\n");
    write("etc/hosts", hosts.as_bytes())?;
    let (resolver, trusted) = match gateway {
        Some(Gateway { address, authority }) => {
            // There is no ssh through the recorder, nor git's own protocol.
            let (site, host) = (defaults::GITHUB, defaults::GITHUB.trim_start_matches("https://"));
            let forms = [format!("git@{host}:"), format!("ssh://git@{host}/"), format!("git://{host}/")];
            let lines = forms.map(|form| format!("\tinsteadOf = {form}\n")).concat();
            write("etc/gitconfig", format!("[url \"{site}/\"]\n{lines}").as_bytes())?;
            (format!("nameserver {address}\n").into(), Some(authority.into()))
        }
        None => {
            let trusted = openssl_probe::probe().cert_file.map(fs::read).transpose()?;
            (fs::read("/etc/resolv.conf").unwrap_or_default(), trusted)
        }
    };
    write("etc/resolv.conf", &resolver)?;
    if let Some(trusted) = trusted {
        let own = Files::under(base)?.read(CA_BUNDLE.as_ref(), MAX_BUNDLE_BYTES).unwrap_or_default();
        write(CA_BUNDLE, &[own.as_slice(), &trusted].concat())?;
        // From here `update-ca-certificates` puts them back, if a step has it rebuild the bundle.
        write("usr/local/share/ca-certificates/host.crt", &trusted)?;
    }
    Ok(directory)
}
