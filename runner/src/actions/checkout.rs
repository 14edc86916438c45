//! `actions/checkout`.

use std::io;
use std::path::{Path, PathBuf};

use repro_cache::Lease;
use repro_model::{CheckoutOptions, Digest, SourceCheckout, Submodules, Taken};
use repro_sandbox::{Files, Kind};

use super::{Action, Post, Role};
use crate::Error;
use crate::git::{Address, Cloner, ORIGIN_MOUNT, Upstream};
use crate::github::{HOME, short_ref};
use crate::glob::absent_as_none;
use crate::job::{ActionStep, StepError, StepResult};

pub struct Checkout;

impl Action for Checkout {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "repository",
            "ref",
            "token",
            "path",
            "clean",
            "fetch-depth",
            "fetch-tags",
            "submodules",
            "lfs",
            "sparse-checkout",
            "sparse-checkout-cone-mode",
            "github-server-url",
            // These change only what is downloaded or shown, or concern credentials, which are never kept.
            "filter",
            "show-progress",
            "set-safe-directory",
            "persist-credentials",
        ]
    }

    fn role(&self) -> Role {
        Role::Checkout
    }

    fn run(&self, step: &mut ActionStep) -> StepResult<Option<Post>> {
        let destination = destination(step.workspace(), step.input("path"))?;
        let (request, lease, limits) = (step.request(), step.lease(), step.limits());
        let (source, trigger) = (request.source, &request.cell.workflow.trigger);
        let should_stop = || limits.stop().is_some();
        let [own_name, default_server, default_token] =
            ["repository", "server_url", "token"].map(|name| step.github(name));
        let (name, server) =
            (step.input_or("repository", &own_name), step.input_or("github-server-url", &default_server));
        // The run's own token goes only to the run's own server.
        let token =
            step.input_or("token", if server == default_server { &default_token } else { "" }).to_owned();
        let address = Address::parse(&format!("{}/{name}", server.trim_end_matches('/')))
            .filter(|_| name.split('/').filter(|part| !part.is_empty()).count() == 2)
            .ok_or_else(|| {
                StepError::failed(format!("`{name}` on `{server}` is not a repository: write OWNER/NAME"))
            })?;

        // The working tree stands for a pull request's head, wherever that lives.
        let is_own =
            [&own_name, trigger.own_head("repo/full_name")].iter().any(|own| own.eq_ignore_ascii_case(name));
        match step.recorded().next() {
            Some(Taken::Checkout { tree, git_ref, commit }) => {
                let staged = lease.directory("checkout")?;
                lease.copy_tree(*tree, &staged, step.started().into())?;
                step.print(&format!(
                    "Checked out {name} at {commit:.10} {}, from the record",
                    short_ref(git_ref)
                ))?;
                finish(step, &staged, &destination, (*tree, git_ref, commit))?;
                let checkout = request.repeat.and_then(|repeat| repeat.of.inputs.checkout.as_ref());
                if is_own && commit == checkout.map_or(&source.revision.sha, |checkout| &checkout.commit) {
                    step.note_sources(*tree, &destination, checkout.cloned())?;
                }
                if step.files().metadata("/bin/sh".as_ref()).is_err() {
                    return Ok(None);
                }
                // What a record holds is not for the host's git to read.
                let refresh = r#"cd ~/"$1"; git update-index -q --ignore-submodules --refresh > /dev/null 2>&1 || true"#;
                return step.run_by("sh", refresh, &[&destination.to_string_lossy()]).map(|()| None);
            }
            _ if is_own && request.repeat.is_some() => {
                return Err(StepError::failed("the run's record has no checkout for this step"));
            }
            _ => {}
        }
        let origin = request.runner.plan.project.origin.clone().filter(|_| is_own);
        let address = origin.clone().unwrap_or(address);
        let token = Some(token).filter(|token| !token.is_empty());
        let git_ref = step.input("ref");
        let found = if is_own {
            source.find(trigger, git_ref)?
        } else if request.runner.options.pins.policy.offline {
            return Err(StepError::failed(format!("{name} cannot be fetched offline")));
        } else {
            let address = address.through(&request.runner.options.network.hosts);
            let upstream = Upstream::remote(address, token.clone(), &should_stop)?;
            upstream.find(git_ref).map(|wanted| (upstream, wanted))
        };
        let (upstream, wanted) = found.ok_or_else(|| {
            let unpushed =
                if is_own { ". Only what is on `origin` counts: push or fetch it first" } else { "" };
            StepError::failed(format!("{name} has no branch, tag or full commit id `{git_ref}`{unpushed}"))
        })?;

        let options = options(step)?;
        let written = &Default::default();
        let cloner = Cloner {
            lease,
            options: &options,
            mtime: step.started().into(),
            written,
            token: token.as_deref().map(|token| (server.trim_end_matches('/'), token)),
            should_stop: &should_stop,
            has_server: !is_own || origin.is_some(),
        };
        // The store must not get a file that holds a secret.
        let is_storable = is_own && step.screen().is_empty();
        let root = &request.runner.plan.project.root;
        let stored = is_storable.then(|| cloner.through_store(&upstream, &wanted, &address, root, &limits));
        let (staged, tree) = match stored.transpose()?.flatten() {
            Some(stored) => stored,
            None => {
                let staged = lease.directory("checkout")?;
                cloner.clone(&upstream, &wanted, &address, is_own.then_some(ORIGIN_MOUNT), &staged)?;
                let tree = step.keep_folder(&staged, &Path::new(HOME).join(&destination))?;
                cloner.refresh().map(|()| (staged, tree))?
            }
        };
        match is_own.then(|| source.write_origin(trigger, step.origin_directory(), &should_stop)) {
            Some(Err(error @ Error::Git { .. })) => {
                step.warn(&format!("steps cannot fetch from `origin`: {error}"))?
            }
            result => result.transpose().map(drop)?,
        }
        let (commit, git_ref) = (&wanted.target.commit, wanted.name.as_deref().unwrap_or_default());
        let tested = &trigger.tested;
        let is_head = is_own && *commit == tested.head;
        let is_merge = is_own && tested.merge.as_ref() == Some(commit);
        let what = match (is_head || is_merge) && source.edits.is_any {
            true => format!("{name} with your edits"),
            false => name.into(),
        };
        step.print(format!("Checked out {what} at {commit:.10} {}", short_ref(git_ref)).trim_end())?;
        finish(step, &staged, &destination, (tree, git_ref, commit))?;
        if is_head || is_merge {
            let is_head = is_head && tested.merge.is_some();
            let checkout =
                SourceCheckout { options, git_ref: git_ref.into(), commit: commit.clone(), is_head };
            step.note_sources(tree, &destination, Some(checkout))?;
        }
        Ok(None)
    }
}

fn options(step: &ActionStep) -> StepResult<CheckoutOptions> {
    let depth = step.input_or("fetch-depth", "1").parse();
    let sparse = step.input("sparse-checkout").lines().map(str::trim).filter(|line| !line.is_empty());
    Ok(CheckoutOptions {
        depth: depth.map_err(|_| StepError::failed("`fetch-depth` must be a whole number"))?,
        tags: step.flag("fetch-tags", false)?,
        submodules: match step.input("submodules").to_lowercase().as_str() {
            "recursive" => Submodules::Recursive,
            _ if step.flag("submodules", false)? => Submodules::Direct,
            _ => Submodules::None,
        },
        lfs: step.flag("lfs", false)?,
        sparse: sparse.map(String::from).collect(),
        is_cone: step.flag("sparse-checkout-cone-mode", true)?,
    })
}

/// Moves the checkout in, and notes it in the record.
fn finish(
    step: &mut ActionStep,
    staged: &Path,
    destination: &Path,
    (tree, git_ref, commit): (Digest, &str, &str),
) -> StepResult {
    let keep_others = !step.flag("clean", true)? && step.home().metadata(&destination.join(".git")).is_ok();
    place(step.lease(), staged, step.home(), destination, keep_others)?;
    step.take(Taken::Checkout { tree, git_ref: git_ref.into(), commit: commit.into() });
    step.set_output("ref", git_ref)?;
    step.set_output("commit", commit)
}

/// Where the checkout goes, relative to the home folder.
fn destination(workspace: &Path, path: &str) -> StepResult<PathBuf> {
    let resolved = super::plain_path(&workspace.join(path)).unwrap_or_default();
    let inside = resolved.strip_prefix(HOME).ok().filter(|_| resolved.starts_with(workspace));
    inside
        .map(Into::into)
        .ok_or_else(|| StepError::failed(format!("the path `{path}` is not within the workspace")))
}

/// Moves the staged checkout to `destination`. What is there goes, unless `keep_others` is set.
fn place(lease: &Lease, staged: &Path, home: &Files, destination: &Path, keep_others: bool) -> StepResult {
    let (discarded, staged) = (lease.directory("replaced")?, Files::under(staged)?);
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
        let (from, to) =
            (staged.create_directory(&folder)?, home.create_directory(&destination.join(&folder))?);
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
