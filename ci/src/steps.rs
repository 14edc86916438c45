//! The steps that take the place of a job's own.

use repro_builtins::{ActionLocation, ONLY_PREPARES, Served};
use repro_workflow::{Job, StepBody, StepsJob, Template};
use serde_json::{Value as Json, json};

use super::native::FoundStep;
use super::settings::{CHECKOUT, DOWNLOAD, UPLOAD};
use super::{JobMode, Original, TOKEN, terms};

const FOLDER: &str = "${{ runner.temp }}/repro";
const BUNDLE_DAYS: u32 = 14;

/// Generates the steps of one job of a driver.
pub struct Steps<'a> {
    pub original: &'a Original<'a>,
    pub job: &'a Job,
    pub body: &'a StepsJob,
    pub steps: Vec<FoundStep>,
    /// The `id` of the step that runs the cell.
    pub id: &'a str,
    pub ways: &'a [(String, JobMode)],
}

pub fn expression(text: &str) -> Json {
    json!(format!("${{{{ {text} }}}}"))
}

/// Returns a scalar as the driver can write it, or `None` if its value depends on the job's own steps.
fn portable(template: &Template) -> Option<String> {
    let text = template.as_expression()?;
    let is_bound =
        ["env", "steps", "job"].iter().any(|name| template.reads(name)) || text.contains("hashFiles(");
    (!is_bound).then(|| template.literal().map_or(format!("${{{{ {text} }}}}"), |value| value.text().into()))
}

fn input_of(found: &FoundStep, name: &str) -> Option<String> {
    found.input(name).filter(|input| !found.is_nested || input.literal().is_some()).and_then(portable)
}

impl Steps<'_> {
    /// Returns the driver's steps. `written` has the job's own steps, as the original has them.
    pub fn all(&self, written: &[Json]) -> Vec<Json> {
        let binary = &self.original.settings.binary;
        let setup = json!({
            "name": "Install repro", "uses": self.original.settings.action("setup"),
            "with": {"url": binary.url, "sha256": binary.sha256},
        });
        let mut steps = self.preparations(written);
        steps.extend([self.checkout(), setup]);
        steps.extend(self.needed_results());
        steps.extend(self.downloads());
        steps.push(self.run());
        steps.extend(self.uploads());
        steps
    }

    fn action(&self, name: &str) -> String {
        self.original.settings.github_action(name)
    }

    fn using(&self, action: &str) -> impl Iterator<Item = &FoundStep> + Clone {
        self.steps.iter().filter(move |found| found.action() == action)
    }

    /// Copies the steps that prepare the runner itself, such as by freeing its disk, and come before the first script.
    fn preparations(&self, written: &[Json]) -> Vec<Json> {
        let leading = self.body.steps.iter().zip(written).map_while(|(step, written)| match &step.body {
            StepBody::Uses { action, .. } if !step.background => {
                Some((self.original.served(&action.value), written))
            }
            _ => None,
        });
        let kept = leading.filter(|(served, written)| {
            matches!(served, Served::Skipped(why) if why.ends_with(ONLY_PREPARES))
                && !written.to_string().contains("steps.")
        });
        let without_id = |(_, written): (_, &Json)| {
            written
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| *key != "id")
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect()
        };
        kept.map(without_id).collect()
    }

    /// Returns the driver's checkout. The cell's checkouts and fetches are served from it, so it must have all that
    /// they ask for.
    fn checkout(&self) -> Json {
        let checkouts = self.using("actions/checkout");
        let mut with = json!({"persist-credentials": false});
        let any_sets = |name, usual| checkouts.clone().any(|found| found.sets(name, usual));
        let fetches = self
            .steps
            .iter()
            .any(|found| ["git fetch", "git pull"].iter().any(|it| found.script.contains(it)));
        if fetches || any_sets("fetch-depth", "1") || any_sets("fetch-tags", "false") || any_sets("ref", "") {
            with["fetch-depth"] = json!(0);
        }
        let own = checkouts.clone().find(|found| found.input("repository").is_none());
        for name in ["submodules", "lfs", "token", "ssh-key"] {
            if let Some(value) = own.and_then(|own| input_of(own, name)) {
                with[name] = json!(value);
            }
        }
        json!({"uses": self.action(CHECKOUT), "with": with})
    }

    /// Lists the needed jobs. Each id is spelt as that job defines it, since `needs` ignores case.
    fn needs(&self) -> impl Iterator<Item = &(String, JobMode)> {
        self.job
            .needs
            .iter()
            .filter_map(|need| self.ways.iter().find(|(id, _)| id.eq_ignore_ascii_case(&need.value)))
    }

    fn needed_results(&self) -> Option<Json> {
        let sandboxed = self.needs().filter(|(_, way)| matches!(way, JobMode::Sandboxed | JobMode::Mixed));
        let jobs = match sandboxed.map(|(id, _)| id.as_str()).collect::<Vec<_>>()[..] {
            [] => return None,
            [only] => only.to_owned(),
            ref several => format!("{{{}}}", several.join(",")),
        };
        let pattern = terms::results_of(&self.original.file.path, &jobs) + "*";
        Some(json!({
            "name": "Take the results of the needed jobs", "uses": self.action(DOWNLOAD),
            "with": {"pattern": pattern, "path": format!("{FOLDER}/{}", terms::NEEDED)},
        }))
    }

    /// Returns the steps that download the artifacts which the job will ask for. A missing one is left for the job's
    /// own step to report.
    fn downloads(&self) -> Vec<Json> {
        let folder = format!("{FOLDER}/{}", terms::DOWNLOADED);
        let wanted = |found: &FoundStep| match found.input("name") {
            Some(_) => {
                input_of(found, "name").map(|name| json!({"name": name, "path": format!("{folder}/{name}")}))
            }
            None => {
                // The pattern becomes one of two in braces, where these would change their meaning.
                let fits = |text: &String| {
                    !text.starts_with(['!', '$']) && (text.contains('{') || !text.contains(','))
                };
                let pattern = input_of(found, "pattern").filter(fits)?;
                Some(json!({"pattern": format!("{{{pattern},{}*}}", terms::MARKER), "path": folder}))
            }
        };
        let each: Option<Vec<Json>> = self.using("actions/download-artifact").map(wanted).collect();
        let step = |with: Json| json!({"name": "Take artifacts", "uses": self.action(DOWNLOAD), "continue-on-error": with.get("name").is_some(), "with": with});
        let all =
            || vec![json!({"pattern": format!("!{{{},{}}}.*", terms::CELL, terms::BUNDLE), "path": folder})];
        let each = each.unwrap_or_else(all);
        let marker = each.iter().any(|with| with.get("pattern").is_some()).then(|| self.marker());
        marker.into_iter().flatten().chain(each.into_iter().map(step)).collect()
    }

    /// Returns the steps that upload an artifact which every pattern of the driver matches. If only one artifact
    /// matched, `download-artifact` would give it no folder, and its name would be lost.
    fn marker(&self) -> [Json; 2] {
        let id = format!("{}-marker", self.id);
        let script = r#"echo "name=$(mktemp -u "${MARKER}XXXXXXXXXX")" | tee "$RUNNER_TEMP/repro-marker" >> "$GITHUB_OUTPUT""#;
        [
            json!({
                "name": "Name a marker", "id": id, "shell": "bash", "working-directory": "${{ github.workspace }}",
                "run": script, "env": {"MARKER": terms::MARKER},
            }),
            json!({
                "name": "Upload the marker", "uses": self.action(UPLOAD),
                "with": {
                    "name": expression(&format!("steps.{id}.outputs.name")),
                    "path": "${{ runner.temp }}/repro-marker", "retention-days": 1,
                },
            }),
        ]
    }

    fn run(&self) -> Json {
        let Self { original, job, .. } = self;
        let mut env = json!({});
        env[terms::WORKFLOW] = json!(original.file.path);
        env[terms::JOB] = json!(job.id.value);
        if job.strategy.as_ref().is_some_and(|all| all.get("matrix").is_some() || all.keys().is_none()) {
            env[terms::MATRIX] = expression("toJSON(matrix)");
        }
        if !job.needs.is_empty() {
            let entry = |(id, way): &(String, JobMode)| match way {
                JobMode::Sandboxed => {
                    format!(r#""{id}": {{"result": ${{{{ toJSON(needs.{id}.result) }}}} }}"#)
                }
                _ => format!(r#""{id}": ${{{{ toJSON(needs.{id}) }}}}"#),
            };
            env[terms::NEEDS] =
                json!(format!("{{ {} }}", self.needs().map(entry).collect::<Vec<_>>().join(", ")));
        }
        if original.model.trigger("workflow_call").is_some() {
            env[terms::INPUTS] = expression("toJSON(inputs)");
        }
        if original.reads_all_of(job, "vars") {
            env[terms::VARS] = expression("toJSON(vars)");
        }
        for name in original.properties_read(job, "vars") {
            env[format!("{}{name}", terms::VAR)] = expression(&format!("vars.{name}"));
        }
        for name in original
            .properties_read(job, "secrets")
            .into_iter()
            .chain(self.uses_token().then(|| "GITHUB_TOKEN".into()))
        {
            env[format!("{}{name}", terms::SECRET)] = expression(&format!("secrets.{name}"));
        }
        let volumes = self.body.container.iter().filter_map(|container| container.get("volumes"));
        let volumes: Vec<String> = volumes.flat_map(Template::items).filter_map(portable).collect();
        if !volumes.is_empty() {
            env[terms::VOLUMES] = json!(volumes.join("\n"));
        }
        if let count @ 1.. = self.using("actions/upload-artifact").count() {
            env[terms::UPLOADS] = json!(count);
        }
        env[terms::FOLDER] = json!(FOLDER);
        env[terms::OPTIONS] = expression("vars.REPRO_OPTIONS");
        let usual = original.settings.remote.as_ref().map(|url| format!(" || '{}'", url.replace('\'', "''")));
        env["REPRO_REMOTE"] = expression(&format!("vars.REPRO_REMOTE{}", usual.unwrap_or_default()));
        env[TOKEN] = expression(&format!("secrets.{TOKEN}"));
        json!({
            "name": "Run the cell", "id": self.id, "shell": "bash", "working-directory": "${{ github.workspace }}",
            "run": "exec repro ci run", "env": env,
        })
    }

    /// Whether the job reads `github.token`, or has a step that may take it as an input's default.
    fn uses_token(&self) -> bool {
        let may_take_it = |found: &FoundStep| match &found.step.body {
            StepBody::Uses { action, .. } => match self.original.served(&action.value) {
                Served::Files(ActionLocation::Remote { .. }) => true,
                _ => found.action() == "actions/checkout" && found.input("repository").is_some(),
            },
            _ => found.script.contains("github.token"),
        };
        let in_action = |found: &FoundStep| {
            let with = if let StepBody::Uses { with, .. } = &found.step.body { with.as_ref() } else { None };
            let mut names =
                with.into_iter().chain(&found.step.env).flat_map(|part| part.properties_of("github"));
            names.any(|name| name.value.eq_ignore_ascii_case("token"))
        };
        self.original.properties_read(self.job, "github").contains("TOKEN")
            || self.steps.iter().any(|found| may_take_it(found) || in_action(found))
    }

    /// Returns the upload steps. `repro ci run` fills a folder for each, and names its artifact in an output.
    fn uploads(&self) -> Vec<Json> {
        let output = |name: &str| format!("steps.{}.outputs.{name}", self.id);
        let step = |title: &str, what: &str, more: Json| {
            let mut with = json!({"name": expression(&output(what)), "path": format!("{FOLDER}/{what}"), "include-hidden-files": true});
            for (key, value) in more.as_object().into_iter().flatten() {
                with[key] = value.clone();
            }
            json!({"name": title, "if": expression(&format!("always() && {}", output(what))), "uses": self.action(UPLOAD), "with": with})
        };
        let own = self.using("actions/upload-artifact");
        let overwrite = own.clone().any(|found| found.sets("overwrite", "false"));
        let artifact = |number| {
            let days = expression(&output(&terms::upload_days(number)));
            step(
                "Upload an artifact",
                &terms::upload(number),
                json!({"retention-days": days, "overwrite": overwrite}),
            )
        };
        let ours = [
            step("Upload the cell's result", terms::CELL, json!({"overwrite": true})),
            step(
                "Upload the run's bundle",
                terms::BUNDLE,
                json!({"retention-days": BUNDLE_DAYS, "compression-level": 0}),
            ),
        ];
        ours.into_iter().chain((1..=own.count()).map(artifact)).collect()
    }
}
