//! Runs the tries, each under its own conditions, and keeps those that fail.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use repro_core::{Error, Host, Result, absent_as_none};
use repro_model::Outcome;

use super::setup::{self, SetupOutcome};
use super::subject::{FlakeOptions, FlakeOutcome, Setup, Subject, TryPlan, TryRunner};
use super::tally::{Tally, Try};
use crate::announce::announce_gaps;

/// How many busy threads share each core of a try. Half of all tries have none.
const LOADS: [u8; 4] = [0, 1, 0, 2];

pub fn flake(subject: &dyn Subject, options: &FlakeOptions) -> Result<FlakeOutcome> {
    let host = subject.host();
    announce_gaps(&host, subject.spec(), &[])?;
    let lease = host.store.lease()?;
    let setup = match setup::run(subject, &lease, options.from)? {
        SetupOutcome::Failed(result) => return Ok(FlakeOutcome::SetupFailed(result)),
        SetupOutcome::Done(setup) => Some(*setup),
        SetupOutcome::Empty => None,
    };
    let tally = run_all(subject, setup.as_ref(), options);
    // Each try that is kept has the setup's files and logs.
    let removed = setup.map_or(Ok(()), |setup| lease.remove_run(&setup.run.record.id));
    let tally = tally?;
    removed?;
    Ok(FlakeOutcome::Tried(tally))
}

fn run_all(subject: &dyn Subject, setup: Option<&Setup>, options: &FlakeOptions) -> Result<Tally> {
    let spec = subject.spec();
    let first_step = setup.map_or(setup::first_step(spec), |setup| setup.start.earlier_steps.len());
    let runner = &*subject.try_runner();
    options.reporter.tries_begin(first_step, &setup::name_of_step(spec, first_step));
    let interrupt = &subject.host().interrupt.child();
    let host = Host { reporter: options.reporter, interrupt, ..subject.host() };
    let tally = Mutex::new(Tally::new(first_step));
    let begun = AtomicU32::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| begun.fetch_add(1, Ordering::Relaxed));
        for index in indices.take_while(|index| *index < options.count && !interrupt.is_cancelled()) {
            let seed = options.first_seed.wrapping_add(index);
            // The other tries would most likely meet the same fault.
            let ended = run_one(runner, host, setup, seed).inspect_err(|_| interrupt.abort())?;
            if let Some(ended) = ended {
                let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
                options.reporter.try_ended(&ended);
                tally.add(ended);
            }
        }
        Ok::<_, Error>(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..options.jobs).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let mut tally = tally.into_inner().unwrap_or_else(PoisonError::into_inner);
    tally.tries.sort_by_key(|ended| ended.seed.wrapping_sub(options.first_seed));
    Ok(tally)
}

/// Returns `None` for a try that was interrupted, which says nothing about the job.
fn run_one(runner: &TryRunner, host: Host, setup: Option<&Setup>, seed: u32) -> Result<Option<Try>> {
    let available = repro_sandbox::available_cores().len();
    let (cores, load) = cores_and_load(seed, available.min(host.resources.cores.unwrap_or(available)));
    let result = runner(host, TryPlan { seed, cores, load, setup })?;
    let Some(record) = result.record else { return Ok(None) };
    let is_interrupted = result.result == Outcome::Cancelled && host.interrupt.is_cancelled();
    if is_interrupted || result.result == Outcome::Success {
        host.store.lease()?.remove_run(&record.id)?;
    } else if let Some(setup) = setup {
        for step in 0..setup.start.earlier_steps.len() {
            let [from, to] = [&setup.run.record.id, &record.id].map(|run| host.store.log_path(run, step));
            absent_as_none(fs_err::copy(from, to))?;
        }
    }
    Ok((!is_interrupted).then_some(Try { seed, cores, record, failed_step: result.failed_step }))
}

/// Successive seeds go through every pair in turn. They follow from the seed, so that it alone names a try.
fn cores_and_load(seed: u32, most: usize) -> (usize, u8) {
    let mut choices = vec![most, most / 2, 2.min(most), 1];
    choices.retain(|cores| *cores > 0);
    choices.sort_unstable_by(|left, right| right.cmp(left));
    choices.dedup();
    let seed = seed as usize;
    (choices[seed % choices.len()], LOADS[seed / choices.len() % LOADS.len()])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn sixteen_tries_have_every_number_of_cores_with_every_load() {
        let seen = |most| (1001..1017).map(|seed| cores_and_load(seed, most)).collect::<BTreeSet<_>>();
        let all = |cores: &[usize]| cores.iter().flat_map(|it| LOADS.map(|load| (*it, load))).collect();
        assert_eq!(seen(1), all(&[1]));
        assert_eq!(seen(3), all(&[1, 2, 3]));
        assert_eq!(seen(64), all(&[1, 2, 32, 64]));
    }
}
