//! Writes images in the OCI's format. The same image gives the same bytes.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use fs_err as fs;
use oci_spec::image::MediaType;
use rayon::prelude::*;
use repro_cache::{CAPABILITIES, Entry, LAYER_MTIME, LINKED, Meter, NewFile, Node, Owner, Store};
use repro_model::{Digest, Hasher, Image, LayerId};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tracing::{debug, info};

use super::archive::{OPAQUE_WHITEOUT, PAX_ATTRIBUTE, WHITEOUT};
use crate::base::ARCHITECTURE;
use crate::{Error, Result};

pub(super) const REF_NAME: &str = "org.opencontainers.image.ref.name";
const CREATED: &str = "1980-01-02T00:00:00Z";

/// A folder in the OCI's image layout.
pub struct Layout(PathBuf);

/// An image whose blobs are in a layout.
pub struct Written {
    pub manifest: (Digest, u64),
    /// The configuration's blob, whose digest Docker calls the image's id.
    pub config: (Digest, u64),
    pub layers: Vec<(Digest, u64)>,
}

/// Hashes the bytes that it passes on.
struct Hashing<W> {
    inner: W,
    hasher: Hasher,
}

impl<W> Hashing<W> {
    fn new(inner: W) -> Self {
        Self { inner, hasher: Hasher::default() }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Writes a tar archive. An entry with no owner is root's.
pub fn write_tar(store: &Store, entries: &[Entry], out: impl Write, meter: &dyn Meter) -> Result<()> {
    let mut tar = tar::Builder::new(out);
    let mut firsts = HashMap::new();
    for Entry { path, mtime, node, owner } in entries {
        let Owner { ids: (uid, gid), capabilities } = owner.as_deref().copied().unwrap_or_default();
        if let Some(capabilities) = capabilities {
            tar.append_pax_extensions([(&*format!("{PAX_ATTRIBUTE}{CAPABILITIES}"), &capabilities[..])])?;
        }
        let header = |kind, mode: u16, size| {
            // Readers take a pax header to belong to a member of the ustar format.
            let mut header = if capabilities.is_some() { Header::new_ustar() } else { Header::new_gnu() };
            header.set_entry_type(kind);
            header.set_mode((mode & !LINKED).into());
            header.set_size(size);
            header.set_uid(uid.into());
            header.set_gid(gid.into());
            header.set_mtime(mtime.unwrap_or(LAYER_MTIME).seconds.max(0).cast_unsigned());
            header
        };
        let mut mark =
            |path: PathBuf, kind, mode| tar.append_data(&mut header(kind, mode, 0), path, io::empty());
        match *node {
            _ if meter.should_stop() => return Err(Error::Interrupted),
            Node::Directory { mode, opaque } => {
                mark(path.join(""), EntryType::Directory, mode)?;
                if opaque {
                    mark(path.join(OPAQUE_WHITEOUT), EntryType::Regular, 0)?;
                }
            }
            Node::Deleted => {
                let name =
                    [WHITEOUT.as_ref(), path.file_name().unwrap_or_default()].join(std::ffi::OsStr::new(""));
                mark(path.with_file_name(name), EntryType::Regular, 0)?;
            }
            Node::Link(ref target) => {
                tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?
            }
            Node::File { mode, size, digest, .. } => {
                match (mode & LINKED != 0)
                    .then(|| *firsts.entry((digest, mode, owner)).or_insert(path))
                    .filter(|first| *first != path)
                {
                    Some(first) => tar.append_link(&mut header(EntryType::Link, mode, 0), path, first)?,
                    None => tar.append_data(
                        &mut header(EntryType::Regular, mode, size),
                        path,
                        store.open_object(digest)?,
                    )?,
                }
            }
        }
    }
    Ok(tar.into_inner()?.flush()?)
}

fn describe(kind: MediaType, (digest, size): (Digest, u64)) -> Value {
    json!({"mediaType": kind, "digest": digest, "size": size})
}

impl Layout {
    /// Opens or creates a layout. The folder must be a layout already, be empty, or not exist.
    pub fn at(folder: &Path) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!("{} cannot take an image: {cause}", folder.display()))
        };
        // `unusable` names the folder, so these calls do without `fs_err`.
        std::fs::create_dir_all(folder).map_err(|cause| unusable(&cause))?;
        if !folder.join("oci-layout").exists() && fs::read_dir(folder)?.next().is_some() {
            return Err(unusable(&"it has other files, and is no OCI layout"));
        }
        std::fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)
            .map_err(|cause| unusable(&cause))?;
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        Ok(Self(folder.into()))
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }

    /// Writes a file atomically, under `name` or else under its digest. Returns its digest and size.
    fn put(
        &self,
        name: Option<&str>,
        fill: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<(Digest, u64)> {
        let new = NewFile::beside(&self.0.join("blob"), 0o644)?;
        let digest = {
            let mut out = Hashing::new(BufWriter::with_capacity(256 << 10, new.file()));
            fill(&mut out)?;
            out.flush()?;
            out.hasher.finish()
        };
        let size = new.file().metadata()?.len();
        new.persist(&name.map_or(self.blob(digest), |name| self.0.join(name)))?;
        Ok((digest, size))
    }

    fn put_json(&self, name: Option<&str>, value: &Value) -> Result<(Digest, u64)> {
        self.put(name, |out| Ok(out.write_all(value.to_string().as_bytes())?))
    }

    /// Writes a layer with gzip. Returns its blob, and the digest of the uncompressed archive.
    fn put_layer(&self, store: &Store, layer: LayerId, meter: &dyn Meter) -> Result<((Digest, u64), Digest)> {
        let mut plain = layer.0;
        let blob = self.put(None, |out| {
            let mut packing = Hashing::new(flate2::write::GzEncoder::new(out, flate2::Compression::new(2)));
            write_tar(
                store,
                store.read_tree(layer.0)?.entries(),
                BufWriter::with_capacity(256 << 10, &mut packing),
                meter,
            )?;
            plain = packing.hasher.finish();
            packing.inner.finish()?;
            Ok(())
        })?;
        Ok((blob, plain))
    }

    pub fn add(&self, store: &Store, image: &Image, meter: &dyn Meter) -> Result<Written> {
        info!(layers = image.layers.len(), "writing an image");
        let layers = image.layers.par_iter().map(|layer| self.put_layer(store, *layer, meter));
        let (layers, plain): (Vec<_>, Vec<_>) = layers.collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let mut config = json!({
            "created": CREATED, "architecture": ARCHITECTURE, "os": "linux", "config": image.config,
            "rootfs": {"type": "layers", "diff_ids": plain},
            "history": vec![json!({"created": CREATED, "created_by": "repro"}); plain.len()],
        });
        if let Some(author) = &image.author {
            config["author"] = json!(author);
        }
        let config = self.put_json(None, &config)?;
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MediaType::ImageManifest, "config": describe(MediaType::ImageConfig, config),
            "layers": layers.iter().map(|blob| describe(MediaType::ImageLayerGzip, *blob)).collect::<Vec<_>>(),
        });
        Ok(Written { manifest: self.put_json(None, &manifest)?, config, layers })
    }

    /// Gives the image these names, and removes them from any other image in the layout.
    pub fn tag(&self, image: &Written, names: &[String]) -> Result<()> {
        let guard = fs::File::open(&self.0)?;
        debug!("locking the image layout");
        guard.lock()?;
        let damaged = |cause| Error::Invalid(format!("{}/index.json is damaged: {cause}", self.0.display()));
        let index = match fs::read(self.0.join("index.json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Value::Null),
            text => serde_json::from_slice(&text?),
        };
        let mut all = index.map_err(damaged)?["manifests"].as_array().cloned().unwrap_or_default();
        all.retain(|other| !names.iter().any(|name| other["annotations"][REF_NAME] == *name));
        all.extend(names.iter().map(|name| {
            let mut own = describe(MediaType::ImageManifest, image.manifest);
            own["annotations"] = json!({REF_NAME: name});
            own
        }));
        let index = json!({"schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": all});
        self.put_json(Some("index.json"), &index)?;
        Ok(())
    }

    /// Adds the file by which `docker load` reads an archive of this layout.
    pub fn describe_for_docker(&self, images: &[(Written, Vec<String>)]) -> Result<()> {
        let path = |(digest, _): &(Digest, u64)| format!("blobs/sha256/{}", digest.hex());
        let describe = |(image, names): &(Written, Vec<String>)| {
            let layers: Vec<String> = image.layers.iter().map(path).collect();
            json!({"Config": path(&image.config), "RepoTags": names, "Layers": layers})
        };
        self.put_json(Some("manifest.json"), &images.iter().map(describe).collect())?;
        Ok(())
    }
}
