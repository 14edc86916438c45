//! Moves a checkout into the sandbox, and notes it for the record.

use std::io;
use std::path::{Path, PathBuf};

use repro_builtins::CheckoutRequest;
use repro_cache::{Lease, hand_over};
use repro_core::{HOME, StepResult, absent_as_none};
use repro_model::Taken;
use repro_sandbox::{Files, Kind};
use rustix::fs::OFlags;

use crate::context::JobContext;
use crate::edits::lay_edits;
use crate::handler::StepContext;
use crate::inputs::{Checkout, CheckoutSite};
use crate::keep::Sources;
use crate::machine::Machine;

pub fn check_out(
    job: JobContext,
    machine: &Machine,
    request: &CheckoutRequest,
    step: &mut StepContext,
) -> StepResult<Checkout> {
    let site = CheckoutSite {
        screen: step.log.masker.screen(),
        limits: step.limits,
        mtime: job.run.started,
        origin: &machine.origin,
        needs_tree: job.outputs.record || job.kept.is_some(),
    };
    let checkout = tracing::info_span!("checkout")
        .in_scope(|| job.inputs.checkout(step.next_input(), request, &site))?;
    step.consumed.left_out.extend_from_slice(&checkout.left_out);
    if let Some(warning) = &checkout.warning {
        step.warn(warning)?;
    }
    step.print(&checkout.message)?;

    let destination = &request.destination;
    let sources = Sources { lease: job.lease, home: &machine.home, place: destination };
    match job.kept.map(|kept| kept.update_checkout(sources, checkout.tree)).transpose()?.flatten() {
        Some(update) => {
            let written = update.written.iter().chain(&update.in_git).map(PathBuf::as_path);
            machine.rights().hand_over(&Path::new(HOME).join(destination), written)?;
            step.print(&update.describe())?;
        }
        None => move_in(job, machine, request, &checkout.folder)?,
    }
    job.kept.map(|kept| kept.note_checkout(sources, checkout.tree, checkout.is_under_test)).transpose()?;
    step.take_in(Taken::Checkout {
        tree: checkout.tree,
        git_ref: checkout.git_ref.clone(),
        commit: checkout.commit.clone(),
    });
    let place = destination.to_string_lossy();
    match &step.consumed.sources {
        _ if !checkout.is_under_test => {}
        // The job started from a snapshot with edits, which this checkout has just replaced.
        Some((edited, own)) if *own == place && job.spec.start.is_some() => {
            lay_edits(
                job.lease,
                &machine.home,
                checkout.tree,
                *edited,
                destination,
                step.consumed.checkout.is_some(),
            )?;
        }
        Some(_) => {}
        None => {
            step.consumed.sources = Some((checkout.tree, place.into()));
            step.consumed.checkout.clone_from(&checkout.how);
        }
    }
    Ok(checkout)
}

fn move_in(job: JobContext, machine: &Machine, request: &CheckoutRequest, staged: &Path) -> StepResult {
    let destination = &request.destination;
    let keep_others = !request.is_clean && machine.home.metadata(&destination.join(".git")).is_ok();
    let is_new = machine.home.metadata(destination).is_err();
    // On GitHub the action runs inside the container, so what it makes belongs to the container's user.
    let owner = machine.ids_of_container();
    owner.map(|ids| hand_over(staged, ids)).transpose()?;
    place(job.lease, staged, &machine.home, destination, keep_others)?;
    if let Some((uid, gid)) = owner.filter(|_| is_new) {
        let folder = machine.home.resolve(destination, OFlags::RDONLY | OFlags::DIRECTORY)?;
        std::os::unix::fs::fchown(folder, Some(uid), Some(gid))?;
    }
    Ok(())
}

/// Moves the staged checkout to `destination`. What is there goes, unless `keep_others` is set.
fn place(lease: &Lease, staged: &Path, home: &Files, destination: &Path, keep_others: bool) -> StepResult {
    let discarded = lease.directory("replaced")?;
    let staged = Files::under(staged)?;
    let mut count = 0;
    let mut discard = |path: &Path| {
        count += 1;
        let (parent, name) = home.parent_of(path)?;
        io::Result::Ok(rustix::fs::renameat(
            parent,
            name,
            rustix::fs::CWD,
            discarded.join(count.to_string()),
        )?)
    };
    home.create_directory(destination)?;
    if !keep_others {
        home.list(destination)?.iter().try_for_each(|(name, _)| discard(&destination.join(name)))?;
    }
    let mut pending = vec![PathBuf::new()];
    while let Some(folder) = pending.pop() {
        let from = staged.create_directory(&folder)?;
        let to = home.create_directory(&destination.join(&folder))?;
        for (name, kind) in staged.list(&folder)? {
            let target = destination.join(&folder).join(&name);
            match absent_as_none(home.kind(&target))? {
                Some(Kind::Directory) if kind == Kind::Directory && name != ".git" => {
                    pending.push(folder.join(name));
                    continue;
                }
                Some(_) => discard(&target)?,
                None => {}
            }
            rustix::fs::renameat(&from, &name, &to, &name).map_err(io::Error::from)?;
        }
    }
    Ok(())
}
