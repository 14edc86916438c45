//! Reads what is asked for in an installer's command line, and in the texts that a step has read.
//!
//! Nothing here decides a version. It only has to give the same answer for the same request, and another one after an edit.

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;
use repro_model::Manager;
use repro_recorder::Requested;

const PYPI_PROGRAMS: [&str; 7] = ["pip", "__pip-runner__", "uv", "uvx", "poetry", "pdm", "pipenv"];
const CONDA_PROGRAMS: [&str; 5] = ["conda", "conda-env", "mamba", "micromamba", "pixi"];
const APT_PROGRAMS: [&str; 3] = ["apt", "apt-get", "aptitude"];

const UPGRADE_OPTIONS: [&str; 5] =
    ["--upgrade", "--upgrade-package", "-P", "--force-reinstall", "--reinstall"];
/// These sway the choice of every package. The second list takes a value.
const FLAGS: [&str; 4] = ["--pre", "--all", "--update-all", "--update-deps"];
const SETTINGS: [&str; 5] =
    ["--prerelease", "--resolution", "--upgrade-strategy", "--only-binary", "--no-binary"];
/// The word after one of these is a file of requirements.
const FILE_OPTIONS: [&str; 8] =
    ["-r", "-c", "-f", "--file", "--requirement", "--requirements", "--constraint", "--with-requirements"];
/// The word after one of these is no package, and may differ in each run.
const OTHER_OPTIONS: [&str; 9] =
    ["-n", "--name", "-p", "--prefix", "--channel", "--root-prefix", "--clone", "-o", "-t"];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is fixed")
}

/// `name[extra] >=1.2, <2; marker`. A single `=` counts only with no space around it, as conda and apt write it.
static REQUIREMENT: LazyLock<Regex> = LazyLock::new(|| {
    let version = r"v?[0-9][0-9A-Za-z.*+!:~_=-]*";
    let clause = format!(r"[ \t(]*(?:===?|[<>!~]=|[<>])[ \t]*{version}");
    let marker = r";[ \t(]*(?:python|sys|platform|os|implementation)_[^\r\n]*";
    regex(&format!(
        r"([0-9A-Za-z][0-9A-Za-z._+-]*)(?:\[[^\]\n]*\])?((?:={version}|{clause})(?:[ \t]*,{clause})*(?:[ \t]*{marker})?)"
    ))
});
/// `name = "^1.2"` or `name = { version = "^1.2" }`, as Poetry, Pipenv and pixi write it.
static TABLE_ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?m)^"?([0-9A-Za-z][0-9A-Za-z._-]*)"?[ \t]*=[ \t]*(?:\{[^\n]*?version[ \t]*=[ \t]*)?["']([0-9<>=!~^][^"'\n]*)["']"#,
    )
});
static COMMENT: LazyLock<Regex> = LazyLock::new(|| regex(r"(?m)(?:^|[ \t])#.*$"));
static ASSIGNMENT: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"([0-9A-Za-z_]+)\+?=("[^"]*"|'[^']*'|\([^)]*\)|[^ \t\n;]+)"#));
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\$(?:\{([0-9A-Za-z_]+)(?:\[[@*]\])?\}|([0-9A-Za-z_]+))"));

fn plain(text: &str) -> String {
    COMMENT.replace_all(&text.trim_start_matches('\u{feff}').replace("\r\n", "\n"), "").into()
}

/// Each name in the text that has a version specifier, with that specifier.
pub fn specifiers_in(text: &str) -> Vec<(String, String)> {
    let text = plain(text);
    let found =
        REQUIREMENT.captures_iter(text.as_str()).chain(TABLE_ENTRY.captures_iter(text.as_str())).flatten();
    let tidy = |written: &str| {
        written.replace([' ', '\t', '(', '"', '\''], "").trim_end_matches([',', ']']).to_owned()
    };
    found.map(|found| (found[1].to_lowercase(), tidy(&found[2]))).collect()
}

pub fn add_specifiers(
    requested: &mut Requested,
    manager: Manager,
    found: impl IntoIterator<Item = (String, String)>,
) {
    for (name, specifier) in found {
        // For Python that is no operator, so `BUILD=7` in a script says nothing about the package `build`.
        let is_assignment = specifier.starts_with('=') && !specifier.starts_with("==");
        if manager != Manager::Pypi || !is_assignment {
            requested.specifiers.entry(name).or_default().insert(specifier);
        }
    }
}

/// Takes in one requirement, such as `conda-forge::numpy >=1.26`.
fn add_requirement(requested: &mut Requested, manager: Manager, requirement: &str) {
    let requirement =
        requirement.trim_matches([' ', '\t', '"', '\'']).rsplit("::").next().unwrap_or_default();
    let end = requirement.find(|letter: char| !letter.is_ascii_alphanumeric() && !"._+-".contains(letter));
    let (name, rest) = requirement.split_at(end.unwrap_or(requirement.len()));
    let is_path_or_key = rest.starts_with(['/', '$']) || rest.starts_with(':') && manager != Manager::Apt;
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) || is_path_or_key {
        return;
    }
    requested.names.insert(name.to_lowercase());
    // conda also reads `numpy 1.26.*`.
    let written = match rest.trim_start() {
        version if version.starts_with(|first: char| first.is_ascii_digit()) => format!("{name}={version}"),
        _ => requirement.into(),
    };
    add_specifiers(requested, manager, specifiers_in(&written));
}

/// Takes in a file with a requirement on each line, or conda's environment file.
pub fn add_list(requested: &mut Requested, manager: Manager, text: &str) {
    for line in plain(text).lines().map(str::trim) {
        add_requirement(requested, manager, line.strip_prefix("- ").unwrap_or(line));
    }
}

/// The words after the program's name, if this is the command line of one of the manager's clients.
pub fn installer_arguments(manager: Manager, words: &[String]) -> Option<&[String]> {
    let programs: &[&str] = match manager {
        Manager::Pypi => &PYPI_PROGRAMS,
        Manager::Conda => &CONDA_PROGRAMS,
        Manager::Apt => &APT_PROGRAMS,
        Manager::Download => &[],
    };
    let is_program = |word: &String| {
        let file = word.rsplit('/').next().unwrap_or_default().trim_end_matches(".py");
        programs.contains(&file.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.'))
    };
    words.iter().position(is_program).map(|program| &words[program + 1..])
}

/// Takes in an installer's arguments, and returns the files of requirements that they name.
pub fn add_arguments(requested: &mut Requested, manager: Manager, arguments: &[String]) -> Vec<String> {
    let is_verb = |word: &String| {
        matches!(word.as_str(), "install" | "create" | "update" | "upgrade" | "dist-upgrade" | "full-upgrade")
    };
    let verb = arguments.iter().position(is_verb);
    match (manager, verb.map(|verb| arguments[verb].as_str())) {
        (Manager::Apt, Some("update")) | (Manager::Apt | Manager::Conda, None) => return Vec::new(),
        (Manager::Apt, Some(upgrade)) if upgrade.ends_with("upgrade") => {
            requested.options.insert(format!("--{upgrade}"));
        }
        (_, Some("update" | "upgrade")) => requested.upgrades = true,
        _ => {}
    }
    let mut files = Vec::new();
    let mut words = arguments[verb.map_or(0, |verb| verb + 1)..].iter().map(String::as_str);
    while let Some(word) = words.next() {
        if !word.starts_with('-') {
            match Path::new(word).extension().and_then(|extension| extension.to_str()) {
                Some("txt" | "in" | "yml" | "yaml") => files.push(word.into()),
                Some("whl" | "gz" | "deb" | "conda" | "bz2") => {}
                _ => add_requirement(requested, manager, word),
            }
            continue;
        }
        let (option, attached) =
            word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let mut value = || attached.or_else(|| words.next()).unwrap_or_default().to_owned();
        // Short options may be joined, as in `-qUr FILE`.
        let letters = option.strip_prefix('-').filter(|rest| !rest.starts_with('-')).unwrap_or_default();
        requested.upgrades |= UPGRADE_OPTIONS.contains(&option) || letters.contains('U');
        match option {
            // For apt, `-f` mends dependencies.
            _ if manager != Manager::Apt && (FILE_OPTIONS.contains(&option) || letters.ends_with('r')) => {
                files.push(value());
            }
            _ if FLAGS.contains(&option) => _ = requested.options.insert(option.into()),
            _ if SETTINGS.contains(&option) => _ = requested.options.insert(format!("{option}={}", value())),
            _ if OTHER_OPTIONS.contains(&option) => _ = value(),
            _ => {}
        }
    }
    files
}

/// pip and uv take each option from a variable too.
pub fn add_variables(requested: &mut Requested, variables: &[(String, String)]) {
    for (name, value) in variables {
        let Some(option) = name.strip_prefix("PIP_").or(name.strip_prefix("UV_")) else { continue };
        let option = format!("--{}", option.to_lowercase().replace('_', "-"));
        if ["", "0", "false", "no", "off"].contains(&value.to_lowercase().as_str()) {
            continue;
        }
        requested.upgrades |= UPGRADE_OPTIONS.contains(&option.as_str());
        requested.options.extend(SETTINGS.contains(&option.as_str()).then(|| format!("{option}={value}")));
        requested.options.extend(FLAGS.contains(&option.as_str()).then_some(option));
    }
}

/// Takes in the apt commands of a script. apt may fail before it makes any request, so its command line cannot be
/// seen while it runs. `read` gives a file that the step has opened, by the word that names it.
pub fn add_apt_commands(
    requested: &mut Requested,
    script: &str,
    variables: &[(String, String)],
    read: &dyn Fn(&str) -> Option<String>,
) {
    if !script.contains("apt") {
        return;
    }
    let script = plain(script).replace("\\\n", " ");
    let mut values: HashMap<String, String> = variables.iter().cloned().collect();
    for found in ASSIGNMENT.captures_iter(script.as_str()).flatten() {
        let value = found[2].trim_matches(['"', '\'', '(', ')']).replace('\n', " ");
        values.entry(found[1].into()).or_default().extend([" ", &value]);
    }
    let expanded = VARIABLE.replace_all(&script, |found: &fancy_regex::Captures<str>| {
        let name = found.get(1).or(found.get(2)).map_or("", |name| name.as_str());
        values.get(name).map_or(found[0].to_owned(), |value| value.trim().to_owned())
    });
    let words_of = |text: &str| -> Vec<String> {
        text.split_whitespace().map(|word| word.trim_matches(['"', '\'', ')', '`']).into()).collect()
    };
    for pipeline in expanded.replace("||", ";").split(['\n', ';', '&']) {
        let lists: Vec<String> = words_of(pipeline).iter().filter_map(|word| read(word)).collect();
        for command in pipeline.split('|') {
            // What follows a redirection or a substitution is no package.
            let words = words_of(command.split(['<', '>', '`']).next().unwrap_or_default());
            let end = words.iter().position(|word| word.starts_with("$(")).unwrap_or(words.len());
            let Some(arguments) = installer_arguments(Manager::Apt, &words[..end]) else { continue };
            let listed = lists.iter().flat_map(|list| words_of(&plain(list)));
            let is_descriptor = |word: &String| word.bytes().all(|byte| byte.is_ascii_digit());
            let all = arguments.iter().cloned().chain(listed).filter(|word| !is_descriptor(word));
            add_arguments(requested, Manager::Apt, &all.collect::<Vec<_>>());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn shown(requested: &Requested) -> String {
        let specified = |name: &String| {
            format!(
                "{name}{}",
                requested.specifiers.get(name).into_iter().flatten().cloned().collect::<String>()
            )
        };
        let parts =
            requested.names.iter().map(specified).chain(requested.upgrades.then(|| "--upgrade".into()));
        parts.chain(requested.options.iter().cloned()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_command_line_gives_names_options_and_files() {
        for (manager, line, expected, expected_files) in [
            (
                Manager::Pypi,
                "/usr/bin/python3 /usr/bin/pip3.11 install -qUr r.txt 'Lib[a] >= 2'",
                "lib>=2 --upgrade",
                "r.txt",
            ),
            (
                Manager::Pypi,
                "python -m pip install --pre --constraint=c -i https://a.test ./own app",
                "app --pre",
                "c",
            ),
            (Manager::Pypi, "uv pip install --resolution lowest app", "app --resolution=lowest", ""),
            (Manager::Conda, "conda create -qy -n run-17 own::app=1.2 'lib 3.*'", "app=1.2 lib=3.*", ""),
            (Manager::Conda, "micromamba update --all -f env.yml", "--upgrade --all", "env.yml"),
            (Manager::Conda, "conda search app", "", ""),
        ] {
            let words = shlex::split(line).unwrap();
            let mut requested = Requested::default();
            let files = add_arguments(&mut requested, manager, installer_arguments(manager, &words).unwrap());
            assert_eq!(
                (shown(&requested).as_str(), files.concat().as_str()),
                (expected, expected_files),
                "{line}"
            );
        }
    }

    #[test]
    fn specifiers_are_found_in_any_manifest() {
        for (text, expected) in [
            ("\u{feff}App == 1.0  # via lib>=9\r\nlib\r\n", "app==1.0"),
            ("dependencies = [\"app[x]>=1, <2\", 'lib']", "app>=1,<2"),
            ("app==1; python_version < '3.9'", "app==1;python_version<3.9"),
            ("app = \"^1.2\"\nlib = { version = \"2.*\", optional = true }\nother = \"*\"", "app^1.2 lib2.*"),
            ("import app\napp = 3\n", ""),
        ] {
            let found: Vec<String> =
                specifiers_in(text).into_iter().map(|(name, version)| name + &version).collect();
            assert_eq!(found.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn apt_is_read_from_the_script_with_its_variables_and_lists() {
        let variables = [("VERSION".into(), "1:2".into())];
        let read = |word: &str| (word == "apt.txt").then(|| "one two # three\n".into());
        for (script, expected) in [
            (
                "sudo apt-get update && sudo apt-get install -y \\\n  app=$VERSION lib 2>/dev/null || true",
                "app=1:2 lib",
            ),
            ("ALL=\"app\n lib\"\napt -o A::B=c install ${ALL} | tee log", "app lib"),
            ("xargs -a apt.txt sudo apt-get install", "one two"),
            ("sudo apt-get install $(cat apt.txt)", "one two"),
            ("sudo apt-get dist-upgrade\n# apt-get install never\nmake install", "--dist-upgrade"),
        ] {
            let mut requested = Requested::default();
            add_apt_commands(&mut requested, script, &variables, &read);
            assert_eq!(shown(&requested), expected, "{script}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_list_reads_the_same_however_it_was_saved(
            lines in prop::collection::vec("(- )?[a-cé._:/-]{0,4}( ?[<>=]=? ?[0-9.*]{1,3})?", 0..5),
        ) {
            let read = |text: String| {
                let mut requested = Requested::default();
                add_list(&mut requested, Manager::Conda, &text);
                requested
            };
            prop_assert_eq!(read(format!("\u{feff}{}", lines.join("  # a==9\r\n"))), read(lines.join("\n")));
        }
    }
}
