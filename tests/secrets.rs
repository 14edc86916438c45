//! No secret stays anywhere after a run.

use std::fs;
use std::path::Path;

use tiny_http::{Header, Response};

use crate::support::Project;
use crate::support::server::Server;

#[test]
fn a_secret_is_nowhere_in_the_store_the_lock_the_logs_or_the_bundle() {
    // Every form of each holds this word, or its base64.
    let word = format!("w{:08x}", fastrand::u32(..));
    let (secret, late, granted) =
        (format!("{word} \"a/b\"+c"), format!("{word}-late"), format!("{word}-granted"));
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
        .says("https://site.test/token");
    project
        .repro("replay last --secret-file secrets.env")
        .code(1)
        .marks(&["plain"; 3])
        .says("was left out of the record");
    project.repro("shell last --secret-file secrets.env -- sh -c 'ls out; repro-step'").code(1).says("fine");
    project.repro("bundle last -o ../red.repro").code(0).says("no scan finds every one");

    let bundle = fs::read(project.folder.path().join("red.repro")).unwrap();
    let unpacked = fs::File::create(project.folder.path().join("red.tar")).unwrap();
    zstd::stream::copy_decode(&bundle[15..bundle.len() - 32], unpacked).unwrap();
    let places = [&project.home, Path::new("repro.lock"), Path::new("../red.tar")]
        .map(|path| path.display().to_string());
    let search =
        format!("grep -rlF -e {word} -e $(printf {word} | base64) {} || test $? = 1", places.join(" "));
    assert_eq!(project.sh(&search).stdout, "");
}
