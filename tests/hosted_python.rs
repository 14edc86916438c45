//! The Python of `actions/setup-python`, and the bytecode in layers.

use repro_model::Lock;

use crate::support::packages::Site;
use crate::support::small::is_full;
use crate::support::{Project, mirror};

fn set_up(version: &str, script: &str) -> Project {
    Project::with_steps(&format!(
        "- uses: actions/checkout@v4\n\
         - {{uses: actions/setup-python@v5, with: {{python-version: '{version}'}}}}\n\
         - {{id: script, run: '{script}'}}"
    ))
}

#[test]
fn setup_python_gives_a_plain_build_with_pip() {
    let minors = if is_full() { 6..=15 } else { 11..=12 };
    for minor in minors {
        let project = set_up(&format!("3.{minor}"), "bash check.sh");
        project.write("check.sh", include_str!("support/plain_python.sh"));
        let packages = if minor < 12 { "pip setuptools" } else { "pip" };
        project.build("").code(0).marks(&[&format!("3.{minor} {packages}")]);
    }
}

#[test]
fn a_lock_of_the_first_release_gives_a_python_with_pip_alone() {
    let project = set_up("3.12", "echo \">\" $(ls $pythonLocation/lib/*/site-packages | grep -v \"[.-]\")");
    project.build("").code(0);
    let mut lock = Lock::parse(&project.read("repro.lock")).unwrap();
    let old = Lock::parse(include_str!("support/python-3.12.lock")).unwrap();
    assert!(old.layers.keys().all(|key| lock.layers.contains_key(key)));
    lock.layers.extend(old.layers);
    project.write("repro.lock", lock.render());
    project.repro("lock --check").code(0);
    for arguments in ["--locked", ""] {
        project.build(arguments).code(0).marks(&["pip"]).never_says("differs");
    }
}

#[test]
fn no_conda_layer_keeps_the_prefix_that_it_was_built_in() {
    let script = r#"
        python -c 'import os, sysconfig; assert os.path.isdir(sysconfig.get_config_var("LIBDIR"))'
        test -z "$(grep -rl placehold_placehold /opt | tee /dev/stderr)"
    "#;
    let tools = if is_full() { "conda -V; node -v" } else { "" };
    Project::with_script(&format!("{script}    {tools}")).declare("python = '3.11'").build("").code(0);
}

#[test]
fn bytecode_repeats() {
    // Up to 3.10 the order of such a set follows from the address of `None`.
    let module = r#"
def member(x): return [x in {(None, 1), (None, 2), (None, 3), (None, 4), (..., 5), (..., 6), None, "a"}]
SHARED = "a b", 1.5, 2j, 10 ** 30, b"c", "é"
"#;
    let site = Site::start();
    site.add_wheel_of("sets", "1", "", module);
    let project = Project::with_steps(
        "- run: python -v -c 'import sets; print(\">\", sets.member((None, 3)))' 2>&1 | grep -E '^>|code object from.*sets.*pyc'",
    );
    for minor in if is_full() { 6..=15 } else { 7..=7 } {
        // Each wording is a different request, so the same packages are installed into a new layer.
        let [first, second] = ["sets", "sets>0"].map(|wording| {
            let index = format!("--extra-index-url {}/simple", site.url);
            let conda = if is_full() { wording.replace("sets", "pip") } else { "pip".into() };
            project.declare(&format!(
                "python = '3.{minor}'\nconda = ['{conda}']\npip = ['{index}', '{wording}']"
            ));
            let built = project.build("--json").code(0).marks(&["[True]"]).says("code object from");
            built.rootfs()
        });
        assert_eq!(first, second, "3.{minor}");
    }
}

/// `REPRO_CPYTHON` may name a folder with the sources of another release, as in `/tmp/Python-3.12.9`.
#[test]
#[ignore = "runs CPython's own tests, for seven minutes"]
fn cpython_passes_its_own_tests() {
    let given = std::env::var("REPRO_CPYTHON").ok();
    let sources = given.as_deref().unwrap_or("../Python-3.13.5");
    let project = set_up(sources.rsplit_once('-').unwrap().1, "bash run.sh");
    if given.is_none() {
        // Debian 13 keeps this release, and its own patches lie in another file.
        let pool = format!("{}/pool/main/p/python3.13", mirror().0.trim_end_matches('/'));
        project.sh(&format!("curl -fsSL {pool}/python3.13_3.13.5.orig.tar.xz | tar xJ -C .."));
    }
    project.sh(&format!("tar cf tests.tar -C {sources}/Lib test"));
    project.write("run.sh", include_str!("support/cpython_tests.sh"));
    project.build("--skip script").code(0);
    project.build("--offline").code(0).says("SUCCESS");
}
