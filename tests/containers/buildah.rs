//! The same Dockerfiles, built by us and by buildah.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use repro_model::Digest;
use serde_json::{Value, json};

use crate::support::images::{Layout, has, layer, skopeo};
use crate::support::{Project, Run, kinds_of_users, shared};

/// The Dockerfiles to compare. They avoid two gaps in Debian 12's buildah: it has no here-documents, which `builds`
/// tests, and unlike Docker it ignores `SHELL` for `CMD`.
const DOCKERFILES: [&str; 6] = [
    r#"ARG BASE=box
       FROM $BASE
       ARG GIVEN UNSET=default
       ENV A="two words" B=$GIVEN C=${UNSET:+set} \
           # a comment
           D='$A'
       ENV OLD form with ${A}
       LABEL one=1 "two words"="$B"
       EXPOSE 80 53/udp
       VOLUME ["/data"]
       STOPSIGNAL SIGINT
       WORKDIR /srv
       WORKDIR app
       CMD echo $A
       SHELL ["/bin/sh", "-ec"]
       RUN echo "$GIVEN $UNSET $A $D $PWD $-" > facts
       USER builder:staff"#,
    r#"FROM box
       COPY dir /plain
       COPY dir/*.txt tool /several/
       COPY --chmod=640 ["with space", "/renamed"]
       COPY . /all
       ADD archive.tar.gz /unpacked/
       COPY archive.tar.gz /kept/
       WORKDIR /all
       COPY tool .
       COPY link /followed
       ENTRYPOINT ["/several/tool"]"#,
    r#"FROM box
       RUN mkdir -p /a/b /c && echo 1 > /a/b/f && echo 2 > /c/g && ln /c/g /c/h && ln -s ../a /c/link && chmod 4711 /c/g
       RUN rm -r /a && mkdir /a && echo 3 > /a/new && rm /bin/vi && mv /c /moved
       RUN ["/bin/sh", "-c", "rm /bin/awk && mkdir -m 700 /bin/awk"]
       COPY tool /moved/link/"#,
    r#"FROM box AS first
       ENV INHERITED=yes
       CMD ["inherited"]
       RUN mkdir /out && echo made > /out/file
       FROM scratch AS files
       COPY --from=first /out /from-first
       FROM first
       COPY --from=1 / /copied/
       COPY --from=box /etc/group /group
       RUN --mount=type=bind,from=files,target=/mnt cp /mnt/from-first/file /bound
       ENTRYPOINT ["own"]"#,
    r#"FROM owned AS first
COPY --chown=builder:staff dir /named/new
COPY --chown=7:8 tool /numbered
COPY tool /app/roots
RUN mkdir -p /data/deep && echo 1 > /data/deep/f && ln -s f /data/deep/l && chown -R builder:staff /data && chmod 4755 /data/deep/f
RUN chgrp 5 /data/deep && echo 2 >> /app/own && mv /app/moving /moved && chmod 750 /app/capable && touch /app/by-root
RUN cp /bin/busybox /pinger && chown 7 /pinger && /setcap cap_net_raw+ep /pinger
USER builder:staff
RUN echo 3 > /app/by-builder && mkdir /app/folder && ln -s own /app/link
FROM first
COPY --from=first /data /kept
COPY --from=first --chown=9:9 /data /changed"#,
    "# escape=`\nFROM box\nENV PLACE=first `\n  NEXT=1\nrun echo \"$PLACE\" `\n  > /place",
];

/// Describes each file below `root`, without its times. It leaves out the mount points that buildah makes.
fn files(root: &Path) -> Vec<String> {
    let describe = |entry: walkdir::DirEntry| {
        let found = entry.metadata().unwrap();
        let path = entry.path();
        let content = found.is_file().then(|| (Digest::of(fs::read(path).unwrap()), found.nlink()));
        format!(
            "{} {:o} {}:{} {:?} {content:?} {:?}",
            path.strip_prefix(root).unwrap().display(),
            found.mode(),
            found.uid(),
            found.gid(),
            repro_cache::read_capabilities(path),
            fs::read_link(path).ok()
        )
    };
    let is_buildahs = |line: &String| {
        ["dev ", "proc ", "sys ", "run ", "etc/host", "etc/resolv.conf", "data "]
            .iter()
            .any(|start| line.starts_with(start))
    };
    walkdir::WalkDir::new(root)
        .min_depth(1)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .map(describe)
        .filter(|line| !is_buildahs(line))
        .collect()
}

/// Unpacks the image `latest` as root, with its owners and capabilities.
fn unpack(layout: &Layout) -> std::path::PathBuf {
    let bundle = layout.0.with_extension("bundle");
    let image = format!("{}:latest", layout.0.display());
    Command::new("umoci").args(["unpack", "--image", &image]).arg(&bundle).finish().code(0);
    bundle.join("rootfs")
}

/// Makes a layer with files of `builder`'s, a program with a capability, and this machine's `setcap`.
fn owned_layer(project: &Project) -> Vec<u8> {
    project.sh(
        r#"mkdir -p ../layer/app/moving; cd ../layer; echo 1 | tee app/own app/moving/file app/set-id app/capable
        chown -R 1234:99 app; chmod 4755 app/set-id app/capable; PATH=$PATH:/usr/sbin
        setcap cap_net_bind_service+ep app/capable; cp "$(command -v setcap)" .
        ldd setcap | grep -o '/[^ ]*' | xargs cp --parents -t .
        tar --xattrs --xattrs-include '*' --numeric-owner -cf ../layer.tar *"#,
    );
    fs::read(project.folder.path().join("layer.tar")).unwrap()
}

fn configuration(layout: &Layout) -> Value {
    let mut config = skopeo(&format!("inspect --config {}", layout.name())).json()["config"].take();
    config["Env"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    config
}

#[test]
fn files_and_configuration_are_those_that_buildah_gives() {
    if !has("busybox buildah skopeo umoci") {
        return;
    }
    // Without root, buildah needs a range of subordinate ids.
    if !rustix::process::getuid().is_root() {
        shared::report_skip("root");
        return;
    }
    let step = |number| {
        let with = format!(
            "file: {number}.Dockerfile, build-args: GIVEN=given, outputs: 'type=oci,tar=false,dest=out/{number}'"
        );
        format!("- {{uses: docker/build-push-action@v6, with: {{{with}}}}}\n")
    };
    let steps: String = (0..DOCKERFILES.len()).map(step).collect();
    let project =
        Project::with_steps(&(steps + "- {uses: actions/upload-artifact@v4, with: {name: ours, path: out}}"));
    let base = project.image("box", &[], json!({"Env": ["PATH=/bin"]}));
    // Of exactly two layers, one would have zstd, which Docker's archives cannot hold.
    let owned =
        project.image("owned", &[&owned_layer(&project), &layer(&["srv/"])], json!({"Env": ["PATH=/bin"]}));
    project
        .write("repro.toml", format!("[images]\nbox = '{}'\nowned = '{}'\n", base.name(), owned.name()))
        .write(".dockerignore", ".git*\n**/*.log\n!dir/kept.log\n*Dockerfile\nrepro.*");
    for path in
        ["dir/a.txt", "dir/b.txt", "dir/deep/c.txt", "dir/deep/no.log", "dir/kept.log", "with space", "tool"]
    {
        project.write(path, path);
    }
    project.sh("chmod +x tool; ln -s dir/a.txt link; tar czf archive.tar.gz dir/deep");
    for (number, text) in DOCKERFILES.iter().enumerate() {
        project.write(&format!("{number}.Dockerfile"), text);
    }
    for kind in kinds_of_users() {
        project.with_users(kind, "build --cell test").finish().code(0);
        project.repro(&format!("artifacts last -o ../{kind}")).code(0);
    }

    let buildah = |arguments: &str| {
        let places = ["--root", "../storage", "--runroot", "../run", "--storage-driver", "vfs"];
        Command::new("buildah")
            .args(places)
            .args(arguments.split(' '))
            .current_dir(&project.root)
            .finish()
            .code(0)
    };
    for (name, layout) in [("box", &base), ("owned", &owned)] {
        skopeo(&format!("copy {} docker-archive:{}.tar:{name}:latest", layout.name(), layout.0.display()));
        buildah(&format!("pull docker-archive:../{name}.tar"));
    }
    for (number, text) in DOCKERFILES.iter().enumerate() {
        let theirs = project.layout(&format!("theirs-{number}"));
        let options =
            "--format docker --isolation chroot --pull-never --identity-label=false --build-arg GIVEN=given";
        buildah(&format!("build {options} -f {number}.Dockerfile -t built ."));
        buildah(&format!("push built {}", theirs.name()));
        let their_files = files(&unpack(&theirs));
        for kind in kinds_of_users() {
            let ours = project.layout(&format!("{kind}/ours/{number}"));
            assert_eq!(configuration(&ours), configuration(&theirs), "{text}");
            let our_files = files(&unpack(&ours));
            let beyond = |own: &[String], other: &[String]| {
                own.iter().filter(|line| !other.contains(line)).cloned().collect::<Vec<_>>()
            };
            assert!(
                our_files == their_files && our_files.len() > 100,
                "{text}\nours, with {kind}: {:#?}\ntheirs: {:#?}",
                beyond(&our_files, &their_files),
                beyond(&their_files, &our_files)
            );
        }
    }
}
