//! The cache outside workflows, on the user's own files.

use std::path::PathBuf;

use repro_builtins::path_list;
use repro_cache::{CacheRequest, Lease, Meter};
use repro_core::{Error, Glob, Result, absent_as_none};
use repro_git::{Project, Revision};
use repro_job::{Cache, Restored, Saved, check_keys};
use repro_plan::{GitHubRun, cache_scopes};
use repro_sandbox::Files;

pub struct HostCache {
    pub request: CacheRequest,
    glob: Glob,
    files: Files,
}

impl HostCache {
    /// Relative patterns start from the current directory. Without a ref, it is that of the `real` run, else the
    /// project's current branch.
    pub fn new(
        project: &Project,
        git_ref: Option<&str>,
        real: Option<&GitHubRun>,
        key: &str,
        restore_keys: &[String],
        patterns: &[String],
    ) -> Result<Self> {
        check_keys(key, restore_keys)?;
        if let Some(lost) = patterns.iter().find(|pattern| path_list(pattern).is_empty()) {
            return Err(Error::with_hint(format!("`{lost}` names no path"), "write a leading # as ./#"));
        }
        let revision = Revision::of(project, None)?;
        let patterns = patterns.join("\n");
        let fact = |name| real?.fact(name);
        let payload = real.map(GitHubRun::payload).transpose()?;
        let default_branch =
            payload.as_ref().and_then(|event| event.get("repository")?["default_branch"].as_str());
        let own = git_ref
            .or(fact("ref"))
            .map(|name| revision.qualify(name))
            .transpose()?
            .unwrap_or(revision.head_ref());
        let directory = std::env::current_dir()?;
        let home = std::env::home_dir().unwrap_or_default();
        Ok(Self {
            request: CacheRequest {
                project: project.id.clone(),
                scopes: cache_scopes(
                    &own,
                    fact("base_ref").unwrap_or_default(),
                    default_branch.unwrap_or(&revision.default_branch),
                ),
                key: key.into(),
                restore_keys: restore_keys.into(),
                paths: path_list(&patterns),
                ..CacheRequest::default()
            },
            glob: Glob::new(&patterns, &directory, &home).map_err(Error::input)?,
            files: Files::under("/".as_ref())?,
        })
    }

    /// The paths that the patterns start from, and that do not exist.
    pub fn absent(&self) -> Vec<PathBuf> {
        let roots = self.glob.all_roots().into_iter().map(|root| root.path);
        roots.filter(|path| matches!(absent_as_none(self.files.kind(path)), Ok(None))).collect()
    }

    pub fn save(&self, lease: &Lease, meter: &dyn Meter) -> Result<Saved> {
        self.with(lease, meter, |cache| cache.save())
    }

    pub fn restore(&self, lease: &Lease, meter: &dyn Meter, lookup_only: bool) -> Result<Restored> {
        self.with(lease, meter, |cache| cache.restore(lookup_only))
    }

    fn with<T>(&self, lease: &Lease, meter: &dyn Meter, work: impl FnOnce(Cache) -> Result<T>) -> Result<T> {
        let Self { request, glob, files } = self;
        let roots: Vec<PathBuf> = glob.all_roots().into_iter().map(|root| root.path).collect();
        let stamps = lease.kept_directory("stamps", format!("{roots:?} {:?}", request.paths))?.join("stamps");
        let store = fs_err::canonicalize(lease.store().root())?;
        work(Cache {
            rights: None,
            lease,
            files,
            near: None,
            request,
            glob,
            stamps,
            spared: Some(&store),
            screen: Default::default(),
            meter,
        })
    }
}
