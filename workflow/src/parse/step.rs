//! Reads a job's steps.

use std::collections::HashSet;

use super::{Reader, is_set, words};
use crate::{ActionRef, Condition, Diagnostic, Spanned, Step, StepBody, Template};

/// Returns the steps within a `parallel` step. Any other step has none.
fn members(step: &Template) -> &[Template] {
    step.get("parallel").map_or(&[], Template::items)
}

impl Reader<'_> {
    pub(super) fn steps(&mut self, steps: Option<&Template>, job: &Spanned<String>) -> Vec<Step> {
        let steps = steps.map_or(&[][..], Template::items);
        if steps.is_empty() {
            self.diagnostics.push(Diagnostic::warning(job.span, format!("job `{}` has no steps", job.value)));
        }
        self.step_list(steps)
    }

    pub(super) fn step_list(&mut self, steps: &[Template]) -> Vec<Step> {
        let mut ids = HashSet::new();
        for id in steps
            .iter()
            .chain(steps.iter().flat_map(members))
            .filter_map(|step| step.get("id"))
            .map(Template::word)
        {
            self.check_id(&id);
            if !ids.insert(id.value.to_lowercase()) {
                self.diagnostics
                    .push(Diagnostic::error(id.span, format!("another step has the id `{}`", id.value)));
            }
        }
        let mut read = Vec::new();
        for step in steps {
            for member in members(step) {
                read.push(Step { background: true, ..self.step(member, &read) });
            }
            read.push(self.step(step, &read));
        }
        read
    }

    /// Finds the position of the earlier `background` step with this id, and reports an error if there is
    /// none.
    fn target(&mut self, id: Spanned<String>, earlier: &[Step]) -> usize {
        let is_it = |step: &Step| {
            step.background && step.id.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(&id.value))
        };
        earlier.iter().position(is_it).unwrap_or_else(|| {
            let error =
                Diagnostic::error(id.span, format!("no earlier `background` step has the id `{}`", id.value));
            self.diagnostics
                .push(error.suggest(&id.value, earlier.iter().filter_map(|step| step.id.as_deref())));
            0
        })
    }

    fn step(&mut self, step: &Template, earlier: &[Step]) -> Step {
        let field = |name| step.get(name).cloned();
        let (body, default_name) = if let Some(script) = field("run") {
            let name = format!("Run {}", self.first_line(&script));
            (
                StepBody::Run {
                    script,
                    shell: field("shell"),
                    working_directory: field("working-directory"),
                },
                name,
            )
        } else if let Some(uses) = step.get("uses").map(Template::word) {
            let name = format!("Run {}", uses.value);
            (StepBody::Uses { action: self.action(uses), with: field("with") }, name)
        } else if let Some(id) = step.get("cancel") {
            (StepBody::Cancel(self.target(id.word(), earlier)), "Cancel".into())
        } else if step.get("wait-all").is_some() {
            let all = (0..earlier.len()).filter(|position| earlier[*position].background);
            (StepBody::Wait(all.collect()), "Wait for all".into())
        } else {
            // This is `wait` or `parallel`. The members of a `parallel` are the last of the earlier steps.
            let named = words(step.get("wait")).into_iter().map(|id| self.target(id, earlier));
            (
                StepBody::Wait(named.chain(earlier.len() - members(step).len()..earlier.len()).collect()),
                "Wait".into(),
            )
        };
        let condition = match body {
            StepBody::Wait(_) | StepBody::Cancel(_) => Condition::or_always(step.get("if"), step.span),
            _ => Condition::new(step.get("if")),
        };
        let name = step.get("name").map(|name| self.first_line(name)).filter(|name| !name.is_empty());
        Step {
            span: step.span,
            id: step.get("id").map(|id| id.word().value),
            name: field("name"),
            written_name: name.unwrap_or(default_name),
            condition,
            env: field("env"),
            continue_on_error: field("continue-on-error"),
            timeout_minutes: field("timeout-minutes"),
            background: is_set(step, "background"),
            body,
        }
    }

    fn first_line(&self, text: &Template) -> String {
        text.written(self.source).trim().lines().next().unwrap_or_default().trim_end().to_owned()
    }

    fn action(&mut self, uses: Spanned<String>) -> Spanned<ActionRef> {
        let text = uses.value.as_str();
        let action = if let Some(image) = text.strip_prefix("docker://") {
            (!image.is_empty()).then(|| ActionRef::Docker(image.into()))
        } else if ["./", ".\\", "$/"].iter().any(|prefix| text.starts_with(prefix)) {
            Some(ActionRef::Local(text.into()))
        } else {
            text.split_once('@')
                .filter(|(name, git_ref)| {
                    name.split('/').filter(|part| !part.is_empty()).count() >= 2 && !git_ref.is_empty()
                })
                .map(|(name, git_ref)| ActionRef::Remote { name: name.into(), git_ref: git_ref.into() })
        };
        if action.is_none() {
            let error = Diagnostic::error(uses.span, format!("`{text}` names no action"));
            self.diagnostics.push(error.hint("write `owner/repository@ref`, `./path` or `docker://image`"));
        }
        Spanned { value: action.unwrap_or(ActionRef::Local(uses.value)), span: uses.span }
    }
}
