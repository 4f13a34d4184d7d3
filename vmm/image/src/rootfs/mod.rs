//! Turns layers into one EROFS file system.
//!
//! A file's contents go to the output as they stream by. Only names and attributes stay in memory,
//! where each layer's tree is laid over that of the layers below. They are written last.

mod erofs;
mod layer;
mod output;
mod tree;

use std::fs::File;
use std::io::{self, Read};

use output::Output;
use tree::{NodeId, Tree};

/// Writes a file system, from the lowest layer up.
pub struct Builder<'a> {
    output: Output<'a>,
    tree: Tree,
    root: NodeId,
}

impl<'a> Builder<'a> {
    /// `file` must be empty.
    pub fn new(file: &'a File) -> io::Result<Self> {
        let mut tree = Tree::default();
        let root = tree.add_implied_directory();
        Ok(Self { output: Output::new(file)?, tree, root })
    }

    /// Reads an uncompressed layer, up to the end of its last entry.
    pub fn add_layer(&mut self, tar: &mut impl Read) -> io::Result<()> {
        let upper = layer::read(tar, self.root, &mut self.tree, &mut self.output)?;
        self.tree.overlay(upper, self.root);
        self.root = upper;
        Ok(())
    }

    /// Writes the directories, the inodes and the superblock.
    pub fn finish(self) -> io::Result<()> {
        erofs::write(&self.tree, self.root, self.output)
    }
}
