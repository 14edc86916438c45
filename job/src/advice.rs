//! Explains failures that GitHub would not have had: a command that is missing, a push to `origin`, git
//! in vcpkg's folder before it is fetched, or the lack of real users.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use repro_envs::{Compiler, UNFETCHED_VCPKG};
use repro_git::ORIGIN_MOUNT;
use repro_plan::JobSpec;
use repro_sandbox::Files;

const MAX_LIST_BYTES: u64 = 256 << 20;

const ABOUT_USERS: [&str; 9] =
    ["adduser", "chgrp", "chown", "postgres", "runuser", "setgid", "setuid", "su", "useradd"];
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

/// `tail` is the end of a failed step's log.
pub fn explain(tail: &str, files: &Files) -> Option<String> {
    if tail.contains(&format!("failed to push some refs to '{ORIGIN_MOUNT}'")) {
        return Some("`origin` is a read-only copy, so that a local run never publishes".into());
    }
    if tail.contains(UNFETCHED_VCPKG) {
        return Some("repro fetches vcpkg when it is first called: run `vcpkg version` before git".into());
    }
    let command = tail.lines().rev().find_map(missing_command)?;
    let line =
        known_line(command).or_else(|| apt_has(command, files).then(|| format!("apt = [\"{command}\"]")));
    let advice = match line {
        Some(line) => format!("add `{line}` under [[env]] in repro.toml"),
        None => "add its package to `apt`, `conda` or `pip` under [[env]] in repro.toml".into(),
    };
    Some(format!("to get `{command}`, {advice}"))
}

/// Explains a failure that may come from the kind of the sandbox's users.
pub fn explain_users(tail: &str, script: &str, spec: &JobSpec) -> Option<String> {
    if spec.resources.ids.is_some() || spec.is_format_1() {
        None
    } else if tail.contains("Read-only file system") && spec.container.is_none() {
        Some("only `sudo` may change the system's folders. With one id that includes what `sudo` has moved or \
              created there, until `sudo chown` gives it to `runner`".into())
    } else {
        // What a step does to users shows in its script, or else in what a package's scripts print.
        let names_users = |text: &str| {
            let mut words = text.split(|letter: char| !letter.is_alphanumeric());
            words.any(|word| ABOUT_USERS.contains(&word))
                || text.contains("sudo -u")
                || text.contains("user id")
        };
        (names_users(script) || names_users(tail)).then(|| {
            "this sandbox has one id for all its users, so no file is closed to any of them and a change of user or \
             owner only pretends. `repro doctor` says how to get real users"
                .into()
        })
    }
}

fn apt_has(package: &str, files: &Files) -> bool {
    let folder = Path::new("/var/lib/apt/lists");
    let names = files.list(folder).unwrap_or_default();
    names.iter().filter_map(|(name, _)| files.open(&folder.join(name)).ok()).any(|list| {
        let mut lines = BufReader::new(list.take(MAX_LIST_BYTES)).split(b'\n').map_while(Result::ok);
        lines.any(|line| line.strip_prefix(b"Package: ") == Some(package.as_bytes()))
    })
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
