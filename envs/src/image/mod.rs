//! Container images. Each of their layers becomes a tree, so they share the store with everything else.

mod archive;
mod changes;
mod local;
mod manifest;
mod name;
mod system;
mod unpack;
mod view;
mod write;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use repro_cache::{Content, Entry, Lease, Node, Tree};
use repro_model::{Digest, Image, LayerId, LockedImage, RootfsId};

pub(crate) use self::archive::{Archive, blame, check_growth, decompressed};
pub use self::changes::Changes;
use self::local::Local;
use self::manifest::Source;
pub use self::manifest::{MAX_DOCUMENT_BYTES, Repository};
pub use self::name::{ImageName, unversioned};
pub use self::system::User;
pub use self::view::{Lookup, View};
pub use self::write::{Layout, Written, write_tar};
pub use crate::debian::ARCHITECTURE;
use crate::{Error, Result, Session};

/// Raise it with any change to what a layer of an image becomes.
const RECIPE: u32 = 1;
/// The one file of the tree that describes an image.
const DESCRIPTION: &str = "image.json";
/// An overlay's list of layers holds about 80, and a job adds some of its own.
const MAX_MOUNTED: usize = 40;

impl Session<'_> {
    /// The image in a registry, as the lock pins it for `cell`. The lease holds it.
    pub fn pull(
        &self,
        cell: &str,
        name: &ImageName,
        repository: &dyn Repository,
    ) -> Result<(Image, LockedImage)> {
        let shown = &name.to_string();
        let (_lock, source) =
            (self.exclusively(&format!("image {shown}"), shown)?, Source { repository, shown });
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
            None => self
                .require_network(format!("the image {shown}"))
                .and_then(|()| self.take_in(source, pin.digest))?,
        };
        self.pin(cell, shown, pin, found)
    }

    /// The image in a layout or an archive, which the lock calls `shown`. Its pin follows the file.
    pub fn load(
        &self,
        cell: &str,
        shown: &str,
        path: &Path,
        tag: Option<&str>,
    ) -> Result<(Image, LockedImage)> {
        let (_lock, known) = (self.exclusively(&format!("image {shown}"), shown)?, self.pins.image(shown));
        // A compressed archive is not read again while it stays as it is.
        let stamp = std::fs::metadata(path).ok().filter(|found| found.is_file()).map(|found| {
            let stamp = (path, tag, found.ino(), found.len(), found.ctime(), found.ctime_nsec());
            format!("image/file/{RECIPE}/{}", Digest::of(format!("{stamp:?}")).hex())
        });
        let unchanged = stamp.as_ref().map(|name| self.lease.find(name)).transpose()?.flatten();
        let found = match (unchanged, known.as_ref().filter(|_| !path.exists())) {
            (Some(named), _) => self.described(named.content.digest(), shown)?,
            (None, Some(pin)) => self.stored(pin, shown)?,
            (None, None) => None,
        };
        let found = found.map_or_else(
            || {
                let unreadable =
                    |cause| Error::Unavailable(format!("the image {shown} cannot be read: {cause}"));
                let local = Local::open(self.lease, path, tag).map_err(unreadable)?;
                let stored = self
                    .stored(&LockedImage { digest: local.digest(), unpacked: Default::default() }, shown)?;
                stored.map_or_else(|| self.take_in(Source { repository: &local, shown }, local.digest()), Ok)
            },
            Ok,
        )?;
        stamp.map(|name| self.lease.set_name(&name, Content::Tree(found.1))).transpose()?;
        let digest = found.0.digest.unwrap_or(found.1);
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

    /// Returns the pin as a record has it, for this architecture alone.
    fn pin(
        &self,
        cell: &str,
        shown: &str,
        mut pin: LockedImage,
        (image, tree): (Image, Digest),
    ) -> Result<(Image, LockedImage)> {
        pin.unpacked.insert(ARCHITECTURE.into(), tree);
        self.pins.record_image(cell, shown, &pin)?.into_iter().for_each(|warning| self.warn(warning));
        pin.unpacked.retain(|architecture, _| architecture == ARCHITECTURE);
        Ok((image, pin))
    }

    /// What a lock says of the tree counts only for that lock, so it gets no name by the image's digest.
    fn stored(&self, pin: &LockedImage, shown: &str) -> Result<Option<(Image, Digest)>> {
        let own = self.lease.find(&name_of(pin.digest))?.map(|named| named.content.digest());
        own.or(pin.unpacked.get(ARCHITECTURE).copied()).map_or(Ok(None), |tree| self.described(tree, shown))
    }

    /// The image that a tree describes, if the store or its server has all of it.
    fn described(&self, tree: Digest, shown: &str) -> Result<Option<(Image, Digest)>> {
        let (store, meter) = (self.lease.store(), self.fetching(shown));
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
            self.lease.find(&name)?.is_none().then(|| self.lease.set_name(&name, content)).transpose()?;
        }
        Ok(Some((image, tree)))
    }

    fn take_in(&self, source: Source, digest: Digest) -> Result<(Image, Digest)> {
        let listing = source.listing(&source.manifest(&digest.to_string())?)?;
        let layers = self.unpack(source, &listing.layers)?;
        let image = Image {
            layers,
            config: listing.config,
            author: listing.author,
            base: None,
            digest: Some(digest),
        };
        let batch = self.lease.batch()?;
        let (object, size) = batch.add(serde_json::json!(image).to_string().as_bytes())?;
        let node = Node::File { mode: 0o644, size, digest: object, crc: None };
        let tree =
            batch.add_tree(&Tree::new(vec![Entry { path: DESCRIPTION.into(), mtime: None, node }])?)?;
        batch.commit(Content::Tree(tree))?;
        self.lease.set_name(&name_of(digest), Content::Tree(tree))?;
        Ok((image, tree))
    }
}

fn name_of(digest: Digest) -> String {
    format!("image/{RECIPE}/{ARCHITECTURE}/{}", digest.hex())
}

/// Layers that show the same, and that an overlay takes: none twice, and not too many.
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
