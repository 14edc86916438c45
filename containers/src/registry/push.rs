//! Sends the parts of an image to a registry, as the OCI distribution specification says under "Push".

use std::io::{self, Read};

use repro_envs::NetworkError;
use repro_envs::image::Layout;
use repro_model::Digest;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Method, StatusCode};

use super::connection::{Connection, NetworkResult};

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const ACTIONS: &str = "pull,push";
const PIECE_BYTES: u64 = 128 << 10;

/// Sends a blob, unless the registry has it.
pub fn blob(connection: &Connection, layout: &Layout, digest: Digest, size: u64) -> NetworkResult<()> {
    let _span = tracing::debug_span!("push_blob", %digest, bytes = size).entered();
    let known = connection.url_of(&format!("blobs/{digest}"))?;
    match connection.exchange(ACTIONS, || Ok(connection.request(Method::HEAD, &known)))? {
        absent if absent.status() == StatusCode::NOT_FOUND => {}
        answer => return connection.body_of(answer).map(drop),
    }

    let uploads = connection.url_of("blobs/uploads/")?;
    let begin = || Ok(connection.request(Method::POST, &uploads).header(CONTENT_LENGTH, 0));
    let begun = connection.exchange(ACTIONS, begin)?;
    let place = begun.headers().get(LOCATION).and_then(|place| begun.url().join(place.to_str().ok()?).ok());
    connection.body_of(begun)?;
    let mut place =
        place.ok_or_else(|| NetworkError::Refused("the registry names no place for the upload".into()))?;
    place.query_pairs_mut().append_pair("digest", &digest.to_string());

    let upload = || {
        let mut file = fs_err::File::open(layout.blob(digest)).map_err(unreadable)?;
        let pieces = std::iter::from_fn(move || {
            let mut piece = Vec::new();
            let read = file.by_ref().take(PIECE_BYTES).read_to_end(&mut piece);
            read.map(|count| (count > 0).then_some(piece)).transpose()
        });
        Ok(connection.upload(&place, size, pieces)?.header(CONTENT_TYPE, "application/octet-stream"))
    };
    connection.body_of(connection.exchange(ACTIONS, upload)?).map(drop)
}

/// Sends a manifest, and gives it `version`, which is a tag or its digest.
pub fn manifest(
    connection: &Connection,
    layout: &Layout,
    digest: Digest,
    version: &str,
) -> NetworkResult<()> {
    let _span = tracing::debug_span!("push_manifest").entered();
    let manifest = fs_err::read(layout.blob(digest)).map_err(unreadable)?;
    let url = connection.url_of(&format!("manifests/{version}"))?;
    let put = || {
        Ok(connection.request(Method::PUT, &url).header(CONTENT_TYPE, OCI_MANIFEST).body(manifest.clone()))
    };
    connection.body_of(connection.exchange(ACTIONS, put)?).map(drop)
}

fn unreadable(cause: io::Error) -> NetworkError {
    NetworkError::Refused(cause.to_string())
}
