//! The releases that serve as bases, and what a base holds.

use std::fmt;

/// This machine's architecture, as Debian and container images name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// The packages in every base, which workflows take for granted on GitHub's runners.
pub const PACKAGES: &[&str] = &[
    "autoconf",
    "automake",
    "bison",
    "build-essential",
    "bzip2",
    "ca-certificates",
    "cmake",
    "curl",
    "file",
    "flex",
    "gawk",
    "git",
    "gnupg",
    "jq",
    "less",
    "libssl-dev",
    "libtool",
    "lsb-release",
    "mount",
    "netbase",
    "ninja-build",
    "passwd",
    "pkg-config",
    "procps",
    "python-is-python3",
    "python3-dev",
    "python3-pip",
    "python3-venv",
    "rsync",
    "time",
    "tzdata",
    "unzip",
    "wget",
    "xz-utils",
    "zip",
    "zstd",
];

/// A release of Debian or Ubuntu that can be a cell's bottom layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Debian11,
    Debian12,
    Debian13,
    Ubuntu2004,
    Ubuntu2204,
    Ubuntu2404,
}

pub(crate) struct Release {
    name: &'static str,
    pub codename: &'static str,
    /// The minor version of the C library, whose major version is 2.
    pub glibc: u32,
    pub python: &'static str,
    /// The major versions of gcc and clang in the archive. The first of each list is the default.
    pub gcc: &'static [u32],
    pub clang: &'static [u32],
}

/// The rows follow the order of [`Base`]'s variants, which index them. Each Ubuntu release lies three rows below
/// the Debian release that stands in for it.
#[rustfmt::skip]
const RELEASES: [(Base, Release); 6] = [
    (Base::Debian11, Release { name: "debian:11", codename: "bullseye", glibc: 31, python: "3.9", gcc: &[10, 9], clang: &[11, 9, 13, 16] }),
    (Base::Debian12, Release { name: "debian:12", codename: "bookworm", glibc: 36, python: "3.11", gcc: &[12, 11], clang: &[14, 13, 15, 16, 19] }),
    (Base::Debian13, Release { name: "debian:13", codename: "trixie", glibc: 41, python: "3.13", gcc: &[14, 12, 13], clang: &[19, 17, 18] }),
    (Base::Ubuntu2004, Release { name: "ubuntu:20.04", codename: "focal", glibc: 31, python: "3.8", gcc: &[9, 7, 8, 10], clang: &[10, 7, 8, 9, 11, 12] }),
    (Base::Ubuntu2204, Release { name: "ubuntu:22.04", codename: "jammy", glibc: 35, python: "3.10", gcc: &[11, 9, 10, 12], clang: &[14, 11, 12, 13, 15] }),
    (Base::Ubuntu2404, Release { name: "ubuntu:24.04", codename: "noble", glibc: 39, python: "3.12", gcc: &[13, 9, 10, 11, 12, 14], clang: &[18, 14, 15, 16, 17, 19] }),
];

impl Base {
    /// Chooses the release that stands in for a runner with these `runs-on` labels.
    pub fn for_labels(labels: &[String]) -> Self {
        let year =
            |label: &String| label.to_lowercase().split_once("ubuntu-")?.1.get(..2)?.parse::<u8>().ok();
        match labels.iter().find_map(year) {
            Some(..=21) => Self::Debian11,
            Some(22 | 23) => Self::Debian12,
            _ => Self::Debian13,
        }
    }

    /// Returns the Ubuntu release of the same generation.
    pub fn as_ubuntu(self) -> Self {
        match self {
            Self::Debian11 | Self::Ubuntu2004 => Self::Ubuntu2004,
            Self::Debian12 | Self::Ubuntu2204 => Self::Ubuntu2204,
            Self::Debian13 | Self::Ubuntu2404 => Self::Ubuntu2404,
        }
    }

    /// Returns the Debian release of the same generation.
    pub(crate) fn as_debian(self) -> Self {
        RELEASES[self as usize % 3].0
    }

    pub fn is_ubuntu(self) -> bool {
        self == self.as_ubuntu()
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        RELEASES.iter().map(|(_, release)| release.name)
    }

    pub fn named(name: &str) -> Option<Self> {
        RELEASES.iter().find(|(_, release)| release.name.eq_ignore_ascii_case(name)).map(|(base, _)| *base)
    }

    pub(crate) fn release(self) -> &'static Release {
        &RELEASES[self as usize].1
    }

    /// Lists the packages that are unpacked with the essential ones, so that apt can install the rest.
    pub(crate) fn essential_extras(self) -> &'static [&'static str] {
        if self == Self::Debian12 { &["apt", "mawk", "usr-is-merged"] } else { &["apt", "mawk"] }
    }
}

impl fmt::Display for Base {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.release().name)
    }
}

#[cfg(test)]
mod tests {
    use super::Base;

    #[test]
    fn labels_choose_the_release() {
        for (label, base) in [
            ("ubuntu-18.04", Base::Debian11),
            ("ubuntu-20.04", Base::Debian11),
            ("Ubuntu-22.04-arm", Base::Debian12),
            ("ubuntu-24.04", Base::Debian13),
            ("ubuntu-latest", Base::Debian13),
            ("self-hosted", Base::Debian13),
        ] {
            assert_eq!(Base::for_labels(&[label.into()]), base, "{label}");
        }
    }
}
