//! The lines with which workflows prepare a machine.

use std::fs;

use crate::support::{Project, Run, has_range, kinds_of_users};

#[test]
fn a_knob_of_the_kernel_is_accepted_and_named_and_never_reaches_the_host() {
    let knobs = ["vm/max_map_count", "kernel/core_pattern", "fs/inotify/max_user_watches"];
    let of_host = || knobs.map(|knob| fs::read_to_string(format!("/proc/sys/{knob}")).unwrap());
    let before = of_host();
    let project = Project::with_script(
        r#"
        sudo sysctl -w vm.max_map_count=262145 fs.inotify.max_user_watches=524289 kernel.apparmor_restrict_unprivileged_userns=0
        echo /tmp/core.%p | sudo tee /proc/sys/kernel/core_pattern
        echo never | sudo tee /sys/kernel/mm/transparent_hugepage/enabled
        sudo swapoff -a; fallocate -l 1M swap; sudo mkswap swap; sudo swapon swap; swapon --show
        sudo timedatectl set-timezone Asia/Tokyo
        echo ">" $(sysctl -n vm.max_map_count) $(date +%Z) $(sort -u /proc/sys/kernel/random/uuid{,} | wc -l)
        "#,
    );
    for kind in kinds_of_users() {
        let built =
            project.with_users(kind, "build --cell test --json").finish().code(0).marks(&["262145 JST 2"]);
        let notes = built.json()["cells"][0]["steps"][1]["annotations"].to_string();
        assert!(
            notes.contains("accepted without effect") && notes.contains("kernel.core_pattern"),
            "{notes}"
        );
        assert_eq!(of_host(), before);
    }
}

#[test]
fn mounts_reach_every_user_and_outlast_later_installs() {
    let project = Project::with_steps(
        r#"
        - run: mkdir real; echo bound > real/file; sudo mount --bind real /srv; sudo mount -t tmpfs none /mnt; echo kept > /mnt/file
        - run: sudo apt-get install hello
        - {uses: actions/setup-python@v5, with: {python-version: '3.12'}}
        - run: echo ">" $(cat /srv/file /mnt/file); sudo umount /mnt; test ! -e /mnt/file; python -m pip --version
        "#,
    );
    for kind in kinds_of_users() {
        let built = project.with_users(kind, "build --cell test").finish();
        built.code(0).marks(&["bound kept"]).says("not stored, because a step has changed the mounts");
    }
}

#[test]
fn a_setting_of_the_sandboxs_own_network_takes_effect() {
    if !has_range() {
        return;
    }
    let project = Project::with_steps(
        r#"
        - run: sudo sysctl -w net.ipv4.ip_local_port_range='40000 40009'
        - run: sudo apt-get install hello
        - run: python3 -c 'import socket; print(">", socket.create_server(("", 0)).getsockname()[1] // 10)'
        "#,
    );
    project.build("").code(0).marks(&["4000"]).never_says("without effect");
}

#[test]
fn a_step_cannot_choose_which_settings_are_real() {
    if !has_range() {
        return;
    }
    let project = Project::with_script(
        r#"
        /run/repro/elevate /bin/sh -pc 'mount -t tmpfs none /proc/sys/vm; touch /proc/sys/vm/swappiness' || true
        sudo true
        echo ">" $(stat -L -f -c %T /proc/sys/vm/swappiness /proc/sys/user/max_user_namespaces /proc/sys/net/core/somaxconn)
        sudo mount -t tmpfs none /mnt; sudo mv /mnt /moved || echo "> $(stat -f -c %T /mnt)"
        echo ">" $(sudo unshare -n sh -c 'for point in $(cut -d" " -f5 /proc/self/mountinfo); do test -e $point || echo $point; done') end
        "#,
    );
    project.build("").code(0).marks(&["tmpfs tmpfs proc", "tmpfs", "end"]);
}

#[test]
fn one_server_may_listen_on_port_80_of_every_address() {
    let project = Project::with_script(
        r#"
        sudo python3 -m http.server 80 > /dev/null 2>&1 &
        curl -sf --retry 30 --retry-delay 1 --retry-connrefused -o /dev/null -w '> %{http_code}\n' http://localhost/
        sudo python3 -c 'import socket; socket.create_server(("", 80))' 2> /dev/null || echo "> in use"
        sudo apt-get install hello
        "#,
    );
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0).marks(&["200", "in use"]);
    }
}
