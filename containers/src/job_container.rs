//! A job's `container`.

use std::path::PathBuf;

use repro_core::plain_path;
use repro_envs::dockerfile::check_platform;
use repro_envs::image::ImageName;
use repro_workflow::Value;

use crate::{Login, parse_name};

/// The options that are ignored. They name the container, size it, or grant it more rights, so ignoring them cannot
/// make a failing step pass, unless it failed by exceeding a limit. Any other option that is not honoured makes the job
/// unsupported.
#[rustfmt::skip]
pub(crate) const HARMLESS: &[&str] = &[
    "--cap-add", "--cpu-shares", "--cpus", "--cpuset-cpus", "--cpuset-mems", "--device", "--entrypoint", "--group-add",
    "--health-cmd", "--health-interval", "--health-retries", "--health-start-period", "--health-timeout", "--hostname",
    "--init", "--interactive", "--ipc", "--label", "--memory", "--memory-swap", "--name", "--pid", "--privileged",
    "--publish", "--pull", "--rm", "--runtime", "--security-opt", "--tty", "--ulimit", "--userns", "--workdir",
    "-h", "-i", "-it", "-l", "-m", "-p", "-t", "-w",
];
const HONOURED: [&str; 8] = ["--env", "--gpus", "--shm-size", "--user", "--volume", "-e", "-u", "-v"];

#[derive(Clone)]
pub struct JobContainer {
    pub image: ImageName,
    pub login: Option<Login>,
    pub env: Vec<(String, String)>,
    pub volumes: Vec<Volume>,
    pub wants_gpus: bool,
    pub shared_memory: Option<u64>,
    pub user: Option<String>,
    /// The options that have no effect.
    pub ignored: Vec<String>,
    /// The options that repro cannot honour, and that therefore keep the job from running.
    pub unsupported: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Volume {
    /// An absolute path, or the name of a volume. `None` is an anonymous volume.
    pub source: Option<String>,
    pub target: PathBuf,
    pub is_writable: bool,
}

impl Volume {
    /// Reads `[SOURCE:]TARGET[:OPTIONS]`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (source, target, options) = match text.splitn(3, ':').collect::<Vec<_>>()[..] {
            [source, target, options] => (Some(source), target, options),
            [source, target] => (Some(source), target, ""),
            _ => (None, text, ""),
        };
        let target = plain_path(target.as_ref()).filter(|path| path.is_absolute() && path.parent().is_some());
        let target =
            target.ok_or(format!("the volume `{text}` needs an absolute path other than / as its target"))?;
        Ok(Self {
            source: source.map(Into::into),
            target,
            is_writable: !options.split(',').any(|it| it == "ro"),
        })
    }
}

/// Parses a size such as `512m` or `1.5GB`. As with Docker, the units are powers of 1024.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.to_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|unit| lower[number.len()..].trim_end_matches(['b', 'i']) == *unit);
    let bytes =
        number.parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    bytes
        .filter(|bytes| *bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or(format!("`{text}` is no size such as 512m"))
}

impl JobContainer {
    /// Returns the image that a `container` value names. An empty name gives `None`, which matrices use to mix cells
    /// with and without containers.
    pub fn image_of(value: &Value) -> Option<String> {
        Some(if value.is_scalar() { value } else { value.get("image") }.text().into_owned())
            .filter(|image| !image.is_empty())
    }

    /// Reads a job's evaluated `container`. A replay of format 1 ignores all options but `--gpus`, `--shm-size` and
    /// `--user`.
    pub fn read(value: &Value, is_format_1: bool) -> Result<Option<Self>, String> {
        let Some(image) = Self::image_of(value) else { return Ok(None) };
        let volumes =
            value.get("volumes").leaves().into_iter().map(Value::text).filter(|text| !text.is_empty());
        let mut container = Self {
            image: parse_name(&image).map_err(|fault| fault.to_string())?,
            login: login_of(value),
            env: env_of(value),
            volumes: volumes.map(|text| Volume::parse(&text)).collect::<Result<_, _>>()?,
            wants_gpus: false,
            shared_memory: None,
            user: None,
            ignored: Vec::new(),
            unsupported: Vec::new(),
        };
        if value.get("ports").leaves().iter().any(|port| !port.text().is_empty()) {
            container.ignored.push("ports".into());
        }
        container.take_options(&value.get("options").text(), is_format_1)?;
        Ok(Some(container))
    }

    pub fn has_unsupported(options: &str) -> bool {
        shell_words(options).is_ok_and(|words| {
            split_options(words).iter().any(|(name, value)| is_unsupported(name, value.as_deref()))
        })
    }

    fn take_options(&mut self, options: &str, is_format_1: bool) -> Result<(), String> {
        let mut env = Vec::new();
        for (name, value) in split_options(shell_words(options)?) {
            let is_unsupported = is_unsupported(&name, value.as_deref());
            let value = value.ok_or(format!("the option `{name}` needs a value"));
            match name.as_str() {
                "--gpus" => {
                    value?;
                    self.wants_gpus = true;
                }
                "--shm-size" => self.shared_memory = Some(parse_size(&value?)?),
                "--user" | "-u" => self.user = Some(value?),
                _ if is_format_1 => self.ignored.push(name),
                // A name alone would take the value from the host, which a step never sees.
                "--env" | "-e" => {
                    env.extend(value?.split_once('=').map(|(name, value)| (name.into(), value.into())))
                }
                "--volume" | "-v" => self.volumes.push(Volume::parse(&value?)?),
                _ if is_unsupported => self.unsupported.push(name),
                _ => self.ignored.push(name),
            }
        }
        // The runner gives Docker the container's `env` after its options, so that wins.
        self.env.splice(..0, env);
        Ok(())
    }
}

pub(crate) fn login_of(container: &Value) -> Option<Login> {
    let [user, password] =
        ["username", "password"].map(|key| container.get("credentials").get(key).text().into_owned());
    (!password.is_empty()).then_some((user, password))
}

pub(crate) fn env_of(container: &Value) -> Vec<(String, String)> {
    match container.get("env") {
        Value::Object(env) => env.iter().map(|(name, value)| (name.into(), value.text().into())).collect(),
        _ => Vec::new(),
    }
}

fn shell_words(options: &str) -> Result<Vec<String>, String> {
    shlex::split(options).ok_or("a quote in `options` is not closed".into())
}

/// Pairs each option's name with its value, if it has one.
pub(crate) fn split_options(words: Vec<String>) -> Vec<(String, Option<String>)> {
    let mut words = words.into_iter().peekable();
    let mut all = Vec::new();
    while let Some(word) = words.next() {
        all.push(match word.split_once('=') {
            Some((name, value)) => (name.into(), Some(value.into())),
            None => (word, words.next_if(|next| !next.starts_with('-'))),
        });
    }
    all
}

fn is_unsupported(name: &str, value: Option<&str>) -> bool {
    match name {
        "--network" | "--net" => value == Some("none"),
        "--platform" => value.is_none_or(|platform| check_platform(platform).is_err()),
        _ => !HARMLESS.contains(&name) && !HONOURED.contains(&name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_options(options: &str) -> Result<JobContainer, String> {
        JobContainer::read(&json!({"image": "ci", "options": options}).into(), false).map(Option::unwrap)
    }

    #[test]
    fn options_are_read_in_both_spellings_and_others_are_listed() {
        let found =
            with_options("--privileged --gpus '\"device=0\"' --cpus 2 --shm-size=1.5GB -u 7:8 --ipc=host")
                .unwrap();
        assert_eq!(
            (found.wants_gpus, found.shared_memory, found.user.as_deref()),
            (true, Some(3 << 29), Some("7:8"))
        );
        assert_eq!(found.ignored, ["--privileged", "--cpus", "--ipc"]);
    }

    #[test]
    fn an_option_that_changes_the_result_is_honoured_or_refused() {
        let found = with_options(
            "-e STRICT=1 --env=B=2 -e HOSTS -v data:/data --read-only --network host --network none",
        )
        .unwrap();
        assert_eq!(found.env, [("STRICT".into(), "1".into()), ("B".into(), "2".into())]);
        assert_eq!(found.volumes, [Volume::parse("data:/data").unwrap()]);
        assert_eq!(found.unsupported, ["--read-only", "--network"]);
    }

    #[test]
    fn a_bad_option_is_named() {
        let fault = |options| with_options(options).err().unwrap();
        assert_eq!(fault("--shm-size much"), "`much` is no size such as 512m");
        assert_eq!(fault("--user --gpus all"), "the option `--user` needs a value");
        assert!(["/a:b", "/a:/", "/a:/b/../.."].iter().all(|text| Volume::parse(text).is_err()));
    }
}
