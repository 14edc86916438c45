//! The compilers that a cell may ask for.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Compiler {
    Gcc(u32),
    /// conda's gcc with the headers of an old C library, for a CUDA that cannot read the base's.
    SealedGcc(u32),
    Clang(u32),
}

impl fmt::Display for Compiler {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Gcc(version) | Self::SealedGcc(version) => write!(out, "gcc-{version}"),
            Self::Clang(version) => write!(out, "clang-{version}"),
        }
    }
}

impl Compiler {
    /// Recognises a compiler's command, such as `g++-12`.
    pub fn named(word: &str) -> Option<Self> {
        match word.split_once('-').map(|(name, version)| (name, version.parse())) {
            Some(("gcc" | "g++", Ok(version))) => Some(Self::Gcc(version)),
            Some(("clang" | "clang++", Ok(version))) => Some(Self::Clang(version)),
            _ => None,
        }
    }
}
