//! Reads a script that is no more than a sequence of plain commands.

use std::collections::HashMap;

use tree_sitter::{Node, Parser};

const MAX_BYTES: usize = 64 << 10;

/// A command's words, as the shell would pass them. Its own assignments stand before them, as `NAME=VALUE`.
pub type Words = Vec<String>;

struct Reader<'s> {
    source: &'s str,
    variables: HashMap<String, String>,
}

/// Returns the script's commands, or `None` if it has anything else, such as a pipe, a condition, a substitution or a
/// redirection to a file.
pub fn commands(source: &str, variables: &[(String, String)]) -> Option<Vec<Words>> {
    // The grammar drops some escaped characters, and takes a carriage return for a space.
    if source.len() > MAX_BYTES || source.replace("\\\n", "").contains(['\\', '\r']) {
        return None;
    }
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let tree = parser.parse(source, None).filter(|tree| !tree.root_node().has_error())?;
    let mut reader = Reader { source, variables: variables.iter().cloned().collect() };
    let mut pending = vec![tree.root_node()];
    let mut all = Vec::new();
    while let Some(node) = pending.pop() {
        match node.kind() {
            "program" | "list" | "redirected_statement" => pending.extend(children(node).into_iter().rev()),
            "comment" | "&&" | ";" => {}
            "file_redirect"
                if [">/dev/null", "2>/dev/null", "&>/dev/null", "2>&1"]
                    .contains(&&*reader.text(node).replace(' ', "")) => {}
            "command" => all.push(reader.words(children(node))?),
            "variable_assignment" => all.push(reader.assign(vec![node])?),
            "declaration_command" if reader.text(node).starts_with("export ") => {
                all.push(reader.assign(children(node).split_off(1))?)
            }
            _ => return None,
        }
    }
    Some(all)
}

fn children(node: Node) -> Vec<Node> {
    node.children(&mut node.walk()).collect()
}

impl<'s> Reader<'s> {
    fn text(&self, node: Node) -> &'s str {
        &self.source[node.byte_range()]
    }

    fn assign(&mut self, nodes: Vec<Node>) -> Option<Words> {
        let words = self.words(nodes)?;
        for word in &words {
            let (name, value) = word.split_once('=').filter(|(name, _)| *name != "IFS")?;
            self.variables.insert(name.into(), value.into());
        }
        Some(words)
    }

    fn words(&self, nodes: Vec<Node>) -> Option<Words> {
        // The grammar takes a line break with its backslash for a space, even within a word.
        if nodes
            .windows(2)
            .any(|pair| self.source[pair[0].end_byte()..pair[1].start_byte()].replace("\\\n", "").is_empty())
        {
            return None;
        }
        let mut words = Vec::new();
        for node in nodes {
            match node.kind() {
                "variable_assignment" => {
                    let name = node.child_by_field_name("name")?;
                    let value = node.child_by_field_name("value");
                    let value = value.map_or(Some(String::new()), |value| self.value(value))?;
                    let is_plain =
                        name.kind() == "variable_name" && self.source[name.end_byte()..].starts_with('=');
                    if !is_plain {
                        return None;
                    }
                    words.push(format!("{}={value}", self.text(name)));
                }
                "simple_expansion" | "expansion" => {
                    words.extend(self.value(node)?.split_ascii_whitespace().map(String::from))
                }
                _ => words.push(self.value(node).filter(|_| !self.would_split(node))?),
            }
        }
        Some(words)
    }

    /// Whether the shell might split this word at whitespace in an unquoted variable.
    fn would_split(&self, node: Node) -> bool {
        match node.kind() {
            "simple_expansion" | "expansion" => {
                self.value(node).is_none_or(|value| value.contains(char::is_whitespace))
            }
            "command_name" | "concatenation" => children(node).into_iter().any(|part| self.would_split(part)),
            _ => false,
        }
    }

    fn value(&self, node: Node) -> Option<String> {
        let text = self.text(node);
        match node.kind() {
            "word" | "number" => Some(text.into())
                .filter(|_| !text.contains(['\\', '{', '}', '`', '$']) && !text.starts_with('~')),
            "raw_string" => Some(text[1..text.len() - 1].into()),
            "simple_expansion" | "expansion" => {
                let name =
                    text[1..].strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(&text[1..]);
                let is_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
                // The shell has variables of its own, such as RANDOM.
                self.variables.get(name).filter(|_| is_name).cloned()
            }
            "command_name" | "concatenation" => {
                children(node).into_iter().map(|part| self.value(part)).collect()
            }
            "string" if !text.contains(['\\', '`']) => {
                let mut value = String::new();
                let mut next = node.start_byte() + 1;
                for part in
                    children(node).into_iter().filter(|part| !["\"", "string_content"].contains(&part.kind()))
                {
                    // An expansion's node may begin with the space before it.
                    let start = part.start_byte() + self.text(part).find('$')?;
                    let name =
                        self.source[start + 1..part.end_byte()].trim_start_matches('{').trim_end_matches('}');
                    value.extend([&self.source[next..start], self.variables.get(name)?]);
                    next = part.end_byte();
                }
                Some(value + self.source.get(next..node.end_byte() - 1)?)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(10), failure_persistence: None, ..Config::default() })]

        #[test]
        fn what_is_read_is_what_bash_passes(pieces in prop::collection::vec(prop::sample::select(vec![
            " ", " ", " ", "a", "-r", "b==1.0", "c[d]", "'e f'", "\"g h\"", "$ONE", "${TWO}", "\"$TWO i\"", "\" ${ONE}\"", "\\\n", "\\ ", "#", "=", "$", "{j,k}", "\"\"",
        ]), 0..7)) {
            let script = format!("printf '<%s>' start {}", pieces.concat());
            let variables = [("ONE", "1"), ("TWO", "2 3")];
            if let Some(read) = commands(&script, &variables.map(|(name, value)| (name.into(), value.into()))) {
                let printed = std::process::Command::new("bash").args(["-fc", &script]).envs(variables).output().unwrap().stdout;
                let expected: String = read[0][2..].iter().map(|word| format!("<{word}>")).collect();
                prop_assert_eq!(String::from_utf8(printed).unwrap(), expected, "{}", script);
            }
        }
    }
}
