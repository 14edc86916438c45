//! The sandbox's `buildx` plugin, to which Docker's command hands every build.
//!
//! The real plugin speaks only to BuildKit, and Docker's command alone has no secrets or outputs.

mod options;

use std::io::{self, BufRead, BufReader, Write};

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use serde_json::{Value, json};

use self::options::BuildOptions;

/// Takes a [`repro_containers::Build`], and answers as `/build` does.
pub const ROUTE: &str = "/repro/build";
const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

type Failure = Box<dyn std::error::Error>;

pub fn run(arguments: &[String]) -> Result<u8, Failure> {
    // Docker's own options come first.
    let own = arguments
        .iter()
        .position(|word| word == "buildx")
        .map_or(arguments, |position| &arguments[position + 1..]);
    match own.split_first().map_or(("", own), |(command, rest)| (command.as_str(), rest)) {
        ("docker-cli-plugin-metadata", _) => {
            let description = "Builds images with repro";
            writeln!(
                io::stdout(),
                "{}",
                json!({"SchemaVersion": "0.1.0", "Vendor": "repro", "Version": VERSION, "ShortDescription": description})
            )?;
        }
        ("version", _) => writeln!(io::stdout(), "repro {VERSION}")?,
        ("build" | "b", words) => {
            match BuildOptions::try_parse_from(words) {
                Ok(options) => build(&options)?,
                Err(error) => match (error.kind(), error.get(ContextKind::InvalidArg)) {
                    (ErrorKind::DisplayHelp, _) => write!(io::stdout(), "{error}")?,
                    (ErrorKind::UnknownArgument, Some(option)) => {
                        return Err(format!("`{option}` of `docker build` is not supported by repro: see `docker build --help`").into());
                    }
                    _ => return Err(error.into()),
                },
            }
        }
        (other, _) => {
            return Err(
                format!("`docker buildx {other}` is not supported by repro, which has only `build`").into()
            );
        }
    }
    Ok(0)
}

fn build(options: &BuildOptions) -> Result<(), Failure> {
    let build = options.to_build(&std::env::current_dir()?).map_err(repro_core::StepError::into_error)?;
    // No certificate is needed, and the sandbox may have none.
    let client = reqwest::blocking::Client::builder()
        .unix_socket(repro_sandbox::DOCKER_SOCKET)
        .tls_certs_only([])
        .timeout(None)
        .build()?;
    let response = client.post(format!("http://docker{ROUTE}")).body(serde_json::to_vec(&build)?).send()?;
    for line in BufReader::new(response).lines() {
        let message: Value = serde_json::from_str(&line?)?;
        if let Some(cause) = message["error"].as_str().or(message["message"].as_str()) {
            return Err(cause.into());
        } else if let Some(id) = message["aux"]["ID"].as_str() {
            options.iidfile.iter().try_for_each(|file| fs_err::write(file, id))?;
            return Ok(if options.quiet { writeln!(io::stdout(), "{id}") } else { Ok(()) }?);
        } else if !options.quiet {
            io::stderr().write_all(message["stream"].as_str().unwrap_or_default().as_bytes())?;
        }
    }
    Err("the build has stopped".into())
}
