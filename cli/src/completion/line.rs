//! A command line that is still being typed, and so may end within a word or within quotes.

pub struct Line {
    /// The words before the last, without their quotes.
    pub words: Vec<String>,
    /// What there is of the word at the cursor.
    pub last: String,
    /// The quote that is open at the cursor.
    quote: Option<char>,
}

impl Line {
    pub fn split(text: &str) -> Self {
        // The letter keeps an empty last word from being lost.
        let close = |quote: Option<char>| {
            let mut words = shlex::split(&format!("{text}x{}", String::from_iter(quote)))?;
            let last = words.pop()?.strip_suffix('x')?.into();
            Some(Self { words, last, quote })
        };
        let unreadable = Self { words: Vec::new(), last: String::new(), quote: None };
        [None, Some('\''), Some('"')].into_iter().find_map(close).unwrap_or(unreadable)
    }

    /// Writes `text` so that bash reads it as just that, if it is typed at the cursor.
    pub fn quote_for_bash(&self, text: &str) -> String {
        let quote = |letter: char| match (self.quote, letter) {
            (Some('\''), '\'') => r"'\''".into(),
            (Some('"'), '!') => r#""\!""#.into(),
            (Some('"'), '"' | '$' | '`' | '\\') => format!("\\{letter}"),
            (None, _) if !letter.is_alphanumeric() && !"-_./,+".contains(letter) => format!("\\{letter}"),
            _ => letter.to_string(),
        };
        let quoted: String = text.chars().map(quote).collect();
        // readline closes an open quote, unless the answer ends with that character for whatever reason.
        match self.quote.filter(|open| quoted.ends_with(*open)) {
            Some(open) => format!("{quoted}{open}"),
            None => quoted,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_word_may_be_empty_or_unclosed() {
        for (text, last) in
            [("a b ", ""), ("a b Run\\ t", "Run t"), ("a 'b' 'it is", "it is"), ("a b \"it's", "it's")]
        {
            let line = Line::split(text);
            assert_eq!((line.words, line.last.as_str()), (vec!["a".into(), "b".into()], last), "{text}");
        }
    }

    #[test]
    fn a_name_stays_one_word_within_any_quote() {
        let name = r#"Run $(it) `now`; 'a' \ "b"! *."#;
        for quote in ["", "'", "\""] {
            let typed = format!("{quote}{}{quote}", Line::split(quote).quote_for_bash(name));
            assert_eq!(shlex::split(&typed), Some(vec![name.into()]), "{typed}");
        }
    }
}
