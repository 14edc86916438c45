//! Checks calls of reusable workflows against what those workflows declare.

use crate::{Diagnostic, Input, InputKind, JobBody, Span, Template, Value, Workflow, WorkflowCall};

/// GitHub's limits on nested calls, and on the calls that one workflow leads to.
const MAX_DEPTH: usize = 10;
const MAX_CALLS: usize = 1000;

/// Finds the workflow that a `uses:` names. A call whose workflow is not found is not checked.
type Load<'a> = &'a mut dyn FnMut(&str) -> Option<Workflow>;

/// Checks the calls that `workflow` makes, and theirs in turn. Each diagnostic points into `workflow`.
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
            let name = &call.uses.value;
            let span = call.uses.span;
            self.count += 1;
            if depth > MAX_DEPTH || self.count > MAX_CALLS {
                let message =
                    format!("reusable workflows nest over {MAX_DEPTH} deep, or make over {MAX_CALLS} calls");
                return vec![Diagnostic::error(span, message)];
            }
            let Some(called) = (self.load)(name) else { continue };
            faults.extend(check_interface(call, &called));
            let granted = job.permissions.as_ref().or(caller.permissions.as_ref()).or(inherited);
            if let Some(scope) = granted.and_then(|granted| excess_permission(granted, &called)) {
                let warning =
                    Diagnostic::warning(span, format!("GitHub refuses this call: `{name}` asks for {scope}"));
                faults.push(warning.hint("grant it under this job's `permissions`"));
            }
            if let Some(nested) = self.check(&called, granted, depth + 1).first() {
                let error = Diagnostic::error(span, format!("in `{name}`: {}", nested.message));
                faults.push(Diagnostic { severity: nested.severity, ..error });
            }
        }
        faults
    }
}

fn check_interface(call: &WorkflowCall, called: &Workflow) -> Vec<Diagnostic> {
    let Some(declared) = called.trigger("workflow_call") else {
        return vec![Diagnostic::error(
            call.uses.span,
            format!("`{}` has no `on: workflow_call`", call.uses.value),
        )];
    };
    let mut faults = check_arguments("input", call.with.as_ref(), &declared.inputs, call.uses.span);
    // A literal here is `secrets: inherit`, which passes every secret.
    if call.secrets.as_ref().and_then(Template::literal).is_none() {
        faults.extend(check_arguments("secret", call.secrets.as_ref(), &declared.secrets, call.uses.span));
    }
    faults
}

fn check_arguments(noun: &str, given: Option<&Template>, declared: &[Input], call: Span) -> Vec<Diagnostic> {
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

/// Returns the first permission that `called` asks for beyond those `granted`.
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
