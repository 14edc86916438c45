//! `repro show --timings`

use serde_json::Value;

use crate::support::packages::Site;
use crate::support::{Project, WORKFLOW};

#[test]
fn each_step_has_its_own_figures_beside_those_of_the_last_green_run() {
    let site = Site::start();
    site.write("data", &"x".repeat(3000));
    // The kernel ends the loop after a second of processor time, however busy the machine is.
    let project = Project::with_steps(
        "
        - uses: actions/checkout@v4
        - {name: Idle, run: 'true'}
        - {name: Compute, background: true, run: '(ulimit -t 1; while :; do :; done) || true'}
        - {name: Allocate, uses: ./allocate}
        - {name: Fetch, run: 'curl -sSo data https://site.test/data'}
        - {name: Never, if: 'false', run: 'true'}",
    );
    let allocate =
        "runs: {using: composite, steps: [{shell: bash, run: dd if=/dev/zero of=/dev/null bs=100M count=1}]}";
    project.write("allocate/action.yml", allocate).commit("action");
    let build = || project.build(&format!("--json {}", site.option()));
    let green = build().code(0).run();
    project.repro("show last --timings").code(0).says("No earlier run");

    let edited =
        project.read(WORKFLOW).replace("- {name: Idle", "- {name: New, run: 'true'}\n      - {name: Idle");
    project
        .write(WORKFLOW, edited.replace("data https://site.test/data", "data https://site.test/data; false"));
    build().code(1);
    let timings = project.repro("show last --timings --json").code(0).json()["timings"].take();
    assert_eq!(timings["green_run"], green);
    let step =
        |name: &str| timings["steps"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap();
    for side in ["run", "green"] {
        let figure = |name: &str, field: &str| step(name)[side][field].as_u64().unwrap();
        assert!(
            figure("Compute", "processor_ms") >= 500 && figure("Idle", "processor_ms") < 500,
            "{timings}"
        );
        assert!(figure("Allocate", "peak_memory_bytes") >= 100 << 20, "{timings}");
        assert!(figure("Fetch", "peak_memory_bytes") < 100 << 20, "{timings}");
        assert_eq!([figure("Fetch", "downloaded_bytes"), figure("Idle", "downloaded_bytes")], [3000, 0]);
        assert_eq!(step("Never")[side]["duration_ms"], Value::Null);
        assert_eq!(timings["total"][side]["peak_memory_bytes"], figure("Allocate", "peak_memory_bytes"));
    }
    assert_eq!(step("New")["green"], Value::Null);
    project.repro("show last --timings").code(0).says(&green).says("Fetch, failure").says("3.0 kB (3.0 kB)");
}
