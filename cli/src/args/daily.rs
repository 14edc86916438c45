//! The options and commands for working among a cell's kept files.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::{SELECTOR, Secrets, Situation, Steps};

pub const FRESH: &str = "Drop the cell's kept files first";
pub const REUSE_NEEDS: &str = "Take the outputs and artifacts of the needed jobs from their last green runs";

#[derive(Args)]
pub struct Watch {
    #[arg(long, value_name = "SELECTOR", help = SELECTOR, conflicts_with_all = ["given", "files", "rev"])]
    pub cell: String,
    /// Leave out the jobs that the cell needs
    #[arg(long)]
    pub no_needs: bool,
    #[arg(long, help = REUSE_NEEDS, conflicts_with = "no_needs")]
    pub reuse_needs: bool,
    /// Run this in the place of the cell's tests
    #[arg(last = true)]
    pub command: Vec<String>,
    #[command(flatten)]
    pub steps: Steps,
    #[command(flatten)]
    pub situation: Situation,
}

#[derive(Args)]
pub struct Cp {
    /// A run, and a file or a folder in its sandbox. A relative path starts at the workspace
    #[arg(value_name = "RUN:PATH", value_parser = source)]
    pub source: (String, PathBuf),
    /// The name of the copy, or a folder to put it in
    #[arg(value_name = "DEST", value_hint = ValueHint::AnyPath)]
    pub destination: PathBuf,
    #[command(flatten)]
    pub secrets: Secrets,
    #[command(flatten)]
    pub devices: super::Devices,
}

fn source(text: &str) -> Result<(String, PathBuf), &'static str> {
    // A run's address has colons of its own, up to its port.
    let after_host =
        text.split_once("://").and_then(|(scheme, rest)| Some(scheme.len() + 3 + rest.find('/')?));
    let start = after_host.filter(|_| text.starts_with("http")).unwrap_or(0);
    let colon = text[start..].find(':').map(|colon| start + colon);
    let parts = colon.map(|colon| (&text[..colon], &text[colon + 1..]));
    let (run, path) = parts
        .filter(|(run, path)| !run.is_empty() && !path.is_empty())
        .ok_or("expected RUN:PATH, such as last:build/report.xml")?;
    Ok((run.into(), path.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_split_at_the_first_colon_after_the_run() {
        let cases = [
            ("last:/tmp/a:b", Some(("last", "/tmp/a:b"))),
            ("red.repro:core", Some(("red.repro", "core"))),
            ("https://ci.test:8443/runs/1f:core", Some(("https://ci.test:8443/runs/1f", "core"))),
            ("last", None),
            ("last:", None),
        ];
        for (text, expected) in cases {
            assert_eq!(source(text).ok(), expected.map(|(run, path)| (run.into(), path.into())), "{text}");
        }
    }
}
