//! Container images. Each of their layers becomes a tree, so they share the store with everything else.

mod archive;
mod changes;
mod local;
mod manifest;
mod system;
mod unpack;
mod view;
mod write;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use repro_cache::{Content, Entry, Lease, Node, Tree};
use repro_model::{Digest, Image, LayerId, LockedImage, RootfsId};
use tracing::info_span;

pub(crate) use self::archive::{Archive, as_unpack_error};
pub use self::changes::Changes;
use self::local::Local;
use self::manifest::Source;
pub use self::manifest::{MAX_DOCUMENT_BYTES, Repository};
pub use self::system::User;
pub use self::view::{Lookup, View};
pub use self::write::{Layout, Written, write_tar};
pub use crate::base::ARCHITECTURE;
pub use crate::image_name::{ImageName, unversioned};
use crate::{Error, Result, Session};

/// The version of the unpacking. Raise it with any change to the tree that an image's layer becomes.
const RECIPE: u32 = 2;
/// The file that describes an image. Its tree also has an empty file that is named after the [`RECIPE`].
const DESCRIPTION: &str = "image.json";
/// The most layers of an image that are mounted. An overlay takes about 80, and a job adds some of its own.
const MAX_MOUNTED: usize = 40;

/// An image whose layers the lease holds.
struct StoredImage {
    image: Image,
    /// The tree that holds the image's [`DESCRIPTION`].
    description: Digest,
}

impl Session<'_> {
    /// Pulls the image as the lock pins it for `cell`, unless it is stored already. The lease holds it.
    pub fn pull(
        &self,
        cell: &str,
        name: &ImageName,
        repository: &dyn Repository,
    ) -> Result<(Image, LockedImage)> {
        let shown = &name.to_string();
        let _span = info_span!("image", name = shown).entered();
        let _lock = self.exclusively(&format!("image {shown}"), shown)?;
        let source = Source { repository, shown, observer: self.observer };
        let pin = match (self.pins.image(shown), name.version().parse()) {
            (Some(pin), _) => pin,
            (None, _) if self.pins.policy.locked => {
                return Err(Error::NotLocked(format!("the image {shown}")));
            }
            (None, Ok(digest)) => LockedImage { digest, unpacked: Default::default() },
            (None, Err(_)) => {
                self.require_network(format!("the image {shown}"))?;
                self.task(format!("Looking up {shown}"))?;
                LockedImage {
                    digest: Digest::of(source.manifest(name.version())?),
                    unpacked: Default::default(),
                }
            }
        };
        let found = match self.stored(&pin, shown)? {
            Some(found) => found,
            None => {
                self.require_network(format!("the image {shown}"))?;
                self.import(source, pin.digest)?
            }
        };
        self.pin(cell, shown, pin, found)
    }

    /// Loads an image from a layout or an archive. The lock calls it `shown`, and its pin changes whenever the
    /// file does.
    pub fn load(
        &self,
        cell: &str,
        shown: &str,
        path: &Path,
        tag: Option<&str>,
    ) -> Result<(Image, LockedImage)> {
        let _span = info_span!("image", name = shown).entered();
        let _lock = self.exclusively(&format!("image {shown}"), shown)?;
        let known = self.pins.image(shown);
        // The file's identity names the stored image, so that an unchanged archive is not read again.
        let stamp = fs_err::metadata(path).ok().filter(|found| found.is_file()).map(|found| {
            let stamp = (path, tag, found.ino(), found.len(), found.ctime(), found.ctime_nsec());
            format!("image/file/{RECIPE}/{}", Digest::of(format!("{stamp:?}")).hex())
        });
        let unchanged = stamp.as_ref().map(|name| self.lease.find(name)).transpose()?.flatten();
        let found = match (unchanged, known.as_ref().filter(|_| !path.exists())) {
            (Some(named), _) => self.load_description(named.content.digest(), shown)?,
            (None, Some(pin)) => self.stored(pin, shown)?,
            (None, None) => None,
        };
        let found = match found {
            Some(found) => found,
            None => self.import_local(shown, path, tag)?,
        };
        if let Some(name) = stamp {
            self.lease.set_name(&name, Content::Tree(found.description))?;
        }
        let digest = found.image.digest.unwrap_or(found.description);
        match known.filter(|pin| pin.digest == digest) {
            None if self.pins.policy.locked => {
                Err(Error::NotLocked(format!("the image {shown}, as it is now")))
            }
            pin => self.pin(
                cell,
                shown,
                pin.unwrap_or(LockedImage { digest, unpacked: Default::default() }),
                found,
            ),
        }
    }

    /// Loads every image of an archive that a step has made, with its names. Nothing is pinned.
    pub fn load_unpinned(&self, path: &Path) -> Result<Vec<(Image, Vec<String>)>> {
        const SHOWN: &str = "the archive's image";
        let all = Local::names_in(self.lease, path)
            .map_err(|cause| Error::Unavailable(format!("the archive cannot be read: {cause}")))?;
        let is_alone = all.len() == 1;
        let load = |names: Vec<String>| {
            let tag = names.first().filter(|_| !is_alone);
            Ok((self.import_local(SHOWN, path, tag.map(String::as_str))?.image, names))
        };
        all.into_iter().map(load).collect()
    }

    fn import_local(&self, shown: &str, path: &Path, tag: Option<&str>) -> Result<StoredImage> {
        let unreadable = |cause| Error::Unavailable(format!("the image {shown} cannot be read: {cause}"));
        let local = Local::open(self.lease, path, tag).map_err(unreadable)?;
        match self.stored(&LockedImage { digest: local.digest(), unpacked: Default::default() }, shown)? {
            Some(stored) => Ok(stored),
            None => {
                self.import(Source { repository: &local, shown, observer: self.observer }, local.digest())
            }
        }
    }

    /// Records the image in the lock. The returned pin is for a run record, so it covers only this architecture.
    fn pin(
        &self,
        cell: &str,
        shown: &str,
        mut pin: LockedImage,
        stored: StoredImage,
    ) -> Result<(Image, LockedImage)> {
        pin.unpacked.insert(ARCHITECTURE.into(), stored.description);
        if let Some(warning) = self.pins.record_image(cell, shown, &pin)? {
            self.warn(warning);
        }
        pin.unpacked.retain(|architecture, _| architecture == ARCHITECTURE);
        Ok((stored.image, pin))
    }

    /// Finds the pinned image in the store or on its server. A tree that only the lock names is not recorded
    /// under the image's digest, so that one project's lock cannot choose another's image.
    fn stored(&self, pin: &LockedImage, shown: &str) -> Result<Option<StoredImage>> {
        if let Some(own) = self.lease.find(&name_of(pin.digest))? {
            return self.load_description(own.content.digest(), shown);
        }
        let Some(&tree) = pin.unpacked.get(ARCHITECTURE) else { return Ok(None) };
        // An earlier recipe lost the files' owners, so its trees serve only where the image cannot be pulled again.
        let is_usable = self.pins.policy.offline
            || self.lease.obtain(&[Content::Tree(tree)], &self.server_meter(shown))?
                && self.lease.store().read_tree(tree)?.get(recipe_mark().as_ref()).is_some();
        if is_usable { self.load_description(tree, shown) } else { Ok(None) }
    }

    /// Loads the image that `tree` describes, if the store or its server has all its layers.
    fn load_description(&self, tree: Digest, shown: &str) -> Result<Option<StoredImage>> {
        let store = self.lease.store();
        let meter = self.server_meter(shown);
        if !self.lease.obtain(&[Content::Tree(tree)], &meter)? {
            return Ok(None);
        }
        let text = View::from(store.read_tree(tree)?).read(store, DESCRIPTION)?.unwrap_or_default();
        let Ok(image) = serde_json::from_slice::<Image>(&text) else { return Ok(None) };
        let all: Vec<Content> =
            image.layers.iter().map(|layer| layer.0).chain([tree]).map(Content::Tree).collect();
        if !self.lease.obtain(&all, &meter)? {
            return Ok(None);
        }
        for content in all {
            let name = format!("layer/locked/{}", content.digest().hex());
            if self.lease.find(&name)?.is_none() {
                self.lease.set_name(&name, content)?;
            }
        }
        Ok(Some(StoredImage { image, description: tree }))
    }

    /// Unpacks the image with this digest into the store.
    fn import(&self, source: Source, digest: Digest) -> Result<StoredImage> {
        let contents = source.contents(&source.manifest(&digest.to_string())?)?;
        let layers = self.unpack(source, &contents.layers)?;
        let image = Image {
            layers,
            config: contents.config,
            author: contents.author,
            base: None,
            digest: Some(digest),
        };
        let batch = self.lease.batch()?;
        let file = |name: &str, content: &str| {
            let (digest, size) = batch.add(content.as_bytes())?;
            Result::<_>::Ok(Entry::new(name, Node::File { mode: 0o644, size, digest, crc: None }))
        };
        let files =
            vec![file(DESCRIPTION, &serde_json::json!(image).to_string())?, file(&recipe_mark(), "")?];
        let tree = batch.add_tree(&Tree::new(files)?)?;
        batch.commit(Content::Tree(tree))?;
        self.lease.set_name(&name_of(digest), Content::Tree(tree))?;
        Ok(StoredImage { image, description: tree })
    }
}

fn recipe_mark() -> String {
    format!("recipe-{RECIPE}")
}

fn name_of(digest: Digest) -> String {
    format!("image/{RECIPE}/{ARCHITECTURE}/{}", digest.hex())
}

/// Returns an equivalent stack that an overlay accepts: a repeated layer keeps only its top place, and the
/// lowest layers are merged if there are too many.
pub fn mountable(lease: &Lease, layers: &[LayerId]) -> Result<Vec<LayerId>> {
    let last = |(index, layer): (usize, &LayerId)| (!layers[index + 1..].contains(layer)).then_some(*layer);
    let mut layers: Vec<LayerId> = layers.iter().enumerate().filter_map(last).collect();
    while layers.len() > MAX_MOUNTED {
        let lowest: Vec<LayerId> = layers.drain(..MAX_MOUNTED).collect();
        let name = format!("layer/merged/{}", RootfsId::of(&lowest).0.hex());
        let merged = match lease.find(&name)? {
            Some(known) => known.content.digest(),
            None => lease.add_tree(&Tree::new(View::of(lease.store(), &lowest)?.within("".as_ref()))?)?,
        };
        lease.set_name(&name, Content::Tree(merged))?;
        layers.insert(0, LayerId(merged));
    }
    Ok(layers)
}
