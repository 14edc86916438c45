//! Requests for a service of the runner's own, which the job's thread answers. They are not recorded.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::mpsc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use url::Url;

use crate::call::{Outcome, Reply, Request};
use crate::deliver::{describe_part, range};
use crate::outgoing::outgoing;
use crate::{Recorder, locked};

pub const LOCAL_HOST: &str = "results.repro.internal";

pub struct LocalRequest {
    request: Request,
    /// The request's body, in a file that has no name and goes when it is closed.
    pub body: File,
    reply: mpsc::Sender<LocalResponse>,
}

pub enum LocalResponse {
    Json(u16, serde_json::Value),
    Empty(u16),
    /// A file and its content type. A client may ask for a range of it.
    File(File, &'static str),
}

impl LocalRequest {
    pub fn method(&self) -> &str {
        self.request.method.as_str()
    }

    pub fn url(&self) -> &Url {
        &self.request.url
    }

    /// Returns a header's value, or an empty string if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.request.header(name)
    }

    pub fn answer(self, answer: LocalResponse) {
        self.reply.send(answer).ok();
    }
}

impl Recorder<'_> {
    /// Takes the next request whose whole body has arrived.
    pub fn take_local_request(&self) -> Option<LocalRequest> {
        locked(&self.local_calls).pop_front()
    }

    pub(crate) fn serve_locally(
        &self,
        request: Request,
        mut incoming: Incoming,
        reply: Reply,
    ) -> Outcome<()> {
        let mut body = self.bodies.scratch()?;
        loop {
            match self.server.wait(incoming.frame()) {
                Ok(Some(Ok(frame))) => body.write_all(frame.data_ref().map_or(&[], |data| data))?,
                Ok(None) => break,
                // The client is gone, or the run has ended.
                Ok(Some(Err(_))) | Err(_) => return Ok(()),
            }
        }
        body.rewind()?;
        let (sender, answered) = mpsc::channel();
        locked(&self.local_calls).push_back(LocalRequest { request: request.clone(), body, reply: sender });
        // The job's thread may never take the call, so keep looking whether the run has ended.
        let answer = loop {
            match answered.recv_timeout(std::time::Duration::from_millis(50)) {
                Ok(answer) => break answer,
                Err(mpsc::RecvTimeoutError::Timeout) if !self.server.stop.is_cancelled() => {}
                Err(_) => return Ok(()),
            }
        };

        let (out, channel) = outgoing();
        let mut response = Response::new(channel);
        let (status, kind, text, file) = match answer {
            LocalResponse::Json(status, value) => (status, "application/json", value.to_string(), None),
            LocalResponse::Empty(status) => (status, "text/plain", String::new(), None),
            LocalResponse::File(file, kind) => (200, kind, String::new(), Some(file)),
        };
        let size =
            file.as_ref().map_or(Ok(text.len() as u64), |file| file.metadata().map(|found| found.len()))?;
        let part = ["x-ms-range", "range"]
            .into_iter()
            .find_map(|name| range(request.header(name), size))
            .filter(|_| file.is_some());
        *response.status_mut() = part
            .as_ref()
            .map_or(StatusCode::from_u16(status).unwrap_or_default(), |_| StatusCode::PARTIAL_CONTENT);
        response.headers_mut().insert("content-type", hyper::header::HeaderValue::from_static(kind));
        response.headers_mut().insert("content-length", size.into());
        if let Some(part) = &part {
            describe_part(response.headers_mut(), StatusCode::PARTIAL_CONTENT, part, size);
        }
        reply.send(response).ok();
        self.send(&out, text.into());
        file.map_or(Ok(()), |file| self.send_part(&file, part.unwrap_or(0..size), &out))
    }
}
