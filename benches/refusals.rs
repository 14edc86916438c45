//! How quickly hostile workflows are refused.

#[path = "../tests/support/hostile.rs"]
mod hostile;

use crate::measure::once;
use crate::{project, repro};

pub fn run() {
    println!("\n| Workflow | Time | Peak memory |\n|---|---|---|");
    for (name, workflow, message) in hostile::workflows() {
        let sample = once(&mut repro(project(&workflow).path(), "cells"), 2, message);
        println!("| {name} | {:.0} ms | {:.0} MB |", sample.milliseconds, sample.peak_megabytes);
    }
}
