//! The mirrors of conda channels in `.condarc`.

use std::collections::BTreeMap;

use rattler_conda_types::ChannelConfig;
use serde::Deserialize;
use url::Url;

use super::Index;
use super::host::{Host, read_all};
use crate::{Error, Result};

#[derive(Default, Deserialize)]
struct Condarc {
    channel_alias: Option<String>,
    /// Maps a channel's name to the address that the name is joined to.
    custom_channels: Option<BTreeMap<String, String>>,
    /// mamba's setting, which maps a channel's name to the addresses of its mirrors.
    mirrored_channels: Option<BTreeMap<String, Vec<String>>>,
}

/// Returns the public address that channel names are joined to.
pub fn public_root() -> Url {
    let mut root = ChannelConfig::default_with_root_dir("/".into()).channel_alias;
    root.set_path("/");
    root
}

pub fn mirrors(host: &Host) -> Result<Vec<Index>> {
    let chosen = ["MAMBARC", "CONDARC"].into_iter().filter_map(|name| host.path_in(name));
    let in_home =
        [".mambarc", ".condarc", ".conda/.condarc", ".conda/condarc"].map(|path| host.home.join(path));
    let in_config = ["conda/.condarc", "conda/condarc"].map(|path| host.config_home().join(path));
    let of_system = ["etc/conda/.condarc", "etc/conda/condarc"].map(|path| host.root.join(path));
    let mut alias =
        host.variable("CONDA_CHANNEL_ALIAS").or(host.variable("MAMBA_CHANNEL_ALIAS")).map(String::from);
    let mut channels = BTreeMap::new();
    for (path, text) in read_all(chosen.chain(in_home).chain(in_config).chain(of_system)) {
        let condarc: Option<Condarc> = serde_yaml::from_str(&text).map_err(|error| {
            // The parser's own message may quote a password.
            let line = error.location().map(|place| format!(":{}", place.line())).unwrap_or_default();
            Error::Invalid(format!("{}{line} is no valid setting of conda", path.display()))
        })?;
        let condarc = condarc.unwrap_or_default();
        alias = alias.or(condarc.channel_alias);
        for (name, copies) in condarc.mirrored_channels.into_iter().flatten() {
            if let Some(first) = copies.into_iter().next() {
                channels.entry(name).or_insert(first);
            }
        }
        for (name, root) in condarc.custom_channels.into_iter().flatten() {
            let address = format!("{}/{name}", root.trim_end_matches('/'));
            channels.entry(name).or_insert(address);
        }
    }
    // In reverse order, `a/label/b` comes before `a`.
    let single =
        channels.into_iter().rev().map(|(name, address)| (format!("{}{name}/", public_root()), address));
    let all = single.chain(alias.map(|address| (public_root().to_string(), address)));
    all.map(|(public, address)| Ok(Index::new(&public, &host.expand(&address), "conda")?.with_netrc(host)))
        .collect()
}
