//! Workflow commands: `::name key=value,key=value::data`.

const NAMES: [&str; 15] = [
    "add-mask",
    "add-matcher",
    "add-path",
    "debug",
    "echo",
    "endgroup",
    "error",
    "group",
    "notice",
    "remove-matcher",
    "save-state",
    "set-env",
    "set-output",
    "stop-commands",
    "warning",
];

#[derive(Debug, PartialEq)]
pub struct Command {
    pub name: &'static str,
    pub properties: Vec<(String, String)>,
    pub data: String,
}

impl Command {
    /// Whether a line that starts like this could be a command.
    pub fn may_start(line: &[u8]) -> bool {
        let line = line.trim_ascii_start();
        [&b"::"[..], b"##["].iter().any(|marker| line.starts_with(marker) || marker.starts_with(line))
    }

    /// Reads a line as a command, if it is one. The older form, `##[name key=value;key=value]data`, counts
    /// too.
    pub fn parse(line: &str) -> Option<Self> {
        let line = line.trim_start().trim_end_matches(['\r', '\n']);
        let ((head, data), separator) = match line.strip_prefix("::") {
            Some(rest) => (rest.split_once("::")?, ','),
            None => (line.strip_prefix("##[")?.split_once(']')?, ';'),
        };
        let (name, properties) = head.split_once(' ').unwrap_or((head, ""));
        let property = |pair: &str| {
            let (key, value) = pair.split_once('=')?;
            Some((key.trim().to_lowercase(), unescape(&value.replace("%3A", ":").replace("%2C", ","))))
        };
        Some(Self {
            name: NAMES.into_iter().find(|known| known.eq_ignore_ascii_case(name))?,
            properties: properties.split(separator).filter_map(property).collect(),
            data: unescape(data),
        })
    }

    pub fn property(&self, key: &str) -> Option<&str> {
        self.properties.iter().find(|(known, _)| known == key).map(|(_, value)| value.as_str())
    }
}

/// Decodes `%25` last, so that `%250A` becomes `%0A` and not a line break.
fn unescape(text: &str) -> String {
    text.replace("%0D", "\r").replace("%0A", "\n").replace("%25", "%")
}

#[cfg(test)]
mod tests {
    use super::Command;

    #[test]
    fn both_forms_are_read_and_unescaped() {
        for line in
            ["  ::Error file=a%3Ab,LINE=3::one%0Atwo::%250A\r\n", "##[error file=a:b;line=3]one%0Atwo::%250A"]
        {
            let command = Command::parse(line).unwrap();
            assert_eq!((command.name, command.data.as_str()), ("error", "one\ntwo::%0A"));
            assert_eq!((command.property("file"), command.property("line")), (Some("a:b"), Some("3")));
        }
        assert_eq!(Command::parse("::std::vector"), None);
    }
}
