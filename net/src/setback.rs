//! The faults that may pass, and how to tell them from those that last.

use std::time::{Duration, SystemTime};

use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, HeaderName, RETRY_AFTER};

/// A fault after which another attempt may succeed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Setback {
    /// No connection could be made.
    Unreachable,
    /// The connection was cut, or fell silent.
    Broken,
    /// The server answered that it cannot serve the request now.
    Busy { status: u16, retry_after: Option<Duration> },
}

impl Setback {
    /// Returns `None` for an answer that would be the same the next time.
    pub fn of_answer(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        Self::of_status(status.as_u16(), |name| headers.get(name)?.to_str().ok())
    }

    /// Does the same for another program's request. `header` looks up a header by its name, as far as that is known.
    pub fn of_status<'a>(status: u16, header: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        matches!(status, 408 | 429 | 500 | 502..=599)
            .then(|| Self::Busy { status, retry_after: retry_after(header) })
    }

    /// Returns `None` for a request that cannot be made, or that is redirected without end.
    pub fn of_error(error: &reqwest::Error) -> Option<Self> {
        let setback = if error.is_connect() { Self::Unreachable } else { Self::Broken };
        (!error.is_builder() && !error.is_redirect()).then_some(setback)
    }

    pub fn retry_after(self) -> Option<Duration> {
        if let Self::Busy { retry_after, .. } = self { retry_after } else { None }
    }
}

/// Reads `Retry-After`, which is a number of seconds or a date.
fn retry_after<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Option<Duration> {
    let text = |name: HeaderName| Some(header(name.as_str())?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    if let Ok(seconds) = text(RETRY_AFTER)?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    // The server's own date goes first, since this machine's clock may be wrong.
    date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_as_seconds_or_as_a_date_by_the_servers_clock() {
        for (value, seconds) in [
            ("7", Some(7)),
            ("Sun, 06 Nov 1994 08:50:00 GMT", Some(23)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = [(RETRY_AFTER, value), (DATE, "Sun, 06 Nov 1994 08:49:37 GMT")];
            let headers = headers.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
            let setback = Setback::of_answer(StatusCode::TOO_MANY_REQUESTS, &headers).unwrap();
            assert_eq!(setback.retry_after(), seconds.map(Duration::from_secs), "{value}");
        }
    }

    #[test]
    fn only_some_statuses_may_pass() {
        let passes = |status| Setback::of_answer(StatusCode::from_u16(status).unwrap(), &HeaderMap::new());
        assert!([408, 429, 500, 502, 503, 504].map(passes).iter().all(Option::is_some));
        assert_eq!([200, 302, 401, 403, 404, 410, 501].map(passes), [None; 7]);
    }
}
