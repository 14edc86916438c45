//! Connects a sandbox to the job's recorder.

use std::path::Path;
use std::sync::Arc;

use repro_cache::{Lease, Node};
use repro_core::Result;
use repro_envs::{APT_LISTS, Gateway};
use repro_model::LayerId;
use repro_recorder::{AttachedGateway, GatewaySockets, Recorder};
use repro_sandbox::GATEWAY;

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

/// Lets the recorder serve a sandbox that has just started, until the result is dropped. `system` identifies the system
/// of a container's image.
pub fn attach(
    recorder: Option<&Recorder>,
    gateway: Option<repro_sandbox::Gateway>,
    system: Option<String>,
) -> Result<Option<AttachedGateway>> {
    let Some((recorder, gateway)) = recorder.zip(gateway) else { return Ok(None) };
    let repro_sandbox::Gateway { names, listeners, destinations } = gateway;
    let for_names = destinations.clone();
    let neighbours = Box::new(move |name: &str| for_names.resolve(name));
    let destination = Arc::new(move |peer| destinations.take(peer));
    Ok(Some(recorder.attach(GatewaySockets { names, listeners, destination, neighbours, system })?))
}
