//! What each instruction says, before its variables are filled in.

use serde_json::{Value, json};

use super::lines::{Line, marker, split};
use super::words::Words;

#[rustfmt::skip]
const KEYWORDS: [(&str, &[&str]); 18] = [
    ("FROM", &["platform"]), ("RUN", &["mount", "network", "security"]),
    ("COPY", &["from", "chown", "chmod", "link", "parents", "exclude"]),
    ("ADD", &["chown", "chmod", "link", "exclude", "checksum", "keep-git-dir", "unpack"]),
    ("HEALTHCHECK", &["interval", "timeout", "start-period", "start-interval", "retries"]),
    ("ARG", &[]), ("CMD", &[]), ("ENTRYPOINT", &[]), ("ENV", &[]), ("EXPOSE", &[]), ("LABEL", &[]), ("MAINTAINER", &[]),
    ("ONBUILD", &[]), ("SHELL", &[]), ("STOPSIGNAL", &[]), ("USER", &[]), ("VOLUME", &[]), ("WORKDIR", &[]),
];

#[derive(Clone)]
pub struct Instruction {
    pub line: Line,
    pub flags: Vec<(String, String)>,
    pub kind: Kind,
}

#[derive(Clone)]
pub enum Kind {
    From {
        image: String,
        name: Option<String>,
    },
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Run(Command),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    /// The sources, then the destination.
    Copy(Vec<String>),
    Workdir(String),
    User(String),
    StopSignal(String),
    Expose(Vec<String>),
    Volume(Vec<String>),
    Healthcheck(Value),
    Maintainer(String),
    OnBuild(String),
}

#[derive(Clone)]
pub enum Command {
    Exec(Vec<String>),
    /// A script for the image's shell.
    Script(String),
}

impl Command {
    fn read(text: &str) -> Self {
        serde_json::from_str(text).map_or_else(|_| Self::Script(text.into()), Self::Exec)
    }

    pub fn arguments(&self, shell: Option<&Vec<String>>) -> Vec<String> {
        match self {
            Self::Exec(arguments) => arguments.clone(),
            Self::Script(script) => {
                [shell.cloned().unwrap_or(vec!["/bin/sh".into(), "-c".into()]), vec![script.clone()]].concat()
            }
        }
    }
}

impl Instruction {
    pub fn read(line: Line, escape: char) -> Result<Self, String> {
        let keyword = line.keyword.as_str();
        let known = KEYWORDS
            .iter()
            .find(|(known, _)| *known == keyword)
            .ok_or(format!("there is no instruction `{keyword}`"))?
            .1;
        let mut rest = line.rest.as_str();
        let mut flags = Vec::new();
        for word in
            split(rest, escape).into_iter().take_while(|word| word.starts_with("--") && !known.is_empty())
        {
            let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], "true"));
            if !known.contains(&name) {
                return Err(format!("{keyword} has no option `--{name}`"));
            }
            flags.push((name.into(), value.into()));
            rest = rest[word.len()..].trim_start();
        }
        if rest.is_empty() {
            return Err(format!("{keyword} needs an argument"));
        }
        let words: Vec<String> = split(rest, escape).into_iter().map(String::from).collect();
        let list = || serde_json::from_str(rest).unwrap_or_else(|_| words.clone());
        let kind = match (keyword, &words[..]) {
            ("FROM", [image]) => Kind::From { image: image.clone(), name: None },
            ("FROM", [image, word, name]) if word.eq_ignore_ascii_case("as") => {
                Kind::From { image: image.clone(), name: Some(name.to_lowercase()) }
            }
            ("FROM", _) => return Err("expected FROM IMAGE or FROM IMAGE AS NAME".into()),
            ("ARG", _) => Kind::Arg(
                words
                    .iter()
                    .map(|word| {
                        word.split_once('=')
                            .map_or((word.clone(), None), |(name, value)| (name.into(), Some(value.into())))
                    })
                    .collect(),
            ),
            ("ENV", _) => Kind::Env(pairs(rest, &words)?),
            ("LABEL", _) => Kind::Label(pairs(rest, &words)?),
            ("RUN", _) => Kind::Run(match &line.documents[..] {
                [] => Command::read(rest),
                [only] if words.len() == 1 => Command::Script(only.content.clone()),
                all => Command::Script(
                    all.iter().fold(format!("{rest}\n"), |script, document| script + &document.raw),
                ),
            }),
            ("CMD", _) => Kind::Cmd(Command::read(rest)),
            ("ENTRYPOINT", _) => Kind::Entrypoint(Command::read(rest)),
            ("SHELL", _) => Kind::Shell(
                serde_json::from_str(rest)
                    .ok()
                    .filter(|shell: &Vec<_>| !shell.is_empty())
                    .ok_or("SHELL takes a list in JSON")?,
            ),
            ("COPY" | "ADD", _) => match &list()[..] {
                all @ [_, .., last] if marker(last).is_none() => Kind::Copy(all.into()),
                _ => return Err(format!("{keyword} needs a source and a destination")),
            },
            ("WORKDIR", _) => Kind::Workdir(rest.into()),
            ("USER", _) => Kind::User(rest.into()),
            ("STOPSIGNAL", _) => Kind::StopSignal(rest.into()),
            ("EXPOSE", _) => Kind::Expose(words),
            ("VOLUME", _) => Kind::Volume(list()),
            ("HEALTHCHECK", _) => Kind::Healthcheck(healthcheck(rest, &flags)?),
            ("MAINTAINER", _) => Kind::Maintainer(rest.into()),
            (_, [first, ..])
                if ["FROM", "ONBUILD", "MAINTAINER"].contains(&first.to_uppercase().as_str()) =>
            {
                return Err(format!("ONBUILD cannot hold {first}"));
            }
            _ => Kind::OnBuild(
                line.documents
                    .iter()
                    .fold(rest.to_owned(), |text, document| format!("{text}\n{}", document.raw.trim_end())),
            ),
        };
        let instruction = Self { line, flags, kind };
        // Expanding without variables finds faults of syntax before any instruction runs.
        for word in instruction.words() {
            Words { escape, variables: None }.expand(word)?;
        }
        Ok(instruction)
    }

    /// Lists the words in which variables are expanded.
    fn words(&self) -> Vec<&String> {
        let own: Vec<&String> = match &self.kind {
            Kind::From { image: word, .. }
            | Kind::Workdir(word)
            | Kind::User(word)
            | Kind::StopSignal(word) => vec![word],
            Kind::Arg(all) => all.iter().filter_map(|(_, default)| default.as_ref()).collect(),
            Kind::Env(all) | Kind::Label(all) => all.iter().flat_map(|(name, value)| [name, value]).collect(),
            Kind::Copy(all) | Kind::Expose(all) | Kind::Volume(all) => all.iter().collect(),
            _ => Vec::new(),
        };
        own.into_iter().chain(self.flags.iter().map(|(_, value)| value)).collect()
    }

    /// Returns every value of an option, with its variables filled in.
    pub fn all(&self, name: &str, words: Words) -> Result<Vec<String>, String> {
        self.flags.iter().filter(|(known, _)| known == name).map(|(_, value)| words.expand(value)).collect()
    }

    /// Returns the last value of an option, with its variables filled in.
    pub fn flag(&self, name: &str, words: Words) -> Result<Option<String>, String> {
        Ok(self.all(name, words)?.pop())
    }
}

/// Parses `NAME=VALUE ...`, or the older `NAME VALUE`.
fn pairs(text: &str, words: &[String]) -> Result<Vec<(String, String)>, String> {
    if words.len() > 1 && !words[0].contains('=') {
        return Ok(vec![(words[0].clone(), text[words[0].len()..].trim().into())]);
    }
    let pair = |word: &String| {
        let pair = word.split_once('=').filter(|(name, _)| !name.is_empty());
        pair.map(|(name, value)| (name.into(), value.into()))
            .ok_or(format!("expected NAME=VALUE, found `{word}`"))
    };
    words.iter().map(pair).collect()
}

fn healthcheck(text: &str, flags: &[(String, String)]) -> Result<Value, String> {
    let (kind, command) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let mut check = match (kind.to_uppercase().as_str(), Command::read(command.trim())) {
        ("NONE", _) => json!({"Test": ["NONE"]}),
        ("CMD", Command::Exec(arguments)) => json!({"Test": ([vec!["CMD".into()], arguments].concat())}),
        ("CMD", Command::Script(script)) if !script.is_empty() => json!({"Test": ["CMD-SHELL", script]}),
        _ => return Err("expected HEALTHCHECK NONE, or CMD and a command".into()),
    };
    for (name, value) in flags {
        let nanoseconds = || {
            value.parse::<jiff::SignedDuration>().ok().and_then(|time| u64::try_from(time.as_nanos()).ok())
        };
        let number = if name == "retries" { value.parse().ok() } else { nanoseconds() };
        let key: String = name.split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect();
        check[key] = json!(number.ok_or(format!("`--{name}={value}` is not valid"))?);
    }
    Ok(check)
}
