//! Users and owners, with a range of ids and with one.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{Project, Run, has_range, kinds_of_users, wait_until};

#[test]
fn root_owns_the_system_and_sudo_is_for_sudoers() {
    if !has_range() {
        return;
    }
    let project = Project::with_script(
        r#"
        echo ">" $(stat -c %U / /etc /etc/hosts /usr/bin/env /tmp /dev /opt /usr/share/doc . /usr/lib/python3)
        cat /etc/shadow || echo "> no shadow"
        python3 -c 'import os; os.setuid(0)' 2>&1 | grep -o PermissionError | sed 's/^/> /' || true
        python3 -c 'import socket; socket.create_server(("", 81))' 2> /dev/null || echo "> no port 81"
        sudo python3 -c 'import socket; socket.create_server(("", 81))'
        sudo useradd -G adm tester
        sudo -u tester sudo true 2>&1 | sed 's/^/> /' || true
        echo 'tester ALL=(ALL) NOPASSWD:ALL' | sudo tee /etc/sudoers.d/tester
        echo ">" $(sudo -u tester sudo printenv SUDO_UID) $(sudo -u tester id -nG) $(sudo -g adm id -un) $(sudo -g adm id -gn)
        cp /usr/bin/id own-id; sudo chown tester own-id; sudo chmod u+s own-id; echo "> $(./own-id -un)"
        "#,
    );
    project.build("").code(0).marks(&[
        "root root root root root root runner runner runner root",
        "no shadow",
        "PermissionError",
        "no port 81",
        "sudo: a password is required",
        "1002 tester adm runner adm",
        "tester",
    ]);
}

#[test]
fn runner_may_write_what_root_has_given_it_and_nothing_else() {
    let project = Project::with_steps(
        r#"
        - run: |
            sudo mkdir -p /data/deep /open /closed; sudo touch /data/deep/file
            sudo chown -R runner /data; sudo chmod 777 /open
        - run: sudo apt-get install hello
        - run: |
            echo new > /data/deep/file; mv /data/deep/file /data/moved; touch /open/file /var/tmp/file
            echo "> $(hello)"
        - run: touch /closed/file
        "#,
    );
    for kind in kinds_of_users() {
        let built =
            project.with_users(kind, "build --cell test --json").finish().code(1).marks(&["Hello, world!"]);
        built.outcomes("success success success failure").says(if kind == "one" {
            "only `sudo` may"
        } else {
            "Permission denied"
        });
    }
}

#[test]
fn owners_outlast_a_stored_step_and_a_failure() {
    if !has_range() {
        return;
    }
    let project = Project::with_steps(
        r#"
        - id: prepare
          run: sudo sh -c 'for file in /opt/a /srv/a /tmp/a a; do touch $file; chown 7:8 $file; chmod 4755 $file; done; touch /opt/b'
        - run: echo ">" $(stat -c %u:%g:%a /opt/a /srv/a /tmp/a a /opt/b); false
        "#,
    );
    project.write("repro.toml", "[[step]]\nname = 'prepare'\n").commit("stored");
    let owners = ["7:8:4755 7:8:4755 7:8:4755 7:8:4755 0:0:644"];
    project.build("").code(1).marks(&owners).never_says("not stored");
    let run = project.build("--json").code(1).marks(&owners).says("Cached").run();
    project.repro(&format!("resume {run}")).code(1).marks(&owners);
}

#[test]
fn a_replay_keeps_the_kind_of_users_or_says_that_it_cannot() {
    if !has_range() {
        return;
    }
    let project = Project::with_script("echo \"> $(stat -c %U /etc)\"");
    let build = |kind| project.with_users(kind, "build --cell test --json").finish().code(0);
    let with_range = build("range").marks(&["root"]);
    let with_one = build("one").marks(&["runner"]);
    assert_eq!(with_range.rootfs(), with_one.rootfs());
    project.repro(&format!("replay {}", with_one.run())).code(0).marks(&["runner"]).never_says("host:");
    let replay = project.with_users("one", &format!("replay {}", with_range.run())).finish();
    replay.code(0).says("host: the users a range of ids → one id");
}

#[test]
fn doctor_says_what_a_range_would_give_and_how_to_get_one() {
    let project = Project::empty();
    project
        .with_users("one", "doctor")
        .finish()
        .code(0)
        .says("one id, since REPRO_USERS")
        .says("root owns the system");
    project.with_users("several", "doctor").finish().code(2).says("`several` is neither `range` nor `one`");
    if let Some(mut doctor) = project.with_subordinate_ids("doctor") {
        doctor.finish().code(0).says("a range of ids, from 300000");
        project
            .unprivileged("doctor")
            .finish()
            .code(0)
            .says("/etc/subuid gives")
            .says("usermod --add-subuids");
        project
            .unprivileged("doctor")
            .env("REPRO_USERS", "range")
            .finish()
            .code(3)
            .says("REPRO_USERS=range, but");
    }
}

#[test]
fn an_ordinary_user_with_subordinate_ids_has_real_users_and_can_delete_the_store() {
    let project = Project::with_steps(
        r#"
        - run: |
            echo ">" $(stat -c %u / /etc /etc/passwd /usr/bin)
            mkdir /etc/new 2> /dev/null || echo "> refused"
            sudo sh -c 'umask 077; for top in /etc /tmp .; do mkdir -p $top/a/b; echo hidden > $top/a/b/c; chown -R 7:7 $top/a; done'
            test -z "${{ vars.WAIT }}" || { echo waiting; sleep 86411; }
            cat a/b/c
        "#,
    )
    .on_small_base();
    project.sh("chmod a+w .");
    let command = |arguments: &str| project.with_subordinate_ids(arguments);
    let Some(mut build) = command("build --cell test") else { return };
    build.finish().code(1).marks(&["0 0 0 0", "refused"]).says("Permission denied").never_says("leaves out");
    command("shell last -- sudo stat -c '> %u' a/b/c /etc/a/b").unwrap().finish().code(0).marks(&["7", "7"]);

    let store = project.folder.path().join("own-store");
    let remove = || Command::new("rm").arg("-rf").arg(&store).uid(65534).gid(65534).finish();
    command("build --cell test").unwrap().env("REPRO_NO_BACKGROUND", "1").finish().code(1);
    command("store gc --max-size 0").unwrap().finish().code(0);
    assert_eq!(fs::read_dir(store.join("cache")).unwrap().count(), 0);

    // Even a command that is killed leaves nothing behind that its user cannot delete.
    let running = command("build --cell test --var WAIT=1").unwrap().start();
    running.wait_for("waiting\n").signal(Signal::KILL);
    running.finish();
    wait_until(|| fs::read_dir(store.join("scratch")).unwrap().count() == 0);
    remove().code(0);
    assert!(!store.exists());
}

#[test]
fn a_folder_of_a_layer_can_be_renamed_whole() {
    let project = Project::with_script(
        r#"
        list() { (cd $1; find . -printf '%p %u %m %s %l\n' ! -type d | grep -v ' 755 ' | sort | md5sum; stat -c '%u %a' .); }
        before=$(list /usr/include/linux)
        sudo python3 -c 'import os; os.chdir("/usr/lib"); os.rename("../include/linux/", "/srv/moved")'
        test ! -e /usr/include/linux; test "$before" = "$(list /srv/moved)"
        python3 -c 'import os; os.rename("/usr/include", "/usr/other")' 2> /dev/null || echo "> refused"
        echo ">" $(find /usr /srv -maxdepth 3 -name '.repro-*' | wc -l)
        "#,
    );
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0).marks(&["refused", "0"]);
    }
}

#[test]
fn built_in_actions_are_refused_what_runner_is() {
    if !has_range() {
        return;
    }
    let project = Project::with_steps(
        r#"
        - run: sudo sh -c 'umask 077; mkdir closed; echo x > closed/file; umask 022; mkdir /usr/local/lib/kept; echo x > /usr/local/lib/kept/file'
        - {uses: actions/upload-artifact@v4, with: {name: closed, path: closed}, continue-on-error: true}
        - {uses: actions/upload-artifact@v4, with: {name: open, path: /usr/local/lib/kept}}
        - {uses: actions/download-artifact@v4, with: {name: open, path: /usr/local/lib/new}, continue-on-error: true}
        - {uses: actions/cache/save@v4, with: {key: k, path: /usr/local/lib/kept}}
        - {uses: actions/cache/restore@v4, with: {key: k, path: /usr/local/lib/kept, fail-on-cache-miss: true}, continue-on-error: true}
        - uses: actions/checkout@v4
        "#,
    );
    let built = project.build("--json").code(1);
    built
        .outcomes("success failure/success success failure/success success failure/success failure")
        .says("closed/file: Permission denied");
}
