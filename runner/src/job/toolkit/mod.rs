//! The services that `@actions/cache` and `@actions/artifact` talk to, answered from the store.

mod artifacts;
mod blobs;
mod cache;
mod tarball;
mod zipped;

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use repro_model::Found;
use repro_recorder::{LOCAL_HOST, LocalAnswer, LocalCall};
use serde_json::{Value, json};

use self::blobs::Blob;
use super::effects::Effects;
use super::state::Variables;
use super::{ActionStep, Inputs, Job, StepError, StepResult};
use crate::Result;

/// The limit on a request that is not an upload.
const MAX_REQUEST_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct Toolkit {
    /// An action has been told the address.
    pub is_offered: bool,
    /// Each one's number is its position, from 1.
    blobs: Vec<Blob>,
}

/// A request's JSON. Twirp lets a field have either of its two spellings.
struct Fields(Value);

impl Fields {
    fn of(call: &LocalCall) -> StepResult<Self> {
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

fn ok(value: Value) -> LocalAnswer {
    LocalAnswer::Json(200, value)
}

fn refusal(status: u16, code: &str, message: &str) -> LocalAnswer {
    LocalAnswer::Json(status, json!({"code": code, "msg": message, "message": message}))
}

impl Job<'_> {
    /// The variables by which an action finds the services. On the host's network there are none.
    pub(super) fn offer_toolkit(&mut self) -> Variables {
        self.toolkit.is_offered = self.recorder.is_some();
        let claims =
            json!({"scp": format!("Actions.Results:{}:{}", self.request.build().0, self.record.job)});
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
        let all = all.into_iter().chain(self.request.cache_mode().map(|mode| ("CACHE_MODE", mode)));
        all.filter(|_| self.toolkit.is_offered)
            .map(|(name, value)| (format!("ACTIONS_{name}"), value))
            .collect()
    }

    /// Answers the requests that are waiting.
    pub(super) fn serve_toolkit(&mut self, current: &mut Effects) -> Result<()> {
        while let Some(call) = self.recorder.and_then(|recorder| recorder.take_local_call()) {
            let (mut effects, limits, inputs) =
                (Effects::new(current.step), self.limits.for_step(None, true), Inputs::default());
            let mut step = ActionStep::new(self, &inputs, &mut effects, limits);
            let answer = step.route(&call).or_else(|fault| match fault {
                StepError::Failed(message) => {
                    step.warn(&message).map(|()| refusal(400, "invalid_argument", &message))
                }
                StepError::Stopped(_) => Ok(refusal(400, "canceled", "the job is ending")),
                other => Err(other),
            });
            call.answer(answer.map_err(StepError::into_error)?);
            current.absorb(effects);
        }
        Ok(())
    }
}

impl ActionStep<'_, '_> {
    fn route(&mut self, call: &LocalCall) -> StepResult<LocalAnswer> {
        let path: Vec<&str> = call.url().path().split('/').filter(|part| !part.is_empty()).collect();
        match (call.method(), path.as_slice()) {
            ("POST", ["twirp", "github.actions.results.api.v1.CacheService", method]) => {
                self.cache_v2(method, call)
            }
            ("POST", ["twirp", "github.actions.results.api.v1.ArtifactService", method]) => {
                self.artifact_service(method, &Fields::of(call)?)
            }
            (_, ["_apis", "artifactcache", rest @ ..]) => self.cache_v1(rest, call),
            ("PUT", ["blobs", number]) => self.blob(number)?.put(call),
            ("GET" | "HEAD", ["blobs", number]) => self.download(number),
            _ => Ok(unknown(call.url().path())),
        }
    }

    /// What the repeated run was told when it asked this, else what `look` finds. The record then has it.
    fn recall(
        &mut self,
        question: &Value,
        look: impl FnOnce(&mut Self) -> StepResult<Vec<Found>>,
    ) -> StepResult<Vec<Found>> {
        let question = self.job.log.masker.disguise(&question.to_string());
        let asked = self.job.inputs.lookups.get(&question).map_or(0, Vec::len);
        let repeat = self.request().repeat.filter(|repeat| repeat.is_sealed());
        let found = match repeat
            .map(|repeat| repeat.of.inputs.lookups.get(&question).and_then(|all| all.get(asked)))
        {
            Some(recorded) => recorded.cloned().unwrap_or_default(),
            None => look(self)?,
        };
        self.job.inputs.lookups.entry(question).or_default().push(found.clone());
        Ok(found)
    }
}

fn unknown(what: &str) -> LocalAnswer {
    refusal(404, "bad_route", &format!("repro does not serve {what}"))
}
