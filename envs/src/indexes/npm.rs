//! The registries and logins in npm's settings.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use url::{Position, Url};

use super::host::{Host, read_all};
use super::{Index, Login};
use crate::Result;

type Settings = BTreeMap<String, String>;

/// Returns the configured registries by scope.
pub fn registries(host: &Host) -> Result<BTreeMap<String, Index>> {
    let settings = read(host);
    let mut registries = BTreeMap::new();
    for (key, address) in &settings {
        let scope = key.strip_suffix(":registry").filter(|scope| scope.starts_with('@'));
        let Some(scope) = scope.or((key == "registry").then_some("")) else { continue };
        // npm drops a registry's path when it takes an address from a lock, so each alias is a host.
        let alias = format!("https://npm-{}.repro.internal/", registries.len() + 1);
        let index = Index::new(&alias, address, "npm")?;
        registries.insert(
            scope.to_owned(),
            Index { login: login_for(&index.root, &settings).or(index.login), ..index },
        );
    }
    Ok(registries)
}

pub fn settings(registries: &BTreeMap<String, Index>, address: &dyn Fn(&Index) -> String) -> String {
    let line = |(scope, index): (&String, &Index)| {
        format!("{scope}{}registry={}\n", if scope.is_empty() { "" } else { ":" }, address(index))
    };
    registries.iter().map(line).collect()
}

/// Reads npm's settings. Variables override the user's file, which overrides the system's.
fn read(host: &Host) -> Settings {
    let mut settings = Settings::new();
    for (name, value) in host.variables.iter().filter(|(_, value)| !value.is_empty()) {
        if let Some((start, key)) = name.split_at_checked("npm_config_".len())
            && start.eq_ignore_ascii_case("npm_config_")
        {
            settings
                .insert(if key.starts_with("//") { key.into() } else { key.to_lowercase() }, value.clone());
        }
    }
    let of_user = settings.get("userconfig").map_or(host.home.join(".npmrc"), Into::into);
    let usual = ["usr/local/etc/npmrc", "usr/etc/npmrc", "etc/npmrc"].map(|path| host.root.join(path));
    let of_system = settings.get("globalconfig").map_or(usual.into(), |path| vec![path.into()]);
    for (_, text) in read_all([of_user].into_iter().chain(of_system)) {
        // The last line for a key counts.
        for (key, value) in text.lines().rev().filter_map(|line| line.split_once('=')) {
            let value = match value.trim().strip_prefix(['"', '\'']) {
                Some(quoted) => quoted.split(['"', '\'']).next(),
                None => value.split([';', '#']).next(),
            };
            if let Some(value) = value.map(str::trim).filter(|value| !value.is_empty()) {
                settings.entry(host.expand(key.trim())).or_insert(host.expand(value));
            }
        }
    }
    settings
}

/// Finds the login that is set for the registry's address, or for the nearest folder above it.
fn login_for(registry: &Url, settings: &Settings) -> Option<Login> {
    let place = format!("//{}", &registry[Position::BeforeHost..Position::AfterPath]);
    let folders = place.rmatch_indices('/').filter(|(end, _)| *end > 1);
    folders.flat_map(|(end, _)| [&place[..=end], &place[..end]]).find_map(|folder| {
        let field = |name| settings.get(&format!("{folder}:{name}")).cloned();
        let decoded = |name| String::from_utf8(STANDARD.decode(field(name)?).ok()?).ok();
        let joined =
            || decoded("_auth")?.split_once(':').map(|(user, password)| (user.into(), password.into()));
        let pair = joined().or_else(|| field("username").zip(decoded("_password")));
        field("_authToken")
            .map(Login::Token)
            .or(pair.map(|(user, password)| Login::Password { user, password }))
    })
}
