//! What a runner's labels say about its operating system and processor.

use crate::{Diagnostic, Span};

/// The labels of GitHub's standard Linux runners, and the usual ones of its other systems.
const HOSTED: [&str; 10] = [
    "ubuntu-latest",
    "ubuntu-slim",
    "ubuntu-22.04",
    "ubuntu-24.04",
    "ubuntu-26.04",
    "ubuntu-22.04-arm",
    "ubuntu-24.04-arm",
    "ubuntu-26.04-arm",
    "macos-latest",
    "windows-latest",
];
const RETIRED: [&str; 3] = ["ubuntu-16.04", "ubuntu-18.04", "ubuntu-20.04"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X64,
    Arm64,
}

impl Arch {
    /// The processor that this program was built for.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X64 };

    /// Returns the name as `runner.arch` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X64 => "X64",
            Self::Arm64 => "ARM64",
        }
    }
}

/// Says why a cell with these `runs-on` labels cannot run on a Linux machine with this processor.
pub fn why_not_runnable(labels: &[String], host: Arch) -> Option<String> {
    let labels: Vec<String> =
        labels.iter().map(|label| label.to_lowercase().replace("x86_64", "x64")).collect();
    let words =
        || labels.iter().flat_map(|label| label.split(|letter: char| !letter.is_ascii_alphanumeric()));
    let system =
        words().find_map(|word| match word.trim_end_matches(|letter: char| letter.is_ascii_digit()) {
            "macos" | "mac" | "osx" | "darwin" | "xcode" => Some("macOS"),
            "windows" | "win" => Some("Windows"),
            "freebsd" => Some("FreeBSD"),
            _ => None,
        });
    if let Some(system) = system {
        return Some(format!("needs {system}"));
    }
    let named = words().find_map(|word| match word {
        "arm" | "arm64" | "aarch64" => Some("ARM64"),
        "x64" | "amd64" => Some("X64"),
        "arm32" | "armv7" | "armhf" => Some("ARM32"),
        "ppc64le" | "ppc64" => Some("POWER"),
        "s390x" => Some("s390x"),
        "riscv" | "riscv64" => Some("RISC-V"),
        _ => None,
    });
    // GitHub's own Ubuntu runners are X64 unless their label says otherwise.
    let wanted =
        named.or_else(|| labels.iter().any(|label| label.starts_with("ubuntu-")).then_some("X64"))?;
    (wanted != host.name()).then(|| format!("needs another processor: {wanted}, not {}", host.name()))
}

/// Warns of a label that looks like one of GitHub's, and that none of GitHub's runners has.
pub fn check_labels(labels: &[String], span: Span) -> Option<Diagnostic> {
    // Only a team's own runners are chosen by several labels.
    let [written] = labels else { return None };
    let label = written.to_lowercase();
    let never_starts = |cause: String| {
        Diagnostic::warning(span, format!("{cause}, so the job starts there only on a runner of your own"))
    };
    if RETIRED.contains(&label.as_str()) {
        return Some(never_starts(format!("GitHub has retired the label `{written}`")));
    }
    // Teams name their larger runners like `ubuntu-latest-8-cores`.
    let is_known = HOSTED.iter().any(|hosted| {
        label
            .strip_prefix(hosted)
            .is_some_and(|rest| rest.is_empty() || rest.contains(|it: char| it.is_ascii_digit()))
    });
    let looks_hosted = label.starts_with("ubuntu") || crate::nearest(&label, HOSTED).is_some();
    (looks_hosted && !is_known).then(|| {
        never_starts(format!("GitHub has no runner with the label `{written}`")).suggest(&label, HOSTED)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_that_github_lacks_get_a_warning() {
        for (labels, expected) in [
            ("ubuntu-lastest", Some("has no runner")),
            ("windos-latest", Some("has no runner")),
            ("ubuntu-23.10", Some("has no runner")),
            ("ubuntu-latest-arm", Some("has no runner")),
            ("ubuntu-20.04", Some("has retired")),
            ("Ubuntu-Latest", None),
            ("ubuntu-24.04-arm", None),
            ("ubuntu-latest-8-cores", None),
            ("self-hosted ubuntu-20.04", None),
            ("gpu", None),
        ] {
            let list: Vec<String> = labels.split(' ').map(String::from).collect();
            let message = check_labels(&list, Span::default()).map(|warning| warning.message);
            assert_eq!(message.is_some(), expected.is_some(), "{labels}");
            assert!(message.unwrap_or_default().contains(expected.unwrap_or_default()), "{labels}");
        }
    }

    #[test]
    fn labels_decide_where_a_cell_runs() {
        let processor = |pair| Some(format!("needs another processor: {pair}"));
        for (labels, host, reason) in [
            ("ubuntu-latest", Arch::X64, None),
            ("self-hosted", Arch::Arm64, None),
            ("self-hosted farm linux.x86_64.gpu", Arch::X64, None),
            ("ubuntu-24.04-arm", Arch::Arm64, None),
            ("macos-10.15", Arch::X64, Some("needs macOS".into())),
            ("self-hosted Windows X64", Arch::X64, Some("needs Windows".into())),
            ("windows-11-arm", Arch::X64, Some("needs Windows".into())),
            ("ubuntu-24.04-arm", Arch::X64, processor("ARM64, not X64")),
            ("ubuntu-22.04", Arch::Arm64, processor("X64, not ARM64")),
            ("self-hosted linux ppc64le", Arch::X64, processor("POWER, not X64")),
        ] {
            let labels: Vec<String> = labels.split(' ').map(String::from).collect();
            assert_eq!(why_not_runnable(&labels, host), reason, "{labels:?}");
        }
    }
}
