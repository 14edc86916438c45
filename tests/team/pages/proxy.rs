//! The server behind a reverse proxy that serves it below a path, and over its own TLS.

use std::collections::BTreeSet;

use reqwest::blocking::Client;
use tiny_http::{Header, Response};
use url::Url;

use crate::support::server::Server;
use crate::support::team::{Team, machine};
use crate::support::{Project, Run};

const PREFIX: &str = "/tools/repro";

/// Passes requests below [`PREFIX`] on without it, as nginx does, and refuses all others.
fn reverse_proxy(behind: String) -> Server {
    let client =
        Client::builder().tls_certs_only([]).timeout(None).redirect(reqwest::redirect::Policy::none());
    let client = client.build().unwrap();
    Server::start(move |mut request| {
        let Some(path) = request.url().strip_prefix(PREFIX).filter(|path| path.starts_with('/')) else {
            return drop(request.respond(Response::empty(421)));
        };
        let mut passed =
            client.request(request.method().as_str().parse().unwrap(), format!("{behind}{path}"));
        for Header { field, value } in request.headers() {
            match field.as_str().as_str().to_lowercase().as_str() {
                "host" => passed = passed.header("x-forwarded-host", value.as_str()),
                name @ ("authorization" | "accept") => passed = passed.header(name, value.as_str()),
                _ => {}
            }
        }
        let mut body = Vec::new();
        request.as_reader().read_to_end(&mut body).unwrap();
        let answer = passed.header("x-forwarded-prefix", PREFIX).body(body).send().unwrap();
        let kept =
            answer.headers().iter().filter(|(name, _)| ["location", "content-type"].contains(&name.as_str()));
        let headers =
            kept.map(|(name, value)| Header::from_bytes(name.as_str(), value.as_bytes()).unwrap()).collect();
        request.respond(Response::new(answer.status().as_u16().into(), headers, answer, None, None)).ok();
    })
}

/// Follows every link and form from `start` on, and returns the paths of the pages and all their text.
fn crawl(client: &Client, start: &str, token: &str) -> (BTreeSet<String>, String) {
    let mut waiting = vec![Url::parse(start).unwrap()];
    let mut seen = BTreeSet::new();
    let mut all = String::new();
    while let Some(mut url) = waiting.pop() {
        url.set_fragment(None);
        if !seen.insert(url.clone()) {
            continue;
        }
        let answer = client.get(url.clone()).basic_auth("me", Some(token)).send().unwrap();
        assert_eq!(answer.status(), 200, "{url}");
        let base = answer.url().clone();
        let page = answer.text().unwrap();
        // A cell's form does not work without the fields that it holds.
        let links =
            ["<a href=\"", "\" href=\"", "action=\""].into_iter().flat_map(|start| page.split(start).skip(1));
        let links = links.map(|rest| rest.split('"').next().unwrap().replace("&#38;", "&"));
        waiting.extend(
            links
                .filter(|link| link != "data:," && !link.ends_with("/cell"))
                .map(|link| base.join(&link).unwrap()),
        );
        all += &page;
    }
    (seen.iter().map(|url| url.path().to_owned()).collect(), all)
}

fn red_project() -> Project {
    let steps = "- {uses: actions/cache@v4, with: {path: out, key: k}}\n- run: echo one; exit 1";
    Project::with_steps(steps).on_small_base()
}

#[test]
fn all_works_below_a_proxys_path() {
    let team = Team::start(None, "");
    let proxy = reverse_proxy(team.url(0));
    let outside = format!("{}{PREFIX}", proxy.url);
    let project = red_project();
    let built = team.run(&project, 0, &format!("build --cell test --push --json --remote {outside}")).code(1);
    let run = built.never_says("warning").json()["cells"][0]["url"].as_str().unwrap().to_owned();
    assert!(run.starts_with(&format!("{outside}/projects/")));

    let client = Client::builder().tls_certs_only([]).timeout(None).build().unwrap();
    let (paths, text) = crawl(&client, &format!("{run}/"), &team.admin);
    for part in ["/commits/", "/trends", "/cell", "/caches/misses/", "/steps/1", "/logs/1"] {
        assert!(paths.iter().any(|path| path.contains(part)), "{part} is not in {paths:?}");
    }
    assert!(paths.contains(&format!("{PREFIX}/")) && text.contains(&format!("repro replay {run}<")));
    project
        .command(&format!("replay {run}"))
        .env("REPRO_TOKEN", &team.admin)
        .finish()
        .code(1)
        .says("The outcome matched");

    // What a request's headers say is quoted for the shell, and `--public-url` overrules it.
    let path = run.strip_prefix(&outside).unwrap();
    let page = |server: &str| {
        let request = client.get(format!("{server}{path}")).header("x-forwarded-host", "a.test;reboot");
        request.bearer_auth(&team.admin).send().unwrap().text().unwrap()
    };
    assert!(page(&team.url(0)).contains(&format!("repro replay &#39;http://a.test;reboot{path}&#39;")));
    let (named, _running) = team.replica_with("--public-url https://ci.test/repro/");
    assert!(page(&named).contains(&format!("repro replay https://ci.test/repro{path}<")));
}

#[test]
fn runs_and_pages_go_over_tls() {
    let host = machine();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    host.write("cert.pem", made.cert.pem()).write("key.pem", made.signing_key.serialize_pem());
    let team =
        Team::start(None, &format!("--tls-cert {0}/cert.pem --tls-key {0}/key.pem", host.root.display()));
    let project = red_project();
    project.build("").code(1);
    let mut push = team.client(&project, 0, &team.admin, "push last --json");
    let pushed = push.env("SSL_CERT_FILE", host.root.join("cert.pem")).finish().code(0).json();
    let run = pushed["url"].as_str().unwrap();

    let certificate = reqwest::Certificate::from_der(made.cert.der()).unwrap();
    let client = Client::builder().tls_certs_only([certificate]).timeout(None).build().unwrap();
    let (_, text) = crawl(&client, &team.url(0), &team.admin);
    assert!(run.starts_with("https://") && text.contains(&format!("repro replay {run}<")));
}
