//! Makes a root filesystem a whole machine's: who owns what, and the files that booting and logging in would leave.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use repro_cache::Ownership;
use repro_core::{RUNTIME_FOLDER, Result};
use repro_envs::{Environment, RuntimeOverlay};
use repro_model::RUNNER_ID;
use repro_plan::JobSpec;
use repro_sandbox::{Files, SYSTEM_COMMAND, Users};

/// As on GitHub's runners, these are writable without `sudo`.
const OF_RUNNER: &[&str] = &[
    "home/runner",
    "opt",
    "run/user/1001",
    "usr/local/bin",
    "usr/local/lib/node_modules",
    "usr/local/share/vcpkg",
    "usr/share",
];
const OF_EVERYONE: [&str; 3] = ["run/lock", "var/crash", "var/tmp"];
/// The groups that `runner` is in on GitHub, with the gids that they get if the base lacks them.
const GROUPS: [(&str, u32); 4] = [("adm", 4), ("users", 100), ("docker", 118), ("systemd-journal", 999)];
/// It is the same in every run, so that nothing which a step derives from it can differ.
const MACHINE_ID: &str = "7265706f2d72756e6e65722d30303031\n";
const DIVERSIONS: &str = "/var/lib/dpkg/diversions";
const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn users_of(spec: &JobSpec) -> Users {
    match spec.resources.ids {
        Some(ids) => Users::Range(ids),
        // A container's steps have no `sudo`, and a run of format 1 could write everywhere.
        None if spec.container.is_some() || spec.is_format_1() => Users::Shared,
        None => Users::Guarded {
            writable: OF_RUNNER
                .iter()
                .chain(&OF_EVERYONE)
                .map(|path| Path::new("/").join(path))
                .collect::<Vec<PathBuf>>(),
        },
    }
}

/// Says who owns the files of the job's layers.
pub fn ownership_of(spec: &JobSpec) -> Ownership<'static> {
    let of_runner = if spec.container.is_some() { &[] } else { OF_RUNNER };
    spec.resources.ids.map_or(Ownership::Ignored, |ids| Ownership::Real { ids, of_runner })
}

/// Adds what a runner has, and a container lacks.
pub fn boot(spec: &JobSpec, environment: &Environment, overlay: &mut RuntimeOverlay) -> Result<()> {
    overlay.write("/etc/machine-id", MACHINE_ID)?;
    overlay.stub(RUNTIME_FOLDER, true)?;
    if environment.image.is_some() {
        return Ok(());
    }
    let private = overlay.directory.join(RUNTIME_FOLDER.trim_start_matches('/'));
    fs_err::set_permissions(private, PermissionsExt::from_mode(0o700))?;
    let folders = environment.layers.iter().map(|layer| layer.folder(&environment.session));
    let folders = folders.collect::<repro_envs::Result<Vec<_>>>()?;
    let read = |path: &str| {
        let of_layer = |folder: &Path| Files::under(folder)?.read(path.as_ref(), MAX_FILE_BYTES);
        let topmost = folders.iter().rev().find_map(|folder| of_layer(folder).ok());
        String::from_utf8_lossy(&topmost.unwrap_or_default()).into_owned()
    };
    overlay.write("/etc/group", with_groups(&read("/etc/group"), spec.resources.ids.is_some()))?;
    overlay.stub("/etc/sudoers.d", true)?;

    // Packages take this folder to mean that systemd runs, and then call `systemctl` to start their services.
    overlay.stub("/run/systemd/system", true)?;
    overlay.link("/usr/sbin/policy-rc.d", "/bin/true")?;
    overlay.write(repro_services::INIT_HOOK.0, repro_services::INIT_HOOK.1)?;
    let mut diversions = read(DIVERSIONS);
    for command in repro_services::COMMANDS {
        overlay.link(command, SYSTEM_COMMAND)?;
        // dpkg then puts a package's own file aside. Older packages name it without `/usr`.
        for path in [command, command.trim_start_matches("/usr")] {
            diversions += &format!("{path}\n{path}.distrib\n:\n");
        }
    }
    overlay.write(DIVERSIONS, diversions).map_err(Into::into)
}

/// Puts `runner` into its groups, in the text of `/etc/group`.
fn with_groups(text: &str, has_range: bool) -> String {
    let mut rows: Vec<Vec<String>> =
        text.lines().map(|line| line.split(':').map(String::from).collect()).collect();
    rows.retain(|row| row.len() == 4);
    let new = |name: &str, gid: u32| vec![name.into(), "x".into(), gid.to_string(), "runner".into()];
    if !has_range {
        // A process has only the one gid, so `docker` becomes that gid's first name.
        rows.retain(|row| row[0] != "docker");
        rows.insert(0, new("docker", RUNNER_ID));
    }
    for (name, usual) in GROUPS.into_iter().filter(|_| has_range) {
        let free = (1..=usual).rev().find(|gid| rows.iter().all(|row| row[2] != gid.to_string()));
        match rows.iter_mut().find(|row| row[0] == name) {
            Some(row) if row[3].is_empty() => row[3] = "runner".into(),
            Some(row) => row[3] += ",runner",
            None => rows.extend(free.map(|gid| new(name, gid))),
        }
    }
    rows.iter().map(|row| row.join(":") + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: &str = "root:x:0:\nadm:x:4:syslog\nusers:x:100:\nother:x:999:\nrunner:x:1001:\n";

    #[test]
    fn runner_joins_its_groups_and_a_new_group_takes_a_free_gid() {
        let expected = "root:x:0:\nadm:x:4:syslog,runner\nusers:x:100:runner\nother:x:999:\nrunner:x:1001:\n\
                        docker:x:118:runner\nsystemd-journal:x:998:runner\n";
        assert_eq!(with_groups(GROUP, true), expected);
        assert_eq!(with_groups(GROUP, false), format!("docker:x:1001:runner\n{GROUP}"));
    }
}
