//! Reads YAML into a tree with spans, within limits of size and depth.

mod document;
mod scalar;
mod text;

use std::collections::HashMap;

use saphyr_parser::{Event, Parser};

pub use self::document::{read_document, write_document};
use self::text::Text;
use crate::{Diagnostic, Span, Value};

/// The size of the largest workflow file that is read.
pub const MAX_FILE_BYTES: usize = 1 << 20;
/// GitHub's limit on nested lists and mappings.
const MAX_DEPTH: usize = 50;
/// The limits on a document once its aliases are expanded.
const MAX_NODES: usize = 200_000;
const MAX_TEXT_BYTES: usize = 4 << 20;

#[derive(Debug, Clone)]
pub struct Node {
    pub span: Span,
    pub kind: Kind,
}

#[derive(Debug, Clone)]
pub enum Kind {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

/// Reads the one document in `source`, and warns about a title that stands above it.
pub fn read(source: &str, warnings: &mut Vec<Diagnostic>) -> Result<Node, Diagnostic> {
    if source.len() > MAX_FILE_BYTES {
        let message = format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(Diagnostic::error(Span::default(), message));
    }
    let start = source.len() - source.trim_start_matches('\u{feff}').len();
    let Some(title) = title(source, start) else { return document(source, start) };
    document(source, start).or_else(|_| {
        let root = document(source, title.end)?;
        warnings.push(
            Diagnostic::warning(title, "this line is not YAML, so it is read as a title and ignored")
                .hint("GitHub refuses such a file: remove the line, or start it with `#`"),
        );
        Ok(root)
    })
}

/// Finds a title: a first line of content that cannot begin a mapping, and that more text follows.
fn title(source: &str, start: usize) -> Option<Span> {
    let mut offset = start;
    for line in source[start..].split_inclusive('\n') {
        let text = line.trim();
        if !text.is_empty() && !text.starts_with('#') {
            let span = Span { start: offset, end: offset + line.trim_end().len() };
            let plain = text.starts_with(|first: char| first.is_alphanumeric() || "._/".contains(first));
            let is_title = plain && !text.contains(':') && !source[span.end..].trim().is_empty();
            return is_title.then_some(span);
        }
        offset += line.len();
    }
    None
}

fn document(source: &str, start: usize) -> Result<Node, Diagnostic> {
    let mut text = Text::new(source, start);
    'attempt: loop {
        let mut builder = Builder::default();
        for event in Parser::new_from_str(&text.string()) {
            match event {
                Ok((event, place)) => {
                    let start = text.offset(&place.start);
                    let written = source.get(start..text.offset(&place.end)).unwrap_or_default();
                    builder.add(event, Span { start, end: start + written.trim_end().len() })?;
                }
                Err(error) if text.repair(&error) => continue 'attempt,
                Err(error) => {
                    let start = text.offset(error.marker());
                    let span = Span { start, end: source.ceil_char_boundary(start + 1) };
                    return Err(match error.info() {
                        "recursion limit exceeded" => too_deep(span),
                        cause => Diagnostic::error(span, format!("invalid YAML: {cause}")),
                    });
                }
            }
        }
        return builder.root.ok_or_else(|| Diagnostic::error(Span::default(), "the file is empty"));
    }
}

fn too_deep(span: Span) -> Diagnostic {
    Diagnostic::error(span, format!("lists and mappings nest deeper than {MAX_DEPTH} levels"))
}

#[derive(Default)]
struct Builder {
    open: Vec<OpenCollection>,
    anchors: HashMap<usize, Node>,
    root: Option<Node>,
    nodes: usize,
    text_bytes: usize,
}

/// A list or mapping whose end has not been read yet.
struct OpenCollection {
    span: Span,
    anchor: usize,
    children: Vec<Node>,
}

impl Builder {
    fn add(&mut self, event: Event, span: Span) -> Result<(), Diagnostic> {
        match event {
            Event::DocumentStart(_) if self.root.is_some() => Err(Diagnostic::error(
                span,
                "a workflow file holds one YAML document, but another starts here",
            )),
            Event::Scalar(text, style, anchor, tag) => {
                let value = scalar::resolve(&text, style, tag.as_deref())
                    .map_err(|why| Diagnostic::error(span, why))?;
                self.count(span, text.len())?;
                self.finish(Node { span, kind: Kind::Scalar(value) }, anchor)
            }
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned();
                let node =
                    node.ok_or_else(|| Diagnostic::error(span, "this alias stands inside its own anchor"))?;
                self.count_copy(&node, span, self.open.len())?;
                self.finish(node, 0)
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                if self.open.len() == MAX_DEPTH {
                    return Err(too_deep(span));
                }
                self.open.push(OpenCollection { span, anchor, children: Vec::new() });
                self.count(span, 0)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let OpenCollection { span, anchor, children } =
                    self.open.pop().expect("the parser pairs starts with ends");
                // A collection is pointed at by its first scalar, so that a message quotes one line.
                let span = children.first().map_or(span, |first| first.span);
                let kind = if event == Event::SequenceEnd {
                    Kind::List(children)
                } else {
                    let mut children = children.into_iter();
                    Kind::Map(std::iter::from_fn(|| children.next().zip(children.next())).collect())
                };
                self.finish(Node { span, kind }, anchor)
            }
            _ => Ok(()),
        }
    }

    fn finish(&mut self, node: Node, anchor: usize) -> Result<(), Diagnostic> {
        // The parser numbers anchors from 1.
        if anchor != 0 {
            self.count_copy(&node, node.span, 0)?;
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None => self.root = Some(node),
        }
        Ok(())
    }

    /// Charges a copy of `node` against the limits, since aliases can make a small file expand enormously.
    fn count_copy(&mut self, node: &Node, span: Span, depth: usize) -> Result<(), Diagnostic> {
        let children: Vec<&Node> = match &node.kind {
            Kind::Scalar(value) => return self.count(span, value.text().len()),
            _ if depth == MAX_DEPTH => return Err(too_deep(span)),
            Kind::List(items) => items.iter().collect(),
            Kind::Map(entries) => entries.iter().flat_map(|(key, value)| [key, value]).collect(),
        };
        self.count(span, 0)?;
        for child in children {
            self.count_copy(child, span, depth + 1)?;
        }
        Ok(())
    }

    fn count(&mut self, span: Span, text_bytes: usize) -> Result<(), Diagnostic> {
        self.nodes += 1;
        self.text_bytes += text_bytes;
        if self.nodes > MAX_NODES || self.text_bytes > MAX_TEXT_BYTES {
            let limit = format!("{MAX_NODES} values or {} MiB of text", MAX_TEXT_BYTES >> 20);
            return Err(Diagnostic::error(
                span,
                format!("with its aliases expanded, the file holds over {limit}"),
            ));
        }
        Ok(())
    }
}
