//! Runs that came in a thin bundle, until the store has all of their content.
//!
//! The record of such a run lists only the trees that came whole. Its folder has [`OMISSIONS`], and the listing of each
//! tree that came without some of its files. Those listings are no objects, since a tree in the store has all its files.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use repro_model::{Digest, Omissions, RecordError, RunId, RunInputs, RunRecord};

use crate::documents::OMISSIONS;
use crate::{Content, Lease, NewFile, Result, Store, Tree};

const LISTING: &str = "tree";

/// What a thin bundle has in place of the content that it leaves out.
#[derive(Debug, Default)]
pub struct ThinParts {
    pub omissions: Omissions,
    /// The trees that lack some of their files. The others are files of the record's trees.
    pub listings: Vec<Tree>,
}

pub fn listing_path(run_folder: &Path, tree: Digest) -> PathBuf {
    run_folder.join(tree.hex()).with_extension(LISTING)
}

impl Store {
    /// Whether the run came in a thin bundle, and still lacks what that left out.
    pub fn is_thin(&self, run: &RunId) -> bool {
        self.run_directory(run).join(OMISSIONS).exists()
    }

    /// Reads what a run [is thin](Self::is_thin) by.
    pub fn thin_parts(&self, run: &RunId) -> Result<ThinParts> {
        let text = fs::read(self.run_directory(run).join(OMISSIONS))?;
        let omissions = serde_json::from_slice(&text).map_err(RecordError::from)?;
        let listings = self.listing_paths(run)?.into_iter().map(|path| Tree::decode(&fs::read(path)?));
        Ok(ThinParts { omissions, listings: listings.collect::<Result<_>>()? })
    }

    fn listing_paths(&self, run: &RunId) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(self.run_directory(run))? {
            paths.extend(Some(entry?.path()).filter(|path| path.extension() == Some(LISTING.as_ref())));
        }
        Ok(paths)
    }
}

impl Lease<'_> {
    /// Replaces the record and the inputs of a run, which from then on is not thin. The caller vouches that the run
    /// may have every tree that the record lists.
    pub fn complete_run(&self, record: &RunRecord, inputs: &RunInputs) -> Result<()> {
        record.trees.iter().try_for_each(|tree| self.require(Content::Tree(*tree)))?;
        // The record goes first, so that after a crash it keeps the trees of the inputs, whether those are old or new.
        self.save_run(record)?;
        NewFile::write(&self.store.inputs_path(&record.id), &serde_json::to_vec(inputs)?)?;
        if self.store.is_thin(&record.id) {
            fs::remove_file(self.store.run_directory(&record.id).join(OMISSIONS))?;
            self.store.listing_paths(&record.id)?.into_iter().try_for_each(fs::remove_file)?;
        }
        Ok(())
    }
}
