//! The disk space that the store takes, beside archives of the same files and beside what differs.

use std::path::Path;

use repro_cache::{Store, Tree};
use repro_model::Lock;

use crate::cold::{IMPORT, store_with_base, workflow};
use crate::measure::{once, shell};
use crate::{cache, commit, project, repro};

/// Measures the megabytes that these paths take. An inode counts once.
fn megabytes(folder: &Path, paths: &str) -> f64 {
    let output = shell(folder, &format!("du -scB1 {paths} | tail -1 | cut -f1")).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse::<f64>().unwrap() / 1e6
}

/// Returns by how many megabytes a command makes a store grow. Spares do not count, since they only use free space.
fn growth(store: &Path, project: &Path, arguments: &str, expected: &str) -> f64 {
    let size = || {
        // The index's log is of no lasting size, so it is folded in first.
        let index = rusqlite::Connection::open(store.join("index.sqlite")).unwrap();
        index.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        megabytes(store, ".")
    };
    Store::open(store).unwrap();
    let before = size();
    once(repro(project, arguments).env("REPRO_HOME", store).env("REPRO_NO_BACKGROUND", "1"), 0, expected);
    size() - before
}

fn archived(folder: &Path, paths: &str) -> f64 {
    let scratch = tempfile::tempdir().unwrap();
    once(
        shell(folder, &format!(r#"tar --posix -cf "$0/all" --use-compress-program zstdmt {paths}"#))
            .arg(scratch.path()),
        0,
        "",
    );
    megabytes(scratch.path(), "all")
}

fn print(what: &str, ours: f64, peer: &str, theirs: f64) {
    println!("| {what} | {ours:.1} MB | {peer} | {theirs:.1} MB | {:.2} |", ours / theirs);
}

fn entry(what: &str, folder: &Path, path: &str) {
    let store = tempfile::tempdir().unwrap();
    let ours =
        growth(store.path(), folder, &format!("cache save --key k --project bench {path}"), "Cache saved");
    print(what, ours, "Its `tar.zst`", archived(folder, path));
}

pub fn run() {
    println!(
        "\n| Stored | The store grows by | Beside | Which takes | Times as much |\n|---|---|---|---|---|"
    );
    let work = tempfile::tempdir().unwrap();
    cache::write(work.path(), 0..cache::FILES, 0);
    entry("A cache of 1 GB in 30,000 files", work.path(), "out");

    let matrix = "strategy: {matrix: {numpy: ['2.2', '2.3']}}";
    let cells = project(&workflow(matrix, &format!("python -c \"{IMPORT}\"")));
    let config = "[[env]]\npython = '3.11'\nconda = ['numpy=${{ matrix.numpy }}']\n";
    std::fs::write(cells.path().join("repro.toml"), config).unwrap();
    let store = store_with_base();
    let build =
        |numpy| growth(store.path(), cells.path(), &format!("build --cell numpy={numpy}"), "answer 42");
    let environments = || {
        let lock = Lock::parse(&std::fs::read_to_string(cells.path().join("repro.lock")).unwrap()).unwrap();
        Vec::from_iter(
            lock.layers.into_iter().filter(|(key, _)| key.starts_with("conda")).map(|(_, layer)| layer),
        )
    };
    build("2.2");
    let first = environments().remove(0);
    let ours = build("2.3");
    let second = environments().into_iter().find(|layer| layer.digest != first.digest).unwrap();
    let [old, new]: [Tree; 2] = [&first, &second]
        .map(|layer| Store::open(store.path()).unwrap().read_tree(layer.digest.unwrap().0).unwrap());
    let files = new.beyond(&old).filter_map(|entry| entry.node.object()).map(|(_, size)| size);
    let packages = second
        .packages
        .iter()
        .filter(|package| !first.packages.contains(package))
        .map(|package| package.size);
    let differing = files.chain(packages).sum::<u64>() as f64 / 1e6;
    print("A second environment, with another NumPy", ours, "The files and packages that differ", differing);

    let environment = store.path().join("layers").join(second.digest.unwrap().0.hex());
    entry("A cache of that environment's files", &environment, "opt");

    let sources =
        project(&workflow("", "exit 0").replace("- run", "- uses: actions/checkout@v4\n      - run"));
    growth(store.path(), sources.path(), "build --cell test", "");
    once(shell(&sources, r#"cp -r "$0"/opt/conda/envs/*/lib/python3.11 sources; find -name __pycache__ -prune -exec rm -r {} +"#).arg(&environment), 0, "");
    commit(sources.path());
    let ours = growth(store.path(), sources.path(), "build --cell test", "");
    once(shell(&work, r#"git clone -q --depth 1 "file://$0" clone"#).arg(sources.path()), 0, "");
    print(
        "A record whose checkout is Python's library",
        ours,
        "The `tar.zst` of a shallow clone",
        archived(work.path(), "clone"),
    );
}
