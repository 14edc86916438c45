//! Which of the user's secrets a job gets. Files are screened only for those, since any other is in them by chance.

use std::collections::HashSet;

use repro_cache::Screen;
use repro_core::{Error, Masker, Result};
use repro_plan::JobSpec;
use serde_json::Value;

use crate::inputs::JobInputs;

/// Returns a masker that hides every secret, and screens for those that the job is given.
pub fn masker_of(spec: &JobSpec, inputs: &dyn JobInputs) -> Result<Masker> {
    let named = named_secrets(spec);
    let all = spec.masker()?;
    // A caller may pass a secret as a part of another.
    let is_given = |secret: &&String| named.iter().any(|value| value.contains(*secret));
    let (given, others): (Vec<_>, Vec<_>) = all.given().iter().partition(is_given);
    let mut of_others = Masker::default();
    others.iter().try_for_each(|secret| of_others.add(secret)).map_err(Error::input)?;
    // The job may get one of the others with the user's edits, as from an untracked file of secrets.
    if others.is_empty() || inputs.may_bring(&of_others.screen()) {
        return Ok(all);
    }
    let mut masker = Masker::default();
    given.into_iter().try_for_each(|secret| masker.add(secret)).map_err(Error::input)?;
    others.into_iter().try_for_each(|secret| masker.hide(secret)).map_err(Error::input)?;
    Ok(masker)
}

/// The values of the secrets that the job's expressions can read. As on GitHub, every job has the token.
fn named_secrets(spec: &JobSpec) -> Vec<&str> {
    let parts = || spec.workflow().env.iter().chain([&spec.job().written]);
    if parts().any(|part| part.reads_all_of("secrets")) {
        return spec.secrets().values().collect();
    }
    let names = parts().flat_map(|part| part.properties_of("secrets")).map(|name| name.value);
    let names: HashSet<String> = names.chain(["GITHUB_TOKEN".into()]).collect();
    names.iter().filter_map(|name| spec.secrets().get(name)).collect()
}

/// Masks every key and text within a value.
pub fn mask_json(value: Value, screen: &Screen) -> Value {
    match value {
        Value::String(text) => screen.mask(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| mask_json(item, screen)).collect(),
        Value::Object(entries) => {
            entries.into_iter().map(|(key, value)| (screen.mask(&key), mask_json(value, screen))).collect()
        }
        other => other,
    }
}
