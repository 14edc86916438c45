//! Shows a diagnostic with the line of the workflow that it is about.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use repro_core::SourceFile;
use repro_workflow::Diagnostic;

use super::Out;

pub fn diagnostic(file: &SourceFile, diagnostic: &Diagnostic) {
    let level = if diagnostic.is_error() { Level::ERROR } else { Level::WARNING };
    let source = file.source.as_str();
    let span = diagnostic.span;
    let start = source[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
    let line = source[start..].lines().next().unwrap_or_default();
    let marked = (span.start - start).min(line.len())..(span.end - start).min(line.len());
    let title = level.primary_title(&diagnostic.message);
    let group = if source.is_empty() {
        Group::with_title(title).element(annotate_snippets::Origin::path(&file.path))
    } else {
        let snippet =
            Snippet::source(line).line_start(1 + source[..start].matches('\n').count()).path(&file.path);
        title.element(
            snippet.annotation(AnnotationKind::Primary.span(marked).label(diagnostic.label.as_deref())),
        )
    };
    Out::Stderr.line(Renderer::styled().render(&[group]));
    if let Some(hint) = &diagnostic.hint {
        super::hint(hint);
    }
}
