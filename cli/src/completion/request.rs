//! Works out from clap's definitions which argument is being typed, and what the earlier ones say.

use clap::{Arg, Command, CommandFactory};

use crate::args::Arguments;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Cell,
    Step,
    Run,
}

pub struct Request {
    pub kind: Kind,
    /// What there is of the value.
    pub typed: String,
    /// The earlier values, each with its argument's id and its kind.
    given: Vec<(String, Option<Kind>, String)>,
}

impl Request {
    /// `words` start with the program. Returns `None` unless `last` is to be a cell, a step or a run.
    pub fn of(words: &[String], last: &str) -> Option<Self> {
        let mut root = Arguments::command();
        root.build();
        let mut command = &root;
        let mut given = Vec::new();
        let mut awaited: Option<&Arg> = None;
        let mut positionals = 0;
        for (index, word) in words.iter().map(String::as_str).chain([last]).enumerate().skip(1) {
            let is_last = index == words.len();
            let (argument, value) = match awaited.take() {
                Some(option) => (option, word),
                // All that follows is the user's own command.
                None if word == "--" => return None,
                None if word.starts_with('-') => match option_of(command, word) {
                    Some((option, Some(value))) => (option, value),
                    other => {
                        awaited = other.map(|(option, _)| option);
                        continue;
                    }
                },
                None if command.has_subcommands() => {
                    command = command.find_subcommand(word)?;
                    continue;
                }
                None => {
                    positionals += 1;
                    (command.get_positionals().nth(positionals - 1)?, word)
                }
            };
            let kind = kind_of(command, argument);
            if is_last {
                return Some(Self { kind: kind?, typed: value.into(), given });
            }
            given.push((argument.get_id().to_string(), kind, value.into()));
        }
        None
    }

    /// Lists the earlier values of the argument with this id.
    pub fn values_of(&self, id: &str) -> impl Iterator<Item = &String> {
        self.given.iter().filter(move |(known, ..)| known == id).map(|(.., value)| value)
    }

    pub fn earlier(&self, kind: Kind) -> impl Iterator<Item = &String> {
        self.given.iter().filter(move |(_, known, _)| *known == Some(kind)).map(|(.., value)| value)
    }
}

/// Finds the option that `word` names, if that takes a value. Also returns the value, if the word holds it.
fn option_of<'c, 'w>(command: &'c Command, word: &'w str) -> Option<(&'c Arg, Option<&'w str>)> {
    let mut options = command.get_opts();
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        return Some((options.find(|option| option.get_long() == Some(name))?, value));
    }
    let mut letters = word[1..].chars();
    let letter = letters.next()?;
    let value = Some(letters.as_str()).filter(|value| !value.is_empty());
    Some((options.find(|option| option.get_short() == Some(letter))?, value))
}

fn kind_of(command: &Command, argument: &Arg) -> Option<Kind> {
    match (command.get_name(), argument.get_value_names()?.first()?.as_str()) {
        (_, "SELECTOR") => Some(Kind::Cell),
        (_, "STEP") => Some(Kind::Step),
        // That run is the server's.
        ("pull", _) => None,
        (_, "RUN") | ("bisect", "GREEN" | "RED") => Some(Kind::Run),
        // `layer diff` has the same names, for layers.
        ("diff", "BEFORE" | "AFTER") if command.get_bin_name() == Some("repro diff") => Some(Kind::Run),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(line: &str) -> Option<Request> {
        let mut words: Vec<String> = line.split(' ').map(String::from).collect();
        let last = words.pop().unwrap();
        Request::of(&words, &last)
    }

    #[test]
    fn the_argument_at_the_cursor_decides() {
        for (line, kind) in [
            ("repro build --cell ", Some(Kind::Cell)),
            ("repro -C show build --force --cell=ci/", Some(Kind::Cell)),
            ("repro shell --cell a --before ", Some(Kind::Step)),
            ("repro resume last --from ", Some(Kind::Step)),
            ("repro logs last --step T", Some(Kind::Step)),
            ("repro lock --from ", Some(Kind::Run)),
            ("repro show --json 7", Some(Kind::Run)),
            ("repro diff last ", Some(Kind::Run)),
            ("repro bisect last ", Some(Kind::Run)),
            ("repro layer diff ", None),
            ("repro show last ", None),
            ("repro show", None),
            ("repro build --cell", None),
            ("repro build --rev ", None),
            ("repro shell -- make --cell ", None),
        ] {
            assert_eq!(request(line).map(|request| request.kind), kind, "{line}");
        }
    }

    #[test]
    fn earlier_values_are_known() {
        let request = request("repro -Capp build -W a.yml --cell=x --cell y --skip=Te").unwrap();
        assert_eq!(request.typed, "Te");
        assert_eq!(
            Vec::from_iter(request.values_of("directory").chain(request.values_of("workflows"))),
            ["app", "a.yml"]
        );
        assert_eq!(Vec::from_iter(request.earlier(Kind::Cell)), ["x", "y"]);
    }
}
