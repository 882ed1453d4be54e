use std::collections::{BTreeMap, BTreeSet};

use ringkeep_proto::v1::CollectionKind::Stream;

use super::*;
use crate::draft::Pace;

fn fresh(key: &Key) -> Draft {
    let mut draft = Draft::new(0);
    draft.pace = Pace::Long;
    draft.delete(key.clone());
    draft
}

#[test]
fn a_tree_is_an_ordered_map_and_leaves_no_node_behind() {
    let key = Key { namespace: "".into(), name: "k".into() };
    for seed in crate::seeds(40) {
        let (mut rng, mut model) =
            (fastrand::Rng::with_seed(seed), BTreeMap::<Bytes, Bytes>::new());
        let draft = &mut fresh(&key);
        for _ in 0..60 {
            let mut tree = Tree::load(draft, key.clone(), Stream).unwrap();
            for _ in 0..rng.usize(..40) {
                let name = Bytes::from(rng.u16(..600).to_string().repeat(rng.usize(1..3)));
                let from = rng.u64(..=tree.len());
                let ranks = from..from + rng.u64(..=tree.len()).min(1 << rng.u8(..9));
                let in_range = model.clone().into_iter().take(ranks.end as usize);
                let in_range = Vec::from_iter(in_range.skip(from as usize)).into_iter();
                assert!(tree.items(draft, ranks.clone()).unwrap().into_iter().eq(in_range.clone()));
                let expected =
                    (model.range(..name.clone()).count() as u64, model.get(&name).cloned());
                assert_eq!(tree.find(draft, &name).unwrap(), expected);
                match rng.u8(..60) {
                    0 => {
                        in_range.for_each(|(name, _)| _ = model.remove(&name));
                        tree.remove_ranks(draft, ranks).unwrap();
                    }
                    1..12 => {
                        model.remove(&name);
                        tree.remove(draft, &name).unwrap();
                    }
                    size => {
                        let value = Bytes::from(vec![size; if size == 12 { 150 } else { 2 }]);
                        tree.insert(draft, &name, &value).unwrap();
                        model.insert(name, value);
                    }
                }
            }
            assert_eq!(tree.len(), model.len() as u64);
            tree.save(draft, Vec::new(), 0);
            let stored = draft.all(&key, Stream).unwrap();
            let nodes = stored
                .iter()
                .map(|(name, node)| Node::parse(node.slice(if name.is_empty() { 8 } else { 0 }..)));
            let (leaves, inner): (Vec<Node>, Vec<Node>) = nodes.flatten().partition(Node::is_leaf);
            let in_leaves: u64 = leaves.iter().map(Node::count).sum();
            assert_eq!(in_leaves, model.len() as u64, "seed {seed}");
            let children = inner.iter().flat_map(Node::children).map(|child| name_of(child.id));
            let names = stored.iter().map(|(name, _)| name.clone()).filter(|name| !name.is_empty());
            assert_eq!(BTreeSet::from_iter(names), BTreeSet::from_iter(children), "seed {seed}");
            assert_eq!(draft.collection(&key, Stream).unwrap().length, stored.len() as u64);
        }
    }
}

#[test]
fn fuzzed_pages_give_an_error_or_a_result_and_never_a_panic() {
    let key = Key { namespace: "".into(), name: "k".into() };
    for seed in crate::seeds(500) {
        let (mut rng, draft) = (fastrand::Rng::with_seed(seed), &mut fresh(&key));
        let mut tree = Tree::new(key.clone(), Stream);
        (0..200u8).for_each(|n| tree.insert(draft, &[n], b"v").unwrap());
        tree.save(draft, Vec::new(), 0);
        let (name, page) = rng.choice(draft.all(&key, Stream).unwrap()).unwrap();
        let mut page = page.to_vec();
        let at = rng.usize(..page.len());
        page[at] = rng.u8(..);
        let collection = draft.collection(&key, Stream).unwrap();
        draft.put_elements(&key, collection, [Element::new(name, Some(page.into()))]);
        let ran = Tree::load(draft, key.clone(), Stream).and_then(|mut tree| {
            tree.insert(draft, &[rng.u8(..)], b"w")?;
            tree.remove_ranks(draft, 50..120)?;
            tree.items(draft, 10..300)
        });
        assert!(matches!(ran, Ok(_) | Err(Stop::Refused(_))), "seed {seed}");
    }
}
