//! Commands that panic, on a real node. They exist only in this crate's test binary.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock, mpsc};
use std::time::Duration;

use ringkeep_node::{Options, Server};
use ringkeep_proto::v1::{self, admin_client::AdminClient};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::panics::is_contained;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use ringkeep_commands::call::{Answer, Call};
use ringkeep_commands::draft::Draft;
use ringkeep_commands::reply::OK;
use ringkeep_commands::table::Command;
use ringkeep_commands::table::Run::Draft as OnDraft;
use ringkeep_routing::WireClient;
use tokio::runtime::Handle;

use crate::table::{self, Row, Run};

static RIVAL: OnceLock<WireClient> = OnceLock::new();

const BUG: &str = "a planted bug";

fn bug() -> Answer {
    std::panic::panic_any(BUG)
}

/// Each is a real command with another name and function.
pub fn faulty_rows() -> &'static [Row] {
    static FAULTY: LazyLock<Vec<Row>> = LazyLock::new(|| {
        let like = |model: &str, name, run| {
            let model = table::all().iter().find(|row| row.command.name == model).unwrap();
            Row { command: Command { name, ..model.command }, run, ..*model }
        };
        let on_draft = |name, run| {
            let row = like("incr", name, Run::Draft);
            Row { command: Command { run: OnDraft(run), ..row.command }, ..row }
        };
        vec![
            on_draft("bug.draft", half_write),
            on_draft("bug.pinned", with_pins),
            like("readonly", "bug.now", Run::Now(|_, _| bug())),
            like("rk.unlock", "bug.later", Run::Later(|_, _| Box::pin(async { bug() }))),
            like("rk.lock", "bug.waiting", Run::Waiting(|_, _, _| Box::pin(async { bug() }))),
        ]
    });
    &FAULTY
}

/// Panics halfway, when it has read its key and changed it.
fn half_write(draft: &mut Draft, call: &Call) -> Answer {
    draft.string(&call.key(1))?;
    draft.update(&call.key(1), "half".into());
    bug()
}

/// Loses to another writer until its transaction has pinned the key, and only then panics.
fn with_pins(draft: &mut Draft, call: &Call) -> Answer {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    // Only a long pass has a thread on which it may wait.
    draft.afford(usize::MAX)?;
    draft.string(&call.key(1))?;
    // It fails in its lane, and then again alone.
    if RUNS.fetch_add(1, Relaxed) % 3 == 2 {
        return bug();
    }
    let put = v1::PutRequest { key: call.args[1].clone(), value: "7".into(), ..Default::default() };
    let outcome = Handle::current().block_on(RIVAL.get().unwrap().forward(put.into()));
    assert_eq!(outcome.error(), None);
    draft.update(&call.key(1), "half".into());
    Ok(OK)
}

async fn expect(wire: &mut BufReader<TcpStream>, dialogue: &[(&str, &str)]) {
    let lines = String::from_iter(dialogue.iter().map(|(command, _)| format!("{command}\r\n")));
    wire.write_all(lines.as_bytes()).await.unwrap();
    for (command, expected) in dialogue {
        let mut reply = String::new();
        wire.read_line(&mut reply).await.unwrap();
        assert!(reply.starts_with(expected), "{command} gave {reply}");
    }
}

#[tokio::test]
async fn a_command_that_panics_fails_alone_and_leaves_nothing_held() {
    let ((fatal, fatal_panics), report) = (mpsc::channel(), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |info| match info.payload_as_str() {
        Some(BUG) if is_contained() => {}
        Some(BUG) => drop(fatal.send(info.to_string())),
        _ => report(info),
    }));

    let dir = tempfile::tempdir().unwrap();
    let options = Options::new(dir.path().join("node"), "127.0.0.1:0".into());
    let resp_listen = Some("127.0.0.1:0".into());
    let mut server = Server::start(Options { resp_listen, ..options }).await.unwrap();
    let ((port, address), member) = (server.take_resp_port().unwrap(), server.member());
    let map = ringkeep_cluster::bootstrap(1, vec![member.clone()], 1, 1).ok();
    let connection = Dialer::default().connect(&member.address, None).await.unwrap();
    AdminClient::new(connection).bootstrap(v1::BootstrapRequest { map }).await.unwrap();
    let client = port.host.client().unwrap().with_timeout(Duration::from_secs(120));
    let put = v1::PutRequest { key: "n".into(), value: "0".into(), ..Default::default() };
    assert_eq!(client.forward(put.into()).await.error(), None);
    RIVAL.set(client.clone()).unwrap();
    tokio::spawn(crate::serve(port));

    const REFUSED: &str = "-ERR the call met a bug, and changed nothing";
    const UNKNOWN: &str = "-UNKNOWN the call met a bug";
    let connect = async || BufReader::new(TcpStream::connect(address).await.unwrap());
    let dialogue = [
        ("INCR n", ":1"),
        ("BUG.DRAFT n", REFUSED),
        ("INCR n", ":2"),
        ("MULTI", "+OK"),
        ("INCR n", "+QUEUED"),
        ("BUG.DRAFT n", "+QUEUED"),
        ("EXEC", REFUSED),
        ("BUG.NOW", REFUSED),
        ("BUG.LATER n", UNKNOWN),
        ("BUG.WAITING n 1000", UNKNOWN),
        ("INCR n", ":3"),
    ];
    expect(&mut connect().await, &dialogue).await;

    // In one lane with commands that are sound.
    let rival =
        async |_| expect(&mut connect().await, &[("BUG.DRAFT n", REFUSED), ("INCR n", ":")]).await;
    futures_util::future::join_all((0..2 * crate::MAX_THREADS).map(rival)).await;
    let get = v1::GetRequest { key: "n".into(), ..Default::default() };
    let got = v1::GetResponse::try_from(client.forward(get.into()).await).unwrap();
    assert_eq!(got.record.unwrap().value, "35");

    expect(&mut connect().await, &[("BUG.PINNED n", REFUSED)]).await;
    // A transaction that may not wait meets no pin.
    let increment = v1::IncrementRequest { key: "n".into(), delta: 1, ..Default::default() };
    let part = Some(v1::TxnRequest { success: vec![increment.into()], ..Default::default() });
    let decide = v1::DecideRequest { attempt: 1, part, ..Default::default() };
    client.call_shard::<v1::DecideResponse>(0, decide.into()).await.unwrap();

    assert_eq!(fatal_panics.try_recv().ok(), None);
}
