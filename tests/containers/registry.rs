//! Pulls and pushes, against a real registry.

use std::fs;
use std::io::Write;

use repro_envs::image::ARCHITECTURE;
use repro_model::Digest;
use serde_json::json;
use tiny_http::{Header, Response};

use crate::support::images::{BUSYBOX, LOGIN, Registry, has, layer, skopeo, unpack};
use crate::support::server::Server;
use crate::support::{Project, Run};

const TOOLS: &str = "busybox docker-registry htpasswd skopeo umoci";

fn reading(image: &str) -> Project {
    Project::with_job(&format!("container: {image}\nsteps: [run: 'echo \"> $(cat /which)\"']"))
        .with_own_store()
}

#[test]
fn a_tag_is_pinned_and_moves_only_by_an_update() {
    if !has(TOOLS) {
        return;
    }
    let registry = Registry::start();
    let name = format!("{}/team/ci:v1", registry.address);
    let project = reading(&name);
    let publish = |content: &str| {
        let layout = project.layout(content);
        let of = |architecture, content| {
            layout.image(&[&BUSYBOX, &layer(&[&format!("which={content}")])], json!({}), architecture)
        };
        let index = layout.index(&[of("s390x", "foreign"), of(ARCHITECTURE, content)]);
        registry.push(&layout.holding(index.clone()), "team/ci:v1");
        index["digest"].as_str().unwrap().to_owned()
    };
    let first = publish("first");
    project.build("").code(3).says("the registry refuses access").says("[images]");
    registry.log_in(&project);
    project.build("--locked").code(3).says("has no pins for the image");
    project.build("").code(0).marks(&["first"]);
    let lock = project.read("repro.lock");
    assert!(lock.contains(&first), "{lock}");

    publish("second");
    project.build("--locked --offline").code(0).marks(&["first"]);
    fs::rename(&project.home, project.folder.path().join("old")).unwrap();
    project.build("--locked").code(0).marks(&["first"]);
    assert_eq!(project.read("repro.lock"), lock);
    project.repro(&format!("lock --update {name}")).code(0);
    project.build("--locked").code(0).marks(&["second"]);

    let absent = reading(&format!("{}/team/ci:v2", registry.address));
    registry.log_in(&absent);
    absent.build("").code(3).says("manifest unknown");
}

#[test]
fn a_jobs_credentials_get_a_token_and_stay_out_of_the_record() {
    if !has(TOOLS) {
        return;
    }
    let registry = Registry::start();
    let real = registry.address.clone();
    let client = reqwest::blocking::Client::new();
    let front = Server::start(move |request| {
        let header = |name| {
            request
                .headers()
                .iter()
                .find(|it| it.field.equiv(name))
                .map_or(String::new(), |it| it.value.to_string())
        };
        let challenge =
            format!("WWW-Authenticate: Bearer realm=\"http://{}/token\",service=\"test\"", header("Host"));
        let response = match (request.url(), header("Authorization").as_str()) {
            (url, "Basic Y2k6b3Blbi1zZXNhbWU=")
                if url.starts_with("/token") && url.contains("library%2Fci%3Apull") =>
            {
                Response::from_string(r#"{"token": "granted"}"#)
            }
            (url, "Bearer granted") => {
                let answer = client
                    .get(format!("http://{real}{url}"))
                    .basic_auth("ci", Some("open-sesame"))
                    .header("Accept", header("Accept"))
                    .send()
                    .unwrap();
                let status = answer.status().as_u16();
                Response::from_data(answer.bytes().unwrap()).with_status_code(status)
            }
            _ => Response::from_string("")
                .with_status_code(401)
                .with_header(challenge.parse::<Header>().unwrap()),
        };
        request.respond(response).ok();
    });
    let project = reading("{image: ci, credentials: {username: ci, password: '${{ secrets.PASSWORD }}'}}");
    registry.push(&project.image("image", &[&layer(&["which=private"])], json!({})), "library/ci:latest");
    let build = |password: &str| {
        let mut command = project.command(&format!("build --cell test --secret PASSWORD={password}"));
        command.env("REPRO_DOCKER_HUB", front.url.trim_start_matches("http://")).finish()
    };
    build("wrong-one").code(3).says("refuses access");
    build("open-sesame").code(0).marks(&["private"]);
    project.sh("$REPRO bundle last -o ../run.bundle --had-secrets --with-untracked; ! grep -rq open-sesame $REPRO_HOME");
    drop((front, registry));
    Project::empty()
        .with_own_store()
        .repro(&format!("replay {}/run.bundle", project.folder.path().display()))
        .code(0)
        .marks(&["private"]);
}

#[test]
fn a_push_needs_the_grant_and_skopeo_and_umoci_read_it() {
    if !has(TOOLS) {
        return;
    }
    let registry = Registry::start();
    let project = Project::with_steps(
        r#"
        - uses: docker/login-action@v3
          with: {registry: registry.test, username: ci, password: "${{ secrets.PASSWORD }}"}
        - {id: image, uses: docker/build-push-action@v6, with: {tags: registry.test/team/app:1, push: true}}
        - run: |
            echo "> ${{ steps.image.outputs.digest }}"
            docker tag registry.test/team/app:1 registry.test/team/other && docker push registry.test/team/other"#,
    )
    .boxed();
    project.write("Dockerfile", "FROM box\nRUN echo made > /a && ln /a /b && rm /bin/vi && rm -r /etc && mkdir /etc\nCMD [\"cat\", \"/a\"]");
    let options = format!("--add-host registry.test={} --secret PASSWORD=open-sesame", registry.address);
    project.build(&options).code(1).says("is not pushed: that needs --allow-writes");
    project
        .build(&format!("--add-host registry.test={} --allow-writes", registry.address))
        .code(1)
        .says("refuses access");
    let pushed = project.build(&format!("{options} --allow-writes")).code(0);

    let manifest = skopeo(&format!(
        "inspect --raw --tls-verify=false --creds {LOGIN} docker://{}/team/app:1",
        registry.address
    ));
    let digest = Digest::of(manifest.stdout).to_string();
    pushed.marks(&[&digest]);
    registry.pull("team/other:latest", &project.layout("pulled"));
    let root = unpack(&project.layout("pulled"));
    assert_eq!(fs::read_to_string(root.join("b")).unwrap(), "made\n");
    assert_eq!(
        ["bin/sh", "bin/vi", "etc", "etc/passwd"].map(|path| root.join(path).exists()),
        [true, false, true, false]
    );
    drop(registry);
    project.repro("replay last").code(0).marks(&[&digest]).says("The recorded run pushed");
}

#[test]
fn a_damaged_blob_is_refused_and_leaves_nothing_behind() {
    if !has(TOOLS) {
        return;
    }
    let registry = Registry::start();
    let project = reading(&format!("{}/ci", registry.address));
    let top = layer(&["which=sound"]);
    registry.push(&project.image("image", &[&top], json!({})), "ci:latest");
    registry.log_in(&project);
    let packed = zstd::encode_all(top.as_slice(), 1).unwrap();
    let hex = Digest::of(&packed).hex();
    let stored =
        registry.storage.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]));
    let mut other = zstd::encode_all(layer(&["which=rogue"]).as_slice(), 1).unwrap();
    other.resize(packed.len(), 0);
    fs::write(&stored, other).unwrap();
    project.build("").code(3).says("has the wrong digest");
    project.repro("store verify").code(0);
    fs::write(&stored, packed).unwrap();
    project.build("").code(0).marks(&["sound"]);
}

/// Pulls an image of four layers, each with files of 32 MB that do not compress, under a memory limit.
fn pull_within_300_megabytes(files_per_layer: u64) {
    if !has(TOOLS) {
        return;
    }
    let registry = Registry::start();
    let job =
        format!("container: {}/large\nsteps: [run: 'echo \"> $(ls /data | wc -l)\"']", registry.address);
    let project = Project::with_job(&job).with_own_store();
    let layout = project.layout("image");
    let mut random = fastrand::Rng::with_seed(8);
    let mut content = vec![0; 32 << 20];
    let mut layers = vec![layout.put("layer.v1.tar", &BUSYBOX)];
    for number in 0..4 {
        let path = layout.0.join("next");
        let mut tar = tar::Builder::new(zstd::Encoder::new(fs::File::create(&path).unwrap(), 1).unwrap());
        for file in 0..files_per_layer {
            random.fill(&mut content);
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, format!("data/{number}-{file}"), content.as_slice()).unwrap();
        }
        tar.into_inner().unwrap().finish().unwrap().flush().unwrap();
        let (digest, size) = Digest::of_reader(fs::File::open(&path).unwrap()).unwrap();
        fs::rename(path, layout.blob(digest)).unwrap();
        layers.push(json!({"mediaType": "application/vnd.oci.image.layer.v1.tar+zstd", "digest": digest, "size": size}));
    }
    let manifest = layout.manifest(
        &json!({"os": "linux", "architecture": ARCHITECTURE, "rootfs": {"type": "layers", "diff_ids": []}}),
        layers,
    );
    registry.push(&layout.holding(manifest), "large:latest");
    registry.log_in(&project);
    project
        .command_within(300, "build --cell test")
        .finish()
        .code(0)
        .marks(&[&(4 * files_per_layer).to_string()]);
}

#[test]
fn an_image_that_is_larger_than_the_memory_is_pulled() {
    pull_within_300_megabytes(3);
}

#[test]
#[ignore = "writes 16 GB"]
fn an_image_of_five_gigabytes_is_pulled_in_300_megabytes() {
    pull_within_300_megabytes(40);
}
