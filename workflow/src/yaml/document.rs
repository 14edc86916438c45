//! A workflow as plain data, for programs that write one from another.

use serde_json::{Map, Value as Json};

use super::{Kind, Node};
use crate::Diagnostic;

/// Words that YAML 1.1 or 1.2 reads as something other than text.
const RESERVED: [&str; 9] = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"];

/// Reads `source` as plain data. Aliases are expanded, and expressions stay text.
pub fn read_document(source: &str) -> Result<Json, Diagnostic> {
    super::read(source, &mut Vec::new()).map(|root| data(&root))
}

fn data(node: &Node) -> Json {
    let key =
        |node: &Node| if let Kind::Scalar(key) = &node.kind { key.text().into() } else { String::new() };
    match &node.kind {
        Kind::Scalar(value) => serde_json::json!(value),
        Kind::List(items) => items.iter().map(data).collect(),
        Kind::Map(entries) => entries.iter().map(|(name, value)| (key(name), data(value))).collect(),
    }
}

/// Writes block-style YAML that means the same under YAML 1.1 and 1.2, except for the key `on`.
pub fn write_document(document: &Map<String, Json>) -> String {
    let mut text = String::new();
    write_entries(&mut text, document, 0, false);
    text
}

/// Writes a mapping. With `is_begun`, its first line is indented already, as after a `- `.
fn write_entries(out: &mut String, entries: &Map<String, Json>, indent: usize, is_begun: bool) {
    for (index, (key, value)) in entries.iter().enumerate() {
        *out += &" ".repeat(if index == 0 && is_begun { 0 } else { indent });
        *out += &if indent == 0 && key == "on" { key.clone() } else { one_line(key) };
        out.push(':');
        write_value(out, value, indent + 2);
    }
}

/// Writes what follows a `:` or a `-`.
fn write_value(out: &mut String, value: &Json, indent: usize) {
    let margin = " ".repeat(indent);
    match value {
        Json::Null => out.push('\n'),
        Json::Object(entries) if !entries.is_empty() => {
            let is_item = out.ends_with('-');
            out.push(if is_item { ' ' } else { '\n' });
            write_entries(out, entries, indent, is_item);
        }
        Json::Array(items) if !items.is_empty() => {
            out.push('\n');
            for item in items {
                *out += &format!("{margin}-");
                write_value(out, item, indent + 2);
            }
        }
        Json::String(text) if fits_a_block(text) => {
            *out += if text.ends_with('\n') { " |\n" } else { " |-\n" };
            out.extend(
                text.lines().flat_map(|line| [if line.is_empty() { "" } else { &margin }, line, "\n"]),
            );
        }
        Json::String(text) => *out += &format!(" {}\n", one_line(text)),
        other => *out += &format!(" {other}\n"),
    }
}

fn needs_escape(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn fits_a_block(text: &str) -> bool {
    let body = text.strip_suffix('\n').unwrap_or(text);
    body.contains('\n')
        && !body.starts_with(char::is_whitespace)
        && body.rsplit('\n').next().is_some_and(|last| !last.trim().is_empty())
        && !body.contains(|letter| needs_escape(letter) && !matches!(letter, '\n' | '\t'))
}

fn one_line(text: &str) -> String {
    if text.contains(needs_escape) {
        let escaped = |letter: char| match letter {
            '\n' => "\\n".into(),
            '"' | '\\' => format!("\\{letter}"),
            _ if needs_escape(letter) => format!("\\u{:04x}", u32::from(letter)),
            _ => letter.to_string(),
        };
        return format!("\"{}\"", text.chars().map(escaped).collect::<String>());
    }
    let is_plain = (text.starts_with(|first: char| first.is_ascii_alphabetic() || "$/".contains(first))
        || text.starts_with("./"))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !text.contains(" #")
        && !RESERVED.contains(&text.to_lowercase().as_str());
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', "''")) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_reader_could_mistake_is_quoted() {
        let document = json!({"on": {"push": null}, "a": [{"b": "ON", "c": "3.10"}, [3.1, "x: y"], {}], "run": "a\n\n b\n"});
        let expected = "on:\n  push:\na:\n  - b: 'ON'\n    c: '3.10'\n  -\n    - 3.1\n    - 'x: y'\n  - {}\nrun: |\n  a\n\n   b\n";
        assert_eq!(write_document(document.as_object().unwrap()), expected);
    }

    proptest! {
        #[test]
        fn any_text_reads_back(key in "[a-c :#'-]{1,6}", text in "[ab0 \t\r\n:#'\"\\\\$|>.\u{85}\u{2028}é-]{0,12}") {
            let document = json!({&key: [&text, {&key: &text, "last": [[&text]]}], "text": &text});
            prop_assert_eq!(read_document(&write_document(document.as_object().unwrap())).unwrap(), document);
        }
    }
}
