//! The rules of `docs/architecture.md` that the compiler does not check.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::{Item, UseTree};

/// The path of a module or an item within its crate.
type Name = Vec<String>;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The text of each module of each crate.
fn crates() -> BTreeMap<String, BTreeMap<Name, String>> {
    let mut all = BTreeMap::<String, BTreeMap<Name, String>>::new();
    for folder in root().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let source = folder.join("src");
        let files = walkdir::WalkDir::new(&source).into_iter().flatten().map(walkdir::DirEntry::into_path);
        for file in files.filter(|file| file.extension().is_some_and(|kind| kind == "rs")) {
            let within = file.strip_prefix(&source).unwrap().with_extension("");
            let mut module: Name = within.iter().map(|part| part.to_string_lossy().into()).collect();
            module.pop_if(|last| ["lib", "main", "mod"].contains(&last.as_str()));
            let name = folder.file_name().unwrap().to_string_lossy().into();
            all.entry(name).or_default().insert(module, fs::read_to_string(file).unwrap());
        }
    }
    assert!(all.len() > 10);
    all
}

#[test]
fn no_crate_holds_more_than_a_fifth_of_the_source() {
    let sizes: Vec<(String, usize)> = crates()
        .into_iter()
        .map(|(name, modules)| (name, modules.values().map(|text| text.lines().count()).sum()))
        .collect();
    let total: usize = sizes.iter().map(|(_, lines)| lines).sum();
    assert_eq!(sizes.iter().find(|(_, lines)| lines * 5 > total), None, "of {total} lines");
}

/// Adds each name that a `use` brings in, with the path that it is written as.
fn flatten(tree: &UseTree, prefix: &[String], found: &mut Vec<(String, Name)>) {
    let below = |part: &syn::Ident| [prefix, &[part.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &below(&path.ident), found),
        UseTree::Name(name) => found.push((name.ident.to_string(), below(&name.ident))),
        UseTree::Rename(name) => found.push((name.rename.to_string(), below(&name.ident))),
        UseTree::Group(group) => group.items.iter().for_each(|item| flatten(item, prefix, found)),
        UseTree::Glob(_) => {}
    }
}

/// For each module, the names that it imports, each with its path from the crate's root.
fn imports(modules: &BTreeMap<Name, String>) -> BTreeMap<Name, BTreeMap<String, Name>> {
    let of_module = |module: &Name, text: &str| {
        let mut found = Vec::new();
        for item in syn::parse_file(text).unwrap().items {
            if let Item::Use(item) = item {
                flatten(&item.tree, &[], &mut found);
            }
        }
        let absolute = |(name, written): (String, Name)| {
            let mut path = module.clone();
            for part in written {
                match part.as_str() {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    "self" => {}
                    _ => path.push(part),
                }
            }
            (name, path)
        };
        found.into_iter().map(absolute).collect()
    };
    modules.iter().map(|(module, text)| (module.clone(), of_module(module, text))).collect()
}

/// The module that defines what the path names, however often that is exported again.
fn home_of(path: &[String], imports: &BTreeMap<Name, BTreeMap<String, Name>>) -> Name {
    let length = (0..=path.len()).rfind(|length| imports.contains_key(&path[..*length])).unwrap();
    match path.get(length).and_then(|name| imports[&path[..length]].get(name)) {
        Some(source) if source != path => home_of(source, imports),
        _ => path[..length].into(),
    }
}

/// A module and all within it count as one, so this also finds a cycle between two folders.
#[test]
fn no_two_sibling_modules_depend_on_each_other() {
    let mut cycles = Vec::new();
    for (name, modules) in crates() {
        let imports = imports(&modules);
        let mut edges = BTreeSet::new();
        for (module, names) in imports.iter().filter(|(module, _)| !module.iter().any(|part| part == "tests"))
        {
            for other in names.values().map(|path| home_of(path, &imports)) {
                if let Some(parting) = module.iter().zip(&other).position(|(one, other)| one != other) {
                    edges.insert((module[..=parting].join("::"), other[..=parting].join("::")));
                }
            }
        }
        // An edge of a cycle has one before it and one after it. Taking away all others leaves only cycles.
        loop {
            let all = edges.clone();
            edges.retain(|(from, to)| {
                all.iter().any(|edge| edge.0 == *to) && all.iter().any(|edge| edge.1 == *from)
            });
            if edges.len() == all.len() {
                break;
            }
        }
        cycles.extend(edges.iter().map(|(from, to)| format!("{name}: {from} uses {to}")));
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn every_file_that_the_map_names_exists() {
    let crates = crates();
    for page in ["architecture.md", "extending.md", "development.md"] {
        let text = fs::read_to_string(root().join("docs").join(page)).unwrap();
        let is_source =
            |code: &&str| code.split_once("/src/").is_some_and(|(name, _)| crates.contains_key(name));
        for path in text.split('`').skip(1).step_by(2).filter(is_source) {
            assert!(root().join(path).exists(), "{page} names {path}");
        }
    }
}
