//! Checks that `needs` forms a graph that can be run.

use std::collections::HashMap;

use crate::{Diagnostic, Job, Span};

const MAX_JOBS: usize = 1000;

/// Reports the first unknown job or cycle in `needs`.
pub fn check(jobs: &[Job], span: Span) -> Vec<Diagnostic> {
    if jobs.is_empty() || jobs.len() > MAX_JOBS {
        return vec![Diagnostic::error(span, format!("a workflow has between 1 and {MAX_JOBS} jobs"))];
    }
    let by_id = jobs.iter().enumerate().map(|(index, job)| (job.id.value.to_lowercase(), index)).collect();
    let mut search = Search { jobs, by_id, done: vec![false; jobs.len()], path: Vec::new() };
    (0..jobs.len()).try_for_each(|index| search.visit(index)).err().into_iter().collect()
}

/// A depth-first search. `path` holds the jobs being visited, so meeting one of them again is a cycle.
struct Search<'a> {
    jobs: &'a [Job],
    by_id: HashMap<String, usize>,
    done: Vec<bool>,
    path: Vec<usize>,
}

impl Search<'_> {
    fn visit(&mut self, index: usize) -> Result<(), Diagnostic> {
        if self.done[index] {
            return Ok(());
        }
        self.path.push(index);
        for need in &self.jobs[index].needs {
            let Some(&needed) = self.by_id.get(&need.value.to_lowercase()) else {
                let error = Diagnostic::error(need.span, format!("there is no job `{}`", need.value));
                return Err(error.suggest(&need.value, self.jobs.iter().map(|job| job.id.value.as_str())));
            };
            if let Some(start) = self.path.iter().position(|on_path| *on_path == needed) {
                let cycle = self.path[start..].iter().chain([&needed]);
                let cycle: Vec<&str> = cycle.map(|job| self.jobs[*job].id.value.as_str()).collect();
                return Err(Diagnostic::error(
                    need.span,
                    format!("`needs` forms a cycle: {}", cycle.join(" → ")),
                ));
            }
            self.visit(needed)?;
        }
        self.path.pop();
        self.done[index] = true;
        Ok(())
    }
}
