//! The Debian releases that serve as bases, and what a base holds.

use std::fmt;

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// What workflows take for granted on GitHub's runners.
pub const PACKAGES: &[&str] = &[
    "build-essential",
    "bzip2",
    "ca-certificates",
    "cmake",
    "curl",
    "file",
    "gawk",
    "git",
    "gnupg",
    "jq",
    "libssl-dev",
    "lsb-release",
    "netbase",
    "ninja-build",
    "passwd",
    "pkg-config",
    "procps",
    "python-is-python3",
    "python3-dev",
    "python3-pip",
    "python3-venv",
    "tzdata",
    "unzip",
    "wget",
    "xz-utils",
    "zip",
    "zstd",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Debian11,
    Debian12,
    Debian13,
}

impl Base {
    /// The release that stands in for a runner with these `runs-on` labels.
    pub fn for_labels(labels: &[String]) -> Self {
        let year =
            |label: &String| label.to_lowercase().split_once("ubuntu-")?.1.get(..2)?.parse::<u8>().ok();
        match labels.iter().find_map(year) {
            Some(..=21) => Self::Debian11,
            Some(22 | 23) => Self::Debian12,
            _ => Self::Debian13,
        }
    }

    pub(super) fn codename(self) -> &'static str {
        match self {
            Self::Debian11 => "bullseye",
            Self::Debian12 => "bookworm",
            Self::Debian13 => "trixie",
        }
    }

    /// What joins the essential packages, so that apt can install the rest.
    pub(super) fn essential_extras(self) -> &'static [&'static str] {
        match self {
            Self::Debian12 => &["apt", "mawk", "usr-is-merged"],
            Self::Debian11 | Self::Debian13 => &["apt", "mawk"],
        }
    }
}

impl fmt::Display for Base {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Debian11 => "debian:11",
            Self::Debian12 => "debian:12",
            Self::Debian13 => "debian:13",
        })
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
