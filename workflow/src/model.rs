//! A workflow that has passed every check.

use crate::{Condition, Span, Spanned, Template};

#[derive(Debug, Clone)]
pub struct Workflow {
    pub name: Option<String>,
    /// The events under `on`, in the order written.
    pub triggers: Vec<Trigger>,
    pub env: Option<Template>,
    /// The mapping under `defaults.run`.
    pub run_defaults: Option<Template>,
    pub permissions: Option<Template>,
    pub cache_mode: Option<String>,
    pub jobs: Vec<Job>,
    /// Unquoted versions such as `3.10`, as they are written.
    pub lost_zeros: Vec<Spanned<String>>,
}

impl Workflow {
    pub fn trigger(&self, event: &str) -> Option<&Trigger> {
        self.triggers.iter().find(|trigger| trigger.event == event)
    }

    pub fn job(&self, id: &str) -> Option<&Job> {
        self.jobs.iter().find(|job| job.id.value.eq_ignore_ascii_case(id))
    }
}

#[derive(Debug, Clone)]
pub struct Trigger {
    pub event: String,
    /// The activity types that start the workflow, if it lists any.
    pub types: Vec<String>,
    pub inputs: Vec<Input>,
    /// The secrets that a reusable workflow declares.
    pub secrets: Vec<Input>,
    /// The outputs that a reusable workflow gives its caller.
    pub outputs: Vec<(String, Template)>,
    pub filters: Vec<Filter>,
}

/// One of `branches`, `tags` and `paths`, or the same with `-ignore`.
#[derive(Debug, Clone)]
pub struct Filter {
    pub key: Spanned<String>,
    pub patterns: Vec<String>,
}

/// A declared input or secret.
#[derive(Debug, Clone)]
pub struct Input {
    pub name: Spanned<String>,
    pub kind: InputKind,
    pub required: bool,
    pub default: Option<Template>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum InputKind {
    Text,
    Boolean,
    Number,
    Choice(Vec<String>),
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: Spanned<String>,
    pub name: Option<Template>,
    pub needs: Vec<Spanned<String>>,
    pub condition: Condition,
    pub strategy: Option<Template>,
    pub permissions: Option<Template>,
    pub cache_mode: Option<String>,
    pub body: JobBody,
    /// The job's whole mapping, for finding out what its expressions read.
    pub written: Template,
}

#[derive(Debug, Clone)]
pub enum JobBody {
    Steps(Box<StepsJob>),
    Call(Box<WorkflowCall>),
}

#[derive(Debug, Clone)]
pub struct StepsJob {
    pub runs_on: Template,
    pub env: Option<Template>,
    /// The mapping under `defaults.run`.
    pub run_defaults: Option<Template>,
    pub timeout_minutes: Option<Template>,
    pub continue_on_error: Option<Template>,
    pub container: Option<Template>,
    pub services: Option<Template>,
    pub outputs: Option<Template>,
    pub steps: Vec<Step>,
    /// The secrets that the job's expressions name.
    pub secrets: Vec<Spanned<String>>,
}

/// A job that is a reusable workflow.
#[derive(Debug, Clone)]
pub struct WorkflowCall {
    pub uses: Spanned<String>,
    pub with: Option<Template>,
    /// A mapping, or the word `inherit`.
    pub secrets: Option<Template>,
}

#[derive(Debug, Clone)]
pub struct Step {
    pub span: Span,
    pub id: Option<String>,
    pub name: Option<Template>,
    /// The name's text as written, or what GitHub shows for a step without one.
    pub written_name: String,
    pub condition: Condition,
    pub env: Option<Template>,
    pub continue_on_error: Option<Template>,
    pub timeout_minutes: Option<Template>,
    pub background: bool,
    pub body: StepBody,
}

#[derive(Debug, Clone)]
pub enum StepBody {
    Run {
        script: Template,
        shell: Option<Template>,
        working_directory: Option<Template>,
    },
    Uses {
        action: Spanned<ActionRef>,
        with: Option<Template>,
    },
    /// Waits for the `background` steps at these positions. A `parallel` step becomes its members as
    /// background steps, followed by this.
    Wait(Vec<usize>),
    /// Cancels the `background` step at this position.
    Cancel(usize),
}

/// An `action.yml`.
#[derive(Debug, Clone)]
pub struct ActionFile {
    pub inputs: Vec<Input>,
    pub runs: Runs,
}

#[derive(Debug, Clone)]
pub enum Runs {
    Composite { steps: Vec<Step>, outputs: Vec<(String, Template)> },
    Node { version: u32, main: String, pre: Option<Hook>, post: Option<Hook> },
    Docker(Box<DockerAction>),
}

#[derive(Debug, Clone, Default)]
pub struct DockerAction {
    /// `docker://NAME`, or the path of a Dockerfile.
    pub image: String,
    pub entrypoint: Option<String>,
    pub args: Option<Template>,
    pub env: Option<Template>,
    pub pre: Option<Hook>,
    pub post: Option<Hook>,
}

impl Runs {
    /// Returns the action's `pre` and `post` hooks, in that order.
    pub fn hooks(&self) -> [Option<&Hook>; 2] {
        match self {
            Self::Composite { .. } => [None; 2],
            Self::Node { pre, post, .. } => [pre.as_ref(), post.as_ref()],
            Self::Docker(action) => [action.pre.as_ref(), action.post.as_ref()],
        }
    }
}

/// A script or an entry point that runs before the job's steps, or after them.
#[derive(Debug, Clone)]
pub struct Hook {
    pub script: String,
    pub condition: Condition,
}

/// What follows `uses:` in a step.
#[derive(Debug, Clone, PartialEq)]
pub enum ActionRef {
    /// `owner/repository[/folder]@ref`.
    Remote { name: String, git_ref: String },
    /// `./path` or `$/path`.
    Local(String),
    /// `docker://image`.
    Docker(String),
}

impl std::fmt::Display for ActionRef {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Remote { name, git_ref } => write!(out, "{name}@{git_ref}"),
            Self::Local(path) => out.write_str(path),
            Self::Docker(image) => write!(out, "docker://{image}"),
        }
    }
}
