//! Reads an `action.yml`.

use super::{Reader, input, outputs};
use crate::schema::Checker;
use crate::{ActionFile, Condition, Diagnostic, DockerAction, Hook, Runs, Spanned, Template, yaml};

/// Parses an `action.yml`. Returns the action, unless there are errors, and all errors and warnings.
pub fn parse_action(source: &str) -> (Option<ActionFile>, Vec<Diagnostic>) {
    let mut warnings = Vec::new();
    let root = match yaml::read(source, &mut warnings) {
        Ok(root) => root,
        Err(error) => return (None, vec![error]),
    };
    let mut checker = Checker::new(source, warnings);
    let root = checker.action(&root);
    let mut reader = Reader { source, diagnostics: checker.diagnostics };
    if reader.failed() {
        return (None, reader.diagnostics);
    }
    let runs = match reader.runs(&root) {
        Ok(runs) => runs,
        Err(fault) => {
            reader.diagnostics.push(fault);
            return (None, reader.diagnostics);
        }
    };
    let inputs = root.get("inputs").into_iter().flat_map(Template::entries).map(input).collect();
    let action = (!reader.failed()).then_some(ActionFile { inputs, runs });
    (action, reader.diagnostics)
}

impl Reader<'_> {
    fn runs(&mut self, root: &Template) -> Result<Runs, Diagnostic> {
        let runs = root.get("runs").unwrap_or(root);
        let Spanned { value: using, span } = runs.get("using").unwrap_or(runs).word();
        let field = |name| {
            runs.get(name)
                .ok_or_else(|| Diagnostic::error(span, format!("a `{using}` action needs `{name}`")))
        };
        let hook = |name: &str, suffix: &str| {
            let condition = Condition::or_always(runs.get(&format!("{name}-if")), span);
            runs.get(&format!("{name}{suffix}")).map(|script| Hook { script: script.word().value, condition })
        };
        match using.to_lowercase().as_str() {
            "composite" => {
                Ok(Runs::Composite { steps: self.step_list(field("steps")?.items()), outputs: outputs(root) })
            }
            "docker" => Ok(Runs::Docker(Box::new(DockerAction {
                image: field("image")?.word().value,
                entrypoint: runs.get("entrypoint").map(|program| program.word().value),
                args: runs.get("args").cloned(),
                env: runs.get("env").cloned(),
                pre: hook("pre", "-entrypoint"),
                post: hook("post", "-entrypoint"),
            }))),
            other if let Some(Ok(version)) = other.strip_prefix("node").map(str::parse) => Ok(Runs::Node {
                version,
                main: field("main")?.word().value,
                pre: hook("pre", ""),
                post: hook("post", ""),
            }),
            _ => Err(Diagnostic::error(
                span,
                format!("expected `composite`, `docker` or such as `node24`, found `{using}`"),
            )),
        }
    }
}
