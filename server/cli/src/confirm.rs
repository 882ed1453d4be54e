//! Shows a risky step's plan, and asks a person whether to take it. A script is never asked.

use std::fs::File;
use std::io::{self, IsTerminal, Write};

use serde_json::Value;

use crate::args::Caution;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, printable_lines};

impl Caution {
    pub fn asks(self) -> bool {
        !self.yes && io::stdin().is_terminal()
    }

    /// Whether anyone reads the plan. One that takes calls to make is skipped otherwise, so that a
    /// script needs no more time or rights than the step itself.
    pub fn needs_plan(self) -> bool {
        self.dry_run || self.asks()
    }
}

/// Prints the result of a dry run. `json` is an object.
pub fn dry_run(mut json: Value, plan: &str, out: Output) -> Result<Exit> {
    json["dry_run"] = true.into();
    let plan = printable_lines(plan.as_bytes());
    out.result(&json, format_args!("{plan}\n\nThis was a dry run; nothing has changed."))?;
    Ok(Exit::Done)
}

pub fn confirm(caution: Caution, plan: &str, question: &str, out: Output) -> Result<()> {
    out.note(format_args!("{plan}\n"));
    if !caution.asks() {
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
