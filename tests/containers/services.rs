//! A job's `services`.

use serde_json::json;

use crate::support::databases::layouts;
use crate::support::images::{LOGIN, Registry, has};
use crate::support::packages::Site;
use crate::support::{Project, Run, WORKFLOW, indented, kinds_of_users};

/// Both jobs leave a row in the database, and then fail if `vars.FAIL` is set.
const DATABASES: &str = r#"
on: push
env: {PGPASSWORD: word, PGUSER: postgres}
jobs:
  machine:
    runs-on: ubuntu-latest
    strategy: {matrix: {n: [1, 2]}}
    services:
      db:
        image: REGISTRY/postgres
        credentials: {username: ci, password: "${{ secrets.PASSWORD }}"}
        env: {POSTGRES_PASSWORD: word}
        ports: ["5432:5432"]
        options: --health-cmd "pg_isready -U postgres" --health-interval 100s
      cache: {image: REGISTRY/redis, ports: [6379/tcp]}
    steps:
      - run: |
          psql() { docker run --rm --network host -e PGPASSWORD --entrypoint psql REGISTRY/postgres -U postgres -h localhost -qAtc "$1"; }
          exec 3<> /dev/tcp/localhost/${{ job.services.cache.ports[6379] }}; echo PING >&3; read -rn5 answer <&3
          echo ">" $(psql 'insert into t values (${{ matrix.n }}); select count(*) from t') $answer $(getent hosts db || echo unnamed) \
            $(docker exec ${{ job.services.db.id }} sh -c 'su() { gosu postgres "$@"; }; su id -u')
      - run: test -z "${{ vars.FAIL }}"
  container:
    runs-on: ubuntu-latest
    container:
      image: REGISTRY/redis
      credentials: {username: ci, password: "${{ secrets.PASSWORD }}"}
    services:
      db:
        image: REGISTRY/postgres
        env: {POSTGRES_PASSWORD: word}
        ports: ["5432:5432"]
        options: --health-cmd "pg_isready -U postgres" --health-interval 100s
      cache: {image: REGISTRY/redis}
    steps:
      - run: echo ">" $(psql -h db -qAtc 'insert into t values (7); select n from t') $(redis-cli -h cache ping) $(pg_isready -qh localhost || echo closed)
      - run: test -z "${{ vars.FAIL }}"
"#;

/// Returns a project with those jobs, and the registry that has their images.
fn with_databases() -> (Project, Registry, String) {
    let registry = Registry::start();
    let project = Project::new(&DATABASES.replace("REGISTRY", &registry.address));
    layouts(&project).iter().for_each(|(name, layout)| registry.push(layout, name));
    (project, registry, format!("--secret PASSWORD={}", LOGIN.split(':').nth(1).unwrap()))
}

#[test]
fn postgresql_and_redis_serve_a_machine_and_a_container_and_come_back_after_a_failure() {
    if !has("busybox docker-registry skopeo htpasswd") {
        return;
    }
    let (project, registry, secret) = with_databases();
    let of_machine = "1 +PONG unnamed 999";
    for kind in kinds_of_users() {
        let built =
            project.with_users(kind, &format!("build --cell machine --all -j 2 {secret}")).finish().code(0);
        assert_eq!(built.stdout.matches(&format!("> {of_machine}")).count(), 2, "{}", built.stdout);
    }
    let failed = project.repro(&format!("build --cell container --var FAIL=1 --json {secret}")).code(1);
    let run = failed.marks(&["7 PONG closed"]).outcomes("success failure success").run();
    let lock = project.read("repro.lock");
    assert!(lock.contains("/postgres:latest") && lock.contains("/redis:latest"), "{lock}");

    drop(registry);
    project
        .repro(&format!("logs {run} --step 3"))
        .code(0)
        .says("database system is ready to accept connections");
    project.repro(&format!("replay {run}")).code(1).marks(&["7 PONG closed"]).says("The outcome matched");
    project
        .repro(&format!("shell {run} -- psql -h db -Atc \"select '> ' || n from t\""))
        .code(0)
        .marks(&["7"]);
    project.repro(&format!("resume {run} --from 1 --offline")).code(1).marks(&["7 7 PONG closed"]);
}

#[test]
#[ignore = "builds one more base"]
fn an_ordinary_user_has_the_same_services() {
    let (project, _registry, secret) = with_databases();
    project.sh("chmod a+w .");
    let arguments = format!("build --all -j 2 {secret}");
    for mut command in
        project.with_subordinate_ids(&arguments).into_iter().chain([project.unprivileged(&arguments)])
    {
        command.finish().code(0).says("> 1 +PONG unnamed 999").says("> 7 PONG closed");
    }
}

#[test]
fn a_service_that_never_becomes_healthy_fails_the_job_and_shows_its_log() {
    if !has("busybox") {
        return;
    }
    for (command, cause) in [
        ("sleep 999", "`sick` never became healthy: its check said `not yet`"),
        ("exit 5", "`sick` has ended with the exit code 5"),
    ] {
        let project = Project::with_job(&format!(
            r#"
            services:
              sick:
                image: box
                env: {{WORD: "${{{{ secrets.WORD }}}}"}}
                command: sh -c "echo ::error::started with $WORD; {command}"
                options: --health-cmd "echo not yet; false" --health-interval 500ms --health-retries 2
            steps:
              - run: echo "> unreached"
              - {{if: failure(), run: echo "> after"}}"#
        ))
        .boxed();
        let built = project
            .build("--json --secret WORD=hidden-word")
            .code(1)
            .marks(&["after"])
            .outcomes("skipped success failure");
        built.says(cause).says("::error::started with ***").never_says("hidden-word");
    }
}

#[test]
fn a_service_that_ends_before_dockers_first_check_fails_the_job_although_ours_passed() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_job(
        r#"
        services:
          brief:
            image: box
            command: sh -c "until [ -e /end ]; do sleep 0.05; done; exit 5"
            options: --name brief --health-cmd true --health-interval 1h
        steps:
          - run: docker exec -d brief touch /end; docker wait brief"#,
    );
    project
        .boxed()
        .build("--json")
        .code(1)
        .outcomes("success failure")
        .says("exit code 5 before Docker would have checked");
}

#[test]
fn a_service_outlasts_stored_steps_and_is_reached_by_actions_and_shares_volumes() {
    if !has("busybox") {
        return;
    }
    let site = Site::start();
    site.add_wheel("alpha", "1.0", "");
    let service = r#"
        services:
          web:
            image: box
            command: sh -c "sleep 1; echo '> served' > /www/index.html; exec httpd -f -h /www"
            ports: ["8080:80"]
            volumes: ["pages:/www"]
          absent: {image: ""}"#;
    let steps = r#"
        steps:
          - run: pip install --index-url https://site.test/simple alpha
          - {id: fetch, run: curl -fsS localhost:8080}
          - {uses: "docker://box", with: {args: wget -qO- web}}"#;
    let project = Project::with_job(&[service, steps].concat()).boxed();
    project.write("repro.toml", project.read("repro.toml") + "[[step]]\nname = 'fetch'\n");
    for is_cached in [false, true] {
        let built = project.build(&format!("--json {}", site.option())).code(0).marks(&["served", "served"]);
        let steps = built.json()["cells"][0]["steps"].take();
        assert_eq!(json!([steps[0]["cached"], steps[1]["cached"]]), json!([is_cached, false]));
    }
    project.build("--network host").code(2).says("`services` need a network of the job's own");

    let in_container =
        "container: {image: box, volumes: ['pages:/shared']}\nsteps: [run: cat /shared/index.html]\n";
    project.write(WORKFLOW, crate::support::workflow(&(indented(service, 0) + in_container)));
    project.build("").code(0).marks(&["served"]);
}
