//! Images on this machine: an OCI layout, or an archive of one or from `docker save`.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use fs_err::File;
use repro_cache::Lease;
use repro_model::Digest;
use serde_json::{Value, json};

use super::archive::plain;
use super::manifest::{MAX_DOCUMENT_BYTES, Repository};
use super::view::Lookup;
use super::write::REF_NAME;
use super::{ImageName, View};
use crate::compression::{check_growth, decompressed};
use crate::{NetworkError, Result};

/// The offset and the length of a file in an archive.
type Extent = (u64, u64);

pub struct Local {
    path: PathBuf,
    /// For an archive, the extent of each file and a view of its links. It is `None` for a folder.
    members: Option<(HashMap<PathBuf, Extent>, View)>,
    /// The paths of the blobs that are not named by their digests.
    blobs: HashMap<Digest, String>,
    /// The manifest or index of the image that is asked for.
    top: Vec<u8>,
}

impl Local {
    /// Opens the image with this tag. Without a tag, it takes the only image, or else `latest`.
    pub fn open(lease: &Lease, path: &Path, tag: Option<&str>) -> io::Result<Self> {
        let mut local = Self::index(lease, path)?;
        local.top = match (local.json("index.json"), local.json("manifest.json")) {
            (Ok(index), _) => {
                let names = |one: &Value| {
                    [REF_NAME, "io.containerd.image.name"].map(|key| one["annotations"][key].clone()).into()
                };
                let digest = choose(&index["manifests"], tag, names)?["digest"]
                    .as_str()
                    .and_then(|text| text.parse().ok());
                local.document(&blob_path(
                    digest.ok_or_else(|| io::Error::other("its index names no SHA-256 digest"))?,
                ))?
            }
            (_, Ok(saved)) => local.manifest_of(choose(&saved, tag, |one| {
                one["RepoTags"].as_array().cloned().unwrap_or_default()
            })?)?,
            (Err(cause), _) => {
                return Err(io::Error::other(format!(
                    "it is no OCI layout, and not from `docker save`: {cause}"
                )));
            }
        };
        Ok(local)
    }

    fn index(lease: &Lease, path: &Path) -> io::Result<Self> {
        let mut local = Self { path: path.into(), members: None, blobs: HashMap::new(), top: Vec::new() };
        if !fs_err::metadata(path)?.is_dir() {
            local.index_archive(lease)?;
        }
        Ok(local)
    }

    /// Lists the names of each image that `docker load` would find.
    pub fn names_in(lease: &Lease, path: &Path) -> io::Result<Vec<Vec<String>>> {
        let saved = Self::index(lease, path)?.json("manifest.json").unwrap_or(json!([{}]));
        let names = |one: &Value| serde_json::from_value(one["RepoTags"].clone()).unwrap_or_default();
        Ok(saved.as_array().into_iter().flatten().map(names).collect())
    }

    fn index_archive(&mut self, lease: &Lease) -> io::Result<()> {
        let mut file = File::open(&self.path)?;
        let mut start = Vec::new();
        file.by_ref().take(512).read_to_end(&mut start)?;
        // Members are read by seeking, so a compressed archive is first decompressed to a file.
        if start.get(257..262) != Some(b"ustar") {
            let size = file.metadata()?.len();
            let mut whole = decompressed(BufReader::new(File::open(&self.path)?))?;
            self.path = lease.directory("archive").map_err(io::Error::other)?.join("image.tar");
            let mut copy = File::create(&self.path)?;
            let mut length = 0;
            while let count @ 1.. = io::copy(&mut whole.by_ref().take(64 << 20), &mut copy)? {
                length += count;
                check_growth(size, length)?;
            }
        }
        let mut files = HashMap::new();
        let mut links = Vec::new();
        for member in tar::Archive::new(File::open(&self.path)?).entries_with_seek()? {
            let member = member.map_err(|_| io::Error::other("it is no tar archive, or is cut short"))?;
            let path = plain(&member.path()?)?;
            match member.link_name()? {
                Some(target) => {
                    links.push(repro_cache::Entry::new(path, repro_cache::Node::Link(target.into())))
                }
                None => _ = files.insert(path, (member.raw_file_position(), member.size())),
            }
        }
        self.members =
            Some((files, repro_cache::Tree::with_parents(links).map_err(io::Error::other)?.into()));
        Ok(())
    }

    fn file(&self, name: &str) -> io::Result<io::Take<std::fs::File>> {
        let Some((files, links)) = &self.members else {
            let file = repro_sandbox::Files::under(&self.path)?.open(name.as_ref())?;
            let size = file.metadata()?.len();
            return Ok(file.take(size));
        };
        let (start, size) = files
            .get(&links.resolve(name.as_ref())?)
            .ok_or_else(|| io::Error::other(format!("it has no {name}")))?;
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(*start))?;
        Ok(file.into_parts().0.take(*size))
    }

    fn document(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name)?.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn json(&self, name: &str) -> io::Result<Value> {
        Ok(serde_json::from_slice(&self.document(name)?)?)
    }

    /// Builds the manifest that `docker save` did not write before Docker 25. The image's configuration has the
    /// digests of its uncompressed layers.
    fn manifest_of(&mut self, saved: &Value) -> io::Result<Vec<u8>> {
        let name = saved["Config"].as_str().unwrap_or_default();
        let config = Digest::of(self.document(name)?);
        let mut layers = Vec::new();
        let digests: Vec<Digest> = serde_json::from_value(self.json(name)?["rootfs"]["diff_ids"].take())?;
        self.blobs.insert(config, name.into());
        for (index, mut digest) in digests.into_iter().enumerate() {
            let name = saved["Layers"][index].as_str().unwrap_or_default();
            // Some tools compress the layers, which changes their digests.
            if name.ends_with(".gz") {
                digest = Digest::of_reader(self.file(name)?)?.0;
            }
            layers.push(json!({"digest": digest, "size": self.file(name)?.limit()}));
            self.blobs.insert(digest, name.into());
        }
        Ok(json!({"config": {"digest": config, "size": 0}, "layers": layers}).to_string().into())
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.top)
    }
}

fn blob_path(digest: Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

fn choose<'v>(
    all: &'v Value,
    tag: Option<&str>,
    names: impl Fn(&Value) -> Vec<Value>,
) -> io::Result<&'v Value> {
    let names = |one| names(one).into_iter().filter_map(|name| Some(name.as_str()?.to_owned()));
    let all = all.as_array().map_or(&[][..], Vec::as_slice);
    let is_it = |name: String| {
        let wanted = tag.unwrap_or("latest");
        let whole = |text| ImageName::parse(text).ok();
        name == wanted
            || name.ends_with(&format!(":{wanted}"))
            || whole(&name).is_some_and(|name| Some(name) == whole(wanted))
    };
    match (all, tag) {
        ([first, rest @ ..], None)
            if rest.iter().all(|one| one["digest"].is_string() && one["digest"] == first["digest"]) =>
        {
            Ok(first)
        }
        _ => all.iter().find(|one| names(one).any(is_it)).ok_or_else(|| {
            let known = all.iter().flat_map(names).collect::<Vec<_>>().join(", ");
            io::Error::other(format!("it has no image `{}`, only: {known}", tag.unwrap_or("latest")))
        }),
    }
}

impl Repository for Local {
    fn manifest(&self, version: &str) -> Result<Vec<u8>, NetworkError> {
        match version.parse().ok().filter(|digest| *digest != self.digest()) {
            Some(digest) => {
                self.document(&blob_path(digest)).map_err(|cause| NetworkError::Refused(cause.to_string()))
            }
            None => Ok(self.top.clone()),
        }
    }

    fn blob(&self, digest: Digest) -> Result<Box<dyn Read + Send>, NetworkError> {
        let file = self.file(self.blobs.get(&digest).unwrap_or(&blob_path(digest)));
        Ok(Box::new(file.map_err(|cause| NetworkError::Refused(cause.to_string()))?))
    }
}
