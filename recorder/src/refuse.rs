//! Turns a refusal into an answer for the client, and a notice or a fault for the run.

use hyper::StatusCode;

use crate::Recorder;
use crate::call::{Answer, Refusal, Request};

impl Recorder<'_> {
    pub(crate) fn refuse(&self, request: &Request, refusal: Refusal) -> Answer<'_> {
        let (status, message) = match refusal {
            Refusal::Status(status, headers) => {
                let mut answer = Answer::text(status, String::new());
                if let Some(challenge) = headers.get("www-authenticate") {
                    answer.headers.insert(hyper::header::WWW_AUTHENTICATE, challenge.clone());
                }
                return answer;
            }
            Refusal::Fatal(fault) => {
                self.state().fault.get_or_insert(fault);
                return cut_for_curl(
                    request,
                    Answer::text(StatusCode::FORBIDDEN, "repro: the run cannot go on\n".into()),
                );
            }
            Refusal::Denied(message) => (None, message),
            // Clients try again after a 502, which is of no use without a network.
            Refusal::Unreachable(message) if self.settings.offline => (Some(StatusCode::FORBIDDEN), message),
            Refusal::Unreachable(message) => (Some(StatusCode::BAD_GATEWAY), message),
        };
        let answer = Answer::text(status.unwrap_or(StatusCode::FORBIDDEN), format!("repro: {message}\n"));
        self.state().notice(message);
        if status.is_some() { cut_for_curl(request, answer) } else { answer }
    }
}

/// Makes curl fail by cutting the connection. Without `--fail`, it takes any complete response for a success.
fn cut_for_curl<'a>(request: &Request, mut answer: Answer<'a>) -> Answer<'a> {
    answer.is_cut = request.header("user-agent").starts_with("curl/");
    answer
}
