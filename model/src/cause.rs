//! The part of an error that is worth showing.

/// Returns the message of the innermost error in the chain of sources.
///
/// HTTP clients wrap the useful part, such as "Connection refused", in errors that only repeat the URL.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
