//! A small apt archive within the runner's layer. It lets steps install the compilers that the base's own archive
//! lacks, as packages that only put the stubs in place.

use std::io;

use repro_model::Digest;

use super::compilers;
use super::stub::stub;
use crate::Base;
use crate::base::ARCHITECTURE;
use crate::debian::lists::{APT_LISTS, LOCAL_LISTS};

const FOLDER: &str = "/usr/lib/repro/archive";
/// Any real package of the same name has a higher version, and so comes first.
const VERSION: &str = "0~repro";

/// Returns the archive's files, apt's source for it and apt's copy of its list, each by its absolute path.
pub fn files(base: Base) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut packages: Vec<(String, String)> = Vec::new();
    for tool in compilers::from_conda(base) {
        let write = |path: &String| {
            format!(
                "[ -e {path} ] || {{ echo '{}' >{path}; chmod 755 {path}; }}\n",
                stub(&tool.name, path).trim()
            )
        };
        let script: String = tool.paths().iter().map(write).collect();
        let (family, version) = tool.name.rsplit_once('-').unwrap_or_default();
        let names: &[&str] = match family {
            "gcc" => &["gcc-#", "g++-#", "gfortran-#"],
            "clang" => &["clang-#", "libc++-#-dev", "libc++abi-#-dev", "libclang-rt-#-dev", "libomp-#-dev"],
            _ => &[&tool.name],
        };
        packages.extend(names.iter().map(|name| (name.replace('#', version), script.clone())));
    }
    packages.push(("software-properties-common".into(), String::new()));

    let mut files = Vec::new();
    let mut list = String::new();
    for (name, script) in packages {
        let control = format!(
            "Package: {name}\nVersion: {VERSION}\nArchitecture: all\nMaintainer: repro\nDescription: provided by repro\n"
        );
        let deb = package(&control, &format!("#!/bin/sh\n{script}"))?;
        list += &format!(
            "{control}Filename: ./{name}.deb\nSize: {}\nSHA256: {}\n\n",
            deb.len(),
            Digest::of(&deb).hex()
        );
        files.push((format!("{FOLDER}/{name}.deb"), deb));
    }
    let release = format!(
        "Origin: repro\nDate: Wed, 02 Jan 1980 00:00:00 +0000\nArchitectures: {ARCHITECTURE}\nSHA256:\n {} {} Packages\n",
        Digest::of(&list).hex(),
        list.len()
    );
    for (name, text) in [("Packages", list), ("Release", release)] {
        files.push((format!("/{APT_LISTS}/{LOCAL_LISTS}{name}"), text.clone().into()));
        files.push((format!("{FOLDER}/{name}"), text.into()));
    }
    let source = format!("deb [trusted=yes] copy:{FOLDER} ./\n");
    files.push(("/etc/apt/sources.list.d/repro-compilers.list".into(), source.into()));
    Ok(files)
}

fn package(control: &str, postinst: &str) -> io::Result<Vec<u8>> {
    let mut scripts = tar::Builder::new(Vec::new());
    for (name, text, mode) in [("control", control, 0o644), ("postinst", postinst, 0o755)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_entry_type(tar::EntryType::Regular);
        scripts.append_data(&mut header, name, text.as_bytes())?;
    }
    let no_files = tar::Builder::new(Vec::new()).into_inner()?;
    let mut deb = ar::Builder::new(Vec::new());
    for (name, content) in
        [("debian-binary", b"2.0\n".into()), ("control.tar", scripts.into_inner()?), ("data.tar", no_files)]
    {
        deb.append(&ar::Header::new(name.into(), content.len() as u64), content.as_slice())?;
    }
    deb.into_inner()
}
