//! Chooses the packages of a base.
//!
//! A base is a fixed list on one consistent release, so following dependencies is enough, and all
//! downloads can start before there is an apt to ask. apt checks the choice when it installs it.

use std::collections::{BTreeMap, VecDeque};

use debversion::Version;

use repro_model::Package as Pin;

use super::index::{Index, Package};
use crate::{Base, Error};

/// A dependency that no package of the index meets.
#[derive(Debug)]
pub struct Unmet {
    wanted: String,
    needed_by: String,
}

impl Unmet {
    /// Whether the package is the one that is wanted or the one that needs it.
    pub fn involves(&self, name: &str) -> bool {
        self.needed_by == name || self.wanted.split('|').any(|option| Relation::parse(option).name == name)
    }

    pub fn error(&self) -> Error {
        let cause =
            format!("the archive has no package for `{}`, which {} needs", self.wanted, self.needed_by);
        Error::Unsolvable { what: "the base", cause }
    }
}

/// Returns the packages that dpkg and apt need to run, and those in `more`, with all their dependencies.
pub fn closure(index: &Index, base: Base, more: &[&str]) -> Result<Vec<Pin>, Unmet> {
    let essential =
        index.packages().filter(|package| package.essential).map(|package| package.pin.name.as_str());
    let mut chosen = Chosen::new();
    add(index, &mut chosen, essential.chain(base.essential_extras().iter().copied()))?;
    add(index, &mut chosen, more.iter().copied())?;
    Ok(chosen.into_values().map(|package| package.pin.clone()).collect())
}

type Chosen<'a> = BTreeMap<&'a str, &'a Package>;

/// Adds the named packages and all that they depend on.
fn add<'a>(
    index: &'a Index,
    chosen: &mut Chosen<'a>,
    names: impl Iterator<Item = &'a str>,
) -> Result<(), Unmet> {
    let mut pending: VecDeque<(&str, &str)> = names.map(|name| (name, "the base")).collect();
    // Dependencies with alternatives wait for all the plain ones, since one of those may satisfy them.
    let mut choices = VecDeque::new();
    while let Some((need, needed_by)) = pending.pop_front().or_else(|| choices.pop_front()) {
        let options: Vec<Relation> = need.split('|').map(Relation::parse).collect();
        if chosen.values().any(|package| options.iter().any(|option| option.is_met_by(package))) {
            continue;
        }
        let candidate = |option: &Relation| {
            index
                .get(option.name)
                .into_iter()
                .chain(index.packages())
                .find(|package| option.is_met_by(package))
        };
        let unsolvable = || Unmet { wanted: need.into(), needed_by: needed_by.into() };
        let package = options.iter().find_map(candidate).ok_or_else(unsolvable)?;
        chosen.insert(&package.pin.name, package);
        for need in package.depends.split(',').map(str::trim).filter(|need| !need.is_empty()) {
            let is_plain = !need.contains('|') && index.get(Relation::parse(need).name).is_some();
            if is_plain { &mut pending } else { &mut choices }.push_back((need, &package.pin.name));
        }
    }
    Ok(())
}

/// One alternative of a dependency: `name[:architecture] [(OPERATOR version)]`.
struct Relation<'a> {
    name: &'a str,
    operator: &'a str,
    version: &'a str,
}

impl<'a> Relation<'a> {
    fn parse(text: &'a str) -> Self {
        let (name, bound) = text.split_once('(').unwrap_or((text, ""));
        let version = bound.trim_start_matches(['<', '=', '>']);
        Self {
            name: name.split(':').next().unwrap_or_default().trim(),
            operator: &bound[..bound.len() - version.len()],
            version: version.trim().trim_end_matches(')'),
        }
    }

    fn is_met_by(&self, package: &Package) -> bool {
        let mut provided =
            package.provides.split(',').map(Relation::parse).filter(|offer| offer.name == self.name);
        package.pin.name == self.name && self.admits(Some(&package.version))
            || provided.any(|offer| self.admits(offer.version.parse().ok().as_ref()))
    }

    fn admits(&self, version: Option<&Version>) -> bool {
        let order =
            version.zip(self.version.parse::<Version>().ok()).map(|(version, bound)| version.cmp(&bound));
        match self.operator {
            "" => true,
            "<<" => order.is_some_and(|order| order.is_lt()),
            "<=" => order.is_some_and(|order| order.is_le()),
            ">=" => order.is_some_and(|order| order.is_ge()),
            ">>" => order.is_some_and(|order| order.is_gt()),
            _ => order.is_some_and(|order| order.is_eq()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each package is `name version; depends; provides`.
    fn resolve(packages: &[&str]) -> Result<Vec<String>, String> {
        let stanza = |package: &&str| {
            let [id, depends, provides] = package.split(';').collect::<Vec<_>>()[..] else {
                panic!("{package}")
            };
            let (name, version) = id.split_once(' ').unwrap();
            let file = format!("Architecture: all\nFilename: f.deb\nSize: 1\nSHA256: {}", "0".repeat(64));
            format!(
                "Package: {name}\nVersion: {version}\nDepends: {depends}\nProvides: {provides}\n{file}\n\n"
            )
        };
        let mut index = Index::default();
        index.read(packages.iter().map(stanza).collect::<String>().as_bytes(), "debian", None).unwrap();
        let mut chosen = Chosen::new();
        add(&index, &mut chosen, ["top"].into_iter()).map_err(|unmet| unmet.error().to_string())?;
        Ok(chosen.values().map(|package| format!("{} {}", package.pin.name, package.version)).collect())
    }

    #[test]
    fn takes_the_newest_and_settles_choices_with_what_is_there() {
        let packages = [
            "top 1; a | b, lib:any (>= 1:2), api (= 3);",
            "lib 1:2+u1; b;",
            "lib 9;;",
            "a 1;;",
            "b 1;;",
            "new 1;; api (= 3)",
            "bare 1;; api",
        ];
        assert_eq!(resolve(&packages).unwrap(), ["b 1", "lib 1:2+u1", "new 1", "top 1"]);
    }

    #[test]
    fn names_what_is_missing() {
        let message =
            "the base cannot be solved:\nthe archive has no package for `lib (>> 2)`, which top needs";
        assert_eq!(resolve(&["top 1; lib (>> 2);", "lib 2;;"]), Err(message.into()));
    }
}
