//! `repro export`

use repro_runner::Error;

use crate::args::{Export, Global};
use crate::failure::Exit;

pub fn run(_: &Global, _: &Export) -> Exit {
    Err(Error::input("`repro export` is not supported yet").into())
}
