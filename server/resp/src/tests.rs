//! Commands that panic, on a real node. They exist only in this crate's test binary.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use ringkeep_node::{Options, Server};
use ringkeep_proto::v1::{self, admin_client::AdminClient};
use ringkeep_routing::dial::Dialer;
use ringkeep_routing::panics::is_contained;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::call::{Answer, Call};
use crate::draft::Draft;
use crate::table::{self, Command, Run};

const BUG: &str = "a planted bug";

fn bug() -> Answer {
    std::panic::panic_any(BUG)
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
    draft.string(&call.key(1))?;
    if RUNS.fetch_add(1, Relaxed) == 2 {
        return bug();
    }
    let put = v1::PutRequest { key: call.args[1].clone(), value: "7".into(), ..Default::default() };
    let runtime = draft.runtime.clone().expect("a script has a thread of its own");
    runtime.block_on(call.send::<v1::PutResponse>(put))?;
    draft.update(&call.key(1), "half".into());
    Ok(crate::reply::OK)
}

/// Each is a real command with another name and function.
pub fn faulty_command(name: &[u8]) -> Option<&'static Command> {
    static FAULTY: LazyLock<Vec<Command>> = LazyLock::new(|| {
        let like = |model: &str, name, run| {
            let (_, model) = table::all().find(|(_, command)| command.name == model).unwrap();
            Command { name, run, ..*model }
        };
        vec![
            like("incr", "bug.draft", Run::Draft(half_write)),
            like("incr", "bug.pinned", Run::Draft(with_pins)),
            like("readonly", "bug.now", Run::Now(|_, _| bug())),
            like("rk.bfdel", "bug.later", Run::Later(|_, _| Box::pin(async { bug() }))),
            like("rk.lock", "bug.waiting", Run::Waiting(|_, _, _| Box::pin(async { bug() }))),
        ]
    });
    FAULTY.iter().find(|command| command.name.as_bytes() == name)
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
        (r#"EVAL "pcall(redis.pcall, 'bug.draft', 'n') return 1" 0"#, REFUSED),
        ("BUG.NOW", REFUSED),
        ("BUG.LATER n", UNKNOWN),
        ("BUG.WAITING n 1000", UNKNOWN),
        ("INCR n", ":3"),
    ];
    expect(&mut connect().await, &dialogue).await;

    // More of them than there are threads, in one lane with commands that are sound.
    let script = r#"EVAL "redis.call('bug.draft', KEYS[1])" 1 n"#;
    let rival = async |_| expect(&mut connect().await, &[(script, REFUSED), ("INCR n", ":")]).await;
    futures_util::future::join_all((0..2 * crate::MAX_THREADS).map(rival)).await;
    let get = v1::GetRequest { key: "n".into(), ..Default::default() };
    let got = v1::GetResponse::try_from(client.forward(get.into()).await).unwrap();
    assert_eq!(got.record.unwrap().value, "35");

    let script = r#"EVAL "redis.call('bug.pinned', KEYS[1])" 1 n"#;
    expect(&mut connect().await, &[(script, REFUSED)]).await;
    // A transaction that may not wait meets no pin.
    let increment = v1::IncrementRequest { key: "n".into(), delta: 1, ..Default::default() };
    let part = Some(v1::TxnRequest { success: vec![increment.into()], ..Default::default() });
    let decide = v1::DecideRequest { attempt: 1, part, ..Default::default() };
    client.call_shard::<v1::DecideResponse>(0, decide.into()).await.unwrap();

    assert_eq!(fatal_panics.try_recv().ok(), None);
}
