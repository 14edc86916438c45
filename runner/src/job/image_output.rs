//! Where a built image goes: into the sandbox as files or an archive, or to a registry.

use std::io::BufWriter;
use std::path::Path;

use repro_cache::{Tree, remove_all};
use repro_envs::image::{ImageName, Layout, View, Written, write_tar};
use repro_model::{Digest, Image};
use rustix::fs::OFlags;

use super::limits::Limits;
use super::{Job, Purpose, StepError, StepResult};
use crate::caching::write_tree;
use crate::containers::Output;

impl Job<'_> {
    /// Returns the image's id and its digest. Only packing it gives the real ones, which is not done for them alone.
    pub(super) fn put_out(
        &mut self,
        image: &Image,
        names: &[ImageName],
        outputs: &[Output],
        limits: Limits,
        step: usize,
    ) -> StepResult<[Digest; 2]> {
        let (lease, mut ids) = (self.lease, [Digest::of(serde_json::json!(image).to_string()); 2]);
        for output in outputs {
            let folder = lease.directory("layout")?;
            let pack = || {
                Layout::at(&folder)
                    .and_then(|layout| Ok((layout.add(lease.store(), image, &limits)?, layout)))
            };
            match output {
                Output::Files { path, is_archive } => {
                    let files = Tree::new(View::of(lease.store(), &image.layers)?.within("".as_ref()))?;
                    self.hand_over(&files, path, *is_archive, limits)?;
                }
                Output::Image { path, is_archive } => {
                    let ((written, layout), names) =
                        (pack()?, Vec::from_iter(names.iter().map(ToString::to_string)));
                    let tags =
                        names.iter().map(|name| name.rsplit(':').next().unwrap_or_default().to_owned());
                    let tags = indexmap::IndexSet::<String>::from_iter(
                        tags.chain(names.is_empty().then(|| "latest".into())),
                    );
                    layout.tag(&written, &Vec::from_iter(tags))?;
                    layout.describe_for_docker(&written, &names)?;
                    self.hand_over(
                        &lease.store().read_tree(lease.absorb(&folder)?)?,
                        path,
                        *is_archive,
                        limits,
                    )?;
                    ids = [written.config.0, written.manifest.0];
                }
                Output::Push => ids[1] = self.push(names, pack, step)?.unwrap_or(ids[1]),
            }
            remove_all(&folder)?;
        }
        Ok(ids)
    }

    fn hand_over(&self, tree: &Tree, path: &Path, is_archive: bool, limits: Limits) -> StepResult {
        let files = self.machine.sandbox.files();
        if is_archive {
            files.write(path, b"")?;
            let file = std::fs::File::from(
                files.resolve(path, OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK)?,
            );
            return Ok(write_tar(self.lease.store(), tree.entries(), BufWriter::new(file), &limits)?);
        }
        Ok(write_tree(self.lease, tree, (files, path), &limits)?)
    }

    /// Returns the manifest's digest. Only a run that may write sends anything, and its replay only says so.
    fn push(
        &mut self,
        names: &[ImageName],
        pack: impl FnOnce() -> repro_envs::Result<(Written, Layout)>,
        step: usize,
    ) -> StepResult<Option<Digest>> {
        let (options, first) =
            (self.request.runner.options, names.first().ok_or(StepError::failed("a push needs a tag"))?);
        let replayed = self.request.repeat.filter(|repeat| repeat.is_replay());
        let (digest, packed) = match replayed
            .and_then(|repeat| repeat.of.inputs.images.pushed.get(&first.to_string()))
        {
            Some(digest) => (*digest, None),
            None if self.purpose == Purpose::Pin => return Ok(None),
            None if !options.network.allow_writes => {
                return Err(StepError::failed(format!("{first} is not pushed: that needs --allow-writes")));
            }
            None if options.pins.policy.offline => {
                return Err(StepError::failed(format!("{first} cannot be pushed offline")));
            }
            None => pack().map(|(written, layout)| (written.manifest.0, Some((written, layout))))?,
        };
        for name in names {
            let sent =
                packed.as_ref().map(|(written, layout)| self.images.registry(name).push(layout, written));
            sent.transpose().map_err(|cause| StepError::failed(format!("cannot push {name}: {cause}")))?;
            self.images.inputs.pushed.insert(name.to_string(), digest);
            self.log.line(
                step,
                &format!(
                    "{} {name} as {digest}",
                    if packed.is_some() { "Pushed" } else { "The recorded run pushed" }
                ),
            )?;
        }
        Ok(Some(digest))
    }
}
