//! Checks out submodules, from the user's own clones of them where it can.

use std::collections::HashMap;
use std::path::{Component, Path};

use fs_err as fs;
use repro_cache::Lease;
use repro_core::{Error, Result};
use repro_model::{CheckoutOptions, Submodules};

use super::Config;
use super::work_tree::{Gitlink, gitlinks};
use crate::command::Git;
use crate::origin::tags_of_submodule;
use crate::repository::Refs;
use crate::upstream::Wanted;
use crate::{Address, Cloner, Repository, Upstream};

/// The limit on nesting, which stops a submodule that includes itself.
const MAX_DEPTH: usize = 20;
const DEFAULT_REF: &str = "refs/heads/main";

impl Cloner<'_> {
    pub(crate) fn clone_submodules(
        &self,
        parent: &Upstream,
        parent_address: &Address,
        folder: &Path,
        gitlinks: &[Gitlink],
        config: &mut Config,
    ) -> Result<()> {
        if folder.ancestors().filter(|above| above.join(".git").exists()).count() > MAX_DEPTH {
            return Err(Error::input(format!("submodules nest more than {MAX_DEPTH} deep")));
        }
        let listing = Git::isolated(&folder.join(".git"), Some(folder), "config");
        // The file is read from the commit, since a sparse checkout may lack it.
        let listing =
            listing.args(["--blob", "HEAD:.gitmodules", "--no-includes", "--null", "--list"]).text()?;
        let settings: HashMap<&str, &str> =
            listing.split('\0').filter_map(|entry| entry.split_once('\n')).collect();
        let is_recursive = self.options.submodules == Submodules::Recursive;
        let options = &CheckoutOptions {
            depth: self.options.depth,
            submodules: if is_recursive { Submodules::Recursive } else { Submodules::None },
            lfs: self.options.lfs,
            ..CheckoutOptions::default()
        };
        for (path, commit) in gitlinks {
            let name = settings
                .iter()
                .filter(|(_, value)| path == Path::new(value))
                .find_map(|(key, _)| key.strip_prefix("submodule.")?.strip_suffix(".path"));
            let name =
                name.ok_or_else(|| Error::input(format!(".gitmodules has no entry for {}", path.display())))?;
            let setting =
                |key| settings.get(format!("submodule.{name}.{key}").as_str()).copied().unwrap_or_default();
            if setting("update") == "none" {
                continue;
            }
            let address = if self.has_server {
                parent_address.resolve(setting("url"))
            } else {
                Address::parse(setting("url"))
            };
            let local = parent.repository().map(|parent| local_clone(parent, Some(name), path, commit));
            let upstream = match (local.transpose()?.flatten(), &address) {
                (Some(repository), _) if options.depth == 0 => {
                    let tags = tags_of_submodule(&repository, commit, self.lease)?;
                    Upstream::local(repository, tags, DEFAULT_REF.into())
                }
                (Some(repository), _) => Upstream::local(repository, Refs::new(), DEFAULT_REF.into()),
                (None, Some(address)) if !self.host.pins.policy.offline => {
                    let token =
                        self.token.filter(|(site, _)| *site == address.site()).map(|(_, token)| token.into());
                    Upstream::remote(self.host, address, token, self.should_stop)?
                }
                (None, _) => {
                    let cause =
                        if address.is_some() { "cannot be fetched offline" } else { "is on no server" };
                    let message = format!("the submodule {} is not checked out, and {cause}", path.display());
                    return Err(Error::with_hint(message, "run `git submodule update --init --recursive`"));
                }
            };
            let cloner = Cloner { options, has_server: address.is_some(), ..*self };
            let address = address.unwrap_or_else(|| parent_address.clone());
            fs::create_dir_all(folder.join(path))?;
            cloner.clone(&upstream, &Wanted::commit(commit), &address, None, &folder.join(path))?;
            config.section("submodule", name, &[("url", &address.git_url()), ("active", "true")]);
        }
        Ok(())
    }
}

/// Writes the files of a commit into `folder`, with those of each submodule that the user has checked out.
pub fn extract_all(
    repository: &Repository,
    commit: &str,
    folder: &Path,
    lease: &Lease,
    should_stop: &dyn Fn() -> bool,
) -> Result<()> {
    let view = Upstream::local(repository.clone(), Refs::new(), DEFAULT_REF.into()).view(lease)?;
    Git::isolated(&view, Some(folder), "read-tree")
        .args(["--reset", "-u", commit])
        .until(should_stop)
        .run()?;
    for (path, commit) in gitlinks(&view, folder)? {
        if let Some(submodule) = local_clone(repository, None, &path, &commit)? {
            extract_all(&submodule, &commit, &folder.join(path), lease, should_stop)?;
        }
    }
    Ok(())
}

/// Finds the user's clone of a submodule, if it has the commit. `name` also finds one that is not checked out.
fn local_clone(
    parent: &Repository,
    name: Option<&str>,
    path: &Path,
    commit: &str,
) -> Result<Option<Repository>> {
    let checked_out = parent.work_tree.as_ref().and_then(|root| Repository::at(&root.join(path)));
    let is_plain =
        |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let modules = parent.path_of("modules")?;
    let kept = name.filter(is_plain).map(|name| modules.join(name)).filter(|git_dir| git_dir.is_dir());
    let kept = kept.map(|git_dir| Repository { git_dir, work_tree: None, quarantine: None });
    let repository = match (checked_out.or(kept), &parent.quarantine) {
        (Some(repository), Some(quarantine)) => repository.quarantined(quarantine)?,
        (Some(repository), None) => repository,
        (None, _) => return Ok(None),
    };
    Ok(repository.commit(commit)?.map(|_| repository))
}
