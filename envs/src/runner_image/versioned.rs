//! The tools of which several versions may be in use: Java, and those whose version a script in the sandbox chooses.

use super::tool::Tool;
use crate::base::ARCHITECTURE;

pub const JAVA_COMMANDS: [&str; 7] = ["java", "jar", "jarsigner", "javac", "javadoc", "javap", "keytool"];
/// The architecture in the names of Java's variables.
pub const JAVA_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "ARM64" } else { "X64" };

pub fn java_home(version: u32) -> String {
    format!("/usr/lib/jvm/temurin-{version}-jdk-{ARCHITECTURE}")
}

/// Returns the folder that [`java_home`] links to.
pub fn real_java_home(version: u32) -> String {
    format!("/opt/repro/tools/java-{version}{}", if version > 8 { "/lib/jvm" } else { "" })
}

pub fn java(version: u32) -> Tool {
    let home = real_java_home(version);
    Tool {
        name: format!("java-{version}"),
        conda: vec![format!("openjdk={version}")],
        commands: JAVA_COMMANDS.map(|name| format!("{home}/bin/{name}")).into(),
        finish: format!("plain_java; mkdir -p /usr/lib/jvm; ln -s {home} {}", java_home(version)),
        check: Some(format!("{}/bin/java -version", java_home(version))),
        ..Tool::default()
    }
}

/// Reads `bazel@VERSION`, `rust@VERSION` or `rust@VERSION+PART`. A part is `src`, or `std-` and a target.
pub fn named(name: &str) -> Option<Tool> {
    let (whole, part) = name.split_once('+').map_or((name, None), |(whole, part)| (whole, Some(part)));
    let (family, version) = whole.split_once('@')?;
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let package = match version {
        "stable" => family.into(),
        _ if version.split('.').all(is_number) => format!("{family}={version}"),
        _ => return None,
    };
    let is_word =
        |text: &str| text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
    let prefix = format!("/opt/repro/{family}/{version}");
    let (package, finish) = match (family, part) {
        ("bazel", None) => (package, ""),
        ("rust", None) => (package, "plain_rust"),
        ("rust", Some(part)) if is_word(part) => (format!("rust-{part}"), ""),
        _ => return None,
    };
    let path =
        part.map_or(format!("{prefix}/bin/{}", family.replace("rust", "rustc")), |_| format!("{prefix}/lib"));
    Some(Tool {
        name: name.into(),
        conda: vec![package],
        commands: vec![path],
        prefix: Some(prefix),
        finish: finish.into(),
        ..Tool::default()
    })
}
