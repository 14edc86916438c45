//! Steps whose results are stored, and taken instead of running them again.
//!
//! A step is stored if it only installs packages, or if `repro.toml` names it. `key` has what its result is known to depend
//! on beforehand, `observed` adds the files that it opened, and `effect` takes down what it did. A later run finds a result
//! by the first part, and checks the files that it lists. Results get their names when the job ends, since only then is
//! every secret known.

mod effect;
mod key;
mod observed;
mod survey;

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use jiff::Timestamp;
use repro_cache::{Content, Lease, Mtime, Screen};
use repro_model::{Digest, Exchange, Facts, StoredStep};
use repro_recorder::{Live, Recorder, tree_of_bodies};
use repro_sandbox::Command;

use self::key::{Ground, Key};
use super::effects::Effects;
use super::image_engine::is_recorders;
use super::step::Due;
use super::{Job, StepError, StepResult};
use crate::{Result, installs};

/// Each stored step adds two folders to the overlay, which takes about 80.
const MAX_STACK: usize = 64;

/// How apt, pip, uv and conda begin a line about a failure that a script may have gone on after.
const COMPLAINTS: [&str; 7] = [
    "\nE: ",
    "\nW: Failed",
    "\nERROR: ",
    "\nerror: ",
    "\nCondaError",
    "NotFoundError",
    ": command not found",
];

#[derive(Default)]
pub struct Stored {
    /// When the last checkout ended.
    pub checked_out: Option<Mtime>,
    pub step_began: Option<SystemTime>,
    /// The name and the layer of each result so far, and the folders of those that this job made.
    below: Vec<(String, Digest)>,
    uppers: Vec<PathBuf>,
    pub unnamed: Vec<Unnamed>,
}

/// What a result is called for those who read one ref's caches.
#[derive(Clone)]
struct Names {
    /// After all of its key. This keeps the results for earlier contents of its files, as for another branch.
    whole: String,
    /// After what is known of its key before it runs. A server's clients find it by this one.
    known: String,
    /// After its step, so that a miss can be explained.
    latest: String,
}

impl Names {
    fn set(&self, lease: &Lease, content: Content) -> Result<()> {
        Ok([&self.whole, &self.known, &self.latest]
            .into_iter()
            .try_for_each(|name| lease.set_name(name, content))?)
    }
}

/// A result that waits for the end of the job.
pub struct Unnamed {
    step: StoredStep,
    names: Names,
    /// Its positions in the recording.
    exchanges: Range<usize>,
    /// How much the masker knew when its files were screened.
    screened: usize,
    is_private: bool,
}

impl Unnamed {
    /// `recording` is the job's, whose bodies the lease holds.
    pub fn publish(
        self,
        lease: &Lease,
        recording: &[Exchange],
        (screen, known): (&Screen, usize),
    ) -> Result<()> {
        let Self { mut step, names, exchanges, screened, is_private } = self;
        step.exchanges = recording.get(exchanges).unwrap_or_default().to_vec();
        step.bodies = Some(
            lease.add_tree(&tree_of_bodies(step.exchanges.iter().filter_map(|exchange| exchange.body))?)?,
        );
        let text = serde_json::json!(step).to_string();
        let trees = step.trees().filter(|_| screened != known);
        if screen.finds(&text)
            || trees
                .map(|tree| lease.store().first_secret_in(tree, screen))
                .any(|found| !matches!(found, Ok(None)))
        {
            return Ok(());
        }
        let batch = lease.batch()?;
        let content = Content::Object(batch.add(text.as_bytes())?.0);
        batch.commit(content)?;
        names.set(lease, content)?;
        hold(lease, &step, Some((names.known.as_str(), content)).filter(|_| !is_private)).map(drop)
    }
}

/// Says whether the store or its server has all of its trees, and keeps them beyond the run. With `shared`, a push of the
/// run takes the result along under that name.
fn hold(lease: &Lease, step: &StoredStep, shared: Option<(&str, Content)>) -> Result<bool> {
    let trees: Vec<Content> = step.trees().map(Content::Tree).collect();
    if !lease.obtain(&trees, &())? {
        return Ok(false);
    }
    for tree in trees {
        let name = format!("layer/of-step/{}", tree.digest().hex());
        lease.find(&name)?.is_none().then(|| lease.set_name(&name, tree)).transpose()?;
        shared.inspect(|_| lease.offer(&name, tree));
    }
    shared.inspect(|(name, content)| lease.offer(shared_name(name), *content));
    Ok(true)
}

/// A name without its project and its ref, which the server keeps apart by itself.
fn shared_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

fn changes(before: &Facts, now: &Facts) -> Vec<String> {
    let names = now.keys().chain(before.keys().filter(|name| !now.contains_key(*name)));
    names.filter(|name| before.get(*name) != now.get(*name)).cloned().collect()
}

impl<'a> Job<'a> {
    pub(super) fn run_or_reuse(
        &mut self,
        due: Due<'_, 'a>,
        command: Command,
        script: &str,
        effects: &mut Effects,
    ) -> StepResult {
        let recorded = self
            .request
            .repeat
            .filter(|repeat| repeat.is_replay())
            .and_then(|repeat| repeat.of.inputs.reused.get(&effects.tag()));
        if let Some(stored) = recorded {
            return self.reuse(due, stored.clone(), effects);
        }
        let Some((recorder, ground)) =
            self.recorder.and_then(|recorder| Some((recorder, self.ground(due, &command, script)?)))
        else {
            return self.launch(due, &command.into(), effects);
        };
        let key = match self.obstacle(&command, script).map_or_else(
            || self.key_of(ground, &command, script, due.env).map_err(|cause| cause.to_string()),
            Err,
        ) {
            Ok(key) => key,
            Err(cause) => {
                self.log.line(effects.step, &format!("This step is not stored, because {cause}"))?;
                return self.launch(due, &command.into(), effects);
            }
        };
        let is_declared = matches!(ground, Ground::Declared(_));
        for pattern in &key.unmatched {
            self.log.line(effects.step, &format!("note: `{pattern}` in its `inputs` matches no file"))?;
        }
        match self.look_up(due, &key)? {
            Ok(stored) => self.reuse(due, stored, effects),
            Err(why) => {
                why.map(|why| self.log.line(effects.step, &format!("This step runs again, because {why}")))
                    .transpose()?;
                self.run_and_store(due, command, (key, is_declared), recorder, effects)
            }
        }
    }

    fn ground(&self, due: Due, command: &Command, script: &str) -> Option<Ground<'a>> {
        let (request, mode) = (self.request, self.request.cache_mode());
        if request.repeat.is_some()
            || request.runner.options.no_step_cache
            || due.step.background
            || mode.as_deref() == Some("none")
        {
            return None;
        }
        if let Some(declared) =
            request.runner.plan.config.step(due.step).filter(|_| self.state.scopes.is_empty())
        {
            return Some(Ground::Declared(&declared.inputs));
        }
        let (shell, options) = command.arguments.split_first()?;
        let is_option = |word: &String| {
            word.starts_with('-') && !word.contains(['c', 'i'])
                || ["pipefail", "--noprofile", "--norc", "--login"].contains(&&**word)
        };
        let is_plain = ["bash", "sh"].contains(&shell.rsplit('/').next()?)
            && options.split_last()?.1.iter().all(is_option);
        let files = self.machine.sandbox.files();
        (is_plain && installs::only_installs(script, &command.env, command.directory.as_ref(), files))
            .then_some(Ground::Installs)
    }

    /// Whether more than files would have to be kept.
    fn is_restless(&self) -> bool {
        let Self { machine, background, .. } = self;
        let has_shared_memory =
            machine.sandbox.files().list("/dev/shm".as_ref()).map_or(true, |all| !all.is_empty());
        !background.is_empty() || has_shared_memory || machine.sandbox.is_busy().unwrap_or(true)
    }

    fn obstacle(&self, command: &Command, script: &str) -> Option<String> {
        let screen = self.log.masker.screen();
        match command.env.iter().find(|(_, value)| screen.finds(value)) {
            Some((name, _)) => Some(format!("its variable {name} holds a secret")),
            None if screen.finds(script) => Some("its script holds a secret".into()),
            None if self.is_restless() => Some("a background process is running".into()),
            None if self.request.container.as_ref().is_some_and(|own| !own.volumes.is_empty()) => {
                Some("the container has volumes".into())
            }
            None => (self.machine.stack().len() > MAX_STACK)
                .then(|| format!("the root filesystem has more than {MAX_STACK} parts")),
        }
    }

    fn names(&self, due: Due, key: &Key, whole: &Facts, scope: &str) -> Names {
        let name = |own: String| {
            let owner = Digest::of(format!("{} {scope}", self.record.project));
            format!(
                "layer/step/{:.16}/{}",
                owner.hex(),
                Digest::of(format!("{} {own}", StoredStep::FORMAT)).hex()
            )
        };
        let step = (
            &self.record.cell,
            self.record.steps.len(),
            &due.step.id,
            self.state.scopes.last().map(|_| due.step.span.start),
        );
        Names {
            whole: name(format!("whole {whole:?}")),
            known: name(format!("known {:?}", key.facts)),
            latest: name(format!("latest {step:?}")),
        }
    }

    /// Otherwise, why the step's latest result does not serve, if it has one.
    fn look_up(&self, due: Due, key: &Key) -> StepResult<Result<StoredStep, Option<String>>> {
        if self.request.cache_mode().as_deref() == Some("write-only") {
            return Ok(Err(None));
        }
        let lease = self.lease;
        let scopes = self.request.cache_scopes();
        let in_scopes = |whole: &Facts| -> Vec<Names> {
            scopes.iter().map(|scope| self.names(due, key, whole, scope)).collect()
        };
        let names = in_scopes(&Facts::new());
        let local = names.iter().flat_map(|names| [&names.known, &names.latest]).map(|name| lease.find(name));
        let shared = std::iter::once_with(|| lease.find_shared(shared_name(&names[0].known), Timestamp::MIN));
        let mut tried = HashSet::new();
        let mut why = None;
        for named in local.chain(shared) {
            let mut pending = Vec::from_iter(named?);
            while let Some(content) = pending.pop().map(|named| named.content) {
                if !tried.insert(content) {
                    continue;
                }
                let text = lease.store().read_object(content.digest()).unwrap_or_default();
                let Ok(stored) = serde_json::from_slice::<StoredStep>(&text) else { continue };
                let Ok(whole) = self.whole_key(key, &stored.opened, &stored.variables) else { continue };
                let names = in_scopes(&whole);
                let offer = Some((names[0].known.as_str(), content)).filter(|_| !self.is_private);
                let cause = match self.why_stale(&stored, &whole) {
                    Some(cause) => cause,
                    None if hold(lease, &stored, offer)? => {
                        names[0].set(lease, content)?;
                        return Ok(Ok(stored));
                    }
                    None => "its result has left the store".into(),
                };
                why.get_or_insert(cause);
                // An earlier run may have opened the same files, as they are now.
                for names in names.iter().rev() {
                    pending.extend(lease.find(&names.whole)?);
                }
            }
        }
        Ok(Err(why))
    }

    /// `whole` is the key that the result would have now.
    fn why_stale(&self, stored: &StoredStep, whole: &Facts) -> Option<String> {
        let mut changed = changes(&stored.key, whole);
        if changed.is_empty() {
            let (unpinned, pins) = (stored.met.clone().beyond(&self.pins), &self.pins);
            let moved = stored
                .met
                .downloads
                .iter()
                .filter(|file| !pins.downloads.iter().any(|pin| pin.sha256 == file.sha256));
            let names: BTreeSet<&String> = unpinned.names().chain(moved.map(|file| &file.url)).collect();
            changed.extend(names.iter().map(|name| format!("the pin of {name}")));
        }
        if !changed.is_empty() {
            return Some(format!("{} changed", super::keep::listed(&changed)));
        }
        let is_old = stored.expires.is_some_and(|end| end < Timestamp::now());
        (is_old && !self.request.runner.options.pins.policy.offline)
            .then(|| "the package lists that it fetched are over a day old".into())
    }

    fn reuse(&mut self, due: Due, mut stored: StoredStep, effects: &mut Effects) -> StepResult {
        self.note_earlier_parts();
        self.redo(&stored, due.limits)?;
        self.stored.below.push((due.step.written_name.clone(), stored.root));
        if let Some(recorder) = self.recorder {
            recorder.add_met(std::mem::take(&mut stored.met));
            recorder.add_exchanges(std::mem::take(&mut stored.exchanges));
        }
        (effects.env, effects.path, effects.outputs) =
            (stored.env.clone(), stored.path.clone(), stored.outputs.clone());
        (effects.annotations, effects.summary) = (stored.annotations.clone(), stored.summary.clone());
        (effects.exit_code, effects.saved_ms) = (Some(0), Some(stored.duration_ms));
        self.log.line(
            effects.step,
            &format!(
                "Cached: its stored result is taken, which saves {:.1} s",
                stored.duration_ms as f64 / 1000.0
            ),
        )?;
        self.inputs.reused.insert(
            effects.tag(),
            StoredStep {
                key: Facts::new(),
                opened: Vec::new(),
                variables: Vec::new(),
                bodies: None,
                ..stored
            },
        );
        Ok(())
    }

    /// What earlier steps of a composite action installed is about to lie below.
    fn note_earlier_parts(&self) {
        self.stored
            .step_began
            .filter(|_| !self.state.scopes.is_empty())
            .into_iter()
            .for_each(|since| self.note_installed(since));
    }

    fn run_and_store(
        &mut self,
        due: Due<'_, 'a>,
        command: Command,
        (key, is_declared): (Key, bool),
        recorder: &Recorder,
        effects: &mut Effects,
    ) -> StepResult {
        self.note_earlier_parts();
        let Ok(before) = self.mark() else { return self.launch(due, &command.into(), effects) };
        let standing = |job: &Self| (job.log.masker.size(), job.log.matchers.count(), job.guests.served);
        let (stood, first, earlier) = (standing(self), recorder.answered(), recorder.take_met());
        recorder.take_live(&earlier);
        let (clock, since) = (Instant::now(), SystemTime::now());
        self.log.forget_tail();
        let ended = self.launch(due, &command.into(), effects).inspect(|()| self.note_installed(since));
        let (duration_ms, met) =
            (clock.elapsed().as_millis() as u64, recorder.met(&self.log.masker.screen()));
        recorder.add_met(earlier);
        ended?;
        if self.request.cache_mode().as_deref() == Some("read") {
            return Ok(());
        }

        let said = format!("\n{}", self.log.tail().replace("ERROR: pip's dependency resolver", ""));
        // Installers ask for optional files, such as a channel's notices.
        let live = recorder.take_live(&met).into_iter().find(|live| is_declared || !live.is_absent);
        let taken = match () {
            () if self.is_restless() => Err(StepError::failed("it left a process running")),
            () if standing(self) != stood => {
                Err(StepError::failed("it masked a value, added a matcher or used Docker"))
            }
            () if recorder.had_trouble_since(first) => Err(StepError::failed("one of its requests failed")),
            () if let Some(Live { url, .. }) = live => {
                // A query may hold a token.
                let address = url.split('?').next().unwrap_or_default();
                Err(StepError::failed(format!("no pin holds what {address} answered")))
            }
            () if !is_declared && COMPLAINTS.iter().any(|start| said.contains(start)) => {
                Err(StepError::failed("it printed an error"))
            }
            () => {
                self.take_down(before, (&key, self.watcher.watch().opened_by_script()), effects, due.limits)
            }
        };
        match taken {
            Ok(step) => {
                self.stored.below.push((due.step.written_name.clone(), step.root));
                self.stored.uppers.push(self.machine.upper().into());
                let step = StoredStep { met, duration_ms, is_renewed: is_declared, ..step };
                let names = self.names(due, &key, &step.key, &self.request.cache_scopes()[0]);
                let exchanges = first..recorder.answered();
                self.stored.unnamed.push(Unnamed {
                    step,
                    names,
                    exchanges,
                    screened: stood.0,
                    is_private: self.is_private,
                });
                self.restart(None)
            }
            Err(StepError::Stopped(_)) => Ok(()),
            Err(cause) => Ok(self
                .log
                .line(effects.step, &format!("This step is not stored, because {}", cause.into_error()))?),
        }
    }
}
