//! Makes a checkout in a directory that no step has seen.

mod history;
mod lfs;
mod sparse;
mod stored;
pub(crate) mod submodules;
mod work_tree;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_cache::{Lease, Mtime};
use repro_core::{Host, Result};
use repro_model::{CheckoutOptions, Submodules};

use crate::command::Git;
use crate::upstream::Wanted;
use crate::{Address, ORIGIN_USED, Upstream};

#[derive(Clone, Copy)]
pub struct Cloner<'a> {
    pub host: &'a Host<'a>,
    pub lease: &'a Lease<'a>,
    pub options: &'a CheckoutOptions,
    /// The repository's address is real, so submodules can be found relative to it.
    pub has_server: bool,
    /// The modification time that every file gets.
    pub mtime: Mtime,
    /// A site, and the token that may be sent to it.
    pub token: Option<(&'a str, &'a str)>,
    pub should_stop: &'a dyn Fn() -> bool,
    /// The folders of the checkouts made so far, including those of submodules.
    pub written: &'a RefCell<Vec<PathBuf>>,
}

impl Cloner<'_> {
    /// Fills the empty `folder`. Its `origin` is `address`, which git reads from `local_origin` if that is given.
    pub fn clone(
        &self,
        upstream: &Upstream,
        wanted: &Wanted,
        address: &Address,
        local_origin: Option<&str>,
        folder: &Path,
    ) -> Result<()> {
        let git_dir = folder.join(".git");
        fs::create_dir(&git_dir)?;
        self.write_history(upstream, wanted, &git_dir)?;
        let mut config = Config::new(address, local_origin, wanted, self.options);
        config.write(&git_dir)?;

        work_tree::extract(folder, self.options, self.should_stop)?;
        if self.options.lfs {
            lfs::fill_in(upstream.repository(), folder)?;
        }
        work_tree::stamp(folder, self.mtime)?;
        let has_submodules = self.options.submodules != Submodules::None;
        let gitlinks = if has_submodules { work_tree::gitlinks(&git_dir, folder)? } else { Vec::new() };
        if !gitlinks.is_empty() {
            self.clone_submodules(upstream, address, folder, &gitlinks, &mut config)?;
            config.write(&git_dir)?;
        }
        self.written.borrow_mut().push(folder.into());
        Ok(())
    }

    /// Records the files' times in each checkout's index. Before this call, equal checkouts have equal bytes.
    pub fn refresh(&self) -> Result<()> {
        for folder in self.written.take() {
            let git =
                Git::isolated(&folder.join(".git"), Some(&folder), "update-index").until(self.should_stop);
            git.args(["-q", "--ignore-submodules", "--refresh"]).run()?;
        }
        Ok(())
    }
}

/// The text of a checkout's `.git/config`.
#[derive(Debug)]
pub(crate) struct Config(String);

impl Config {
    pub fn new(
        address: &Address,
        local_origin: Option<&str>,
        wanted: &Wanted,
        options: &CheckoutOptions,
    ) -> Self {
        // The index is written outside the sandbox, where files have another owner, so git must not compare that.
        let core = "[core]\n\trepositoryformatversion = 0\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n";
        let mut config = Self(core.into());
        if !options.sparse.is_empty() {
            config.0 += &format!("\tsparseCheckout = true\n\tsparseCheckoutCone = {}\n", options.is_cone);
        }
        config.0 += "[gc]\n\tauto = 0\n";
        let url = address.git_url();
        config.section(
            "remote",
            "origin",
            &[("url", &url), ("fetch", "+refs/heads/*:refs/remotes/origin/*")],
        );
        if let Some(path) = local_origin {
            config.section("url", path, &[("insteadOf", &url)]);
            let upload_pack = format!("touch {ORIGIN_USED} 2> /dev/null; git upload-pack");
            config.section("remote", "origin", &[("uploadpack", &upload_pack)]);
        }
        if let Some(branch) = wanted.name.as_ref().and_then(|name| name.strip_prefix("refs/heads/")) {
            config.section(
                "branch",
                branch,
                &[("remote", "origin"), ("merge", &format!("refs/heads/{branch}"))],
            );
        }
        config
    }

    pub fn section(&mut self, section: &str, name: &str, values: &[(&str, &str)]) {
        let quoted = |text: &str| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
        };
        self.0 += &format!("[{section} {}]\n", quoted(name));
        self.0.extend(values.iter().map(|(key, value)| format!("\t{key} = {}\n", quoted(value))));
    }

    pub fn write(&self, git_dir: &Path) -> Result<()> {
        Ok(fs::write(git_dir.join("config"), &self.0)?)
    }
}
