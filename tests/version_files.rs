//! Setup actions that take their versions from a project's files.

use crate::support::packages::Site;
use crate::support::{Project, Run, WORKFLOW, workflow};

#[test]
fn uv_and_its_environment_follow_the_project() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - uses: astral-sh/setup-uv@v10
          id: uv
          with: {working-directory: app, activate-environment: true, venv-path: env, tool-bin-dir: tools}
        - run: |
            echo ">" $(uv -V | cut -d. -f-2) $(python -V | cut -d. -f-2) ${VIRTUAL_ENV#$PWD/} ${UV_TOOL_BIN_DIR#$PWD/}
            [[ :$PATH: == *:$UV_TOOL_BIN_DIR:* && ${{ steps.uv.outputs.python-version }} == 3.7.* ]]
        - {uses: actions/setup-python@v6, with: {python-version-file: versions}}
        - run: echo ">" $(python -V | cut -d. -f-2) $(which -a python3.7 | grep -c hostedtoolcache)
        "#,
    );
    project.write("app/pyproject.toml", "\u{feff}[dependency-groups]\r\ndev = ['uv>=0.11,<0.12']\r\n");
    project.write("app/.python-version", "3.7\r\n").write("versions", "\u{feff}3.7\r\n>=3.10, <3.12\r\n");
    project.build("").code(0).marks(&["uv 0.11 Python 3.7 app/env app/tools", "Python 3.11 1"]);
    project.repro("replay last").code(0).marks(&["uv 0.11 Python 3.7 app/env app/tools", "Python 3.11 1"]);
}

#[test]
fn miniconda_names_its_environment_test_and_finds_r_in_defaults() {
    let site = Site::start();
    site.add_conda("main", &["app 1 2019"]);
    site.add_conda("r", &["r-base 4 2019"]);
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: conda-incubator/setup-miniconda@v3, with: {environment-file: environment.yml}}
        - {shell: 'bash -l {0}', run: 'echo ">" $CONDA_DEFAULT_ENV $(app) $(r-base)'}"#,
    );
    project.write("environment.yml", "name: dev\nchannels: [defaults]\ndependencies: [app, r-base]\n");
    project.write("../condarc", format!("custom_channels: {{main: '{0}', r: '{0}'}}", site.url));
    let mut build = project.command("build --cell test");
    build.env("CONDARC", project.root.join("../condarc")).finish().code(0).marks(&["test app 1 r-base 4"]);
}

#[test]
fn ruby_compiles_a_gem_with_the_systems_gcc_and_caches_its_bundle() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: ruby/setup-ruby@v1, id: ruby, with: {bundler-cache: true}}
        - run: |
            gem build answer.gemspec; gem install --local answer-1.gem
            echo ">" $(ruby -ranswer -ropenssl -e 'puts RUBY_VERSION[0, 3], RbConfig::CONFIG["CC"], ANSWER') $(which openssl)
            test $(which ask) = ${{ steps.ruby.outputs.ruby-prefix }}/bin/ask
            mkdir -p app/vendor/cache; mv answer-1.gem app/vendor/cache; (cd app; bundle lock --local)
        - {uses: ruby/setup-ruby@v1, with: {ruby-version: '3.4', working-directory: app, bundler-cache: true}}
        - run: cd app; echo ">" $(bundle exec ask) $(ls vendor/bundle/ruby/*/gems)
        "#,
    );
    let gemspec = "Gem::Specification.new('answer', '1') { |s| s.summary = 'x'; s.authors = ['x']
        s.files = Dir['ext/*']; s.extensions = ['ext/extconf.rb']; s.executables = ['ask'] }";
    project
        .write(".tool-versions", "\u{feff}nodejs 20\r\nruby 3.4\r\n")
        .write("Gemfile", "")
        .write("answer.gemspec", gemspec)
        .write("bin/ask", "require 'answer'; puts ANSWER")
        .write("ext/extconf.rb", "require 'mkmf'; have_func('rb_define_global_const') or abort; create_makefile('answer')")
        .write("ext/answer.c", "#include <ruby.h>\nvoid Init_answer(void) { rb_define_global_const(\"ANSWER\", INT2FIX(42)); }\n")
        .write("app/Gemfile", "gem 'answer'\n");
    project.build("").code(0).marks(&["3.4 gcc 42 /usr/bin/openssl", "42 answer-1"]).says("setup-ruby-");
    project.write(WORKFLOW, workflow("steps: [{uses: ruby/setup-ruby@v1, with: {ruby-version: jruby}}]"));
    project.build("").code(1).says("`jruby` is no release of CRuby");
}

#[test]
fn pnpm_installs_and_runs_on_the_node_of_the_job() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: pnpm/action-setup@v4, with: {run_install: 'args: [--offline]'}}
        - {uses: actions/setup-node@v6, with: {node-version-file: package.json, cache: pnpm}}
        - {uses: actions/setup-node@v6}
        - run: echo ">" $(pnpm -v) $(pnpm -s major) $(pnpm config get user-agent | grep -o 'node/v[0-9]*')
        "#,
    );
    let manifest = r#"{
        "packageManager": "pnpm@10.33.0",
        "engines": {"node": ">=18"},
        "devEngines": {"runtime": {"name": "node", "version": "20"}},
        "dependencies": {"part": "file:part"},
        "scripts": {"major": "node -p \"require('part')\""}
    }"#;
    project
        .write("package.json", format!("\u{feff}{manifest}"))
        .write("part/package.json", r#"{"name": "part", "version": "1.0.0"}"#)
        .write("part/index.js", "module.exports = parseInt(process.versions.node)");
    project.build("").code(0).marks(&["10.33.0 20 node/v20"]);
}
