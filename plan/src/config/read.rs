//! Parses `repro.toml`, and keeps the position of every value for messages.

use repro_containers::{ImageSource, parse_name};
use repro_workflow::expr::Scope;
use repro_workflow::{Diagnostic, Span, Template};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{DeclaredStep, Key, Table};

const SCOPE: Scope = &["matrix", "github"];

/// The keys of `[[env]]` that hold text, each with whether it takes a list. They are in the order of [`Key`].
const KEYS: [(&str, Key, bool); 11] = [
    ("base", Key::Base, false),
    ("apt", Key::Apt, true),
    ("gcc", Key::Gcc, false),
    ("clang", Key::Clang, false),
    ("cuda", Key::Cuda, false),
    ("cuda-path", Key::CudaPath, false),
    ("conda", Key::Conda, true),
    ("channels", Key::Channels, true),
    ("python", Key::Python, false),
    ("pip", Key::Pip, true),
    ("skip", Key::Skip, true),
];
const OTHER_KEYS: [&str; 7] = ["when", "apt-sources", "vars", "replace", "pins", "native", "compiler-cache"];

type Item<'a> = Spanned<DeValue<'a>>;
type Replacements = Vec<(String, String)>;
type Read<T> = Result<T, Diagnostic>;

#[derive(Default)]
pub struct Contents {
    pub tables: Vec<Table>,
    pub actions: Replacements,
    pub images: Vec<(String, ImageSource)>,
    pub steps: Vec<DeclaredStep>,
}

pub fn name_of(key: Key) -> &'static str {
    KEYS[key as usize].0
}

fn span<T>(item: &Spanned<T>) -> Span {
    Span { start: item.span().start, end: item.span().end }
}

fn unknown<'a>(key: &Spanned<impl AsRef<str>>, known: impl IntoIterator<Item = &'a str>) -> Diagnostic {
    let name = key.get_ref().as_ref();
    Diagnostic::error(span(key), format!("unknown key `{name}`")).suggest(name, known)
}

pub fn tables(source: &str) -> Read<Contents> {
    let root = DeTable::parse(source).map_err(|error| {
        let place = error.span().unwrap_or_default();
        Diagnostic::error(
            Span { start: place.start, end: place.end },
            format!("invalid TOML: {}", error.message()),
        )
    })?;
    let mut found = Contents::default();
    for (key, value) in root.get_ref() {
        match key.get_ref().as_ref() {
            "env" => {
                let all =
                    list(value).map_err(|fault| fault.hint("write [[env]], with two pairs of brackets"))?;
                found.tables = all.iter().map(|item| env(source, item)).collect::<Read<_>>()?;
            }
            "actions" => found.actions = replacements(source, value)?,
            "images" => found.images = stand_ins(source, value)?,
            "step" => {
                let all =
                    list(value).map_err(|fault| fault.hint("write [[step]], with two pairs of brackets"))?;
                found.steps = all.iter().map(|item| step(source, item)).collect::<Read<_>>()?;
            }
            name if KEYS.iter().any(|(known, ..)| *known == name) => {
                return Err(unknown(key, []).hint("put it under [[env]]"));
            }
            _ => return Err(unknown(key, ["env", "actions", "images", "step"])),
        }
    }
    Ok(found)
}

pub fn source(text: &str, span: Span) -> Read<ImageSource> {
    ImageSource::parse(text).map_err(|message| Diagnostic::error(span, message).hint(ImageSource::hint()))
}

fn stand_ins(text: &str, item: &Item) -> Read<Vec<(String, ImageSource)>> {
    let pair = |(name, value): (&Spanned<std::borrow::Cow<str>>, &Item)| match parse_name(name.get_ref()) {
        Err(fault) if !name.get_ref().contains('*') => Err(Diagnostic::error(span(name), fault.to_string())),
        _ => Ok((name.get_ref().to_string(), source(scalar(text, value)?, span(value))?)),
    };
    table(item)?.iter().map(pair).collect()
}

/// Returns the two fields of a table that must have exactly these.
fn two_fields<'a, 'i>(item: &'a Item<'i>, names: [&str; 2], what: &str) -> Read<[&'a Item<'i>; 2]> {
    let fields = table(item)?;
    if let Some(key) = fields.keys().find(|key| !names.contains(&key.get_ref().as_ref())) {
        return Err(unknown(key, names));
    }
    let [first, second] = names.map(|name| {
        fields.get(name).ok_or_else(|| Diagnostic::error(span(item), format!("{what} needs `{name}`")))
    });
    Ok([first?, second?])
}

fn step(source: &str, item: &Item) -> Read<DeclaredStep> {
    let fields = table(item)?;
    if let Some(key) = fields.keys().find(|key| !["name", "inputs"].contains(&key.get_ref().as_ref())) {
        return Err(unknown(key, ["name", "inputs"]));
    }
    let name = fields.get("name").ok_or_else(|| Diagnostic::error(span(item), "a [[step]] needs `name`"))?;
    let mut patterns = String::new();
    if let Some(inputs) = fields.get("inputs") {
        patterns =
            list(inputs)?.iter().map(|pattern| scalar(source, pattern)).collect::<Read<Vec<_>>>()?.join("\n");
        repro_core::Glob::new(&patterns, "/".as_ref(), "/".as_ref())
            .map_err(|fault| Diagnostic::error(span(inputs), fault))?;
    }
    Ok(DeclaredStep { name: scalar(source, name)?.into(), span: span(name), inputs: patterns })
}

fn replacements(source: &str, item: &Item) -> Read<Replacements> {
    let pair = |(name, value): (&Spanned<std::borrow::Cow<str>>, &Item)| {
        let text = scalar(source, value)?;
        let is_inside = repro_core::plain_path(text.as_ref()).is_some_and(|path| path.is_relative());
        match name.get_ref().trim_end_matches('/') {
            known if !known.contains('/') => {
                Err(Diagnostic::error(span(name), "expected an action, such as \"team/notify\""))
            }
            known if text.eq_ignore_ascii_case("skip") => Ok((known.into(), "skip".into())),
            known if value.get_ref().is_str() && !text.is_empty() && is_inside => {
                Ok((known.into(), text.into()))
            }
            _ => Err(Diagnostic::error(span(value), "expected \"skip\", or a folder within the project")),
        }
    };
    table(item)?.iter().map(pair).collect()
}

fn env(source: &str, item: &Item) -> Read<Table> {
    let text = |item: &Item| Template::parse(source, span(item), scalar(source, item)?, SCOPE);
    let mut found = Table::default();
    for (key, value) in table(item)? {
        let name = key.get_ref().as_ref();
        match (name, KEYS.iter().find(|(known, ..)| *known == name)) {
            (_, Some((_, key, is_list))) => {
                for item in if *is_list { list(value)? } else { std::slice::from_ref(value) } {
                    found.values.push((*key, text(item)?));
                }
            }
            ("when", _) => {
                found.when =
                    Some(Template::parse_condition(source, span(value), scalar(source, value)?, SCOPE)?)
            }
            ("vars" | "replace", _) => {
                let pair = |(name, value): (&Spanned<std::borrow::Cow<str>>, &Item)| {
                    Ok((name.get_ref().to_string(), text(value)?))
                };
                let pairs = if name == "vars" { &mut found.vars } else { &mut found.replace };
                *pairs = table(value)?.iter().map(pair).collect::<Read<_>>()?;
            }
            ("native", _) => found.native = Some(flag(value)?),
            ("compiler-cache", _) => found.compiler_cache = Some(flag(value)?),
            ("pins", _) => found.pins = Some(flag(value)?),
            ("apt-sources", _) => {
                for item in list(value)? {
                    let [line, key] = two_fields(item, ["line", "key"], "an apt source")?;
                    found.apt_sources.push([text(line)?, text(key)?]);
                }
            }
            _ => return Err(unknown(key, KEYS.iter().map(|(known, ..)| *known).chain(OTHER_KEYS))),
        }
    }
    Ok(found)
}

fn mismatch(expected: &str, item: &Item) -> Diagnostic {
    Diagnostic::error(span(item), format!("expected {expected}, found a TOML {}", item.get_ref().type_str()))
}

/// Returns a value as text. A number is taken as it is written, so `3.10` keeps its zero.
fn scalar<'a>(source: &'a str, item: &'a Item) -> Read<&'a str> {
    match item.get_ref() {
        DeValue::String(text) => Ok(text),
        DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_) => Ok(&source[item.span()]),
        _ => Err(mismatch("text", item)),
    }
}

fn flag(item: &Item) -> Read<bool> {
    match item.get_ref() {
        DeValue::Boolean(flag) => Ok(*flag),
        _ => Err(mismatch("true or false", item)),
    }
}

fn list<'a, 'i>(item: &'a Item<'i>) -> Read<&'a [Item<'i>]> {
    item.get_ref().as_array().map(|items| &items[..]).ok_or_else(|| mismatch("a list", item))
}

fn table<'a, 'i>(item: &'a Item<'i>) -> Read<&'a DeTable<'i>> {
    item.get_ref().as_table().ok_or_else(|| mismatch("a table", item))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schema_for_editors_has_the_same_keys() {
        let schema: serde_json::Value =
            serde_json::from_str(include_str!("../../../docs/repro.schema.json")).unwrap();
        let described = schema["properties"]["env"]["items"]["properties"].as_object().unwrap();
        assert_eq!(described.len(), KEYS.len() + OTHER_KEYS.len());
        assert!(OTHER_KEYS.iter().all(|name| described.contains_key(*name)));
        for (name, key, is_list) in KEYS {
            assert_eq!((described[name]["type"] == "array", name_of(key)), (is_list, name));
        }
    }
}
