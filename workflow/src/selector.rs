//! The ways in which a user names a cell.

use crate::{Cell, Diagnostic, Value, Workflow};

/// Names cells by an id or its start, a name, a job id, or `[JOB:]KEY=VALUE[,KEY=VALUE...]`.
#[derive(Debug, Clone, Copy)]
pub struct Selector<'a>(pub &'a str);

type Pairs<'a> = Vec<(&'a str, String)>;

impl<'a> Selector<'a> {
    /// Returns the items whose cells match. An id outranks a name, and both outrank the broader forms.
    pub fn select<T>(self, items: &[T], cell: impl Fn(&T) -> &Cell) -> Vec<&T> {
        let text = self.0.trim();
        let start = text.strip_suffix('/').unwrap_or(text);
        let forms: [&dyn Fn(&Cell) -> bool; 5] = [
            &|cell| cell.id.as_str() == text,
            &|cell| cell.name == text || cell.job == text,
            &|cell| {
                let id = cell.id.as_str();
                let starts = id.match_indices('/').skip(1).map(|(end, _)| &id[..end]);
                starts.chain([id, &cell.name, &cell.job]).any(|name| name.eq_ignore_ascii_case(start))
            },
            // A job outranks a workflow of the same name.
            &|cell| cell.id.as_str().split('/').next().is_some_and(|first| first.eq_ignore_ascii_case(start)),
            &|cell| self.matches_values(cell),
        ];
        let matching =
            |form: &&dyn Fn(&Cell) -> bool| items.iter().filter(|item| form(cell(item))).collect::<Vec<_>>();
        forms.iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// Splits the selector into its job, if one is given, and its pairs. A comma that no `KEY=` follows
    /// belongs to a value.
    fn pairs(self) -> Option<(Option<&'a str>, Pairs<'a>)> {
        let first_key = &self.0[..self.0.find('=')?];
        let job = first_key.split_once(':').map(|(job, _)| job);
        let mut pairs = Pairs::new();
        for piece in self.0[job.map_or(0, |job| job.len() + 1)..].split(',') {
            match piece.split_once('=') {
                Some((key, value)) => pairs.push((key.trim(), value.into())),
                None => pairs.last_mut()?.1.extend([",", piece]),
            }
        }
        Some((job.map(str::trim), pairs))
    }

    fn matches_values(self, cell: &Cell) -> bool {
        let Some((job, pairs)) = self.pairs() else { return false };
        job.is_none_or(|job| job.eq_ignore_ascii_case(&cell.job))
            && pairs.iter().all(|(key, wanted)| {
                let value = match cell.matrix.get(key) {
                    Value::Null => key.split('.').fold(&cell.matrix, Value::get),
                    value => value,
                };
                *value != Value::Null && value.is_scalar() && value.text().eq_ignore_ascii_case(wanted.trim())
            })
    }

    /// Explains a failure to match, if its cause is a version in `workflow` that lost a zero.
    pub fn lost_zero(self, workflow: &Workflow) -> Option<Diagnostic> {
        let (_, pairs) = self.pairs()?;
        let lost = workflow
            .lost_zeros
            .iter()
            .find(|lost| pairs.iter().any(|(_, value)| value.trim() == lost.value))?;
        Some(crate::schema::lost_zero(
            Diagnostic::error(lost.span, format!("no cell matches `{}`", self.0)),
            &lost.value,
        ))
    }
}
