use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use protox::prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use protox::prost_reflect::prost_types::source_code_info::Location;
use protox::prost_reflect::prost_types::{FieldDescriptorProto, FileDescriptorProto};

/// Each with its number, which `kv.proto` reserves, and the start of its messages' names.
const INTERNAL_KINDS: [(&str, i32, &str); 3] =
    [("unit", 49, "Unit"), ("get_many", 50, "GetMany"), ("await_keys", 51, "AwaitKeys")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=ringkeep");
    println!("cargo:rerun-if-changed=internal.proto");
    let mut files = protox::compile(
        ["kv", "cluster", "users"].map(|f| format!("ringkeep/v1/{f}.proto")),
        ["."],
    )?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    for file in &mut files.file {
        add_internal_fields(file);
    }
    // It comes after the files that it imports.
    files.file.extend(protox::compile(["internal.proto"], ["."])?.file.pop());
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        // Few writes have a fence, and every operation would be the larger for it.
        .boxed("fence")
        .boxed("collection")
        .boxed("cache_info")
        .boxed("key_events")
        // It holds a password.
        .skip_debug([".ringkeep.v1.PutUserRequest"])
        .codec_path("crate::BoundedCodec")
        .compile_fds(files)?;
    Ok(())
}

/// What nodes add to a public message, without it appearing in the contract.
fn internal_fields(message: &str) -> Vec<FieldDescriptorProto> {
    let field = |name: &str, number, kind: &str| FieldDescriptorProto {
        name: Some(name.into()),
        number: Some(number),
        label: Some(Label::Optional.into()),
        r#type: Some(Type::Message.into()),
        type_name: Some(format!(".ringkeep.internal.{kind}")),
        ..Default::default()
    };
    let kinds = |suffix: &str| {
        let kind = |(name, number, kind)| FieldDescriptorProto {
            oneof_index: Some(0),
            ..field(name, number, &format!("{kind}{suffix}"))
        };
        INTERNAL_KINDS.map(kind).to_vec()
    };
    let scalar = |name, number, kind: Type| FieldDescriptorProto {
        r#type: Some(kind.into()),
        type_name: None,
        ..field(name, number, "")
    };
    match message {
        "Operation" => [kinds("Request"), vec![field("key_events", 101, "KeyEvents")]].concat(),
        "Outcome" => kinds("Response"),
        "DecideRequest" => {
            let label = Some(Label::Repeated.into());
            vec![FieldDescriptorProto { label, ..field("replies", 10, "UnitReply") }]
        }
        "Element" => vec![field("splice", 4, "Splice")],
        "ShardChange" => vec![field("key_events", 4, "KeyEvents")],
        // In the answer to a read of its key: all elements of a small one, as in `collection.rs`, and
        // what its elements count for in a budget.
        "Collection" => {
            vec![scalar("packed", 4, Type::Bytes), scalar("element_bytes", 5, Type::Uint64)]
        }
        _ => Vec::new(),
    }
}

fn add_internal_fields(file: &mut FileDescriptorProto) {
    for (message, at) in file.message_type.iter_mut().zip(0..) {
        for field in internal_fields(message.name()) {
            // The generator looks for each field's comments, by its path in the descriptor.
            let path = vec![4, at, 2, message.field.len() as i32];
            file.source_code_info
                .get_or_insert_default()
                .location
                .push(Location { path, ..Default::default() });
            message.field.push(field);
        }
    }
}
