//! Reads a JUnit XML report. Each action counts its tests by rules of its own, so this keeps what the file says.

use std::io::{self, BufRead};

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};
use repro_model::{Outcome, TestResult};

const MAX_BYTES: u64 = 256 << 20;
/// The limit on the number of suites and tests together.
const MAX_ITEMS: usize = 1_000_000;
const MAX_DEPTH: usize = 256;

#[derive(Debug, Default)]
pub struct Report {
    /// The name of the outermost element. It is empty for a file without any.
    pub root: String,
    /// All suites, each before the suites within it. A `testsuites` element counts as a suite.
    pub suites: Vec<Suite>,
    /// Whether the file has control characters, as in colour codes. XML forbids them, but only some parsers refuse
    /// them.
    pub has_control_characters: bool,
}

#[derive(Debug, Default)]
pub struct Suite {
    /// How many suites enclose this one.
    pub depth: usize,
    pub name: Option<String>,
    pub seconds: Option<f64>,
    /// This field and the next four are the totals that the suite's attributes claim.
    pub tests: Option<u32>,
    pub skipped: Option<u32>,
    pub failures: Option<u32>,
    pub errors: Option<u32>,
    pub disabled: Option<u32>,
    pub cases: Vec<Case>,
}

#[derive(Debug, Default)]
pub struct Case {
    pub name: Option<String>,
    pub class: Option<String>,
    pub file: Option<String>,
    pub status: Option<String>,
    pub seconds: Option<f64>,
    /// This field and the next two count the test's `failure`, `error` and `skipped` elements.
    pub failures: u32,
    pub errors: u32,
    pub skips: u32,
    /// The first message among those elements, from a `message` attribute or else from the element's text.
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not well-formed XML near byte {position}: {cause}")]
    Malformed { position: u64, cause: String },
    #[error("it has over 256 MiB, 1,000,000 tests and suites, or 256 levels of elements")]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An element whose end tag has not been read yet. The numbers are positions in [`Report::suites`].
#[derive(Clone, Copy)]
enum OpenElement {
    Suite(usize),
    Case(usize),
    /// An element whose text is the message of the suite's last test.
    Message(usize),
    Other,
}

#[derive(Default)]
struct Builder {
    report: Report,
    open: Vec<OpenElement>,
    items: usize,
}

impl Report {
    pub fn read(source: impl BufRead) -> Result<Self, ReadError> {
        let mut reader = Reader::from_reader(source.take(MAX_BYTES + 1));
        reader.config_mut().expand_empty_elements = true;
        let mut builder = Builder::default();
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            let event = reader.read_event_into(&mut buffer);
            if reader.get_ref().limit() == 0 || builder.items > MAX_ITEMS || builder.open.len() > MAX_DEPTH {
                return Err(ReadError::TooLarge);
            }
            let handled = match event {
                Ok(Event::Eof) if builder.open.is_empty() => return Ok(builder.report),
                Ok(event) => builder.handle(event),
                Err(quick_xml::Error::Io(cause)) => return Err(io::Error::new(cause.kind(), cause).into()),
                Err(cause) => Err(cause.to_string()),
            };
            handled.map_err(|cause| ReadError::Malformed { position: reader.buffer_position(), cause })?;
        }
    }

    pub fn is_junit(&self) -> bool {
        !self.suites.is_empty()
    }

    /// Yields one slice for each outermost `testsuite`: that suite, followed by the suites within it.
    pub fn outer_suites(&self) -> impl Iterator<Item = &[Suite]> {
        let depth = usize::from(self.root == "testsuites");
        self.suites.get(depth..).unwrap_or_default().chunk_by(move |_, next| next.depth > depth)
    }
}

impl Case {
    pub fn has_failed(&self) -> bool {
        self.failures > 0 || self.errors > 0
    }

    pub fn result(&self, suite: &Suite, outcome: Outcome) -> TestResult {
        TestResult {
            suite: self
                .class
                .clone()
                .filter(|class| !class.is_empty())
                .or(suite.name.clone())
                .unwrap_or_default(),
            name: self.name.clone().unwrap_or_default(),
            outcome,
            duration_ms: (self.seconds.unwrap_or(0.0) * 1000.0).round() as u64,
            message: Some(self.message.trim().to_owned()).filter(|message| !message.is_empty()),
        }
    }
}

impl Builder {
    fn handle(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::Start(element) => {
                let open = self.begin(&element)?;
                self.open.push(open);
            }
            Event::End(_) => {
                self.open.pop();
            }
            Event::Text(text) => self.text(&String::from_utf8_lossy(&text))?,
            Event::CData(text) => self.text(&String::from_utf8_lossy(&text))?,
            Event::GeneralRef(name) => {
                let reference = format!("&{};", String::from_utf8_lossy(&name));
                self.text(&unescape(&reference).map_err(|cause| cause.to_string())?)?;
            }
            Event::Eof => return Err("the file ends within an element".into()),
            _ => {}
        }
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<(), String> {
        self.report.has_control_characters |= has_control_characters(text);
        match self.open.last() {
            None if !text.trim().is_empty() => return Err("there is text outside the root element".into()),
            Some(OpenElement::Message(suite))
                if let Some(case) = self.report.suites[*suite].cases.last_mut() =>
            {
                case.message.push_str(text);
            }
            _ => {}
        }
        Ok(())
    }

    fn begin(&mut self, element: &BytesStart) -> Result<OpenElement, String> {
        let attributes = attributes(element)?;
        self.report.has_control_characters |=
            attributes.iter().any(|(_, value)| has_control_characters(value));
        let text =
            |name: &str| attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
        let count = |name| text(name)?.trim().parse().ok();
        let seconds = text("time").and_then(|time| time.trim().replace(',', "").parse().ok());
        let name = String::from_utf8_lossy(element.local_name().into_inner());
        let parent = self.open.last().copied();
        if parent.is_none() && !self.report.root.is_empty() {
            return Err("there is a second root element".into());
        } else if parent.is_none() {
            self.report.root = name.to_string();
        }
        let suites = &mut self.report.suites;
        Ok(match (parent, &*name) {
            (None | Some(OpenElement::Suite(_)), "testsuites" | "testsuite") => {
                self.items += 1;
                suites.push(Suite {
                    depth: self.open.len(),
                    name: text("name"),
                    seconds,
                    tests: count("tests"),
                    skipped: count("skipped"),
                    failures: count("failures"),
                    errors: count("errors"),
                    disabled: count("disabled"),
                    cases: Vec::new(),
                });
                OpenElement::Suite(suites.len() - 1)
            }
            (Some(OpenElement::Suite(suite)), "testcase") => {
                self.items += 1;
                suites[suite].cases.push(Case {
                    name: text("name"),
                    class: text("classname"),
                    file: text("file"),
                    status: text("status"),
                    seconds,
                    ..Case::default()
                });
                OpenElement::Case(suite)
            }
            (Some(OpenElement::Case(suite)), kind @ ("failure" | "error" | "skipped"))
                if let Some(case) = suites[suite].cases.last_mut() =>
            {
                match kind {
                    "failure" => case.failures += 1,
                    "error" => case.errors += 1,
                    _ => case.skips += 1,
                }
                if case.message.is_empty() {
                    case.message = text("message").unwrap_or_default();
                }
                if case.message.is_empty() { OpenElement::Message(suite) } else { OpenElement::Other }
            }
            _ => OpenElement::Other,
        })
    }
}

/// Reads an element's attributes. Line breaks in values are kept, so that the masker still recognises a secret of
/// several lines.
fn attributes(element: &BytesStart) -> Result<Vec<(String, String)>, String> {
    let mut all = Vec::new();
    for attribute in element.attributes() {
        let attribute = attribute.map_err(|cause| cause.to_string())?;
        let value = String::from_utf8_lossy(&attribute.value);
        let value = unescape(&value).map_err(|cause| cause.to_string())?;
        all.push((String::from_utf8_lossy(attribute.key.as_ref()).into_owned(), value.into_owned()));
    }
    Ok(all)
}

fn has_control_characters(text: &str) -> bool {
    text.bytes().any(|byte| byte < b' ' && !b"\t\n\r".contains(&byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NESTED: &str = r#"<?xml version="1.0"?>
        <testsuites>
          <testsuite name="a" tests="2" failures="1">
            <testsuite name="inner"><testcase name="deep"><error>1 &lt; <![CDATA[<2>]]></error></testcase></testsuite>
            <testcase name="x &amp; y" time="1.5"><failure message="no">trace</failure><system-out>hi</system-out></testcase>
          </testsuite>
          <testsuite name="b"><testcase name="later"><skipped/></testcase></testsuite>
        </testsuites>"#;

    #[test]
    fn suites_nest_however_the_file_is_saved() {
        for text in [NESTED.into(), format!("\u{feff}{}", NESTED.replace('\n', "\r\n"))] {
            let report = Report::read(text.as_bytes()).unwrap();
            assert_eq!(report.outer_suites().map(<[Suite]>::len).collect::<Vec<_>>(), [2, 1]);
            let results = report.suites.iter().flat_map(|suite| {
                suite.cases.iter().map(|case| case.result(suite, Outcome::Failure).heading())
            });
            assert_eq!(results.collect::<Vec<_>>(), ["a: x & y: no", "inner: deep: 1 < <2>", "b: later"]);
        }
    }

    #[test]
    fn a_report_that_is_cut_anywhere_is_never_read_as_a_whole_one() {
        for end in 0..NESTED.len() {
            let read = Report::read(&NESTED.as_bytes()[..end]);
            assert!(!read.is_ok_and(|report| report.is_junit()), "{end}");
        }
        assert!(matches!(Report::read("<a>".repeat(300).as_bytes()), Err(ReadError::TooLarge)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_name_and_message_come_back(name in "\\PC{0,20}", message in "\\PC{0,40}") {
            let written_name = quick_xml::escape::escape(&name);
            let written_message = quick_xml::escape::escape(&message);
            let text = format!(
                "<testsuite><testcase name='{written_name}'><failure>{written_message}</failure></testcase></testsuite>"
            );
            let report = Report::read(text.as_bytes()).unwrap();
            let case = &report.suites[0].cases[0];
            prop_assert_eq!((case.name.as_ref(), &case.message), (Some(&name), &message));
        }

        #[test]
        fn no_damage_makes_it_panic(position in 0..NESTED.len(), byte: u8) {
            let mut bytes = NESTED.as_bytes().to_vec();
            bytes[position] = byte;
            drop(Report::read(bytes.as_slice()));
        }
    }
}
