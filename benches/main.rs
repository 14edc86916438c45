//! Times `repro` beside its peers. `cargo bench --bench benches [-- NAME]` runs all, or one.

#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod cache;
mod cold;
mod measure;
mod recorder;
mod refusals;
mod server;
mod warm_cell;

use std::path::Path;
use std::process::Command;

fn main() {
    let benches: [(&str, fn()); _] = [
        ("recorder", recorder::run),
        ("cache", cache::run),
        ("warm-cell", warm_cell::run),
        ("refusals", refusals::run),
        ("cold-base", cold::base),
        ("cold-conda", cold::conda),
        ("sharing", cold::sharing),
        // Last, since a child's peak memory is never less than what this process has held.
        ("server", server::run),
    ];
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    assert!(wanted.iter().all(|name| benches.iter().any(|(known, _)| known == name)), "no such benchmark");
    for (name, run) in
        benches.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name))
    {
        println!("\n## {name}\n");
        run();
    }
}

/// Kept between runs, for the store and for peers.
fn kept() -> &'static Path {
    env!("CARGO_TARGET_TMPDIR").as_ref()
}

fn repro(project: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_repro"));
    command.args(arguments.split(' ')).current_dir(project).env("REPRO_HOME", kept().join("store"));
    command
}

/// A repository with this workflow in its one commit.
fn project(workflow: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join(".github/workflows")).unwrap();
    std::fs::write(folder.path().join(".github/workflows/ci.yml"), workflow).unwrap();
    let script = "git init -qb main && git add -A && git -c user.name=Bench -c user.email=bench@localhost commit -qm first";
    measure::once(Command::new("sh").args(["-c", script]).current_dir(&folder), 0, "");
    folder
}
