//! The sandbox's `docker`.

use crate::support::images::has;
use crate::support::{Project, Run, processes_with};

#[test]
fn a_script_builds_tags_and_runs() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        export WORD=built
        id=$(printf 'FROM box\nARG WORD\nRUN echo $WORD > /word\nWORKDIR /work\nCMD ["cat", "/word"]' | docker build -q --build-arg WORD -f - .)
        docker tag $id mine:1
        echo "> $(docker run --rm mine:1)"
        mkdir -m 777 out
        echo piped | docker run -i -e WORD -u builder -v "$PWD/out:/work" mine:1 sh -c 'echo $(cat) $WORD $(id -u) $HOME > result'
        echo "> $(cat out/result)"
        docker run box sh -c 'exit 9' || echo "> $?"
        docker run -v shared:/v box sh -c 'until [ -e /v/go ]; do sleep 0.1; done; echo "> together"' &
        docker run -v shared:/v box touch /v/go; wait
        docker run -v "$PWD:/fixed:ro" box touch /fixed/no || echo "> read-only"
        ln -s / root; docker run -v "$PWD/root:/all" box ls /all/etc || echo "> confined"
        for refused in 'ps' 'run -d box' 'run -v /etc:/x box true' 'run absent' 'push box' 'run --gpus all box true'; do
            docker $refused || echo "> $?"
        done"#,
    )
    .boxed();
    let expected = [
        "built",
        "piped built 1234 /home/builder",
        "9",
        "together",
        "read-only",
        "confined",
        "125",
        "125",
        "125",
        "125",
        "1",
        "125",
    ];
    let built = project
        .build("")
        .code(0)
        .marks(&expected)
        .says("`docker ps` is not supported")
        .says("`-d` of `docker run`");
    built
        .says("/fixed/no: Read-only file system")
        .says("/all/etc: No such file or directory")
        .says("/etc cannot be mounted")
        .says("cannot pull absent:latest")
        .says("no step has built or tagged box:latest");
    project.repro("replay last").code(0).marks(&expected);
    project.repro("shell --cell test -- docker run box true").code(1).says("not in `repro shell`");
}

#[test]
fn a_container_ends_with_its_caller_and_with_the_job() {
    if !has("busybox") {
        return;
    }
    let marker = format!("9{}", fastrand::u32(..));
    let script = format!("docker run box sh -c 'sleep {marker} & echo started; wait'");
    let project = Project::with_script(&script).boxed();
    let running = project.command("build --cell test").start();
    running.wait_for("\nstarted").signal(rustix::process::Signal::INT);
    running.finish().code(130);
    assert_eq!(processes_with(&format!("sleep\0{marker}")), 0);
}
