//! The command line of `sudo`.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub user: Option<String>,
    pub group: Option<String>,
    pub keep_all: bool,
    pub kept: Vec<String>,
    pub set_home: bool,
    pub shell: bool,
    pub login: bool,
    pub background: bool,
    pub only_validate: bool,
    pub directory: Option<OsString>,
    pub assignments: Vec<(OsString, OsString)>,
    pub command: Vec<OsString>,
}

const LONG_NAMES: [(&str, char); 15] = [
    ("background", 'b'),
    ("chdir", 'D'),
    ("group", 'g'),
    ("login", 'i'),
    ("non-interactive", 'n'),
    ("preserve-env", 'E'),
    ("preserve-groups", 'P'),
    ("prompt", 'p'),
    ("remove-timestamp", 'K'),
    ("reset-timestamp", 'k'),
    ("set-home", 'H'),
    ("shell", 's'),
    ("stdin", 'S'),
    ("user", 'u'),
    ("validate", 'v'),
];
/// Lists the short options that take a value.
const TAKES_VALUE: &str = "Dgpu";

impl Options {
    pub fn parse(arguments: Vec<OsString>) -> Result<Self, String> {
        let mut options = Self::default();
        let mut rest = VecDeque::from(arguments);
        while let Some(word) = rest.pop_front() {
            let text = word.to_string_lossy();
            if text == "--" {
                break;
            } else if let Some(long) = text.strip_prefix("--") {
                let (name, value) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                let known = LONG_NAMES.iter().find(|(known, _)| *known == name);
                options.set(known.ok_or(format!("`--{name}` is not supported"))?.1, value, &mut rest)?;
            } else if let Some(letters) = text.strip_prefix('-') {
                for (index, letter) in letters.char_indices() {
                    let value = &letters[index + letter.len_utf8()..];
                    if TAKES_VALUE.contains(letter) {
                        options.set(letter, Some(value).filter(|value| !value.is_empty()), &mut rest)?;
                        break;
                    }
                    options.set(letter, None, &mut rest)?;
                }
            } else if let Some((name, _)) = text.split_once('=').filter(|(name, _)| is_variable(name)) {
                let value = OsStr::from_bytes(&word.as_bytes()[name.len() + 1..]);
                options.assignments.push((name.into(), value.into()));
            } else {
                rest.push_front(word);
                break;
            }
        }
        options.command = rest.into();
        Ok(options)
    }

    fn set(
        &mut self,
        letter: char,
        attached: Option<&str>,
        rest: &mut VecDeque<OsString>,
    ) -> Result<(), String> {
        let mut value = || {
            attached
                .map(OsString::from)
                .or_else(|| rest.pop_front())
                .ok_or(format!("`-{letter}` needs a value"))
        };
        match letter {
            'u' => self.user = Some(value()?.to_string_lossy().into()),
            'g' => self.group = Some(value()?.to_string_lossy().into()),
            'D' => self.directory = Some(value()?),
            // No password is ever asked for.
            'p' => drop(value()?),
            'n' | 'S' | 'P' => {}
            'E' if let Some(names) = attached => self.kept.extend(names.split(',').map(String::from)),
            'E' => self.keep_all = true,
            'H' => self.set_home = true,
            's' => self.shell = true,
            'i' => {
                self.shell = true;
                self.login = true;
            }
            'b' => self.background = true,
            'v' | 'k' | 'K' => self.only_validate = true,
            _ => return Err(format!("`-{letter}` is not supported")),
        }
        Ok(())
    }
}

fn is_variable(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Joins words for `-s` and `-i`. The real `sudo` escapes all but `$`, so variables still expand.
pub fn shell_line(words: &[OsString]) -> OsString {
    let escape = |byte: &u8| {
        let plain = byte.is_ascii_alphanumeric() || b"_-$".contains(byte) || !byte.is_ascii();
        (!plain).then_some(b'\\').into_iter().chain([*byte])
    };
    let words: Vec<Vec<u8>> =
        words.iter().map(|word| word.as_bytes().iter().flat_map(escape).collect()).collect();
    OsString::from_vec(words.join(&b' '))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn options_end_at_the_command() {
        let expected = Options {
            user: Some("postgres".into()),
            keep_all: true,
            set_home: true,
            kept: vec!["A".into(), "B".into()],
            assignments: vec![("X".into(), "a=b".into())],
            command: words("make -u Y=1"),
            ..Options::default()
        };
        for line in [
            "-EHu postgres --preserve-env=A,B X=a=b make -u Y=1",
            "X=a=b --user=postgres -n -E --set-home --preserve-env=A,B -- make -u Y=1",
            "-HEupostgres --preserve-env=A --preserve-env=B X=a=b make -u Y=1",
        ] {
            assert_eq!(Options::parse(words(line)).as_ref(), Ok(&expected), "{line}");
        }
    }

    #[test]
    fn what_is_not_supported_is_named() {
        assert_eq!(Options::parse(words("-e file")), Err("`-e` is not supported".into()));
        assert_eq!(Options::parse(words("-u")), Err("`-u` needs a value".into()));
    }
}
