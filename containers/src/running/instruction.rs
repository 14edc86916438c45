//! Handles a Dockerfile's `RUN`: reuses its stored layer, or runs it in a container and stores the result.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use jiff::Timestamp;
use repro_cache::{Content, Entry, Meter, Screen, Tree, hand_over, remove_all};
use repro_core::{FolderKind, StepError, StepResult, store_folder};
use repro_envs::dockerfile::{Mount, Mounted};
use repro_envs::image::Changes;
use repro_model::{Digest, LayerId, StepPins};
use repro_sandbox::Bind;

use super::owners::Written;
use super::{ContainerId, ContainerSpec, Containers, JobAccess, Launch, PreparedContainer, Settings};
use crate::RunInstruction;

pub enum InstructionStart {
    Cached(LayerId),
    /// The caller must run the command, and then call [`Containers::end_instruction`].
    Started(Launch, Box<RunningInstruction>),
}

pub struct RunningInstruction {
    instruction: RunInstruction,
    container: Option<ContainerId>,
    names: StoredNames,
    /// For each mount, a folder of the lease whose entry [`Mounted::TOP`] is mounted.
    mount_folders: Vec<PathBuf>,
    /// The pins that the job had used before. They are set aside so that the recorder collects only this command's.
    earlier_pins: Option<StepPins>,
}

/// The names in the store of an instruction's layer, and of the pins that its command used.
struct StoredNames {
    layer: String,
    pins: String,
}

impl Containers<'_> {
    /// Reuses an instruction's layer or starts its container. `accepts` says whether a stored layer whose command used
    /// these pins may be reused.
    pub fn start_instruction(
        &mut self,
        instruction: RunInstruction,
        accepts: &dyn Fn(&StepPins) -> bool,
        site: &mut JobAccess,
    ) -> StepResult<InstructionStart> {
        let names = self.names_of(&instruction);
        // File times make layers differ from run to run, so a record identifies an instruction by its command alone.
        let words = Digest::of(site.log.masker.mask(&instruction.arguments.join("\0"))).hex();
        if let Some(layer) = self.reuse(&words, &instruction, |this| this.stored_layer(&names, accepts))? {
            site.print("cached")?;
            return Ok(InstructionStart::Cached(LayerId(layer)));
        }
        let mut mount_folders = Vec::new();
        let mut binds = Vec::new();
        for mount in &instruction.mounts {
            let folder = self.prepare_mount(mount, &instruction)?;
            binds.push(Bind::new(folder.join(Mounted::TOP), &mount.target, mount.is_writable));
            mount_folders.push(folder);
        }
        let spec = ContainerSpec {
            image: instruction.image.clone(),
            view: Some(instruction.view.clone()),
            entrypoint: Some(String::new()),
            arguments: instruction.arguments.clone(),
            env: instruction.env.clone(),
            is_offline: instruction.is_offline,
            binds,
            ..ContainerSpec::default()
        };
        let launch = self.start(spec, Vec::new(), site)?;
        let earlier_pins = self.settings.recorder.map(|recorder| recorder.take_used_pins());
        let running = RunningInstruction {
            instruction,
            container: launch.container,
            names,
            mount_folders,
            earlier_pins,
        };
        Ok(InstructionStart::Started(launch, running.into()))
    }

    /// Makes a layer of what the command changed, if it `ended` well. `left_out` gets the files of cache mounts that
    /// could not be stored.
    pub fn end_instruction(
        &mut self,
        running: RunningInstruction,
        ended: StepResult,
        site: &mut JobAccess,
        meter: &dyn Meter,
        left_out: &mut Vec<String>,
    ) -> StepResult<LayerId> {
        let Settings { lease, recorder, keeps_layers, .. } = self.settings;
        let RunningInstruction { instruction, container, names, mount_folders, earlier_pins } = running;
        let container = match container {
            Some(id) => self.stop(id)?,
            None => None,
        };
        let screen = site.log.masker.screen();
        let mut used_pins = StepPins::default();
        if let Some((recorder, earlier_pins)) = recorder.zip(earlier_pins) {
            used_pins = recorder.met(&screen);
            recorder.add_used_pins(earlier_pins);
        }
        for (mount, folder) in instruction.mounts.iter().zip(&mount_folders) {
            if let Mounted::Cache(id) = &mount.what
                && ended.is_ok()
                && keeps_layers
            {
                let top = folder.join(Mounted::TOP);
                let stored =
                    store_folder(lease, &top, &mount.target, FolderKind::Plain, screen.clone(), meter)?;
                left_out.extend(stored.left_out);
                lease.set_name(&self.name_of_cache(id), Content::Tree(stored.tree))?;
            }
            remove_all(folder)?;
        }
        if let Err(fault) = ended {
            if let Some(container) = container {
                container.delete()?;
            }
            return Err(fault);
        }
        let container = container.ok_or(StepError::failed("the container is gone"))?;

        let _span = tracing::debug_span!("store_instruction_layer").entered();
        container.overlay.remove_added_cas(&container.upper)?;
        let batch = lease.batch()?;
        let mut changes = Changes::on(&instruction.view);
        let owners = Written {
            upper: &container.upper,
            below: &instruction.view,
            ids: self.settings.ids,
            user: container.user,
        };
        let written =
            Tree::new(batch.absorb_exactly(&container.upper, &|path, found| owners.owner_of(path, found))?)?;
        let belongs_to_image =
            |entry: &&Entry| !container.overlay.owns(&entry.path) && !is_recorder_file(&entry.path);
        for entry in written.entries().iter().filter(belongs_to_image) {
            changes.put(owners.complete(entry.clone()))?;
        }
        let layer = batch.add_tree(&changes.finish()?)?;
        container.delete()?;
        batch.commit(Content::Tree(layer))?;

        if self.may_keep(layer, site)? {
            let batch = lease.batch()?;
            let pins =
                Content::Object(batch.add(serde_json::json!((layer, used_pins)).to_string().as_bytes())?.0);
            batch.commit(pins)?;
            lease.set_name(&names.pins, pins)?;
            lease.set_name(&names.layer, Content::Tree(layer))?;
        }
        Ok(LayerId(layer))
    }

    /// Makes a layer of what a container has changed, as `docker commit` does.
    pub fn commit(
        &mut self,
        container: &PreparedContainer,
        site: &mut JobAccess,
        meter: &dyn Meter,
    ) -> StepResult<LayerId> {
        let lease = self.settings.lease;
        let written =
            lease.store().read_tree(self.store_changes(container, Screen::default(), meter)?.tree)?;
        let mut changes = Changes::on(&container.overlay.view);
        for entry in written.entries() {
            if !container.overlay.owns(&entry.path) && !is_recorder_file(&entry.path) {
                changes.put(entry.clone())?;
            }
        }
        let layer = lease.add_tree(&changes.finish()?)?;
        self.may_keep(layer, site)?;
        Ok(LayerId(layer))
    }

    /// Stores a layer under this name, unless it holds a secret.
    pub fn keep_layer(&mut self, name: &str, layer: Digest, site: &mut JobAccess) -> StepResult {
        if self.may_keep(layer, site)? {
            self.settings.lease.set_name(name, Content::Tree(layer))?;
        }
        Ok(())
    }

    /// Whether the layer may be kept for later builds. A layer that holds a secret is marked as tainted.
    pub(super) fn may_keep(&mut self, layer: Digest, site: &mut JobAccess) -> StepResult<bool> {
        if let Some(path) = self.settings.lease.store().first_secret_in(layer, &site.log.masker.screen())? {
            self.images.tainted.insert(LayerId(layer));
            site.print(&format!("/{} holds a secret, so this layer is not kept", path.display()))?;
            return Ok(false);
        }
        Ok(self.settings.keeps_layers)
    }

    fn names_of(&self, instruction: &RunInstruction) -> StoredNames {
        let Settings { host, recorder, project, ids, .. } = self.settings;
        let circumstances = (project, recorder.is_some(), host.pins.as_of(), ids.is_some());
        let indexes = host.sources.indexes.identity().unwrap_or_default();
        let key = Digest::of(format!("{} {circumstances:?}{indexes}", instruction.key)).hex();
        StoredNames { layer: format!("layer/run/{key}"), pins: format!("layer/run-met/{key}") }
    }

    fn name_of_cache(&self, id: &str) -> String {
        format!("layer/mounted/{}", Digest::of(format!("{} {id}", self.settings.project)).hex())
    }

    /// Looks for a tree that an earlier build left for `what`, and records whether there was one.
    fn reuse(
        &mut self,
        what: &str,
        instruction: &RunInstruction,
        find: impl FnOnce(&Self) -> StepResult<Option<Digest>>,
    ) -> StepResult<Option<Digest>> {
        let index = self.images.consumed.reused.get(what).map_or(0, Vec::len);
        let found = match self.settings.provider.given_layer(what, index) {
            None if !instruction.ignores_cache => find(self)?,
            given => given,
        };
        self.images.consumed.reused.entry(what.into()).or_default().push(found);
        Ok(found)
    }

    /// Returns a command's stored layer, if what the command fetched then is what the lock would have it fetch now.
    fn stored_layer(
        &self,
        names: &StoredNames,
        accepts: &dyn Fn(&StepPins) -> bool,
    ) -> StepResult<Option<Digest>> {
        let Settings { lease, recorder, provider, .. } = self.settings;
        let Some((layer, pins)) = provider.find_stored(&names.layer)?.zip(provider.find_stored(&names.pins)?)
        else {
            return Ok(None);
        };
        let noted = serde_json::from_slice::<(Digest, StepPins)>(&lease.store().read_object(pins)?).ok();
        // The two names are set one after the other, so they may be of two different builds.
        let Some((_, used_pins)) = noted.filter(|(noted_layer, pins)| *noted_layer == layer && accepts(pins))
        else {
            return Ok(None);
        };
        if let Some(recorder) = recorder {
            recorder.add_used_pins(used_pins);
        }
        Ok(Some(layer))
    }

    /// Returns a new folder whose entry [`Mounted::TOP`] is to be mounted.
    fn prepare_mount(&mut self, mount: &Mount, instruction: &RunInstruction) -> StepResult<PathBuf> {
        let Settings { lease, provider, .. } = self.settings;
        let now = Timestamp::now().into();
        let folder = lease.directory("mount")?;
        let top = folder.join(Mounted::TOP);
        let write = |content: &[u8], mode| {
            fs::write(&top, content)?;
            fs::set_permissions(&top, PermissionsExt::from_mode(mode))
        };
        match &mount.what {
            Mounted::Files(tree) => lease.copy_tree(*tree, &folder, now)?,
            Mounted::Secret(content) => write(content, 0o400)?,
            Mounted::Script(text) => write(text.as_bytes(), 0o755)?,
            Mounted::Empty => {
                fs::create_dir(&top)?;
                fs::set_permissions(&top, PermissionsExt::from_mode(0o1777))?;
            }
            Mounted::Cache(id) => {
                fs::create_dir(&top)?;
                let name = self.name_of_cache(id);
                let what = format!("cache {}", Digest::of(id).hex());
                if let Some(tree) = self.reuse(&what, instruction, |_| Ok(provider.find_stored(&name)?))? {
                    lease.copy_tree(tree, &top, now)?;
                }
            }
        }
        if let Some(ids) = self.settings.ids {
            hand_over(&top, ids.to_host(mount.ids))?;
        }
        Ok(folder)
    }
}

/// Whether the path is one of the apt files that point at the recorder, and so would be useless on another machine.
pub fn is_recorder_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.starts_with(repro_envs::APT_LISTS)
        && [repro_envs::APT_HOST, repro_envs::LOCAL_LISTS].iter().any(|start| name.starts_with(start))
        || path.starts_with("etc/apt") && name.starts_with("repro-pins")
        || path.starts_with("var/cache/apt") && name.ends_with("pkgcache.bin")
}
