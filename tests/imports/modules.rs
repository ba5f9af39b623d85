//! A crate's modules, and what the names in them stand for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

use crate::Graph;

/// No chain of re-exports is longer. Globs can form circles.
const MAX_STEPS: usize = 8;

/// The segments of a path.
type Segments = Vec<String>;

#[derive(Clone)]
enum Meaning {
    /// An item of the module with this index.
    Item(usize, String),
    Module(usize),
    Import(Segments),
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    parent: usize,
    /// A name can have several meanings, under different features or in different namespaces.
    names: HashMap<String, Vec<Meaning>>,
    globs: Vec<Segments>,
    mentions: Vec<Segments>,
}

/// Its root is the first module.
pub struct Crate(Vec<Module>);

impl Crate {
    pub fn read(root: &Path) -> Self {
        let mut this = Self(Vec::new());
        this.add(0, root, root.parent().unwrap(), &parse(root));
        this
    }

    /// Adds a module, whose children's files are in `directory`, and returns its index.
    fn add(&mut self, parent: usize, file: &Path, directory: &Path, items: &[Item]) -> usize {
        let index = self.0.len();
        self.0.push(Module { file: file.into(), parent, ..Module::default() });
        for item in items {
            match item {
                Item::Mod(child) if is_for_tests(&child.attrs) => {}
                Item::Mod(child) => {
                    let name = child.ident.to_string();
                    let below = directory.join(&name);
                    let child = match &child.content {
                        Some((_, items)) => self.add(index, file, &below, items),
                        None => {
                            let flat = below.with_extension("rs");
                            let file = if flat.exists() { flat } else { below.join("mod.rs") };
                            self.add(index, &file, &below, &parse(&file))
                        }
                    };
                    self.0[index].bind(name, Meaning::Module(child));
                }
                item => {
                    if let Some(name) = defined_name(item) {
                        self.0[index].bind(name.clone(), Meaning::Item(index, name));
                    }
                    self.0[index].visit_item(item);
                }
            }
        }
        index
    }

    pub fn dependencies(&self) -> Graph {
        let mut graph = Graph::new();
        for (index, module) in self.0.iter().enumerate() {
            let taken = graph.entry(module.file.clone()).or_default();
            for meaning in module.mentions.iter().flat_map(|path| self.resolve(index, path, MAX_STEPS)) {
                if let Meaning::Item(owner, name) = meaning
                    && self.0[owner].file != module.file
                {
                    taken.entry(self.0[owner].file.clone()).or_insert(name);
                }
            }
        }
        graph
    }

    /// The items and modules that `path` names in the module `from`. A path into an item names that item.
    fn resolve(&self, from: usize, path: &[String], steps: usize) -> Vec<Meaning> {
        let Some((first, rest)) = path.split_first() else { return vec![Meaning::Module(from)] };
        let onward = |meaning| match meaning {
            Meaning::Module(module) => self.resolve(module, rest, steps),
            item => vec![item],
        };
        self.look_up(from, first, steps).into_iter().flat_map(onward).collect()
    }

    fn look_up(&self, index: usize, name: &str, steps: usize) -> Vec<Meaning> {
        let module = &self.0[index];
        let Some(steps) = steps.checked_sub(1) else { return Vec::new() };
        let follow = |meaning: &Meaning| match meaning {
            Meaning::Import(path) => self.resolve(index, path, steps),
            known => vec![known.clone()],
        };
        // A glob's own path is taken not to go through another glob.
        let through = |glob: &Segments| match glob[0] == name {
            true => Vec::new(),
            false => self.resolve(index, &[&glob[..], &[name.into()]].concat(), steps),
        };
        match (name, module.names.get(name)) {
            ("crate", _) => vec![Meaning::Module(0)],
            ("self", _) => vec![Meaning::Module(index)],
            ("super", _) => vec![Meaning::Module(module.parent)],
            (_, Some(meanings)) => meanings.iter().flat_map(follow).collect(),
            (_, None) => module.globs.iter().flat_map(through).collect(),
        }
    }
}

impl Module {
    fn bind(&mut self, name: String, meaning: Meaning) {
        self.names.entry(name).or_default().push(meaning);
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |segment: &syn::Ident| [prefix, &[segment.to_string()]].concat();
        let (path, name) = match tree {
            UseTree::Path(path) => return self.import(&with(&path.ident), &path.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(prefix, tree)),
            UseTree::Glob(_) => return self.globs.push(prefix.into()),
            UseTree::Name(leaf) if leaf.ident == "self" => (prefix.into(), prefix[prefix.len() - 1].clone()),
            UseTree::Name(leaf) => (with(&leaf.ident), leaf.ident.to_string()),
            UseTree::Rename(leaf) => (with(&leaf.ident), leaf.rename.to_string()),
        };
        self.mentions.push(path.clone());
        self.bind(name, Meaning::Import(path));
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() && !is_for_tests(&item.attrs) {
            self.import(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        if let Ok(arguments) = call.parse_body_with(Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated)
        {
            arguments.iter().for_each(|argument| self.visit_expr(argument));
        } else if let Ok(statements) = call.parse_body_with(syn::Block::parse_within) {
            statements.iter().for_each(|statement| self.visit_stmt(statement));
        }
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|it| it == "test")
    })
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}
