//! Keeps an answer until its client has read it: in memory while there is room, and otherwise in a file.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::bodies::spooled;
use crate::Result;

/// The memory that all answers may take together. Slow clients can fill it, and others then only lose some speed.
const ROOM_BYTES: usize = 96 << 20;

pub struct Answers(Arc<Semaphore>);

impl Default for Answers {
    fn default() -> Self {
        Self(Semaphore::new(ROOM_BYTES).into())
    }
}

/// A part of an answer. The connection holds it after the body has ended, so it holds its share of the room itself.
struct Part(Bytes, #[expect(dead_code, reason = "held until it is dropped")] Option<OwnedSemaphorePermit>);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Answers {
    /// Makes an answer of these parts, one after the other. It may block.
    pub fn of(&self, parts: Vec<Bytes>) -> Result<Response> {
        let length: usize = parts.iter().map(Bytes::len).sum();
        let room =
            u32::try_from(length).ok().and_then(|length| self.0.clone().try_acquire_many_owned(length).ok());
        let body = match room {
            Some(mut room) => {
                let with_room = |part: Bytes| Bytes::from_owner(Part(part.clone(), room.split(part.len())));
                let parts: Vec<Bytes> = parts.into_iter().map(with_room).collect();
                Body::from_stream(futures_util::stream::iter(parts.into_iter().map(Result::<_>::Ok)))
            }
            None => spooled(|out| Ok(parts.iter().try_for_each(|part| out.write_all(part))?))?,
        };
        Ok(([(CONTENT_LENGTH, length)], body).into_response())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_holds_its_room_until_it_is_read_and_is_the_same_without_room() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let answers = Answers(Semaphore::new(300_000).into());
        let parts = vec![Bytes::from(vec![1; 150_000]), Bytes::from(vec![2; 50_000])];
        let both = [(); 2].map(|()| answers.of(parts.clone()).unwrap());
        assert_eq!(answers.0.available_permits(), 100_000);
        for answer in both {
            let body = runtime.block_on(axum::body::to_bytes(answer.into_body(), usize::MAX));
            assert_eq!(body.unwrap(), parts.concat());
        }
        assert_eq!(answers.0.available_permits(), 300_000);
    }
}
