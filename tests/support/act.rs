//! Runs workflows with act in host mode, which stands in for GitHub. It uses our actions as they are, and stand-ins
//! for the artifact actions.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use repro_model::Digest;
use serde_json::Value;
use tempfile::TempDir;

use super::server::{Server, free_ports};
use super::{Finished, Project, Run, tools};

pub const ORIGIN: &str = "https://git.localhost/team/app";
pub const ACTIONS: &str = "team/repro@v1";

pub struct Act {
    /// The URL that serves the `repro` program.
    pub url: String,
    /// The checksum of that program.
    pub sha256: String,
    folder: TempDir,
    _server: Server,
}

impl Act {
    /// Serves the program and copies our actions. Returns `None` if the machine has no Node.js.
    pub fn start() -> Option<Self> {
        tools::installed("npm")?;
        let folder = tempfile::tempdir().unwrap();
        let program = Path::new(env!("CARGO_BIN_EXE_repro"));
        let ours = folder.path().join("ours/actions");
        fs::create_dir_all(&ours).unwrap();
        let sources = ["setup", "cache"].map(|name| in_repository("actions").join(name));
        Command::new("cp").arg("-r").args(sources).arg(ours).finish().code(0);
        let server = Server::files(program.parent().unwrap().into(), Default::default());
        let sha256 = Digest::of_reader(fs::File::open(program).unwrap()).unwrap().0.hex();
        Some(Self { url: format!("{}/repro", server.url), sha256, folder, _server: server })
    }

    /// Returns the command that runs a workflow of the project. The arguments start with the event.
    pub fn command(&self, project: &Project, workflow: &str, arguments: &str) -> Command {
        let home = self.folder.path();
        let [port] = free_ports();
        let stand_ins = in_repository("tests/support/artifact-actions");
        let artifacts = home.join("artifacts");
        fs::remove_dir_all(&artifacts).ok();
        let options = format!(
            "{arguments} -W .github/workflows/{workflow} --json --concurrent-jobs 1 -P ubuntu-latest=-self-hosted
             --github-instance git.localhost --action-offline-mode --no-cache-server --container-daemon-socket - --secret GITHUB_TOKEN=
             --artifact-server-addr 127.0.0.1 --artifact-server-port {port} --artifact-server-path {artifacts:?}
             --local-repository {ACTIONS}={:?}
             --local-repository actions/upload-artifact@v7={:?}
             --local-repository actions/download-artifact@v8={:?}",
            home.join("ours"),
            stand_ins.join("upload"),
            stand_ins.join("download"),
        );
        let mut act = project.command_of(&tools::from_conda("act=0.2.87", "act"), &options);
        // These are the versions in GitHub's own v4 actions. act refuses the URLs that later clients of Azure's
        // storage make.
        let client = ["@actions/artifact@2.3.2", "@azure/storage-blob@12.17.0", "minimatch@9.0.5"];
        act.env("NODE_PATH", tools::from_npm(&client));
        // act joins an upload's blocks in the order in which they arrive, not in that of their list.
        act.env("ACTIONS_ARTIFACT_UPLOAD_CONCURRENCY", "1");
        act.env("ACT_DISABLE_VERSION_CHECK", "1")
            .env("DOCKER_HOST", format!("unix://{}/none", home.display()));
        act.env("XDG_CACHE_HOME", home).env("XDG_CONFIG_HOME", home).env_remove("REPRO_TOKEN");
        act
    }

    /// Returns the archives of the last run's artifacts whose names begin with `start`.
    pub fn artifacts(&self, start: &str) -> Vec<PathBuf> {
        let all = walkdir::WalkDir::new(self.folder.path().join("artifacts")).sort_by_file_name();
        let files = all.into_iter().flatten().filter(|entry| entry.file_type().is_file());
        files
            .filter(|file| file.file_name().to_string_lossy().starts_with(start))
            .map(|file| file.into_path())
            .collect()
    }
}

pub fn in_repository(path: &str) -> PathBuf {
    fs::canonicalize(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

/// Holds the JSON lines that act logged.
pub struct Log(Vec<Value>);

impl Log {
    pub fn of(ended: &Finished) -> Self {
        Self(ended.stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
    }

    /// Returns the lines that steps began with `> `, without that mark, in alphabetical order.
    pub fn marks(&self) -> Vec<&str> {
        let lines =
            self.0.iter().filter(|entry| entry["raw_output"] == true).flat_map(|entry| entry["msg"].as_str());
        let mut marks: Vec<&str> =
            lines.flat_map(str::lines).filter_map(|line| line.strip_prefix("> ")).collect();
        marks.sort();
        marks
    }

    /// Returns each cell's job and the result of its `repro` step, in alphabetical order. act's own result covers the
    /// whole matrix, so it cannot tell cells apart.
    pub fn results(&self) -> Vec<String> {
        let result =
            |entry: &Value| Some(format!("{} {}", entry["jobID"].as_str()?, entry["stepResult"].as_str()?));
        let mut results: Vec<String> =
            self.0.iter().filter(|entry| entry["step"] == "Run the cell").filter_map(result).collect();
        results.sort();
        results
    }

    /// Returns all that steps wrote to their summaries.
    pub fn summary(&self) -> String {
        let summaries = self.0.iter().filter(|entry| entry["command"] == "summary");
        summaries.filter_map(|entry| entry["content"].as_str()).collect()
    }
}
