//! Orders a ref's commits as `git log --date-order` would.

use std::collections::{BinaryHeap, HashMap};

use super::{CommitRuns, RefHistory};

impl RefHistory {
    /// Returns the commits that have a counted run, the newest first. No commit comes after one of its known ancestors,
    /// and dates decide the rest. So running an old commit again does not move it.
    pub fn newest_first(&self) -> Vec<&CommitRuns> {
        let commits: Vec<&CommitRuns> = self.commits().filter(|at| at.counted().next().is_some()).collect();
        let positions: HashMap<&str, usize> = commits.iter().map(|at| at.sha.as_str()).zip(0..).collect();
        let nearest =
            |at: &&CommitRuns| at.ancestors().iter().find_map(|sha| positions.get(sha.as_str()).copied());
        let parents: Vec<Option<usize>> = commits.iter().map(nearest).collect();
        let mut children = vec![0_usize; commits.len()];
        for parent in parents.iter().flatten() {
            children[*parent] += 1;
        }
        // Commits often share a second. The one that was first tested last is then taken as the newer.
        let rank = |position: usize| {
            let at = commits[position];
            (at.time(), at.first_started(), &at.sha, position)
        };
        let mut ready: BinaryHeap<_> = (0..commits.len()).filter(|at| children[*at] == 0).map(rank).collect();
        let mut ordered = Vec::with_capacity(commits.len());
        while let Some((.., position)) = ready.pop() {
            ordered.push(commits[position]);
            if let Some(parent) = parents[position] {
                children[parent] -= 1;
                ready.extend((children[parent] == 0).then(|| rank(parent)));
            }
        }
        // Only records that lie can form a cycle. Their commits are still shown.
        let left: BinaryHeap<_> = (0..commits.len()).filter(|at| children[*at] > 0).map(rank).collect();
        ordered.extend(left.into_sorted_vec().iter().rev().map(|(.., position)| commits[*position]));
        ordered
    }
}
