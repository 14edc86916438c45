//! Builds images from Dockerfiles.
//!
//! [`Dockerfile::parse`] finds every fault of syntax, and [`Dockerfile::plan`] the images that a build needs. The
//! build itself leaves to an [`Engine`] whatever runs a command or reaches the network.

mod context;
mod ignore;
mod instruction;
mod lines;
mod stages;
mod words;

use std::collections::HashMap;

use indexmap::IndexSet;
use repro_cache::{Lease, Tree};
use repro_model::{Digest, Image, LayerId};

pub use self::context::Context;
pub use self::ignore::Ignore;
use self::instruction::{Instruction, Kind};
pub use self::stages::{Mount, Mounted, Run};
use self::words::Words;
use crate::image::{ARCHITECTURE, ImageName};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 2000;
/// How many stages may lead to one another.
const MAX_STAGES: usize = 100;

/// What is wrong, and the line that is at fault.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

impl Fault {
    fn at(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}

/// Why an instruction could not be carried out.
pub enum Failure<E> {
    /// The Dockerfile or its context is at fault.
    Said(String),
    Store(crate::Error),
    Engine(E),
}

impl<E> From<String> for Failure<E> {
    fn from(message: String) -> Self {
        Self::Said(message)
    }
}

impl<E> From<crate::Error> for Failure<E> {
    fn from(error: crate::Error) -> Self {
        match error {
            crate::Error::Invalid(_) | crate::Error::Unpack { .. } => Self::Said(error.to_string()),
            other => Self::Store(other),
        }
    }
}

impl<E> From<repro_cache::Error> for Failure<E> {
    fn from(error: repro_cache::Error) -> Self {
        Self::Store(error.into())
    }
}

/// A build looks up paths only within trees, so an I/O error is the Dockerfile's fault and not the machine's.
impl<E> From<std::io::Error> for Failure<E> {
    fn from(error: std::io::Error) -> Self {
        Self::Said(error.to_string())
    }
}

/// What `ADD` takes from the network.
pub enum Remote<'a> {
    File(&'a str),
    Git { url: &'a str, git_ref: &'a str, keeps_history: bool },
}

/// Does the parts of a build that run commands or reach the network.
pub trait Engine<'a> {
    type Error;

    fn lease(&self) -> &'a Lease<'a>;

    fn say(&mut self, line: &str) -> Result<(), Self::Error>;

    fn image(&mut self, name: &ImageName) -> Result<Image, Self::Error>;

    /// Runs the command and returns its changes as a layer. It may return a stored layer for the same command
    /// instead.
    fn run(&mut self, run: &Run) -> Result<LayerId, Self::Error>;

    /// Fetches a remote source. A single file comes as a tree that holds only that file.
    fn fetch(&mut self, remote: Remote) -> Result<Tree, Self::Error>;

    /// Stores a layer under this name, unless it holds a secret.
    fn keep(&mut self, name: &str, layer: Digest) -> Result<(), Self::Error>;
}

#[derive(Default, Clone, serde::Serialize, serde::Deserialize)]
pub struct Options {
    pub arguments: HashMap<String, String>,
    pub secrets: HashMap<String, Vec<u8>>,
    /// The stage to build. The default is the last one.
    pub target: Option<String>,
    pub labels: Vec<(String, String)>,
}

pub struct Dockerfile {
    escape: char,
    /// The `ARG` instructions before the first `FROM`.
    arguments: Vec<Instruction>,
    /// The instructions of each stage, starting with its `FROM`.
    stages: Vec<Vec<Instruction>>,
}

/// What a `FROM` or a `--from` names.
enum Origin {
    Scratch,
    Stage(usize),
    Image(ImageName),
}

fn instructions(text: &str) -> Result<(Vec<Instruction>, char), Fault> {
    let (lines, escape) = lines::read(text)?;
    if let Some(line) = lines.get(MAX_INSTRUCTIONS) {
        return Err(Fault::at(line.number, format!("there are more than {MAX_INSTRUCTIONS} instructions")));
    }
    let read = |line: lines::Line| {
        Instruction::read(line.clone(), escape).map_err(|message| Fault::at(line.number, message))
    };
    Ok((lines.into_iter().map(read).collect::<Result<_, _>>()?, escape))
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let (all, escape) = instructions(text)?;
        let mut file = Self { escape, arguments: Vec::new(), stages: Vec::new() };
        for instruction in all {
            let fault = |message: String| Err(Fault::at(instruction.line.number, message));
            match (&instruction.kind, file.stages.len()) {
                (Kind::From { name: Some(name), .. }, _) if file.stage_named(name).is_some() => {
                    return fault(format!("there is a stage `{name}` already"));
                }
                (Kind::From { .. }, MAX_STAGES) => {
                    return fault(format!("there are more than {MAX_STAGES} stages"));
                }
                (Kind::From { .. }, _) => file.stages.push(vec![instruction]),
                (Kind::Arg(_), 0) => file.arguments.push(instruction),
                (_, 0) => return fault("only ARG may stand before the first FROM".into()),
                (_, count) => file.stages[count - 1].push(instruction),
            }
        }
        if file.stages.is_empty() { Err(Fault::at(1, "there is no FROM")) } else { Ok(file) }
    }

    fn stage_named(&self, wanted: &str) -> Option<usize> {
        let is_it = |name: &String| name.eq_ignore_ascii_case(wanted);
        self.stages
            .iter()
            .position(|stage| matches!(&stage[0].kind, Kind::From { name: Some(name), .. } if is_it(name)))
    }

    fn target(&self, options: &Options) -> Result<usize, Fault> {
        let find =
            |name: &String| self.stage_named(name).ok_or(Fault::at(1, format!("there is no stage `{name}`")));
        options.target.as_ref().map_or(Ok(self.stages.len() - 1), find)
    }

    /// Evaluates the global arguments, which `FROM` sees and a stage may declare again.
    fn globals(&self, options: &Options) -> Result<HashMap<String, String>, Fault> {
        let platform = [
            ("PLATFORM", format!("linux/{ARCHITECTURE}")),
            ("OS", "linux".into()),
            ("ARCH", ARCHITECTURE.into()),
            ("VARIANT", String::new()),
        ];
        let of = |side| platform.clone().map(|(name, value)| (format!("{side}{name}"), value));
        let mut globals: HashMap<String, String> =
            [of("TARGET"), of("BUILD")].into_iter().flatten().collect();
        for instruction in &self.arguments {
            let Kind::Arg(declared) = &instruction.kind else { continue };
            for (name, default) in declared {
                let words =
                    Words { escape: self.escape, variables: Some(&|name| globals.get(name).cloned()) };
                let default = default.as_ref().map(|text| words.expand(text)).transpose();
                let default = default.map_err(|message| Fault::at(instruction.line.number, message))?;
                globals.extend(
                    options.arguments.get(name).cloned().or(default).map(|value| (name.clone(), value)),
                );
            }
        }
        Ok(globals)
    }

    /// Resolves a name to a stage or an image. Only the stages below the index `before` count.
    fn origin(&self, name: &str, before: usize) -> Result<Origin, String> {
        match self.stage_named(name).or(name.parse().ok()).filter(|stage| *stage < before) {
            Some(stage) => Ok(Origin::Stage(stage)),
            None if name == "scratch" => Ok(Origin::Scratch),
            None => ImageName::parse(name).map(Origin::Image).map_err(|error| error.to_string()),
        }
    }

    fn base_of(&self, stage: usize, globals: &HashMap<String, String>) -> Result<Origin, String> {
        let from = &self.stages[stage][0];
        let words = Words { escape: self.escape, variables: Some(&|name| globals.get(name).cloned()) };
        if let Some(platform) = from.flag("platform", words)? {
            check_platform(&platform)?;
        }
        let Kind::From { image, .. } = &from.kind else { return Ok(Origin::Scratch) };
        self.origin(&words.expand(image)?, stage)
    }

    /// Lists the images that a build starts from or copies from, as far as that is known beforehand.
    pub fn plan(&self, options: &Options) -> Result<Vec<ImageName>, Fault> {
        let globals = self.globals(options)?;
        let mut stages = IndexSet::from([self.target(options)?]);
        let mut images = Vec::new();
        let words = Words { escape: self.escape, variables: Some(&|name| globals.get(name).cloned()) };
        let mut next = 0;
        // The set grows during the loop, as each stage names the others that it needs.
        while let Some(&stage) = stages.get_index(next) {
            let fault = |instruction: &Instruction, message| Fault::at(instruction.line.number, message);
            let mut origins = vec![
                self.base_of(stage, &globals).map_err(|message| fault(&self.stages[stage][0], message))?,
            ];
            for instruction in &self.stages[stage] {
                // The stage's own variables are not known yet.
                let mounts = instruction.all("mount", words).unwrap_or_default();
                let of_mounts = mounts
                    .iter()
                    .flat_map(|mount| mount.split(','))
                    .filter_map(|field| field.strip_prefix("from="));
                let names = of_mounts.map(String::from).chain(instruction.flag("from", words).ok().flatten());
                origins.extend(names.filter_map(|name| self.origin(&name, self.stages.len()).ok()));
            }
            for origin in origins {
                match origin {
                    Origin::Stage(other) => _ = stages.insert(other),
                    Origin::Image(name) if !images.contains(&name) => images.push(name),
                    _ => {}
                }
            }
            next += 1;
        }
        Ok(images)
    }
}

/// Fails unless `platform` is this machine's.
pub fn check_platform(platform: &str) -> Result<(), String> {
    let names = ["linux", "local", ARCHITECTURE, std::env::consts::ARCH, "v1", "v8", ""];
    let fits = platform.trim().to_lowercase().split('/').all(|part| names.contains(&part));
    if !fits {
        return Err(format!("only linux/{ARCHITECTURE} runs on this machine, not {platform}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn plan(text: &str) -> Result<String, Fault> {
        let options = Options { arguments: [("V".into(), "2".into())].into(), ..Options::default() };
        Ok(Dockerfile::parse(text)?
            .plan(&options)?
            .iter()
            .map(ImageName::to_string)
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn a_plan_has_the_images_that_the_target_needs() {
        let text = "# escape=`\nARG V=1 W=x$V\nFROM unused\nfrom first:${W} `\n  # a comment\n\n  as One\n\
                    RUN --mount=from=tools,target=/t cat <<A <<-'B' > out\nFROM no\nA\n\tB\nFROM scratch\nCOPY --from=one a b\n";
        assert_eq!(plan(text).unwrap(), "first:x2 tools:latest");
        assert_eq!(
            plan(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(),
            "first:x2 tools:latest"
        );
    }

    #[test]
    fn faults_name_their_line() {
        for (text, line, message) in [
            ("FROM a\n\nRUNN x", 3, "there is no instruction `RUNN`"),
            ("FROM a\rRUN x\r", 1, "lines must end with LF or CRLF, not with CR"),
            ("RUN x", 1, "only ARG may stand before the first FROM"),
            ("FROM a\nCOPY --form=b c d", 2, "COPY has no option `--form`"),
            ("FROM a\nRUN <<END\nx", 2, "no line ends the here-document `END`"),
            ("FROM a\nENV A=1 B", 2, "expected NAME=VALUE, found `B`"),
            ("FROM a AS b\nFROM a AS B", 2, "there is a stage `b` already"),
            ("FROM a\nWORKDIR ${A", 2, "`${A` goes on in a way that a Dockerfile does not have"),
        ] {
            assert_eq!(plan(text), Err(Fault::at(line, message)));
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 1000, ..Config::default() })]

        #[test]
        fn any_text_gives_a_plan_or_a_fault_within_it(
            lines in prop::collection::vec("(FROM|ARG|ENV|RUN|COPY|HEALTHCHECK|ONBUILD|a)( |--from=|<<|[aV0é$%/{}:'\"\\\\=-]){0,9}", 0..4),
        ) {
            let text = format!("FROM a\n{}", lines.join("\n"));
            prop_assert_eq!(plan(&text), plan(&text.replace('\n', "\r\n")));
            prop_assert!(plan(&text).err().is_none_or(|fault| fault.line <= lines.len() + 1));
        }
    }
}
