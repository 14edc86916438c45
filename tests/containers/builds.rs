//! `docker/build-push-action`.

use std::fs;

use crate::support::images::{Layout, has, unpack};
use crate::support::packages::Site;
use crate::support::{Finished, Project, Run};

fn building(with: &str, then: &str) -> Project {
    let steps = format!(
        "- {{uses: docker/build-push-action@v6, with: {{tags: built, {with}}}}}\n- run: |\n    {then}"
    );
    Project::with_steps(&steps).boxed()
}

/// Asserts which `RUN` commands ran, by the words that they printed after `ran `.
#[track_caller]
fn ran(built: Finished, expected: &str) -> Finished {
    let found: Vec<&str> = built.stdout.lines().filter_map(|line| line.strip_prefix("ran ")).collect();
    assert_eq!(found.join(" "), expected, "{}{}", built.stdout, built.stderr);
    built
}

#[test]
fn chained_builds_rerun_only_what_follows_a_change() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job(
        r#"
        strategy: {matrix: {python: ["3.9"]}}
        steps:
        - uses: actions/checkout@v3
        - uses: docker/setup-qemu-action@v2
        - uses: docker/setup-buildx-action@v2
        - uses: docker/build-push-action@v2
          with:
            build-args: |
              PYTHON=${{ matrix.python }}
            file: dockers/base/Dockerfile
            push: false
            tags: team/app:base-py${{ matrix.python }}
        - uses: docker/build-push-action@v2
          with: {build-args: "PYTHON=${{ matrix.python }}", file: dockers/runner/Dockerfile, tags: runner}
        - run: docker run --rm runner"#,
    )
    .boxed();
    let base = "FROM box\nARG PYTHON=3.8\nRUN echo ran first; echo $PYTHON > /python\nCOPY requirements/ /requirements\nRUN echo ran second";
    let runner = "ARG PYTHON\nFROM team/app:base-py${PYTHON}\nCOPY . /all\nRUN echo ran third\nCMD echo \">\" $(cat /python /requirements/a) $(ls /all)";
    project.write("dockers/base/Dockerfile", base).write("dockers/runner/Dockerfile", runner);
    project.write("requirements/a", "one").write(".dockerignore", "dockers\n*.toml");
    project.build("--dry-run").code(0).says("built by an earlier step").says("replaced by oci:");
    ran(project.build("").code(0), "first second third").marks(&["3.9 one requirements"]);
    ran(project.build("--locked").code(0), "").marks(&["3.9 one requirements"]);
    ran(project.write("dockers/notes", "ignored").build("").code(0), "");
    ran(project.write("README", "").build("").code(0), "third");
    ran(project.write("requirements/a", "two").build("").code(0), "second third")
        .marks(&["3.9 two README requirements"]);

    project.repro("bundle last -o ../run.bundle --with-untracked").code(0);
    let replay = Project::empty()
        .with_own_store()
        .repro(&format!("replay {}/run.bundle", project.folder.path().display()));
    ran(replay.code(0), "second third").marks(&["3.9 two README requirements"]).says("The outcome matched");
}

#[test]
fn what_a_command_fetches_is_pinned_and_replayed() {
    if !has("busybox") {
        return;
    }
    let site = Site::start();
    let project = building("", "docker run built cat /got /added/other.txt");
    site.write("file.txt", "> first\n");
    site.write("other.txt", "> added\n");
    project.write("Dockerfile", "FROM box\nRUN echo ran wget; wget -qO /got http://site.test/file.txt\nADD https://site.test/other.txt /added/");
    project.repro(&format!("lock {}", site.option())).code(0);
    let lock = project.read("repro.lock");
    assert!(lock.contains("site.test/file.txt") && lock.contains("site.test/other.txt"), "{lock}");
    site.write("file.txt", "> second\n");
    ran(project.build("--locked --offline").code(0), "").marks(&["first", "added"]);

    // A stored result still counts as having fetched its files.
    let pins = project.step_pins();
    assert!(!pins.downloads.is_empty());
    fs::remove_file(project.root.join("repro.lock")).unwrap();
    ran(project.build(&site.option()).code(0), "");
    assert_eq!(project.step_pins(), pins);
    project.repro(&format!("lock --update http://site.test/file.txt {}", site.option())).code(0);
    project.build("--locked --offline").code(0).marks(&["second", "added"]);

    project.write("Dockerfile", "FROM box\n\nRUN wget -qO- http://site.test/file.txt; exit 7");
    project.build(&site.option()).code(1).says("Dockerfile:3: the command failed with exit code 7");
    drop(site);
    project.repro("replay last").code(1).marks(&["second"]).says("The outcome matched");
}

#[test]
fn apt_in_a_build_is_pinned() {
    // The package must be one that the base lacks.
    let project = Project::with_steps(
        "- {uses: docker/build-push-action@v6, with: {tags: built}}\n- run: docker run built ed --version | sed 's/^GNU ed.*/> ed/'",
    );
    project.stand_in("debian:*", "debian:13");
    project.write(
        "Dockerfile",
        "FROM debian:trixie\nRUN apt-get update && apt-get install -y ed && rm -rf /var/lib/apt/lists/*",
    );
    project.build("").code(0).marks(&["ed"]).says("debian:13 stands in for debian:trixie");
    assert!(project.read("repro.lock").contains("name = \"ed\""));
    project.write("Dockerfile", project.read("Dockerfile") + " && echo ran again");
    ran(project.build("--locked --offline").code(0), "again").marks(&["ed"]);
}

#[test]
fn mounts_serve_one_command_and_secrets_are_never_kept() {
    if !has("busybox") {
        return;
    }
    let with = "secrets: 'token=${{ secrets.TOKEN }}', build-args: 'ROUND=${{ vars.round }}'";
    let project = building(
        with,
        "docker run built sh -c 'echo \">\" $(ls -d /run/secrets /cache /src /tool 2> /dev/null) $(cat /seen)'",
    );
    project.write("a/source", "bound ").write(
        "Dockerfile",
        "FROM box AS tools\nRUN echo 'staged ' > /made\nFROM box\nARG ROUND\n\
         RUN --mount=type=cache,target=/cache --mount=source=a,target=/src --mount=from=tools,source=/made,target=/tool \\\n\
             --mount=type=secret,id=token --mount=type=secret,id=token,env=TOKEN <<END\n\
         echo $ROUND >> /cache/rounds; touch /src/new 2>&1 | grep Read-only || exit 1\n\
         cat /src/source /tool /cache/rounds > /seen; wc -c < /run/secrets/token >> /seen; echo ${#TOKEN} >> /seen\nEND\n",
    );
    let secret = format!("hidden-{:010}", fastrand::u32(..));
    let build = |round| project.build(&format!("--secret TOKEN={secret} --var round={round}")).code(0);
    build(1).marks(&["bound staged 1 17 17"]);
    build(2).marks(&["bound staged 1 2 17 17"]);
    project.repro(&format!("replay last --secret TOKEN={secret}")).code(0).marks(&["bound staged 1 2 17 17"]);

    project.write(
        "Dockerfile",
        "FROM box\nRUN --mount=type=secret,id=token echo ran leak; cp /run/secrets/token /seen",
    );
    ran(build(3), "leak").says("/seen holds a secret, so this layer is not kept").marks(&["***"]);
    ran(build(3), "leak");
}

#[test]
fn outputs_a_target_and_a_context_in_the_workspace() {
    if !has("busybox umoci") {
        return;
    }
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: echo generated > sub/file
        - uses: docker/build-push-action@v6
          with:
            context: sub
            target: files
            platforms: linux/amd64,linux/arm64
            outputs: |
              type=local,dest=out/files
              type=tar,dest=out/files.tar
              type=oci,dest=out/image.tar
        - run: echo ">" $(cat out/files/file) $(tar tf out/files.tar)
        - {uses: actions/upload-artifact@v4, with: {name: image, path: out/image.tar}}"#,
    );
    project.write(
        "sub/Dockerfile",
        "\u{feff}FROM scratch AS files\r\nCOPY file .\r\nCOPY file in/.\r\nFROM unreachable\r\n",
    );
    project.build("").code(0).marks(&["generated file in/ in/file"]).says("which is left out");
    project.sh("$REPRO artifacts last -o ..; tar xf ../image/image.tar -C ../image");
    assert_eq!(
        fs::read_to_string(unpack(&Layout(project.folder.path().join("image"))).join("file")).unwrap(),
        "generated\n"
    );
}

#[test]
fn a_fault_names_its_line() {
    if !has("busybox") {
        return;
    }
    let project = building("", "true");
    project.build("").code(1).says("there is no Dockerfile");
    for (text, message) in [
        ("FROM box\nCOPY absent /", "Dockerfile:2: there is no `absent` to copy"),
        ("FROM box\n\nRUM true", "Dockerfile:3: "),
        ("FROM box\nUSER nobody\nRUN true", "Dockerfile:3: the image's /etc/passwd has no `nobody`"),
        ("FROM scratch\nRUN true", "/bin/sh: command not found"),
    ] {
        project.write("Dockerfile", text).build("").code(1).says(message);
    }
    project.write("Dockerfile", "FROM\n").build("--dry-run").code(0).says("cannot build Dockerfile:1");
    project.write("Dockerfile", "FROM other").build("").code(3).says("cannot pull other:latest");

    let running = project
        .write("Dockerfile", "FROM box\nRUN echo ran long; sleep 1000")
        .command("build --cell test")
        .start();
    running.wait_for("\nran long").signal(rustix::process::Signal::INT);
    running.finish().code(130);
}

#[test]
fn a_bare_argument_takes_the_variable_of_that_name() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_steps(
        "- {uses: docker/build-push-action@v6, env: {VERSION: 2}, with: {build-args: VERSION}}",
    )
    .boxed();
    project.write("Dockerfile", "FROM box\nARG VERSION=1\nRUN test $VERSION = 2").build("").code(0);
}
