//! SHA-256, the name of everything in the store.

use std::str::FromStr;
use std::{fmt, io};

// Without SHA instructions, this assembly hashes about half again as fast as the `sha2` crate.
use aws_lc_rs::digest::{self, Context, SHA256};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A SHA-256 digest. Text formats write it as `sha256:HEX`, and binary formats as its 32 bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a SHA-256 digest")]
pub struct InvalidDigest(String);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        // Unlike a `Hasher`, the one-shot function allocates nothing, which matters for many short inputs.
        Self::from_output(digest::digest(&SHA256, bytes.as_ref()))
    }

    fn from_output(output: digest::Digest) -> Self {
        Self(output.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    /// Reads `reader` to its end, and returns the content's digest and length.
    pub fn of_reader(reader: impl io::Read) -> io::Result<(Self, u64)> {
        let mut hasher = Hasher::default();
        let size = io::copy(&mut io::BufReader::with_capacity(128 << 10, reader), &mut hasher)?;
        Ok((hasher.finish(), size))
    }

    pub fn from_hex(text: &str) -> Result<Self, InvalidDigest> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| InvalidDigest(text.into()))
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl FromStr for Digest {
    type Err = InvalidDigest;

    fn from_str(text: &str) -> Result<Self, InvalidDigest> {
        Self::from_hex(text.strip_prefix("sha256:").ok_or_else(|| InvalidDigest(text.into()))?)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

/// Computes a [`Digest`] piece by piece.
pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest::from_output(self.0.finish())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The digest of a tree that serves as a layer of a root filesystem.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayerId(pub Digest);

/// Names a stack of layers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RootfsId(pub Digest);

impl RootfsId {
    /// Hashes the digests of `layers`, which are listed from the bottom up.
    pub fn of(layers: &[LayerId]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(b"repro-rootfs 1\n");
        for LayerId(digest) in layers {
            hasher.update(&digest.0);
        }
        Self(hasher.finish())
    }
}

/// Serializes a digest as hexadecimal digits without `sha256:`, as package indexes write it.
pub(crate) mod bare_hex {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Digest;

    pub fn serialize<S: Serializer>(digest: &Digest, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&digest.hex())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Digest, D::Error> {
        Digest::from_hex(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
