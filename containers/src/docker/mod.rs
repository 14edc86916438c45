//! The command line of the sandbox's `docker`.

mod options;

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser};

use crate::Volume;
use crate::job_container::parse_size;

/// repro's stand-in for Docker
#[derive(Parser)]
#[command(name = "docker", no_binary_name = true, bin_name = "docker")]
pub enum Docker {
    /// Build an image from a Dockerfile
    Build(DockerBuild),
    /// Run a command in an image, and wait for it
    Run(DockerRun),
    /// Give an image another name
    Tag { source: String, target: String },
    /// Send an image to its registry. It needs `repro build --allow-writes`
    Push {
        name: String,
        #[arg(short, long)]
        quiet: bool,
    },
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct DockerBuild {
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

#[derive(Args)]
#[command(args_override_self = true)]
pub struct DockerRun {
    /// The image, and then the command
    #[arg(required = true, trailing_var_arg = true, value_name = "IMAGE")]
    pub words: Vec<String>,
    #[arg(short, long)]
    pub env: Vec<String>,
    #[arg(long)]
    pub env_file: Vec<String>,
    #[arg(short, long, value_parser = Volume::parse)]
    pub volume: Vec<Volume>,
    #[arg(long)]
    pub mount: Vec<String>,
    #[arg(short, long)]
    pub workdir: Option<String>,
    #[arg(short, long)]
    pub user: Option<String>,
    #[arg(long)]
    pub entrypoint: Option<String>,
    #[arg(short, long)]
    pub interactive: bool,
    #[arg(long)]
    pub gpus: Option<String>,
    #[arg(long, value_parser = parse_size)]
    pub shm_size: Option<u64>,
    #[arg(long)]
    pub platform: Option<String>,
    /// With any value but `none`, the container has the job's way out, and a loopback of its own
    #[arg(long, alias = "net")]
    pub network: Option<String>,
    /// Has no effect, like --rm and --init
    #[arg(short = 't', long = "tty", aliases = ["rm", "init"], action = clap::ArgAction::Count)]
    _flags: u8,
    /// Has no effect, like --pull, --ipc, --ulimit, --cpus and --memory
    #[arg(long = "name", aliases = ["pull", "ipc", "ulimit", "cpus", "memory"])]
    _settings: Vec<String>,
}

impl Docker {
    /// Parses the arguments. If there is no command to run, the error has the text to print and the exit code.
    pub fn read(arguments: &[String]) -> Result<Self, (String, u8)> {
        let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
        let plain = match words[..] {
            ["buildx" | "builder", "build", ..]
            | ["image", "build" | "tag" | "push", ..]
            | ["container", "run", ..] => &words[1..],
            _ => &words[..],
        };
        Self::try_parse_from(plain).map_err(|error| {
            match (error.kind(), error.get(ContextKind::InvalidArg), words.first()) {
                (ErrorKind::DisplayHelp, ..) => (error.to_string(), 0),
                (ErrorKind::UnknownArgument, Some(option), _)
                    if plain.len() > 1 && !plain[0].starts_with('-') =>
                {
                    (
                        format!(
                            "`{option}` of `docker {0}` is not supported here: see `docker {0} --help`\n",
                            plain[0]
                        ),
                        125,
                    )
                }
                (ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument, _, Some(first)) => {
                    let is_group = ["buildx", "builder", "image", "container"].contains(first);
                    let name = words[..words.len().min(1 + usize::from(is_group))].join(" ");
                    (
                        format!(
                            "`docker {name}` is not supported here: there are only build, run, tag and push\n"
                        ),
                        125,
                    )
                }
                _ => (error.to_string(), 125),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Docker, (String, u8)> {
        Docker::read(&shlex::split(line).unwrap())
    }

    #[test]
    fn what_follows_the_image_is_the_commands() {
        let Ok(Docker::Run(run)) = read("container run --rm -it -eA=1 image sh -e -v --rm") else { panic!() };
        assert_eq!((run.words.join(" "), run.env.join(" ")), ("image sh -e -v --rm".into(), "A=1".into()));
        let Ok(Docker::Build(build)) = read("buildx build --pull --rm=true --load . -t a") else { panic!() };
        assert_eq!((build.context, build.tag), (".".into(), vec!["a".into()]));
    }

    #[test]
    fn the_rest_is_refused_by_name() {
        for (line, name) in [
            ("compose up", "`docker compose`"),
            ("buildx bake", "`docker buildx bake`"),
            ("run -d x", "`-d` of `docker run`"),
            ("--version", "`docker --version`"),
        ] {
            let (message, code) = read(line).err().unwrap();
            assert!(message.contains(name) && code == 125, "{message}");
        }
    }
}
