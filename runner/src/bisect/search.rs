//! Searches among sets of changes. A change is only a number here, and an [`Oracle`] runs the cell.
//!
//! The changes stand in a row, and a binary search finds the shortest start of that row which is red. Its last change
//! is needed for the failure. If that one does not fail alone, the search goes on among those before it. Changes that
//! turn out to be testable only together become one group.

use std::collections::{BTreeSet, HashMap};

use repro_core::Result;

use super::line::Line;

pub type Set = BTreeSet<usize>;

/// Among more changes than this, pairs are not tried one by one.
const MAX_PAIRED: usize = 5;

#[derive(Debug, Clone, PartialEq)]
pub enum Answer {
    Green,
    Red,
    /// With the changes that a solver's complaint names.
    Untestable(Set),
}

pub trait Oracle {
    /// How many sets it can test at once.
    fn width(&self) -> usize;

    /// Tests the green end with each of these sets of changes. `may_be_last` says that a red one would end the search.
    fn test(&mut self, sets: &[Set], may_be_last: bool) -> Result<Vec<Answer>>;
}

/// The smallest set of changes that is red.
#[derive(Debug, PartialEq)]
pub struct Reduced {
    /// Without any one of these groups the cell is green. The changes of a group can only move together.
    pub culprits: Vec<Set>,
    /// The culprits cannot move without these, which do no harm by themselves.
    pub companions: Set,
}

pub struct Search<'o> {
    oracle: &'o mut dyn Oracle,
    answers: HashMap<Set, Answer>,
    /// The changes from each of these numbers on cost more to mix, so all before it are tried first.
    borders: Vec<usize>,
}

fn joined(base: &Set, groups: &[Set]) -> Set {
    base.iter().chain(groups.iter().flatten()).copied().collect()
}

fn pairs<T>(all: &[T]) -> impl Iterator<Item = [&T; 2]> {
    let all = if all.len() <= MAX_PAIRED { all } else { &[] };
    all.iter()
        .enumerate()
        .flat_map(|(index, first)| all[index + 1..].iter().map(move |second| [first, second]))
}

/// Joins the groups at these rising positions into one, where the last of them stood.
fn glue(groups: &mut Vec<Set>, positions: &[usize]) {
    let Some((last, others)) = positions.split_last() else { return };
    for position in others {
        let members = std::mem::take(&mut groups[*position]);
        groups[*last].extend(members);
    }
    groups.retain(|group| !group.is_empty());
}

impl<'o> Search<'o> {
    pub fn new(oracle: &'o mut dyn Oracle, borders: Vec<usize>) -> Self {
        Self { oracle, answers: HashMap::new(), borders }
    }

    fn ask_all(&mut self, sets: &[Set], may_be_last: bool) -> Result<Vec<Answer>> {
        let new: Vec<Set> = sets.iter().filter(|set| !self.answers.contains_key(*set)).cloned().collect();
        let answers = self.oracle.test(&new, may_be_last)?;
        self.answers.extend(new.into_iter().zip(answers));
        Ok(sets.iter().map(|set| self.answers[set].clone()).collect())
    }

    pub fn ask(&mut self, set: &Set) -> Result<Answer> {
        Ok(self.ask_all(std::slice::from_ref(set), true)?.remove(0))
    }

    /// Returns the position of the first group that makes `base` red. With all `groups` it must be red. Groups before
    /// that position may be joined on the way. `untestable_is_red` says what such a set counts as, if as anything.
    fn first_red(
        &mut self,
        base: &Set,
        groups: &mut Vec<Set>,
        untestable_is_red: Option<bool>,
    ) -> Result<usize> {
        let is_red = |answer: &Answer| match answer {
            Answer::Untestable(_) => untestable_is_red,
            other => Some(*other == Answer::Red),
        };
        let mut end = groups.len();
        loop {
            let mut line = Line::new(end, 1);
            for point in 1..end {
                if let Some(answer) = self.answers.get(&joined(base, &groups[..point])) {
                    line.note(point, is_red(answer));
                }
            }
            let mut tied = Vec::new();
            while tied.is_empty() {
                let mut points = line.next(self.oracle.width());
                let point_of = |border| groups.iter().take_while(|group| group.last() < Some(border)).count();
                let is_open = |point: &usize| {
                    (line.good + 1..line.bad).contains(point)
                        && !self.answers.contains_key(&joined(base, &groups[..*point]))
                };
                if let Some(border) = self.borders.iter().map(point_of).find(is_open)
                    && points.last() > Some(&border)
                {
                    points.retain(|point| *point < border);
                    points.push(border);
                }
                if points.is_empty() && line.bad - line.good == 1 {
                    return Ok(line.good);
                } else if points.is_empty() {
                    // The first of these makes the mix untestable, and the last makes it testable again.
                    tied = vec![line.good, line.bad - 1];
                }
                let sets: Vec<Set> = points.iter().map(|point| joined(base, &groups[..*point])).collect();
                for (point, answer) in points.into_iter().zip(self.ask_all(&sets, false)?) {
                    if matches!(answer, Answer::Untestable(_))
                        && untestable_is_red.is_none()
                        && let Some(position) = self.red_alone(base, &groups[line.good..line.bad])?
                    {
                        groups[..=line.good + position].rotate_right(1);
                        return Ok(0);
                    }
                    if let Answer::Untestable(named) = &answer
                        && untestable_is_red != Some(false)
                    {
                        let open = line.good..line.bad;
                        let named: Vec<usize> =
                            open.filter(|index| !groups[*index].is_disjoint(named)).collect();
                        if named.first().is_some_and(|first| *first < point) && named.last() >= Some(&point) {
                            tied = named;
                            break;
                        }
                    }
                    line.note(point, is_red(&answer));
                }
            }
            end = line.bad + 1 - tied.len();
            glue(groups, &tied);
        }
    }

    /// Tries the first of `groups` that has not yet been added to `base` by itself, and returns its position if that is red.
    ///
    /// Where libraries are built against each other, hardly any half of the row can be solved, and a single change often can.
    fn red_alone(&mut self, base: &Set, groups: &[Set]) -> Result<Option<usize>> {
        let mut sets = groups.iter().map(|group| base | group).enumerate();
        let Some((position, set)) = sets.find(|(_, set)| !self.answers.contains_key(set)) else {
            return Ok(None);
        };
        Ok((self.ask(&set)? == Answer::Red).then_some(position))
    }

    /// Finds a smallest red set. No change is green, and all of `groups` are red.
    pub fn reduce(&mut self, mut groups: Vec<Set>) -> Result<Reduced> {
        let mut needed = Set::new();
        self.answers.insert(Set::new(), Answer::Green);
        self.answers.insert(joined(&needed, &groups), Answer::Red);
        loop {
            let untestable_is_red = match self.ask(&needed)? {
                Answer::Red => return self.minimise(needed),
                Answer::Green => None,
                // What it lacks is found in the same way as a second culprit.
                Answer::Untestable(named) => {
                    let lacking: Vec<Set> =
                        groups.iter().filter(|group| !group.is_disjoint(&named)).cloned().collect();
                    let completed = joined(&needed, &lacking);
                    if self.ask(&completed)? == Answer::Red {
                        return self.minimise(completed);
                    }
                    Some(false)
                }
            };
            let position = self.first_red(&needed, &mut groups, untestable_is_red)?;
            needed.extend(&groups[position]);
            groups.truncate(position);
        }
    }

    /// Takes out of a red set what it does not need, and sorts the rest by their roles.
    fn minimise(&mut self, mut red: Set) -> Result<Reduced> {
        'smaller: loop {
            let mut culprits = Vec::new();
            let mut companions = Vec::new();
            for &change in &red {
                let rest = &red - &Set::from([change]);
                let is_within_green =
                    |(set, answer): (&Set, &Answer)| *answer == Answer::Green && rest.is_subset(set);
                let is_green = !self.answers.contains_key(&rest) && self.answers.iter().any(is_within_green);
                match if is_green { Answer::Green } else { self.ask(&rest)? } {
                    Answer::Red => {
                        red = rest;
                        continue 'smaller;
                    }
                    Answer::Green => culprits.push(Set::from([change])),
                    Answer::Untestable(_) => companions.push(change),
                }
            }
            let mut tied = Set::new();
            for pair in pairs(&companions).map(|pair| Set::from(pair.map(|change| *change))) {
                let rest = &red - &pair;
                match if pair.is_disjoint(&tied) { self.ask(&rest)? } else { continue } {
                    Answer::Red => {
                        red = rest;
                        continue 'smaller;
                    }
                    Answer::Green => {
                        tied.extend(&pair);
                        culprits.push(pair);
                    }
                    Answer::Untestable(_) => {}
                }
            }
            if culprits.is_empty() {
                return Ok(Reduced { culprits: vec![red], companions: Set::new() });
            }
            return Ok(Reduced { culprits, companions: &Set::from_iter(companions) - &tied });
        }
    }

    /// Takes as many of `groups` as stay green, where no change at all is green. Returns those that are held back.
    pub fn hold_back(&mut self, mut groups: Vec<Set>) -> Result<Vec<Set>> {
        let mut taken = Set::new();
        let mut held = Vec::new();
        while !groups.is_empty() && self.ask(&joined(&taken, &groups))? != Answer::Green {
            let position = self.first_red(&taken, &mut groups, Some(true))?;
            taken.extend(groups.drain(..position).flatten());
            held.push(groups.remove(0));
        }
        taken = joined(&taken, &groups);
        // A change may only have lacked one that came later, and a group may have a harmless member.
        loop {
            let small = held.iter().filter(|group| (2..=MAX_PAIRED).contains(&group.len()));
            let members = small.flatten().map(|change| Set::from([*change]));
            let together = pairs(&held).map(|[first, second]| first | second);
            let mut green = None;
            for more in held.iter().cloned().chain(members).chain(together) {
                if self.ask(&(&taken | &more))? == Answer::Green {
                    green = Some(more);
                    break;
                }
            }
            let Some(more) = green else { return Ok(held) };
            held = held.iter().map(|group| group - &more).filter(|group| !group.is_empty()).collect();
            taken.extend(more);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[derive(Debug, Default)]
    struct World {
        /// A set is red if it has all of one of these.
        faults: Vec<Set>,
        /// The first of each pair cannot move without the second.
        needs: Vec<(usize, usize)>,
        /// Whether the solver says what is in conflict.
        complains: bool,
        width: usize,
        tested: Vec<Set>,
    }

    impl World {
        fn answer(&self, set: &Set) -> Answer {
            match self.needs.iter().find(|(one, other)| set.contains(one) && !set.contains(other)) {
                Some(&(one, other)) => {
                    Answer::Untestable([one, other].into_iter().filter(|_| self.complains).collect())
                }
                None if self.faults.iter().any(|fault| fault.is_subset(set)) => Answer::Red,
                None => Answer::Green,
            }
        }
    }

    impl Oracle for World {
        fn width(&self) -> usize {
            self.width.max(1)
        }

        fn test(&mut self, sets: &[Set], _: bool) -> Result<Vec<Answer>> {
            self.tested.extend_from_slice(sets);
            Ok(sets.iter().map(|set| self.answer(set)).collect())
        }
    }

    fn singles(count: usize) -> Vec<Set> {
        (0..count).map(|change| [change].into()).collect()
    }

    fn reduce(world: &mut World, count: usize) -> Reduced {
        Search::new(world, Vec::new()).reduce(singles(count)).unwrap()
    }

    #[test]
    fn one_culprit_among_64_takes_seven_tests() {
        for culprit in 0..64 {
            let mut world = World { faults: vec![[culprit].into()], ..World::default() };
            assert_eq!(reduce(&mut world, 64).culprits, [[culprit].into()]);
            assert!(world.tested.len() <= 7, "{:?}", world.tested);
        }
    }

    #[test]
    fn a_likely_culprit_is_found_soon_among_changes_that_can_only_move_all_at_once() {
        let needs = (3..64).map(|change| (change, if change == 63 { 3 } else { change + 1 })).collect();
        let mut world = World { faults: vec![[2].into()], needs, ..World::default() };
        assert_eq!(reduce(&mut world, 64).culprits, [[2].into()]);
        assert!(world.tested.len() <= 6, "{:?}", world.tested);
    }

    #[test]
    fn roles_are_told_apart() {
        for complains in [false, true] {
            let roles = |fault: &[usize], needs: &[(usize, usize)]| {
                let faults = vec![fault.iter().copied().collect()];
                let found =
                    reduce(&mut World { faults, needs: needs.into(), complains, ..World::default() }, 16);
                format!("{:?} {:?}", found.culprits, found.companions)
            };
            assert_eq!(roles(&[3, 12], &[]), "[{3}, {12}] {}");
            assert_eq!(roles(&[0], &[(0, 15), (15, 0)]), "[{0, 15}] {}");
            assert_eq!(roles(&[7], &[(0, 15), (15, 0)]), "[{7}] {}");
            assert_eq!(roles(&[2], &[(2, 13)]), "[{2}] {13}");
            assert_eq!(roles(&[13], &[(13, 2)]), "[{13}] {2}");
            assert_eq!(roles(&[13], &[(2, 13)]), "[{13}] {}");
        }
    }

    #[test]
    fn costly_changes_are_mixed_only_if_the_others_are_green() {
        let mut world = World { faults: vec![[3].into()], ..World::default() };
        Search::new(&mut world, vec![4]).reduce(singles(40)).unwrap();
        assert!(world.tested.iter().flatten().all(|change| *change < 4), "{:?}", world.tested);
    }

    #[test]
    fn only_what_cannot_be_green_is_held_back() {
        for complains in [false, true] {
            let held = |faults: &[&[usize]], needs: &[(usize, usize)]| {
                let faults = faults.iter().map(|fault| fault.iter().copied().collect()).collect();
                let mut world = World { faults, needs: needs.into(), complains, ..World::default() };
                joined(&Set::new(), &Search::new(&mut world, Vec::new()).hold_back(singles(12)).unwrap())
            };
            assert_eq!(held(&[], &[]), [].into());
            assert_eq!(held(&[&[4], &[2, 9]], &[]), [4, 9].into());
            assert_eq!(held(&[&[6]], &[(0, 11), (11, 0), (1, 10)]), [6].into());
            assert_eq!(held(&[&[8]], &[(3, 8)]), [3, 8].into());
            assert_eq!(held(&[&[3]], &[(3, 8)]), [3].into());
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn what_is_found_is_red_and_what_is_taken_is_green(
            faults in prop::collection::vec(prop::collection::btree_set(0..20usize, 1..3), 1..3),
            needs in prop::collection::vec((0..20usize, 0..20usize), 0..5),
            complains: bool,
            width in 1..4usize,
        ) {
            let mut world = World { faults, needs, complains, width, tested: Vec::new() };
            let found = reduce(&mut world, 20);
            let red = joined(&found.companions, &found.culprits);
            prop_assert_eq!(world.answer(&red), Answer::Red);
            for change in &red {
                prop_assert_ne!(world.answer(&(&red - &Set::from([*change]))), Answer::Red);
            }
            let held = Search::new(&mut world, Vec::new()).hold_back(singles(20)).unwrap();
            let taken = &Set::from_iter(0..20) - &joined(&Set::new(), &held);
            prop_assert_eq!(world.answer(&taken), Answer::Green);
            for group in &held {
                prop_assert_ne!(world.answer(&(&taken | group)), Answer::Green);
            }
        }
    }
}
