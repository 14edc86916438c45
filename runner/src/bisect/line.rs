//! A binary search along a line of points, some of which cannot be tested.

use std::collections::BTreeSet;

/// Point 0 is green, and the last one is red.
pub struct Line {
    /// The last point that is known to be green, and the first that is known to be red.
    pub good: usize,
    pub bad: usize,
    untestable: BTreeSet<usize>,
    /// How many more points may be tried in between untestable ones. Most often those are untestable too.
    guesses: usize,
}

impl Line {
    pub fn new(last: usize, guesses: usize) -> Self {
        Self { good: 0, bad: last, untestable: BTreeSet::new(), guesses }
    }

    /// Notes whether a point is red. `None` means that it cannot be tested. Points that were tested together must
    /// come in rising order.
    pub fn note(&mut self, point: usize, is_red: Option<bool>) {
        if self.good < point && point < self.bad {
            match is_red {
                Some(true) => self.bad = point,
                Some(false) => self.good = point,
                None => _ = self.untestable.insert(point),
            }
        }
    }

    /// Returns up to `width` points to test next, in rising order. There are none once the search is over.
    pub fn next(&mut self, width: usize) -> Vec<usize> {
        let within = self.untestable.iter().copied().filter(|point| (self.good..self.bad).contains(point));
        let known: Vec<usize> = [self.good].into_iter().chain(within).chain([self.bad]).collect();
        let mut gaps: Vec<&[usize]> = known.windows(2).filter(|gap| gap[1] - gap[0] > 1).collect();
        let is_outer = |gap: &&[usize]| gap[0] == self.good || gap[1] == self.bad;
        let mut width = width;
        if gaps.iter().any(is_outer) {
            gaps.retain(is_outer);
        } else {
            width = width.min(self.guesses);
            self.guesses -= width;
        }
        let Some(&[from, to]) = gaps.into_iter().max_by_key(|gap| gap[1] - gap[0]) else { return Vec::new() };
        let count = width.min(to - from - 1);
        (1..=count).map(|index| from + (to - from) * index / (count + 1)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches a line such as `gg?rr`, and returns where it ends and how many rounds that took.
    fn search(points: &str, width: usize, guesses: usize) -> (usize, usize, usize) {
        let mut line = Line::new(points.len() - 1, guesses);
        let mut rounds = 0;
        while let next @ [_, ..] = &line.next(width)[..] {
            rounds += 1;
            for &point in next {
                let letter = points.as_bytes()[point];
                line.note(point, (letter != b'?').then_some(letter == b'r'));
            }
        }
        (line.good, line.bad, rounds)
    }

    #[test]
    fn each_round_divides_the_line() {
        for first in 1..=64 {
            let points = "g".repeat(first) + &"r".repeat(65 - first);
            assert_eq!(search(&points, 1, 0), (first - 1, first, 6));
            assert_eq!(search(&points, 3, 0), (first - 1, first, 3));
        }
    }

    #[test]
    fn untestable_points_are_gone_around() {
        for (points, guesses, expected) in [
            ("gg????grrr", 0, (6, 7)),
            ("ggr?????rr", 0, (1, 2)),
            ("ggg???rrrr", 8, (2, 6)),
            ("g?gr?????r", 8, (2, 3)),
            ("gr", 8, (0, 1)),
        ] {
            let (good, bad, _) = search(points, 1, guesses);
            assert_eq!((good, bad), expected, "{points}");
        }
    }
}
