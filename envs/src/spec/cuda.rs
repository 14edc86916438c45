//! CUDA versions, and the bases that can serve each.

use std::fmt;

use crate::Base;

/// The CUDA versions that Debian packages, each with the only release that has it.
pub const FROM_DEBIAN: [((u32, u32), Base); 2] = [((11, 2), Base::Debian11), ((11, 8), Base::Debian12)];
/// The headers of CUDA 12 and older clash with glibc from this minor version on.
pub const CLASHING_GLIBC: u32 = 41;

/// `X.Y`, or `X` for the newest of that line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CudaVersion {
    pub major: u32,
    minor: Option<u32>,
}

impl CudaVersion {
    /// Parses `X`, `X.Y` or `X.Y.Z`. `Z` is ignored, because the newest update is always taken.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers =
            text.trim().split('.').map(|number| number.parse().ok()).collect::<Option<Vec<u32>>>()?;
        let minor = numbers.get(1).copied().or((numbers[0] == 11).then_some(8));
        (numbers.len() <= 3).then_some(Self { major: numbers[0], minor })
    }

    /// Whether the toolkit `X.Y` is this version.
    pub fn admits(self, installed: &str) -> bool {
        Self::parse(installed).is_some_and(|other| {
            other.major == self.major && self.minor.is_none_or(|minor| other.minor == Some(minor))
        })
    }

    pub(crate) fn lowest(self) -> (u32, u32) {
        (self.major, self.minor.unwrap_or(0))
    }

    pub(crate) fn debian_base(self) -> Option<Base> {
        FROM_DEBIAN.iter().find(|(version, _)| *version == self.lowest()).map(|(_, base)| *base)
    }

    /// Returns `wanted` if this version works with that base's C library, else the nearest base that does.
    pub(crate) fn base_near(self, wanted: Base) -> Base {
        match self.debian_base() {
            Some(base) => base,
            None if self.major < 12 => Base::Debian11,
            // CUDA reads the headers of glibc 2.43 only from 13.2 on.
            None if wanted == Base::Ubuntu2604 && self.lowest() < (13, 2) => Base::Ubuntu2404,
            None if self.major == 12 && wanted.release().glibc >= CLASHING_GLIBC => Base::Debian12,
            None => wanted,
        }
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.major)?;
        if let Some(minor) = self.minor {
            write!(out, ".{minor}")?;
        }
        Ok(())
    }
}
