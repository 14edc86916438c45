//! Turns options back into words, for another command of `repro`.

use repro_core::gpus::Gpus;

use super::{Build, Devices, Global, Grants, Secrets, Situation, Steps, Watch};

/// Words for a command line that repeats these options.
type Words = Vec<String>;

fn words<T: AsRef<std::ffi::OsStr>>(flag: &str, values: impl IntoIterator<Item = T>) -> Words {
    values.into_iter().flat_map(|value| [flag.into(), value.as_ref().to_string_lossy().into()]).collect()
}

fn flags(all: &[(bool, &str)]) -> Words {
    all.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| (*flag).into()).collect()
}

fn joined(pairs: &[(String, String)]) -> Words {
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

impl Secrets {
    /// Returns the options that name these secrets again, without their values.
    pub fn options(&self) -> Words {
        [
            words("--secret", self.given.iter().filter_map(|secret| secret.split('=').next())),
            words("--secret-file", &self.files),
        ]
        .concat()
    }
}

impl Devices {
    /// Returns the options that grant these devices again.
    fn options(&self) -> Words {
        [
            words("--gpus", self.gpus.as_ref().map(Gpus::to_string)),
            words("--allow-volume", &self.volumes),
            words("--cpus", self.cpus.map(|count| count.to_string())),
            words("--memory", self.memory.map(|bytes| bytes.to_string())),
        ]
        .concat()
    }
}

impl Grants {
    /// Returns the options that `repro shell RUN` and `repro resume` need to continue a run. They never
    /// include `--allow-writes`.
    pub fn resume_options(&self, global: &Global, secrets: &Secrets) -> Words {
        [words("-C", &global.directory), secrets.options(), self.options()].concat()
    }

    fn options(&self) -> Words {
        [words("--add-host", joined(&self.hosts)), self.devices.options()].concat()
    }
}

impl Build {
    /// Returns the options that give `repro shell` the same commit and event.
    pub fn shell_options(&self, global: &Global) -> Words {
        [words("-C", &global.directory), self.common_options(global), self.steps.secrets.options()].concat()
    }

    /// Returns the options that a Slurm node needs to run one cell of this build.
    pub fn node_options(&self, global: &Global) -> Words {
        let more = [
            (self.steps.locked, "--locked"),
            (self.steps.grants.allow_writes, "--allow-writes"),
            (self.push, "--push"),
            (self.push && self.had_secrets, "--had-secrets"),
            (self.push && self.with_untracked, "--with-untracked"),
        ];
        [self.common_options(global), flags(&more)].concat()
    }

    fn common_options(&self, global: &Global) -> Words {
        common_options(global, &self.situation, &self.steps, self.no_needs)
    }
}

impl Watch {
    /// Returns the command line of one run of the cell with this id.
    pub fn run_words(&self, global: &Global, cell: &str) -> Words {
        let name = if self.command.is_empty() { "build" } else { "shell" };
        let more = [
            (self.steps.locked, "--locked"),
            (self.steps.grants.allow_writes, "--allow-writes"),
            (self.reuse_needs, "--reuse-needs"),
            (global.verbose > 0, "-v"),
            (self.command.is_empty(), "--force"),
            (!self.command.is_empty(), "--"),
        ];
        let start = [name, "--keep", "--cell", cell].map(String::from).into();
        let common = common_options(global, &self.situation, &self.steps, self.no_needs);
        [start, common, flags(&more), self.command.clone()].concat()
    }
}

fn common_options(global: &Global, situation: &Situation, steps: &Steps, no_needs: bool) -> Words {
    [
        words("-W", &global.workflows),
        words("--remote", &global.remote),
        words("--rev", &situation.rev),
        words("--event", &situation.event),
        words("--payload", &situation.payload),
        words("--ref", &situation.git_ref),
        words("--input", joined(&situation.inputs)),
        words("--var", joined(&situation.vars)),
        words("--skip", &steps.skip),
        words("--as-of", steps.as_of.map(|day| day.to_string())),
        flags(&[
            (steps.offline, "--offline"),
            (steps.no_step_cache, "--no-step-cache"),
            (no_needs, "--no-needs"),
        ]),
        words("--network", &steps.network),
        steps.grants.options(),
    ]
    .concat()
}
