//! Gives a scalar its type under the YAML 1.2 core schema.

use saphyr_parser::{ScalarStyle, Tag};

use crate::{Value, number};

pub fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, String> {
    let plain = style == ScalarStyle::Plain;
    let Some(tag) = tag else {
        return Ok(if plain { infer(text) } else { text.into() });
    };
    let full = format!("{}{}", tag.handle, tag.suffix);
    let name = full.strip_prefix("tag:yaml.org,2002:").unwrap_or(&full);
    let value = infer(text);
    let fits = match (name, &value) {
        ("str" | "!", _) => return Ok(text.into()),
        ("null", Value::Null) | ("bool", Value::Bool(_)) | ("float", Value::Number(_)) => true,
        ("int", Value::Number(_)) => !text.contains('.'),
        ("null" | "bool" | "int" | "float", _) => false,
        _ if name.starts_with('!') => {
            return Err(format!("YAML reads `{name}` as a tag: put text that starts with `!` in quotes"));
        }
        _ => return Err(format!("the YAML tag `{name}` is not supported")),
    };
    match (fits, plain) {
        (true, true) => Ok(value),
        (true, false) => Err(format!("a value with the tag `{name}` cannot stand in quotes")),
        (false, _) => Err(format!("`{text}` does not fit its tag `{name}`")),
    }
}

fn infer(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => f64::INFINITY.into(),
        "-.inf" | "-.Inf" | "-.INF" => f64::NEG_INFINITY.into(),
        ".nan" | ".NaN" | ".NAN" => f64::NAN.into(),
        _ => number::parse_digits(text).map_or_else(|| text.into(), Value::Number),
    }
}
