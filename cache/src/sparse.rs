//! Writing files that keep their holes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

/// How much of a file is in memory at a time. A piece of this size that holds only zeros becomes a hole.
pub const PIECE: usize = 256 << 10;

/// Reads until `buffer` is full or the input ends.
pub fn fill<'a>(reader: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = 0;
    while length < buffer.len() {
        match reader.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(count) => length += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(&buffer[..length])
}

/// Writes the next piece of a file that is `offset` bytes long so far.
pub fn append(file: &File, offset: u64, piece: &[u8]) -> io::Result<()> {
    static ZEROS: [u8; PIECE] = [0; PIECE];
    if piece == ZEROS { file.set_len(offset + PIECE as u64) } else { file.write_all_at(piece, offset) }
}

/// Writes all that `reader` gives to an empty file.
pub fn copy(reader: &mut impl Read, file: &File, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = 0;
    while let piece @ [_, ..] = fill(reader, buffer)? {
        append(file, length, piece)?;
        length += piece.len() as u64;
    }
    Ok(())
}
