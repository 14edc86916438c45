//! No secret stays anywhere after a run.

use std::fs;
use std::path::Path;

use tiny_http::{Header, Response};

use crate::support::Project;
use crate::support::files::await_empty_scratch;
use crate::support::server::Server;

/// Two jobs that pass a secret in an artifact. The second is not given the secret, prints the size of the file that
/// holds it, and fails.
pub const SECRET_IN_ARTIFACT: &str = r#"
    make:
      LINUX
      steps:
      - run: echo ${{ secrets.KEY }} > key
      - {uses: actions/upload-artifact@v4, with: {name: made, path: key}}
    test:
      LINUX
      needs: make
      steps:
      - {uses: actions/download-artifact@v4, with: {name: made}}
      - run: echo ">" $(wc -c < key); exit 1"#;

#[test]
fn a_secret_is_nowhere_in_the_store_the_lock_the_logs_or_the_bundle() {
    // Each secret holds this word, so a search for the word and its base64 finds every encoding of them.
    let word = format!("w{:08x}", fastrand::u32(..));
    let secret = format!("{word} \"a/b\"+c");
    let late = format!("{word}-late");
    let granted = format!("{word}-granted");
    let server = Server::start(move |request| {
        let authorization = request.headers().iter().find(|header| header.field.equiv("Authorization"));
        let response = match request.url() {
            "/late.txt" => Response::from_string(&late),
            "/token" => Response::from_string(format!(r#"{{"access_token": "{granted}"}}"#)),
            "/echo.txt" => Response::from_string(authorization.unwrap().value.as_str()),
            _ => Response::from_string("> plain\n")
                .with_header(Header::from_bytes("Set-Cookie", &*granted).unwrap()),
        };
        request.respond(response).ok();
    });
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, with: {path: out, key: "k-${{ secrets.KEY }}"}}
        - env: {KEY: "${{ secrets.KEY }}"}
          run: |
            mkdir out; echo "$KEY" | tee out/raw /tmp/raw; printf %s "$KEY" | base64 | tee out/base64; jq -n env.KEY | tee ~/json
            escaped=$(jq -rn 'env.KEY | @uri'); echo $escaped | sudo tee /etc/escaped; touch out/$escaped out/fine; ln -s "$KEY" out/link
            curl -sS -H "Authorization: Bearer $KEY" https://site.test/header.txt
            curl -sS https://site.test/$escaped/path.txt; curl -sSG --data-urlencode "key=$KEY" https://site.test/query.txt
            curl -sS -H "Authorization: $KEY" https://site.test/echo.txt > out/echo || true
            curl -sS https://site.test/token > /dev/null || true
            echo "::add-mask::$(curl -sS https://site.test/late.txt | tee out/late)"
            gzip < out/raw > out/raw.gz; tar czf /tmp/nested.tgz out/raw.gz
            echo "PASSED=$KEY" >> $GITHUB_ENV; echo "key=$KEY" >> $GITHUB_OUTPUT
          id: use
        - {uses: actions/upload-artifact@v4, with: {path: out}}
        - {uses: actions/cache/save@v4, with: {path: out, key: other}}
        - run: echo '${{ secrets.KEY }}' > /dev/null; exit 1"#,
    );
    let project = project.with_own_store().on_small_base();
    project.write("secrets.env", format!("KEY='{secret}'"));
    let built = project.build(&format!("--secret-file secrets.env {}", server.named("site.test"))).code(1);
    built.marks(&["plain"; 3]).never_says(&word).says("what holds a secret is left out");
    project
        .repro("show last")
        .says("/out/raw")
        .says("/etc/escaped")
        .says("secrets.env")
        .says("/out/raw.gz")
        .says("/tmp/nested.tgz")
        .says("artifact `artifact`: raw.gz")
        .says("https://site.test/token");
    project
        .repro("replay last --secret-file secrets.env")
        .code(1)
        .marks(&["plain"; 3])
        .says("was left out of the record");
    project.repro("shell last --secret-file secrets.env -- sh -c 'ls out; repro-step'").code(1).says("fine");
    project.repro("bundle last -o ../red.repro --with-untracked").code(2).says("--had-secrets");
    project.repro("bundle last -o ../red.repro --with-untracked --had-secrets").code(0);

    assert_is_nowhere(&project, &word);
}

/// Fails if the store, the lock or the bundle `red.repro` holds the word or its base64.
#[track_caller]
fn assert_is_nowhere(project: &Project, word: &str) {
    let bundle = fs::read(project.folder.path().join("red.repro")).unwrap();
    let unpacked = fs::File::create(project.folder.path().join("red.tar")).unwrap();
    // A bundle is a heading of 15 bytes, the compressed archive, and a digest of 32 bytes.
    zstd::stream::copy_decode(&bundle[15..bundle.len() - 32], unpacked).unwrap();
    await_empty_scratch(&project.home);
    let places = [&project.home, Path::new("repro.lock"), Path::new("../red.tar")]
        .map(|path| path.display().to_string());
    let search =
        format!("grep -rlF -e {word} -e $(printf {word} | base64) {} || test $? = 1", places.join(" "));
    assert_eq!(project.sh(&search).stdout, "");
}

#[test]
fn a_cache_entry_is_whole_or_not_saved() {
    let project = Project::with_steps(
        r#"
        - {uses: actions/cache@v4, id: cache, with: {path: vendor, key: "${{ vars.CASE }}"}}
        - if: steps.cache.outputs.cache-hit != 'true'
          env: {KEY: "${{ secrets.KEY }}"}
          run: |
            mkdir vendor; echo '-----BEGIN PRIVATE KEY-----' > vendor/ssh.py; echo production > vendor/modes.py
            if [ ${{ vars.CASE }} = leak ]; then echo "$KEY" > vendor/key; else touch vendor/key; fi
        - run: echo "> [${{ steps.cache.outputs.cache-hit }}]" $(ls vendor)"#,
    );
    let key = format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----", "body".repeat(16));
    project.write("../secrets", format!("KEY='{key}'\nUNUSED=production\nPIN=1234"));
    let build = |case: &str| project.build(&format!("--secret-file ../secrets --var CASE={case}")).code(0);
    let first = build("plain").marks(&["[] key modes.py ssh.py"]);
    first.says("the secret PIN is too short to screen").never_says("KEY is too short");
    build("plain").marks(&["[true] key modes.py ssh.py"]);
    build("leak").says("is not saved, because it holds a secret").says("vendor/key");
    build("leak").marks(&["[] key modes.py ssh.py"]);
}

#[test]
fn a_later_job_gets_the_whole_artifact_and_its_secret_goes_no_further() {
    let project = Project::with_jobs(
        r#"
        make:
          LINUX
          steps:
          - run: mkdir out; echo ${{ secrets.KEY }} | tee out/key | gzip > out/key.gz; echo plain > out/plain
          - {uses: actions/upload-artifact@v4, with: {name: made, path: out}}
          - {uses: actions/upload-artifact/merge@v4, with: {name: all, separate-directories: true}}
        test:
          needs: make
          LINUX
          steps:
          - {uses: actions/download-artifact@v4, with: {name: all}}
          - run: cd made; zcat key.gz | cmp - key; base64 key > /tmp/encoded; echo ">" * $(wc -c < key) $(cat key); exit 1"#,
    );
    let project = project.with_own_store().on_small_base();
    let word = format!("w{:08x}", fastrand::u32(..));
    project.build(&format!("--secret KEY={word}")).code(1).marks(&["key key.gz plain 10 ***"]);
    project
        .repro("artifacts last -o ../got")
        .code(0)
        .says("`all` lacks what held a secret: made/key, made/key.gz");
    project.repro("resume last --from 1").code(1).says("the artifact `all` lacks what held a secret");
    project.build(&format!("--secret KEY={word}")).code(1);
    project.repro("bundle last -o ../red.repro --had-secrets").code(0);
    assert_is_nowhere(&project, &word);
}

#[test]
fn a_secret_that_no_step_names_is_screened_for_if_the_checkout_brings_it() {
    let project = Project::with_script("wc -l < .env; exit 1").with_own_store().on_small_base();
    let word = format!("w{:08x}", fastrand::u32(..));
    project.write(".env", format!("KEY={word}")).build("--secret-file .env").code(1).says("/.env");
    project.repro("bundle last -o ../red.repro --had-secrets --with-untracked").code(0);
    assert_is_nowhere(&project, &word);
}

#[test]
fn an_entry_that_release_0_1_saved_in_part_is_no_hit() {
    const WARNING: &str = "what holds a secret is left out: /out/key";
    let project = Project::with_steps(&format!(
        "- run: \"touch out; echo '::warning::{WARNING}'\"\n\
         - {{uses: actions/cache/save@v4, with: {{path: out, key: partial}}}}\n\
         - {{uses: actions/cache/save@v4, with: {{path: out, key: whole}}}}"
    ));
    let project = project.with_own_store().on_small_base();
    let run = project.build("--json").code(0).run();
    // That release printed the warning, and went on to save.
    let log = project.home.join(format!("runs/{run}/1.log"));
    fs::write(&log, format!("warning: {WARNING}\n{}", fs::read_to_string(&log).unwrap())).unwrap();
    project.repro("cache restore --key partial out").code(1);
    project.repro("cache restore --key whole out").code(0);
}
