//! Describes an image build, as `docker/build-push-action` or `docker build` requests it.

mod request;
mod task;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use repro_core::{Error, Result};
use repro_envs::dockerfile::Options;
use repro_envs::image::ImageName;
use serde::{Deserialize, Serialize};

pub use self::request::{BuildRequest, RunInstruction};
pub use self::task::BuildTask;
use crate::parse_name;

#[derive(Default, Serialize, Deserialize)]
pub struct Build {
    pub context: ContextSource,
    /// The Dockerfile's path: in the sandbox if the context is a folder, and otherwise within the context.
    pub file: Option<PathBuf>,
    /// The Dockerfile's text, if it was given directly instead of as a file.
    pub text: Option<String>,
    pub options: Options,
    pub tags: Vec<ImageName>,
    pub outputs: Vec<Output>,
    pub ignores_cache: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub enum ContextSource {
    #[default]
    Empty,
    /// A folder among the run's sources, as they were before any step.
    Sources(String),
    /// A folder in the job's sandbox.
    Folder(PathBuf),
    Git {
        url: String,
        git_ref: String,
        folder: String,
    },
    /// A folder of the host, with what a client has sent. No client may name one.
    #[serde(skip)]
    Uploaded(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Push,
    /// Writes the image as an OCI layout, with the extra files that `docker load` needs.
    Image {
        path: PathBuf,
        is_archive: bool,
    },
    /// Writes the image's filesystem.
    Files {
        path: PathBuf,
        is_archive: bool,
    },
}

impl ContextSource {
    /// Parses a build context. A relative path starts at `directory`.
    pub fn parse(text: &str, directory: &Path) -> Self {
        let (url, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (git_ref, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
        match text.strip_prefix("{{defaultContext}}") {
            Some(folder) => Self::Sources(folder.trim_start_matches(':').into()),
            None if url.contains("://") => {
                Self::Git { url: url.into(), git_ref: git_ref.into(), folder: folder.into() }
            }
            None => Self::Folder(directory.join(text)),
        }
    }
}

/// Reads `KEY=VALUE,...`, where a field may stand in double quotes. A key alone has the value `true`.
pub fn pairs(text: &str) -> HashMap<String, String> {
    let mut is_quoted = false;
    let fields = text.split(move |letter| {
        is_quoted ^= letter == '"';
        letter == ',' && !is_quoted
    });
    let pair = |field: &str| {
        let (key, value) = field.split_once('=').unwrap_or((field, "true"));
        (key.trim_matches(['"', ' ']).to_lowercase(), value.trim_matches('"').to_owned())
    };
    fields.map(pair).collect()
}

impl Build {
    /// Adds one value of `--output`. A relative path starts at `directory`.
    pub fn add_output(&mut self, text: &str, directory: &Path) -> Result<()> {
        let fields =
            pairs(&if text.contains('=') { text.into() } else { format!("type=local,\"dest={text}\"") });
        let field = |name: &str| fields.get(name).map(String::as_str);
        for name in field("name").into_iter().flat_map(|names| names.split(',')) {
            self.tags.push(parse_name(name)?);
        }
        if field("push-by-digest") == Some("true") {
            return Err(Error::input("`push-by-digest` is not supported: give the image a tag"));
        }
        let path = field("dest").filter(|path| *path != "-").map(|path| directory.join(path));
        let output = match (field("type").unwrap_or_default(), path) {
            ("registry", _) => Some(Output::Push),
            ("image", _) => (field("push") == Some("true")).then_some(Output::Push),
            ("oci" | "docker", Some(path)) => {
                Some(Output::Image { path, is_archive: field("tar") != Some("false") })
            }
            (kind @ ("local" | "tar"), Some(path)) => Some(Output::Files { path, is_archive: kind == "tar" }),
            ("docker" | "cacheonly", _) if field("dest").is_none() => None,
            ("oci" | "docker" | "local" | "tar", _) => {
                return Err(Error::input(format!("the output `{text}` needs a path as its `dest`")));
            }
            (other, _) => return Err(Error::input(format!("there are no outputs of the type `{other}`"))),
        };
        self.outputs.extend(output);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_are_read_as_buildx_reads_them() {
        let mut build = Build::default();
        for text in
            ["out, too", "type=oci,dest=/a,tar=false", "type=docker", r#"type=image,"name=a:1,b",push=true"#]
        {
            build.add_output(text, "/w".as_ref()).unwrap();
        }
        let files = Output::Files { path: "/w/out, too".into(), is_archive: false };
        assert_eq!(
            build.outputs,
            [files, Output::Image { path: "/a".into(), is_archive: false }, Output::Push]
        );
        assert_eq!(build.tags.iter().map(ToString::to_string).collect::<Vec<_>>(), ["a:1", "b:latest"]);
        assert!(
            ["type=tar", "type=docker,dest=-", "type=zip,dest=x"]
                .iter()
                .all(|text| build.add_output(text, "/".as_ref()).is_err())
        );
    }
}
