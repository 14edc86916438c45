//! Bundles: on another machine, and from a stranger.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use repro_model::{Digest, Exchange, RunInputs};
use serde_json::{Value, json};

use crate::support::server::{Server, publisher};
use crate::support::small::is_full;
use crate::support::team::{Team, machine};
use crate::support::{Project, Run};

#[test]
fn another_user_replays_a_bundle_with_no_repository_network_or_store() {
    let library = Project::with_script("true");
    let server = Server::git(library.folder.path().into(), None);
    let installs = r#"
        - {uses: actions/setup-python@v5, with: {python-version: "3.12"}}
        - run: sudo apt-get update && sudo apt-get install -y hello
        - run: pip install six && npm install ms
        - run: conda create -qy -p ./env -c conda-forge --override-channels zlib
        - run: python -c 'import six'; node -e 'require("ms")'; test -f env/include/zlib.h; hello"#;
    let rest = r#"
        - uses: team/tools@main
        - run: git clone https://git.test/app library && curl -fsS 'https://git.test/app/info/refs?service=git-upload-pack' > refs
        - name: Test
          run: echo "> $(cat acted) $(git -C library log --format=%s) $(grep -ac refs/heads/main refs)"; exit 7"#;
    let mut project = Project::with_steps(&[if is_full() { installs } else { "" }, rest].concat())
        .on("ubuntu-24.04")
        .on_small_base();
    let (tools, actions) = publisher(&mut project);
    let action = match is_full() {
        true => "runs: {using: node20, main: main.js}",
        false => "runs: {using: composite, steps: [{shell: bash, run: echo acted > acted}]}",
    };
    tools.write("action.yml", action);
    tools.write("main.js", "require('fs').writeFileSync('acted', 'acted')").commit("one");
    let expected = ["acted first 2"];
    project.build(&server.named("git.test")).code(1).marks(&expected);
    let stranger = Project::empty();
    project.repro(&format!("bundle last -o {}/red.repro", stranger.root.display())).code(0);
    fs::set_permissions(stranger.root.join("red.repro"), fs::Permissions::from_mode(0o644)).unwrap();
    drop((project, server, actions));

    fs::remove_dir_all(stranger.root.join(".git")).unwrap();
    let cut_off = |arguments: &str| {
        let plain = stranger.unprivileged(arguments);
        let mut command = std::process::Command::new("unshare");
        command.args(["--map-current-user", "--net"]).arg(plain.get_program()).args(plain.get_args());
        command
            .envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(&stranger.root);
        if rustix::process::getuid().is_root() {
            command.uid(65533).gid(65533);
        }
        command.finish()
    };
    let replayed = cut_off("replay red.repro --json").code(1).marks(&expected).says("The outcome matched");
    assert_eq!(replayed.json()["cells"][0]["steps"].as_array().unwrap().last().unwrap()["exit_code"], 7);
    cut_off("shell red.repro -- repro-step").code(7).marks(&expected);
    cut_off("shell last -- curl -s https://git.test/other")
        .says("GET https://git.test/other is not in the recording");
    cut_off("store verify").code(0);
}

#[test]
fn untracked_files_leave_only_with_consent_and_a_bundle_is_private() {
    let team = Team::start(None, "");
    let project = Project::with_script("true").on_small_base();
    project.write(".env", "PASSWORD=mine").write("notes/todo", "");
    for command in ["build --cell test --push", "push last", "bundle last -o ../run.repro"] {
        let refused = team.run(&project, 0, command).code(2);
        refused.says("\n  .env\n  notes/todo\n").says("--with-untracked").never_says("  repro.lock");
    }
    let run = project.repro("show last --json").run();
    team.run(&machine(), 1, &format!("pull {run}")).code(3).says("it has no run");
    let bundle = project.folder.path().join("run.repro");
    assert!(!bundle.exists());

    for command in ["push last", "bundle last -o ../run.repro", "bundle last -o ../run.repro"] {
        team.run(&project, 0, &format!("{command} --with-untracked")).code(0);
    }
    assert_eq!(bundle.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    project.sh("rm -r .env notes");
    team.run(&project, 0, "build --cell test --push --junit report.xml").code(0).says("Pushed");
}

pub type Members = Vec<(String, Vec<u8>)>;

fn pack(members: &Members) -> Vec<u8> {
    pack_as(1, members)
}

pub fn pack_as(format: u32, members: &Members) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_slice()).unwrap();
    }
    let bytes = [
        format!("repro-bundle {format}\n").into(),
        zstd::encode_all(archive.into_inner().unwrap().as_slice(), 0).unwrap(),
    ]
    .concat();
    [&bytes[..], &Digest::of(&bytes).0].concat()
}

/// Returns the members of a small valid bundle: the last run's record, changed to name only one tree with one file.
fn small_bundle(project: &Project, edit: impl Fn(&mut Value)) -> Members {
    let store = repro_cache::Store::open(&project.home).unwrap();
    let query = repro_cache::RunQuery { project: project.root.to_str(), id_prefix: "", limit: 1 };
    let mut record = json!(store.runs(query).unwrap()[0]);
    let node = repro_cache::Node::File { mode: 0o644, size: 4, digest: Digest::of("data"), crc: None };
    let tree = repro_cache::Tree::new(vec![repro_cache::Entry::new("file", node)]).unwrap().encode();
    record["trees"] = json!([Digest::of(&tree)]);
    record["layers"] = json!([]);
    record["artifacts"] = json!({"../../up": Digest::of(&tree)});
    edit(&mut record);
    vec![
        ("run.json".into(), record.to_string().into()),
        ("inputs.json".into(), json!(RunInputs::default()).to_string().into()),
        (format!("trees/{}", Digest::of(&tree).hex()), tree),
        (format!("objects/{}", Digest::of("data").hex()), "data".into()),
    ]
}

#[test]
fn a_bad_bundle_is_refused_by_name_and_changes_nothing() {
    let project = Project::with_script("true");
    let stranger = Project::empty().with_own_store();
    project.build("").code(0);
    let members = small_bundle(&project, |_| ());
    let good = pack(&members);
    let with = |name: &str| pack(&[members.clone(), vec![(name.into(), "x".into())]].concat());
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    let mut swapped = members.clone();
    swapped[3].1 = "evil".into();
    let mut prying = members.clone();
    let exchanges = vec![Exchange { body: Some((Digest::of("private"), 7)), ..Exchange::default() }];
    prying[1].1 = json!(RunInputs { exchanges, ..RunInputs::default() }).to_string().into();
    for (bytes, cause) in [
        (good[..good.len() - 9].into(), "truncated or altered"),
        (flipped, "truncated or altered"),
        ([b"repro-bundle 3", &good[14..]].concat(), "is a bundle of format 3"),
        ("hello".into(), "is not a bundle"),
        (pack(&swapped), "has other content than its name says"),
        (pack(&members[..3].into()), "it lacks sha256:"),
        (pack(&prying), "it lacks sha256:"),
        (with("../../outside"), "does not belong in it"),
        (with("logs/../../../outside"), "does not belong in it"),
        (with("index.sqlite"), "does not belong in it"),
        (
            pack(&small_bundle(&project, |record| record["id"] = json!("../../outside"))),
            "run record is damaged",
        ),
        (pack(&small_bundle(&project, |record| record["format"] = json!(3))), "has format 3"),
    ] {
        stranger.write("bad.repro", bytes).repro("replay bad.repro").code(2).says("bad.repro").says(cause);
        let stats = stranger.repro("store stats --json").json();
        assert_eq!((&stats["objects"], &stats["count"]), (&json!(0), &json!(0)), "{cause}");
    }

    stranger.write("good.repro", good).repro("artifacts good.repro -o deep/out").code(0);
    stranger.repro("replay good.repro").code(2);
    assert_eq!(stranger.read("deep/out/up/file"), "data");
    let kinds = stranger.repro("store stats --json").json()["kinds"].take();
    assert_eq!(kinds.as_object().unwrap().keys().collect::<Vec<_>>(), ["run"]);
}
