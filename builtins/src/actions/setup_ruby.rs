//! `ruby/setup-ruby`.

use repro_core::{HOME, StepError, StepResult};
use repro_envs::CondaSpec;
use repro_model::Digest;
use repro_workflow::Arch;

use super::cache::{self, ToolCache};
use super::version;
use crate::{Action, ActionContext, Post};

/// The files that may name the version, in the order in which they are tried.
const VERSION_FILES: [&str; 3] = [".ruby-version", ".tool-versions", "mise.toml"];

/// The major and the minor version of Ruby.
type RubyVersion = (u32, u32);

pub struct SetupRuby;

impl Action for SetupRuby {
    fn inputs(&self) -> &'static [&'static str] {
        &[
            "ruby-version",
            "rubygems",
            "bundler",
            "bundler-cache",
            "cache-version",
            "working-directory",
            "self-hosted",
            "windows-toolchain",
            "token",
        ]
    }

    fn run(&self, step: &mut ActionContext) -> StepResult<Option<Post>> {
        let wanted = requested_version(step)?;
        let range = release_of_cruby(&wanted).ok_or_else(|| {
            step.unsupported(&format!("`{wanted}` is no release of CRuby, and only those are on offer"))
        })?;
        let folder = format!("/opt/hostedtoolcache/Ruby/{{version}}/{}", Arch::HOST.name().to_lowercase());
        let spec = CondaSpec {
            finish: Some(include_str!("files/finish-ruby.sh").into()),
            ..CondaSpec::requested(&folder, [version::spec("ruby", range)])
        };
        let (prefix, version) = version::install(step, "ruby", spec)?;
        let bin = format!("{}/bin", prefix.path);
        step.add_path(&bin)?;
        step.set_output("ruby-prefix", &prefix.path)?;
        let gemrc = format!("{HOME}/.gemrc");
        if step.read_if_there(&gemrc)?.is_none() {
            step.files().write(gemrc.as_ref(), b"gem: --no-document\n")?;
        }

        let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
        let ruby = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        update_rubygems(step, &bin, ruby)?;
        let lock_file = lock_file(step)?;
        let bundler = install_bundler(step, &bin, ruby, lock_file.as_deref())?;
        match lock_file {
            _ if !step.flag("bundler-cache", false)? => {}
            Some(lock_file) => install_bundle(step, &bin, &version, &bundler, &lock_file)?,
            None => step.print("There is no Gemfile, so no gems are installed")?,
        }
        Ok(None)
    }
}

/// Makes a path absolute that starts at `working-directory`.
fn within(step: &ActionContext, path: &str) -> String {
    version::absolute(&step.workspace().join(step.input("working-directory")), path)
}

fn requested_version(step: &ActionContext) -> StepResult<String> {
    match step.input_or("ruby-version", "default") {
        "default" => {
            for file in VERSION_FILES {
                if let Some(text) = step.read_if_there(&within(step, file))? {
                    return in_file(file, &text);
                }
            }
            let files = VERSION_FILES.join(", ");
            Err(StepError::failed(format!("set `ruby-version`, or add one of the files {files}")))
        }
        file if VERSION_FILES.contains(&file) => in_file(file, &step.read(&within(step, file))?),
        given => Ok(given.into()),
    }
}

/// Returns the version that one of [`VERSION_FILES`] asks for.
fn in_file(file: &str, text: &str) -> StepResult<String> {
    let found = match file {
        "mise.toml" => version::in_mise(&version::parse_toml(file, text)?, "ruby").map(String::from),
        ".tool-versions" => version::in_tool_versions(text, "ruby").into_iter().next().map(String::from),
        _ => version::lines(text).next().map(String::from),
    };
    found.ok_or_else(|| StepError::failed(format!("{file} names no version of Ruby")))
}

/// Returns the numbers of `3.3` or `ruby-3.3`, and none for `ruby`. Another engine or a preview gives `None`.
fn release_of_cruby(wanted: &str) -> Option<&str> {
    let numbers = if wanted == "ruby" { "" } else { wanted.strip_prefix("ruby-").unwrap_or(wanted) };
    numbers.chars().all(|letter| letter.is_ascii_digit() || letter == '.').then_some(numbers)
}

/// Runs a script in `working-directory`, with `bin` on its PATH. `add_path` would reach only later steps.
fn run(step: &mut ActionContext, bin: &str, script: &str, arguments: &[&str]) -> StepResult {
    let folder = within(step, "");
    step.run(&format!(r#"PATH=$1:$PATH; cd "$2"; shift 2; {script}"#), &[&[bin, &folder], arguments].concat())
}

fn update_rubygems(step: &mut ActionContext, bin: &str, ruby: RubyVersion) -> StepResult {
    match step.input_or("rubygems", "default") {
        "default" => Ok(()),
        "latest" => {
            // An old RubyGems would update itself to a release that its Ruby cannot run.
            let last_supported: &[&str] = match ruby {
                (4.., _) | (3, 2..) => &[],
                (3, 1) => &["3.6.9"],
                (3, 0) => &["3.5.23"],
                (2, 6..) => &["3.4.22"],
                _ => &["3.3.27"],
            };
            run(step, bin, r#"gem update --system "$@""#, last_supported)
        }
        given => {
            let script = r#"older=$(ruby -e 'print Gem.rubygems_version < Gem::Version.new(ARGV[0])' "$1")
                [ "$older" = false ] || gem update --system "$1""#;
            run(step, bin, script, &[given])
        }
    }
}

/// Returns the path of Bundler's lock file, which need not exist. Returns `None` if the project has no Gemfile.
fn lock_file(step: &ActionContext) -> StepResult<Option<String>> {
    let exists = |file: &str| step.files().metadata(within(step, file).as_ref()).is_ok();
    let usual = match step.job.variable("BUNDLE_GEMFILE") {
        Some(gemfile) if exists(&gemfile) => format!("{gemfile}.lock"),
        Some(gemfile) => {
            return Err(StepError::failed(format!("BUNDLE_GEMFILE names {gemfile}, which does not exist")));
        }
        None if exists("Gemfile") => "Gemfile.lock".into(),
        None if exists("gems.rb") => "gems.locked".into(),
        None => return Ok(None),
    };
    Ok(Some(within(step, &step.job.variable("BUNDLE_LOCKFILE").unwrap_or(usual))))
}

/// Installs the Bundler that the step asks for. Returns its version, or an empty string if Ruby's own is used.
fn install_bundler(
    step: &mut ActionContext,
    bin: &str,
    ruby: RubyVersion,
    lock_file: Option<&str>,
) -> StepResult<String> {
    let wanted = step.input_or("bundler", "Gemfile.lock");
    // An update of RubyGems brings a Bundler.
    let is_updated = step.input_or("rubygems", "default") != "default";
    if is_updated && ["default", "Gemfile.lock"].contains(&wanted) {
        return Ok(String::new());
    }
    let lock = lock_file.map(|file| step.read_if_there(file)).transpose()?.flatten().unwrap_or_default();
    let Some(bundler) = bundler_version(wanted, &lock, ruby)? else { return Ok(String::new()) };
    if bundler.split('.').count() >= 3 {
        // Ruby may have come with this very version, and then the registry is not needed.
        run(
            step,
            bin,
            r#"gem list -ie bundler -v "$1" >/dev/null || gem install bundler -v "$1""#,
            &[&bundler],
        )?;
    } else {
        run(step, bin, r#"gem install bundler -v "~> $1.0""#, &[&bundler])?;
    }
    Ok(bundler)
}

/// Returns the version of Bundler to install for the input `bundler`, or `None` if Ruby's own will do.
fn bundler_version(wanted: &str, lock: &str, ruby: RubyVersion) -> StepResult<Option<String>> {
    let is_release = |text: &&str| text.starts_with(char::is_numeric) && !text.ends_with(".dev");
    let locked = version::lines(lock).skip_while(|line| *line != "BUNDLED WITH").nth(1).filter(is_release);
    let chosen = match if wanted == "Gemfile.lock" { locked.unwrap_or("default") } else { wanted } {
        "none" => return Ok(None),
        // Before Ruby 3.0, its own Bundler is older than 2.2, and the real action replaces it.
        "default" if ruby >= (3, 0) => return Ok(None),
        "default" | "latest" => "4",
        given if is_release(&given) => given,
        other => return Err(StepError::failed(format!("`bundler: {other}` is no version of Bundler"))),
    };
    let major: u32 = chosen.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0);
    let supported = match if major >= 4 && ruby < (3, 2) { "2" } else { chosen } {
        "2" if ruby <= (2, 5) => "2.3",
        "2" if ruby <= (2, 7) => "2.4",
        other => other,
    };
    Ok(Some(supported.into()))
}

/// Runs `bundle install` into `vendor/bundle`. The cache is saved at once, so that it holds only what Bundler made.
fn install_bundle(
    step: &mut ActionContext,
    bin: &str,
    ruby: &str,
    bundler: &str,
    lock_file: &str,
) -> StepResult {
    let gems = within(step, "vendor/bundle");
    // Until there is a lock file, `bundle` would be the newest Bundler that is installed.
    let configure = r#"[ -z "$3" ] || export BUNDLER_VERSION=$3
        case $3 in 1 | 1.*) verb= ;; *) verb=set ;; esac
        bundle config $verb --local path "$1"
        if [ -e "$2" ]; then bundle config $verb --local deployment true; else bundle lock; fi"#;
    run(step, bin, configure, &[&gems, lock_file, bundler])?;

    let groups = ["BUNDLE_WITH", "BUNDLE_WITHOUT", "BUNDLE_ONLY"]
        .map(|name| step.job.variable(name).unwrap_or_default());
    let selection = Digest::of(format!("{gems}\n{lock_file}\n{}", groups.join("\n"))).hex();
    let prefix = cache::key_for(step, "setup-ruby").value("Ruby", ruby).text("-");
    let prefix = prefix.value("the Gemfile's path and groups", &selection[..16]).text("-");
    let prefix = prefix.value("cache-version", step.input_or("cache-version", "0")).text("-");
    let hash = Digest::of(step.read(lock_file)?).hex();
    let query = ToolCache { prefix, falls_back: true, hash, paths: gems }.into_query();
    let found = step.job.restore_cache(&query, false)?;
    run(step, bin, r#"bundle install --jobs "$(nproc)""#, &[])?;
    match found {
        Some(key) if key == query.key.whole() => return Ok(()),
        // The entry of another lock file may hold gems that this one has dropped.
        Some(_) => run(step, bin, "bundle clean", &[])?,
        None => {}
    }
    step.job.save_cache(&query)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_gives_its_version() {
        for (file, text, expected) in [
            (".ruby-version", "ruby-3.3.6\r\n", Some("3.3.6")),
            (".ruby-version", "ruby\n", Some("")),
            (".ruby-version", "jruby-9.4\n", None),
            (".ruby-version", "3.5.0-preview1\n", None),
            (".tool-versions", "nodejs 20\r\nruby 3.2.2 3.1.0\r\n", Some("3.2.2")),
            ("mise.toml", "[tools]\r\nruby = '3.4' # why\r\n", Some("3.4")),
        ] {
            assert_eq!(release_of_cruby(&in_file(file, text).unwrap()), expected, "{text}");
        }
        assert!(in_file(".tool-versions", "nodejs 20\n").is_err());
    }

    #[test]
    fn bundler_fits_the_lock_and_the_ruby() {
        let lock = "GEM\r\n\r\nBUNDLED WITH\r\n   2.5.3\r\n";
        for (wanted, lock, ruby, expected) in [
            ("Gemfile.lock", lock, (3, 3), Some("2.5.3")),
            ("Gemfile.lock", "BUNDLED WITH\n   2.6.0.dev\n", (3, 3), None),
            ("Gemfile.lock", "", (2, 7), Some("2.4")),
            ("default", lock, (3, 3), None),
            ("none", lock, (2, 7), None),
            ("latest", lock, (3, 2), Some("4")),
            ("4.0.1", "", (3, 1), Some("2")),
            ("2", "", (2, 5), Some("2.3")),
        ] {
            assert_eq!(
                bundler_version(wanted, lock, ruby).unwrap().as_deref(),
                expected,
                "{wanted} {ruby:?}"
            );
        }
        assert!(bundler_version("newest", "", (3, 3)).is_err());
    }
}
