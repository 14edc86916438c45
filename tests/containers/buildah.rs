//! The same Dockerfiles, built by us and by buildah.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use repro_model::Digest;
use serde_json::{Value, json};

use crate::support::images::{Layout, has, skopeo, unpack};
use crate::support::{Project, Run, shared};

/// The Dockerfiles to compare. They avoid two gaps in Debian 12's buildah: it has no here-documents, which `builds`
/// tests, and unlike Docker it ignores `SHELL` for `CMD`.
const DOCKERFILES: [&str; 5] = [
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
    "# escape=`\nFROM box\nENV PLACE=first `\n  NEXT=1\nrun echo \"$PLACE\" `\n  > /place",
];

/// Describes each file below `root`, without its times and owner. It leaves out the mount points that buildah makes.
fn files(root: &Path) -> Vec<String> {
    let describe = |entry: walkdir::DirEntry| {
        let found = entry.metadata().unwrap();
        let path = entry.path();
        let content = found.is_file().then(|| (Digest::of(fs::read(path).unwrap()), found.nlink()));
        format!(
            "{} {:o} {content:?} {:?}",
            path.strip_prefix(root).unwrap().display(),
            found.mode(),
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
    project
        .stand_in("box", &base.name())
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
    project.build("").code(0);
    project.repro("artifacts last -o ..").code(0);

    let buildah = |arguments: &str| {
        let places = ["--root", "../storage", "--runroot", "../run", "--storage-driver", "vfs"];
        Command::new("buildah")
            .args(places)
            .args(arguments.split(' '))
            .current_dir(&project.root)
            .finish()
            .code(0)
    };
    skopeo(&format!("copy {} docker-archive:{}.tar:box:latest", base.name(), base.0.display()));
    buildah("pull docker-archive:../box.tar");
    for (number, text) in DOCKERFILES.iter().enumerate() {
        let ours = project.layout(&format!("ours/{number}"));
        let theirs = project.layout(&format!("theirs-{number}"));
        let options =
            "--format docker --isolation chroot --pull-never --identity-label=false --build-arg GIVEN=given";
        buildah(&format!("build {options} -f {number}.Dockerfile -t built ."));
        buildah(&format!("push built {}", theirs.name()));
        assert_eq!(configuration(&ours), configuration(&theirs), "{text}");
        let ours = files(&unpack(&ours));
        let theirs = files(&unpack(&theirs));
        let beyond = |own: &[String], other: &[String]| {
            own.iter().filter(|line| !other.contains(line)).cloned().collect::<Vec<_>>()
        };
        assert!(
            ours == theirs && ours.len() > 100,
            "{text}\nours: {:#?}\ntheirs: {:#?}",
            beyond(&ours, &theirs),
            beyond(&theirs, &ours)
        );
    }
}
