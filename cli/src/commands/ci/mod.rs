//! `repro ci`

mod init;
mod results;
mod run;

pub use self::results::read_pins;
use crate::args::{Ci, Global};
use crate::failure::Exit;

pub fn run(global: &Global, command: &Ci) -> Exit {
    match command {
        Ci::Init(arguments) => init::run(global, arguments),
        Ci::Run => super::store::within_limit(|| run::run(global)),
    }
}
