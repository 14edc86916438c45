//! Passes the requests for the sandbox's apt sources on to the user's mirrors.
//!
//! These stand in for the runner's own mirror, and may be busier than that. So the recorder waits for them, which most
//! versions of apt do not.

use std::collections::HashMap;

use hyper::StatusCode;
use repro_net::{Patience, Setback, Waiter, pace};
use url::Url;

use crate::call::{Answer, Request};
use crate::upstream::{Chooser, Destination, MAX_REDIRECTS, Unanswered, redirect_of};
use crate::{Recorder, guard};

#[derive(Default)]
pub struct Archives {
    /// The host name in the sandbox's sources. The first part of a path there is the archive's name in the lock.
    pub host: String,
    /// Maps each archive's name to its real addresses. A file that one lacks is looked for at the next.
    pub mirrors: HashMap<String, Vec<Url>>,
}

impl Archives {
    /// Splits an address of the sandbox's sources into the archive's name and the path in it.
    pub(crate) fn split<'u>(&self, url: &'u Url) -> Option<(&'u str, &'u str)> {
        url.path().get(1..).filter(|_| url.host_str() == Some(&self.host))?.split_once('/')
    }

    pub(crate) fn real_addresses(&self, url: &Url) -> Vec<Url> {
        let Some((archive, path)) = self.split(url) else { return Vec::new() };
        // No path may lead out of the mirror's root.
        let within = |root: &Url| {
            root.join(&format!("./{path}")).ok().filter(|real| real.as_str().starts_with(root.as_str()))
        };
        self.mirrors.get(archive).into_iter().flatten().filter_map(within).collect()
    }
}

impl Waiter for Recorder<'_> {
    fn is_interrupted(&self) -> bool {
        self.server.stop.is_cancelled()
    }

    fn show(&self, text: &str) {
        self.state().notice(text.into());
    }
}

/// An attempt that may be worth another. It keeps the server's answer, for the case that it is the last.
type Failure<'a> = (Option<Setback>, Result<Box<Answer<'a>>, String>);

impl Recorder<'_> {
    /// Asks each of the archive's addresses until one has the file. If none has, the first one's answer stands.
    pub(crate) fn ask_archive(&self, request: &Request, first: &Url) -> Result<Answer<'_>, String> {
        let answer = self.ask_patiently(request, first);
        if answer
            .as_ref()
            .is_ok_and(|answer| ![StatusCode::NOT_FOUND, StatusCode::GONE].contains(&answer.status))
        {
            return answer;
        }
        let others = self.settings.archives.real_addresses(&request.url).into_iter().skip(1);
        let mut answers = others.filter_map(|real| self.ask_patiently(request, &real).ok());
        answers.find(|other| other.status.is_success()).map_or(answer, Ok)
    }

    fn ask_patiently(&self, request: &Request, real: &Url) -> Result<Answer<'_>, String> {
        let attempt = || {
            pace::await_turn(real, self);
            let answer = self.follow_archive(request, real).map_err(|Unanswered { cause, setback }| {
                // apt tries a server that takes no connection again by itself.
                (setback.filter(|setback| *setback != Setback::Unreachable), Err(cause))
            })?;
            let Some(setback) = Setback::of_answer(answer.status, &answer.headers) else { return Ok(answer) };
            pace::note(real, setback);
            Err((Some(setback), Ok(Box::new(answer))))
        };
        let server = real.host_str().unwrap_or_default();
        Patience::usual()
            .retry(server, self, |failure: &Failure| failure.0, attempt)
            .or_else(|(_, last)| last.map(|answer| *answer))
    }

    /// Follows redirects from the real address, to which they are relative.
    fn follow_archive(&self, request: &Request, start: &Url) -> Result<Answer<'_>, Unanswered> {
        let chooser =
            if repro_net::apt_proxy::applies_to(start) { Chooser::AptProxy } else { Chooser::Archive };
        let mut real = start.clone();
        for _ in 0..MAX_REDIRECTS {
            // A mirror elsewhere does not get to send requests to the host's own loopback.
            let destination = match real.origin() == start.origin() {
                true => Destination { url: real.clone(), chooser },
                false if repro_net::apt_proxy::is_proxied(start, &real) && !guard::names_private(&real) => {
                    Destination { url: real.clone(), chooser }
                }
                false => self.destination(&real)?,
            };
            let answer =
                self.exchange(&Request { url: real.clone(), ..request.clone() }, destination, None)?;
            match redirect_of(&answer, &real) {
                Some(next) => real = next,
                None => return Ok(answer),
            }
        }
        Err(String::from("it redirects too often").into())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use hyper::Method;
    use tiny_http::{Header, Response};

    use super::*;
    use crate::{Authority, Settings};

    #[test]
    fn a_busy_mirror_is_waited_for_and_a_file_that_it_lacks_comes_from_the_next_address() {
        let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
        let root = |name| Url::parse(&format!("http://{}/{name}/", server.server_addr())).unwrap();
        let mirrors = [("debian".into(), vec![root("mirror"), root("snapshot")])].into();
        let first = root("mirror").join("a.deb").unwrap();
        let answers = [
            (429, "Retry-After: 0"),
            (503, "Server: test"),
            (302, "Location: moved.deb"),
            (404, "Server: test"),
            (200, "Server: test"),
        ];
        let serving = std::thread::spawn(move || {
            answers.map(|(status, header)| {
                let request = server.recv().unwrap();
                let path = request.url().to_owned();
                request
                    .respond(Response::empty(status).with_header(header.parse::<Header>().unwrap()))
                    .unwrap();
                path
            })
        });

        let home = tempfile::tempdir().unwrap();
        let store = repro_cache::Store::open(home.path()).unwrap();
        let lease = store.lease().unwrap();
        let settings =
            Settings { archives: Archives { host: "apt.test".into(), mirrors }, ..Settings::default() };
        let recorder =
            Recorder::new(&lease, settings, Authority::of_store(&lease).unwrap(), Ipv4Addr::LOCALHOST)
                .unwrap();
        let url = "http://apt.test/debian/a.deb".parse().unwrap();
        let request = Request { method: Method::GET, url, headers: Default::default(), system: None };
        let status =
            recorder.serve_during(|| recorder.ask_archive(&request, &first).map(|answer| answer.status));
        assert_eq!(status, Ok(StatusCode::OK));
        let asked =
            ["/mirror/a.deb", "/mirror/a.deb", "/mirror/a.deb", "/mirror/moved.deb", "/snapshot/a.deb"];
        assert_eq!(serving.join().unwrap(), asked);
    }
}
