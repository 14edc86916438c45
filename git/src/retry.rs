//! Applies the policy for requests to git's own, whose faults are known only by its messages and its trace.

use std::io;
use std::os::fd::AsRawFd;

use repro_core::net::{Patience, Setback};
use repro_core::{Error, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::command::Git;

const BROKEN: [&str; 8] = [
    "RPC failed",
    "early EOF",
    "unexpected disconnect",
    "Connection reset",
    "Empty reply from server",
    "Operation too slow",
    "transfer closed",
    "bytes missing",
];

/// Runs the command that `make` gives, again if `server` has a fault that may pass. Returns its output.
pub fn run<'a>(
    server: &str,
    should_stop: &'a dyn Fn() -> bool,
    make: impl Fn() -> Git<'a>,
) -> Result<String> {
    let patience = Patience::usual();
    let silence = patience.silence().as_secs().max(1).to_string();
    let attempt = || {
        // git shows a response's headers only in its trace. That may hold a login, so it goes to a file in memory.
        let trace = memfd_create("trace", MemfdFlags::CLOEXEC)
            .map_err(|cause| (io::Error::from(cause).into(), None))?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), trace.as_raw_fd());
        let git = make().env("LC_ALL", "C").env("GIT_TRACE_CURL", &path).env("GIT_TRACE_CURL_NO_DATA", "1");
        let git = git.setting("http.lowSpeedLimit", "1");
        git.setting("http.lowSpeedTime", &silence).until(should_stop).text().map_err(|error| {
            let Error::Git { cause, .. } = &error else { return (error, None) };
            let setback = setback(cause, &String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_default()));
            (error, setback)
        })
    };
    patience.retry(server, &should_stop, |(_, setback)| *setback, attempt).map_err(|(error, setback)| match (
        error,
        setback.and_then(Setback::retry_after),
    ) {
        _ if should_stop() => Error::Interrupted,
        (Error::Git { command, cause }, Some(wait)) => {
            let cause = format!("{cause}. The server asks to be left alone for {} s", wait.as_secs());
            Error::Git { command, cause }
        }
        (error, _) => error,
    })
}

fn setback(message: &str, trace: &str) -> Option<Setback> {
    let received = trace.lines().rev().filter_map(|line| Some(line.split_once("<= Recv header: ")?.1));
    let of_last_response =
        received.take_while(|line| !line.starts_with("HTTP/")).filter_map(|line| line.split_once(':'));
    let header =
        |wanted: &str| Some(of_last_response.clone().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?.1);
    match message.split_once("returned error: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok()) {
        Some(status) => Setback::of_status(status, header),
        None => BROKEN.iter().any(|words| message.contains(words)).then_some(Setback::Broken),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_decides_before_the_words_around_it() {
        let status = |code| {
            setback(&format!("RPC failed; HTTP {code} curl 22 The requested URL returned error: {code}"), "")
        };
        assert_eq!(status(429), Some(Setback::Busy { status: 429, retry_after: None }));
        assert_eq!(status(403), None);
        assert_eq!(setback("fetch-pack: unexpected disconnect while reading", ""), Some(Setback::Broken));
        assert_eq!(setback("repository 'https://git.test/a.git/' not found", ""), None);
    }

    #[test]
    fn only_the_last_response_says_how_long_to_wait() {
        let wait = |headers: &[&str]| {
            let trace: String =
                headers.iter().map(|line| format!("1 http.c:7 <= Recv header: {line}\n")).collect();
            setback("returned error: 429", &trace)?.retry_after().map(|wait| wait.as_secs())
        };
        assert_eq!(wait(&["HTTP/2 429", "retry-after: 7"]), Some(7));
        assert_eq!(wait(&["HTTP/1.1 302 Found", "Retry-After: 7", "HTTP/1.1 429 -"]), None);
    }
}
