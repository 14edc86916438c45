//! What a run has used of its machine, and what the compiler cache has spared it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What some processes have used, with the descendants that they waited for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The time in user code and in the kernel, summed over all cores.
    pub processor_ms: u64,
    /// The most resident memory that any one of the processes had.
    pub peak_memory_bytes: u64,
}

impl Usage {
    /// Joins the usage of two sets of processes. `None` stands for an empty set.
    pub fn total(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first.into_iter().chain(second).reduce(|first, second| Self {
            processor_ms: first.processor_ms.saturating_add(second.processor_ms),
            peak_memory_bytes: first.peak_memory_bytes.max(second.peak_memory_bytes),
        })
    }
}

/// Counts the compilations that reached the compiler cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CompilerCacheUse {
    pub hits: u32,
    pub misses: u32,
    /// The compilations that failed, or whose result cannot be cached.
    pub uncacheable: u32,
}

impl fmt::Display for CompilerCacheUse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let hits = u64::from(self.hits);
        let all = hits + u64::from(self.misses) + u64::from(self.uncacheable);
        let Some(percent) = (hits * 100).checked_div(all) else {
            return out.write_str("no compilation went through it");
        };
        write!(out, "{hits} of {all} compilations hit ({percent}%)")?;
        if self.uncacheable > 0 {
            write!(out, ", {} failed or cannot be cached", self.uncacheable)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_add_up_and_peaks_do_not() {
        let usage = |processor_ms, peak_memory_bytes| Some(Usage { processor_ms, peak_memory_bytes });
        assert_eq!(Usage::total(usage(1, 30), usage(2, 20)), usage(3, 30));
        assert_eq!(Usage::total(None, usage(2, 20)), usage(2, 20));
        assert_eq!(Usage::total(None, None), None);
    }

    #[test]
    fn the_hit_rate_is_100_only_without_a_miss() {
        let shown = |hits, misses, uncacheable| CompilerCacheUse { hits, misses, uncacheable }.to_string();
        assert_eq!(shown(999, 1, 0), "999 of 1000 compilations hit (99%)");
        assert_eq!(shown(1, 0, 1), "1 of 2 compilations hit (50%), 1 failed or cannot be cached");
        assert_eq!(shown(0, 0, 0), "no compilation went through it");
    }
}
