//! Completions. clap's script knows the commands and options, and asks `repro __complete` first for cells, steps and runs.

mod line;
mod request;
mod values;

use clap::CommandFactory;
use clap_complete::Shell;

use self::line::Line;
use self::request::Request;
use crate::args::Arguments;
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::ui::Out;

/// The first line of the function that clap writes for bash and for zsh.
const FUNCTION: &str = "_repro() {\n";
const FOR_BASH: &str = r#"    local values
    if values=$(repro __complete -- bash "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null); then
        mapfile -t COMPREPLY <<<"$values"
        return
    fi
"#;
const FOR_ZSH: &str = r#"    local -a values
    values=(${(f)"$(repro __complete -- zsh "${(j: :)words[1,CURRENT-1]} ${compstate[quote]}$PREFIX" 2>/dev/null)"})
    if (( $#values )); then
        compset -P 1 '--*='
        _describe -V value values
        return
    fi
"#;
const FOR_FISH: &str = r#"
function __fish_repro_values
    repro __complete -- fish (commandline --current-process --cut-at-cursor | string collect) 2>/dev/null
end
function __fish_repro_has_values
    __fish_repro_values >/dev/null
end
complete -c repro -n __fish_repro_has_values -k -f -a '(__fish_repro_values)'
complete -c repro -n __fish_repro_has_values -k -x -l cell -l step -l skip -l before -l from -a '(__fish_repro_values)'
"#;

pub fn script(shell: Shell) -> String {
    // clap would offer the commands that only programs call, and takes `__` in a name for a level.
    let all = Arguments::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let version = env!("CARGO_PKG_VERSION");
    let mut command =
        clap::Command::new("repro").version(version).args(all.get_arguments()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "repro", &mut script);
    let script = String::from_utf8_lossy(&script);
    match shell {
        Shell::Bash => script.replacen(FUNCTION, &format!("{FUNCTION}{FOR_BASH}"), 1),
        Shell::Zsh => script.replacen(FUNCTION, &format!("{FUNCTION}{FOR_ZSH}"), 1),
        Shell::Fish => format!("{script}{FOR_FISH}"),
        _ => script.into(),
    }
}

/// Prints the values that the last word of `line` may become, as the shell's script takes them. It fails if there are
/// none, and the script then goes on to options and files.
pub fn answer(shell: Shell, line: &str, replaced: Option<&str>) -> Exit {
    let line = Line::split(line);
    let Some(request) = Request::of(&line.words, &line.last) else { return Ok(FAILED) };
    let mut code = FAILED;
    for (value, about) in values::find(&request)? {
        // A name with a line break or an escape sequence cannot be typed, and must not reach the terminal.
        let Some(rest) = value.strip_prefix(&request.typed).filter(|_| !value.contains(char::is_control))
        else {
            continue;
        };
        let about = about.replace(char::is_control, " ");
        let answer = match shell {
            // bash inserts its answers as they are, while the other shells quote them.
            Shell::Bash => format!("{}{}\n", replaced.unwrap_or_default(), line.quote_for_bash(rest)),
            Shell::Zsh => format!("{}:{about}\n", value.replace('\\', r"\\").replace(':', r"\:")),
            _ => format!("{value}\t{about}\n"),
        };
        Out::Stdout.raw(answer.as_bytes());
        code = SUCCESS;
    }
    Ok(code)
}
