//! The build's steps and its cache, on a toy tree. The real kernel is built for the guest tests.

use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::*;

const MAKEFILE: &str = "VERSION = 6
PATCHLEVEL = 12
tinyconfig:\n\techo CONFIG_TINY=y > .config
olddefconfig:\n\tsed -i /UNKNOWN/d .config
vmlinux:\n\t@echo '  CC      main.o'; cp main.c vmlinux
";

const RECIPE: Recipe = Recipe {
    side: "guest",
    architecture: Architecture::X86_64,
    series: "[aarch64]\ntwo.patch\n[all]\none.patch\n",
    config: "# A comment\nCONFIG_A=y\n# CONFIG_B is not set\n[aarch64]\nCONFIG_UNKNOWN=y\n",
    target: "vmlinux",
    patches: &[
        ("one.patch", "--- a/main.c\n+++ b/main.c\n@@ -1 +1 @@\n-stock\n+patched\n"),
        ("two.patch", "no patch"),
    ],
};

fn toy_tree() -> (tempfile::TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let tree = directory.path().join("-a: tree");
    fs::create_dir(&tree).unwrap();
    fs::write(tree.join("Makefile"), MAKEFILE).unwrap();
    fs::write(tree.join("main.c"), "stock\n").unwrap();
    (directory, tree)
}

/// Returns the image's contents, and the files compiled.
fn build(recipe: &Recipe, source: &Path) -> Result<(String, Vec<String>)> {
    let mut compiled = Vec::new();
    let cache = source.with_file_name("cache");
    let image = recipe.build(&Source::new(Some(source))?, &cache, &mut |progress| {
        if let Progress::Compiling(file) = progress {
            compiled.push(file.to_owned());
        }
    })?;
    assert!(!cache.join("build.partial").exists());
    Ok((fs::read_to_string(image).unwrap(), compiled))
}

#[test]
fn patches_a_copy_and_rebuilds_only_when_an_input_changes() {
    let (_directory, tree) = toy_tree();
    assert_eq!(build(&RECIPE, &tree).unwrap(), ("patched\n".into(), vec!["main.o".into()]));
    assert_eq!(fs::read_to_string(tree.join("main.c")).unwrap(), "stock\n");
    assert_eq!(build(&RECIPE, &tree).unwrap(), ("patched\n".into(), vec![]));

    assert_eq!(build(&Recipe { series: "", ..RECIPE }, &tree).unwrap().0, "stock\n");
    fs::write(tree.join("new.c"), "").unwrap();
    assert_eq!(build(&RECIPE, &tree).unwrap().1, ["main.o"]);
}

#[test]
fn a_built_kernel_waits_for_no_other_build() {
    let (directory, tree) = toy_tree();
    build(&RECIPE, &tree).unwrap();
    let cache = directory.path().join("cache");
    let _other_build = Workspace::acquire(&cache, "build").unwrap();
    let (sender, result) = mpsc::channel();
    thread::spawn(move || {
        sender.send(RECIPE.build(&Source::Tree(tree.canonicalize().unwrap()), &cache, &mut |_| {}))
    });
    let image = result.recv_timeout(Duration::from_secs(60)).expect("the build waits for the lock");
    assert_eq!(fs::read_to_string(image.unwrap()).unwrap(), "patched\n");
}

#[test]
fn builds_from_a_tarball() {
    let (directory, _) = toy_tree();
    let mut tar = Command::new("tar");
    tar.args(["-czf", "source", "--", "-a: tree"]).current_dir(&directory);
    assert!(tar.status().unwrap().success());
    assert_eq!(build(&RECIPE, &directory.path().join("source")).unwrap().0, "patched\n");
}

#[test]
fn says_what_does_not_fit() {
    let (_directory, tree) = toy_tree();
    let message = |recipe| build(recipe, &tree).unwrap_err().to_string();
    let config = "CONFIG_A=y\nCONFIG_UNKNOWN=y\n# CONFIG_TINY is not set\n";
    let dropped = Recipe { config, ..RECIPE };
    assert!(message(&dropped).ends_with("config: CONFIG_UNKNOWN=y, # CONFIG_TINY is not set"));

    fs::write(tree.join("main.c"), "changed upstream\n").unwrap();
    assert!(message(&RECIPE).starts_with("applying one.patch failed"));

    fs::write(tree.join("Makefile"), MAKEFILE.replace("12", "1")).unwrap();
    assert!(message(&RECIPE).contains("(Linux 6.1) is not the source of Linux 6.12.y"));
}

#[test]
fn the_build_script_names_the_guest_kernel_as_its_recipe_does() {
    assert_eq!(GUEST_NAME, GUEST.name());
}
