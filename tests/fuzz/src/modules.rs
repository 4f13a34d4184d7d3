//! Arbitrary index files of a kernel's modules, and names that a guest asks for.

use arbitrary::{Result, Unstructured};
use ringlet_kernel::module_index::{device_nodes, load_order, modules_with_alias};

pub fn index(input: &mut Unstructured) -> Result<()> {
    let (name, text): (&str, &str) = input.arbitrary()?;
    let aliases = format!("alias {text}");
    drop((load_order(text, name), modules_with_alias(&aliases, name), device_nodes(text)));
    Ok(())
}
