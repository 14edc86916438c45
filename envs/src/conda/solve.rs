//! Chooses conda packages.

use std::collections::HashSet;
use std::time::Duration;

use jiff::civil::Date;
use rattler_conda_types::{GenericVirtualPackage, MatchSpec, Matches, PackageName, RepoDataRecord};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use rattler_solve::{
    ChannelPriority, ExcludeNewer, SolveError, SolverImpl, SolverTask, TimestampPolicy, resolvo,
};
use repro_model::{Digest, Manager, Package};
use tracing::debug;

use super::hosted::{self, Interpreter};
use super::{CondaSpec, Priority, channels};
use crate::specifier::match_spec;
use crate::{Base, Error, Result, Session};

const TIMEOUT: Duration = Duration::from_secs(600);

/// With a `day`, later releases are hidden.
pub fn solve(
    session: &Session,
    spec: &CondaSpec,
    base: Base,
    preferred: &[Package],
    day: Option<Date>,
) -> Result<Vec<Package>> {
    // A channel that only a `channel::package` names is searched last.
    let mut names = spec.channels.clone();
    for (channel, _) in spec.packages.iter().filter_map(|package| package.split_once("::")) {
        if !names.iter().any(|name| name == channel.trim()) {
            names.push(channel.trim().into());
        }
    }
    session.task(format!("Solving {}", brief(&spec.packages)))?;
    let indexes = channels::indexes(session, &names, day.is_some())?;
    let parse = |texts: &[String]| texts.iter().map(|text| match_spec(text)).collect::<Result<Vec<_>>>();
    let required = parse(&spec.packages)?;
    let optional = parse(&spec.optional)?;
    let roots = spec
        .packages
        .iter()
        .chain(&spec.optional)
        .map(|text| PackageName::new_unchecked(CondaSpec::name_of(text).to_lowercase()));
    let all = indexes.iter().map(|(_, index)| index);
    let mut records =
        SparseRepoData::load_records_recursive(all, roots, None, PackageFormatSelection::default())?;
    for ((channel, _), records) in indexes.iter().zip(&mut records) {
        let is_elsewhere = |name: &str| {
            let mut qualified = spec.packages.iter().filter_map(|text| text.split_once("::"));
            qualified.any(|(wanted, rest)| CondaSpec::name_of(rest) == name && wanted.trim() != channel)
        };
        records.retain(|record| {
            record.package_record.sha256.is_some()
                && !is_elsewhere(record.package_record.name.as_normalized())
        });
    }

    let pinned: HashSet<Digest> = preferred.iter().map(|package| package.sha256).collect();
    let mut seen = HashSet::new();
    let locked = records
        .iter()
        .flatten()
        .filter(|record| pinned.contains(&digest(record)) && seen.insert(&record.package_record.name));
    let locked: Vec<&RepoDataRecord> = locked.collect();
    // The solver has another release of jiff, so the time passes as text.
    let end_of_day = day.and_then(|day| repro_model::end_of_day(day).to_string().parse().ok());
    // Packages with no timestamp are from before conda recorded one.
    let too_new = end_of_day
        .map(|time| ExcludeNewer::from_datetime(time).with_timestamp_policy(TimestampPolicy::AllowMissing));
    let policy = &session.pins.policy;
    let holds = policy.holds.iter().filter(|hold| hold.is_for(Manager::Conda, &hold.name));
    // As constraints, pins that conflict are both named in the solver's complaint.
    let strict = preferred.iter().filter(|_| policy.is_strict);
    let strict = strict.map(|pin| format!("{} =={} {}", pin.name, pin.version, pin.build));
    let constraints = parse(&holds.map(ToString::to_string).chain(strict).collect::<Vec<_>>())?;
    let attempt = |specs: Vec<MatchSpec>| {
        debug!(specs = specs.len(), "running the conda solver");
        resolvo::Solver.solve(SolverTask {
            available_packages: &records,
            locked_packages: locked.clone(),
            pinned_packages: Vec::new(),
            additional_packages: Vec::new(),
            virtual_packages: virtual_packages(base),
            specs,
            constraints: constraints.clone(),
            timeout: Some(TIMEOUT),
            channel_priority: match spec.priority {
                Priority::Strict => ChannelPriority::Strict,
                Priority::Flexible => ChannelPriority::Flexible,
                Priority::Disabled => ChannelPriority::Disabled,
            },
            exclude_newer: too_new.clone(),
            strategy: Default::default(),
            dependency_overrides: Vec::new(),
            excluded_candidates: Default::default(),
            cancellation_token: None,
        })
    };
    let solved = match attempt([required.clone(), optional.clone()].concat()) {
        Err(SolveError::Unsolvable(_)) if !optional.is_empty() => {
            attempt(required.clone()).map(|mut best| {
                let mut chosen = required.clone();
                for one in &optional {
                    if let Ok(solved) = attempt([&chosen[..], std::slice::from_ref(one)].concat()) {
                        chosen.push(one.clone());
                        best = solved;
                    }
                }
                best
            })
        }
        solved => solved,
    };
    let solved = solved.map_err(|error| {
        let mut cause = match &error {
            SolveError::Unsolvable(causes) => super::conflict::brief(&causes.join("\n")),
            other => other.to_string(),
        };
        // The solver names only the first package that it cannot find, so the others are added.
        let on_offer =
            records.iter().flatten().filter(|one| too_new.as_ref().is_none_or(|rule| !rule.is_excluded(one)));
        let absent = spec.packages.iter().zip(&required).filter(|(text, wanted)| {
            !text.starts_with("__") && !on_offer.clone().any(|record| wanted.matches(record))
        });
        if let all @ [_, _, ..] = &absent.map(|(text, _)| text.as_str()).collect::<Vec<_>>()[..] {
            cause = format!("{}\nNothing is on offer for any of: {}", cause.trim_end(), all.join(", "));
        }
        Error::Unsolvable { what: "the conda packages", cause: cause.trim_end().into() }
    })?;
    let pin = |record: &RepoDataRecord| {
        let from =
            indexes.iter().zip(&records).find(|(_, records)| records.iter().any(|one| one.url == record.url));
        let (channel, index) = from.expect("the solver picks among these records").0;
        let package = &record.package_record;
        let file = format!("{}/{}", index.subdir(), record.identifier);
        let build = package.build.to_string();
        Package::new(
            package.name.as_normalized(),
            &package.version.to_string(),
            &build,
            channel,
            &file,
            package.size.unwrap_or(0),
            digest(record),
        )
    };
    let packages: Vec<Package> = solved.records.iter().map(pin).collect();
    if spec.is_hosted_python && Interpreter::of(&packages).is_some() {
        return Ok(hosted::without_extras(solved.records).iter().map(pin).collect());
    }
    Ok(packages)
}

fn brief(packages: &[String]) -> String {
    match packages {
        [first, second, third, rest @ ..] if !rest.is_empty() => {
            format!("{first}, {second}, {third} and {} more", rest.len())
        }
        few => few.join(", "),
    }
}

fn digest(record: &RepoDataRecord) -> Digest {
    Digest(record.package_record.sha256.unwrap_or_default().into())
}

/// Describes the system to the solver. It is the base's system and never the host's, and it has no GPU, so that
/// every machine gets the same answer.
fn virtual_packages(base: Base) -> Vec<GenericVirtualPackage> {
    let glibc = format!("2.{}", base.release().glibc);
    let offers = [
        ("__unix", "0", "0"),
        ("__linux", "5.12", "0"),
        ("__glibc", &glibc, "0"),
        ("__archspec", "1", std::env::consts::ARCH),
    ];
    let package = |(name, version, build): (&str, &str, &str)| GenericVirtualPackage {
        name: PackageName::new_unchecked(name),
        version: version.parse().expect("the version is valid"),
        build_string: build.parse().expect("the build string is valid"),
    };
    offers.into_iter().map(package).collect()
}
