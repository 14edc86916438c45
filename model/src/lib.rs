//! The formats that `repro` stores and shares, as plain types. The crate does no I/O of its own.

mod cause;
mod checkout;
mod clean;
mod commit;
mod conditions;
mod day;
mod diff;
mod digest;
mod exchange;
mod facts;
mod image;
mod inputs;
mod listing;
mod lock;
mod outcome;
mod package;
mod pin_request;
mod pin_update;
mod record;
mod step_pins;
mod stored_step;
mod test_report;
mod thin;
mod usage;
mod users;

pub use cause::root_cause;
pub use checkout::{CheckoutOptions, SourceCheckout, Submodules};
pub use clean::{Deviation, Deviations};
pub use commit::CommitSummary;
pub use conditions::Conditions;
pub use day::end_of_day;
pub use diff::{Aspect, Difference, Side, differences, npm_package};
pub use digest::{Digest, Hasher, InvalidDigest, LayerId, RootfsId};
pub use exchange::{Exchange, INDEX_HEADER, PRIVATE_HEADER, TRIMMED_HEADER};
pub use facts::Facts;
pub use image::{Image, ImageConfig, ImageInputs, LockedImage, Member};
pub use inputs::{
    ContainerFiles, Found, Host, RecordedEnvironment, RecordedLayer, Resumed, RunInputs, Slice, Snapshot,
    Substitute, Taken, VolumeFiles,
};
pub use listing::first_of;
pub use lock::{ACTION, BASE, IMAGE, Lock, LockError, LockedAction, LockedLayer, STEPS};
pub use outcome::Outcome;
pub use package::{Package, Release};
pub use pin_request::{EVERY_PACKAGE, Manager, PinName, PinRequest, Versions};
pub use pin_update::Coverage;
pub use record::{Annotation, Level, LogGroup, RecordError, Repeats, RunId, RunRecord, StepRecord};
pub use step_pins::{Download, SOURCE, StepPins, normalised};
pub use stored_step::StoredStep;
pub use test_report::{TestReport, TestResult};
pub use thin::{FileLocation, Omissions, RecipeParameters, RemoteFile, Thinned};
pub use usage::{CompilerCacheUse, Usage};
pub use users::{
    IdMap, IdRange, LINK_OWNER_ATTRIBUTE, Lower, Mapping, OWNER_ATTRIBUTE, OwnedFolder, RUNNER_ID,
    parse_remembered_owner,
};
