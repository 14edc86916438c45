//! Finds what a step installed, from the files that it wrote.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use repro_cache::Store;
use repro_envs::Layer;
use repro_envs::image::View;
use repro_recorder::{Distribution, Installed};
use repro_sandbox::Files;

const DPKG_STATUS: &str = "/var/lib/dpkg/status";
const MAX_FILE_BYTES: u64 = 64 << 20;
/// File times come from a coarse clock, which lags by up to this much.
const TICK: Duration = Duration::from_millis(10);

/// The files that a sandbox has written since a moment.
pub struct NewFiles<'a> {
    pub files: &'a Files,
    /// The host's folders that hold everything which the sandbox can write.
    pub folders: Vec<PathBuf>,
    /// The packages of these layers, and of this image, were there before.
    pub layers: &'a [Layer],
    pub image: Option<(&'a View, &'a Store)>,
    pub since: SystemTime,
}

impl NewFiles<'_> {
    fn is_new(&self, found: &std::fs::Metadata) -> bool {
        UNIX_EPOCH + Duration::new(found.ctime().cast_unsigned(), found.ctime_nsec() as u32) + TICK
            >= self.since
    }

    /// Calls `read` for each new file whose folder's path ends with `folder_end`.
    fn find<T>(&self, folder_end: &str, read: impl Fn(&Files, &Path) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        for root in &self.folders {
            let Ok(files) = Files::under(root) else { continue };
            let may_hold = |entry: &walkdir::DirEntry| {
                entry.file_name() != ".git" && entry.file_name() != "node_modules"
            };
            for entry in walkdir::WalkDir::new(root).into_iter().filter_entry(may_hold).flatten() {
                let is_wanted = entry
                    .path()
                    .parent()
                    .is_some_and(|folder| folder.to_string_lossy().ends_with(folder_end));
                // A layer that was copied in has new files too, with the time that all of a layer's have.
                let is_installed = |found: std::fs::Metadata| {
                    self.is_new(&found) && found.mtime() != repro_cache::LAYER_MTIME.seconds
                };
                if is_wanted && entry.metadata().is_ok_and(is_installed) {
                    found.extend(entry.path().strip_prefix(root).ok().and_then(|path| read(&files, path)));
                }
            }
        }
        found
    }
}

fn text(files: &Files, path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&files.read(path, MAX_FILE_BYTES).ok()?).into())
}

impl Installed for NewFiles<'_> {
    fn distributions(&self) -> Vec<Distribution> {
        self.find(".dist-info", |files, path| {
            let folder = path.parent().filter(|_| path.ends_with("INSTALLER"))?;
            // A distribution that conda installed, or that came from a folder or a URL, did not come from an index.
            if text(files, path)?.starts_with("conda") || files.kind(&folder.join("direct_url.json")).is_ok()
            {
                return None;
            }
            let (name, version) = folder.file_stem()?.to_str()?.rsplit_once('-')?;
            let wheel = text(files, &folder.join("WHEEL"))?;
            let tags =
                wheel.lines().filter_map(|line| line.strip_prefix("Tag: ")).map(String::from).collect();
            Some(Distribution { name: name.into(), version: version.into(), tags })
        })
    }

    fn conda_records(&self) -> Vec<serde_json::Value> {
        self.find("/conda-meta", |files, path| {
            let record: serde_json::Value = serde_json::from_str(&text(files, path)?).ok()?;
            Some(["url", "sha256", "size"].into_iter().map(|name| (name, record[name].clone())).collect())
        })
    }

    fn debs(&self) -> BTreeSet<[String; 3]> {
        let files = self.files;
        let path = Path::new(DPKG_STATUS);
        let status = files.metadata(path).is_ok_and(|found| self.is_new(&found)).then(|| text(files, path));
        let status = status.flatten().unwrap_or_default();
        let identity = |stanza: &str| {
            let field = |label| stanza.lines().find_map(|line| line.strip_prefix(label)).map(String::from);
            field("Status: ").filter(|status| status.ends_with(" installed"))?;
            Some([field("Package: ")?, field("Version: ")?, field("Architecture: ")?])
        };
        let of_image = self
            .image
            .filter(|_| !status.is_empty())
            .and_then(|(view, store)| view.text(store, DPKG_STATUS).ok());
        let of_image: BTreeSet<_> = of_image.unwrap_or_default().split("\n\n").filter_map(identity).collect();
        let is_new = |package: &[String; 3]| {
            let mut of_layers = self.layers.iter().flat_map(|layer| &layer.packages);
            !of_image.contains(package)
                && !of_layers.any(|own| [&own.name, &own.version, &own.build] == package.each_ref())
        };
        status.split("\n\n").filter_map(identity).filter(is_new).collect()
    }
}
