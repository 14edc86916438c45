//! GPUs. Discovery is tested on a fake NVIDIA driver, and a CUDA kernel runs only where there is a card.

use crate::support::{Project, Run, shared};

const JOB: &str = r#"
    container: {image: cuda, options: --gpus all}
    steps:
    - run: |
        echo 'int cuInit(int); int main() { return cuInit(0); }' > main.c
        cc main.c -lcuda 2> /dev/null && ./a.out || status=$?
        echo ">" $(ls /dev | grep nvidia) $status $(nvidia-smi 2> /dev/null)"#;

/// Adds a fake NVIDIA driver. It has two cards whose minor numbers are not in bus order, and a `libcuda` whose
/// `cuInit` returns 42.
fn with_driver(project: Project, version: &str) -> Project {
    for (bus, minor, model) in [("01", 1, "First Card"), ("02", 0, "Second Card")] {
        let information = format!("Model: \t\t {model}\nIRQ: 1\nDevice Minor: \t {minor}\n");
        project.write(&format!("../driver/proc/driver/nvidia/gpus/0000:{bus}:00.0/information"), information);
    }
    project
        .write("../driver/usr/bin/nvidia-smi", "#!/bin/sh\necho smi")
        .write("../driver/etc/ld.so.conf", "/opt/nvidia\n");
    project.sh(&format!(
        "cd ../driver; mkdir -p dev opt/nvidia; chmod +x usr/bin/nvidia-smi
         for node in nvidia0 nvidia1 nvidiactl nvidia-uvm; do ln -s /dev/null dev/$node; done
         echo 'int cuInit(int flags) {{ return 42; }}' | cc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o opt/nvidia/libcuda.so.{version} -
         /sbin/ldconfig -r ."
    ));
    project
}

fn asking() -> Project {
    let project = Project::with_job(JOB);
    project.stand_in("cuda", "debian:13");
    project
}

#[test]
fn without_a_card_the_cell_stops_before_its_first_step() {
    let project = asking();
    project.build("").code(3).says("this machine has none").says("--gpus none").never_says("==>");
    project.build("--gpus all").code(3).says("this machine has none");
    project.build("--gpus none").code(0).marks(&["1"]);
    project.repro("replay last").code(0).marks(&["1"]);
    project.repro("lock").code(0);
}

#[test]
fn the_loaders_cache_gives_the_driver_which_is_recorded_and_no_part_of_the_digest() {
    let project = with_driver(asking(), "550.54.15");
    project.build("").code(3).says("which only --gpus all or --gpus N grants");
    project.build("--gpus 2").code(3).says("has no GPU 2, only 0, 1");
    let without = project.build("--gpus none --json").code(0).marks(&["1"]);
    project.build("--gpus 0").code(0).marks(&["nvidia-uvm nvidia1 nvidiactl 42 smi"]);
    let with =
        project.build("--gpus all --json").code(0).marks(&["nvidia-uvm nvidia0 nvidia1 nvidiactl 42 smi"]);
    assert_eq!(with.rootfs(), without.rootfs());
    project
        .repro(&format!("diff {} {}", without.run(), with.run()))
        .code(0)
        .says("550.54.15")
        .says("First Card, Second Card");
    project.repro("replay last").code(3).says("--gpus");
    project.repro("replay last --gpus all").code(0).says("42 smi").never_says("host:");

    let plain =
        with_driver(Project::with_script("echo \">\" $(ls /dev | grep -c nvidia || true)"), "550.54.15");
    plain.build("").code(0).marks(&["0"]);
    plain.build("--gpus 1").code(0).marks(&["3"]);
}

#[test]
fn the_driver_is_in_the_loaders_cache_of_a_cell_and_of_its_containers() {
    let job = r#"
        steps:
        - run: echo ">" cell $(/sbin/ldconfig -p | grep -c libcuda.so.1)
        - uses: actions/setup-python@v5
          with: {python-version: '3.12'}
        - run: echo ">" later $(/sbin/ldconfig -p | grep -c libcuda.so.1)
        - run: |
            for options in '--gpus all --user 1000' '--gpus all --read-only' ''; do
              docker run --rm $options cuda sh -c 'echo ">" $(/sbin/ldconfig -p | grep -c libcuda.so.1) $(nvidia-smi)'
            done"#;
    let project = with_driver(Project::with_job(job), "550.54.15");
    project.stand_in("cuda", "debian:13");
    project.build("--gpus all").code(0).marks(&["cell 1", "later 1", "1 smi", "0 smi", "0"]);
}

#[test]
fn nvidia_smi_is_found_in_the_drivers_own_prefix() {
    let project = with_driver(asking(), "550.54.15");
    project.sh("cd ../driver; mv usr/bin opt/bin");
    project.build("--gpus 0").code(0).marks(&["nvidia-uvm nvidia1 nvidiactl 42 smi"]);
}

#[test]
fn a_cdi_specification_goes_before_the_loaders_cache() {
    let project = with_driver(asking(), "550.54.15");
    let specification = r#"
        cdiVersion: 0.5.0
        kind: nvidia.com/gpu
        devices:
        - {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia7, hostPath: /dev/nvidia0}]}}
        - {name: all, containerEdits: {deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]}}
        containerEdits:
          deviceNodes: [{path: /dev/nvidiactl}, {path: /dev/nvidia-absent}]
          hooks: [{hookName: createContainer, path: /usr/bin/nvidia-ctk}]
          mounts: [{hostPath: /opt/nvidia/libcuda.so.550.54.15, containerPath: /usr/lib64/libcuda.so.550.54.15}]"#;
    project
        .yaml("../driver/etc/cdi/nvidia.yaml", specification)
        .build("--gpus all")
        .code(0)
        .marks(&["nvidia7 nvidiactl 42"]);
    project
        .write("../driver/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\ndevices: 3")
        .build("--gpus all")
        .code(3)
        .says("nvidia.yaml");
}

#[test]
fn a_stale_cdi_specification_does_not_hide_the_driver() {
    let project = with_driver(asking(), "550.54.15");
    let specification = "
        kind: nvidia.com/gpu
        devices: [{name: '0', containerEdits: {deviceNodes: [{path: /dev/nvidia0}]}}]
        containerEdits: {mounts: [{hostPath: /opt/nvidia/libcuda.so.535.1, containerPath: /usr/lib64/libcuda.so.535.1}]}";
    project.yaml("../driver/etc/cdi/nvidia.yaml", specification);
    project.repro("doctor").code(0).says("First Card, Second Card, driver 550.54.15");
    // An upgrade may leave the old library behind, which the new kernel module refuses.
    project.write("../driver/opt/nvidia/libcuda.so.535.1", "");
    project.write(
        "../driver/proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX Kernel Module  550.54.15  Tue\n",
    );
    project.repro("doctor").code(0).says("First Card, Second Card, driver 550.54.15");
}

#[test]
fn under_wsl2_all_cards_come_through_one_device() {
    let project = Project::with_job(&JOB.replace("grep nvidia)", "grep dxg) $(ls /usr/lib/wsl/drivers)"));
    project.stand_in("cuda", "debian:13");
    let specification = "
        kind: nvidia.com/gpu
        devices: [{name: all, containerEdits: {deviceNodes: [{path: /dev/dxg}]}}]";
    project.yaml("../driver/etc/cdi/nvidia.yaml", specification).yaml(
        "../driver/usr/lib/wsl/lib/nvidia-smi",
        r#"#!/bin/sh
           if [ $# = 0 ]; then echo smi; else printf '560.94, First Card\n560.94, Second Card\n'; fi"#,
    );
    project.sh("cd ../driver; mkdir -p dev usr/lib/wsl/drivers/nv.inf; ln -s /dev/null dev/dxg
         cd usr/lib/wsl/lib; chmod +x nvidia-smi
         echo 'int cuInit(int flags) { return 42; }' | cc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 -");
    project.repro("doctor").code(0).says("First Card, Second Card, driver 560.94");
    project.build("--gpus 1").code(3).says("share one device, as under WSL2");
    project.build("--gpus all").code(0).marks(&["dxg nv.inf 42 smi"]);
}

#[test]
fn doctor_compares_the_driver_with_each_cells_cuda() {
    let project = with_driver(
        Project::with_job("container: nvidia/cuda:11.8.0-devel-ubuntu22.04\nsteps: [run: x]"),
        "470.82.01",
    );
    project
        .repro("doctor")
        .code(0)
        .says("First Card, Second Card, driver 470.82.01")
        .says("needs driver 450.80");
    project
        .declare("cuda = '12.4'")
        .repro("doctor")
        .code(1)
        .says("ci/test needs driver 525.60 or later")
        .says("upgrade the driver");
}

#[test]
#[ignore = "needs an NVIDIA GPU, and downloads the CUDA toolkit"]
fn a_kernel_gives_the_right_result() {
    let Some(_) = shared::or_skip(std::fs::metadata("/dev/nvidiactl").ok(), "a GPU") else { return };
    let project = Project::with_script("nvcc -arch=native square.cu; ./a.out");
    let source = r#"
        #include <cstdio>
        __global__ void add_squares(int *sum) { atomicAdd(sum, threadIdx.x * threadIdx.x); }
        int main() {
            int *sum;
            if (cudaMallocManaged(&sum, sizeof *sum) != cudaSuccess) return 1;
            *sum = 0;
            add_squares<<<1, 100>>>(sum);
            if (cudaDeviceSynchronize() != cudaSuccess) return 2;
            printf("> %d\n", *sum);
        }"#;
    project.yaml("square.cu", source).declare("cuda = '12.6'");
    project
        .command("build --cell test --gpus all")
        .env_remove("REPRO_DRIVER_ROOT")
        .finish()
        .code(0)
        .marks(&["328350"]);
}
