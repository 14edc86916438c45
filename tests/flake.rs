//! `repro flake`, and the seeds of its tries. Every test fixes its seeds, or has an outcome that no seed changes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::small::is_full;
use crate::support::{Finished, Project, Run, kinds_of_users};

/// Fails for one of Python's hash seeds in ten, and writes a JUnit report.
const HASH_TEST: &str = r#"
word = hash("flaky")
print(">", word)
failure = '<failure message="unlucky"/>' if word % 10 == 0 else ""
with open("report.xml", "w") as report:
    report.write(f'<testsuite name="s"><testcase name="steady"/><testcase name="hashes">{failure}</testcase></testsuite>')
raise SystemExit(bool(failure))
"#;

fn marks(finished: &Finished) -> Vec<String> {
    let lines = finished.stdout.lines().chain(finished.stderr.lines());
    lines.filter_map(|line| line.strip_prefix("> ")).map(String::from).collect()
}

/// Returns the ids of the tries that were kept.
fn kept(document: &Value) -> Vec<String> {
    let cells = document["cells"].as_array().unwrap().iter();
    cells.filter_map(|cell| cell["run"].as_str()).map(String::from).collect()
}

#[test]
fn a_test_that_fails_for_one_hash_seed_in_ten_is_caught_and_fails_again_for_another_user() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {name: Prepare, run: echo prepared | tee /tmp/state}
        - {name: Test, run: cat /tmp/state && python3 hashes.py}
        - {uses: actions/cache/save@v4, with: {path: report.xml, key: k}}
        - {uses: actions/upload-artifact@v4, if: always(), with: {path: report.xml}}"#,
    );
    project.declare(&project.small_base_with_python()).write("hashes.py", HASH_TEST).commit("test");
    let count = if is_full() { 100 } else { 12 };
    let flaked = project.repro(&format!("flake --cell test -n {count} -j 2 --seed 1 --json")).code(1);
    let flaked = flaked.says("Each try begins at step 3 (Test)").says("s: hashes");
    assert_eq!(flaked.stderr.matches("==> Prepare").count(), 1);
    let document = flaked.json();
    let runs = kept(&document);
    assert!((1..count / 2).contains(&runs.len()), "{runs:?}");
    let cells = document["cells"].as_array().unwrap();
    assert!(cells.iter().zip(1..).all(|(cell, seed)| cell["seed"] == seed && cell["clean"] == false));
    assert_eq!(cells.len(), count);
    assert_eq!(cells.iter().map(|cell| cell["load"].as_u64()).collect::<BTreeSet<_>>().len(), 3);
    let rate = |of: &Value| json!([of["name"], of["failed"], of["tries"]]);
    let flake = &document["flake"];
    assert_eq!(rate(&flake["steps"][0]), json!(["Test", runs.len(), count]));
    assert_eq!(rate(&flake["tests"][0]), json!(["hashes", runs.len(), count]));
    assert_eq!(rate(&flake["tests"][1]), json!(["steady", 0, count]));

    let listed = project.repro("runs -n 100 --json").json();
    let listed = listed.as_array().unwrap().iter().map(|run| run["run"].as_str().unwrap().to_owned());
    assert_eq!(listed.collect::<BTreeSet<_>>(), runs.iter().cloned().collect());
    assert_eq!(project.repro("cache list --json").stdout.trim(), "[]");
    assert!(!project.root.join("repro.lock").exists());
    let hash = marks(&project.repro(&format!("logs {}", runs[0])).says("==> Prepare\nprepared"));

    let stranger = Project::empty();
    let bundle = stranger.root.join("red.repro");
    project.repro(&format!("bundle {} -o {}", runs[0], bundle.display())).code(0);
    fs::set_permissions(bundle, fs::Permissions::from_mode(0o644)).unwrap();
    for _ in 0..if is_full() { 20 } else { 3 } {
        let replayed = stranger.unprivileged("replay red.repro").finish().code(1).says("The outcome matched");
        assert_eq!(marks(&replayed), hash);
    }
    for command in ["replay", "shell", "resume", "flake"] {
        let refused = stranger.unprivileged(&format!("{command} red.repro --secret KEY=hunter22")).finish();
        refused.code(2).says("a seed cannot be combined with secrets");
    }
    for command in ["shell last", "resume last", "flake --cell test"] {
        project.repro(&format!("{command} --allow-writes")).code(2).says("combined with --allow-writes");
    }
}

/// Prints a line for each source of randomness. `RACE` only changes the order in which processes run.
const SOURCES: &str = r#"
bytes() { head -c 8 /dev/urandom | od -An -tx8 | tr -d ' '; }
python3 - <<'END'
import ctypes, os, random, stat, uuid
libc = ctypes.CDLL(None)
libc.sbrk.restype = libc.getauxval.restype = ctypes.c_ulong
with open("/dev/random", "rb", buffering=0) as device:
    assert stat.S_ISCHR(os.fstat(device.fileno()).st_mode)
    vector = bytearray(8)
    os.readv(device.fileno(), [vector])
class Usage(ctypes.Structure):
    _fields_ = [("heap", ctypes.c_int), ("rest", ctypes.c_int * 9)]
libc.mallinfo.restype = Usage
heap = libc.sbrk(0) - libc.mallinfo().heap
for value in hash("a"), random.random(), uuid.uuid4(), vector.hex(), ctypes.cast(libc.sbrk, ctypes.c_void_p).value, heap:
    print(">", value)
print(">", ctypes.string_at(libc.getauxval(25), 16).hex())
END
echo "> $(dd if=/dev/urandom bs=1M count=1 status=none | tee large | sha256sum)"
test "$(wc -c < large)" = 1048576
echo "> $(bytes)"; echo "> $(bytes)"
echo "> $(sudo python3 -c 'print(hash("a"))') $(sudo grep -m 1 -o '^[^ ]*' /proc/self/maps)"
(sleep 0.${RACE:-0}; bytes > first) &
(sleep 0.1; bytes > second) &
( (sleep 0.1; bytes > orphan.new; mv orphan.new orphan) & )
wait; (until [ -e orphan ]; do sleep 0.05; done)
echo "> $(cat first)"; echo "> $(cat second)"; echo "> $(cat orphan)"; rm orphan
for _ in 1 2 3 4 5 6 7 8 9; do sh -c 'true & true & exec /bin/true'; done
curl -fsS -o /dev/null https://site.test/word
exit 9
"#;

#[test]
fn all_randomness_follows_from_the_seed_and_differs_between_processes() {
    let project = Project::with_script(SOURCES);
    let site = Site::start();
    site.write("word", "");
    let mut of_kinds = BTreeSet::new();
    for users in kinds_of_users() {
        let repro = |arguments: &str| project.with_users(users, arguments).finish();
        let flaked = repro(&format!("flake --cell test -n 2 --seed 8 --json {}", site.option()));
        let runs = kept(
            &flaked.code(1).says("every try failed").never_says("exit code 1").never_says("not reach").json(),
        );
        let logs = |run: &String| marks(&repro(&format!("logs {run}")).never_says("curl:"));
        let first = logs(&runs[0]);
        assert_eq!(first.iter().chain(&logs(&runs[1])).collect::<BTreeSet<_>>().len(), 2 * 14, "{first:#?}");
        assert_eq!(marks(&repro(&format!("replay {}", runs[0])).code(1)), first);
        assert_eq!(marks(&repro(&format!("resume {}", runs[0])).code(1)), first);
        let twice = repro(&format!("shell {} -- sh -c 'repro-step; RACE=3 repro-step'", runs[0])).code(9);
        assert_eq!(marks(&twice), [&first[..], &first].concat());
        of_kinds.insert(first[..4].to_vec());
    }
    assert_eq!(of_kinds.len(), 1);
}

#[test]
fn a_build_keeps_real_randomness_and_its_run_can_be_tried() {
    let project = Project::with_steps(
        r#"
        - {name: Prepare, run: echo WORD=passed >> $GITHUB_ENV; head -c 16 /dev/urandom | od -An -tx8 > once}
        - {name: Count, run: 'echo ">$(cat once)"; test $WORD = passed'}
        - {name: Judge, run: 'cat /proc/self/personality | grep 00040000'}"#,
    )
    .on_small_base();
    let [first, second] = [(); 2].map(|()| project.build("--json").code(1));
    assert_ne!(marks(&first), marks(&second));
    let flaked =
        project.repro("flake last -n 3 --from Count --json").code(0).says("0 of 3 tries failed").json();
    assert_eq!(flaked["cells"][2]["repeats"], json!({"flake": second.run()}));
    assert_eq!((kept(&flaked).len(), &flaked["flake"]["from"]), (0, &json!(2)));
    assert_eq!(project.repro("runs --json").json().as_array().unwrap().len(), 2);
    project.repro("flake last -n 0").code(2);
    project.repro("flake last --from Absent").code(2).says("no step has");
}

#[test]
fn the_setup_ends_before_what_a_snapshot_cannot_hold() {
    let project = Project::with_steps(
        r#"
        - {name: Prepare, run: '[ -z "${{ vars.BROKEN }}" ]'}
        - {name: Serve, run: 'sleep 86422 > /dev/null 2>&1 & echo $! > server; until grep -q 86422 /proc/$!/cmdline; do :; done'}
        - {name: Test, run: 'grep -q "8642[2]" /proc/$(cat server)/cmdline'}"#,
    )
    .on_small_base();
    let flaked = project.repro("flake --cell test -n 2").code(0);
    flaked.says("step 2 (Serve) leaves a process running").says("Each try begins at step 2 (Serve)");
    project.repro("flake --cell test -n 1 --from Test").code(1).says("which the tries will lack");
    let broken =
        project.repro("flake --cell test --var BROKEN=1 --json").code(1).says("pass --from Prepare").json();
    assert_eq!([&broken["cells"], &broken["setup"]["result"]], [&json!([]), &json!("failure")]);
    project.repro("replay last").code(1).says("The outcome matched");
}

#[test]
fn a_try_has_the_artifacts_and_the_origin_of_its_setup() {
    let project = Project::with_jobs(
        r#"
        make:
          LINUX
          steps:
            - run: echo made > made
            - {uses: actions/upload-artifact@v4, with: {name: made, path: made}}
        test:
          LINUX
          needs: make
          steps:
            - uses: actions/checkout@v4
            - {name: Test, run: git fetch origin main}
            - {uses: actions/download-artifact@v4, with: {name: made}}
            - run: echo "> $(cat made)"; exit 5"#,
    )
    .on_small_base();
    let flaked = project.repro("flake --cell test -n 1 --json").code(1).json();
    assert_eq!(flaked["cells"][0]["steps"][3]["exit_code"], 5);
    project.repro("replay last").code(1).marks(&["made"]).says("The outcome matched");
    project.repro("flake last -n 1").code(1).says("exit code 5");
}

/// Takes the one seccomp listener that a process can have, as a sandbox around `repro` would, and runs its arguments.
const LISTENER: &str = r#"
    #include <fcntl.h>
    #include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int main(int count, char **words) {
        struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
        struct sock_fprog program = {1, &allow};
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        fcntl(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program), F_SETFD, 0);
        return execv(words[1], words + 1);
    }"#;

#[test]
fn a_seed_that_cannot_be_enforced_is_an_error() {
    let project = Project::with_steps("- run: echo '> ran'").on_small_base();
    project.write("../listener.c", LISTENER).sh("cc -o ../listener ../listener.c");
    let within = |arguments: &str| {
        project.script("bash -ec", &format!("REPRO_USERS=one ../listener $REPRO {arguments}")).finish()
    };
    within("build --cell test").code(0).marks(&["ran"]);
    within("flake --cell test")
        .code(3)
        .says("the kernel refuses a seccomp listener")
        .never_says("tries failed");
}

#[test]
fn containers_have_the_seed_too() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"for _ in 1 2; do echo "> $(docker run --rm box sh -c 'cat /dev/urandom | head -c 16 | md5sum')"; done; exit 1"#,
    )
    .boxed();
    project.repro("flake --cell test -n 1").code(1);
    let first = marks(&project.repro("logs last"));
    assert_eq!(first.iter().collect::<BTreeSet<_>>().len(), 2);
    assert_eq!(marks(&project.repro("replay last").code(1)), first);
}
