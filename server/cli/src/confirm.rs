//! Shows a risky step's plan, and asks a person whether to take it. A script is never asked.

use std::fs::File;
use std::io::{self, IsTerminal, Write};

use crate::args::Caution;
use crate::failure::{Failure, Result};
use crate::output::{Output, printable_lines};

pub fn confirm(caution: Caution, plan: &str, question: &str, out: Output) -> Result<()> {
    out.note(format_args!("{plan}\n"));
    if caution.yes || !io::stdin().is_terminal() {
        return Ok(());
    }
    let ask = || -> io::Result<String> {
        // Standard error may be going to a file.
        let (mut terminal, mut answer) =
            (File::options().write(true).open("/dev/tty")?, String::new());
        if out.json || !io::stderr().is_terminal() {
            writeln!(terminal, "{}\n", printable_lines(plan.as_bytes()))?;
        }
        write!(terminal, "{question} [y/N] ")?;
        io::stdin().read_line(&mut answer).map(|_| answer.trim().to_lowercase())
    };
    match ask().as_deref() {
        Ok("y" | "yes") => Ok(()),
        _ => Err(Failure::refused("not_confirmed", "not confirmed; nothing has changed")),
    }
}
