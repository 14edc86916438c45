//! Checks the properties that each parser must keep for any input, beyond not panicking. Each function
//! returns whether its input was valid.

#![allow(clippy::unwrap_used)]

mod packages;
mod services;

use repro_cache::remote::{chunk, wire};
use repro_cache::{Content, Store, Tree};
use repro_envs::dockerfile::{Dockerfile, Options};
use repro_model::{Digest, Lock};
use repro_plan::Config;
use repro_recorder::{
    Packets, PythonPage, copy_pack, trim_conda_index, trim_npm_document, yank_newer_versions,
};
use repro_workflow::expr::{self, Context};
use repro_workflow::{Command, Diagnostic, Object};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 19] = [
    ("bundle", bundle),
    ("cargo_page", cargo_page),
    ("config", config),
    ("container", services::container),
    ("dockerfile", dockerfile),
    ("environment_file", packages::environment_file),
    ("expression", expression),
    ("git_packets", git_packets),
    ("index_page", index_page),
    ("lock", lock),
    ("pack", pack),
    ("requirements", packages::requirements),
    ("step_output", step_output),
    ("test_report", test_report),
    ("tree", tree),
    ("unit", services::unit),
    ("versions", packages::versions),
    ("wire", wire),
    ("workflow", workflow),
];

fn context() -> Context<'static> {
    let github: Object =
        [("ref", "refs/heads/main"), ("json", r#"{"a": [1, {"b": null}]}"#)].into_iter().collect();
    Context::new([("github", github)].into_iter().collect())
}

/// Checks that a printed expression parses back to one with the same value.
fn expression(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let scope = &["github", "always", "success", "hashFiles"];
    let parsed = match expr::parse(&text, scope) {
        Ok(parsed) => parsed,
        Err(error) => {
            assert!(text.get(error.range).is_some());
            return false;
        }
    };
    let value = |expr: &expr::Expr| format!("{:?}", expr.evaluate(&context()));
    assert_eq!(value(&expr::parse(&parsed.to_string(), scope).unwrap()), value(&parsed));
    true
}

/// Checks that every diagnostic points into the text, and that no two cells share an id. The text is also
/// read as an action.
fn workflow(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let check = |found: &Diagnostic| assert!(text.get(found.span.range()).is_some(), "{found:?}");
    let parsed = repro_workflow::parse(&text);
    for found in parsed.diagnostics.iter().chain(&repro_workflow::parse_action(&text).1) {
        check(found);
    }
    if let Err(found) = repro_workflow::read_document(&text) {
        check(&found);
    }
    let Some(workflow) = parsed.workflow else { return false };
    let mut ids = std::collections::HashSet::new();
    for job in &workflow.jobs {
        let cells = repro_workflow::cells_of("ci", job, &context()).inspect_err(check).unwrap_or_default();
        assert!(cells.into_iter().all(|cell| ids.insert(cell.id)));
    }
    true
}

/// The text is read as a step file, and each line as a workflow command.
fn step_output(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    for line in text.lines().filter(|line| Command::parse(line).is_some()) {
        assert!(Command::may_start(line.trim_start().as_bytes()));
    }
    let Ok(found) = repro_workflow::assignments(&text).collect::<Result<Vec<_>, _>>() else { return false };
    assert!(
        found.iter().all(|(name, value)| !name.is_empty() && !name.contains('\n') && text.contains(value))
    );
    true
}

fn lock(data: &[u8]) -> bool {
    let text = String::from_utf8_lossy(data);
    let Ok(lock) = Lock::parse(&text).or_else(|_| Lock::parse_merging(&text)) else { return false };
    assert_eq!(Lock::parse(&lock.render()).unwrap(), lock);
    true
}

/// Checks that no path leads out of a tree.
fn tree(data: &[u8]) -> bool {
    let Ok(tree) = Tree::decode(data) else { return false };
    let mut parts = tree.entries().iter().flat_map(|entry| entry.path.components());
    assert!(parts.all(|part| matches!(part, std::path::Component::Normal(_))));
    assert_eq!(Tree::decode(&tree.encode()).unwrap().totals(), tree.totals());
    true
}

/// Wraps the input in a bundle with a valid checksum, since a mutated bundle would never get past that check.
fn bundle(data: &[u8]) -> bool {
    thread_local! {
        static HOME: tempfile::TempDir = tempfile::tempdir().unwrap();
    }
    let home = HOME.with(|home| home.path().to_owned());
    let store = Store::open(&home.join("store")).unwrap();
    let path = home.join("bundle");
    let bytes = [b"repro-bundle 1\n".into(), zstd::bulk::compress(data, 1).unwrap()].concat();
    std::fs::write(&path, [&bytes[..], &Digest::of(&bytes).0].concat()).unwrap();
    let lease = store.lease().unwrap();
    let Ok(run) = lease.read_bundle(&path, &()) else { return false };
    lease.write_bundle(&run, &path, &()).unwrap();
    true
}

/// The input is read as frames of chunks, and as each body of a request.
fn wire(data: &[u8]) -> bool {
    fn body<T: Serialize + DeserializeOwned>(data: &[u8]) -> bool {
        let again = |body: T| serde_json::from_slice::<T>(&serde_json::to_vec(&body).unwrap()).unwrap();
        serde_json::from_slice(data).map(again).is_ok()
    }
    let opens = |frame: chunk::Frame| {
        let Ok(chunk) = chunk::Unpacker::default().open(frame) else { return false };
        assert_eq!(Digest::of(&chunk), frame.digest);
        true
    };
    // `|` does not short-circuit, so every parser sees the input.
    chunk::frames(data).all(|frame| frame.is_ok_and(opens))
        | body::<wire::Digests>(data)
        | body::<wire::NewObject>(data)
        | body::<wire::NewEntry>(data)
        | body::<wire::NewRun>(data)
        | body::<wire::Search>(data)
        | body::<wire::NearSearch>(data)
        | body::<wire::NearMisses>(data)
        | body::<wire::GreenSearch>(data)
        | body::<wire::SharedEntry>(data)
        | body::<wire::SharedRun>(data)
}

fn dockerfile(data: &[u8]) -> bool {
    Dockerfile::parse(&String::from_utf8_lossy(data)).is_ok_and(|file| file.plan(&Options::default()).is_ok())
}

/// The input is a `repro.toml`, which is applied to a cell with a matrix.
fn config(data: &[u8]) -> bool {
    const WORKFLOW: &str = "on: push\njobs: {test: {runs-on: ubuntu-latest, strategy: {matrix: {python: ['3.12']}}, steps: [run: x]}}";
    let read = |_: &std::path::Path| Ok(data.to_vec());
    let Ok(config) = Config::read_with(&read) else { return false };
    let workflow = repro_workflow::parse(WORKFLOW).workflow.unwrap();
    let cell = repro_workflow::cells_of("ci", &workflow.jobs[0], &context()).unwrap().remove(0);
    let matrix: Object = [("python", "3.12")].into_iter().collect();
    config.declared(&cell, &context().with("matrix", matrix), &read).is_ok()
}

/// The input is read as a page of each kind of index. A Python page must list the same files once it is written again.
fn index_page(data: &[u8]) -> bool {
    let url = "http://index.test/simple/a/".parse().unwrap();
    let python = |content_type: &str| {
        let Some(page) = PythonPage::read(data, content_type, &url) else { return false };
        let again = PythonPage::read(&page.body(), content_type, &url).unwrap();
        let releases =
            |page: &PythonPage| Vec::from_iter(page.files().map(|file| (file.project, file.version)));
        assert_eq!(releases(&again), releases(&page));
        true
    };
    python("text/html")
        | python("application/vnd.pypi.simple.v1+json")
        | trim_npm_document(data, &|_| true).is_some()
        | trim_conda_index(data, false, &|_| true).is_ok()
}

/// Checks that a page keeps all its versions in their order.
fn cargo_page(data: &[u8]) -> bool {
    let moment = "2024-01-01T00:00:00Z".parse().unwrap();
    let Some(dated) = yank_newer_versions(data, moment) else { return false };
    let names = |page: &[u8]| {
        let versions = serde_json::Deserializer::from_slice(page).into_iter::<serde_json::Value>();
        Vec::from_iter(versions.map(|version| version.unwrap()["vers"].as_str().map(String::from)))
    };
    assert_eq!(names(dated.as_bytes()), names(data));
    true
}

/// Checks that the reader of streams finds the pack which the reader of whole bodies finds.
fn git_packets(data: &[u8]) -> bool {
    let mut pack = Vec::new();
    let Ok(has_pack) = copy_pack(data, &mut pack) else { return false };
    let mut packets = Packets(data);
    assert_eq!(packets.any(|packet| packet.trim_ascii() == b"packfile"), has_pack);
    assert_eq!(packets.filter_map(|packet| packet.strip_prefix(&[1])).collect::<Vec<_>>().concat(), pack);
    has_pack
}

fn test_report(data: &[u8]) -> bool {
    repro_builtins::read_tests(data).is_ok_and(|tests| !tests.is_empty())
}

/// The input is laid over a pack's bytes by exclusive or. The store must give the object as it was, or an error.
fn pack(data: &[u8]) -> bool {
    thread_local! {
        static PACKED: (tempfile::TempDir, Store, Digest, Vec<u8>) = packed_store();
    }
    PACKED.with(|(home, store, digest, sound)| {
        let mut bytes = sound.clone();
        bytes.iter_mut().zip(data).for_each(|(byte, mask)| *byte ^= mask);
        std::fs::write(only_pack(home), bytes).unwrap();
        // A thread remembers the blocks that it has read, so each input gets a new one.
        let read = || std::io::read_to_string(store.open_object(*digest).ok()?).ok();
        let text = std::thread::scope(|scope| scope.spawn(read).join().unwrap());
        text.inspect(|text| assert_eq!(Digest::of(text), *digest)).is_some()
    })
}

fn only_pack(home: &tempfile::TempDir) -> std::path::PathBuf {
    home.path().join("packs").read_dir().unwrap().next().unwrap().unwrap().path()
}

/// Returns a store with one object, its digest, and the bytes of its pack.
fn packed_store() -> (tempfile::TempDir, Store, Digest, Vec<u8>) {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let batch = lease.packing_batch().unwrap();
    let text: String = (0..200).map(|number| format!("line {number}\n")).collect();
    let (digest, _) = batch.add(text.as_bytes()).unwrap();
    batch.commit(Content::Object(digest)).unwrap();
    drop(lease);
    let bytes = std::fs::read(only_pack(&home)).unwrap();
    (home, store, digest, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This needs no fuzzer, and finds only what lies a few edits away from a seed.
    #[test]
    fn each_target_holds_for_edited_seeds() {
        let rounds = if std::env::var_os("REPRO_FULL_FORMS").is_some() { 20_000 } else { 100 };
        for (name, target) in TARGETS {
            for seed in std::fs::read_dir(format!("seeds/{name}")).unwrap().flatten() {
                let seed = std::fs::read(seed.path()).unwrap();
                let mut random = fastrand::Rng::with_seed(1);
                for _ in 0..rounds {
                    let input =
                        (0..random.usize(1..4)).fold(seed.clone(), |bytes, _| edited(bytes, &mut random));
                    let held = std::panic::catch_unwind(|| target(&input));
                    assert!(held.is_ok(), "{name}: {}", input.escape_ascii());
                }
            }
        }
    }

    /// Replaces a short run of bytes by nothing, by one byte, or by another run.
    fn edited(mut bytes: Vec<u8>, random: &mut fastrand::Rng) -> Vec<u8> {
        let [old, other] = [(); 2].map(|()| {
            let start = random.usize(..=bytes.len());
            start..bytes.len().min(start + random.usize(..12))
        });
        let new = [Vec::new(), vec![random.u8(..)], bytes[other].to_vec()];
        bytes.splice(old, random.choice(new).unwrap());
        bytes
    }

    /// Seeds whose names start with `bad-` must be refused.
    #[test]
    fn each_seed_is_judged_as_its_name_says() {
        for (name, target) in TARGETS {
            for seed in std::fs::read_dir(format!("seeds/{name}")).unwrap().flatten() {
                let is_good = !seed.file_name().to_string_lossy().starts_with("bad-");
                assert_eq!(target(&std::fs::read(seed.path()).unwrap()), is_good, "{:?}", seed.path());
            }
        }
    }
}
