//! The repositories of actions and of reusable workflows: fetched once, and pinned.

use std::path::Path;

use repro_cache::{Content, Lease, Store, Tree};
use repro_envs::Progress;
use repro_model::LockedAction;
use repro_workflow::MAX_FILE_BYTES;

use crate::actions::plain_path;
use crate::git::{Address, Upstream};
use crate::{Error, Event, Result, Runner};

/// What the lock calls it.
pub fn name_of(repository: &str, git_ref: &str) -> String {
    format!("{}@{git_ref}", repository.to_lowercase())
}

/// A small file of a stored tree.
pub fn file_in(store: &Store, tree: &Tree, folder: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let path = plain_path(&Path::new(folder).join(name)).unwrap_or_default();
    match tree.object_at(&path.to_string_lossy()) {
        Some((_, size)) if size > MAX_FILE_BYTES as u64 => {
            Err(Error::input(format!("{} is larger than 1 MiB", path.display())))
        }
        found => Ok(found.map(|(digest, _)| store.read_object(digest)).transpose()?),
    }
}

impl Runner<'_> {
    /// Makes the lease hold the repository's files, as the lock pins them for `cell`.
    pub(crate) fn fetch(
        &self,
        lease: &Lease,
        cell: &str,
        repository: &str,
        git_ref: &str,
    ) -> Result<LockedAction> {
        let (name, pins) = (name_of(repository, git_ref), &self.options.pins);
        let _one_at_a_time = self.store.lock(&format!("action {name}"))?;
        let pin = match pins.action(&name) {
            Some(pin) if lease.obtain(&[Content::Tree(pin.digest)], &())? => pin,
            None if pins.policy.locked => return Err(repro_envs::Error::NotLocked(name).into()),
            _ if pins.policy.offline => return Err(repro_envs::Error::Offline(name).into()),
            pinned => {
                self.report(Event::Progress(Progress::Task {
                    title: format!("Fetching {name}"),
                    bytes: None,
                }));
                let fetched =
                    self.fetch_anew(lease, repository, pinned.as_ref().map_or(git_ref, |pin| &pin.commit));
                self.report(Event::TaskEnded);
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
        let kept = format!("action/{}", pin.digest.hex());
        lease.find(&kept)?.is_none().then(|| lease.set_name(&kept, Content::Tree(pin.digest))).transpose()?;
        pins.record_action(cell, &name, &pin)?.inspect(|warning| self.report(Event::Warning(warning)));
        Ok(pin)
    }

    fn fetch_anew(&self, lease: &Lease, repository: &str, git_ref: &str) -> Result<LockedAction> {
        let (options, should_stop) = (self.options, || self.interrupt.is_cancelled());
        let is_plain = repository.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
            && !repository.contains("..");
        let address =
            Address::parse(&format!("{}/{repository}", options.actions_server.trim_end_matches('/')))
                .filter(|_| is_plain);
        let address = address.ok_or_else(|| {
            Error::input(format!("`{repository}` on {} is no repository", options.actions_server))
        })?;
        let (address, token) =
            (address.through(&options.network.hosts), options.secrets.get("GITHUB_TOKEN").map(String::from));
        let upstream = Upstream::remote(address.clone(), token, &should_stop)?;
        // As on GitHub, a tag goes before a branch of the same name.
        let wanted = upstream.find(&format!("refs/tags/{git_ref}")).or_else(|| upstream.find(git_ref));
        let missing =
            || Error::input(format!("{repository} has no branch, tag or full commit id `{git_ref}`"));
        let commit = wanted.ok_or_else(missing)?.target.commit;
        let name = format!("action/{}/{commit}", address.normalised());
        let known = lease.find(&name)?.map(|named| Ok(named.content.digest()));
        let digest = known.unwrap_or_else(|| upstream.store_files(&commit, lease, &should_stop))?;
        lease.set_name(&name, Content::Tree(digest))?;
        Ok(LockedAction { commit, digest })
    }
}
