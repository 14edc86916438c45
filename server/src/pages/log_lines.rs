//! Shows lines of a log, folded into their groups.

use askama::Template;
use askama::filters::HtmlSafe;
use repro_model::LogGroup;

use crate::step_log::Line;

#[derive(Template)]
#[template(path = "parts/lines.html")]
pub struct Lines {
    /// The address of the log's page, to which each line's number links.
    page: String,
    sections: Vec<Section>,
    /// The line to mark. With `scrolls`, the browser opens the page at it.
    focus: u64,
    scrolls: bool,
}

impl HtmlSafe for Lines {}

/// A group, or the lines between two groups.
struct Section {
    title: Option<String>,
    is_open: bool,
    /// Each line, and whether it looks like an error.
    lines: Vec<(Line, bool)>,
}

impl Lines {
    /// A group is folded unless it has the line `focus` or one of the sorted `errors`.
    pub fn of(page: String, lines: Vec<Line>, groups: &[LogGroup], errors: &[u64], focus: u64) -> Self {
        let mut sections: Vec<Section> = Vec::new();
        let mut current = None;
        for line in lines {
            let position = groups.partition_point(|group| group.last < line.number);
            let group = groups.get(position).filter(|group| group.first <= line.number);
            if sections.is_empty() || group != current {
                let title = |group: &LogGroup| {
                    format!("{}{}", group.title, if group.first < line.number { " (continued)" } else { "" })
                };
                sections.push(Section { title: group.map(title), is_open: false, lines: Vec::new() });
                current = group;
            }
            let is_error = errors.binary_search(&line.number).is_ok();
            if let Some(section) = sections.last_mut() {
                section.is_open |= is_error || line.number == focus;
                section.lines.push((line, is_error));
            }
        }
        // A page that lies within one group would otherwise show nothing.
        if let [only] = &mut sections[..] {
            only.is_open = true;
        }
        Self { page, sections, focus, scrolls: false }
    }

    pub fn scrolling(self) -> Self {
        Self { scrolls: true, ..self }
    }
}
