//! `docker/build-push-action`.

use std::path::Path;

use repro_containers::{Build, ContextSource, Output, parse_name};
use repro_core::{Error, Result, StepError, StepResult, plain_path};
use repro_envs::dockerfile::{Dockerfile, MAX_BYTES, check_platform};
use repro_envs::image::ImageName;

use crate::{Action, ActionContext, ActionInputs, Post, ReadProjectFile, Role};

pub struct BuildPush;

/// Splits an input into items, one on each line. An item in double quotes may span lines, and writes a quote as `""`.
fn lines(text: &str) -> Vec<String> {
    let mut all = Vec::new();
    let mut rest = text.lines().map(str::trim_end);
    while let Some(line) = rest.next().map(str::trim_start) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let mut item = line.to_owned();
        while line.starts_with('"')
            && item.matches('"').count() % 2 == 1
            && let Some(more) = rest.next()
        {
            item = format!("{item}\n{more}");
        }
        let quoted = item.strip_prefix('"').and_then(|item| item.strip_suffix('"'));
        all.push(quoted.map_or(item.clone(), |item| item.replace("\"\"", "\"")));
    }
    all
}

/// Splits an input into items at both line ends and commas.
fn list(text: &str) -> Vec<String> {
    lines(&text.replace(',', "\n"))
}

fn assignments(text: &str) -> Vec<(String, String)> {
    lines(text)
        .iter()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Describes the build that the inputs ask for, without the parts that only a running job knows.
fn build_from_inputs<'i>(input: impl Fn(&str) -> &'i str, workspace: &Path) -> Result<Build> {
    let context = ContextSource::parse(
        Some(input("context")).filter(|text| !text.is_empty()).unwrap_or("{{defaultContext}}"),
        workspace,
    );
    let start = if matches!(context, ContextSource::Folder(_)) { workspace } else { Path::new("") };
    let mut build = Build {
        file: Some(input("file")).filter(|file| !file.is_empty()).map(|file| start.join(file)),
        tags: list(input("tags")).iter().map(|name| parse_name(name)).collect::<Result<_>>()?,
        context,
        ..Build::default()
    };
    build.options.arguments = assignments(input("build-args")).into_iter().collect();
    build.options.labels = assignments(input("labels"));
    build.options.target = Some(input("target").to_owned()).filter(|target| !target.is_empty());
    for output in lines(input("outputs")) {
        build.add_output(&output, workspace)?;
    }
    Ok(build)
}

impl Action for BuildPush {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "build-args",
            "context",
            "file",
            "labels",
            "load",
            "no-cache",
            "no-cache-filters",
            "call",
            "network",
            "outputs",
            "platforms",
            "push",
            "secret-envs",
            "secret-files",
            "secrets",
            "tags",
            "target",
            // The store is the cache, and the lock decides what is pulled.
            "builder",
            "cache-from",
            "cache-to",
            "pull",
            "github-token",
        ]
    }

    fn unsupported_inputs(&self) -> &'static [&'static str] {
        &["build-contexts"]
    }

    fn role(&self) -> Role {
        Role::Images
    }

    fn images(
        &self,
        inputs: &ActionInputs,
        read_file: ReadProjectFile,
    ) -> Result<[Vec<ImageName>; 2], String> {
        let Ok(build) = build_from_inputs(|name| inputs.get(name).unwrap_or_default(), "".as_ref()) else {
            return Ok(Default::default());
        };
        let file = match (&build.context, build.file) {
            (ContextSource::Sources(folder), file) => {
                Path::new(folder).join(file.unwrap_or("Dockerfile".into()))
            }
            (ContextSource::Folder(folder), file) => file.unwrap_or(folder.join("Dockerfile")),
            _ => return Ok([Vec::new(), build.tags]),
        };
        // An earlier step may generate the Dockerfile, so a missing one is no error yet.
        let Some(bytes) = plain_path(&file).and_then(|file| read_file(&file)) else {
            return Ok([Vec::new(), build.tags]);
        };
        let text = repro_core::decode(bytes.as_slice(), &file, MAX_BYTES)
            .map_err(|fault: Error| format!("cannot build: {fault}"))?;
        let needed = Dockerfile::parse(&text).and_then(|parsed| parsed.plan(&build.options));
        Ok([
            needed.map_err(|fault| {
                format!("cannot build {}:{}: {}", file.display(), fault.line, fault.message)
            })?,
            build.tags,
        ])
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        step.refuse_unless("call", &["build"])?;
        step.refuse_unless("network", &["default", "host"])?;
        let mut build = build_from_inputs(|name| step.input(name), step.workspace())?;
        for name in lines(step.input("build-args")).into_iter().filter(|line| !line.contains('=')) {
            if let Some(value) = step.job.variable(&name) {
                build.options.arguments.insert(name, value);
            }
        }
        let platforms = list(step.input("platforms"));
        let unsupported: Vec<String> =
            platforms.iter().filter_map(|platform| check_platform(platform).err()).collect();
        let is_pushed = step.flag("push", false)? || build.outputs.contains(&Output::Push);
        match unsupported.first() {
            // A tag that has lost its other platforms would break those who pull it.
            Some(fault)
                if unsupported.len() == platforms.len() || is_pushed && step.settings.allows_writes =>
            {
                return Err(StepError::failed(fault));
            }
            _ => {
                for fault in &unsupported {
                    step.warn(&format!("{fault}, which is left out"))?;
                }
            }
        }
        if is_pushed && !build.outputs.contains(&Output::Push) {
            build.outputs.push(Output::Push);
        }
        build.ignores_cache = step.flag("no-cache", false)?
            || !step.input("no-cache-filters").is_empty() && !step.settings.is_format_1;
        let secrets = &mut build.options.secrets;
        secrets.extend(assignments(step.input("secrets")).into_iter().map(|(id, value)| (id, value.into())));
        for (id, name) in assignments(&step.input("secret-envs").replace(',', "\n")) {
            secrets.insert(id, step.job.variable(&name).unwrap_or_default().into());
        }
        for (id, path) in assignments(step.input("secret-files")) {
            secrets.insert(id, step.files().read(&step.workspace().join(path), MAX_BYTES as u64)?);
        }
        secrets.retain(|_, value| !value.is_empty());
        let names: Vec<String> = build.tags.iter().map(ToString::to_string).collect();
        let built = step.job.build_image(build)?;
        let id = built.id.to_string();
        let digest = built.digest.to_string();
        let metadata = serde_json::json!({"containerimage.config.digest": id, "containerimage.digest": digest, "image.name": names.join(",")});
        step.set_output("imageid", &id)?;
        step.set_output("digest", &digest)?;
        step.set_output("metadata", &metadata.to_string())?;
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_item_spans_lines() {
        let items = super::lines("A=1, 2\r\n\n  # no\n\"B={\n  \"\"c\"\"}\"\nD=\"e\"");
        assert_eq!(items, ["A=1, 2", "B={\n  \"c\"}", "D=\"e\""]);
    }
}
