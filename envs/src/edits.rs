//! Resolves a layer whose request was edited. The edited lines get what they would get without a lock, and the
//! other pins stay unless they are in the way.

use std::collections::{BTreeMap, BTreeSet};

use repro_model::{Package, normalised};

use crate::Result;

/// After this many pins were found in the way one by one, all that are still in question move.
const MAX_CULPRITS: usize = 4;

/// Returns the packages whose lines differ between the two requests.
pub fn edited_names(before: &[String], after: &[String]) -> BTreeSet<String> {
    let read = |lines: &[String]| -> BTreeSet<(String, String)> {
        lines.iter().filter_map(|line| split(line)).collect()
    };
    let before = read(before);
    let after = read(after);
    // Removing a line without a version specifier lifts no limit, so it is no edit.
    let removed = before.difference(&after).filter(|(_, specifier)| !specifier.is_empty());
    after.difference(&before).chain(removed).map(|(name, _)| name.clone()).collect()
}

/// Splits a line into its package's name and its specifier. Lines that give a source or an option have no
/// package.
fn split(line: &str) -> Option<(String, String)> {
    if ["from ", "at ", "deb ", "-"].iter().any(|start| line.starts_with(start))
        || line.ends_with(" priority")
    {
        return None;
    }
    let line = line.trim_start_matches("within ").rsplit("::").next()?;
    let end = line.find(|letter: char| !letter.is_ascii_alphanumeric() && !"._+-".contains(letter));
    let (name, rest) = line.split_at(end.unwrap_or(line.len()));
    Some((normalised(name), rest.split_whitespace().collect()))
}

/// Solves an edited request, and releases the pins that would hold an edited package back. `solve` keeps as many
/// pins as it can, even if that takes an older release of an edited package, so its answer is compared with the
/// one that it gives without pins.
pub fn follow(
    edited: &BTreeSet<String>,
    pins: &[Package],
    solve: &dyn Fn(&[Package]) -> Result<Vec<Package>>,
) -> Result<Vec<Package>> {
    let is_edited = |package: &Package| edited.contains(&normalised(&package.name));
    let mut kept: Vec<Package> = pins.iter().filter(|pin| !is_edited(pin)).cloned().collect();
    let mut best = solve(&kept)?;
    if kept.is_empty() || !best.iter().any(is_edited) {
        return Ok(best);
    }
    let versions = |packages: &[Package]| -> BTreeMap<String, String> {
        let edited = packages.iter().filter(|package| is_edited(package));
        edited.map(|package| (package.name.clone(), package.version.clone())).collect()
    };
    let unpinned = solve(&[])?;
    let expected = versions(&unpinned);
    let is_right = |packages: &[Package]| {
        versions(packages).iter().all(|(name, version)| expected.get(name).is_none_or(|own| own == version))
    };
    if is_right(&best) {
        return Ok(best);
    }

    // Only a pin that the unpinned answer does not have can be in the way.
    let has_moved = |pin: &mut Package| !unpinned.iter().any(|package| package.sha256 == pin.sha256);
    let mut suspects: Vec<Package> = kept.extract_if(.., has_moved).collect();
    best = solve(&kept)?;
    if !is_right(&best) {
        return Ok(unpinned);
    }
    // `best` is always the answer with `kept` alone. Each round bisects for the longest harmless prefix of
    // `suspects`, keeps it, and releases the pin that follows it.
    for _ in 0..MAX_CULPRITS {
        let mut harmless = 0;
        let mut harmful = suspects.len() + 1;
        while harmless + 1 < harmful {
            let count = harmless.midpoint(harmful);
            let trial = solve(&[&kept, &suspects[..count]].concat())?;
            if is_right(&trial) {
                harmless = count;
                best = trial;
            } else {
                harmful = count;
            }
        }
        kept.extend(suspects.drain(..harmless));
        if suspects.len() <= 1 {
            break;
        }
        suspects.remove(0);
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use repro_model::Digest;

    use super::*;

    #[test]
    fn an_edit_names_the_packages_whose_lines_changed() {
        let names = |before: &str, after: &str| {
            let lines = |text: &str| text.split(',').map(String::from).collect::<Vec<_>>();
            Vec::from_iter(edited_names(&lines(before), &lines(after))).join(" ")
        };
        assert_eq!(names("python 3.11.*,pip,from one", "python 3.*,pip,from two"), "python");
        assert_eq!(names("app,gone,within lib<2", "app,own::New_One"), "lib new-one");
        assert_eq!(names("App >= 1", "app>=1"), "");
    }

    #[test]
    fn only_the_pins_that_hold_an_edited_package_back_move() {
        let package = |name: &str, version: &str| {
            Package::new(name, version, "0", "own", name, 1, Digest::of(format!("{name} {version}")))
        };
        let libraries = ["a", "b", "c", "d", "e"];
        let pins: Vec<Package> = libraries.iter().chain(&["app"]).map(|name| package(name, "1")).collect();
        for needed in ["", "a", "e", "bd", "abcde"] {
            let solve = |pins: &[Package]| {
                let is_pinned = |name: &str| pins.iter().any(|pin| pin.name == name);
                let is_held =
                    is_pinned("app") || libraries.iter().any(|name| needed.contains(name) && is_pinned(name));
                let chosen =
                    libraries.iter().map(|name| package(name, if is_pinned(name) { "1" } else { "2" }));
                Ok(chosen.chain([package("app", if is_held { "1" } else { "2" })]).collect())
            };
            let chosen = follow(&["app".into()].into(), &pins, &solve).unwrap();
            let moved: String =
                chosen.into_iter().filter(|one| one.version == "2").map(|one| one.name).collect();
            assert_eq!(moved, format!("{needed}app"));
        }
    }
}
