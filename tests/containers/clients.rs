//! Other real clients of the Docker Engine API.

use crate::support::Project;
use crate::support::images::has;

const COMPOSE: &str = r#"
services:
  db:
    image: postgres
    environment: {POSTGRES_PASSWORD: word}
    volumes: ["data:/var/lib/data"]
    healthcheck: {test: pg_isready -h db, interval: 200ms, retries: 500}
  app:
    build: app
    depends_on: {db: {condition: service_healthy}}
    environment: {PGPASSWORD: word, PGHOST: db, PGUSER: postgres}
    ports: ["8000:80"]
    healthcheck: {test: wget -qO- localhost, interval: 200ms, retries: 500}
volumes: {data: {}}
"#;

fn compose_works_on(label: &str) {
    let project = Project::with_script(
        r#"
        docker compose up --wait
        echo "> $(curl -fsS localhost:8000) $(docker compose exec -T app psql -Atc 'select 2') $(docker compose ps -q | wc -l)"
        docker compose logs db | grep -c 'ready to accept'
        docker compose run --rm app sh -c 'exit 6' || echo "> $?"
        docker compose down -v; echo ">" $(docker ps -aq) $(docker volume ls -q) $(docker network ls -q | wc -l)"#,
    );
    let project = project.on(label).with_databases();
    project
        .write("compose.yaml", COMPOSE)
        .write("app/serve", "psql -Atc 'select 1' > index.html && exec httpd -f");
    project.write("app/Dockerfile", "FROM postgres\nCOPY serve /\nENTRYPOINT []\nCMD [\"sh\", \"/serve\"]");
    project.build("").code(0).marks(&["1 2 2", "6", "3"]);
}

#[test]
fn compose_builds_and_starts_a_service_after_the_one_that_it_needs() {
    if has("busybox") {
        compose_works_on("ubuntu-latest");
    }
}

#[test]
#[ignore = "installs a second Docker command"]
fn so_does_the_compose_of_older_runners() {
    compose_works_on("ubuntu-24.04");
}

#[test]
fn docker_py_and_testcontainers_work() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_steps(
        r#"
        - run: pip install docker==7.1.0 testcontainers==4.13.1 redis==5.2.1
        - shell: python
          # The image of Testcontainers' reaper is only on Docker Hub.
          env: {TESTCONTAINERS_RYUK_DISABLED: true}
          run: |
            import io, docker
            from testcontainers.postgres import PostgresContainer
            from testcontainers.redis import RedisContainer
            client = docker.from_env()
            image, _ = client.images.build(fileobj=io.BytesIO(b"FROM redis\nRUN echo built > /word\nENTRYPOINT []"), tag="own")
            print(">", client.containers.run(image, "cat /word", remove=True).decode().strip(), image.tags)
            with RedisContainer("redis") as cache, PostgresContainer("postgres", username="postgres", dbname="postgres") as db:
                print(">", cache.get_client().incr("n"), db.exec(["psql", "-U", "postgres", "-Atc", "select 2"]).output.decode().strip())
            print(">", client.containers.list(all=True))"#,
    );
    project.with_databases().build("").code(0).marks(&["built ['own:latest']", "1 2", "[]"]);
}

/// It has what cibuildwheel uses of a manylinux image.
const MANYLINUX: &str = r#"FROM debian:12
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv
RUN python3 -m venv /opt/python/cp311-cp311 && ln -s cp311-cp311 /opt/python/cp39-cp39
RUN /opt/python/cp311-cp311/bin/pip install auditwheel build patchelf && ln -s /opt/python/cp311-cp311/bin/*elf /opt/python/cp311-cp311/bin/auditwheel /usr/local/bin/
ENV AUDITWHEEL_PLAT=manylinux_2_36_x86_64
"#;
const EXTENSION: &str = r#"#include <Python.h>
#include <yaml.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer"};
PyMODINIT_FUNC PyInit_answer(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "value", yaml_get_version_string()[0] ? 42 : 0);
    return made;
}"#;

#[test]
#[ignore = "builds an image on a second base"]
fn cibuildwheel_builds_repairs_and_tests_a_wheel() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: docker build -t manylinux:own image; pip install cibuildwheel==3.2.1
        - run: python -m cibuildwheel --only cp311-manylinux_x86_64; echo ">" $(unzip -Z1 wheelhouse/*manylinux*.whl | grep -o 'libs/libyaml')
          env:
            CIBW_MANYLINUX_X86_64_IMAGE: manylinux:own
            CIBW_TEST_COMMAND: python -c 'import answer; print(">", answer.value)'"#,
    );
    let setup = "from setuptools import Extension, setup\nsetup(name='answer', version='1', ext_modules=[Extension('answer', ['answer.c'], libraries=['yaml'])])";
    project
        .stand_in("debian:12", "debian:12")
        .write("image/Dockerfile", MANYLINUX)
        .write("answer.c", EXTENSION)
        .write("setup.py", setup);
    project.build("").code(0).marks(&["42", "libs/libyaml"]);
    project.repro("replay last").code(0).marks(&["42", "libs/libyaml"]);
}
