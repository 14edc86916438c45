//! Renders a step's summary. Whoever can open a pull request writes it, so it may bring no markup of its own, and load
//! nothing.

use std::fmt;

use askama::filters::HtmlSafe;
use pulldown_cmark::{CodeBlockKind, Event, HeadingLevel, LinkType, Options, Parser, Tag, TagEnd};

/// HTML in which only Markdown's own elements occur.
pub struct Markdown(String);

impl HtmlSafe for Markdown {}

impl fmt::Display for Markdown {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// The page's own headings take the first three levels.
fn lowered(level: HeadingLevel) -> HeadingLevel {
    HeadingLevel::try_from(level as usize + 3).unwrap_or(HeadingLevel::H6)
}

impl Markdown {
    pub fn of(text: &str) -> Self {
        let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
        // For each link or image that is open, this says whether it became a link.
        let mut links = Vec::new();
        let safe = |event| match event {
            Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
            Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
                Some(Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)))
            }
            Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::CodeBlock)),
            Event::Start(Tag::Heading { level, .. }) => Some(Event::Start(Tag::Heading {
                level: lowered(level),
                id: None,
                classes: Vec::new(),
                attrs: Vec::new(),
            })),
            Event::End(TagEnd::Heading(level)) => Some(Event::End(TagEnd::Heading(lowered(level)))),
            // An image becomes a link to it, named by its description.
            Event::Start(Tag::Link { dest_url, title, id, .. } | Tag::Image { dest_url, title, id, .. }) => {
                let url =
                    url::Url::parse(&dest_url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
                let url = url.filter(|_| !links.contains(&true));
                links.push(url.is_some());
                let dest_url = String::from(url?).into();
                Some(Event::Start(Tag::Link { link_type: LinkType::Inline, dest_url, title, id }))
            }
            Event::End(TagEnd::Link | TagEnd::Image) => links.pop()?.then_some(Event::End(TagEnd::Link)),
            Event::TaskListMarker(is_done) => Some(Event::Text(if is_done { "☑ " } else { "☐ " }.into())),
            other => Some(other),
        };
        let mut html = String::new();
        pulldown_cmark::html::push_html(&mut html, Parser::new_ext(text, options).filter_map(safe));
        Self(html)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Markdown;

    #[test]
    fn markdown_is_rendered_and_markup_stays_text() {
        let cases = [
            ("# A *b*", "<h4>A <em>b</em></h4>"),
            ("a <b onclick=x>c</b>", "<p>a &lt;b onclick=x&gt;c&lt;/b&gt;</p>"),
            ("<script>a</script>", "<pre><code>&lt;script&gt;a&lt;/script&gt;</code></pre>"),
            (
                "[a](javascript:b) [c](/d) [e](https://f.test)",
                r#"<p>a c <a href="https://f.test/">e</a></p>"#,
            ),
            ("![a](https://b.test/c)", r#"<p><a href="https://b.test/c">a</a></p>"#),
            ("[![a](https://b.test/c)](https://d.test)", r#"<p><a href="https://d.test/">a</a></p>"#),
            ("```red filled\na\n```", "<pre><code>a\n</code></pre>"),
        ];
        for (text, html) in cases {
            assert_eq!(Markdown::of(text).0.trim_end(), html);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_known_elements_come_out(
            text in r#"(<img src=x>|<|>|!|\[|\]\(|\)|"|`|\||-|#| |\n|javascript:a|https://a\.test/|\*|a){0,30}"#
        ) {
            let known = "p a em strong del code pre h4 h5 h6 ul ol li hr br blockquote table thead tbody tr th td";
            let html = Markdown::of(&text).0;
            for tag in html.split('<').skip(1) {
                let name = tag.trim_start_matches('/').split([' ', '>']).next().unwrap_or_default();
                prop_assert!(known.split(' ').any(|known| known == name), "{}", html);
                prop_assert!(!tag.starts_with("a ") || tag.starts_with("a href=\"https://"), "{}", html);
            }
        }
    }
}
