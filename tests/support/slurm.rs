//! Real Slurm, with two nodes on loopback that each claim two GPUs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::server::free_ports;
use super::{Project, Run, Running, indented, tools, wait_until};

pub const NODES: [&str; 2] = ["n1", "n2"];

pub struct Slurm {
    daemons: Vec<Running>,
    folder: TempDir,
}

impl Slurm {
    /// Starts the daemons and waits for both nodes. Returns `None` if the machine has no Slurm.
    pub fn start() -> Option<Self> {
        let munged = tools::installed("munged")?;
        let controller = tools::installed("slurmctld")?;
        let node = tools::installed("slurmd")?;
        let mut slurm = Self { daemons: Vec::new(), folder: tempfile::tempdir().unwrap() };
        let folder = slurm.folder.path().to_owned();
        let [own, first, second] = free_ports();
        let at = folder.display();
        let user = Command::new("id").arg("-un").finish().code(0).stdout;
        let settings = format!(
            "ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={own}
            SlurmUser={user}
            SlurmdUser={user}
            AuthInfo=socket={at}/munge.sock
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            StateSaveLocation={at}/state
            SlurmdSpoolDir={at}/%n
            SlurmctldPidFile={at}/controller.pid
            SlurmdPidFile={at}/%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
            SlurmdParameters=config_overrides
            KillWait=2
            GresTypes=gpu
            NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={first} CPUs=1 Gres=gpu:2
            NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={second} CPUs=1 Gres=gpu:2
            PartitionName=usual Nodes=ALL Default=YES
            PartitionName=brief Nodes=ALL MaxTime=60"
        );
        fs::write(folder.join("slurm.conf"), indented(&format!("            {settings}"), 0)).unwrap();
        fs::write(folder.join("gres.conf"), "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n").unwrap();
        let key = folder.join("munge.key");
        fs::write(&key, std::iter::repeat_with(|| fastrand::u8(..)).take(64).collect::<Vec<_>>()).unwrap();
        fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();

        let files = "--socket=munge.sock --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed";
        let files = files.split(' ').map(|option| option.replace('=', &format!("={at}/")));
        slurm.daemons.push(Command::new(munged).args(["--foreground", "--force"]).args(files).start());
        slurm.wait_until(|_| folder.join("munge.sock").exists());
        slurm.daemons.push(slurm.command(controller).arg("-D").start());
        slurm.daemons[1].wait_for("Running as primary controller");
        for name in NODES {
            fs::create_dir(folder.join(name)).unwrap();
            slurm.daemons.push(slurm.command(&node).args(["-D", "-N", name]).start());
        }
        slurm.wait_until(|slurm| {
            slurm.call("sinfo --noheader --Node --partition=usual --format=%T") == "idle\nidle"
        });
        Some(slurm)
    }

    fn wait_until(&self, holds: impl Fn(&Self) -> bool) {
        wait_until(|| {
            for daemon in &self.daemons {
                assert!(!daemon.has_ended(), "{}", daemon.printed());
            }
            holds(self)
        });
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf")).current_dir(&self.folder);
        command
    }

    /// Runs one of Slurm's commands.
    #[track_caller]
    pub fn call(&self, line: &str) -> String {
        let words = shlex::split(line).unwrap();
        self.command(&words[0]).args(&words[1..]).finish().code(0).stdout.trim().into()
    }

    /// Lists every job, ended ones included, in this `squeue` format and in the order of submission.
    pub fn jobs(&self, format: &str) -> Vec<String> {
        let listed = self.call(&format!("squeue --noheader --states=all --sort=i --format='{format}'"));
        listed.lines().map(String::from).collect()
    }

    pub fn wait_until_idle(&self) {
        self.wait_until(|slurm| slurm.call("squeue --noheader").is_empty());
    }

    pub fn spool(&self) -> PathBuf {
        self.folder.path().join("spool")
    }

    pub fn store_of(&self, node: &str) -> PathBuf {
        self.folder.path().join(format!("store-{node}"))
    }

    /// Gives the nodes the project's store, so that they need not build a base.
    pub fn with_store_of(self, project: &Project) -> Self {
        fs::create_dir_all(&project.home).unwrap();
        for node in NODES {
            std::os::unix::fs::symlink(&project.home, self.store_of(node)).unwrap();
        }
        self
    }

    /// Adds the options that make a `repro build` run on this cluster.
    pub fn submit<'a>(&self, build: &'a mut Command) -> &'a mut Command {
        build
            .args(["--executor", "slurm", "--spool"])
            .arg(self.spool())
            .arg("--node-store")
            .arg(self.store_of("%N"));
        build.env("SLURM_CONF", self.folder.path().join("slurm.conf"))
    }
}

impl Drop for Slurm {
    /// Cancels the jobs of a failed test, which would otherwise outlive their nodes' daemons.
    fn drop(&mut self) {
        if std::thread::panicking() && self.daemons.iter().all(|daemon| !daemon.has_ended()) {
            self.command("scancel").arg("--me").finish();
            std::thread::sleep(std::time::Duration::from_secs(3));
        }
    }
}
