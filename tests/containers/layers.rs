//! What the layers of an image become, the hostile ones too.

use std::fs;

use repro_envs::image::ARCHITECTURE;
use serde_json::json;

use crate::support::Project;
use crate::support::images::{BUSYBOX, has, layer, skopeo};

fn running(script: &str) -> Project {
    let project =
        Project::with_job("container: box\nsteps: [uses: actions/checkout@v4, run: sh -e check.sh]");
    project.write("check.sh", script);
    project
}

#[test]
fn whiteouts_links_and_the_configuration_hold_in_a_layout_and_in_archives() {
    if !has("busybox skopeo") {
        return;
    }
    let project = running(
        r#"echo ">" $(cd /a; find . | sort) $(stat -c %i /a/one /a/two | uniq | wc -l) $(cat /real/late /tmp/kept) $GREETING $(id -u)"#,
    );
    let lower = layer(&[
        "a/gone=1",
        "a/emptied/old=1",
        "a/one=same",
        "a/two=>a/one",
        "real/",
        "alias->/real",
        "tmp/kept=kept",
    ]);
    let upper = layer(&["a/.wh.gone=", "a/emptied/new=1", "a/emptied/.wh..wh..opq=", "alias/late=late "]);
    let layout =
        project.image("image", &[&lower, &upper], json!({"Env": ["GREETING=hello"], "User": "builder"}));
    let expected = [". ./emptied ./emptied/new ./one ./two 1 late kept hello 1234"];
    project.stand_in("box", &layout.name()).build("").code(0).marks(&expected);

    for kind in ["oci-archive", "docker-archive"] {
        let file = project.folder.path().join(kind).display().to_string();
        skopeo(&format!("copy {} {kind}:{file}:box:1", layout.name()));
        project.sh(&format!("[ {kind} = oci-archive ] || {{ gzip -1 {file}; mv {file}.gz {file}; }}"));
        project.stand_in("box", &format!("{kind}:../{kind}:box:1")).build("").code(0).marks(&expected);
    }
    project
        .stand_in("box", "docker-archive:../docker-archive:2")
        .build("")
        .code(3)
        .says("it has no image `2`, only: ");
    project.stand_in("box", "oci:./nothing").build("").code(3).says("the image oci:./nothing cannot be read");
    project.stand_in("box", "debian:1").build("").code(2).says("expected a base").says("repro.toml:2");
}

#[test]
fn an_archive_may_end_after_a_file_but_not_within_one() {
    if !has("busybox") {
        return;
    }
    let project = running("echo \">\" $(cat /last)");
    let build = |length: usize| {
        let layout = project.image(&length.to_string(), &[&layer(&["last=whole"])[..length]], json!({}));
        project.stand_in("box", &layout.name()).build("")
    };
    build(512 + 5).code(0).marks(&["whole"]);
    build(512 + 4).code(3).says("it ends within `last`");
    build(100).code(3).says("cannot unpack layer 2");
}

#[test]
fn hostile_layers_harm_nothing() {
    if !has("busybox") {
        return;
    }
    let project = running("echo \">\" $(cat $OUTSIDE/planted /escaped) $(ls /disk 2>&1 | grep -c 'No such')");
    let outside = project.folder.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("own"), "mine").unwrap();
    let shown = outside.display();
    let count = std::cell::Cell::new(0);
    let build = |members: &[&str]| {
        let name = format!("image-{}", count.replace(count.get() + 1));
        let layout = project.image(&name, &[&layer(members)], json!({"Env": [format!("OUTSIDE={shown}")]}));
        project.stand_in("box", &layout.name()).build("")
    };
    build(&["../outside/planted=x"]).code(3).says("the path `../outside/planted` holds `..`");
    build(&["a=>../outside/own"]).code(3).says("holds `..`");
    build(&[&format!("a=>{shown}/own")]).code(3).says("which is no file");
    build(&["a->b", "b->a", "a/c=x"]).code(3).says("a loop of links");
    build(&["a/.wh...="]).code(3).says("deletes no file");
    // A link resolves inside the image, never on the host. That includes a link at a path that the sandbox writes,
    // such as `/etc/hosts`.
    let through = format!("way->{shown}");
    let hosts = format!("etc/hosts->{shown}");
    let built = build(&[
        &through,
        "way/planted=inside",
        "way/.wh.own=",
        "up->../../..",
        "up/escaped=side",
        &hosts,
        "disk!",
    ]);
    built.code(0).marks(&["insideside 1"]);
    assert_eq!(
        (fs::read_dir(&outside).unwrap().count(), fs::read_to_string(outside.join("own")).unwrap()),
        (1, "mine".into())
    );
}

#[test]
fn a_bomb_and_an_image_of_another_processor_are_refused() {
    if !has("busybox") {
        return;
    }
    let project = running("true").with_own_store();
    let layout = project.layout("bomb");
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(100 << 30);
    header.set_cksum();
    let frames = [header.as_bytes().to_vec(), vec![0; 64 << 20]]
        .map(|plain| zstd::encode_all(plain.as_slice(), 1).unwrap());
    let bomb = layout.put("layer.v1.tar+zstd", &[frames[0].clone(), frames[1].repeat(1600)].concat());
    let manifest = layout.manifest(&json!({"os": "linux", "architecture": ARCHITECTURE}), vec![bomb]);
    project
        .stand_in("box", &layout.holding(manifest).name())
        .build("")
        .code(3)
        .says("grows to more than 100 times its size");
    assert!(crate::support::team::bytes_in(&project.home) < 10 << 20);

    let layout = project.layout("foreign");
    let image = layout.image(&[&BUSYBOX], json!({}), "s390x");
    project.stand_in("box", &layout.holding(image).name()).build("").code(3).says("it is for linux/s390x");
}
