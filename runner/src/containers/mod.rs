//! Images, and what asks for them.
