use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use protox::prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use protox::prost_reflect::prost_types::{FieldDescriptorProto, FileDescriptorSet};

/// `kv.proto` reserves it in `Operation` and `Outcome`.
const UNIT_FIELD: i32 = 49;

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
    for message in files.file.iter_mut().flat_map(|file| &mut file.message_type) {
        let kind = match message.name() {
            "Operation" => "UnitRequest",
            "Outcome" => "UnitResponse",
            _ => continue,
        };
        message.field.push(FieldDescriptorProto {
            name: Some("unit".into()),
            number: Some(UNIT_FIELD),
            label: Some(Label::Optional.into()),
            r#type: Some(Type::Message.into()),
            type_name: Some(format!(".ringkeep.internal.{kind}")),
            oneof_index: Some(0),
            ..Default::default()
        });
    }
    files.file.extend(protox::compile(["internal.proto"], ["."])?.file);
    // The new fields have no place in any source, and the generator looks for their comments.
    for file in files.file.iter_mut().filter(|file| file.name().ends_with("kv.proto")) {
        let messages = file.message_type.iter().zip(0..);
        let added = messages.filter(|(m, _)| m.field.last().is_some_and(|f| f.name() == "unit"));
        let paths: Vec<_> = added.map(|(m, at)| vec![4, at, 2, m.field.len() as i32 - 1]).collect();
        let locations = &mut file.source_code_info.get_or_insert_default().location;
        for path in paths {
            locations.push(Default::default());
            locations.last_mut().expect("just pushed").path = path;
        }
    }
    Ok(())
}
