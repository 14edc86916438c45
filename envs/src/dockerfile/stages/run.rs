//! `RUN`, with its mounts.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use repro_cache::{Entry, Tree};
use repro_model::{Digest, Image};

use super::{Build, Outcome, Stage};
use crate::dockerfile::ignore::cleaned;
use crate::dockerfile::instruction::{Command, Instruction};
use crate::dockerfile::words::Words;
use crate::dockerfile::{Engine, Failure};
use crate::image::{Lookup, View};

/// The path at which a here-document with its own `#!` line is mounted.
const SCRIPT: &str = "/run/repro/script";

/// A command to run on an image.
pub struct Run<'r> {
    pub image: &'r Image,
    pub view: &'r View,
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Variables that hold secrets. Like the content of a secret file, their values are not part of
    /// [`Run::key`].
    pub secret_env: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

#[derive(Clone)]
pub struct Mount {
    pub target: PathBuf,
    pub what: Mounted,
    pub is_writable: bool,
    /// The uid and gid that own what is mounted.
    pub ids: (u32, u32),
}

#[derive(Clone)]
pub enum Mounted {
    /// A tree whose entry `Mounted::TOP` is the file or the folder. Changes to it are lost.
    Files(Digest),
    /// A folder that outlasts the build, by its id.
    Cache(String),
    Empty,
    Secret(Vec<u8>),
    Script(String),
}

impl Mounted {
    pub const TOP: &str = "mounted";
}

impl Run<'_> {
    /// Returns a digest of everything that the command's result depends on, except the network.
    pub fn key(&self) -> Digest {
        let mount = |Mount { target, what, is_writable, .. }: &Mount| match what {
            Mounted::Files(tree) => format!("{target:?} {is_writable} {tree}"),
            Mounted::Cache(text) | Mounted::Script(text) => format!("{target:?} {is_writable} {text}"),
            Mounted::Empty | Mounted::Secret(_) => format!("{target:?} {is_writable}"),
        };
        let config = &self.image.config;
        let mounts = self.mounts.iter().map(mount).collect::<Vec<_>>();
        let secrets: Vec<&String> = self.secret_env.iter().map(|(name, _)| name).collect();
        let all = (
            &self.image.layers,
            &self.arguments,
            &self.env,
            secrets,
            config.directory(),
            &config.user,
            mounts,
            self.is_offline,
        );
        Digest::of(serde_json::json!(all).to_string())
    }
}

impl<'a, E: Engine<'a>> Build<'_, E> {
    pub fn run(
        &mut self,
        instruction: &Instruction,
        command: &Command,
        stage: &mut Stage,
        words: Words,
    ) -> Outcome<'a, E> {
        if instruction.flag("security", words)?.is_some_and(|level| level != "sandbox") {
            return Err("no command gets more rights than the sandbox has".to_owned().into());
        }
        let config = &stage.image.config;
        let network = instruction.flag("network", words)?;
        let mut run = Run {
            image: &stage.image,
            view: &stage.view,
            arguments: command.arguments(config.shell.as_ref()),
            env: stage.arguments.clone().into_iter().chain(config.variables()).collect(),
            secret_env: Vec::new(),
            mounts: Vec::new(),
            is_offline: network.is_some_and(|network| network == "none"),
        };
        if let Command::Script(script) = command
            && script.starts_with("#!")
        {
            run.arguments = vec![SCRIPT.into()];
            run.mounts.push(Mount {
                target: SCRIPT.into(),
                what: Mounted::Script(script.clone()),
                is_writable: false,
                ids: (0, 0),
            });
        }
        for mount in instruction.all("mount", words)? {
            self.mount(&mount, &mut run)?;
        }
        let layer = self.engine.run(&run).map_err(Failure::Engine)?;
        self.add_layer(stage, layer)
    }

    fn mount(&mut self, text: &str, run: &mut Run) -> Outcome<'a, E> {
        let mut fields = HashMap::new();
        for (name, value) in text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true"))) {
            let name = match name.to_lowercase().as_str() {
                "dst" | "destination" => "target".into(),
                "src" => "source".into(),
                "readwrite" => "rw".into(),
                "readonly" => "ro".into(),
                known @ ("type" | "target" | "source" | "from" | "id" | "env" | "required" | "rw" | "ro"
                | "sharing" | "mode" | "uid" | "gid" | "size") => known.to_owned(),
                _ => return Err(format!("a mount has no option `{name}`").into()),
            };
            fields.insert(name, value);
        }
        let field = |name: &str| fields.get(name).copied();
        let is = |name: &str| fields.get(name) == Some(&"true");
        let mut target = field("target").map(PathBuf::from);
        let (what, is_writable) = match field("type").unwrap_or("bind") {
            "bind" => (Mounted::Files(self.bound(field("from"), field("source").unwrap_or("."))?), is("rw")),
            "cache" if field("from").is_some() => {
                return Err("a cache mount cannot start `from` a stage".to_owned().into());
            }
            "cache" => {
                (Mounted::Cache(field("id").or(field("target")).unwrap_or_default().into()), !is("ro"))
            }
            "tmpfs" => (Mounted::Empty, true),
            kind @ ("secret" | "ssh") => {
                let id = field("id")
                    .or(field("source"))
                    .or(field("target").and_then(|path| path.rsplit('/').next()))
                    .unwrap_or("default");
                let Some(content) = self.options.secrets.get(id).filter(|_| kind == "secret") else {
                    let absent = format!("the {kind} `{id}` is not given");
                    return if is("required") { Err(absent.into()) } else { self.say(&absent) };
                };
                run.secret_env
                    .extend(field("env").map(|name| (name.into(), String::from_utf8_lossy(content).into())));
                if target.is_none() && field("env").is_some() {
                    return Ok(());
                }
                target.get_or_insert(format!("/run/secrets/{id}").into());
                (Mounted::Secret(content.clone()), false)
            }
            other => return Err(format!("there are no mounts of the type `{other}`").into()),
        };
        let target = target.map(|path| cleaned(&Path::new(run.image.config.directory()).join(path)));
        let target = target
            .filter(|path| !path.as_os_str().is_empty())
            .ok_or("a mount needs a `target` other than /".to_owned())?;
        let id = |name| {
            field(name).map_or(Ok(0), |id| id.parse().map_err(|_| format!("`{name}={id}` is no number")))
        };
        let ids = (id("uid")?, id("gid")?);
        run.mounts.push(Mount { target: Path::new("/").join(target), what, is_writable, ids });
        Ok(())
    }

    /// Stores the tree of a bind mount, in which the source is called [`Mounted::TOP`].
    fn bound(&mut self, from: Option<&str>, source: &str) -> Outcome<'a, E, Digest> {
        let view = self.files(from, source)?;
        let real = view.resolve(&cleaned(source.as_ref()))?;
        let top = Path::new(Mounted::TOP);
        let tree = match view.get(&real) {
            _ if view.is_directory(&real) => {
                let folder = Entry::new(top, repro_cache::Node::Directory { mode: 0o755, opaque: false });
                let within =
                    view.within(&real).into_iter().map(|entry| Entry { path: top.join(entry.path), ..entry });
                Tree::new(within.chain([folder]).collect())?
            }
            Some(file) => Tree::new(vec![Entry { path: top.into(), ..file.clone() }])?,
            None => return Err(format!("there is no `{source}` to mount").into()),
        };
        Ok(self.engine.lease().add_tree(&tree)?)
    }
}
