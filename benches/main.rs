//! Times `repro` beside its peers. `cargo bench --bench benches [-- NAME...]` runs all, or some. With `--large`,
//! those that have a size run at ten times that. `REPRO_BENCH_PROGRAM` names another build to measure, such as a release's.

#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod bisect;
mod cache;
mod chart;
mod checkout;
mod cold;
mod compile;
mod compiler_cache;
mod first_step;
mod image;
mod kept;
mod measure;
mod pages;
mod peers;
mod recorder;
mod refusals;
mod server;
mod service;
mod sizes;
mod warm_cell;

use std::path::Path;
use std::process::Command;

fn main() {
    let benches: [(&str, fn()); _] = [
        ("enter", warm_cell::enter),
        ("warm-cell", warm_cell::run),
        ("crowded", warm_cell::crowded),
        ("ready", warm_cell::ready),
        ("stored", recorder::stored),
        ("bisect", bisect::run),
        ("cache", cache::run),
        ("checkout", checkout::run),
        ("compile", compile::run),
        ("compiler-cache", compiler_cache::run),
        ("kept", kept::run),
        ("recorder", recorder::run),
        ("cold-base", cold::base),
        ("cold-conda", cold::conda),
        ("first-step", first_step::run),
        ("image", image::run),
        ("service", service::run),
        ("refusals", refusals::run),
        ("sizes", sizes::run),
        // These come last, because a child's peak memory is never less than what this process has held.
        ("server", server::run),
        ("pages", pages::run),
    ];
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    assert!(wanted.iter().all(|name| benches.iter().any(|(known, _)| known == name)), "no such benchmark");
    peers::from_debian("zstd mmdebstrap skopeo umoci docker-registry nginx");
    println!("{}", measure::HEADING);
    for (_, run) in
        benches.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name))
    {
        run();
    }
    let chart = kept().join("performance.svg");
    std::fs::write(&chart, chart::draw(&measure::RESULTS.lock().unwrap())).unwrap();
    println!("\nThe chart is {}", chart.display());
}

fn scale() -> usize {
    if std::env::args().any(|argument| argument == "--large") { 10 } else { 1 }
}

/// Returns the folder that keeps the store and the peers between runs.
fn kept() -> &'static Path {
    env!("CARGO_TARGET_TMPDIR").as_ref()
}

fn repro(project: &Path, arguments: &str) -> Command {
    let mut command =
        Command::new(std::env::var_os("REPRO_BENCH_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_repro").into()));
    command.args(arguments.split(' ')).current_dir(project).env("REPRO_HOME", kept().join("store"));
    // The figures are for Debian, as those of the peers are.
    command.envs(["REPRO_UBUNTU_MIRROR", "REPRO_UBUNTU_SNAPSHOTS"].map(|name| (name, "http://127.0.0.1:9")));
    command
}

/// Creates a repository with this workflow in its one commit.
fn project(workflow: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join(".github/workflows")).unwrap();
    std::fs::write(folder.path().join(".github/workflows/ci.yml"), workflow).unwrap();
    commit(folder.path());
    folder
}

fn commit(project: &Path) {
    let script = "git init -qb main && git add -A && git -c gc.auto=0 -c user.name=Bench -c user.email=bench@localhost commit -qm next";
    measure::once(&mut measure::shell(project, script), 0, "");
}
