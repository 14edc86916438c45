//! The little that a sandbox needs from outside its layers, such as how to resolve names and which CAs to trust.
//! It lies in a directory above them, and no digest covers it.

use std::fs::Permissions;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Entry, Lease, Node, Store};
use repro_sandbox::{Files, HOSTNAME, USER_ID};

use crate::image::{Lookup, View};
use crate::indexes::SETTINGS_FILES;
use crate::{ClientSettings, Result, defaults};

/// Where a base has the CAs that it trusts.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The same for an image, which may have none of its own, or replace them at any time.
pub const IMAGE_TRUST: &str = "/etc/repro/trust.pem";
/// Some tools bring their own CAs, and trust others only if one of these names them.
pub const TRUST_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
];
/// Where the systems have their bundles.
const BUNDLES: [&str; 4] =
    [CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
const WGETRC: &str = "/etc/repro/wgetrc";
const MAX_BUNDLE_BYTES: u64 = 16 << 20;

/// What answers for names and servers in the place of the host's network.
#[derive(Clone, Copy)]
pub struct Gateway<'a> {
    pub address: Ipv4Addr,
    /// In PEM.
    pub authority: &'a str,
}

pub struct Fittings {
    pub directory: PathBuf,
    /// The image below. A base is known well enough without.
    pub view: View,
    /// What is no part of an image that is built on these, whatever a command does to it.
    own: Vec<PathBuf>,
    /// The bundles that got more CAs, and those CAs.
    bundles: Vec<PathBuf>,
    trusted: Vec<u8>,
}

impl Fittings {
    fn new(lease: &Lease, view: View, gateway: Option<Gateway>) -> Result<Self> {
        let (resolver, trusted) = match gateway {
            Some(Gateway { address, authority }) => {
                (format!("nameserver {address}\n").into(), authority.into())
            }
            None => {
                let trusted = openssl_probe::probe().cert_file.map(fs::read).transpose()?;
                (fs::read("/etc/resolv.conf").unwrap_or_default(), trusted.unwrap_or_default())
            }
        };
        let mut fittings = Self {
            directory: lease.directory("fittings")?,
            view,
            own: Vec::new(),
            bundles: Vec::new(),
            trusted,
        };
        fittings.write("/etc/hostname", format!("{HOSTNAME}\n"))?;
        fittings.write(
            "/etc/hosts",
            format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {HOSTNAME}\n"),
        )?;
        fittings.write("/etc/resolv.conf", resolver)?;
        Ok(fittings)
    }

    /// For the base whose checkout is at `base`.
    pub fn of_base(lease: &Lease, base: &Path, gateway: Option<Gateway>) -> Result<Self> {
        let mut fittings = Self::new(lease, View::default(), gateway)?;
        if gateway.is_some() {
            // There is no ssh through the recorder, nor git's own protocol.
            let (site, host) = (defaults::GITHUB, defaults::GITHUB.trim_start_matches("https://"));
            let forms = [format!("git@{host}:"), format!("ssh://git@{host}/"), format!("git://{host}/")];
            let lines = forms.map(|form| format!("\tinsteadOf = {form}\n")).concat();
            fittings.write("/etc/gitconfig", format!("[url \"{site}/\"]\n{lines}"))?;
        }
        let (own, trusted) =
            (Files::under(base)?.read(CA_BUNDLE.as_ref(), MAX_BUNDLE_BYTES), fittings.trusted.clone());
        fittings.write(CA_BUNDLE, [own.unwrap_or_default(), trusted.clone()].concat())?;
        // From here `update-ca-certificates` puts them back, if a step has it rebuild the bundle.
        fittings.write("/usr/local/share/ca-certificates/host.crt", trusted)?;
        Ok(fittings)
    }

    pub fn of_image(lease: &Lease, view: View, gateway: Option<Gateway>) -> Result<Self> {
        let (mut fittings, store) = (Self::new(lease, view.clone(), gateway)?, lease.store());
        let mut trust = None;
        for path in BUNDLES {
            if let Some(own) = view.read(store, path)? {
                let (real, all) = (view.resolve(path.as_ref())?, [own, fittings.trusted.clone()].concat());
                fs::write(fittings.place(&real)?, &all)?;
                fittings.bundles.extend(fittings.own.pop());
                trust.get_or_insert(all);
            }
        }
        fittings.stub("/etc/repro", true)?;
        fittings.write(IMAGE_TRUST, trust.unwrap_or(fittings.trusted.clone()))?;
        fittings.write(
            WGETRC,
            format!("{}\nca_certificate = {IMAGE_TRUST}\n", view.text(store, "/etc/wgetrc")?),
        )?;
        if view.find("/etc/apt").is_some() {
            // There is only one user to download as.
            let settings =
                format!("APT::Sandbox::User \"root\";\nAcquire::https::CaInfo \"{IMAGE_TRUST}\";\n");
            fittings.write("/etc/apt/apt.conf.d/00repro-run", settings)?;
        }
        ["/proc", "/sys", "/dev", repro_sandbox::RUNTIME_DIRECTORY]
            .iter()
            .try_for_each(|path| fittings.stub(path, true))?;
        Ok(fittings)
    }

    /// Leads pip, uv and npm to the user's indexes. An image that has such a file keeps its own.
    pub fn with_clients(mut self, settings: &ClientSettings) -> Result<Self> {
        for (client, path) in SETTINGS_FILES {
            if let Some(text) = settings.get(client).filter(|_| self.view.find(path).is_none()) {
                self.write(path, text)?;
            }
        }
        Ok(self)
    }

    /// What a command in an image needs, to trust these CAs.
    pub fn variables() -> impl Iterator<Item = (String, String)> {
        let all =
            TRUST_VARIABLES.into_iter().map(|name| (name, IMAGE_TRUST)).chain([("SYSTEM_WGETRC", WGETRC)]);
        all.map(|(name, value)| (name.into(), value.into()))
    }

    /// Lets an image serve as a runner, with that user and its `sudo`.
    pub fn add_runner(&mut self, store: &Store, home: &str) -> Result<()> {
        for (file, rest) in
            [("/etc/passwd", format!("{USER_ID}::{home}:/bin/sh")), ("/etc/group", String::new())]
        {
            let known = Some(self.view.text(store, file)?).filter(|text| !text.is_empty());
            let root = || format!("root:x:0:{}\n", if rest.is_empty() { "" } else { "0::/root:/bin/sh" });
            self.write(file, format!("runner:x:{USER_ID}:{rest}\n{}", known.unwrap_or_else(root)))?;
        }
        self.link("/usr/local/bin/sudo", repro_sandbox::SUDO)
    }

    /// Makes the folders that lead to a path, through the image's links, and returns its place on the host.
    fn place(&mut self, path: &Path) -> Result<PathBuf> {
        let (real, mut level) = (self.view.locate(path)?, PathBuf::new());
        for name in real.parent().into_iter().flatten() {
            level.push(name);
            let folder = self.directory.join(&level);
            // This fails at a link of our own, so none is ever followed on the host.
            if !fs::symlink_metadata(&folder).is_ok_and(|found| found.is_dir()) {
                let mode =
                    if let Some(Entry { node: Node::Directory { mode, .. }, .. }) = self.view.get(&level) {
                        *mode
                    } else {
                        0o755
                    };
                fs::create_dir(&folder)?;
                fs::set_permissions(&folder, Permissions::from_mode(u32::from(mode) | 0o700))?;
            }
        }
        let place = self.directory.join(&real);
        if fs::symlink_metadata(&place).is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(&place)?;
        }
        self.own.push(real);
        Ok(place)
    }

    pub fn write(&mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.place(path.as_ref())?, content)?)
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        Ok(fs::os::unix::fs::symlink(target, self.place(path.as_ref())?)?)
    }

    /// Makes a place to mount something, unless the image has it. So the mount leaves no trace in a layer.
    pub fn stub(&mut self, path: impl AsRef<Path>, is_directory: bool) -> Result<()> {
        let real = self.view.resolve(path.as_ref())?;
        match self.view.get(&real) {
            Some(_) => Ok(()),
            None if is_directory => Ok(fs::create_dir_all(self.place(&real)?)?),
            None => self.write(real, ""),
        }
    }

    /// Whether a path of an upper directory is only here because of these fittings.
    pub fn owns(&self, path: &Path) -> bool {
        self.own.iter().any(|own| path.starts_with(own))
    }

    /// Takes the added CAs out of the bundles that a command changed in this upper directory.
    pub fn distrust(&self, upper: &Path) -> Result<()> {
        let (files, added) = (Files::under(upper)?, String::from_utf8_lossy(&self.trusted));
        for bundle in self
            .bundles
            .iter()
            .filter(|bundle| files.kind(bundle).is_ok_and(|kind| kind == repro_sandbox::Kind::File))
        {
            let text = String::from_utf8_lossy(&files.read(bundle, MAX_BUNDLE_BYTES)?).into_owned();
            text.contains(&*added)
                .then(|| files.write(bundle, text.replacen(&*added, "", 1).as_bytes()))
                .transpose()?;
        }
        Ok(())
    }
}
