//! Recognises a script that only installs packages. The files that it reads are observed while it runs, not guessed
//! here.
//!
//! In case of doubt, a script is not recognised.

mod shell;

use std::path::Path;

use repro_sandbox::Files;

/// Each row has a tool's names, its subcommands that install, and the harmless subcommands that may accompany them.
#[rustfmt::skip]
const TOOLS: [(&[&str], &[&str], &[&str]); 4] = [
    (&["apt", "apt-get"], &["install", "update", "upgrade", "dist-upgrade"], &["clean", "autoremove", "remove", "purge"]),
    (&["pip"], &["install"], &["uninstall", "list", "freeze", "show", "check"]),
    (&["uv"], &["pip install", "pip sync"], &["venv", "pip uninstall", "pip list", "pip freeze", "pip show", "pip check"]),
    (&["conda", "mamba", "micromamba"], &["install", "create", "update", "env create", "env update"], &["activate", "config", "info", "list", "clean", "remove"]),
];

/// Classifies the commands of a script that runs in `directory`.
struct Classifier<'j> {
    sandbox: &'j Files,
    directory: &'j Path,
}

/// Whether the script installs packages and does nothing else, when it runs in `directory` with these variables.
pub fn only_installs(
    script: &str,
    variables: &[(String, String)],
    directory: &Path,
    sandbox: &Files,
) -> bool {
    // Most scripts name no installer, and need not be parsed.
    if !TOOLS.iter().flat_map(|(names, ..)| *names).any(|name| script.contains(name)) {
        return false;
    }
    let Some(commands) = shell::commands(script, variables) else { return false };
    // bash runs the file that BASH_ENV names before any script, and that file could do anything.
    let given = variables.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let assigned = commands.iter().flatten().filter_map(|word| word.split_once('='));
    if given.chain(assigned).any(|(name, value)| name == "BASH_ENV" && !value.is_empty()) {
        return false;
    }
    let classifier = Classifier { sandbox, directory };
    let installs: Option<Vec<bool>> = commands
        .iter()
        .map(|words| classifier.installs(&Vec::from_iter(words.iter().map(String::as_str))))
        .collect();
    installs.is_some_and(|installs| installs.contains(&true))
}

/// Whether this argument installs the project itself. Nearly any edit would outdate that result, so it is not worth
/// storing.
fn installs_project(word: &str) -> bool {
    let is_editable = word.starts_with("--editable") || ["-e", "-qe", "-ve", "-Ue"].contains(&word);
    let is_built_here = word.trim_start_matches("./").starts_with("dist/");
    is_editable || is_built_here || [".", "./"].contains(&word.split('[').next().unwrap_or(word))
}

/// Returns a program's name without its `bin` folder and its version: `python` for both `python3.12` and
/// `/opt/env/bin/python`.
fn program(word: &str) -> Option<&str> {
    let (folder, name) = word.rsplit_once('/').unwrap_or(("bin", word));
    folder
        .ends_with("bin")
        .then(|| name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.'))
}

impl Classifier<'_> {
    fn has(&self, folder: &Path, name: &str) -> bool {
        self.sandbox.metadata(&folder.join(name)).is_ok()
    }

    /// Returns `true` for a command that installs, `false` for a harmless one, and `None` for any other.
    fn installs(&self, words: &[&str]) -> Option<bool> {
        let is_prefix = |word: &&&str| {
            ["sudo", "env", "time", "-E", "-H"].contains(word) || word.contains('=') && !word.starts_with('-')
        };
        let directory = self.directory;
        let words = &words[words.iter().take_while(is_prefix).count()..];
        let (tool, rest) = match words {
            [] | ["true"] => return Some(false),
            ["set", options @ ..] => {
                return options.iter().all(|it| it.starts_with('-') || *it == "pipefail").then_some(false);
            }
            // Text with `::` or `##[` may be a workflow command, which has effects of its own.
            ["echo", text @ ..] => {
                return (!text.concat().contains("::") && !text.concat().contains("##[")).then_some(false);
            }
            // Without a `pyvenv.cfg`, an existing `bin/activate` is the project's own script and could do anything.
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
        let is_operand = |(index, word): &(usize, &&str)| {
            !word.starts_with('-') && index.checked_sub(1).is_none_or(|before| rest[before] != "-o")
        };
        let line: String =
            rest.iter().enumerate().filter(is_operand).take(2).map(|(_, word)| format!("{word} ")).collect();
        let is_one_of =
            |commands: &[&str]| commands.iter().any(|command| line.starts_with(&format!("{command} ")));
        // apt's `Post-Invoke` and the like run any command.
        if rest.iter().any(|word| installs_project(word) || word.contains("Invoke")) {
            return None;
        }
        (is_one_of(installing) || is_one_of(others)).then(|| is_one_of(installing))
    }

    /// Whether the program is the project's own script, such as a `bin/pip` that is not in a virtual environment.
    fn is_script_of_project(&self, program: &str) -> bool {
        let path = self.directory.join(program);
        let is_near =
            program.contains('/') && path.starts_with(repro_core::HOME) && self.has(self.directory, program);
        is_near && !path.ancestors().nth(2).is_some_and(|prefix| self.has(prefix, "pyvenv.cfg"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(script: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let sandbox = Files::under(folder.path()).unwrap();
        sandbox.write("/home/runner/app/bin/pip".as_ref(), b"").unwrap();
        only_installs(script, &[("MORE".into(), "make -y".into())], "/home/runner/app".as_ref(), &sandbox)
    }

    #[test]
    fn installs_are_recognised() {
        for script in [
            "apt update&&apt install ninja-build",
            "# tools\nset -eux\nsudo -E DEBIAN_FRONTEND=x apt-get -o Acquire::Retries=3 -qq install \\\n  g++-12 $MORE > /dev/null",
            "python3.12 -m pip install -U 'numpy>=2' pytest[all] six==1.*; pip list; echo done",
            "python -m venv .venv\nsource .venv/bin/activate\n.venv/bin/pip install --requirement=top.txt",
            "export PIP_CONSTRAINT=top.txt\npip install -f https://wheels.test/a.html torch",
            "pip install --find-links wheels a vendor/*.whl",
            "apt-get install ./a.deb",
            "micromamba create -n a -yf environment.yml",
            "uv venv && uv pip sync top.txt",
            "conda env update; conda install -c conda-forge numpy",
        ] {
            assert!(check(script), "{script}");
        }
    }

    #[test]
    fn whatever_is_in_doubt_is_not() {
        for script in [
            "pip list",
            "pip install .",
            "pip install -e lib",
            "pip install dist/*.whl",
            "pip install -qe lib",
            "pip install '.[test]'",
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
            "apt-get source a",
            "apt-get -o DPkg::Post-Invoke::=make install a",
            "conda build recipe",
            "conda run pip install a",
            "BASH_ENV=x pip install a",
            "pip install 'a",
            "set +e; pip install a",
        ] {
            assert!(!check(script), "{script}");
        }
    }
}
