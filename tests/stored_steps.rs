//! Steps whose results are stored: when they are reused, and that they are never stale.

use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::server::{Server, publisher};
use crate::support::small::is_full;
use crate::support::team::{PROJECT, Team, machine};
use crate::support::{Finished, Project, Run, WORKFLOW, indented, workflow};

const INDEX: &str = "--index-url https://site.test/simple --disable-pip-version-check";

fn set_steps<'p>(project: &'p Project, steps: &str) -> &'p Project {
    project.write(WORKFLOW, workflow(&format!("steps:\n- uses: actions/checkout@v4\n{}", indented(steps, 0))))
}

/// Asserts that exactly the steps at these positions were reused from the store.
#[track_caller]
fn cached(built: Finished, expected: &[usize]) -> Finished {
    let steps = built.json()["cells"][0]["steps"].as_array().cloned().unwrap();
    let found: Vec<usize> = (0..steps.len()).filter(|position| steps[*position]["cached"] == true).collect();
    assert_eq!(found, expected, "{}", built.stderr);
    built
}

/// Makes the job fail, and replays its bundle in an empty store. Returns the project that has that store.
fn fails_and_replays_elsewhere(project: &Project, reused: usize, mark: &str) -> Project {
    cached(project.write("verdict", "red").build("--json --offline").code(1), &[reused]);
    project.repro("bundle last -o ../red.bundle --with-untracked").code(0);
    let other = machine();
    let bundle = project.folder.path().join("red.bundle");
    cached(other.repro(&format!("replay {} --json", bundle.display())).code(1), &[reused])
        .marks(&[mark])
        .says("The outcome matched");
    other
}

#[test]
fn an_install_is_reused_until_any_part_of_its_key_changes() {
    let site = Site::start();
    let project = Project::empty();
    site.add_wheel("alpha", "1.0", "");
    site.add_wheel("beta", "1.0", "");
    let steps = |earlier: &str, variable: &str, option: &str| {
        let install = format!(
            "{{env: {{FLAVOUR: {variable}}}, run: pip install {option} {INDEX} -r requirements.txt}}"
        );
        let check = r#"python -c 'import alpha; print(">", alpha.VERSION)'; grep -q green verdict"#;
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
        .write("verdict", "green")
        .write("repro.toml", "")
        .commit("first");
    let first = cached(build(""), &[]).marks(&["1.0"]);
    project.write("main.c", "edited").commit("second");
    let second = cached(build("--locked --offline"), &[2]).marks(&["1.0"]).says("cached, saved ");
    assert_eq!(first.rootfs(), second.rootfs());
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
    steps("echo b > ~/left; sudo touch /etc/left", "b", "-q");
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
    // This bundle would hold a whole base, so only the full form makes it.
    if is_full() {
        fails_and_replays_elsewhere(&project, 2, "1.0")
            .repro("shell last -- python -c 'import alpha, beta'")
            .code(0);
    }
}

/// Each install finds its constraint, or its wheels, in a way that its command line does not show.
#[test]
fn an_install_follows_its_inputs_however_it_finds_them() {
    let site = Site::start();
    let project = Project::empty();
    let wheel = |version: &str| {
        site.add_wheel("alpha", version, "");
        std::fs::read(site.root.join(format!("simple/alpha/alpha-{version}-py3-none-any.whl"))).unwrap()
    };
    let old = wheel("1.0");
    let new = wheel("2.0");
    // Each row has an earlier step's script, the install's variables, its arguments, and the input that changes.
    let ways = [
        ("true", "PIP_CONFIG_FILE: ci/limited.conf", "alpha", "c/sub.txt"),
        ("pip config set install.constraint c/all.txt", "", "alpha", "c/sub.txt"),
        ("true", "", "-r requirements/spaced.txt", "requirements/base deps.txt"),
        ("true", "PIP_CONFIG_FILE: ci/links.conf", "alpha", "the list of files in wheels"),
        ("true", "", "-r requirements/dev.txt", "the list of files in wheels"),
        ("true", "PIP_FIND_LINKS: link", "alpha", "the list of files in wheels"),
    ];
    let job = |(index, (earlier, env, arguments, _)): (usize, &(&str, &str, &str, &str))| {
        format!(
            r#"
  way-{index}:
    runs-on: ubuntu-latest
    env: {{PIP_NO_INDEX: 1, PIP_DISABLE_PIP_VERSION_CHECK: 1, {more}{env}}}
    steps:
    - uses: actions/checkout@v4
    - run: '{earlier}'
    - run: pip install {arguments}
    - run: python -c 'import alpha; print(">", alpha.VERSION)'"#,
            more = if index < 3 { "PIP_FIND_LINKS: both, " } else { "" }
        )
    };
    project
        .write(WORKFLOW, format!("on: push\njobs:{}\n", ways.iter().enumerate().map(job).collect::<String>()))
        .write("both/alpha-1.0-py3-none-any.whl", &old)
        .write("both/alpha-2.0-py3-none-any.whl", &new)
        .write("wheels/alpha-1.0-py3-none-any.whl", &old)
        .write("ci/limited.conf", "[install]\nconstraint = c/sub.txt")
        .write("ci/links.conf", "[install]\nfind-links = wheels")
        .write("c/all.txt", "-c sub.txt")
        .write("c/sub.txt", "alpha==1.0")
        .write("requirements/spaced.txt", "-r \"base deps.txt\"")
        .write("requirements/base deps.txt", "alpha==1.0")
        .write("requirements/dev.txt", "--find-links wheels\nalpha")
        .write("main.c", "");
    std::os::unix::fs::symlink("wheels", project.root.join("link")).unwrap();
    project.commit("first");
    let build = |index: usize| project.repro(&format!("build --json --cell way-{index}")).code(0);
    for index in 0..ways.len() {
        cached(build(index), &[]).marks(&["1.0"]);
    }
    project.write("main.c", "edited");
    for index in 0..ways.len() {
        cached(build(index), &[2]).marks(&["1.0"]);
    }
    project.write("c/sub.txt", "alpha==2.0").write("requirements/base deps.txt", "alpha==2.0");
    for (index, (.., cause)) in ways.iter().enumerate() {
        if index == 3 {
            project.write("wheels/alpha-2.0-py3-none-any.whl", &new);
        }
        cached(build(index).marks(&["2.0"]), &[]).says(&format!("runs again, because {cause} changed"));
    }
}

#[test]
fn a_declared_step_follows_what_it_opens_and_what_it_could_look_for() {
    let project = Project::empty();
    let steps = r#"
        - run: ln hard ~/hard; python -c 'import module'
        - id: it
          run: |
            mkdir -p new/deep; cp copied new/deep
            { cat link/file ~/hard new/deep/copied; ./tool; python -c 'import module; print(module.VALUE)'
              test -e far/away/flag && echo flag || echo none
              test -x mode && echo runs || echo plain
              test -s size && echo full || echo empty
              readlink pointer; } > /opt/result
        - run: echo ">" $(cat /opt/result)"#;
    set_steps(&project, steps).write("repro.toml", "[[step]]\nname = 'it'\ninputs = ['lnk/**']");
    for name in ["real/file", "hard", "copied", "far/away/other", "mode", "unread"] {
        project.write(name, "1 ");
    }
    project
        .write("size", "")
        .write("module.py", "VALUE = 1")
        .write("tool", "#!/bin/sh\necho $GITHUB_REF_NAME");
    project.sh("chmod +x tool; ln -s real link; ln -s here pointer").code(0);
    project.commit("first");
    let build = || project.build("--json").code(0);
    cached(build(), &[]).marks(&["1 1 1 main 1 none plain empty here"]);
    for (edit, expected, cause) in [
        ("echo 2 > real/file", "2 1 1 main 1 none plain empty here", "real/file"),
        ("echo 2 > hard", "2 2 1 main 1 none plain empty here", "what an earlier step left at"),
        ("echo 2 > copied", "2 2 2 main 1 none plain empty here", "copied"),
        ("git switch -qc other", "2 2 2 other 1 none plain empty here", "the variable GITHUB_REF"),
        ("echo VALUE = 2 > module.py", "2 2 2 other 2 none plain empty here", "module.py"),
        ("touch far/away/flag", "2 2 2 other 2 flag plain empty here", "the list of files in far/away"),
        ("chmod +x mode", "2 2 2 other 2 flag runs empty here", "the list of files in the workspace"),
        ("echo > size", "2 2 2 other 2 flag runs full here", "the list of files in the workspace"),
        ("ln -sfn there pointer", "2 2 2 other 2 flag runs full there", "the list of files in the workspace"),
    ] {
        project.sh(edit).code(0);
        cached(build().marks(&[expected]), &[]).says(&format!("runs again, because {cause}"));
    }
    project.write("unread", "edited");
    cached(build(), &[2]).says("`lnk/**` in its `inputs` matches no file");
    project.write("copied", "3 ");
    cached(build(), &[]);
    project.write("copied", "2\n");
    cached(build(), &[2]).marks(&["2 2 2 other 2 flag runs full there"]);
}

#[test]
fn inputs_are_optional_and_add_to_what_is_observed_through_links() {
    let project = Project::empty();
    let steps = r#"
        - {id: observed, run: cat one > /opt/one}
        - {id: declared, run: stat -c %s link/* > /opt/size}
        - run: echo ">" $(cat /opt/one /opt/size)"#;
    let declared = "[[step]]\nname = 'declared'\ninputs = ['link/**']\n";
    set_steps(&project, steps).write("one", "1 ").write("real/file", "1").write("repro.toml", declared);
    project.sh("ln -s real link").code(0);
    cached(project.build("--json").code(0), &[]).marks(&["1 1"]);
    cached(project.write("real/file", "22").build("--json").code(0).marks(&["1 2"]), &[]);
    project.write("repro.toml", format!("{declared}[[step]]\nname = 'observed'"));
    cached(project.build("--json").code(0), &[]);
    cached(project.build("--json").code(0), &[1, 2]);
    cached(project.write("one", "2 ").build("--json").code(0), &[]).marks(&["2 2"]);
}

/// A build backend that needs nothing from an index. Its module has the text of the file `version`.
const BACKEND: &str = r#"
import zipfile
def build_wheel(folder, *_, **__):
    name = "own-1-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.writestr("own.py", f"print('>', {open('version').read()})")
        wheel.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\n")
        wheel.writestr("own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("own-1.dist-info/RECORD", "")
    return name
build_editable = build_wheel
"#;

fn write_package(project: &Project, folder: &str) {
    let system = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    project.write(&format!("{folder}pyproject.toml"), system).write(&format!("{folder}backend.py"), BACKEND);
    project.write(&format!("{folder}version"), "1");
}

#[test]
fn a_local_requirement_within_a_file_follows_its_sources_and_so_does_an_actions() {
    let mut project = Project::empty();
    let (tools, _server) = publisher(&mut project);
    let step = "{shell: bash, run: pip install --no-index -r $GITHUB_ACTION_PATH/list.txt}";
    tools.write("action.yml", format!("runs: {{using: composite, steps: [{step}]}}"));
    tools.write("list.txt", "-e ./lib").commit("first");
    write_package(&project, "lib/");
    write_package(&project, "other/");
    project.write("other/version", "3");
    set_steps(&project, "- uses: team/tools@main\n- run: python -m own").commit("first");
    project.build("").code(0).marks(&["1"]);
    project.write("lib/version", "2").build("").code(0).marks(&["2"]).says("because lib/version changed");
    project.write("other/version", "4").build("").code(0).marks(&["2"]).says("Cached: ");
    tools.write("list.txt", "./other").commit("second");
    project.repro("lock --update team/tools").code(0);
    project.build("").code(0).marks(&["4"]);
}

#[test]
fn what_git_or_an_api_answers_is_asked_for_again_but_a_pinned_download_is_not() {
    let site = Site::start();
    let project = Project::empty();
    let library = Project::empty();
    let git = Server::git(library.folder.path().into(), None);
    write_package(&library, "");
    library.commit("first");
    std::fs::create_dir(site.root.join("api")).unwrap();
    site.write("tool.txt", "tool ");
    site.write("api/latest", "1");
    let api = Server::start({
        let path = site.root.join("api/latest");
        move |request| {
            let kind: tiny_http::Header = "Content-Type: application/json".parse().unwrap();
            let answer = tiny_http::Response::from_data(std::fs::read(&path).unwrap());
            request.respond(answer.with_header(kind)).unwrap();
        }
    });
    let steps = r#"
        - {id: file, run: curl -sf https://site.test/tool.txt -o /opt/tool}
        - {id: api, run: curl -sf https://api.test/latest -o /tmp/latest}
        - {id: clone, run: git clone -q https://git.test/app /tmp/library}
        - run: echo ">" $(cat /opt/tool /tmp/latest) $(cat /tmp/library/version)"#;
    let declared = ["file", "api", "clone"].map(|id| format!("[[step]]\nname = '{id}'\ninputs = []\n"));
    set_steps(&project, steps).write("repro.toml", declared.concat()).commit("first");
    let hosts = [site.option(), api.named("api.test"), git.named("git.test")].join(" ");
    let build = || project.build(&format!("--json {hosts}")).code(0);
    build().marks(&["tool 1 1"]);
    site.write("api/latest", "2");
    library.write("version", "2").commit("second");
    cached(build().marks(&["tool 2 2"]), &[1]).says("no pin holds what https://api.test/latest answered");

    project.write("list.txt", "git+https://git.test/app");
    set_steps(&project, "- run: pip install --no-index -r list.txt\n- run: python -m own");
    build().marks(&["2"]);
    library.write("version", "3").commit("third");
    build().marks(&["3"]).says("no pin holds what https://git.test/app/info/refs answered");
}

#[test]
fn apt_and_a_virtual_environment_are_reused_one_upon_the_other() {
    let site = Site::start();
    let project = Project::empty();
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
    let team = Team::start(None, "");
    let project = Project::empty().with_own_store().boxed();
    let steps = r#"
        - id: third
          name: Build third party
          run: |
            cat third_party/*.c > library.a; ln library.a same.a; rm third_party/junk; mkdir -p /opt/made; date +%N > /opt/made/stamp
            echo version=7 >> $GITHUB_OUTPUT; echo MADE=yes >> $GITHUB_ENV; echo /opt/made >> $GITHUB_PATH
        - run: |
            [ ! third_party/a.c -nt library.a ]; [ ! -e third_party/junk ]; [ -e /opt/made/stamp ]; [ library.a -ef same.a ]
            echo ">" $(cat library.a) ${{ steps.third.outputs.version }} $MADE ${PATH%%:*}; grep -q green verdict"#;
    let job =
        set_steps(&project, steps).read(WORKFLOW).replace("    steps:", "    container: box\n    steps:");
    let declared = "[[step]]\nname = 'Build third party'\ninputs = ['third_party/**']";
    project.write(WORKFLOW, job).write("repro.toml", project.read("repro.toml") + declared);
    project.write("third_party/a.c", "one").write("third_party/junk", "");
    project.write("main.c", "").write("verdict", "green").commit("first");
    project.git(&format!("remote add origin https://{PROJECT}"));
    cached(team.run(&project, 0, "build --cell test --json --push").code(0), &[])
        .marks(&["one 7 yes /opt/made"]);
    project.write("main.c", "edited").commit("second");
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
        ("run: git rev-parse HEAD > /opt/commit", "it read the repository, at .git/"),
        ("run: ln -s ~/.cache/uv/archive /opt/package", "it left links into a package manager's cache"),
        ("run: echo ::add-mask::later", "it masked a value"),
    ] {
        // Only a secret that the cell uses is looked for.
        let uses_it = "- {run: 'true', env: {KEY: '${{ secrets.KEY }}'}}";
        set_steps(&project, &format!("{uses_it}\n- {{id: it, {step}}}"));
        for _ in 0..2 {
            cached(project.build("--json --secret KEY=hidden-text").code(0), &[])
                .says(&format!("not stored, because {cause}"));
        }
    }
    set_steps(
        &project,
        "- {id: it, run: echo retal-nwonk | rev > /opt/file}\n- run: echo ::add-mask::$(cat /opt/file)",
    );
    for _ in 0..2 {
        cached(project.build("--json").code(0), &[]);
    }
    set_steps(&project, "- {id: it, run: exit 1}");
    for _ in 0..2 {
        cached(project.build("--json").code(1), &[]);
    }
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
            let number = random.u8(..);
            let mode = random.choice([700, 755, 711]).unwrap();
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
        assert!(!expected.is_empty(), "{plain}");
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

#[test]
fn a_step_is_not_stored_where_inotify_is_used_up() {
    let project = Project::empty();
    set_steps(&project, "- {id: it, run: cat a/b/file > /opt/copy}\n- run: sed 's/^/> /' /opt/copy");
    project.write("repro.toml", "[[step]]\nname = 'it'").write("a/b/file", "").commit("first");
    for (limit, cause) in [
        ("1 > /proc/sys/user/max_inotify_watches", "the workspace has more folders than"),
        ("0 > /proc/sys/user/max_inotify_instances", "inotify cannot start"),
    ] {
        // A user namespace of the test's own can lower its limits, and no one else's.
        let script = format!("echo {limit}; exec $REPRO build --cell test --json");
        for content in ["1\n", "2\n"] {
            let built = project.write("a/b/file", content).script("unshare -Ur bash -ec", &script).finish();
            cached(built.code(0), &[]).marks(&[content.trim()]).says(&format!("not stored, because {cause}"));
        }
    }
}

#[test]
fn an_unprivileged_users_steps_are_observed_too() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job(
        r#"
        container: box
        steps:
        - uses: actions/checkout@v4
        - {id: it, run: cp a/file /copy}
        - run: echo ">" $(cat /copy)"#,
    );
    let project = project.boxed();
    project.write("repro.toml", project.read("repro.toml") + "[[step]]\nname = 'it'");
    project.write("a/file", "1").commit("first");
    project.sh("chmod -R a+rwX ..");
    let build = || project.unprivileged("build --cell test --json").finish().code(0);
    cached(build(), &[]);
    cached(build(), &[1]).marks(&["1"]);
    project.write("a/file", "2");
    cached(build(), &[]).marks(&["2"]);
}

/// Release 0.1.0 made the bundle, from a second build of the project in `1.tgz`. Its steps are for x86-64.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_run_that_reused_a_result_of_format_1_still_replays() {
    let bundle = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/1-reused.bundle");
    cached(machine().repro(&format!("replay {bundle} --json")).code(0), &[1]).says("The outcome matched");
}
