//! A cell is one job with one combination of its matrix.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::expr::Context;
use crate::matrix::{self, Combination};
use crate::{Diagnostic, Job, JobBody, Object, Template, Value};

const MAX_NAME: usize = 100;
const MAX_SLUG: usize = 60;

/// Identifies a cell as `WORKFLOW/JOB[/VALUES]`. It is stable, unique and safe to type in a shell.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct CellId(String);

impl CellId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns `id` as a cell's id, if it is this one followed by further parts.
    pub fn extended_to(&self, id: &str) -> Option<Self> {
        id.strip_prefix(&self.0)?.starts_with('/').then(|| Self(id.into()))
    }
}

impl fmt::Display for CellId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.0)
    }
}

#[derive(Debug, Clone)]
pub struct Cell {
    pub id: CellId,
    pub job: String,
    /// The name that GitHub shows.
    pub name: String,
    /// The `matrix` context, which is null without a matrix.
    pub matrix: Value,
    /// The `strategy` context.
    pub strategy: Value,
    pub runs_on: Vec<String>,
    pub origin: Origin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Known,
    /// The cell is a placeholder for all of a job's cells, which are known only once the jobs that it needs
    /// have run.
    AwaitsNeeds,
}

/// Lists the cells of `job`, in GitHub's order. `workflow` is what their ids start with.
pub fn cells_of(workflow: &str, job: &Job, context: &Context) -> Result<Vec<Cell>, Diagnostic> {
    let prefix = format!("{workflow}/{}", job.id.value);
    let awaits_needs = |template: &Template| context.values.get("needs").is_none() && template.reads("needs");
    if job.strategy.as_ref().is_some_and(awaits_needs) {
        return Ok(vec![Cell {
            id: CellId(prefix),
            name: job.id.value.clone(),
            job: job.id.value.clone(),
            matrix: Value::Null,
            strategy: Value::Null,
            runs_on: vec![],
            origin: Origin::AwaitsNeeds,
        }]);
    }
    let strategy =
        job.strategy.as_ref().map(|strategy| strategy.evaluate(context)).transpose()?.unwrap_or_default();
    let combinations = match &job.strategy {
        Some(written) if written.get("matrix").is_some() || strategy.get("matrix") != &Value::Null => {
            matrix::expand(strategy.get("matrix"), written.get("matrix").unwrap_or(written))?
        }
        _ => vec![Combination::new(Object::default())],
    };
    let ids = ids(&prefix, &combinations);
    let total = combinations.len();
    let cell = |(index, (combination, id)): (usize, (Combination, CellId))| {
        let matrix = if combination.values.is_empty() { Value::Null } else { combination.values.into() };
        let strategy = strategy_context(&strategy, index, total);
        let context = context.with("matrix", matrix.clone()).with("strategy", strategy.clone());
        let runs_on = match &job.body {
            JobBody::Steps(body) if !awaits_needs(&body.runs_on) => labels(&body.runs_on, &context)?,
            _ => Vec::new(),
        };
        let name =
            name(job, job.name.as_ref().filter(|name| !awaits_needs(name)), &combination.identity, &context)?;
        Ok(Cell { id, job: job.id.value.clone(), name, matrix, strategy, runs_on, origin: Origin::Known })
    };
    combinations.into_iter().zip(ids).enumerate().map(cell).collect()
}

fn strategy_context(written: &Value, index: usize, total: usize) -> Value {
    let setting = |name, default: Value| {
        Some(written.get(name).clone()).filter(|set| *set != Value::Null).unwrap_or(default)
    };
    Object::from_iter([
        ("fail-fast", setting("fail-fast", true.into())),
        ("job-index", (index as f64).into()),
        ("job-total", (total as f64).into()),
        ("max-parallel", setting("max-parallel", (total as f64).into())),
    ])
    .into()
}

fn labels(runs_on: &Template, context: &Context) -> Result<Vec<String>, Diagnostic> {
    let value = runs_on.evaluate(context)?;
    let labels = match &value {
        Value::Object(_) if value.get("labels") == &Value::Null => texts([value.get("group")]),
        Value::Object(_) => texts([value.get("labels")]),
        labels => texts([labels]),
    };
    Ok(labels)
}

/// Returns the text of each leaf of `values` that is not empty.
fn texts<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let leaves = values.into_iter().flat_map(Value::leaves);
    leaves.map(|leaf| leaf.text().into_owned()).filter(|text| !text.is_empty()).collect()
}

fn name(
    job: &Job,
    written: Option<&Template>,
    identity: &Object,
    context: &Context,
) -> Result<String, Diagnostic> {
    let given = written.map(|name| name.text(context)).transpose()?.filter(|name| !name.trim().is_empty());
    let is_computed = given.is_some() && written.is_some_and(|name| name.literal().is_none());
    let mut name = given.map_or_else(|| job.id.value.clone(), |name| name.trim().to_owned());
    let values = texts(identity.values());
    if !is_computed && !values.is_empty() {
        name = format!("{name} ({})", values.join(", "));
    }
    if name.chars().count() > MAX_NAME {
        name = name.chars().take(MAX_NAME - 3).chain("...".chars()).collect();
    }
    Ok(name)
}

/// Makes each cell's id from its values. Where those are too long or not unique, a hash of them is added,
/// which unlike a counter does not depend on the order of the cells.
fn ids(prefix: &str, combinations: &[Combination]) -> Vec<CellId> {
    let slugs: Vec<String> = (combinations.iter())
        .map(|cell| {
            let by_name = cell.identity.get("name").filter(|_| is_named(combinations, cell));
            slug(&by_name.map_or_else(|| texts(cell.identity.values()), |name| texts([name])).join("-"))
        })
        .collect();
    let mut repeats = HashMap::new();
    let id = |(cell, slug): (&Combination, &String)| {
        if cell.identity.is_empty() {
            return CellId(prefix.into());
        }
        let mut id = format!("{prefix}/{slug}");
        if slug.is_empty() || slug.len() > MAX_SLUG || slugs.iter().filter(|other| *other == slug).count() > 1
        {
            let json = serde_json::to_vec(&cell.identity).expect("values have only text keys");
            let hash = hex::encode(&Sha256::digest(json)[..3]);
            let start = slug[..slug.len().min(MAX_SLUG)].trim_end_matches('-');
            id = format!("{prefix}/{start}{}{hash}", if start.is_empty() { "" } else { "-" });
        }
        let count = repeats.entry(id.clone()).and_modify(|count| *count += 1).or_insert(1);
        CellId(if *count == 1 { id } else { format!("{id}@{count}") })
    };
    combinations.iter().zip(&slugs).map(id).collect()
}

/// Whether the cell's `name` value is enough to tell it from the others.
fn is_named(all: &[Combination], cell: &Combination) -> bool {
    all.iter().filter(|other| other.identity.get("name") == cell.identity.get("name")).count() == 1
}

/// Turns text into a part of an id: lower-case words joined by `-`.
pub fn slug(text: &str) -> String {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"._+".contains(letter));
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-").to_lowercase()
}
