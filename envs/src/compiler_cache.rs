//! The layer with the compiler cache's ccache, and the layers that decide what a compiler makes.

use repro_model::LayerId;

use crate::{CondaSpec, Environment, Layer, Result, TOOL_ROLE};

/// The program is on no `PATH`, so that no build system finds it and behaves as it would not on GitHub.
pub const CCACHE: &str = "/opt/repro/compiler-cache/bin/ccache";
const PREFIX: &str = "/opt/repro/compiler-cache";
const ROLE: &str = "compiler-cache";
/// The job's scripts rely on how this release calls the preprocessor, and on what it hashes.
const PACKAGE: &str = "ccache=4.14";

impl Environment<'_> {
    pub(crate) fn add_ccache(&mut self) -> Result<()> {
        if self.session.pins.as_of().is_some() {
            self.session
                .note("there is no compiler cache with --as-of, whose day may be before its ccache".into());
            return Ok(());
        }
        self.add_conda(ROLE, CondaSpec::tool(PREFIX, [PACKAGE])).map(drop)
    }

    pub fn has_ccache(&self) -> bool {
        self.has_role(ROLE)
    }

    /// Lists the base or the image, and the declared apt packages, compilers and CUDA.
    pub fn system_layers(&self) -> Vec<LayerId> {
        self.layers[..self.system].iter().map(|layer| layer.id).collect()
    }

    /// Lists those layers, and then the runner's compilers that the cell has by now, in whatever order they came.
    pub fn compiler_layers(&self) -> Vec<LayerId> {
        let is_compiler = |layer: &&Layer| {
            let tool = layer.role.strip_prefix(TOOL_ROLE).and_then(|name| name.rsplit_once('-'));
            matches!(tool, Some(("gcc" | "clang", _)))
        };
        let mut tools: Vec<&Layer> = self.layers.iter().filter(is_compiler).collect();
        tools.sort_by_key(|layer| &layer.role);
        self.system_layers().into_iter().chain(tools.iter().map(|layer| layer.id)).collect()
    }

    /// Returns the path of `nvcc` and the text of the script there, if the toolkit is conda-forge's.
    pub fn nvcc_script(&self) -> Option<(String, String)> {
        let path = format!("/usr/local/cuda-{}/bin/nvcc", self.cuda.as_ref()?);
        let links = self.layers.iter().find(|layer| layer.role == "links")?;
        let text = repro_sandbox::Files::under(&links.folder(&self.session).ok()?)
            .ok()?
            .read(path.as_ref(), 4096)
            .ok()?;
        Some((path, String::from_utf8(text).ok()?))
    }
}
