//! The built-in setup actions.

use crate::support::packages::Site;
use crate::support::{Project, WORKFLOW, indented, workflow};

#[test]
fn setup_python_adds_a_layer_and_keeps_what_earlier_steps_did() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: sudo touch /usr/made; sudo rm /usr/bin/zip
        - {uses: actions/setup-python@v5, id: python, with: {python-version-file: pyproject.toml, mirror: elsewhere}}
        - run: |
            test -f /usr/made -a ! -e /usr/bin/zip -a $(which python) = ${{ steps.python.outputs.python-path }}
            test $pythonLocation = /opt/hostedtoolcache/Python/${{ steps.python.outputs.python-version }}/x64
            echo ">" $(python -V | cut -d. -f-2); pip -V; sleep 86409 &
        - {uses: astral-sh/setup-uv@v5, id: uv, with: {version: 0.11.x, python-version: '3.7'}}
        - run: pgrep sleep; echo ">" $(python -V | cut -d. -f-2) ${VIRTUAL_ENV##*/}; uv -V | grep ${{ steps.uv.outputs.uv-version }}
        "#,
    );
    project.write("pyproject.toml", "[project]\nrequires-python = '>=3.10, <3.12'\n");
    project.repro("lock").code(0);
    let built = project
        .build("--locked --json")
        .code(0)
        .marks(&["Python 3.11", "Python 3.7 .venv"])
        .says("the input `mirror` is not supported");
    assert_eq!(built.json()["cells"][0]["layers"].as_array().unwrap().len(), 5);
    project.repro("shell --cell test -- python -V").code(0).says("Python 3.7");
    project.write(
        WORKFLOW,
        workflow("steps: [{uses: actions/setup-python@v5, with: {python-version: '3.99'}}]"),
    );
    project.build("").code(3).says("ci.yml:5 asks for `python 3.99.*`");
}

#[test]
fn node_cmake_and_pixi_are_set_up() {
    let site = Site::start();
    site.add_conda("one", &["app 1 2019"]);
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/setup-node@v4, with: {node-version-file: .nvmrc}}
        - {uses: lukka/get-cmake@latest, with: {cmakeVersion: '~3.27.0'}}
        - {uses: prefix-dev/setup-pixi@v0.9.0, with: {activate-environment: true}}
        - run: echo ">" $(node -v | cut -d. -f1) $(yarn -v | cut -d. -f1) $(cmake --version | grep -o '3\.27') $(app) $ACTIVE_app
        "#,
    );
    let platform = if cfg!(target_arch = "aarch64") { "linux-aarch64" } else { "linux-64" };
    let manifest = format!(
        "[workspace]\nchannels = ['https://site.test/one']\nplatforms = ['{platform}']\n[dependencies]\napp = '*'\n"
    );
    project.write(".nvmrc", "lts/iron\r\n").write("pixi.toml", manifest);
    project.build(&site.option()).code(0).marks(&["v20 1 3.27 app 1 yes"]);
}

#[test]
fn micromamba_makes_an_environment_for_login_shells() {
    let site = Site::start();
    site.add_conda("one", &["app 1 2019", "app 2 2019"]);
    let project = Project::with_steps(&format!(
        r#"
        - {{uses: mamba-org/setup-micromamba@v2, with: {{environment-name: dev, create-args: app=1 -c {}/one}}}}
        - {{shell: 'bash -el {{0}}', run: 'echo ">" $(app) $ACTIVE_app $CONDA_PREFIX; micromamba list | grep app'}}
        - {{shell: 'micromamba-shell {{0}}', run: 'echo ">" $(app)'}}
        - {{shell: 'bash -el {{0}}', run: 'micromamba install -y --override-channels -c https://site.test/one app=2; echo ">" $(app)'}}
        "#,
        site.url
    ));
    project.build(&site.option()).code(0).marks(&["app 1 yes /opt/micromamba/envs/dev", "app 1", "app 2"]);
}

#[test]
fn repro_toml_replaces_channels_and_packages_of_a_file_in_a_replay_too() {
    let site = Site::start();
    site.add_conda("one", &["app 1 2019", "app 2 2019", "pip 1 2019"]);
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: mamba-org/setup-micromamba@v2, with: {environment-file: environment.yml}}
        - {shell: 'bash -el {0}', run: 'echo ">" $(app) $(grep -c absent ~/.condarc)'}"#,
    );
    project.write(
        "environment.yml",
        "name: dev\nchannels: [absent]\ndependencies: [app=7, gone, pip: [Also_Gone>1]]",
    );
    let declare = |gone: &str| {
        let replace = format!("{{ app = 'app=1', gone = '{gone}', also-gone = 'skip' }}");
        project.declare(&format!("channels = ['{}/one']\nreplace = {replace}", site.url))
    };
    declare("skip").build("").code(0).marks(&["app 1 0"]).says("`app=1` stands in for `app=7`");
    project.repro("replay last").code(0).marks(&["app 1 0"]).says("`gone` is left out");
    declare("pip:./local").build("").code(1).says("installed by pip, and are not pinned: ./local");
    let unsolved = declare("gone=2").build("").code(3).says("`replace` in repro.toml asks for `gone=2`");
    unsolved.never_says("environment.yml asks for");
}

/// Creates a project in which a step rewrites the environment file from the matrix before the action reads it, as in
/// PyTorch Lightning.
fn rewriting(package: &str, versions: &str, python: &str, last_steps: &str) -> Project {
    let project = Project::with_job(&indented(
        &format!(
            r#"
        strategy: {{matrix: {{version: [{versions}]}}}}
        defaults: {{run: {{shell: 'bash -l {{0}}'}}}}
        steps:
          - uses: actions/checkout@v2
          - run: sed -i 's/{package}>=1/{package}=${{{{ matrix.version }}}}/' environment.yml
          - uses: goanpeca/setup-miniconda@v1.6.0
            with: {{miniconda-version: 4.7.12, python-version: '{python}', environment-file: environment.yml, activate-environment: dev}}
{}"#,
            indented(last_steps, 10)
        ),
        0,
    ));
    let file = format!(
        "channels: [pytorch]\nvariables: {{LEVEL: file}}\ndependencies:\n- python>=3.6\n- {package}>=1\n- pip:\n  - -r more.txt\n"
    );
    project.write("environment.yml", file).write("more.txt", "tqdm\n").declare("channels = ['conda-forge']");
    project
}

#[test]
fn miniconda_reads_a_rewritten_file_and_conda_works_inside() {
    let project = rewriting(
        "six",
        "1.15, 1.16",
        "3.11",
        r#"
        - run: echo ">" $(python -c 'import six, tqdm; print(six.__version__)') $LEVEL $CONDA_DEFAULT_ENV
        - if: matrix.version == 1.16
          run: conda info | grep 'active environment . dev'; conda list | grep tqdm; conda install -q toolz; conda env config vars set LEVEL=set
        - {if: matrix.version == 1.16, run: 'python -c "import toolz"; echo "> $LEVEL"'}
        - {run: 'false; echo "> unreached"', continue-on-error: true}
        "#,
    );
    project.repro("lock").code(0).says("for 2 cells");
    let built =
        project.repro("build --all --locked").code(0).marks(&["1.15.0 file dev", "1.16.0 file dev", "set"]);
    built.says("the input `miniconda-version: 4.7.12` cannot be honoured");
    project.repro("shell --cell version=1.15 --locked -- bash -lc 'conda list six'").code(0).says("1.15.0");
    project.write("environment.yml", "dependencies:\n- six>=1\n- no-such-package\n");
    project.repro("build --cell version=1.16").code(3).says("environment.yml:3 asks for `no-such-package`");
}

#[test]
#[ignore = "installs two PyTorch environments"]
fn each_cell_imports_its_own_pytorch() {
    let project = rewriting(
        "pytorch",
        "1.6, 1.7",
        "3.7",
        "- run: python -c 'import torch; print(\">\", torch.__version__[:3], int(torch.ones(2).sum()))'",
    );
    project.repro("build --all").code(0).marks(&["1.6 2", "1.7 2"]);
}

#[test]
fn small_tools_are_always_there_and_larger_ones_when_a_step_calls_them() {
    let project = Project::with_steps(
        "- run: $CONDA/bin/conda --version; node --version; patchelf --version; which less autoreconf\n- {run: cargo build, if: runner.os == 'macOS'}",
    ).on("ubuntu-24.04");
    project.build("").code(0).says("conda 2");
    assert!(!project.read("repro.lock").contains("name = \"rust\""));
}

#[test]
fn a_version_file_that_is_missing_is_an_error() {
    let project = Project::with_steps("- {uses: astral-sh/setup-uv@v6, with: {version-file: .tool-version}}");
    project.build("").code(1).says(".tool-version");
}

#[test]
fn what_only_a_run_can_tell_hides_no_tool() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {id: probe, run: "echo 'json={\"on\": true}' >> $GITHUB_OUTPUT"}
        - run: cmake --version > ${{ fromJSON(steps.probe.outputs.json).on }}
        - {uses: ./inner, with: {wanted: "${{ steps.probe.outcome }}"}}"#,
    );
    let inner = r#"[{if: inputs.wanted == 'success', shell: bash, run: 'echo ">" $(node -p 6*7)'}]"#;
    project.write(
        "inner/action.yml",
        format!("inputs: {{wanted: {{}}}}\nruns: {{using: composite, steps: {inner}}}"),
    );
    project.build("").code(0).marks(&["42"]);
}
