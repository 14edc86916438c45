//! The indexes of PyPI, conda and npm packages that this machine's own clients are set to use.
//!
//! A cell's clients are given aliases of these, which the recorder answers for.

mod conda;
mod host;
mod npm;
mod python;

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use url::Url;

pub use self::conda::public_root;
use self::host::Host;
pub use self::python::Python;
use crate::{Error, Result};

/// Where each client finds its settings in a cell. Any that a step or the project makes win over these.
///
/// npm is told by [`NPM_VARIABLE`], and yarn looks in the folders above the workspace.
pub(crate) const SETTINGS_FILES: [(&str, &str); 3] =
    [("pip", "/etc/xdg/pip/pip.conf"), ("uv", "/etc/uv/uv.toml"), ("npm", NPM_VARIABLE.1)];
const NPM_VARIABLE: (&str, &str) = ("NPM_CONFIG_GLOBALCONFIG", "/home/.npmrc");

/// The text of each client's settings, by the client's name.
pub type ClientSettings = BTreeMap<String, String>;

/// Returns the variable that points npm at its settings, if there are any for npm.
pub fn client_variable(settings: &ClientSettings) -> Option<(String, String)> {
    settings.contains_key("npm").then(|| (NPM_VARIABLE.0.into(), NPM_VARIABLE.1.into()))
}

#[derive(Clone, PartialEq)]
pub enum Login {
    Password { user: String, password: String },
    Token(String),
}

impl Login {
    /// The value of an `Authorization` header.
    pub fn header(&self) -> String {
        match self {
            Self::Password { user, password } => {
                format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
            }
            Self::Token(token) => format!("Bearer {token}"),
        }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("***")
    }
}

#[derive(Debug, Clone)]
pub struct Index {
    /// The address under which a cell reaches the index. Like `root`, it ends with a slash.
    pub alias: Url,
    /// The index's real address, without a user or a password.
    pub root: Url,
    pub login: Option<Login>,
}

impl Index {
    /// Parses an index's address. An error names the `client` and not the text, which may hold a password.
    fn new(alias: &str, text: &str, client: &str) -> Result<Self> {
        let invalid = || {
            Error::Invalid(format!("this machine's settings of {client} name an index that is no address"))
        };
        let text = format!("{}/", text.trim().trim_end_matches('/'));
        // A folder is valid to the client, so only a cell that asks for it fails.
        let mut root =
            Url::parse(&text).or_else(|_| Url::from_directory_path(&text)).map_err(|()| invalid())?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = (!root.username().is_empty() || root.password().is_some()).then(|| Login::Password {
            user: decoded(root.username()),
            password: decoded(root.password().unwrap_or_default()),
        });
        root.set_password(None).and_then(|()| root.set_username("")).ok();
        Ok(Self { alias: Url::parse(alias).map_err(|_| invalid())?, root, login })
    }

    /// Takes the login from `.netrc` if the address has none, or has a user without a password.
    fn with_netrc(mut self, host: &Host) -> Self {
        if self
            .login
            .as_ref()
            .is_none_or(|own| matches!(own, Login::Password { password, .. } if password.is_empty()))
        {
            self.login = self.root.host_str().and_then(|name| host.netrc(name)).or(self.login);
        }
        self
    }
}

#[derive(Debug, Clone, Default)]
pub struct Indexes {
    pub python: Python,
    /// The mirrors of conda channels, those of single channels first. Their aliases are the public addresses
    /// that they replace, so conda needs no settings.
    pub conda: Vec<Index>,
    /// The npm registries by scope, such as `@team`. The default registry has the empty scope.
    pub npm: BTreeMap<String, Index>,
}

impl Indexes {
    pub fn discover() -> Result<Self> {
        Self::of(&Host::real())
    }

    fn of(host: &Host) -> Result<Self> {
        Ok(Self { python: Python::of(host)?, conda: conda::mirrors(host)?, npm: npm::registries(host)? })
    }

    /// A digest of the addresses, for the keys of what was installed from them. `None` if there are none.
    pub fn identity(&self) -> Option<String> {
        let all = self.python.all.iter().chain(&self.conda).chain(self.npm.values());
        let addresses: Vec<&str> = all.map(|index| index.root.as_str()).collect();
        (!addresses.is_empty()).then(|| repro_model::Digest::of(addresses.join(" ")).hex())
    }

    /// Maps a channel's public address to this machine's mirror of it, with the login.
    pub(crate) fn conda_address(&self, public: Url) -> Url {
        let mirrored = |index: &Index| {
            let mut real = index
                .root
                .join(&format!("./{}", public.as_str().strip_prefix(index.alias.as_str())?))
                .ok()?;
            if let Some(Login::Password { user, password }) = &index.login {
                let escaped = |text: &str| text.replace('%', "%25");
                real.set_username(&escaped(user))
                    .and_then(|()| real.set_password(Some(&escaped(password))))
                    .ok();
            }
            Some(real)
        };
        self.conda.iter().find_map(mirrored).unwrap_or(public)
    }

    /// Writes the settings that point a cell's clients at these indexes. Without the recorder they get the real
    /// addresses, and no login.
    ///
    /// If the project `has_uv_lock`, only `uv pip` is redirected, since uv would call that lock outdated under
    /// another index.
    pub fn client_settings(&self, is_recorded: bool, has_uv_lock: impl FnOnce() -> bool) -> ClientSettings {
        let address = |index: &Index| if is_recorded { &index.alias } else { &index.root }.to_string();
        let mut settings = ClientSettings::new();
        if !self.python.all.is_empty() {
            settings.insert("pip".into(), self.python.pip_settings(&address));
            settings.insert("uv".into(), self.python.uv_settings(&address, has_uv_lock()));
        }
        if !self.npm.is_empty() {
            settings.insert("npm".into(), npm::settings(&self.npm, &address));
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine with these variables, and these files in its home folder.
    fn indexes(variables: &[(&str, &str)], files: &[(&str, &str)]) -> Result<Indexes> {
        let home = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = home.path().join(path);
            fs_err::create_dir_all(path.parent().unwrap()).unwrap();
            fs_err::write(path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Indexes::of(&Host { variables, home: home.path().into(), root: home.path().join("system") })
    }

    fn described<'i>(indexes: impl IntoIterator<Item = &'i Index>) -> Vec<String> {
        let login = |index: &Index| match &index.login {
            Some(Login::Password { user, password }) => format!(" {user}:{password}"),
            Some(Login::Token(token)) => format!(" {token}"),
            None => String::new(),
        };
        indexes.into_iter().map(|index| format!("{}{}", index.root, login(index))).collect()
    }

    #[test]
    fn pip_and_uv_keep_their_own_main_index_and_share_the_extra_ones() {
        let pip = "[download]\nindex-url = https://no.test\n[install]\nindex_url: https://me:p%40ss@a.test/simple\n\
                   [global]\nindex-url = https://no.test\nextra-index-url =\n  https://b.test/\n# c\n\thttps://c.test/\n";
        let uv = "[[index]]\nname = 'my-own'\nurl = 'https://d.test'\ndefault = true\n\
                  [[index]]\nurl = 'https://no.test'\nexplicit = true\n";
        let netrc = "machine b.test\n login you password word\ndefault login no password no";
        let files = [(".config/pip/pip.conf", pip), (".config/uv/uv.toml", uv), (".netrc", netrc)];
        let variables = [("UV_INDEX_MY_OWN_USERNAME", "u"), ("UV_INDEX_MY_OWN_PASSWORD", "v")];
        let found = indexes(&variables, &files).unwrap();
        let expected = [
            "https://a.test/simple/ me:p@ss",
            "https://d.test/ u:v",
            "https://b.test/ you:word",
            "https://c.test/",
        ];
        assert_eq!(described(&found.python.all), expected);
        let settings = found.client_settings(false, || true);
        let pip = "[global]\nindex-url = https://a.test/simple/\nextra-index-url = https://b.test/ https://c.test/\n";
        assert_eq!(settings["pip"], pip);
        assert!(settings["uv"].starts_with("[pip]\nindex-url = \"https://d.test/\"\n"));
        assert!(!format!("{:?}", found.client_settings(true, || false)).contains(".test"));
        assert!(indexes(&[("PIP_CONFIG_FILE", "/dev/null")], &files[..1]).unwrap().identity().is_none());
    }

    #[test]
    fn npm_has_a_registry_and_a_login_for_each_scope() {
        let npmrc = "registry = \"https://a.test/npm/all\" ; the mirror\n@team:registry=https://b.test\n\
                     //a.test/npm/:_authToken=${TOKEN}\n//b.test/:username=me\n//b.test/:_password=cHc=\n";
        let found = indexes(&[("TOKEN", "t0k")], &[(".npmrc", npmrc)]).unwrap();
        assert_eq!(described(found.npm.values()), ["https://a.test/npm/all/ t0k", "https://b.test/ me:pw"]);
        let found =
            indexes(&[("NPM_CONFIG_REGISTRY", "https://a.test.c.test")], &[(".npmrc", npmrc)]).unwrap();
        assert_eq!(described(found.npm.values())[0], "https://a.test.c.test/");
    }

    #[test]
    fn a_channels_own_mirror_wins_over_the_alias() {
        let condarc = "channel_alias: https://me:${WORD}@a.test/conda\ncustom_channels: {own: https://b.test/cloud}\n\
                       mirrored_channels: {forge: [https://c.test/copy]}";
        let found = indexes(&[("WORD", "pw")], &[(".condarc", condarc)]).unwrap();
        let real = ["own/", "forge/", "owner/"]
            .map(|name| found.conda_address(public_root().join(name).unwrap()).to_string());
        assert_eq!(
            real,
            ["https://b.test/cloud/own/", "https://c.test/copy/", "https://me:pw@a.test/conda/owner/"]
        );
    }

    #[test]
    fn an_invalid_address_is_not_repeated() {
        let fault = indexes(&[("PIP_INDEX_URL", "https://me:hunter2@")], &[]).unwrap_err().to_string();
        assert_eq!(fault, "this machine's settings of pip or uv name an index that is no address");
    }
}
