//! Files that never change, and files that are pinned by their address.

use hyper::StatusCode;
use hyper::header::HeaderMap;
use repro_model::{Digest, Download};
use url::Url;

use crate::Recorder;
use crate::call::{Answer, Outcome, Request, file_name, text};
use crate::deliver::check;
use crate::upstream::redirect_of;

/// A pinned file up to this size is checked before its first byte is sent, so that `curl | sh` runs none of it.
const CHECKED_FIRST_BYTES: u64 = 32 << 20;
/// With one of these in its query, an address is good only for a while.
const PASSING: [&str; 7] =
    ["x-amz-signature", "x-goog-signature", "signature", "sig", "token", "expires", "jwt"];

impl Recorder<'_> {
    /// A package's file, which is fetched only once. Its index may have given its digest.
    pub(crate) fn immutable(&self, request: &Request, digest: Option<Digest>) -> Outcome<Answer<'_>> {
        let name = self.name_of("package", &request.url, "");
        let known = match digest {
            Some(digest) => self.bodies.find(digest)?,
            None if self.settings.refresh => None,
            None => self.bodies.named(&name)?,
        };
        let answer = match known {
            Some(blob) => Answer::whole(blob),
            None => self.follow(request)?.0.with("cache-control", "max-age=0"),
        };
        let answer = match digest {
            Some(digest) if answer.status == StatusCode::OK => {
                answer.with("etag", &format!("\"{}\"", digest.hex()))
            }
            _ => answer,
        };
        let answer = Answer { expected: digest.map(|digest| (digest, None)), ..answer };
        // What a teammate's run called so stays that project's.
        let is_new = known.is_none() || digest.is_some();
        Ok(answer.and_then(move |blob| _ = is_new.then(|| self.bodies.name(name, blob))))
    }

    /// Anything that is no package or index.
    pub(crate) fn download(&self, request: &Request) -> Outcome<Answer<'_>> {
        let url = request.url.to_string();
        if let Some(pin) = self.settings.pins.downloads.iter().find(|pin| pin.url == url) {
            return self.pinned(request, pin);
        }
        if is_crate(request) {
            return self.immutable(request, None);
        }
        let answer = self.forward(request, None)?;
        let first = self.state().redirects.get(&url).cloned().unwrap_or(url);
        if let Some(target) = redirect_of(&answer, &request.url) {
            self.state().redirects.insert(target.into(), first);
            return Ok(answer);
        }
        self.note_live(&first, &answer);
        if is_of_own_lock(request) {
            return Ok(answer.into_index());
        }
        if !first.parse().is_ok_and(|first| is_file(&first, &answer.headers)) {
            return Ok(answer);
        }
        let header = |name| Some(text(&answer.headers, name).to_owned()).filter(|value| !value.is_empty());
        let content_type = header("content-type").filter(|kind| kind != "application/octet-stream");
        // A client that was redirected may name the file after where it ended up.
        let renamed = first.parse().is_ok_and(|first| file_name(&first) != request.file_name());
        let disposition = header("content-disposition")
            .or(renamed.then(|| format!("attachment; filename={:?}", request.file_name())));
        Ok(answer.and_then(move |blob| {
            if !self.grants_token(blob) {
                self.meet(
                    Download { url: first, size: blob.size, sha256: blob.digest, content_type, disposition },
                    blob,
                );
            }
        }))
    }

    fn meet(&self, file: Download, blob: crate::bodies::Blob) {
        self.bodies.name(format!("package/{}", blob.digest.hex()), blob);
        let met = &mut self.state().met.downloads;
        if !met.iter().any(|known| known.url == file.url) {
            met.insert(file);
        }
    }

    fn pinned<'s>(&'s self, request: &Request, pin: &'s Download) -> Outcome<Answer<'s>> {
        let (expected, whole) = (Some((pin.sha256, Some(pin.url.clone()))), request.get(request.url.clone()));
        let is_plain = request.method == whole.method && request.header("range").is_empty();
        let answer = match self.bodies.find(pin.sha256)? {
            Some(blob) => Answer::whole(blob),
            None if pin.size > CHECKED_FIRST_BYTES && is_plain => {
                Answer { expected, ..self.follow(&whole)?.0 }
            }
            None => {
                let blob = self.fetch(&whole)?.0;
                check(request, expected, blob).map(|()| Answer::whole(blob))?
            }
        };
        let headers = [("content-type", &pin.content_type), ("content-disposition", &pin.disposition)];
        let answer = headers.into_iter().fold(answer, |answer, (name, value)| match value {
            Some(value) if answer.status == StatusCode::OK => answer.with(name, value),
            _ => answer,
        });
        Ok(answer.and_then(move |blob| self.meet(pin.clone(), blob)))
    }
}

fn is_cargo(request: &Request) -> bool {
    request.header("user-agent").starts_with("cargo")
}

fn is_crate(request: &Request) -> bool {
    request.url.path().ends_with(".crate") || is_cargo(request) && request.file_name() == "download"
}

/// What cargo and git read. They have locks and hashes of their own.
fn is_of_own_lock(request: &Request) -> bool {
    is_cargo(request)
        || request.header("user-agent").starts_with("git/") && !request.url.path().contains("/lfs/")
}

/// Whether this is a file, rather than a page or an API's answer, which change without meaning anything.
fn is_file(url: &Url, headers: &HeaderMap) -> bool {
    let (kind, name) = (text(headers, "content-type"), file_name(url));
    let extension = name
        .rsplit_once('.')
        .map(|(_, end)| end)
        .filter(|end| end.contains(|letter: char| letter.is_alphabetic()));
    let is_page = ["html", "event-stream"].iter().any(|word| kind.contains(word))
        && extension.is_none_or(|end| end == "php");
    let is_api = url.host_str().is_some_and(|host| host.starts_with("api.")) || url.path().contains("/api/");
    let is_answer = (kind.contains("json") || kind.contains("xml")) && (extension.is_none() || is_api);
    let is_passing = url.query_pairs().any(|(name, _)| PASSING.contains(&name.to_lowercase().as_str()))
        || text(headers, "cache-control").contains("no-store") && extension.is_none();
    !(is_page || is_answer || is_passing)
}

#[cfg(test)]
mod tests {
    #[test]
    fn files_are_told_from_answers() {
        for (address, kind, is_file) in [
            ("a.test/tool-1.2.tar.gz", "application/gzip", true),
            ("get.test/", "text/x-shellscript", true),
            ("a.test/data.json", "application/json", true),
            ("api.a.test/repos/a/b/tarball", "application/x-gzip", true),
            ("a.test/releases/v1.2", "application/json", false),
            ("api.a.test/status.json", "application/json", false),
            ("a.test/news", "text/html; charset=utf-8", false),
            ("a.test/a.zip?X-Amz-Signature=1", "application/zip", false),
        ] {
            let headers = [(hyper::header::CONTENT_TYPE, kind.parse().unwrap())].into_iter().collect();
            assert_eq!(
                super::is_file(&format!("https://{address}").parse().unwrap(), &headers),
                is_file,
                "{address}"
            );
        }
    }
}
