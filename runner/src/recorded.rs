//! Runs that have been: replaying, resuming, entering and comparing them, from their records alone.

use std::sync::Arc;

use repro_cache::{Lease, Screen, Store};
use repro_envs::Base;
use repro_model::{
    Difference, Digest, Outcome, Repeats, Resumed, RunInputs, RunRecord, Side, Snapshot, StepRecord,
};
use repro_workflow::expr::Context;
use repro_workflow::{Object, Parsed, Value, cells_of};

use crate::config::{Config, Declared};
use crate::git::{Quarantine, Revision, Source};
use crate::gpus::{Gpus, grant};
use crate::job::{self, Request, Shell};
use crate::plan::PlannedWorkflow;
use crate::recommit::Recommitted;
use crate::trigger::Trigger;
use crate::{
    CellResult, Error, Event, EventOptions, Plan, PlannedCell, Project, Result, Runner, WorkflowFile, github,
    host,
};

/// How much of the end of a failed step's log is searched for the names of packages.
const COMPLAINT_BYTES: u64 = 16 << 10;

/// A run, whose content a lease holds.
pub struct Recorded {
    pub record: RunRecord,
    pub inputs: RunInputs,
}

/// How a job follows a recorded one.
pub(crate) struct Repeat<'a> {
    pub of: &'a Recorded,
    /// It takes in nothing that the record lacks.
    is_exact: bool,
    /// Where it begins, if not at the first step.
    pub resumed: Option<Resumed>,
    /// With `resumed`: the project's files with their edits, and their place.
    pub sources: Option<(Digest, String)>,
    pub untracked: Vec<String>,
    /// The project's files with their edits, for the actions among them.
    pub own_actions: Option<Digest>,
}

impl Repeat<'_> {
    pub fn is_replay(&self) -> bool {
        self.is_exact
    }

    /// Whether it must do without what this store has under names, such as caches.
    pub fn is_sealed(&self) -> bool {
        self.is_exact || self.of.record.is_foreign
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.resumed.as_ref().map(|resumed| &resumed.snapshot)
    }

    pub fn relation(&self) -> Repeats {
        (if self.is_exact { Repeats::Replay } else { Repeats::Resume })(self.of.record.id.clone())
    }
}

/// How a replay compares with its run.
#[derive(Default)]
pub struct Verdict {
    /// Steps that ended otherwise.
    pub steps: Vec<String>,
    /// Artifacts with other digests.
    pub artifacts: Vec<String>,
    pub host: Vec<Difference>,
}

impl Recorded {
    pub fn load(lease: &Lease, record: RunRecord) -> Result<Self> {
        Ok(Self { inputs: lease.inputs(&record)?, record })
    }

    fn context(&self) -> Context<'static> {
        let values = self.inputs.context.iter().map(|(name, value)| (name, Value::from(value.clone())));
        Context::new(values.collect::<Object>())
    }

    /// A plan with this one cell, and no project behind it.
    pub fn plan(&self) -> Result<Plan> {
        let (Self { record, inputs }, context) = (self, self.context());
        let Parsed { workflow, diagnostics, .. } = repro_workflow::parse(&inputs.workflow);
        let file = Arc::new(WorkflowFile {
            path: record.workflow.clone(),
            source: inputs.workflow.clone(),
            workflow,
            diagnostics,
        });
        let unfit = || {
            Error::input(format!("the workflow in the record of run {} does not have its cell", record.id))
        };
        let job = file.workflow.as_ref().and_then(|workflow| workflow.job(&record.job)).ok_or_else(unfit)?;
        let cells = cells_of(&inputs.short_name, job, &context).map_err(|fault| file.error(fault))?;
        let mut cell = cells.into_iter().find(|cell| cell.id.as_str() == record.cell).ok_or_else(unfit)?;
        cell.name.clone_from(&record.name);

        let object = |name| {
            if let Some(Value::Object(found)) = context.values.get(name) {
                Object::clone(found)
            } else {
                Object::default()
            }
        };
        let trigger = Trigger {
            name: record.event.clone(),
            git_ref: record.git_ref.clone(),
            payload: serde_json::json!(object("github").get("event")),
            inputs: object("inputs"),
            input_fault: None,
            is_real: false,
            tested: Arc::default(),
            refusal: None,
        };
        let workflow = PlannedWorkflow {
            file: file.clone(),
            short_name: inputs.short_name.clone(),
            trigger: trigger.into(),
            build: Arc::default(),
            caller: None,
        };
        let vars = object("vars").iter().map(|(name, value)| (name.into(), value.text().into())).collect();
        Ok(Plan {
            project: Project {
                root: Default::default(),
                id: record.project.clone(),
                repository: None,
                origin: None,
            },
            cells: vec![PlannedCell { cell, workflow: workflow.into(), deviations: Default::default() }],
            files: vec![file],
            job_faults: Vec::new(),
            withheld: Default::default(),
            calls: Vec::new(),
            workflows: Vec::new(),
            config: Config::of_record(inputs.replacements.clone()),
            revision: Revision {
                sha: record.sha.clone(),
                commit_time: inputs.commit_time,
                ..Revision::default()
            },
            event: EventOptions { vars, ..EventOptions::default() },
        })
    }

    /// What differs from an earlier run, the likeliest causes of a failure first.
    pub fn differences_from(&self, before: &Self, store: &Store) -> Result<Vec<Difference>> {
        self.differences_since(&before.side(store)?, store)
    }

    /// The same, for a run that the store may lack.
    pub fn differences_since(&self, before: &Side, store: &Store) -> Result<Vec<Difference>> {
        let end_of = |step| store.end_of_log(&self.record.id, step, COMPLAINT_BYTES);
        let complaint = self.record.first_failure().map(end_of).transpose()?.unwrap_or_default();
        Ok(repro_model::differences(before, &self.side(store)?, &String::from_utf8_lossy(&complaint)))
    }

    fn side(&self, store: &Store) -> Result<Side<'_>> {
        let tree = self
            .inputs
            .sources
            .as_ref()
            .map(|(tree, _)| store.read_tree(*tree))
            .transpose()?
            .unwrap_or_default();
        Ok(Side { record: &self.record, inputs: &self.inputs, files: tree.source_facts() })
    }

    pub fn verdict_on(&self, replay: &RunRecord, gpus: Option<&Gpus>) -> Verdict {
        let own = &self.record;
        let ended = |step: Option<&StepRecord>| match step {
            Some(StepRecord { outcome: Outcome::Failure, exit_code: Some(code), .. }) => {
                format!("exit code {code}")
            }
            step => step.map_or("absent", |step| step.outcome.as_str()).into(),
        };
        let step = |position: usize| {
            let [then, now] = [own, replay].map(|run| run.steps.get(position));
            (ended(then) != ended(now)).then(|| {
                format!(
                    "step `{}`: {} → {}",
                    then.or(now).map_or("", |step| &step.name),
                    ended(then),
                    ended(now)
                )
            })
        };
        let names: indexmap::IndexSet<&String> =
            own.artifacts.keys().chain(replay.artifacts.keys()).collect();
        Verdict {
            steps: (0..own.steps.len().max(replay.steps.len())).filter_map(step).collect(),
            artifacts: names
                .into_iter()
                .filter(|name| own.artifacts.get(*name) != replay.artifacts.get(*name))
                .cloned()
                .collect(),
            host: self.inputs.host.differences(&host::describe(grant(gpus, None).ok().flatten().as_ref())),
        }
    }

    fn exactly(&self) -> Result<Repeat<'_>> {
        if !self.record.is_replayable {
            let cause = self
                .record
                .error
                .as_deref()
                .unwrap_or("it ran on the host's network, so nothing was recorded");
            return Err(Error::input(format!("run {} cannot be replayed: {cause}", self.record.id)));
        }
        let RunInputs { resumed, sources, untracked, .. } = &self.inputs;
        Ok(Repeat {
            of: self,
            is_exact: true,
            resumed: resumed.clone(),
            sources: sources.clone(),
            untracked: untracked.clone(),
            own_actions: None,
        })
    }

    /// From the filesystem of the failure, with the step at `position` next.
    fn at_failure(&self, snapshot: &Snapshot, position: usize) -> Repeat<'_> {
        let earlier = self.record.steps.iter().take(position).map(|step| {
            let reason =
                Some(format!("as in run {}", self.record.id)).filter(|_| step.outcome != Outcome::Skipped);
            StepRecord {
                duration_ms: 0,
                saved_ms: None,
                annotations: Vec::new(),
                reason: reason.or(step.reason.clone()),
                ..step.clone()
            }
        });
        let resumed = Resumed { snapshot: snapshot.clone(), earlier: earlier.collect(), unedited: None };
        Repeat {
            of: self,
            is_exact: false,
            resumed: Some(resumed),
            sources: self.inputs.sources.clone(),
            untracked: self.inputs.untracked.clone(),
            own_actions: None,
        }
    }
}

/// These need the plan that [`Recorded::plan`] gives.
impl Runner<'_> {
    pub fn replay(&self, recorded: &Recorded) -> Result<CellResult> {
        self.with_request(&recorded.exactly()?, |request| self.run_one(request))
    }

    /// Goes on from the failed step, or from an earlier one, with the edits in `project`.
    pub fn resume(
        &self,
        recorded: &Recorded,
        from: Option<&str>,
        project: Option<&Project>,
    ) -> Result<CellResult> {
        let id = &recorded.record.id;
        let snapshot = recorded
            .inputs
            .failure
            .as_ref()
            .ok_or_else(|| Error::input(format!("run {id} has no failed step to resume from")))?;
        let lease = self.store.lease()?;
        let (position, screen) = self.with_request(&recorded.at_failure(snapshot, 0), |request| {
            Ok((
                from.map_or(Ok(snapshot.step), |name| request.position_of(name))?,
                request.masker()?.screen(),
            ))
        })?;
        if position > snapshot.step {
            return Err(Error::input(format!(
                "run {id} failed at step {}, and cannot resume from a later one",
                snapshot.step + 1
            )));
        }
        let Some(project) = project else {
            if recorded.inputs.sources.is_some() {
                self.report(Event::Warning(
                    "this folder is not the run's project, so there are no edits to take",
                ));
            }
            return self
                .with_request(&recorded.at_failure(snapshot, position), |request| self.run_one(request));
        };
        let current = crate::project::read_text(
            &project.root.join(&recorded.record.workflow),
            repro_workflow::MAX_FILE_BYTES,
        );
        if recorded.inputs.sources.is_some() && current.is_ok_and(|text| text != recorded.inputs.workflow) {
            self.report(Event::Warning(
                "the workflow has changed, and the run goes on with its own: `repro build` takes the new one",
            ));
        }
        let updated = match recorded.record.format {
            1 => Some(self.recapture(recorded, project, &lease, &screen)?),
            _ => self.recommit(recorded, project, &lease, &screen)?,
        };
        let edited = updated.as_ref().map_or(recorded, |updated| &updated.recorded);
        let mut repeat = edited.at_failure(snapshot, position);
        repeat.own_actions = updated.as_ref().and_then(|updated| updated.own_files);
        if let Some(resumed) = &mut repeat.resumed {
            resumed.unedited = recorded.inputs.sources.as_ref().map(|(tree, _)| *tree);
        }
        // The event names the new commit.
        let runner = Runner { plan: &edited.plan()?, ..*self };
        runner.with_request(&repeat, |request| runner.run_one(request))
    }

    /// A run of format 1 took the project's files from the disk, and made no commit of them.
    fn recapture(
        &self,
        recorded: &Recorded,
        project: &Project,
        lease: &Lease,
        screen: &Screen,
    ) -> Result<Recommitted> {
        let capture = |old| job::capture_sources(lease, &project.root, old, screen.clone());
        let mut inputs = recorded.inputs.clone();
        if let Some((tree, _)) = &mut inputs.sources {
            *tree = capture(*tree)?;
            let mut revision = Revision::of(project, None)?;
            revision.commit_edits(project, Quarantine::in_store(self.store))?;
            revision.edits.add_untracked_to(&mut inputs.untracked);
        }
        let own = inputs.actions.values().find(|action| action.commit.is_empty());
        let own_files = own.map(|own| capture(own.digest)).transpose()?;
        Ok(Recommitted { recorded: Recorded { record: recorded.record.clone(), inputs }, own_files })
    }

    /// Opens the filesystem as the failing step left it. Before another step, or after a run that did not fail,
    /// it gets there by replay.
    pub fn enter<T>(
        &self,
        recorded: &Recorded,
        before: Option<&str>,
        session: impl FnOnce(Shell) -> T,
    ) -> Result<T> {
        if let Some(snapshot) = recorded.inputs.failure.as_ref().filter(|_| before.is_none()) {
            let repeat = recorded.at_failure(snapshot, snapshot.step);
            return self.with_request(&repeat, |request| job::shell(request, Some(snapshot.step), session));
        }
        let repeat = recorded.exactly()?;
        self.with_request(&repeat, |request| {
            let next = before.map_or(Ok(request.body()?.steps.len()), |name| request.position_of(name))?;
            if repeat.resumed.as_ref().is_some_and(|resumed| next < resumed.earlier.len()) {
                return Err(Error::input(
                    "that step ran before this run was resumed: open the run that it was resumed from",
                ));
            }
            job::shell(request, Some(next), session)
        })
    }

    fn run_one(&self, request: &Request) -> Result<CellResult> {
        job::run(request).inspect(|result| self.report(Event::CellFinished(result)))
    }

    fn with_request<T>(&self, repeat: &Repeat, work: impl FnOnce(&Request) -> Result<T>) -> Result<T> {
        let (Recorded { record, inputs }, lease) = (repeat.of, self.store.lease()?);
        if inputs.host.architecture != std::env::consts::ARCH {
            return Err(Error::input(format!(
                "run {} needs a processor of the kind {}",
                record.id, inputs.host.architecture
            )));
        }
        let source = &Source::recorded(self.plan, &lease, inputs.origin.map(|[_, objects]| objects))?;
        let mut declared = Declared { vars: inputs.variables.clone(), ..Declared::default() };
        declared.skip = inputs.skipped.iter().map(usize::to_string).collect();
        declared.replace.clone_from(&inputs.replaced_packages);
        declared.spec.channels.clone_from(&inputs.environment.channels);
        declared.spec.base = Base::named(&record.base);
        if declared.spec.base.is_none() && inputs.environment.image.is_none() {
            return Err(Error::input(format!("`{}` is no known base", record.base)));
        }
        let cell = self.plan.cells[0].clone();
        let context = repeat.of.context();
        let runner = match record.format {
            1 => github::runner_context_of_format_1(),
            _ => github::runner_context(&context, &cell.cell.runs_on),
        };
        let context = context.with("runner", runner);
        let given = &self.options.secrets;
        let passed = |(name, original): (&String, &String)| {
            Some((name.clone(), given.get(original).or(given.get(name))?.into()))
        };
        let passed_secrets =
            inputs.passed_secrets.as_ref().map(|names| given.passing(names.iter().filter_map(passed)));
        let (repeat, container) = (Some(repeat), None);
        let request =
            Request { runner: self, source, cell, context, declared, passed_secrets, container, repeat };
        work(&Request { container: request.read_container()?, ..request })
    }
}
