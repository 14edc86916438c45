//! `docker/build-push-action`.

use std::path::Path;

use repro_envs::dockerfile::{Dockerfile, MAX_BYTES, check_platform};
use repro_envs::image::ImageName;

use super::{Action, Post, Role, plain_path};
use crate::containers::{Build, ContextPlace, Output, parse_name};
use crate::job::{ActionStep, Inputs, Request, StepError, StepResult};
use crate::{Error, Result};

pub struct BuildPush;

/// The items of an input, one a line. One in double quotes may span lines, and has `""` for a quote.
fn lines(text: &str) -> Vec<String> {
    let (mut all, mut rest) = (Vec::new(), text.lines().map(str::trim_end));
    while let Some(line) = rest.next().map(str::trim_start) {
        let mut item = line.to_owned();
        while line.starts_with('"')
            && item.matches('"').count() % 2 == 1
            && let Some(more) = rest.next()
        {
            item = format!("{item}\n{more}");
        }
        let quoted = item.strip_prefix('"').and_then(|item| item.strip_suffix('"'));
        all.extend(
            Some(quoted.map_or(item.clone(), |item| item.replace("\"\"", "\"")))
                .filter(|_| !line.is_empty() && !line.starts_with('#')),
        );
    }
    all
}

/// The same, where commas part them too.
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

/// What the inputs say, without what only a running job knows.
fn read<'i>(input: impl Fn(&str) -> &'i str, workspace: &Path) -> Result<Build> {
    let context = ContextPlace::parse(
        Some(input("context")).filter(|text| !text.is_empty()).unwrap_or("{{defaultContext}}"),
        workspace,
    );
    let start = if matches!(context, ContextPlace::Folder(_)) { workspace } else { Path::new("") };
    let mut build = Build {
        file: Some(input("file")).filter(|file| !file.is_empty()).map(|file| start.join(file)),
        tags: list(input("tags")).iter().map(|name| parse_name(name)).collect::<Result<_>>()?,
        context,
        ..Build::default()
    };
    build.options.arguments = assignments(input("build-args")).into_iter().collect();
    build.options.labels = assignments(input("labels"));
    build.options.target = Some(input("target").to_owned()).filter(|target| !target.is_empty());
    lines(input("outputs")).iter().try_for_each(|output| build.add_output(output, workspace))?;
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

    fn images(&self, inputs: &Inputs, request: &Request) -> Result<[Vec<ImageName>; 2], String> {
        let plan = request.runner.plan;
        let Ok(build) = read(|name| inputs.get(name).unwrap_or_default(), "".as_ref()) else {
            return Ok(Default::default());
        };
        let file = match (&build.context, build.file) {
            (ContextPlace::Sources(folder), file) => {
                Path::new(folder).join(file.unwrap_or("Dockerfile".into()))
            }
            (ContextPlace::Folder(folder), file) => file.unwrap_or(folder.join("Dockerfile")),
            _ => return Ok([Vec::new(), build.tags]),
        };
        // A step may write it.
        let Some(bytes) = plain_path(&file).and_then(|file| plan.project.file(&file, &plan.revision).ok())
        else {
            return Ok([Vec::new(), build.tags]);
        };
        let text = crate::project::decode(bytes.as_slice(), &file, MAX_BYTES)
            .map_err(|fault: Error| format!("cannot build: {fault}"))?;
        let needed = Dockerfile::parse(&text).and_then(|parsed| parsed.plan(&build.options));
        Ok([
            needed.map_err(|fault| {
                format!("cannot build {}:{}: {}", file.display(), fault.line, fault.message)
            })?,
            build.tags,
        ])
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        step.refuse_unless("call", &["build"])?;
        step.refuse_unless("network", &["default", "host"])?;
        let mut build = read(|name| step.input(name), step.workspace())?;
        for name in lines(step.input("build-args")).into_iter().filter(|line| !line.contains('=')) {
            build.options.arguments.extend(step.variable(&name).map(|value| (name, value)));
        }
        let platforms = list(step.input("platforms"));
        let others: Vec<String> =
            platforms.iter().filter_map(|platform| check_platform(platform).err()).collect();
        let is_pushed = step.flag("push", false)? || build.outputs.contains(&Output::Push);
        match others.first() {
            // A tag that has lost its other platforms would break those who pull it.
            Some(fault)
                if others.len() == platforms.len()
                    || is_pushed && step.request().runner.options.network.allow_writes =>
            {
                return Err(StepError::failed(fault));
            }
            _ => others.iter().try_for_each(|fault| step.warn(&format!("{fault}, which is left out")))?,
        }
        build.outputs.extend((is_pushed && !build.outputs.contains(&Output::Push)).then_some(Output::Push));
        build.ignores_cache = step.flag("no-cache", false)?
            || !step.input("no-cache-filters").is_empty() && !step.request().repeats_format_1();
        let secrets = &mut build.options.secrets;
        secrets.extend(assignments(step.input("secrets")).into_iter().map(|(id, value)| (id, value.into())));
        for (id, name) in assignments(&step.input("secret-envs").replace(',', "\n")) {
            secrets.insert(id, step.variable(&name).unwrap_or_default().into());
        }
        for (id, path) in assignments(step.input("secret-files")) {
            secrets.insert(id, step.files().read(&step.workspace().join(path), MAX_BYTES as u64)?);
        }
        secrets.retain(|_, value| !value.is_empty());
        let names: Vec<String> = build.tags.iter().map(ToString::to_string).collect();
        let [id, digest] = step.build_image(build)?.map(|digest| digest.to_string());
        let metadata = serde_json::json!({"containerimage.config.digest": id, "containerimage.digest": digest, "image.name": names.join(",")});
        [("imageid", id), ("digest", digest), ("metadata", metadata.to_string())]
            .iter()
            .try_for_each(|(name, value)| step.set_output(name, value))?;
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
