//! What a step cannot do to its host, with or without `sudo`.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;

use crate::support::{Project, Run, indented, kinds_of_users};

/// Writes the script that [`TRY`] runs. In it, `never COMMAND` fails the step unless the command starts and fails.
fn both_users(project: &Project, script: &str) {
    // A shell gives 126 or 127 for a command that it cannot start, which proves nothing.
    let never = r#"never() {
        local code=0; eval "$1" > /dev/null 2>&1 || code=$?
        case $code in 0) echo "it could: $1"; exit 1;; 126 | 127) echo "it cannot start: $1"; exit 1;; esac
    }"#;
    project.write("try.sh", format!("set -e\n{never}\n{}echo \"> $(id -un)\"", indented(script, 0)));
}

/// Runs `try.sh` as `runner`, and again as root.
const TRY: &str = "bash try.sh; sudo -E bash try.sh";

#[test]
fn a_step_cannot_see_the_hosts_files_variables_or_processes() {
    let project = Project::with_script(TRY);
    project.write("../private", "host-only");
    let private = project.folder.path().join("private");
    let home = project.home.display();
    // `repro` inherits this descriptor, and must not pass it on to a step.
    let inherited = fs::File::open(&private).unwrap();
    let inherited = rustix::io::fcntl_dupfd_cloexec(&inherited, 200).unwrap();
    rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty()).unwrap();
    let neighbour = Command::new("sleep").arg("86403").start();
    both_users(
        &project,
        &format!(
            r#"
            never 'cat {private}'; never 'cat /proc/1/root/{private}'; never 'cat /tmp/../../{private}'
            never 'ls {home}'; never 'ls {root}'; never 'cat /proc/self/fd/{fd}'
            never 'printenv HOST_ONLY'; never 'grep -aq HOST_ONLY= /proc/*/environ'; never 'printenv REPRO_HOME'
            never 'pgrep -f "sleep 8640[3]"'; never 'pgrep -f "build --cel[l]"'
            never 'ls /proc/1/fd/0'; never 'cat /proc/1/exe'; never 'ls /dev/[sv]d?'; never 'ls /dev/kmsg'; never 'echo > /dev/tty'
            "#,
            private = private.display(),
            root = project.root.display(),
            fd = inherited.as_raw_fd(),
        ),
    );
    for kind in kinds_of_users() {
        project
            .with_users(kind, "build --cell test")
            .env("HOST_ONLY", "1")
            .finish()
            .code(0)
            .marks(&["runner", "root"]);
    }
    drop(neighbour);
}

#[test]
fn a_step_cannot_change_the_store_the_checkout_or_the_kernel() {
    let project = Project::with_script(TRY);
    both_users(
        &project,
        r#"
        sudo sh -c 'echo changed >> /etc/debian_version; chmod 666 /etc/passwd'; rm -rf /usr/share/doc; echo changed > file
        for path in /run/repro/helper /run/repro/lib/* /run/repro/origin.git /run/repro/origin-objects; do
          never "touch -c $path"; never "mount -o remount,bind,rw $path"
          never "unshare -Urm mount -o remount,bind,rw $path"
        done
        never 'umount -l /home/runner'; never 'test -w /proc/sysrq-trigger'
        # Root may take away the files that stand in for the kernel's settings, but not what guards the real ones.
        sudo umount -l /proc/sys/kernel 2> /dev/null || true
        never 'test -w /proc/sys/kernel/core_pattern'; never 'test -w /proc/sys/kernel/random/write_wakeup_threshold'
        never 'umount -l /proc'; never 'mount -t sysfs none /mnt'; never 'mknod /tmp/disk b 254 0 && test -b /tmp/disk'
        sudo mount -t proc none /mnt 2> /dev/null || true; never 'test -w /mnt/sys/kernel/core_pattern'
        sudo mount --bind /proc /srv 2> /dev/null || true; never 'test -w /srv/sys/kernel/core_pattern'
        never 'chmod 666 /dev/null'; never 'chmod 444 /proc/cpuinfo'; never 'test -w /sys/devices/system/cpu'
        "#,
    );
    project.write("file", "original").commit("files");
    let probe = "shell --cell test -- sh -c 'cat /etc/debian_version file; stat -c %a /etc/passwd; ls /usr/share/doc'";
    let before = project.repro(probe).code(0).stdout;
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0).marks(&["runner", "root"]);
    }
    assert_eq!(project.repro(probe).code(0).stdout, before);
    assert_eq!(project.git("status --porcelain --ignored"), "?? repro.lock");
}

#[test]
fn links_that_a_step_plants_never_lead_repro_to_the_host() {
    let project = Project::empty();
    project.write("../host/variables", "LEAK=host-only\n");
    let host = project.folder.path().join("host");
    let steps = format!(
        r#"
        steps:
          - run: ln -sf {host}/variables $GITHUB_ENV; ln -s {host}/variables link; ln -s {host} folder
          - run: echo "> [$LEAK] [${{{{ hashFiles('link', 'folder/*') }}}}]"; ln -s {host}/script $RUNNER_TEMP/_step-2
          - run: 'true'
          - {{uses: actions/checkout@v4, with: {{path: folder}}, continue-on-error: true}}
          - {{run: rm $GITHUB_OUTPUT; mkfifo $GITHUB_OUTPUT, continue-on-error: true}}
        "#,
        host = host.display()
    );
    project.write(crate::support::WORKFLOW, crate::support::workflow(&steps));
    project.build("").code(0).marks(&["[] []"]).says("not a regular file");
    assert_eq!(fs::read_dir(&host).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(host.join("variables")).unwrap(), "LEAK=host-only\n");
}
