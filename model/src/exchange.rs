//! A recorded HTTP request with its response.

use serde::{Deserialize, Serialize};

use crate::Digest;

/// The header with which the recorder marks a package index.
pub const INDEX_HEADER: &str = "x-repro-index";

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
