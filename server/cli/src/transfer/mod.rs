//! `import` and `export`, and the JSON Lines format that they share.

pub mod export;
pub mod import;
pub mod line;
mod reader;

use std::path::Path;

/// Whether a file argument stands for standard input or output.
fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}
