//! The files within wheels. A virtual environment or uv's cache consists of those, so they can be fetched again too.

use std::collections::HashSet;
use std::io::{self, BufReader, Read};

use repro_cache::{Content, Lease};
use repro_core::Result;
use repro_model::{Digest, FileLocation};

/// A file's digest and size.
pub type Object = (Digest, u64);

pub fn is_wheel(location: &FileLocation) -> bool {
    matches!(location, FileLocation::Pypi { file, .. } if file.ends_with(".whl"))
}

/// Returns those of `wanted` that the stored wheel has. With `stores`, the lease holds them afterwards.
pub fn members(lease: &Lease, wheel: Digest, wanted: &HashSet<Object>, stores: bool) -> Result<Vec<Object>> {
    let sizes: HashSet<u64> = wanted.iter().map(|(_, size)| *size).collect();
    // What cannot be read as a zip file has no members, and stays in the bundle.
    let Ok(mut archive) = zip::ZipArchive::new(BufReader::new(lease.store().open_object(wheel)?)) else {
        return Ok(Vec::new());
    };
    let batch = lease.batch()?;
    let mut found = Vec::new();
    for index in 0..archive.len() {
        let Ok(member) = archive.by_index(index) else { continue };
        let size = member.size();
        if !sizes.contains(&size) {
            continue;
        }
        let Some(object) = Digest::of_reader(member.take(size)).ok().filter(|found| wanted.contains(found))
        else {
            continue;
        };
        if stores {
            batch.add(archive.by_index(index).map_err(io::Error::other)?.take(size))?;
        }
        found.push(object);
    }
    if stores {
        batch.commit_all(&found.iter().map(|(digest, _)| Content::Object(*digest)).collect::<Vec<_>>())?;
    }
    Ok(found)
}
