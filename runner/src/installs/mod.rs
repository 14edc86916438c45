//! Recognises a script that only installs packages from indexes, and finds the files that it reads.
//!
//! Whatever is in doubt is not recognised.

mod shell;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use repro_model::Digest;
use repro_sandbox::Files;

use crate::actions::plain_path;

const MAX_FILES: usize = 200;
const MAX_FILE_BYTES: u64 = 8 << 20;

/// For each tool, its commands that install, and those that may stand beside them.
#[rustfmt::skip]
const TOOLS: [(&[&str], &[&str], &[&str]); 4] = [
    (&["apt", "apt-get"], &["install", "update", "upgrade", "dist-upgrade"], &["clean", "autoremove", "remove", "purge"]),
    (&["pip"], &["install"], &["uninstall", "list", "freeze", "show", "check"]),
    (&["uv"], &["pip install", "pip sync"], &["venv", "pip uninstall", "pip list", "pip freeze", "pip show", "pip check"]),
    (&["conda", "mamba", "micromamba"], &["install", "create", "update", "env create", "env update"], &["activate", "config", "info", "list", "clean", "remove"]),
];

/// What follows these is where packages go, and is not read.
const PLACES: [&str; 7] = ["venv", "-p", "--prefix", "--target", "--python", "--name", "-n"];
/// What follows these is a list of requirements.
const LISTS: [&str; 6] =
    ["--file", "--requirement", "--requirements", "--constraint", "--constraints", "sync"];
/// What follows these may be read in other ways.
const READERS: [&str; 12] = [
    "--find-links",
    "--index-url",
    "--extra-index-url",
    "--index",
    "-i",
    "--channel",
    "--clone",
    "--cert",
    "--config-file",
    "--project",
    "--directory",
    "--overrides",
];
const ARCHIVES: [&str; 8] = [".whl", ".deb", ".gz", ".zip", ".bz2", ".conda", ".tar", ".tgz"];
/// uv looks for these in its folder and above.
const OF_UV: [&str; 3] = ["uv.toml", "pyproject.toml", ".python-version"];

#[derive(Debug, Default)]
pub struct Install {
    /// The words of its commands.
    pub words: Vec<String>,
    pub files: BTreeMap<PathBuf, Digest>,
}

struct Judge<'j> {
    sandbox: &'j Files,
    directory: &'j Path,
    found: Install,
}

/// The script runs in `directory`, with these variables.
pub fn recognise(
    script: &str,
    variables: &[(String, String)],
    directory: &Path,
    sandbox: &Files,
) -> Option<Install> {
    // Most scripts are spared the parser.
    TOOLS.iter().flat_map(|(names, ..)| *names).find(|name| script.contains(*name))?;
    let (commands, mut judge) =
        (shell::commands(script, variables)?, Judge { sandbox, directory, found: Install::default() });
    judge.found.words = commands.concat();
    for (name, value) in
        variables.iter().map(|(name, value)| (&**name, &**value)).chain(assignments(&commands.concat()))
    {
        match name {
            "PIP_REQUIREMENT"
            | "PIP_CONSTRAINT"
            | "UV_CONSTRAINT"
            | "UV_OVERRIDE"
            | "UV_BUILD_CONSTRAINT" => {
                value.split_whitespace().try_for_each(|list| judge.check(&["-r", list], directory))?;
            }
            "BASH_ENV" | "PIP_EDITABLE" if !value.is_empty() => return None,
            "UV_LINK_MODE" if value == "symlink" => return None,
            _ => {}
        }
    }
    let installs: Vec<bool> = commands
        .iter()
        .map(|words| judge.command(&Vec::from_iter(words.iter().map(String::as_str))))
        .collect::<Option<_>>()?;
    installs.contains(&true).then_some(judge.found)
}

fn assignments(words: &[String]) -> impl Iterator<Item = (&str, &str)> {
    words.iter().filter_map(|word| word.split_once('='))
}

/// `python3.12` and `/opt/env/bin/python` are both `python`.
fn program(word: &str) -> Option<&str> {
    let (folder, name) = word.rsplit_once('/').unwrap_or(("bin", word));
    folder
        .ends_with("bin")
        .then(|| name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.'))
}

impl Judge<'_> {
    fn has(&self, folder: &Path, name: &str) -> bool {
        self.sandbox.metadata(&folder.join(name)).is_ok()
    }

    /// Notes a file that is read, and returns it unless that was known.
    fn note(&mut self, path: &Path) -> Option<Option<Vec<u8>>> {
        let content =
            self.sandbox.read(path, MAX_FILE_BYTES).ok().filter(|_| self.found.files.len() < MAX_FILES)?;
        Some(self.found.files.insert(plain_path(path)?, Digest::of(&content)).is_none().then_some(content))
    }

    /// Whether it installs.
    fn command(&mut self, words: &[&str]) -> Option<bool> {
        let is_prefix = |word: &&&str| {
            ["sudo", "env", "time", "-E", "-H"].contains(word) || word.contains('=') && !word.starts_with('-')
        };
        let (directory, words) = (self.directory, &words[words.iter().take_while(is_prefix).count()..]);
        let (tool, rest) = match words {
            [] | ["true"] => return Some(false),
            ["set", options @ ..] => {
                return options.iter().all(|it| it.starts_with('-') || *it == "pipefail").then_some(false);
            }
            ["echo", text @ ..] => {
                return (!text.concat().contains("::") && !text.concat().contains("##[")).then_some(false);
            }
            // A project's own script of that name is none of a virtual environment's.
            ["source" | ".", script] if script.ends_with("/bin/activate") => {
                let is_own = self.has(directory, script)
                    && !self.has(directory, &script.replace("bin/activate", "pyvenv.cfg"));
                return (!is_own).then_some(false);
            }
            [first, rest @ ..] => (program(first).filter(|_| !self.is_script_of_project(first))?, rest),
        };
        let (tool, rest) = match (tool, rest) {
            (_, ["--version" | "-V"])
                if tool == "python" || TOOLS.iter().any(|(names, ..)| names.contains(&tool)) =>
            {
                return Some(false);
            }
            ("python", ["-m", module, ..])
                if [".py", "/__main__.py"]
                    .iter()
                    .any(|end| self.has(directory, &format!("{module}{end}"))) =>
            {
                return None;
            }
            ("python", ["-m", "venv", ..]) => return Some(false),
            ("python", ["-m", module, rest @ ..]) => (*module, rest),
            other => other,
        };
        let (_, installing, others) = TOOLS.iter().find(|(names, ..)| names.contains(&tool))?;
        let is_own = |(index, word): &(usize, &&str)| {
            !word.starts_with('-') && index.checked_sub(1).is_none_or(|before| rest[before] != "-o")
        };
        let line: String =
            rest.iter().enumerate().filter(is_own).take(2).map(|(_, word)| format!("{word} ")).collect();
        let is_one_of =
            |commands: &[&str]| commands.iter().any(|command| line.starts_with(&format!("{command} ")));
        if tool == "uv" || rest.iter().any(|word| word.starts_with("--group")) {
            for path in directory.ancestors().flat_map(|folder| OF_UV.map(|name| folder.join(name))) {
                self.sandbox.metadata(&path).map_or(Some(()), |_| self.settings_of_uv(&path))?;
            }
        }
        if line.starts_with("env ")
            && !rest.iter().any(|word| word.starts_with("-f") || word.starts_with("--file"))
        {
            self.check(&["-f", "environment.yml"], directory)?;
        }
        self.check(rest, directory)?;
        (is_one_of(installing) || is_one_of(others)).then(|| is_one_of(installing))
    }

    /// They may lead a name to a folder or a repository instead of an index.
    fn settings_of_uv(&mut self, path: &Path) -> Option<()> {
        let text = String::from_utf8(self.note(path)?.unwrap_or_default()).ok()?;
        let start = if path.ends_with("uv.toml") {
            Some(0)
        } else {
            ["[tool.uv", "[dependency-groups"].iter().filter_map(|table| text.find(table)).min()
        };
        let own = start.map_or("", |start| &text[start..]);
        (!["sources", "workspace", "find-links", "symlink", "file:", "git+"]
            .iter()
            .any(|local| own.contains(local)))
        .then_some(())
    }

    /// Such as `bin/pip`, unless that is a virtual environment's.
    fn is_script_of_project(&self, program: &str) -> bool {
        let path = self.directory.join(program);
        let is_near = program.contains('/')
            && path.starts_with(crate::github::HOME)
            && self.has(self.directory, program);
        is_near && !path.ancestors().nth(2).is_some_and(|prefix| self.has(prefix, "pyvenv.cfg"))
    }

    /// Follows the lists that these words name, and refuses whatever else may be on this machine.
    fn check(&mut self, words: &[&str], folder: &Path) -> Option<()> {
        let parts =
            words.iter().flat_map(|word| match word.split_once('=').filter(|_| word.starts_with("--")) {
                Some((option, value)) => [option, value],
                None if word.starts_with("-r") || word.starts_with("-c") => [&word[..2], &word[2..]],
                None => [word, ""],
            });
        let is_short = |word: &str| word.starts_with('-') && !word.starts_with("--");
        let (mut before, mut is_syncing) = ("", false);
        for word in parts.filter(|word| !word.is_empty()) {
            let option = std::mem::replace(&mut before, word);
            let is_list = !word.starts_with('-')
                && (is_syncing
                    || LISTS.contains(&option)
                    || is_short(option) && option.ends_with(['r', 'c', 'f'])
                    || option.starts_with('-') && word.ends_with(".txt"));
            is_syncing |= word == "sync";
            let is_address = word.starts_with("https://") || word.starts_with("http://");
            let is_editable = word.starts_with("--editable") || is_short(word) && word.contains('e');
            let is_pattern = word.contains(['*', '?']) && !word.contains(['=', '>', '<']);
            let is_path =
                word.contains('/') || word.starts_with('.') || ARCHIVES.iter().any(|end| word.ends_with(end));
            match word {
                _ if word.contains("${") || word.contains("Invoke") || word == "symlink" || is_editable => {
                    return None;
                }
                _ if is_address || PLACES.contains(&option) => {}
                _ if is_list && self.has(folder, word) => self.follow(&folder.join(word))?,
                _ if is_path || is_pattern || READERS.contains(&option) && self.has(folder, word) => {
                    return None;
                }
                _ => {}
            }
        }
        Some(())
    }

    /// A requirements file, or a conda environment's.
    fn follow(&mut self, path: &Path) -> Option<()> {
        path.extension()
            .is_none_or(|kind| !["toml", "py", "cfg"].iter().any(|project| kind == *project))
            .then_some(())?;
        let Some(content) = self.note(path)? else { return Some(()) };
        let text = String::from_utf8(content)
            .ok()
            .filter(|text| !text.contains('\0'))?
            .replace("\r\n", "\n")
            .replace("\\\n", "");
        for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with("prefix:")) {
            let words =
                line.split([' ', '\t', '"', '\'', ',', '[', ']']).take_while(|word| !word.starts_with('#'));
            self.check(&Vec::from_iter(words), path.parent()?)?;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files that the script reads, in a project with some.
    fn check(script: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let sandbox = Files::under(folder.path()).unwrap();
        for (path, text) in [
            ("top.txt", "\u{feff}six # see ./x\r\n-r more/nested.txt\r\n"),
            (
                "more/nested.txt",
                "numpy==1.* ; python_version < \"3.9\" \\\n  --hash=sha256:00\n-c../top.txt\n",
            ),
            ("local.txt", "-e .\n"),
            ("variable.txt", "-i https://${TOKEN}@index.test\n"),
            ("environment.yml", "name: a\ndependencies:\n  - python>=3\n  - pip:\n    - -r top.txt\n"),
            ("pyproject.toml", "[project]\n"),
            ("wheels/a.whl", ""),
            ("bin/pip", ""),
        ] {
            sandbox.write(&Path::new("/home/runner/app").join(path), text.as_bytes()).unwrap();
        }
        let found =
            recognise(script, &[("MORE".into(), "make -y".into())], "/home/runner/app".as_ref(), &sandbox)?;
        Some(
            found
                .files
                .keys()
                .map(|path| path.file_name().unwrap().to_str().unwrap())
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    #[test]
    fn installs_are_recognised_with_their_files() {
        for (script, files) in [
            ("apt update&&apt install ninja-build", ""),
            (
                "# tools\nset -eux\nsudo -E DEBIAN_FRONTEND=x apt-get -o Acquire::Retries=3 -qq install \\\n  g++-12 $MORE > /dev/null",
                "",
            ),
            ("python3.12 -m pip install -U 'numpy>=2' pytest[all] six==1.*; pip list; echo done", ""),
            (
                "python -m venv .venv\nsource .venv/bin/activate\n.venv/bin/pip install --requirement=top.txt",
                "nested.txt top.txt",
            ),
            (
                "export PIP_CONSTRAINT=top.txt\npip install -f https://wheels.test/a.html torch",
                "nested.txt top.txt",
            ),
            ("micromamba create -n a -yf environment.yml", "environment.yml nested.txt top.txt"),
            ("uv venv && uv pip sync top.txt", "nested.txt pyproject.toml top.txt"),
            ("conda env update; conda install -c conda-forge numpy", "environment.yml nested.txt top.txt"),
        ] {
            assert_eq!(check(script).as_deref(), Some(files), "{script}");
        }
    }

    #[test]
    fn whatever_is_in_doubt_is_not() {
        for script in [
            "pip list",
            "pip install .",
            "pip install -e lib",
            "pip install -qe lib",
            "pip install '.[test]'",
            "pip install dist/*.whl",
            "pip install a.whl",
            "pip install -r local.txt",
            "pip install -r variable.txt",
            "pip install -f wheels a",
            "pip install --find-links wheels a",
            "pip install git+https://git.test/a",
            "pip install a>=1",
            "pip install a; pytest",
            "pip install $(cat list)",
            "pip install `cat list`",
            "pip install $RANDOM",
            "pip install a || true",
            "pip install a | tee log",
            "pip install a &",
            "if true; then pip install a; fi",
            "cd more && pip install a",
            "bin/pip install a",
            "./pip install a",
            "pip install a; echo ::add-mask::a",
            "pip install a; echo A=1 >> $GITHUB_ENV",
            "uv sync",
            "uv pip install -r pyproject.toml",
            "apt-get install ./a.deb",
            "apt-get source a",
            "apt-get -o DPkg::Post-Invoke::=make install a",
            "conda build recipe",
            "conda run pip install a",
            "BASH_ENV=x pip install a",
            "pip install 'a",
            "set +e; pip install a",
        ] {
            assert_eq!(check(script), None, "{script}");
        }
    }
}
