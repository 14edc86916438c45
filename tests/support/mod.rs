//! A throwaway project, and ways to run `repro` in it.

pub mod act;
pub mod browser;
pub mod databases;
pub mod files;
pub mod flaky;
pub mod images;
pub mod issuer;
pub mod large_project;
pub mod objects;
pub mod packages;
mod process;
pub mod server;
pub mod shared;
pub mod slurm;
pub mod small;
pub mod team;
pub mod tools;
mod wheels;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use repro_envs::Mirror;
use repro_model::{Lock, StepPins};
use tempfile::TempDir;

pub use self::process::{Finished, Run, Running, processes_with, wait_until};

pub const WORKFLOW: &str = ".github/workflows/ci.yml";

/// Returns the URLs of this machine's main and security mirrors of Debian. Tests never fall back to Debian's snapshot
/// service.
pub fn mirror() -> (String, String) {
    let configured = std::env::var("REPRO_DEBIAN_MIRROR").ok().map(|main| Mirror::at(&main, None).unwrap());
    match configured.or_else(|| Mirror::from_apt("/etc/apt".as_ref())) {
        Some(Mirror::At { main, security }) => (main.into(), security.into()),
        _ => panic!("this machine's apt names no Debian mirror: set REPRO_DEBIAN_MIRROR"),
    }
}

/// Returns whether the user who runs the tests has a range of ids, and reports a skipped test if not.
pub fn has_range() -> bool {
    let has = repro_sandbox::find_ids().is_ok();
    if !has {
        shared::report_skip("subordinate ids");
    }
    has
}

/// Lists the kinds of users that this machine can give a sandbox, as `REPRO_USERS` names them.
pub fn kinds_of_users() -> Vec<&'static str> {
    has_range().then_some("range").into_iter().chain(["one"]).collect()
}

/// A git repository named `app`.
pub struct Project {
    pub root: PathBuf,
    pub home: PathBuf,
    /// Holds the project, and whatever a test puts beside it.
    pub folder: TempDir,
    pub actions_server: String,
    pub snapshots: Option<server::Server>,
}

impl Project {
    pub fn empty() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("app");
        fs::create_dir(&root).unwrap();
        let project = Self {
            root,
            home: Path::new(env!("CARGO_TARGET_TMPDIR")).join("store"),
            folder,
            actions_server: "http://127.0.0.1:9".into(),
            snapshots: None,
        };
        project.git("init -q -b main");
        project
    }

    /// Creates a project with this workflow in its first commit.
    pub fn new(workflow: &str) -> Self {
        let project = Self::empty();
        project.write(WORKFLOW, workflow).commit("first");
        project
    }

    /// Creates a project with one job, `test`, that has these keys.
    pub fn with_job(job: &str) -> Self {
        Self::new(&workflow(job))
    }

    /// Creates a project with these jobs, in which `LINUX` stands for `runs-on: ubuntu-latest`.
    pub fn with_jobs(jobs: &str) -> Self {
        Self::new(&format!(
            "on: push\njobs:\n{}",
            indented(&jobs.replace("LINUX", "runs-on: ubuntu-latest"), 2)
        ))
    }

    pub fn with_steps(steps: &str) -> Self {
        Self::with_job(&format!("steps:\n{}", indented(steps, 2)))
    }

    /// Creates a project whose job checks out and then runs this script in bash.
    pub fn with_script(script: &str) -> Self {
        let project = Self::empty();
        project.set_script(script).commit("first");
        project
    }

    /// Gives the project an empty store of its own, in place of the one that tests share.
    pub fn with_own_store(self) -> Self {
        Self { home: self.folder.path().join("store"), ..self }
    }

    /// Gives the project a snapshot service, from which a Debian that has ended is built.
    pub fn with_snapshots(self) -> Self {
        Self { snapshots: Some(server::Server::snapshots()), ..self }
    }

    /// Rewrites the workflow so that its job checks out and then runs this script in bash.
    pub fn set_script(&self, script: &str) -> &Self {
        let steps =
            format!("steps:\n- uses: actions/checkout@v4\n- shell: bash\n  run: |\n{}", indented(script, 4));
        self.write(WORKFLOW, workflow(&steps))
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> &Self {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    /// Writes a YAML file that is indented in a test's source.
    pub fn yaml(&self, path: &str, text: &str) -> &Self {
        self.write(path, indented(text, 0))
    }

    /// Returns what the lock pins for the steps of `ci/test`, without the day. Two new locks may differ in their
    /// layers, since another test can refresh the shared store's view of the mirror in between.
    pub fn step_pins(&self) -> StepPins {
        let lock = Lock::parse(&self.read("repro.lock")).unwrap();
        StepPins { resolved: None, ..lock.steps_of("ci/test") }
    }

    /// Gives the workflow another label than `ubuntu-latest`.
    pub fn on(self, label: &str) -> Self {
        self.write(WORKFLOW, self.read(WORKFLOW).replace("ubuntu-latest", label));
        self
    }

    /// Writes a `repro.toml` with one `[[env]]` that has these keys.
    pub fn declare(&self, keys: &str) -> &Self {
        self.write("repro.toml", format!("[[env]]\n{}", indented(keys, 0)))
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    /// Returns a `repro` command for a user without privileges: uid 65534 if the tests run as root. That user may
    /// read the project, and has a store of its own in a set-group-id folder, a strict umask, and another time zone
    /// and locale.
    pub fn unprivileged(&self, arguments: &str) -> Command {
        let program = self.folder.path().join("repro");
        // `cp` writes the copy. If this process did, another test's child could inherit the open descriptor, and
        // running the copy would fail with ETXTBSY.
        Command::new("cp").arg("-u").arg(env!("CARGO_BIN_EXE_repro")).arg(&program).finish().code(0);
        let arguments = format!("-c 'umask 077; exec \"$@\"' sh {program:?} {arguments}");
        self.without_privileges(self.command_of("sh".as_ref(), &arguments))
    }

    /// Makes any command run as the user of [`Self::unprivileged`].
    pub fn without_privileges(&self, mut command: Command) -> Command {
        const NOBODY: u32 = 65534;
        let folder = self.folder.path();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o2777)).unwrap();
        command
            .env("REPRO_HOME", folder.join("own-store"))
            .env("HOME", folder)
            .env("TZ", "Asia/Tokyo")
            .env("LC_ALL", "C");
        if rustix::process::getuid().is_root() {
            command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/local/bin:/usr/bin:/bin");
        }
        command
    }

    /// Returns the same command as [`Self::unprivileged`], for a user who has subordinate ids. It needs root, which
    /// lists those ids in a mount namespace of the command's own.
    pub fn with_subordinate_ids(&self, arguments: &str) -> Option<Command> {
        if !rustix::process::getuid().is_root() {
            shared::report_skip("root");
            return None;
        } else if !images::has("newuidmap unshare setpriv") {
            return None;
        }
        let list = self.folder.path().join("subordinate-ids");
        fs::write(&list, "nobody:300000:65536\n").unwrap();
        let script = r#"mount --bind "$0" /etc/subuid && mount --bind "$0" /etc/subgid &&
                        exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@""#;
        let plain = self.unprivileged(arguments);
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-c", script])
            .arg(list)
            .arg(plain.get_program())
            .args(plain.get_args());
        for (name, value) in plain.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.env("REPRO_USERS", "range").current_dir(&self.root);
        Some(command)
    }

    /// Returns a `repro` command whose sandboxes get this kind of users: `range` or `one`.
    pub fn with_users(&self, kind: &str, arguments: &str) -> Command {
        let mut command = self.command(arguments);
        command.env("REPRO_USERS", kind);
        command
    }

    /// Creates a project from a copy of one of `examples/`, without its lock.
    pub fn from_example(name: &str) -> Self {
        let project = Self::empty();
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples").join(name).join(".");
        Command::new("cp").arg("-r").args([&example, &project.root]).finish().code(0);
        fs::remove_file(project.root.join("repro.lock")).ok();
        project
    }

    pub fn commit(&self, message: &str) -> String {
        self.git("add -A");
        self.git(&format!("commit -q --allow-empty -m {message}"));
        self.git("rev-parse HEAD")
    }

    #[track_caller]
    pub fn git(&self, arguments: &str) -> String {
        let settings = "-c user.name=Test -c user.email=test@localhost -c protocol.file.allow=always";
        let mut git = Command::new("git");
        git.args(settings.split(' ')).args(shlex::split(arguments).unwrap()).current_dir(&self.root);
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").finish().code(0).stdout.trim().into()
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_repro").as_ref(), arguments)
    }

    pub fn command_of(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        let (main, security) = mirror();
        command.args(shlex::split(arguments).unwrap()).current_dir(&self.root).env("REPRO_HOME", &self.home);
        command.env("REPRO_DEBIAN_MIRROR", main).env("REPRO_DEBIAN_SECURITY_MIRROR", security);
        // Nothing listens on port 9, so a test that needs one of these services fails at once.
        command
            .env(
                "REPRO_DEBIAN_SNAPSHOTS",
                self.snapshots.as_ref().map_or("http://127.0.0.1:9", |own| &own.url),
            )
            .env("REPRO_DOCKER_HUB", "127.0.0.1:9")
            .env("DOCKER_CONFIG", self.folder.path())
            .env("REPRO_DRIVER_ROOT", self.folder.path().join("driver"))
            .env("REPRO_ACTIONS_SERVER", &self.actions_server)
            .env("REPRO_UBUNTU_SNAPSHOTS", "http://127.0.0.1:9")
            .env("REPRO_UBUNTU_MIRROR", "http://127.0.0.1:9");
        command.env_remove("CLICOLOR_FORCE").env_remove("NO_COLOR").env_remove("REPRO_REMOTE");
        command.env_remove("GITHUB_ACTIONS").env_remove("ACTIONS_ID_TOKEN_REQUEST_URL");
        command
    }

    /// Returns a `repro` command that the kernel limits to this much memory. The limit covers only data, so 30 MB are
    /// set aside for code.
    pub fn command_within(&self, megabytes: u64, arguments: &str) -> Command {
        let program = env!("CARGO_BIN_EXE_repro");
        let kibibytes = (megabytes - 30) * 1_000_000 / 1024;
        let limited = format!("-c 'ulimit -d {kibibytes}; exec \"$@\"' sh {program:?} {arguments}");
        let mut command = self.command_of("sh".as_ref(), &limited);
        // Each thread's whole stack counts, used or not.
        command.env("RAYON_NUM_THREADS", "4");
        command
    }

    /// Runs a script that must succeed in the project's folder, with the program as `$REPRO`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Finished {
        self.script("bash -ec", script).finish().code(0)
    }

    /// Returns the command line `starter`, such as `bash -ec`, with the script as its last argument.
    pub fn script(&self, starter: &str, script: &str) -> Command {
        let (program, options) = starter.split_once(' ').unwrap();
        let mut command = self.command_of(program.as_ref(), options);
        command.arg(indented(script, 0)).env("REPRO", env!("CARGO_BIN_EXE_repro"));
        command
    }

    pub fn repro(&self, arguments: &str) -> Finished {
        self.command(arguments).finish()
    }

    /// Builds the job `test`, with more arguments.
    pub fn build(&self, arguments: &str) -> Finished {
        self.repro(&format!("build --cell test {arguments}"))
    }
}

/// Returns a workflow with one job, `test`, that has these keys.
pub fn workflow(job: &str) -> String {
    format!("on: [push, pull_request]\njobs:\n  test:\n    runs-on: ubuntu-latest\n{}", indented(job, 4))
}

/// Replaces the indentation that the lines share with this many spaces, and drops blank lines.
pub fn indented(text: &str, spaces: usize) -> String {
    let lines = || text.lines().filter(|line| !line.trim().is_empty());
    let shared = lines().map(|line| line.len() - line.trim_start().len()).min().unwrap_or(0);
    lines().map(|line| format!("{}{}\n", " ".repeat(spaces), &line[shared..])).collect()
}
