//! What all parts of a run share: its errors and events, the masked log, and the [`Host`] that it runs on.

mod cell_result;
mod error;
mod events;
pub mod glob;
pub mod gpus;
pub mod hardware;
mod host;
pub mod http;
mod interrupt;
mod limits;
mod output;
mod paths;
mod secrets;
mod source_file;
mod step_error;
mod text;
mod trees;

pub use cell_result::CellResult;
pub use error::{Error, RequestSite, Result, blame, check_format};
pub use events::{Event, Reporter};
pub use glob::{Glob, Root};
pub use gpus::{GpuDriver, Gpus, grant};
pub use hardware::Resources;
pub use host::{Host, NetworkOptions};
pub use http::{HTTP, USER_AGENT};
pub use interrupt::Interrupt;
pub use limits::{Limits, Stop};
pub use output::{Log, MIN_SCREENED, Masker, Stream, diagnostics};
pub use paths::{
    ACTIONS, CONTAINER_HOME, EVENT_PATH, HOME, RUNTIME_FOLDER, TEMP, absent_as_none, plain_path,
};
pub use repro_net as net;
pub use secrets::Secrets;
pub use source_file::SourceFile;
pub use step_error::{StepError, StepResult};
pub use text::{decode, listed, read_text};
pub use trees::{FolderKind, existing_place, new_place, store_folder, write_tree};
