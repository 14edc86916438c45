//! The command lines of `gosu`, `su-exec` and `setpriv`, by which the entry points of images stop being root.

use std::ffi::OsString;

#[derive(Debug, PartialEq)]
pub struct Switch {
    pub user: String,
    pub group: Option<String>,
    /// It is never empty.
    pub command: Vec<OsString>,
    pub sets_home: bool,
}

/// The options of `setpriv` whose value may be the next word.
const WITH_VALUE: [&str; 9] = [
    "--ambient-caps",
    "--bounding-set",
    "--groups",
    "--inh-caps",
    "--pdeathsig",
    "--regid",
    "--reuid",
    "--securebits",
    "--selinux-label",
];

impl Switch {
    /// The first word is the program's name.
    pub fn parse(words: &[OsString]) -> Result<Self, String> {
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        let mut words = words.iter().peekable();
        let program = words.next().map(text).unwrap_or_default();
        let mut user = "0".to_owned();
        let mut group = None;
        if program == "setpriv" {
            while let Some(word) = words.next_if(|word| text(word).starts_with('-')).map(text)
                && word != "--"
            {
                let (name, value) = match word.split_once('=') {
                    Some((name, value)) => (name, Some(value.into())),
                    None => (&*word, words.next_if(|_| WITH_VALUE.contains(&&*word)).map(text)),
                };
                match name {
                    "--reuid" => user = value.unwrap_or_default(),
                    "--regid" => group = value,
                    _ => {}
                }
            }
        } else if let Some(both) = words.next().map(text) {
            (user, group) = both
                .split_once(':')
                .map_or((both.clone(), None), |(user, group)| (user.into(), Some(group.into())));
        }
        let command: Vec<OsString> = words.cloned().collect();
        if command.is_empty() {
            return Err(format!("{program}: no command was given"));
        }
        Ok(Self { user, group, command, sets_home: program != "setpriv" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<String, String> {
        let Switch { user, group, command, .. } =
            Switch::parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())?;
        Ok(format!("{user}:{} {}", group.unwrap_or_default(), command.join(" ".as_ref()).display()))
    }

    #[test]
    fn each_program_names_a_user_and_then_a_command() {
        assert_eq!(parse("gosu postgres run -x").unwrap(), "postgres: run -x");
        assert_eq!(parse("su-exec 7:8 run").unwrap(), "7:8 run");
        assert_eq!(
            parse("setpriv --reuid redis --regid=9 --clear-groups --inh-caps=-all -- run --x").unwrap(),
            "redis:9 run --x"
        );
        assert_eq!(parse("gosu nobody").unwrap_err(), "gosu: no command was given");
    }
}
