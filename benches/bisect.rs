//! A bisection among real packages, beside a fresh install of each mix that it tried.

use std::path::Path;

use repro_model::Lock;
use serde_json::Value;

use crate::measure::{Sample, compare, once};
use crate::{project, repro};

const WORKFLOW: &str = "on: push
jobs:
  test:
    runs-on: ubuntu-26.04
    steps:
    - uses: actions/checkout@v4
    - {uses: actions/setup-python@v5, with: {python-version: '3.11'}}
    - run: pip install -r requirements.txt
    - run: python -c 'from werkzeug.urls import url_quote'";
/// With what they need, over 64 of these have another release on the second day. All have wheels.
const PACKAGES: &str = "alembic arrow babel beautifulsoup4 black boltons cachetools cffi click coverage cryptography dill \
    django docutils filelock fsspec hypothesis isort jinja2 joblib lxml markdown more-itertools networkx numpy \
    openpyxl pillow protobuf psutil pygments pyjwt pyparsing pytest python-dateutil pytz pyyaml regex requests rich \
    sqlalchemy sympy tenacity tomlkit tornado tqdm websockets werkzeug wrapt zipp";
const DAYS: [&str; 2] = ["2023-03-01", "2025-03-01"];

fn json(project: &Path, arguments: &str) -> Value {
    serde_json::from_slice(&repro(project, &format!("{arguments} --json")).output().unwrap().stdout).unwrap()
}

pub fn run() {
    let folder = project(WORKFLOW);
    let project = folder.path();
    std::fs::write(project.join("requirements.txt"), PACKAGES.replace(' ', "\n")).unwrap();
    crate::commit(project);
    // The lock loses its day, so that it is what a user would have made then.
    let [green, red] = DAYS.map(|day| {
        once(&mut repro(project, &format!("lock --as-of {day}")), 0, "");
        let lock = std::fs::read_to_string(project.join("repro.lock")).unwrap();
        std::fs::write(project.join("repro.lock"), lock.replace(&format!("as-of = \"{day}\"\n"), ""))
            .unwrap();
        json(project, "build --cell test")["cells"][0]["run"].as_str().unwrap().to_owned()
    });
    let ours =
        once(&mut repro(project, &format!("bisect {green} {red}")), 0, "The culprit is werkzeug 3.0.0");

    let runs = json(project, "runs -n 100");
    let trials: Vec<&Value> =
        runs.as_array().unwrap().iter().filter(|run| run["deviations"][0] == "trial").collect();
    let fresh = |trial: &&Value| {
        std::fs::remove_file(project.join("repro.lock")).unwrap();
        once(&mut repro(project, &format!("lock --from {}", trial["run"].as_str().unwrap())), 0, "");
        // The mix becomes the requirements, so that pip installs it in one go.
        let mut lock = Lock::parse(&std::fs::read_to_string(project.join("repro.lock")).unwrap()).unwrap();
        let pins = lock.steps_of("ci/test").pypi.into_iter();
        let exact: String = pins.map(|pin| format!("{}=={}\n", pin.name, pin.version)).collect();
        lock.set_steps("ci/test", Default::default());
        std::fs::write(project.join("repro.lock"), lock.render()).unwrap();
        std::fs::write(project.join("requirements.txt"), exact).unwrap();
        let code = (trial["result"] != "success").into();
        once(&mut repro(project, "build --cell test --no-step-cache"), code, "Collecting werkzeug")
    };
    let peer: Sample = trials.iter().map(fresh).sum();
    let differences = json(project, &format!("diff {green} {red}"));
    let changed = differences["differences"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|one| one["before"].is_string() && one["after"].is_string());
    compare(
        &format!(
            "Find a culprit among {} packages, and its release, in {} runs",
            changed.count(),
            trials.len()
        ),
        1,
        &mut [("A fresh install of each mix", &mut || peer), ("`repro bisect`", &mut || ours)],
    );
}
