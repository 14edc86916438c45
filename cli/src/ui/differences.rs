//! Lists of the differences between two runs.

use repro_model::{Aspect, Difference};

use super::plain;

pub fn title(kind: Aspect) -> &'static str {
    match kind {
        Aspect::Package => "Packages",
        Aspect::Download => "Downloads",
        Aspect::Source => "Sources",
        Aspect::Variable => "Variables",
        Aspect::Cache => "Caches and artifacts taken in",
        Aspect::Host => "Host",
        Aspect::Response => "Other responses",
        Aspect::Artifact => "Artifacts",
    }
}

/// Lists at most `limit` differences, one to a line.
pub fn lines(differences: &[Difference], limit: usize) -> String {
    let lines = repro_model::first_of(limit, differences.iter());
    plain(&lines.iter().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n"))
}
