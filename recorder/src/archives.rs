//! Maps the addresses in the sandbox's apt sources to the user's mirrors.

use std::collections::HashMap;

use url::Url;

#[derive(Default)]
pub struct Archives {
    /// The host name in the sandbox's sources. The first part of a path there is the archive's name in the lock.
    pub host: String,
    /// Maps each archive's name to its real address.
    pub mirrors: HashMap<String, Url>,
}

impl Archives {
    /// Splits an address of the sandbox's sources into the archive's name and the path in it.
    pub(crate) fn split<'u>(&self, url: &'u Url) -> Option<(&'u str, &'u str)> {
        url.path().get(1..).filter(|_| url.host_str() == Some(&self.host))?.split_once('/')
    }

    pub(crate) fn real_address(&self, url: &Url) -> Option<Url> {
        let (archive, path) = self.split(url)?;
        let root = self.mirrors.get(archive)?;
        // No path may lead out of the mirror's root.
        root.join(&format!("./{path}")).ok().filter(|real| real.as_str().starts_with(root.as_str()))
    }
}
