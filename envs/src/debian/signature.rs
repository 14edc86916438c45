//! Checks who signed an `InRelease` file.

use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use pgp::types::KeyDetails;

/// The archive, security and release keys of Debian 11, 12 and 13. A key in `files/` counts only if
/// it is listed here.
const DEBIAN: [&str; 9] = [
    "1F89983E0081FDE018F3CC9673A4F27B8DD47936",
    "AC530D520F2F3269F5E98313A48449044AAD5C5D",
    "A4285295FC7B1A81600062A9605C66F00D6C9793",
    "B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8",
    "05AB90340C0C5E797F44A8C8254CF3B5AEC0A8F0",
    "4D64FEC119C2029067D6E791F8D2585B8783D481",
    "04B54C3CDCA79751B16BC6B5225629DF75B188BD",
    "5E04A1E3223A19A20706E20F9904613D4CCE68C6",
    "41587F7DB8C774BCCF131416762F67A0B2C39DE4",
];

/// Ubuntu's archive keys of 2012 and 2018.
const UBUNTU: [&str; 2] =
    ["790BC7277767219C42C86F933B4FE6ACC0B21F32", "F6ECB3762474EDA9D21B7022871920D1991BC93C"];

#[derive(Clone)]
pub struct Keys {
    /// Describes these keys in messages.
    owner: &'static str,
    keys: Vec<SignedPublicKey>,
}

impl Keys {
    pub fn debian() -> Self {
        Self::pinned("Debian's archive keys", include_bytes!("files/debian-keys.asc"), &DEBIAN)
    }

    pub fn ubuntu() -> Self {
        Self::pinned("Ubuntu's archive keys", include_bytes!("files/ubuntu-keys.asc"), &UBUNTU)
    }

    fn pinned(owner: &'static str, file: &[u8], fingerprints: &[&str]) -> Self {
        let mut keys = Self::read(file).expect("the keys are well formed").keys;
        keys.retain(|key| fingerprints.contains(&format!("{:X}", key.fingerprint()).as_str()));
        Self { owner, keys }
    }

    /// Reads a file of public keys, armoured or not.
    pub fn read(file: &[u8]) -> Option<Self> {
        let keys: Vec<_> = SignedPublicKey::from_reader_many(file).ok()?.0.flatten().collect();
        (!keys.is_empty()).then_some(Self { owner: "the key that was given for it", keys })
    }

    /// Returns the signed text, if one of the keys or of their subkeys signed it.
    pub fn verified_text(&self, in_release: &[u8]) -> Result<String, String> {
        let (message, _) =
            CleartextSignedMessage::from_armor(in_release).map_err(|_| "it is not a signed message")?;
        let signed_by = |key: &SignedPublicKey| {
            let mut subkeys = key.public_subkeys.iter();
            message.verify(key).is_ok()
                || subkeys.any(|subkey| {
                    message.verify(subkey).is_ok() && subkey.verify_bindings(&key.primary_key).is_ok()
                })
        };
        if !self.keys.iter().any(signed_by) {
            return Err(format!("it has no valid signature from {}", self.owner));
        }
        Ok(message.signed_text().replace("\r\n", "\n") + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pinned_key_is_at_hand() {
        assert_eq!([Keys::debian().keys.len(), Keys::ubuntu().keys.len()], [DEBIAN.len(), UBUNTU.len()]);
    }
}
