//! Builds an image: finds its Dockerfile and its context, and words what goes wrong.

use std::path::{Path, PathBuf};

use repro_cache::Tree;
use repro_envs::dockerfile::{Context, Dockerfile, Engine, Failure, Ignore, MAX_BYTES, Remote};
use repro_envs::image::{Lookup, View};
use repro_model::{Digest, Image};

use super::image_engine::Builder;
use super::limits::Limits;
use super::{Job, StepError, StepResult};
use crate::caching::existing_place;
use crate::containers::{Build, ContextPlace};
use crate::glob::absent_as_none;
use crate::project::decode;

impl<'a> Job<'a> {
    /// Builds, tags and puts out an image, in the log of the step at that position. Returns its id and its digest.
    pub(super) fn build_image(
        &mut self,
        build: Build,
        limits: Limits<'a>,
        step: usize,
    ) -> StepResult<[Digest; 2]> {
        let image = self.make_image(&build, limits, step)?;
        self.images.tags.extend(build.tags.iter().map(|name| (name.to_string(), image.clone())));
        let ids @ [id, _] = self.put_out(&image, &build.tags, &build.outputs, limits, step)?;
        self.images.tags.insert(id.to_string(), image);
        let names: String = build.tags.iter().map(|name| format!(" {name}")).collect();
        self.log.line(step, &format!("Built {:.12}{names}", id.hex()))?;
        Ok(ids)
    }

    pub(super) fn make_image(&mut self, build: &Build, limits: Limits<'a>, step: usize) -> StepResult<Image> {
        for secret in build.options.secrets.values() {
            self.log.masker.add(String::from_utf8_lossy(secret).trim()).map_err(StepError::Failed)?;
        }
        let mut builder = Builder { job: self, limits, step, ignores_cache: build.ignores_cache };
        let part = |tree: Tree, folder: &str| {
            let view = View::from(tree);
            let real = view.resolve(folder.as_ref()).ok().filter(|real| view.is_directory(real));
            let real = real.ok_or(StepError::failed(format!("the context has no folder `{folder}`")))?;
            StepResult::Ok(Context::Stored(Tree::new(view.within(&real))?))
        };
        let (context, root) = match &build.context {
            ContextPlace::Empty => (Context::Stored(Tree::default()), Path::new("")),
            ContextPlace::Sources(folder) => (part(builder.job.sources()?, folder)?, Path::new("")),
            ContextPlace::Git { url, git_ref, folder } => (
                part(builder.fetch(Remote::Git { url, git_ref, keeps_history: false })?, folder)?,
                Path::new(""),
            ),
            ContextPlace::Folder(folder) => {
                let place = existing_place(builder.job.machine.sandbox.files(), folder, true)?;
                let absent = || StepError::failed(format!("the context {} is no folder", folder.display()));
                (Context::Folder(place.ok_or_else(absent)?), folder.as_path())
            }
        };

        let read = |path: &Path| builder.job.text_in(&context, path);
        let file = build.file.clone().unwrap_or(root.join("Dockerfile"));
        let shown = file
            .strip_prefix(builder.job.state.workspace())
            .unwrap_or(&file)
            .components()
            .collect::<PathBuf>();
        let text = build.text.clone().map_or_else(|| read(&file), |text| Ok(Some(text)))?;
        let text = text.ok_or_else(|| StepError::failed(format!("there is no {}", shown.display())))?;
        let ignored =
            read(&file.with_added_extension("dockerignore"))?.or(read(&root.join(".dockerignore"))?);
        let ignore = Ignore::parse(&ignored.unwrap_or_default())
            .map_err(|fault| StepError::failed(format!(".dockerignore: {fault}")))?;

        let at = |line: usize, message: String| {
            StepError::failed(format!("{}:{line}: {message}", shown.display()))
        };
        let dockerfile = Dockerfile::parse(&text).map_err(|fault| at(fault.line, fault.message))?;
        dockerfile.build(&build.options, (&context, &ignore), &mut builder, &limits).map_err(
            |(line, failure)| match failure {
                Failure::Said(message) | Failure::Engine(StepError::Failed(message)) => at(line, message),
                Failure::Store(error) => error.into(),
                Failure::Engine(error) => error,
            },
        )
    }

    fn text_in(&self, context: &Context, path: &Path) -> StepResult<Option<String>> {
        let file = match context {
            Context::Folder(_) => absent_as_none(self.machine.sandbox.files().open(path))?,
            Context::Stored(tree) => {
                let object = View::from(tree.clone())
                    .find(&path.to_string_lossy())
                    .and_then(|entry| entry.node.object());
                object
                    .map(|(digest, _)| self.lease.store().open_object(digest))
                    .transpose()?
                    .map(|file| file.into_parts().0)
            }
        };
        Ok(file.map(|file| decode(file, path, MAX_BYTES)).transpose()?)
    }
}
