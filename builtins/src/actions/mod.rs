//! One file for each built-in action, and the table that lists them.

mod build_push;
mod cache;
mod ccache;
mod checkout;
mod conda_environment;
mod cuda_toolkit;
mod delete_artifact;
mod docker_setup;
mod download_artifact;
mod get_cmake;
mod merge_artifacts;
mod reports;
mod setup_go;
mod setup_java;
mod setup_micromamba;
mod setup_miniconda;
mod setup_node;
mod setup_pixi;
mod setup_pnpm;
mod setup_python;
mod setup_ruby;
mod setup_rust;
mod setup_uv;
mod upload_artifact;
mod version;

pub use self::checkout::Checkout;
pub use self::reports::read_tests;
pub use self::upload_artifact::check_name;
use crate::Action;

/// Each of these actions is served at any ref.
pub const BUILT_IN: &[(&str, &dyn Action)] = &[
    ("actions-rs/toolchain", &setup_rust::SetupRust::ActionsRs),
    ("actions-rust-lang/setup-rust-toolchain", &setup_rust::SetupRust::RustLang),
    ("actions/cache", &cache::Cache::Both),
    ("actions/cache/restore", &cache::Cache::Restore),
    ("actions/cache/save", &cache::Cache::Save),
    ("actions/checkout", &checkout::Checkout),
    ("actions/download-artifact", &download_artifact::DownloadArtifact),
    ("actions/setup-go", &setup_go::SetupGo),
    ("actions/setup-java", &setup_java::SetupJava),
    ("actions/setup-node", &setup_node::SetupNode),
    ("actions/setup-python", &setup_python::SetupPython),
    ("actions/upload-artifact", &upload_artifact::UploadArtifact),
    ("actions/upload-artifact/merge", &merge_artifacts::MergeArtifacts),
    ("astral-sh/setup-uv", &setup_uv::SetupUv),
    ("conda-incubator/setup-miniconda", &setup_miniconda::SetupMiniconda),
    ("docker/build-push-action", &build_push::BuildPush),
    ("docker/login-action", &docker_setup::Login),
    ("docker/setup-buildx-action", &docker_setup::SetupBuildx),
    ("docker/setup-qemu-action", &docker_setup::SetupQemu),
    ("dorny/test-reporter", &reports::TestReporter),
    ("dtolnay/rust-toolchain", &setup_rust::SetupRust::Dtolnay),
    ("EnricoMi/publish-unit-test-result-action", &reports::PublishResults),
    ("EnricoMi/publish-unit-test-result-action/composite", &reports::PublishResults),
    ("EnricoMi/publish-unit-test-result-action/docker", &reports::PublishResults),
    ("EnricoMi/publish-unit-test-result-action/linux", &reports::PublishResults),
    ("geekyeggo/delete-artifact", &delete_artifact::DeleteArtifact),
    ("goanpeca/setup-miniconda", &setup_miniconda::SetupMiniconda),
    ("hendrikmuhs/ccache-action", &ccache::Ccache),
    ("Jimver/cuda-toolkit", &cuda_toolkit::CudaToolkit),
    ("lukka/get-cmake", &get_cmake::GetCmake),
    ("mamba-org/setup-micromamba", &setup_micromamba::SetupMicromamba),
    ("mikepenz/action-junit-report", &reports::JunitReport),
    ("pnpm/action-setup", &setup_pnpm::SetupPnpm),
    ("prefix-dev/setup-pixi", &setup_pixi::SetupPixi),
    ("ruby/setup-ruby", &setup_ruby::SetupRuby),
];
