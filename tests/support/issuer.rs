//! An OpenID Connect issuer on loopback, which also stands in for the service that gives GitHub's jobs their tokens.
//! It signs by hand, so that the server's library is not tested against itself.

use std::process::Command;
use std::sync::{Arc, Mutex};

use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use tiny_http::Response;

use super::Run;
use super::server::Server;
use super::team::{PROJECT, Team};

pub const REQUEST_TOKEN: &str = "the-runners-request-token";

pub struct Key {
    pub id: String,
    pair: KeyPair,
}

pub fn encoded(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

impl Key {
    pub fn new(id: &str) -> Self {
        Self { id: id.into(), pair: KeyPair::generate(KeySize::Rsa2048).unwrap() }
    }

    pub fn sign(&self, claims: &Value) -> String {
        let header = json!({"typ": "JWT", "alg": "RS256", "kid": self.id});
        let message = format!("{}.{}", encoded(header.to_string()), encoded(claims.to_string()));
        let mut signature = vec![0; self.pair.public_modulus_len()];
        let random = aws_lc_rs::rand::SystemRandom::new();
        self.pair.sign(&RSA_PKCS1_SHA256, &random, message.as_bytes(), &mut signature).unwrap();
        format!("{message}.{}", encoded(signature))
    }

    fn published(&self) -> Value {
        let public = self.pair.public_key();
        let [n, e] =
            [public.modulus(), public.exponent()].map(|it| encoded(it.big_endian_without_leading_zero()));
        json!({"kty": "RSA", "alg": "RS256", "use": "sig", "kid": self.id, "n": n, "e": e})
    }
}

pub struct State {
    pub key: Key,
    /// The changes to the usual claims in the next tokens that jobs ask for. The last one stays.
    pub jobs: Vec<Value>,
    /// The tokens that jobs have got.
    pub issued: Vec<String>,
    pub requests: usize,
    url: String,
}

impl State {
    /// Returns the claims of a push to `main` in repository 42, with these changes. A null removes a claim.
    fn claims(&self, audience: &str, changes: &Value) -> Value {
        let now = jiff::Timestamp::now().as_second();
        let mut claims = json!({
            "iss": self.url, "aud": audience, "sub": "repo:team/app:ref:refs/heads/main", "iat": now, "nbf": now - 5,
            "exp": now + 3600, "repository": "team/app", "repository_id": "42", "ref": "refs/heads/main",
            "event_name": "push", "run_id": "1",
        });
        let all = claims.as_object_mut().unwrap();
        all.extend(changes.as_object().unwrap().clone());
        all.retain(|_, value| !value.is_null());
        claims
    }

    fn answer(&mut self, request: &tiny_http::Request) -> Option<Value> {
        self.requests += 1;
        let url = url::Url::parse(&format!("{}{}", self.url, request.url())).unwrap();
        let is_runner =
            request.headers().iter().any(|header| header.value == format!("Bearer {REQUEST_TOKEN}").as_str());
        match url.path() {
            "/.well-known/openid-configuration" => {
                Some(json!({"issuer": self.url, "jwks_uri": format!("{}/keys", self.url)}))
            }
            "/keys" => Some(json!({"keys": [{"kty": "unheard-of", "kid": "odd"}, self.key.published()]})),
            "/token" if is_runner => {
                let (_, audience) = url.query_pairs().find(|(name, _)| name == "audience")?;
                let changes = if self.jobs.len() > 1 { self.jobs.remove(0) } else { self.jobs[0].clone() };
                self.issued.push(self.key.sign(&self.claims(&audience, &changes)));
                Some(json!({"value": self.issued.last()}))
            }
            _ => None,
        }
    }
}

pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<State>>,
    _server: Server,
}

impl Issuer {
    pub fn start() -> Self {
        let state = State {
            key: Key::new("first"),
            jobs: vec![json!({})],
            issued: Vec::new(),
            requests: 0,
            url: String::new(),
        };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let server = Server::start(move |request| {
            let answer = shared.lock().unwrap().answer(&request);
            let status = if answer.is_some() { 200 } else { 403 };
            request.respond(Response::from_string(json!(answer).to_string()).with_status_code(status)).ok();
        });
        state.lock().unwrap().url.clone_from(&server.url);
        Self { url: server.url.clone(), state, _server: server }
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Has the team trust repository 42 for [`PROJECT`], at the address of its first replica. Returns the trust's id.
    pub fn trusted_by(&self, team: &Team, provider: &str) -> String {
        let options =
            format!("--project https://{PROJECT}.git --repository-id 42 --audience {}/", team.url(0));
        let mut add =
            team.command(&format!("trust add --json --provider {provider} --issuer {} {options}", self.url));
        add.finish().code(0).json()["id"].as_str().unwrap().into()
    }

    pub fn claims(&self, team: &Team, changes: Value) -> Value {
        self.state().claims(&team.url(0), &changes)
    }

    pub fn token(&self, team: &Team, changes: Value) -> String {
        let claims = self.claims(team, changes);
        self.state().key.sign(&claims)
    }

    /// Gives a command the variables of a job with `id-token: write`, and no other token.
    pub fn in_job<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{}/token?api-version=2.0", self.url));
        command.env("ACTIONS_ID_TOKEN_REQUEST_TOKEN", REQUEST_TOKEN).env_remove("REPRO_TOKEN")
    }
}
