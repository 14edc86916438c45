//! `run` steps, as GitHub runs them.

use std::fs;

use serde_json::json;

use crate::support::{Project, indented, processes_with};

#[test]
fn each_shell_form_has_its_flags() {
    let project = Project::with_steps(
        r#"
        - run: false | true; echo "> default ${BASH:+bash} $-"
        - {shell: bash, continue-on-error: true, run: 'false | true; echo "> unreached"'}
        - {shell: sh, run: 'echo "> sh ${BASH:-dash} $-"'}
        - {shell: python, run: 'import sys; print("> python", sys.argv[0][-3:])'}
        - run: echo /opt/first >> $GITHUB_PATH; echo /opt/second >> $GITHUB_PATH
        - {shell: 'bash -l {0}', run: 'false; shopt -q login_shell && echo "> login ${PATH:0:22}"'}
        - {shell: 'perl -e "print qq(> two words\n); do shift" {0}', run: 'print "> perl\n"'}
        - {shell: zsh, continue-on-error: true, run: x}
        "#,
    );
    (project.build("--json").code(0))
        .marks(&[
            "default bash ehB",
            "sh dash e",
            "python .py",
            "login /opt/second:/opt/first",
            "two words",
            "perl",
        ])
        .outcomes("success failure/success success success success success success failure/success")
        .says("the shell `zsh` must be");
}

#[test]
fn defaults_and_variables_come_from_every_level() {
    let project = Project::new(&indented(
        r#"
        on: push
        env: {A: workflow, B: workflow, C: workflow, D: workflow, VERSION: 3.10, EMPTY: ~}
        defaults: {run: {shell: sh, working-directory: /usr}}
        jobs:
          test:
            runs-on: ubuntu-latest
            env: {B: job, C: job, D: job}
            defaults: {run: {working-directory: "/${{ 'var' }}"}}
            steps:
              - run: printf 'C=file\nD=file\nLINES<<END\na=1\nb\nEND\n' >> "$GITHUB_ENV"; echo "> $C $PWD ${BASH:-sh}"
              - env: {D: "step ${{ env.C }}", GITHUB_JOB: ignored}
                working-directory: ..
                run: echo ">" $A $B $C $D $LINES $VERSION "[$EMPTY]" $GITHUB_JOB $PWD "${{ env.D }}"
              - {working-directory: absent, run: x}
        "#,
        0,
    ));
    (project.build("").code(1))
        .marks(&[
            "job /var sh",
            "workflow job file step file a=1 b 3.1 [] test /home/runner/work/app step file",
        ])
        .says("the working directory /home/runner/work/app/app/absent does not exist");
}

#[test]
fn conditions_follow_the_jobs_status() {
    let project = Project::with_steps(
        r#"
        - {id: soft, run: exit 3, continue-on-error: "${{ 1 == 1 }}"}
        - run: echo "> ${{ steps.soft.outcome }} ${{ steps.soft.conclusion }} ${{ job.status }}"
        - {if: "env.X == 'y'", env: {X: Y}, run: 'true'}
        - {if: failure(), run: 'true'}
        - run: kill -SEGV $$
        - {if: "${{ true }}", run: 'true'}
        - {if: "failure() && !cancelled()", run: 'echo "> ${{ job.status }}"'}
        - {if: always(), run: 'echo ${{ fromJSON(''{'') }}'}
        "#,
    );
    let run = (project.build("--json").code(1))
        .marks(&["failure success success", "failure"])
        .outcomes("failure/success success success skipped failure skipped success failure")
        .says("`fromJSON` was not given JSON")
        .json();
    assert_eq!(
        [0, 3, 4].map(|step| run["cells"][0]["steps"][step]["exit_code"].clone()),
        [json!(3), json!(null), json!(139)]
    );
}

#[test]
fn timeouts_stop_steps_and_jobs() {
    let step = Project::with_steps(
        "- {run: sleep 86401 & sleep 86401, timeout-minutes: 0.005}\n- {if: failure(), run: 'pgrep sleep && exit 1; test $? = 1'}",
    );
    step.build("--json").code(1).outcomes("failure success").says("timed out after 0.005 minutes");
    let job = Project::with_job(
        "timeout-minutes: 0.02\nsteps: [run: sleep 86401, run: x, {if: cancelled(), run: 'true'}]",
    );
    let steps =
        job.build("--json").code(1).says("the job timed out after 0.02 minutes").json()["cells"][0].take();
    assert_eq!(
        [&steps["result"], &steps["steps"][1]["outcome"], &steps["steps"][2]["outcome"]],
        ["cancelled", "skipped", "success"]
    );
}

#[test]
fn outputs_summaries_and_commands_reach_the_record() {
    let project = Project::with_job(
        r#"
        outputs: {both: "${{ steps.a.outputs.new }} ${{ steps.a.outputs.old }}"}
        steps:
          - id: a
            run: |
              echo new=old >> $GITHUB_OUTPUT; echo NEW=a=b >> $GITHUB_OUTPUT; echo saved=1 >> $GITHUB_STATE; echo '# Done' >> $GITHUB_STEP_SUMMARY
              echo '::set-output name=old::50%25'; echo '::group::Details'; echo '::debug::hidden'; echo '::endgroup::'
              echo '::warning file=a.c,line=3::unused'
              echo '::stop-commands::pause'; echo '::error::as text'; echo '::pause::'
          - run: test ! -s $GITHUB_OUTPUT; rm $GITHUB_ENV
          - {run: 'echo "::set-env name=OLD::1"', continue-on-error: true}
          - {run: 'echo "::set-env name=OLD::2"', env: {ACTIONS_ALLOW_UNSECURE_COMMANDS: true}}
          - {run: 'echo "> $OLD"; echo stray >> $GITHUB_ENV', continue-on-error: true}
        "#,
    );
    let run = (project.build("--json").code(0).marks(&["2"]))
        .outcomes("success success failure/success success failure/success")
        .says("-- Details\nwarning: a.c:3: unused\n::error::as text\n")
        .says("GITHUB_ENV: expected NAME=VALUE")
        .never_says("hidden")
        .json();
    assert_eq!(run["cells"][0]["outputs"], json!({"both": "a=b 50%"}));
    project.repro("show last").code(0).says("warning: a.c:3: unused\n# Done");
}

#[test]
fn secrets_are_masked_wherever_they_would_show() {
    let project = Project::with_job(
        r#"
        outputs: {leak: "x${{ secrets.given }}"}
        steps:
          - name: Use ${{ secrets.GIVEN }}
            env: {A: "${{ secrets.GIVEN }}", B: "${{ secrets.FROM_ENV }}", C: "${{ secrets.KEY }}", D: "${{ secrets.ABSENT }}"}
            run: |
              echo "> $A $B [$D] ${#A} ${#B} ${#C}"; echo "$C"; printf %s "$A" | base64
              printf 'hunter'; sleep 0.1; echo '2-given'
              echo "::error::$A"; echo "$A" >> $GITHUB_STEP_SUMMARY
              word=made-up; echo "::add-mask::$word-later"; echo "> $word-later"
          - {run: 'echo "$A" >> $GITHUB_ENV', env: {A: "${{ secrets.GIVEN }}"}}
        "#,
    );
    fs::write(project.folder.path().join("secrets"), "\u{feff}KEY='line-one\r\nline-two'\r\n").unwrap();
    let mut command = project
        .command("build --cell test --secret GIVEN=hunter2-given --secret FROM_ENV --secret-file ../secrets");
    let built = crate::support::Run::finish(command.env("FROM_ENV", "swordfish")).code(1);
    let built = built
        .marks(&["*** *** [] 13 9 17", "***"])
        .says("the secret ABSENT is empty")
        .says("`leak` holds a secret");
    for mut printed in [built, project.repro("logs last").code(0), project.repro("show last --json").code(0)]
    {
        for secret in ["hunter2", "aHVudGVyMi1naXZlbg", "swordfish", "line-one", "line-two", "made-up-later"]
        {
            printed = printed.never_says(secret);
        }
    }
    project.build("--secret UNSET_VARIABLE").code(2).says("the environment has no such variable");
}

#[test]
fn hash_files_sees_the_workspace_as_steps_leave_it() {
    let project = Project::with_steps(
        r#"
        - run: |
            mkdir -p b/deep a.d; printf 6 > six; echo 1 > b/z.txt; echo 2 > b/deep/.y.txt; echo 3 > a.d/x.txt
            echo 4 > '{a,b}'; echo 5 > ../outside.txt; ln -s absent dangling.txt
            cat > /tmp/sum <<'END'
            for file; do openssl dgst -sha256 -binary "$file"; done | sha256sum | cut -c-64
            END
        - run: |
            echo "> ${{ hashFiles('six') }} [${{ hashFiles('absent', '../*.txt') }}]"
            test ${{ hashFiles('**/*.txt') }} = $(sh /tmp/sum a.d/x.txt b/deep/.y.txt b/z.txt)
            test ${{ hashFiles('b', 'a.d/*', '!b/deep') }} = $(sh /tmp/sum b/z.txt a.d/x.txt)
            test ${{ hashFiles('{a,?}') }} = $(sh /tmp/sum '{a,b}')
        "#,
    );
    project.build("").code(0).marks(&["93f620df2bb7d859378709f71b820725ef54d985e86662c51027ccfd18d66208 []"]);
}

#[test]
fn background_processes_outlive_their_step_and_end_with_the_job() {
    let project = Project::with_steps(
        r#"
        - run: mkfifo ask answer; (read -r word < ask; echo "> $word"; echo done > answer; sleep 86402) &
        - run: echo late > ask; cat answer; test ! -t 1; test -z "$(cat)"
        - run: exec > >(tee /dev/null); echo "> through tee"
        "#,
    );
    project.build("").code(0).marks(&["late", "through tee"]);
    assert_eq!(processes_with("86402"), 0);
    project
        .repro("logs last --step 'Run echo late > ask; cat answer; test ! -t 1; test -z \"$(cat)\"'")
        .code(0)
        .marks(&[]);
}

#[test]
fn steps_see_a_fixed_machine() {
    let project = Project::with_script(
        r#"
        echo ">" $(id -un) $(id -u) $(hostname) $(umask) $(date +%Z) $LANG $HOME $CI $RUNNER_OS
        test -z "${SOURCE_DATE_EPOCH+set}${TZ+set}"; test -d $RUNNER_TEMP; touch $RUNNER_TOOL_CACHE/x
        mkdir -p /tmp/a/b; python -c 'import os; os.rename("/tmp/a", "/tmp/c"); os.rename(".github", "moved")'
        python -v -c 'import json, argparse' 2>&1 | { ! grep 'bytecode is stale'; }
        python -m venv /tmp/venv; getent hosts localhost runner > /dev/null
        for tool in g++ make git curl wget pip cmake ninja pkg-config jq zip unzip xz zstd gpg lsb_release; do
          command -v $tool > /dev/null
        done
        "#,
    );
    project.build("").code(0).marks(&["runner 1001 runner 0022 UTC C.UTF-8 /home/runner true Linux"]);
}

#[test]
fn sudo_installs_packages_without_questions_or_an_update() {
    let project = Project::with_script(
        r#"
        sudo apt install openssh-client; ssh -V
        export MINE=1
        echo ">" $(sudo id -u) $(sudo sudo whoami) $(sudo -u nobody id -un) $(sudo printenv HOME)
        echo ">" $(sudo sh -c 'echo ${MINE:-unset}') $(sudo -E printenv MINE) $(sudo X=2 printenv X) $(sudo -i pwd)
        sudo chown 5:5 .github; if chown 5 .github 2> /dev/null; then exit 1; fi
        sudo absent || echo "> $?"
        "#,
    );
    project.build("").code(0).says("OpenSSH_").marks(&["0 root nobody /root", "unset 1 2 /root", "1"]);
}

#[test]
fn contexts_and_default_variables_are_those_of_githubs_runner() {
    let project = Project::with_steps(
        r#"
        - env: {RUNNER_WORKSPACE: mine, UPPER: set}
          run: |
            echo "> ${{ runner.workspace }} $RUNNER_WORKSPACE $GITHUB_ACTION $ImageOS $XDG_CONFIG_HOME"
            echo "> [${{ env.upper }}] ${{ env.UPPER }} ${{ github.secret_source }} ${GITHUB_SECRET_SOURCE-unset}"
            echo "> ${{ job.workflow_file_path }} ${{ job.workflow_sha == github.sha }} ${{ job.check_run_id > 0 }}"
            set -u; echo "$GITHUB_ACTOR_ID $GITHUB_REPOSITORY_ID $GITHUB_ACTION_REF" >> "$GITHUB_ARTIFACTS"
            echo NODE_OPTIONS=--trace-warnings >> "$GITHUB_ENV"
        - run: echo "> $GITHUB_ACTION ${NODE_OPTIONS-unset}"
        "#,
    );
    let marks = [
        "/home/runner/work/app /home/runner/work/app __run ubuntu26 /home/runner/.config",
        "[] set Actions unset",
        ".github/workflows/ci.yml true true",
        "__run_2 unset",
    ];
    project.build("").code(0).marks(&marks).says("cannot pass NODE_OPTIONS on");
    project.repro("replay last").code(0).marks(&marks);
}
