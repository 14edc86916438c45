//! `repro artifacts`

use std::path::PathBuf;

use repro_cache::{Artifact, Stamps, Target, size};
use repro_runner::{Error, new_place};
use repro_sandbox::Files;

use crate::args::{Artifacts, Global};
use crate::failure::{Exit, SUCCESS};
use crate::settings;
use crate::ui::{self, Gauge, Out, plain};

pub fn run(global: &Global, arguments: &Artifacts) -> Exit {
    let store = settings::store()?;
    let (run, lease) = (super::runs::find(global, &store, &arguments.run)?, store.lease()?);
    let (artifacts, others): (Vec<_>, Vec<_>) = (lease.artifacts_of(&run)?.into_iter())
        .partition(|artifact| arguments.name.as_ref().is_none_or(|name| artifact.name == *name));
    let is_gone = |name: &&String| !artifacts.iter().chain(&others).any(|artifact| artifact.name == **name);
    for name in run.artifacts.keys().filter(is_gone) {
        ui::note(&format!("the artifact `{name}` has expired, or was evicted"));
    }
    if let Some(name) = arguments.name.as_ref().filter(|_| artifacts.is_empty()) {
        let message = format!("run {} has no artifact `{name}`", run.id);
        return Err(Error::with_hint(message, format!("`repro artifacts {}` lists them", run.id)).into());
    }
    if let Some(folder) = &arguments.output {
        fs_err::create_dir_all(folder)?;
        let (files, gauge) = (Files::under(folder)?, Gauge::new("Extracting")?);
        for artifact in &artifacts {
            let target =
                Target { top: PathBuf::new(), place: new_place(&files, artifact.name.as_ref(), true)? };
            lease.restore(&store.read_tree(artifact.tree)?, &[target], &Stamps::default(), &gauge)?;
        }
    }

    let row = |Artifact { name, totals, tree, expires, .. }: &Artifact| {
        vec![
            plain(name),
            totals.files.to_string(),
            size(totals.bytes),
            expires.map(ui::moment).unwrap_or_default(),
            tree.to_string(),
        ]
    };
    if global.json {
        Out::Stdout.json(&artifacts);
    } else if artifacts.is_empty() {
        ui::note(&format!("run {} has no artifacts", run.id));
    } else {
        Out::Stdout.line(ui::titled_table(
            &["NAME", "FILES", "SIZE", "EXPIRES", "DIGEST"],
            artifacts.iter().map(row),
        ));
    }
    Ok(SUCCESS)
}
