//! A registry that works as Docker Hub does: a service gives out tokens, and blobs lie on another server.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use tiny_http::{Header, Response};

use super::SHORT_PATIENCE;
use crate::support::flaky::{Fault, Flaky};
use crate::support::images::{Registry, has, layer, unpack};
use crate::support::server::Server;
use crate::support::{Project, Run};

struct Hub {
    project: Project,
    /// The front of the API and of the token service.
    api: Flaky,
    blobs: Flaky,
    /// The names of two files on the server of blobs.
    config: String,
    lowest_layer: String,
    _servers: [Server; 2],
}

impl Hub {
    fn start() -> Self {
        let project =
            Project::with_job("container: ci\nsteps: [run: 'echo \"> $(cat /which)\"']").with_own_store();
        let layout = project.image("image", &[&layer(&["which=pulled"])], json!({}));
        let index: Value = serde_json::from_slice(&fs::read(layout.0.join("index.json")).unwrap()).unwrap();
        let digest = index["manifests"][0]["digest"].as_str().unwrap().parse().unwrap();
        let manifest = fs::read(layout.blob(digest)).unwrap();
        let parts: Value = serde_json::from_slice(&manifest).unwrap();
        let name_of = |part: &Value| part["digest"].as_str().unwrap().replace(':', "/");
        let config = name_of(&parts["config"]);
        let lowest_layer = name_of(&parts["layers"][0]);
        let files = Server::files(layout.0.join("blobs"), Arc::default());
        let blobs = Flaky::before(&files.url);
        let elsewhere = blobs.url.clone();
        let api = Server::start(move |request| {
            let header = |name| request.headers().iter().find(|header| header.field.equiv(name));
            let header = |name| header(name).map(|header| header.value.to_string()).unwrap_or_default();
            let pointing = |status: u16, line: String| {
                Response::from_data([]).with_status_code(status).with_header(line.parse::<Header>().unwrap())
            };
            let response = match request.url().split_once("/blobs/sha256:") {
                _ if request.url().starts_with("/token") => Response::from_string(r#"{"token": "granted"}"#),
                _ if header("Authorization") != "Bearer granted" => pointing(
                    401,
                    format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"", header("Host")),
                ),
                Some((_, hex)) => pointing(307, format!("Location: {elsewhere}/sha256/{hex}")),
                None => Response::from_data(manifest.clone()),
            };
            request.respond(response).ok();
        });
        Self { project, api: Flaky::before(&api.url), blobs, config, lowest_layer, _servers: [files, api] }
    }

    fn build(&self) -> Command {
        let mut command = self.project.command("build --cell test");
        command.env("REPRO_DOCKER_HUB", self.api.address());
        command
    }
}

#[test]
fn a_pull_names_a_fault_that_lasts_and_gets_through_those_that_pass() {
    if !has("busybox") {
        return;
    }
    let hub = Hub::start();
    hub.api.spoil("/token", &[Fault::Unavailable; 20]);
    let failed = hub.build().env("REPRO_PATIENCE", "2s").finish().code(3);
    failed.says("status 503: its login service is not available").never_says("login is missing");
    hub.api.spoil("/token", &[]).spoil("/manifests/", &[Fault::Limit(21600)]);
    hub.build().finish().code(3).says("left alone for 21600 s: You have reached your rate limit");
    hub.blobs.spoil(&hub.lowest_layer, &[Fault::Lose]);
    hub.build().finish().code(3).says("status 404");

    hub.api.spoil("/token", &[Fault::Unavailable, Fault::Cut]).spoil("/manifests/", &[Fault::Limit(1)]);
    hub.api.spoil("/blobs/", &[Fault::Limit(0)]);
    hub.blobs.spoil(&hub.config, &[Fault::Cut]).spoil(&hub.lowest_layer, &[Fault::Cut, Fault::Redirect]);
    hub.build().finish().code(0).says("answered with status 429. Trying again in 1 s").marks(&["pulled"]);
    hub.api.assert_spent();
    hub.blobs.assert_spent();
}

#[test]
#[ignore = "waits for silent servers"]
fn a_pull_gets_through_a_login_and_a_blob_that_stall() {
    if !has("busybox") {
        return;
    }
    let hub = Hub::start();
    hub.api.spoil("/token", &[Fault::Stall]);
    hub.blobs.spoil(&hub.lowest_layer, &[Fault::Stall]);
    hub.build().envs([SHORT_PATIENCE]).finish().code(0).marks(&["pulled"]);
    hub.api.assert_spent();
    hub.blobs.assert_spent();
}

#[test]
fn a_push_names_a_long_wait_and_gets_through_faults_that_pass() {
    if !has("busybox docker-registry htpasswd skopeo") {
        return;
    }
    let registry = Registry::start();
    let front = Flaky::before(&format!("http://{}", registry.address));
    let project = Project::with_steps(
        r#"
        - uses: docker/login-action@v3
          with: {registry: registry.test, username: ci, password: "${{ secrets.PASSWORD }}"}
        - {uses: docker/build-push-action@v6, with: {tags: registry.test/app:1, push: true}}"#,
    )
    .boxed();
    project.write("Dockerfile", "FROM box\nRUN echo made > /a");
    let options =
        format!("--add-host registry.test={} --secret PASSWORD=open-sesame --allow-writes", front.address());
    front.spoil("/blobs/uploads/", &[Fault::Limit(7200)]);
    project.build(&options).code(1).says("left alone for 7200 s");
    front.spoil("digest=", &[Fault::Limit(1), Fault::Unavailable]).spoil("/manifests/", &[Fault::Limit(0)]);
    project.build(&options).code(0);
    front.assert_spent();
    registry.pull("app:1", &project.layout("pulled"));
    assert_eq!(fs::read_to_string(unpack(&project.layout("pulled")).join("a")).unwrap(), "made\n");
}
