//! Builds an image: finds its Dockerfile and its context, and goes through its instructions.

use std::io;
use std::path::{Path, PathBuf};

use repro_cache::{Choice, Lease, Stamps, Tree};
use repro_core::{Limits, StepError, StepResult, absent_as_none, decode, existing_place};
use repro_envs::dockerfile::{Context, Dockerfile, Engine, Failure, Ignore, MAX_BYTES, Remote, Run};
use repro_envs::image::{ImageName, Lookup, View};
use repro_model::{Digest, Image, LayerId};
use repro_sandbox::Files;

use super::request::{BuildRequest, RunInstruction};
use super::{Build, ContextSource};
use crate::{Requester, Requests, channel};

/// Downloads a file. The arguments are the destination folder and the URL.
const DOWNLOAD: &str = r#"mkdir -p "$1"; curl -fsSL --retry 2 -o "$1/file" -- "$2""#;
/// Clones a repository. The arguments are the folder, the URL, the ref, and whether `.git` stays.
const CLONE: &str = r#"git init -q "$1"; cd "$1"; git remote add origin -- "$2"
git fetch -q --depth 1 origin -- "${3:-HEAD}"; git checkout -q FETCH_HEAD; git submodule -q update --init --recursive
[ "$4" = true ] || find . -name .git -prune -exec rm -rf {} +"#;

/// One build, ready to run on a thread of its own.
pub struct BuildTask<'a> {
    pub build: Build,
    /// The project's files, for [`ContextSource::Sources`].
    pub sources: Tree,
    pub lease: &'a Lease<'a>,
    /// The filesystem of the job's sandbox.
    pub files: Files,
    pub workspace: PathBuf,
    /// A folder of that filesystem for downloads, which no other build uses.
    pub downloads: String,
    pub limits: Limits<'a>,
}

impl<'a> BuildTask<'a> {
    /// Returns the work for the thread, and the requests that it will make.
    pub fn prepare(self) -> io::Result<(impl FnOnce() + Send + 'a, Requests<BuildRequest>)> {
        let (job, requests) = channel()?;
        let work = move || {
            let _span = tracing::info_span!("build_image").entered();
            let built = Builder { task: &self, job: &job, downloads: 0 }.build();
            job.send(BuildRequest::Finished(built.into())).ok();
        };
        Ok((work, requests))
    }
}

struct Builder<'t, 'a> {
    task: &'t BuildTask<'a>,
    job: &'t Requester<BuildRequest>,
    /// How many downloads have begun.
    downloads: usize,
}

impl Builder<'_, '_> {
    fn build(&mut self) -> StepResult<Image> {
        let BuildTask { build, workspace, limits, .. } = self.task;
        let context = self.context()?;
        let root = if let ContextSource::Folder(folder) = &build.context { folder } else { Path::new("") };
        let file = build.file.clone().unwrap_or(root.join("Dockerfile"));
        let shown: PathBuf = file.strip_prefix(workspace).unwrap_or(&file).components().collect();
        let text = build.text.clone().map_or_else(|| self.text_in(&context, &file), |text| Ok(Some(text)))?;
        let text = text.ok_or_else(|| StepError::failed(format!("there is no {}", shown.display())))?;
        let beside_file = self.text_in(&context, &file.with_added_extension("dockerignore"))?;
        let ignored =
            beside_file.or(self.text_in(&context, &root.join(".dockerignore"))?).unwrap_or_default();
        let ignore =
            Ignore::parse(&ignored).map_err(|fault| StepError::failed(format!(".dockerignore: {fault}")))?;

        let at = |line: usize, message: String| {
            StepError::failed(format!("{}:{line}: {message}", shown.display()))
        };
        let dockerfile = Dockerfile::parse(&text).map_err(|fault| at(fault.line, fault.message))?;
        dockerfile.build(&build.options, (&context, &ignore), self, limits).map_err(|(line, failure)| {
            match failure {
                Failure::Said(message) | Failure::Engine(StepError::Failed(message)) => at(line, message),
                Failure::Store(error) => error.into(),
                Failure::Engine(error) => error,
            }
        })
    }

    fn context(&mut self) -> StepResult<Context> {
        let (tree, folder) = match &self.task.build.context {
            ContextSource::Empty => return Ok(Context::Stored(Tree::default())),
            ContextSource::Folder(folder) => {
                let absent = || StepError::failed(format!("the context {} is no folder", folder.display()));
                return Ok(Context::Folder(
                    existing_place(&self.task.files, folder, true)?.ok_or_else(absent)?,
                ));
            }
            ContextSource::Uploaded(folder) => {
                let place = existing_place(&Files::under(folder)?, "".as_ref(), true)?;
                return Ok(Context::Folder(place.ok_or(StepError::failed("the context is gone"))?));
            }
            ContextSource::Sources(folder) => (self.task.sources.clone(), folder),
            ContextSource::Git { url, git_ref, folder } => {
                (self.fetch(Remote::Git { url, git_ref, keeps_history: false })?, folder)
            }
        };
        let view = View::from(tree);
        let real = view.resolve(folder.as_ref()).ok().filter(|real| view.is_directory(real));
        let real = real.ok_or(StepError::failed(format!("the context has no folder `{folder}`")))?;
        Ok(Context::Stored(Tree::new(view.within(&real))?))
    }

    fn text_in(&self, context: &Context, path: &Path) -> StepResult<Option<String>> {
        let file = match context {
            _ if let ContextSource::Uploaded(folder) = &self.task.build.context => {
                absent_as_none(Files::under(folder)?.open(path))?
            }
            Context::Folder(_) => absent_as_none(self.task.files.open(path))?,
            Context::Stored(tree) => {
                let object = View::from(tree.clone())
                    .find(&path.to_string_lossy())
                    .and_then(|entry| entry.node.object());
                let Some((digest, _)) = object else { return Ok(None) };
                return Ok(Some(decode(self.task.lease.store().open_object(digest)?, path, MAX_BYTES)?));
            }
        };
        Ok(file.map(|file| decode(file, path, MAX_BYTES)).transpose()?)
    }
}

impl<'a> Engine<'a> for Builder<'_, 'a> {
    type Error = StepError;

    fn lease(&self) -> &'a Lease<'a> {
        self.task.lease
    }

    fn say(&mut self, line: &str) -> StepResult {
        // Each instruction is announced, so this is where a build notices that it must stop.
        if let Some(stop) = self.task.limits.stop() {
            return Err(StepError::Stopped(Some(stop)));
        }
        self.job.send(BuildRequest::Print(line.into()))
    }

    fn image(&mut self, name: &ImageName) -> StepResult<Image> {
        self.job.ask(|reply| BuildRequest::Image(name.clone(), reply))
    }

    fn run(&mut self, run: &Run) -> StepResult<LayerId> {
        let instruction = RunInstruction {
            key: run.key().to_string(),
            image: run.image.clone(),
            view: run.view.clone(),
            arguments: run.arguments.clone(),
            env: run.env.clone().into_iter().chain(run.secret_env.clone()).collect(),
            mounts: run.mounts.clone(),
            is_offline: run.is_offline,
            ignores_cache: self.task.build.ignores_cache,
        };
        self.job.ask(|reply| BuildRequest::Run(instruction.into(), reply))
    }

    fn fetch(&mut self, remote: Remote) -> StepResult<Tree> {
        let BuildTask { lease, files, downloads, limits, .. } = self.task;
        self.downloads += 1;
        let _span = tracing::debug_span!("download", number = self.downloads).entered();
        let folder = format!("{downloads}-{}", self.downloads);
        let words = match remote {
            Remote::File(url) => vec![DOWNLOAD, "add", &folder, url],
            Remote::Git { url, git_ref, keeps_history } => {
                vec![CLONE, "add", &folder, url, git_ref, if keeps_history { "true" } else { "false" }]
            }
        };
        let words = ["sh", "-ec"].into_iter().chain(words).map(String::from).collect();
        self.job.ask(|reply| BuildRequest::Download(words, reply))?;
        let mut capture = lease.capture(Stamps::default(), limits)?;
        capture.with_mtimes = false;
        if let Some(place) = existing_place(files, folder.as_ref(), true)? {
            capture.add(&place, "".as_ref(), &|_, _| Choice { keep: true, descend: true })?;
        }
        Ok(lease.store().read_tree(capture.finish()?.tree)?)
    }

    fn keep(&mut self, name: &str, layer: Digest) -> StepResult {
        self.job.ask(|reply| BuildRequest::Keep(name.into(), layer, reply))
    }
}
