//! Checks calls of reusable workflows against what those workflows declare.

use crate::{Diagnostic, Input, InputKind, JobBody, Span, Template, Value, Workflow, WorkflowCall};

/// GitHub's limits on nested calls, and on the calls that one workflow leads to.
const MAX_DEPTH: usize = 10;
const MAX_CALLS: usize = 1000;

/// Finds the workflow that a `uses:` names. One that it cannot find is not checked.
type Load<'a> = &'a mut dyn FnMut(&str) -> Option<Workflow>;

/// The faults in `workflow`'s calls, each pointing into `workflow`.
pub fn check_calls(workflow: &Workflow, load: Load) -> Vec<Diagnostic> {
    Calls { load, count: 0 }.check(workflow, None, 1)
}

struct Calls<'a> {
    load: Load<'a>,
    count: usize,
}

impl Calls<'_> {
    fn check(&mut self, caller: &Workflow, inherited: Option<&Template>, depth: usize) -> Vec<Diagnostic> {
        let mut faults = Vec::new();
        for job in &caller.jobs {
            let JobBody::Call(call) = &job.body else { continue };
            let (name, span) = (&call.uses.value, call.uses.span);
            self.count += 1;
            if depth > MAX_DEPTH || self.count > MAX_CALLS {
                let message =
                    format!("reusable workflows nest over {MAX_DEPTH} deep, or make over {MAX_CALLS} calls");
                return vec![Diagnostic::error(span, message)];
            }
            let Some(called) = (self.load)(name) else { continue };
            faults.extend(interface(call, &called));
            let granted = job.permissions.as_ref().or(caller.permissions.as_ref()).or(inherited);
            faults.extend(granted.and_then(|granted| excess_permission(granted, &called)).map(|scope| {
                Diagnostic::warning(span, format!("GitHub refuses this call: `{name}` asks for {scope}"))
                    .hint("grant it under this job's `permissions`")
            }));
            faults.extend(self.check(&called, granted, depth + 1).into_iter().take(1).map(|nested| {
                Diagnostic {
                    severity: nested.severity,
                    ..Diagnostic::error(span, format!("in `{name}`: {}", nested.message))
                }
            }));
        }
        faults
    }
}

fn interface(call: &WorkflowCall, called: &Workflow) -> Vec<Diagnostic> {
    let Some(declared) = called.trigger("workflow_call") else {
        return vec![Diagnostic::error(
            call.uses.span,
            format!("`{}` has no `on: workflow_call`", call.uses.value),
        )];
    };
    let mut faults = arguments("input", call.with.as_ref(), &declared.inputs, call.uses.span);
    if call.secrets.as_ref().and_then(Template::literal).is_none() {
        faults.extend(arguments("secret", call.secrets.as_ref(), &declared.secrets, call.uses.span));
    }
    faults
}

fn arguments(noun: &str, given: Option<&Template>, declared: &[Input], call: Span) -> Vec<Diagnostic> {
    let given: Vec<_> =
        given.into_iter().flat_map(Template::entries).map(|(key, value)| (key.word(), value)).collect();
    let mut faults = Vec::new();
    for input in declared.iter().filter(|input| input.required && input.default.is_none()) {
        if !given.iter().any(|(name, _)| name.value.eq_ignore_ascii_case(&input.name.value)) {
            faults
                .push(Diagnostic::error(call, format!("this call needs the {noun} `{}`", input.name.value)));
        }
    }
    for (name, value) in given {
        let input = declared.iter().find(|input| input.name.value.eq_ignore_ascii_case(&name.value));
        faults.push(match (input.map(|input| &input.kind), value.literal()) {
            (None, _) => {
                Diagnostic::error(name.span, format!("the called workflow has no {noun} `{}`", name.value))
                    .suggest(&name.value, declared.iter().map(|input| input.name.value.as_str()))
            }
            (Some(InputKind::Boolean), Some(found)) if !matches!(found, Value::Bool(_)) => {
                value.mismatch("true or false", found)
            }
            (Some(InputKind::Number), Some(found)) if !matches!(found, Value::Number(_)) => {
                value.mismatch("a number", found)
            }
            _ => continue,
        });
    }
    faults
}

/// The first permission that `called` asks for beyond those `granted`.
fn excess_permission(granted: &Template, called: &Workflow) -> Option<String> {
    let rank = |level: &Template| match level.word().value.as_str() {
        "write" | "write-all" => 2,
        "read" | "read-all" => 1,
        _ => 0,
    };
    let requests = called.jobs.iter().map(|job| &job.permissions).chain([&called.permissions]);
    requests.flatten().find_map(|request| {
        if rank(request) > rank(granted) {
            return Some(format!("`{}`", request.word().value));
        }
        request.entries().find_map(|(scope, level)| {
            let scope = scope.word().value;
            let allowed = rank(granted.get(&scope).unwrap_or(granted));
            (rank(level) > allowed).then(|| format!("`{scope}: {}`", level.word().value))
        })
    })
}
