//! Answers that no pin holds, such as those of git servers, APIs and npm's registry.

use hyper::StatusCode;
use repro_model::StepPins;

use crate::Recorder;
use crate::call::Answer;

#[derive(PartialEq, Eq, Hash)]
pub struct Live {
    /// The address as the step gave it, before any redirect.
    pub url: String,
    /// The server has nothing there.
    pub is_absent: bool,
}

impl Recorder<'_> {
    pub(crate) fn note_live(&self, url: &str, answer: &Answer) {
        self.state().live.insert(Live { url: url.into(), is_absent: answer.status == StatusCode::NOT_FOUND });
    }

    /// Returns the unpinned answers since the last call, except the downloads that became pins of `met`.
    pub fn take_live(&self, met: &StepPins) -> Vec<Live> {
        let all = std::mem::take(&mut self.state().live);
        all.into_iter().filter(|live| !met.downloads.iter().any(|file| file.url == live.url)).collect()
    }
}
