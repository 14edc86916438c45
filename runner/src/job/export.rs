//! A cell's environment as an image.

use std::path::Path;

use repro_cache::{Content, Entry, Node, Tree};
use repro_envs::image::Layout;
use repro_model::{Digest, Image, ImageConfig, LayerId, RunId};

use super::{Job, Purpose, Request, new_record, with_job};
use crate::github::HOME;
use crate::{Error, Event, Result};

/// A base's `sudo` is a part of the sandbox. In an image, commands run as root anyway.
const SUDO: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do
    case $1 in -u | -g) shift ;; esac
    shift
done
exec env "$@"
"#;

/// Adds the image to the layout in `folder`, and returns its manifest's digest.
pub fn export(request: &Request, folder: &Path, tag: &str) -> Result<Digest> {
    let (runner, layout) = (request.runner, Layout::at(folder)?);
    let (lease, mut record) = (runner.store.lease()?, new_record(request, RunId::new(0)));
    let (image, limits) = with_job(request, &lease, &mut record, Purpose::Export, |job| {
        Ok((job.as_image()?, super::Limits::for_job(runner.interrupt, None)))
    })?;
    runner.report(Event::Progress(repro_envs::Progress::Task {
        title: "Writing the image".into(),
        bytes: None,
    }));
    let written = layout.add(runner.store, &image, &limits);
    runner.report(Event::TaskEnded);
    let written = written?;
    Ok(layout.tag(&written, &[tag.into()]).map(|()| written.manifest.0)?)
}

impl Job<'_> {
    fn as_image(&mut self) -> Result<Image> {
        let of_workflow = self.state.env_with(Vec::new());
        self.set_up()?;
        if self.request.runner.interrupt.is_cancelled() {
            return Err(Error::Interrupted);
        } else if let Some(failed) = self.record.first_failure() {
            return Err(Error::Machine(format!(
                "the cell cannot be set up: {}",
                self.record.steps[failed].failure()
            )));
        }
        let mut image = self.environment.image.clone().map(|(image, _)| image).unwrap_or_default();
        image.layers = self.environment.layers.iter().map(|layer| layer.id).collect();
        if self.environment.image.is_none() {
            image.config = ImageConfig { cmd: Some(vec!["bash".into()]), ..ImageConfig::default() };
            image.config.set_variable("LANG", "C.UTF-8");
            image.layers.push(self.sudo()?);
        }
        // What the workflow itself sets, and what lies in the home folder, belong to a run.
        let (set_up, screen) = (self.state.snapshot(&Default::default()), self.log.masker.screen());
        let is_kept = |text: &str| !text.contains(HOME) && !screen.finds(text);
        let of_actions = set_up.env.iter().filter(|(name, value)| of_workflow.get(*name) != Some(value));
        let all = set_up
            .of_layers
            .iter()
            .chain(self.request.declared.vars.iter().map(|(name, value)| (name, value)));
        all.chain(of_actions)
            .filter(|(_, value)| is_kept(value))
            .for_each(|(name, value)| image.config.set_variable(name, value));
        let own = image
            .config
            .variables()
            .find(|(name, _)| name == "PATH")
            .map_or(ImageConfig::PATH.into(), |(_, path)| path);
        let path: Vec<String> =
            set_up.path.into_iter().filter(|folder| is_kept(folder)).chain([own]).collect();
        image.config.set_variable("PATH", &path.join(":"));
        Ok(image)
    }

    fn sudo(&self) -> Result<LayerId> {
        let batch = self.lease.batch()?;
        let (digest, size) = batch.add(SUDO.as_bytes())?;
        let file = Entry {
            path: "usr/bin/sudo".into(),
            mtime: None,
            node: Node::File { mode: 0o755, size, digest, crc: None },
        };
        let tree = batch.add_tree(&Tree::with_parents(vec![file])?)?;
        Ok(batch.commit(Content::Tree(tree)).map(|()| LayerId(tree))?)
    }
}
