//! Asks a person before a risky step. A script is never asked.

use std::io::{self, IsTerminal, Write};

use crate::args::Caution;
use crate::failure::{Failure, Result};

pub fn confirm(caution: Caution, question: &str) -> Result<()> {
    if caution.yes || !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Ok(());
    }
    let mut answer = String::new();
    let asked =
        write!(io::stderr(), "{question} [y/N] ").and_then(|()| io::stdin().read_line(&mut answer));
    match asked.is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        true => Ok(()),
        false => Err(Failure::refused("not_confirmed", "not confirmed; nothing has changed")),
    }
}
