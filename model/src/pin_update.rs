//! Updates a cell's pins with what a run installed.

use std::collections::BTreeSet;

use crate::{Manager, Package, PinName, PinRequest, StepPins, Versions};

/// Says how far a run got. That tells a request which was removed from one whose step never ran.
#[derive(Debug, Clone, Default)]
pub struct Coverage {
    /// The names of the steps that did not start.
    pub skipped: BTreeSet<String>,
    /// The names of the steps that started and did not succeed.
    pub failed: BTreeSet<String>,
}

impl StepPins {
    /// Returns the pinned versions of each name. A download has one empty version.
    pub fn versions(&self) -> Versions {
        let packages = self.by_manager().into_iter().flat_map(|(manager, packages)| {
            packages.iter().map(move |package| (manager, &package.name, package.version.as_str()))
        });
        let downloads = self.downloads.iter().map(|file| (Manager::Download, &file.url, ""));
        let mut versions = Versions::new();
        for (manager, name, version) in packages.chain(downloads) {
            versions.entry((manager, name.clone())).or_default().insert(version.into());
        }
        versions
    }

    /// Returns these pins merged with `met`, which is what a run installed and downloaded.
    ///
    /// What the run met replaces the old pins of the names in `released`, and of those for which `is_updated`
    /// holds. An update also drops what its steps no longer ask for. The requests of skipped steps stay, with their
    /// pins, since another event may run those steps.
    pub fn after_run(
        &self,
        met: &Self,
        released: &BTreeSet<PinName>,
        is_updated: impl Fn(Manager, &str) -> bool,
        coverage: &Coverage,
    ) -> Self {
        let met_names = met.versions();
        let is_met = |manager, name: &str| met_names.contains_key(&(manager, name.into()));
        let is_replaced = |manager, name: &str| {
            is_met(manager, name) && (is_updated(manager, name) || released.contains(&(manager, name.into())))
        };
        let mut kept = self.clone();
        kept.requests.retain(|request| {
            let is_unused =
                is_updated(request.manager, &request.name) && !coverage.failed.contains(&request.step);
            coverage.skipped.contains(&request.step)
                || !is_unused && !is_replaced(request.manager, &request.name)
        });

        let tied: BTreeSet<PinName> = self.requests.iter().map(PinRequest::pin_name).collect();
        let answers: BTreeSet<(PinName, String)> = (kept.requests.iter())
            .map(|request| (request.pin_name(), request.got.clone().unwrap_or_default()))
            .collect();
        let stays = |manager, name: &str, version: &str| {
            let pin_name = (manager, name.to_owned());
            match (is_replaced(manager, name), is_updated(manager, name)) {
                (false, false) => true,
                // Nothing says which step a pin without a request belongs to, so any failure may have hidden it.
                (false, true) if !tied.contains(&pin_name) => !coverage.failed.is_empty(),
                // An address can be pinned to only one content.
                (true, _) if manager == Manager::Download => false,
                _ => answers.contains(&(pin_name, version.into())),
            }
        };
        for (manager, packages) in kept.by_manager_mut() {
            packages.retain(|package| stays(manager, &package.name, &package.version));
        }
        kept.downloads.retain(|file| stays(Manager::Download, &file.url, ""));

        // A pin that is met again keeps its line in the lock.
        let as_before =
            |pin: &Package| self.apt.iter().find(|old| old.is_same_pin(pin)).unwrap_or(pin).clone();
        kept.add(Self { apt: met.apt.iter().map(as_before).collect(), ..met.clone() });
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Digest;

    /// From lines of `STEP NAME VERSION [ASKS]`, where the step `-` stands for a pin without a request.
    fn pins(lines: &[&str]) -> StepPins {
        let mut pins = StepPins::default();
        for line in lines {
            let [step, name, version, asks @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let digest = Digest::of(format!("{name} {version}"));
            pins.pypi.insert(Package::new(name, version, "any", "pypi", name, 1, digest));
            pins.requests.extend((*step != "-").then(|| PinRequest {
                step: (*step).into(),
                manager: Manager::Pypi,
                name: (*name).into(),
                asks: asks.concat(),
                got: Some((*version).into()),
            }));
        }
        pins
    }

    fn coverage(skipped: &str, failed: &str) -> Coverage {
        let names = |text: &str| text.split_whitespace().map(String::from).collect();
        Coverage { skipped: names(skipped), failed: names(failed) }
    }

    #[test]
    fn a_released_name_is_replaced_but_for_steps_that_had_no_turn() {
        let before = pins(&["test lib 1 ==1", "docs lib 0 ==0", "test other 1"]);
        let released = [(Manager::Pypi, "lib".into())].into();
        let after =
            |met: &[&str]| before.after_run(&pins(met), &released, |_, _| false, &coverage("docs", ""));
        assert_eq!(after(&["test lib 2 ==2"]), pins(&["test lib 2 ==2", "docs lib 0 ==0", "test other 1"]));
        assert_eq!(after(&[]), before);
    }

    #[test]
    fn an_update_drops_only_what_a_finished_step_did_not_ask_for() {
        let before = pins(&["test lib 1", "test gone 1", "lint hook 1", "docs theme 1", "- untied 1"]);
        let after =
            |coverage| before.after_run(&pins(&["test lib 2"]), &BTreeSet::new(), |_, _| true, &coverage);
        assert_eq!(after(coverage("", "")), pins(&["test lib 2"]));
        assert_eq!(
            after(coverage("docs", "lint")),
            pins(&["test lib 2", "lint hook 1", "docs theme 1", "- untied 1"])
        );
    }
}
