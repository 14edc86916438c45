//! Where a built image goes: into the job's sandbox as files or an archive, or to a registry.

use std::io::BufWriter;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use repro_cache::{Meter, Tree, remove_all};
use repro_core::{StepError, StepResult, write_tree};
use repro_envs::image::{ImageName, Layout, View, Written, write_tar};
use repro_model::{Digest, Image};
use repro_sandbox::Files;
use rustix::fs::OFlags;

use super::{Containers, JobAccess, Settings};
use crate::{LocalImage, Output, id_of, parse_name};

/// Identifies a built image. Only packing gives the real id and digest, so an image that is not exported gets
/// placeholders.
#[derive(Clone, Copy)]
pub struct BuiltImage {
    pub id: Digest,
    pub digest: Digest,
}

impl Containers<'_> {
    /// Tags an image that has just been built, and writes it to its outputs.
    pub fn finish_build(
        &mut self,
        image: Image,
        tags: &[ImageName],
        outputs: &[Output],
        site: &mut JobAccess,
        meter: &dyn Meter,
    ) -> StepResult<BuiltImage> {
        self.images.add_local(&image, tags);
        let built = self.write_outputs(&image, tags, outputs, site, meter)?;
        self.images.tags.insert(built.id.to_string(), image);
        let names: String = tags.iter().map(|name| format!(" {name}")).collect();
        site.print(&format!("Built {:.12}{names}", built.id.hex()))?;
        Ok(built)
    }

    /// Implements `docker push`, and returns the manifest's digest.
    pub fn push_tag(
        &mut self,
        name: &ImageName,
        site: &mut JobAccess,
        meter: &dyn Meter,
    ) -> StepResult<Digest> {
        let image = self.images.tags.get(&name.to_string()).cloned();
        let image = image.ok_or(StepError::failed(format!("no step has built or tagged {name}")))?;
        Ok(self.write_outputs(&image, std::slice::from_ref(name), &[Output::Push], site, meter)?.digest)
    }

    /// Implements `docker save`, and returns a new folder with the archive's files.
    pub fn save(&self, images: Vec<LocalImage>, meter: &dyn Meter) -> StepResult<PathBuf> {
        let lease = self.settings.lease;
        let folder = lease.directory("layout")?;
        let layout = Layout::at(&folder)?;
        let mut all = Vec::new();
        for LocalImage { id, names, image } in images {
            let written = layout.add(lease.store(), &image, meter)?;
            layout.tag(&written, &if names.is_empty() { vec![id.hex()] } else { names.clone() })?;
            all.push((written, names));
        }
        layout.describe_for_docker(&all)?;
        Ok(folder)
    }

    /// Implements `docker load`, and returns the names of the images, or the id of one that has none.
    pub fn load(&mut self, archive: &Path, site: &mut JobAccess) -> StepResult<Vec<String>> {
        let loaded = site.environment.session.load_unpinned(archive);
        self.settings.host.report(repro_core::Event::TaskEnded);
        let loaded = loaded.map_err(|fault| match fault {
            repro_envs::Error::Store(_) | repro_envs::Error::Interrupted => fault.into(),
            of_archive => StepError::failed(of_archive.to_string()),
        })?;
        let mut all = Vec::new();
        for (image, names) in loaded {
            for layer in &image.layers {
                self.may_keep(layer.0, site)?;
            }
            let parsed = names
                .iter()
                .map(|name| parse_name(name).map_err(|fault| StepError::failed(fault.to_string())));
            self.images.add_local(&image, &parsed.collect::<StepResult<Vec<_>>>()?);
            all.extend(if names.is_empty() { vec![id_of(&image).to_string()] } else { names });
        }
        Ok(all)
    }

    fn write_outputs(
        &mut self,
        image: &Image,
        names: &[ImageName],
        outputs: &[Output],
        site: &mut JobAccess,
        meter: &dyn Meter,
    ) -> StepResult<BuiltImage> {
        let lease = self.settings.lease;
        let placeholder = id_of(image);
        let mut built = BuiltImage { id: placeholder, digest: placeholder };
        for output in outputs {
            let folder = lease.directory("layout")?;
            let pack = || -> repro_envs::Result<_> {
                let _span = tracing::debug_span!("pack_image").entered();
                let layout = Layout::at(&folder)?;
                Ok((layout.add(lease.store(), image, meter)?, layout))
            };
            match output {
                Output::Files { path, is_archive } => {
                    let files = Tree::new(View::of(lease.store(), &image.layers)?.within("".as_ref()))?;
                    self.write_to_job(&files, path, *is_archive, site.files, meter)?;
                }
                Output::Image { path, is_archive } => {
                    let (written, layout) = pack()?;
                    let names: Vec<String> = names.iter().map(ToString::to_string).collect();
                    let tags =
                        names.iter().map(|name| name.rsplit(':').next().unwrap_or_default().to_owned());
                    let tags: IndexSet<String> =
                        tags.chain(names.is_empty().then(|| "latest".into())).collect();
                    layout.tag(&written, &Vec::from_iter(tags))?;
                    built = BuiltImage { id: written.config.0, digest: written.manifest.0 };
                    layout.describe_for_docker(&[(written, names)])?;
                    let files = lease.store().read_tree(lease.absorb(&folder)?)?;
                    self.write_to_job(&files, path, *is_archive, site.files, meter)?;
                }
                Output::Push => built.digest = self.push(names, pack, site)?.unwrap_or(built.digest),
            }
            remove_all(&folder)?;
        }
        Ok(built)
    }

    fn write_to_job(
        &self,
        tree: &Tree,
        path: &Path,
        is_archive: bool,
        files: &Files,
        meter: &dyn Meter,
    ) -> StepResult {
        let lease = self.settings.lease;
        if !is_archive {
            return Ok(write_tree(lease, tree, files, path, meter)?);
        }
        // This replaces whatever a step has put there, such as a pipe that would block.
        files.write(path, b"")?;
        let file = files.resolve(path, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK)?;
        let file = fs_err::File::from_parts(file.into(), path);
        Ok(write_tar(lease.store(), tree.entries(), BufWriter::new(file), meter)?)
    }

    /// Pushes the image under each name, and returns its manifest's digest. Only a run that may write sends anything.
    fn push(
        &mut self,
        names: &[ImageName],
        pack: impl FnOnce() -> repro_envs::Result<(Written, Layout)>,
        site: &mut JobAccess,
    ) -> StepResult<Option<Digest>> {
        let Settings { host, provider, pushes, .. } = self.settings;
        let first = names.first().ok_or(StepError::failed("a push needs a tag"))?;
        names.iter().try_for_each(|name| self.images.check_outside(name))?;
        let (digest, packed) = match provider.earlier_push(first) {
            Some(digest) => (digest, None),
            None if !pushes => return Ok(None),
            None if !host.network.allow_writes => {
                return Err(StepError::failed(format!("{first} is not pushed: that needs --allow-writes")));
            }
            None if host.pins.policy.offline => {
                return Err(StepError::failed(format!("{first} cannot be pushed offline")));
            }
            None => {
                let (written, layout) = pack()?;
                (written.manifest.0, Some((written, layout)))
            }
        };
        for name in names {
            if let Some((written, layout)) = &packed {
                let _span = tracing::info_span!("push_image", image = %name).entered();
                let sent = self.images.registry(name).push(layout, written);
                sent.map_err(|cause| StepError::failed(format!("cannot push {name}: {cause}")))?;
            }
            self.images.consumed.pushed.insert(name.to_string(), digest);
            let done = if packed.is_some() { "Pushed" } else { "The recorded run pushed" };
            site.print(&format!("{done} {name} as {digest}"))?;
        }
        Ok(Some(digest))
    }
}
