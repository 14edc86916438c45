//! Tells an index's passing faults from an installer's verdicts, and waits for the former.

use repro_net::Setback;

use crate::build_sandbox::{BuildSandbox, Failure, Task};
use crate::{Error, NetworkError, Result, Session, Watched};

const INDEX: &str = "the Python index";
/// What comes before a status in the messages of uv and of pip.
const BEFORE_STATUS: [&str; 4] =
    ["HTTP status client error (", "HTTP status server error (", "ResponseError('too many ", "HTTP error "];
/// uv has come to an answer, whatever a build has printed on the way.
const VERDICTS: [&str; 2] = ["No solution found", "The build backend returned an error"];
const UNREACHABLE: [&str; 2] = ["client error (Connect)", "NewConnectionError"];
const BROKEN: [&str; 7] = [
    "error sending request",
    "error decoding response body",
    "error reading a body from connection",
    "operation timed out",
    "ReadTimeoutError",
    "IncompleteRead",
    "ProtocolError",
];

/// Runs a task that asks an index, again while the index has a fault that may pass. The inner result is that of
/// [`BuildSandbox::attempt`], so a failure there is the installer's own verdict.
pub fn attempt(
    session: &Session,
    sandbox: &mut BuildSandbox,
    task: &Task,
) -> Result<Result<String, Failure>> {
    let once = || match sandbox.attempt(task.clone())? {
        Err((_, output)) if let Some(setback) = setback(&output) => Err(Error::Download {
            url: format!("from {INDEX}"),
            cause: NetworkError::new(Some(setback), output),
        }),
        verdict => Ok(verdict),
    };
    Watched(session.observer).retry(INDEX, once)
}

fn setback(output: &str) -> Option<Setback> {
    if VERDICTS.iter().any(|words| output.contains(words)) {
        return None;
    }
    // pip also warns of the faults that it gets through, as long as it has attempts left.
    let counts = |line: &&str| !line.contains("Retrying (Retry(") || line.contains("total=0");
    let output = &output.lines().filter(counts).collect::<String>();
    let status = BEFORE_STATUS.iter().find_map(|words| output.rsplit_once(words)?.1.get(..3)?.parse().ok());
    let has = |all: &[&str]| all.iter().any(|words| output.contains(words));
    match status {
        Some(status) => Setback::of_status(status, |_| None),
        None if has(&UNREACHABLE) => Some(Setback::Unreachable),
        None => has(&BROKEN).then_some(Setback::Broken),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fault_of_the_index_may_pass() {
        let busy = |status| Some(Setback::Busy { status, retry_after: None });
        for (output, expected) in [
            ("Caused by: HTTP status server error (503 Service Unavailable) for url (x)", busy(503)),
            ("Caused by: HTTP status client error (404 Not Found) for url (x)", None),
            ("(Caused by ResponseError('too many 503 error responses'))", busy(503)),
            (
                "error sending request for url (x)\n  Caused by: client error (Connect)",
                Some(Setback::Unreachable),
            ),
            ("Caused by: error decoding response body", Some(Setback::Broken)),
            ("Retrying (Retry(total=4)) after ReadTimeoutError\nERROR: ResolutionImpossible", None),
            ("The build backend returned an error\n  urllib3.exceptions.ProtocolError", None),
            ("Because there is no version of alpha==9, your requirements are unsatisfiable.", None),
        ] {
            assert_eq!(setback(output), expected, "{output}");
        }
    }
}
