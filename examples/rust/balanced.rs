//! Spreads requests over three instances of a service by each policy, and kills one half-way.
//!
//! The instances are copies of this program. Each registers itself, and answers a connection after
//! a pause. The third has three times the weight; the first is four times as slow.

use std::collections::BTreeMap;
use std::env;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringkeep_client::{Balance, Client, Instances};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tokio::time::sleep;

/// Each instance's weight, and the milliseconds that it takes.
const INSTANCES: [(&str, &str); 3] = [("1", "20"), ("1", "5"), ("3", "5")];
const CALLERS: usize = 20;
const REQUESTS: usize = 600;

#[tokio::main]
async fn main() -> Result<()> {
    let endpoints = env::var("RINGKEEP_ENDPOINTS").unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(endpoints.split(',')).await?;
    if let [service, weight, millis] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        return serve(&client, service, weight.parse()?, Duration::from_millis(millis.parse()?))
            .await;
    }
    use Balance::*;
    for policy in [
        RoundRobin,
        WeightedRoundRobin,
        LeastConnections,
        WeightedLeastConnections,
        Random,
        SourceHash,
    ] {
        compare(&client, policy).await?;
    }
    Ok(())
}

async fn serve(client: &Client, service: &str, weight: u32, effort: Duration) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?.to_string();
    let _listed = client.register(service, &address).weight(weight).await?;
    println!("{address}");
    loop {
        let (mut socket, _) = listener.accept().await?;
        tokio::spawn(async move {
            sleep(effort).await;
            socket.write_u8(1).await
        });
    }
}

/// Returns the instance that answered. One that fails is skipped from then on.
async fn request(instances: &Instances, session: usize) -> Result<String> {
    loop {
        let pick = instances.pick_for(session.to_string()).context("no instance is registered")?;
        match async { TcpStream::connect(pick.address()).await?.read_u8().await }.await {
            Ok(_) => return Ok(pick.address().into()),
            Err(_) => pick.failed(),
        }
    }
}

/// Who answered each session.
async fn load(instances: &Instances) -> Result<BTreeMap<usize, String>> {
    let mut callers = JoinSet::new();
    for caller in 0..CALLERS {
        let instances = instances.clone();
        callers.spawn(async move {
            let mut answers = Vec::new();
            for session in (caller..REQUESTS).step_by(CALLERS) {
                answers.push((session, request(&instances, session).await?));
            }
            Ok(answers)
        });
    }
    let answers: Result<Vec<_>> = callers.join_all().await.into_iter().collect();
    Ok(answers?.into_iter().flatten().collect())
}

async fn start(service: &str, (weight, millis): (&str, &str)) -> Result<(Child, String)> {
    let mut command = Command::new(env::current_exe()?);
    command.args([service, weight, millis]).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let address =
        BufReader::new(child.stdout.take().context("no output")?).lines().next_line().await?;
    Ok((child, address.context("an instance did not start")?))
}

async fn compare(client: &Client, policy: Balance) -> Result<()> {
    let (service, mut started) = (format!("{policy:?}-{}", std::process::id()), Vec::new());
    for instance in INSTANCES {
        started.push(start(&service, instance).await?);
    }
    let instances = client.instances(&service, policy).await?;
    let before = load(&instances).await?;
    started[1].0.kill().await?;
    let after = load(&instances).await?;

    let spread = |answers: &BTreeMap<usize, String>| -> Vec<_> {
        started
            .iter()
            .map(|(_, address)| answers.values().filter(|by| *by == address).count())
            .collect()
    };
    println!("{policy:?}: {:?}, and with the second killed {:?}", spread(&before), spread(&after));
    let stayed = |(session, by): (&usize, &String)| *by == started[1].1 || after[session] == *by;
    ensure!(
        policy != Balance::SourceHash || before.iter().all(stayed),
        "a session moved needlessly"
    );
    Ok(())
}
