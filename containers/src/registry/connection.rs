//! Requests to one repository of a registry, with the login that its challenges ask for.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use repro_core::http::network_error;
use repro_core::net::{Patience, Setback};
use repro_core::{Interrupt, USER_AGENT};
use repro_envs::NetworkError;
use repro_envs::image::MAX_DOCUMENT_BYTES;
use repro_model::root_cause;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, WWW_AUTHENTICATE};
use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const NO_ACCESS: &str = "the registry refuses access: the login is missing or wrong, or the name is";

static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

pub type NetworkResult<T> = Result<T, NetworkError>;

/// A user and a password.
pub type Login = (String, String);

#[derive(Clone)]
enum RegistryAuth {
    Anonymous,
    Basic(String, String),
    Bearer(String),
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn client_builder() -> ClientBuilder {
    Client::builder().user_agent(USER_AGENT).connect_timeout(CONNECT_TIMEOUT)
}

/// Blocks until `work` is done, and checks regularly whether the run was interrupted.
fn wait<T>(interrupt: &Interrupt, work: impl Future<Output = T>) -> NetworkResult<T> {
    let runtime = RUNTIME.as_ref().map_err(|cause| NetworkError::Refused(cause.to_string()))?;
    runtime.block_on(async {
        let mut work = std::pin::pin!(work);
        while !interrupt.is_cancelled() {
            if let Ok(done) = tokio::time::timeout(Duration::from_millis(50), &mut work).await {
                return Ok(done);
            }
        }
        Err(NetworkError::Refused("interrupted".into()))
    })
}

pub struct Connection {
    client: Client,
    /// The address of the registry's API, which ends with `/v2/`.
    root: Url,
    repository: String,
    login: Option<Login>,
    /// What the last challenge was answered with.
    granted: Mutex<RegistryAuth>,
    /// When a request last began, or took a piece of its body.
    progress: Arc<Mutex<Instant>>,
    interrupt: Interrupt,
}

impl Connection {
    pub fn new(
        root: Url,
        repository: &str,
        login: Option<Login>,
        interrupt: &Interrupt,
    ) -> Result<Self, String> {
        let client = client_builder().read_timeout(Patience::usual().silence()).build();
        let client = client.map_err(|cause| root_cause(&cause))?;
        Ok(Self {
            client,
            root,
            repository: repository.into(),
            login,
            granted: Mutex::new(RegistryAuth::Anonymous),
            progress: Mutex::new(Instant::now()).into(),
            interrupt: interrupt.clone(),
        })
    }

    fn send(&self, request: RequestBuilder, auth: &RegistryAuth) -> NetworkResult<Response> {
        let request = match auth {
            RegistryAuth::Anonymous => request,
            RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
            RegistryAuth::Bearer(token) => request.bearer_auth(token),
        };
        *locked(&self.progress) = Instant::now();
        let exchange = async {
            // `send` starts timers, so it must be called inside the runtime.
            let mut sent = std::pin::pin!(request.send());
            while locked(&self.progress).elapsed() < Patience::usual().silence() {
                if let Ok(done) = tokio::time::timeout(Duration::from_secs(1), &mut sent).await {
                    return done.map_err(|error| network_error(&error));
                }
            }
            Err(NetworkError::Connection("the registry is silent".into()))
        };
        wait(&self.interrupt, exchange)?
    }

    /// Returns the address of a path of the repository.
    pub fn url_of(&self, path: &str) -> NetworkResult<Url> {
        let url = format!("{}{}/{path}", self.root, self.repository);
        url.parse().map_err(|cause| NetworkError::Refused(format!("`{url}` is no address: {cause}")))
    }

    pub fn request(&self, method: Method, url: &Url) -> RequestBuilder {
        self.client.request(method, url.clone())
    }

    /// Makes a `PUT` of these pieces, which have `size` bytes in all.
    pub fn upload(
        &self,
        url: &Url,
        size: u64,
        pieces: impl Iterator<Item = io::Result<Vec<u8>>> + Send + 'static,
    ) -> NetworkResult<RequestBuilder> {
        // A timeout for reading would limit the whole upload, so only the time between pieces is limited.
        let client = client_builder().build().map_err(|cause| network_error(&cause))?;
        let progress = self.progress.clone();
        let pieces = futures_util::stream::iter(pieces.inspect(move |_| *locked(&progress) = Instant::now()));
        Ok(client.put(url.clone()).header(CONTENT_LENGTH, size).body(reqwest::Body::wrap_stream(pieces)))
    }

    /// Sends the request that `make` gives. It logs in for these `actions` when the registry asks, so also once a token
    /// has expired.
    pub fn exchange(
        &self,
        actions: &str,
        make: impl Fn() -> NetworkResult<RequestBuilder>,
    ) -> NetworkResult<Response> {
        let (client, request) = make()?.build_split();
        let request = request.map_err(|cause| network_error(&cause))?;
        // An upload may be sent to another server, which must not get the login.
        let is_own = request.url().origin() == self.root.origin();
        let known = if is_own { locked(&self.granted).clone() } else { RegistryAuth::Anonymous };
        let response = self.send(RequestBuilder::from_parts(client, request), &known)?;
        match self.answer_challenge(&response, actions)?.filter(|_| is_own) {
            Some(granted) => {
                *locked(&self.granted) = granted.clone();
                self.send(make()?, &granted)
            }
            None => Ok(response),
        }
    }

    /// Requests a path of the repository.
    pub fn get(&self, path: &str, accepted: &str) -> NetworkResult<Body> {
        let url = self.url_of(path)?;
        self.body_of(self.exchange("pull", || Ok(self.request(Method::GET, &url).header(ACCEPT, accepted)))?)
    }

    fn answer_challenge(&self, response: &Response, actions: &str) -> NetworkResult<Option<RegistryAuth>> {
        // A server that a blob is redirected to does not get to say where the login goes.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != self.root.origin() {
            return Ok(None);
        }
        let own = self.login.clone().map(|(user, password)| RegistryAuth::Basic(user, password));
        let headers = response.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let mut challenges =
            headers.filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok()).flatten();
        let Some(bearer) = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(own);
        };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let malformed = |what: &str| NetworkError::Refused(format!("the registry's login service {what}"));
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let mut url = realm.ok_or_else(|| malformed("has no address"))?;
        url.query_pairs_mut()
            .append_pair("scope", &format!("repository:{}:{actions}", self.repository))
            .extend_pairs(parameter("service").map(|service| ("service", service)));
        let _span = tracing::debug_span!("log_in").entered();
        let response = self.send(self.client.get(url), &own.unwrap_or(RegistryAuth::Anonymous))?;
        let answer = self.body_of(response).map_err(|fault| match fault {
            NetworkError::Busy { status, retry_after, .. } => NetworkError::Busy {
                status,
                retry_after,
                reason: "its login service is not available".into(),
            },
            other => other,
        })?;
        let answer: Value = serde_json::from_slice(&answer.document()?).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|name| answer[name].as_str());
        let token = tokens.find(|token| !token.is_empty()).ok_or_else(|| malformed("gave no token"))?;
        Ok(Some(RegistryAuth::Bearer(token.into())))
    }

    /// Returns the body of a success, or else what the registry says is wrong.
    pub fn body_of(&self, response: Response) -> NetworkResult<Body> {
        let status = response.status();
        let setback = Setback::of_answer(status, response.headers());
        let body = Body { response, chunk: Default::default(), interrupt: self.interrupt.clone() };
        if status.is_success() {
            return Ok(body);
        }
        let complaint: Value =
            serde_json::from_slice(&body.document().unwrap_or_default()).unwrap_or_default();
        let errors = complaint["errors"].as_array().into_iter().flatten();
        let said: Vec<&str> = errors.filter_map(|error| error["message"].as_str()).collect();
        let said = format!("{:.300}", said.join(", "));
        Err(match status.as_u16() {
            _ if setback.is_some() => NetworkError::new(setback, said),
            401 => NetworkError::Refused(NO_ACCESS.into()),
            _ if !said.is_empty() => NetworkError::Refused(format!("the registry says: {said}")),
            403 => NetworkError::Refused(NO_ACCESS.into()),
            other => NetworkError::Status(other),
        })
    }
}

/// Adapts a response to blocking reads.
pub struct Body {
    response: Response,
    chunk: io::Cursor<Vec<u8>>,
    interrupt: Interrupt,
}

impl Body {
    /// Reads all of a body that is small.
    pub fn document(self) -> NetworkResult<Vec<u8>> {
        let mut bytes = Vec::new();
        match self.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes) {
            Ok(size) if size as u64 > MAX_DOCUMENT_BYTES => Err(NetworkError::TooLarge(MAX_DOCUMENT_BYTES)),
            Ok(_) => Ok(bytes),
            Err(cause) => Err(NetworkError::Connection(cause.to_string())),
        }
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let next = wait(&self.interrupt, self.response.chunk()).map_err(io::Error::other)?;
            let Some(chunk) = next.map_err(|cause| io::Error::other(root_cause(&cause)))? else {
                return Ok(0);
            };
            self.chunk = io::Cursor::new(chunk.into());
        }
        self.chunk.read(buffer)
    }
}
