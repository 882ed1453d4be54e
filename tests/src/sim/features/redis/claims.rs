//! Claims a key that no one else knows, which must succeed. A repeat of the command would find the
//! key taken and write nothing, so only the reply of the run that took effect is right.

use ringkeep_routing::commit::Shards;

use super::connection::{Connection, Form};
use super::value::Value;

pub async fn work(connection: Connection) {
    let command = format!("SET claim/{:x} 1 NX PX 3000", connection.process.random());
    let (_, replies) = connection.run_one(Form::Single, vec![command.clone()]).await;
    if replies.first() == Some(&Value::Nil) {
        connection.fail(format!("Redis: {command} found the key that only it can have set"));
    }
}
