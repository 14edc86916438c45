//! Applies the policy for requests to git's own, whose faults are known only by its messages and its trace.

use repro_core::net::{Patience, Setback};
use repro_core::{Error, Result};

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
        let git = make().env("LC_ALL", "C").env("GIT_TRACE_CURL", "1").env("GIT_TRACE_CURL_NO_DATA", "1");
        let git = git.env("GIT_TRACE_REDACT", "1").setting("http.lowSpeedLimit", "1");
        git.setting("http.lowSpeedTime", &silence).until(should_stop).text().map_err(|error| {
            let Error::Git { command, cause: printed } = error else { return (error, None) };
            let cause = without_trace(&printed);
            let setback = setback(&cause, &printed);
            (Error::Git { command, cause }, setback)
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

/// git shows a response's headers only in its trace, each line of which starts with the time. That may hold a login.
fn without_trace(printed: &str) -> String {
    let is_traced = |line: &str| {
        let time = line.get(.."00:00:00.000000".len());
        time.is_some_and(|time| time.chars().all(|letter| letter.is_ascii_digit() || ":.".contains(letter)))
    };
    let messages: Vec<&str> = printed.lines().filter(|line| !is_traced(line)).collect();
    messages.join("\n").trim().trim_start_matches("fatal: ").into()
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
    fn the_trace_is_no_part_of_the_message() {
        let printed = "02:17:34.000120 http.c:845    == Info: [authorization: Basic abc]\n\
                       02:17:34.000125 http.c:804    <= Recv header:\nfatal: repository not found";
        assert_eq!(without_trace(printed), "repository not found");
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
