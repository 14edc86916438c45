//! Splits a command line as `getopt_long` does.

use std::io;

use crate::fault;

/// The options that a command takes. Each is its long name, and any short one after a space. One that takes a value
/// ends with `=`.
pub type Known = &'static [&'static str];

pub struct Arguments {
    /// The long name of each option that was given, with its value.
    options: Vec<(&'static str, String)>,
    pub operands: Vec<String>,
}

impl Arguments {
    pub fn parse(words: &[String], known: Known) -> io::Result<Self> {
        let mut parsed = Self { options: Vec::new(), operands: Vec::new() };
        let mut rest = words.iter();
        let find = |given: &str| {
            let option =
                known.iter().find(|option| option.trim_end_matches('=').split(' ').any(|name| name == given));
            let option = option
                .ok_or_else(|| fault(format!("repro's sandbox does not support the option `{given}`")))?;
            io::Result::Ok((option.split([' ', '=']).next().unwrap_or_default(), option.ends_with('=')))
        };
        while let Some(word) = rest.next() {
            let mut value = |attached: Option<&str>| {
                attached
                    .map(String::from)
                    .or_else(|| rest.next().cloned())
                    .ok_or_else(|| fault(format!("`{word}` needs a value")))
            };
            if word == "--" {
                parsed.operands.extend(rest.by_ref().cloned());
            } else if word.starts_with("--") {
                let (name, attached) =
                    word.split_once('=').map_or((&**word, None), |(name, value)| (name, Some(value)));
                let (name, takes_value) = find(name)?;
                parsed.options.push((name, if takes_value { value(attached)? } else { String::new() }));
            } else if let Some(letters) = word.strip_prefix('-') {
                for (index, letter) in letters.char_indices() {
                    let (name, takes_value) = find(&format!("-{letter}"))?;
                    if takes_value {
                        let attached =
                            Some(&letters[index + letter.len_utf8()..]).filter(|text| !text.is_empty());
                        parsed.options.push((name, value(attached)?));
                        break;
                    }
                    parsed.options.push((name, String::new()));
                }
            } else {
                parsed.operands.push(word.clone());
            }
        }
        Ok(parsed)
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.options.iter().filter(move |(given, _)| *given == name).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> io::Result<Arguments> {
        Arguments::parse(
            &line.split(' ').map(String::from).collect::<Vec<_>>(),
            &["--unit -u=", "--catalog -x"],
        )
    }

    #[test]
    fn every_spelling_gives_the_same_options() {
        for line in ["-xu a b", "-xua b", "b --unit=a --catalog", "--unit a -x -- b"] {
            let parsed = parse(line).unwrap();
            assert_eq!(parsed.values("--unit").collect::<Vec<_>>(), ["a"], "{line}");
            assert!(parsed.has("--catalog") && parsed.operands == ["b"], "{line}");
        }
    }

    #[test]
    fn what_is_unknown_or_incomplete_is_named() {
        let complaint = |line| parse(line).err().unwrap().to_string();
        assert_eq!(complaint("-xz"), "repro's sandbox does not support the option `-z`");
        assert_eq!(complaint("--unit"), "`--unit` needs a value");
    }
}
