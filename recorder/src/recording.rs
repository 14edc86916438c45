//! Puts what passed through into the store, without secrets.

use std::collections::{BTreeMap, BTreeSet};

use repro_cache::{Result, Screen};
use repro_model::{Digest, Exchange};

use crate::Recorder;
use crate::bodies::Blob;

/// An answer that is larger than this is not checked for a token.
const MAX_TOKEN_BYTES: u64 = 64 << 10;
const TOKEN_FIELDS: [&str; 6] =
    ["token", "access_token", "id_token", "refresh_token", "SessionToken", "authorizationToken"];

pub struct Recording {
    pub exchanges: Vec<Exchange>,
    /// The tree of the exchanges' bodies, which the lease holds.
    pub bodies: Option<Digest>,
    /// The addresses whose answers are not kept.
    pub left_out: Vec<String>,
}

impl Recorder<'_> {
    /// Masks the exchanges, and stores the bodies that hold no secret. Call it once no request is being served.
    pub fn finish(&self, screen: &Screen) -> Result<Recording> {
        let mut exchanges = std::mem::take(&mut self.state().exchanges);
        let mut verdicts = BTreeMap::new();
        let mut left_out = BTreeSet::new();
        for exchange in &mut exchanges {
            exchange.url = masked_url(&exchange.url, screen);
            exchange.range = exchange.range.as_deref().map(|range| screen.mask(range));
            exchange.headers.retain(|(name, _)| !screen.finds(name));
            for (_, value) in &mut exchange.headers {
                *value = masked_url(value, screen);
            }
            let is_clean = |&(digest, size): &(Digest, u64)| {
                let blob = Blob { digest, size };
                *verdicts
                    .entry(blob)
                    .or_insert_with(|| !self.bodies.holds_secret(digest, screen) && !self.grants_token(blob))
            };
            exchange.body = exchange.body.filter(is_clean);
            if exchange.body.is_none() {
                left_out.insert(exchange.url.clone());
            }
        }
        let kept = verdicts.into_iter().filter_map(|(blob, is_clean)| is_clean.then_some(blob)).collect();
        Ok(Recording {
            exchanges,
            bodies: self.bodies.publish(&kept, screen)?,
            left_out: Vec::from_iter(left_out),
        })
    }

    /// Reports whether a body looks like a server's grant of a token, which no screen would know of.
    pub(crate) fn grants_token(&self, blob: Blob) -> bool {
        if blob.size > MAX_TOKEN_BYTES {
            return false;
        }
        let bytes = self.bodies.read(blob).unwrap_or_default();
        let is_form = bytes.starts_with(b"access_token=");
        is_form
            || serde_json::from_slice::<serde_json::Value>(&bytes)
                .is_ok_and(|json| TOKEN_FIELDS.iter().any(|name| json[name].is_string()))
    }
}

/// Masks the secrets in a URL. Each client escapes in its own way, so if a secret shows only after decoding,
/// everything after the host is hidden.
pub fn masked_url(url: &str, screen: &Screen) -> String {
    let masked = screen.mask(url);
    let holds = |text: &str| screen.finds(percent_encoding::percent_decode_str(text).collect::<Vec<u8>>());
    if !holds(&masked) && !holds(&masked.replace('+', " ")) {
        return masked;
    }
    let site = url::Url::parse(&masked).map(|url| url.origin().ascii_serialization() + "/");
    site.unwrap_or_default() + "***"
}
