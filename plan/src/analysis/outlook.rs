//! What a step may do, which decides whether the lock and the shell need it.

use repro_builtins::{Role, Served};
use repro_workflow::{Runs, Step, StepBody};

use super::{ReadAction, Walk};
use crate::JobSpec;

/// What a step may do, counting all steps within its action.
#[derive(Default)]
pub struct Outlook {
    pub adds_layers: bool,
    /// The layers that the step adds may depend on what earlier scripts write.
    pub reads_earlier_steps: bool,
    /// The step has a script, or an action that is not built in. Only a run tells whether that installs anything.
    pub runs_code: bool,
    pub needs_image: bool,
    /// The versions of Node that the step's JavaScript actions run on.
    pub nodes: Vec<u32>,
}

/// Returns the role of the step's action, if that is built in.
pub fn role_of(spec: &JobSpec, step: &Step) -> Option<Role> {
    if let Some(Served::BuiltIn(action)) = spec.served(step) { Some(action.role()) } else { None }
}

impl Outlook {
    pub fn of(spec: &JobSpec, step: &Step, read: ReadAction) -> Self {
        let mut outlook = Self::default();
        let mut walk = Walk {
            spec,
            open: &["needs"],
            read,
            visit: &mut |inner, _, definition| {
                let role = role_of(spec, inner);
                let served = spec.served(inner);
                let runs = definition.map(|definition| &definition.action.runs);
                if role == Some(Role::Layers) {
                    outlook.adds_layers = true;
                    outlook.reads_earlier_steps |= reads_earlier_steps(inner) || reads_earlier_steps(step);
                }
                outlook.runs_code |= matches!(served, None | Some(Served::Files(_)));
                outlook.needs_image |= role == Some(Role::Images)
                    || matches!(runs, Some(Runs::Docker(_)))
                    || matches!(served, Some(Served::Image(_)));
                if let Some(Runs::Node { version, .. }) = runs {
                    outlook.nodes.push(*version);
                }
            },
        };
        walk.over(std::slice::from_ref(step));
        outlook
    }
}

fn reads_earlier_steps(step: &Step) -> bool {
    let StepBody::Uses { with: Some(with), .. } = &step.body else { return false };
    let files =
        ["environment-file", "condarc-file", "python-version-file", "node-version-file", "version-file"];
    with.reads("steps") || with.reads("env") || files.iter().any(|input| with.get(input).is_some())
}
