//! Lets CI jobs in by the ID tokens that their platform signs, so that they need no stored secret.

mod claims;
mod keys;
mod trust;

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde::Deserialize;

use self::claims::Claims;
use self::keys::Keys;
pub use self::trust::{Provider, Trust, Trusts};
use crate::{Error, Result, Storage, Token};

/// The clocks of the issuer and of this server may differ by this many seconds.
const LEEWAY: u64 = 60;
const MAX_TOKEN_BYTES: usize = 16 << 10;

pub struct Verifier {
    trusts: Trusts,
    keys: Keys,
}

/// Whether a secret has the three parts of a JWT. The server's own tokens have no dots.
pub fn is_id_token(secret: &str) -> bool {
    secret.split('.').count() == 3
}

fn refused(why: impl std::fmt::Display) -> Error {
    Error::Unauthorized(format!("the ID token {why}"))
}

impl Verifier {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { trusts: Trusts::new(storage), keys: Keys::default() }
    }

    /// Checks an ID token, and returns what its job may do.
    pub fn check(&self, jwt: &str) -> Result<Token> {
        #[derive(Deserialize)]
        struct Unverified {
            iss: String,
        }
        if jwt.len() > MAX_TOKEN_BYTES {
            return Err(refused("is larger than 16 KiB"));
        }
        let malformed = |_| refused("is malformed, or is not signed");
        let header = jsonwebtoken::decode_header(jwt).map_err(malformed)?;
        // The unverified issuer only selects among the trusted ones. No address from a token is ever fetched.
        let Unverified { iss } = jsonwebtoken::dangerous::insecure_decode_claims(jwt).map_err(malformed)?;
        let all = self.trusts.current()?;
        let trusts: Vec<&Trust> = all.iter().filter(|trust| trust.issuer == iss).collect();
        if trusts.is_empty() {
            return Err(refused("is of an issuer that is not trusted: `repro trust add` adds one"));
        }
        if header.alg != Algorithm::RS256 {
            return Err(refused("is not signed with RS256"));
        }
        let key = self.keys.find(&iss, &header.kid.unwrap_or_default())?;
        let key = key.ok_or_else(|| refused("is signed with a key that its issuer does not publish"))?;
        let verify = |trusts: &[&Trust]| {
            let audiences =
                trusts.iter().flat_map(|trust| [trust.audience.clone(), format!("{}/", trust.audience)]);
            let mut validation = Validation::new(Algorithm::RS256);
            validation.leeway = LEEWAY;
            validation.validate_nbf = true;
            validation.set_required_spec_claims(&["iss", "aud", "exp"]);
            validation.set_issuer(&[&iss]);
            validation.set_audience(&Vec::from_iter(audiences));
            jsonwebtoken::decode::<Claims>(jwt, &key, &validation).map(|data| data.claims).map_err(explain)
        };
        let claims = verify(&trusts)?;
        // One repository may be trusted under several audiences, and another's audience must not do for it.
        let mut refusal = refused("is of a repository that is not trusted: `repro trust add` adds one");
        for trust in trusts.into_iter().filter(|trust| claims.is_of(trust)) {
            match verify(&[trust]) {
                Ok(claims) => {
                    return claims.token(trust).ok_or_else(|| refused("names no ref, event or job"));
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}

fn explain(error: jsonwebtoken::errors::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidSignature => refused("has a wrong signature"),
        ErrorKind::ExpiredSignature => refused("has expired"),
        ErrorKind::ImmatureSignature => refused("is not valid yet"),
        ErrorKind::InvalidAudience => refused("is for another audience than `repro trust add` was given"),
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
            refused(format!("has no valid `{name}`"))
        }
        _ => refused("is malformed"),
    }
}
