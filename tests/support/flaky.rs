//! A front for a server on loopback, which fails in the ways that outside services do.
//!
//! It writes HTTP by hand, since a library would not send half of a body.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use reqwest::blocking::Client;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// Status 429, with this many seconds in `Retry-After` and the JSON body of a registry.
    Limit(u32),
    /// Status 503.
    Unavailable,
    /// Status 404.
    Lose,
    /// Status 302, to the same file at another path.
    Redirect,
    /// Half of the body, and then the end of the connection.
    Cut,
    /// Half of the body, and then silence.
    Stall,
    Corrupt,
}

/// The paths to which [`Fault::Redirect`] leads start with this.
const MOVED: &str = "/moved";

#[derive(Default)]
struct State {
    /// Pairs a part of a path with the faults that the next requests for such a path get.
    faults: Vec<(String, VecDeque<Fault>)>,
    requests: Vec<String>,
}

pub struct Flaky {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Flaky {
    /// Starts a front for the server at `real`. It serves as an HTTP proxy too, which sends every host's requests there.
    pub fn before(real: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let front = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let client =
            Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap();
        let handler = Handler { real: real.into(), client, state: front.state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let handler = handler.clone();
                std::thread::spawn(move || handler.answer(stream));
            }
        });
        front
    }

    /// Returns the front's `HOST:PORT`.
    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    /// Gives the next requests whose paths hold `part` these faults, in order, in place of any earlier ones.
    pub fn spoil(&self, part: &str, faults: &[Fault]) -> &Self {
        let mut state = self.state.lock().unwrap();
        state.faults.retain(|(known, _)| known != part);
        state.faults.push((part.into(), faults.iter().copied().collect()));
        self
    }

    /// Asserts that requests have met all the faults.
    #[track_caller]
    pub fn assert_spent(&self) {
        let faults = self.state.lock().unwrap().faults.clone();
        assert!(faults.iter().all(|(_, left)| left.is_empty()), "{faults:?}");
    }

    /// Returns what was requested since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

#[derive(Clone)]
struct Handler {
    real: String,
    client: Client,
    state: Arc<Mutex<State>>,
}

impl Handler {
    fn fault_for(&self, target: &str) -> Option<Fault> {
        let mut state = self.state.lock().unwrap();
        state.requests.push(target.into());
        state
            .faults
            .iter_mut()
            .filter(|(part, _)| target.contains(part))
            .find_map(|(_, left)| left.pop_front())
    }

    fn answer(&self, stream: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(&stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let Some((first, headers)) = head.split_first() else { return Ok(()) };
        let [method, target, _] = first.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
        let path = target.strip_prefix("http://").map_or(target, |rest| &rest[rest.find('/').unwrap()..]);
        let url = format!("{}{}", self.real, path.trim_start_matches(MOVED));
        let mut request = self.client.request(method.parse().unwrap(), url);
        for (name, value) in headers.iter().filter_map(|line| line.split_once(": ")) {
            request = request.header(name, value);
            if name.eq_ignore_ascii_case("content-length") {
                let mut body = vec![0; value.parse().unwrap()];
                reader.read_exact(&mut body)?;
                request = request.body(body);
            }
        }
        let send = |status: u16, headers: &str, length: usize, body: &[u8]| {
            let head = format!(
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n"
            );
            (&stream).write_all(&[head.as_bytes(), body].concat())
        };
        let fault = self.fault_for(target);
        match fault {
            Some(Fault::Limit(seconds)) => {
                let body = br#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your rate limit"}]}"#;
                return send(429, &format!("Retry-After: {seconds}\r\n"), body.len(), body);
            }
            Some(Fault::Unavailable) => return send(503, "", 0, b""),
            Some(Fault::Lose) => return send(404, "", 0, b""),
            Some(Fault::Redirect) => return send(302, &format!("Location: {MOVED}{path}\r\n"), 0, b""),
            _ => {}
        }
        let response = request.send().map_err(io::Error::other)?;
        let status = response.status().as_u16();
        let header = |name| Some(format!("{name}: {}\r\n", response.headers().get(name)?.to_str().ok()?));
        let kept: String =
            ["content-type", "location", "www-authenticate"].into_iter().filter_map(header).collect();
        let mut body: Vec<u8> = response.bytes().map_err(io::Error::other)?.into();
        let length = body.len();
        match fault {
            Some(Fault::Cut | Fault::Stall) => body.truncate(length / 2),
            Some(Fault::Corrupt) => body[length / 2] ^= 1,
            _ => {}
        }
        send(status, &kept, length, &body)?;
        if let Some(Fault::Stall) = fault {
            reader.read_to_end(&mut body)?;
        }
        Ok(())
    }
}
