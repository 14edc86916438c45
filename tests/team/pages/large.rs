//! Each page, with a project of 50 cells and 2,000 commits.

use crate::support::browser::Browser;
use crate::support::large_project::{self, FIRST_ERROR, LargeProject, sha};
use crate::support::team::{PROJECT, Team};
use crate::support::tools;

#[test]
fn the_pages_lead_through_a_large_project() {
    let Some(chromium) = tools::installed("chromium") else { return };
    let team = Team::start(None, "");
    let project = large_project::write(&team.storage, PROJECT, 40);
    let browser = &mut Browser::start(&chromium, &team.admin);
    browser.open(&team.url(0)).shows("tbody", &[PROJECT, "main", "2 failed", "1 timed out", "46 passed"]);
    let home = browser.audit("projects").follow("tbody", PROJECT).eval("location.href");
    let home = home.as_str().unwrap();
    status(browser, home);
    commits(browser, home);
    run_and_log(browser, home, &project);
    trends(browser, home);
    manners(browser, &team, home, &project);
}

fn status(browser: &mut Browser, home: &str) {
    let failing = [
        "✗ failed Test (07) test:shard=07 Drop a copy (c1995)",
        "5 commits",
        "◷ timed out Test (11)",
        "✗ failed Test (49) test:shard=49 Reuse the solver's buffers (c100)",
        &format!("No result since {:.7}", sha(100)),
        "! allowed to fail Test (12)",
        "✗ failed Test (00) test:shard=00 Try idea 0",
    ];
    browser.shows(".failing tbody tr", &failing).audit("project");
    assert_eq!(browser.count(".failing tbody tr"), 5);
    assert_eq!(browser.texts("#status h3")[..2], ["main", "#7"]);
    assert_eq!(browser.count(".flaky tbody tr"), 1);
    browser.shows(".flaky", &["Test (03) on 4 commits", "(c1990)"]);
    browser.shows("#apart", &["passed Test (07) not clean", "(c1999)"]);
    browser.follow("#status .pager", "Next").shows("#status .pager", &["Refs 11–14 of 14"]);
    for (given, name) in [("main", "main"), ("refs/heads/main", "main"), ("7", "#7"), ("topic/3", "topic/3")]
    {
        assert_eq!(browser.open(&format!("{home}?ref={given}")).texts("#status h3"), [name]);
        browser.shows("#commits", &[&format!("Commits of {name}"), "ago"]);
    }
}

fn commits(browser: &mut Browser, home: &str) {
    let numbers = |browser: &mut Browser| {
        let number = |text: &String| text.split(['(', ')']).nth(1).unwrap()[1..].parse().unwrap();
        browser.texts("#commits td:first-child").iter().map(number).collect::<Vec<usize>>()
    };
    // Commit 5 was run last of all, and commit 1998 has a date that is too early.
    assert_eq!(numbers(browser.open(home)), Vec::from_iter((1970..2000).rev()));
    let newest = [
        &format!("(c1999) {:.7} · Grace Murray · ", sha(1999)),
        "min ago",
        "1 cancelled",
        "45 passed",
        "Test (07)",
    ];
    browser.shows("#commits tbody tr:first-child", &newest);
    assert_eq!(numbers(browser.follow("#commits .pager", "Next"))[0], 1969);
    assert_eq!(numbers(browser.open(&format!("{home}?page=67"))), Vec::from_iter((0..20).rev()));
    assert_eq!(numbers(browser.submit("red", "1")), [1999, 1998, 1997, 1996, 1995, 100]);
    assert_eq!(numbers(browser.submit("q", "grace")), [1999, 1996, 100]);
    assert_eq!(numbers(browser.submit("cell", "shard=49")), [100]);
    assert_eq!(browser.count(".failing tbody tr"), 1);

    browser.open(home).follow("#commits", "(c1999)").audit("commit");
    browser.shows(
        "main",
        &[&sha(1999), "Results", "failed Test (07)", "cancelled Test (13)", "do not speak", "not clean"],
    );
    browser
        .open(&format!("{home}/commits/{:.9}", sha(1990)))
        .shows("main", &["49 passed", "Other attempts", "failed Test (03)"]);
}

fn run_and_log(browser: &mut Browser, home: &str, project: &LargeProject) {
    let error = format!("#L{FIRST_ERROR}");
    browser.open(home).follow(".failing", "Test (07)").audit("run");
    browser.shows(
        "#failure",
        &["“Test” failed: exit code 2", "of 500000", "the matrix is singular", "1 test FAILED"],
    );
    browser.shows("#changes", &["nearest ancestor", "(c1994)"]);
    let own = format!("{home}/runs/{}", project.red);
    browser.shows(
        "#commands",
        &[&format!("repro replay {own}"), &format!("repro shell {own}"), "repro diff", "repro bisect", &own],
    );
    assert!(browser.is_in_view(&error) && browser.is_in_view("#commands pre"));

    browser.follow("#failure", "Open the whole log").shows("#caption", &["Lines 412145–413144 of 500000"]);
    assert!(browser.is_in_view(&error) && browser.is_in_view(&format!("#L{}", FIRST_ERROR + 10)));
    assert_eq!(browser.audit("log").texts(&format!("{error} .red.bold")), ["error"]);
    assert!(browser.follow(".toolbar", "Next error").is_in_view("#L500000"));
    browser.follow(".toolbar", "Start").shows("summary", &["Collecting (40 lines)"]);
    assert!(browser.count("details:not([open]) #L40") == 1 && browser.is_in_view("#L41"));
    browser.follow(".toolbar", "Later").shows("#caption", &["Lines 1001–2000"]);
    assert!(browser.submit("line", "20").is_in_view("#L20"));
    browser
        .submit("q", "THE NEEDLE")
        .shows("main", &["1 line matches", "250000 the needle in the middle"])
        .audit("search");
    assert!(browser.follow(".log", "250000").is_in_view("#L250000"));
    browser
        .submit("q", "case-49")
        .follow(".toolbar", "More matches")
        .shows("#caption", &["from line 49089 on"]);

    browser.open(&format!("{home}/runs/{}", project.cancelled));
    browser.shows("main", &["⊘ cancelled Test (13)", "The run was cancelled during “Test”"]);
}

fn trends(browser: &mut Browser, home: &str) {
    browser.open(home).follow("header", "Trends").audit("trends");
    browser.shows("tbody tr:first-child", &["Test (03)", "9% (4 of 44)", "2 min", "Build (1 min"]);
    assert_eq!(browser.count("tbody svg"), 49);
    browser
        .follow("tbody", "Test (07)")
        .audit("cell")
        .shows("figcaption", &["Usual time: 1 min", "5% (5 of 100)"]);
    assert_eq!(
        [browser.count("figure .dot"), browser.count("figure .cross"), browser.count(".bar")],
        [95, 5, 20]
    );
    browser
        .shows("#steps tbody", &["Build 1 min", "Test 20 s"])
        .shows("#runs", &["failed", "(c1999)", "passed", "(c1994)"]);
    browser.submit("commits", "2000").shows("figcaption", &["0.2% (5 of 2001)"]);
    browser.follow("header", "Caches").shows("main", &["no lookups", "No miss"]);
}

fn manners(browser: &mut Browser, team: &Team, home: &str, project: &LargeProject) {
    browser
        .open(&format!("{home}/runs/{:.6}/", project.red.to_uppercase()))
        .shows("h1", &["failed Test (07)"]);
    browser.open(&format!("{home}/?ref=7")).shows("#commits", &["Try idea 0"]);
    let refusals = [
        ("/runs/f", "400 Bad Request", "several runs start with `f`"),
        ("/runs/zz", "404 Not Found", "no such run"),
        ("?page=first", "400 Bad Request", "page"),
        ("/elsewhere", "404 Not Found", "no such route"),
        ("?ref=<b>absent", "404 Not Found", "`<b>absent` has runs"),
    ];
    for (rest, status, message) in refusals {
        browser.open(&format!("{home}{rest}")).shows("main", &[status, message]);
    }
    browser.audit("refusal").follow("main", "See your projects").shows("h1", &["Projects"]);
    let stranger = team.token("read --project other");
    for (token, status, accept, start) in [
        ("", 401, "text/html", "<!doctype"),
        (&stranger, 403, "text/html", "<!doctype"),
        ("", 401, "*/*", "{\"error\""),
    ] {
        let answer = team
            .request("GET /projects/KEY")
            .basic_auth("", Some(token))
            .header("accept", accept)
            .send()
            .unwrap();
        assert_eq!(answer.status(), status);
        assert_eq!(answer.headers().contains_key("www-authenticate"), status == 401);
        assert!(answer.text().unwrap().starts_with(start));
    }
}
