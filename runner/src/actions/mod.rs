//! The actions that are built in, and how the others are served.

mod build_push;
mod cache;
mod ccache;
mod checkout;
mod conda_environment;
mod cuda_toolkit;
mod definition;
mod delete_artifact;
mod docker_setup;
mod download_artifact;
mod find;
mod get_cmake;
mod merge_artifacts;
mod release;
mod reports;
mod served;
mod setup_micromamba;
mod setup_miniconda;
mod setup_node;
mod setup_pixi;
mod setup_python;
mod setup_uv;
mod skipped;
mod upload_artifact;
mod version;
mod walk;

use repro_envs::Spec;
use repro_envs::image::ImageName;

pub use self::checkout::Checkout;
pub use self::definition::{Definition, MAX_DEPTH, plain_path};
pub use self::release::{Release, retired};
pub use self::served::{Place, Served, served, served_in_format_1, unsupported};
pub use self::skipped::{ONLY_PREPARES, SkippedUse, is_address_or_token};
pub use self::upload_artifact::check_name;
pub use self::walk::Walk;
use crate::job::{ActionStep, Inputs, Request, StepResult};

pub trait Action: Sync {
    /// The inputs that the action honours, or that make no difference here. Others get a warning.
    fn inputs(&self) -> &'static [&'static str];

    /// The inputs that cannot be honoured, and without which the step might end otherwise. They make it fail.
    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &[]
    }

    fn role(&self) -> Role {
        Role::Layers
    }

    /// Whether the real action also changes something on GitHub, so that a driver must leave its job there.
    fn acts_on_github(&self) -> bool {
        false
    }

    /// Changes what the cell starts with, given the inputs that are known before any step.
    fn declare(&self, _inputs: &Inputs, _spec: &mut Spec) {}

    /// The images that the step would need and those that it would make, or why it would fail.
    fn images(&self, _inputs: &Inputs, _request: &Request) -> Result<[Vec<ImageName>; 2], String> {
        Ok(Default::default())
    }

    /// Does the step's work, and may leave some for the end of the job.
    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>>;
}

/// Decides whether `repro lock` and `repro shell` apply an action.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Checkout,
    /// It has something to pin.
    Layers,
    Restore,
    /// It counts as a script that installs.
    Images,
    Other,
}

/// Work that runs after the job's steps, the latest first.
pub struct Post {
    /// Otherwise it runs even after a failure or a cancellation.
    pub only_after_success: bool,
    pub run: Box<dyn FnOnce(&mut ActionStep) -> StepResult>,
}

/// Each is served at any ref.
const BUILT_IN: &[(&str, &dyn Action)] = &[
    ("actions/cache", &cache::Cache::Both),
    ("actions/cache/restore", &cache::Cache::Restore),
    ("actions/cache/save", &cache::Cache::Save),
    ("actions/checkout", &checkout::Checkout),
    ("actions/download-artifact", &download_artifact::DownloadArtifact),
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
    ("prefix-dev/setup-pixi", &setup_pixi::SetupPixi),
];
