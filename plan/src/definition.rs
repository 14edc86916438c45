//! An action that is made of files, and its `action.yml`.

use std::sync::Arc;

use repro_core::{Error, Result, SourceFile, decode};
use repro_workflow::expr::Context;
use repro_workflow::{
    ActionFile, Diagnostic, MAX_FILE_BYTES, Object, Runs, Span, Step, StepBody, Template, parse_action,
};

/// GitHub's limit on actions within actions.
pub const MAX_DEPTH: usize = 10;

#[derive(Clone)]
pub struct Definition {
    pub file: Arc<SourceFile>,
    pub action: ActionFile,
}

impl Definition {
    /// Finds and parses the action's metadata. `read` reads a file of its folder, which messages call `shown`.
    pub fn read(shown: &str, read: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Option<Self>> {
        for name in ["action.yml", "action.yaml"] {
            let Some(bytes) = read(name)? else { continue };
            let path = format!("{}/{name}", shown.trim_end_matches('/')).trim_start_matches("./").to_owned();
            let source = decode(bytes.as_slice(), path.as_ref(), MAX_FILE_BYTES)?;
            let (action, diagnostics) = parse_action(&source);
            let file = Arc::new(SourceFile { path, source, workflow: None, diagnostics });
            return match (action, file.diagnostics.iter().find(|fault| fault.is_error())) {
                (Some(action), _) => Ok(Some(Self { file, action })),
                (None, fault) => {
                    Err(fault.map_or_else(|| Error::input(&file.path), |fault| file.error(fault.clone())))
                }
            };
        }
        Ok(None)
    }

    pub fn steps(&self) -> &[Step] {
        if let Runs::Composite { steps, .. } = &self.action.runs { steps } else { &[] }
    }

    /// Whether the default of an input is `github.token`.
    pub fn takes_token(&self) -> bool {
        let defaults = self.action.inputs.iter().filter_map(|input| input.default.as_ref());
        defaults
            .flat_map(|default| default.properties_of("github"))
            .any(|name| name.value.eq_ignore_ascii_case("token"))
    }

    /// Returns the action's inputs: those that the step gives, and the defaults of the others.
    pub fn inputs(&self, given: Vec<(String, String)>, context: &Context) -> Result<Object> {
        let mut inputs: Object = given.into_iter().collect();
        for input in &self.action.inputs {
            if inputs.get(&input.name.value).is_none() {
                let default = input.default.as_ref().map(|default| default.text(context)).transpose();
                inputs.set(
                    &input.name.value,
                    default.map_err(|fault| self.file.error(fault))?.unwrap_or_default(),
                );
            }
        }
        Ok(inputs)
    }

    /// Returns all inputs as they look before anything has run, and then only those that no run can change.
    pub fn foresee(&self, with: Option<&Template>, context: &Context) -> (Object, Object) {
        let given = with.map_or(Ok(Vec::new()), |with| with.pairs(context));
        let is_open = |name: &str| {
            let written = with.and_then(|with| with.get(name));
            given.is_err()
                || written.is_some_and(|value| {
                    ["steps", "needs", "secrets", "env"].iter().any(|it| value.reads(it))
                })
        };
        let inputs = self.inputs(given.clone().unwrap_or_default(), context).unwrap_or_default();
        let known = inputs
            .iter()
            .filter(|(name, _)| !is_open(name))
            .map(|(name, value)| (name, value.clone()))
            .collect();
        (inputs, known)
    }

    /// Returns warnings about missing and unknown inputs. As on GitHub, the action still runs.
    pub fn input_warnings(&self, step: &Step) -> Vec<Diagnostic> {
        let StepBody::Uses { action, with } = &step.body else { return Vec::new() };
        let Some(given) = with.as_ref().map_or(Some(Vec::new()), |with| with.keys()) else {
            return Vec::new();
        };
        let names = || self.action.inputs.iter().map(|input| input.name.value.as_str());
        let warning =
            |span: Span, text: String| Diagnostic::warning(span, format!("{} {text}", action.value));
        let lacking = self.action.inputs.iter().filter(|input| {
            input.required
                && input.default.is_none()
                && !given.iter().any(|key| key.value.eq_ignore_ascii_case(&input.name.value))
        });
        let is_docker_input = |key: &str| {
            matches!(self.action.runs, Runs::Docker(_))
                && ["args", "entrypoint"].contains(&&*key.to_lowercase())
        };
        let unknown = given.iter().filter(|key| {
            !is_docker_input(&key.value) && !names().any(|name| name.eq_ignore_ascii_case(&key.value))
        });
        let lacking = lacking.map(|input| {
            warning(action.span, format!("requires the input `{}`, which is not given", input.name.value))
        });
        let unknown = unknown.map(|key| {
            warning(key.span, format!("has no input `{}`", key.value)).suggest(&key.value, names())
        });
        lacking.chain(unknown).collect()
    }
}
