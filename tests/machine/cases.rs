//! Small workflows that pass on GitHub, and that need more of a machine than one user and a loopback.

use std::fs;
use std::process::Command;

use crate::support::small::is_full;
use crate::support::{Project, Run, WORKFLOW, has_range, shared};

/// These cannot pass with one id, as the manual says.
const NEED_A_RANGE: [&str; 2] = ["root-owns-its-files", "second-user"];
/// These install packages. The small form runs them with one kind of users only.
const SLOW: [&str; 2] = ["apt-starts-a-server", "other-architecture"];

/// Builds each case with the command that `build` gives.
fn run_cases(has_range: bool, with_slow: bool, build: impl Fn(&Project) -> Option<Command>) {
    let Some(folder) = shared::folder("cases/machine") else { return };
    let cases: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(cases.len() > NEED_A_RANGE.len());
    let project = Project::empty();
    project.sh("chmod a+w .");
    for case in cases {
        let name = case.file_stem().unwrap().to_str().unwrap();
        if SLOW.contains(&name) && !with_slow {
            continue;
        }
        fs::remove_file(project.root.join("repro.lock")).ok();
        project.write(WORKFLOW, fs::read(&case).unwrap()).commit(name);
        let Some(mut command) = build(&project) else { return };
        if has_range || !NEED_A_RANGE.contains(&name) {
            command.finish().code(0).says("REACHED-42");
        } else {
            command.finish().code(1).says("this sandbox has one id for all its users");
        }
    }
}

#[test]
fn each_case_passes_with_a_range_of_ids() {
    if has_range() {
        run_cases(true, true, |project| Some(project.with_users("range", "build --all")));
    }
}

#[test]
fn with_one_id_each_case_passes_or_names_the_cause() {
    run_cases(false, is_full(), |project| Some(project.with_users("one", "build --all")));
}

#[test]
#[ignore = "builds one more base"]
fn an_ordinary_user_gets_the_same_results() {
    run_cases(true, true, |project| project.with_subordinate_ids("build --all"));
    run_cases(false, true, |project| Some(project.unprivileged("build --all")));
}

#[test]
#[ignore = "installs Open MPI and PyTorch"]
fn ranks_of_open_mpi_and_of_gloo_find_each_other_and_replay() {
    let project = Project::with_steps(
        r#"
        - uses: actions/checkout@v4
        - run: sudo apt-get install --no-install-recommends libopenmpi-dev openmpi-bin openssh-client
        - run: mpicc ranks.c -o ranks; mpirun --oversubscribe --mca btl self,tcp -n 2 ./ranks
        - run: torchrun --nproc-per-node 2 ranks.py
        "#,
    );
    let ranks = r#"#include <mpi.h>
        #include <stdio.h>
        int main(void) {
            int rank, sum;
            MPI_Init(NULL, NULL);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            rank += 1;
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            if (rank == 1) printf("> mpi %d\n", sum);
            return MPI_Finalize();
        }"#;
    let gloo = r#"
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        if dist.get_rank() == 0: print(f"> gloo {total.item()}")
    "#;
    project
        .write("ranks.c", ranks)
        .yaml("ranks.py", gloo)
        .declare("python = '3.12'\nconda = ['pytorch-cpu']")
        .commit("ranks");
    for kind in crate::support::kinds_of_users() {
        let run = project
            .with_users(kind, "build --cell test --json")
            .finish()
            .code(0)
            .marks(&["mpi 3", "gloo 3"])
            .run();
        project.repro(&format!("replay {run}")).code(0).marks(&["mpi 3", "gloo 3"]).says("matched");
    }
}
