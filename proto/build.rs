use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use protox::prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use protox::prost_reflect::prost_types::source_code_info::Location;
use protox::prost_reflect::prost_types::{FieldDescriptorProto, FileDescriptorSet};

/// Each with its number, which `kv.proto` reserves, and the start of its messages' names.
const INTERNAL_KINDS: [(&str, i32, &str); 2] = [("unit", 49, "Unit"), ("get_many", 50, "GetMany")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=ringkeep");
    println!("cargo:rerun-if-changed=internal.proto");
    let mut files = protox::compile(
        ["kv", "cluster", "users"].map(|f| format!("ringkeep/v1/{f}.proto")),
        ["."],
    )?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    add_internal_kinds(&mut files)?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        // Few writes have a fence, and every operation would be the larger for it.
        .boxed("fence")
        .boxed("collection")
        .boxed("cache_info")
        // It holds a password.
        .skip_debug([".ringkeep.v1.PutUserRequest"])
        .codec_path("crate::BoundedCodec")
        .compile_fds(files)?;
    Ok(())
}

/// Lets nodes' own messages share the routing of public ones, without appearing in the contract.
fn add_internal_kinds(files: &mut FileDescriptorSet) -> Result<(), Box<dyn Error>> {
    let kv = files
        .file
        .iter_mut()
        .find(|file| file.name().ends_with("kv.proto"))
        .ok_or("no kv.proto")?;
    for (message, at) in kv.message_type.iter_mut().zip(0..) {
        let field = |name: &str, number, kind: &str, label: Label| FieldDescriptorProto {
            name: Some(name.into()),
            number: Some(number),
            label: Some(label.into()),
            r#type: Some(Type::Message.into()),
            type_name: Some(format!(".ringkeep.internal.{kind}")),
            oneof_index: (label == Label::Optional).then_some(0),
            ..Default::default()
        };
        let kinds = |suffix: &str| {
            let kind = |(name, number, kind)| {
                field(name, number, &format!("{kind}{suffix}"), Label::Optional)
            };
            INTERNAL_KINDS.map(kind).to_vec()
        };
        let fields = match message.name() {
            "Operation" => kinds("Request"),
            "Outcome" => kinds("Response"),
            "DecideRequest" => vec![field("replies", 10, "UnitReply", Label::Repeated)],
            _ => continue,
        };
        for field in fields {
            // The generator looks for each field's comments, by its path in the descriptor.
            let path = vec![4, at, 2, message.field.len() as i32];
            kv.source_code_info
                .get_or_insert_default()
                .location
                .push(Location { path, ..Default::default() });
            message.field.push(field);
        }
    }
    // It comes after the files that it imports.
    files.file.extend(protox::compile(["internal.proto"], ["."])?.file.pop());
    Ok(())
}
