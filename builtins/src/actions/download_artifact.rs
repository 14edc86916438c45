//! `actions/download-artifact`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use repro_cache::{Node, Tree};
use repro_core::{HOME, StepError, StepResult, write_tree};
use repro_sandbox::{Access, Files};

use crate::{Action, ActionContext, AvailableArtifact, Post, Role};

pub struct DownloadArtifact;

impl Action for DownloadArtifact {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "name",
            "path",
            "pattern",
            "merge-multiple",
            "artifact-ids",
            "run-id",
            "repository",
            "github-token",
            "digest-mismatch",
        ]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let name = step.input("name");
        let chosen = choose(step)?;
        let path = step.input_or("path", if step.is_before((2, 0)) { name } else { "" });
        let folder: PathBuf = match path.strip_prefix('~') {
            Some(rest) => format!("{HOME}{rest}").into(),
            None => step.workspace().join(path).components().collect(),
        };
        let is_alone = chosen.len() == 1 && !step.is_before((5, 0)) && step.git_ref() != "master";
        let is_flat = !name.is_empty() || is_alone || step.flag("merge-multiple", false)?;
        for artifact in &chosen {
            let path = if is_flat { folder.clone() } else { folder.join(&artifact.name) };
            let (mut tree, withheld) = step.job.open_artifact(artifact)?;
            if !step.settings.is_format_1 {
                tree = as_unpacked(&tree, step.files(), &path)?;
            }
            step.job.check_access(Access::Create, std::slice::from_ref(&path))?;
            write_tree(step.lease, &tree, step.files(), &path, &step.limits)?;
            step.job.hand_over(&path, &tree)?;
            withheld.write_into(step.files(), &path)?;
            step.print(&format!(
                "Artifact `{}` is in {} ({})",
                artifact.name,
                path.display(),
                tree.totals()
            ))?;
        }
        if chosen.is_empty() {
            step.warn("this build has no artifact to download")?;
        }
        step.set_output("download-path", &folder.to_string_lossy())?;
        Ok(None)
    }
}

/// Gives the tree the modes that the real action would leave. It restores none, so an existing file keeps its mode and
/// a new one gets the default.
fn as_unpacked(tree: &Tree, files: &Files, folder: &Path) -> repro_cache::Result<Tree> {
    let is_in_use = files.list(folder).is_ok_and(|names| !names.is_empty());
    let mut entries = tree.entries().to_vec();
    for entry in &mut entries {
        match &mut entry.node {
            Node::File { mode, .. } => {
                let found = is_in_use.then(|| files.metadata(&folder.join(&entry.path)).ok()).flatten();
                *mode =
                    found.filter(|found| found.is_file()).map_or(0o644, |found| found.mode() as u16 & 0o777);
            }
            Node::Directory { mode, .. } => *mode = 0o755,
            Node::Link(_) | Node::Deleted => {}
        }
    }
    Tree::new(entries)
}

/// Selects the artifacts that `name`, `artifact-ids` or `pattern` asks for.
fn choose(step: &mut ActionContext) -> StepResult<Vec<AvailableArtifact>> {
    let own = step.job.github("repository");
    if !step.input_or("repository", &own).eq_ignore_ascii_case(&own) {
        return Err(StepError::failed("the artifacts of another repository are out of reach"));
    }
    let run = step.non_empty("run-id").map(str::parse).transpose();
    let all = step
        .job
        .artifacts(run.map_err(|_| StepError::failed("`run-id` is no `github.run_id` of repro's"))?)?;
    let find = |what: String, is_wanted: &dyn Fn(&AvailableArtifact) -> bool| {
        all.iter().rfind(|artifact| is_wanted(artifact)).cloned().ok_or_else(|| {
            let names: Vec<&str> = all.iter().map(|artifact| artifact.name.as_str()).collect();
            let there = match names.as_slice() {
                [] => "it has none, so the job that uploads it must run first, through `needs`".into(),
                _ => format!("it has {}", names.join(", ")),
            };
            StepError::failed(format!("this build has no artifact {what}: {there}"))
        })
    };
    match (step.input("name"), step.input("artifact-ids")) {
        ("", "") => matching(all, step.input("pattern")),
        (name, "") => {
            Ok(vec![find(format!("`{name}`"), &|artifact| artifact.name == step.job.artifact_name(name))?])
        }
        ("", ids) => (ids.split(',').map(str::trim).filter(|id| !id.is_empty()))
            .map(|id| {
                find(format!("with the id {id}"), &|artifact| {
                    artifact.id.is_some() && artifact.id == id.parse().ok()
                })
            })
            .collect(),
        _ => Err(StepError::failed("give `name` or `artifact-ids`, not both")),
    }
}

/// Keeps the artifacts whose names match. An empty pattern matches all, and a leading `!` negates the pattern.
pub fn matching(mut artifacts: Vec<AvailableArtifact>, pattern: &str) -> StepResult<Vec<AvailableArtifact>> {
    let invalid =
        |cause: &dyn std::fmt::Display| StepError::failed(format!("invalid `pattern` {pattern}: {cause}"));
    if ["@(", "+(", "*(", "?(", "!("].iter().any(|group| pattern.contains(group)) {
        return Err(invalid(&"groups in parentheses are not supported, so write {a,b}"));
    }
    let wanted = pattern.strip_prefix('!').unwrap_or(pattern);
    let glob =
        GlobBuilder::new(wanted).empty_alternates(true).build().map_err(|error| invalid(error.kind()))?;
    let matcher = glob.compile_matcher();
    artifacts
        .retain(|artifact| pattern.is_empty() || matcher.is_match(&artifact.name) == (wanted == pattern));
    Ok(artifacts)
}
