//! The command line.

mod bisect;
mod ci;
mod containers;
mod daily;
mod flake;
mod recorded;
mod repeat;
mod storage;
mod team;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};

pub use self::bisect::{Bisect, Pace};
pub use self::ci::{Ci, Executor, IdToken, Init, Placement};
pub use self::containers::{Devices, Export};
pub use self::daily::{Cp, Watch};
use self::daily::{FRESH, REUSE_NEEDS};
pub use self::flake::{Clock, Flake};
pub use self::recorded::{Bundle, Consent, RUN, Resume};
use self::recorded::{HAD_SECRETS, WITH_UNTRACKED};
pub use self::storage::{Artifacts, Cache, CacheCommand, Keyed, Store, size};
pub use self::team::{Provider, Scope, Serve, Storage, Token, TokenCommand, Trust, TrustCommand, duration};

/// Runs cells of unchanged GitHub Actions workflows in sandboxes, without Docker or root.
#[derive(Parser)]
#[command(name = "repro", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

const EXAMPLES: &str = "\
Examples:
  repro cells                       List the cells
  repro build --cell python=3.12    Run one
  repro shell --cell python=3.12    Look around in it
  repro shell last                  Stand where the last run failed
  repro bundle last -o red.repro    Pack that run up, to replay it anywhere";

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// Act as if started in DIR
    #[arg(short = 'C', global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub directory: Option<PathBuf>,
    /// Use this workflow instead of all in .github/workflows
    #[arg(short = 'W', global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub workflows: Vec<PathBuf>,
    /// Print one JSON document; step output moves to standard error
    #[arg(long, global = true)]
    pub json: bool,
    /// The team's server, whose token is in REPRO_TOKEN [default: REPRO_REMOTE]
    #[arg(long, global = true, value_name = "URL", value_hint = ValueHint::Url)]
    pub remote: Option<String>,
    /// Log what repro does and waits for; twice for more [default: REPRO_LOG]
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the cells of the project's workflows
    Cells(Situation),
    /// Run cells, each after the jobs that it needs
    Build(Build),
    /// Open a shell where a run failed, or in a cell's environment
    Shell(Shell),
    /// Run a cell among its kept files each time that you save a file
    Watch(Watch),
    /// Pin the packages of every cell in repro.lock
    Lock(Lock),
    /// Write a cell's environment as an OCI image
    Export(Export),
    /// List or compare the files of layers
    #[command(subcommand)]
    Layer(Layer),
    /// List the project's runs, the newest first
    Runs {
        /// How many to list
        #[arg(long, short = 'n', default_value_t = 20)]
        limit: u32,
    },
    /// Show a run's steps and results
    Show {
        #[arg(help = RUN)]
        run: String,
        /// Show each step's time, processor time, peak memory and downloads, beside the last green run's
        #[arg(long)]
        timings: bool,
    },
    /// Print a run's logs
    Logs {
        #[arg(help = RUN)]
        run: String,
        /// Only this step, by id, name or number
        #[arg(long)]
        step: Option<String>,
    },
    /// Run a recorded run again, offline, and say whether the outcome matched
    Replay {
        #[arg(help = RUN)]
        run: String,
        #[command(flatten)]
        secrets: Secrets,
        #[command(flatten)]
        devices: Devices,
        #[command(flatten)]
        clock: Clock,
    },
    /// Run a cell's tests many times, each with its own seed, and keep the runs that fail
    Flake(Flake),
    /// Go on from a run's failed step, with the working tree's edits
    Resume(Resume),
    /// Show what differs between two runs, the likeliest causes first
    Diff {
        #[arg(help = RUN)]
        before: String,
        /// The same
        after: String,
    },
    /// Find the package or the commit that turned a cell red
    Bisect(Bisect),
    /// Write a run and all that it used into one file
    Bundle(Bundle),
    /// Send a run, its layers and its cache entries to the team's server
    Push {
        #[arg(help = RUN)]
        run: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Take a run and all that it used from the team's server
    Pull {
        /// Its address, or the start of its id
        run: String,
    },
    /// List the artifacts of a run's build, or extract them
    Artifacts(Artifacts),
    /// Copy a file or a folder out of a run
    Cp(Cp),
    /// Save and restore files by key, outside workflows too
    Cache(Cache),
    /// Measure, check or shrink the store
    #[command(subcommand)]
    Store(Store),
    /// Be the team's server
    Serve(Serve),
    /// Make, list or revoke the server's tokens
    Token(Token),
    /// Let CI jobs in to the server without a secret, by their ID tokens
    Trust(Trust),
    /// Run cells under repro on GitHub Actions
    #[command(subcommand)]
    Ci(Ci),
    /// What a node runs for `build --executor slurm`
    #[command(name = repro_runner::slurm::COMMAND, hide = true)]
    SlurmJob { folder: PathBuf },
    /// Try each kernel feature that repro needs, and say how to get any that is missing
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// What those scripts call for the names of cells, steps and runs
    #[command(name = "__complete", hide = true)]
    Complete {
        shell: clap_complete::Shell,
        /// The command line up to the cursor
        line: String,
        /// The part of its last word that bash replaces
        replaced: Option<String>,
    },
    /// Write a man page for each command
    Man {
        #[arg(short, long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        output: PathBuf,
    },
}

const SELECTOR: &str = "A cell's id or name, a job id, or [JOB:]KEY=VALUE[,KEY=VALUE...]";

#[derive(Args)]
pub struct Build {
    #[arg(long = "cell", value_name = "SELECTOR", required_unless_present_any = ["all", "failed"], help = SELECTOR)]
    pub cells: Vec<String>,
    /// Run every cell, or every cell that a selector matches
    #[arg(long)]
    pub all: bool,
    /// Run the cells whose last run was red, or those of them that a selector matches
    #[arg(long)]
    pub failed: bool,
    /// Keep the cell's files, so that the next such run does only what your edits call for
    #[arg(long, conflicts_with_all = ["push", "dry_run", "executor"])]
    pub keep: bool,
    #[arg(long, help = FRESH, conflicts_with_all = ["dry_run", "executor"])]
    pub fresh: bool,
    /// Ignore the job's `if`, and whether its workflow starts on the event
    #[arg(long)]
    pub force: bool,
    /// Send the runs, their layers and their cache entries to the team's server
    #[arg(long, conflicts_with = "offline")]
    pub push: bool,
    #[arg(long, requires = "push", help = HAD_SECRETS)]
    pub had_secrets: bool,
    #[arg(long, requires = "push", help = WITH_UNTRACKED)]
    pub with_untracked: bool,
    /// Leave out the jobs that the cell needs
    #[arg(long)]
    pub no_needs: bool,
    /// Take the results and outputs of those jobs from a JSON file, shaped as the `needs` context is
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub needs: Option<PathBuf>,
    #[arg(long, help = REUSE_NEEDS, conflicts_with_all = ["no_needs", "needs", "dry_run", "executor"])]
    pub reuse_needs: bool,
    /// How many cells run at a time [default: 1, and with Slurm 256]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: Option<u16>,
    /// Go on with a matrix after one of its cells has failed
    #[arg(long)]
    pub no_fail_fast: bool,
    /// Show what would run and what it needs, without the network
    #[arg(long, conflicts_with = "push")]
    pub dry_run: bool,
    /// Write the results as JUnit XML, with a suite for each cell and a case for each step
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with = "dry_run")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    pub situation: Situation,
}

#[derive(Args)]
pub struct Shell {
    #[arg(help = RUN, required_unless_present = "cell")]
    #[arg(conflicts_with_all = ["cell", "Situation", "no_needs", "locked", "as_of", "skip", "network"])]
    pub run: Option<String>,
    #[arg(long, value_name = "SELECTOR", help = SELECTOR)]
    pub cell: Option<String>,
    /// Let a run that came in a bundle fetch what its recording lacks
    #[arg(long, requires = "run", conflicts_with = "offline")]
    pub online: bool,
    /// Run the steps before this one first, and take its variables and directory
    #[arg(long, value_name = "STEP")]
    pub before: Option<String>,
    /// Enter the cell's kept files, once the steps before its tests have seen your edits
    #[arg(long, conflicts_with_all = ["run", "start"])]
    pub keep: bool,
    #[arg(long, help = FRESH, requires = "keep")]
    pub fresh: bool,
    /// Copy what the command changes in the project's files to the working tree
    #[arg(long, requires = "keep", conflicts_with = "rev")]
    pub write_back: bool,
    /// With --before or --keep, leave out the jobs that the cell needs
    #[arg(long)]
    pub no_needs: bool,
    #[arg(long, help = REUSE_NEEDS, conflicts_with_all = ["run", "no_needs"])]
    pub reuse_needs: bool,
    #[command(flatten)]
    pub clock: Clock,
    /// Run this instead of a shell, and exit with its status
    #[arg(last = true)]
    pub command: Vec<String>,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub situation: Situation,
}

#[derive(Args)]
#[command(mut_group("Pace", |group| group.requires("keep_green")))]
pub struct Lock {
    #[arg(long = "cell", value_name = "SELECTOR", help = SELECTOR)]
    pub cells: Vec<String>,
    /// Move these packages or downloads, or all, to their newest versions. 'numpy<2' moves one within that range
    #[arg(long, value_name = "PACKAGE", num_args = 0..)]
    pub update: Option<Vec<String>>,
    /// Run the cells, and take only the updates with which they stay green
    #[arg(long, requires = "update", conflicts_with_all = ["locked", "network", "rev"])]
    pub keep_green: bool,
    #[command(flatten)]
    pub pace: Pace,
    /// Take the pins that this run met
    #[arg(long, value_name = "RUN", conflicts_with_all = ["update", "as_of", "check", "locked", "cells", "rev"])]
    pub from: Option<String>,
    /// Change nothing, and exit 1 if the lock is out of date
    #[arg(long, conflicts_with_all = ["update", "as_of"])]
    pub check: bool,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub situation: Situation,
}

#[derive(Subcommand)]
pub enum Layer {
    /// Print each path of a layer, with its content's digest and its package
    Files {
        /// A layer's digest, as in repro.lock
        layer: String,
    },
    /// List the paths in which two layers differ, and exit 1 if there are any
    Diff {
        /// A layer's digest, or a file that `repro layer files` wrote
        before: String,
        /// The same
        after: String,
    },
}

#[derive(Args)]
pub struct Steps {
    /// Fail rather than add to repro.lock or change it
    #[arg(long)]
    pub locked: bool,
    /// Use only the store
    #[arg(long)]
    pub offline: bool,
    /// Take packages, tools, branches and `ubuntu-latest` as they stood on this day. Only `repro lock` keeps the result
    #[arg(long, value_name = "YYYY-MM-DD", conflicts_with = "locked")]
    pub as_of: Option<jiff::civil::Date>,
    /// Leave out a step, by id, name or number
    #[arg(long, value_name = "STEP")]
    pub skip: Vec<String>,
    /// Run every step, even one whose result is stored
    #[arg(long)]
    pub no_step_cache: bool,
    /// With `host`, steps share the host's network, and nothing is recorded or pinned
    #[arg(long, value_name = "KIND", value_parser = ["recorded", "host"], conflicts_with = "offline")]
    pub network: Option<String>,
    #[command(flatten)]
    pub grants: Grants,
    #[command(flatten)]
    pub secrets: Secrets,
}

#[derive(Args, Default)]
pub struct Grants {
    /// Let requests that write, such as uploads and `git push`, through
    #[arg(long)]
    pub allow_writes: bool,
    /// Send the requests for NAME to that address, as plain HTTP
    #[arg(long = "add-host", value_name = "NAME=ADDRESS:PORT", value_parser = host)]
    pub hosts: Vec<(String, String)>,
    #[command(flatten)]
    pub devices: Devices,
}

#[derive(Args, Default)]
pub struct Secrets {
    /// Set a secret; without a value, it is read from the environment
    #[arg(long = "secret", value_name = "NAME[=VALUE]")]
    pub given: Vec<String>,
    /// Read secrets from a file of NAME=VALUE lines
    #[arg(long = "secret-file", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub files: Vec<PathBuf>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "The commit and the event")]
pub struct Situation {
    /// Use this commit instead of the working tree
    #[arg(long)]
    pub rev: Option<String>,
    /// The event [default: push, or the workflow's first trigger if it has no push]
    #[arg(long, value_name = "NAME")]
    pub event: Option<String>,
    /// A JSON file to lay over the event's payload
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub payload: Option<PathBuf>,
    /// The event's branch, tag or full ref [default: the current branch]
    #[arg(long = "ref", value_name = "REF")]
    pub git_ref: Option<String>,
    /// Set an input of workflow_dispatch or workflow_call
    #[arg(long = "input", value_name = "K=V", value_parser = pair)]
    pub inputs: Vec<(String, String)>,
    /// Set a variable of the `vars` context
    #[arg(long = "var", value_name = "K=V", value_parser = pair)]
    pub vars: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn host(text: &str) -> Result<(String, String), &'static str> {
    let is_plain = |part: &str| !part.is_empty() && !part.contains(['/', '@', '?', '#', ' ']);
    let is_address = |address: &str| {
        address.rsplit_once(':').is_some_and(|(host, port)| is_plain(host) && port.parse::<u16>().is_ok())
    };
    let parts = text
        .split_once('=')
        .filter(|(name, address)| is_plain(name) && !name.contains(':') && is_address(address));
    let (name, address) = parts.ok_or("expected NAME=ADDRESS:PORT, such as files.test=127.0.0.1:8000")?;
    if name.eq_ignore_ascii_case("localhost") {
        return Err("`localhost` is the sandbox's own: choose another name");
    }
    Ok((name.to_lowercase(), address.into()))
}
