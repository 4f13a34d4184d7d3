# Each target installs the Debian packages that it needs. None of them is a kernel.
RUN_PACKAGES := gcc libc6-dev kmod passt qemu-system-x86
KERNEL_PACKAGES := bc bison flex libelf-dev patch xz-utils
TEST_PACKAGES := acl attr btrfs-progs busybox-static containerd dpdk-dev e2fsprogs erofs-utils fio git iperf3 \
	iproute2 iptables libacl1-dev libcap-ng-dev libseccomp-dev netavark perl podman procps socat \
	sqlite3 squashfs-tools strace xfsprogs
BENCH_PACKAGES := busybox-static dpdk-dev e2fsprogs iproute2
# Other people's daemons, for the tests to try the front end with, and their file system tests.
TEST_CRATES := pjdfstest vhost-device-vsock virtiofsd

NAME := ringlet-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PROGRAMS := ringlet ringlet-oci $(addprefix ringlet-vhost-,blk fs net vsock)
BASH := share/bash-completion/completions
FISH := share/fish/vendor_completions.d
ZSH := share/zsh/site-functions
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
KERNEL_TOOLS := $(TARGET_DIR)/kernel-tools
# Given the name of a file that git tracks, this would take it for source code.
CHECKPATCH := '$(KERNEL_TOOLS)/checkpatch.pl' --no-tree --strict --no-signoff --quiet --ignore FILE_PATH_CHANGES
LOOM := RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR='$(TARGET_DIR)/loom'

.PHONY: run test lint bench dist

run:
	@.ci/install-packages $(RUN_PACKAGES) >&2
	cargo run --locked --release --bin ringlet -- run -- uname -a

test:
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) $(TEST_PACKAGES)
	cargo install --quiet --locked --debug --root '$(TARGET_DIR)/peers' $(TEST_CRATES)
	tests/fetch-kernel-tools '$(KERNEL_TOOLS)'
	for patch in kernel-patches/*/*.patch; do $(CHECKPATCH) - < "$$patch" || exit; done
	$(LOOM) cargo test --locked --package ringlet-test-driver --test loom
	cargo test --locked --workspace

lint:
	@.ci/install-packages $(RUN_PACKAGES) shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked --package ringlet --no-default-features
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps
	shellcheck .ci/run .ci/install-packages tests/fetch-kernel-tools tests/fixtures/zpci/capture

# Every figure of docs/performance.md. BENCH_FLAGS=--hardware has guests use this machine's KVM.
bench:
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) $(BENCH_PACKAGES)
	cargo bench --locked --package ringlet-benches
	cargo bench --locked --package ringlet --bench '*' --no-fail-fast -- $(BENCH_FLAGS)

# A source package for `cargo install`, and the programs ready to run.
dist:
	@.ci/install-packages gcc libc6-dev git
	cargo build --locked --release --package ringlet --bins
	rm -rf dist
	mkdir -p $(addprefix dist/$(NAME)/,bin lib/systemd/system $(BASH) $(FISH) $(ZSH))
	git archive --prefix=$(NAME)-src/ --output=dist/$(NAME)-src.tar.gz HEAD
	cp $(PROGRAMS:%='$(TARGET_DIR)/release/%') dist/$(NAME)/bin/
	cd dist/$(NAME) && for it in $(PROGRAMS); do \
		bin/$$it --man-pages share/man/man1 && bin/$$it --completions bash > $(BASH)/$$it && \
		bin/$$it --completions fish > $(FISH)/$$it.fish && bin/$$it --completions zsh > $(ZSH)/_$$it \
		|| exit; done
	cp vhost-user/systemd/* dist/$(NAME)/lib/systemd/system/
	cp -R --parents README.md CHANGELOG.md LICENSE kernel-patches/LICENSE-GPL-2.0 kernel-patches/README.md docs dist/$(NAME)/
	tar -C dist --owner=0 --group=0 -czf dist/$(NAME)-x86_64-linux.tar.gz $(NAME)
	rm -r dist/$(NAME)
