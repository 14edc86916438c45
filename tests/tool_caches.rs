//! The `cache` inputs of setup actions, and ccache.

use crate::support::Project;

#[test]
fn pip_uv_and_npm_find_their_downloads_again() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/setup-python@v5, id: pip, with: {python-version: "3.12", cache: pip}}
        - {uses: astral-sh/setup-uv@v6, id: uv}
        - {uses: actions/setup-node@v4, id: npm, with: {cache: npm}}
        - run: |
            echo "> ${{ join(steps.*.outputs.cache-hit) }}"
            test ${{ steps.pip.outputs.cache-hit }} = false || offline=--offline
            pip install -r requirements.txt
            uv pip install $offline --target lib -r requirements.txt
            npm install $offline --no-audit ms@2.1.3"#,
    );
    project
        .build("")
        .code(1)
        .says("`cache` needs a file that matches **/requirements.txt or **/pyproject.toml");
    project.write("requirements.txt", "six==1.16.0").write("package-lock.json", "{}");
    project.build("").code(0).marks(&["false,false,false"]).never_says("warning:");
    project.build("").code(0).marks(&["true,true,true"]);
    let changed =
        project.write("requirements.txt", "six==1.17.0").build("").code(0).marks(&["false,false,true"; 2]);
    changed
        .says("now asks for six==1.17.0, so the cell starts again")
        .says("Cache falls back to `setup-python-pip-debian13-3.12")
        .says("requirements.txt changed since");
}

#[test]
fn a_second_build_compiles_from_ccache_and_sccache() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: hendrikmuhs/ccache-action@v1.2, with: {key: "${{ github.job }}", create-symlink: true, evict-old-files: job}}
        - {uses: hendrikmuhs/ccache-action@v1.2, with: {variant: sccache, max-size: 100M}}
        - run: |
            /usr/bin/g++ --version; g++ -c a.cpp; /usr/lib/ccache/cc -c -x c a.cpp; sccache /usr/bin/g++ -c a.cpp
            ours=$(ccache --print-stats | awk '/cache_hit/ { hits += $2 } END { print hits }')
            echo "> $ours $(sccache --show-stats | awk '/^Cache hits +[0-9]/ { print $3 }')""#,
    );
    project.write("a.cpp", "int main() {}");
    project.build("").code(0).marks(&["0 0"]).says("Cache saved as `ccache-test-20");
    project.build("").code(0).marks(&["2 1"]).says("Cache hit for `ccache-test-20");
}

#[test]
fn pixi_keeps_the_environment_of_its_lock() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: prefix-dev/setup-pixi@v0.9, with: {run-install: false}}
        - run: pixi init . && pixi add --no-install zlib
        - {uses: prefix-dev/setup-pixi@v0.9, with: {cache: true}}
        - run: test -f .pixi/envs/default/include/zlib.h"#,
    );
    project.build("").code(0).says("Cache saved as `pixi-");
    project.build("").code(0).says("Cache hit for `pixi-");
}
