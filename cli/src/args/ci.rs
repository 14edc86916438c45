//! Real CI, and clusters.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum, ValueHint};

#[derive(Subcommand)]
pub enum Ci {
    /// Write, beside each workflow, a driver by which GitHub runs its cells under repro
    Init(Init),
    /// Run the cell that a driver's variables describe. Only a driver calls this
    Run,
}

/// A driver remembers these, so they are needed only once.
#[derive(Args)]
pub struct Init {
    /// Change nothing, and exit 1 if a driver is missing or out of date
    #[arg(long)]
    pub check: bool,
    /// The copy of repro's repository whose `actions` folder is used [default: `repro`, beside the project's origin]
    #[arg(long, value_name = "OWNER/REPO@REF", value_parser = repository)]
    pub actions: Option<String>,
    /// Where runners download repro. What is there now is pinned [default: the file `repro` of the release REF]
    #[arg(long, value_name = "URL", value_parser = web_address, value_hint = ValueHint::Url)]
    pub binary_url: Option<String>,
    /// Pin this checksum instead
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    pub binary_sha256: Option<String>,
    /// Pin one of GitHub's actions that drivers use, such as actions/checkout@SHA. An empty REF unpins it
    #[arg(long, value_name = "ACTION@REF", value_parser = github_action)]
    pub uses: Vec<(String, String)>,
    /// Let this job keep its own steps
    #[arg(long, value_name = "JOB")]
    pub native: Vec<String>,
    /// Run this job under repro, though it seems to publish
    #[arg(long, value_name = "JOB")]
    pub sandboxed: Vec<String>,
    /// Which jobs sign in to the team's server with GitHub's ID token [default: sandboxed]
    #[arg(long, value_name = "JOBS")]
    pub id_token: Option<IdToken>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum IdToken {
    /// Those whose steps all run under repro
    Sandboxed,
    /// Also those that keep their steps in some cells, which can then get ID tokens too
    Mixed,
    /// Jobs use the secret REPRO_TOKEN
    None,
}

fn repository(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+-".contains(&byte))
    };
    let is_sound = text.split_once('@').is_some_and(|(name, git_ref)| {
        name.split('/').count() == 2 && name.split('/').chain(git_ref.split('/')).all(is_name)
    });
    is_sound.then(|| text.into()).ok_or("expected OWNER/REPO@REF, such as team/repro@v0.1.0")
}

fn github_action(text: &str) -> Result<(String, String), String> {
    let names = repro_ci::GITHUB_ACTIONS.map(|(name, _)| name);
    let is_sound = |(name, git_ref): &(&str, &str)| {
        names.contains(name) && (git_ref.is_empty() || repository(text).is_ok())
    };
    let (name, git_ref) = text
        .split_once('@')
        .filter(is_sound)
        .ok_or_else(|| format!("expected ACTION@REF, for one of {}", names.join(", ")))?;
    Ok((name.into(), git_ref.into()))
}

fn web_address(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    match url.ok_or("expected an address that starts with https:// or http://")? {
        url if url.password().is_some() => {
            Err("a driver is committed, so its address cannot hold a password")
        }
        url if url.as_str().contains("${{") => Err("the address cannot hold an expression"),
        url => Ok(url.into()),
    }
}

fn checksum(text: &str) -> Result<String, &'static str> {
    let is_sound = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_sound.then(|| text.into()).ok_or("expected 64 hexadecimal digits")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Executor {
    Local,
    Slurm,
}

#[derive(Args)]
#[command(next_help_heading = "Where cells run")]
pub struct Placement {
    /// On this machine, or each as a Slurm job
    #[arg(long, value_enum, default_value = "local")]
    pub executor: Executor,
    /// Slurm's partition
    #[arg(long, value_name = "NAME")]
    pub partition: Option<String>,
    /// Each Slurm job's limit [default: the cell's timeout-minutes and 30 more, else the partition's]
    #[arg(long, value_name = "MINUTES", value_parser = clap::value_parser!(u32).range(1..))]
    pub time_limit: Option<u32>,
    /// One more option for sbatch, such as --sbatch=--mem=16G
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    pub sbatch: Vec<String>,
    /// A folder that the nodes share with this machine [default: repro/slurm under the XDG cache directory]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub spool: Option<PathBuf>,
    /// The store on a node's local disk. %N is the node's name [default: /var/tmp/repro-UID-%N]
    #[arg(long, value_name = "DIR")]
    pub node_store: Option<String>,
}
