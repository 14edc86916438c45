//! Which jobs can run under `repro`, and which keep their own steps.

use std::sync::LazyLock;

use fancy_regex::Regex;
use repro_builtins::{ActionLocation, ONLY_PREPARES, Served, SkippedUse, served};
use repro_containers::{JobContainer, Service};
use repro_git::Revision;
use repro_plan::{LEFT_OUT, MAX_DEPTH, in_job};
use repro_workflow::expr::Context;
use repro_workflow::{
    ActionRef, Arch, Job, JobBody, Object, Runs, Step, StepBody, StepsJob, Template, cells_of, parse_action,
    why_not_runnable,
};

use super::Original;

/// Commands that write to another machine, or need what no sandbox has, each as a regular expression.
const COMMANDS: [&str; 17] = [
    r"git(\s+-[Cc]\s+\S+)*\s+push",
    r"gh\s+(api|release|pr|issue|workflow|run|label|cache)",
    r"(twine|anaconda|conan|rattler-build)\s+upload",
    r"(npm|pnpm|yarn|cargo|poetry|uv|flit|hatch|pdm)\s+publish",
    r"(gem|helm|nuget|oras|podman|buildah)\s+push",
    r"(mvnw?|netlify|firebase|mike)\s+([^\n]*\s)?deploy",
    r"mkdocs\s+gh-deploy",
    r"(hf|huggingface-cli)\s+upload",
    r"aws\s+s3(api)?",
    r"(gsutil|ossutil(64)?|azcopy|rclone)\s+(-\S+\s+)*(cp|copy|r?sync)",
    r"(kubectl|terraform)\s+apply",
    r"(?<!install )(ssh|scp|sftp|rsync)\s+[^\n]*@[\w.-]*",
    r"curl\s+([^\n|;&]|\\\n)*?(?<=\s)(-X\s*(POST|PUT|PATCH|DELETE)|--request\s+(POST|PUT|PATCH|DELETE)|-T|--upload-file|-F|--form|-d|--data[a-z-]*)",
    r"(^\s*|[;&|]\s*|-m\s+|\./)(codecov|coveralls)",
    r"codecov\.io/bash",
    r"docker(-compose)?\s+((image\s+|compose\s+|manifest\s+)?push|buildx\s+(?!build|version)\w+|swarm|stack)",
    r"docker\s+(buildx\s+)?build\s+([^\n|;&]|\\\n)*?(?<=\s)(--push|--cache-to|--platform)",
];

static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"(?m)(?<![\w-])({})(?![\w-])", COMMANDS.join("|")))
        .expect("the expressions are valid")
});

/// This label's runner is a container without privileges, in which nothing can be mounted.
const SLIM: &str = "ubuntu-slim";

/// How a driver runs a job.
#[derive(Debug, Clone, PartialEq)]
pub enum JobMode {
    Sandboxed,
    /// The job runs under `repro`, except on other runners and in the cells that `repro.toml` leaves out.
    Mixed,
    /// The job keeps its own steps, for this reason.
    Native(String),
    /// The job calls the driver of the workflow at this path.
    Call(String),
}

/// A step, within a job or one of the project's composite actions.
pub struct FoundStep {
    pub step: Step,
    /// The text of a `run` step's script. It is empty for other steps.
    pub script: String,
    /// Whether the step is in a composite action, whose expressions read other contexts than the job's.
    pub is_nested: bool,
}

impl FoundStep {
    /// Returns the name of the step's remote action in lower case, or an empty string if it uses none.
    pub fn action(&self) -> String {
        match &self.step.body {
            StepBody::Uses { action, .. } if let ActionRef::Remote { name, .. } = &action.value => {
                name.to_lowercase()
            }
            _ => String::new(),
        }
    }

    pub fn input(&self, name: &str) -> Option<&Template> {
        if let StepBody::Uses { with, .. } = &self.step.body { with.as_ref()?.get(name) } else { None }
    }

    /// Whether the input is given and may have another value than `usual`.
    pub fn sets(&self, name: &str, usual: &str) -> bool {
        let is_usual =
            |input: &Template| input.literal().is_some_and(|value| ["", usual].contains(&&*value.text()));
        self.input(name).is_some_and(|input| !is_usual(input))
    }
}

/// Whether this part of a job may differ from one run of the workflow to the next.
fn varies(part: &Template) -> bool {
    ["github", "inputs", "vars", "needs"].iter().any(|name| part.reads(name))
}

/// Returns a condition for each computed label of `runs-on`, which holds unless that label is [`SLIM`].
pub fn unless_slim(runs_on: &Template) -> impl Iterator<Item = String> {
    let labels = runs_on.get("labels").unwrap_or(runs_on).items().iter();
    let computed = labels.filter(|label| label.literal().is_none()).filter_map(Template::as_expression);
    computed.map(|label| format!("!contains({label}, '{SLIM}')"))
}

impl Original<'_> {
    /// Whether an event that has the repository's secrets, and that a fork can cause, may start this workflow or one
    /// that calls it.
    fn is_started_by_forks(&self) -> bool {
        let mut reached = vec![(&self.file.path, self.model)];
        let mut next = 0;
        while let Some(&(path, model)) = reached.get(next) {
            if ["pull_request_target", "workflow_run"].iter().any(|event| model.trigger(event).is_some()) {
                return true;
            }
            let calls =
                |job: &Job| matches!(&job.body, JobBody::Call(call) if call.uses.value.ends_with(path));
            for (file, caller) in
                self.survey.all.iter().filter_map(|file| Some((file, file.workflow.as_ref()?)))
            {
                if caller.jobs.iter().any(calls) && reached.iter().all(|(known, _)| **known != file.path) {
                    reached.push((&file.path, caller));
                }
            }
            next += 1;
        }
        false
    }

    pub(super) fn way_of(&self, job: &Job, has_driver: &dyn Fn(&str) -> bool) -> JobMode {
        if self.settings.native.contains(&job.id.value) {
            return JobMode::Native("--native names it".into());
        }
        let body = match &job.body {
            JobBody::Steps(body) => body,
            JobBody::Call(call) => {
                let path = call.uses.value.strip_prefix("./").or(call.uses.value.strip_prefix("$/"));
                let foreign = || JobMode::Native("it calls a workflow that has no driver".into());
                return path
                    .filter(|path| has_driver(path))
                    .map_or_else(foreign, |path| JobMode::Call(path.into()));
            }
        };
        let way = match (self.way_by_runner(job, body), self.is_left_out(job)) {
            (way @ JobMode::Native(_), _) | (way, Some(false)) => way,
            (_, Some(true)) => JobMode::Native(format!("it {LEFT_OUT}")),
            // A job has its container in all cells or in none.
            (_, None) if body.container.is_some() => JobMode::Native(format!("a cell of it {LEFT_OUT}")),
            (_, None) => JobMode::Mixed,
        };
        match (way, self.why_native(job, body)) {
            (native @ JobMode::Native(_), _) => native,
            (_, Some(why)) if !self.settings.sandboxed.contains(&job.id.value) => JobMode::Native(why),
            (way, _) => way,
        }
    }

    /// Whether `repro.toml` leaves out the job's cells. Returns `None` if the cells differ, or if only a run can tell.
    pub(super) fn is_left_out(&self, job: &Job) -> Option<bool> {
        let name = self.model.name.as_ref().unwrap_or(&self.file.path);
        let github = Object::from_iter([("workflow", name.as_str())]);
        let context = in_job(&Context::new(Object::default()).with("github", github), &job.id.value);
        let is_fixed = !job.strategy.as_ref().is_some_and(varies);
        let bare = Job { name: None, ..job.clone() };
        let cells = is_fixed.then(|| cells_of("", &bare, &context).ok()).flatten();
        let unknown = |path: &[&str]| match path {
            ["github", "job"] => false,
            // A called workflow goes by its caller's name.
            ["github", "workflow"] => self.model.trigger("workflow_call").is_some(),
            ["matrix", ..] => cells.is_none(),
            _ => true,
        };
        let config = &self.survey.config;
        let Some(cells) = &cells else { return config.is_native(&context, &unknown) };
        let each =
            cells.iter().map(|cell| config.is_native(&context.with("matrix", cell.matrix.clone()), &unknown));
        each.reduce(|one, other| one.filter(|_| one == other)).unwrap_or(Some(false))
    }

    fn way_by_runner(&self, job: &Job, body: &StepsJob) -> JobMode {
        let is_by_matrix = body.runs_on.reads("matrix");
        if varies(&body.runs_on) || is_by_matrix && job.strategy.as_ref().is_some_and(varies) {
            return JobMode::Mixed;
        }
        let bare = Job { name: None, strategy: job.strategy.clone().filter(|_| is_by_matrix), ..job.clone() };
        let Ok(cells) = cells_of("", &bare, &Context::new(Object::default())) else { return JobMode::Mixed };
        let arch = if self.settings.binary.arch == Arch::Arm64.name() { Arch::Arm64 } else { Arch::X64 };
        let why_not = |labels: &[String]| {
            let is_slim = labels.iter().any(|label| label.eq_ignore_ascii_case(SLIM));
            why_not_runnable(labels, arch).or(is_slim.then(|| format!("runs on {SLIM}, which cannot mount")))
        };
        let reasons: Vec<String> = cells.iter().filter_map(|cell| why_not(&cell.runs_on)).collect();
        // A job either has a container or has none, and the driver's own steps run outside any.
        let of_processor = reasons.iter().find(|why| body.container.is_some() && why.contains("processor"));
        match of_processor.or(reasons.first().filter(|_| reasons.len() == cells.len())) {
            Some(why) => JobMode::Native(format!("it {why}")),
            None if reasons.is_empty() => JobMode::Sandboxed,
            None => JobMode::Mixed,
        }
    }

    fn why_native(&self, job: &Job, body: &StepsJob) -> Option<String> {
        let signs_in = job.permissions.as_ref().and_then(|all| all.get("id-token")?.literal());
        let url = job.written.get("environment").and_then(|environment| environment.get("url"));
        let options = body.container.as_ref().and_then(|container| container.get("options")?.literal());
        let services = body
            .services
            .iter()
            .flat_map(|all| all.keys().into_iter().flatten().filter_map(|id| all.get(&id.value)));
        let mut of_services = services.filter_map(|service| service.get("options")?.literal());
        let has_unsupported_service = of_services.any(|options| Service::has_unsupported(&options.text()));
        let reasons = [
            (
                options.is_some_and(|options| JobContainer::has_unsupported(&options.text())),
                "its container has an option that is not supported",
            ),
            (has_unsupported_service, "one of its services has an option that is not supported"),
            (job.written.get("snapshot").is_some(), "it makes an image of its runner"),
            (
                signs_in.is_some_and(|level| level.text() == "write"),
                "it signs in to a service with `id-token`",
            ),
            (
                url.is_some_and(|url| url.reads("steps") || url.reads("env")),
                "it deploys to an address that it works out",
            ),
            (self.reads_all_of(job, "secrets"), "it reads secrets that it does not name"),
        ];
        let of_job = reasons.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why.into());
        of_job.or_else(|| self.steps_in(body).iter().find_map(|found| self.why_step_is_native(found)))
    }

    fn why_step_is_native(&self, found: &FoundStep) -> Option<String> {
        let StepBody::Uses { action, .. } = &found.step.body else {
            let lines: Vec<&str> =
                found.script.lines().filter(|line| !line.trim_start().starts_with('#')).collect();
            let script = lines.join("\n");
            // If the search hits its backtracking limit, the script may still publish, so it counts as a match.
            let command =
                COMMAND.find(&script).map_or(Some("a long script"), |found| Some(found?.as_str()))?;
            let words = command.trim_start_matches([';', '&', '|']).split_whitespace().take(2);
            return Some(format!("it runs `{}`", words.collect::<Vec<_>>().join(" ")));
        };
        let name = found.action();
        let action = &action.value;
        let why = match self.served(action) {
            Served::Skipped(why) if why.ends_with(ONLY_PREPARES) && self.may_restrict(found) => {
                "it restricts later steps".into()
            }
            Served::Skipped(why) if why.ends_with(ONLY_PREPARES) => return None,
            Served::Skipped(why) => why.trim_start_matches("not run locally: ").to_owned(),
            Served::BuiltIn(built_in) if built_in.acts_on_github() => "it acts on GitHub".into(),
            Served::NeedsDocker => "it needs BuildKit or emulation".into(),
            _ if name == "docker/setup-qemu-action" => "it builds for other processors".into(),
            _ if name == "docker/build-push-action"
                && (found.sets("push", "false")
                    || found.sets("cache-to", "")
                    || found.sets("outputs", "")) =>
            {
                "it may publish".into()
            }
            _ if ["actions/github-script", "actions/upload-artifact/merge"].contains(&name.as_str()) => {
                "it acts on GitHub".into()
            }
            _ if name == "actions/download-artifact"
                && (found.sets("run-id", "") || found.sets("artifact-ids", "")) =>
            {
                "it asks GitHub for artifacts by id".into()
            }
            _ if name == "actions/checkout"
                && (found.sets("ref", "")
                    || found.input("repository").is_some_and(|it| it.literal().is_none()))
                && self.is_started_by_forks() =>
            {
                "it may check out a fork's commit".into()
            }
            _ => return None,
        };
        Some(format!("{action}: {why}"))
    }

    /// Whether a step that prepares the machine may also restrict later steps, which would make it fail in a cell.
    fn may_restrict(&self, found: &FoundStep) -> bool {
        let unknown = Context::new(Object::default());
        let Some(mut skipped) = SkippedUse::new(&found.step, self.file, &unknown) else { return false };
        for (name, value) in &mut skipped.inputs {
            // An expression may give the value that restricts most.
            if found.input(name).is_some_and(|input| input.literal().is_none()) {
                *value = "true".into();
            }
        }
        skipped.objection().is_some()
    }

    pub(super) fn served(&self, action: &ActionRef) -> Served {
        // The `[actions]` table is ignored for actions that act on GitHub or are skipped, so that their jobs keep their
        // own steps.
        match served(action, &[]) {
            skipped @ Served::Skipped(_) => skipped,
            Served::BuiltIn(built_in) if built_in.acts_on_github() => Served::BuiltIn(built_in),
            _ => served(action, &self.survey.config.actions),
        }
    }

    /// Lists the job's steps. A step that uses one of the project's composite actions is followed by that action's
    /// steps.
    pub(super) fn steps_in(&self, body: &StepsJob) -> Vec<FoundStep> {
        let mut found = Vec::new();
        self.collect(&body.steps, &self.file.source, &mut Vec::new(), &mut found);
        found
    }

    fn collect(&self, steps: &[Step], source: &str, within: &mut Vec<String>, found: &mut Vec<FoundStep>) {
        const MAX_STEPS: usize = 10_000;
        for step in steps {
            let script = if let StepBody::Run { script, .. } = &step.body {
                script.written(source)
            } else {
                String::new()
            };
            found.push(FoundStep { step: step.clone(), script, is_nested: !within.is_empty() });
            if let StepBody::Uses { action, .. } = &step.body
                && let Served::Files(
                    ActionLocation::Workspace(folder)
                    | ActionLocation::Beside(folder)
                    | ActionLocation::Replaced(folder),
                ) = self.served(&action.value)
                && within.len() < MAX_DEPTH
                && found.len() < MAX_STEPS
                && !within.contains(&folder)
                && let Some(text) = self.action_file(&folder)
                && let Some(Runs::Composite { steps, .. }) = parse_action(&text).0.map(|file| file.runs)
            {
                within.push(folder);
                self.collect(&steps, &text, within, found);
                within.pop();
            }
        }
    }

    fn action_file(&self, folder: &str) -> Option<String> {
        let read = |name| {
            self.survey.project.file(&std::path::Path::new(folder).join(name), &Revision::default()).ok()
        };
        String::from_utf8(read("action.yml").or_else(|| read("action.yaml"))?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::COMMAND;

    #[test]
    fn commands_that_publish_are_told_from_their_neighbours() {
        for (script, publishes) in [
            ("make && git -C docs push origin", true),
            ("python -m twine upload dist/*", true),
            ("curl -sS \\\n  -X POST https://hook.example", true),
            ("scp out.tgz ci@host:/srv", true),
            ("pytest\ncodecov -t token", true),
            ("sudo docker push image", true),
            ("docker build -t a \\\n --push .", true),
            ("docker buildx bake", true),
            ("docker build . && docker run image; docker compose up --wait", false),
            ("git fetch; echo push", false),
            ("pip install twine codecov && twine check dist/*", false),
            ("curl -fsSL -o a-d https://files.example/a-d", false),
            ("curl -s https://files.example/a | cut -d ' ' -f1", false),
            ("apt-get install ssh docker.io", false),
        ] {
            assert_eq!(COMMAND.is_match(script).unwrap(), publishes, "{script}");
        }
    }
}
