//! The user's own indexes, and the day of `--as-of`.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tiny_http::{Header, Request, Response};

use crate::support::packages::Site;
use crate::support::server::Server;
use crate::support::{Project, Run};

const PASSWORD: &str = "hunter2hunter2";
/// The login `me:PASSWORD`, in base64.
const BASIC: &str = "bWU6aHVudGVyMmh1bnRlcjI=";
const TOKEN: &str = "t0ken-in-the-path";

/// Returns a package name that no public index has.
fn private_name() -> String {
    format!("reprotest{:032x}", fastrand::u128(..))
}

fn header(request: &Request, name: &'static str) -> String {
    let found = request.headers().iter().find(|header| header.field.equiv(name));
    found.map(|header| header.value.to_string()).unwrap_or_default()
}

/// A private index. It serves a site below [`TOKEN`] to clients that log in, and redirects each package download to a
/// second server.
struct Private {
    gate: Server,
    _files: Server,
    /// The `Authorization` header of each request to the second server.
    passed_on: Arc<Mutex<Vec<String>>>,
}

impl Private {
    fn over(site: &Site) -> Self {
        let passed_on = Arc::<Mutex<Vec<String>>>::default();
        let seen = passed_on.clone();
        let root = site.root.clone();
        let files = Server::start(move |request| {
            seen.lock().unwrap().push(header(&request, "Authorization"));
            let content = fs::read(root.join(&request.url()[1..])).unwrap();
            request.respond(Response::from_data(content)).ok();
        });
        let elsewhere = files.url.clone();
        let root = site.root.clone();
        let gate = Server::start(move |request| {
            let logins = [format!("Basic {BASIC}"), format!("Bearer {PASSWORD}")];
            let path = request.url().strip_prefix(&format!("/{TOKEN}/")).unwrap_or_default();
            let file =
                root.join(path.replace("%2f", "/") + if path.ends_with('/') { "index.html" } else { "" });
            let echo =
                Response::from_string(format!("{} {}", request.url(), header(&request, "Authorization")));
            let response = match fs::read(file) {
                _ if !logins.contains(&header(&request, "Authorization")) => echo.with_status_code(401),
                Err(_) => echo.with_status_code(404),
                Ok(_) if [".whl", ".tgz", ".bz2"].iter().any(|end| path.ends_with(end)) => echo
                    .with_status_code(302)
                    .with_header(Header::from_bytes("Location", format!("{elsewhere}/{path}")).unwrap()),
                Ok(content) => Response::from_data(content),
            };
            request.respond(response).ok();
        });
        Self { gate, _files: files, passed_on }
    }

    fn url(&self, login: &str, path: &str) -> String {
        format!("{}/{TOKEN}/{path}", self.gate.url.replace("://", &format!("://{login}")))
    }

    /// Runs the command. Fails if its output, the lock or the run's record holds the index's address or a login.
    fn stays_private(&self, project: &Project, command: &mut Command) -> crate::support::Finished {
        let finished = command.finish();
        let run = project.repro("show last --json").code(0).run();
        let folder = fs::read_dir(project.home.join("runs").join(run)).unwrap();
        let mut texts: Vec<Vec<u8>> = folder.filter_map(|file| fs::read(file.unwrap().path()).ok()).collect();
        let store = repro_cache::Store::open(&project.home).unwrap();
        let inputs =
            texts.iter().find_map(|text| serde_json::from_slice::<repro_model::RunInputs>(text).ok());
        let bodies = inputs.unwrap().exchanges.into_iter().filter_map(|exchange| exchange.body);
        texts.extend(bodies.map(|(digest, _)| store.read_object(digest).unwrap()));
        texts.push(project.read("repro.lock").into());
        let secrets = [PASSWORD, BASIC, TOKEN, self.gate.url.trim_start_matches("http://")];
        for text in texts.iter().map(|text| String::from_utf8_lossy(text)) {
            assert!(!secrets.iter().any(|secret| text.contains(secret)), "{text}");
        }
        let passed_on = self.passed_on.lock().unwrap();
        assert!(
            !passed_on.is_empty() && passed_on.iter().all(String::is_empty),
            "{passed_on:?}\n{}",
            finished.stdout
        );
        secrets.into_iter().fold(finished, |finished, secret| finished.never_says(secret))
    }
}

#[test]
fn pip_and_uv_take_the_users_indexes_and_never_see_their_logins() {
    let site = Site::start();
    let main = private_name();
    let extra = private_name();
    let layered = private_name();
    site.add_wheel(&extra, "2.0", "");
    fs::create_dir(site.root.join("extra")).unwrap();
    fs::rename(site.root.join("simple"), site.root.join("extra/simple")).unwrap();
    site.add_wheel(&main, "1.0", &format!("Requires-Dist: {extra}"));
    site.add_wheel(&layered, "3.0", "");
    let private = Private::over(&site);
    let project = Project::with_script(&format!(
        r#"
        env; pip config list
        pip install --only-binary :all: --target by-pip {main}
        uv pip install --only-binary :all: --python python --target by-uv {main}
        for folder in by-pip by-uv; do
          PYTHONPATH=$folder python -c 'import {main} as a, {extra} as b, {layered} as c; print(">", a.VERSION, b.VERSION, c.VERSION)'
        done"#
    ));
    project.declare(&format!("python = '3.12'\nconda = ['uv']\npip = ['--only-binary :all:', '{layered}']"));
    let login = format!("me:{PASSWORD}@");
    project.write(
        "../pip.conf",
        format!("[global]\r\nextra-index-url = {}\r\n", private.url("", "extra/simple")),
    );
    project.write("../netrc", format!("machine 127.0.0.1 login me password {PASSWORD}"));
    let build = |options: &str| {
        let mut command = project.command(&format!("build --cell test {options}"));
        command.env("PIP_INDEX_URL", private.url(&login, "simple"));
        command
            .env("PIP_CONFIG_FILE", project.root.join("../pip.conf"))
            .env("NETRC", project.root.join("../netrc"));
        command
    };
    private.stays_private(&project, &mut build("")).code(0).marks(&["1.0 2.0 3.0"; 2]);
    assert!(project.read("repro.lock").contains(&extra) && !project.read("repro.lock").contains(".internal"));
    project.repro("replay last").code(0).says("The outcome matched");
    site.add_wheel(&main, "1.1", "");
    private.stays_private(&project, &mut build("--locked")).code(0).marks(&["1.0 2.0 3.0"; 2]);
}

#[test]
fn conda_and_npm_take_the_users_mirrors_and_never_see_their_logins() {
    let site = Site::start();
    let name = private_name();
    site.add_conda(&name, &["app 1 2019"]);
    site.make(&format!(
        r#"mkdir package; echo '{{"name": "@{name}/lib", "version": "1.2.3"}}' > package/package.json
        tar czf odd-place.tgz package"#
    ));
    let private = Private::over(&site);
    let sum = Command::new("sha1sum").arg(site.root.join("odd-place.tgz")).finish().code(0).stdout;
    let dist = json!({"tarball": private.url("", "odd-place.tgz"), "shasum": sum[..40]});
    let release = json!({"name": format!("@{name}/lib"), "version": "1.2.3", "dist": dist});
    let document =
        json!({"name": release["name"], "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": release}});
    fs::create_dir_all(site.root.join(format!("npm/@{name}"))).unwrap();
    site.write(&format!("npm/@{name}/lib"), &document.to_string());
    let project = Project::with_script(&format!(
        r#"
        conda create -qy -p ./env --override-channels -c {name} app; echo "> $(env/bin/app)"
        npm config list; mkdir by-npm by-yarn
        (cd by-npm; npm install --ignore-scripts @{name}/lib); (cd by-yarn; yarn add --ignore-scripts @{name}/lib)
        echo ">" $(jq -r .version by-*/node_modules/@{name}/lib/package.json)
        echo "> $(curl -s -X PUT -o /dev/null -w '%{{http_code}}' $(npm config get @{name}:registry)lib)""#
    )).on("ubuntu-24.04");
    let registry = private.url("", "npm/");
    let npmrc = format!(
        "@{name}:registry={registry}\n{}:_authToken=${{WORD}}\n",
        registry.trim_start_matches("http:")
    );
    let condarc = format!("custom_channels: {{{name}: '{}'}}", private.url("me:${WORD}@", ""));
    project.write("../npmrc", npmrc).write("../condarc", condarc);
    let mut build = project.command("build --cell test --allow-writes");
    build
        .env("NPM_CONFIG_USERCONFIG", project.root.join("../npmrc"))
        .env("CONDARC", project.root.join("../condarc"));
    private.stays_private(&project, build.env("WORD", PASSWORD)).code(0).marks(&[
        "app 1",
        "1.2.3 1.2.3",
        "403",
    ]);
    project.repro("replay last").code(0).says("The outcome matched");
}

#[test]
fn as_of_asks_in_its_own_name_and_fails_where_the_day_cannot_be_kept() {
    let site = Site::start();
    site.add_wheel("lib", "1.0", "");
    site.add_wheel("lib", "2.0", "");
    site.add_conda("own", &["app 1 2019"]);
    let index = site.root.join("own/noarch/repodata.json");
    fs::write(&index, fs::read_to_string(&index).unwrap().replace("timestamp", "other")).unwrap();
    site.write("npm-lib", &json!({"name": "npm-lib", "versions": {"1.0.0": {}}}).to_string());
    // Like some mirrors, this server gives no upload times to a client whose user agent is pip's.
    let choosy = Server::start(|request| {
        let file = |(version, year)| {
            let name = format!("lib-{version}-py3-none-any.whl");
            let time = (!header(&request, "User-Agent").starts_with("pip/"))
                .then(|| format!("{year}-01-01T00:00:00Z"));
            json!({"url": format!("https://site.test/simple/lib/{name}"), "filename": name, "hashes": {}, "upload-time": time})
        };
        let page = json!({"meta": {"api-version": "1.1"}, "name": "lib", "files": ([("1.0", 2024), ("2.0", 2026)].map(file))});
        let kind = Header::from_bytes("Content-Type", "application/vnd.pypi.simple.v1+json").unwrap();
        request.respond(Response::from_string(page.to_string()).with_header(kind)).ok();
    });
    let project = Project::empty();
    let options = format!("--as-of 2025-03-01 {} {}", site.option(), choosy.named("choosy.test"));
    let build = |script: &str| project.set_script(script).build(&options);
    build("pip install -i https://choosy.test/simple lib; python -c 'import lib; print(\">\", lib.VERSION)'")
        .code(0)
        .marks(&["1.0"]);
    for script in [
        "pip install -i https://site.test/simple lib || true",
        "curl -s https://site.test/own/noarch/repodata.json || true",
        "curl -s -H 'Accept: application/vnd.npm.install-v1+json' https://site.test/npm-lib || true",
    ] {
        build(script).code(3).says("the day of --as-of cannot be kept: https://site.test/");
    }
    project.build("--as-of 2025-03-01 --network host").code(3).says("cannot be kept");
    project.declare(&format!("channels = ['{}/own']\nconda = ['app']", site.url));
    build("true").code(3).says("cannot be kept: the conda channel");
    project.declare(&format!("python = '3.6'\npip = ['--index-url {}/simple', 'lib']", site.url));
    build("true").code(3).says("cannot be kept: the pip of Python 3.6");
}
