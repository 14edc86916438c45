//! PyPI packages.

use crate::support::Project;
use crate::support::packages::Site;

const SHOW: &str =
    "- run: python -m pip list --format=freeze | grep -E '^(app|lib|extra|absent)=' | sed 's/^/> /'";

#[test]
fn requirement_files_extras_markers_hashes_and_pins() {
    let site = Site::start();
    let project = Project::with_steps(SHOW);
    let app = site.add_wheel(
        "app",
        "1",
        r#"Requires-Dist: lib\nProvides-Extra: all\nRequires-Dist: extra; extra == "all""#,
    );
    for (name, version) in [("lib", "1"), ("lib", "2"), ("extra", "1")] {
        site.add_wheel(name, version, "");
    }
    let require = |lines: &str| {
        let text = format!("--index-url {}/simple\n{lines}\nabsent; sys_platform == 'win32'\n", site.url);
        project
            .write("ci/all.txt", text)
            .write("ci/limits.txt", "lib<2")
            .declare("python = '3.11'\npip = ['-r ci/all.txt']")
    };
    require("app\n-c limits.txt").build("").code(0).marks(&["app==1", "lib==1"]);
    require(&format!("app[all] \\\n  --hash=sha256:{}", app.hex()))
        .build("")
        .code(0)
        .marks(&["app==1", "extra==1", "lib==2"]);
    // The limit was gone, so `lib` moved. An edit of other lines leaves it where it is.
    site.add_wheel("lib", "3", "");
    require("app").build("").code(0).marks(&["app==1", "lib==2"]);
    require("app\nlib>1").build("").code(0).marks(&["app==1", "lib==3"]);
    require(&format!("app --hash=sha256:{}", "0".repeat(64)))
        .build("")
        .code(3)
        .says("`--hash`")
        .says("ci/all.txt:2 asks for");
    require("app\nlib>5").build("").code(3).says("cannot be solved").says("ci/all.txt:3 asks for `lib>5`");
    require("app>5").build("").code(3).says("cannot be solved").never_says("constraints.txt");
}

#[test]
fn a_source_package_is_built_from_pinned_helpers() {
    let project = Project::with_steps(
        "- run: python -c 'import docopt, six, sys; print(\">\", sys.version[:3], six.__version__)'",
    )
    .on("ubuntu-26.04");
    project.declare("python = '3.7'\npip = ['docopt==0.6.2', 'six']");
    project.build("--as-of 2020-06-01").code(0).marks(&["3.7 1.15.0"]);
    project.build("").code(0);
    let lock = project.read("repro.lock");
    assert!(
        lock.lines().any(|line| line.contains("name = \"setuptools\"") && line.contains("builds docopt")),
        "{lock}"
    );
}

#[test]
fn a_source_package_sees_the_environment_where_its_pip_would_show_it() {
    let site = Site::start();
    site.make(
        r#"for name in legacy modern; do
        mkdir -p files /tmp/$name-1
        printf '%s\n' 'import setuptools, subprocess, sys' \
          'status = subprocess.call([sys.executable, "-c", "import six"], cwd="/")' \
          "open('$name.py', 'w').write('SAW_SIX = %s' % (status == 0))" \
          "setuptools.setup(name='$name', version='1001', py_modules=['$name'])" > /tmp/$name-1/setup.py
        [ $name = legacy ] || touch /tmp/$name-1/pyproject.toml
        tar -C /tmp -czf files/$name-1001.tar.gz $name-1
        echo "<a href='files/$name-1001.tar.gz'>$name-1001.tar.gz</a>" >> links.html
        done"#,
    );
    let project = Project::with_steps(
        "- run: python -c 'import legacy, modern; print(\">\", legacy.SAW_SIX, modern.SAW_SIX)'",
    );
    for (pip, saw_six) in [("pip<25.3", "True False"), ("pip>=25.3", "False False")] {
        let lines = format!("['--find-links {}/links.html', 'legacy==1001', 'modern==1001']", site.url);
        let conda = format!("['{pip}', 'setuptools', 'wheel', 'six']");
        project.declare(&format!("python = '3.11'\nconda = {conda}\npip = {lines}"));
        project.build("").code(0).marks(&[saw_six]);
    }
}

#[test]
fn python_3_6_installs_with_its_own_pip() {
    let project = Project::with_steps(
        "- run: python -c 'import docopt, dateutil, six, sys; print(\">\", sys.version[:3])'",
    );
    project
        .declare("python = '3.6'\npip = ['docopt==0.6.2', 'python-dateutil']")
        .build("")
        .code(0)
        .marks(&["3.6"]);
    assert!(project.read("repro.lock").contains("name = \"six\""));
    project.build("--locked --offline").code(0);
}
