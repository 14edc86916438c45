//! What steps can fetch through the recorder, and what they cannot.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use tiny_http::{Header, Request, Response};

use crate::support::server::Server;
use crate::support::{Project, Run};

fn header(line: &str) -> Header {
    line.parse().unwrap()
}

/// Starts a server that notes the method, path and body of each request.
fn noting(
    answer: impl Fn(&Request) -> Response<std::io::Cursor<Vec<u8>>> + Send + Sync + 'static,
) -> (Server, Arc<Mutex<Vec<String>>>) {
    let seen = Arc::<Mutex<Vec<String>>>::default();
    let noted = seen.clone();
    let server = Server::start(move |mut request| {
        let body = std::io::read_to_string(request.as_reader()).unwrap();
        noted.lock().unwrap().push(format!("{} {} {body}", request.method(), request.url()).trim().into());
        let response = answer(&request);
        request.respond(response).ok();
    });
    (server, seen)
}

#[test]
fn redirects_ranges_compression_and_any_port_work_live_pinned_and_replayed() {
    let (server, seen) = noting(|request| match request.url() {
        "/moved.txt" => {
            Response::from_string("").with_status_code(302).with_header(header("Location: /file.txt?sig=1"))
        }
        "/packed.txt" => {
            let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            packed.write_all(b"unpacked").unwrap();
            Response::from_data(packed.finish().unwrap()).with_header(header("Content-Encoding: gzip"))
        }
        "/absent" => Response::from_string("no").with_status_code(404),
        _ if request.headers().iter().any(|given| given.field.equiv("Range")) => Response::from_string("234")
            .with_status_code(206)
            .with_header(header("Content-Range: bytes 2-4/10")),
        _ => Response::from_string("0123456789"),
    });
    let project = Project::with_script(
        r#"
        say() { echo "> $("$@")"; }
        say curl -sS -r 2-4 https://site.test/file.txt
        say curl -sSL https://site.test/moved.txt
        say curl -sS --compressed http://site.test:8081/packed.txt
        say wget -qO- https://site.test:8443/file.txt
        say curl -sS -o /dev/null -w '%{http_code}' http://site.test/absent
        say curl -sSI -o /dev/null -w '%header{content-length}' https://site.test/file.txt
        echo 'file(DOWNLOAD https://site.test/file.txt got TLS_VERIFY ON)' > get.cmake; cmake -P get.cmake; say cat got
        say python -c 'import urllib.request as r; print(r.urlopen("https://site.test/file.txt").read().decode())'
        python -m http.server 8081 > /dev/null 2>&1 &
        curl -sSf --retry 20 --retry-connrefused --retry-delay 1 localhost:8081/got 2> /dev/null | sed 's/^/> own /'; echo
        "#,
    );
    let digits = "0123456789";
    let expected = ["234", digits, "unpacked", digits, "404", "10", digits, digits, "own 0123456789"];
    project.build(&server.named("site.test")).code(0).marks(&expected);
    project.repro("replay last").code(0).marks(&expected).says("The outcome matched");
    seen.lock().unwrap().clear();
    project.build(&format!("--locked {}", server.named("site.test"))).code(0).marks(&expected);
    assert_eq!(*seen.lock().unwrap(), ["GET /absent"]);
    project.repro("replay last").code(0).marks(&expected);
    project.repro("shell last --offline -- curl -s https://site.test/new").says("GET https://site.test/new");
}

#[test]
fn unconfigured_package_managers_work_and_replay() {
    let project = Project::with_steps(
        r#"
        - uses: astral-sh/setup-uv@v4
        - run: |
            uv pip install --target lib idna==3.7; ls lib/idna
            yarn add ms@2.1.3; npm install is-number@7.0.0
            cargo new -q app; cd app; cargo add itoa@1; cargo fetch
            git config --get-all url.https://github.com/.insteadOf | grep -x git@github.com:"#,
    );
    project.build("").code(0).never_says("warning: POST");
    assert!(
        project.read("repro.lock").contains("idna-3.7-py3-none-any.whl")
            && !project.read("repro.lock").contains("downloads")
    );
    project.repro("replay last").code(0).says("The outcome matched");
}

#[test]
fn a_write_reaches_the_server_only_with_allow_writes() {
    let (server, seen) = noting(|_| Response::from_string("thanks"));
    let project = Project::with_script(
        r#"
        git push https://site.test/app.git HEAD || true
        curl -sS -d news https://site.test/hook; echo
        head -c 20000000 /dev/zero | tr '\0' x | curl -sS -T - https://site.test/big || true"#,
    );
    let refused = project.build(&server.named("site.test")).code(0).never_says("thanks");
    let refused =
        refused.says("warning: POST https://site.test/hook was not sent").says("pass --allow-writes");
    refused.says("service=git-receive-pack was not sent");
    assert!(seen.lock().unwrap().is_empty());
    project.build(&format!("--allow-writes {}", server.named("site.test"))).code(0).says("thanks");
    let sent = std::mem::take(&mut *seen.lock().unwrap());
    assert!(
        sent.contains(&"POST /hook news".into()) && sent.iter().any(|request| request.len() > 20_000_000)
    );
    project.repro("replay last").code(0).says("thanks");
    assert!(seen.lock().unwrap().is_empty());
}

#[test]
fn other_protocols_and_the_hosts_loopback_are_refused_with_a_hint() {
    let (server, seen) = noting(|_| Response::from_string("of the host"));
    let address = server.url.trim_start_matches("http://");
    let project = Project::with_script(&format!(
        r#"
        curl -s ftp://site.test/file || echo "> ftp"
        git ls-remote git://site.test/app.git || echo "> git"
        exec 3<> /dev/tcp/site.test/22; read -r <&3 || echo "> ssh"
        curl -s {address} || echo "> own loopback"
        curl -s -H 'Host: {address}' http://site.test/ || echo "> by header""#
    ));
    let refused = project.build("").code(0).marks(&["ftp", "git", "ssh", "own loopback", "by header"]);
    let refused = refused.says("port 21 (ftp) was refused").says("port 9418 (git) was refused");
    refused.says("port 22 (ssh) was refused").says("--network host").says("it is on the host's loopback");
    assert!(seen.lock().unwrap().is_empty());

    project.set_script(&format!("curl -s {address}")).build("--network host").code(0).says("of the host");
    project.repro("replay last").code(2).says("it ran on the host's network");
    project.build("--add-host site.test").code(2).says("expected NAME=ADDRESS:PORT");
}

#[test]
fn requests_go_through_the_hosts_proxy() {
    let (proxy, seen) = noting(|_| Response::from_string("> by proxy\n"));
    let project = Project::with_script("true");
    project.build("").code(0);
    project.set_script("curl -sS http://site.test/page.txt; test -z $http_proxy");
    let mut build = project.command("build --cell test");
    build.env("http_proxy", &proxy.url).env_remove("HTTP_PROXY").finish().code(0).marks(&["by proxy"]);
    assert_eq!(*seen.lock().unwrap(), ["GET http://site.test/page.txt"]);
}

fn passes_within_100_mb(bytes: usize) {
    let server = Server::start(move |request| {
        let body = std::io::repeat(b'x').take(bytes as u64);
        request.respond(Response::new(200.into(), Vec::new(), body, Some(bytes), None)).ok();
    });
    let project = Project::with_script("true");
    project.build("").code(0);
    project.set_script(r#"echo "> $(curl -sS https://site.test/large.bin | wc -c)""#);
    for _ in ["from the server", "from the store"] {
        let mut build =
            project.command_within(100, &format!("build --cell test {}", server.named("site.test")));
        build.finish().code(0).marks(&[&bytes.to_string()]);
    }
}

#[test]
fn a_download_is_streamed() {
    passes_within_100_mb(300_000_000);
}

#[test]
#[ignore = "stores 5 GB"]
fn a_download_of_5_gb_is_streamed() {
    passes_within_100_mb(5_000_000_000);
}
