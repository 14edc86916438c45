//! Finds and reads unit files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const LOCAL_UNITS: &str = "/etc/systemd/system";
/// Packages' generators write their units here.
pub const GENERATED_UNITS: &str = "/run/repro/services/generated";
/// An earlier folder's file hides a later one's.
const FOLDERS: [&str; 5] = [
    LOCAL_UNITS,
    "/run/systemd/system",
    GENERATED_UNITS,
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
];
const KINDS: [&str; 11] = [
    "service",
    "socket",
    "target",
    "timer",
    "path",
    "mount",
    "automount",
    "swap",
    "device",
    "slice",
    "scope",
];

pub struct Unit {
    pub name: String,
    pub path: PathBuf,
    /// The values of each setting, whatever its section. Specifiers such as `%i` are replaced.
    settings: HashMap<String, Vec<String>>,
}

/// Adds `.service` to a name that lacks a kind.
pub fn full_name(given: &str) -> String {
    let has_kind = given.rsplit_once('.').is_some_and(|(_, kind)| KINDS.contains(&kind));
    // A name becomes that of a state file, and so must hold no slash.
    given.replace('/', "-") + if has_kind { "" } else { ".service" }
}

/// Turns `NAME@INSTANCE.KIND` into `NAME@.KIND`.
fn template_of(name: &str) -> Option<String> {
    Some(format!("{}@.{}", name.split_once('@')?.0, name.rsplit_once('.')?.1))
}

/// Lists what the folders called `NAME.SUFFIX` hold, such as drop-ins, by file name.
fn entries_beside(name: &str, suffix: &str) -> BTreeMap<String, PathBuf> {
    let names = [template_of(name), Some(name.into())].into_iter().flatten();
    let folders =
        names.flat_map(|name| FOLDERS.iter().rev().map(move |folder| format!("{folder}/{name}.{suffix}")));
    let entries = folders.flat_map(std::fs::read_dir).flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect()
}

/// Names all units that have a file.
pub fn installed() -> BTreeSet<String> {
    let entries = FOLDERS.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names.filter(|name| full_name(name) == *name).collect()
}

impl Unit {
    /// Reads the unit with its drop-ins. A script in `/etc/init.d` serves if there is no unit file.
    pub fn load(name: &str) -> Option<Self> {
        let names = [Some(name.to_owned()), template_of(name)].into_iter().flatten();
        let mut paths = names.flat_map(|name| FOLDERS.map(|folder| Path::new(folder).join(&name)));
        let Some(path) = paths.find_map(|path| path.canonicalize().ok()) else {
            return Self::of_script(name);
        };
        let read =
            |path: &Path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        // A link to a unit of another name is an alias.
        let real = path.file_name().unwrap_or_default().to_string_lossy();
        let name = if full_name(&real) == real && !real.contains("@.") { &real } else { name };
        let mut unit = Self::parse(name, &read(&path));
        for drop_in in entries_beside(name, "d")
            .values()
            .filter(|path| path.extension().is_some_and(|end| end == "conf"))
        {
            unit.add(&read(drop_in));
        }
        Some(Self { path, ..unit })
    }

    fn of_script(name: &str) -> Option<Self> {
        let path = Path::new("/etc/init.d").join(name.strip_suffix(".service")?);
        let script = shlex::try_quote(path.to_str().filter(|_| path.is_file())?).ok()?.replace('%', "%%");
        let text = format!(
            "Type=forking\nRemainAfterExit=yes\nGuessMainPID=no\nKillMode=process\n\
             ExecStart={script} start\nExecStop={script} stop\nExecReload={script} reload"
        );
        Some(Self { path, ..Self::parse(name, &text) })
    }

    pub fn parse(name: &str, text: &str) -> Self {
        let mut unit = Self { name: name.into(), path: PathBuf::new(), settings: HashMap::new() };
        unit.add(text);
        unit
    }

    fn add(&mut self, text: &str) {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let kept: Vec<&str> = lines.filter(|line| !line.starts_with(['#', ';'])).collect();
        for (key, value) in
            kept.join("\n").replace("\\\n", " ").lines().filter_map(|line| line.split_once('='))
        {
            let value = self.expand(value.trim());
            let values = self.settings.entry(key.trim().into()).or_default();
            // An empty value drops the earlier ones.
            if value.is_empty() { values.clear() } else { values.push(value) }
        }
    }

    fn expand(&self, text: &str) -> String {
        let stem = self.stem();
        let (prefix, instance) = stem.split_once('@').unwrap_or((stem, ""));
        let mut expanded = String::new();
        let mut letters = text.chars();
        while let Some(letter) = letters.next() {
            if letter != '%' {
                expanded.push(letter);
                continue;
            }
            expanded += &match letters.next() {
                Some('n') => self.name.clone(),
                Some('N') => stem.into(),
                Some('p') => prefix.into(),
                Some('i') => instance.into(),
                Some('I') => instance.replace('-', "/"),
                Some('t') => "/run".into(),
                Some('S') => "/var/lib".into(),
                Some('C') => "/var/cache".into(),
                Some('L') => "/var/log".into(),
                Some('E') => "/etc".into(),
                Some('T') => "/tmp".into(),
                Some('H' | 'l') => repro_sandbox::HOSTNAME.into(),
                Some('%') | None => "%".into(),
                Some(other) => format!("%{other}"),
            };
        }
        expanded
    }

    pub fn stem(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(stem, _)| stem)
    }

    pub fn kind(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    pub fn is_masked(&self) -> bool {
        self.path == Path::new("/dev/null")
    }

    pub fn all(&self, key: &str) -> &[String] {
        self.settings.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).last().map(String::as_str)
    }

    /// Splits the values of a setting that is a list.
    pub fn words(&self, key: &str) -> Vec<String> {
        self.all(key).iter().flat_map(|value| shlex::split(value)).flatten().collect()
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| ["1", "yes", "true", "on"].contains(&value.to_lowercase().as_str()))
    }

    /// Reads a time such as `90`, `100ms` or `1min 30s`. It is `None` if it is not set, or sets no limit.
    pub fn duration(&self, key: &str) -> Option<Duration> {
        let text = self.get(key)?;
        let with_unit = if text.ends_with(|letter: char| letter.is_ascii_digit()) {
            format!("{text}s")
        } else {
            text.into()
        };
        let duration = with_unit.parse::<jiff::SignedDuration>().ok()?;
        duration.try_into().ok().filter(|duration: &Duration| !duration.is_zero())
    }

    /// Names the units that this one has as `Wants` or `Requires`, in its file or in a folder of links.
    pub fn dependencies(&self, key: &str) -> Vec<String> {
        let linked = entries_beside(&self.name, &key.to_lowercase()).into_keys();
        self.words(key).into_iter().chain(linked).map(|name| full_name(&name)).collect()
    }

    /// Returns the first condition about paths that does not hold, as it is written.
    pub fn unmet_condition(&self, prefix: &str) -> Option<String> {
        type Test = fn(&Path) -> bool;
        let tests: [(&str, Test); 4] = [
            ("PathExists", Path::exists),
            ("PathIsDirectory", Path::is_dir),
            ("FileIsExecutable", Path::is_file),
            ("FileNotEmpty", |path| path.metadata().is_ok_and(|found| found.len() > 0)),
        ];
        tests.into_iter().find_map(|(name, test)| {
            // A leading `|` makes a condition one of several alternatives, which are not judged.
            let fails = |value: &&String| {
                !value.starts_with('|')
                    && test(value.trim_start_matches('!').as_ref()) == value.starts_with('!')
            };
            self.all(&format!("{prefix}{name}"))
                .iter()
                .find(fails)
                .map(|value| format!("{prefix}{name}={value}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_unit_is_read_as_systemd_reads_it() {
        let text = "\u{feff}[Service]\r\nExecStart=/bin/old\r\nExecStart=\r\nExecStart = /bin/ctl %i \\\r\n# between\r\n  /etc/%I 100%%\r\n\
                    RemainAfterExit=On\nTimeoutSec=1min 30s\nRestartSec=2\nTimeoutStopSec=0\nTimeoutStartSec=infinity";
        let unit = Unit::parse("db@15-main.service", text);
        assert_eq!(unit.all("ExecStart"), ["/bin/ctl 15-main  /etc/15/main 100%"]);
        assert_eq!(unit.flag("RemainAfterExit"), Some(true));
        let seconds = ["TimeoutSec", "RestartSec", "TimeoutStopSec", "TimeoutStartSec"]
            .map(|key| unit.duration(key).map(|duration| duration.as_secs()));
        assert_eq!(seconds, [Some(90), Some(2), None, None]);
    }

    #[test]
    fn a_name_gets_a_kind_and_never_leaves_its_folder() {
        assert_eq!(
            ["redis", "php8.2-fpm", "a.socket", "../x"].map(full_name),
            ["redis.service", "php8.2-fpm.service", "a.socket", "..-x.service"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn line_ends_and_comments_change_nothing(values in prop::collection::vec("[a-z/ =-]{0,8}[a-z]", 1..5)) {
            let lines: Vec<String> = values.iter().map(|value| format!("Key={value}")).collect();
            let expected: Vec<&str> = values.iter().map(|value| value.trim()).collect();
            for separator in ["\n", "\r\n", "\n; Key=no\n\n"] {
                let unit = Unit::parse("a.service", &lines.join(separator));
                prop_assert_eq!(unit.all("Key"), &expected[..]);
            }
        }
    }
}
