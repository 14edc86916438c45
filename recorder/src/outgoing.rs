//! A response's body, which a thread fills.
//!
//! Its pieces and its end share one queue. http-body-util's channel has a queue for each, and loses the last piece
//! if the sender is dropped between the reader's polls of the two.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::{Body, Bytes, Frame};
use tokio::sync::mpsc;

/// Sends the pieces of a body. Sending an error cuts the connection.
pub type BodySender = mpsc::Sender<io::Result<Bytes>>;

pub struct Outgoing(mpsc::Receiver<io::Result<Bytes>>);

pub fn outgoing() -> (BodySender, Outgoing) {
    let (out, pieces) = mpsc::channel(2);
    (out, Outgoing(pieces))
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map_ok(Frame::data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_piece_arrives_however_its_sender_races_with_the_reader() {
        for _ in 0..300 {
            let (out, mut body) = outgoing();
            let mut context = Context::from_waker(std::task::Waker::noop());
            let sender = std::thread::spawn(move || out.try_send(Ok("last".into())).is_ok());
            let first = loop {
                if let Poll::Ready(frame) = Pin::new(&mut body).poll_frame(&mut context) {
                    break frame;
                }
            };
            assert!(sender.join().unwrap());
            assert_eq!(first.unwrap().unwrap().into_data().unwrap(), "last");
        }
    }
}
