//! The repositories of actions and of reusable workflows: fetched once, and pinned.

use std::path::Path;

use repro_cache::{Content, Lease, Store, Tree};
use repro_core::{Error, Event, Host, Result, plain_path};
use repro_git::{Address, Upstream};
use repro_model::LockedAction;
use repro_workflow::MAX_FILE_BYTES;

/// Returns the name under which the lock pins a repository at a ref.
pub fn name_of(repository: &str, git_ref: &str) -> String {
    format!("{}@{git_ref}", repository.to_lowercase())
}

/// Reads a file of a stored tree. It fails for a file that is larger than a workflow may be.
pub fn file_in(store: &Store, tree: &Tree, folder: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let path = plain_path(&Path::new(folder).join(name)).unwrap_or_default();
    match tree.object_at(&path.to_string_lossy()) {
        Some((_, size)) if size > MAX_FILE_BYTES as u64 => {
            Err(Error::input(format!("{} is larger than 1 MiB", path.display())))
        }
        found => Ok(found.map(|(digest, _)| store.read_object(digest)).transpose()?),
    }
}

/// Makes the lease hold the repository's files, as the lock pins them for `cell`.
pub fn repository(
    host: &Host,
    lease: &Lease,
    cell: &str,
    repository: &str,
    git_ref: &str,
) -> Result<LockedAction> {
    let name = name_of(repository, git_ref);
    let pins = host.pins;
    let _span = tracing::info_span!("fetch", action = name).entered();
    let _one_at_a_time = host.store.lock(&format!("action {name}"))?;
    let pin = match pins.action(&name) {
        Some(pin) if lease.obtain(&[Content::Tree(pin.digest)], &())? => pin,
        None if pins.policy.locked => return Err(repro_envs::Error::NotLocked(name).into()),
        _ if pins.policy.offline => return Err(repro_envs::Error::Offline(name).into()),
        pinned => {
            host.begin_task(format!("Fetching {name}"));
            let fetched =
                fetch_anew(host, lease, repository, pinned.as_ref().map_or(git_ref, |pin| &pin.commit));
            host.report(Event::TaskEnded);
            let fetched = fetched.map_err(|fault| match fault {
                Error::Git { cause, .. } => Error::Unfetched { repository: repository.into(), cause },
                other => other,
            })?;
            if let Some(expected) =
                pinned.map(|pin| pin.digest).filter(|expected| *expected != fetched.digest)
            {
                let message = format!(
                    "{name} has changed since it was pinned: expected {expected}, got {}",
                    fetched.digest
                );
                return Err(Error::Moved { message, name });
            }
            fetched
        }
    };
    // A name keeps the tree in the store after the lease ends.
    let kept = format!("action/{}", pin.digest.hex());
    if lease.find(&kept)?.is_none() {
        lease.set_name(&kept, Content::Tree(pin.digest))?;
    }
    if let Some(warning) = pins.record_action(cell, &name, &pin)? {
        host.warn(&warning);
    }
    Ok(pin)
}

/// Lists the repository's tags, each with its commit.
pub fn tags(host: &Host, repository: &str) -> Result<Vec<(String, String)>> {
    Ok(list_refs(host, repository)?.1.tags())
}

fn list_refs(host: &Host, repository: &str) -> Result<(Address, Upstream)> {
    let is_plain = repository.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        && !repository.contains("..");
    let address = Address::parse(&format!("{}/{repository}", host.actions_server.trim_end_matches('/')))
        .filter(|_| is_plain);
    let address = address
        .ok_or_else(|| Error::input(format!("`{repository}` on {} is no repository", host.actions_server)))?;
    let token = host.secrets.get("GITHUB_TOKEN").map(String::from);
    let upstream = Upstream::remote(host, &address, token, &|| host.interrupt.is_cancelled())?;
    Ok((address, upstream))
}

/// Fetches the repository at a ref or a commit, whatever the lock says.
pub fn fetch_anew(host: &Host, lease: &Lease, repository: &str, git_ref: &str) -> Result<LockedAction> {
    let should_stop = || host.interrupt.is_cancelled();
    let (address, upstream) = list_refs(host, repository)?;
    // As on GitHub, a tag goes before a branch of the same name.
    let wanted = upstream.find(&format!("refs/tags/{git_ref}")).or_else(|| upstream.find(git_ref));
    let missing = || Error::input(format!("{repository} has no branch, tag or full commit id `{git_ref}`"));
    let commit = wanted.ok_or_else(missing)?.target.commit;
    let name = format!("action/{}/{commit}", address.normalised());
    let digest = match lease.find(&name)? {
        Some(named) => named.content.digest(),
        None => upstream.store_files(&commit, lease, &should_stop)?,
    };
    lease.set_name(&name, Content::Tree(digest))?;
    Ok(LockedAction { commit, digest })
}
