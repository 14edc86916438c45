//! Files that never change, and files that are pinned by their address.

use hyper::StatusCode;
use hyper::header::HeaderMap;
use repro_model::{Digest, Download};
use url::Url;

use crate::Recorder;
use crate::call::{Answer, Expected, Outcome, Request, file_name, text};
use crate::deliver::check;
use crate::upstream::redirect_of;

/// A pinned file up to this size is checked before its first byte is sent, so that `curl | sh` runs none of it.
const CHECKED_FIRST_BYTES: u64 = 32 << 20;
/// An address with one of these in its query expires, so it cannot be pinned.
const EXPIRING_PARAMETERS: [&str; 7] =
    ["x-amz-signature", "x-goog-signature", "signature", "sig", "token", "expires", "jwt"];

impl Recorder<'_> {
    /// Answers with a package's file, which is fetched only once. `digest` is given if an index or a pin has it.
    pub(crate) fn immutable(&self, request: &Request, digest: Option<Digest>) -> Outcome<Answer<'_>> {
        let name = self.name_of("package", &request.url, "");
        let known = match digest {
            Some(digest) => match self.bodies.find(digest)? {
                // This very address has given that content before, so it is no news to whoever may ask it.
                None if self.settings.is_foreign => {
                    self.bodies.named(&name)?.filter(|blob| blob.digest == digest)
                }
                found => found,
            },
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
        let answer = Answer { expected: digest.map(|digest| Expected { digest, pin: None }), ..answer };
        // A name that was only looked up may have come from a project's server. It must not become the store's own,
        // which other projects would use too.
        // Nor must what someone else's index says of an address.
        let is_new = known.is_none() || digest.is_some() && !self.settings.is_foreign;
        Ok(answer.on_complete(move |blob| {
            if is_new {
                self.bodies.name(name, blob);
            }
        }))
    }

    /// Answers a request that is for neither a package nor an index, and pins the answer if it is a file.
    pub(crate) fn download(&self, request: &Request) -> Outcome<Answer<'_>> {
        let url = request.url.to_string();
        if let Some(pin) = self.settings.pins.downloads.iter().find(|pin| pin.url == url) {
            return self.pinned(request, pin);
        }
        if is_crate(request) {
            return self.immutable(request, None);
        }
        let answer = self.forward(request, None)?;
        // The client follows redirects itself, and the pin belongs to the address at the start of the chain.
        let first = self.state().redirects.get(&url).cloned().unwrap_or(url);
        if let Some(target) = redirect_of(&answer, &request.url) {
            self.state().redirects.insert(target.into(), first);
            return Ok(answer);
        }
        self.note_live(&first, &answer);
        if has_own_lock(request) {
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
        Ok(answer.on_complete(move |blob| {
            if !self.grants_token(blob) {
                self.meet_download(
                    Download { url: first, size: blob.size, sha256: blob.digest, content_type, disposition },
                    blob,
                );
            }
        }))
    }

    fn meet_download(&self, file: Download, blob: crate::bodies::Blob) {
        self.bodies.name(format!("package/{}", blob.digest.hex()), blob);
        let met = &mut self.state().met.downloads;
        if !met.iter().any(|known| known.url == file.url) {
            met.insert(file);
        }
    }

    fn pinned<'s>(&'s self, request: &Request, pin: &'s Download) -> Outcome<Answer<'s>> {
        let expected = Some(Expected { digest: pin.sha256, pin: Some(pin.url.clone()) });
        let whole = request.get(request.url.clone());
        let is_plain = request.method == whole.method && request.header("range").is_empty();
        let mut answer = match self.bodies.find(pin.sha256)? {
            Some(blob) => Answer::whole(blob),
            None if pin.size > CHECKED_FIRST_BYTES && is_plain => {
                Answer { expected, ..self.follow(&whole)?.0 }
            }
            None => {
                let blob = self.fetch(&whole)?.0;
                check(request, expected, blob)?;
                Answer::whole(blob)
            }
        };
        for (name, value) in [("content-type", &pin.content_type), ("content-disposition", &pin.disposition)]
        {
            if let Some(value) = value
                && answer.status == StatusCode::OK
            {
                answer = answer.with(name, value);
            }
        }
        Ok(answer.on_complete(move |blob| self.meet_download(pin.clone(), blob)))
    }
}

pub fn is_cargo(request: &Request) -> bool {
    request.header("user-agent").starts_with("cargo")
}

fn is_crate(request: &Request) -> bool {
    request.url.path().ends_with(".crate") || is_cargo(request) && request.file_name() == "download"
}

/// Reports whether cargo or git made the request. They check hashes of their own, so nothing is pinned.
fn has_own_lock(request: &Request) -> bool {
    is_cargo(request)
        || request.header("user-agent").starts_with("git/") && !request.url.path().contains("/lfs/")
}

/// Reports whether a response is a file. Pages and the answers of APIs change all the time, so they are not pinned.
fn is_file(url: &Url, headers: &HeaderMap) -> bool {
    let kind = text(headers, "content-type");
    let name = file_name(url);
    let extension = name
        .rsplit_once('.')
        .map(|(_, end)| end)
        .filter(|end| end.contains(|letter: char| letter.is_alphabetic()));
    let is_page = ["html", "event-stream"].iter().any(|word| kind.contains(word))
        && extension.is_none_or(|end| end == "php");
    let is_api = url.host_str().is_some_and(|host| host.starts_with("api.")) || url.path().contains("/api/");
    let is_answer = (kind.contains("json") || kind.contains("xml")) && (extension.is_none() || is_api);
    let is_temporary =
        url.query_pairs().any(|(name, _)| EXPIRING_PARAMETERS.contains(&name.to_lowercase().as_str()))
            || text(headers, "cache-control").contains("no-store") && extension.is_none();
    !(is_page || is_answer || is_temporary)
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
