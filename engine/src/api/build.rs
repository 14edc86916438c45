//! The routes that build an image.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use repro_containers::{Build, ContextSource, parse_name};
use repro_envs::dockerfile::check_platform;
use repro_sandbox::{Bind, Network, Role, Root, Sandbox, Spec, Users};
use serde_json::json;

use super::images::{note_logins, stream_error};
use crate::archive::{self, UNPACK_FILES};
use crate::daemon::Daemon;
use crate::fault::{Fault, Outcome};
use crate::http::{Answer, Call, Sink};
use crate::job::{ClientBuild, EngineRequest};
use crate::process::SharedSandbox;

/// How many reads of a build's output may wait for a client. Later ones are dropped, since the job must not wait.
const MAX_WAITING: usize = 16 << 10;
const CHUNK: usize = 16 << 10;

/// A folder that is deleted with all that it holds, whatever its modes.
struct Scratch(std::path::PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        repro_cache::remove_all(&self.0).ok();
    }
}

pub fn of_plugin(daemon: &Arc<Daemon>, mut call: Call) -> Outcome<Answer> {
    Ok(run(daemon, call.json()?, false, None))
}

pub fn of_upload(daemon: &Arc<Daemon>, mut call: Call) -> Outcome<Answer> {
    if call.get("version") == "2" {
        return Err(Fault::unsupported("BuildKit's protocol"));
    } else if !call.get("platform").is_empty() {
        check_platform(call.get("platform")).map_err(Fault::invalid)?;
    }
    note_logins(daemon, call.header("x-registry-config"), None)?;
    let given = |name| Some(call.get(name)).filter(|text| !text.is_empty());
    let mut build = Build {
        file: given("dockerfile").map(Into::into),
        tags: call
            .all("t")
            .filter(|tag| !tag.is_empty())
            .map(parse_name)
            .collect::<Result<_, _>>()
            .map_err(Fault::invalid)?,
        ignores_cache: call.flag("nocache"),
        ..Build::default()
    };
    let arguments: HashMap<String, Option<String>> = call.json_in("buildargs")?;
    build.options.arguments =
        arguments.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    build.options.labels =
        call.json_in::<std::collections::BTreeMap<String, String>>("labels")?.into_iter().collect();
    build.options.target = given("target").map(Into::into);
    let is_quiet = call.flag("q");
    let scratch = Scratch(tempfile::tempdir_in(&daemon.settings.folder)?.keep());
    build.context = match given("remote") {
        Some(url) if url.contains("://") => ContextSource::parse(url, "/".as_ref()),
        Some(_) => return Err(Fault::unsupported("a context without a scheme in its address")),
        None => ContextSource::Uploaded(unpack(&scratch.0, &mut call.body)?),
    };
    Ok(run(daemon, build, is_quiet, Some(scratch)))
}

/// Unpacks a context in a sandbox that has nothing else, and returns its folder.
fn unpack(scratch: &Path, upload: &mut dyn Read) -> Outcome<std::path::PathBuf> {
    let [root, context] = ["root", "context"].map(|name| scratch.join(name));
    [&root, &context].into_iter().try_for_each(fs_err::create_dir)?;
    let sandbox = Sandbox::start(&Spec {
        root: Root::Directory(root),
        binds: vec![Bind::new(&context, "/context", true)],
        network: Network::None,
        hardware: Default::default(),
        users: Users::Shared,
        role: Role::Build,
        options: Default::default(),
    })?;
    archive::run_in(&SharedSandbox::new(sandbox)?, &[UNPACK_FILES, "/context"], upload, &mut io::sink())?;
    Ok(context)
}

fn run(daemon: &Arc<Daemon>, build: Build, is_quiet: bool, context: Option<Scratch>) -> Answer {
    let daemon = daemon.clone();
    Answer::stream("application/json", move |sink| {
        let _context = context;
        let tags = build.tags.clone();
        let (printed, output) = io::pipe()?;
        let is_gone = Arc::new(AtomicBool::new(false));
        let built = std::thread::scope(|scope| {
            let flag = is_gone.clone();
            let request =
                |reply| EngineRequest::Build((build, ClientBuild { output, is_gone: flag, reply }).into());
            let built = scope.spawn(|| daemon.job.0.ask(request));
            pass_output(printed, sink, is_quiet, &is_gone, || built.is_finished());
            built.join().map_err(|_| io::Error::other("repro has a bug"))
        })?;
        let id = match built {
            Ok(id) => id,
            Err(fault) => return stream_error(sink, fault.into()),
        };
        sink.send(json!({"aux": {"ID": id}}))?;
        if is_quiet {
            return sink.send(json!({"stream": format!("{id}\n")}));
        }
        sink.send(json!({"stream": format!("Successfully built {:.12}\n", id.hex())}))?;
        tags.iter().try_for_each(|tag| sink.send(json!({"stream": format!("Successfully tagged {tag}\n")})))
    })
}

fn pass_output(
    mut printed: io::PipeReader,
    sink: &mut Sink,
    is_quiet: bool,
    is_gone: &AtomicBool,
    has_ended: impl Fn() -> bool,
) {
    let (sender, chunks) = mpsc::sync_channel(MAX_WAITING);
    std::thread::spawn(move || {
        let mut buffer = [0; CHUNK];
        let mut has_dropped = false;
        while let Ok(count @ 1..) = printed.read(&mut buffer) {
            let gap = if has_dropped {
                &b"\n[output was dropped, because the client did not read it]\n"[..]
            } else {
                b""
            };
            has_dropped = sender.try_send([gap, &buffer[..count]].concat()).is_err();
        }
    });
    let mut text = Vec::new();
    loop {
        match chunks.recv_timeout(Duration::from_millis(200)) {
            Ok(chunk) if !is_quiet => {
                text.extend(chunk);
                // A letter may lie across two reads.
                let cut = text.utf8_chunks().last().map_or(0, |last| last.invalid().len());
                let whole: Vec<u8> = text.drain(..text.len() - cut).collect();
                sink.send(json!({"stream": String::from_utf8_lossy(&whole)})).ok();
            }
            Ok(_) => {}
            Err(mpsc::RecvTimeoutError::Timeout) if !has_ended() => {}
            Err(_) => return,
        }
        is_gone.store(sink.is_closed(), Ordering::SeqCst);
    }
}
