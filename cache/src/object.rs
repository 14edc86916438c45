//! An object that is open for reading, wherever the store has it.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use fs_err::File;

use crate::error::with_path;
use crate::packs::PackedObject;
use crate::sparse::{self, PIECE};

pub struct Object<'s>(Form<'s>);

enum Form<'s> {
    Loose(File),
    Packed(PackedObject<'s>),
}

impl From<File> for Object<'_> {
    fn from(file: File) -> Self {
        Self(Form::Loose(file))
    }
}

impl<'s> From<PackedObject<'s>> for Object<'s> {
    fn from(packed: PackedObject<'s>) -> Self {
        Self(Form::Packed(packed))
    }
}

impl Object<'_> {
    pub fn size(&self) -> io::Result<u64> {
        match &self.0 {
            Form::Loose(file) => Ok(file.metadata()?.len()),
            Form::Packed(packed) => Ok(packed.size()),
        }
    }

    /// Writes the content to a new file, and returns that file.
    pub fn copy_to(self, path: &Path) -> io::Result<File> {
        let mut copy = File::create_new(path)?;
        let copied = match self.0 {
            // Between two of std's own files the kernel copies, and shares blocks where the filesystem can.
            Form::Loose(mut file) => io::copy(file.file_mut(), copy.file_mut()).map(drop),
            Form::Packed(mut packed) => {
                // The buffer has a byte to spare, so that a small object ends with its first piece.
                let mut buffer = vec![0; PIECE.min(packed.size() as usize + 1)];
                sparse::copy(&mut packed, copy.file(), &mut buffer)
            }
        };
        copied.map(|()| copy).map_err(with_path(path))
    }

    /// Makes `path` lead to the content, for a reader that needs a file by name and does not change it.
    pub fn link_or_copy_to(self, path: &Path) -> io::Result<()> {
        match &self.0 {
            Form::Loose(file) => fs_err::os::unix::fs::symlink(file.path(), path),
            Form::Packed(_) => self.copy_to(path).map(drop),
        }
    }
}

impl Read for Object<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            Form::Loose(file) => file.read(buffer),
            Form::Packed(packed) => packed.read(buffer),
        }
    }
}

impl Seek for Object<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        match &mut self.0 {
            Form::Loose(file) => file.seek(target),
            Form::Packed(packed) => packed.seek(target),
        }
    }
}
