//! Puts ccache in front of a job's compilers.
//!
//! Steps see two more folders. One is read-only, and has a wrapper for each compiler of `/usr/bin`, ccache's settings, and
//! the scripts of `files/`, which keep a hit from being wrong. The other has the objects. Neither is in a snapshot or in
//! a stored step, so nothing that repeats the run depends on them.

mod objects;
mod wrappers;

use std::path::PathBuf;

use repro_core::Result;
use repro_envs::image::Lookup;
use repro_envs::{CCACHE, Environment, RuntimeOverlay};
use repro_model::RootfsId;
use repro_sandbox::{Bind, Command, Files};

pub use self::objects::CompiledObjects;
use self::wrappers::{Wrappers, replace_file};
use crate::context::JobContext;

/// The folder on `PATH`. Build folders remember their compiler's path, and may reach a job that has no compiler cache
/// through a snapshot, a cache or an artifact. So every job has this link, and in such a job it leads to `/usr/bin`.
pub const COMPILERS: &str = "/etc/repro/compilers";
const TOOLS: &str = "/run/repro/compiler-cache";
const OBJECTS: &str = "/run/repro/compiled";
const FILES: [(&str, &str); 3] = [
    ("compile", include_str!("files/compile.sh")),
    ("preprocess", include_str!("files/preprocess.sh")),
    ("ccache.conf", include_str!("files/ccache.conf")),
];
/// The marks in those files, and the paths that they stand for.
const PATHS: [(&str, &str); 4] =
    [("@TOOLS@", TOOLS), ("@OBJECTS@", OBJECTS), ("@CCACHE@", CCACHE), ("@STUB@", repro_sandbox::TOOL)];

pub struct CompilerCache<'a> {
    job: JobContext<'a>,
    /// The folder of the host that steps see as [`TOOLS`].
    tools: PathBuf,
    wrappers: Wrappers,
    objects: CompiledObjects,
    /// The workflow has installed a compiler cache of its own.
    has_stood_aside: bool,
}

impl<'a> CompilerCache<'a> {
    /// Returns `None` for a job that has no compiler cache.
    pub fn prepare(
        job: JobContext<'a>,
        environment: &Environment,
        overlay: &mut RuntimeOverlay,
    ) -> Result<Option<Self>> {
        let JobContext { spec, lease, host, .. } = job;
        overlay.link(COMPILERS, "/usr/bin")?;
        // Under a seed or a clock, a job must make the same calls as its replay, which has no cache.
        if !environment.has_ccache()
            || !spec.conditions.are_ordinary()
            || spec.start.is_some()
            || job.is_continued()
        {
            return Ok(None);
        }
        let _span = tracing::info_span!("compiler cache").entered();
        let Some(entries) = job.inputs.compiled_objects(environment, job.run)? else { return Ok(None) };
        if environment.image.is_some() && overlay.view.find("/bin/bash").is_none() {
            host.warn("there is no compiler cache, because the image has no /bin/bash");
            return Ok(None);
        }

        let tools = lease.directory("compiler-cache")?;
        for (name, text) in FILES {
            let fill = |text: String, (mark, path)| text.replace(mark, path);
            replace_file(&tools.join(name), &PATHS.into_iter().fold(text.into(), fill))?;
        }
        let compile = format!("{TOOLS}/compile");
        overlay.link(COMPILERS, format!("{TOOLS}/bin"))?;
        // Build systems find the toolkit from where nvcc lies, so it is wrapped in its own place.
        if let Some((path, script)) = environment.nvcc_script() {
            overlay.write_program(path, script.replacen("\nexec ", &format!("\nexec {compile} "), 1))?;
        }
        let wrappers = Wrappers::new(tools.join("bin"), compile)?;
        let objects = CompiledObjects::restore(host, lease, environment.system_layers(), entries)?;
        Ok(Some(Self { job, tools, wrappers, objects, has_stood_aside: false }))
    }

    pub fn binds(&self) -> [Bind; 2] {
        [Bind::new(&self.tools, TOOLS, false), Bind::new(&self.objects.folder, OBJECTS, true)]
    }

    /// Writes the file by which ccache tells the layers' compilers apart, and returns its text.
    pub fn note_layers(&self, environment: &Environment) -> Result<String> {
        let identity = RootfsId::of(&environment.compiler_layers()).0.to_string();
        replace_file(&self.tools.join("layers"), &identity)?;
        Ok(identity)
    }

    /// Wraps the compilers that the sandbox has now, unless `command` would find another compiler cache.
    pub fn refresh(&mut self, environment: &Environment, files: &Files, command: &Command) -> Result<()> {
        let layers = self.note_layers(environment)?;
        if !self.has_stood_aside
            && let Some(own) = own_cache(files, command)
        {
            self.job
                .host
                .note(&format!("the job has its own {own}, so gcc and clang go without the compiler cache"));
            self.has_stood_aside = true;
        }
        Ok(self.wrappers.refresh(files, (!self.has_stood_aside).then_some(&layers))?)
    }

    /// Call it once no step is running. With `is_private`, what the job has made must not leave this machine.
    pub fn into_objects(self, is_private: bool) -> CompiledObjects {
        self.objects.finish(is_private)
    }
}

/// Names the compiler cache that is on the command's `PATH`, if one is.
fn own_cache(files: &Files, command: &Command) -> Option<&'static str> {
    let (_, path) = command.env.iter().find(|(name, _)| name == "PATH")?;
    let is_there = |name: &&str| {
        path.split(':').any(|folder| files.metadata(format!("{folder}/{name}").as_ref()).is_ok())
    };
    ["ccache", "sccache"].into_iter().find(is_there)
}
