//! The .proto files may gain things. Nothing that a release had may go or change.

use std::collections::BTreeSet;
use std::fs;

use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet};

/// A line for each thing that generated code, JSON or the wire depends on.
fn facts(files: &FileDescriptorSet) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    for file in &files.file {
        let scope = format!("{} {}", file.name(), file.package());
        add_types(&scope, &file.message_type, &file.enum_type, &mut facts);
        for service in &file.service {
            facts.extend(service.method.iter().map(|method| {
                let types = (method.input_type(), method.output_type());
                let streams = (method.client_streaming(), method.server_streaming());
                format!("{scope}.{}/{} {types:?} {streams:?}", service.name(), method.name())
            }));
        }
    }
    facts
}

fn add_types(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    facts: &mut BTreeSet<String>,
) {
    for kind in enums {
        let values = kind.value.iter().map(|value| (value.name(), value.number()));
        facts.extend(values.map(|value| format!("{scope}.{} {value:?}", kind.name())));
    }
    for message in messages {
        let scope = format!("{scope}.{}", message.name());
        facts.extend(message.field.iter().map(|field| {
            let oneof = field.oneof_index.map(|index| message.oneof_decl[index as usize].name());
            let kind = (field.label(), field.r#type(), field.type_name(), oneof);
            format!("{scope}.{} = {} {kind:?}", field.name(), field.number())
        }));
        add_types(&scope, &message.nested_type, &message.enum_type, facts);
        facts.insert(scope);
    }
}

/// Messages and fields between nodes travel and are stored by number alone, so they may be renamed.
const INTERNAL_RENAMES: [(&str, &str); 3] =
    [(".Amendment", ".ConfigChange"), (".amendment", ".config_change"), (".Seat", ".ReplicaRef")];

fn with_present_names(fact: String) -> String {
    if !fact.contains(" ringkeep.internal.") {
        return fact;
    }
    INTERNAL_RENAMES.iter().fold(fact, |fact, (old, new)| fact.replace(old, new))
}

fn breaks(released: &FileDescriptorSet, current: &FileDescriptorSet) -> Vec<String> {
    let released: BTreeSet<_> = facts(released).into_iter().map(with_present_names).collect();
    released.difference(&facts(current)).cloned().collect()
}

/// The public files, and those of messages between nodes and of stored formats.
pub fn current() -> FileDescriptorSet {
    let both = [ringkeep_proto::DESCRIPTORS, ringkeep_node::wire::DESCRIPTORS].concat();
    FileDescriptorSet::decode(&both[..]).unwrap()
}

#[test]
fn the_proto_files_keep_all_that_each_release_had() {
    for release in super::RELEASES.iter().map(super::Release::dir) {
        let released = fs::read(release.join(super::DESCRIPTORS)).unwrap();
        let released = FileDescriptorSet::decode(&released[..]).unwrap();
        assert_eq!(breaks(&released, &current()), [""; 0], "since {release:?}");
    }
}

#[test]
fn a_changed_field_is_a_break_and_a_new_one_is_not() {
    let changed = |change: fn(&mut DescriptorProto)| {
        let mut files = current();
        let mut messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
        change(messages.find(|message| message.name() == "GetRequest").unwrap());
        breaks(&current(), &files).len()
    };
    assert_eq!(changed(|get| get.field[0].number = Some(99)), 1);
    assert_eq!(changed(|get| get.field[0].name = Some("other".into())), 1);
    assert_eq!(
        changed(|get| get.field[0].set_type(prost_types::field_descriptor_proto::Type::Bool)),
        1
    );
    assert_eq!(changed(|get| drop(get.field.pop())), 1);
    assert_eq!(changed(|get| get.field.push(Default::default())), 0);
}
