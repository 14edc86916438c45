//! The files that a build may copy.

use std::path::Path;

use repro_cache::{Choice, Lease, Meter, Node, Place, Stamps, Tree};

use super::Ignore;
use super::ignore::{cleaned, pattern};
use crate::Result;

pub enum Context {
    Folder(Place),
    Stored(Tree),
}

impl Context {
    /// Stores at least the files that the `wanted` patterns may match. The other top-level entries of a folder
    /// are not read, unless a link may lead into them.
    pub(super) fn files(
        &self,
        lease: &Lease,
        ignore: &Ignore,
        wanted: &[String],
        meter: &dyn Meter,
    ) -> Result<Tree> {
        let place = match self {
            Self::Folder(place) => place,
            Self::Stored(tree) => {
                let kept = tree.entries().iter().filter(|entry| !ignore.excludes(&entry.path));
                return Ok(Tree::with_parents(kept.cloned().collect())?);
            }
        };
        let first_name = |text: &String| pattern(cleaned(text.as_ref()).iter().next()?.to_str()?).ok();
        let tops: Option<Vec<_>> = wanted.iter().map(first_name).collect();
        let is_wanted = |path: &Path| {
            path.iter()
                .next()
                .zip(tops.as_ref())
                .is_none_or(|(name, tops)| tops.iter().any(|top| top.is_match(name)))
        };
        let mut capture = lease.capture(Stamps::default(), meter)?;
        capture.with_mtimes = false;
        capture.add(place, "".as_ref(), &|path, _| {
            let is_wanted = is_wanted(path);
            let counts = !ignore.excludes(path);
            Choice { keep: is_wanted && counts, descend: is_wanted && (counts || ignore.has_exceptions()) }
        })?;
        let tree = lease.store().read_tree(capture.finish()?.tree)?;
        if tops.is_some() && tree.entries().iter().any(|entry| matches!(entry.node, Node::Link(_))) {
            return self.files(lease, ignore, &[".".into()], meter);
        }
        Ok(tree)
    }
}
