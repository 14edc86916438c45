//! Small images, and Debian's docker-registry on loopback.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use repro_envs::image::ARCHITECTURE;
use repro_model::Digest;
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

use super::shared::or_skip;
use super::{Finished, Project, Run, Running};

pub const LOGIN: &str = "ci:open-sesame";

/// Returns whether this machine has all of these programs, and reports a skipped test if it does not.
pub fn has(programs: &str) -> bool {
    let find = |name| {
        ["/usr/bin", "/bin"].iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists())
    };
    programs.split(' ').all(|name| or_skip(find(name), name).is_some())
}

/// Builds a layer's tar archive. Each member is `PATH/`, `PATH=CONTENT`, `PATH->TARGET` for a symbolic link,
/// `PATH=>TARGET` for a hard link, or `PATH!` for a device.
pub fn layer(members: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for member in members {
        let (kind, path, rest) =
            match (member.split_once("->"), member.split_once("=>"), member.split_once('=')) {
                (Some((path, target)), ..) => (EntryType::Symlink, path, target),
                (_, Some((path, target)), _) => (EntryType::Link, path, target),
                (.., Some((path, content))) => (EntryType::Regular, path, content),
                _ if member.ends_with('!') => (EntryType::Char, member.trim_end_matches('!'), ""),
                _ => (EntryType::Directory, *member, ""),
            };
        let content = if kind.is_file() { rest } else { "" };
        let target = if kind.is_file() { "" } else { rest };
        add(&mut tar, kind, path, target, content.as_bytes());
    }
    tar.into_inner().unwrap()
}

/// Appends a member. It writes the names straight into the header, because the `tar` crate refuses hostile ones.
fn add(tar: &mut tar::Builder<Vec<u8>>, kind: EntryType, path: &str, target: &str, content: &[u8]) {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000_000);
    header.set_size(content.len() as u64);
    header.set_cksum();
    tar.append(&header, content).unwrap();
}

/// A layer with `sh` and the usual small programs, and with no git, bash, Node or C library.
pub static BUSYBOX: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let users = "etc/passwd=root:x:0:0::/root:/bin/sh\nbuilder:x:1234:99::/home/builder:/bin/sh\n";
    let start = layer(&["bin/", "etc/", "root/", "tmp/", users, "etc/group=root:x:0:\nstaff:x:99:\n"]);
    // The last 1,024 bytes mark the end of the archive, and more members follow.
    let mut tar = tar::Builder::new(start[..start.len() - 1024].to_vec());
    add(&mut tar, EntryType::Regular, "bin/busybox", "", &fs::read("/bin/busybox").unwrap());
    for name in
        Command::new("busybox").arg("--list").finish().stdout.lines().filter(|name| *name != "busybox")
    {
        add(&mut tar, EntryType::Symlink, &format!("bin/{name}"), "busybox", b"");
    }
    tar.into_inner().unwrap()
});

/// An OCI layout.
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn put(&self, kind: &str, bytes: &[u8]) -> Value {
        let digest = Digest::of(bytes);
        fs::create_dir_all(self.0.join("blobs/sha256")).unwrap();
        fs::write(self.blob(digest), bytes).unwrap();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len()})
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }

    /// Writes an image and returns its manifest's descriptor. To cover both formats, the second of exactly two layers
    /// is compressed with zstd, and every other layer with gzip.
    pub fn image(&self, layers: &[&[u8]], config: Value, architecture: &str) -> Value {
        let pack = |(index, plain): (usize, &&[u8])| match (index, layers.len()) {
            (1, 2) => self.put("layer.v1.tar+zstd", &zstd::encode_all(*plain, 1).unwrap()),
            _ => {
                let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(plain).unwrap();
                self.put("layer.v1.tar+gzip", &gzip.finish().unwrap())
            }
        };
        let rootfs = json!({"type": "layers", "diff_ids": layers.iter().map(Digest::of).collect::<Vec<_>>()});
        let config = json!({"os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs, "history": vec![json!({}); layers.len()]});
        let mut own = self.manifest(&config, layers.iter().enumerate().map(pack).collect());
        own["platform"] = json!({"os": "linux", "architecture": architecture});
        own
    }

    pub fn manifest(&self, config: &Value, layers: Vec<Value>) -> Value {
        let config = self.put("config.v1+json", config.to_string().as_bytes());
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        self.put("manifest.v1+json", manifest.to_string().as_bytes())
    }

    pub fn index(&self, manifests: &[Value]) -> Value {
        let index = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": manifests});
        self.put("index.v1+json", index.to_string().as_bytes())
    }

    /// Makes the descriptor the layout's only image, with the tag `latest`.
    pub fn holding(self, mut descriptor: Value) -> Self {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        fs::write(self.0.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        fs::write(
            self.0.join("index.json"),
            json!({"schemaVersion": 2, "manifests": [descriptor]}).to_string(),
        )
        .unwrap();
        self
    }

    /// Returns the image's name in the form that skopeo and `repro.toml` take.
    pub fn name(&self) -> String {
        format!("oci:{}:latest", self.0.display())
    }
}

impl Project {
    pub fn layout(&self, name: &str) -> Layout {
        Layout(self.folder.path().join(name))
    }

    /// Writes a layout beside the project, whose image has busybox and then these layers.
    pub fn image(&self, name: &str, layers: &[&[u8]], config: Value) -> Layout {
        let layout = self.layout(name);
        let image = layout.image(&[&[BUSYBOX.as_slice()], layers].concat(), config, ARCHITECTURE);
        layout.holding(image)
    }

    pub fn stand_in(&self, name: &str, source: &str) -> &Self {
        self.write("repro.toml", format!("[images]\n\"{name}\" = \"{source}\"\n"))
    }

    /// Makes a busybox image stand in for the image `box`.
    pub fn boxed(self) -> Self {
        self.stand_in("box", &self.image("box", &[], json!({})).name());
        self
    }
}

/// A running docker-registry that requires [`LOGIN`].
pub struct Registry {
    pub address: String,
    pub storage: TempDir,
    _running: Running,
}

impl Registry {
    pub fn start() -> Self {
        let storage = tempfile::tempdir().unwrap();
        let users = storage.path().join("users");
        let settings = storage.path().join("config.yml");
        Command::new("htpasswd").args(["-BbcC", "4"]).arg(&users).args(LOGIN.split(':')).finish().code(0);
        let text = json!({
            "version": "0.1",
            "log": {"accesslog": {"disabled": true}},
            "http": {"addr": "127.0.0.1:0"},
            "storage": {"filesystem": {"rootdirectory": storage.path()}},
            "auth": {"htpasswd": {"realm": "test", "path": users}},
        });
        fs::write(&settings, text.to_string()).unwrap();
        let running = Command::new("docker-registry").arg("serve").arg(settings).start();
        let said = running.wait_for("listening on ").printed();
        let address = said.split("listening on ").nth(1).unwrap().split('"').next().unwrap().into();
        Self { address, storage, _running: running }
    }

    /// Pushes the layout's image with skopeo, for all its platforms.
    pub fn push(&self, layout: &Layout, name: &str) {
        skopeo(&format!(
            "copy --all --preserve-digests --dest-tls-verify=false --dest-creds {LOGIN} {} docker://{}/{name}",
            layout.name(),
            self.address
        ));
    }

    /// Pulls the image into the layout with skopeo.
    pub fn pull(&self, name: &str, layout: &Layout) {
        skopeo(&format!(
            "copy --src-tls-verify=false --src-creds {LOGIN} docker://{}/{name} {}",
            self.address,
            layout.name()
        ));
    }

    /// Writes Docker's credential file, where the project's commands look for it.
    pub fn log_in(&self, project: &Project) {
        // The value is `LOGIN` in base64.
        let auths = json!({"auths": {&self.address: {"auth": "Y2k6b3Blbi1zZXNhbWU="}}});
        fs::write(project.folder.path().join("config.json"), auths.to_string()).unwrap();
    }
}

#[track_caller]
pub fn skopeo(arguments: &str) -> Finished {
    Command::new("skopeo").arg("--insecure-policy").args(arguments.split(' ')).finish().code(0)
}

/// Unpacks the image `latest` with umoci, and returns the folder of its files.
#[track_caller]
pub fn unpack(layout: &Layout) -> PathBuf {
    let image = format!("{}:latest", layout.0.display());
    let bundle = layout.0.with_extension("bundle");
    Command::new("umoci").args(["unpack", "--rootless", "--image", &image]).arg(&bundle).finish().code(0);
    bundle.join("rootfs")
}
