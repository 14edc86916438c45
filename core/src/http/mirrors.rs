//! Gives the user's package indexes to a recorder, so that sandboxes never see their logins.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::Arc;

use repro_envs::{Index, Indexes, Login, Network, NetworkError, Progress, Relay, Session};
use repro_recorder::{Authority, GatewaySockets, Mirror, Mirrors, Protocol, Recorder, Settings};
use url::Url;

use super::{DIRECT, HTTP};

fn mirror(protocol: Protocol, index: &Index) -> Mirror {
    let login = index.login.as_ref().map(Login::header);
    Mirror { protocol, alias: index.alias.clone(), root: index.root.clone(), login }
}

/// Returns the mirrors that the recorder uses for the requests of steps.
pub fn for_steps(indexes: &Indexes) -> Mirrors {
    listed(indexes).collect()
}

pub fn listed(indexes: &Indexes) -> impl Iterator<Item = Mirror> {
    let python = indexes.python.all.iter().map(|index| mirror(Protocol::Pypi, index));
    let conda = indexes.conda.iter().map(|index| mirror(Protocol::Conda, index));
    let npm = indexes.npm.values().map(|index| mirror(Protocol::Npm, index));
    python.chain(conda).chain(npm)
}

/// The host's network, except that requests to the relay at this address bypass any proxy.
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
    let cannot_bind =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot open a port on loopback: {error}"));
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(cannot_bind);
    let listeners = [listen()?, listen()?];
    // Other users of the machine can reach the port, but cannot guess the path.
    let mut secret = [0; 16];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| io::Error::other("the system has no randomness"))?;
    let top = format!("http://{}/{:032x}", listeners[0].local_addr()?, u128::from_le_bytes(secret));
    let address = |path: String| Url::parse(&format!("{top}/{path}")).map_err(io::Error::other);

    let indexes = &session.sources.indexes.python.all;
    let roots = (1..=indexes.len()).map(|number| address(format!("{number}/simple/")));
    let roots = roots.collect::<Result<Vec<_>, _>>()?;
    let relayed =
        |(index, root): (&Index, &Url)| Mirror { alias: root.clone(), ..mirror(Protocol::Pypi, index) };
    let settings =
        Settings { mirrors: indexes.iter().zip(&roots).map(relayed).collect(), ..Settings::default() };
    let recorder =
        Recorder::new(session.lease, settings, Authority::of_store(session.lease)?, Ipv4Addr::LOCALHOST)?;
    let names = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).map_err(cannot_bind)?;
    let _listening = recorder.attach(GatewaySockets {
        neighbours: Box::new(|_| None),
        system: None,
        names,
        listeners,
        destination: Arc::new(|_| None),
    })?;
    let network = &WithRelay(address(String::new())?);
    recorder.serve_during(|| work(Relay { roots: &roots, network }));
    for notice in recorder.take_notices() {
        session.observer.progress(Progress::Warning(notice));
    }
    Ok(())
}
