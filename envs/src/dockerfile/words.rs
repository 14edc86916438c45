//! Quotes and variables in the words of an instruction.

use std::iter::Peekable;
use std::str::Chars;

const MAX_DEPTH: usize = 20;
const MAX_BYTES: usize = 1 << 20;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub escape: char,
    /// Looks up a variable. With `None`, expanding only checks the syntax.
    pub variables: Option<Variables<'a>>,
}

type Text<'t> = Peekable<Chars<'t>>;

impl Words<'_> {
    /// Takes the quotes away, and fills the variables in.
    pub fn expand(&self, text: &str) -> Result<String, String> {
        self.until(&mut text.chars().peekable(), &[], 0).map(|(word, _)| word)
    }

    /// Fills in the variables of a here-document, in which quotes are plain text.
    pub fn expand_document(&self, text: &str) -> Result<String, String> {
        self.quoted(&mut text.chars().peekable(), None, 0)
    }

    /// Expands the text up to one of `ends`. Returns the result, and the end that it met.
    fn until(&self, text: &mut Text, ends: &[char], depth: usize) -> Result<(String, Option<char>), String> {
        let mut word = String::new();
        while let Some(letter) = text.next() {
            match letter {
                _ if ends.contains(&letter) => return Ok((word, Some(letter))),
                _ if letter == self.escape => word.extend(text.next()),
                '\'' => {
                    word.extend(std::iter::from_fn(|| text.next_if(|letter| *letter != '\'')));
                    text.next().ok_or("a ' is not closed")?;
                }
                '"' => word += &self.quoted(text, Some('"'), depth)?,
                '$' => word += &self.variable(text, depth)?,
                _ => word.push(letter),
            }
            check_size(&word)?;
        }
        if ends.is_empty() { Ok((word, None)) } else { Err("a `${` is not closed".into()) }
    }

    fn quoted(&self, text: &mut Text, end: Option<char>, depth: usize) -> Result<String, String> {
        let mut word = String::new();
        loop {
            match text.next() {
                found if found == end => return Ok(word),
                None => return Err("a \" is not closed".into()),
                Some('$') => word += &self.variable(text, depth)?,
                Some(letter) if letter == self.escape => {
                    word.push(
                        text.next_if(|next| [end, Some('$'), Some(letter)].contains(&Some(*next)))
                            .unwrap_or(letter),
                    );
                }
                Some(letter) => word.push(letter),
            }
            check_size(&word)?;
        }
    }

    /// Reads what follows a `$`.
    fn variable(&self, text: &mut Text, depth: usize) -> Result<String, String> {
        if depth == MAX_DEPTH {
            return Err(format!("variables nest deeper than {MAX_DEPTH}"));
        }
        let is_braced = text.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| text.next_if(|letter| letter.is_alphanumeric() || *letter == '_'))
                .collect();
        let value = self.variables.map_or(Some(name.clone()), |variables| variables(&name));
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err("`${` is not followed by a name".into()),
            (true, false) => {}
        }
        let must_be_full = text.next_if_eq(&':').is_some();
        let set = value.filter(|value| !must_be_full || !value.is_empty());
        let sign = text.next();
        let is_double = !must_be_full
            && sign.is_some_and(|sign| "#%/".contains(sign) && text.next_if_eq(&sign).is_some());
        let mut word = |ends: &[char]| self.until(text, ends, depth + 1);
        match (sign, must_be_full) {
            (Some('}'), false) => Ok(set.unwrap_or_default()),
            (Some('-'), _) => word(&['}']).map(|(default, _)| set.unwrap_or(default)),
            (Some('+'), _) => word(&['}']).map(|(other, _)| set.map(|_| other).unwrap_or_default()),
            (Some('?'), _) => {
                word(&['}']).and_then(|(why, _)| set.ok_or(format!("{name} is not set: {why}")))
            }
            (Some(side @ ('#' | '%')), false) => {
                trimmed(&set.unwrap_or_default(), &word(&['}'])?.0, side == '#', is_double)
            }
            (Some('/'), false) => {
                let (pattern, end) = word(&['/', '}'])?;
                let replacement = if end == Some('/') { word(&['}'])?.0 } else { String::new() };
                replaced(&set.unwrap_or_default(), &pattern, &replacement, is_double)
            }
            _ => Err(format!("`${{{name}` goes on in a way that a Dockerfile does not have")),
        }
    }
}

fn check_size(word: &str) -> Result<(), String> {
    if word.len() > MAX_BYTES { Err("a word grows beyond 1 MiB".into()) } else { Ok(()) }
}

/// Compiles a pattern that will be applied to `value`. Only `*` and `?` are wildcards.
fn matcher(pattern: &str, value: &str) -> Result<globset::GlobMatcher, String> {
    if value.len() > 1024 {
        return Err("a pattern is applied to more than 1 KiB".into());
    }
    let part = |letter: char| {
        if "*?".contains(letter) { letter.to_string() } else { globset::escape(&letter.to_string()) }
    };
    let glob = globset::GlobBuilder::new(&pattern.chars().map(part).collect::<String>())
        .backslash_escape(false)
        .build();
    glob.map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
}

/// Lists the character boundaries of a text, including its start and its end.
fn cuts(text: &str) -> impl DoubleEndedIterator<Item = usize> {
    (0..=text.len()).filter(|index| text.is_char_boundary(*index))
}

fn trimmed(value: &str, pattern: &str, at_start: bool, longest: bool) -> Result<String, String> {
    let pattern = matcher(pattern, value)?;
    let parts = cuts(value)
        .map(|cut| value.split_at(cut))
        .map(|(start, end)| if at_start { (start, end) } else { (end, start) });
    let kept = parts.filter(|(removed, _)| pattern.is_match(removed)).map(|(_, kept)| kept);
    let kept = if longest { kept.min_by_key(|kept| kept.len()) } else { kept.max_by_key(|kept| kept.len()) };
    Ok(kept.unwrap_or(value).into())
}

fn replaced(value: &str, pattern: &str, replacement: &str, everywhere: bool) -> Result<String, String> {
    let pattern = matcher(pattern, value)?;
    let mut result = String::new();
    let mut rest = value;
    while let Some(first) = rest.chars().next() {
        match cuts(rest).rev().find(|cut| *cut > 0 && pattern.is_match(&rest[..*cut])) {
            Some(cut) if !everywhere => return Ok(result + replacement + &rest[cut..]),
            Some(cut) => {
                result += replacement;
                rest = &rest[cut..];
            }
            None => {
                result.push(first);
                rest = &rest[first.len_utf8()..];
            }
        }
        check_size(&result)?;
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::Words;

    fn expand(text: &str) -> Result<String, String> {
        let variables = |name: &str| {
            [("V", "1.10.2"), ("EMPTY", "")]
                .iter()
                .find(|(known, _)| *known == name)
                .map(|(_, value)| (*value).into())
        };
        Words { escape: '\\', variables: Some(&variables) }.expand(text)
    }

    #[test]
    fn quotes_and_variables_read_as_in_a_shell() {
        for (text, expected) in [
            (r#"a\ "b $V"'$V'\$V$"#, "a b 1.10.2$V$V$"),
            (r#""\"\n\$""#, r#""\n$"#),
            ("${NONE:-${V}x}|${EMPTY:-d}|${EMPTY-d}|${V:+y}|${EMPTY:+y}|${EMPTY+y}", "1.10.2x|d||y||y"),
            (
                "${V%.*}|${V%%.*}|${V#*.}|${V##*.}|${V/./_}|${V//./}|${V#x}",
                "1.10|1|10.2|2|1_10.2|1102|1.10.2",
            ),
        ] {
            assert_eq!(expand(text).unwrap(), expected);
        }
        assert_eq!(expand("${NONE:?give it}").unwrap_err(), "NONE is not set: give it");
        assert!(
            ["'a", "\"a", "${V", "${}", "${V:1}", &"${V:-".repeat(100)]
                .iter()
                .all(|text| expand(text).is_err())
        );
    }
}
