//! Turns the options of `docker build` and `docker run` into a build and a container.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use repro_core::{Result, StepError, StepResult, decode};
use repro_envs::dockerfile::{MAX_BYTES, check_platform};
use repro_sandbox::{DockerRequest, Files};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{DockerBuild, DockerRun};
use crate::{Build, ContainerSpec, ContextSource, Output, Volume, pairs, parse_name};

/// Reads the client's standard input with a timeout, so that a silent client cannot block the job.
struct ReaderWithTimeout<'f>(&'f OwnedFd);

impl Read for ReaderWithTimeout<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::new(self.0, PollFlags::IN)], Some(&Timespec { tv_sec: 10, tv_nsec: 0 }))? {
            0 => Err(io::Error::other("standard input gave nothing for 10 seconds")),
            _ => Ok(rustix::io::read(self.0, buffer)?),
        }
    }
}

/// Reads `NAME=VALUE`, or takes the value of a `NAME` from the client's variables.
fn assignment(text: &str, request: &DockerRequest) -> Option<(String, String)> {
    let given = text.split_once('=').map(|(name, value)| (name.into(), value.into()));
    given.or_else(|| request.env.iter().find(|(name, _)| name == text).cloned())
}

impl DockerBuild {
    /// Describes the build that the options ask for. `files` is the filesystem that the client sees.
    pub fn to_build(&self, request: &DockerRequest, stdin: &OwnedFd, files: &Files) -> StepResult<Build> {
        let directory = Path::new(&request.directory);
        for platform in &self.platform {
            check_platform(platform).map_err(StepError::Failed)?;
        }
        let is_piped = self.context == "-" || self.file.as_deref() == Some("-");
        let read_stdin = || decode(ReaderWithTimeout(stdin), "standard input".as_ref(), MAX_BYTES);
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
        build.options.arguments =
            self.build_arg.iter().filter_map(|text| assignment(text, request)).collect();
        let label = |text: &String| assignment(text, request).unwrap_or((text.clone(), String::new()));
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
            let content = match variable.and_then(|name| assignment(name, request)) {
                Some((_, value)) => value.into(),
                None => files.read(&directory.join(source.unwrap_or(id)), MAX_BYTES as u64)?,
            };
            build.options.secrets.insert(id.clone(), content);
        }
        Ok(build)
    }
}

impl DockerRun {
    /// Returns the container without its image, which [`DockerRun::image`] names.
    pub fn to_container(&self, request: &DockerRequest, files: &Files) -> StepResult<ContainerSpec> {
        let directory = Path::new(&request.directory);
        if let Some(platform) = &self.platform {
            check_platform(platform).map_err(StepError::Failed)?;
        }
        let mut lines = Vec::new();
        for path in self.env_file.iter().map(|file| directory.join(file)) {
            let text = decode(files.open(&path)?, &path, MAX_BYTES)?;
            lines.extend(
                text.lines().map(str::trim_start).filter(|line| !line.starts_with('#')).map(String::from),
            );
        }
        let mut volumes = self.volume.clone();
        for fields in self.mount.iter().map(|text| pairs(text)) {
            let field = |names: &[&str]| names.iter().find_map(|name| fields.get(*name)).cloned();
            let target = field(&["target", "dst", "destination"]).unwrap_or_default();
            let is_writable = field(&["readonly", "ro"]).is_none_or(|flag| flag == "false");
            let volume = Volume::parse(&target).map_err(StepError::Failed)?;
            volumes.push(Volume { source: field(&["source", "src"]), is_writable, ..volume });
        }
        for source in volumes.iter_mut().filter_map(|volume| volume.source.as_mut()) {
            if source.starts_with('.') {
                *source = directory.join(&*source).display().to_string();
            }
        }
        Ok(ContainerSpec {
            entrypoint: self.entrypoint.clone(),
            arguments: self.words[1..].into(),
            env: lines.iter().chain(&self.env).filter_map(|text| assignment(text, request)).collect(),
            user: self.user.clone(),
            directory: self.workdir.clone(),
            is_offline: self.network.as_deref() == Some("none"),
            has_gpus: self.gpus.is_some(),
            shared_memory: self.shm_size,
            volumes,
            ..ContainerSpec::default()
        })
    }

    pub fn image(&self) -> &str {
        &self.words[0]
    }
}
