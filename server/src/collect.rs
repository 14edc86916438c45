//! Evicts the least recently used roots, and deletes the packs that no root needs.
//! Any replica may collect, at any time.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tracing::info_span;

use crate::facts::{Fact, Id};
use crate::project::Project;
use crate::{Result, Server, locked};

/// The pages' chart covers this period, so activity is kept for at least as long.
pub const CHART_PERIOD: Duration = Duration::from_secs(30 * 86400);

#[derive(Debug, Default, Serialize)]
pub struct Collected {
    pub evicted: usize,
    pub freed_bytes: u64,
    /// The size of all packs afterwards, including those that wait to be deleted.
    pub bytes: u64,
}

impl Server {
    pub(crate) fn collect_for_ever(&self) {
        for round in 0_u64.. {
            match self.collect(round % 6 == 5) {
                Ok(collected) => self.log("collected", serde_json::json!(collected)),
                Err(error) => self.log_error("collecting", &error),
            }
            std::thread::sleep(self.settings.grace / 6);
        }
    }

    /// Runs one collection. With `is_deep`, it also lists the packs, to find any whose replica died before logging it.
    pub(crate) fn collect(&self, is_deep: bool) -> Result<Collected> {
        let _span = info_span!("collect", is_deep).entered();
        let _one_at_a_time = locked(&self.collecting);
        let projects = self.all_projects()?;
        let mut roots = Vec::new();
        for (index, project) in projects.iter().enumerate() {
            project.flush_activity()?;
            project.sync()?;
            roots.extend(project.uses()?.into_iter().map(|(used, id)| (Reverse(used), index, id)));
        }
        // The most recently used roots come first, and are kept until the limit is reached.
        roots.sort_unstable();

        let mut kept = vec![HashSet::new(); projects.len()];
        let mut evicted = vec![Vec::new(); projects.len()];
        let max_bytes = self.settings.max_bytes;
        let mut bytes = 0;
        let mut is_full = false;
        for (Reverse(used), index, id) in roots {
            let project = &projects[index];
            let kept = &mut kept[index];
            let Some(root) = project.root(id)? else { continue };
            let needs: u64 = project.bytes_of(root.packs.iter().filter(|pack| !kept.contains(*pack)));
            let is_stale = Timestamp::now()
                .duration_since(used)
                .try_into()
                .is_ok_and(|idle: Duration| idle > self.settings.retention);
            // A root that lost its name stays for a while, in case the winner is withdrawn before it is acknowledged.
            if is_stale || id.age() > self.settings.grace && !project.is_winner(id, &root)? {
                evicted[index].push(id);
            } else if needs > 0 && (is_full || bytes + needs > max_bytes) {
                // One root that could never fit must not take all older ones with it.
                is_full |= needs <= max_bytes;
                evicted[index].push(id);
            } else {
                bytes += needs;
                kept.extend(root.packs);
            }
        }
        let mut collected = Collected::default();
        for ((project, kept), evicted) in projects.iter().zip(kept).zip(evicted) {
            collected.evicted += evicted.len();
            project.drop_roots(evicted, true)?;
            collected.freed_bytes += self.sweep(project, &kept, is_deep)?;
            collected.bytes += project.bytes();
        }
        self.stored_bytes.store(collected.bytes, Ordering::Relaxed);
        Ok(collected)
    }

    /// Deletes the packs that were condemned earlier, and condemns those that are unused now. Returns the bytes freed.
    fn sweep(&self, project: &Project, kept: &HashSet<Id>, is_deep: bool) -> Result<u64> {
        let grace = self.settings.grace;
        // These condemnations are older than the sync that follows, so it shows every root that relies on them.
        let mut due = project.condemned_before(grace / 6);
        due.retain(|pack| !kept.contains(pack));
        if !due.is_empty() {
            project.sync()?;
            for (_, id) in project.uses()? {
                for pack in project.root(id)?.iter().flat_map(|root| &root.packs) {
                    due.remove(pack);
                }
            }
        }
        let freed = project.bytes_of(due.iter());
        project.append_about(Fact::Dropped, due.iter().copied().collect())?;
        for pack in due {
            project.delete_pack(pack)?;
        }

        let strays = if is_deep { project.stray_packs()? } else { Vec::new() };
        let mut unused = project.usable_packs();
        unused.extend(strays);
        // A young pack may belong to an upload whose root is still to come.
        unused.retain(|pack| !kept.contains(pack) && pack.age() > grace);
        project.append_about(Fact::Condemned, unused)?;
        project.compact_log(self.settings.retention.max(CHART_PERIOD))?;
        Ok(freed)
    }
}
