//! The sandbox's `timedatectl`, `swapon` and `swapoff`.

use std::io::{self, Write};
use std::path::Path;

use fs_err as fs;

use crate::arguments::Arguments;
use crate::{fault, print, require_root};

const ZONES: &str = "/usr/share/zoneinfo";
const LOCAL_ZONE: &str = "/etc/localtime";

/// Has the run's notes name something that was accepted, and has no effect.
fn note_ignored(what: &str) -> io::Result<u8> {
    let mut notes = fs::OpenOptions::new().create(true).append(true).open(repro_sandbox::IGNORED)?;
    writeln!(notes, "{what}").map(|()| 0)
}

pub fn timedatectl(words: &[String]) -> io::Result<u8> {
    let arguments =
        Arguments::parse(words, &["--no-ask-password", "--no-pager", "--property -p=", "--value"])?;
    let link = fs::read_link(LOCAL_ZONE).unwrap_or_default();
    let link = link.to_string_lossy();
    let zone = link.split_once("zoneinfo/").map_or("Etc/UTC", |(_, zone)| zone);
    match arguments.operands.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["status"] => {
            print(format!("Universal time: {}", jiff::Timestamp::now().strftime("%a %F %T UTC")))?;
            print(format!("     Time zone: {zone}"))?;
        }
        ["show"] => print(if arguments.has("--value") { zone.into() } else { format!("Timezone={zone}") })?,
        ["set-timezone", zone] => {
            require_root()?;
            let file = Path::new(ZONES).join(zone);
            if !file.is_file() || zone.starts_with('/') || zone.contains("..") {
                return Err(fault(format!(
                    "Failed to set time zone: Invalid or not installed time zone '{zone}'"
                )));
            }
            fs::remove_file(LOCAL_ZONE).ok();
            fs::os::unix::fs::symlink(file, LOCAL_ZONE)?;
            fs::write("/etc/timezone", format!("{zone}\n"))?;
        }
        [verb @ ("set-ntp" | "set-local-rtc"), _] => {
            return require_root().and_then(|()| note_ignored(&format!("timedatectl {verb}")));
        }
        [verb, ..] => {
            return Err(fault(format!(
                "repro's sandbox does not support `{verb}`, and its clock is the host's"
            )));
        }
    }
    Ok(0)
}

pub fn swap(command: &str, words: &[String]) -> io::Result<u8> {
    let known = &[
        "--all -a",
        "--bytes",
        "--noheadings",
        "--priority -p=",
        "--raw",
        "--show",
        "--summary -s",
        "--verbose -v",
    ];
    let arguments = Arguments::parse(words, known)?;
    // A listing has no lines, since the sandbox has no swap of its own.
    if arguments.operands.is_empty() && !arguments.has("--all") {
        return Ok(0);
    } else if !rustix::process::geteuid().is_root() {
        return Err(fault("Not superuser."));
    }
    // GitHub's runners have a swap file for `swapoff` to name, and this sandbox has none.
    if command == "swapon" {
        arguments.operands.iter().try_for_each(|file| fs::metadata(file).map(drop))?;
    }
    note_ignored(command)
}
