//! The real `@actions/core`, `@actions/cache` and `@actions/artifact`, from npm.

use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Project, Run, indented, tools};

const ACTION: &str = r#"
import * as core from "@actions/core";
import * as cache from "@actions/cache";
import artifact from "@actions/artifact";
import fs from "fs";
Object.assign(globalThis, {core, cache, artifact, fs, say: (...words) => console.log(">", ...words)});
const code = `(async () => { ${core.getInput("code", {required: true})} })()`;
await (0, eval)(code);
"#;

/// Creates a project with these steps. `USE` starts a step whose input is JavaScript that can use the toolkit's
/// packages, which are bundled as in real actions.
fn project(steps: &str) -> Project {
    static BUNDLED: LazyLock<String> = LazyLock::new(|| {
        let packages = "@actions/core@3.0.1 @actions/cache@6.3.0 @actions/artifact@6.3.1 esbuild@0.25.0";
        let modules = tools::from_npm(&Vec::from_iter(packages.split(' ')));
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("main.mjs"), ACTION).unwrap();
        let mut esbuild = Command::new(modules.join(".bin/esbuild"));
        esbuild.args(["main.mjs", "--bundle", "--platform=node", "--format=esm", "--keep-names"]);
        esbuild.arg(
            "--banner:js=const require = process.getBuiltinModule('module').createRequire(import.meta.url);",
        );
        esbuild.current_dir(&folder).env("NODE_PATH", modules).finish().code(0).stdout
    });
    let steps = indented(steps, 0).replace("USE", "uses: ./js\n  with:\n   code: |");
    let project = Project::with_steps(&format!("- uses: actions/checkout@v4\n{steps}"));
    project
        .write("js/action.yml", "inputs: {code: {}}\nruns: {using: node24, main: main.mjs}")
        .write("js/main.mjs", &*BUNDLED);
    project
}

#[test]
fn core_and_both_cache_protocols_work_and_archives_deduplicate() {
    let Some(_) = tools::installed("npm") else { return };
    let project = project(
        r#"
        - id: core
          USE
            core.setOutput("text", "two\nlines"); core.exportVariable("SET", "set"); core.addPath("/added"); core.setSecret("hunter2");
            core.warning("doubt", {file: "a.c", startLine: 2}); await core.summary.addHeading("Title").write();
        - run: echo "> ${PATH%%:*} $SET hunter2 [$ACTIONS_RUNTIME_TOKEN]" $(echo "${{ steps.core.outputs.text }}")
        - run: mkdir -p out/empty; head -c 140M /dev/urandom > out/big; ln -s big out/link; install /bin/true out/tool; cp -a out copy
        - USE
            for (const protocol of ["v2", "v1"]) {
              if (protocol == "v1") delete process.env.ACTIONS_CACHE_SERVICE_V2;
              say(await cache.restoreCache(["out"], `${protocol}-a`));
              say(await cache.saveCache(["out"], `${protocol}-a`) > 0, await cache.saveCache(["out"], `${protocol}-a`));
              fs.rmSync("out", {recursive: true});
              say(await cache.restoreCache(["out"], `${protocol}-b`, [`${protocol}-`]), await cache.restoreCache(["other"], `${protocol}-a`));
            }
            fs.writeFileSync("leak", "hunter2"); await cache.saveCache(["leak"], "leak");
        - run: diff -r --no-dereference out copy && test -x out/tool"#,
    );
    let marks = [
        "/added set *** [] two lines",
        "undefined",
        "true -1",
        "v2-a undefined",
        "undefined",
        "true -1",
        "v1-a undefined",
    ];
    let built = project
        .build("")
        .code(0)
        .marks(&marks)
        .says("warning: a.c:2: doubt")
        .says("because it holds a secret");
    let new = |key: &str| {
        built
            .stdout
            .lines()
            .find(|line| line.starts_with(&format!("Cache saved as `{key}`")))
            .unwrap()
            .rsplit(": ")
            .next()
            .unwrap()
    };
    assert!(new("v2-a").ends_with("MB new") && !new("v1-a").contains("MB"), "{}", built.stdout);
    project.repro("show last").says("<h1>Title</h1>");
    project.repro("cache list").says("v1-a").never_says("leak");
}

#[test]
fn artifacts_pass_between_the_toolkit_and_the_built_in_actions_and_replay() {
    let Some(_) = tools::installed("npm") else { return };
    let project = project(
        r#"
        - run: mkdir -p out/sub; seq 3000000 > out/sub/big; install /bin/true out/tool; ln -s tool out/link
        - {uses: actions/upload-artifact@v4, with: {name: ours, path: out}}
        - USE
            const made = await artifact.uploadArtifact("theirs", ["out/sub/big", "out/tool"], "out", {retentionDays: 2, compressionLevel: 0});
            say(await artifact.uploadArtifact("theirs", ["out/tool"], "out").catch(fault => fault.message.includes("409")));
            await artifact.uploadArtifact("single", ["out/tool"], "out", {skipArchive: true});
            say((await artifact.listArtifacts()).artifacts.map(one => one.name).join());
            await artifact.downloadArtifact(made.id, {path: "again"});
            await artifact.downloadArtifact((await artifact.getArtifact("ours")).artifact.id, {path: "ours"});
            await artifact.deleteArtifact("ours");
            say(await artifact.getArtifact("ours").catch(fault => fault.name));
            say(await cache.restoreCache(["out"], "k")); await cache.saveCache(["out"], "k"); say(await cache.restoreCache(["out"], "k"));
        - {uses: actions/download-artifact@v4, with: {name: theirs, path: theirs}}
        - run: diff -r out ours && diff -r again theirs && cmp out/sub/big theirs/sub/big && test ! -x theirs/tool"#,
    );
    let marks = ["true", "ours,theirs,tool", "ArtifactNotFoundError", "undefined", "k"];
    project.build("").code(0).marks(&marks);
    project.repro("artifacts last").says("theirs").never_says("ours");
    project.repro("replay last").code(0).marks(&marks);
}

#[test]
fn a_damaged_archive_is_a_miss_and_is_saved_anew() {
    let Some(_) = tools::installed("npm") else { return };
    let project = project(
        r#"
        - USE
            say(await cache.restoreCache(["out"], "k"));
            fs.writeFileSync("out", "seed${{ vars.seed }}"); await cache.saveCache(["out"], "k");"#,
    );
    let seed = fastrand::u64(..);
    let build = || project.build(&format!("--var seed={seed}")).code(0);
    let content = format!("seed{seed}");
    build().marks(&["undefined"]);
    crate::support::objects::damage(&project.home, &content);
    build().marks(&["undefined"]).says("is damaged, and has been dropped");
    build().marks(&["k"]);
}
