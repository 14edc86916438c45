//! Trees, publishing, leases and checkouts, on a real filesystem.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use repro_cache::{Content, Entry, Error, LAYER_MTIME, Lease, Node, Ownership, Store, Tree};
use repro_model::{Digest, IdMap, IdRange, LayerId};

const DIRECTORY: Node = Node::Directory { mode: 0o755, opaque: false };

fn file(content: &str) -> Node {
    Node::File { mode: 0o644, size: content.len() as u64, digest: Digest::of(content), crc: None }
}

fn tree<'a>(entries: impl IntoIterator<Item = (&'a str, Node)>) -> Result<Tree, Error> {
    Tree::new(entries.into_iter().map(|(path, node)| Entry::new(path, node)).collect())
}

fn publish(lease: &Lease, tree: &Tree, contents: &[&str]) -> Digest {
    let batch = lease.batch().unwrap();
    for content in contents {
        batch.add(content.as_bytes()).unwrap();
    }
    let digest = batch.add_tree(tree).unwrap();
    batch.commit(Content::Tree(digest)).unwrap();
    digest
}

#[test]
fn the_encoding_of_format_1_is_fixed() {
    let opaque = Node::Directory { mode: 0o755, opaque: true };
    let tree =
        tree([("d/f", file("x")), ("d", opaque), ("gone", Node::Deleted), ("l", Node::Link("d".into()))])
            .unwrap();
    let expected = [
        &b"repro-tree 1\n"[..],
        b"\x01d\x00\x01\xed\x03\x01",
        b"\x03d/f\x00\x00\xa4\x03\x01",
        &Digest::of("x").0,
        b"\x00\x04gone\x00\x03",
        b"\x01l\x00\x02\x01d",
    ];
    assert_eq!(tree.encode(), expected.concat());
    assert!(matches!(Tree::decode(b"repro-tree 4\n"), Err(Error::NewerFormat { found: 4, .. })));
}

#[test]
fn only_a_tree_with_hard_links_has_format_2_and_they_must_fit() {
    let plain = tree([("a", file("x")), ("b", file("x")), ("c", file("x")), ("d", file("y"))]).unwrap();
    let linking = |names: [&str; 2]| plain.clone().with_hard_links([names.map(Into::into).into()]).unwrap();
    assert_eq!(linking(["a", "d"]).encode(), plain.encode());
    let encoded = |links: &[u8]| [b"repro-tree 2\n", links, &plain.encode()[13..]].concat();
    assert_eq!(linking(["c", "a"]).encode(), encoded(&[1, 2, 0]));
    assert_eq!(Tree::decode(&encoded(&[1, 2, 0])).unwrap(), linking(["a", "c"]));
    for links in [&[0][..], &[1, 0, 1], &[1, 3, 0], &[1, 9, 0], &[2, 1, 0, 2, 1], &[2, 1, 0, 1, 0]] {
        assert!(matches!(Tree::decode(&encoded(links)), Err(Error::InvalidTree(_))), "{links:?}");
    }
}

#[test]
fn a_tree_that_could_reach_outside_is_invalid() {
    let link = Node::Link("/".into());
    for entries in [
        vec![("../a", file(""))],
        vec![("/a", file(""))],
        vec![("", DIRECTORY)],
        vec![("a", DIRECTORY), ("a/../b", file(""))],
        vec![("a", DIRECTORY), ("a/.", link.clone())],
        vec![("a", link.clone()), ("a/b", file(""))],
        vec![("a", link), ("a", DIRECTORY), ("a/b", file(""))],
        vec![("a/b", file(""))],
        vec![("a", DIRECTORY), ("a/b", DIRECTORY), ("a/bc/d", file(""))],
        vec![("a", DIRECTORY), ("ab/c", file(""))],
    ] {
        assert!(matches!(tree(entries.clone()), Err(Error::InvalidTree(_))), "{entries:?}");
    }
}

#[test]
fn collection_deletes_a_tree_before_its_files() {
    use rustix::fs::inotify;
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let names: Vec<String> = (0..200).map(|number| number.to_string()).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let whole = tree(names.iter().map(|name| (*name, file(name)))).unwrap();
    let digest = publish(&store.lease().unwrap(), &whole, &names);

    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    for folder in home.path().join("objects").read_dir().unwrap() {
        inotify::add_watch(&watcher, folder.unwrap().path(), inotify::WatchFlags::DELETE).unwrap();
    }
    store.collect(0).unwrap();
    let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(&watcher, &mut buffer);
    let deleted: Vec<_> = std::iter::from_fn(|| Some(events.next().ok()?.file_name()?.to_owned())).collect();
    assert_eq!((deleted.len(), deleted[0].to_str().unwrap()), (201, &digest.hex()[2..]));
}

#[test]
fn nothing_appears_before_a_commit() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let batch = lease.batch().unwrap();
    batch.add(&b"one"[..]).unwrap();
    drop(batch);
    assert!(matches!(store.read_object(Digest::of("one")), Err(Error::Missing(_))));
}

#[test]
fn no_inode_is_in_two_places_and_the_first_checkout_copies_nothing() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let trees = [tree([("a", file("same")), ("b", file("same"))]), tree([("c", file("same"))])];
    let [first, second] =
        trees.map(|tree| lease.checkout(LayerId(publish(&lease, &tree.unwrap(), &["same"]))).unwrap());
    let files = [first.join("a"), first.join("b"), second.join("c")].map(|path| fs::metadata(path).unwrap());
    assert_eq!(files.iter().map(MetadataExt::ino).collect::<HashSet<_>>().len(), 3);
    assert_eq!(files.each_ref().map(MetadataExt::nlink), [2, 1, 1]);
    assert!(files.iter().all(|file| file.mtime() == LAYER_MTIME.seconds));
}

#[test]
fn checkouts_share_an_inode_only_at_the_same_path_with_the_same_mode() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let program = Node::File { mode: 0o755, size: 4, digest: Digest::of("mode"), crc: None };
    let trees = [
        tree([("mode", file("mode")), ("moved", file("moved")), ("same", file("same"))]),
        tree([("elsewhere", file("moved")), ("mode", program), ("same", file("same"))]),
    ];
    let contents = ["mode", "moved", "same"];
    let [first, second] =
        trees.map(|tree| lease.checkout(LayerId(publish(&lease, &tree.unwrap(), &contents))).unwrap());
    let links = ["elsewhere", "mode", "same"].map(|name| second.join(name).metadata().unwrap().nlink());
    assert_eq!(links, [1, 1, 3]);
    assert_eq!(first.join("mode").metadata().unwrap().mode() & 0o777, 0o644);
}

#[test]
fn a_compressed_file_has_no_other_name_so_that_gunzip_takes_it() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let layer = publish(&lease, &tree([("a.gz", file("a"))]).unwrap(), &["a"]);
    assert_eq!(lease.checkout(LayerId(layer)).unwrap().join("a.gz").metadata().unwrap().nlink(), 1);
}

#[test]
fn whichever_checkout_comes_first_takes_an_object_and_the_other_is_not_changed_by_it() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("SKIPPED: only root can give files away");
    }
    let range = IdRange { own: 0, first: 100_000 };
    let ownership = Ownership::Real { ids: IdMap { uids: range, gids: range }, of_runner: &["runners"] };
    let with_mode = |content: &str, mode| Node::File {
        mode,
        size: content.len() as u64,
        digest: Digest::of(content),
        crc: None,
    };
    let names = ["roots", "runners", "secret", "setuid"];
    let whole = tree(
        names
            .into_iter()
            .zip([0o644, 0o644, 0o600, 0o4755])
            .map(|(name, mode)| (name, with_mode(name, mode))),
    )
    .unwrap();
    for is_owned_first in [true, false] {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let layer = LayerId(publish(&lease, &whole, &names));
        if !is_owned_first {
            lease.checkout(layer).unwrap();
        }
        let owned = lease.checkout_with_owners(layer, ownership).unwrap().remove(0).path;
        assert_eq!(home.path().join("layers").read_dir().unwrap().count(), usize::from(!is_owned_first));
        let plain = lease.checkout(layer).unwrap();
        let found = |folder: &PathBuf| names.map(|name| folder.join(name).metadata().unwrap());
        assert_eq!(found(&plain).map(|file| file.uid()), [0; 4]);
        assert_eq!(found(&owned).map(|file| file.uid()), [100_000, 0, 100_000, 100_000]);
        assert_eq!(found(&owned).map(|file| file.mode() & 0o7777), [0o644, 0o644, 0o600, 0o4755]);
        let links = if is_owned_first { [2, 2, 1, 1] } else { [1, 3, 1, 1] };
        assert_eq!(found(&owned).map(|file| file.nlink()), links);

        lease.set_name("layer/one", Content::Tree(layer.0)).unwrap();
        drop(lease);
        assert_eq!(store.verify(false, &()).unwrap().left, 0);
        fs::write(owned.join("secret"), "cut").unwrap();
        assert_eq!(store.verify(false, &()).unwrap().damaged_checkouts, [layer.0]);
        store.collect(0).unwrap();
        assert!(!owned.exists(), "it would keep the content of an evicted layer on the disk");
    }
}

#[test]
fn collection_spares_what_is_named_or_leased() {
    let home = tempfile::tempdir().unwrap();
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    let [named, leased] =
        ["named", "leased"].map(|name| publish(&lease, &tree([("f", file(name))]).unwrap(), &[name]));
    lease.set_name("kept", Content::Tree(named)).unwrap();
    let checkout = lease.checkout(LayerId(leased)).unwrap();
    assert_eq!(store.collect(u64::MAX).unwrap().freed_bytes, 0);
    let batch = lease.batch().unwrap();
    assert!(store.keep_within(0, jiff::Timestamp::now()).unwrap().is_none());
    drop(batch);

    drop(lease);
    store.collect(u64::MAX).unwrap();
    assert!(matches!(store.read_object(Digest::of("leased")), Err(Error::Missing(_))));
    assert!(!checkout.exists());
    assert_eq!(store.read_object(Digest::of("named")).unwrap(), b"named");
}

#[test]
fn many_writers_share_a_new_store() {
    let home = tempfile::tempdir().unwrap();
    let write = |number: usize| {
        let store = Store::open(home.path()).unwrap();
        let own = number.to_string();
        let lease = store.lease().unwrap();
        let digest =
            publish(&lease, &tree([("own", file(&own)), ("shared", file("all"))]).unwrap(), &[&own, "all"]);
        lease.set_name(&own, Content::Tree(digest)).unwrap();
        store.collect(u64::MAX).unwrap();
    };
    std::thread::scope(|scope| (0..8).for_each(|number| drop(scope.spawn(move || write(number)))));
    let store = Store::open(home.path()).unwrap();
    let lease = store.lease().unwrap();
    for own in (0..8).map(|number| number.to_string()) {
        let checkout = lease.checkout(LayerId(lease.find(&own).unwrap().unwrap().content.digest())).unwrap();
        assert_eq!(
            ["own", "shared"].map(|name| fs::read_to_string(checkout.join(name)).unwrap()),
            [&own, "all"]
        );
    }
}

const CONTENTS: [&str; 3] = ["", "one", "two\n"];

fn any_tree() -> impl Strategy<Value = Tree> {
    let name = prop::sample::select(vec![&b"a"[..], b"a-b", b"a.b", b"\xff\xfe", b"new\nline"]);
    let mode = prop::sample::select(vec![0o644_u16, 0o755, 0o4755, 0o500, 0]);
    let node = prop_oneof![
        (mode.clone(), prop::sample::select(&CONTENTS[..])).prop_map(|(mode, text)| Node::File {
            mode,
            size: text.len() as u64,
            digest: Digest::of(text),
            crc: None,
        }),
        (mode, any::<bool>()).prop_map(|(mode, opaque)| Node::Directory { mode, opaque }),
        "[a/.]{1,4}".prop_map(|target| Node::Link(target.into())),
        Just(Node::Deleted),
    ];
    prop::collection::vec((prop::collection::vec(name, 1..4), node), 0..20).prop_map(|wanted| {
        let mut nodes = BTreeMap::new();
        for (names, node) in wanted {
            let path: PathBuf = names.into_iter().map(OsStr::from_bytes).collect();
            for parent in path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
                if !matches!(nodes.get(parent), Some(Node::Directory { .. })) {
                    nodes.insert(parent.to_owned(), DIRECTORY);
                }
            }
            nodes.entry(path).or_insert(node);
        }
        Tree::new(nodes.into_iter().map(|(path, node)| Entry::new(path, node)).collect()).unwrap()
    })
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_tree_survives_encoding_and_the_disk(tree in any_tree()) {
        prop_assert_eq!(&Tree::decode(&tree.encode()).unwrap(), &tree);
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let digest = publish(&lease, &tree, &CONTENTS);
        let copy = lease.directory("copy").unwrap();
        lease.copy_tree(digest, &copy, LAYER_MTIME).unwrap();
        prop_assert_eq!(store.read_tree(lease.absorb(&copy).unwrap()).unwrap(), tree);
    }

    #[test]
    fn trees_are_ordered_searched_and_compared_as_paths_are(one in any_tree(), other in any_tree()) {
        prop_assert!(one.entries().is_sorted_by_key(|entry| &entry.path));
        let in_other = |own: &Entry| other.entries().iter().find(|their| their.path == own.path);
        for entry in one.entries() {
            prop_assert_eq!(one.get(&entry.path.join(".")), Some(entry));
            prop_assert_eq!(other.get(&entry.path), in_other(entry));
        }
        let differs = |own: &&Entry| in_other(own).is_none_or(|same| same.node != own.node);
        prop_assert!(one.beyond(&other).eq(one.entries().iter().filter(differs)));
        prop_assert_eq!(one.beyond(&one).count(), 0);
    }

    #[test]
    fn owners_survive_encoding_and_no_damage_to_them_goes_unseen(
        tree in any_tree(),
        owners in prop::collection::vec(any::<Option<((u32, u32), Option<[u8; 20]>)>>(), 80),
        place: prop::sample::Index,
    ) {
        let owned = tree.entries().iter().zip(owners).map(|(entry, owner)| Entry {
            owner: owner.map(|(ids, capabilities)| repro_cache::Owner { ids, capabilities }.into()),
            ..entry.clone()
        });
        let owned = Tree::new(owned.collect()).unwrap();
        let mut bytes = owned.encode();
        prop_assert_eq!(&Tree::decode(&bytes).unwrap(), &owned);
        prop_assert_eq!(bytes.starts_with(b"repro-tree 1"), owned == tree);
        *place.get_mut(&mut bytes) ^= 1;
        prop_assert!(!Tree::decode(&bytes).is_ok_and(|decoded| decoded == owned));
    }

    #[test]
    fn damaged_bytes_never_decode_to_the_same_tree(tree in any_tree(), place: prop::sample::Index, bit in 0..8) {
        let mut bytes = tree.encode();
        *place.get_mut(&mut bytes) ^= 1_u8 << bit;
        prop_assert!(!Tree::decode(&bytes).is_ok_and(|decoded| decoded == tree));
    }
}
