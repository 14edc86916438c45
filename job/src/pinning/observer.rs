//! Sees what a step asks for: the installers that are running, its script, and the files that it has opened.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use repro_core::HOME;
use repro_model::Manager;
use repro_recorder::{InstallObserver, Requested};
use repro_sandbox::{Files, ProcessTable};

use super::requested;
use crate::watch::{Opened, Watch};

/// A larger file is no list of requirements.
const MAX_FILE_BYTES: u64 = 4 << 20;
/// What installers and tools keep here changes by itself, and is nothing that the user asks for.
const INSTALLED: [&str; 8] =
    [".git", ".tox", ".nox", ".pixi", "site-packages", "node_modules", "conda-meta", "CMakeFiles"];

#[derive(Default)]
pub struct StepObserver(Mutex<State>);

#[derive(Default)]
struct State {
    /// The job's watch, and its home folder. There is none in a job with `background` steps, where it is chance
    /// which step is the current one.
    workspace: Option<(Watch, Files)>,
    /// The job's own sandbox, then those of its running containers.
    sandboxes: Vec<ProcessTable>,
    /// The step's scripts so far.
    scripts: Vec<Script>,
    /// That of the container which is running.
    container_script: Option<Script>,
    /// Hundreds of pages are asked for with the same files open, so each text is read once.
    texts: HashMap<String, Arc<Requested>>,
    has_gap: bool,
}

struct Script {
    text: String,
    variables: Vec<(String, String)>,
}

/// Source code and prose are left out, where `numpy>=2` is no request, and an edit must move no pin.
fn may_hold_requirements(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_manifest = match path.extension().and_then(|extension| extension.to_str()) {
        Some("txt" | "in" | "pip" | "toml" | "cfg" | "ini" | "yml" | "yaml" | "lock") => true,
        _ => ["setup.py", "noxfile.py", "pipfile"].contains(&name.as_str()),
    };
    let is_derived = path.parent().and_then(Path::extension).is_some_and(|extension| extension == "egg-info");
    is_manifest && !is_derived && name != "repro.lock"
}

fn is_script(path: &Path) -> bool {
    path.extension().is_none_or(|extension| extension == "sh" || extension == "bash" || extension == "mk")
}

fn read_text(files: &Files, path: &Path) -> Option<String> {
    files.metadata(path).ok().filter(|found| found.len() <= MAX_FILE_BYTES)?;
    let bytes = files.read(path, MAX_FILE_BYTES).ok().filter(|bytes| !bytes.contains(&0))?;
    Some(String::from_utf8_lossy(&bytes).into())
}

impl StepObserver {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn watch_workspace(&self, watch: Watch, home: Files) {
        self.state().workspace = Some((watch, home));
    }

    /// Call it after each start of the job's sandbox.
    pub fn watch_sandbox(&self, processes: ProcessTable) {
        self.state().sandboxes = vec![processes];
    }

    /// Adds a container that runs beside the step's script.
    pub fn watch_container(&self, processes: ProcessTable) {
        let mut state = self.state();
        state.sandboxes.retain(|processes| !processes.list().is_empty());
        state.sandboxes.push(processes);
    }

    pub fn begin_script(&self, text: &str, variables: &[(String, String)]) {
        self.state().scripts.push(Script { text: text.into(), variables: variables.into() });
    }

    pub fn begin_container(
        &self,
        processes: ProcessTable,
        arguments: &[String],
        variables: &[(String, String)],
    ) {
        let mut state = self.state();
        state.sandboxes.push(processes);
        // A shell's script is the last argument, and any other command is all of them.
        let is_shell = arguments.iter().any(|word| word == "-c");
        let text = if is_shell { arguments.last().cloned().unwrap_or_default() } else { arguments.join(" ") };
        state.container_script = Some(Script { text, variables: variables.into() });
    }

    pub fn end_container(&self) {
        let mut state = self.state();
        state.container_script = None;
        // A sandbox that has ended lists not even its init.
        state.sandboxes.retain(|processes| !processes.list().is_empty());
    }

    /// Forgets the step. Says whether files that it opened may have been missed.
    pub fn end_step(&self) -> bool {
        let mut state = self.state();
        state.scripts.clear();
        state.texts.clear();
        std::mem::take(&mut state.has_gap)
    }
}

impl InstallObserver for StepObserver {
    fn requested(&self, manager: Manager) -> Requested {
        let mut state = self.state();
        if manager == Manager::Apt { state.apt_wishes() } else { state.client_wishes(manager) }
    }
}

impl State {
    /// A container's command has files of its own.
    fn opened(&mut self, ask: fn(&Watch) -> Opened) -> BTreeSet<PathBuf> {
        let Some((watch, _)) = self.workspace.as_ref().filter(|_| self.container_script.is_none()) else {
            return BTreeSet::new();
        };
        let Opened { mut files, gap } = ask(watch);
        self.has_gap |= gap.is_some();
        files.retain(|path| !path.iter().any(|part| INSTALLED.iter().any(|folder| part == *folder)));
        files
    }

    fn read(&self, path: &Path) -> Option<String> {
        read_text(&self.workspace.as_ref()?.1, path.strip_prefix(HOME).ok()?)
    }

    fn apt_wishes(&mut self) -> Requested {
        let opened = self.opened(Watch::opened);
        let scripts =
            if self.container_script.is_some() { self.container_script.as_slice() } else { &self.scripts };
        let read_list = |word: &str| {
            let named = opened
                .iter()
                .find(|path| !word.is_empty() && path.ends_with(word.trim_start_matches("./")))?;
            self.read(named).filter(|text| !text.starts_with("#!"))
        };
        let mut requested = Requested::default();
        for Script { text, variables } in scripts {
            requested::add_apt_commands(&mut requested, text, variables, &read_list);
        }
        let variables = scripts.last().map_or(&[][..], |script| &script.variables);
        for text in opened.iter().filter(|path| is_script(path)).filter_map(|path| self.read(path)) {
            requested::add_apt_commands(&mut requested, &text, variables, &read_list);
        }
        requested
    }

    fn client_wishes(&mut self, manager: Manager) -> Requested {
        let mut of_commands = Requested::default();
        let mut of_build = None;
        let mut lists = Vec::new();
        for processes in &self.sandboxes {
            for process in processes.list() {
                let Some(arguments) = requested::installer_arguments(manager, &process.arguments) else {
                    continue;
                };
                if arguments.iter().any(|word| word.contains("pip-build-env-")) {
                    requested::add_arguments(of_build.get_or_insert_default(), manager, arguments);
                    continue;
                }
                let files = requested::add_arguments(&mut of_commands, manager, arguments);
                if manager == Manager::Pypi {
                    requested::add_variables(
                        &mut of_commands,
                        &processes.variables(process.id).unwrap_or_default(),
                    );
                }
                if let Ok((root, directory)) = processes.view(process.id) {
                    lists.extend(files.iter().filter_map(|file| read_text(&root, &directory.join(file))));
                }
            }
        }

        let mut others = Vec::new();
        for path in self.opened(Watch::opened_by_script).iter().filter(|path| may_hold_requirements(path)) {
            let Some(text) = self.read(path) else { continue };
            let is_list = match manager {
                Manager::Pypi => path.extension().is_some_and(|end| end == "txt" || end == "in"),
                _ => text.lines().any(|line| line.starts_with("dependencies:")),
            };
            if is_list { lists.push(text) } else { others.push(text) }
        }
        // A here-document or a pipe may be what pip reads.
        let script =
            self.container_script.as_ref().or(self.scripts.last().filter(|_| self.workspace.is_some()));
        others.extend(script.filter(|_| manager == Manager::Pypi).map(|script| script.text.clone()));

        let mut requested = of_commands;
        let texts =
            lists.into_iter().map(|text| (text, true)).chain(others.into_iter().map(|text| (text, false)));
        for (text, is_list) in texts {
            let found = self.wishes_in(manager, &text, is_list);
            requested.names.extend(found.names.iter().cloned());
            for (name, specifiers) in &found.specifiers {
                requested.specifiers.entry(name.clone()).or_default().extend(specifiers.iter().cloned());
            }
        }
        match of_build {
            Some(of_build) => build_tools_of_the_project(of_build, &requested),
            None => requested,
        }
    }

    fn wishes_in(&mut self, manager: Manager, text: &str, is_list: bool) -> Arc<Requested> {
        let read = || {
            let mut requested = Requested::default();
            if is_list {
                requested::add_list(&mut requested, manager, text);
            }
            requested::add_specifiers(&mut requested, manager, requested::specifiers_in(text));
            requested.into()
        };
        self.texts.entry(format!("{manager:?} {is_list} {text}")).or_insert_with(read).clone()
    }
}

/// Of what pip asks for to build a source package, only what the project's own files say is a request of the user's.
fn build_tools_of_the_project(of_build: Requested, of_project: &Requested) -> Requested {
    let mut specifiers = of_build.specifiers;
    for (name, asked) in &mut specifiers {
        asked.retain(|specifier| of_project.specifiers.get(name).is_some_and(|own| own.contains(specifier)));
    }
    Requested { specifiers, is_for_build: true, ..Requested::default() }
}
