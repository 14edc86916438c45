//! Packs: what goes in comes out, through collections and damage.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use repro_cache::{Batch, Content, Entry, Error, LAYER_MTIME, Lease, Node, Store, Tree, folder_size};
use repro_model::{Digest, LayerId};

const MIB: usize = 1 << 20;

/// Returns bytes that do not compress, and that are the same for the same seed as far as they go.
fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size.next_multiple_of(8)];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.truncate(size);
    bytes
}

/// Stores the files as a tree, with their positions as names.
fn commit(batch: Batch, files: &[Vec<u8>]) -> Digest {
    let entry = |(position, content): (usize, &Vec<u8>)| {
        let (digest, size) = batch.add(content.as_slice()).unwrap();
        Entry::new(position.to_string(), Node::File { mode: 0o644, size, digest, crc: None })
    };
    let tree = batch.add_tree(&Tree::new(files.iter().enumerate().map(entry).collect()).unwrap()).unwrap();
    batch.commit(Content::Tree(tree)).unwrap();
    tree
}

fn save(store: &Store, name: &str, files: &[Vec<u8>]) -> Digest {
    let lease = store.lease().unwrap();
    let tree = commit(lease.packing_batch().unwrap(), files);
    lease.set_name(name, Content::Tree(tree)).unwrap();
    tree
}

fn files_of(lease: &Lease, tree: Digest) -> Result<Vec<Vec<u8>>, Error> {
    let copy = lease.directory("copy")?;
    lease.copy_tree(tree, &copy, LAYER_MTIME)?;
    Ok((0..).map_while(|position| fs::read(copy.join(format!("{position}"))).ok()).collect())
}

fn packs(home: &Path) -> Vec<PathBuf> {
    home.join("packs").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn packed_bytes(home: &Path) -> usize {
    packs(home).iter().map(|pack| pack.metadata().unwrap().len() as usize).sum()
}

#[test]
fn small_files_are_compressed_together() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let files: Vec<Vec<u8>> = (0..500).map(|seed| [noise(0, 2000), noise(seed, 20)].concat()).collect();
    let tree = save(&store, "a", &files);
    assert!(packed_bytes(home.path()) < 30_000, "{}", packed_bytes(home.path()));
    assert_eq!(files_of(&store.lease().unwrap(), tree).unwrap(), files);
}

#[test]
fn an_edit_of_a_large_file_stores_only_the_chunks_around_it_and_any_part_can_be_read() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let mut large = noise(1, 12 * MIB);
    save(&store, "a", &[large.clone()]);
    large.splice(5 * MIB..5 * MIB, *b"inserted");
    save(&store, "b", &[large.clone()]);
    assert!(packed_bytes(home.path()) < 14 * MIB);
    let mut object = store.open_checked(Digest::of(&large)).unwrap();
    for start in [9 * MIB + 1, 0, 5 * MIB - 3, large.len() - MIB] {
        let mut part = vec![0; MIB];
        object.seek(SeekFrom::Start(start as u64)).and_then(|_| object.read_exact(&mut part)).unwrap();
        assert!(part == large[start..][..MIB], "{start}");
    }
}

#[test]
fn a_collection_leaves_no_byte_of_what_is_gone_and_an_open_object_follows_its_chunks() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let [kept, gone, large] = [(1, 1000), (2, 100), (3, 3 * MIB)].map(|(seed, size)| noise(seed, size));
    save(&store, "a", &[kept.clone(), gone.clone(), large.clone()]);
    save(&store, "a", &[kept.clone(), large.clone()]);
    let has_gone = || {
        packs(home.path())
            .iter()
            .any(|pack| memchr::memmem::find(&fs::read(pack).unwrap(), &gone[30..70]).is_some())
    };
    assert!(has_gone());
    let open = [&kept, &large].map(|content| (store.open_object(Digest::of(content)).unwrap(), content));
    store.collect(u64::MAX).unwrap();
    assert!(!has_gone());
    assert_eq!(store.stats().unwrap().unused_bytes, 0);
    for (object, content) in open {
        assert_eq!(Digest::of_reader(object).unwrap().0, Digest::of(content));
    }
}

#[test]
fn damage_to_a_pack_is_found_and_its_content_is_stored_anew() {
    let flip = |pack: &Path| {
        let mut bytes = fs::read(pack).unwrap();
        bytes[500] ^= 1;
        fs::write(pack, bytes).unwrap();
    };
    let truncate = |pack: &Path| fs::File::options().write(true).open(pack).unwrap().set_len(500).unwrap();
    let remove = |pack: &Path| fs::remove_file(pack).unwrap();
    for spoil in [flip, truncate, remove] {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let files = [noise(1, 1000), Vec::new(), noise(2, 3 * MIB)];
        let tree = save(&store, "a", &files);
        spoil(&packs(home.path())[0]);
        assert!(matches!(files_of(&store.lease().unwrap(), tree), Err(Error::Damaged(_))));
        let verdict = store.verify(true, &()).unwrap();
        assert_eq!((verdict.broken.len(), verdict.left), (1, 0));
        save(&store, "a", &files);
        assert_eq!(store.verify(false, &()).unwrap().left, 0);
        assert!(files_of(&store.lease().unwrap(), tree).unwrap() == files);
    }
}

#[test]
fn a_layer_may_have_packed_files() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    save(&store, "a", &[noise(1, 100)]);
    let lease = store.lease().unwrap();
    let layer = commit(lease.batch().unwrap(), &[noise(2, 100), noise(1, 100)]);
    assert_eq!(fs::read(lease.checkout(LayerId(layer)).unwrap().join("1")).unwrap(), noise(1, 100));
}

/// Gives the seed and the size of each file.
fn any_files() -> impl Strategy<Value = Vec<(u64, usize)>> {
    let sizes = vec![0, 1, 5000, 256 << 10, 700_000, MIB, MIB + 1, 2 * MIB + 12_345];
    prop::collection::vec((0..3_u64, prop::sample::select(sizes)), 0..4)
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn named_trees_survive_any_saves_and_collections(steps in prop::collection::vec(("[ab]", any_files(), any::<bool>()), 1..6)) {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let mut named = BTreeMap::new();
        for (name, files, collects) in steps {
            let files = Vec::from_iter(files.into_iter().map(|(seed, size)| noise(seed, size)));
            named.insert(name.clone(), (save(&store, &name, &files), files));
            if collects {
                let counted = store.collect(u64::MAX).unwrap().bytes;
                prop_assert!(counted.abs_diff(folder_size(&home.path().join("packs"))) < 50_000);
            }
            for (tree, files) in named.values() {
                prop_assert!(files_of(&store.lease().unwrap(), *tree).unwrap() == *files);
            }
        }
        prop_assert_eq!(store.verify(false, &()).unwrap().left, 0);
        store.collect(0).unwrap();
        prop_assert_eq!(packs(home.path()), Vec::<PathBuf>::new());
    }
}
