//! A recorded HTTP request with its response.

use serde::{Deserialize, Serialize};

use crate::Digest;

/// The header with which the recorder marks a package index.
pub const INDEX_HEADER: &str = "x-repro-index";
/// The header with which it marks an answer that another user may not get: the step sent a login, or `--add-host`
/// chose the server.
pub const PRIVATE_HEADER: &str = "x-repro-private";
/// The header of an index that a thin bundle has cut down to what its run used.
pub const TRIMMED_HEADER: &str = "x-repro-trimmed";

/// A request of a step, without its headers, and the answer.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub step: usize,
    pub method: String,
    /// The request's URL, with `***` in place of any secret.
    pub url: String,
    pub range: Option<String>,
    /// The digest of the request's decoded body.
    pub request: Option<Digest>,
    /// A short hash of the types that the client accepts.
    pub variant: String,
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// The digest and the size of the response's body. It is `None` if the body was left out of the record.
    pub body: Option<(Digest, u64)>,
    /// The connection ended before the body did.
    pub is_cut: bool,
}

impl Exchange {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Whether the answer is the whole of a file or a page.
    pub fn is_whole(&self) -> bool {
        self.method == "GET" && self.status == 200 && !self.is_cut
    }
}
