//! The address of a repository on a server.

use std::collections::HashMap;

use url::Url;

/// A repository's address, held as the equivalent HTTP(S) URL without credentials or `.git`.
#[derive(Debug, Clone, PartialEq)]
pub struct Address(Url);

impl Address {
    /// Reads a URL or `user@host:path`. Returns `None` for a local path.
    pub fn parse(text: &str) -> Option<Self> {
        let scp = text.split_once(':').filter(|(host, path)| !host.contains('/') && !path.starts_with("//"));
        let url = Url::parse(&scp.map_or(text.into(), |(host, path)| format!("ssh://{host}/{path}"))).ok()?;
        let site = match url.scheme() {
            "http" | "https" => url.origin().ascii_serialization(),
            "ssh" | "git" | "git+ssh" => format!("https://{}", url.host_str()?),
            _ => return None,
        };
        let path = url.path().trim_matches('/');
        Url::parse(&format!("{site}/{}", path.strip_suffix(".git").unwrap_or(path))).ok().map(Self)
    }

    /// Resolves a submodule's URL, which may be relative to this address.
    pub fn resolve(&self, submodule: &str) -> Option<Self> {
        if !submodule.starts_with("./") && !submodule.starts_with("../") {
            return Self::parse(submodule);
        }
        Self::parse(Url::parse(&format!("{}/", self.0)).ok()?.join(submodule).ok()?.as_str())
    }

    /// Returns a text that is the same for every spelling of the address, such as `github.com/owner/name`.
    pub fn normalised(&self) -> String {
        self.0[url::Position::BeforeHost..].to_lowercase()
    }

    /// Returns the address that requests really go to, given the values of `--add-host`.
    pub(crate) fn through(&self, hosts: &HashMap<String, String>) -> Self {
        let added = hosts.get(self.0.host_str().unwrap_or_default());
        added
            .and_then(|address| Self::parse(&format!("http://{address}{}", self.0.path())))
            .unwrap_or(self.clone())
    }

    /// Returns `owner/name`.
    pub fn full_name(&self) -> Option<String> {
        let mut parts = self.0.path_segments()?.rev();
        let name = parts.next()?;
        let owner = parts.next()?;
        Some(format!("{owner}/{name}"))
    }

    /// Returns the scheme, the host and the port.
    pub fn site(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    pub fn git_url(&self) -> String {
        format!("{}.git", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn every_spelling_names_one_project() {
        for text in [
            "https://user:token@Git.example/Team/app.git",
            "https://git.example/Team/app/",
            "git@git.example:Team/app.git",
            "ssh://git@git.example:2222/Team/app",
        ] {
            let address = Address::parse(text).unwrap();
            assert_eq!(address.normalised(), "git.example/team/app");
            assert_eq!(address.full_name().unwrap(), "Team/app");
            assert_eq!(address.resolve("../lib.git").unwrap().git_url(), "https://git.example/Team/lib.git");
        }
        for text in ["/srv/app.git", "../app", "file:///srv/app"] {
            assert_eq!(Address::parse(text), None);
        }
    }
}
