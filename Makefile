# Each target installs the Debian packages that it needs. None of them is a kernel.
RUN_PACKAGES := gcc libc6-dev kmod passt qemu-system-x86
KERNEL_PACKAGES := bc bison flex kmod libelf-dev patch xz-utils
TEST_PACKAGES := acl attr binutils btrfs-progs busybox-static ca-certificates containerd \
	containernetworking-plugins dosfstools dpdk-dev e2fsprogs erofs-utils \
	fio git iperf3 iproute2 iptables libacl1-dev libc6-i386 libcap-ng-dev libdevmapper1.02.1 libseccomp-dev libslirp0 \
	netavark openssl perl podman procps qemu-utils skopeo socat sqlite3 squashfs-tools strace systemd udev xfsprogs xorriso
HOSTS_PACKAGES := bochs bochs-term bochsbios bsdutils isolinux syslinux-common vgabios zstd
CLOUD_PACKAGES := acpica-tools dosfstools dpkg-dev fdisk g++ mmdebstrap mtools nasm openssh-client qemu-utils uuid-dev
BENCH_PACKAGES := busybox-static containerd containernetworking-plugins dpdk-dev e2fsprogs iproute2
# Other projects' daemons, to test the vhost-user frontend against, and a file system test suite.
TEST_CRATES := pjdfstest vhost-device-vsock virtiofsd

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARGET := x86_64-unknown-linux-gnu
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
KERNEL_TOOLS := $(TARGET_DIR)/kernel-tools
# Given the name of a file that git tracks, this would take it for source code. Linux's build tools
# use the types of the C library.
CHECKPATCH := '$(KERNEL_TOOLS)/checkpatch.pl' --no-tree --strict --no-signoff --quiet \
	--ignore FILE_PATH_CHANGES,CAMELCASE,PREFER_KERNEL_TYPES
LOOM := RUSTFLAGS='--cfg loom' CARGO_TARGET_DIR='$(TARGET_DIR)/loom'
# Every tracked file that ends in .sh or whose first line names a shell.
SHELL_SCRIPTS = $(sort $(shell git ls-files '*.sh'; git grep -n '^.!/.*sh$$' | sed -n 's/:1:.*//p'))

GUEST_BENCHES := cloud images io memory migration packets pods scale shares snapshots start timers vsock

# The parts that `make test-all` runs, and the lengths of two of them. See CONTRIBUTING.md.
ALL_PARTS := quick matrix exotic hosts cluster long soak fuzz
PARTS := $(ALL_PARTS)
SOAK_SECONDS := 600
FUZZ_SECONDS := 10
GUEST_PARTS := $(filter-out fuzz,$(PARTS))

.PHONY: run test test-all test-tools generate lint bench dist

run:
	@.ci/install-packages $(RUN_PACKAGES) >&2
	cargo run --locked --release --no-default-features --features cli --bin ringlet -- run -- uname -a

test:
	@$(MAKE) --no-print-directory test-all PARTS=quick

# The guest tests of all chosen parts share one run, so that the soak overlaps with the others.
test-all: export RINGLET_TEST_PARTS := $(GUEST_PARTS)
test-all: export RINGLET_TEST_SOAK_SECONDS := $(SOAK_SECONDS)
test-all: $(if $(GUEST_PARTS),test-tools)
ifneq ($(filter-out $(ALL_PARTS),$(PARTS)),)
	$(error PARTS takes any of: $(ALL_PARTS))
endif
ifneq ($(filter exotic,$(PARTS)),)
	tests/build-release '$(TARGET_DIR)/release-0.1'
endif
ifneq ($(filter hosts,$(PARTS)),)
	@$(MAKE) --no-print-directory dist
endif
ifneq ($(filter quick,$(PARTS)),)
	for patch in kernel-patches/*/*.patch; do $(CHECKPATCH) - < "$$patch" || exit; done
	$(LOOM) cargo test --locked --package ringlet-test-driver --test loom
	cargo test --locked --workspace
else ifneq ($(GUEST_PARTS),)
	cargo test --locked --workspace --test guests
endif
ifneq ($(filter fuzz,$(PARTS)),)
	@.ci/install-packages g++
	cargo install --quiet --locked --debug --root '$(TARGET_DIR)/peers' cargo-fuzz
	PATH='$(abspath $(TARGET_DIR))/peers/bin':"$$PATH" tests/fuzz-each $(FUZZ_SECONDS)
endif

test-tools:
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) $(TEST_PACKAGES)
	cargo install --quiet --locked --debug --root '$(TARGET_DIR)/peers' $(TEST_CRATES)
	tests/fetch-kernel-tools '$(KERNEL_TOOLS)'
	tests/fetch-qemu '$(TARGET_DIR)/peers/qemu'
	tests/fetch-registry '$(TARGET_DIR)/peers/registry'
	tests/fetch-engines '$(TARGET_DIR)/peers/engines'
ifneq ($(filter exotic,$(PARTS)),)
	@.ci/install-packages dbus-user-session
	tests/fetch-docker '$(TARGET_DIR)/peers/docker'
endif
ifneq ($(filter hosts,$(PARTS)),)
	@.ci/install-packages $(HOSTS_PACKAGES) $(CLOUD_PACKAGES)
	tests/build-firmware '$(TARGET_DIR)/peers/firmware'
	tests/make-cloud-image '$(TARGET_DIR)/peers/cloud'
	tests/fetch-old-kernel '$(TARGET_DIR)/peers/linux-6.1'
endif
ifneq ($(filter cluster,$(PARTS)),)
	tests/fetch-kubernetes '$(TARGET_DIR)/peers/kubernetes'
endif

# docs/openapi.json and the help of the key=value flags, from the types in vmm/src/config.
generate:
	RINGLET_GENERATE=1 cargo test --locked --workspace --lib generated_

lint:
	@.ci/install-packages $(RUN_PACKAGES) git shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo check --locked --package ringlet --no-default-features
	cargo check --locked --package ringlet --no-default-features --features api
	cargo check --locked --package ringlet --no-default-features --features containers
	cargo check --locked --package ringlet --no-default-features --features images
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps
	shellcheck $(SHELL_SCRIPTS)

# Every figure of docs/performance.md. BENCH_FLAGS=--hardware has guests use this machine's KVM.
bench:
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) $(BENCH_PACKAGES) $(CLOUD_PACKAGES)
	tests/build-firmware '$(TARGET_DIR)/peers/firmware'
	tests/make-cloud-image '$(TARGET_DIR)/peers/cloud'
	cargo bench --locked --no-fail-fast $(addprefix --bench ,$(GUEST_BENCHES)) -- $(BENCH_FLAGS)
	cargo bench --locked

# A source package, and a tarball and a .deb with static programs and Ringlet's kernel.
dist:
	@.ci/install-packages gcc libc6-dev git $(KERNEL_PACKAGES)
	RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --target $(TARGET) --package ringlet --bins
	.ci/make-packages $(VERSION) '$(TARGET_DIR)/$(TARGET)/release' dist
