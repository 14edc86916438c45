//! Tokens, and uploads that are not what they claim.

use std::io::{Read, Write};

use repro_cache::remote::chunk::Packer;
use repro_cache::remote::wire::project_key;
use repro_cache::{Entry, Node, Tree};
use repro_model::Digest;
use serde_json::{Value, json};

use crate::support::Run;
use crate::support::team::{PROJECT, Seaweed, Team, machine};

fn answer(team: &Team, token: &str, line: &str, body: impl Into<Vec<u8>>) -> (u16, String) {
    let response = team.request(line).bearer_auth(token).body(body.into()).send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

fn packed(chunks: &[&[u8]]) -> Vec<u8> {
    let mut packer = Packer::new().unwrap();
    for chunk in chunks {
        packer.add(Digest::of(chunk), chunk).unwrap();
    }
    packer.frames
}

/// Lists each route, the scope that it needs (0 is read, 1 write and 2 admin), and whether another project's token is
/// refused.
const ROUTES: [(&str, usize, bool); 31] = [
    ("GET /", 0, false),
    ("GET /metrics", 0, false),
    ("GET /absent", 0, false),
    ("GET /api/v1/session?project=a", 0, false),
    ("GET /projects/KEY", 0, true),
    ("GET /projects/KEY/runs/1", 0, true),
    ("GET /projects/KEY/runs/1/logs/0", 0, true),
    ("GET /projects/KEY/runs/1/artifacts/a", 0, true),
    ("GET /projects/KEY/runs/1/steps/0", 0, true),
    ("GET /projects/KEY/commits/1", 0, true),
    ("GET /projects/KEY/trends", 0, true),
    ("GET /projects/KEY/cell", 0, true),
    ("GET /projects/KEY/caches", 0, true),
    ("GET /projects/KEY/caches/misses/1", 0, true),
    ("POST ~/near", 0, true),
    ("POST ~/green", 0, true),
    ("POST ~/misses", 1, true),
    ("POST ~/layouts", 0, true),
    ("POST ~/fetch", 0, true),
    ("POST ~/lookup", 0, true),
    ("GET ~/entries", 0, true),
    ("GET ~/runs", 0, true),
    ("POST ~/missing", 1, true),
    ("POST ~/chunks", 1, true),
    ("POST ~/objects", 1, true),
    ("POST ~/trees", 1, true),
    ("POST ~/entries", 1, true),
    ("POST ~/runs", 1, true),
    ("DELETE ~/entries?key=a", 2, true),
    ("DELETE ~/runs/1", 2, true),
    ("POST /api/v1/collect", 2, true),
];

pub fn every_route_checks_its_token(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let expired = team.token("admin --expires 1s");
    let revoked = team.token("admin --name leaving");
    assert_eq!(answer(&team, &revoked, "GET /", "").0, 200);
    let listed = team.command("token list --json").finish().never_says(&revoked).json();
    let id = listed.as_array().unwrap().iter().find(|token| token["name"] == "leaving").unwrap()["id"]
        .as_str()
        .unwrap();
    team.command(&format!("token revoke {id}")).finish().code(0);
    team.command(&format!("token revoke {id}")).finish().code(2);
    let scopes = ["read", "write", "admin"].map(|scope| team.token(scope));
    let stranger = team.token("admin --project other");
    for (line, needed, is_of_project) in ROUTES {
        assert_eq!(team.request(line).send().unwrap().status(), 401, "{line}");
        for (token, cause) in [("repro_0", "unknown"), (&expired, "expired"), (&revoked, "revoked")] {
            let (status, text) = answer(&team, token, line, "");
            assert!(status == 401 && text.contains(cause), "{line}: {text}");
        }
        for (scope, token) in scopes.iter().enumerate() {
            let status = answer(&team, token, line, "").0;
            assert!(
                if scope < needed { status == 403 } else { [200, 400, 404].contains(&status) },
                "{line} {scope}: {status}"
            );
        }
        assert_eq!(answer(&team, &stranger, line, "").0 == 403, is_of_project, "{line}");
        let by_browser = team.request(line).basic_auth("anyone", Some(&scopes[2])).send().unwrap();
        assert_eq!(by_browser.status() != 401, line.starts_with("GET"), "{line}");
    }
    assert_eq!(team.request("GET /healthz").send().unwrap().text().unwrap(), "ok\n");
    assert_eq!(team.host.sh(&format!("grep -rl {} . || true", team.admin)).stdout, "");
}

pub fn refs_and_projects_keep_their_content_apart(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let token = |options: &str| team.token(&format!("{options} --project https://git.test/team/app.git"));
    let main = token("write --refs main");
    let pull = token("write --refs 'refs/pull/**'");
    let own = token("write");
    let reader = token("read");
    let stranger = team.token("admin --project other --refs '**'");
    let save = |token: &str, options: &str, content: &str| {
        team.client(machine().write("out", content), 0, token, &format!("cache save {options} out"))
            .finish()
            .code(0)
    };
    let read = |token: &str, options: &str| {
        let machine = machine();
        team.client(&machine, 1, token, &format!("cache restore {options} out"))
            .finish()
            .never_says("warning");
        std::fs::read_to_string(machine.root.join("out")).unwrap_or_default()
    };
    save(&pull, "--key k", "poison").says("may write only refs/pull/**, not refs/heads/main");
    save(&reader, "--key k", "poison").says("the token may only read");
    save(&pull, "--key k --ref refs/pull/1/merge", "pull").never_says("warning");
    save(&own, "--key k", "own").never_says("warning");
    save(&stranger, &format!("--key k --project {PROJECT}"), "stranger").never_says("warning");
    assert_eq!(
        [&main, &own, &token("write"), &stranger].map(|token| read(token, "--key k")),
        ["", "own", "", "stranger"]
    );
    save(&main, "--key k", "main");
    let refs = ["main", "refs/pull/1/merge", "refs/pull/2/merge"];
    assert_eq!(refs.map(|name| read(&reader, &format!("--key k --ref {name}"))), ["main", "pull", "main"]);
    assert_eq!(answer(&team, &token("admin --refs 'refs/pull/**'"), "DELETE ~/entries?key=k", "").0, 403);

    let of_stranger = |route: &str, body: Value| {
        answer(
            &team,
            &stranger,
            &format!("POST /api/v1/projects/{}/{route}", project_key("other")),
            body.to_string(),
        )
    };
    let question = json!({"digests": [Digest::of("main")]});
    assert_eq!(answer(&team, &main, "POST ~/missing", question.to_string()).1, r#"{"digests":[]}"#);
    assert_eq!(of_stranger("missing", question.clone()).1, question.to_string());
    assert_eq!(
        (of_stranger("layouts", question.clone()).1.as_str(), of_stranger("fetch", question).0),
        ("[null]", 404)
    );
    let tree =
        serde_json::from_str::<Value>(&answer(&team, &main, "GET ~/entries", "").1).unwrap()[0]["tree"]
            .take();
    assert_eq!(of_stranger("trees", json!({"project": "other", "tree": tree})).0, 409);
}

pub fn bad_uploads_are_refused_and_leave_nothing(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let raw = |length: usize| {
        let mut stream = std::net::TcpStream::connect(team.url(0).trim_start_matches("http://")).unwrap();
        let key = project_key(PROJECT);
        let token = &team.admin;
        write!(stream, "POST /api/v1/projects/{key}/chunks HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\nx").unwrap();
        stream
    };
    // These stalled uploads outnumber the requests that the server works on at once. The requests below must still
    // get through.
    let stalled: Vec<_> = (0..20).map(|_| (raw(100), "408")).chain([(raw(1 << 30), "413")]).collect();

    let post = |route: &str, body: Vec<u8>| answer(&team, &team.admin, &format!("POST ~/{route}"), body);
    let refused = |route: &str, body: Vec<u8>, status, cause: &str| {
        let found = post(route, body);
        assert!(found.0 == status && found.1.contains(cause), "{found:?}");
    };
    let stating = |chunk: &[u8], size: u32| {
        let mut frame = packed(&[chunk]);
        frame[32..36].copy_from_slice(&size.to_le_bytes());
        frame
    };
    refused("chunks", [&Digest::of("other").0, &packed(&[b"data"])[32..]].concat(), 400, "wrong digest");
    refused("chunks", packed(&[b"data"])[..45].into(), 400, "cut short");
    refused("chunks", stating(&vec![0; 200 << 20], 1000), 400, "does not unpack to its size");
    refused("chunks", stating(&vec![0; 2 << 20], 2 << 20), 400, "larger than 1 MiB");
    refused("chunks", packed(&[&vec![0; 1 << 20]]).repeat(17), 413, "at most 16 MiB");
    refused("chunks", packed(&[b""]).repeat(5000), 413, "at most 4096 chunks");
    assert_eq!(team.collect(), 0);

    let tree = |content: &str, size| {
        let node = Node::File { mode: 0o644, size, digest: Digest::of(content), crc: None };
        Tree::with_parents(vec![Entry::new("ab/c", node)]).unwrap().encode()
    };
    let mut climbing = tree("data", 4);
    let at = climbing.windows(4).position(|path| path == b"ab/c").unwrap();
    climbing[at..at + 2].copy_from_slice(b"..");
    let trees = [
        (climbing, 400, "not a plain relative path"),
        (tree("data", 5), 400, "wrong size"),
        (tree("absent", 6), 409, "lacks"),
    ];
    for (tree, status, cause) in trees {
        assert_eq!(post("chunks", packed(&[b"data", &tree])).0, 200);
        let entry = json!({"project": PROJECT, "ref": "refs/heads/main", "key": "k", "paths": ["out"], "tree": Digest::of(&tree)});
        refused("entries", entry.to_string().into(), status, cause);
    }
    let object = json!({"digest": Digest::of("other"), "chunks": [Digest::of("data"), Digest::of("data")]});
    refused("objects", object.to_string().into(), 400, "do not give the digest");
    assert_eq!(
        answer(&team, &team.token("admin"), "GET /api/v1/projects/..%2F..%2Ftokens/entries", "").0,
        404
    );
    assert_eq!(answer(&team, &team.admin, "GET ~/entries", "").1, "[]");

    for (mut stream, status) in stalled {
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        assert_eq!(&start[9..], status.as_bytes());
    }
}
