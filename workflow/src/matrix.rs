//! Expands a matrix into its combinations.

use crate::{Diagnostic, Object, Span, Template, Value};

/// GitHub's limit on the cells of one job.
const MAX_CELLS: usize = 256;
/// Limits the work of `exclude`: the number of combinations times the number of its entries.
const MAX_COMPARISONS: usize = 2_000_000;

pub struct Combination {
    /// The values that tell this cell from the others, and that its name lists.
    pub identity: Object,
    /// The `matrix` context: the identity and the extras from `include`.
    pub values: Object,
}

pub fn empty_axis(span: Span, name: &str) -> Diagnostic {
    Diagnostic::error(span, format!("the matrix axis `{name}` has no values"))
}

/// Expands `matrix`, which is the value of `written`.
pub fn expand(matrix: &Value, written: &Template) -> Result<Vec<Combination>, Diagnostic> {
    let Value::Object(entries) = matrix else { return Err(written.mismatch("a mapping", matrix)) };
    let place = |name: &str| written.get(name).unwrap_or(written);
    let mut axes = Vec::new();
    for (name, values) in entries.iter().filter(|(name, _)| !["include", "exclude"].contains(name)) {
        match values {
            Value::Array(values) if values.is_empty() => return Err(empty_axis(place(name).span, name)),
            Value::Array(values) => axes.push((name, values.as_slice())),
            other => return Err(place(name).mismatch("a list", other)),
        }
    }
    let axes = Axes(axes);
    let excludes = filters(matrix.get("exclude"), place("exclude"))?;
    let includes = filters(matrix.get("include"), place("include"))?;
    for (exclude, written) in &excludes {
        if let Some((name, _)) = exclude.iter().find(|(name, _)| axes.position(name).is_none()) {
            let key = written.entries().map(|(key, _)| key.word()).find(|key| key.value == name);
            let message = format!("`exclude` names `{name}`, which is no axis of the matrix");
            let error = Diagnostic::error(key.map_or(written.span, |key| key.span), message);
            return Err(error.suggest(name, axes.0.iter().map(|(name, _)| *name)));
        }
    }

    let too_many = |what: String| Diagnostic::error(written.span, format!("the matrix has {what}"));
    let over_limit = || too_many(format!("more than {MAX_CELLS} cells, which is GitHub's limit"));
    let product = axes.product();
    if product > MAX_CELLS && excludes.is_empty() {
        return Err(over_limit());
    }
    if product.saturating_mul(excludes.len()) > MAX_COMPARISONS {
        return Err(too_many(format!("too many combinations to filter: GitHub allows {MAX_CELLS} cells")));
    }
    let excludes: Vec<Filter> = excludes.iter().map(|(entry, _)| axes.filter(entry)).collect();
    let kept = (0..product).map(|index| axes.pick(index));
    let kept: Vec<_> =
        kept.filter(|pick| !excludes.iter().any(|entry| entry.matches(pick))).take(MAX_CELLS + 1).collect();

    let mut cells: Vec<Combination> = kept.iter().map(|pick| Combination::new(axes.named(pick))).collect();
    for (entry, _) in &includes {
        let filter = axes.filter(entry);
        let (on_axes, extras): (Vec<_>, Vec<_>) =
            entry.iter().partition(|(name, _)| axes.position(name).is_some());
        let mut matched = false;
        // Zipping with `kept` leaves out the cells that `include` added, which later entries do not extend.
        for (cell, _) in cells.iter_mut().zip(&kept).filter(|(_, pick)| filter.matches(pick)) {
            matched = true;
            for (name, value) in &extras {
                cell.values.set(name, (*value).clone());
            }
        }
        if !matched {
            let values = on_axes.into_iter().chain(extras).map(|(name, value)| (name, value.clone()));
            cells.push(Combination::new(values.collect()));
        }
        if cells.len() > MAX_CELLS {
            break;
        }
    }
    if cells.len() > MAX_CELLS { Err(over_limit()) } else { Ok(cells) }
}

impl Combination {
    pub fn new(identity: Object) -> Self {
        Self { values: identity.clone(), identity }
    }
}

/// Returns the entries of `include` or `exclude`, each with the place where it is written.
fn filters<'a>(
    list: &'a Value,
    written: &'a Template,
) -> Result<Vec<(&'a Object, &'a Template)>, Diagnostic> {
    let entries = match list {
        Value::Null => return Ok(Vec::new()),
        Value::Array(entries) => entries,
        other => return Err(written.mismatch("a list", other)),
    };
    let entry = |(index, entry): (usize, &'a Value)| {
        let written = written.items().get(index).unwrap_or(written);
        match entry {
            Value::Object(object) if !object.is_empty() => Ok((&**object, written)),
            other => Err(written.mismatch("a mapping with at least one key", other)),
        }
    };
    entries.iter().enumerate().map(entry).collect()
}

struct Axes<'a>(Vec<(&'a str, &'a [Value])>);

/// An entry of `include` or `exclude`. For each axis that the entry names, it holds the axis's position and
/// which of its values match.
struct Filter(Vec<(usize, Vec<bool>)>);

impl Axes<'_> {
    fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|(axis, _)| axis.eq_ignore_ascii_case(name))
    }

    fn product(&self) -> usize {
        self.0.iter().map(|(_, values)| values.len()).reduce(usize::saturating_mul).unwrap_or(0)
    }

    /// Returns the position on each axis of the combination with this number. The last axis moves fastest.
    fn pick(&self, mut number: usize) -> Vec<usize> {
        let mut pick = vec![0; self.0.len()];
        for (position, (_, values)) in pick.iter_mut().zip(&self.0).rev() {
            *position = number % values.len();
            number /= values.len();
        }
        pick
    }

    fn named(&self, pick: &[usize]) -> Object {
        self.0.iter().zip(pick).map(|((name, values), position)| (*name, values[*position].clone())).collect()
    }

    fn filter(&self, entry: &Object) -> Filter {
        let on_axis = |(name, wanted)| {
            let axis = self.position(name)?;
            Some((axis, self.0[axis].1.iter().map(|value| leaves_match(wanted, value)).collect()))
        };
        Filter(entry.iter().filter_map(on_axis).collect())
    }
}

impl Filter {
    fn matches(&self, pick: &[usize]) -> bool {
        self.0.iter().all(|(axis, matching)| matching[pick[*axis]])
    }
}

/// Whether each leaf of `wanted` is `==` to the leaf at the same path in `value`.
fn leaves_match(wanted: &Value, value: &Value) -> bool {
    match wanted {
        Value::Object(object) => object.iter().all(|(name, wanted)| leaves_match(wanted, value.get(name))),
        Value::Array(items) => items.iter().enumerate().all(|(index, wanted)| {
            let item = if let Value::Array(values) = value { values.get(index) } else { None };
            leaves_match(wanted, item.unwrap_or(&Value::Null))
        }),
        scalar => scalar.loosely_equals(value),
    }
}
