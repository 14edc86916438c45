//! Connects a sandbox to the job's recorder.

use std::path::Path;
use std::sync::Arc;

use repro_cache::{Lease, Node};
use repro_core::Result;
use repro_envs::{APT_LISTS, Gateway};
use repro_model::LayerId;
use repro_recorder::{AttachedGateway, GatewaySockets, Recorder};
use repro_sandbox::{GATEWAY, Sandbox};

/// Returns the address and the certificate with which a root filesystem finds and trusts the recorder.
pub fn gateway<'r>(recorder: &'r Recorder) -> Gateway<'r> {
    Gateway { address: GATEWAY, authority: recorder.certificate() }
}

/// Lets the recorder answer `apt-get update` with the lists in this layer.
pub fn serve_lists(recorder: &Recorder, lease: &Lease, lists: LayerId) -> Result<()> {
    recorder.add_lists(lease.store().read_tree(lists.0)?.entries().iter().filter_map(|entry| {
        let Node::File { digest, size, .. } = entry.node else { return None };
        Some((entry.path.strip_prefix(APT_LISTS).ok().and_then(Path::to_str)?.into(), (digest, size)))
    }));
    Ok(())
}

/// Lets the recorder serve a sandbox that has just started, until the result is dropped.
pub fn attach(recorder: Option<&Recorder>, sandbox: &mut Sandbox) -> Result<Option<AttachedGateway>> {
    let Some((recorder, gateway)) = recorder.zip(sandbox.gateway.take()) else { return Ok(None) };
    let repro_sandbox::Gateway { names, listeners, destinations } = gateway;
    let destination = Arc::new(move |peer| destinations.take(peer));
    Ok(Some(recorder.attach(GatewaySockets { names, listeners, destination })?))
}
