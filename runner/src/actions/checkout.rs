//! `actions/checkout`.

use std::io;
use std::path::{Path, PathBuf};

use repro_cache::Lease;
use repro_model::{Digest, Taken};
use repro_sandbox::{Files, Kind};

use super::{Action, Post, Role};
use crate::Error;
use crate::git::{Address, Cloner, ORIGIN_MOUNT, Submodules, Upstream};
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
                finish(step, &staged, &destination, is_own, (*tree, git_ref, commit))?;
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
        let (upstream, git_ref) = match step.input("ref") {
            _ if !is_own && request.runner.options.pins.policy.offline => {
                return Err(StepError::failed(format!("{name} cannot be fetched offline")));
            }
            given if !is_own => (
                Upstream::remote(
                    address.through(&request.runner.options.network.hosts),
                    token.clone(),
                    &should_stop,
                )?,
                given,
            ),
            "" => (source.upstream(trigger), trigger.git_ref.as_str()),
            sha if sha == trigger.own_head("sha") => (source.upstream(trigger), source.revision.sha.as_str()),
            given => (source.upstream(trigger), given),
        };
        let missing =
            || StepError::failed(format!("{name} has no branch, tag or full commit id `{git_ref}`"));
        let wanted = upstream.find(git_ref).ok_or_else(missing)?;

        let written = &Default::default();
        let cloner = Cloner {
            lease,
            depth: step
                .input_or("fetch-depth", "1")
                .parse()
                .map_err(|_| StepError::failed("`fetch-depth` must be a whole number"))?,
            tags: step.flag("fetch-tags", false)?,
            submodules: match step.input("submodules").to_lowercase().as_str() {
                "recursive" => Submodules::Recursive,
                _ if step.flag("submodules", false)? => Submodules::Direct,
                _ => Submodules::None,
            },
            mtime: step.started().into(),
            written,
            token: token.as_deref().map(|token| (server.trim_end_matches('/'), token)),
            should_stop: &should_stop,
            has_server: !is_own || origin.is_some(),
        };
        // The store must not get a file that holds a secret.
        let is_storable = is_own && step.screen().is_empty();
        let stored =
            is_storable.then(|| cloner.through_store(&upstream, &wanted, &address, &source.edits, &limits));
        let (staged, tree) = match stored.transpose()?.flatten() {
            Some(stored) => stored,
            None => {
                let staged = lease.directory("checkout")?;
                cloner.clone(&upstream, &wanted, &address, is_own.then_some(ORIGIN_MOUNT), &staged)?;
                let tree = step.keep_folder(&staged, &Path::new(HOME).join(&destination))?;
                cloner.refresh().map(|()| (staged, tree))?
            }
        };
        match is_own.then(|| source.write_origin(&upstream, step.origin_directory(), &should_stop)) {
            Some(Err(error @ Error::Git { .. })) => {
                step.warn(&format!("steps cannot fetch from `origin`: {error}"))?
            }
            result => result.transpose().map(drop)?,
        }
        let (commit, git_ref) = (&wanted.target.commit, wanted.name.as_deref().unwrap_or_default());
        let what = if upstream.work_tree_for(&wanted).is_some() { "the working tree" } else { name };
        step.print(format!("Checked out {what} at {} {}", &commit[..10], short_ref(git_ref)).trim_end())?;
        finish(step, &staged, &destination, is_own, (tree, git_ref, commit)).map(|()| None)
    }
}

/// Moves the checkout in, and notes it in the record.
fn finish(
    step: &mut ActionStep,
    staged: &Path,
    destination: &Path,
    is_own: bool,
    (tree, git_ref, commit): (Digest, &str, &str),
) -> StepResult {
    let keep_others = !step.flag("clean", true)? && step.home().metadata(&destination.join(".git")).is_ok();
    place(step.lease(), staged, step.home(), destination, keep_others)?;
    step.take(Taken::Checkout { tree, git_ref: git_ref.into(), commit: commit.into() });
    if is_own && commit == step.request().source.revision.sha {
        step.note_sources(tree, destination)?;
    }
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
