//! Reads one job.

use super::{Reader, cache_mode, run_defaults, words};
use crate::template::Kind;
use crate::{Condition, Diagnostic, Job, JobBody, Spanned, StepsJob, Template, WorkflowCall};

impl Reader<'_> {
    pub(super) fn job(&mut self, id: Spanned<String>, job: &Template) -> Job {
        self.check_id(&id);
        let field = |name| job.get(name).cloned();
        let axes = job.get("strategy").and_then(|strategy| strategy.get("matrix"));
        for (axis, values) in axes.into_iter().flat_map(Template::entries) {
            let name = axis.word().value;
            if matches!(&values.kind, Kind::List(items) if items.is_empty())
                && name != "include"
                && name != "exclude"
            {
                self.diagnostics.push(crate::matrix::empty_axis(axis.span, &name));
            }
        }
        let body = match field("runs-on") {
            Some(runs_on) => {
                self.check_runner_group(&runs_on);
                JobBody::Steps(Box::new(StepsJob {
                    runs_on,
                    env: field("env"),
                    run_defaults: run_defaults(job),
                    timeout_minutes: field("timeout-minutes"),
                    continue_on_error: field("continue-on-error"),
                    container: field("container"),
                    services: field("services"),
                    outputs: field("outputs"),
                    steps: self.steps(job.get("steps"), &id),
                    secrets: job.properties_of("secrets"),
                }))
            }
            None => JobBody::Call(Box::new(WorkflowCall {
                uses: job.get("uses").unwrap_or(job).word(),
                with: field("with"),
                secrets: field("secrets"),
            })),
        };
        Job {
            id,
            name: field("name"),
            needs: words(job.get("needs")),
            condition: Condition::new(job.get("if")),
            strategy: field("strategy"),
            permissions: field("permissions"),
            cache_mode: cache_mode(job),
            body,
            written: job.clone(),
        }
    }

    fn check_runner_group(&mut self, runs_on: &Template) {
        let Some(group) = runs_on.get("group").map(Template::word) else { return };
        let Some((owner, name)) = group.value.split_once('/') else { return };
        if !["org", "organization", "ent", "enterprise"].contains(&owner)
            || name.is_empty()
            || name.contains('/')
        {
            let message = "a runner group is `NAME`, `organization/NAME` or `enterprise/NAME`";
            self.diagnostics.push(Diagnostic::warning(group.span, message));
        }
    }
}
