//! Cuts a Dockerfile into instructions: directives, comments, continued lines and here-documents.

use super::Fault;

#[derive(Debug, Clone, Default)]
pub struct Line {
    pub number: usize,
    /// The instruction's keyword, in capitals.
    pub keyword: String,
    /// The text after the keyword, with continued lines joined.
    pub rest: String,
    pub documents: Vec<Document>,
}

/// A here-document.
#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    pub name: String,
    /// The document as it is written, including the line that ends it.
    pub raw: String,
    /// The document's text, without the tabs that `<<-` strips.
    pub content: String,
    /// Whether variables are expanded in it, which they are unless its name is quoted.
    pub expands: bool,
}

impl std::fmt::Display for Line {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} {}", self.keyword, self.rest.split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

/// Splits a Dockerfile into its instructions' lines. Also returns its escape character.
pub fn read(text: &str) -> Result<(Vec<Line>, char), Fault> {
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\r') && !text.contains('\n') {
        return Err(Fault::at(1, "lines must end with LF or CRLF, not with CR"));
    }
    let directive = |line: &str| {
        let (name, value) = line.trim().strip_prefix('#')?.split_once('=')?;
        Some((name.trim().to_lowercase(), value.trim().to_owned()))
            .filter(|(name, _)| ["syntax", "escape", "check"].contains(&name.as_str()))
    };
    let escape = match text.lines().map_while(directive).zip(1..).find(|((name, _), _)| name == "escape") {
        None => '\\',
        Some(((_, value), line)) => value
            .parse()
            .ok()
            .filter(|sign| ['\\', '`'].contains(sign))
            .ok_or(Fault::at(line, "the escape character must be \\ or `"))?,
    };
    let mut lines = (1..).zip(text.lines());
    let mut found = Vec::new();
    let counts = |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    while let Some((number, mut part)) = lines.find(counts) {
        let mut whole = String::new();
        while let Some(start) =
            part.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
        {
            whole += start;
            part = lines.find(counts).unwrap_or_default().1;
        }
        whole += part;
        let (keyword, rest) = whole.trim().split_once(char::is_whitespace).unwrap_or((whole.trim(), ""));
        let mut line =
            Line { number, keyword: keyword.to_uppercase(), rest: rest.trim().into(), documents: Vec::new() };
        let acting = if line.keyword == "ONBUILD" {
            rest.split_whitespace().next().unwrap_or_default()
        } else {
            keyword
        };
        let may_have = ["RUN", "COPY", "ADD"].contains(&acting.to_uppercase().as_str());
        for (name, strips, expands) in
            split(rest, '\\').iter().filter(|_| may_have).filter_map(|word| marker(word))
        {
            let plain = |text: &'_ str| {
                if strips { text.trim_start_matches('\t').to_owned() } else { text.to_owned() }
            };
            let length = lines.clone().position(|(_, text)| plain(text) == name);
            let length = length
                .ok_or_else(|| Fault::at(number, format!("no line ends the here-document `{name}`")))?;
            let body: Vec<&str> = lines.by_ref().take(length + 1).map(|(_, text)| text).collect();
            let raw = body.iter().map(|text| format!("{text}\n")).collect();
            let content = body[..length].iter().map(|text| plain(text) + "\n").collect();
            line.documents.push(Document { name, raw, content, expands });
        }
        found.push(line);
    }
    Ok((found, escape))
}

/// Reads `<<NAME`: the name, whether tabs are stripped, and whether variables count.
pub fn marker(word: &str) -> Option<(String, bool, bool)> {
    let rest = word.trim_start_matches(|letter: char| letter.is_ascii_digit()).strip_prefix("<<")?;
    let written = rest.strip_prefix('-').unwrap_or(rest);
    let name = written.replace(['"', '\'', '\\'], "");
    (!name.is_empty() && !name.contains('<')).then(|| (name.clone(), written != rest, name == written))
}

/// Splits at the blanks outside quotes. The words stay as they are written.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_gap = |letter: char| {
        match (std::mem::take(&mut is_escaped), quote) {
            (true, _) => {}
            (_, None | Some('"')) if letter == escape => is_escaped = true,
            (_, Some(open)) => quote = quote.filter(|_| letter != open),
            (_, None) if letter.is_whitespace() => return true,
            (_, None) => quote = Some(letter).filter(|letter| ['"', '\''].contains(letter)),
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}
