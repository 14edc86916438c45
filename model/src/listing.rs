//! Long lists, cut short for people.

/// Returns the first `limit` items as text, followed by "and N more" if there are others.
pub fn first_of(limit: usize, all: impl ExactSizeIterator<Item: ToString>) -> Vec<String> {
    let more = (all.len() > limit).then(|| format!("and {} more", all.len() - limit));
    all.take(limit).map(|one| one.to_string()).chain(more).collect()
}
