//! The team's server, and its client.

mod access;
mod builds;
mod clean;
mod misses;
mod oidc;
mod operation;
mod pages;
mod storage;

use crate::support::team::Seaweed;

/// Runs each function as a test on a directory, and all of them once more on S3.
macro_rules! suite {
    ($($module:ident::$name:ident),* $(,)?) => {
        $(#[test]
        fn $name() {
            $module::$name(None);
        })*

        #[test]
        fn the_same_suite_passes_on_s3() {
            let s3 = Seaweed::start();
            $($module::$name(Some(&s3));)*
        }
    };
}

suite![
    builds::another_machine_builds_and_replays_with_only_the_server_in_reach,
    storage::a_small_change_sends_and_stores_little,
    storage::killing_replicas_during_uploads_and_collection_loses_nothing,
    storage::the_least_recently_used_is_evicted_and_its_packs_go,
    access::every_route_checks_its_token,
    access::refs_and_projects_keep_their_content_apart,
    access::bad_uploads_are_refused_and_leave_nothing,
    misses::a_second_machine_learns_from_the_server_why_it_missed,
    oidc::each_bad_claim_is_refused_and_keys_rotate,
];
