//! The services that `@actions/cache` and `@actions/artifact` talk to, answered from the store.

mod artifacts;
mod blobs;
mod cache;
mod tarball;
mod zipped;

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use repro_core::{Result, StepError, StepResult};
use repro_model::Found;
use repro_recorder::{LOCAL_HOST, LocalRequest, LocalResponse};
use serde_json::{Value, json};

use self::blobs::Blobs;
use crate::caches::Caches;
use crate::context::JobContext;
use crate::effects::Effects;
use crate::handler::StepContext;
use crate::state::Variables;

/// The limit on a request that is not an upload.
const MAX_REQUEST_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct Toolkit {
    /// An action has been told the address.
    pub is_offered: bool,
    blobs: Blobs,
}

/// The parts of the job that answer one request.
struct Service<'s, 'a> {
    job: JobContext<'a>,
    blobs: &'s mut Blobs,
    caches: &'s mut Caches<'a>,
    step: StepContext<'s, 'a>,
}

/// A request's JSON. Twirp lets a field have either of its two spellings.
struct Fields(Value);

impl Fields {
    fn of(call: &LocalRequest) -> StepResult<Self> {
        let value = serde_json::from_reader(std::io::BufReader::new((&call.body).take(MAX_REQUEST_BYTES)));
        value.map(Self).map_err(|cause| StepError::failed(format!("the request is not JSON: {cause}")))
    }

    fn get(&self, name: &str) -> &Value {
        let is_it = |key: &str| key.replace('_', "").eq_ignore_ascii_case(&name.replace('_', ""));
        self.0
            .as_object()
            .and_then(|all| all.iter().find(|(key, _)| is_it(key)))
            .map_or(&Value::Null, |(_, value)| value)
    }

    fn text(&self, name: &str) -> String {
        let value = self.get(name);
        value.as_str().map(String::from).or(value.as_number().map(ToString::to_string)).unwrap_or_default()
    }
}

fn ok(value: Value) -> LocalResponse {
    LocalResponse::Json(200, value)
}

fn refusal(status: u16, code: &str, message: &str) -> LocalResponse {
    LocalResponse::Json(status, json!({"code": code, "msg": message, "message": message}))
}

impl Toolkit {
    /// The variables by which an action finds the services. On the host's network there are none.
    pub fn offer(&mut self, job: JobContext) -> Variables {
        self.is_offered = job.recorder.is_some();
        let claims = json!({"scp": format!("Actions.Results:{}:{}", job.spec.build.0, job.run.job)});
        // Only this sandbox reaches the services, so the token proves nothing and has no signature.
        let token = [json!({"alg": "none"}), claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".")
            .concat();
        let address = format!("http://{LOCAL_HOST}/");
        let all = [
            ("RUNTIME_TOKEN", token),
            ("RESULTS_URL", address.clone()),
            ("CACHE_URL", address),
            ("CACHE_SERVICE_V2", "true".into()),
        ];
        let all = all.into_iter().chain(job.spec.cache.mode.clone().map(|mode| ("CACHE_MODE", mode)));
        all.filter(|_| self.is_offered).map(|(name, value)| (format!("ACTIONS_{name}"), value)).collect()
    }

    /// Answers a request on behalf of the step in the foreground.
    pub fn serve<'a>(
        &mut self,
        call: LocalRequest,
        job: JobContext<'a>,
        caches: &mut Caches<'a>,
        current: &mut StepContext<'_, 'a>,
    ) -> Result<()> {
        let mut effects = Effects::new(current.effects.step);
        // The request may come from a post step that runs after a cancellation.
        let limits = current.limits.outlasting_cancel();
        let step = StepContext { effects: &mut effects, limits, ..current.reborrow() };
        let mut service = Service { job, blobs: &mut self.blobs, caches, step };
        let answer = service.route(&call).or_else(|fault| match fault {
            StepError::Failed(message) => {
                service.step.warn(&message).map(|()| refusal(400, "invalid_argument", &message))
            }
            StepError::Stopped(_) => Ok(refusal(400, "canceled", "the job is ending")),
            other => Err(other),
        });
        call.answer(answer.map_err(StepError::into_error)?);
        current.effects.absorb(effects);
        Ok(())
    }
}

impl Service<'_, '_> {
    fn route(&mut self, call: &LocalRequest) -> StepResult<LocalResponse> {
        let path: Vec<&str> = call.url().path().split('/').filter(|part| !part.is_empty()).collect();
        match (call.method(), path.as_slice()) {
            ("POST", ["twirp", "github.actions.results.api.v1.CacheService", method]) => {
                self.cache_v2(method, call)
            }
            ("POST", ["twirp", "github.actions.results.api.v1.ArtifactService", method]) => {
                self.artifact_service(method, &Fields::of(call)?)
            }
            (_, ["_apis", "artifactcache", rest @ ..]) => self.cache_v1(rest, call),
            ("PUT", ["blobs", number]) => self.blobs.get(number)?.put(call),
            ("GET" | "HEAD", ["blobs", number]) => self.blobs.download(number, self.job),
            _ => Ok(unknown(call.url().path())),
        }
    }

    /// Has the job's inputs answer a question, for which they may call `ask`. The record then has the answer.
    fn recall(
        &mut self,
        question: &Value,
        mut ask: impl FnMut(&mut Self) -> StepResult<Vec<Found>>,
    ) -> StepResult<Vec<Found>> {
        let question = self.step.log.masker.disguise(&question.to_string());
        let index = self.step.consumed.lookups.get(&question).map_or(0, Vec::len);
        let found = self.job.inputs.recall(&question, index, &mut || ask(self))?;
        self.step.consumed.lookups.entry(question).or_default().push(found.clone());
        Ok(found)
    }
}

fn unknown(what: &str) -> LocalResponse {
    refusal(404, "bad_route", &format!("repro does not serve {what}"))
}
