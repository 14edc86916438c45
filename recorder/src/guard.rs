//! Recognises what a step may not do: write to a server, or reach the host itself.

use std::net::IpAddr;

use hyper::Method;
use url::{Host, Url};

use crate::call::Request;

/// Reports whether the request could change something. `body` is given if it is small.
pub fn writes(request: &Request, body: Option<&[u8]>) -> bool {
    let path = request.url.path();
    match request.method {
        Method::GET | Method::HEAD | Method::OPTIONS => {
            request.url.query() == Some("service=git-receive-pack")
        }
        Method::POST if path.ends_with("/git-upload-pack") => request.header("content-type") != GIT_READ,
        Method::POST if path.ends_with("/info/lfs/objects/batch") => {
            let batch = body.and_then(|body| serde_json::from_slice::<serde_json::Value>(body).ok());
            batch.is_none_or(|batch| batch["operation"] != "download")
        }
        Method::POST => !path.contains("/-/npm/v1/security/"),
        _ => true,
    }
}

const GIT_READ: &str = "application/x-git-upload-pack-request";

/// Reports whether an address is the host's loopback, or link-local, where clouds keep a machine's credentials.
pub fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local() || address.octets()[0] == 0,
        IpAddr::V6(address) => {
            let is_amazons_metadata = address.segments()[..2] == [0xfd00, 0xec2];
            address.is_loopback()
                || address.is_unspecified()
                || address.is_unicast_link_local()
                || is_amazons_metadata
        }
    }
}

/// Reports whether a URL's host is private as it is written. Other names are checked when they are resolved.
pub fn names_private(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        Some(Host::Ipv4(address)) => is_private(address.into()),
        Some(Host::Ipv6(address)) => is_private(address.into()),
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_private_address_is_known() {
        let is_refused = |host: &str| names_private(&format!("http://{host}/").parse().unwrap());
        let private = [
            "127.0.0.1",
            "127.9.9.9",
            "0x7f.1",
            "2130706433",
            "0.0.0.0",
            "169.254.169.254",
            "LOCALHOST.",
            "a.localhost",
            "[::1]",
            "[::]",
            "[::ffff:127.0.0.1]",
            "[fe80::1]",
            "[fd00:ec2::254]",
        ];
        assert_eq!(private.map(is_refused), [true; 13]);
        assert_eq!(
            ["192.0.2.1", "10.1.2.3", "localhost.example", "[2001:db8::1]"].map(is_refused),
            [false; 4]
        );
    }

    #[test]
    fn reads_are_told_from_writes() {
        for (method, path, body, is_write) in [
            ("GET", "r/info/refs?service=git-upload-pack", "", false),
            ("GET", "r/info/refs?service=git-receive-pack", "", true),
            ("POST", "r/git-upload-pack", "", false),
            ("POST", "r/git-receive-pack", "", true),
            ("POST", "hook?to=/git-upload-pack", "", true),
            ("POST", "r/info/lfs/objects/batch", r#"{"operation": "download"}"#, false),
            ("POST", "r/info/lfs/objects/batch", r#"{"operation": "upload"}"#, true),
            ("PUT", "r/git-upload-pack", "", true),
            ("DELETE", "a", "", true),
        ] {
            let method = method.parse().unwrap();
            let url = format!("https://example.test/{path}").parse().unwrap();
            let request = Request { method, url, headers: Default::default(), system: None }
                .with("content-type", GIT_READ);
            assert_eq!(writes(&request, Some(body.as_bytes())), is_write, "{path}");
        }
    }
}
