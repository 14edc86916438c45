//! The releases that serve as bases, and what a base holds.

use std::fmt;

use jiff::Timestamp;
use jiff::civil::{Date, date};
use jiff::tz::TimeZone;

/// This machine's architecture, as Debian and container images name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// The packages in every base, which workflows take for granted on GitHub's runners.
const PACKAGES: &[&str] = &[
    "autoconf",
    "automake",
    "bison",
    "build-essential",
    "bzip2",
    "ca-certificates",
    "cmake",
    "curl",
    "default-libmysqlclient-dev",
    "file",
    "flex",
    "gawk",
    "git",
    "gnupg",
    "jq",
    "less",
    "libicu-dev",
    "libpq-dev",
    "libsqlite3-dev",
    "libssl-dev",
    "libtool",
    "libyaml-dev",
    "locales",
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

/// Only the runners of Ubuntu 22.04 have these too.
const PACKAGES_OF_2204: &[&str] =
    &["libc++-dev", "libc++abi-dev", "libgbm-dev", "libgsl-dev", "libmagic-dev", "libxkbfile-dev"];

/// A release of Debian or Ubuntu that can be a cell's bottom layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Debian11,
    Debian12,
    Debian13,
    Ubuntu2004,
    Ubuntu2204,
    Ubuntu2404,
    Ubuntu2604,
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

/// The rows follow the order of [`Base`]'s variants, which index them.
#[rustfmt::skip]
const RELEASES: [(Base, Release); 7] = [
    (Base::Debian11, Release { name: "debian:11", codename: "bullseye", glibc: 31, python: "3.9", gcc: &[10, 9], clang: &[11, 9, 13, 16] }),
    (Base::Debian12, Release { name: "debian:12", codename: "bookworm", glibc: 36, python: "3.11", gcc: &[12, 11], clang: &[14, 13, 15, 16, 19] }),
    (Base::Debian13, Release { name: "debian:13", codename: "trixie", glibc: 41, python: "3.13", gcc: &[14, 12, 13], clang: &[19, 17, 18] }),
    (Base::Ubuntu2004, Release { name: "ubuntu:20.04", codename: "focal", glibc: 31, python: "3.8", gcc: &[9, 7, 8, 10], clang: &[10, 7, 8, 9, 11, 12] }),
    (Base::Ubuntu2204, Release { name: "ubuntu:22.04", codename: "jammy", glibc: 35, python: "3.10", gcc: &[11, 9, 10, 12], clang: &[14, 11, 12, 13, 15] }),
    (Base::Ubuntu2404, Release { name: "ubuntu:24.04", codename: "noble", glibc: 39, python: "3.12", gcc: &[13, 9, 10, 11, 12, 14], clang: &[18, 14, 15, 16, 17, 19] }),
    (Base::Ubuntu2604, Release { name: "ubuntu:26.04", codename: "resolute", glibc: 43, python: "3.14", gcc: &[15, 13, 14], clang: &[21, 17, 18, 19, 20, 22] }),
];

/// The last day of each Debian release's long-term support. Mirrors drop its files soon after. Ubuntu's archive keeps
/// its long-term releases.
const LAST_DAYS: [(Base, Date); 3] = [
    (Base::Debian11, date(2026, 8, 31)),
    (Base::Debian12, date(2028, 6, 30)),
    (Base::Debian13, date(2030, 6, 30)),
];

/// Lists the releases that have ended, each with its last day.
pub(crate) fn ended() -> impl Iterator<Item = (Base, Date)> {
    let today = TimeZone::UTC.to_datetime(Timestamp::now()).date();
    LAST_DAYS.into_iter().filter(move |(_, day)| *day < today)
}

impl Base {
    /// Returns the release's last day, if that is past.
    pub(crate) fn ended_on(self) -> Option<Date> {
        ended().find(|(base, _)| *base == self).map(|(_, day)| day)
    }

    /// Returns the Ubuntu release of a runner with these `runs-on` labels, where `ubuntu-latest` names `latest` if that is given.
    pub fn for_labels(labels: &[String], latest: Option<Self>) -> Self {
        let year = |label: &String| match label.to_lowercase().split_once("ubuntu-")?.1 {
            rest if rest.starts_with("latest") => Some(u8::MAX),
            rest => rest.get(..2)?.parse().ok(),
        };
        match labels.iter().find_map(year) {
            Some(..=21) => Self::Ubuntu2004,
            Some(22 | 23) => Self::Ubuntu2204,
            Some(24 | 25) | None => Self::Ubuntu2404,
            Some(u8::MAX) => latest.unwrap_or(Self::LATEST),
            Some(26..) => Self::Ubuntu2604,
        }
    }

    /// Returns the Ubuntu release of the same generation.
    pub fn as_ubuntu(self) -> Self {
        match self {
            Self::Debian11 => Self::Ubuntu2004,
            Self::Debian12 => Self::Ubuntu2204,
            Self::Debian13 => Self::Ubuntu2404,
            ubuntu => ubuntu,
        }
    }

    /// Returns the Debian release that comes closest.
    pub(crate) fn as_debian(self) -> Self {
        match self {
            Self::Debian11 | Self::Ubuntu2004 => Self::Debian11,
            Self::Debian12 | Self::Ubuntu2204 => Self::Debian12,
            Self::Debian13 | Self::Ubuntu2404 | Self::Ubuntu2604 => Self::Debian13,
        }
    }

    pub(crate) fn packages(self) -> Vec<&'static str> {
        [PACKAGES, if self.as_ubuntu() == Self::Ubuntu2204 { PACKAGES_OF_2204 } else { &[] }].concat()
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
            ("ubuntu-18.04", Base::Ubuntu2004),
            ("Ubuntu-22.04-arm", Base::Ubuntu2204),
            ("ubuntu-24.04", Base::Ubuntu2404),
            ("ubuntu-26.04", Base::Ubuntu2604),
            ("ubuntu-latest", Base::Ubuntu2604),
            ("self-hosted", Base::Ubuntu2404),
        ] {
            assert_eq!(Base::for_labels(&[label.into()], None), base, "{label}");
        }
    }
}
