//! What a cell wants of its environment.

mod compiler;
pub mod cuda;
mod tool;

use std::collections::BTreeSet;

pub use self::compiler::Compiler;
pub use self::cuda::CudaVersion;
pub use self::tool::{Tool, packaged};
use crate::image::View;
use crate::{AptSource, Base, Error, Requirements, Result};

#[derive(Debug, Clone, Default)]
pub struct Spec {
    /// The declared base. Without one, the labels and the CUDA version decide.
    pub base: Option<Base>,
    /// The cell's `runs-on`.
    pub labels: Vec<String>,
    pub apt: Vec<String>,
    pub apt_sources: Vec<AptSource>,
    /// The versions that `gcc` and `clang` stand for. `cc` is that gcc, else that clang.
    pub gcc: Option<u32>,
    pub clang: Option<u32>,
    /// More compilers, under their versioned names only.
    pub compilers: BTreeSet<Compiler>,
    pub tools: BTreeSet<Tool>,
    /// The distribution's packages for the commands that the job names.
    pub packaged: BTreeSet<&'static str>,
    pub cuda: Option<CudaVersion>,
    /// An extra path at which the CUDA toolkit appears.
    pub cuda_path: Option<String>,
    pub conda: Vec<String>,
    /// Conda channels that replace every other list of channels.
    pub channels: Option<Vec<String>>,
    pub python: Option<String>,
    pub pip: Requirements,
}

impl Spec {
    /// Adapts the spec to an image. Tools that the steps only mention are not added to an image, and the
    /// declared system packages need an image whose release is a known base.
    pub(crate) fn on_image(&self, image: &View, store: &repro_cache::Store) -> Result<Self> {
        let base = image.base(store)?;
        if base.is_none()
            && (!self.apt.is_empty() || self.gcc.or(self.clang).is_some() || self.cuda.is_some())
        {
            return Err(Error::Unavailable(format!(
                "`apt`, `gcc`, `clang` and `cuda` need an image of {}, and this one is of {}",
                Base::names().collect::<Vec<_>>().join(", "),
                image.system(store)?
            )));
        }
        Ok(Self {
            base: base.or(Some(Base::Debian11)),
            compilers: BTreeSet::new(),
            tools: BTreeSet::new(),
            packaged: BTreeSet::new(),
            ..self.clone()
        })
    }

    pub fn base(&self) -> Base {
        let by_labels = Base::for_labels(&self.labels);
        self.base.unwrap_or(self.cuda.map_or(by_labels, |cuda| cuda.base_near(by_labels)))
    }
}
