//! The manual, `--help` and the man pages agree with each other, and the crates with the architecture.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::Project;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn pages() -> BTreeMap<PathBuf, String> {
    let paths = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().unwrap() == "md").chain([root().join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn options(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    words.filter(|word| word.len() > 2 && word.starts_with("--") && !word.starts_with("---")).collect()
}

/// Adds the help of `command` and of all its subcommands to `found`, under names such as `repro cache save`.
fn helps(project: &Project, command: &str, found: &mut BTreeMap<String, String>) {
    let help = project.repro(&format!("{} --help", &command["repro".len()..])).code(0).stdout;
    let listed = help.split_once("Commands:\n").map_or("", |(_, rest)| rest).lines();
    for name in listed.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
        helps(project, &format!("{command} {name}"), found);
    }
    found.insert(command.into(), help);
}

#[test]
fn the_manual_has_every_command_and_option_and_no_other() {
    let project = Project::empty();
    let pages = pages();
    let mut commands = BTreeMap::new();
    helps(&project, "repro", &mut commands);
    assert!(commands.contains_key("repro cache save"), "{:?}", commands.keys());
    project.repro("man -o pages").code(0);
    let all: String = pages.values().map(String::as_str).collect();
    let known = options(&all);
    let mut faults = Vec::new();
    for (command, help) in &commands {
        assert!(project.read(&format!("pages/{}.1", command.replace(' ', "-"))).contains(".SH SYNOPSIS"));
        let is_named =
            all.contains(command) || all.contains(&format!("`{}`", command.rsplit(' ').next().unwrap()));
        if !is_named {
            faults.push(format!("the manual lacks `{command}`"));
        }
        let lacking = options(help).into_iter().filter(|option| !known.contains(option));
        let has_short = |option: &&str| {
            let short =
                help.split_once(&format!(", {option} ")).map(|(before, _)| &before[before.len() - 2..]);
            short.is_some_and(|short| short.starts_with('-') && all.contains(&format!("{short} ")))
        };
        faults.extend(
            lacking
                .filter(|option| !has_short(option))
                .map(|option| format!("the manual lacks `{command} {option}`")),
        );
    }
    for (path, text) in &pages {
        for start in ["`repro ", "\nrepro ", "$(repro "].iter().flat_map(|mark| text.match_indices(mark)) {
            let line =
                text[start.0 + start.1.len() - "repro ".len()..].split(['`', '\n', '#']).next().unwrap();
            let line = &line.split(" -- ").next().unwrap().replace("=--", "=");
            let (command, help) = commands
                .iter()
                .rfind(|(command, _)| format!("{line} ").starts_with(&format!("{command} ")))
                .unwrap();
            let is_unknown = command == "repro" && !line.starts_with("repro -");
            if is_unknown || !options(line).is_subset(&options(help)) {
                faults.push(format!("{}: `{line}` is not a command", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    for (page, text) in pages() {
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            let is_there = if wanted.is_empty() {
                target.exists()
            } else {
                fs::read_to_string(target).is_ok_and(has_heading)
            };
            assert!(is_there, "{}: {link}", page.display());
        }
    }
}

#[test]
fn crates_use_only_what_the_architecture_says() {
    let text = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let mut count = 0;
    for cells in text.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>()) {
        let ["", folder, _, uses, _, ""] = cells[..] else { continue };
        let Ok(manifest) = fs::read_to_string(root().join(folder.trim_matches('`')).join("Cargo.toml"))
        else {
            continue;
        };
        let used = manifest
            .lines()
            .filter_map(|line| line.strip_prefix("repro-")?.strip_suffix(".workspace = true"));
        assert_eq!(
            used.collect::<BTreeSet<_>>(),
            uses.split(", ").filter(|name| !name.is_empty()).collect(),
            "{folder}"
        );
        count += 1;
    }
    let crates =
        root().read_dir().unwrap().flatten().filter(|entry| entry.path().join("Cargo.toml").exists());
    assert_eq!(count, crates.count());
}

#[test]
fn cargo_run_means_repro_and_the_readme_names_its_package() {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]).output().unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let defaults: Vec<_> = packages.filter_map(|package| package["default_run"].as_str()).collect();
    assert_eq!(defaults, ["repro"]);
    assert!(pages()[&root().join("README.md")].contains(concat!("--git URL ", env!("CARGO_PKG_NAME"))));
}
