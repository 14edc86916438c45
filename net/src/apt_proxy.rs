//! The proxy by which the host's apt reaches its archives.
//!
//! It serves the archives of Debian and Ubuntu alone, since it is often a cache that refuses everything else.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use reqwest::{NoProxy, Proxy};
use url::{Host, Url};

static ARCHIVES: Mutex<Vec<Url>> = Mutex::new(Vec::new());

/// apt reads its own settings, whose files have scopes and includes. It runs only once an archive is asked.
static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let _span = tracing::debug_span!("apt_config").entered();
    let dump = Command::new("apt-config").args(["dump", "--format", "%f %v%n", "Acquire"]).output();
    Settings::parse(&String::from_utf8_lossy(&dump.map(|output| output.stdout).unwrap_or_default()))
});

/// Maps each name, in lower case, to its value.
struct Settings(HashMap<String, String>);

impl Settings {
    fn parse(dump: &str) -> Self {
        let pairs =
            dump.lines().filter_map(|line| line.split_once(' ')).filter(|(_, value)| !value.is_empty());
        Self(pairs.map(|(name, value)| (name.to_lowercase(), value.into())).collect())
    }

    /// Returns a proxy's address, or `DIRECT`. A host's own setting goes first, and https falls back on http.
    fn value_for(&self, url: &Url) -> Option<&str> {
        let of_host = format!("::{}", url.host_str()?);
        let setting = |scheme, suffix| self.0.get(&format!("acquire::{scheme}::proxy{suffix}"));
        let mut suffixes = [of_host.as_str(), ""].into_iter();
        suffixes
            .find_map(|suffix| setting(url.scheme(), suffix).or(setting("http", suffix)))
            .map(String::as_str)
    }
}

/// Says that the addresses below these are apt's archives.
pub fn serve(roots: impl IntoIterator<Item = Url>) {
    // No proxy elsewhere can reach this machine's loopback.
    let is_local = |root: &Url| match root.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    *ARCHIVES.lock().unwrap_or_else(PoisonError::into_inner) =
        roots.into_iter().filter(|root| !is_local(root)).collect();
}

/// Whether a request for this address needs a client with [`proxy`], in place of the proxy variables.
pub fn applies_to(url: &Url) -> bool {
    let is_below = |root: &Url| url.origin() == root.origin() && url.path().starts_with(root.path());
    let is_archive = ARCHIVES.lock().unwrap_or_else(PoisonError::into_inner).iter().any(is_below);
    is_archive && SETTINGS.value_for(url).is_some()
}

/// Whether a request for an archive, which is redirected to `target`, goes on through a proxy of apt's.
pub fn is_proxied(archive: &Url, target: &Url) -> bool {
    applies_to(archive) && SETTINGS.value_for(target).is_some_and(|value| Url::parse(value).is_ok())
}

pub fn proxy() -> Proxy {
    let choose = |url: &Url| SETTINGS.value_for(url).and_then(|value| Url::parse(value).ok());
    Proxy::custom(choose).no_proxy(NoProxy::from_env())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_own_setting_goes_first_and_https_falls_back_on_http() {
        let settings = Settings::parse(
            "Acquire \nAcquire::HTTP::Proxy http://all\nAcquire::http::Proxy::near.test DIRECT\n\
             Acquire::https::Proxy \nAcquire::https::Proxy::far.test http://secure\n",
        );
        let chosen = ["http://far.test", "https://far.test", "https://near.test", "https://other.test"]
            .map(|url| settings.value_for(&url.parse().unwrap()));
        assert_eq!(chosen, ["http://all", "http://secure", "DIRECT", "http://all"].map(Some));
    }
}
