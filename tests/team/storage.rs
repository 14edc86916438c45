//! What the server keeps, and what it lets go.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::files::{fill, snapshot};
use crate::support::team::{Seaweed, Team, bytes_in, machine};
use crate::support::{Project, Run, wait_until};

fn changes_of_one_percent(s3: Option<&Seaweed>, bytes: usize) {
    let team = Team::start(s3, "");
    let first = machine();
    let tree = first.root.join("tree");
    let large = first.root.join("large/0/0");
    let files = bytes / 20_000;
    fill(&tree, 0..files, 20_000, 1);
    fill(&first.root.join("large"), 0..1, bytes, 2);
    let insert = || {
        let mut content = fs::read(&large).unwrap();
        let mut random = fastrand::Rng::with_seed(4);
        content.splice(bytes / 3..bytes / 3, std::iter::repeat_with(|| random.u8(..)).take(bytes / 1000));
        fs::write(&large, content).unwrap();
    };
    let changes: [(&str, &dyn Fn()); 2] =
        [("tree", &|| fill(&tree, (0..files).step_by(100), 20_000, 3)), ("large", &insert)];
    for (path, change) in changes {
        let save = |replica, key| {
            team.run(&first, replica, &format!("cache save --json --key {key} {path}")).code(0).json()
        };
        let stored = || if s3.is_some() { team.collect() } else { bytes_in(&team.host.root.join("storage")) };
        assert!(save(0, "old")["sent_bytes"].as_u64().unwrap() > bytes as u64);
        let before = stored();
        change();
        let sent = save(1, "new")["sent_bytes"].as_u64().unwrap();
        let grown = stored() - before;
        assert!(
            0 < grown && sent.max(grown) <= bytes as u64 * 3 / 100,
            "{path}: {sent} sent, {grown} stored"
        );
        let second = machine();
        team.run(&second, 0, &format!("cache restore --key absent --restore-key o --restore-key n {path}"))
            .says("`old`");
        team.run(&second, 0, &format!("cache restore --key new {path}")).code(0).says("Cache hit");
        assert!(snapshot(&second.root.join(path)) == snapshot(&first.root.join(path)));
    }
}

pub fn a_small_change_sends_and_stores_little(s3: Option<&Seaweed>) {
    changes_of_one_percent(s3, 60_000_000);
}

#[test]
#[ignore = "writes 20 GB"]
fn a_small_change_to_a_gigabyte_sends_and_stores_little() {
    changes_of_one_percent(None, 1_000_000_000);
    changes_of_one_percent(Some(&Seaweed::start()), 1_000_000_000);
}

/// Writes an entry's files. Some are the client's own, and one is shared with the other clients in the same round.
fn write_entry(machine: &Project, client: usize, round: usize) {
    fill(&machine.root.join("out/own"), 0..3, 30_000, (client * 1000 + round + 10) as u64);
    fill(&machine.root.join("out/common"), 0..1, 1_200_000, round as u64 % 3);
}

fn contents(machine: &Project) -> Vec<Vec<u8>> {
    ["own/0/0", "own/0/1", "own/0/2", "common/0/0"]
        .map(|path| fs::read(machine.root.join("out").join(path)).unwrap())
        .into()
}

pub fn killing_replicas_during_uploads_and_collection_loses_nothing(s3: Option<&Seaweed>) {
    let team = &Team::start(s3, "--grace 6s");
    let acknowledged = &Mutex::new(BTreeSet::new());
    let is_over = &AtomicBool::new(false);
    let machines = [(); 32].map(|()| machine());
    let each_machine = |work: &(dyn Fn(usize, &Project) + Sync), beside: &dyn Fn()| {
        std::thread::scope(|scope| {
            for (client, machine) in machines.iter().enumerate() {
                scope.spawn(move || work(client, machine));
            }
            beside();
        });
    };
    let save = |client, machine: &Project| {
        for round in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            write_entry(machine, client, round);
            let key = format!("{client}-{round}");
            let is_pushed = team
                .run(machine, client, &format!("cache save --json --key {key} out"))
                .code(0)
                .json()["pushed"]
                == true;
            // Removed entries leave packs to collect, whose chunks later saves may try to reuse.
            if round % 3 > 0 {
                team.run(machine, client, &format!("cache rm {key}"));
            } else if is_pushed {
                acknowledged.lock().unwrap().insert(key);
            }
        }
    };
    each_machine(&save, &|| {
        // Each replica in turn lives until it has deleted packs, while the other is killed again and again.
        let has_freed =
            |replica| team.log(replica).split("\"freed_bytes\":").skip(1).any(|rest| !rest.starts_with('0'));
        let kill_until_freed = |spared: usize| {
            (0..100).any(|kills| {
                std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(500..2500)));
                team.replace(1 - spared);
                kills >= 2 && has_freed(spared) && acknowledged.lock().unwrap().len() > 16
            })
        };
        let has_collected = kill_until_freed(0) && kill_until_freed(1);
        is_over.store(true, Ordering::Relaxed);
        assert!(has_collected, "{}", team.log(0));
    });

    let reader = machine();
    let model = machine();
    let listed = team.run(&reader, 0, "cache list --json").json();
    let listed: BTreeSet<String> =
        listed.as_array().unwrap().iter().map(|entry| entry["key"].as_str().unwrap().into()).collect();
    assert!(acknowledged.lock().unwrap().is_subset(&listed));
    for (replica, key) in listed.iter().enumerate() {
        team.run(&reader, replica, &format!("cache restore --key {key} out")).code(0).never_says("warning");
        let (client, round) = key.split_once('-').unwrap();
        write_entry(&model, client.parse().unwrap(), round.parse().unwrap());
        assert!(contents(&reader) == contents(&model), "{key}");
    }

    let race = |client, machine: &Project| {
        team.run(machine, client, "cache save --key raced out").code(0).never_says("warning");
    };
    each_machine(&race, &|| ());
    let winners = Mutex::new(BTreeSet::new());
    let read = |client, machine: &Project| {
        team.run(machine, client + 1, "cache restore --key raced out").code(0);
        winners.lock().unwrap().insert(contents(machine));
    };
    each_machine(&read, &|| ());
    assert_eq!(winners.into_inner().unwrap().len(), 1);
}

pub fn the_least_recently_used_is_evicted_and_its_packs_go(s3: Option<&Seaweed>) {
    let team = Team::start(s3, "--max-size 2500kB --grace 6s");
    let writer = machine();
    let reader = machine();
    let has = |key: &str| team.run(&reader, 0, "cache list").code(0).stdout.contains(key);
    for (seed, key) in (0..).zip(["first", "second", "third"]) {
        fill(&writer.root.join("out"), 0..1, 1_000_000, seed);
        team.run(&writer, 0, &format!("cache save --key {key} out")).code(0).says("The server has it too");
        team.run(&reader, 0, "cache restore --lookup-only --key first out").code(0);
        team.collect();
    }
    assert_eq!(["first", "second", "third"].map(has), [true, false, true]);
    wait_until(|| team.collect() < 2_100_000);
    assert!(s3.is_some() || bytes_in(&team.host.root.join("storage")) < 2_100_000);
    team.run(&reader, 1, "cache restore --key first out").code(0);
}

#[test]
fn what_nobody_uses_expires_and_the_log_stays_short() {
    let team = Team::start(None, "");
    let writer = machine();
    for key in 0..20 {
        team.run(writer.write("out", key.to_string()), key, &format!("cache save --key {key} out")).code(0);
    }
    let segments = || {
        walkdir::WalkDir::new(team.host.root.join("storage"))
            .into_iter()
            .flatten()
            .filter(|entry| entry.path().parent().unwrap().ends_with("log"))
            .count()
    };
    wait_until(|| (1..30).contains(&segments()));
    team.replace(0);
    let count = || team.run(&machine(), 0, "cache list --json").json().as_array().unwrap().len();
    assert_eq!(count(), 20);
    let _forgetful = team.command("serve --listen 127.0.0.1:0 --retention 1s --grace 1s").start();
    wait_until(|| count() == 0 && team.collect() == 0);
}
