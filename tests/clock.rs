//! `--clock` of `replay` and `shell`.

#![cfg(target_arch = "x86_64")]

use crate::support::packages::Site;
use crate::support::{Project, Run, kinds_of_users};

/// Reads the clock in each way, and then waits until a time of day in each way. It prints whether each wait has lasted
/// until its deadline.
const WAITS: &str = r#"
    #include <errno.h>
    #include <pthread.h>
    #include <semaphore.h>
    #include <stdio.h>
    #include <sys/syscall.h>
    #include <sys/time.h>
    #include <sys/timerfd.h>
    #include <time.h>
    #include <unistd.h>
    static sem_t posted;
    static struct timespec deadline;
    static int year(time_t time) { return gmtime(&time)->tm_year + 1900; }
    static struct timespec *in(long milliseconds) {
        clock_gettime(CLOCK_REALTIME, &deadline);
        long all = deadline.tv_nsec + milliseconds * 1000000;
        deadline = (struct timespec){deadline.tv_sec + all / 1000000000, all % 1000000000};
        return &deadline;
    }
    static int is_over(void) {
        struct timespec was = deadline, *now = in(0);
        return now->tv_sec > was.tv_sec || (now->tv_sec == was.tv_sec && now->tv_nsec >= was.tv_nsec);
    }
    static void *post(void *unused) { usleep(50000); sem_post(&posted); return unused; }
    int main(void) {
        struct timeval of_day; struct timespec direct; pthread_t thread;
        gettimeofday(&of_day, NULL);
        syscall(SYS_clock_gettime, CLOCK_REALTIME, &direct);
        printf("> %d %d %d", year(time(NULL)), year(of_day.tv_sec), year(direct.tv_sec));
        sem_init(&posted, 0, 0);
        printf(" %d", sem_timedwait(&posted, in(100)) == -1 && errno == ETIMEDOUT && is_over());
        printf(" %d", clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, in(100), NULL) == 0 && is_over());
        pthread_create(&thread, NULL, post, NULL);
        printf(" %d\n", sem_timedwait(&posted, in(3600000)) == 0);
        struct itimerspec timer = {.it_value = *in(0)};
        return timerfd_settime(timerfd_create(CLOCK_REALTIME, 0), TFD_TIMER_ABSTIME, &timer, NULL);
    }"#;

#[test]
fn a_replay_starts_at_the_date_and_passes_it_on() {
    let project = Project::with_steps(
        r#"
        - run: |
            echo made > source; printf 'out: source\n\tcp source out\n' > rules; make -sf rules; make -qf rules
        - run: curl -fsS https://site.test/word
        - name: Test
          run: test "$(date +%F) $(sudo date +%F)" != '1999-12-31 1999-12-31'"#,
    );
    let site = Site::start();
    site.write("word", "> arrived\n");
    for users in kinds_of_users() {
        let repro = |arguments: &str| project.with_users(users, arguments).finish();
        let green = repro(&format!("build --cell test --json {}", site.option())).code(0).run();
        let red = repro("replay last --clock 1999-12-31T12:00 --json").code(1).marks(&["arrived"]);
        let red =
            red.says(&format!("`repro replay {green} --clock run`")).says(&format!("`repro flake {green}`"));
        let cell = &red.json()["cells"][0];
        assert_eq!([&cell["clock"], &cell["deviations"][0]], ["1999-12-31T12:00:00Z", "clock"]);
        repro("shell last -- repro-step").code(1);
        repro("shell last --clock 2000-01-01 -- repro-step").code(0);
        repro("replay last --clock run").code(1).says("The outcome matched");
        let of_run = repro(&format!("replay {green} --clock run --json")).code(0).json();
        assert_eq!(
            of_run["cells"][0]["clock"],
            repro(&format!("show {green} --json")).json()["cells"][0]["started"]
        );
    }
}

#[test]
fn static_programs_and_their_deadlines_follow_the_clock() {
    let project = Project::with_script("true");
    project.write("waits.c", WAITS);
    for year in [2001, 2101] {
        let script = "cc -static -pthread -o waits waits.c && ./waits";
        project
            .repro(&format!("shell --cell test --clock {year}-06-01 -- sh -c '{script}'"))
            .code(0)
            .marks(&[&format!("{year} {year} {year} 1 1 1")])
            .says("the clock does not reach everything: `waits` sets a timer");
    }
    project.repro("shell --cell test --clock run").code(2).says("needs a run");
    project.repro("shell --cell test --clock 1969-01-01").code(2).says("from 1980 to 2200");
}
