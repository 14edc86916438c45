//! `repro doctor`

use std::process::Command;

use indicatif::HumanBytes;
use repro_cache::Store;
use repro_core::gpus::{GpuDriver, oldest_driver_for};
use repro_envs::mirror_check::{self, Checked};
use repro_envs::{Sources, Spec};
use repro_git::WORKFLOWS;
use repro_plan::Plan;
use repro_sandbox::{NoRange, Stage};
use serde::Serialize;
use serde_json::json;

use crate::args::Global;
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::ui::{self, DIM, GREEN, Out, RED, YELLOW, paint, plain};
use crate::users::{self, OneId};
use crate::{settings, setup};

/// The first Linux with `mount_setattr`, which is the newest call that the sandbox makes.
const MIN_LINUX: (u32, u32) = (5, 12);
/// The first git that reads settings from `GIT_CONFIG_*` variables.
const MIN_GIT: (u32, u32) = (2, 31);
/// The disk space that building one base layer, and its copy with owners, takes at its peak.
const MIN_FREE_BYTES: u64 = 4 << 30;

#[derive(Serialize)]
struct Check {
    name: String,
    /// Whether the check passed, or `None` if an earlier failure kept it from being tried.
    ok: Option<bool>,
    detail: String,
    remedy: Option<String>,
    /// Whether something is amiss that a build may get by without.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    warning: bool,
}

impl Check {
    fn new(name: impl ToString, ok: bool, detail: impl ToString, remedy: &str) -> Self {
        Self {
            name: name.to_string(),
            ok: Some(ok),
            detail: detail.to_string(),
            remedy: (!ok).then(|| remedy.into()),
            warning: false,
        }
    }
}

pub fn run(global: &Global) -> Exit {
    let store = settings::store();
    let mut checks = vec![linux(), git(), storage(&store)];
    checks.extend(sandbox(store.as_ref().ok())?);
    checks.push(ids());
    let plan = plan(global);
    checks.extend(gpus(plan.as_ref()));
    checks.extend(mirrors(plan.as_ref()));
    let ok = checks.iter().all(|check| check.ok == Some(true));
    if global.json {
        Out::Stdout.json(&json!({"ok": ok, "checks": checks}));
    } else {
        print(&checks);
    }
    Ok(if ok { SUCCESS } else { FAILED })
}

/// Plans the project, if there is one here. Planning reads all files of the folder, which may be a whole home folder.
fn plan(global: &Global) -> Option<Plan> {
    let has_workflows = !global.workflows.is_empty() || setup::project().ok()?.root.join(WORKFLOWS).is_dir();
    has_workflows.then(|| setup::plan(global, &Default::default()).ok())?
}

fn print(checks: &[Check]) {
    let row = |check: &Check| {
        let verdict = match check.ok {
            Some(true) if check.warning => paint(YELLOW, "warning"),
            Some(true) => paint(GREEN, "ok"),
            Some(false) => paint(RED, "failed"),
            None => paint(DIM, "not tried"),
        };
        vec![verdict, check.name.clone(), plain(&check.detail)]
    };
    Out::Stdout.line(ui::table(&checks.iter().map(row).collect::<Vec<_>>(), ""));
    for (check, remedy) in checks.iter().filter_map(|check| Some((check, check.remedy.as_ref()?))) {
        let colour = if check.ok == Some(true) { YELLOW } else { RED };
        Out::Stdout.line(format!("\n{} {remedy}", paint(colour, &format!("{}:", check.name))));
    }
}

/// Reads the first two numbers in `text`.
fn version(text: &str) -> Option<(u32, u32)> {
    let mut numbers =
        text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    numbers.next().zip(numbers.next())
}

fn linux() -> Check {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let remedy = format!("upgrade to Linux {}.{} or later", MIN_LINUX.0, MIN_LINUX.1);
    Check::new("Linux", version(&release) >= Some(MIN_LINUX), release, &remedy)
}

fn git() -> Check {
    let _span = tracing::debug_span!("git_version").entered();
    let output = Command::new("git").arg("--version").output();
    let text =
        output.map_or("not found".into(), |output| String::from_utf8_lossy(&output.stdout).trim().to_owned());
    let remedy = format!("install git {}.{} or later", MIN_GIT.0, MIN_GIT.1);
    Check::new("git", version(&text) >= Some(MIN_GIT), text.trim_start_matches("git version "), &remedy)
}

fn storage(store: &repro_core::Result<Store>) -> Check {
    let remedy =
        format!("set REPRO_HOME to a folder that you can write, with {} free", HumanBytes(MIN_FREE_BYTES));
    match store {
        Ok(store) => {
            let free = rustix::fs::statvfs(store.root()).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
            let detail = format!("{}, {} free", store.root().display(), HumanBytes(free));
            Check::new("store", free >= MIN_FREE_BYTES, detail, &remedy)
        }
        Err(error) => Check::new("store", false, error, &remedy),
    }
}

/// Says which kind of users sandboxes get. One id is no failure, so its remedy is only advice.
fn ids() -> Check {
    const GAIN: &str = "with a range of ids, root owns the system, and `useradd`, `sudo -u`, `chown` and servers that \
                        change their user work as on GitHub.";
    let (cause, how) = match users::outcome() {
        Some(Ok(ids)) => {
            return Check::new("users", true, format!("a range of ids, from {}", ids.uids.first), "");
        }
        Some(Err(OneId::Lacking(cause))) => (
            cause.to_string(),
            match cause {
                NoRange::NotListed { .. } => {
                    "Install `uidmap`, and run `sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 \
                     $USER` with numbers that /etc/subuid does not list yet."
                }
                NoRange::NotInstalled(_) => "Install `uidmap`, which Fedora calls `shadow-utils`.",
                NoRange::ConfinedRoot => {
                    "Give root a line in /etc/subuid and /etc/subgid, of ids that this container has."
                }
                NoRange::Refused(_) => "Check that `unshare --map-auto true` works.",
            },
        ),
        Some(Err(OneId::Chosen)) | None => ("REPRO_USERS asks for it".into(), "Unset REPRO_USERS."),
    };
    Check {
        remedy: Some(format!("{GAIN} {how}")),
        ..Check::new("users", true, format!("one id, since {cause}"), "")
    }
}

/// Checks that NVIDIA's driver can run the CUDA of each of the project's cells. A machine without GPUs
/// passes.
fn gpus(plan: Option<&Plan>) -> Vec<Check> {
    let driver = match GpuDriver::find() {
        Ok(Some(driver)) => driver,
        Ok(None) => return vec![Check::new("GPUs", true, "none", "")],
        Err(fault) => {
            return vec![Check::new(
                "GPUs",
                false,
                fault,
                "install NVIDIA's driver, and run `sudo ldconfig`",
            )];
        }
    };
    let cards: Vec<&str> = driver.cards.iter().map(|card| card.model.as_str()).collect();
    let own = Check::new("GPUs", true, format!("{}, driver {}", cards.join(", "), driver.version), "");
    let wanted = plan.map(Plan::cuda_versions).unwrap_or_default();
    let check = |(major, cell): (u32, String)| {
        let oldest @ (first, second) = oldest_driver_for(major)?;
        let detail = format!("{cell} needs driver {first}.{second} or later");
        let remedy = "upgrade the driver, or give the cell an older CUDA. It compiles all the same";
        Some(Check::new(format!("CUDA {major}"), version(&driver.version) >= Some(oldest), detail, remedy))
    };
    [own].into_iter().chain(wanted.into_iter().filter_map(check)).collect()
}

/// Checks the servers that a first build of the project will use. Outside a project, those are `ubuntu-latest`'s.
fn mirrors(plan: Option<&Plan>) -> Vec<Check> {
    let cells = plan.map_or_else(
        || vec![Spec { labels: vec!["ubuntu-latest".into()], ..Spec::default() }],
        Plan::specs_on_bases,
    );
    let has_images = plan.is_some_and(Plan::has_images);
    let checked = Sources::discover()
        .and_then(|sources| mirror_check::check(&repro_core::HTTP, &sources.adopt(), &cells, has_images));
    let check = |Checked { name, address, fault, is_fatal, advice }| Check {
        name,
        ok: Some(!is_fatal),
        warning: !is_fatal && advice.is_some(),
        detail: fault.map_or(address.clone(), |fault| format!("{address}: {fault}")),
        remedy: advice,
    };
    match checked {
        Ok(all) => all.into_iter().map(check).collect(),
        Err(fault) => vec![Check::new("mirrors", false, fault, "correct that setting")],
    }
}

/// Starts a real sandbox on the store's filesystem.
fn sandbox(store: Option<&Store>) -> repro_core::Result<Vec<Check>> {
    let untried = |stage: Stage| Check {
        name: stage.to_string(),
        ok: None,
        detail: String::new(),
        remedy: None,
        warning: false,
    };
    let Some(store) = store else { return Ok(Stage::ALL.map(untried).into()) };
    let _span = tracing::info_span!("probe_sandbox").entered();
    let failure = match repro_sandbox::probe(&store.lease()?.directory("probe")?) {
        Ok(()) => None,
        Err(repro_sandbox::Error::Setup { stage, cause }) => Some((stage, cause)),
        Err(other) => return Err(other.into()),
    };
    let setting = |name: &str| {
        fs_err::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default().trim().to_owned()
    };
    let check = |stage| match &failure {
        Some((failed, cause)) if stage == *failed => {
            Check::new(stage, false, cause, &remedy(stage, &setting))
        }
        Some((failed, _)) if stage > *failed => untried(stage),
        _ => Check::new(stage, true, "", ""),
    };
    Ok(Stage::ALL.map(check).into())
}

const IN_A_CONTAINER: &str = "If this is a container, start it with `--security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, and put REPRO_HOME on a volume.";

/// Says how to fix a failed stage. `setting` reads a kernel setting by its path below `/proc/sys`.
fn remedy(stage: Stage, setting: &dyn Fn(&str) -> String) -> String {
    let limit = match stage {
        Stage::UserNamespace | Stage::Sudo => "user",
        Stage::MountNamespace => "mnt",
        Stage::PidNamespace => "pid",
        Stage::IpcNamespace => "ipc",
        Stage::UtsNamespace => "uts",
        Stage::NetworkNamespace => "net",
        _ => "",
    };
    match stage {
        _ if setting(&format!("user/max_{limit}_namespaces")).parse().is_ok_and(|most: u64| most < 2) => {
            format!("the kernel's limit is too low. Run `sudo sysctl user.max_{limit}_namespaces=15000`.")
        }
        Stage::UserNamespace if setting("kernel/unprivileged_userns_clone") == "0" => {
            "they are for root only. Run `sudo sysctl kernel.unprivileged_userns_clone=1`.".into()
        }
        Stage::UserNamespace | Stage::MountNamespace
            if setting("kernel/apparmor_restrict_unprivileged_userns") == "1" =>
        {
            let program = std::env::current_exe().unwrap_or_default();
            format!(
                "AppArmor restricts user namespaces, as Ubuntu does since 23.10. Put this in /etc/apparmor.d/repro:\n\n  \
                 abi <abi/4.0>,\n  profile repro {program:?} flags=(unconfined) {{ userns, }}\n\n\
                 and run `sudo apparmor_parser -r /etc/apparmor.d/repro`. On a machine that is thrown away, as in \
                 CI, `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` is enough."
            )
        }
        Stage::Overlay => {
            "set REPRO_HOME to a folder on a local ext4, XFS or Btrfs filesystem: NFS, FUSE and another \
            overlay cannot hold one. If the kernel lacks the filesystem, run `sudo modprobe overlay`."
                .into()
        }
        Stage::Sudo => format!("it needs nested user namespaces and CONFIG_SECCOMP_FILTER. {IN_A_CONTAINER}"),
        _ => format!(
            "something around this process forbids it, such as a chroot or a security profile. {IN_A_CONTAINER}"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_follows_the_kernels_settings() {
        for (stage, name, value, advice) in [
            (Stage::UserNamespace, "kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            (Stage::MountNamespace, "kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            (Stage::UserNamespace, "kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
            (Stage::PidNamespace, "user/max_pid_namespaces", "0", "user.max_pid_namespaces=15000"),
            (Stage::Proc, "", "", "systempaths=unconfined"),
        ] {
            let setting = |asked: &str| if asked == name { value.into() } else { String::new() };
            assert!(remedy(stage, &setting).contains(advice), "{stage}");
        }
    }
}
