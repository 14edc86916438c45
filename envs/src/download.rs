//! Downloads into the store: in parallel, with retries, and checked against digests.

use std::io::{self, Read};

use rayon::prelude::*;
use repro_cache::Content;
use repro_model::{Digest, Package};
use repro_net::{Setback, pace};
use tracing::{Span, debug, debug_span, info};
use url::Url;

use crate::address::redacted;
use crate::{Error, NetworkError, Progress, Result, Session, Watched};

const CONNECTIONS: usize = 8;

/// A file whose digest and size a trusted index gave.
#[derive(Debug, Clone, PartialEq)]
pub struct Download {
    pub url: Url,
    pub digest: Digest,
    pub size: u64,
}

/// Runs `work` on the items, at most [`CONNECTIONS`] at a time. Stops at the first error.
pub fn in_parallel<T: Send, U: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<U> + Sync + Send,
) -> Result<Vec<U>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(CONNECTIONS).build().map_err(io::Error::other)?;
    // The pool's threads do not inherit the caller's span.
    let span = Span::current();
    pool.install(|| items.into_par_iter().with_max_len(1).map(|item| span.in_scope(|| work(item))).collect())
}

impl Session<'_> {
    /// Downloads the file unless the store has it, and makes the lease hold it.
    pub(crate) fn download(&self, file: &Download) -> Result<()> {
        if self.lease.hold(Content::Object(file.digest))? {
            self.observer.progress(Progress::Bytes(file.size.cast_signed()));
            return Ok(());
        }
        self.with_retries(&file.url, file.size, |body| {
            let batch = self.lease.batch()?;
            match batch.add(&mut *body)? {
                (_, size) if size < file.size => {
                    Err(body.fail(NetworkError::Connection("it was cut short".into())).into())
                }
                (found, _) if found == file.digest => Ok(batch.commit(Content::Object(found))?),
                (found, _) => {
                    Err(Error::WrongDigest { url: redacted(&file.url), expected: file.digest, found })
                }
            }
        })
    }

    /// Makes the lease hold the packages. `fetch` is called for those that the store lacks.
    pub(crate) fn download_packages(
        &self,
        packages: &[Package],
        fetch: impl Fn(&Package) -> Result<()> + Sync + Send,
    ) -> Result<()> {
        let mut missing = self.missing(packages)?;
        if let Some(first) = missing.first() {
            self.require_network(first.file_name())?;
            missing.sort_by_key(|package| std::cmp::Reverse(package.size));
            let title = match missing[..] {
                [only] => format!("Downloading {} {}", only.name, only.version),
                _ => format!("Downloading {} packages", missing.len()),
            };
            let bytes = missing.iter().map(|package| package.size).sum();
            info!(packages = missing.len(), bytes, "downloading packages");
            self.observer.progress(Progress::Task { title, bytes: Some(bytes) });
            in_parallel(missing, fetch)?;
        }
        Ok(())
    }

    /// Returns the packages that neither the store nor its server has. The lease holds all the others.
    pub(crate) fn missing<'p>(&self, packages: &'p [Package]) -> Result<Vec<&'p Package>> {
        let content = |package: &Package| Content::Object(package.sha256);
        let mut lacking = Vec::new();
        for package in packages {
            if !self.lease.hold(content(package))? {
                lacking.push(package);
            }
        }
        let contents: Vec<Content> = lacking.iter().copied().map(content).collect();
        self.lease.obtain(&contents, &self.server_meter("packages"))?;
        let mut missing = Vec::new();
        for package in lacking {
            if self.lease.hold(content(package))? {
                self.keep_package(package.sha256)?
            } else {
                missing.push(package)
            }
        }
        Ok(missing)
    }

    /// Downloads a package, and names it so that it outlasts the lease.
    pub(crate) fn download_package(&self, package: &Package, url: Url) -> Result<()> {
        self.download(&Download { url, digest: package.sha256, size: package.size })?;
        self.keep_package(package.sha256)
    }

    pub(crate) fn keep_package(&self, digest: Digest) -> Result<()> {
        Ok(self.lease.set_name(&format!("package/{}", digest.hex()), Content::Object(digest))?)
    }

    /// Stores a file whose digest and size are not known beforehand.
    pub(crate) fn download_unknown(&self, url: &Url, limit: u64) -> Result<(Digest, u64)> {
        self.with_retries(url, limit, |body| {
            let batch = self.lease.batch()?;
            let (digest, size) = batch.add(body)?;
            batch.commit(Content::Object(digest))?;
            Ok((digest, size))
        })
    }

    /// Fetches a small file that has no known digest.
    pub(crate) fn fetch(&self, url: &Url, limit: u64) -> Result<Vec<u8>> {
        self.with_retries(url, limit, |body| {
            let mut content = Vec::new();
            body.read_to_end(&mut content)?;
            Ok(content)
        })
    }

    /// Requests `url` and gives the body, of at most `limit` bytes, to `consume`. A transient fault starts both
    /// again.
    pub(crate) fn with_retries<T>(
        &self,
        url: &Url,
        limit: u64,
        consume: impl Fn(&mut Body) -> Result<T>,
    ) -> Result<T> {
        self.require_network(redacted(url))?;
        // The path may be that of a private index, or hold a token, so only the host is logged.
        let _span = debug_span!("download", host = url.host_str()).entered();
        let failed = |cause: NetworkError| {
            let cause = match (cause.setback().map(|setback| pace::note(url, setback)), cause) {
                (Some(Setback::Broken), NetworkError::Unreachable(text)) => NetworkError::Connection(text),
                (_, cause) => cause,
            };
            Error::Download { url: redacted(url), cause }
        };
        let waiter = Watched(self.observer);
        waiter.retry(url.host_str().unwrap_or_default(), || {
            pace::await_turn(url, &waiter);
            self.check_interrupt()?;
            debug!("sending the request");
            let reader = self.network.get(url).map_err(failed)?;
            pace::note_answer(url);
            let mut body = Body { session: *self, reader, received: 0, limit, failure: None };
            let result = consume(&mut body);
            debug!(bytes = body.received, is_ok = result.is_ok(), "read the response");
            // `consume` sees an interruption or a network fault only as an I/O error, so both are checked first.
            self.check_interrupt()?;
            let Some(cause) = body.failure else { return result };
            self.observer.progress(Progress::Bytes(-body.received.cast_signed()));
            Err(failed(cause))
        })
    }
}

/// A response body that reports its progress. It keeps any network fault in `failure`, so that the caller can
/// tell that from a fault of the disk.
pub(crate) struct Body<'a> {
    session: Session<'a>,
    reader: Box<dyn Read>,
    received: u64,
    limit: u64,
    failure: Option<NetworkError>,
}

impl Body<'_> {
    fn fail(&mut self, cause: NetworkError) -> io::Error {
        self.failure = Some(cause);
        io::ErrorKind::Other.into()
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.session.check_interrupt().map_err(io::Error::other)?;
        let count = self
            .reader
            .read(buffer)
            .map_err(|error| self.fail(NetworkError::Connection(repro_model::root_cause(&error))))?;
        self.received += count as u64;
        self.session.observer.progress(Progress::Bytes(count as i64));
        if self.received > self.limit {
            Err(self.fail(NetworkError::TooLarge(self.limit)))
        } else {
            Ok(count)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicI64, Ordering};

    use repro_cache::Store;

    use super::*;
    use crate::{Network, Observer, Pins, Policy, Sources};

    /// A network that gives its prepared answers in order, and counts the bytes of progress.
    struct Script(Mutex<Vec<Result<&'static str, NetworkError>>>, AtomicI64);

    impl Network for Script {
        fn get(&self, _: &Url) -> Result<Box<dyn Read>, NetworkError> {
            Ok(Box::new(self.0.lock().unwrap().remove(0)?.as_bytes()))
        }

        fn relay(&self, _: &Session, _: &mut dyn FnMut(crate::Relay)) -> Result<()> {
            unreachable!("no Python package is downloaded")
        }
    }

    impl Observer for Script {
        fn progress(&self, progress: Progress) {
            if let Progress::Bytes(count) = progress {
                self.1.fetch_add(count, Ordering::Relaxed);
            }
        }

        fn is_interrupted(&self) -> bool {
            false
        }
    }

    /// Downloads "content", and expects that every answer is used.
    fn download(answers: Vec<Result<&'static str, NetworkError>>) -> Result<(), String> {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let script = Script(answers.into(), 0.into());
        let sources = Sources::discover().unwrap();
        let pins = Pins::detached(None, Policy::default()).unwrap();
        let session = Session {
            lease: &lease,
            network: &script,
            observer: &script,
            sources: &sources,
            pins: &pins,
            ownership: repro_cache::Ownership::Ignored,
        };
        let url = "http://user:password@mirror.example/file".parse().unwrap();
        let file = Download { url, digest: Digest::of("content"), size: 7 };
        let result = session.download(&file).map_err(|error| error.to_string());
        assert!(script.0.lock().unwrap().is_empty());
        assert_eq!(store.open_object(file.digest).is_ok(), result.is_ok());
        assert!(store.open_object(Digest::of("CONTENT")).is_err());
        if result.is_ok() {
            assert_eq!(script.1.load(Ordering::Relaxed), 7);
            session.download(&file).expect("the store has it now");
        }
        result
    }

    #[test]
    fn passing_faults_are_retried() {
        let busy = NetworkError::Busy { status: 503, retry_after: None, reason: String::new() };
        assert_eq!(download(vec![Err(busy), Ok("cont"), Ok("content")]), Ok(()));
    }

    #[test]
    fn lasting_faults_are_named_and_store_nothing() {
        let missing = "cannot download http://mirror.example/file: the server answered with status 404";
        assert_eq!(download(vec![Err(NetworkError::Status(404))]), Err(missing.into()));
        assert!(download(vec![Ok("CONTENT")]).unwrap_err().contains("has the wrong digest"));
        assert!(download(vec![Ok("content and more")]).unwrap_err().ends_with("larger than 7 bytes"));
    }
}
