//! The folders in which installers and compilers keep what they have fetched or made.

/// In the home folder. What these hold makes tools quicker, and changes no result.
pub const CACHES: [&str; 8] = [
    ".cache/pip",
    ".cache/uv",
    ".cache/ccache",
    ".cache/sccache",
    ".ccache",
    ".npm",
    "conda_pkgs_dir",
    ".conda/pkgs",
];
