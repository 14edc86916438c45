//! The options of `docker build`.

use std::path::Path;

use clap::Parser;
use repro_containers::{Build, ContextSource, Output, pairs, parse_name};
use repro_core::{Result, StepError, StepResult, decode};
use repro_envs::dockerfile::{MAX_BYTES, check_platform};

/// Build an image from a Dockerfile
#[derive(Parser)]
#[command(bin_name = "docker build", no_binary_name = true, args_override_self = true)]
pub struct BuildOptions {
    pub context: String,
    #[arg(short, long)]
    pub file: Option<String>,
    #[arg(short, long)]
    pub tag: Vec<String>,
    #[arg(long)]
    pub build_arg: Vec<String>,
    #[arg(long)]
    pub label: Vec<String>,
    #[arg(long)]
    pub secret: Vec<String>,
    #[arg(long)]
    pub target: Option<String>,
    #[arg(short, long)]
    pub output: Vec<String>,
    #[arg(long, value_delimiter = ',')]
    pub platform: Vec<String>,
    #[arg(long)]
    pub iidfile: Option<String>,
    #[arg(long)]
    pub push: bool,
    #[arg(long)]
    pub no_cache: bool,
    /// Print the image's id
    #[arg(short, long)]
    pub quiet: bool,
    /// Has no effect, like --pull, --rm, --force-rm and --compress
    #[arg(long = "load", aliases = ["pull", "rm", "force-rm", "compress"], num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    _flags: Vec<String>,
    /// Has no effect, like --cache-from, --cache-to, --builder, --network, --provenance and --sbom
    #[arg(long = "progress", aliases = ["cache-from", "cache-to", "builder", "network", "provenance", "sbom"])]
    _settings: Vec<String>,
}

/// Reads `NAME=VALUE`, or takes the value of a `NAME` from this process's variables.
fn assignment(text: &str) -> Option<(String, String)> {
    let given = text.split_once('=').map(|(name, value)| (name.into(), value.into()));
    given.or_else(|| Some((text.into(), std::env::var(text).ok()?)))
}

impl BuildOptions {
    /// Describes the build that the options ask for. A relative path starts at `directory`.
    pub fn to_build(&self, directory: &Path) -> StepResult<Build> {
        for platform in &self.platform {
            check_platform(platform).map_err(StepError::Failed)?;
        }
        let is_piped = self.context == "-" || self.file.as_deref() == Some("-");
        let read_stdin = || decode(std::io::stdin(), "standard input".as_ref(), MAX_BYTES);
        let mut build = Build {
            context: if self.context == "-" {
                ContextSource::Empty
            } else {
                ContextSource::parse(&self.context, directory)
            },
            text: is_piped.then(read_stdin).transpose()?,
            tags: self.tag.iter().map(|name| parse_name(name)).collect::<Result<_>>()?,
            outputs: Vec::from_iter(self.push.then_some(Output::Push)),
            ignores_cache: self.no_cache,
            ..Build::default()
        };
        let start = if matches!(build.context, ContextSource::Folder(_)) { directory } else { Path::new("") };
        build.file = self.file.as_ref().filter(|_| !is_piped).map(|file| start.join(file));
        build.options.arguments = self.build_arg.iter().filter_map(|text| assignment(text)).collect();
        let label = |text: &String| assignment(text).unwrap_or((text.clone(), String::new()));
        build.options.labels = self.label.iter().map(label).collect();
        build.options.target.clone_from(&self.target);
        for output in &self.output {
            build.add_output(output, directory)?;
        }
        for text in &self.secret {
            let fields = pairs(text);
            let id =
                fields.get("id").ok_or(StepError::failed(format!("the secret `{text}` needs an `id`")))?;
            let source = fields.get("src").or(fields.get("source"));
            let is_variable = fields.get("type").is_some_and(|kind| kind == "env") || source.is_none();
            let variable = fields.get("env").or(is_variable.then(|| source.unwrap_or(id)));
            let content = match variable.and_then(|name| assignment(name)) {
                Some((_, value)) => value.into(),
                None => fs_err::read(directory.join(source.unwrap_or(id)))?,
            };
            build.options.secrets.insert(id.clone(), content);
        }
        Ok(build)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_may_follow_the_context_and_some_have_no_effect() {
        let options =
            BuildOptions::parse_from("--pull --rm=true --load sub -t a -f x/D --progress plain".split(' '));
        let build = options.to_build("/w".as_ref()).unwrap();
        assert!(matches!(build.context, ContextSource::Folder(folder) if folder == Path::new("/w/sub")));
        assert_eq!((build.tags[0].to_string(), build.file), ("a:latest".into(), Some("/w/x/D".into())));
    }
}
