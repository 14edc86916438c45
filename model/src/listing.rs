//! Long lists, cut short for people.

/// The first few, and then how many more there are.
pub fn first_of(limit: usize, all: impl ExactSizeIterator<Item: ToString>) -> Vec<String> {
    let more = (all.len() > limit).then(|| format!("and {} more", all.len() - limit));
    all.take(limit).map(|one| one.to_string()).chain(more).collect()
}
