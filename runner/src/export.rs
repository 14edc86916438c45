//! `repro export`: a cell's environment as an image.

use std::path::Path;

use repro_cache::{Content, Entry, Lease, Node, Tree};
use repro_containers::parse_name;
use repro_core::{Error, Event, HOME, Limits, Result};
use repro_envs::RUNNER_ROLE;
use repro_envs::image::{Layout, Lookup, View};
use repro_git::Source;
use repro_job::Job;
use repro_model::{Digest, Image, ImageConfig, LayerId};
use repro_plan::PlannedCell;

use crate::planned::PlannedJob;
use crate::runner::Runner;
use crate::set_up::SetUp;

/// A base's `sudo` is a part of the sandbox. In an image, commands run as root anyway.
const SUDO: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do
    case $1 in -u | -g) shift ;; esac
    shift
done
exec env "$@"
"#;

impl Runner<'_> {
    /// Adds the cell's environment to the OCI layout in `folder`, and returns the digest of its manifest.
    pub fn export(&self, cell: &PlannedCell, folder: &Path, tag: &str) -> Result<Digest> {
        if !parse_name(&format!("image:{tag}")).is_ok_and(|name| name.version() == tag) {
            return Err(Error::input(format!(
                "`{tag}` is no tag: one has at most 128 letters, digits, `_`, `.` and `-`"
            )));
        }
        self.vet(&[cell])?;
        let lease = self.store.lease()?;
        let source = Source::new(self.plan.revision.clone(), &self.plan.project.id, &lease)?;
        let planned = PlannedJob::new(*self, &source, cell.clone(), &self.context_without_needs(cell))?;
        let spec = &planned.spec;
        spec.check_runnable()?;
        let layout = Layout::at(folder)?;
        let set_up = SetUp { planner: self.planner(), spec, restores_caches: false };
        let work = |job: &mut Job| image_of(&set_up, &lease, job);
        let image = planned
            .start(
                &lease,
                &planned.inputs(&lease),
                planned.basic_outputs(),
                &mut planned.unsaved_record(),
                work,
            )?
            .0?;

        self.host().begin_task("Writing the image");
        let written = layout.add(self.store, &image, &Limits::for_job(self.interrupt, None));
        self.report(Event::TaskEnded);
        let written = written?;
        layout.tag(&written, &[tag.into()])?;
        Ok(written.manifest.0)
    }
}

fn image_of(set_up: &SetUp, lease: &Lease, job: &mut Job) -> Result<Image> {
    let of_workflow = job.variables().env;
    set_up.run(job)?;
    if set_up.planner.host.interrupt.is_cancelled() {
        return Err(Error::Interrupted);
    }
    if let Some(failed) = job.record().first_failure() {
        return Err(Error::Machine(format!(
            "the cell cannot be set up: {}",
            job.record().steps[failed].failure()
        )));
    }
    let environment = job.environment();
    let mut image = environment.image.as_ref().map(|(image, _)| image.clone()).unwrap_or_default();
    // The runner's layer has stubs, which work only in a sandbox.
    let (runner, others): (Vec<_>, Vec<_>) =
        environment.layers.iter().partition(|layer| layer.role == RUNNER_ROLE);
    image.layers = others.iter().map(|layer| layer.id).collect();
    if let [runner] = runner[..] {
        image.layers.extend(links_to_tools(lease, runner.id, &image.layers)?);
    }
    if environment.image.is_none() {
        image.config = ImageConfig { cmd: Some(vec!["bash".into()]), ..ImageConfig::default() };
        image.config.set_variable("LANG", "C.UTF-8");
        image.layers.push(sudo_layer(lease)?);
    }

    // What the workflow itself sets, and what lies in the home folder, belong to a run.
    let variables = job.variables();
    let screen = job.screen();
    let is_kept = |text: &str| !text.contains(HOME) && !screen.finds(text);
    let declared = set_up.spec.declared.vars.iter().map(|(name, value)| (name, value));
    let of_actions = variables.env.iter().filter(|(name, value)| of_workflow.get(*name) != Some(value));
    for (name, value) in
        variables.of_layers.iter().chain(declared).chain(of_actions).filter(|(_, value)| is_kept(value))
    {
        image.config.set_variable(name, value);
    }
    let own = image
        .config
        .variables()
        .find(|(name, _)| name == "PATH")
        .map_or(ImageConfig::PATH.into(), |(_, path)| path);
    let path: Vec<String> =
        variables.path.into_iter().filter(|folder| is_kept(folder)).chain([own]).collect();
    image.config.set_variable("PATH", &path.join(":"));
    Ok(image)
}

/// Returns a layer with those plain names of the runner's, such as `clang`, that lead to a tool among `layers`.
fn links_to_tools(lease: &Lease, runner: LayerId, layers: &[LayerId]) -> Result<Option<LayerId>> {
    let view = View::of(lease.store(), layers)?;
    let leads_to_tool = |entry: &&Entry| match &entry.node {
        Node::Link(target) => {
            view.resolve(&entry.path.with_file_name(target)).is_ok_and(|real| view.get(&real).is_some())
        }
        _ => false,
    };
    let links: Vec<Entry> =
        lease.store().read_tree(runner.0)?.entries().iter().filter(leads_to_tool).cloned().collect();
    if links.is_empty() {
        return Ok(None);
    }
    Ok(Some(LayerId(lease.add_tree(&Tree::with_parents(links)?)?)))
}

fn sudo_layer(lease: &Lease) -> Result<LayerId> {
    let batch = lease.batch()?;
    let (digest, size) = batch.add(SUDO.as_bytes())?;
    let file = Entry::new("usr/bin/sudo", Node::File { mode: 0o755, size, digest, crc: None });
    let tree = batch.add_tree(&Tree::with_parents(vec![file])?)?;
    batch.commit(Content::Tree(tree))?;
    Ok(LayerId(tree))
}
