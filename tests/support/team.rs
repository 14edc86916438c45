//! A team's server: replicas over a directory, or over SeaweedFS's S3.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use repro_cache::remote::wire::project_key;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;
use tempfile::TempDir;

use super::{Finished, Project, Run, Running, wait_until};

pub const PROJECT: &str = "git.test/team/app";
const S3_KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")];

pub struct Seaweed {
    endpoint: String,
    _held: (Running, TempDir),
}

impl Seaweed {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports: [u16; 8] = super::server::free_ports();
        let names = ["s3", "master", "volume", "filer"]
            .into_iter()
            .flat_map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
        let mut weed = Command::new(super::tools::from_conda("seaweedfs", "weed"));
        weed.arg("server").current_dir(&folder);
        weed.args(
            "-dir=. -ip=127.0.0.1 -s3 -s3.port.iceberg=0 -master.telemetry=false -volume.max=100".split(' '),
        );
        weed.args([
            "-filer.localSocket=filer.sock",
            "-s3.localSocket=s3.sock",
            "-volume.minFreeSpace=100MiB",
        ]);
        let running =
            weed.envs(S3_KEYS).args(names.zip(ports).map(|(name, port)| format!("{name}={port}"))).start();
        // SeaweedFS turns each folder under `/buckets` into a bucket, so this upload creates ours.
        let first =
            Client::new().put(format!("http://127.0.0.1:{}/buckets/bucket/ready", ports[6])).body("ready");
        wait_until(|| first.try_clone().unwrap().send().is_ok_and(|answer| answer.status().is_success()));
        wait_until(|| std::net::TcpStream::connect(("127.0.0.1", ports[0])).is_ok());
        let endpoint = format!("http://127.0.0.1:{}", ports[0]);
        Self { endpoint, _held: (running, folder) }
    }
}

pub struct Team {
    /// The folder and store in which the server's commands run.
    pub host: Project,
    pub storage: String,
    endpoint: String,
    options: String,
    replicas: Mutex<Vec<(String, Running)>>,
    /// A token that may do anything in [`PROJECT`].
    pub admin: String,
}

impl Team {
    /// Starts two replicas of `repro serve` with these options.
    pub fn start(s3: Option<&Seaweed>, options: &str) -> Self {
        let host = Project::empty().with_own_store();
        let storage = s3.map_or(host.root.join("storage").display().to_string(), |_| {
            format!("s3://bucket/{}", fastrand::u64(..))
        });
        let endpoint = s3.map(|s3| s3.endpoint.clone()).unwrap_or_default();
        let options = options.into();
        let mut team =
            Self { host, storage, endpoint, options, replicas: Mutex::default(), admin: String::new() };
        team.admin = team.token(&format!("admin --project {PROJECT} --refs '**'"));
        team.replicas = vec![team.replica(), team.replica()].into();
        team
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(&format!("{arguments} --storage {}", self.storage));
        command.env("AWS_ENDPOINT", &self.endpoint).envs(S3_KEYS).env_remove("AWS_SESSION_TOKEN");
        command
    }

    /// Creates a token. The options start with its scope.
    pub fn token(&self, options: &str) -> String {
        self.command(&format!("token create --scope {options}")).finish().code(0).stdout.trim().into()
    }

    pub fn replica(&self) -> (String, Running) {
        self.replica_with(&self.options)
    }

    pub fn replica_with(&self, options: &str) -> (String, Running) {
        let running = self.command(&format!("serve --listen 127.0.0.1:0 {options}")).start();
        let lines = running.wait_for("\"address\"").printed();
        let line: Value =
            serde_json::from_str(lines.lines().find(|line| line.contains("\"address\"")).unwrap()).unwrap();
        (line["address"].as_str().unwrap().into(), running)
    }

    pub fn url(&self, replica: usize) -> String {
        self.replicas.lock().unwrap()[replica % 2].0.clone()
    }

    pub fn log(&self, replica: usize) -> String {
        self.replicas.lock().unwrap()[replica].1.printed()
    }

    /// Kills the replica with SIGKILL, once another has started.
    pub fn replace(&self, replica: usize) {
        let new = self.replica();
        self.replicas.lock().unwrap()[replica] = new;
    }

    /// Returns a `repro` command for a client's machine, with this replica as its remote.
    pub fn client(&self, machine: &Project, replica: usize, token: &str, arguments: &str) -> Command {
        let mut command = machine.command(arguments);
        command
            .env("REPRO_REMOTE", self.url(replica))
            .env("REPRO_TOKEN", token)
            .env("REPRO_REMOTE_TIMEOUT", "5m");
        command
    }

    pub fn run(&self, machine: &Project, replica: usize, arguments: &str) -> Finished {
        self.client(machine, replica, &self.admin, arguments).finish()
    }

    /// Builds a request to the first replica. `line` is a method and a path, in which `~` stands for the API prefix
    /// of [`PROJECT`], and `KEY` for its key.
    pub fn request(&self, line: &str) -> RequestBuilder {
        self.request_to(0, line)
    }

    /// Returns a page as the admin sees it.
    #[track_caller]
    pub fn page(&self, replica: usize, path: &str) -> String {
        let answer =
            self.request_to(replica, &format!("GET {path}")).bearer_auth(&self.admin).send().unwrap();
        answer.error_for_status().unwrap().text().unwrap()
    }

    pub fn request_to(&self, replica: usize, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        let path = path.replace('~', "/api/v1/projects/KEY").replace("KEY", &project_key(PROJECT));
        Client::builder()
            .tls_certs_only([])
            .timeout(None)
            .build()
            .unwrap()
            .request(method.parse().unwrap(), self.url(replica) + &path)
    }

    /// Runs garbage collection, and returns the total size of the packs that remain.
    pub fn collect(&self) -> u64 {
        let answer = self.request("POST /api/v1/collect").bearer_auth(self.token("admin")).send().unwrap();
        serde_json::from_str::<Value>(&answer.text().unwrap()).unwrap()["bytes"].as_u64().unwrap()
    }
}

/// Imitates another user's machine, with a new folder and an empty store.
pub fn machine() -> Project {
    Project::empty().with_own_store()
}

pub fn bytes_in(folder: &Path) -> u64 {
    walkdir::WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.metadata().ok())
        .filter(|found| found.is_file())
        .map(|found| found.len())
        .sum()
}
