//! Fetches the keys that issuers sign with, and follows their rotation.

use std::collections::HashMap;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use repro_model::root_cause;
use reqwest::blocking::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::{Host, Url};

use crate::{Error, Result, locked};

/// A key that its issuer has withdrawn is accepted for at most this long.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// While an issuer cannot be reached, its last keys serve for this long.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// Anyone can send a token with an unknown key, so an issuer is asked at most this often.
const PAUSE: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;

type KeySet = HashMap<String, DecodingKey>;

#[derive(Default)]
pub struct Keys(Mutex<HashMap<String, Arc<Issuer>>>);

#[derive(Default)]
struct Issuer {
    /// The keys by their ids, and when they were fetched.
    keys: Mutex<Option<(Instant, KeySet)>>,
    /// When the last attempt to fetch them ended, and why it failed. It is locked during an attempt.
    attempt: Mutex<Option<(Instant, Option<String>)>>,
}

/// Whether keys may be fetched from this address: over HTTPS, or from this machine.
pub fn is_secure(url: &Url) -> bool {
    let is_local = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    url.scheme() == "https" || url.scheme() == "http" && is_local
}

impl Keys {
    /// Returns the key with this id, or `None` if the issuer publishes none. The issuer must be a trusted one.
    pub fn find(&self, issuer: &str, id: &str) -> Result<Option<DecodingKey>> {
        let known = locked(&self.0).entry(issuer.into()).or_default().clone();
        known.find(id, Instant::now(), || {
            fetch(issuer).map_err(|cause| format!("{issuer}: {}", root_cause(&*cause)))
        })
    }
}

impl Issuer {
    fn find(
        &self,
        id: &str,
        now: Instant,
        fetch: impl Fn() -> Result<KeySet, String>,
    ) -> Result<Option<DecodingKey>> {
        let cached = |age: Duration| {
            let keys = locked(&self.keys);
            keys.as_ref()
                .filter(|(fetched, _)| now - *fetched < age)
                .and_then(|(_, keys)| keys.get(id).cloned())
        };
        if let Some(key) = cached(FRESH_FOR) {
            return Ok(Some(key));
        }
        let mut attempt = locked(&self.attempt);
        if attempt.as_ref().is_none_or(|(ended, _)| now - *ended >= PAUSE) {
            let begun = Instant::now();
            let fetched = fetch().map(|keys| *locked(&self.keys) = Some((now, keys)));
            *attempt = Some((now + begun.elapsed(), fetched.err()));
        }
        match (cached(KEPT_FOR), attempt.as_ref().and_then(|(_, failure)| failure.clone())) {
            (None, Some(failure)) => Err(Error::Issuer(failure)),
            (key, _) => Ok(key),
        }
    }
}

fn fetch(issuer: &str) -> Result<KeySet, Box<dyn std::error::Error>> {
    #[derive(Deserialize)]
    struct Configuration {
        issuer: String,
        jwks_uri: String,
    }
    #[derive(Deserialize)]
    struct Published {
        keys: Vec<serde_json::Value>,
    }
    let _span = tracing::info_span!("fetch_keys", issuer).entered();
    let client = Client::builder().user_agent(concat!("repro/", env!("CARGO_PKG_VERSION")));
    let client = client.timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build()?;
    let configuration: Configuration = get(&client, &format!("{issuer}/.well-known/openid-configuration"))?;
    if configuration.issuer != issuer {
        return Err("its configuration is that of another issuer".into());
    }
    let address = Url::parse(&configuration.jwks_uri)?;
    if !is_secure(&address) || issuer.starts_with("https:") && address.scheme() != "https" {
        return Err("its keys are not served over HTTPS".into());
    }
    // A key of a kind that is not used here must not spoil the others.
    let usable = |key: serde_json::Value| {
        let jwk: Jwk = serde_json::from_value(key).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() == AlgorithmFamily::Rsa)?;
        Some((jwk.common.key_id?, key))
    };
    Ok(get::<Published>(&client, address.as_str())?.keys.into_iter().filter_map(usable).collect())
}

fn get<T: DeserializeOwned>(client: &Client, url: &str) -> Result<T, Box<dyn std::error::Error>> {
    let mut document = Vec::new();
    client.get(url).send()?.error_for_status()?.take(MAX_DOCUMENT_BYTES).read_to_end(&mut document)?;
    Ok(serde_json::from_slice(&document)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_their_issuer_and_outlast_a_short_outage() {
        let issuer = Issuer::default();
        let start = Instant::now();
        // `published` is the one key that the issuer has at that second, or `None` while it is down.
        let find = |id: &str, second: u64, published: Option<&str>| {
            let key =
                |id: &str| KeySet::from([(id.into(), DecodingKey::from_rsa_raw_components(&[1], &[3]))]);
            let found = issuer
                .find(id, start + Duration::from_secs(second), || published.map(key).ok_or("down".into()));
            found.map(|key| key.is_some()).ok()
        };
        assert_eq!(find("old", 0, Some("old")), Some(true));
        assert_eq!(find("new", 1, Some("new")), Some(false), "the issuer is not asked again so soon");
        assert_eq!(find("new", 10, Some("new")), Some(true));
        assert_eq!(find("old", 11, Some("new")), Some(false));
        assert_eq!(find("new", 400, Some("newer")), Some(false), "a withdrawn key lapses");
        assert_eq!(find("newer", 1000, None), Some(true));
        assert_eq!(find("newer", 5000, None), None);
    }
}
