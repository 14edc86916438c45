//! The folder that has a wrapper for each compiler of `/usr/bin`, and for no other, since scripts ask which there are.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_sandbox::Files;

pub struct Wrappers {
    folder: PathBuf,
    /// The program that each wrapper hands its compiler to.
    launcher: String,
    /// The script under each name. `None` stands for a plain link to the compiler.
    present: BTreeMap<String, Option<String>>,
}

impl Wrappers {
    pub fn new(folder: PathBuf, launcher: String) -> io::Result<Self> {
        fs::create_dir(&folder)?;
        Ok(Self { folder, launcher, present: BTreeMap::new() })
    }

    /// `layers` identifies the compilers' layers. Without it the wrappers become links, so that a build folder which has
    /// their paths goes on working.
    pub fn refresh(&mut self, files: &Files, layers: Option<&String>) -> io::Result<()> {
        let mut wanted = BTreeMap::new();
        for (name, _) in files.list("/usr/bin".as_ref()).unwrap_or_default() {
            let Some(name) = name.to_str().filter(|name| is_compiler(name)) else { continue };
            let Ok(compiler) = files.metadata(format!("/usr/bin/{name}").as_ref()) else { continue };
            // A tool that knows a compiler by its file's content must see another file for another compiler.
            let script = |layers| {
                format!(
                    "#!/bin/sh\n# {layers} {}\nexec {} /usr/bin/{name} \"$@\"\n",
                    compiler.len(),
                    self.launcher
                )
            };
            wanted.insert(name.to_owned(), layers.map(script));
        }
        for name in self.present.keys().filter(|name| !wanted.contains_key(*name)) {
            fs::remove_file(self.folder.join(name))?;
        }
        for (name, script) in wanted.iter().filter(|(name, script)| self.present.get(*name) != Some(script)) {
            let path = self.folder.join(name);
            match script {
                Some(script) => replace_file(&path, script)?,
                None => replace(&path, |new| fs::os::unix::fs::symlink(format!("/usr/bin/{name}"), new))?,
            }
        }
        self.present = wanted;
        Ok(())
    }
}

/// Whether this is a name such as `cc`, `g++-12` or `x86_64-linux-gnu-gcc`. It is then safe in a script, too.
fn is_compiler(name: &str) -> bool {
    let is_version = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let plain = name.rsplit_once('-').filter(|(_, end)| is_version(end)).map_or(name, |(start, _)| start);
    let (target, program) = plain.rsplit_once('-').unwrap_or(("", plain));
    let is_target = target.contains('-')
        && target.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ["cc", "c++", "gcc", "g++", "clang", "clang++"].contains(&program) && (target.is_empty() || is_target)
}

/// Writes an executable file. A step in the background sees the old one or the new one, and never a part.
pub fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    replace(path, |new| {
        fs::write(new, text)?;
        fs::set_permissions(new, PermissionsExt::from_mode(0o755))
    })
}

fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let new = path.with_file_name(".new");
    create(&new)?;
    fs::rename(new, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drivers_of_c_and_cpp_are_wrapped() {
        for name in ["cc", "c++", "g++-12", "clang++-6.0", "x86_64-linux-gnu-gcc-14", "arm-none-eabi-g++"] {
            assert!(is_compiler(name), "{name}");
        }
        for name in
            ["gcc-ar-12", "clang-tidy", "c++filt", "c99-gcc", "musl-gcc", "gfortran", "a-$(b)-gcc", "ccache"]
        {
            assert!(!is_compiler(name), "{name}");
        }
    }
}
