//! The little that a sandbox needs from outside its layers, such as how to resolve names and which CAs to trust.
//! It lies in a directory above them, and no digest covers it.

use std::fs::Permissions;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Entry, Lease, Node, Ownership, Store};
use repro_model::RUNNER_ID;
use repro_sandbox::{Files, HOSTNAME, SANDBOX_ADDRESS};
use rustix::fs::OFlags;

use crate::image::{Lookup, View};
use crate::indexes::SETTINGS_FILES;
use crate::keystore::keystore;
use crate::{ClientSettings, Result, defaults};

/// The bundle of the CAs that a base trusts.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The bundle that commands in an image trust. It is a separate file, because an image may have no bundle, or
/// replace it at any time.
pub const IMAGE_TRUST: &str = "/etc/repro/trust.pem";
/// Some tools bring their own CAs, and trust others only if one of these names them.
pub const TRUST_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "MAMBA_SSL_VERIFY",
];
/// The paths at which distributions keep their bundles.
const BUNDLES: [&str; 4] =
    [CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
/// Each Java of a layer has a link to this.
const JAVA_TRUST: &str = "/etc/repro/cacerts";
const WGETRC: &str = "/etc/repro/wgetrc";
const MAX_BUNDLE_BYTES: u64 = 16 << 20;

/// The recorder, which answers DNS queries and requests in place of the host's network.
#[derive(Clone, Copy)]
pub struct Gateway<'a> {
    pub address: Ipv4Addr,
    /// The certificate of its CA, in PEM.
    pub authority: &'a str,
}

pub struct RuntimeOverlay {
    pub directory: PathBuf,
    /// The files of the image below. It is empty for a base, whose layout is known.
    pub view: View,
    /// The paths that this overlay adds. They never enter a built image, even if a command changes them.
    own: Vec<PathBuf>,
    /// The image's bundles to which CAs were added.
    bundles: Vec<PathBuf>,
    /// The added CAs, in PEM.
    trusted: Vec<u8>,
}

impl RuntimeOverlay {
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
        let mut overlay = Self {
            directory: lease.directory("runtime_overlay")?,
            view,
            own: Vec::new(),
            bundles: Vec::new(),
            trusted,
        };
        // On the host's network the sandbox has no card of its own.
        let own_address = if gateway.is_some() { SANDBOX_ADDRESS } else { Ipv4Addr::new(127, 0, 1, 1) };
        overlay.write("/etc/hostname", format!("{HOSTNAME}\n"))?;
        overlay.write(
            "/etc/hosts",
            format!(
                "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{own_address} {HOSTNAME}\n"
            ),
        )?;
        overlay.write("/etc/resolv.conf", resolver)?;
        overlay.write(JAVA_TRUST, keystore(&String::from_utf8_lossy(&overlay.trusted)))?;
        Ok(overlay)
    }

    /// Writes the overlay for the base that is checked out at `base`.
    pub fn of_base(lease: &Lease, base: &Path, gateway: Option<Gateway>) -> Result<Self> {
        let mut overlay = Self::new(lease, View::default(), gateway)?;
        // That file comes with the runner's git-lfs.
        let mut settings = String::from("[include]\n\tpath = /etc/gitconfig-lfs\n");
        if gateway.is_some() {
            // The recorder carries neither ssh nor git's own protocol, so git is told to use https.
            let site = defaults::GITHUB;
            let host = defaults::GITHUB.trim_start_matches("https://");
            let forms = [format!("git@{host}:"), format!("ssh://git@{host}/"), format!("git://{host}/")];
            let lines = forms.map(|form| format!("\tinsteadOf = {form}\n")).concat();
            // The runner's git is new on any Ubuntu, and the recorder can date branches only in this version.
            settings += "[protocol]\n\tversion = 2\n";
            settings += &format!("[url \"{site}/\"]\n{lines}");
        }
        overlay.write("/etc/gitconfig", settings)?;
        let own = Files::under(base)?.read(CA_BUNDLE.as_ref(), MAX_BUNDLE_BYTES);
        let trusted = overlay.trusted.clone();
        overlay.write(CA_BUNDLE, [own.unwrap_or_default(), trusted.clone()].concat())?;
        // From here `update-ca-certificates` puts them back, if a step has it rebuild the bundle.
        overlay.write("/usr/local/share/ca-certificates/host.crt", trusted)?;
        Ok(overlay)
    }

    /// Writes the overlay for an image that has these files.
    pub fn of_image(lease: &Lease, view: View, gateway: Option<Gateway>) -> Result<Self> {
        let mut overlay = Self::new(lease, view.clone(), gateway)?;
        let store = lease.store();
        let mut trust = None;
        for path in BUNDLES {
            if let Some(own) = view.read(store, path)? {
                let real = view.resolve(path.as_ref())?;
                let all = [own, overlay.trusted.clone()].concat();
                fs::write(overlay.place(&real)?, &all)?;
                // The bundle is still the image's file, so it moves out of `own`. `remove_added_cas` removes the added
                // CAs.
                overlay.bundles.extend(overlay.own.pop());
                trust.get_or_insert(all);
            }
        }
        overlay.stub("/etc/repro", true)?;
        overlay.write(IMAGE_TRUST, trust.unwrap_or(overlay.trusted.clone()))?;
        overlay.write(
            WGETRC,
            format!("{}\nca_certificate = {IMAGE_TRUST}\n", view.text(store, "/etc/wgetrc")?),
        )?;
        if view.find("/etc/apt").is_some() {
            // A sandbox may have only one id, and then apt cannot drop its privileges to download.
            let settings =
                format!("APT::Sandbox::User \"root\";\nAcquire::https::CaInfo \"{IMAGE_TRUST}\";\n");
            overlay.write("/etc/apt/apt.conf.d/00repro-run", settings)?;
        }
        for path in ["/proc", "/sys", "/dev", repro_sandbox::RUNTIME_DIRECTORY] {
            overlay.stub(path, true)?;
        }
        Ok(overlay)
    }

    /// Points pip, uv and npm at the user's indexes. An image that has such a settings file keeps its own.
    pub fn with_clients(mut self, settings: &ClientSettings) -> Result<Self> {
        for (client, path) in SETTINGS_FILES {
            if let Some(text) = settings.get(client).filter(|_| self.view.find(path).is_none()) {
                self.write(path, text)?;
            }
        }
        Ok(self)
    }

    /// Lists the variables that make a command in an image trust the added CAs.
    pub fn variables() -> impl Iterator<Item = (String, String)> {
        let all =
            TRUST_VARIABLES.into_iter().map(|name| (name, IMAGE_TRUST)).chain([("SYSTEM_WGETRC", WGETRC)]);
        all.map(|(name, value)| (name.into(), value.into()))
    }

    /// Adds the `runner` user and `sudo`, so that a job can run in the image.
    pub fn add_runner(&mut self, store: &Store, home: &str) -> Result<()> {
        for (file, rest) in
            [("/etc/passwd", format!("{RUNNER_ID}::{home}:/bin/sh")), ("/etc/group", String::new())]
        {
            let known = Some(self.view.text(store, file)?).filter(|text| !text.is_empty());
            let root = || format!("root:x:0:{}\n", if rest.is_empty() { "" } else { "0::/root:/bin/sh" });
            self.write(file, format!("runner:x:{RUNNER_ID}:{rest}\n{}", known.unwrap_or_else(root)))?;
        }
        self.link("/usr/local/bin/sudo", repro_sandbox::SUDO)
    }

    /// Makes the folders that lead to a path, through the image's links, and returns its place on the host.
    fn place(&mut self, path: &Path) -> Result<PathBuf> {
        let real = self.view.locate(path)?;
        let mut level = PathBuf::new();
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

    pub fn write_program(&mut self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let place = self.place(path.as_ref())?;
        fs::write(&place, content)?;
        Ok(fs::set_permissions(place, Permissions::from_mode(0o755))?)
    }

    /// Changes a file that this overlay has already. It keeps its owner.
    pub fn rewrite(&self, path: &str, content: &str) -> std::io::Result<()> {
        fs::write(self.directory.join(self.view.locate(path.as_ref())?), content)
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        Ok(fs::os::unix::fs::symlink(target, self.place(path.as_ref())?)?)
    }

    /// Creates a mount point unless the image has one, so that the mount leaves no trace in a layer.
    pub fn stub(&mut self, path: impl AsRef<Path>, is_directory: bool) -> Result<()> {
        let real = self.view.resolve(path.as_ref())?;
        match self.view.get(&real) {
            Some(_) => Ok(()),
            None if is_directory => Ok(fs::create_dir_all(self.place(&real)?)?),
            None => self.write(real, ""),
        }
    }

    /// Adds text to the end of a file that this overlay or the image has, if either does.
    pub fn append(&mut self, store: &Store, path: &str, text: &str) -> Result<()> {
        let own =
            Files::under(&self.directory)?.read(&self.view.locate(path.as_ref())?, MAX_BUNDLE_BYTES).ok();
        let start = own.map_or_else(|| self.view.read(store, path), |own| Ok(Some(own)))?;
        self.write(path, [&start.unwrap_or_default(), text.as_bytes()].concat())
    }

    /// Gives the files the owners that the image has for them. Call it once all are written.
    pub fn give_owners(&self, ownership: Ownership) -> Result<()> {
        let mut entries = Vec::new();
        for found in walkdir::WalkDir::new(&self.directory).min_depth(1) {
            let found = found.map_err(std::io::Error::from)?;
            let path = found.path().strip_prefix(&self.directory).unwrap_or(found.path());
            // Only whether it is a link matters here.
            let node = if found.path_is_symlink() {
                Node::Link(PathBuf::new())
            } else {
                Node::Directory { mode: 0, opaque: false }
            };
            entries.push(Entry {
                owner: self.view.get(path).and_then(|below| below.owner.clone()),
                ..Entry::new(path, node)
            });
        }
        Ok(ownership.give_all(&entries, &self.directory)?)
    }

    /// Whether a path of an upper directory is only here because of this overlay.
    pub fn owns(&self, path: &Path) -> bool {
        self.own.iter().any(|own| path.starts_with(own))
    }

    /// Takes the added CAs out of the bundles that a command changed in this upper directory.
    pub fn remove_added_cas(&self, upper: &Path) -> Result<()> {
        let files = Files::under(upper)?;
        let added = String::from_utf8_lossy(&self.trusted);
        for bundle in self
            .bundles
            .iter()
            .filter(|bundle| files.kind(bundle).is_ok_and(|kind| kind == repro_sandbox::Kind::File))
        {
            let text = String::from_utf8_lossy(&files.read(bundle, MAX_BUNDLE_BYTES)?).into_owned();
            if text.contains(&*added) {
                // The file is written in place, so that it keeps its owner.
                let file = files.resolve(bundle, OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW)?;
                std::fs::File::from(file).write_all(text.replacen(&*added, "", 1).as_bytes())?;
            }
        }
        Ok(())
    }
}
