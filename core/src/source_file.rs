//! A file that the user wrote, kept with its text so that a message can point into it.

use repro_workflow::{Diagnostic, Span, Workflow, parse};

/// A workflow, an `action.yml` or `repro.toml`.
#[derive(Debug)]
pub struct SourceFile {
    /// The file's path, which is relative to the project if the file lies within it.
    pub path: String,
    pub source: String,
    /// The parsed workflow. It is `None` for any other file, and for a workflow with errors.
    pub workflow: Option<Workflow>,
    pub diagnostics: Vec<Diagnostic>,
}

impl SourceFile {
    /// Wraps a file that is not a workflow.
    pub fn new(path: String, source: String) -> Self {
        Self { path, source, workflow: None, diagnostics: Vec::new() }
    }

    /// Reads the text as a workflow.
    pub fn parse(path: String, source: String) -> Self {
        let parsed = parse(&source);
        Self { path, source, workflow: parsed.workflow, diagnostics: parsed.diagnostics }
    }

    /// Returns `PATH:LINE`.
    pub fn place(&self, span: Span) -> String {
        format!("{}:{}", self.path, 1 + self.source[..span.start].matches('\n').count())
    }
}
