//! Applies the policy for requests to git's own, whose faults are known only by their messages.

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
        let git = make().env("LC_ALL", "C").setting("http.lowSpeedLimit", "1");
        git.setting("http.lowSpeedTime", &silence).until(should_stop).text()
    };
    let judge = |error: &Error| if let Error::Git { cause, .. } = error { setback(cause) } else { None };
    let result = patience.retry(server, &should_stop, judge, attempt);
    result.map_err(|error| if should_stop() { Error::Interrupted } else { error })
}

fn setback(message: &str) -> Option<Setback> {
    match message.split_once("returned error: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok()) {
        Some(status) => Setback::of_status(status),
        None => BROKEN.iter().any(|words| message.contains(words)).then_some(Setback::Broken),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_decides_before_the_words_around_it() {
        let status = |code| {
            setback(&format!("RPC failed; HTTP {code} curl 22 The requested URL returned error: {code}"))
        };
        assert_eq!(status(429), Some(Setback::Busy { status: 429, retry_after: None }));
        assert_eq!(status(403), None);
        assert_eq!(setback("fetch-pack: unexpected disconnect while reading"), Some(Setback::Broken));
        assert_eq!(setback("repository 'https://git.test/a.git/' not found"), None);
    }
}
