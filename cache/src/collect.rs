//! Deletes what no name and no lease leads to.

use std::collections::HashSet;

use fs_err as fs;
use repro_model::Digest;

use crate::{Content, Error, Result, Store};

pub(crate) const LOCK: &str = "collect";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub objects: u64,
    pub checkouts: u64,
}

impl Store {
    /// Collects now, unless another process is in the middle of adding content.
    pub fn try_collect(&self) -> Result<Option<Collected>> {
        let Some(_lock) = self.try_lock(LOCK)? else { return Ok(None) };
        let roots: HashSet<Content> =
            self.index.named_content()?.into_iter().chain(self.leased_content()?).collect();
        let mut live = HashSet::new();
        for root in &roots {
            live.insert(root.digest());
            match root {
                Content::Tree(digest) => match self.read_tree(*digest) {
                    Err(Error::Missing(_) | Error::Damaged(_)) => {}
                    tree => live.extend(tree?.objects().map(|(digest, _)| digest)),
                },
                Content::Object(_) => {}
            }
        }

        let mut collected = Collected::default();
        // A checkout is moved away before it is deleted, so that half of one is never found.
        let lease = self.lease()?;
        let discarded = lease.directory("discarded")?;
        for checkout in fs::read_dir(self.root().join("layers"))? {
            let checkout = checkout?;
            let digest = Digest::from_hex(&checkout.file_name().to_string_lossy());
            if !digest.is_ok_and(|digest| roots.contains(&Content::Tree(digest))) {
                fs::rename(checkout.path(), discarded.join(checkout.file_name()))?;
                collected.checkouts += 1;
            }
        }
        for prefix in (0..=u8::MAX).map(|prefix| format!("{prefix:02x}")) {
            for object in fs::read_dir(self.root().join("objects").join(&prefix))? {
                let object = object?;
                let digest = Digest::from_hex(&format!("{prefix}{}", object.file_name().display()));
                if !digest.is_ok_and(|digest| live.contains(&digest)) {
                    fs::remove_file(object.path())?;
                    collected.objects += 1;
                }
            }
        }
        Ok(Some(collected))
    }
}
