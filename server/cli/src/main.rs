//! The `ringkeep` command: it runs nodes, and is a client for people and scripts.
//!
//! `docs/cli.md` is its reference.

mod args;
mod backup;
mod bench;
mod certs;
mod cluster;
mod confirm;
mod deletion;
mod dev;
mod failure;
mod follow;
mod keys;
mod lock;
mod locks;
mod log;
mod namespaces;
mod output;
mod parse;
mod paths;
mod serve;
mod settings;
mod signal;
mod staged_file;
mod target;
mod transfer;
mod users;
mod watch;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use tokio::runtime::{Builder, Runtime};

use crate::args::{Cli, Command};
use crate::backup::place::Archive;
use crate::cluster::init;
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::settings::Settings;
use crate::target::Target;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Up to this many cores, work stealing costs more than it brings.
const MAX_CORES_FOR_ONE_THREAD: usize = 2;

fn main() -> ExitCode {
    let exit = match parse_arguments() {
        Ok(cli) => {
            let out = Output { json: cli.common.json };
            start(cli, out).unwrap_or_else(|failure| {
                out.error(&failure);
                failure.exit()
            })
        }
        Err(error) => explain_usage(&error),
    };
    ExitCode::from(exit.status())
}

fn parse_arguments() -> clap::error::Result<Cli> {
    Cli::from_arg_matches(&paths::check_all(Cli::command()).try_get_matches()?)
}

/// Prints what the parser stopped for: help, the version, or an error.
fn explain_usage(error: &clap::Error) -> Exit {
    if !error.use_stderr() {
        let _ = error.print();
        return Exit::Done;
    }
    let json = std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json");
    let (out, text) = (Output { json }, error.to_string());
    if json {
        out.error(&Failure::usage(text.trim_start_matches("error: ").trim_end()));
    } else {
        out.note(text.trim_end());
    }
    Exit::Usage
}

fn start(cli: Cli, out: Output) -> Result<Exit> {
    // The S3 client takes the default, and has none otherwise.
    #[expect(deprecated, reason = "the nodes use ring too")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    // COMMAND's environment may hold settings that are not meant for its supervisor.
    let settings = match cli.command {
        Command::Supervise(_) => Settings::default(),
        _ => Settings::load(cli.common.config.clone())?,
    };
    let runtime = runtime(match &cli.command {
        Command::Serve(args) => args.cores(&settings)?,
        Command::Bench(_) => ringkeep_node::available_cores(),
        _ => 1,
    })?;
    let result = runtime.block_on(run(cli, settings, out));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn runtime(cores: usize) -> Result<Runtime> {
    let runtime = if cores > MAX_CORES_FOR_ONE_THREAD {
        Builder::new_multi_thread().worker_threads(cores).enable_all().build()
    } else {
        Builder::new_current_thread().enable_all().build()
    };
    runtime.map_err(|error| Failure::other(format!("cannot start the runtime: {error}")))
}

async fn run(Cli { command, common }: Cli, settings: Settings, out: Output) -> Result<Exit> {
    // Only the flag, since a setting would narrow a restore unasked.
    let named_namespace = common.namespace.clone();
    let mut target = Target::new(common, &settings)?;
    // These run for long and in numbers, as applications do.
    target.is_operator = !matches!(
        command,
        Command::Lock(_) | Command::Watch(_) | Command::Follow(_) | Command::Bench(_)
    );
    match command {
        Command::Dev(args) => {
            dev::run(args, &settings, target.timeout_or(init::DEFAULT_TIMEOUT), out).await
        }
        Command::Serve(args) => serve::run(*args, target.tls_dir, &settings, out).await,
        Command::Cluster(command) => cluster::run(command, &settings, &target, out).await,
        Command::Backup { file, encryption, check } => {
            let archive = Archive::named(&file, encryption, &settings)?;
            match check {
                true => backup::restore::check(&archive, out),
                false => backup::save::run(&archive, &target.admin()?, target.timeout, out).await,
            }
        }
        Command::Restore { file, new_name, encryption, caution } => {
            let archive = Archive::named(&file, encryption, &settings)?;
            backup::restore::run(archive, (named_namespace, new_name), caution, &target, out).await
        }
        Command::Certs(args) => certs::run(args, out),
        Command::User(command) => users::run(command, &target, out).await,
        Command::Key(command) => keys::run(command, &target, out).await,
        Command::Watch(args) => watch::run(args, &target, out).await,
        Command::Lock(args) => lock::run(args, &target, out).await,
        Command::Locks { command } => locks::run(command, &target, out).await,
        Command::Namespace(command) => namespaces::run(command, &target, out).await,
        Command::Supervise(args) => lock::supervisor::run(args, out).await,
        Command::Follow(args) => follow::run(args, &settings, &target, out).await,
        Command::Import(args) => transfer::import(args, &target, out).await,
        Command::Export(args) => transfer::export(args, &target, out).await,
        Command::Bench(args) => bench::run(args, &target, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut visible_commands(), "ringkeep", &mut script);
            output::print(&script).map(|()| Exit::Done)
        }
    }
}

/// The grammar without its hidden commands, which completion scripts would offer.
fn visible_commands() -> clap::Command {
    let all = Cli::command();
    let visible = all.get_subcommands().filter(|command| !command.is_hide_set());
    let top = clap::Command::new("ringkeep").version(env!("CARGO_PKG_VERSION"));
    top.args(all.get_arguments()).subcommands(visible)
}
