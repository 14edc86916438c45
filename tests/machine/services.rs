//! System services.

use crate::support::{Project, Run, has_range, kinds_of_users, processes_with};

#[test]
fn postgresql_runs_under_systemctl_from_a_stored_step_and_in_a_replay() {
    if !has_range() {
        return;
    }
    let project = Project::with_steps(
        r#"
        - run: sudo apt-get install --no-install-recommends postgresql
        - run: |
            sudo -u postgres psql -qc 'create table t as select 42 as n'
            sudo systemctl stop postgresql; pg_isready -q || echo "> stopped"
            sudo systemctl start postgresql.service; sudo service postgresql restart; sudo systemctl reload postgresql
            echo "> $(sudo -u postgres psql -Atc 'select n from t') $(ps -o user= -C postgres | sort -u)"
        - run: 'false'
        "#,
    );
    let marks = ["stopped", "42 postgres"];
    let first = project.build("--json").code(1).marks(&marks).run();
    project.build("").code(1).marks(&marks).says("Cached");
    project.repro(&format!("replay {first}")).code(1).marks(&marks).says("The outcome matched");
    project
        .repro(&format!("shell {first} -- sudo -u postgres psql -Atc 'select n + 1 from t'"))
        .code(0)
        .says("43");
}

const UNITS: [(&str, &str); 4] = [
    (
        "sleeper",
        "[Unit]\nDescription=Sleeps\nRequires=once.service\n[Service]\nUser=nobody\nRuntimeDirectory=sleeper\nEnvironment=WORD=hello\n\
         ExecStart=/bin/sh -c 'echo ${WORD} $$(id -un) $$(cat /run/once); sleep 86412 & exec sleep 86413'\n\
         Restart=on-failure\n[Install]\nWantedBy=multi-user.target",
    ),
    ("once", "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/sh -c 'echo first > /run/once'"),
    ("broken", "[Service]\nType=notify\nExecStart=/bin/sh -c 'echo no such option; exit 7'"),
    (
        "forking",
        "[Service]\nType=forking\nPIDFile=/run/forking.pid\nExecStart=/bin/sh -c 'sleep 86414 & echo $$! > /run/forking.pid'",
    ),
];

#[test]
fn systemctl_starts_stops_and_reports_units_and_the_job_ends_them() {
    let project = Project::with_script(
        r#"
        sudo cp *.service /usr/lib/systemd/system; sudo systemctl daemon-reload
        code() { local code=0; "$@" > /dev/null 2>&1 || code=$?; echo $code; }
        await() { until eval "$1"; do sleep 0.05; done; }
        sleeping() { pgrep -c -f '^sleep 8641[23]' || true; }
        echo ">" $(code systemctl start sleeper) $(systemctl is-active sleeper) $(systemctl is-enabled sleeper)
        sudo systemctl enable --now sleeper; await '[ $(sleeping) = 2 ]'
        echo ">" $(systemctl is-active sleeper once) $(systemctl is-enabled sleeper) $(code systemctl status sleeper)
        echo "> $(journalctl -u sleeper --no-pager | grep hello)"

        main=$(systemctl show -p MainPID --value sleeper); sudo kill -9 $main
        await '[ $(journalctl -u sleeper | grep -c hello) = 2 ]'
        sudo systemctl stop once
        echo ">" $(systemctl is-active sleeper) $(sleeping) $(code test -d /run/sleeper) $(code systemctl status sleeper)

        echo ">" $(code sudo systemctl start broken) $(systemctl is-failed broken) $(journalctl -xeu broken | grep -o 'no such.*\|status 7')
        echo ">" $(code sudo systemctl start absent) $(code systemctl status absent) $(code sudo systemctl freeze once)
        printf '[Service]\nExecStart=/bin/false\nRestart=always\nRestartSec=60' > crashing.service
        printf '[Service]\nType=exec\nExecStart=/nonexistent' > lost.service
        printf '[Service]\nExecStart=/bin/false' > false.service
        sudo systemctl enable --now $PWD/crashing.service; sudo systemctl link $PWD/lost.service $PWD/false.service
        await '[ $(systemctl is-active crashing) = activating ]'
        echo ">" $(code sudo systemctl start lost) $(code sudo systemctl start --wait false) $(systemctl is-active no.target)
        echo 'd /run/made 750 root adm' | sudo tee /usr/lib/tmpfiles.d/made.conf; sudo systemd-tmpfiles --create made.conf
        test $(stat -c %a /run/made) = 750
        sudo service forking start; test $(systemctl show -p MainPID --value forking) = $(cat /run/forking.pid)
        "#,
    );
    for (name, text) in UNITS {
        project.write(&format!("{name}.service"), text);
    }
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0).marks(&[
            "1 inactive disabled",
            "active active enabled 0",
            "hello nobody first",
            "inactive 0 1 3",
            "1 failed no such option status 7",
            "5 4 1",
            "1 1 inactive",
        ]);
        assert_eq!(processes_with("sleep\u{0}86414"), 0);
    }
}
