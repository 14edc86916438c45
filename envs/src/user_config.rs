//! The file in which a user sets mirrors once, for all projects.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::address::web_address;
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct UserConfig {
    mirrors: Mirrors,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Mirrors {
    pub debian: Option<Address>,
    pub debian_security: Option<Address>,
    pub debian_snapshots: Option<Address>,
    pub ubuntu: Option<Address>,
    pub ubuntu_snapshots: Option<Address>,
    pub ubuntu_keyring: Option<PathBuf>,
    pub docker_hub: Option<Registry>,
}

/// An http or https address.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(pub String);

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        web_address(&text).map(|url| Self(url.into())).or(Err("expected an http or https address"))
    }
}

/// A registry's `HOST[:PORT]`.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Registry(pub String);

impl TryFrom<String> for Registry {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let host = text.trim();
        let is_host = !host.contains(['/', '@', '?', '#']) && web_address(&format!("http://{host}")).is_ok();
        (is_host && !host.is_empty()).then(|| Self(host.into())).ok_or("expected HOST or HOST:PORT")
    }
}

/// Returns where the file is, or would be.
pub fn path() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("repro/config.toml"))
}

impl Mirrors {
    /// Reads the user's file. One that is missing sets nothing.
    pub fn read() -> Result<Self> {
        // A home folder that this user cannot enter, as after `su`, holds no file of theirs.
        let Some(path) = path().filter(|path| path.exists()) else { return Ok(Self::default()) };
        let mut text = String::new();
        match std::fs::File::open(&path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
            Ok(size) if size as u64 <= MAX_BYTES => Self::parse(&path, &text),
            Ok(_) => Err(Error::Invalid(format!("{} is larger than 1 MiB", path.display()))),
            Err(cause) if cause.kind() == ErrorKind::InvalidData => {
                Err(Error::Invalid(format!("{} is not UTF-8: save it as that", path.display())))
            }
            Err(cause) => Err(Error::Invalid(format!("cannot read {}: {cause}", path.display()))),
        }
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        let UserConfig { mut mirrors } = toml::from_str(text).map_err(|error| {
            // The parser's whole message quotes the line, which may hold a password.
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            Error::Invalid(format!("{}:{line}: {}", path.display(), error.message()))
        })?;
        if mirrors.debian.is_none() && mirrors.debian_security.is_some() {
            return Err(Error::Invalid(format!("{}: `debian-security` needs `debian`", path.display())));
        }
        mirrors.ubuntu_keyring = mirrors.ubuntu_keyring.map(|keyring| path.with_file_name("").join(keyring));
        Ok(mirrors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Mirrors, String> {
        Mirrors::parse("/c/config.toml".as_ref(), text).map_err(|error| error.to_string())
    }

    #[test]
    fn a_bom_and_crlf_change_nothing_and_a_keyring_lies_beside_the_file() {
        let text = "[mirrors]\ndebian = 'http://m.test/debian'\nubuntu-keyring = 'keys.gpg'\n";
        let mirrors = parse(text).unwrap();
        assert_eq!(mirrors.debian, Some(Address("http://m.test/debian/".into())));
        assert_eq!(mirrors.ubuntu_keyring, Some("/c/keys.gpg".into()));
        assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), Ok(mirrors));
    }

    #[test]
    fn a_fault_is_named_with_its_line_and_without_the_value() {
        for (line, message) in [
            ("debian = 'ftp://me:word@m.test'", "/c/config.toml:2: expected an http or https address"),
            ("docker-hub = 'https://m.test'", "/c/config.toml:2: expected HOST or HOST:PORT"),
            (
                "debain = 'http://m.test'",
                "/c/config.toml:2: unknown field `debain`, expected one of `debian`",
            ),
            ("debian-security = 'http://m.test'", "/c/config.toml: `debian-security` needs `debian`"),
        ] {
            let error = parse(&format!("[mirrors]\n{line}")).unwrap_err();
            assert!(error.starts_with(message) && !error.contains("m.test"), "{error}");
        }
    }
}
