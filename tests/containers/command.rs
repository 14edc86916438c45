//! Docker's own command, against the job's engine.

use crate::support::images::has;
use crate::support::packages::Site;
use crate::support::{Project, Run, kinds_of_users, processes_with};

#[test]
fn a_script_builds_tags_and_runs() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        export WORD=built
        id=$(printf 'FROM box\nARG WORD\nRUN echo $WORD > /word\nWORKDIR /work\nCMD ["cat", "/word"]' | docker build -q --build-arg WORD -f - .)
        docker tag $id mine:1; docker version; docker info; docker images mine | grep mine
        echo "> $(docker run --rm mine:1)"
        mkdir -m 777 out
        echo piped | docker run -i -e WORD -u builder -v "$PWD/out:/work" mine:1 sh -c 'echo $(cat) $WORD $(id -u) $HOME > result'
        echo "> $(cat out/result)"
        docker run box sh -c 'exit 9' || echo "> $?"
        docker run -v shared:/v box sh -c 'until [ -e /v/go ]; do sleep 0.1; done; echo "> together"' &
        docker run -v shared:/v box touch /v/go; wait
        docker run -v "$PWD:/fixed:ro" box touch /fixed/no || echo "> read-only"
        printf 'FROM box\nCOPY word /\nRUN --mount=type=secret,id=KEY cat /run/secrets/KEY /word > /both' > out/Dockerfile; echo ' sent' > out/word
        KEY=open-sesame docker buildx build --secret id=KEY -o files out 2> log; echo "> $(grep -c COPY log) $(wc -w < files/both)"
        printf 'FROM box\nCOPY word /\nCMD cat word' > out/Dockerfile; DOCKER_BUILDKIT=0 docker build -t old out
        docker save old mine:1 | gzip > all.tgz; docker rmi old; docker load < all.tgz; echo ">$(docker run old)"
        for refused in 'run absent' 'run box absent' 'run box /bin' 'push other' 'run --gpus all box' 'swarm init' 'buildx bake'; do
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
        "1 2",
        "sent",
        "125",
        "127",
        "126",
        "1",
        "125",
        "1",
        "1",
    ];
    let built = project.build("").code(0).marks(&expected);
    built
        .says("/fixed/no: Read-only file system")
        .says("cannot pull absent:latest")
        .says("no step has built or tagged other:latest")
        .says("`POST /swarm/init` of the Docker Engine API is not supported")
        .says("`docker buildx bake` is not supported");
    project.repro("replay last").code(0).marks(&expected);
    project.repro("shell --cell test -- docker run box sh -c 'exit 7'").code(7);
}

#[test]
fn a_container_is_started_entered_copied_stopped_and_removed() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        docker create --name one -v /data --tmpfs /scratch --health-cmd 'test -e /ready' --health-interval 50ms --health-retries 500 box \
            sh -c 'trap "echo bye; exit 3" TERM; echo out; echo err >&2; echo x >> /starts; touch /ready; while :; do sleep 0.05; done'
        mkdir in; echo copied > in/file; ln -s file in/link; docker cp in one:/data/
        healthy() { until [ $(docker inspect -f '{{.State.Health.Status}}' one) = healthy ]; do sleep 0.05; done; }
        docker start one; healthy
        echo "> $(docker exec -u builder -w /data/in -e A=b one sh -c 'echo $(cat link) $(id -u) $A')"
        echo "> $(head -c 3000000 /dev/zero | docker exec -i one cat | wc -c) $(docker exec -t one tty | cut -c-8)"
        docker exec one sh -c 'exit 4' || echo "> $?"
        docker exec one sh -c 'cp /bin/busybox /scratch; /scratch/busybox true' || echo "> $?"
        docker rm one || docker run --name one box true || echo "> taken"
        docker pause one; echo "> $(docker ps --format '{{.Names}} {{.State}}')"; docker unpause one
        docker stop one; echo ">" $(docker wait one) $(docker logs one 2> /dev/null) $(docker logs --tail 1 one)
        docker start one; until [ $(docker logs one | wc -l) = 3 ] && [ $(docker exec one cat starts | wc -l) = 2 ]; do sleep 0.05; done
        docker kill one; docker cp one:/starts .; docker cp one:/data/in/. out; echo ">" $(docker wait one) $(cat starts) $(readlink out/link)
        docker commit one kept; docker rm -v one; echo ">" $(docker run --rm kept cat starts) $(docker ps -aq) $(docker volume ls -q)
        docker run --rm --read-only box touch /no || echo "> read-only"
        docker run -d --name again --restart on-failure:2 box false
        until [ "$(docker inspect -f '{{.State.Status}}' again)" = exited ]; do sleep 0.05; done
        echo "> $(docker events --since 1 --until $(($(date +%s) + 1)) -f container=again -f event=die | wc -l)""#,
    )
    .boxed();
    let expected = [
        "copied 1234 b",
        "3000000 /dev/pts",
        "4",
        "126",
        "taken",
        "one paused",
        "3 out bye bye",
        "137 x x file",
        "x x",
        "read-only",
        "3",
    ];
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0).marks(&expected);
    }
}

#[test]
fn output_and_copies_stay_whole_and_a_containers_own_settings_hold() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        echo "> $(docker run --rm box sh -c 'for i in $(seq 16); do head -c 65536 /dev/zero; done' | (sleep 4; wc -c))"
        docker run -d --name one --cap-drop ALL -u builder -e SSL_CERT_FILE=/own box sleep 999
        docker exec one sh -c '(while :; do echo x; sleep 0.01; done) & echo "> $(id -u) $SSL_CERT_FILE"' | grep -v x
        docker cp /bin/bash one:/; docker cp one:/bash - | (head -c1 > /dev/null; docker stop -t 100 one > /dev/null & sleep 0.5; wc -c) > size
        echo "> $(($(cat size) > $(stat -c %s /bin/bash))) $(docker wait one)"
        docker network create --internal inner; docker run -d --name two --network inner -p 9:80 box sleep 999
        echo ">" $(docker port two) unpublished; docker pull localhost:9/box || true"#,
    );
    let built = project.boxed().build("").code(0).marks(&["1048576", "1234 /own", "1 137", "unpublished"]);
    built.says("a registry that runs within the job");
}

#[test]
fn containers_reach_each_other_only_within_a_network_and_the_job_reaches_all() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        serve() { docker run -d "$@" box sh -c 'mkdir /www; hostname > /www/index.html; exec httpd -f -h /www'; }
        get() { curl -fsS --retry 100 --retry-delay 0 --retry-all-errors --retry-max-time 60 "$1" 2> /dev/null; }
        from() { docker run --rm "${@:2}" box timeout 3 wget -qO- "$1" 2> /dev/null || echo none; }
        docker network create front; docker network create back
        serve --name a -h first --network front --network-alias web -p 80:80; serve --name b -h second --network back -p 80
        address=$(docker inspect -f '{{.NetworkSettings.Networks.back.IPAddress}}' b)
        echo ">" $(get localhost) $(get $(docker port b 80 | head -1)) $(get $address) $address
        echo ">" $(from web --network front) $(from b --network front) $(from $address --network front) $(from a)
        docker network connect back a; echo ">" $(docker exec a wget -qO- b); docker network disconnect back a
        echo ">" $(from localhost --network host) $(from localhost --network container:b) $(from localhost --network none)
        echo ">" $(from job --add-host job:host-gateway) $(docker exec a wget -qO- b 2> /dev/null || echo none)
        serve -p 80:80 || docker network rm back || echo "> refused"
        echoes='import socket; s = socket.socket(2, 2); s.bind(("", 53)); print(flush=True); d, a = s.recvfrom(9); s.sendto(d.upper(), a)'
        docker run -p 5300:53/udp -v /:/job box chroot /job python3 -c "$echoes" |
            (read; exec 3<> /dev/udp/127.0.0.1/5300; printf udp >&3; echo "> $(timeout 30 head -c3 <&3)")
        docker rm -f a b; docker network rm front back; serve -h third -p 80:80; echo "> $(get localhost)""#,
    )
    .boxed();
    let expected = [
        "first second second 172.19.0.2",
        "first none none none",
        "second",
        "first second none",
        "first none",
        "refused",
        "UDP",
        "third",
    ];
    for kind in kinds_of_users() {
        project
            .with_users(kind, "build --cell test")
            .finish()
            .code(0)
            .marks(&expected)
            .says("port is already allocated");
    }
}

#[test]
fn a_container_sees_the_jobs_files_and_goes_through_the_recorder_whatever_it_asks_for() {
    if !has("busybox") {
        return;
    }
    let site = Site::start();
    site.write("file.txt", "> fetched\n");
    let project = Project::empty().boxed();
    let of_host = project.folder.path().join("of-host");
    std::fs::write(&of_host, "").unwrap();
    project.set_script(&format!(
        r#"
        all() {{ docker run --rm --privileged --pid host -v /:/job "$@"; }}
        touch ~/of-job; all box ls /job/home/runner/of-job
        all box ls /job{0} || all -v {0}:/file box test -f /file || echo "> no file of the host"
        for network in bridge host; do
            all --network $network box sh -c 'mount -o remount,rw /run/repro/helper || echo "> read-only"; wget -qO- http://site.test/file.txt'
        done
        docker run -v /proc/1/exe:/program box true || echo "> no magic link"
        docker network create --internal inner; docker run --network inner box wget -qO- http://site.test/file.txt || echo "> internal"
        docker run -v /var/run/docker.sock:/socket box test -S /socket
        docker tag box site.test/box; docker push site.test/box || echo "> not pushed""#,
        of_host.display()
    )).commit("first");
    let expected = [
        "no file of the host",
        "read-only",
        "fetched",
        "read-only",
        "fetched",
        "no magic link",
        "internal",
        "not pushed",
    ];
    project
        .build(&site.option())
        .code(0)
        .marks(&expected)
        .says("that needs --allow-writes")
        .says("Privileged has no effect");
    drop(site);
    project.repro("replay last").code(0).marks(&expected);
}

#[test]
fn a_bad_request_gets_an_error_and_the_job_goes_on() {
    if !has("busybox") {
        return;
    }
    let project = Project::with_script(
        r#"
        ask() { curl -s -o answer -w '%{http_code} ' --unix-socket /var/run/docker.sock "${@:2}" "http://docker/v1.44/$1" || true; }
        head -c 20000000 /dev/zero > large; printf '[%.0s' {1..10000} > deep
        create() { ask containers/create -H 'Content-Type: application/json' "$@"; }
        echo ">" $(create -d '{') $(create -d '{"Cmd": 5}') $(create -d @deep) $(create -d '') $(create --data-binary @large -H 'Expect: 100-continue')
        echo ">" $(ask images/load -d junk) $(ask build -d junk) $(ask 'containers/json?filters=x') $(ask containers/..%2F/json) $(ask plugins)
        python3 - <<'END'
        import random, socket
        random.seed(21)
        whole = b'POST /networks/create HTTP/1.1\r\nHost: x\r\nContent-Length: 47\r\n\r\n{"Name":"n","IPAM":{"Config":[{"Subnet":"1"}]}}'
        requests = [b"GET /" + b"a" * 1000000, b"POST /build HTTP/1.1\r\nContent-Length: 99999999999999\r\n\r\n"]
        for _ in range(300):
            changed = bytearray(whole)
            changed[random.randrange(len(whole))] = random.randrange(256)
            requests.append(changed[:random.randrange(len(whole) * 3)])
        for request in requests:
            with socket.socket(socket.AF_UNIX) as client:
                client.connect("/var/run/docker.sock")
                client.settimeout(0.01)
                try:
                    client.sendall(request)
                    client.recv(100)
                except OSError:
                    pass
        END
        docker run box echo "> alive""#,
    )
    .boxed();
    project
        .build("")
        .code(0)
        .marks(&["400 400 400 400 413", "500 500 400 501 501", "alive"])
        .never_says("panicked");
}

#[test]
fn every_container_ends_with_the_job() {
    if !has("busybox") {
        return;
    }
    let marker = format!("9{}", fastrand::u32(..));
    let script = format!(
        "docker run -d --restart always box sleep {marker}; docker run box sh -c 'sleep {marker} & echo started; wait'"
    );
    let project = Project::with_script(&script).boxed();
    for (signal, code) in [(rustix::process::Signal::INT, Some(130)), (rustix::process::Signal::KILL, None)] {
        let running = project.command("build --cell test").start();
        running.wait_for("\nstarted").signal(signal);
        match code {
            Some(code) => drop(running.finish().code(code)),
            None => crate::support::wait_until(|| processes_with(&format!("sleep\0{marker}")) == 0),
        }
        assert_eq!(processes_with(&format!("sleep\0{marker}")), 0);
    }
}
