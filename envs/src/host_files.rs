//! The little that a cell takes from its host: how to resolve names, and which CAs to trust.

use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::Lease;
use repro_sandbox::{Files, HOSTNAME};

use crate::Result;

/// Where a cell finds the CAs that it trusts.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const MAX_BUNDLE_BYTES: u64 = 16 << 20;

/// Writes a directory to stack above `base`.
pub fn lay_out(lease: &Lease, base: &Path) -> Result<PathBuf> {
    let directory = lease.directory("host-files")?;
    let files = Files::under(&directory)?;
    let write = |path: &str, content: &[u8]| files.write(path.as_ref(), content);
    write("etc/hostname", format!("{HOSTNAME}\n").as_bytes())?;
    let hosts =
        format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {HOSTNAME}\n");
    write("etc/hosts", hosts.as_bytes())?;
    write("etc/resolv.conf", &fs::read("/etc/resolv.conf").unwrap_or_default())?;
    if let Some(bundle) = openssl_probe::probe().cert_file {
        let trusted = fs::read(bundle)?;
        let own = Files::under(base)?.read(CA_BUNDLE.as_ref(), MAX_BUNDLE_BYTES).unwrap_or_default();
        write(CA_BUNDLE, &[own.as_slice(), &trusted].concat())?;
        // From here `update-ca-certificates` puts them back, if a step has it rebuild the bundle.
        write("usr/local/share/ca-certificates/host.crt", &trusted)?;
    }
    Ok(directory)
}
