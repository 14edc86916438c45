//! Computes the built-in functions of the expression language.

use super::{EvalError, Evaluation, Status};
use crate::Value;
use crate::expr::{Expr, Function};
use crate::value::fold;

impl Function {
    pub(super) fn call(self, arguments: &[Expr], run: &mut Evaluation) -> Result<Value, EvalError> {
        // Only `case` is lazy: it must not evaluate the branches that it skips.
        if self == Self::Case {
            return case(arguments, run);
        }
        let values = arguments.iter().map(|argument| run.value(argument)).collect::<Result<Vec<_>, _>>()?;
        Ok(match (self, values.as_slice()) {
            (Self::Always, _) => true.into(),
            (Self::Cancelled, _) => (run.context.status == Status::Cancelled).into(),
            (Self::Success, []) => (run.context.status == Status::Success).into(),
            (Self::Failure, []) => (run.context.status == Status::Failure).into(),
            (Self::Success, jobs) => jobs.iter().all(|job| needed_job_is(job, "success", run)).into(),
            (Self::Failure, jobs) => jobs.iter().any(|job| needed_job_is(job, "failure", run)).into(),
            (Self::Contains, [Value::Array(items), wanted]) => {
                items.iter().any(|item| item.loosely_equals(wanted)).into()
            }
            (Self::Contains, [text, part]) => search(text, part, |text, part| text.contains(part)),
            (Self::StartsWith, [text, part]) => search(text, part, |text, part| text.starts_with(part)),
            (Self::EndsWith, [text, part]) => search(text, part, |text, part| text.ends_with(part)),
            (Self::Format, [pattern, rest @ ..]) => format(&pattern.text(), rest, run)?.into(),
            (Self::Join, [items, rest @ ..]) => join(items, rest.first(), run)?.into(),
            (Self::ToJson, [value]) => {
                let json = serde_json::to_string_pretty(value).expect("values have only text keys");
                run.spend(json.len())?;
                json.into()
            }
            (Self::FromJson, [json]) => {
                run.spend(json.text().len())?;
                serde_json::from_str::<serde_json::Value>(&json.text())
                    .map_err(|error| EvalError::Json(error.to_string()))?
                    .into()
            }
            (Self::HashFiles, patterns) => {
                let patterns: Vec<String> = patterns.iter().map(|pattern| pattern.text().into()).collect();
                let hash = run.context.hash_files.ok_or_else(|| "there is no workspace yet".to_owned());
                hash.and_then(|hash| hash(&patterns)).map_err(EvalError::HashFiles)?.into()
            }
            _ => unreachable!("the parser checks the number of arguments"),
        })
    }
}

fn needed_job_is(job: &Value, result: &str, run: &Evaluation) -> bool {
    run.context.values.get("needs").is_some_and(|needs| needs.get(&job.text()).get("result").text() == result)
}

fn case(arguments: &[Expr], run: &mut Evaluation) -> Result<Value, EvalError> {
    let (pairs, default) = arguments.as_chunks();
    for [condition, result] in pairs {
        match run.value(condition)? {
            Value::Bool(true) => return run.value(result),
            Value::Bool(false) => {}
            _ => return Err(EvalError::CasePredicate),
        }
    }
    run.value(&default[0])
}

fn search(text: &Value, part: &Value, found: fn(&str, &str) -> bool) -> Value {
    let folded = |value: &Value| fold(&value.text()).collect::<String>();
    (text.is_scalar() && part.is_scalar() && found(&folded(text), &folded(part))).into()
}

fn join(items: &Value, separator: Option<&Value>, run: &mut Evaluation) -> Result<String, EvalError> {
    let Value::Array(items) = items else {
        return Ok(if items.is_scalar() { items.text().into() } else { String::new() });
    };
    let separator = separator.filter(|separator| separator.is_scalar()).map_or(",".into(), Value::text);
    let mut text = String::new();
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            run.append(&mut text, &separator)?;
        }
        run.append(&mut text, &item.text())?;
    }
    Ok(text)
}

fn format(pattern: &str, arguments: &[Value], run: &mut Evaluation) -> Result<String, EvalError> {
    let mut text = String::new();
    let mut rest = pattern;
    while let Some(brace) = rest.find(['{', '}']) {
        run.append(&mut text, &rest[..brace])?;
        rest = &rest[brace..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            run.append(&mut text, &rest[..1])?;
            rest = &rest[2..];
            continue;
        }
        let (index, after) = rest
            .strip_prefix('{')
            .and_then(|field| field.split_once('}'))
            .filter(|(digits, _)| digits.bytes().all(|byte| byte.is_ascii_digit()))
            .and_then(|(digits, after)| Some((digits.parse::<usize>().ok()?, after)))
            .ok_or_else(|| EvalError::Format(pattern.into()))?;
        let argument = arguments.get(index).ok_or_else(|| EvalError::FormatArguments(pattern.into()))?;
        run.append(&mut text, &argument.text())?;
        rest = after;
    }
    run.append(&mut text, rest)?;
    Ok(text)
}
