//! Checks out submodules, from the user's own clones of them where it can.

use std::collections::HashMap;
use std::path::{Component, Path};

use super::clone::Config;
use super::command::Git;
use super::upstream::{Edited, Wanted};
use super::work_tree::Gitlink;
use super::{Address, Cloner, Repository, Submodules, Upstream};
use crate::{Error, Result};

/// Ends a submodule that includes itself.
const MAX_DEPTH: usize = 20;

impl Cloner<'_> {
    pub(super) fn clone_submodules(
        &self,
        parent: &Upstream,
        parent_wanted: &Wanted,
        parent_address: &Address,
        folder: &Path,
        gitlinks: &[Gitlink],
        config: &mut Config,
    ) -> Result<()> {
        if folder.ancestors().filter(|above| above.join(".git").exists()).count() > MAX_DEPTH {
            return Err(Error::input(format!("submodules nest more than {MAX_DEPTH} deep")));
        }
        let listing = Git::own(&folder.join(".git"), Some(folder), "config");
        let listing = listing.args(["--file", ".gitmodules", "--no-includes", "--null", "--list"]).text()?;
        let settings: HashMap<&str, &str> =
            listing.split('\0').filter_map(|entry| entry.split_once('\n')).collect();
        let deeper =
            if self.submodules == Submodules::Recursive { self.submodules } else { Submodules::None };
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
            let edited = parent.work_tree_for(parent_wanted).is_some();
            let local = parent.repository().map(|parent| local_clone(parent, name, path, commit, edited));
            let (upstream, commit) = match (local.transpose()?.flatten(), &address) {
                (Some(found), _) => found,
                (None, Some(address)) => {
                    let token =
                        self.token.filter(|(site, _)| *site == address.site()).map(|(_, token)| token.into());
                    (Upstream::remote(address.clone(), token, self.should_stop)?, commit.clone())
                }
                (None, None) => {
                    let message =
                        format!("the submodule {} is not checked out, and is on no server", path.display());
                    return Err(Error::with_hint(message, "run `git submodule update --init --recursive`"));
                }
            };
            let cloner = Cloner { submodules: deeper, tags: false, has_server: address.is_some(), ..*self };
            let address = address.unwrap_or_else(|| parent_address.clone());
            cloner.clone(&upstream, &Wanted::commit(&commit), &address, None, &folder.join(path))?;
            config.section("submodule", name, &[("url", &address.git_url()), ("active", "true")]);
        }
        Ok(())
    }
}

/// The user's clone of a submodule and the commit to take from it: the one that is checked out if
/// the parent's working tree is in use, else the recorded one.
fn local_clone(
    parent: &Repository,
    name: &str,
    path: &Path,
    recorded: &str,
    edited: bool,
) -> Result<Option<(Upstream, String)>> {
    let checked_out = parent.work_tree.as_ref().and_then(|root| Repository::at(&root.join(path)));
    let is_plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let kept = Repository { git_dir: parent.path_of("modules")?.join(name), work_tree: None };
    let Some(repository) = checked_out.or(Some(kept).filter(|kept| is_plain && kept.git_dir.is_dir())) else {
        return Ok(None);
    };
    let edited = edited && repository.work_tree.is_some();
    let Some(commit) = repository.commit(if edited { "HEAD" } else { recorded })? else { return Ok(None) };
    let (refs, default_ref) = (repository.tags()?, "refs/heads/main".into());
    Ok(Some((
        Upstream::local(
            repository,
            refs,
            default_ref,
            edited.then(|| Edited { commit: commit.clone(), names: Vec::new() }),
        ),
        commit,
    )))
}
