//! Reads a step's log for people: its lines, their colours, its errors, and where some text stands in it.
//!
//! A log may have gigabytes, so all of this works on a stream. Lines end at line feeds, and count from 1.

mod blocks;
mod escapes;
mod outline;
mod search;
mod style;
mod window;

pub use self::blocks::write_plain;
pub use self::outline::Outline;
pub use self::search::{Hit, search};
pub use self::window::{Line, read_lines};

#[cfg(test)]
mod tests;
