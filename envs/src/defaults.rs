//! The only addresses of outside services in the source.

/// Serves Debian's archives as they stood at any moment, under `ARCHIVE/TIMESTAMP`.
pub const DEBIAN_SNAPSHOTS: &str = "https://snapshot.debian.org/archive";
pub const DOCKER_HUB: &str = "index.docker.io";
/// The other registries that a thin bundle may have images pulled from.
pub const PUBLIC_REGISTRIES: [&str; 8] = [
    "gcr.io",
    "ghcr.io",
    "mcr.microsoft.com",
    "nvcr.io",
    "public.ecr.aws",
    "quay.io",
    "registry.gitlab.com",
    "registry.k8s.io",
];
pub const GITHUB: &str = "https://github.com";
pub const GITHUB_API: &str = "https://api.github.com";
/// Signs the ID tokens of jobs on GitHub Actions.
pub const GITHUB_OIDC_ISSUER: &str = "https://token.actions.githubusercontent.com";
pub const UBUNTU: &str = if cfg!(target_arch = "aarch64") {
    "http://ports.ubuntu.com/ubuntu-ports"
} else {
    "http://archive.ubuntu.com/ubuntu"
};
/// Serves Ubuntu's archive as it stood at any moment, under `ubuntu/TIMESTAMP`.
pub const UBUNTU_SNAPSHOTS: &str = "https://snapshot.ubuntu.com";
/// Serves the real rustup, for the parts of Rust that conda-forge lacks.
pub const RUSTUP: &str = "https://static.rust-lang.org/rustup";
