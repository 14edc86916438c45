//! The runner's layer: a stub for each tool's commands, the compilers' plain names, and a few scripts.

use std::collections::BTreeMap;

use repro_cache::{Content, Entry, Node, Tree};
use repro_model::{LayerId, Package};
use repro_sandbox::TOOL;

use super::compilers::{CLANG_COMMANDS, GCC_COMMANDS};
use super::stub::stub;
use super::versioned::{JAVA_COMMANDS, java_home, real_java_home};
use super::{CATALOG_TEXT, RunnerImage, UNFETCHED_VCPKG, VCPKG_ROOT, archive};
use crate::image::{Lookup, View};
use crate::layer::{Recipe, version_of_text};
use crate::{Base, CONDA_ROOT, Layer, Result, Session, defaults};

pub const RUNNER_ROLE: &str = "runner";
/// Raise it with any change to how the code here makes the layer.
const REVISION: &str = "1";
const MULTILIB_HOOK: &str = "/usr/lib/repro/multilib";
const DIVERSIONS: &str = "/var/lib/dpkg/diversions";

/// Each script, with the paths that it is to have.
const SCRIPTS: [(&str, &[&str]); 7] = [
    (include_str!("files/bazel.sh"), &["/usr/local/bin/bazel", "/usr/local/bin/bazelisk"]),
    (include_str!("files/mysql.sh"), &["/usr/lib/repro/mysql"]),
    (include_str!("files/postgresql.sh"), &["/usr/lib/repro/postgresql"]),
    (include_str!("files/sshd.sh"), &[repro_sandbox::SSH_SERVER]),
    (
        include_str!("files/vcpkg.sh"),
        &[
            "/usr/lib/repro/vcpkg",
            "/usr/local/share/vcpkg/vcpkg",
            "/usr/local/share/vcpkg/bootstrap-vcpkg.sh",
        ],
    ),
    (include_str!("files/vcpkg.cmake"), &["/usr/local/share/vcpkg/scripts/buildsystems/vcpkg.cmake"]),
    (
        include_str!("files/rustup.sh"),
        &[
            "/usr/bin/cargo",
            "/usr/bin/cargo-clippy",
            "/usr/bin/cargo-fmt",
            "/usr/bin/clippy-driver",
            "/usr/bin/rustc",
            "/usr/bin/rustdoc",
            "/usr/bin/rustfmt",
            "/usr/bin/rustup",
        ],
    ),
];
/// These make Debian behave as Ubuntu does.
const FOR_DEBIAN: [(&str, &[&str]); 3] = [
    (
        include_str!("files/add-apt-repository.sh"),
        &[
            "/usr/bin/add-apt-repository",
            "/usr/bin/apt-add-repository",
            // These stay in front when a step installs Debian's own, which knows nothing of Ubuntu.
            "/usr/local/bin/add-apt-repository",
            "/usr/local/bin/apt-add-repository",
        ],
    ),
    (include_str!("files/locale-gen.sh"), &["/usr/local/sbin/locale-gen"]),
    (include_str!("files/multilib.sh"), &[MULTILIB_HOOK]),
];
const UNITS: [(&str, &str); 3] = [
    ("mysql", "Type=forking\nExecStart=/usr/lib/repro/mysql\nTimeoutStartSec=0"),
    (
        "postgresql",
        "Type=forking\nExecStart=/usr/lib/repro/postgresql\nKillSignal=SIGINT\nKillMode=mixed\nTimeoutStartSec=0",
    ),
    // The sandbox's init listens in its place.
    ("ssh", "Type=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true\nExecReload=/bin/true"),
];

pub struct RunnerRecipe<'a> {
    /// The Ubuntu release whose runner this is.
    pub runner: Base,
    pub base: Base,
    pub below: &'a [Layer],
    /// Whether the system's gcc keeps the plain names, and its CMake stays in front.
    pub keeps_gcc: bool,
    pub keeps_cmake: bool,
}

enum Item {
    Program(String),
    Data(Vec<u8>),
    Link(String),
    Folder,
}

impl RunnerRecipe<'_> {
    /// Lists what the layer has wherever the system has nothing.
    fn items(&self) -> Result<BTreeMap<String, Item>> {
        let image = RunnerImage::of(self.runner);
        let mut items = BTreeMap::new();
        for tool in image.tools(self.base).iter().filter(|tool| !self.keeps_cmake || tool.name != "cmake") {
            for path in tool.paths() {
                items.insert(path.clone(), Item::Program(stub(&tool.name, &path)));
            }
        }
        for version in &image.java {
            items.insert(java_home(*version), Item::Link(real_java_home(*version)));
        }
        for name in JAVA_COMMANDS {
            items.insert(
                format!("/usr/bin/{name}"),
                Item::Link(format!("{}/bin/{name}", java_home(image.java[0]))),
            );
        }
        if image.has_conda() {
            items.insert("/usr/share/miniconda".into(), Item::Link(CONDA_ROOT.into()));
            for script in
                ["bin/activate", "etc/profile.d/conda.sh"].map(|name| format!("{CONDA_ROOT}/{name}"))
            {
                items.insert(
                    script.clone(),
                    Item::Data(format!("{TOOL} conda && . {script} \"$@\"\n").into()),
                );
            }
        }
        items.insert("/usr/local/bin/vcpkg".into(), Item::Link(format!("{VCPKG_ROOT}/vcpkg")));
        items.insert(format!("{VCPKG_ROOT}/.vcpkg-root"), Item::Data(Vec::new()));
        items.insert(format!("{VCPKG_ROOT}/.git"), Item::Data(format!("gitdir: {UNFETCHED_VCPKG}\n").into()));
        let for_debian = FOR_DEBIAN.iter().filter(|_| !self.base.is_ubuntu());
        for (script, paths) in SCRIPTS.iter().chain(for_debian) {
            let script = script
                .replace("@RUSTUP@", defaults::RUSTUP)
                .replace("@GITHUB@", defaults::GITHUB)
                .replace("@VCPKG_ROOT@", VCPKG_ROOT)
                .replace("@GCC@", &self.base.release().gcc[0].to_string());
            items.extend(paths.iter().map(|path| ((*path).into(), Item::Program(script.clone()))));
        }
        if !self.base.is_ubuntu() {
            let hook = format!("DPkg::Post-Invoke {{ \"{MULTILIB_HOOK}\"; }};\n");
            items.insert("/etc/apt/apt.conf.d/50repro-multilib".into(), Item::Data(hook.into()));
        }
        for (name, settings) in UNITS {
            let unit = format!("[Service]\n{settings}\n");
            items.insert(format!("/usr/lib/systemd/system/{name}.service"), Item::Data(unit.into()));
        }
        items.insert("/usr/local/lib/node_modules".into(), Item::Folder);
        items.extend(archive::files(self.base)?.into_iter().map(|(path, data)| (path, Item::Data(data))));
        Ok(items)
    }

    /// Pairs the compilers' plain names with the versions that they are to stand for.
    fn plain_names(&self, system: &View) -> Vec<(String, String)> {
        let image = RunnerImage::of(self.runner);
        let own = self.base.release().gcc[0];
        let gcc = if self.keeps_gcc { own } else { image.gcc[0] };
        // Where the system's gcc stays, the runner may lack the gfortran of its version.
        let fortran = if image.gcc.contains(&gcc) { gcc } else { image.gcc[0] };
        let replaced = GCC_COMMANDS.map(|name| (name, gcc)).into_iter().filter(|_| gcc != own);
        let added =
            CLANG_COMMANDS.map(|name| (name, image.clang[0])).into_iter().chain([("gfortran", fortran)]);
        let added = added.filter(|(name, _)| system.get(format!("usr/bin/{name}").as_ref()).is_none());
        replaced
            .chain(added)
            .map(|(name, version)| (format!("/usr/bin/{name}"), format!("{name}-{version}")))
            .collect()
    }
}

impl Recipe for RunnerRecipe<'_> {
    fn kind(&self) -> &'static str {
        RUNNER_ROLE
    }

    fn version(&self) -> u32 {
        let scripts = SCRIPTS.iter().chain(&FOR_DEBIAN).map(|(script, _)| *script);
        version_of_text(&scripts.chain([REVISION, CATALOG_TEXT]).collect::<String>())
    }

    /// The first line names the runner, which is how a record tells it.
    fn request(&self) -> Vec<String> {
        let kept = [(self.keeps_gcc, "the system's gcc"), (self.keeps_cmake, "the system's cmake")];
        let kept = kept.into_iter().filter(|(is_kept, _)| *is_kept).map(|(_, what)| what.into());
        [self.runner.to_string()].into_iter().chain(kept).collect()
    }

    fn below(&self) -> &[Layer] {
        self.below
    }

    fn resolve(&self, _: &Session, _: &[Package]) -> Result<Vec<Package>> {
        Ok(Vec::new())
    }

    fn build(&self, session: &Session, _: &[Package]) -> Result<LayerId> {
        let store = session.lease.store();
        let system = View::of(store, &self.below.iter().map(|layer| layer.id).collect::<Vec<_>>())?;
        let mut items = self.items()?;
        items.retain(|path, _| system.get(path[1..].as_ref()).is_none());
        let mut diversions = system.text(store, DIVERSIONS)?;
        for (path, target) in self.plain_names(&system) {
            if !self.base.is_ubuntu() {
                // `apt-get install clang` then leaves the name with the runner's version, as it does on Ubuntu.
                diversions += &format!("{path}\n{path}.distrib\n:\n");
            }
            items.insert(path, Item::Link(target));
        }
        items.insert(DIVERSIONS.into(), Item::Data(diversions.into()));

        let batch = session.lease.batch()?;
        let file = |content: &[u8], mode| {
            batch.add(content).map(|(digest, size)| Node::File { mode, size, digest, crc: None })
        };
        let mut entries = Vec::new();
        for (path, item) in items {
            let node = match item {
                Item::Program(text) => file(text.as_bytes(), 0o755)?,
                Item::Data(content) => file(&content, 0o644)?,
                Item::Link(target) => Node::Link(target.into()),
                Item::Folder => Node::Directory { mode: 0o755, opaque: false },
            };
            entries.push(Entry::new(&path[1..], node));
        }
        let digest = batch.add_tree(&Tree::with_parents(entries)?)?;
        batch.commit(Content::Tree(digest))?;
        Ok(LayerId(digest))
    }
}
