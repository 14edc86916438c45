//! The host's network, with its proxy variables and its trust store.

pub mod mirrors;

use std::io::Read;
use std::sync::OnceLock;
use std::time::Duration;

use repro_envs::{Network, NetworkError, Relay, Session};
use repro_model::root_cause;
use reqwest::blocking::Client;
use url::Url;

pub const USER_AGENT: &str = concat!("repro/", env!("CARGO_PKG_VERSION"));

/// The shared client. It starts at the first request, so a run that needs no network never pays for it.
pub static HTTP: Http = Http { client: OnceLock::new(), is_direct: false };
/// A client that uses no proxy, for our own server on loopback.
static DIRECT: Http = Http { client: OnceLock::new(), is_direct: true };

pub struct Http {
    client: OnceLock<Result<Client, String>>,
    is_direct: bool,
}

impl Http {
    fn request(&self, url: &Url, limit: Option<Duration>) -> Result<Box<dyn Read>, NetworkError> {
        let client = self.client.get_or_init(|| client(self.is_direct));
        let client = client.as_ref().map_err(|cause| NetworkError::Connection(cause.clone()))?;
        let request =
            limit.into_iter().fold(client.get(url.clone()), |request, limit| request.timeout(limit));
        let response = request.send().map_err(|error| NetworkError::Connection(root_cause(&error)))?;
        if response.status().is_success() {
            Ok(Box::new(response))
        } else {
            Err(NetworkError::Status(response.status().as_u16()))
        }
    }
}

impl Network for Http {
    fn get(&self, url: &Url) -> Result<Box<dyn Read>, NetworkError> {
        self.request(url, None)
    }

    fn probe(&self, url: &Url) -> Result<(), NetworkError> {
        self.request(url, Some(Duration::from_secs(5))).map(drop)
    }

    fn relay(&self, session: &Session, work: &mut dyn FnMut(Relay)) -> repro_envs::Result<()> {
        mirrors::relay(session, work)
    }
}

fn client(is_direct: bool) -> Result<Client, String> {
    let builder = if is_direct { Client::builder().no_proxy() } else { Client::builder() };
    builder
        .user_agent(USER_AGENT)
        .connect_timeout(Duration::from_secs(10))
        // This limits each read, not the whole body.
        .timeout(Duration::from_secs(60))
        .build()
        .map_err(|error| root_cause(&error))
}
