//! Times each of the server's pages, for a project of 50 cells and 2,000 commits, and a browser that opens a log of
//! 500,000 lines.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/browser.rs"]
mod browser;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/large_project.rs"]
mod large_project;

use std::time::{Duration, Instant};

use repro_cache::remote::wire::project_key;
use serde_json::json;

use self::browser::Browser;
use self::large_project::{COMMITS, FIRST_ERROR, sha};
use crate::repro;
use crate::server::Daemon;

const ROUNDS: usize = 11;
const MISSES: usize = 1000;
const PAGE_LIMIT: Duration = Duration::from_millis(300);
const LOG_LIMIT: Duration = Duration::from_secs(1);

fn shown(time: Duration, limit: Duration) -> String {
    format!("{:.0} ms{}", time.as_secs_f64() * 1000.0, if time > limit { ", **over the limit**" } else { "" })
}

/// Sends a request, and returns the answer and how long it took.
fn ask(server: &Daemon, line: &str, body: &str) -> (String, Duration) {
    let mut answers = server.with_clients(1, |client| {
        let mut page = Vec::new();
        let start = Instant::now();
        client.ask(line, body, &mut page);
        vec![(String::from_utf8(page).unwrap(), start.elapsed())]
    });
    answers.remove(0)
}

pub fn run() {
    crate::peers::from_debian("chromium");
    let scratch = tempfile::tempdir().unwrap();
    let storage = scratch.path().join("storage").display().to_string();
    let project = large_project::write(&storage, "bench", COMMITS);
    let ours = |arguments: &str| repro(scratch.path(), &format!("{arguments} --storage {storage}"));
    let token =
        String::from_utf8(ours("token create --scope write --refs **").output().unwrap().stdout).unwrap();
    let start = Instant::now();
    let server = Daemon::start(token.trim(), |address| ours(&format!("serve --listen {address}")));
    let home = format!("/projects/{}", project_key("bench"));
    ask(&server, &format!("GET {home}"), "");
    println!("\nA new replica answers its first page after {:.1} s\n", start.elapsed().as_secs_f64());
    // The first collection reads every root, and would share the cores with the first pages.
    ask(&server, &format!("GET /api/v1{home}/entries"), "");
    while ask(&server, "GET /metrics", "").0.contains("repro_stored_bytes 0\n") {
        std::thread::sleep(Duration::from_millis(200));
    }
    for number in 0..MISSES {
        let changes = [json!({"change": "edited", "file": "Cargo.lock"})];
        let cause =
            json!({"cause": "changed", "key": "deps", "saved": jiff::Timestamp::now(), "changes": changes});
        let miss = json!({"ref": "refs/heads/main", "key": format!("deps-{number}"), "paths": ["target"], "causes": [cause]});
        ask(&server, &format!("POST /api/v1{home}/misses"), &miss.to_string());
    }
    let caches = ask(&server, &format!("GET {home}/caches"), "").0;
    let miss = caches.split("/caches/misses/").nth(1).unwrap().split('"').next().unwrap();

    // The browser comes first, so that the server has not read the log before.
    let run = format!("{home}/runs/{}", project.red);
    let mut browser = Browser::start("chromium".as_ref(), token.trim());
    browser.open(&format!("http://{}{home}", server.address));
    // Chromium goes on starting for some seconds, while the server merges the log of those misses.
    std::thread::sleep(Duration::from_secs(10));
    let [first, again] = [(); 2].map(|()| {
        let start = Instant::now();
        assert!(
            browser
                .open(&format!("http://{}{run}/steps/1", server.address))
                .is_in_view(&format!("#L{FIRST_ERROR}"))
        );
        shown(start.elapsed(), LOG_LIMIT)
    });
    drop(browser);
    println!(
        "Chromium shows the first error of a log of 500,000 lines after {first}, and again after {again}\n"
    );

    let pages = [
        ("Projects", "/".into()),
        ("Project", home.clone()),
        ("Project, last page of commits", format!("{home}?ref=main&page=67")),
        ("Project, filtered", format!("{home}?cell=shard%3D07&q=grace&red=1")),
        ("Commit", format!("{home}/commits/{}", sha(COMMITS - 1))),
        ("Run", run.clone()),
        ("Log", format!("{run}/steps/1")),
        ("Search of that log", format!("{run}/steps/1?q=needle")),
        ("Trends, 100 commits", format!("{home}/trends")),
        ("Trends, 2,000 commits", format!("{home}/trends?commits=2000")),
        ("Cell, 2,000 commits", format!("{home}/cell?id=test:shard%3D07&commits=2000")),
        ("Caches", format!("{home}/caches")),
        ("Miss", format!("{home}/caches/misses/{miss}")),
    ];
    println!("| Page | Median of {ROUNDS} | Slowest |\n|---|---|---|");
    for (name, path) in pages {
        let mut times = [(); ROUNDS].map(|()| ask(&server, &format!("GET {path}"), "").1);
        times.sort();
        println!(
            "| {name} | {} | {} |",
            shown(times[ROUNDS / 2], PAGE_LIMIT),
            shown(times[ROUNDS - 1], PAGE_LIMIT)
        );
    }
    println!("\nThe replica's peak memory is {} MB", server.peak_megabytes());
}
