//! Capturing folders that others own, and restoring among their files.

#![allow(clippy::unwrap_used)]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use repro_cache::{Captured, Choice, Lease, Mtime, Node, Place, Stamps, Store, Target, Tree};
use repro_model::Digest;

fn place(folder: &Path) -> Place {
    Place { directory: fs::File::open(folder).unwrap().into(), name: ".".into(), shown: folder.into() }
}

fn capture(lease: &Lease, folder: &Path, known: Stamps) -> (Tree, Captured) {
    let mut capture = lease.capture(known, &()).unwrap();
    capture.with_hard_links = true;
    capture.add(&place(folder), "".as_ref(), &|_, _| Choice { keep: true, descend: true }).unwrap();
    let captured = capture.finish().unwrap();
    (lease.store().read_tree(captured.tree).unwrap(), captured)
}

fn restore(lease: &Lease, tree: &Tree, folder: &Path) -> repro_cache::Result<Stamps> {
    lease.restore(tree, &[Target { top: PathBuf::new(), place: place(folder) }], &Stamps::default(), &())
}

#[test]
fn a_file_that_changes_twice_in_one_tick_is_seen_to_change() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let mut known = Stamps::default();
    let folder = lease.directory("files").unwrap();
    let write = |content: &str| {
        fs::write(folder.join("file"), content).unwrap();
        Mtime { seconds: 1, nanoseconds: 0 }.apply(&folder.join("file")).unwrap();
    };
    for round in 100..300 {
        // The second change follows the reading at once, with the same size and mtime.
        write(&format!("a{round}"));
        let mut first = lease.capture(known, &()).unwrap();
        first.add(&place(&folder), "".as_ref(), &|_, _| Choice { keep: true, descend: true }).unwrap();
        write(&format!("b{round}"));
        let (tree, second) = capture(&lease, &folder, first.finish().unwrap().stamps);
        assert_eq!(tree.objects().next().unwrap().0, Digest::of(format!("b{round}")));
        known = second.stamps;
    }
}

#[derive(Debug, Clone)]
enum Thing {
    File(u32, Vec<u8>),
    Directory(u32),
    /// A link to a folder outside.
    Link,
}

type Things = Vec<(Vec<&'static [u8]>, Thing, Mtime)>;

fn things() -> impl Strategy<Value = Things> {
    let name = prop::sample::select(vec![&b"a"[..], b"a-b", b"\xff\xfe", b"new\nline"]);
    let thing = prop_oneof![
        (0..0o1000_u32, prop::collection::vec(any::<u8>(), 0..20))
            .prop_map(|(mode, bytes)| Thing::File(mode | 0o400, bytes)),
        (0..0o100_u32).prop_map(|mode| Thing::Directory(mode | 0o700)),
        Just(Thing::Link),
    ];
    let mtime = (-1000..4_000_000_000_i64, 0..1_000_000_000_u32)
        .prop_map(|(seconds, nanoseconds)| Mtime { seconds, nanoseconds });
    prop::collection::vec((prop::collection::vec(name, 1..4), thing, mtime), 0..16)
}

/// Makes those of the things that have a free place, and returns them.
fn make(things: Things, folder: &Path, outside: &Path) -> Vec<(PathBuf, Thing, Mtime)> {
    let mut made: Vec<(PathBuf, Thing, Mtime)> = Vec::new();
    for (names, thing, mtime) in things {
        let within: PathBuf = names.into_iter().map(OsStr::from_bytes).collect();
        let path = folder.join(&within);
        if path.ancestors().any(|above| above.is_symlink() || above.is_file()) || path.exists() {
            continue;
        }
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let set_mode = |mode| fs::set_permissions(&path, fs::Permissions::from_mode(mode));
        match &thing {
            Thing::File(mode, bytes) => fs::write(&path, bytes).and_then(|()| set_mode(*mode)),
            Thing::Directory(mode) => fs::create_dir(&path).and_then(|()| set_mode(*mode)),
            Thing::Link => symlink(outside, &path),
        }
        .unwrap();
        made.push((within, thing, mtime));
    }
    made.iter().for_each(|(within, _, mtime)| mtime.apply(&folder.join(within)).unwrap());
    made
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_folder_comes_back_as_it_was_and_no_link_leads_a_write_outside(
        saved in things(),
        present in things(),
        links in prop::collection::vec(any::<(prop::sample::Index, bool)>(), 0..4),
    ) {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let [source, empty, used, outside] = ["source", "empty", "used", "outside"].map(|name| lease.directory(name).unwrap());
        let made = make(saved, &source, &outside);
        // Equal files that are no links of each other must stay apart.
        let files: Vec<_> = made.iter().filter(|(_, thing, _)| matches!(thing, Thing::File(..))).collect();
        let mut names = Vec::new();
        for (number, (choice, is_copy)) in links.into_iter().enumerate().filter(|_| !files.is_empty()) {
            let (original, _, mtime) = choice.get(&files);
            let [first, second] = ["first", "second"].map(|kind| PathBuf::from(format!("{kind}{number}")));
            match is_copy {
                true => fs::copy(source.join(original), source.join(&first)).and_then(|_| mtime.apply(&source.join(&first))),
                false => fs::hard_link(source.join(original), source.join(&first)),
            }.unwrap();
            fs::hard_link(source.join(&first), source.join(&second)).unwrap();
            names.extend([original.clone(), first, second]);
        }
        let same_files = |folder: &Path| {
            let inodes: Vec<u64> = names.iter().map(|name| folder.join(name).metadata().unwrap().ino()).collect();
            inodes.iter().map(|inode| inodes.iter().position(|other| other == inode)).collect::<Vec<_>>()
        };
        let (tree, captured) = capture(&lease, &source, Stamps::default());
        for (path, thing, mtime) in made {
            let entry = tree.get(&path).unwrap();
            prop_assert_eq!(entry.mtime, Some(mtime));
            let is_right = match (&entry.node, thing) {
                (Node::File { mode, digest, .. }, Thing::File(wanted, bytes)) => (u32::from(*mode), *digest) == (wanted, Digest::of(bytes)),
                (Node::Directory { mode, .. }, Thing::Directory(wanted)) => u32::from(*mode) == wanted,
                (node, thing) => matches!(thing, Thing::Link) && *node == Node::Link(outside.clone()),
            };
            prop_assert!(is_right, "{:?}", entry);
        }
        let stamps = restore(&lease, &tree, &empty).unwrap();
        prop_assert_eq!(&capture(&lease, &empty, Stamps::default()).0, &tree);
        prop_assert_eq!(capture(&lease, &empty, stamps).1.hashed.files, 0);
        prop_assert_eq!(same_files(&empty), same_files(&source));
        restore(&lease, &tree, &empty).unwrap();
        prop_assert_eq!(&capture(&lease, &empty, Stamps::default()).0, &tree);
        let copy = lease.directory("copy").unwrap();
        lease.copy_tree(captured.tree, &copy, repro_cache::LAYER_MTIME).unwrap();
        prop_assert_eq!(same_files(&copy), same_files(&source));

        // Among other files, all arrives or nothing does.
        make(present, &used, &outside);
        let nodes = |tree: &Tree| tree.entries().iter().map(|entry| (entry.path.clone(), entry.node.clone())).collect::<Vec<_>>();
        let before = capture(&lease, &used, Stamps::default()).0;
        let expected = if restore(&lease, &tree, &used).is_ok() { before.overlaid(tree).unwrap() } else { before };
        prop_assert_eq!(nodes(&capture(&lease, &used, Stamps::default()).0), nodes(&expected));
        prop_assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }
}
