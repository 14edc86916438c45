//! `repro build --reuse-needs`

use serde_json::json;

use crate::support::Project;

#[test]
fn needed_jobs_give_the_outputs_and_artifacts_of_their_last_green_runs() {
    let project = Project::with_jobs(
        r#"
        plan:
          LINUX
          outputs: {parts: '["a", "b"]'}
          steps:
          - run: echo "> plan"; touch draft
          - {uses: actions/upload-artifact@v4, with: {name: notes, path: draft}}
        test:
          LINUX
          needs: plan
          strategy: {matrix: {part: "${{ fromJSON(needs.plan.outputs.parts) }}"}}
          outputs: {word: "${{ steps.make.outputs.word }}"}
          steps:
          - uses: actions/checkout@v4
          - id: make
            run: echo "> test"; cp word ${{ matrix.part }}; echo word=$(cat word) >> $GITHUB_OUTPUT
          - {uses: actions/upload-artifact@v3, with: {name: counts, path: "${{ matrix.part }}"}}
          - {uses: actions/upload-artifact@v4, with: {name: notes, path: word, overwrite: true}}
          - run: test ! -e red
        coverage:
          LINUX
          needs: test
          steps:
          - uses: actions/download-artifact@v4
          - run: echo ">" ${{ needs.test.result }} ${{ needs.test.outputs.word }} */* $(cat counts/*)"#,
    );
    let reuse = || project.repro("build --cell coverage --reuse-needs --json");
    reuse().code(2).says("ci/plan has no green run").marks(&[]);
    project.write("word", "one\n").commit("one");
    let first = "success one counts/a counts/b notes/word one one";
    project.repro("build --cell coverage").code(0).marks(&["plan", "test", "test", first]);

    project.write("word", "two\n").write("red", "").commit("red");
    project.repro("build --cell test").code(1);
    let alone = reuse().code(0).marks(&[first]).says("stands for ci/test/a, of the other commit");
    let cells = alone.json()["cells"].take();
    assert_eq!(cells.as_array().unwrap().len(), 1);
    assert_eq!([&cells[0]["clean"], &cells[0]["deviations"]], [&json!(false), &json!(["needs"])]);
    project.repro(&format!("replay {}", alone.run())).code(0).marks(&[first]);

    // A needed cell that is selected too runs, and a run with edits counts as green.
    project.git("rm -q red");
    let second = "success two counts/a counts/b notes/word two two";
    project.repro("build --cell test --cell coverage --reuse-needs").code(0).marks(&["test", "test", second]);
    reuse().code(0).marks(&[second]).says("not clean: it had uncommitted edits");
    project.repro("build --cell coverage --reuse-needs --no-needs").code(2);
}

#[test]
fn an_artifact_that_lost_a_file_to_a_secret_is_not_reused() {
    let project = Project::with_jobs(
        "
        make:
          LINUX
          steps:
          - run: mkdir out; echo ${{ secrets.KEY }} > out/key; touch out/plain
          - {uses: actions/upload-artifact@v4, with: {path: out}}
        test: {LINUX, needs: make, steps: [uses: actions/download-artifact@v4]}",
    );
    project.build("--secret KEY=hunter2-hunter2").code(0);
    project.build("--reuse-needs").code(2).says("lacks what held a secret: key").says("--cell ci/make");
}
