//! What an action asks of the cache.

use repro_core::glob;

/// A cache key, split into parts so that a miss can say which part changed. Each part has the expression that produced
/// it (`None` for literal text) and its value.
#[derive(Clone, Default)]
pub struct CacheKey(pub Vec<(Option<String>, String)>);

#[derive(Clone)]
pub struct CacheQuery {
    pub key: CacheKey,
    pub restore_keys: Vec<String>,
    /// The patterns of the cached paths, one on each line.
    pub paths: String,
}

impl CacheKey {
    /// Appends literal text.
    pub fn text(mut self, text: &str) -> Self {
        self.0.push((None, text.into()));
        self
    }

    /// Appends a value. If it causes a miss, the explanation calls it `name`.
    pub fn value(mut self, name: &str, value: &str) -> Self {
        self.0.push((Some(name.into()), value.into()));
        self
    }

    /// Replaces the value of the last part.
    pub fn with_last(mut self, value: &str) -> Self {
        if let Some((_, last)) = self.0.last_mut() {
            *last = value.into();
        }
        self
    }

    /// Appends the parts of another key.
    pub fn then(mut self, rest: Self) -> Self {
        self.0.extend(rest.0);
        self
    }

    /// Joins the parts into the key that the cache looks up.
    pub fn whole(&self) -> String {
        self.0.iter().map(|(_, value)| value.as_str()).collect::<String>().trim().into()
    }
}

/// Normalises the path patterns that identify a cache entry, so that `./build/` and `build` are the same.
pub fn path_list(patterns: &str) -> Vec<String> {
    let plain = |line: &str| {
        let trimmed = line.trim_start_matches("./").trim_end_matches('/');
        if trimmed.is_empty() || line.starts_with(".//") { line } else { trimmed }.to_owned()
    };
    glob::lines(patterns).map(plain).collect()
}
