//! The host's network, with its proxy variables and its trust store.

pub mod mirrors;

use std::io::Read;
use std::sync::OnceLock;
use std::time::Duration;

use repro_envs::{Network, NetworkError, Relay, Session};
use repro_model::root_cause;
use repro_net::{Patience, Setback, apt_proxy};
use reqwest::blocking::Client;
use url::Url;

pub const USER_AGENT: &str = concat!("repro/", env!("CARGO_PKG_VERSION"));

/// The shared client. It starts at the first request, so a run that needs no network never pays for it.
pub static HTTP: Http = Http::new(Route::Variables);
/// A client that uses no proxy, for our own server on loopback.
static DIRECT: Http = Http::new(Route::Direct);
static AS_APT: Http = Http::new(Route::AsApt);

/// Says what chooses a client's proxy.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Variables,
    Direct,
    AsApt,
}

pub struct Http {
    client: OnceLock<Result<Client, String>>,
    route: Route,
}

impl Http {
    const fn new(route: Route) -> Self {
        Self { client: OnceLock::new(), route }
    }

    fn request(&self, url: &Url, limit: Option<Duration>) -> Result<Box<dyn Read>, NetworkError> {
        if self.route == Route::Variables && apt_proxy::applies_to(url) {
            return AS_APT.request(url, limit);
        }
        let client = self.client.get_or_init(|| client(self.route));
        let client = client.as_ref().map_err(|cause| NetworkError::Refused(cause.clone()))?;
        let request =
            limit.into_iter().fold(client.get(url.clone()), |request, limit| request.timeout(limit));
        let response = request.send().map_err(|error| network_error(&error))?;
        match Setback::of_answer(response.status(), response.headers()) {
            None if response.status().is_success() => Ok(Box::new(response)),
            None => Err(NetworkError::Status(response.status().as_u16())),
            busy => Err(NetworkError::new(busy, String::new())),
        }
    }
}

/// Says why a request got no answer.
pub fn network_error(error: &reqwest::Error) -> NetworkError {
    NetworkError::new(Setback::of_error(error), root_cause(error))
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

fn client(route: Route) -> Result<Client, String> {
    let builder = match route {
        Route::Variables => Client::builder(),
        Route::Direct => Client::builder().no_proxy(),
        Route::AsApt => Client::builder().proxy(apt_proxy::proxy()),
    };
    builder
        .user_agent(USER_AGENT)
        .connect_timeout(Duration::from_secs(10))
        // This limits each read, not the whole body.
        .timeout(Patience::usual().silence())
        .build()
        .map_err(|error| root_cause(&error))
}
