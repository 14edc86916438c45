//! What has happened to containers, networks and volumes, for clients that follow it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use jiff::Timestamp;

use crate::locked;

const MAX_KEPT: usize = 4096;

#[derive(Clone)]
pub struct Event {
    pub kind: &'static str,
    pub action: String,
    pub id: String,
    pub attributes: HashMap<String, String>,
    pub time: Timestamp,
}

#[derive(Default)]
pub struct Events {
    /// The latest events, each with its number. The first has 1.
    kept: Mutex<VecDeque<(u64, Event)>>,
    added: Condvar,
}

impl Events {
    pub fn add(&self, kind: &'static str, action: &str, id: &str, attributes: HashMap<String, String>) {
        let mut kept = locked(&self.kept);
        let number = kept.back().map_or(0, |(number, _)| *number) + 1;
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back((
            number,
            Event { kind, action: action.into(), id: id.into(), attributes, time: Timestamp::now() },
        ));
        self.added.notify_all();
    }

    /// Returns the events after the one numbered `last`, and moves that on. It waits at most `timeout` for the first.
    pub fn after(&self, last: &mut u64, timeout: Duration) -> Vec<Event> {
        let is_quiet =
            |kept: &mut VecDeque<(u64, Event)>| kept.back().is_none_or(|(number, _)| number == last);
        let Ok((kept, _)) = self.added.wait_timeout_while(locked(&self.kept), timeout, is_quiet) else {
            return Vec::new();
        };
        let new = kept.iter().filter(|(number, _)| number > last).map(|(_, event)| event.clone()).collect();
        *last = kept.back().map_or(0, |(number, _)| *number);
        new
    }
}
