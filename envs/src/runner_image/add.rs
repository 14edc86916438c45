//! Puts the runner's layer and its tools on a cell's stack.

use std::path::PathBuf;

use repro_model::LayerId;

use super::RunnerImage;
use super::layer::{RUNNER_ROLE, RunnerRecipe};
use super::stub::stub;
use super::tool::{TOOL_ROLE, Tool, script};
use crate::debian::{AptRecipe, Unregistered};
use crate::image::Lookup;
use crate::{Base, Environment, Error, Layer, Result, RuntimeOverlay, Spec};

/// An overlay takes only so many folders. Further tools of the lock are copied in on their first use.
const MAX_MOUNTED_TOOLS: usize = 16;

const DOCKER: &str = "docker";
const DOCKER_PATH: &str = "/usr/bin/docker";

impl Environment<'_> {
    /// Adds the runner's layer, and the tools that the lock has for the cell.
    pub(crate) fn add_runner(&mut self, spec: &Spec) -> Result<()> {
        // Who asks for Debian by name gets its own compiler.
        let keeps_cmake = spec.base.is_some_and(|base| !base.is_ubuntu());
        let below = self.layers.clone();
        let recipe = RunnerRecipe {
            runner: spec.runner(),
            base: self.base,
            below: &below,
            keeps_gcc: keeps_cmake || spec.gcc.is_some() || spec.cuda.is_some(),
            keeps_cmake,
        };
        self.add(RUNNER_ROLE, &recipe)?;
        let roles = self.session.pins.roles_of(&self.cell);
        let folders = below.iter().map(|layer| layer.folder(&self.session)).collect::<Result<Vec<_>>>()?;
        for (index, name) in roles.keys().filter_map(|role| role.strip_prefix(TOOL_ROLE)).enumerate() {
            // The cell may have another label or another system by now.
            let is_wanted = |tool: &Tool| {
                let has_all = |folder: &PathBuf| {
                    tool.paths().iter().all(|path| folder.join(&path[1..]).symlink_metadata().is_ok())
                };
                tool.is_available() && !folders.iter().any(has_all) && !(keeps_cmake && name == "cmake")
            };
            match self.find_tool(name).filter(is_wanted) {
                Some(tool) if index < MAX_MOUNTED_TOOLS => drop(self.add_tool(&tool)?),
                Some(_) => self.session.pins.keep_role(&self.cell, &format!("{TOOL_ROLE}{name}")),
                None => {}
            }
        }
        Ok(())
    }

    /// Returns the runner whose tools the cell can call. An image has none, and nor has a run of format 1.
    pub fn runner_image(&self) -> Option<&'static RunnerImage> {
        let layer = self.layers.iter().find(|layer| layer.role == RUNNER_ROLE)?;
        Base::named(layer.request.first()?).map(RunnerImage::of)
    }

    pub fn find_tool(&self, name: &str) -> Option<Tool> {
        // A job that has no other tool still has Docker's command.
        let runner = self.runner_image().or((name == DOCKER).then(|| RunnerImage::of(self.base)));
        runner?.find(name, self.base)
    }

    /// Gives a job that lacks the runner's layer the stub of Docker's command, unless its image has that command.
    pub fn offer_docker(&self, overlay: &mut RuntimeOverlay) -> Result<()> {
        if self.runner_image().is_none() && overlay.view.find(DOCKER_PATH).is_none() {
            overlay.write_program(DOCKER_PATH, stub(DOCKER, DOCKER_PATH))?;
        }
        Ok(())
    }

    pub fn layer_of_tool(&self, name: &str) -> Option<&Layer> {
        self.layers.iter().find(|layer| layer.role.strip_prefix(TOOL_ROLE) == Some(name))
    }

    /// Lists the tools' layers in the order of their names.
    pub fn tool_layers(&self) -> Vec<LayerId> {
        let mut tools: Vec<&Layer> =
            self.layers.iter().filter(|layer| layer.role.starts_with(TOOL_ROLE)).collect();
        tools.sort_by_key(|layer| &layer.role);
        tools.iter().map(|layer| layer.id).collect()
    }

    /// Lists all layers with the tools just above the runner's, so that it does not show when a tool was first used.
    pub fn layer_ids(&self) -> Vec<LayerId> {
        let others = self.layers.iter().filter(|layer| !layer.role.starts_with(TOOL_ROLE));
        let with_tools = |layer: &Layer| {
            [layer.id].into_iter().chain(if layer.role == RUNNER_ROLE {
                self.tool_layers()
            } else {
                Vec::new()
            })
        };
        let without_runner = if self.runner_image().is_none() { self.tool_layers() } else { Vec::new() };
        others.flat_map(with_tools).chain(without_runner).collect()
    }

    pub fn add_tool(&mut self, tool: &Tool) -> Result<Layer> {
        let role = format!("{TOOL_ROLE}{}", tool.name);
        if tool.conda.is_empty() {
            return self.add_unregistered(&role, tool);
        }
        let mut spec = tool.conda_spec();
        // A part of Rust works only with its own release.
        if let Some((whole, _)) = tool.name.split_once('+') {
            let release = self.layer_of_tool(whole).and_then(|layer| layer.version_of("rust"));
            spec.packages[0] +=
                &format!("={}", release.ok_or_else(|| Error::Invalid(format!("{whole} is not installed")))?);
        }
        Ok(self.add_conda(&role, spec)?.layer)
    }

    /// Adds PyPy 3.11 from the base's archive, as a Python of its own at `prefix`.
    pub fn add_pypy(&mut self, prefix: &str) -> Result<Layer> {
        if self.image.is_some() || ![Base::Debian13, Base::Ubuntu2604].contains(&self.base) {
            return Err(Error::Unavailable(
                "PyPy 3.11 comes only with debian:13 and ubuntu:26.04: put one of them as `base` under [[env]] in repro.toml".into(),
            ));
        }
        let apt = ["pypy3", "pypy3-dev", "pypy3-venv"].map(String::from).into();
        self.add_unregistered(
            "python",
            &Tool { apt, finish: format!("hosted_pypy {prefix}"), ..Tool::default() },
        )
    }

    fn add_unregistered(&mut self, role: &str, tool: &Tool) -> Result<Layer> {
        let below = self.layers[..self.system].to_vec();
        let recipe = AptRecipe {
            base: self.base,
            below: &below,
            packages: tool.apt.clone(),
            optional: tool.optional.clone(),
            sources: &[],
            provided: None,
            unregistered: Some(Unregistered {
                prepare: script(&format!("note_diversions\n{}", tool.prepare)),
                finish: script(&format!("undo_diversions\n{}", tool.finish)),
            }),
        };
        self.add(role, &recipe)
    }
}
