//! Answers the `docker` command of a job's steps.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use repro_envs::dockerfile::{MAX_BYTES, check_platform};
use repro_model::Image;
use repro_sandbox::{Answer, Caller, Question};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::guest::Visit;
use super::limits::Limits;
use super::process::Running;
use super::{Job, StepError, StepResult};
use crate::containers::{
    Build, ContextPlace, Docker, DockerBuild, DockerRun, Output, Volume, pairs, parse_name,
};
use crate::gpus::Gpus;
use crate::project::decode;
use crate::{Error, Result};

/// What Docker exits with when it cannot start a container.
const NOT_STARTED: u8 = 125;

/// A `docker run` that waits for its container.
pub struct Call<'a> {
    caller: Caller,
    running: Running<'a>,
}

/// The caller's standard input, which may not keep the job waiting for long.
struct Impatient<'f>(&'f OwnedFd);

impl Read for Impatient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::new(self.0, PollFlags::IN)], Some(&Timespec { tv_sec: 10, tv_nsec: 0 }))? {
            0 => Err(io::Error::other("standard input gave nothing for 10 seconds")),
            _ => Ok(rustix::io::read(self.0, buffer)?),
        }
    }
}

/// Reads `NAME=VALUE`, or takes the value of a `NAME` from the caller's variables.
fn assignment(text: &str, question: &Question) -> Option<(String, String)> {
    let given = text.split_once('=').map(|(name, value)| (name.into(), value.into()));
    given.or_else(|| question.env.iter().find(|(name, _)| name == text).cloned())
}

impl<'a> Job<'a> {
    /// Tells callers of containers that have ended, and takes the next caller.
    pub(super) fn serve_docker(&mut self, step: usize, limits: Limits<'a>) -> Result<()> {
        for mut call in std::mem::take(&mut self.guests.calls) {
            call.running.is_cancelled |= call.caller.is_gone();
            self.watch(&mut call.running)?;
            match call.running.ended.zip(call.running.guest) {
                Some(((exit, _), guest)) => {
                    self.dismiss(guest)?;
                    call.caller.answer(&Answer { code: exit.code() as u8, ..Answer::default() });
                }
                None => self.guests.calls.push(call),
            }
        }
        let desk = self.machine.sandbox.desk.as_ref().filter(|_| !self.guests.is_serving);
        let Some((question, caller)) = desk.and_then(|desk| desk.next()) else { return Ok(()) };
        (self.guests.is_serving, self.guests.served) = (true, self.guests.served + 1);
        let (failure, done) = match Docker::read(&question.arguments) {
            Ok(Docker::Run(run)) => match self.docker_run(run, &question, &caller, limits, step) {
                Ok(running) => {
                    self.guests.is_serving = false;
                    self.guests.calls.push(Call { caller, running });
                    return Ok(());
                }
                Err(fault) => (NOT_STARTED, Err(fault)),
            },
            Ok(Docker::Build(build)) => (1, self.docker_build(build, &question, &caller, limits, step)),
            Ok(Docker::Tag { source, target }) => (1, self.docker_tag(&source, &target, step)),
            Ok(Docker::Push { name, .. }) => (1, self.docker_push(&name, limits, step)),
            Err((help, 0)) => (0, Ok(help)),
            Err((refusal, code)) => (code, Err(StepError::Failed(refusal))),
        };
        self.guests.is_serving = false;
        let cause = match done {
            Ok(output) => {
                caller.answer(&Answer { output, ..Answer::default() });
                return Ok(());
            }
            Err(StepError::Stopped(_)) => "stopped".into(),
            // A script may go on without an image that cannot be had.
            Err(StepError::Fatal(Error::Environment(fault @ repro_envs::Error::Image { .. }))) => {
                format!("{fault}\nhint: [images] in repro.toml can give it a stand-in")
            }
            Err(StepError::Fatal(error)) => return Err(error),
            Err(other) => other.into_error().to_string(),
        };
        caller.answer(&Answer {
            errors: format!("docker: {}\n", cause.trim_end()),
            code: failure,
            ..Answer::default()
        });
        Ok(())
    }

    /// By its name, or by the id that its build gave.
    fn image_called(&mut self, name: &str, step: usize) -> Result<Image> {
        let id = format!("sha256:{}", name.trim_start_matches("sha256:"));
        let built = self.images.tags.iter().find(|(known, _)| name.len() >= 12 && known.starts_with(&id));
        built.map(|(_, image)| image.clone()).map_or_else(|| self.find_image(&parse_name(name)?, step), Ok)
    }

    fn docker_tag(&mut self, source: &str, target: &str, step: usize) -> StepResult<String> {
        let image = self.image_called(source, step)?;
        self.images.tags.insert(parse_name(target)?.to_string(), image);
        Ok(String::new())
    }

    fn docker_push(&mut self, name: &str, limits: Limits<'a>, step: usize) -> StepResult<String> {
        let name = parse_name(name)?;
        let image = self.images.tags.get(&name.to_string()).cloned();
        let image = image.ok_or(StepError::failed(format!("no step has built or tagged {name}")))?;
        let [_, digest] = self.put_out(&image, std::slice::from_ref(&name), &[Output::Push], limits, step)?;
        Ok(format!("{}: digest: {digest}\n", name.version()))
    }

    fn docker_build(
        &mut self,
        given: DockerBuild,
        question: &Question,
        caller: &Caller,
        limits: Limits<'a>,
        step: usize,
    ) -> StepResult<String> {
        let (directory, files) = (Path::new(&question.directory), self.machine.sandbox.files());
        given.platform.iter().try_for_each(|platform| check_platform(platform)).map_err(StepError::Failed)?;
        let is_piped = given.context == "-" || given.file.as_deref() == Some("-");
        let mut build = Build {
            context: if given.context == "-" {
                ContextPlace::Empty
            } else {
                ContextPlace::parse(&given.context, directory)
            },
            text: is_piped
                .then(|| decode(Impatient(&caller.stdio[0]), "standard input".as_ref(), MAX_BYTES))
                .transpose()?,
            tags: given.tag.iter().map(|name| parse_name(name)).collect::<Result<_>>()?,
            outputs: Vec::from_iter(given.push.then_some(Output::Push)),
            ignores_cache: given.no_cache,
            ..Build::default()
        };
        let start = if matches!(build.context, ContextPlace::Folder(_)) { directory } else { Path::new("") };
        build.file = given.file.filter(|_| !is_piped).map(|file| start.join(file));
        build.options.arguments =
            given.build_arg.iter().filter_map(|text| assignment(text, question)).collect();
        build.options.labels = given
            .label
            .iter()
            .map(|text| assignment(text, question).unwrap_or((text.clone(), String::new())))
            .collect();
        build.options.target = given.target;
        given.output.iter().try_for_each(|output| build.add_output(output, directory))?;
        for (text, fields) in given.secret.iter().map(|text| (text, pairs(text))) {
            let (id, source) = (fields.get("id"), fields.get("src").or(fields.get("source")));
            let id = id.ok_or(StepError::failed(format!("the secret `{text}` needs an `id`")))?;
            let is_variable = fields.get("type").is_some_and(|kind| kind == "env") || source.is_none();
            let variable = fields.get("env").or(is_variable.then(|| source.unwrap_or(id)));
            let content = match variable.and_then(|name| assignment(name, question)) {
                Some((_, value)) => value.into(),
                None => files.read(&directory.join(source.unwrap_or(id)), MAX_BYTES as u64)?,
            };
            build.options.secrets.insert(id.clone(), content);
        }
        let [id, _] = self.build_image(build, limits, step)?;
        given
            .iidfile
            .map(|file| self.machine.sandbox.files().write(&directory.join(file), id.to_string().as_bytes()))
            .transpose()?;
        Ok(if given.quiet { format!("{id}\n") } else { String::new() })
    }

    fn docker_run(
        &mut self,
        given: DockerRun,
        question: &Question,
        caller: &Caller,
        limits: Limits<'a>,
        step: usize,
    ) -> StepResult<Running<'a>> {
        let directory = Path::new(&question.directory);
        given.platform.as_deref().map(check_platform).transpose().map_err(StepError::Failed)?;
        if given.gpus.is_some() && self.gpus.is_none() && self.request.runner.options.gpus != Some(Gpus::None)
        {
            return Err(StepError::failed(
                "`--gpus` needs `repro build --gpus all`, or `--gpus none` to run without any",
            ));
        }
        let mut lines = Vec::new();
        for path in given.env_file.iter().map(|file| directory.join(file)) {
            let text = decode(self.machine.sandbox.files().open(&path)?, &path, MAX_BYTES)?;
            lines.extend(
                text.lines().map(str::trim_start).filter(|line| !line.starts_with('#')).map(String::from),
            );
        }
        let mut volumes = given.volume;
        for fields in given.mount.iter().map(|text| pairs(text)) {
            let field = |names: &[&str]| names.iter().find_map(|name| fields.get(*name)).cloned();
            let target = Volume::parse(&field(&["target", "dst", "destination"]).unwrap_or_default())
                .map_err(StepError::Failed)?;
            let is_writable = field(&["readonly", "ro"]).is_none_or(|flag| flag == "false");
            volumes.push(Volume { source: field(&["source", "src"]), is_writable, ..target });
        }
        for path in volumes
            .iter_mut()
            .filter_map(|volume| volume.source.as_mut())
            .filter(|source| source.starts_with('.'))
        {
            *path = directory.join(&*path).display().to_string();
        }
        let image = self.image_called(&given.words[0], step)?;
        let launch = self.visit(Visit {
            entrypoint: given.entrypoint,
            arguments: given.words[1..].into(),
            env: lines.iter().chain(&given.env).filter_map(|text| assignment(text, question)).collect(),
            user: given.user,
            directory: given.workdir,
            is_offline: given.network.is_some_and(|network| network == "none"),
            has_gpus: given.gpus.is_some(),
            shared_memory: given.shm_size,
            image,
            volumes,
            ..Visit::default()
        })?;
        let ((nothing, _), [input, output, errors]) = (io::pipe()?, &caller.stdio);
        let input = if given.interactive { input.as_fd() } else { nothing.as_fd() };
        Ok(self.spawn_with(&launch, limits, [input, output.as_fd(), errors.as_fd()])?)
    }
}
