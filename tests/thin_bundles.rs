//! Thin bundles: what they leave out, how that comes back, and what one from a stranger cannot do.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use repro_cache::{Entry, Node, Tree};
use repro_model::{Digest, Lock};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bundles::{Members, pack_as};
use crate::support::images::{BUSYBOX, has, layer};
use crate::support::packages::Site;
use crate::support::server::publisher;
use crate::support::small::is_full;
use crate::support::team::machine;
use crate::support::{Finished, Project, Run};

/// Returns bytes that do not compress, and that no other test has.
fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fs::File::open("/dev/urandom").unwrap().read_exact(&mut bytes).unwrap();
    bytes
}

fn put(site: &Site, path: &str, content: impl AsRef<[u8]>) {
    let path = site.root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Writes the thin bundle of the project's last run as `red.repro` in the folder of `reader`, and returns its size.
fn hand_over(mut bundle: Command, reader: &Project) -> u64 {
    let path = reader.root.join("red.repro");
    let written = bundle.arg("-o").arg(&path).finish().code(0).json();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    assert!(fs::read(&path).unwrap().starts_with(b"repro-bundle 2\n"));
    written["bytes"].as_u64().unwrap()
}

const BUNDLE: &str = "bundle last --thin --json";

/// Another machine, whose lock vouches for the project's base so that it need not be built again.
///
/// Its store has only that base, whose files and checkouts it borrows from the store that
/// tests share, where an imported run would become `last` for all the others.
fn machine_with_base_of(project: &Project) -> (Project, TempDir) {
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    repro_cache::Store::open(home.path()).unwrap();
    for folder in ["layers", "cache", "scratch", "locks"] {
        fs::remove_dir_all(home.path().join(folder)).unwrap();
        std::os::unix::fs::symlink(project.home.join(folder), home.path().join(folder)).unwrap();
    }
    let reader = Project { home: home.path().into(), ..Project::empty() };
    let mut layers = Lock::parse(&project.read("repro.lock")).unwrap().layers;
    layers.retain(|key, _| key.starts_with("base-"));
    let shared = repro_cache::Store::open(&project.home).unwrap();
    for tree in layers.values().filter_map(|layer| Some(layer.digest?.0)) {
        let files = shared.read_tree(tree).unwrap();
        for digest in HashSet::<Digest>::from_iter(files.objects().map(|(digest, _)| digest).chain([tree])) {
            let name = digest.hex();
            let [loose, own] = [&project.home, home.path()]
                .map(|root| root.join("objects").join(&name[..2]).join(&name[2..]));
            if fs::hard_link(loose, &own).is_err() {
                shared.open_object(digest).unwrap().copy_to(&own).unwrap();
            }
        }
    }
    reader.write("repro.lock", Lock { layers, ..Lock::default() }.render());
    (reader, home)
}

/// The members of a bundle, to be edited as its author could.
#[derive(Clone)]
struct Unpacked(Members);

impl Unpacked {
    fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let archive = zstd::decode_all(&bytes["repro-bundle 2\n".len()..bytes.len() - 32]).unwrap();
        let member = |member: std::io::Result<tar::Entry<&[u8]>>| {
            let mut member = member.unwrap();
            let mut content = Vec::new();
            member.read_to_end(&mut content).unwrap();
            (member.path().unwrap().display().to_string(), content)
        };
        Self(tar::Archive::new(archive.as_slice()).entries().unwrap().map(member).collect())
    }

    fn with(mut self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let (_, content) = self.0.iter_mut().find(|(known, _)| known == name).unwrap();
        let mut document = serde_json::from_slice(content).unwrap();
        edit(&mut document);
        *content = document.to_string().into();
        self
    }

    fn replay(&self, reader: &Project) -> Finished {
        reader.write("edited.repro", pack_as(2, &self.0)).repro("replay edited.repro")
    }
}

/// A Python index and an npm registry with one package each, and a Docker Hub with one image.
struct Registries {
    site: Site,
    wheel: Vec<u8>,
}

const WHEEL: &str = "simple/lib/lib-1-py3-none-any.whl";

impl Registries {
    fn start() -> Self {
        let site = Site::start();
        let mut wheel = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        wheel.start_file("lib.so", zip::write::SimpleFileOptions::default()).unwrap();
        std::io::Write::write_all(&mut wheel, &noise(300_000)).unwrap();
        let wheel = wheel.finish().unwrap().into_inner();
        put(&site, WHEEL, &wheel);
        let link = |version: u32, digest: Digest| {
            format!("<a href='lib-{version}-py3-none-any.whl#sha256={}'>lib</a>\n", digest.hex())
        };
        let others: String = (1000..6000).map(|version| link(version, Digest::of(noise(8)))).collect();
        put(&site, "simple/lib/index.html", link(1, Digest::of(&wheel)) + &others);
        put(&site, "npm/tool/-/tool-2.0.0.tgz", noise(300_000));
        Self { site, wheel }
    }

    /// Publishes the image `box:v1`.
    fn add_image(&self, project: &Project) {
        let layout = project.layout("box");
        let manifest =
            layout.image(&[&BUSYBOX, &layer(&["which=boxed"])], json!({}), repro_envs::image::ARCHITECTURE);
        for blob in layout.0.join("blobs/sha256").read_dir().unwrap().map(Result::unwrap) {
            let name = format!("sha256:{}", blob.file_name().display());
            let content = fs::read(blob.path()).unwrap();
            if manifest["digest"] == name {
                put(&self.site, "v2/library/box/manifests/v1", &content);
                put(&self.site, &format!("v2/library/box/manifests/{name}"), &content);
            }
            put(&self.site, &format!("v2/library/box/blobs/{name}"), content);
        }
    }

    /// Makes these the user's own.
    fn serve(&self, mut command: Command) -> Command {
        let url = &self.site.url;
        command
            .env("PIP_INDEX_URL", format!("{url}/simple"))
            .env("NPM_CONFIG_REGISTRY", format!("{url}/npm"));
        command.env("REPRO_DOCKER_HUB", url.trim_start_matches("http://"));
        command
    }

    fn run(&self, project: &Project, arguments: &str) -> Finished {
        self.serve(project.command(arguments)).finish()
    }
}

#[test]
fn packages_actions_and_images_come_back_from_the_readers_own_servers_or_are_named() {
    if !has("busybox") {
        return;
    }
    let steps = r#"
        - uses: actions/checkout@v4
        - uses: team/tools@main
        - {uses: actions/cache@v4, with: {path: ~/venv, key: venv}}
        - run: |
            curl -fsS https://python-1.repro.internal/simple/lib/ > page
            curl -fsSO https://python-1.repro.internal/simple/lib/lib-1-py3-none-any.whl
            curl -fsSO https://npm-1.repro.internal/tool/-/tool-2.0.0.tgz
            curl -fsSO https://site.test/private.bin
            test -d ~/venv || { mkdir ~/venv; cp *.whl ~/venv; unzip -qd ~/venv *.whl; }
            head -c 300000 /dev/urandom > made
        - {uses: "docker://box:v1", with: {args: "cp /which ."}}
        - name: Test
          run: echo "> $(cat acted which) $(cat *.tgz private.bin ~/venv/lib.so made | wc -c)"; test ! -e red"#;
    let mut project = Project::with_steps(steps).on_small_base().with_own_store();
    let (tools, _actions) = publisher(&mut project);
    tools.write("action.yml", "runs: {using: composite, steps: [{shell: bash, run: printf acted- > acted}]}");
    tools.write("weight", noise(300_000)).commit("one");
    let ours = Registries::start();
    ours.add_image(&project);
    put(&ours.site, "private.bin", noise(100_000));
    let build = format!("build --cell test {}", ours.site.option());
    let expected = ["acted-boxed 1000000"];
    ours.run(&project, &build).code(0).marks(&expected);
    project.write("red", "").commit("red");
    ours.run(&project, &build).code(1);

    let mut reader = machine();
    reader.actions_server.clone_from(&project.actions_server);
    hand_over(ours.serve(project.command(BUNDLE)), &reader);
    let parts = ours.run(&project, &format!("{BUNDLE} -o ../again.repro")).code(0).json()["parts"].take();
    let is_large = |part: &&Value| part["bytes"].as_u64() > Some(50_000) && part["name"] != "the image layer";
    let large: Vec<&Value> =
        parts.as_array().unwrap().iter().filter(is_large).map(|part| &part["name"]).collect();
    assert!(
        large.iter().all(|name| *name == "the responses of site.test" || name.to_string().contains("layer")),
        "{parts:#}"
    );
    assert!(large.contains(&&json!("the responses of site.test")));

    // Reading needs no download, and leaves the store sound.
    ours.site.served("");
    ours.run(&reader, "show red.repro").code(0).says("Test");
    ours.run(&reader, "logs red.repro").code(0).says(expected[0]);
    ours.run(&reader, "diff red.repro red.repro").code(0).says("do not differ");
    ours.run(&project, &format!("lock --from {}/red.repro", reader.root.display())).code(0);
    ours.run(&reader, "shell red.repro --offline -- true").code(3).says("lib 1: the network is off");
    reader.repro("store verify").code(0);
    assert_eq!(ours.site.served(""), [""; 0]);

    put(&ours.site, WHEEL, "other");
    let tarball = ours.site.root.join("npm/tool/-/tool-2.0.0.tgz");
    fs::rename(&tarball, tarball.with_extension("away")).unwrap();
    let refused = ours.run(&reader, "replay red.repro").code(3).says("\n  lib 1: it has changed");
    refused.says("\n  tool 2.0.0: the server answered with status 404").never_says("box:v1");
    machine()
        .repro(&format!("replay {}/red.repro", reader.root.display()))
        .code(3)
        .says("\n  box:v1: ")
        .says("\n  team/tools@main: ");
    put(&ours.site, WHEEL, &ours.wheel);
    fs::rename(tarball.with_extension("away"), tarball).unwrap();

    let as_another = |arguments: &str| ours.serve(reader.unprivileged(arguments)).finish();
    as_another("shell red.repro -- repro-step").code(1).says("replayed to make them").marks(&expected);
    drop(ours);
    let offline = |arguments: &str| reader.unprivileged(arguments).finish();
    offline("replay red.repro").code(1).says("The outcome matched").marks(&expected);
    offline("resume red.repro").code(1).never_says("replayed to make them").marks(&expected);
    offline("bundle red.repro -o ../full.repro").code(0);
    offline("store verify").code(0);
    let full = reader.folder.path().join("full.repro");
    assert!(fs::read(&full).unwrap().starts_with(b"repro-bundle 1\n"));
    let third = machine();
    third.repro(&format!("shell {full:?} -- repro-step")).code(1).never_says("replayed").marks(&expected);
    third.repro(&format!("replay {full:?}")).code(1).says("The outcome matched");
}

#[test]
fn a_strangers_bundle_reaches_neither_the_hosts_addresses_nor_the_stores_content() {
    let project = Project::with_script("exit 1").on_small_base().with_own_store();
    let secret = noise(100);
    project.write("secret", &secret).commit("secret");
    project.build("").code(1);
    hand_over(project.command(BUNDLE), &project);
    let private = Unpacked::read(&project.root.join("red.repro"));
    let mut private_tree = Value::Null;
    private.with("inputs.json", |inputs| private_tree = inputs["sources"][0].clone());

    let author = Project::with_steps("- run: exit 1").on_small_base().with_own_store();
    author.build("").code(1);
    hand_over(author.command(BUNDLE), &author);
    let honest = Unpacked::read(&author.root.join("red.repro"));
    honest.replay(&project).code(1).says("The outcome matched");

    let digest = Digest::of(&secret);
    let invalid = |edited: Unpacked| drop(edited.replay(&project).code(2).says("is not valid: it lacks"));
    invalid(
        honest.clone().with("inputs.json", |inputs| inputs["environment"]["lists"] = json!([private_tree])),
    );
    let exchange = repro_model::Exchange { body: Some((digest, 100)), ..Default::default() };
    invalid(honest.clone().with("inputs.json", |inputs| inputs["exchanges"] = json!([exchange])));
    let listing =
        Tree::new(vec![Entry::new("file", Node::File { mode: 0o644, size: 100, digest, crc: None })])
            .unwrap()
            .encode();
    let mut listed = honest.clone();
    listed.0.push((format!("listings/{}", Digest::of(&listing).hex()), listing));
    invalid(listed.clone());
    let sourced =
        honest.clone().with("inputs.json", |inputs| inputs["sources"] = json!([private_tree, "work"]));
    sourced.replay(&project).code(2).says("its record and its inputs disagree");
    let posing = honest.clone().with("inputs.json", |inputs| {
        let layer = &mut inputs["environment"]["layers"][0];
        layer["id"] = private_tree.clone();
        layer["parameters"] =
            json!({"kind": "conda", "prefix": "/../out", "leaves_prefix": false, "is_hosted_python": false});
    });
    invalid(posing);

    // The store has the file, and so does a server on the host's loopback.
    let site = Site::start();
    put(&site, "secret", &secret);
    let asking = |size: u64, location: Value| {
        let file = json!({"name": "bait", "digest": digest, "size": size, "location": location});
        listed.clone().with("thin.json", |thin| thin["files"] = json!([file]))
    };
    let url = format!("{}/secret", site.url);
    for location in [
        json!({"kind": "address", "url": url}),
        json!({"kind": "address", "url": url.replace("127.0.0.1", "localhost")}),
        json!({"kind": "apt", "archive": site.url, "path": "secret"}),
    ] {
        asking(100, location).replay(&project).code(3).says("\n  bait: ");
    }
    assert_eq!(site.served(""), [""; 0]);
    asking(1 << 40, json!({"kind": "address", "url": url}))
        .replay(&project)
        .code(2)
        .says("too much to fetch");
    project.repro("bundle edited.repro -o ../leak.repro").code(2);
    project.repro("store verify").code(0);
}

#[test]
fn a_failure_that_does_not_repeat_has_no_files_and_one_with_a_secret_keeps_them() {
    let project = Project::with_script("touch left; test -z \"$KEY\"").on_small_base().with_own_store();
    project.write(
        crate::support::WORKFLOW,
        project.read(crate::support::WORKFLOW)
            + "      env: {KEY: '${{ secrets.KEY }}${{ secrets.GITHUB_TOKEN }}'}\n",
    );
    project.commit("secret");
    let reader = machine();
    project.build("--secret GITHUB_TOKEN=only-in-ci").code(1);
    hand_over(project.command(BUNDLE), &reader);
    reader.repro("shell red.repro -- ls left").code(3).says("the replay did not fail as run");

    project.build("--secret KEY=only-in-ci").code(1);
    hand_over(project.command(&format!("{BUNDLE} --had-secrets")), &reader);
    reader.repro("shell red.repro -- ls left").code(0).never_says("replayed");
}

/// In its full form, the reader is an ordinary user with an empty store, who builds the base and Python again.
#[test]
fn a_python_projects_red_cell_is_under_two_megabytes_and_replays() {
    let steps = r#"
        - uses: actions/checkout@v4
        - {uses: actions/setup-python@v5, with: {python-version: "3.12", cache: pip}}
        - run: sudo apt-get update && sudo apt-get install -y hello
        - run: pip install -r requirements.txt
        - run: apt-cache show cowsay > /dev/null && hello && pytest"#;
    let project = Project::with_steps(steps).on("ubuntu-24.04");
    let test =
        |sum: u32| format!("import numpy\n\ndef test_sum():\n    assert numpy.arange(4).sum() == {sum}\n");
    project.write("requirements.txt", "numpy\npytest\n").write("test_sum.py", test(6)).commit("green");
    project.build("").code(0);
    project.write("test_sum.py", test(7)).commit("red");
    project.build("").code(1).says("Cached: its stored result is taken").says("Cache hit");

    let (reader, _home) = machine_with_base_of(&project);
    let bytes = hand_over(project.command(BUNDLE), &reader);
    assert!(bytes < 2_000_000, "{bytes}");
    let run = |arguments| {
        if is_full() { reader.unprivileged(arguments) } else { reader.command(arguments) }.finish()
    };
    run("replay red.repro")
        .code(1)
        .says("Hello, world!")
        .says("1 failed")
        .says("The outcome matched")
        .never_says("other files");
    run("shell red.repro -- python -c 'import numpy'").code(0).never_says("replayed");
}

/// The full form adds a layer of pip's.
#[test]
fn layers_are_built_again_and_one_that_differs_is_named() {
    let project =
        Project::with_script("hello && test -f $CONDA_PREFIX/include/zlib.h && exit 7").on("ubuntu-24.04");
    let pip = if is_full() { "python = '3.12'\npip = ['six']" } else { "" };
    project.declare(&format!("apt = ['hello']\nconda = ['zlib']\n{pip}")).commit("declared");
    let built = project.build("--json").code(1);
    let (reader, _home) = machine_with_base_of(&project);
    assert!(hand_over(project.command(BUNDLE), &reader) < 500_000);
    let replayed = reader.repro("replay red.repro --json").code(1).says("Installing apt packages");
    assert_eq!(replayed.says("The outcome matched").never_says("other files").rootfs(), built.rootfs());

    let edited = Unpacked::read(&reader.root.join("red.repro")).with("inputs.json", |inputs| {
        let mut layers = inputs["environment"]["layers"].as_array_mut().unwrap().iter_mut();
        layers.find(|layer| layer["role"] == "conda").unwrap()["parameters"]["finish"] =
            json!("touch $1/planted");
    });
    let warning = "have other files than it had: conda";
    let is_planted = "-- test -e /opt/conda/envs/repro/planted";
    edited.replay(&reader).code(1).says(warning);
    reader.repro(&format!("shell edited.repro {is_planted}")).code(0).says(warning);
    // The user's own builds get nothing of it.
    let mut own = project.command(&format!("shell --cell test --offline {is_planted}"));
    own.env("REPRO_HOME", &reader.home).finish().code(1);
}
