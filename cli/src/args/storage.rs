//! The commands that work on the store.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};

#[derive(Args)]
pub struct Artifacts {
    #[arg(help = super::RUN)]
    pub run: String,
    /// Only this artifact
    #[arg(long)]
    pub name: Option<String>,
    /// Extract each into DIR/NAME/
    #[arg(short, long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub output: Option<PathBuf>,
    /// Replace the files that are in the way
    #[arg(long, requires = "output")]
    pub force: bool,
}

#[derive(Args)]
pub struct Cache {
    #[command(subcommand)]
    pub command: CacheCommand,
    /// Whose entries these are [default: the project's origin URL, else its path]
    #[arg(long, global = true, value_name = "NAME")]
    pub project: Option<String>,
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Save paths under a key
    Save(Keyed),
    /// Restore the paths that were saved under a key, and exit 1 on a miss
    Restore {
        #[command(flatten)]
        keyed: Keyed,
        /// Otherwise take the newest entry whose key starts with this
        #[arg(long = "restore-key", value_name = "PREFIX")]
        restore_keys: Vec<String>,
        /// Only say whether there is an entry
        #[arg(long)]
        lookup_only: bool,
    },
    /// List the project's entries, the newest first
    List {
        /// Those of every project
        #[arg(long)]
        all: bool,
    },
    /// Remove the entries that have a key, on every ref. On the server that takes an admin's token
    Rm { key: String },
    /// Explain the latest lookup of a key
    Why {
        /// A key, or its start
        key: String,
    },
}

#[derive(Args)]
pub struct Keyed {
    /// The entry's name
    #[arg(long)]
    pub key: String,
    /// The branch, tag or full ref whose entries these are [default: the current branch]
    #[arg(long = "ref", value_name = "REF")]
    pub git_ref: Option<String>,
    /// Files, folders or patterns; one that starts with ! excludes. A restore needs the list of its save
    #[arg(required = true, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub paths: Vec<String>,
}

#[derive(Subcommand)]
pub enum Store {
    /// Show the logical and the real size, by kind and by project
    Stats,
    /// Check all content against its digests, and exit 1 if any is damaged
    Verify {
        /// Drop what is damaged, and whatever depends on it
        #[arg(long)]
        repair: bool,
    },
    /// Delete what nothing uses, and evict the least recently used down to a size
    Gc {
        /// Such as 20GB or 512MiB [default: REPRO_MAX_SIZE, else 50GB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_size: Option<u64>,
    },
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let parsed = text.trim().parse::<bytesize::ByteSize>();
    parsed.map(|size| size.0).map_err(|_| "expected a size such as 20GB or 512MiB")
}
