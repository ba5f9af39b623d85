//! Imports go one way: no file of `src/` depends on a file that depends on it.
//!
//! A file depends on another if it names an item that the other defines, in a `use` line or in a path.
//! Re-exports are followed to the definition. Unit tests do not count.
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod modules;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use modules::Crate;

/// For each file, the files that it depends on, with one of the names that it takes from each.
type Graph = BTreeMap<PathBuf, BTreeMap<PathBuf, String>>;

/// The shortest way from `start` back to itself, without its last step.
fn cycle_through<'a>(graph: &'a Graph, start: &'a Path) -> Option<Vec<&'a Path>> {
    let mut reached = BTreeSet::new();
    let mut ways = VecDeque::from([vec![start]]);
    while let Some(way) = ways.pop_front() {
        for next in graph[way[way.len() - 1]].keys() {
            if next == start {
                return Some(way);
            }
            if reached.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

/// One line for each cycle in the crate whose root file is `root`.
fn cycles(root: &Path) -> BTreeSet<String> {
    let graph = Crate::read(root).dependencies();
    let describe = |mut cycle: Vec<&Path>| {
        let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap();
        cycle.rotate_left(first);
        let steps = cycle.iter().zip(cycle.iter().cycle().skip(1)).map(|(&from, &to)| {
            let name = from.strip_prefix(root.parent().unwrap()).unwrap().display();
            format!("{name} takes {} from ", graph[from][to])
        });
        String::from_iter(steps) + "the first"
    };
    graph.keys().filter_map(|file| cycle_through(&graph, file)).map(describe).collect()
}

#[test]
fn no_file_is_in_an_import_cycle() {
    let found = ["src/lib.rs", "src/bin/ringloop/main.rs"].map(|root| cycles(root.as_ref()));
    let lines = Vec::from_iter(found.into_iter().flatten());
    assert!(lines.is_empty(), "\n{}", lines.join("\n"));
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let cycles_with = |text: &str| {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("facade")).unwrap();
        let files = [
            ("lib.rs", "mod b; mod facade; pub use facade::*;"),
            ("facade/mod.rs", "mod a; mod leaf; pub use a::A as Renamed; pub use leaf::Leaf;"),
            ("facade/a.rs", "use crate::b::B; pub struct A(B);"),
            ("facade/leaf.rs", "pub struct Leaf;"),
            ("b.rs", &format!("pub struct B; {text}")),
        ];
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        Vec::from_iter(cycles(&directory.path().join("lib.rs")))
    };
    for text in [
        "use crate::facade::Renamed;",
        "use super::Renamed;",
        "use crate::facade::{self}; fn f(_: facade::Renamed) {}",
        "use crate::facade::*; fn f(_: Renamed) {}",
        "fn f() { use crate::Renamed; }",
        "fn f() { assert!(crate::Renamed::holds()); }",
        "mod inner { use super::super::Renamed; }",
    ] {
        assert_eq!(cycles_with(text), ["b.rs takes A from facade/a.rs takes B from the first"], "{text}");
    }
    for text in ["use crate::facade::{self, Leaf};", "#[cfg(test)] mod tests { use crate::Renamed; }"] {
        assert_eq!(cycles_with(text), [""; 0], "{text}");
    }
}
