//! Small conda channels, Python indexes and apt repositories on loopback.
//!
//! The base has the tools to make and sign them, so the machine that runs the tests needs none.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use repro_model::Digest;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::server::Server;
use super::{Project, Run};

pub struct Site {
    pub url: String,
    pub root: PathBuf,
    requests: Arc<Mutex<Vec<String>>>,
    held: (Server, TempDir),
}

impl Site {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let requests = Arc::default();
        let server = Server::files(folder.path().into(), Arc::clone(&requests));
        Self { url: server.url.clone(), root: folder.path().into(), requests, held: (server, folder) }
    }

    /// Returns the `--add-host` option that lets steps reach the site as `site.test`.
    pub fn option(&self) -> String {
        self.held.0.named("site.test")
    }

    pub fn write(&self, path: &str, content: &str) {
        fs::write(self.root.join(path), content).unwrap();
    }

    /// Returns the sorted names of the files with this suffix that were requested since the last call.
    pub fn served(&self, suffix: &str) -> Vec<String> {
        let paths = std::mem::take(&mut *self.requests.lock().unwrap());
        let mut names: Vec<String> = paths
            .iter()
            .filter(|path| path.ends_with(suffix))
            .map(|path| path.rsplit('/').next().unwrap().into())
            .collect();
        names.sort();
        names
    }

    /// Runs a script in a sandbox, and adds to the site what it leaves in its folder.
    pub fn make(&self, script: &str) {
        let project = Project::with_steps("- uses: actions/checkout@v4");
        project.write("make.sh", format!("mkdir /tmp/site; cd /tmp/site; (\n{script}\n) >&2; tar c ."));
        let archive = project.folder.path().join("site.tar");
        let mut make = project.command("shell --cell test -- bash -e make.sh");
        make.start_with(Stdio::null(), Some(fs::File::create(&archive).unwrap().into())).finish().code(0);
        Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(&self.root).finish().code(0);
    }

    /// Publishes in `channel` each `NAME VERSION YEAR [DEPENDENCY...]`. A package holds a program of its name that
    /// prints its version, a link script, an activation script, and a file that all versions share. No two archives
    /// are equal, so one test never finds another's in the store.
    pub fn add_conda(&self, channel: &str, packages: &[&str]) {
        let record = |package: &&str| {
            let [name, version, year, depends @ ..] = &package.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{package}")
            };
            let time = format!("{year}-06-01T00:00:00Z").parse::<jiff::Timestamp>().unwrap().as_millisecond();
            json!({"name": name, "version": version, "build": "0", "build_number": 0, "subdir": "noarch", "depends": depends, "timestamp": time})
        };
        let records: Vec<Value> = packages.iter().map(record).collect();
        let file_name = |record: &Value| {
            format!("{}-{}-0.tar.bz2", record["name"].as_str().unwrap(), record["version"].as_str().unwrap())
        };
        let script = |record: &Value| {
            let name = &record["name"];
            let version = &record["version"];
            let file = file_name(record);
            format!(
                r#"name={name}; mkdir -p {channel}/noarch; out=$PWD/{channel}/noarch; (cd $(mktemp -d); mkdir -p bin info share etc/conda/activate.d
                printf '#!/bin/sh\necho %s %s\n' $name {version} > bin/$name; chmod +x bin/$name; yes $name | head -c 100000 > share/$name
                echo 'echo "$PKG_NAME" >> $PREFIX/linked' > bin/.$name-post-link.sh
                echo "export ACTIVE_$name=yes" > etc/conda/activate.d/$name.sh
                files=$(find bin share etc -type f); echo "$files" > info/files; echo '{record}' > info/index.json; date +%s%N > info/made
                tar cjf $out/{file} info $files)
                "#
            )
        };
        self.make(&records.iter().map(script).collect::<String>());
        let path = self.root.join(channel).join("noarch/repodata.json");
        let mut index =
            fs::read(&path).map_or(json!({"packages": {}}), |text| serde_json::from_slice(&text).unwrap());
        for mut record in records {
            let name = file_name(&record);
            let bytes = fs::read(path.with_file_name(file_name(&record))).unwrap();
            record["sha256"] = json!(Digest::of(&bytes).hex());
            record["size"] = json!(bytes.len());
            index["packages"][name] = record;
        }
        fs::write(path, index.to_string()).unwrap();
    }

    /// Publishes a wheel under `simple/`, whose module has a `VERSION`. Returns its digest.
    pub fn add_wheel(&self, name: &str, version: &str, metadata: &str) -> Digest {
        self.add_wheel_of(name, version, metadata, &format!("VERSION = \"{version}\""))
    }

    /// Publishes a wheel whose module has this source, which must hold no single quote. Returns its digest.
    pub fn add_wheel_of(&self, name: &str, version: &str, metadata: &str, module: &str) -> Digest {
        let file = format!("{name}-{version}-py3-none-any.whl");
        self.make(&format!(
            r#"mkdir -p simple/{name}; out=$PWD/simple/{name}; cd $(mktemp -d); info={name}-{version}.dist-info; mkdir $info
            echo '{module}' > {name}.py; touch $info/RECORD
            printf 'Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}\n' > $info/METADATA
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > $info/WHEEL; zip -qr $out/{file} ."#
        ));
        let page = self.root.join(format!("simple/{name}/index.html"));
        let digest = Digest::of(fs::read(page.with_file_name(&file)).unwrap());
        let links = fs::read_to_string(&page).unwrap_or_default();
        fs::write(page, format!("{links}<a href=\"{file}#sha256={}\">{file}</a>\n", digest.hex())).unwrap();
        digest
    }
}

/// Shell functions for [`Site::make`]. `new_key FILE` makes a key, and `sign FOLDER FIELDS` writes the
/// `InRelease` of the lists below a folder.
pub const SIGNING: &str = r#"
new_key() { export GNUPGHOME=$(mktemp -d); gpg -q --batch --passphrase '' --quick-gen-key test@localhost ed25519; gpg --armor --export > $1; }
sign() (
  cd $1
  { printf "$2\nDate: $(date -Ru)\nSHA256:\n"
    for list in $(find * -name 'Packages*'); do echo " $(sha256sum < $list | cut -c-64) $(stat -c %s $list) $list"; done
  } | gpg --clearsign > InRelease
)
"#;
