//! Evicts the least recently used, and deletes the packs that nothing needs. Any replica may, at any time.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::facts::{Fact, Id};
use crate::project::Project;
use crate::{Result, Server, locked};

/// The pages' chart goes back this far.
pub const CHARTED: Duration = Duration::from_secs(30 * 86400);

#[derive(Debug, Default, Serialize)]
pub struct Collected {
    pub evicted: usize,
    pub freed_bytes: u64,
    /// What the packs take afterwards, with those that wait to be deleted.
    pub bytes: u64,
}

impl Server {
    pub(crate) fn collect_for_ever(&self) {
        for round in 0_u64.. {
            let collected = self.collect(round % 6 == 5);
            self.log_fault(
                "collecting",
                collected.map(|collected| self.log("collected", serde_json::json!(collected))),
            );
            std::thread::sleep(self.settings.grace / 6);
        }
    }

    /// With `is_deep`, it lists the packs too, to find those of replicas that died while they wrote one.
    pub(crate) fn collect(&self, is_deep: bool) -> Result<Collected> {
        let _one_at_a_time = locked(&self.collecting);
        let (projects, mut roots, mut collected) = (self.all_projects()?, Vec::new(), Collected::default());
        for (index, project) in projects.iter().enumerate() {
            project.flush_activity().and_then(|()| project.sync())?;
            roots.extend(project.uses()?.into_iter().map(|(used, id)| (Reverse(used), index, id)));
        }
        roots.sort_unstable();

        let (mut kept, mut evicted) =
            (vec![HashSet::new(); projects.len()], vec![Vec::new(); projects.len()]);
        let (mut bytes, mut is_full, max_bytes) = (0, false, self.settings.max_bytes);
        for (Reverse(used), index, id) in roots {
            let (project, kept) = (&projects[index], &mut kept[index]);
            let Some(root) = project.root(id)? else { continue };
            let needs: u64 = project.bytes_of(root.packs.iter().filter(|pack| !kept.contains(*pack)));
            let is_stale = Timestamp::now()
                .duration_since(used)
                .try_into()
                .is_ok_and(|idle: Duration| idle > self.settings.retention);
            // A loser stays for a while, in case the winner is taken back before it is acknowledged.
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
        for ((project, kept), evicted) in projects.iter().zip(kept).zip(evicted) {
            collected.evicted += evicted.len();
            project.state_of(Fact::Dropped, evicted)?;
            collected.freed_bytes += self.sweep(project, &kept, is_deep)?;
            collected.bytes += project.bytes();
        }
        self.stored_bytes.store(collected.bytes, Ordering::Relaxed);
        Ok(collected)
    }

    /// Returns the bytes that it freed.
    fn sweep(&self, project: &Project, kept: &HashSet<Id>, is_deep: bool) -> Result<u64> {
        let grace = self.settings.grace;
        // These condemnations are older than the sync that follows, so it shows every root that relies on them.
        let mut due = project.condemned_before(grace / 6);
        due.retain(|pack| !kept.contains(pack));
        if !due.is_empty() {
            project.sync()?;
            for (_, id) in project.uses()? {
                project.root(id)?.iter().flat_map(|root| &root.packs).for_each(|pack| _ = due.remove(pack));
            }
        }
        let freed = project.bytes_of(due.iter());
        project.state_of(Fact::Dropped, due.iter().copied().collect())?;
        due.iter().try_for_each(|pack| project.delete_pack(*pack))?;

        let strays = if is_deep { project.stray_packs()? } else { Vec::new() };
        let mut unused = project.usable_packs();
        unused.extend(strays);
        unused.retain(|pack| !kept.contains(pack) && pack.age() > grace);
        project.state_of(Fact::Condemned, unused)?;
        project.forget(self.settings.retention.max(CHARTED)).map(|()| freed)
    }
}
