//! Gives a checked tree its types, and makes the checks that a grammar cannot express.

mod action;
mod graph;
mod job;
mod step;

pub use self::action::parse_action;
use crate::expr::is_identifier;
use crate::schema::Checker;
use crate::{Diagnostic, Filter, Input, InputKind, Spanned, Template, Trigger, Value, Workflow, yaml};

/// The workflow, unless there are errors, and all errors and warnings about its text.
#[derive(Debug)]
pub struct Parsed {
    pub workflow: Option<Workflow>,
    pub diagnostics: Vec<Diagnostic>,
}

pub fn parse(source: &str) -> Parsed {
    let mut warnings = Vec::new();
    let root = match yaml::read(source, &mut warnings) {
        Ok(root) => root,
        Err(error) => return Parsed { workflow: None, diagnostics: vec![error] },
    };
    let mut checker = Checker::new(source, warnings);
    let root = checker.workflow(&root);
    let mut reader = Reader { source, diagnostics: checker.diagnostics };
    let workflow = (!reader.failed()).then(|| reader.workflow(&root, checker.lost_zeros));
    reader.diagnostics.sort_by_key(|diagnostic| diagnostic.span);
    reader.diagnostics.dedup();
    Parsed { workflow: workflow.filter(|_| !reader.failed()), diagnostics: reader.diagnostics }
}

/// Reads a tree that has the shape that the grammar asks for.
struct Reader<'a> {
    source: &'a str,
    diagnostics: Vec<Diagnostic>,
}

impl Reader<'_> {
    fn failed(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    fn workflow(&mut self, root: &Template, lost_zeros: Vec<Spanned<String>>) -> Workflow {
        let written = root.get("jobs").unwrap_or(root);
        let jobs: Vec<_> = written.entries().map(|(id, job)| self.job(id.word(), job)).collect();
        self.diagnostics.extend(graph::check(&jobs, written.span));
        if root.get("on").is_none() {
            let warning = Diagnostic::warning(root.span, "without `on`, GitHub never starts this workflow");
            self.diagnostics.push(warning);
        }
        Workflow {
            name: root.get("name").map(|name| name.word().value).filter(|name| !name.is_empty()),
            triggers: root.get("on").map(triggers).unwrap_or_default(),
            env: root.get("env").cloned(),
            run_defaults: run_defaults(root),
            permissions: root.get("permissions").cloned(),
            cache_mode: cache_mode(root),
            jobs,
            lost_zeros,
        }
    }

    fn check_id(&mut self, id: &Spanned<String>) {
        let fault = if !is_identifier(&id.value) {
            "start with a letter or `_`, and hold only letters, digits, `-` and `_`"
        } else if id.value.starts_with("__") {
            "not start with `__`"
        } else if id.value.len() > 100 {
            "be at most 100 characters long"
        } else {
            return;
        };
        self.diagnostics.push(Diagnostic::error(id.span, format!("the id `{}` must {fault}", id.value)));
    }
}

fn cache_mode(parent: &Template) -> Option<String> {
    texts(parent.get("cache-mode")).pop()
}

fn outputs(parent: &Template) -> Vec<(String, Template)> {
    let entries = parent.get("outputs").into_iter().flat_map(Template::entries);
    entries.filter_map(|(name, settings)| Some((name.word().value, settings.get("value")?.clone()))).collect()
}

fn filters(settings: &Template) -> Vec<Filter> {
    let all = settings.entries().map(|(key, list)| Filter { key: key.word(), patterns: texts(Some(list)) });
    all.filter(|filter| ["branches", "tags", "paths"].contains(&filter.key.value.trim_end_matches("-ignore")))
        .collect()
}

fn run_defaults(parent: &Template) -> Option<Template> {
    parent.get("defaults")?.get("run").cloned()
}

fn words(list: Option<&Template>) -> Vec<Spanned<String>> {
    list.map_or(&[][..], Template::items).iter().map(Template::word).collect()
}

fn texts(list: Option<&Template>) -> Vec<String> {
    words(list).into_iter().map(|word| word.value).filter(|text| !text.is_empty()).collect()
}

fn is_set(parent: &Template, name: &str) -> bool {
    parent.get(name).and_then(Template::literal) == Some(&Value::Bool(true))
}

fn triggers(on: &Template) -> Vec<Trigger> {
    let listed = on.items().iter().filter(|item| item.literal().is_some()).map(|item| (item, item));
    let declared = |settings: &Template, section| {
        settings.get(section).into_iter().flat_map(Template::entries).map(input).collect()
    };
    (listed.chain(on.entries()))
        .map(|(event, settings)| Trigger {
            event: event.word().value,
            types: texts(settings.get("types")),
            inputs: declared(settings, "inputs"),
            secrets: declared(settings, "secrets"),
            outputs: outputs(settings),
            filters: filters(settings),
        })
        .filter(|trigger| !trigger.event.is_empty())
        .collect()
}

fn input((name, settings): (&Template, &Template)) -> Input {
    let kind = match settings.get("type").map(|kind| kind.word().value).as_deref() {
        Some("boolean") => InputKind::Boolean,
        Some("number") => InputKind::Number,
        Some("choice") => InputKind::Choice(texts(settings.get("options"))),
        _ => InputKind::Text,
    };
    Input {
        name: name.word(),
        kind,
        required: is_set(settings, "required"),
        default: settings.get("default").cloned(),
    }
}
