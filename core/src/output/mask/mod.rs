//! Hides secrets, even where they are cut across the pieces of a stream.

pub mod diagnostics;

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use repro_cache::Screen;
use repro_workflow::Diagnostic;

const MASK: &[u8] = b"***";
/// These two limits keep a step from exhausting memory with `::add-mask::`.
const MAX_FORMS: usize = 20_000;
const MAX_BYTES: usize = 16 << 20;
/// Shorter runs of base64 would match by chance.
const MIN_BASE64: usize = 6;
/// Files are screened only for texts of this length or more, since shorter ones occur by chance.
pub const MIN_SCREENED: usize = 6;
/// A piece of a PEM key identifies that key only if it has this many bytes of the body.
const MIN_OF_PEM_BODY: usize = 32;
/// `openssh-key-v1` in base64. The line that starts so holds only the key's cipher and type.
const OPENSSH_HEADER: &str = "b3BlbnNzaC1rZXktdjE";
/// The length of the lines that the `base64` program writes.
const BASE64_LINE: usize = 76;
const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH_RESERVED: &AsciiSet = &URL_RESERVED.remove(b'/');

#[derive(Default)]
pub struct Masker {
    /// The texts to hide. None holds a line break.
    forms: BTreeSet<String>,
    /// The total length of `forms`.
    bytes: usize,
    /// The secrets that the job was given.
    given: BTreeSet<String>,
    /// The texts whose presence shows that a file holds one of those secrets.
    screened: BTreeSet<String>,
}

/// The end of a stream, which is held back because it may turn out to begin a secret.
#[derive(Default)]
pub struct HeldBack {
    bytes: Vec<u8>,
    /// How many of these bytes the last `***` has already replaced.
    hidden: usize,
}

impl Masker {
    /// Returns a number that grows with each new secret, so that a caller can tell whether one was added.
    pub fn size(&self) -> usize {
        self.bytes + self.screened.len()
    }

    /// Hides any secret that a message about the user's files quotes.
    pub fn mask_diagnostic(&self, diagnostic: Diagnostic) -> Diagnostic {
        Diagnostic { message: self.mask(&diagnostic.message), ..diagnostic }
    }

    /// Adds one of the job's secrets. It is hidden in output, and files are screened for it.
    pub fn add(&mut self, secret: &str) -> Result<(), String> {
        self.hide(secret)?;
        let is_public = public_bytes(secret);
        let distinctive = forms(secret, &is_public).into_iter().chain([secret.trim().into()]);
        self.screened.extend(distinctive.filter(|form| form.len() >= MIN_SCREENED));
        self.given.insert(secret.into());
        Ok(())
    }

    /// The secrets that were added.
    pub fn given(&self) -> &BTreeSet<String> {
        &self.given
    }

    /// Whether the text holds a line or an encoding of a secret that was added, however short.
    pub fn finds_given(&self, text: &str) -> bool {
        self.given.iter().flat_map(|secret| forms(secret, &[])).any(|form| text.contains(&form))
    }

    /// Hides each line of `secret`, and its base64, URL and JSON forms.
    pub fn hide(&mut self, secret: &str) -> Result<(), String> {
        if self.forms.len() > MAX_FORMS || self.bytes > MAX_BYTES {
            return Err(format!(
                "too much is masked: the limit is {MAX_FORMS} forms or {} MiB",
                MAX_BYTES >> 20
            ));
        }
        diagnostics::hide(secret);
        self.add_forms(secret);
        Ok(())
    }

    fn add_forms(&mut self, secret: &str) {
        for form in forms(secret, &[]) {
            let length = form.len();
            if self.forms.insert(form) {
                self.bytes += length;
            }
        }
    }

    pub fn mask(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.stream(&mut HeldBack::default(), text.as_bytes(), true)).into_owned()
    }

    /// Returns a screen that finds the job's secrets in files. It ignores forms that could occur by chance.
    pub fn screen(&self) -> Screen {
        Screen::new(&self.screened.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Masks the secrets in a name. Each mask ends with a short hash, so that different names stay different.
    pub fn disguise(&self, name: &str) -> String {
        let mut name = name.to_owned();
        // In reverse order, a form comes before any shorter form that it starts with.
        for form in self.forms.iter().rev() {
            if name.contains(form) {
                name = name.replace(form, &format!("***{}", &repro_model::Digest::of(form).hex()[..6]));
            }
        }
        name
    }

    /// Masks the next piece of a stream. Unless it `is_last`, some of its end may be held back.
    pub fn stream(&self, held: &mut HeldBack, piece: &[u8], is_last: bool) -> Vec<u8> {
        let mut text = std::mem::take(&mut held.bytes);
        text.extend_from_slice(piece);
        let cut = if is_last { text.len() } else { self.undecided_from(&text) };
        let mut found: Vec<Range<usize>> = (self.forms.iter())
            .flat_map(|form| memmem::find_iter(&text, form).map(|start| start..start + form.len()))
            .filter(|range| range.start < cut)
            .collect();
        found.sort_unstable_by_key(|range| range.start);
        let mut shown = Vec::new();
        let mut done = held.hidden;
        for range in found {
            // Secrets that overlap share one mask.
            if range.start >= done {
                shown.extend_from_slice(&text[done..range.start]);
                shown.extend_from_slice(MASK);
            }
            done = done.max(range.end);
        }
        shown.extend_from_slice(&text[done.min(cut)..cut]);
        *held = HeldBack { bytes: text.split_off(cut), hidden: done.saturating_sub(cut) };
        shown
    }

    /// Returns where the longest suffix of `text` starts that is a proper prefix of some form.
    fn undecided_from(&self, text: &[u8]) -> usize {
        let start_of = |form: &String| {
            let form = form.as_bytes();
            let from = text.len().saturating_sub(form.len() - 1);
            let mut starts = memchr::memchr_iter(form[0], &text[from..]).map(|offset| from + offset);
            starts.find(|start| form.starts_with(&text[*start..]))
        };
        self.forms.iter().filter_map(start_of).min().unwrap_or(text.len())
    }
}

/// Tells for each byte of a PEM key whether other keys have it too. Any other secret gives an empty list.
fn public_bytes(secret: &str) -> Vec<bool> {
    let mut is_within = false;
    let mut public = Vec::new();
    for line in secret.split_inclusive(['\r', '\n']) {
        let text = line.trim();
        let label = text.strip_prefix("-----").and_then(|rest| rest.strip_suffix("-----"));
        let label = label.filter(|label| !label.contains("--"));
        let begins = label.is_some_and(|label| label.starts_with("BEGIN "));
        is_within |= begins;
        let is_header = ["Proc-Type:", "Version:", "Comment:", OPENSSH_HEADER]
            .iter()
            .any(|start| text.starts_with(start));
        // A body's last line may be little more than padding.
        let is_common = label.is_some() || is_header || text.len() < MIN_OF_PEM_BODY / 2;
        public.extend(std::iter::repeat_n(is_within && is_common, line.len()));
        is_within &= label.is_none() || begins;
    }
    if public.contains(&true) { public } else { Vec::new() }
}

/// Returns the lines and the encodings of a secret, without the pieces that `is_public` marks.
fn forms(secret: &str, is_public: &[bool]) -> Vec<String> {
    let mut forms = Vec::new();
    let mut start = 0;
    for line in secret.split_inclusive(['\r', '\n']) {
        if is_public.get(start) != Some(&true) {
            forms.push(line.trim().to_owned());
        }
        start += line.len();
    }
    if !secret.trim().is_empty() {
        let json = serde_json::Value::from(secret).to_string();
        let escaped = [
            utf8_percent_encode(secret, URL_RESERVED).to_string(),
            utf8_percent_encode(secret, PATH_RESERVED).to_string(),
            utf8_percent_encode(secret, URL_RESERVED)
                .map(|part| if part == "%20" { "+" } else { part })
                .collect(),
        ];
        forms.extend(escaped.iter().map(|form| with_lowercase_escapes(form)));
        forms.extend(escaped.into_iter().chain([json[1..json.len() - 1].into()]));
        let encoded = base64_forms(secret.as_bytes(), is_public);
        forms.extend(encoded.into_iter().filter(|form| form.len() >= MIN_BASE64));
    }
    forms.retain(|form| !form.is_empty());
    forms
}

/// Writes percent escapes in lower case, as curl does: `%2f` for `%2F`.
fn with_lowercase_escapes(escaped: &str) -> String {
    let mut parts = escaped.split('%');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |all, part| format!("{all}%{}{}", part[..2].to_lowercase(), &part[2..]))
}

/// Returns the base64 forms of a secret. Within longer data it can start at three offsets, and each gives a run
/// of characters that do not depend on the bytes around it.
fn base64_forms(secret: &[u8], is_public: &[bool]) -> Vec<String> {
    let within = |offset: usize| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..offset], secret].concat());
        encoded.get((offset * 4).div_ceil(3)..(offset + secret.len()) * 4 / 3).unwrap_or_default().to_owned()
    };
    let aligned = within(0);
    let is_own = |number: usize| {
        let encoded = is_public.chunks(BASE64_LINE * 3 / 4).nth(number);
        encoded.is_none_or(|bytes| bytes.iter().filter(|is_public| !**is_public).count() >= MIN_OF_PEM_BODY)
    };
    let lines = aligned.as_bytes().chunks(BASE64_LINE).enumerate().filter(|(number, _)| is_own(*number));
    let lines = lines.map(|(_, line)| String::from_utf8_lossy(line).into_owned());
    lines.chain([STANDARD.encode(secret), within(1), within(2)]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn masker(secrets: &[impl AsRef<str>]) -> Masker {
        let mut masker = Masker::default();
        for secret in secrets {
            masker.add(secret.as_ref()).unwrap();
        }
        masker
    }

    #[test]
    fn lines_overlaps_and_encodings_are_hidden() {
        let masker = masker(&["pass \"word\"/1", "first\n  second ", "abc", "bcd", " "]);
        for (text, shown) in [
            ("a pass \"word\"/1 b", "a *** b"),
            ("pass \\\"word\\\"/1", "***"),
            ("?p=pass%20%22word%22%2F1&", "?p=***&"),
            ("?p=pass+%22word%22%2f1&", "?p=***&"),
            (&STANDARD.encode("pass \"word\"/1"), "***"),
            (&STANDARD.encode("user:pass \"word\"/1"), "dXNlcjp***"),
            ("second, first", "***, ***"),
            ("xabcdx", "x***x"),
        ] {
            assert_eq!(masker.mask(text), shown);
        }
    }

    #[test]
    fn files_are_screened_for_a_keys_body_and_not_for_what_all_keys_share() {
        let header = format!("{OPENSSH_HEADER}AAAAABG5vbmUAAAAEbm9uZQAAAAAAAAABAAAAMwAAAAtzc2gtZW");
        let key = |body: &str, end: &str| {
            ["-----BEGIN PRIVATE KEY-----", &header, body, "AQIDBAU=", "-----END PRIVATE KEY-----", ""]
                .join(end)
        };
        let wrapped = |key: &str| {
            let lines = key.as_bytes().chunks(57).map(|bytes| STANDARD.encode(bytes) + "\n");
            lines.collect::<String>()
        };
        let body = "own0".repeat(16);
        for end in ["\n", "\r\n"] {
            let own = key(&body, end);
            let other = key(&"else".repeat(16), end);
            let masker = masker(&[&own]);
            let screen = masker.screen();
            assert!([&own, &body, &wrapped(&own)].iter().all(|text| screen.finds(text)));
            assert!(!screen.finds(&other) && !screen.finds(wrapped(&other)));
            assert_eq!(masker.mask("-----BEGIN PRIVATE KEY-----"), "***");
        }
    }

    #[test]
    fn a_secret_that_is_only_hidden_is_not_looked_for() {
        let mut masker = masker(&["ab\ncd\nef"]);
        masker.hide("hunter22").unwrap();
        assert_eq!(masker.mask("hunter22"), "***");
        assert!(!masker.screen().finds("hunter22") && !masker.finds_given("hunter22"));
        assert!(masker.screen().finds("ab\ncd\nef") && masker.finds_given("cd"));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_cut_lets_a_secret_through(
            secrets in prop::collection::vec("[abc]{2,5}", 1..4),
            pieces in prop::collection::vec("[abc.]{0,6}", 0..12),
        ) {
            let masker = masker(&secrets);
            let mut held = HeldBack::default();
            let mut shown: Vec<u8> = pieces.iter().flat_map(|piece| masker.stream(&mut held, piece.as_bytes(), false)).collect();
            shown.extend(masker.stream(&mut held, b"", true));
            let shown = String::from_utf8(shown).unwrap();
            prop_assert!(secrets.iter().all(|secret| !shown.contains(secret)), "{}", shown);
            prop_assert_eq!(shown.matches('.').count(), pieces.concat().matches('.').count());
        }
    }
}
