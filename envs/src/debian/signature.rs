//! Checks that Debian signed an `InRelease` file.

use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use pgp::types::KeyDetails;

/// The archive, security and release keys of Debian 11, 12 and 13. A key in `keys.asc` counts only
/// if it is listed here.
const FINGERPRINTS: [&str; 9] = [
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

fn pinned_keys() -> Vec<SignedPublicKey> {
    let (keys, _) =
        SignedPublicKey::from_string_many(include_str!("keys.asc")).expect("the keys are well formed");
    keys.flatten().filter(|key| FINGERPRINTS.contains(&format!("{:X}", key.fingerprint()).as_str())).collect()
}

/// The signed text, if a pinned key or one of its subkeys signed it.
pub fn verified_text(in_release: &[u8]) -> Result<String, &'static str> {
    let (message, _) =
        CleartextSignedMessage::from_armor(in_release).map_err(|_| "it is not a signed message")?;
    let signed_by = |key: &SignedPublicKey| {
        let mut subkeys = key.public_subkeys.iter();
        message.verify(key).is_ok()
            || subkeys.any(|subkey| {
                message.verify(subkey).is_ok() && subkey.verify_bindings(&key.primary_key).is_ok()
            })
    };
    if !pinned_keys().iter().any(signed_by) {
        return Err("it has no valid signature from Debian's archive keys");
    }
    Ok(message.signed_text().replace("\r\n", "\n") + "\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_pinned_key_is_at_hand() {
        assert_eq!(super::pinned_keys().len(), super::FINGERPRINTS.len());
    }
}
