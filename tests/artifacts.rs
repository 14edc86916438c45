//! Uploads, downloads and `repro artifacts`.

use crate::support::files::snapshot;
use crate::support::{Project, indented};

/// Creates a project in which two cells of the job `make` run the first steps, and then the job `test` runs the
/// others.
fn passing(make: &str, test: &str) -> Project {
    Project::new(&format!(
        "on: push\njobs:\n  make:\n    runs-on: ubuntu-latest\n    strategy: {{matrix: {{n: [1, 2]}}}}\n    steps:\n{}  \
         test:\n    needs: make\n    runs-on: ubuntu-latest\n    steps:\n{}",
        indented(make, 6),
        indented(test, 6)
    ))
}

const LIST: &str =
    r#"- run: echo ">" $(find . -mindepth 1 ! -type d -printf '%P\n' | sort); rm -rf ./* .[a-z]*"#;

#[test]
fn only_contents_arrive_in_another_job_and_on_the_host() {
    let project = passing(
        r#"
        - run: |
            mkdir -p dist/empty build; echo 'echo tool' > dist/tool; chmod 755 dist/tool; touch dist/.token
            ln -s tool dist/link; ln -s /usr/bin/env dist/system; echo made > build/a; ln -s ../build/a dist/stray
            ln -s absent dist/broken; ln -s ../build dist/folder; ln -s ../dist build/back; ln -s . dist/self; chmod 700 build
        - {uses: actions/upload-artifact@v4, id: up, with: {name: "dist-${{ matrix.n }}", path: dist, retention-days: 2}}
        - run: test ${{ steps.up.outputs.artifact-id }} -gt 0; echo ${{ steps.up.outputs.artifact-digest }}"#,
        r#"
        - {uses: actions/download-artifact@v4, id: down, with: {name: dist-1, path: ~/in}}
        - run: cd ${{ steps.down.outputs.download-path }}; echo ">" $(find * -printf '%p:%y%m\n' | sort) $(cat link stray)
        - run: install -D /bin/true over/tool
        - {uses: actions/download-artifact@v4, with: {name: dist-1, path: over}}
        - run: echo ">" $(over/tool)"#,
    );
    let arrived = "folder/a:f644 folder:d755 link:f644 stray:f644 system:f644 tool:f644 echo tool made";
    let built = project.build("").code(0).marks(&[arrived, "tool"]);
    let listed = project.repro("artifacts last --json").code(0).json();
    assert_eq!([&listed[0]["name"], &listed[1]["name"]], ["dist-1", "dist-2"]);
    assert_eq!(listed[0]["digest"], listed[1]["digest"]);
    built.says(&format!("\n{}\n", &listed[0]["digest"].as_str().unwrap()[7..]));
    let [created, expires] = ["created", "expires"]
        .map(|field| listed[0][field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!(expires.duration_since(created).as_secs_f64().round(), 48.0 * 3600.0);

    project.repro("artifacts last --name dist-2 -o out").code(0).says("sha256:");
    project.sh("test ! -e out/dist-1; test ! -L out/dist-2/link; cat out/dist-2/link").says("tool");
    project.repro("artifacts last --name absent").code(2).says("has no artifact `absent`");
    project.build("--no-needs").code(1).says("the job that uploads it must run first");
    project.repro("shell --cell test --before 2 -- sh -c 'ls ~/in'").code(0).says("stray");
}

#[test]
fn one_name_merges_up_to_v3_and_at_master_and_conflicts_after() {
    let sha = "0".repeat(40);
    for (version, with, arrived) in [
        ("v2", "", Some(".hidden 1 2")),
        ("master", "", Some(".hidden 1 2")),
        ("v3", "", Some("1 2")),
        (&format!("{sha} # v3.1.2"), "", Some(".hidden 1 2")),
        ("v4", ", overwrite: true", Some("2")),
        ("v4", ", overwrite: true, include-hidden-files: true", Some(".hidden 2")),
        ("v4", "", None),
        (&sha, "", None),
    ] {
        let upload = format!(
            "- run: mkdir out; touch out/.hidden out/${{{{ matrix.n }}}}\n\
             - uses: actions/upload-artifact@{version}\n  with: {{path: out{with}}}"
        );
        let download = format!("- {{uses: actions/download-artifact@v4, with: {{name: artifact}}}}\n{LIST}");
        let built = passing(&upload, &download).build("");
        match arrived {
            Some(files) => built.code(0).marks(&[files]),
            None => built.code(1).says("already has an artifact `artifact`"),
        };
    }
}

#[test]
fn downloads_choose_by_pattern_and_may_merge() {
    let downloads = [
        "download-artifact@v4",
        "download-artifact@v4, with: {pattern: 'w-{1,2}', merge-multiple: true, path: all}",
        "download-artifact@v4, with: {pattern: '!*-1'}",
        "download-artifact@v5, with: {pattern: '*-2'}",
        "download-artifact@v1, with: {name: w-1}",
        "upload-artifact/merge@v4, with: {name: all, separate-directories: true, delete-merged: true}",
        "download-artifact@v4",
    ];
    let project = passing(
        "- run: touch ${{ matrix.n }}\n\
         - {uses: actions/upload-artifact@v4, with: {name: 'w-${{ matrix.n }}', path: '${{ matrix.n }}'}}",
        &downloads
            .map(|step| format!("- {{uses: actions/{step}}}\n{LIST}\n"))
            .concat()
            .replace(r#"echo ">""#, r#"echo "> |""#),
    );
    let arrived =
        ["| w-1/1 w-2/2", "| all/1 all/2", "| w-2/2", "| 2", "| w-1/1", "|", "| all/w-1/1 all/w-2/2"];
    project.build("").code(0).marks(&arrived);
}

#[test]
fn paths_are_kept_from_the_folder_that_github_chooses() {
    let cases = [
        ("a/b/x.log", "x.log"),
        ("a/*/x.log", "b/x.log c/x.log"),
        (r"a/b\na/c/x.log", "b/x.log b/y.txt c/x.log"),
        (r"a\n!a/b", "c/x.log"),
        ("link", "x.log y.txt"),
        ("l*/x.log", "link/x.log"),
    ];
    let step = |(number, (path, _))| {
        format!(
            "- run: mkdir -p a/{{b,c}}; touch a/{{b,c}}/x.log a/b/y.txt; ln -s a/b link\n\
             - {{uses: actions/upload-artifact@v4, with: {{name: n{number}, path: \"{path}\"}}}}\n\
             - run: rm -r a link\n\
             - {{uses: actions/download-artifact@v4, with: {{name: n{number}}}}}\n{LIST}\n"
        )
    };
    let steps: String = cases.into_iter().enumerate().map(step).collect();
    Project::with_steps(&steps).build("").code(0).marks(&cases.map(|(_, files)| files));
}

#[test]
fn nothing_to_upload_and_bad_names_are_told() {
    let project = Project::with_steps(
        r#"
        - run: mkdir .cache odd; touch .cache/a file odd/a:b
        - {uses: actions/upload-artifact@v4, with: {path: absent, if-no-files-found: ignore}}
        - {uses: actions/upload-artifact@v4, with: {path: .cache}}
        - {uses: actions/upload-artifact@v4, continue-on-error: true, with: {path: absent, if-no-files-found: error}}
        - {uses: actions/upload-artifact@v4, continue-on-error: true, with: {path: odd}}
        - {uses: actions/upload-artifact@v1, with: {path: odd, name: old}}
        - {uses: actions/upload-artifact@v4, with: {path: file, name: ../up}}"#,
    );
    let outcomes = "success success success failure/success failure/success success failure";
    let built = project.build("--json").code(1).outcomes(outcomes).says("cannot hold ':', as `a:b` does");
    built.says("warning: no files were found to upload at .cache: hidden ones need").says("cannot hold '/'");
}

#[test]
fn a_composite_action_that_downloads_twice_is_replayed() {
    let project = passing(
        "- run: touch out\n- {uses: actions/upload-artifact@v4, with: {path: out, name: 'n${{ matrix.n }}'}}",
        "- uses: actions/checkout@v4\n- uses: ./twice\n- run: ls n1/out n2/out out",
    );
    let steps =
        "[uses: actions/download-artifact@v4, {uses: actions/download-artifact@v4, with: {name: n1}}]";
    project
        .write("twice/action.yml", format!("runs: {{using: composite, steps: {steps}}}"))
        .build("")
        .code(0);
    project.repro("replay last").code(0);
}

#[test]
fn extracting_replaces_nothing_without_force() {
    let project = Project::with_steps(
        "- run: mkdir -p out/sub; echo new | tee out/a out/b out/sub/c\n\
         - {uses: actions/upload-artifact@v4, with: {name: first, path: out}}\n\
         - {uses: actions/upload-artifact@v4, with: {name: src, path: out}}",
    );
    project.build("").code(0);
    project.write("src/b", "mine").write("src/sub", "mine too");
    let before = snapshot(&project.root);
    project.repro("artifacts last -o .").code(2).says("src/b\n").says("src/sub\n").says("--force");
    assert_eq!(snapshot(&project.root), before);

    project.repro("artifacts last -o . --force").code(0);
    assert_eq!(["first/a", "src/b", "src/sub/c"].map(|path| project.read(path)), ["new\n"; 3]);
    project.repro("artifacts last -o .").code(0);
}
