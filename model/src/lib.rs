//! The formats that `repro` stores and shares, as plain types. The crate does no I/O of its own.

mod checkout;
mod clean;
mod diff;
mod digest;
mod image;
mod inputs;
mod listing;
mod lock;
mod pin_request;
mod record;
mod step_pins;
mod stored_step;
mod test_report;

pub use checkout::{CheckoutOptions, SourceCheckout, Submodules};
pub use clean::{Deviation, Deviations};
pub use diff::{Aspect, Difference, Facts, INDEX_HEADER, Side, differences};
pub use digest::{Digest, Hasher, InvalidDigest, LayerId, RootfsId};
pub use image::{Image, ImageConfig, ImageInputs, LockedImage, Member};
pub use inputs::{
    Exchange, Found, Host, RecordedEnvironment, RecordedLayer, Resumed, RunInputs, Slice, Snapshot, Taken,
};
pub use listing::first_of;
pub use lock::{ACTION, IMAGE, Lock, LockError, LockedAction, LockedLayer, Package, STEPS};
pub use pin_request::{Coverage, EVERY_PACKAGE, Manager, PinName, PinRequest, Versions};
pub use record::{Annotation, Level, Outcome, RecordError, Repeats, RunId, RunRecord, StepRecord};
pub use step_pins::{Download, SOURCE, StepPins, normalised};
pub use stored_step::StoredStep;
pub use test_report::{TestReport, TestResult};
