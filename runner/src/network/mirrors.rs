//! Hands the user's indexes to a recorder, which alone then has their logins.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;
use std::sync::Arc;

use repro_envs::{Environment, Index, Indexes, Login, Network, NetworkError, Progress, Relay, Session};
use repro_recorder::{Authority, Doors, Mirror, Mirrors, Protocol, Recorder, Settings};
use url::Url;

use super::{DIRECT, HTTP};
use crate::job::Request;

/// How many folders below the project's root a `uv.lock` is looked for.
const UV_LOCK_DEPTH: usize = 3;

fn mirror(protocol: Protocol, index: &Index) -> Mirror {
    let login = index.login.as_ref().map(Login::header);
    Mirror { protocol, alias: index.alias.clone(), root: index.root.clone(), login }
}

pub fn for_steps(indexes: &Indexes) -> Mirrors {
    let python = indexes.python.all.iter().map(|index| mirror(Protocol::Pypi, index));
    let conda = indexes.conda.iter().map(|index| mirror(Protocol::Conda, index));
    let npm = indexes.npm.values().map(|index| mirror(Protocol::Npm, index));
    python.chain(conda).chain(npm).collect()
}

/// Gives the cell's clients their settings. A repeated run keeps those that it had, so that it asks the same.
pub fn lead_clients(request: &Request, environment: &mut Environment) {
    let options = request.runner.options;
    let follows_tape = request.repeat.is_some_and(|repeat| repeat.is_replay() || options.pins.policy.offline);
    if environment.clients.is_empty() && !follows_tape {
        let has_uv_lock = || has_uv_lock(&request.runner.plan.project.root, UV_LOCK_DEPTH);
        environment.clients = options.sources.indexes.client_settings(!options.network.is_hosts, has_uv_lock);
        environment.variables.extend(repro_envs::client_variable(&environment.clients));
    }
}

fn has_uv_lock(folder: &Path, depth: usize) -> bool {
    let is_searched = |entry: &std::fs::DirEntry| {
        let name = entry.file_name();
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && !name.as_encoded_bytes().starts_with(b".")
            && name != "node_modules"
    };
    let below = || folder.read_dir().into_iter().flatten().flatten().filter(is_searched);
    folder.join("uv.lock").exists() || depth > 0 && below().any(|entry| has_uv_lock(&entry.path(), depth - 1))
}

/// The host's network, and the relay at this address.
struct WithRelay(Url);

impl Network for WithRelay {
    fn get(&self, url: &Url) -> Result<Box<dyn Read>, NetworkError> {
        if url.origin() == self.0.origin() { DIRECT.get(url) } else { HTTP.get(url) }
    }

    fn relay(&self, session: &Session, work: &mut dyn FnMut(Relay)) -> repro_envs::Result<()> {
        relay(session, work)
    }
}

/// Serves the Python indexes on the host's loopback, for the sandbox in which a layer is resolved.
pub fn relay(session: &Session, work: &mut dyn FnMut(Relay)) -> repro_envs::Result<()> {
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let listeners = [listen()?, listen()?];
    // Other users of the machine can reach the port, but cannot guess the path.
    let mut secret = [0; 16];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| std::io::Error::other("the system has no randomness"))?;
    let top = format!("http://{}/{:032x}", listeners[0].local_addr()?, u128::from_le_bytes(secret));
    let address = |path: String| Url::parse(&format!("{top}/{path}")).map_err(std::io::Error::other);

    let indexes = &session.sources.indexes.python.all;
    let roots = (1..=indexes.len()).map(|number| address(format!("{number}/simple/")));
    let roots = roots.collect::<Result<Vec<_>, _>>()?;
    let relayed =
        |(index, root): (&Index, &Url)| Mirror { alias: root.clone(), ..mirror(Protocol::Pypi, index) };
    let settings =
        Settings { mirrors: indexes.iter().zip(&roots).map(relayed).collect(), ..Settings::default() };
    let recorder =
        Recorder::new(session.lease, settings, Authority::of_store(session.lease)?, Ipv4Addr::LOCALHOST)?;
    let names = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let _listening = recorder.attach(Doors { names, listeners, destination: Arc::new(|_| None) })?;
    let network = &WithRelay(address(String::new())?);
    recorder.serve_during(|| work(Relay { roots: &roots, network }));
    for notice in recorder.take_notices() {
        session.observer.progress(Progress::Warning(notice));
    }
    Ok(())
}
