//! Parses and joins web addresses, and hides their credentials.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{Error, Result};

/// Appends a path from an index to `root`.
pub fn join(root: &Url, path: &str) -> Result<Url> {
    // The dot keeps a colon in a file's name from being read as a scheme.
    root.join(&format!("./{path}")).map_err(|error| Error::InvalidIndex(format!("`{path}`: {error}")))
}

/// Parses an http or https address, and ends it with a slash so that paths can be joined to it.
pub fn web_address(text: &str) -> Result<Url> {
    let url = Url::parse(&format!("{}/", text.trim().trim_end_matches('/'))).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| Error::InvalidMirror(text.into()))
}

/// Returns the address without its credentials, for messages.
pub fn redacted(url: &Url) -> String {
    let mut url = url.clone();
    url.set_password(None).and_then(|()| url.set_username("")).ok();
    // conda's servers take a token as `/t/TOKEN/` in the path.
    if let Some((before, after)) = url.path().split_once("/t/") {
        url.set_path(&format!("{before}/t/***/{}", after.split_once('/').unwrap_or_default().1));
    }
    url.into()
}

/// Returns the name under which apt keeps its copy of the file at `address`.
pub fn apt_file_name(address: &str) -> String {
    let (site, path) = address.split_once("://").unwrap_or_default().1.split_once('/').unwrap_or_default();
    let host = site.rsplit('@').next().unwrap_or_default().replace(['[', ']'], "");
    let escape = |byte: u8| match byte {
        b'/' => "_".into(),
        _ if !byte.is_ascii_graphic() || br#"\|{}[]<>"^~_=!@#$%&*"#.contains(&byte) => format!("%{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    percent_decode_str(&format!("{host}/{path}")).map(escape).collect()
}
