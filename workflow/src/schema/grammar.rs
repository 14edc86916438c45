//! GitHub's workflow syntax, as data.

use super::Shape::{self, *};
use crate::expr::Scope;

const RUN: Scope = &["github", "inputs", "vars"];
const RUN_SECRETS: Scope = &["github", "inputs", "vars", "secrets"];
const CALL_OUTPUT: Scope = &["github", "inputs", "vars", "jobs"];
const NEEDS: Scope = &["github", "inputs", "vars", "needs"];
const JOB_IF: Scope = &["github", "inputs", "vars", "needs", "always", "cancelled", "failure", "success"];
const CELL: Scope = &["github", "inputs", "vars", "needs", "strategy", "matrix"];
const CELL_ENV: Scope = &["github", "inputs", "vars", "needs", "strategy", "matrix", "env"];
const CELL_SECRETS: Scope = &["github", "inputs", "vars", "needs", "strategy", "matrix", "secrets"];
const CREDENTIALS: Scope = &["github", "inputs", "vars", "needs", "strategy", "matrix", "env", "secrets"];
#[rustfmt::skip]
const RUNNER: Scope = &[
    "github", "inputs", "vars", "needs", "strategy", "matrix", "env", "job", "runner", "steps", "secrets",
];
#[rustfmt::skip]
const STEP: Scope = &[
    "github", "inputs", "vars", "needs", "strategy", "matrix", "env", "job", "runner", "steps", "secrets",
    "hashFiles",
];
#[rustfmt::skip]
const STEP_IF: Scope = &[
    "github", "inputs", "vars", "needs", "strategy", "matrix", "env", "job", "runner", "steps",
    "hashFiles", "always", "cancelled", "failure", "success",
];

/// Declares a record: the names of its required fields in brackets, then all of its fields.
macro_rules! record {
    ([$($required:literal),*] $($name:literal: $shape:expr),* $(,)?) => {
        super::Record { required: &[$($required),*], fields: &[$(($name, $shape)),*] }
    };
}

const NAMES: Shape = Either(&[Name, List(&Name)]);
const PAIRS: Shape = Either(&[Map(&Text), Nothing]);

pub static WORKFLOW: super::Record = record! { ["jobs"]
    "name": Text,
    "description": Text,
    "run-name": Within(RUN, &Text),
    "on": Either(&[Word(EVENTS), List(&Lenient(&Word(EVENTS))), Record(&TRIGGERS)]),
    "env": Within(RUN_SECRETS, &PAIRS),
    "defaults": Record(&record! { [] "run": Record(&RUN_DEFAULTS) }),
    "permissions": PERMISSIONS,
    "concurrency": Within(RUN, &CONCURRENCY),
    "cache-mode": CACHE_MODE,
    "jobs": Map(&Keyed("a job needs `runs-on` or `uses`", &[("runs-on", &JOB), ("uses", &CALL)])),
};

const ACTIVITY: Shape = Lenient(&Either(&[Record(&record! { [] "types": NAMES }), Nothing]));
const PULL_REQUEST: Shape = Lenient(&Either(&[
    Record(&record! { []
        "types": NAMES, "branches": NAMES, "branches-ignore": NAMES, "paths": NAMES, "paths-ignore": NAMES,
    }),
    Nothing,
]));

/// Declares the events once, as the keys of `on` and as the words that it may list.
macro_rules! events {
    ($($name:literal: $shape:expr),* $(,)?) => {
        const EVENTS: &[&str] = &[$($name),*];
        const TRIGGERS: super::Record = record! { [] $($name: $shape),* };
    };
}

events! {
    "push": Lenient(&Either(&[
        Record(&record! { []
            "branches": NAMES, "branches-ignore": NAMES, "tags": NAMES, "tags-ignore": NAMES,
            "paths": NAMES, "paths-ignore": NAMES,
        }),
        Nothing,
    ])),
    "pull_request": PULL_REQUEST,
    "pull_request_target": PULL_REQUEST,
    "schedule": Lenient(&List(&Record(&record! { ["cron"] "cron": Name, "timezone": Name }))),
    "workflow_dispatch": Lenient(&Either(&[Record(&DISPATCH), Nothing])),
    "workflow_call": Either(&[Record(&CALLABLE), Nothing]),
    "workflow_run": Lenient(&Any), "merge_group": Lenient(&Any), "image_version": Lenient(&Any),
    "branch_protection_rule": ACTIVITY, "check_run": ACTIVITY, "check_suite": ACTIVITY, "create": ACTIVITY,
    "delete": ACTIVITY, "deployment": ACTIVITY, "deployment_status": ACTIVITY, "discussion": ACTIVITY,
    "discussion_comment": ACTIVITY, "fork": ACTIVITY, "gollum": ACTIVITY, "issue_comment": ACTIVITY,
    "issues": ACTIVITY, "label": ACTIVITY, "milestone": ACTIVITY, "page_build": ACTIVITY, "project": ACTIVITY,
    "project_card": ACTIVITY, "project_column": ACTIVITY, "public": ACTIVITY, "pull_request_comment": ACTIVITY,
    "pull_request_review": ACTIVITY, "pull_request_review_comment": ACTIVITY, "registry_package": ACTIVITY,
    "release": ACTIVITY, "repository_dispatch": ACTIVITY, "status": ACTIVITY, "watch": ACTIVITY,
}

const DISPATCH: super::Record =
    record! { [] "inputs": Either(&[Map(&Either(&[Record(&DISPATCH_INPUT), Nothing])), Nothing]) };
const DISPATCH_INPUT: super::Record = record! { []
    "description": Text,
    "type": Word(&["string", "boolean", "number", "choice", "environment"]),
    "required": Flag,
    "default": Text,
    "options": List(&Text),
};

const CALLABLE: super::Record = record! { []
    "inputs": Map(&Record(&CALL_INPUT)),
    "secrets": Map(&Either(&[Record(&record! { [] "description": Text, "required": Flag }), Nothing])),
    "outputs": Map(&Record(&record! { ["value"] "description": Text, "value": Within(CALL_OUTPUT, &Text) })),
};
const CALL_INPUT: super::Record = record! { ["type"]
    "description": Text,
    "type": Word(&["string", "boolean", "number"]),
    "required": Flag,
    "default": Within(RUN, &Text),
};

const CACHE_MODE: Shape = Lenient(&Word(&["read", "write", "write-only", "none"]));
const PERMISSIONS: Shape =
    Lenient(&Either(&[Word(&["read-all", "write-all"]), Map(&Word(&["read", "write", "none"]))]));
const CONCURRENCY: Shape = Either(&[
    Text,
    Record(
        &record! { ["group"] "group": Name, "cancel-in-progress": Flag, "queue": Word(&["single", "max"]) },
    ),
]);
const RUN_DEFAULTS: super::Record = record! { [] "shell": Name, "working-directory": Name };
const STRATEGY: Shape = Within(
    NEEDS,
    &Record(&record! { [] "fail-fast": Flag, "max-parallel": Number, "matrix": Map(&List(&Any)) }),
);

const JOB: super::Record = record! { []
    "name": Within(CELL, &Text),
    "needs": NAMES,
    "if": Condition(JOB_IF),
    "strategy": STRATEGY,
    "runs-on": Within(CELL, &Either(&[Name, List(&Name), Record(&record! { [] "group": Name, "labels": NAMES })])),
    "timeout-minutes": Within(CELL, &Number),
    "cancel-timeout-minutes": Within(CELL, &Number),
    "continue-on-error": Within(CELL, &Flag),
    "container": Within(CELL, &Either(&[Text, Record(&CONTAINER)])),
    "services": Within(CELL, &Map(&Either(&[Text, Record(&CONTAINER)]))),
    "env": Within(CELL_SECRETS, &PAIRS),
    "environment": Within(CELL, &Either(&[
        Text,
        Record(&record! { ["name"] "name": Text, "url": Within(RUNNER, &Text), "deployment": Flag }),
    ])),
    "permissions": PERMISSIONS,
    "concurrency": Within(CELL, &CONCURRENCY),
    "outputs": Map(&Within(RUNNER, &Text)),
    "defaults": Record(&record! { [] "run": Within(CELL_ENV, &Record(&RUN_DEFAULTS)) }),
    "snapshot": Lenient(&Either(&[
        Name,
        Record(&record! { ["image-name"] "image-name": Name, "version": Name, "if": Condition(CELL) }),
    ])),
    "cache-mode": CACHE_MODE,
    "steps": List(&ANY_STEP),
};

const CALL: super::Record = record! { []
    "name": Within(CELL, &Text),
    "needs": NAMES,
    "if": Condition(JOB_IF),
    "strategy": STRATEGY,
    "uses": Name,
    "with": Map(&Within(CELL, &Text)),
    "secrets": Either(&[Word(&["inherit"]), Map(&Within(CELL_SECRETS, &Text))]),
    "permissions": PERMISSIONS,
    "concurrency": Within(CELL, &CONCURRENCY),
    "cache-mode": CACHE_MODE,
};

const CONTAINER: super::Record = record! { ["image"]
    "image": Text,
    "options": Text,
    "env": Map(&Within(RUNNER, &Text)),
    "ports": List(&Name),
    "volumes": List(&Name),
    "credentials": Within(CREDENTIALS, &Record(&record! { [] "username": Name, "password": Name })),
    "entrypoint": Text,
    "command": Text,
};

/// Declares a kind of step, which has these fields beside those that every step has.
macro_rules! step {
    ($($name:literal: $shape:expr),* $(,)?) => {
        &record! { []
            "name": Within(STEP, &Text),
            "id": Name,
            "if": Condition(STEP_IF),
            "env": Within(STEP, &PAIRS),
            "continue-on-error": Within(STEP, &Flag),
            "timeout-minutes": Within(STEP, &Number),
            "background": Flag,
            $($name: $shape),*
        }
    };
}

const RUN_STEP: &super::Record =
    step! { "run": Within(STEP, &Text), "shell": Name, "working-directory": Within(STEP, &Text) };
const USES_STEP: &super::Record = step! { "uses": Name, "with": Within(STEP, &PAIRS) };
const NO_STEP: &str = "a step needs `run` or `uses`";

const ANY_STEP: Shape = Keyed(
    NO_STEP,
    &[
        ("run", RUN_STEP),
        ("uses", USES_STEP),
        ("wait", step! { "wait": NAMES }),
        ("wait-all", step! { "wait-all": Either(&[Flag, Nothing]) }),
        ("cancel", step! { "cancel": Name }),
        (
            "parallel",
            &record! { [] "name": Within(STEP, &Text), "id": Name, "parallel": List(&Keyed(NO_STEP, &[("run", RUN_STEP), ("uses", USES_STEP)])) },
        ),
    ],
);

/// The scope inside an action. It lacks `secrets`, since an action sees only those that it is given as
/// inputs.
#[rustfmt::skip]
const IN_ACTION: Scope = &[
    "github", "inputs", "vars", "needs", "strategy", "matrix", "env", "job", "runner", "steps", "hashFiles",
];

macro_rules! action_step {
    ([$($required:literal),*] $($name:literal: $shape:expr),* $(,)?) => {
        &record! { [$($required),*]
            "name": Within(IN_ACTION, &Text),
            "id": Name,
            "if": Condition(STEP_IF),
            "env": Within(IN_ACTION, &PAIRS),
            "continue-on-error": Within(IN_ACTION, &Flag),
            $($name: Within(IN_ACTION, &$shape)),*
        }
    };
}

const ACTION_INPUT: super::Record = record! { []
    "description": Ignored, "deprecationMessage": Ignored, "type": Ignored,
    "required": Lenient(&Flag), "default": Within(IN_ACTION, &Text),
};

pub static ACTION: super::Record = record! { ["runs"]
    "name": Ignored, "description": Ignored, "author": Ignored, "branding": Ignored,
    "inputs": Either(&[Map(&Either(&[Record(&ACTION_INPUT), Nothing])), Nothing]),
    "outputs": Either(&[
        Map(&Either(&[Record(&record! { [] "description": Ignored, "value": Within(IN_ACTION, &Text) }), Nothing])),
        Nothing,
    ]),
    "runs": Record(&record! { ["using"]
        "using": Name, "main": Name, "pre": Name, "post": Name, "pre-if": Condition(STEP_IF), "post-if": Condition(STEP_IF),
        "steps": List(&Keyed(NO_STEP, &[
            ("run", action_step! { ["shell"] "run": Text, "shell": Name, "working-directory": Text }),
            ("uses", action_step! { [] "uses": Name, "with": PAIRS }),
        ])),
        "image": Name, "entrypoint": Name, "pre-entrypoint": Name, "post-entrypoint": Name,
        "args": Within(IN_ACTION, &Either(&[List(&Text), Nothing])), "env": Within(IN_ACTION, &PAIRS),
    }),
};
