//! A Python index on loopback whose releases have dates. Its wheels are made without a sandbox, so there can be many.

use std::fs;
use std::io::{Cursor, Write};

use repro_model::Digest;
use zip::write::SimpleFileOptions;

use super::packages::Site;

impl Site {
    /// Publishes each `NAME VERSION YEAR [REQUIREMENT...]` under `simple/`. Its module has a `VERSION`. The requirement
    /// `yanked` marks the file so.
    pub fn release(&self, releases: &[impl AsRef<str>]) {
        for release in releases {
            let [name, version, year, more @ ..] = &release.as_ref().split(' ').collect::<Vec<_>>()[..]
            else {
                panic!("{}", release.as_ref())
            };
            let needs: String = more
                .iter()
                .filter(|word| **word != "yanked")
                .map(|need| format!("Requires-Dist: {need}\n"))
                .collect();
            let info = format!("{name}-{version}.dist-info");
            let files = [
                (format!("{name}.py"), format!("VERSION = '{version}'  # {}\n", self.url)),
                (
                    format!("{info}/METADATA"),
                    format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"),
                ),
                (
                    format!("{info}/WHEEL"),
                    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into(),
                ),
                (format!("{info}/RECORD"), String::new()),
            ];
            let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
            for (path, content) in files {
                archive.start_file(path, SimpleFileOptions::default()).unwrap();
                archive.write_all(content.as_bytes()).unwrap();
            }
            let bytes = archive.finish().unwrap().into_inner();
            let folder = self.root.join("simple").join(name);
            let file = format!("{name}-{version}-py3-none-any.whl");
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(&file), &bytes).unwrap();
            let yanked = if more.contains(&"yanked") { " data-yanked" } else { "" };
            let link = format!(
                "<a href=\"{file}#sha256={}\" data-upload-time=\"{year}-06-01T00:00:00Z\"{yanked}>{file}</a>\n",
                Digest::of(&bytes).hex()
            );
            let mut page =
                fs::OpenOptions::new().append(true).create(true).open(folder.join("index.html")).unwrap();
            page.write_all(link.as_bytes()).unwrap();
        }
    }
}
