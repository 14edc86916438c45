//! A directory or an S3 bucket, for threads that may block.

use std::io;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use axum::body::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Runtime;

use crate::{Error, Result};

const FORMAT: &str = "repro-server 1";

pub struct Storage {
    store: Box<dyn ObjectStore>,
    /// The storage's directory, unless it is a bucket.
    directory: Option<PathBuf>,
    /// The storage has a runtime of its own, so that its work never needs a thread that is waiting for it.
    runtime: Option<Runtime>,
}

fn absent_as_none<T>(result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => Ok(Some(result?)),
    }
}

impl Storage {
    /// Opens a directory, which is created if need be, or `s3://BUCKET/PREFIX`.
    /// The settings for S3 come from the `AWS_*` variables.
    pub fn open(place: &str) -> Result<Self> {
        let store: Box<dyn ObjectStore> = match place.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let retry = RetryConfig {
                    max_retries: 4,
                    retry_timeout: Duration::from_secs(20),
                    ..Default::default()
                };
                let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_allow_http(true);
                Box::new(PrefixStore::new(builder.with_retry(retry).build().map_err(Error::invalid)?, prefix))
            }
            Some(_) => {
                return Err(Error::invalid(format!(
                    "`{place}` is neither a directory nor s3://BUCKET/PREFIX"
                )));
            }
            None => {
                let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(place);
                made.map_err(|cause| Error::Storage(format!("{place}: {cause}")))?;
                Box::new(LocalFileSystem::new_with_prefix(place)?.with_fsync(true))
            }
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().max_blocking_threads(64).enable_all().build()?;
        let directory = (!place.contains("://")).then(|| std::path::absolute(place)).transpose()?;
        let storage = Self { store, directory, runtime: Some(runtime) };
        match storage.get("format")?.as_deref().map(String::from_utf8_lossy).as_deref().map(str::trim) {
            None => storage.put("format", format!("{FORMAT}\n").into())?,
            Some(FORMAT) => {}
            Some(other) if other.starts_with("repro-server ") => {
                return Err(Error::NewerFormat(format!("`{other}`")));
            }
            Some(_) => {
                return Err(Error::invalid(format!("{place} holds something other than a server's storage")));
            }
        }
        Ok(storage)
    }

    fn wait<T>(&self, operation: &str, name: &str, work: impl Future<Output = T>) -> T {
        // The name of a token's file is the token's digest, which the log has no use for.
        let name = if name.starts_with("tokens/") { "tokens" } else { name };
        let _span = tracing::debug_span!("storage", operation, name).entered();
        self.runtime.as_ref().expect("it is there until the storage is dropped").block_on(work)
    }

    /// Writes an object, and returns once it is durable.
    pub(crate) fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.wait("put", name, self.store.put(&name.into(), bytes.into()))?;
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<Bytes>> {
        absent_as_none(self.wait("get", name, async { self.store.get(&name.into()).await?.bytes().await }))
    }

    pub(crate) fn ranges(&self, name: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        if let Some(directory) = &self.directory {
            let _span = tracing::debug_span!("storage", operation = "get ranges", name).entered();
            return match read_ranges(&directory.join(name), ranges) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
                read => read.map(Some).map_err(|cause| Error::Storage(format!("{name}: {cause}"))),
            };
        }
        let found =
            absent_as_none(self.wait("get ranges", name, self.store.get_ranges(&name.into(), ranges)))?;
        // A bucket is asked for the gaps between near ranges too, and a slice would keep those in memory.
        Ok(found.map(|parts| parts.iter().map(|part| Bytes::copy_from_slice(part)).collect()))
    }

    pub(crate) fn delete(&self, name: &str) -> Result<()> {
        absent_as_none(self.wait("delete", name, self.store.delete(&name.into()))).map(drop)
    }

    /// Lists the names in a folder, with their sizes.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let found =
            self.store.list(Some(&folder.into())).map_ok(|found| (last_name(&found.location), found.size));
        Ok(self.wait("list", folder, found.try_collect())?)
    }

    pub(crate) fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let listing =
            self.wait("list folders", folder, self.store.list_with_delimiter(Some(&folder.into())))?;
        Ok(listing.common_prefixes.iter().map(last_name).collect())
    }
}

/// Reads on the caller's thread. `object_store` would wake another, and clear each buffer before it fills it.
fn read_ranges(path: &std::path::Path, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
    let file = std::fs::File::open(path)?;
    let read = |range: &Range<u64>| {
        let length = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let offset = range.start + bytes.len() as u64;
            if rustix::io::pread(&file, rustix::buffer::spare_capacity(&mut bytes), offset)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        bytes.truncate(length);
        Ok(bytes.into())
    };
    ranges.iter().map(read).collect()
}

fn last_name(path: &Path) -> String {
    path.filename().unwrap_or_default().into()
}

impl Drop for Storage {
    fn drop(&mut self) {
        // Dropping a runtime blocks, and panics if it happens within another runtime's task.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
