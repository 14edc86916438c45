//! Writes certificates in JKS, the format of Java's own list of CAs.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_STANDARD, Engine};

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
const PASSWORD: &str = "changeit";
/// The format hashes these words between the password and the content.
const SALT: &str = "Mighty Aphrodite";

pub fn keystore(pem: &str) -> Vec<u8> {
    let decode = |block: &str| {
        BASE64_STANDARD.decode(block.split('-').next()?.split_whitespace().collect::<String>()).ok()
    };
    let certificates: Vec<Vec<u8>> =
        pem.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(decode).collect();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("repro-{index}")));
        // The time at which the entry was made.
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate);
    }
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT.as_bytes(), &store].concat());
    [&store, checksum.as_ref()].concat()
}
