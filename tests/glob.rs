//! `hashFiles` and path patterns, beside the real `@actions/glob`.

use std::os::unix::fs::symlink;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::files::snapshot;
use crate::support::{Project, WORKFLOW, workflow};

const NAMES: [&str; 10] = ["a", "b", "ab", "a.txt", "b.txt", "A.TXT", ".a", "a b", "é.txt", "{a,b}"];
const WILD: [&str; 10] = ["*", "**", "**", "*.txt", "a*", "?", "[ab]", "[!a]*", ".*", "*b*"];

/// A script that gives the library's hash and matches for each case. It gives `null` if a pattern starts with a path
/// through a file: the library fails there, and `repro` matches nothing.
const ORACLE: &str = r"
import * as glob from '@actions/glob';
import fs from 'fs';
import path from 'path';
const answers = [];
for (const patterns of JSON.parse(fs.readFileSync('cases.json'))) {
    const options = {followSymbolicLinks: false};
    const found = await (await glob.create(patterns, options)).glob().catch(error => error);
    if (found.code === 'ENOTDIR') {
        answers.push(null);
        continue;
    }
    const files = found.filter(file => !fs.lstatSync(file).isDirectory()).map(file => path.relative('.', file));
    answers.push({hash: await glob.hashFiles(patterns, process.cwd(), options), files});
}
fs.appendFileSync(process.env.GITHUB_OUTPUT, `answers=${JSON.stringify(answers)}\n`);
";

fn grow(project: &Project, folder: &str, depth: u32, random: &mut Rng) {
    project.write(&format!("{folder}/z"), folder);
    for name in NAMES {
        let path = format!("{folder}/{name}");
        match random.u32(..10) {
            0..3 if depth > 0 => grow(project, &path, depth - 1, random),
            0..6 => drop(project.write(&path, &path)),
            6 => symlink("z", project.root.join(path)).unwrap(),
            _ => {}
        }
    }
}

fn patterns(root: &str, random: &mut Rng) -> String {
    let line = |number: u32| {
        let sign = if number > 0 && random.bool() { "!" } else { "" };
        let end = if random.u32(..8) == 0 { "/" } else { "" };
        let parts =
            (0..random.u32(1..4)).map(|_| random.choice([WILD, WILD, NAMES]).unwrap()[random.usize(..10)]);
        format!("{sign}{root}/{}{end}", parts.collect::<Vec<_>>().join("/"))
    };
    (0..3).map(line).take(1 + root.len() % 3).collect::<Vec<_>>().join("\n")
}

#[test]
fn hashes_and_matches_are_those_of_the_library() {
    let project = Project::empty();
    let mut random = Rng::with_seed(7);
    let mut cases = Vec::new();
    // A root's length sets the number of patterns.
    for root in (1..=6).map(|length| "t".repeat(length)) {
        grow(&project, &root, 3, &mut random);
        cases.extend((0..25).map(|_| patterns(&root, &mut random)));
    }
    let hashes = cases.iter().map(|case| format!("${{{{ hashFiles('{}') }}}}", case.replace('\n', "', '")));
    let job = format!(
        r#"outputs: {{answers: "${{{{ steps.real.outputs.answers }}}}", ours: "${{{{ steps.real.outputs.ours }}}}"}}
steps:
  - uses: actions/checkout@v4
  - id: real
    run: npm install --no-audit @actions/glob@0.7.0 && node oracle.mjs && echo "ours=$OURS" >> $GITHUB_OUTPUT
    env: {{OURS: {}}}"#,
        json!(hashes.collect::<Vec<_>>().join(","))
    );
    project
        .write(WORKFLOW, workflow(&job))
        .write("oracle.mjs", ORACLE)
        .write("cases.json", json!(cases).to_string());
    let outputs = project.build("--json").code(0).json()["cells"][0]["outputs"].take();
    let answers: Vec<Value> = serde_json::from_str(outputs["answers"].as_str().unwrap()).unwrap();
    assert!(answers.iter().filter(|answer| answer["files"][0].is_string()).count() > cases.len() / 2);

    let ours: Vec<&str> = outputs["ours"].as_str().unwrap().split(',').collect();
    assert_eq!([answers.len(), ours.len()], [cases.len(); 2]);
    for (number, ((case, answer), hash)) in cases.iter().zip(answers).zip(ours).enumerate() {
        if answer.is_null() {
            continue;
        }
        assert_eq!(answer["hash"], hash, "{case}");
        let copy = project.root.join(format!("copy-{number}"));
        let paths = shlex::try_join(case.lines()).unwrap();
        std::fs::create_dir(&copy).unwrap();
        project.repro(&format!("cache save --key {number}. {paths}"));
        project.repro(&format!("-C copy-{number} cache restore --key {number}. {paths}"));
        let mut restored: Vec<_> = snapshot(&copy).into_iter().map(|(path, _)| path).collect();
        restored.retain(|path| !copy.join(path).is_dir());
        let mut expected: Vec<std::path::PathBuf> = serde_json::from_value(answer["files"].clone()).unwrap();
        expected.sort();
        assert_eq!(restored, expected, "{case}");
    }
}
