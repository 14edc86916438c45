//! Carries out for a Dockerfile what runs a command or reaches the network, and remembers the results.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use jiff::Timestamp;
use repro_cache::{Choice, Content, Entry, Lease, Stamps, Tree, remove_all};
use repro_envs::dockerfile::{Engine, Mount, Mounted, Remote, Run};
use repro_envs::image::{Changes, ImageName};
use repro_model::{Digest, Image, LayerId, StepPins};
use repro_sandbox::{Bind, Exit};

use super::effects::Effects;
use super::guest::{Guest, Visit};
use super::keep::Folder;
use super::limits::Limits;
use super::process::Launch;
use super::{Job, StepError, StepResult};
use crate::caching::existing_place;
use crate::github::TEMP;

/// These run in the job's own sandbox, with the folder, the address, and for git the ref and whether `.git` stays.
const DOWNLOAD: &str = r#"mkdir -p "$1"; curl -fsSL --retry 2 -o "$1/file" -- "$2""#;
const CLONE: &str = r#"git init -q "$1"; cd "$1"; git remote add origin -- "$2"
git fetch -q --depth 1 origin -- "${3:-HEAD}"; git checkout -q FETCH_HEAD; git submodule -q update --init --recursive
[ "$4" = true ] || find . -name .git -prune -exec rm -rf {} +"#;

pub struct Builder<'j, 'a> {
    pub job: &'j mut Job<'a>,
    pub limits: Limits<'a>,
    /// The position of the step whose log it writes.
    pub step: usize,
    pub ignores_cache: bool,
}

impl<'a> Engine<'a> for Builder<'_, 'a> {
    type Error = StepError;

    fn lease(&self) -> &'a Lease<'a> {
        self.job.lease
    }

    fn say(&mut self, line: &str) -> StepResult {
        self.limits.stop().map_or(Ok(()), |stop| Err(StepError::Stopped(Some(stop))))?;
        Ok(self.job.log.line(self.step, line)?)
    }

    fn image(&mut self, name: &ImageName) -> StepResult<Image> {
        Ok(self.job.find_image(name, self.step)?)
    }

    fn run(&mut self, run: &Run) -> StepResult<LayerId> {
        let (options, recorder) = (self.job.request.runner.options, self.job.recorder);
        let circumstances = (&self.job.record.project, recorder.is_some(), options.pins.as_of());
        let indexes = options.sources.indexes.identity().unwrap_or_default();
        let key = Digest::of(format!("{} {circumstances:?}{indexes}", run.key())).hex();
        let (name, pins_name) = (format!("layer/run/{key}"), format!("layer/run-met/{key}"));
        // A replay's layers have other times than its run's, so the record goes by the words alone.
        let words = Digest::of(self.job.log.masker.mask(&run.arguments.join("\0"))).hex();
        if let Some(layer) = self.reuse(&words, |builder| builder.stored(&name, &pins_name))? {
            return self.say("cached").map(|()| LayerId(layer));
        }

        let earlier = recorder.map(|recorder| recorder.take_met());
        let ran = self.run_anew(run);
        let screen = self.job.log.masker.screen();
        let met = recorder.map(|recorder| recorder.met(&screen)).unwrap_or_default();
        recorder.zip(earlier).into_iter().for_each(|(recorder, earlier)| recorder.add_met(earlier));
        let layer = ran?;
        if self.may_keep(layer)? {
            let batch = self.lease().batch()?;
            let pins = Content::Object(batch.add(serde_json::json!((layer, met)).to_string().as_bytes())?.0);
            batch.commit(pins)?;
            self.lease().set_name(&pins_name, pins)?;
            self.lease().set_name(&name, Content::Tree(layer))?;
        }
        Ok(LayerId(layer))
    }

    fn fetch(&mut self, remote: Remote) -> StepResult<Tree> {
        let folder = format!("{TEMP}/_fetched/{}", self.job.parts);
        let words = match remote {
            Remote::File(url) => vec![DOWNLOAD, "add", &folder, url],
            Remote::Git { url, git_ref, keeps_history } => {
                vec![CLONE, "add", &folder, url, git_ref, if keeps_history { "true" } else { "false" }]
            }
        };
        let words = ["sh", "-ec"].into_iter().chain(words).map(String::from).collect();
        let command = self.job.command(words, "/".as_ref(), &Default::default());
        self.execute(&command.into(), "the download")?;
        let mut capture = self.lease().capture(Stamps::default(), &self.limits)?;
        capture.with_mtimes = false;
        if let Some(place) = existing_place(self.job.machine.sandbox.files(), folder.as_ref(), true)? {
            capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
        }
        Ok(self.lease().store().read_tree(capture.finish()?.tree)?)
    }

    fn keep(&mut self, name: &str, layer: Digest) -> StepResult {
        if self.may_keep(layer)? {
            self.lease().set_name(name, Content::Tree(layer))?;
        }
        Ok(())
    }
}

impl Builder<'_, '_> {
    fn is_sealed(&self) -> bool {
        self.job.request.repeat.is_some_and(|repeat| repeat.is_sealed())
    }

    /// Whether later builds may have the layer.
    fn may_keep(&mut self, layer: Digest) -> StepResult<bool> {
        if let Some(path) = self.lease().store().first_secret_in(layer, &self.job.log.masker.screen())? {
            self.job.images.tainted.insert(LayerId(layer));
            return self
                .say(&format!("/{} holds a secret, so this layer is not kept", path.display()))
                .map(|()| false);
        }
        Ok(!self.is_sealed())
    }

    /// What an earlier build left. A replay takes what its run took, and nothing else.
    fn reuse(
        &mut self,
        what: &str,
        find: impl FnOnce(&Self) -> StepResult<Option<Digest>>,
    ) -> StepResult<Option<Digest>> {
        let turn = self.job.images.inputs.reused.get(what).map_or(0, Vec::len);
        let found = match self.job.request.repeat {
            Some(repeat) if repeat.is_replay() => {
                repeat.of.inputs.images.reused.get(what).and_then(|all| *all.get(turn)?)
            }
            _ if self.is_sealed() || self.ignores_cache => None,
            _ => find(self)?,
        };
        self.job.images.inputs.reused.entry(what.into()).or_default().push(found);
        Ok(found)
    }

    /// The stored result of a command, if what it fetched is what the lock would have it fetch.
    fn stored(&self, name: &str, pins_name: &str) -> StepResult<Option<Digest>> {
        let lease = self.lease();
        let Some((layer, pins)) = lease.find(name)?.zip(lease.find(pins_name)?) else { return Ok(None) };
        let noted =
            serde_json::from_slice::<(Digest, StepPins)>(&lease.store().read_object(pins.content.digest())?)
                .ok();
        let holds = |(noted, met): &(Digest, StepPins)| {
            *noted == layer.content.digest() && self.job.accepts_stored_layer(met)
        };
        let Some((layer, met)) = noted.filter(holds) else { return Ok(None) };
        self.job.recorder.into_iter().for_each(|recorder| recorder.add_met(met.clone()));
        Ok(Some(layer))
    }

    /// Returns the guest that it ran in. Workflow commands in its output have no effect.
    fn execute(&mut self, launch: &Launch, what: &str) -> StepResult<Option<Guest>> {
        self.job.parts += 1;
        let mut effects = Effects::new(self.step);
        effects.part = self.job.parts;
        let running = self.job.spawn(launch, self.limits, &effects)?;
        let ended = self.job.wait_for(running, &mut effects)?;
        let guest = launch.guest.map(|guest| self.job.end_guest(guest)).transpose()?.flatten();
        let fault = match ended {
            (Exit::Code(0), None) => return Ok(guest),
            (exit, None) => StepError::failed(format!("{what} failed with exit code {}", exit.code())),
            (_, stop) => StepError::Stopped(stop),
        };
        guest.map(Guest::delete).transpose()?;
        Err(fault)
    }

    fn cache_name(&self, id: &str) -> String {
        format!("layer/mounted/{}", Digest::of(format!("{} {id}", self.job.record.project)).hex())
    }

    /// Returns a new folder, and the file or folder in it to mount.
    fn prepare(&mut self, mount: &Mount) -> StepResult<(PathBuf, PathBuf)> {
        let (lease, now) = (self.lease(), Timestamp::now().into());
        let folder = lease.directory("mount")?;
        let (top, write) = (folder.join(Mounted::TOP), |path: &Path, content: &[u8], mode| {
            fs::write(path, content).and_then(|()| fs::set_permissions(path, PermissionsExt::from_mode(mode)))
        });
        match &mount.what {
            Mounted::Files(tree) => lease.copy_tree(*tree, &folder, now)?,
            Mounted::Secret(content) => write(&top, content, 0o400)?,
            Mounted::Script(text) => write(&top, text.as_bytes(), 0o755)?,
            Mounted::Empty => fs::create_dir(&top)?,
            Mounted::Cache(id) => {
                fs::create_dir(&top)?;
                let (name, what) = (self.cache_name(id), format!("cache {}", Digest::of(id).hex()));
                let tree =
                    self.reuse(&what, |_| Ok(lease.find(&name)?.map(|named| named.content.digest())))?;
                tree.map(|tree| lease.copy_tree(tree, &top, now)).transpose()?;
            }
        }
        Ok((folder, top))
    }

    fn run_anew(&mut self, run: &Run) -> StepResult<Digest> {
        let mounts = run
            .mounts
            .iter()
            .map(|mount| Ok((mount, self.prepare(mount)?)))
            .collect::<StepResult<Vec<_>>>()?;
        let launch = self.job.visit(Visit {
            image: run.image.clone(),
            view: Some(run.view.clone()),
            entrypoint: Some(String::new()),
            arguments: run.arguments.clone(),
            env: run.env.clone().into_iter().chain(run.secret_env.clone()).collect(),
            binds: mounts
                .iter()
                .map(|(mount, (_, top))| Bind::new(top, &mount.target, mount.is_writable))
                .collect(),
            is_offline: run.is_offline,
            ..Visit::default()
        })?;
        let ran = self.execute(&launch, "the command");
        for (mount, (folder, top)) in &mounts {
            if let Mounted::Cache(id) = &mount.what
                && ran.is_ok()
                && !self.is_sealed()
            {
                let tree = self.job.capture(top, &mount.target, Folder::Plain, &self.limits)?;
                self.lease().set_name(&self.cache_name(id), Content::Tree(tree))?;
            }
            remove_all(folder)?;
        }
        let guest = ran?.ok_or(StepError::failed("the container is gone"))?;
        guest.fittings.distrust(&guest.upper)?;
        let (batch, mut changes) = (self.lease().batch()?, Changes::on(run.view));
        let written = Tree::new(batch.absorb(&guest.upper, true)?)?;
        let is_images = |entry: &&Entry| !guest.fittings.owns(&entry.path) && !is_recorders(&entry.path);
        written.entries().iter().filter(is_images).try_for_each(|entry| changes.put(entry.clone()))?;
        let layer = batch.add_tree(&changes.finish()?)?;
        guest.delete()?;
        Ok(batch.commit(Content::Tree(layer)).map(|()| layer)?)
    }
}

/// Whether it is one of apt's files that would lead to the recorder, which no other machine has.
pub fn is_recorders(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.starts_with(repro_envs::APT_LISTS) && name.starts_with(repro_envs::APT_HOST)
        || path.starts_with("etc/apt") && name.starts_with("repro-pins")
        || path.starts_with("var/cache/apt") && name.ends_with("pkgcache.bin")
}
