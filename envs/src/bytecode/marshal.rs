//! Rewrites the bytecode files of Python 3.6 to 3.10, so that the same code gives the same bytes.
//!
//! Those versions write a constant such as `{None, ...}` in the order of its items' hashes, and some hashes
//! are addresses, which differ in each process. They also mark an object as shared if anything in the
//! compiling process refers to it. Here sets are sorted, and only what the file refers to is marked.
//! Later versions do the like themselves.

use std::ops::RangeInclusive;

/// The magic numbers that the files of 3.6 to 3.10 start with.
const VERSIONS: RangeInclusive<u16> = 3379..=3439;
/// Python 3.7 added flags to the header, and 3.8 a count of arguments to code objects.
const FIRST_WITH_FLAGS: u16 = 3392;
const FIRST_WITH_POSITIONAL_ONLY: u16 = 3410;
/// Python's own limit on the nesting of objects.
const MAX_DEPTH: usize = 2000;
/// Set in an object's type if a later `REFERENCE` may name the object.
const SHARED: u8 = 0x80;
const REFERENCE: u8 = b'r';
const FROZENSET: u8 = b'>';

/// The length of the header that a file with this magic number has.
pub fn header_length(magic: u16) -> usize {
    if magic < FIRST_WITH_FLAGS { 12 } else { 16 }
}

/// Rewrites the file in its canonical form. Returns `None` for a malformed file, or one of another version.
pub fn canonical(file: &[u8]) -> Option<Vec<u8>> {
    let magic = u16::from_le_bytes(*file.first_chunk()?);
    let (header, rest) = file.split_at_checked(header_length(magic)).filter(|_| VERSIONS.contains(&magic))?;
    let mut reader = Reader { magic, rest, objects: Vec::new(), shared: Vec::new() };
    let root = reader.object(0).filter(|_| reader.rest.is_empty())?;
    let numbers = vec![None; reader.objects.len()];
    let mut writer = Writer { objects: &reader.objects, numbers, count: 0, out: header.to_vec() };
    writer.object(root);
    Some(writer.out)
}

struct Object<'a> {
    kind: u8,
    parts: Vec<Part<'a>>,
    is_referred_to: bool,
}

#[derive(Clone, Copy)]
enum Part<'a> {
    Bytes(&'a [u8]),
    /// An index into the list of all objects.
    Object(usize),
}

struct Reader<'a> {
    magic: u16,
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    /// The objects by the number that the file refers to them with. One is `None` until it is complete.
    shared: Vec<Option<usize>>,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    /// Reads a little-endian count of this many bytes into `parts`.
    fn count(&mut self, width: usize, parts: &mut Vec<Part<'a>>) -> Option<u32> {
        let bytes = self.take(width)?;
        parts.push(Part::Bytes(bytes));
        Some(bytes.iter().rev().fold(0, |count, byte| count << 8 | u32::from(*byte)))
    }

    fn objects(&mut self, count: u32, depth: usize) -> Option<Vec<Part<'a>>> {
        (0..count).map(|_| self.object(depth + 1).map(Part::Object)).collect()
    }

    fn object(&mut self, depth: usize) -> Option<usize> {
        let first = self.take(1).filter(|_| depth < MAX_DEPTH)?[0];
        let kind = first & !SHARED;
        if kind == REFERENCE {
            let number = self.count(4, &mut Vec::new())?;
            let index = (*self.shared.get(number as usize)?)?;
            self.objects[index].is_referred_to = true;
            return Some(index);
        }
        let number = self.shared.len();
        if first & SHARED != 0 {
            self.shared.push(None);
        }
        let parts = self.parts(kind, depth)?;
        let index = self.objects.len();
        self.objects.push(Object { kind, parts, is_referred_to: false });
        if first & SHARED != 0 {
            self.shared[number] = Some(index);
        }
        Some(index)
    }

    fn parts(&mut self, kind: u8, depth: usize) -> Option<Vec<Part<'a>>> {
        let mut parts = Vec::new();
        let length = match kind {
            // None, False, True and Ellipsis.
            b'N' | b'F' | b'T' | b'.' => 0,
            // An integer, a float and a complex number.
            b'i' => 4,
            b'g' => 8,
            b'y' => 16,
            // A long integer has a signed count of digits, of two bytes each.
            b'l' => 2 * self.count(4, &mut parts)?.cast_signed().unsigned_abs() as usize,
            // Bytes, and the long and short kinds of text.
            b's' | b't' | b'u' | b'a' | b'A' => self.count(4, &mut parts)? as usize,
            b'z' | b'Z' => self.count(1, &mut parts)? as usize,
            // A short tuple, a tuple and a set.
            b')' | b'(' | FROZENSET => {
                let count = self.count(if kind == b')' { 1 } else { 4 }, &mut parts)?;
                let mut items = self.objects(count, depth)?;
                if kind == FROZENSET {
                    items.sort_by_cached_key(|item| self.flattened(*item));
                }
                parts.extend(items);
                0
            }
            // Code has counts and flags, eight objects, its first line's number, and its table of lines.
            b'c' => {
                let counts = if self.magic < FIRST_WITH_POSITIONAL_ONLY { 5 } else { 6 };
                parts.push(Part::Bytes(self.take(4 * counts)?));
                parts.extend(self.objects(8, depth)?);
                parts.push(Part::Bytes(self.take(4)?));
                parts.extend(self.objects(1, depth)?);
                0
            }
            _ => return None,
        };
        parts.push(Part::Bytes(self.take(length)?));
        Some(parts)
    }

    /// Returns the bytes of a part with each reference expanded, as a key to sort by.
    fn flattened(&self, part: Part) -> Vec<u8> {
        match part {
            Part::Bytes(bytes) => bytes.into(),
            Part::Object(index) => {
                let Object { kind, parts, .. } = &self.objects[index];
                [*kind].into_iter().chain(parts.iter().flat_map(|part| self.flattened(*part))).collect()
            }
        }
    }
}

struct Writer<'a> {
    objects: &'a [Object<'a>],
    /// For each shared object that is written, the number that refers to it.
    numbers: Vec<Option<u32>>,
    count: u32,
    out: Vec<u8>,
}

impl Writer<'_> {
    fn object(&mut self, index: usize) {
        if let Some(number) = self.numbers[index] {
            self.out.push(REFERENCE);
            self.out.extend(number.to_le_bytes());
            return;
        }
        let Object { kind, parts, is_referred_to } = &self.objects[index];
        self.out.push(if *is_referred_to { kind | SHARED } else { *kind });
        if *is_referred_to {
            self.numbers[index] = Some(self.count);
            self.count += 1;
        }
        for part in parts {
            match *part {
                Part::Bytes(bytes) => self.out.extend(bytes),
                Part::Object(index) => self.object(index),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::canonical;

    /// A file of Python 3.8.
    fn file(body: &[u8]) -> Vec<u8> {
        [b"\x55\x0d\r\n\0\0\0\0timesize", body].concat()
    }

    #[test]
    fn sets_are_sorted_and_only_what_is_referred_to_is_shared() {
        // Each is `({None, ("a",), "a"}, 7)`, in which both "a" are one object.
        let expected = file(b")\x02>\x03\0\0\0)\x01\xda\x01aNr\0\0\0\0i\x07\0\0\0");
        for body in [
            &b"\xa9\x02>\x03\0\0\0N\xda\x01a)\x01r\x01\0\0\0\xe9\x07\0\0\0"[..],
            b")\x02\xbe\x03\0\0\0\xa9\x01\xda\x01ar\x02\0\0\0Ni\x07\0\0\0",
        ] {
            assert_eq!(canonical(&file(body)).unwrap(), expected);
        }
        assert_eq!(canonical(&expected).unwrap(), expected);
    }

    #[test]
    fn other_versions_and_malformed_files_are_left_alone() {
        assert_eq!(canonical(b"\xa7\x0d\r\n\0\0\0\0timesizeN"), None);
        for body in [&b""[..], b"NN", b"\xa9\x01r\0\0\0\0", b"(\xff\xff\xff\xff", b"s\xff\xff\xff\xff"] {
            assert_eq!(canonical(&file(body)), None);
        }
    }

    fn constant() -> impl Strategy<Value = Vec<u8>> {
        let simple = prop_oneof![
            Just(b"N".to_vec()),
            any::<[u8; 4]>().prop_map(|number| [&b"i"[..], &number].concat()),
            "[a-c]{0,3}".prop_map(|text| [&[b'z', text.len() as u8][..], text.as_bytes()].concat()),
        ];
        simple.prop_recursive(3, 12, 3, |inner| {
            let tuple = |items: Vec<Vec<u8>>| [vec![b')', items.len() as u8], items.concat()].concat();
            prop::collection::vec(inner, 0..4).prop_map(tuple)
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_order_of_a_set_does_not_show(
            (items, shuffled) in prop::collection::vec(constant(), 0..6)
                .prop_flat_map(|items| (Just(items.clone()), Just(items).prop_shuffle())),
        ) {
            let set = |items: &[Vec<u8>]| file(&[vec![b'>', items.len() as u8, 0, 0, 0], items.concat()].concat());
            let sorted = canonical(&set(&items)).unwrap();
            prop_assert_eq!(sorted.len(), set(&items).len());
            prop_assert_eq!(Some(sorted), canonical(&set(&shuffled)));
        }
    }
}
