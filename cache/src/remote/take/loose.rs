//! Takes objects as files of their own.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fs_err as fs;
use rayon::prelude::*;
use repro_model::Digest;

use super::Lacking;
use crate::chunking::{Layout, size_of};
use crate::error::with_path;
use crate::remote::Remote;
use crate::{Batch, Meter, Result};

impl Remote {
    pub(super) fn take_loose(
        &self,
        batch: &Batch,
        Lacking { small, mut large }: Lacking,
        meter: &dyn Meter,
    ) -> Result<()> {
        let lease = batch.lease;
        if large.is_empty() {
            return self
                .fetch_all(small, meter, &|_| true, |frame, chunk| batch.add_checked(frame.digest, chunk));
        }
        // Large objects are assembled in this folder, which outlasts the process so that a stopped download can
        // resume.
        let folder = lease.kept_directory("partial", "")?;
        let _lock = lease.store.lock("partial")?;
        // Another process may have fetched some of them while this one waited for the lock.
        large.retain(|object| !lease.store.has_whole(object.0, object.1));
        let mut chunks = small;
        let whole: HashSet<Digest> = chunks.iter().map(|(digest, _)| *digest).collect();
        let mut places = HashMap::<Digest, Vec<(Digest, u64)>>::new();
        for (object, layout) in self.layouts_of(&large)? {
            for (offset, chunk) in missing_chunks(&folder.join(object.hex()), &layout)? {
                places.entry(chunk.0).or_default().push((object, offset));
                chunks.push(chunk);
            }
        }
        // The parts of a large object are hashed once, as a whole.
        self.fetch_all(chunks, meter, &|digest| whole.contains(&digest), |frame, chunk| {
            if whole.contains(&frame.digest) {
                batch.add_checked(frame.digest, chunk)?;
            }
            // A chunk of zeros stays a hole in the file.
            let places = places.get(&frame.digest).filter(|_| chunk.iter().any(|byte| *byte != 0));
            for (object, offset) in places.into_iter().flatten() {
                let file = fs::OpenOptions::new().write(true).open(folder.join(object.hex()))?;
                file.file().write_all_at(chunk, *offset).map_err(with_path(file.path()))?;
            }
            Ok(())
        })?;
        large.par_iter().with_max_len(1).try_for_each(|&(object, size)| {
            let path = folder.join(object.hex());
            if Digest::of_reader(fs::File::open(&path)?)?.0 != object {
                fs::remove_file(path)?;
                return Err(self.mismatch(object));
            }
            batch.adopt_known(&path, object, size)?;
            Ok(crate::remove_all(&path)?)
        })
    }
}

/// Gives the file at `path` the object's size, and returns the chunks that it does not hold yet, with their offsets.
fn missing_chunks(path: &Path, layout: &Layout) -> Result<Vec<(u64, (Digest, u32))>> {
    let file = fs::OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    let is_begun = file.metadata()?.len() > 0;
    file.set_len(size_of(layout))?;
    let mut missing = Vec::new();
    let mut offset = 0;
    for &(digest, size) in layout {
        // A new file holds no chunk, so nothing of it is read.
        let mut chunk = vec![0; if is_begun { size as usize } else { 0 }];
        file.file().read_exact_at(&mut chunk, offset).map_err(with_path(path))?;
        if Digest::of(&chunk) != digest {
            missing.push((offset, (digest, size)));
        }
        offset += u64::from(size);
    }
    Ok(missing)
}
