//! Finds the mirrors of Debian and Ubuntu that the host uses.

use std::io::Read;
use std::path::Path;

use deb822_fast::Deb822;
use fs_err as fs;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use url::Url;

use crate::Result;
use crate::address::{apt_file_name, join, web_address};

const CODENAMES: [&str; 11] = [
    "buster",
    "bullseye",
    "bookworm",
    "trixie",
    "forky",
    "duke",
    "sid",
    "oldstable",
    "stable",
    "testing",
    "unstable",
];

/// Where Debian's main and security archives are. Nothing from there is trusted unless it is signed.
#[derive(Debug, Clone, PartialEq)]
pub enum Mirror {
    At { main: Url, security: Url },
    Snapshots,
}

/// One address and suite from apt's sources.
struct Source {
    url: Url,
    suite: String,
    is_ubuntu: bool,
    /// Whether the line names Debian's own keys.
    has_debians_key: bool,
    /// Whether the line has one of Debian's other components beside `main`.
    has_contrib: bool,
}

impl Source {
    /// Tells Debian's archive from a vendor's, whose line may look the same. `all` are the host's sources.
    fn is_debians(&self, all: &[Source], configuration: &Path) -> bool {
        if self.is_ubuntu || self.has_debians_key {
            return !self.is_ubuntu;
        }
        if let Some(origin) = self.origin(configuration) {
            return origin == "Debian";
        }
        // Without apt's lists, the line needs a mark that vendors' lines lack.
        let has_updates =
            all.iter().any(|other| other.url == self.url && other.suite == format!("{}-updates", self.suite));
        let is_own_release = || {
            let release = fs::read_to_string(configuration.join("../os-release")).unwrap_or_default();
            release.lines().any(|line| line.strip_prefix("VERSION_CODENAME=") == Some(&self.suite))
                && sources_in(&configuration.join("sources.list")).iter().any(|main| main.url == self.url)
        };
        self.has_contrib || self.suite.ends_with("-security") || has_updates || is_own_release()
    }

    /// Reads who publishes the suite from the list that apt has fetched. It is empty if the list does not say.
    fn origin(&self, configuration: &Path) -> Option<String> {
        let lists = configuration.join("../../var/lib/apt/lists");
        let open = |name| {
            fs::File::open(lists.join(apt_file_name(&format!("{}dists/{}/{name}", self.url, self.suite))))
        };
        let mut start = Vec::new();
        open("InRelease").or_else(|_| open("Release")).ok()?.take(1024).read_to_end(&mut start).ok()?;
        let start = String::from_utf8_lossy(&start);
        Some(start.lines().find_map(|line| line.strip_prefix("Origin:")).unwrap_or_default().trim().into())
    }
}

impl Mirror {
    /// Parses a mirror's addresses. The security archive defaults to `main` plus `-security`.
    pub fn at(main: &str, security: Option<&str>) -> Result<Self> {
        let main = web_address(main)?;
        let beside = match main.path() {
            "/" => format!("{main}debian-security"),
            _ => format!("{}-security", main.as_str().trim_end_matches('/')),
        };
        Ok(Self::At { main, security: web_address(security.unwrap_or(&beside))? })
    }

    /// Finds the Debian mirror that the apt configuration in this folder uses, if it uses one.
    pub fn from_apt(configuration: &Path) -> Option<Self> {
        let sources = all_sources(configuration);
        let with_suffix = |suffix| {
            let fits = |source: &&Source| {
                source.suite.strip_suffix(suffix).is_some_and(|name| CODENAMES.contains(&name))
                    && source.is_debians(&sources, configuration)
            };
            sources.iter().find(fits).map(|source| source.url.as_str())
        };
        Self::at(with_suffix("")?, with_suffix("-security")).ok()
    }

    /// Returns the address of the main or the security archive.
    pub(crate) fn address(&self, archive: &str, snapshots: &Url) -> Result<Url> {
        match self {
            Self::At { security, .. } if archive.ends_with("-security") => Ok(security.clone()),
            Self::At { main, .. } => Ok(main.clone()),
            Self::Snapshots => {
                snapshot(snapshots, archive, Timestamp::now().to_zoned_datetime(TimeZone::UTC).date())
            }
        }
    }
}

/// Finds the Ubuntu mirror that the apt configuration in this folder uses, if it uses one.
pub fn ubuntu_from_apt(configuration: &Path) -> Option<Url> {
    // The security suite is often on a server that has nothing else.
    let is_main = |source: &Source| source.is_ubuntu && !source.suite.contains('-');
    all_sources(configuration).into_iter().find(is_main).map(|source| source.url)
}

fn all_sources(configuration: &Path) -> Vec<Source> {
    let listed = fs::read_dir(configuration.join("sources.list.d")).into_iter().flatten().flatten();
    let mut files: Vec<_> =
        listed.map(|entry| entry.path()).chain([configuration.join("sources.list")]).collect();
    files.sort();
    files.iter().flat_map(|file| sources_in(file)).collect()
}

/// Returns the address of the archive as it stood at the start of `day`.
pub fn snapshot(service: &Url, archive: &str, day: Date) -> Result<Url> {
    join(service, &format!("{archive}/{}T000000Z/", day.strftime("%Y%m%d")))
}

fn sources_in(file: &Path) -> Vec<Source> {
    let text = fs::read_to_string(file).unwrap_or_default();
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("list") => text.lines().flat_map(one_line_source).collect(),
        Some("sources") => {
            let text: String =
                text.lines().filter(|line| !line.starts_with('#')).flat_map(|line| [line, "\n"]).collect();
            let stanzas = text.parse::<Deb822>().into_iter().flatten();
            let enabled = stanzas.filter(|stanza| stanza.get("Enabled") != Some("no"));
            enabled
                .flat_map(|stanza| {
                    let field = |name| stanza.get(name).unwrap_or_default();
                    own_sources(field("URIs"), field("Suites"), field("Components"), stanza.get("Signed-By"))
                })
                .collect()
        }
        _ => Vec::new(),
    }
}

/// Reads `deb [OPTIONS] ADDRESS SUITE COMPONENT...`.
fn one_line_source(line: &str) -> Vec<Source> {
    let Some(rest) = line.trim().strip_prefix("deb").filter(|rest| rest.starts_with(char::is_whitespace))
    else {
        return Vec::new();
    };
    let (options, rest) =
        rest.trim().strip_prefix('[').and_then(|rest| rest.split_once(']')).unwrap_or(("", rest));
    let key = options.split_whitespace().find_map(|option| option.strip_prefix("signed-by="));
    match rest.split_whitespace().collect::<Vec<_>>().as_slice() {
        [address, suite, components @ ..] => own_sources(address, suite, &components.join(" "), key),
        _ => Vec::new(),
    }
}

/// Returns a source for each suite, unless the archive has no `main`, or a vendor's key.
fn own_sources(addresses: &str, suites: &str, components: &str, key: Option<&str>) -> Vec<Source> {
    let address = addresses.split_whitespace().next().unwrap_or_default();
    // Cloud images keep their addresses in a file.
    let listed = address.strip_prefix("mirror+file:").and_then(|list| fs::read_to_string(list).ok());
    let url = listed.map_or_else(
        || web_address(address).ok(),
        |list| list.split_whitespace().find_map(|word| web_address(word).ok()),
    );
    let has_main = components.split_whitespace().any(|component| component.ends_with("main"));
    let has_debians_key = key.is_some_and(|key| key.contains("debian-archive"));
    let has_contrib =
        components.split_whitespace().any(|component| ["contrib", "non-free-firmware"].contains(&component));
    let is_ubuntu = has_main && components.split_whitespace().any(|component| component == "restricted");
    let Some(url) = url.filter(|_| is_ubuntu || has_main && (key.is_none() || has_debians_key)) else {
        return Vec::new();
    };
    suites
        .split_whitespace()
        .map(|suite| Source {
            url: url.clone(),
            suite: suite.into(),
            is_ubuntu,
            has_debians_key,
            has_contrib,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[(&str, &str)]) -> Option<Mirror> {
        let folder = tempfile::tempdir().unwrap();
        let configuration = folder.path().join("etc/apt");
        fs::create_dir_all(configuration.join("sources.list.d")).unwrap();
        fs::create_dir_all(folder.path().join("var/lib/apt/lists")).unwrap();
        for (name, text) in files {
            fs::write(configuration.join(name), text).unwrap();
        }
        Mirror::from_apt(&configuration)
    }

    const OTHERS: (&str, &str) = (
        "sources.list.d/a.list",
        "deb [signed-by=/keys/vendor.gpg] https://vendor.example/debian bookworm main\n\
         deb https://vendor.example/debian/ stable main\n\
         deb https://other.example/debian bookworm main\n\
         deb https://engine.example/linux/debian bookworm stable\n\
         deb http://ubuntu.example/ubuntu jammy main\n\
         # deb http://old.example/debian bookworm main\n",
    );

    #[test]
    fn other_archives_are_passed_over() {
        assert_eq!(found(&[OTHERS]), None);
    }

    #[test]
    fn a_bare_line_is_debians_if_apts_lists_or_the_other_lines_say_so() {
        let mirror = Mirror::at("http://m.example/debian", None).ok();
        let bare = ("sources.list", "deb http://m.example/debian bookworm main\n");
        let release = ("../os-release", "ID=debian\nVERSION_CODENAME=bookworm\n");
        let list = "../../var/lib/apt/lists/m.example_debian_dists_bookworm_InRelease";
        let updates = ("sources.list.d/z.list", "deb http://m.example/debian bookworm-updates main\n");
        assert_eq!(found(&[OTHERS, bare]), None);
        assert_eq!(found(&[OTHERS, release]), None);
        assert_eq!(found(&[OTHERS, bare, release]), mirror);
        assert_eq!(found(&[OTHERS, bare, updates]), mirror);
        assert_eq!(found(&[OTHERS, bare, (list, "Hash: SHA256\n\nOrigin: Debian\n")]), mirror);
        assert_eq!(found(&[OTHERS, bare, release, (list, "Hash: SHA256\n\nOrigin: Vendor\n")]), None);
    }

    #[test]
    fn ubuntus_mirror_is_told_from_a_ppa_and_from_the_security_server() {
        let folder = tempfile::tempdir().unwrap();
        let lines = "deb https://ppa.example/team/name/ubuntu noble main\n\
            deb http://security.example/ubuntu noble-security main restricted\n\
            deb http://m.example/ubuntu noble main restricted\n";
        fs::write(folder.path().join("sources.list"), lines).unwrap();
        assert_eq!(ubuntu_from_apt(folder.path()).unwrap().as_str(), "http://m.example/ubuntu/");
    }

    #[test]
    fn both_formats_of_sources_are_read() {
        let lines = "deb [arch=amd64] http://m.example/debian/ trixie main contrib\n";
        assert_eq!(
            found(&[OTHERS, ("sources.list", lines)]),
            Mirror::at("http://m.example/debian", Some("http://m.example/debian-security")).ok()
        );
        let stanzas = "Types: deb\n# a note\nURIs: http://m.example/pub\nSuites: bookworm bookworm-updates\n\
             Components: main\nSigned-By: /usr/share/keyrings/debian-archive-keyring.gpg\n\n\
             Types: deb\nURIs: https://s.example/debian-security\nSuites: bookworm-security\nComponents: main\n";
        assert_eq!(
            found(&[OTHERS, ("sources.list.d/debian.sources", stanzas)]),
            Mirror::at("http://m.example/pub", Some("https://s.example/debian-security")).ok()
        );
    }
}
