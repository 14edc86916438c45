//! Takes the stages that a build needs through their instructions.

mod copy;
mod run;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use repro_cache::{Meter, Owner, Tree};
use repro_model::{Image, ImageConfig, LayerId, Member};
use tracing::debug_span;

pub use self::run::{Mount, Mounted, Run};
use crate::dockerfile::ignore::cleaned;
use crate::dockerfile::instruction::{Instruction, Kind};
use crate::dockerfile::words::Words;
use crate::dockerfile::{Context, Dockerfile, Engine, Failure, Ignore, Options, Origin, instructions};
use crate::image::{Changes, Lookup, View};

pub(super) type Outcome<'a, E, T = ()> = Result<T, Failure<<E as Engine<'a>>::Error>>;

#[derive(Clone, Default)]
pub(super) struct Stage {
    pub image: Image,
    pub view: View,
    pub arguments: BTreeMap<String, String>,
    /// Whether this stage has set `CMD`. `ENTRYPOINT` clears only an inherited command.
    has_command: bool,
}

impl Stage {
    pub fn variable(&self, name: &str) -> Option<String> {
        let own = self.image.config.variables().filter(|(known, _)| known == name).last();
        own.map(|(_, value)| value).or_else(|| self.arguments.get(name).cloned())
    }
}

pub(super) struct Build<'b, E> {
    pub file: &'b Dockerfile,
    pub options: &'b Options,
    pub context: &'b Context,
    pub ignore: &'b Ignore,
    pub engine: &'b mut E,
    pub meter: &'b dyn Meter,
    globals: HashMap<String, String>,
    /// The stages that have been started, by index. One that is still being built has `None`, which reveals a
    /// cycle.
    stages: HashMap<usize, Option<Stage>>,
    line: usize,
}

impl Dockerfile {
    /// Builds the target stage. A failure comes with the number of its line.
    pub fn build<'a, E: Engine<'a>>(
        &self,
        options: &Options,
        context: (&Context, &Ignore),
        engine: &mut E,
        meter: &dyn Meter,
    ) -> Result<Image, (usize, Failure<E::Error>)> {
        let start = self.plan(options).and_then(|_| Ok((self.globals(options)?, self.target(options)?)));
        let (globals, target) = start.map_err(|fault| (fault.line, Failure::Said(fault.message)))?;
        let (context, ignore) = context;
        let mut build = Build {
            file: self,
            options,
            context,
            ignore,
            engine,
            meter,
            globals,
            stages: HashMap::new(),
            line: 0,
        };
        let mut image = build.stage(target).map_err(|failure| (build.line, failure))?.image;
        for (name, value) in &options.labels {
            image.config.labels.get_or_insert_default().insert(name.clone(), value.clone());
        }
        Ok(image)
    }
}

impl<'a, E: Engine<'a>> Build<'_, E> {
    pub fn say(&mut self, line: &str) -> Outcome<'a, E> {
        self.engine.say(line).map_err(Failure::Engine)
    }

    /// Returns the files of the stage or image that a `--from` names, and builds that stage if necessary.
    pub fn files_of(&mut self, name: &str) -> Outcome<'a, E, View> {
        let line = self.line;
        let stage = self.start(self.file.origin(name, self.file.stages.len())?)?;
        self.line = line;
        Ok(stage.view)
    }

    fn start(&mut self, origin: Origin) -> Outcome<'a, E, Stage> {
        match origin {
            Origin::Scratch => Ok(Stage::default()),
            Origin::Stage(index) => self.stage(index),
            Origin::Image(name) => {
                let image = self.engine.image(&name).map_err(Failure::Engine)?;
                Ok(Stage {
                    view: View::of(self.engine.lease().store(), &image.layers)?,
                    image,
                    ..Stage::default()
                })
            }
        }
    }

    fn stage(&mut self, index: usize) -> Outcome<'a, E, Stage> {
        if let Some(known) = self.stages.get(&index) {
            return Ok(known.clone().ok_or("the stages need each other".to_owned())?);
        }
        self.stages.insert(index, None);
        let own = &self.file.stages[index];
        let escape = self.file.escape;
        self.line = own[0].line.number;
        let mut stage = self.start(self.file.base_of(index, &self.globals)?)?;
        self.line = own[0].line.number;
        stage.has_command = false;
        stage.image.digest = None;
        if stage.variable("PATH").is_none() {
            stage.image.config.set_variable("PATH", ImageConfig::PATH);
        }
        let triggers = stage.image.config.on_build.take().unwrap_or_default().join("\n");
        let (triggers, _) = instructions(&triggers)
            .map_err(|fault| format!("an ONBUILD of the image is invalid: {}", fault.message))?;
        let all: Vec<_> = own[..1].iter().chain(&triggers).chain(&own[1..]).collect();
        for (position, instruction) in all.iter().enumerate() {
            let is_trigger = (1..=triggers.len()).contains(&position);
            self.line = if is_trigger { &own[0] } else { *instruction }.line.number;
            let _span =
                debug_span!("instruction", line = self.line, keyword = instruction.line.keyword).entered();
            let prefix = if self.file.stages.len() > 1 { format!("stage {index}, ") } else { String::new() };
            self.say(&format!(
                "[{prefix}{}/{}] {:.200}",
                position + 1,
                all.len(),
                instruction.line.to_string()
            ))?;
            // An instruction's words see the variables as they were before it, as in `ENV A=1 B=$A`.
            let before = stage.clone();
            let words = Words {
                escape: if is_trigger { '\\' } else { escape },
                variables: Some(&|name| before.variable(name)),
            };
            self.execute(instruction, &mut stage, words)?;
        }
        self.stages.insert(index, Some(stage.clone()));
        Ok(stage)
    }

    fn execute(&mut self, instruction: &Instruction, stage: &mut Stage, words: Words) -> Outcome<'a, E> {
        let config = &mut stage.image.config;
        let each = |all: &[String]| all.iter().map(|word| words.expand(word)).collect::<Result<Vec<_>, _>>();
        match &instruction.kind {
            Kind::From { .. } => {}
            Kind::Arg(declared) => {
                for (name, default) in declared {
                    let default = default.as_ref().map(|text| {
                        Words { variables: Some(&|name| stage.variable(name)), ..words }.expand(text)
                    });
                    let value = self.options.arguments.get(name).cloned().or(default.transpose()?);
                    stage
                        .arguments
                        .extend(value.or(self.globals.get(name).cloned()).map(|value| (name.clone(), value)));
                }
            }
            Kind::Env(pairs) => {
                for (name, value) in pairs {
                    config.set_variable(&words.expand(name)?, &words.expand(value)?);
                }
            }
            Kind::Label(pairs) => {
                for (name, value) in pairs {
                    config.labels.get_or_insert_default().insert(words.expand(name)?, words.expand(value)?);
                }
            }
            Kind::Cmd(command) => {
                config.cmd = Some(command.arguments(config.shell.as_ref()));
                stage.has_command = true;
            }
            Kind::Entrypoint(command) => {
                config.entrypoint = Some(command.arguments(config.shell.as_ref()));
                if !stage.has_command {
                    config.cmd = None;
                }
            }
            Kind::Shell(shell) => config.shell = Some(shell.clone()),
            Kind::User(user) => config.user = Some(words.expand(user)?),
            Kind::StopSignal(signal) => config.stop_signal = Some(words.expand(signal)?),
            Kind::Expose(all) => {
                let ports =
                    each(all)?.join(" ").split_whitespace().map(ports).collect::<Result<Vec<_>, _>>()?;
                config
                    .exposed_ports
                    .get_or_insert_default()
                    .extend(ports.concat().into_iter().map(|port| (port, Member {})));
            }
            Kind::Volume(all) => config
                .volumes
                .get_or_insert_default()
                .extend(each(all)?.into_iter().map(|path| (path, Member {}))),
            Kind::Healthcheck(check) => config.healthcheck = Some(check.clone()),
            Kind::Maintainer(author) => stage.image.author = Some(author.clone()),
            Kind::OnBuild(trigger) => config.on_build.get_or_insert_default().push(trigger.clone()),
            Kind::Workdir(path) => {
                let path = cleaned(&Path::new(config.directory()).join(words.expand(path)?));
                config.working_dir = Some(format!("/{}", path.display()));
                if !stage.view.is_directory(&stage.view.resolve(&path)?) {
                    let mut changes = Changes::on(&stage.view);
                    let user = config.user.as_deref().unwrap_or_default();
                    changes.owner_of_new_folders =
                        Owner::of(stage.view.user(self.engine.lease().store(), user)?.ids);
                    changes.make_folder(&path)?;
                    let layer = self.engine.lease().add_tree(&changes.finish()?)?;
                    self.add_layer(stage, LayerId(layer))?;
                }
            }
            Kind::Copy(paths) => self.copy(instruction, paths, stage, words)?,
            Kind::Run(command) => self.run(instruction, command, stage, words)?,
        }
        Ok(())
    }

    pub fn add_layer(&self, stage: &mut Stage, layer: LayerId) -> Outcome<'a, E> {
        let tree = self.engine.lease().store().read_tree(layer.0)?;
        if tree != Tree::default() {
            stage.view.push(tree);
            stage.image.layers.push(layer);
        }
        Ok(())
    }
}

/// Reads `PORT[-PORT][/PROTOCOL]`.
fn ports(text: &str) -> Result<Vec<String>, String> {
    let (range, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let range = range.rsplit(':').next().unwrap_or(range);
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let number = |port: &str| port.parse::<u16>().map_err(|_| format!("`{text}` is no port"));
    Ok((number(first)?..=number(last)?).map(|port| format!("{port}/{}", protocol.to_lowercase())).collect())
}
