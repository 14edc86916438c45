//! Adds a tool of the runner when a process first calls it.

use std::path::Path;

use repro_core::{Event, Result, blame};
use repro_envs::is_stub;
use repro_sandbox::{ToolClient, ToolRequest};

use super::Machine;

impl Machine<'_> {
    /// Answers the stubs that are waiting. Any fault is theirs to print.
    pub fn serve_tools(&mut self) {
        while let Some((request, client)) = self.sandbox.tool_socket.next() {
            self.serve_tool(&request, client).ok();
        }
    }

    /// Returns why the call was refused, if repro does not have the tool. Failing to add one that it has is an error.
    pub fn serve_tool(&mut self, request: &ToolRequest, client: ToolClient) -> Result<Option<String>> {
        let _span = tracing::info_span!("tool", name = request.name).entered();
        let served = self.provide(request);
        let refusal = served.as_ref().map_or_else(|fault| Some(fault.to_string()), Clone::clone);
        client.answer(refusal.as_deref());
        served
    }

    fn provide(&mut self, ToolRequest { name, stub }: &ToolRequest) -> Result<Option<String>> {
        let command = stub.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or(name);
        let lacking =
            format!("GitHub's runner has `{command}`, but repro does not provide it: install it in a step");
        let Some(tool) = self.environment.find_tool(name).filter(repro_envs::Tool::is_available) else {
            return Ok(Some(lacking));
        };
        let known = self.environment.layer_of_tool(name).map(|layer| layer.id);
        let layer = match known {
            Some(layer) => layer,
            None => {
                let added = self.environment.add_tool(&tool);
                self.job.host.report(Event::TaskEnded);
                added.map_err(|error| blame(error, &[]))?.id
            }
        };
        // The cache must know of a compiler before any process can run it.
        self.compiler_cache.iter().try_for_each(|cache| cache.note_layers(&self.environment).map(drop))?;
        let tree = self.job.lease.store().read_tree(layer.0)?;
        if known.is_none() {
            self.copier().below_changes(&tree)?;
        }
        self.copier().over_stubs(&tree, &tool.paths())?;
        self.copied.extend(tree.entries().iter().map(|entry| entry.path.clone()));
        Ok(stub.as_ref().filter(|path| is_stub(self.files(), Path::new(path))).map(|_| lacking))
    }
}
