use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;

/// Each path, with the change that made it unless it is a directory.
type Model = BTreeMap<String, Option<Origin>>;

fn change(path: &str, kind: ChangeKind) -> LayerChange {
    LayerChange { path: path.into(), kind, attributes: FileAttributes::default() }
}

fn flatten(tree: &FileTree, dir: DirId, prefix: &str, out: &mut Model) {
    for (name, child) in &tree.dir(dir).children {
        assert!(!matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/'));
        let path = format!("{prefix}{}", String::from_utf8_lossy(name));
        match child.node {
            TreeNode::Dir(below) => {
                flatten(tree, below, &format!("{path}/"), out);
                out.insert(path, None)
            }
            TreeNode::File(origin) | TreeNode::Fifo(origin) | TreeNode::Symlink(origin, _) => {
                out.insert(path, Some(origin))
            }
            TreeNode::Device => None,
        };
    }
}

/// A model of the specification: a layer's whiteouts apply first, wherever they appear in the layer.
fn apply_to_model(model: &mut Model, layer: usize, changes: &[LayerChange]) {
    let below = |path: &str, dir: &str| path.starts_with(&format!("{dir}/"));
    let changes = changes.iter().map(|change| (str::from_utf8(&change.path).unwrap(), &change.kind));
    for (path, kind) in changes.clone() {
        match kind {
            ChangeKind::Whiteout => model.retain(|other, _| other != path && !below(other, path)),
            ChangeKind::Opaque => model.retain(|other, _| !below(other, path)),
            _ => {}
        }
    }
    for (change, (path, kind)) in changes.enumerate() {
        let made = match kind {
            ChangeKind::Directory => None,
            ChangeKind::File { .. } => Some(Origin { layer, change }),
            _ => continue,
        };
        model.retain(|other, _| made.is_none() || !below(other, path));
        model.extend(path.match_indices('/').map(|(slash, _)| (path[..slash].to_owned(), None)));
        model.insert(path.into(), made);
    }
}

fn plain_kinds() -> impl Strategy<Value = ChangeKind> {
    prop::sample::select(vec![
        ChangeKind::Directory,
        ChangeKind::File { bytes: 0 },
        ChangeKind::Whiteout,
        ChangeKind::Opaque,
    ])
}

fn layers(kinds: impl Strategy<Value = ChangeKind>) -> impl Strategy<Value = Vec<Vec<LayerChange>>> {
    let changes = ("[ab](/[ab]){0,2}", kinds).prop_map(|(path, kind)| change(&path, kind));
    prop::collection::vec(prop::collection::vec(changes, 0..6), 1..5)
}

proptest! {
    #[test]
    fn layers_compose_as_the_model_does(layers in layers(plain_kinds())) {
        let (mut tree, mut model) = (FileTree::default(), Model::new());
        for (layer, changes) in layers.iter().enumerate() {
            if let Err(fault) = tree.apply(changes) {
                let is_under_a_file = |inner: &LayerChange| changes.iter().any(|outer| {
                    matches!(outer.kind, ChangeKind::File { .. }) && inner.path.starts_with(&[&outer.path, &b"/"[..]].concat())
                });
                prop_assert!(changes.iter().any(is_under_a_file), "{fault}");
                break;
            }
            apply_to_model(&mut model, layer, changes);
            let mut composed = Model::new();
            flatten(&tree, ROOT, "", &mut composed);
            prop_assert_eq!(&composed, &model);
        }
    }

    #[test]
    fn no_links_give_a_name_that_leaves_its_directory(layers in layers(prop_oneof![
        plain_kinds(),
        "/?((a|b|\\.|\\.\\.)/){0,3}(a|b|\\.\\.)".prop_map(|target| ChangeKind::Symlink { target: target.into() }),
        "[ab](/[ab]){0,2}".prop_map(|target| ChangeKind::HardLink { target: target.into() }),
    ])) {
        let mut tree = FileTree::default();
        layers.iter().for_each(|changes| _ = tree.apply(changes));
        let _ = tree.make_working_dir("/a/../../b/a");
        flatten(&tree, ROOT, "", &mut Model::new());
    }
}

#[test]
fn links_cannot_deepen_a_path_beyond_the_limit() {
    let deep = ["d"; 100].join("/");
    let link = change("link", ChangeKind::Symlink { target: deep.clone().into() });
    let fault =
        FileTree::default().apply(&[link, change(&format!("link/{deep}"), ChangeKind::Fifo)]).unwrap_err();
    assert!(matches!(fault, ImageFault::TooLarge { max: 128, .. }), "{fault}");
}
