//! Steps whose results are stored: when they are reused, and that they are never stale.

use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::small::is_full;
use crate::support::team::{PROJECT, Team, machine};
use crate::support::{Finished, Project, WORKFLOW, indented, workflow};

const INDEX: &str = "--index-url https://site.test/simple --disable-pip-version-check";

fn set_steps<'p>(project: &'p Project, steps: &str) -> &'p Project {
    project.write(WORKFLOW, workflow(&format!("steps:\n- uses: actions/checkout@v4\n{}", indented(steps, 0))))
}

/// The positions of the steps that were not run.
#[track_caller]
fn cached(built: Finished, expected: &[usize]) -> Finished {
    let steps = built.json()["cells"][0]["steps"].as_array().cloned().unwrap();
    let found: Vec<usize> = (0..steps.len()).filter(|position| steps[*position]["cached"] == true).collect();
    assert_eq!(found, expected, "{}", built.stderr);
    built
}

/// Returns the other machine.
fn fails_and_replays_elsewhere(project: &Project, reused: usize, mark: &str) -> Project {
    cached(project.write("fail", "").build("--json --offline").code(1), &[reused]);
    project.repro("bundle last -o ../red.bundle").code(0);
    let (other, bundle) = (machine(), project.folder.path().join("red.bundle"));
    cached(other.repro(&format!("replay {} --json", bundle.display())).code(1), &[reused])
        .marks(&[mark])
        .says("The outcome matched");
    other
}

#[test]
fn an_install_is_reused_until_any_part_of_its_key_changes() {
    let (site, project) = (Site::start(), Project::empty());
    site.add_wheel("alpha", "1.0", "");
    site.add_wheel("beta", "1.0", "");
    let steps = |earlier: &str, variable: &str, option: &str| {
        let install = format!(
            "{{env: {{FLAVOUR: {variable}}}, run: pip install {option} {INDEX} -r requirements.txt}}"
        );
        let check = r#"python -c 'import alpha; print(">", alpha.VERSION)'; [ ! -e fail ]"#;
        set_steps(&project, &format!("- run: {earlier}\n- {install}\n- run: |\n    {check}"));
    };
    let build = |more: &str| project.build(&format!("--json {} {more}", site.option())).code(0);
    let reruns = |cause: &str| {
        cached(build(""), &[]).says(&format!("This step runs again, because {cause}"));
        cached(build("--locked --offline"), &[2])
    };
    steps("echo a > ~/left", "a", "");
    project
        .write("requirements.txt", "-r more/nested.txt")
        .write("more/nested.txt", "alpha")
        .write("main.c", "")
        .commit("first");
    let first = cached(build(""), &[]).marks(&["1.0"]);
    project.write("main.c", "edited").write("src/new.c", "").commit("second");
    let second = cached(build("--locked --offline"), &[2]).marks(&["1.0"]).says("cached, saved ");
    assert_eq!(first.json()["cells"][0]["rootfs"], second.json()["cells"][0]["rootfs"]);
    project
        .repro(&format!("diff {} {}", first.run(), second.run()))
        .code(0)
        .never_says("Packages")
        .never_says("responses");
    cached(build("--no-step-cache"), &[]);

    steps("echo a > ~/left", "a", "-q");
    reruns("the script changed");
    steps("echo a > ~/left", "b", "-q");
    reruns("the variable FLAVOUR changed");
    project.write("more/nested.txt", "alpha\nbeta");
    reruns("more/nested.txt changed");
    steps("echo b > ~/left", "b", "-q");
    reruns("what an earlier step left at /home/runner/left changed");
    steps("echo b > ~/left; echo > /etc/left", "b", "-q");
    reruns("what an earlier step left at /etc/left changed");
    project.declare("apt = ['ed']");
    reruns("the layers below changed");
    site.add_wheel("alpha", "2.0", "");
    let old_lock = project.read("repro.lock");
    project.repro(&format!("lock --update alpha {}", site.option())).code(0);
    cached(build(""), &[2]).marks(&["2.0"]);
    project.write("repro.lock", old_lock);
    reruns("the pin of alpha changed").marks(&["1.0"]);

    drop(site);
    // That would pack a base.
    if is_full() {
        fails_and_replays_elsewhere(&project, 2, "1.0")
            .repro("shell last -- python -c 'import alpha, beta'")
            .code(0);
    }
}

#[test]
fn apt_and_a_virtual_environment_are_reused_one_upon_the_other() {
    let (site, project) = (Site::start(), Project::empty());
    site.add_wheel("alpha", "1.0", "");
    let steps = format!(
        r#"
        - run: sudo apt-get update && sudo apt-get install -y ed
        - run: |
            python -m venv --without-pip --system-site-packages .venv
            .venv/bin/python -m pip install {INDEX} alpha
        - run: sudo apt-get install -y bc | cat; which ed bc; .venv/bin/python -c 'import alpha'"#
    );
    set_steps(&project, &steps).commit("first");
    cached(project.build(&format!("--json {}", site.option())).code(0), &[]);
    let lock = project.read("repro.lock");
    cached(project.build("--json --offline").code(0), &[1, 2]);
    assert_eq!(project.read("repro.lock"), lock);
}

#[test]
fn a_declared_step_keeps_its_files_and_outputs_and_is_shared() {
    if !has("busybox") {
        return;
    }
    let (team, project) = (Team::start(None, ""), Project::empty().with_own_store().boxed());
    let steps = r#"
        - id: third
          name: Build third party
          run: |
            cat third_party/*.c > library.a; rm third_party/junk; mkdir -p /opt/made; date +%N > /opt/made/stamp
            echo version=7 >> $GITHUB_OUTPUT; echo MADE=yes >> $GITHUB_ENV; echo /opt/made >> $GITHUB_PATH
        - run: |
            [ ! third_party/a.c -nt library.a ]; [ ! -e third_party/junk ]; [ -e /opt/made/stamp ]
            echo ">" $(cat library.a) ${{ steps.third.outputs.version }} $MADE ${PATH%%:*}; [ ! -e fail ]"#;
    let job =
        set_steps(&project, steps).read(WORKFLOW).replace("    steps:", "    container: box\n    steps:");
    let declared = "[[step]]\nname = 'Build third party'\ninputs = ['third_party/**']";
    project.write(WORKFLOW, job).write("repro.toml", project.read("repro.toml") + declared);
    project.write("third_party/a.c", "one").write("third_party/junk", "").commit("first");
    project.git(&format!("remote add origin https://{PROJECT}"));
    cached(team.run(&project, 0, "build --cell test --json --push").code(0), &[])
        .marks(&["one 7 yes /opt/made"]);
    project.write("main.c", "").commit("second");
    cached(project.build("--json").code(0), &[1]).marks(&["one 7 yes /opt/made"]);

    let teammate = Project { home: project.folder.path().join("other-store"), ..project };
    cached(team.run(&teammate, 1, "build --cell test --json").code(0), &[1]).marks(&["one 7 yes /opt/made"]);
    let edited = teammate.write("third_party/b.c", " two").build("--json").code(0);
    cached(edited, &[]).marks(&["one two 7 yes /opt/made"]).says("because third_party/b.c changed");
    fails_and_replays_elsewhere(&teammate, 1, "one two 7 yes /opt/made");
}

#[test]
fn a_step_in_doubt_is_not_stored_and_says_why() {
    let project = Project::empty();
    project.write("repro.toml", "[[step]]\nname = 'it'\ninputs = []").write("source", "").commit("first");
    for (step, cause) in [
        ("run: 'true', env: {KEY: '${{ secrets.KEY }}'}", "its variable KEY holds a secret"),
        ("run: echo hidden-text | rev | rev > /opt/file", "its script holds a secret"),
        ("run: echo txet-neddih | rev > /opt/file", "a file of it holds a secret"),
        ("run: sleep 100 &", "it left a process running"),
        (
            "run: echo patched > source",
            "it changed /home/runner/work/app/app/source, which is not among its inputs",
        ),
        ("run: git tag made", "it changed /home/runner/work/app/app/.git/"),
        ("run: echo ::add-mask::later", "it masked a value"),
    ] {
        set_steps(&project, &format!("- {{id: it, {step}}}"));
        for _ in 0..2 {
            cached(project.build("--json --secret KEY=hidden-text").code(0), &[])
                .says(&format!("not stored, because {cause}"));
        }
    }
    set_steps(
        &project,
        "- {id: it, run: echo retal-nwonk | rev > /opt/file}\n- run: echo ::add-mask::$(cat /opt/file)",
    );
    (0..2).for_each(|_| _ = cached(project.build("--json").code(0), &[]));
    set_steps(&project, "- {id: it, run: exit 1}");
    (0..2).for_each(|_| _ = cached(project.build("--json").code(1), &[]));
}

#[test]
fn random_steps_leave_the_same_files_with_and_without_the_cache() {
    const LIST: &str = r#"find /opt/x /usr/share/common-licenses /tmp ~/x x -printf '%p %y %m %l ' -type f -exec cat {} \; -o -printf '\n' | sort | sed 's/^/> /'"#;
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut change = || {
            let folder = random.choice(["/opt/x", "/usr/share/common-licenses", "/tmp", "~/x", "x"]).unwrap();
            let [path, other] =
                [(); 2].map(|()| format!("{folder}/{}", random.choice(["a", "b", "a/c", "GPL"]).unwrap()));
            let (number, mode) = (random.u8(..), random.choice([700, 755, 711]).unwrap());
            match random.u8(..8) {
                0 | 1 => format!("echo {number} >> {path}"),
                2 => format!("mkdir -p {path}"),
                3 => format!("rm -rf {path}"),
                4 => format!("rm -rf {path}; mkdir {path}"),
                5 => format!("chmod {mode} {path}"),
                6 => format!("ln -sfn nowhere-{number} {path}"),
                _ => format!("mv {path} {other}"),
            }
        };
        let mut step = |id: &str| {
            format!(
                "- {{id: {id}, run: '{{ {}; }} 2> /dev/null || true'}}\n",
                [(); 20].map(|()| change()).join("; ")
            )
        };
        let steps = ["one", "plain", "two", "three"].map(&mut step).concat();
        let project = Project::empty();
        let start = "rm /usr/share/common-licenses/{*-*,Artistic,BSD}; mkdir /opt/x ~/x x";
        set_steps(&project, &format!("- run: {start}\n{steps}- run: |\n    {LIST}"));
        project.write(
            "repro.toml",
            ["one", "two", "three"].map(|id| format!("[[step]]\nname = '{id}'\ninputs = []\n")).concat(),
        );
        let plain = project.build("--no-step-cache").code(0).stdout;
        let expected: Vec<&str> = plain.lines().filter_map(|line| line.strip_prefix("> ")).collect();
        cached(project.build("--json").code(0), &[]).marks(&expected);
        cached(project.build("--json").code(0), &[2, 4, 5]).marks(&expected);
    }
}

#[test]
fn two_steps_that_leave_the_system_alone_are_both_reused_with_their_temporary_files() {
    let project = Project::empty();
    let steps = r#"
        - {name: one, run: echo 1 > $RUNNER_TEMP/variables.json}
        - {name: two, run: echo 2 > $RUNNER_TEMP/step-output}
        - run: cd $RUNNER_TEMP; echo ">" $(cat variables.json step-output)"#;
    let declared = "[[step]]\nname = 'one'\ninputs = []\n[[step]]\nname = 'two'\ninputs = []";
    set_steps(&project, steps).write("repro.toml", declared).commit("first");
    cached(project.build("--json").code(0), &[]);
    cached(project.build("--json").code(0), &[1, 2]).marks(&["1 2"]);
}
