//! The indexes in the settings of pip and uv.

use serde::Deserialize;

use super::host::{Host, read_all};
use super::{Index, Login};
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Python {
    pub all: Vec<Index>,
    /// The position in `all` of the index that replaces PyPI for pip. If pip has none set, it is uv's.
    pub(crate) of_pip: Option<usize>,
    /// The position in `all` of the index that replaces PyPI for uv. If uv has none set, it is pip's.
    pub(crate) of_uv: Option<usize>,
    /// The positions of the extra indexes, which both clients search.
    pub(crate) extra: Vec<usize>,
}

/// The indexes that one client's variables or files name. Each is an address, or `NAME=ADDRESS`.
#[derive(Default)]
struct Configured {
    main: Option<String>,
    extra: Vec<String>,
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

impl Python {
    pub(super) fn of(host: &Host) -> Result<Self> {
        let pip_variables = Configured {
            main: host.variable("PIP_INDEX_URL").map(String::from),
            extra: host.variable("PIP_EXTRA_INDEX_URL").map(words).unwrap_or_default(),
        };
        let uv_variables = Configured {
            main: host.variable("UV_DEFAULT_INDEX").or(host.variable("UV_INDEX_URL")).map(String::from),
            extra: ["UV_INDEX", "UV_EXTRA_INDEX_URL"]
                .iter()
                .filter_map(|name| host.variable(name))
                .flat_map(words)
                .collect(),
        };
        let pip_files = in_pip_files(host);
        let uv_files = in_uv_files(host)?;
        let main = |order: [&Configured; 4]| order.iter().find_map(|configured| configured.main.clone());
        let mut python = Self::default();
        let of_pip = main([&pip_variables, &pip_files, &uv_variables, &uv_files]);
        python.of_pip = of_pip.map(|text| python.add(host, &text)).transpose()?;
        let of_uv = main([&uv_variables, &pip_variables, &uv_files, &pip_files]);
        python.of_uv = of_uv.map(|text| python.add(host, &text)).transpose()?;
        // pip's variable replaces the list in its files, and uv's adds to it.
        let of_pip = if pip_variables.extra.is_empty() { pip_files.extra } else { pip_variables.extra };
        for text in uv_variables.extra.iter().chain(&uv_files.extra).chain(&of_pip) {
            let position = python.add(host, text)?;
            if !python.extra.contains(&position) {
                python.extra.push(position);
            }
        }
        Ok(python)
    }

    /// Adds an index unless its address is known already, and returns its position in `all`.
    fn add(&mut self, host: &Host, text: &str) -> Result<usize> {
        let (name, address) =
            text.split_once('=').filter(|(name, _)| !name.contains([':', '/'])).unwrap_or(("", text));
        let alias = format!("https://python-{}.repro.internal/simple/", self.all.len() + 1);
        let mut index = Index::new(&alias, address, "pip or uv")?.with_netrc(host);
        let name = name.to_uppercase().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let given = ["USERNAME", "PASSWORD"].map(|part| host.variable(&format!("UV_INDEX_{name}_{part}")));
        if given != [None, None] {
            let [user, password] = given.map(|part| part.unwrap_or_default().to_owned());
            index.login = Some(Login::Password { user, password });
        }
        if let Some(position) = self.all.iter().position(|known| known.root == index.root) {
            self.all[position].login = self.all[position].login.take().or(index.login);
            return Ok(position);
        }
        self.all.push(index);
        Ok(self.all.len() - 1)
    }

    /// Whether an index of the user's stands in for PyPI.
    pub fn replaces_pypi(&self) -> bool {
        self.of_pip.is_some()
    }

    fn extra_addresses(&self, address: &dyn Fn(&Index) -> String) -> Vec<String> {
        self.extra.iter().map(|position| address(&self.all[*position])).collect()
    }

    pub(super) fn pip_settings(&self, address: &dyn Fn(&Index) -> String) -> String {
        let mut text = String::from("[global]\n");
        text.extend(self.of_pip.map(|main| format!("index-url = {}\n", address(&self.all[main]))));
        if !self.extra.is_empty() {
            text += &format!("extra-index-url = {}\n", self.extra_addresses(address).join(" "));
        }
        text
    }

    pub(super) fn uv_settings(&self, address: &dyn Fn(&Index) -> String, is_only_for_uv_pip: bool) -> String {
        let mut text = String::from(if is_only_for_uv_pip { "[pip]\n" } else { "" });
        text.extend(
            self.of_uv.map(|main| format!("index-url = {}\n", toml::Value::from(address(&self.all[main])))),
        );
        text + &format!("extra-index-url = {}\n", toml::Value::from(self.extra_addresses(address)))
    }
}

fn in_pip_files(host: &Host) -> Configured {
    let chosen = host.path_in("PIP_CONFIG_FILE");
    if chosen.as_deref() == Some("/dev/null".as_ref()) {
        return Configured::default();
    }
    let of_environment = ["VIRTUAL_ENV", "CONDA_PREFIX"].iter().find_map(|name| host.path_in(name));
    let of_user = [host.config_home().join("pip/pip.conf"), host.home.join(".pip/pip.conf")];
    // pip skips the user's files when the variable names one that exists.
    let of_user = of_user.into_iter().filter(|_| !chosen.as_ref().is_some_and(|path| path.exists()));
    let of_system = ["etc/pip.conf", "etc/xdg/pip/pip.conf"].map(|path| host.root.join(path));
    let first = chosen.clone().into_iter().chain(of_environment.map(|folder| folder.join("pip.conf")));
    let files = read_all(first.chain(of_user).chain(of_system));
    let setting = |key| {
        let in_section = |section| files.iter().find_map(|(_, text)| in_ini(text, section, key));
        in_section("install").or_else(|| in_section("global"))
    };
    Configured {
        main: setting("index-url"),
        extra: setting("extra-index-url").as_deref().map(words).unwrap_or_default(),
    }
}

/// Reads a value from an INI file. It continues on the lines that are indented further than its key.
fn in_ini(text: &str, section: &str, key: &str) -> Option<String> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines =
        text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with(['#', ';']));
    lines.find(|line| line.trim() == format!("[{section}]"))?;
    let mut lines = lines.take_while(|line| !line.trim().starts_with('['));
    let (name, first) = lines.find_map(|line| {
        let is_key =
            |name: &str| name.trim().trim_start_matches("--").replace('_', "-").eq_ignore_ascii_case(key);
        line.split_once(['=', ':']).filter(|(name, _)| is_key(name))
    })?;
    let more = lines.take_while(|line| indent(line) > indent(name));
    let words: Vec<&str> = [first].into_iter().chain(more).flat_map(str::split_whitespace).collect();
    Some(words.join(" ")).filter(|value| !value.is_empty())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UvFile {
    index: Vec<UvIndex>,
    index_url: Option<String>,
    extra_index_url: Vec<String>,
    pip: Option<Box<UvFile>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UvIndex {
    name: String,
    url: String,
    default: bool,
    /// Whether the index serves only the packages that a project ties to it.
    explicit: bool,
    format: String,
}

fn in_uv_files(host: &Host) -> Result<Configured> {
    let usual = [
        host.config_home().join("uv/uv.toml"),
        host.root.join("etc/xdg/uv/uv.toml"),
        host.root.join("etc/uv/uv.toml"),
    ];
    let paths = match host.path_in("UV_CONFIG_FILE") {
        Some(chosen) => vec![chosen],
        None if host.variable("UV_NO_CONFIG").is_some_and(|set| !["0", "false"].contains(&set)) => Vec::new(),
        None => usual.into(),
    };
    let mut configured = Configured::default();
    for (path, text) in read_all(paths) {
        // The parser's own message quotes the line, which may hold a password.
        let mut file: UvFile = toml::from_str(&text)
            .map_err(|_| Error::Invalid(format!("{} is no valid file of uv's settings", path.display())))?;
        for part in file.pip.take().map(|pip| *pip).into_iter().chain([file]) {
            for index in part.index.into_iter().filter(|index| !index.explicit && index.format != "flat") {
                let text = format!("{}={}", index.name, index.url);
                if index.default {
                    configured.main = configured.main.or(Some(text))
                } else {
                    configured.extra.push(text)
                }
            }
            configured.main = configured.main.or(part.index_url);
            configured.extra.extend(part.extra_index_url);
        }
    }
    Ok(configured)
}
