//! Running a server, and living with one that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;
use tiny_http::Response;

use crate::support::files::{fill, snapshot};
use crate::support::server::Server;
use crate::support::team::{Team, machine};
use crate::support::{Project, Run};

#[test]
fn it_serves_tls_and_metrics_and_stops_gracefully() {
    let host = machine();
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    host.write("cert.pem", made.cert.pem())
        .write("key.pem", made.signing_key.serialize_pem())
        .write("out", "data");
    host.repro("serve --tls-cert cert.pem --tls-key cert.pem").code(2).says("cert.pem");
    let server = host.command("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem").start();
    let log = server.wait_for("https://").printed();
    let port = log.split("https://127.0.0.1:").nth(1).unwrap().split('"').next().unwrap();
    host.repro(&format!("serve --listen 127.0.0.1:{port}")).code(3).says("cannot listen");
    let url = format!("https://localhost:{port}");
    let token = host.repro("token create --scope write").code(0).stdout;
    let save = |trusted: &str| {
        host.command(&format!("cache save --key k out --remote {url}"))
            .env("REPRO_TOKEN", &token)
            .env("SSL_CERT_FILE", trusted)
            .finish()
    };
    host.write("other.pem", rcgen::generate_simple_self_signed([]).unwrap().cert.pem());
    save("other.pem").code(0).says("certificate");
    save("cert.pem").code(0).says("The server has it too");

    let trusting = reqwest::blocking::Client::builder()
        .tls_certs_only([reqwest::Certificate::from_der(made.cert.der()).unwrap()]);
    let metrics = trusting
        .build()
        .unwrap()
        .get(format!("{url}/metrics"))
        .bearer_auth(token.trim())
        .send()
        .unwrap()
        .text()
        .unwrap();
    assert!(
        metrics.contains(r#"repro_requests_total{route="/api/v1/projects/{key}/entries",status="200"} 1"#),
        "{metrics}"
    );
    server.signal(Signal::TERM);
    let log = server.finish().code(0).says(r#""event":"stopped""#).never_says(token.trim()).stderr;
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "{log}");
    std::fs::write(host.home.join("server/format"), "repro-server 2\n").unwrap();
    host.repro("token list").code(3).says("reads up to format 1");
}

#[test]
fn a_dead_or_silent_server_costs_a_build_one_warning() {
    let project = Project::with_steps(
        "- {uses: actions/cache@v4, with: {path: a, key: a}}\n- {uses: actions/cache@v4, with: {path: b, key: b}}\n- run: touch a b",
    );
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let strange = Server::start(|request| drop(request.respond(Response::from_string("<html>"))));
    for url in
        ["http://127.0.0.1:9".into(), format!("http://{}", silent.local_addr().unwrap()), strange.url.clone()]
    {
        let built = project.build(&format!("--push --remote {url}")).code(0).says("Going on without it");
        assert_eq!(built.stderr.matches("warning:").count(), 1, "{}", built.stderr);
        for command in ["push last", "pull 1234"] {
            project
                .command(command)
                .env("REPRO_REMOTE", &url)
                .env("REPRO_REMOTE_TIMEOUT", "1s")
                .finish()
                .code(3)
                .says(&url);
        }
    }
    project.build("--remote cache.test").code(2).says("is not of the form");
}

/// Starts a proxy for the team's server, and returns it with its count of `chunks` and `fetch` requests. `alter` gets
/// each route, that count so far, and the response's body. If it returns `false`, the status becomes 502.
fn proxy(
    team: &Team,
    alter: impl Fn(&str, usize, &mut Vec<u8>) -> bool + Send + Sync + 'static,
) -> (Server, Arc<AtomicUsize>) {
    let real = team.url(0);
    let client = reqwest::blocking::Client::new();
    let count = Arc::new(AtomicUsize::new(0));
    let token = team.admin.clone();
    let batches = count.clone();
    let server = Server::start(move |mut request| {
        let mut body = Vec::new();
        request.as_reader().read_to_end(&mut body).unwrap();
        let passed =
            client.request(request.method().as_str().parse().unwrap(), format!("{real}{}", request.url()));
        let answer = passed.bearer_auth(&token).body(body).send().unwrap();
        let status = answer.status().as_u16();
        let route = request.url().rsplit('/').next().unwrap();
        let number = batches.fetch_add(["chunks", "fetch"].contains(&route).into(), Ordering::Relaxed);
        let mut body = answer.bytes().unwrap().into();
        let status = if alter(route, number, &mut body) { status } else { 502 };
        request.respond(Response::from_data(body).with_status_code(status)).ok();
    });
    (server, count)
}

#[test]
fn transfers_are_retried_resumed_and_checked() {
    let team = Team::start(None, "");
    let first = machine();
    let second = machine();
    fill(&first.root.join("out"), 0..1, 60_000_000, 0);
    let through = |machine: &Project, server: &Server, command: &str| {
        team.run(machine, 0, &format!("cache {command} --key k out --remote {}", server.url))
    };
    let batches_of = |machine, command, done| {
        let broken = proxy(&team, |route, number, _| number < 10 || !["chunks", "fetch"].contains(&route)).0;
        let arguments = format!("cache {command} --key k out --remote {}", broken.url);
        team.client(machine, 0, &team.admin, &arguments).env("REPRO_PATIENCE", "1s").finish().says("502");
        let (flaky, count) =
            proxy(&team, |route, number, _| number > 0 || !["chunks", "fetch"].contains(&route));
        through(machine, &flaky, command).code(0).says(done).never_says("warning");
        count.load(Ordering::Relaxed)
    };
    // A whole transfer takes 15 batches, so fewer than 10 means that it resumed.
    assert!(batches_of(&first, "save", "The server has it too") < 10);
    let lying = proxy(&team, |route, _, body| {
        if route == "fetch"
            && let Some(byte) = body.last_mut()
        {
            *byte ^= 1;
        }
        true
    })
    .0;
    through(&second, &lying, "restore").code(1).says("the chunk sha256:");
    assert!(!second.root.join("out").exists());
    assert!(batches_of(&second, "restore", "Cache hit") < 10);
    assert!(snapshot(&first.root.join("out")) == snapshot(&second.root.join("out")));
}

#[test]
fn the_server_mends_an_entry_that_is_damaged_here() {
    let team = Team::start(None, "");
    let own = machine();
    team.run(own.write("out", "whole"), 0, "cache save --key k out").code(0);
    crate::support::objects::damage(&own.home, "whole");
    team.run(own.write("out", "edited"), 0, "cache restore --key k out").code(0);
    assert_eq!(own.read("out"), "whole");
}
