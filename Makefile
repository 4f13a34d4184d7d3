# `make run` and `make bench` can be given ARCH=aarch64 on an x86-64 machine.
NATIVE := $(shell uname -m)
ARCH := $(NATIVE)

# Each target installs the Debian packages that it needs. None of them is a kernel.
RUN_PACKAGES := gcc libc6-dev kmod passt $(if $(filter aarch64,$(NATIVE)),qemu-system-arm,qemu-system-x86)
CROSS_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
KERNEL_PACKAGES := bc bison flex kmod libelf-dev patch xz-utils
# An emulated Arm host has these too.
SCENARIO_PACKAGES := acl attr binutils btrfs-progs busybox-static ca-certificates containerd containernetworking-plugins \
	dosfstools e2fsprogs erofs-utils fio git iperf3 iproute2 iptables kmod mawk netavark openssl passt perl podman procps \
	qemu-utils runc skopeo socat sqlite3 squashfs-tools strace systemd udev xfsprogs xorriso xz-utils zstd
TEST_PACKAGES := $(SCENARIO_PACKAGES) dpdk-dev libacl1-dev libcap-ng-dev libdevmapper1.02.1 libseccomp-dev libslirp0 \
	$(if $(filter x86_64,$(NATIVE)),libc6-i386,libc6-armhf-cross)
HOSTS_PACKAGES := bochs bochs-term bochsbios bsdutils isolinux syslinux-common vgabios
CLOUD_PACKAGES := acpica-tools dosfstools dpkg-dev fdisk g++ mmdebstrap mtools nasm openssh-client qemu-utils uuid-dev
BENCH_PACKAGES := busybox-static containerd containernetworking-plugins dpdk-dev e2fsprogs iproute2
# Other projects' daemons, to test the vhost-user frontend against, and a file system test suite.
TEST_CRATES := pjdfstest vhost-device-vsock virtiofsd

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARM := aarch64-unknown-linux-gnu
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
ARM_DIR := $(abspath $(TARGET_DIR))/$(ARM)
ifneq ($(NATIVE),aarch64)
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER ?= aarch64-linux-gnu-gcc
endif
RINGLET := --locked --release --no-default-features --features cli --bin ringlet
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
ALL_PARTS := quick matrix exotic long soak fuzz $(if $(filter x86_64,$(NATIVE)),hosts cluster arm)
PARTS := $(ALL_PARTS)
SOAK_SECONDS := 600
FUZZ_SECONDS := 10
GUEST_PARTS := $(filter-out fuzz,$(PARTS))

.PHONY: run test test-all test-tools generate lint bench dist cross-tools arm-agent arm-sysroot

ifeq ($(ARCH),$(NATIVE))
run:
	@.ci/install-packages $(RUN_PACKAGES) >&2
	cargo run $(RINGLET) -- run -- uname -a
else ifeq ($(ARCH),aarch64)
run: SYSROOT := $(ARM_DIR)/sysroot
run: arm-agent
	@.ci/install-packages $(RUN_PACKAGES) qemu-system-arm >&2
	.ci/make-sysroot '$(SYSROOT)' arm64 >&2
	cp '$(ARM_DIR)/agent/ringlet-agent' '$(SYSROOT)/init'
	cargo build $(RINGLET) --target $(ARM)
	cargo run $(RINGLET) -- emulate --arch aarch64 --sysroot '$(SYSROOT)' -- '$(ARM_DIR)/release/ringlet' run -- uname -a
else
$(error ARCH is $(NATIVE) or aarch64)
endif

cross-tools:
	@.ci/install-packages gcc libc6-dev $(CROSS_PACKAGES) >&2
	@test -d "$$(rustc --print target-libdir --target $(ARM))" || rustup target add $(ARM)

# The init of an emulated Arm host.
arm-agent: cross-tools
	RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --profile agent --target $(ARM) --package ringlet-agent --features init

arm-sysroot: arm-agent
	.ci/make-sysroot '$(ARM_DIR)/sysroot-tests' arm64 $(SCENARIO_PACKAGES) docker.io libc6-armhf-cross
	cp '$(ARM_DIR)/agent/ringlet-agent' '$(ARM_DIR)/sysroot-tests/init'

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
	@$(MAKE) --no-print-directory dist DIST_ARCHS=$(NATIVE)
endif
ifneq ($(filter arm,$(PARTS)),)
	@$(MAKE) --no-print-directory arm-sysroot
	tests/build-for-arm '$(ARM_DIR)'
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
ifneq ($(wildcard $(if $(filter-out aarch64,$(NATIVE)),$(shell rustc --print target-libdir --target $(ARM)))),)
	@.ci/install-packages $(CROSS_PACKAGES)
	cargo clippy --locked --workspace --all-targets --all-features --target $(ARM) -- -D warnings
else ifneq ($(NATIVE),aarch64)
	@echo 'The Arm build is not checked. For that, run: rustup target add $(ARM)'
endif
	cargo check --locked --package ringlet --no-default-features
	cargo check --locked --package ringlet --no-default-features --features api
	cargo check --locked --package ringlet --no-default-features --features containers
	cargo check --locked --package ringlet --no-default-features --features images
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --no-deps
	shellcheck $(SHELL_SCRIPTS)

# Every figure of docs/performance.md. BENCH_FLAGS=--hardware has guests use this machine's KVM.
ifeq ($(ARCH),$(NATIVE))
bench:
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) $(BENCH_PACKAGES) $(CLOUD_PACKAGES)
	tests/build-firmware '$(TARGET_DIR)/peers/firmware'
	tests/make-cloud-image '$(TARGET_DIR)/peers/cloud'
	cargo bench --locked --no-fail-fast $(addprefix --bench ,$(GUEST_BENCHES)) -- $(BENCH_FLAGS)
	cargo bench --locked
else
bench: HOST_RINGLET := $(abspath $(TARGET_DIR))/release/ringlet
bench: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = benches/run-on-arm $(HOST_RINGLET) $(ARM_DIR)
bench: arm-sysroot
	@.ci/install-packages $(RUN_PACKAGES) $(KERNEL_PACKAGES) qemu-system-arm
	cargo run $(RINGLET) -- kernel build --arch aarch64
	cargo bench --locked --target $(ARM) --bench start --bench vsock -- $(BENCH_FLAGS) "Ringlet's kernel" \
		'Ringlet, patched' 'Library stream, patched' 'Firecracker, patched'
endif

# A source package, and for each architecture a tarball and a .deb with static programs and Ringlet's kernel.
DIST_ARCHS := $(sort $(NATIVE) aarch64)
dist: $(if $(filter-out $(NATIVE),$(DIST_ARCHS)),cross-tools)
	@.ci/install-packages gcc libc6-dev git $(KERNEL_PACKAGES)
	RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --package ringlet --bins \
		$(DIST_ARCHS:%=--target %-unknown-linux-gnu)
	.ci/make-packages $(VERSION) '$(TARGET_DIR)' dist $(DIST_ARCHS)
