//! From a project's files to the specs of its cells.

use repro_cache::Store;
use repro_core::{Event, Host, Interrupt, NetworkOptions, Reporter, Result, Secrets};
use repro_envs::{Pins, Policy, Sources};
use repro_git::Project;
use repro_model::StepPins;

use crate::{EventOptions, JobSpec, PinMode, Plan, Planner, Would};

const MATRIX: &str = "
on: {push: null, schedule: [cron: '0 3 * * *']}
jobs:
  test:
    runs-on: ubuntu-latest
    strategy: {matrix: {compiler: [gcc-12, clang-16], build: [debug, release]}}
    steps:
      - {id: compile, run: '${{ matrix.compiler }} main.c'}
      - {name: Package, run: tar c main, if: matrix.build == 'release'}
      - {name: Report, run: report, if: failure()}";

struct Silent;

impl Reporter for Silent {
    fn report(&self, _: Event) {}
}

/// Plans a project with the workflow `ci` and this `repro.toml`.
fn with_planner<T>(workflow: &str, config: &str, event: &str, work: impl FnOnce(Planner) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("app");
    std::fs::create_dir_all(root.join(".github/workflows")).unwrap();
    std::fs::write(root.join(".github/workflows/ci.yml"), workflow).unwrap();
    std::fs::write(root.join("repro.toml"), config).unwrap();
    let home = folder.path().join("store");
    let host = Host {
        store: &Store::open(&home).unwrap(),
        reporter: &Silent,
        interrupt: &Interrupt::default(),
        secrets: &Secrets::default(),
        sources: &Sources::discover().unwrap(),
        pins: &Pins::detached(None, Policy::default()).unwrap(),
        actions_server: "",
        network: &NetworkOptions::default(),
        gpus: None,
        resources: Default::default(),
        volumes: &[],
    };
    let event = EventOptions { name: Some(event.into()), ..EventOptions::default() };
    let plan = &Plan::new(Project::find(&root).unwrap(), &[], None, event, move || Ok(home.clone())).unwrap();
    work(Planner { plan, host, skip: &[], force: false, no_needs: false })
}

fn spec_of(planner: &Planner, selector: &str) -> Result<JobSpec> {
    let cell = planner.plan.select_one(selector)?;
    planner.spec(cell, &planner.plan.context(&cell.workflow))
}

#[test]
fn a_selector_names_cells_by_their_id_or_their_values() {
    with_planner(MATRIX, "", "push", |planner| {
        let count = |selector| planner.plan.select(selector).map_or(0, |cells| cells.len());
        assert_eq!(
            ["ci", "ci/test", "build=debug", "build=debug,compiler=gcc-12", "build=fast"].map(count),
            [4, 4, 2, 1, 0]
        );
        assert!(spec_of(&planner, "build=debug").is_err());
    });
}

#[test]
fn a_cell_gets_the_settings_that_are_for_it() {
    let config =
        "[[env]]\nvars = { A = 'all' }\n[[env]]\nwhen = \"matrix.build == 'release'\"\nskip = ['Package']";
    with_planner(MATRIX, config, "push", |planner| {
        let debug = spec_of(&planner, "build=debug,compiler=gcc-12").unwrap();
        let release = spec_of(&planner, "build=release,compiler=clang-16").unwrap();
        assert_eq!(release.declared.vars, [("A".into(), "all".into())]);
        assert_eq!(debug.why_skipped(&debug.steps()[1]), None);
        assert_eq!(release.why_skipped(&release.steps()[1]).unwrap(), "skipped by repro.toml");
    });
}

#[test]
fn a_run_that_skips_a_step_saves_its_caches_apart() {
    with_planner(MATRIX, "", "push", |planner| {
        let spec = spec_of(&Planner { skip: &["compile".into()], ..planner }, "build=debug,compiler=gcc-12")
            .unwrap();
        assert_eq!(spec.why_skipped(&spec.steps()[0]).unwrap(), "--skip");
        assert_eq!(spec.cache.entry_scopes, ["refs/heads/main with --skip compile", "refs/heads/main"]);
        assert!(spec.cache.is_private);
    });
}

#[test]
fn steps_follow_the_lock_unless_the_job_is_nightly_or_says_otherwise() {
    let spec = |config, event| {
        with_planner(MATRIX, config, event, |planner| {
            spec_of(&planner, "build=debug,compiler=gcc-12").unwrap()
        })
    };
    assert!(matches!(spec("", "push").pins, PinMode::Following(_)));
    assert!(spec("", "schedule").pins.is_newest());
    assert!(spec("[[env]]\npins = false", "push").pins.is_newest());
    assert!(matches!(spec("[[env]]\npins = true", "schedule").pins, PinMode::Following(_)));
    assert!(matches!(spec("", "schedule").with_pins(StepPins::default()).pins, PinMode::Fixed(_)));
}

#[test]
fn a_step_is_found_by_its_id_its_name_or_its_number() {
    let spec =
        with_planner(MATRIX, "", "push", |planner| spec_of(&planner, "build=debug,compiler=gcc-12").unwrap());
    assert_eq!(
        ["compile", "Package", "3", "Pack"].map(|name| spec.position_of(name).ok()),
        [Some(0), Some(1), Some(2), None]
    );
}

#[test]
fn a_cell_that_needs_what_this_machine_lacks_is_refused_with_the_cause() {
    for (fields, config, cause) in [
        ("runs-on: macos-latest", "", "macOS"),
        ("runs-on: ubuntu-latest", "[[env]]\nnative = true", "left out by `native`"),
        (
            "runs-on: ubuntu-latest, services: {base: {image: 'postgres:16', options: --dns x}}",
            "",
            "the option `--dns` is not supported",
        ),
    ] {
        let workflow = format!("on: push\njobs: {{test: {{{fields}, steps: [run: a]}}}}");
        let checked =
            with_planner(&workflow, config, "push", |planner| spec_of(&planner, "ci/test")?.check_runnable());
        let error = checked.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_dry_run_foresees_each_step() {
    let found = with_planner(MATRIX, "", "push", |planner| {
        planner.dry_run(&planner.plan.select("compiler=gcc-12").unwrap()).unwrap()
    });
    let steps: Vec<Vec<Would>> =
        found.cells.iter().map(|cell| cell.steps.iter().map(|step| step.would).collect()).collect();
    assert_eq!(steps, [[Would::Run, Would::Skip, Would::Recover], [Would::Run, Would::Run, Would::Recover]]);
}
