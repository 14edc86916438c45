//! Answers from an earlier run's exchanges.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use hyper::StatusCode;
use hyper::header::{HeaderName, HeaderValue};
use repro_model::{Exchange, TRIMMED_HEADER};

use crate::bodies::Blob;
use crate::call::{Answer, Body, Outcome, Refusal};
use crate::{Recorder, locked};

const MASK: &str = "***";

#[derive(Default)]
pub struct Tape {
    exchanges: Option<Vec<Exchange>>,
    /// Maps an address to the positions of its exchanges. All whose address held a secret are under [`MASK`].
    by_url: HashMap<String, Vec<usize>>,
    used: Mutex<HashSet<usize>>,
}

impl Tape {
    pub fn new(exchanges: Option<Vec<Exchange>>) -> Self {
        let mut by_url = HashMap::<_, Vec<_>>::new();
        for (position, Exchange { url, .. }) in exchanges.iter().flatten().enumerate() {
            by_url
                .entry(if url.contains(MASK) { MASK.into() } else { url.clone() })
                .or_default()
                .push(position);
        }
        Self { exchanges, by_url, ..Self::default() }
    }

    pub fn is_loaded(&self) -> bool {
        self.exchanges.is_some()
    }

    /// Finds the recorded answer to a request. Equal requests get their answers in order, those of the same step
    /// first. Once all are used, the last one repeats.
    fn find(&self, asked: &Exchange) -> Option<&Exchange> {
        let all = self.exchanges.as_ref()?;
        let mut used = locked(&self.used);
        let positions =
            [asked.url.as_str(), MASK].into_iter().filter_map(|url| self.by_url.get(url)).flatten();
        let fits = |position: &&usize| {
            let known = &all[**position];
            let is_same = (&known.method, &known.range) == (&asked.method, &asked.range);
            let covers = known.is_whole() && ["GET", "HEAD"].contains(&asked.method.as_str());
            (is_same || covers) && known.request == asked.request && matches(&known.url, &asked.url)
        };
        let rank = |position: &&usize| {
            let known = &all[**position];
            let is_used = used.contains(*position);
            let order = if is_used { usize::MAX - **position } else { **position };
            (
                known.variant != asked.variant,
                known.step != asked.step,
                is_used,
                known.method != asked.method,
                order,
            )
        };
        let position = *positions.filter(fits).min_by_key(rank)?;
        used.insert(position);
        Some(&all[position])
    }
}

/// Reports whether an exchange failed in a way that another attempt, or another login, might not.
pub fn is_trouble(exchange: &Exchange) -> bool {
    exchange.is_cut || matches!(exchange.status, 401 | 403 | 407 | 408 | 429 | 500..)
}

/// Reports whether `url` fits `pattern`, in which each mask stands for any text or none.
fn matches(pattern: &str, url: &str) -> bool {
    let Some((start, rest)) = pattern.split_once(MASK) else { return pattern == url };
    let (middle, end) = rest.rsplit_once(MASK).unwrap_or(("", rest));
    let between = url.strip_prefix(start).and_then(|url| url.strip_suffix(end));
    between
        .and_then(|text| middle.split(MASK).try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

impl Recorder<'_> {
    pub(crate) fn replay(&self, asked: &Exchange) -> Outcome<Option<Answer<'_>>> {
        // With the network, a step gets the real index in place of what a thin bundle has left of it.
        let is_final = |known: &Exchange| !is_trouble(known) && known.header(TRIMMED_HEADER).is_none();
        let known = self.tape.find(asked).filter(|known| self.settings.offline || is_final(known));
        let Some(known) = known else { return Ok(None) };
        let blob = match known.body {
            Some((digest, size)) => Blob { digest, size },
            None if !self.settings.offline => return Ok(None),
            None => {
                let cause = "was left out of the record, because it held a secret or a token";
                return Err(Refusal::Unreachable(format!(
                    "the answer to {} {} {cause}",
                    known.method, known.url
                )));
            }
        };
        // What was streamed is served as it was, unless the client now asks for a part of it.
        let is_file =
            known.headers.iter().any(|(name, value)| name == "etag" && value.contains(&blob.digest.hex()));
        let is_asked_otherwise = (&known.method, &known.range) != (&asked.method, &asked.range);
        let body = if known.is_whole() && (is_file || is_asked_otherwise) {
            Body::Whole(blob)
        } else {
            Body::Exact(blob)
        };
        let mut answer =
            Answer::new(StatusCode::from_u16(known.status).unwrap_or(StatusCode::BAD_GATEWAY), body);
        answer.is_cut = known.is_cut;
        answer.headers.extend(known.headers.iter().filter_map(|(name, value)| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
        }));
        Ok(Some(answer))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_stands_for_any_text_or_none() {
        let urls = ["a/x/b?k=y", "a//b?k=", "a/x/c?k=y", "b/x/b?k=y"];
        assert_eq!(urls.map(|url| super::matches("a/***/b?k=***", url)), [true, true, false, false]);
    }
}
