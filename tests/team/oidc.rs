//! Jobs that sign in with ID tokens, against an issuer on loopback.

use serde_json::{Value, json};

use crate::support::issuer::{Issuer, Key, REQUEST_TOKEN, encoded};
use crate::support::team::{Seaweed, Team, machine};
use crate::support::{Finished, Project, Run, wait_until};

/// Asks a replica for a session, and returns the status and the body of its answer.
fn session(team: &Team, replica: usize, token: &str) -> (u16, String) {
    let answer = team.request_to(replica, "GET /api/v1/session").bearer_auth(token).send().unwrap();
    (answer.status().as_u16(), answer.text().unwrap())
}

pub fn each_bad_claim_is_refused_and_keys_rotate(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "");
    let issuer = Issuer::start();
    let stranger = Issuer::start();
    let trust = issuer.trusted_by(&team, "github");
    let good = issuer.token(&team, json!({}));
    for replica in 0..2 {
        let (status, text) = session(&team, replica, &good);
        assert!(status == 200 && text.contains("git.test/team/app") && text.contains("write"), "{text}");
    }
    // Another repository has another audience, which must not do for the first.
    let other =
        format!("--issuer {} --project other --repository-id 7 --audience https://other.test", issuer.url);
    team.command(&format!("trust add {other}")).finish().code(0);
    let of_other = issuer.token(&team, json!({"repository_id": "7", "aud": "https://other.test"}));
    wait_until(|| session(&team, 0, &of_other).0 == 200);

    let now = jiff::Timestamp::now().as_second();
    let with = |changes: Value| issuer.token(&team, changes);
    let claims = issuer.claims(&team, json!({}));
    let [header, payload, signature] = good.split('.').collect::<Vec<_>>()[..] else { panic!("{good}") };
    let headed = |alg: &str| encoded(json!({"alg": alg, "kid": "first"}).to_string());
    let altered = encoded(issuer.claims(&team, json!({"run_id": "2"})).to_string());
    let bad = [
        (with(json!({"exp": now - 120})), "has expired"),
        (with(json!({"exp": null})), "no valid `exp`"),
        (with(json!({"exp": "never"})), "no valid `exp`"),
        (with(json!({"nbf": now + 3000})), "not valid yet"),
        (with(json!({"aud": "https://git.test/team"})), "another audience"),
        (with(json!({"aud": "https://other.test"})), "another audience"),
        (with(json!({"aud": null})), "no valid `aud`"),
        (with(json!({"iss": stranger.url})), "issuer that is not trusted"),
        (with(json!({"iss": null})), "malformed"),
        (stranger.token(&team, json!({})), "issuer that is not trusted"),
        (stranger.token(&team, json!({"iss": issuer.url})), "wrong signature"),
        // The repository's name is the trusted one's, as after that was deleted and its name taken.
        (with(json!({"repository_id": "43"})), "repository that is not trusted"),
        (with(json!({"repository_id": null, "project_id": "42"})), "repository that is not trusted"),
        (with(json!({"ref": null})), "names no ref"),
        (with(json!({"event_name": null})), "names no ref"),
        (format!("{header}.{altered}.{signature}"), "wrong signature"),
        (format!("{}.{payload}.", headed("none")), "is not signed"),
        (format!("{}.{payload}.{signature}", headed("HS256")), "not signed with RS256"),
        (Key::new("unknown").sign(&claims), "does not publish"),
        (with(json!({"padding": "x".repeat(20_000)})), "larger than 16 KiB"),
        ("a.b.c".into(), "malformed"),
    ];
    for (token, cause) in bad {
        let (status, text) = session(&team, 0, &token);
        assert!(status == 401 && text.contains(cause), "expected `{cause}`, got {status} {text}");
    }
    assert_eq!(stranger.state().requests, 0, "an address in a token was fetched");
    let status = |line: &str, token: &str| team.request(line).bearer_auth(token).send().unwrap().status();
    assert_eq!(status("GET ~/entries", &of_other), 403);
    assert_eq!(status("DELETE ~/entries?key=a", &good), 403);

    issuer.state().key = Key::new("second");
    let rotated = issuer.token(&team, json!({}));
    wait_until(|| session(&team, 0, &rotated).0 == 200);
    assert!(session(&team, 0, &good).1.contains("does not publish"));
    // The second replica has not seen the new key, and cannot fetch it once the issuer is gone.
    drop(issuer);
    assert_eq!(session(&team, 0, &rotated).0, 200);
    wait_until(|| session(&team, 1, &rotated).0 == 503);
    assert!(team.log(1).contains("keys cannot be fetched") && !team.log(0).contains(signature));

    team.command("trust list").finish().code(0).says(&trust).says("https://other.test");
    team.command(&format!("trust remove {trust}")).finish().code(0);
    assert!(session(&team, 0, &rotated).1.contains("another audience"));
    team.command(&format!("trust remove {trust}")).finish().code(2).says("no trust has that id");
}

#[test]
fn a_trust_needs_an_issuer_that_is_safe_to_ask() {
    let add = |options: &str| machine().repro(&format!("trust add --project p --repository-id 1 {options}"));
    add("--audience https://repro.test --issuer http://git.test").code(2).says("needs https://");
    add("--audience https://repro.test --provider gitlab").code(2).says("GitLab needs --issuer");
    add("--audience repro.test").code(2).says("is not of the form");
    add("--audience https://repro.test").code(0).says(repro_envs::defaults::GITHUB_OIDC_ISSUER);
}

/// Saves an entry with this token, and returns whether the team's members then find it on that ref.
fn shares(team: &Team, token: &str, git_ref: &str) -> bool {
    let key = format!("key-{}", fastrand::u64(..));
    let save = format!("cache save --key {key} --ref {git_ref} out");
    team.client(machine().write("out", "data"), 0, token, &save).finish().code(0).never_says("ID token");
    let search = json!({"refs": [git_ref], "key": key, "paths": ["out"]}).to_string();
    team.request("POST ~/lookup").bearer_auth(&team.admin).body(search).send().unwrap().text().unwrap()
        != "null"
}

#[test]
fn a_job_writes_only_the_ref_whose_code_it_runs() {
    const MAIN: &str = "refs/heads/main";
    const PULL: &str = "refs/pull/7/merge";
    let team = Team::start(None, "");
    let github = Issuer::start();
    let gitlab = Issuer::start();
    github.trusted_by(&team, "github");
    gitlab.trusted_by(&team, "gitlab");
    let of_github = [
        ("push", MAIN, MAIN, true),
        ("push", "refs/heads/topic", "refs/heads/topic", true),
        ("push", "refs/heads/topic", MAIN, false),
        ("push", "refs/heads/{a,main}", MAIN, false),
        ("push", "refs/tags/main", MAIN, false),
        ("pull_request", PULL, PULL, true),
        ("pull_request", PULL, MAIN, false),
        ("pull_request", MAIN, MAIN, false),
        ("pull_request_target", MAIN, MAIN, false),
        ("pull_request_target", MAIN, PULL, false),
        ("workflow_run", MAIN, MAIN, false),
        ("issue_comment", MAIN, MAIN, false),
        ("yet_to_be_invented", MAIN, MAIN, false),
    ];
    for (event, claimed, written, expected) in of_github {
        let token = github.token(&team, json!({"event_name": event, "ref": claimed}));
        assert_eq!(shares(&team, &token, written), expected, "{event} of {claimed} on {written}");
    }
    // What such a job saves, the jobs of its own workflow run find, and those of no other.
    let target = |run: &str| github.token(&team, json!({"event_name": "pull_request_target", "run_id": run}));
    team.client(machine().write("out", "data"), 0, &target("5"), "cache save --key own out").finish().code(0);
    for (token, code) in [(target("5"), 0), (target("6"), 1), (github.token(&team, json!({})), 1)] {
        team.client(&machine(), 0, &token, "cache restore --key own out").finish().code(code);
    }

    let job = |more: Value| {
        let mut claims = json!({
            "repository_id": null, "event_name": null, "run_id": null, "project_id": "42", "pipeline_id": "9",
            "pipeline_source": "push", "ref": "main", "ref_type": "branch",
        });
        claims.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        gitlab.token(&team, claims)
    };
    let of_gitlab = [
        (json!({"job_project_id": "42"}), MAIN, true),
        (json!({"ref": "topic"}), MAIN, false),
        (json!({"ref_type": "tag"}), MAIN, false),
        (json!({"pipeline_source": "merge_request_event"}), MAIN, false),
        (json!({"pipeline_source": "parent_pipeline"}), MAIN, false),
    ];
    for (claims, written, expected) in of_gitlab {
        assert_eq!(shares(&team, &job(claims.clone()), written), expected, "{claims}");
    }
    for fork in [json!({"project_id": "43", "job_project_id": "42"}), json!({"job_project_id": "43"})] {
        assert!(session(&team, 0, &job(fork)).1.contains("repository that is not trusted"));
    }
}

#[test]
fn a_build_gets_its_own_tokens_and_no_step_sees_one() {
    let team = Team::start(None, "");
    let issuer = Issuer::start();
    issuer.trusted_by(&team, "github");
    let project = Project::with_steps("- run: env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline || true")
        .on_small_base();
    let in_job = |arguments: &str| -> Finished {
        issuer.in_job(&mut team.client(&project, 0, "", arguments)).finish()
    };
    // The first token has expired by the time that it is used, so the client must ask for another.
    issuer.state().jobs = vec![json!({"exp": 1}), json!({})];
    let built =
        in_job("-vv build --cell test --push --json").code(0).says("GITHUB_SHA=").never_says("warning");
    let built = built.never_says(REQUEST_TOKEN).never_says("ACTIONS_ID_TOKEN");
    assert!(built.json()["cells"][0]["url"].is_string());
    let record =
        std::fs::read_to_string(project.home.join("runs").join(built.run()).join("inputs.json")).unwrap();
    let issued = issuer.state().issued.clone();
    assert!(issued.len() >= 2);
    for secret in issued.iter().map(|token| token.rsplit('.').next().unwrap()).chain([REQUEST_TOKEN]) {
        assert!(![&built.stdout, &built.stderr, &record].iter().any(|text| text.contains(secret)));
    }

    issuer.state().jobs = vec![json!({"ref": "refs/heads/topic"})];
    in_job(&format!("push {}", built.run()))
        .code(3)
        .says("may write only refs/heads/topic, not refs/heads/main");
    let mut refused = team.client(&project, 0, "", &format!("push {}", built.run()));
    issuer
        .in_job(&mut refused)
        .env("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "stale")
        .finish()
        .code(3)
        .says("GitHub gave no ID token");
}

#[test]
fn a_branch_that_restores_the_default_branchs_entry_is_still_pushed() {
    let team = Team::start(None, "");
    let issuer = Issuer::start();
    issuer.trusted_by(&team, "github");
    team.run(machine().write("out", "of main"), 0, "cache save --key k out").code(0);
    let project =
        Project::with_steps("- {uses: actions/cache@v4, with: {path: out, key: k}}").on_small_base();
    let jobs =
        [("topic", json!({"ref": "refs/heads/topic"})), ("main", json!({"event_name": "workflow_run"}))];
    for (git_ref, claims) in jobs {
        let build = format!("build --cell test --ref {git_ref} --push --json");
        let built = team.client(&project, 0, &issuer.token(&team, claims), &build).finish();
        let built = built.code(0).says("Cache hit").never_says("warning").json();
        let url = built["cells"][0]["url"].as_str().unwrap();
        assert!(team.page(0, url.strip_prefix(&team.url(0)).unwrap()).contains("repro replay"));
    }
    // The run of `workflow_run` has no say in how `main` stands.
    let reader = team.token("read");
    let status = |git_ref| {
        team.request(&format!("GET /projects/KEY?ref={git_ref}"))
            .bearer_auth(&reader)
            .send()
            .unwrap()
            .status()
    };
    assert_eq!(["topic", "main"].map(status), [200, 404]);
}
