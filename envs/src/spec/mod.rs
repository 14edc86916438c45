//! What a cell wants of its environment.

mod compiler;
pub mod cuda;

pub use self::compiler::Compiler;
pub use self::cuda::CudaVersion;
use crate::image::View;
use crate::{AptSource, Base, Error, Requirements, Result};

#[derive(Debug, Clone, Default)]
pub struct Spec {
    /// The declared base. Without one, the labels and the CUDA version decide.
    pub base: Option<Base>,
    /// The cell's `runs-on`.
    pub labels: Vec<String>,
    /// The release that `ubuntu-latest` names, if not that of today.
    pub latest: Option<Base>,
    pub apt: Vec<String>,
    pub apt_sources: Vec<AptSource>,
    /// The versions that `gcc` and `clang` stand for. `cc` is that gcc, else that clang.
    pub gcc: Option<u32>,
    pub clang: Option<u32>,
    pub cuda: Option<CudaVersion>,
    /// The parts of the toolkit that a step asks for, by the names of NVIDIA's packages. None means all.
    pub cuda_parts: Vec<String>,
    /// An extra path at which the CUDA toolkit appears.
    pub cuda_path: Option<String>,
    pub conda: Vec<String>,
    /// Conda channels that replace every other list of channels.
    pub channels: Option<Vec<String>>,
    pub python: Option<String>,
    pub pip: Requirements,
    /// Whether the cell gets ccache, for the compiler cache.
    pub compiler_cache: bool,
}

impl Spec {
    /// Adapts the spec to an image. The declared system packages need an image whose release is a known base.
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
        Ok(Self { base: base.or(Some(Base::Debian11)), ..self.clone() })
    }

    /// Returns the Ubuntu release whose runner the cell has the tools of.
    pub fn runner(&self) -> Base {
        self.base.filter(|base| base.is_ubuntu()).unwrap_or(Base::for_labels(&self.labels, self.latest))
    }

    /// Returns the base that the cell is to have, and the one that stands in if that is out of reach.
    pub(crate) fn bases(&self) -> [Base; 2] {
        let runner = self.runner();
        let near = |base| self.base.unwrap_or(self.cuda.map_or(base, |cuda| cuda.base_near(base)));
        [near(runner), near(runner.as_debian())]
    }

    pub fn base(&self) -> Base {
        self.bases()[0]
    }
}
