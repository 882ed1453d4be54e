use ringkeep_proto::v1::{Call, CallBatch, PutRequest};

use super::*;

const LIMIT: usize = 4 << 20;

fn batch(id: u64, value_bytes: usize) -> CallBatch {
    let put = PutRequest { value: vec![id as u8; value_bytes].into(), ..Default::default() };
    let call = Call { id, operation: Some(put.into()), ..Default::default() };
    CallBatch { calls: vec![call], ..Default::default() }
}

/// Feeds `bytes` in random pieces, and checks that memory follows what has arrived.
fn parse(rng: &mut fastrand::Rng, mut bytes: &[u8]) -> Result<Vec<CallBatch>, Error> {
    let (mut parser, mut batches, mut fed) = (Parser::new(LIMIT), Vec::new(), 0);
    while !bytes.is_empty() {
        let longest = bytes.len().min(1 << rng.u32(..12));
        let mut piece = bytes.split_off(..rng.usize(1..=longest)).unwrap();
        fed += piece.len();
        while !piece.is_empty() {
            let frame = parser.feed(&mut piece)?;
            assert!(parser.allocated_bytes() <= 2 * fed);
            if let Some(frame) = frame.filter(|frame| frame.kind == Kind::Message) {
                batches.push(frame.decode()?);
            }
        }
    }
    Ok(batches)
}

#[test]
fn frames_survive_any_split_and_damage_causes_no_panic_or_large_allocation() {
    for seed in 0..2_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sent: Vec<_> = (0..rng.u64(1..6)).map(|id| batch(id, rng.usize(..600))).collect();
        let mut bytes = Vec::new();
        for batch in &sent {
            parser::encode(Kind::Message, batch, &mut bytes);
            parser::encode(Kind::Keepalive, &(), &mut bytes);
        }
        assert_eq!(parse(&mut rng, &bytes), Ok(sent), "seed {seed}");
        for _ in 0..4 {
            let reach = if rng.bool() { 5 } else { bytes.len() };
            bytes[rng.usize(..reach)] = rng.u8(..);
            let _ = parse(&mut rng, &bytes);
        }
    }
}

#[test]
fn too_many_bytes_or_fields_are_refused() {
    let mut rng = fastrand::Rng::with_seed(0);
    let header = |length: usize| [&[0][..], &(length as u32).to_be_bytes()].concat();
    assert_eq!(parse(&mut rng, &header(LIMIT)), Ok(Vec::new()));
    assert_eq!(parse(&mut rng, &header(LIMIT + 1)).unwrap_err().code(), ErrorCode::LimitExceeded);
    // A node may send the parts of a million keys.
    let length = 8 * LIMIT;
    let unknown_fields = [header(length), [0x78, 0].repeat(length / 2)].concat();
    let frame = Parser::new(length).feed(&mut &unknown_fields[..]).unwrap().unwrap();
    assert_eq!(frame.decode::<CallBatch>().unwrap_err().code(), ErrorCode::LimitExceeded);
}

#[tokio::test]
async fn messages_keep_their_order_through_a_socket_that_blocks() {
    let (near, far) = tokio::io::duplex(1_000);
    let ((_, writer), (mut reader, _)) = (split(Box::new(near), 0), split(Box::new(far), LIMIT));
    let outbox = Arc::new(Outbox::default());
    let (for_task, keepalive) =
        (outbox.clone(), Keepalive { has_dialed: true, max_silence: LONG_SILENCE });
    tokio::spawn(async move { for_task.write_to(&writer, keepalive).await });
    for sizes in [[1, 10, 100], [5_000, 1, 5_000], [1, 2 << 20, 1], [1, 1, 1]] {
        for (id, size) in (0..).zip(sizes) {
            outbox.push(batch(id, size), size);
            outbox.flush();
        }
        for (id, size) in (0..).zip(sizes) {
            assert!(reader.message().await == Ok(Some(batch(id, size))));
        }
    }
    assert_eq!(outbox.close(), []);
}

#[tokio::test]
async fn a_silent_connection_is_given_up() {
    let (near, _far) = tokio::io::duplex(1_000);
    let (mut reader, writer) = split(Box::new(near), 0);
    let outbox = Outbox::<()>::default();
    let keepalive = Keepalive { has_dialed: true, max_silence: Duration::from_secs(1) };
    tokio::select! {
        error = outbox.write_to(&writer, keepalive) => assert!(error.message.contains("silent")),
        read = reader.message::<()>() => panic!("{read:?}"),
    }
}
