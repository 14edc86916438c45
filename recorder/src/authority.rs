//! The certificate authority that only sandboxes trust. Each store has its own.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use repro_cache::{Lease, Result};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ServerConfig, crypto};

pub struct Authority {
    /// The authority's certificate, in PEM.
    pub certificate: String,
    key: String,
    issued: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

fn parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "repro recorder");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

impl Authority {
    /// Only the first call on a store makes a key, so a run that fetches nothing pays for no cryptography.
    pub fn of_store(lease: &Lease) -> Result<Self> {
        let folder = lease.kept_directory("authority", "")?;
        let path = folder.join("authority.json");
        if !path.exists() {
            let key = KeyPair::generate().map_err(io::Error::other)?;
            let certificate = parameters().self_signed(&key).map_err(io::Error::other)?.pem();
            let mut staged = tempfile::NamedTempFile::new_in(folder)?;
            staged.write_all(&serde_json::to_vec(&(certificate, key.serialize_pem()))?)?;
            staged.as_file().sync_all()?;
            // If another process came first, its key stays, and is the one that is read below.
            staged.persist_noclobber(&path).ok();
        }
        let (certificate, key) = serde_json::from_slice(&fs_err::read(path)?)?;
        Ok(Self { certificate, key, issued: Mutex::default() })
    }

    /// Returns the TLS configuration of a server with this name or address. Its certificate is issued on first use.
    pub(crate) fn server(
        &self,
        name: &str,
    ) -> Result<Arc<ServerConfig>, Box<dyn std::error::Error + Send + Sync>> {
        let mut issued = crate::locked(&self.issued);
        if let Some(known) = issued.get(name) {
            return Ok(known.clone());
        }
        let key = KeyPair::generate()?;
        let mut own = CertificateParams::new([name.to_owned()])?;
        own.distinguished_name.push(DnType::CommonName, "a server, through repro's recorder");
        own.use_authority_key_identifier_extension = true;
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = own.signed_by(&key, &Issuer::new(parameters(), KeyPair::from_pem(&self.key)?))?;
        let server = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        Ok(issued.entry(name.into()).or_insert(server.into()).clone())
    }
}
