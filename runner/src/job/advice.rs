//! Explains failures that GitHub would not have had: a command that is missing, or a push to `origin`.

use std::io;

use repro_envs::Compiler;

use super::Job;
use crate::git::ORIGIN_MOUNT;

/// Commands whose package has another name, or does not come from apt.
const PROVIDERS: &[(&[&str], &str, &str)] = &[
    (&["7z", "7za"], "apt", "p7zip-full"),
    (&["convert", "magick"], "apt", "imagemagick"),
    (&["dot"], "apt", "graphviz"),
    (&["genhtml"], "apt", "lcov"),
    (&["ip", "ss"], "apt", "iproute2"),
    (&["java", "javac"], "apt", "default-jdk-headless"),
    (&["mpirun", "mpiexec", "mpicc", "mpicxx"], "apt", "libopenmpi-dev"),
    (&["msgfmt", "envsubst"], "apt", "gettext"),
    (&["mvn"], "apt", "maven"),
    (&["ping"], "apt", "iputils-ping"),
    (&["protoc"], "apt", "protobuf-compiler"),
    (&["ssh", "scp", "ssh-keygen"], "apt", "openssh-client"),
    (&["xvfb-run", "Xvfb"], "apt", "xvfb"),
    (&["node", "npm", "npx"], "conda", "nodejs"),
    (&["cargo", "rustc"], "conda", "rust"),
    (&["conda"], "conda", "conda"),
    (&["go"], "conda", "go"),
    (&["pwsh"], "conda", "powershell"),
    (&["uv", "uvx"], "conda", "uv"),
    (&["yarn"], "conda", "yarn"),
    (&["pytest"], "pip", "pytest"),
    (&["sphinx-build"], "pip", "sphinx"),
];

impl Job<'_> {
    pub(super) fn advise(&mut self, step: usize) -> io::Result<()> {
        let tail = self.log.tail();
        if tail.contains(&format!("failed to push some refs to '{ORIGIN_MOUNT}'")) {
            return self
                .log
                .line(step, "hint: `origin` is a read-only copy, so that a local run never publishes");
        }
        let Some(command) = tail.lines().rev().find_map(missing_command) else { return Ok(()) };
        let line =
            known_line(command).or_else(|| self.apt_has(command).then(|| format!("apt = [\"{command}\"]")));
        let advice = match line {
            Some(line) => format!("add `{line}` under [[env]] in repro.toml"),
            None => "add its package to `apt`, `conda` or `pip` under [[env]] in repro.toml".into(),
        };
        self.log.line(step, &format!("hint: to get `{command}`, {advice}"))
    }

    fn apt_has(&self, package: &str) -> bool {
        let (files, folder) = (self.machine.sandbox.files(), std::path::Path::new("/var/lib/apt/lists"));
        let mut lists = files.list(folder).into_iter().flatten().map(|(name, _)| folder.join(name));
        lists.any(|list| {
            let lines = files.open(&list).into_iter().flat_map(|file| {
                io::BufRead::split(io::BufReader::new(io::Read::take(file, 1 << 28)), b'\n')
            });
            lines
                .map_while(Result::ok)
                .any(|line| line.strip_prefix(b"Package: ") == Some(package.as_bytes()))
        })
    }
}

/// Reads the complaints of bash, dash, sudo and make.
fn missing_command(line: &str) -> Option<&str> {
    let of_make = || line.strip_prefix("make")?.strip_suffix(": No such file or directory");
    let start =
        line.strip_suffix(": command not found").or(line.strip_suffix(": not found")).or_else(of_make)?;
    let command = start.rsplit([' ', ':']).next()?;
    (!command.is_empty() && !command.contains('/')).then_some(command)
}

fn known_line(command: &str) -> Option<String> {
    match Compiler::named(command) {
        Some(Compiler::Gcc(version)) => Some(format!("gcc = \"{version}\"")),
        Some(Compiler::Clang(version)) => Some(format!("clang = \"{version}\"")),
        _ if command == "nvcc" => Some("cuda = \"12.6\"".into()),
        _ => {
            let provider = PROVIDERS.iter().find(|(commands, ..)| commands.contains(&command));
            provider.map(|(_, key, package)| format!("{key} = [\"{package}\"]"))
        }
    }
}
