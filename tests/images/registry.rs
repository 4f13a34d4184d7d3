//! Debian's docker-registry, with TLS and a password, and images that skopeo has pushed.

use std::io::{BufRead, BufReader};
use std::process::Child;

use super::*;

/// Where `tests/fetch-registry` puts it.
const PROGRAM: &str =
    concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/registry/usr/bin/docker-registry");
const PASSWORD: &str = "open:sesame";

struct Registry {
    process: Child,
    address: String,
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Registry {
    /// Its certificate is the usual self-signed one, in `server.crt`.
    fn start(home: &Home) -> Self {
        home.sh(&format!(
            r#"openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.crt -days 1 \
                -subj /CN=registry -addext subjectAltName=IP:127.0.0.1
            perl -e 'print "user:", crypt("{PASSWORD}", q($2y$04$) . "a" x 21 . "e"), "\n"' > passwords"#
        ));
        let config = "version: 0.1
log: {accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: registry}}
auth: {htpasswd: {realm: test, path: passwords}}
http: {addr: '127.0.0.1:0', tls: {certificate: server.crt, key: server.key}}";
        fs::write(home.path("registry.yml"), config).unwrap();
        let mut command = home.command(PROGRAM);
        let spawned = command.args(["serve", "registry.yml"]).stderr(Stdio::piped()).spawn();
        let mut process = spawned.expect("run tests/fetch-registry, as `make test` does");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = log
            .find_map(|line| Some(line.split_once("listening on ")?.1.split_once(',')?.0.into()));
        std::thread::spawn(move || log.count());
        Self { process, address: address.unwrap() }
    }

    fn push(&self, home: &Home, flags: &str, image: &str, name: &str) -> String {
        let name = format!("{}/{name}", self.address);
        let access = format!("--dest-tls-verify=false --dest-creds user:{PASSWORD}");
        home.sh(&format!("skopeo copy -q {access} {flags} oci:{image} docker://{name}"));
        name
    }

    fn trust(&self, home: &Home, certificate: &str) {
        let directory = format!(".config/containers/certs.d/{}", self.address);
        home.sh(&format!("mkdir -p {directory}; cp {certificate} {directory}/ca.crt"));
    }

    fn log_in(&self, home: &Home, flags: &str) {
        home.sh(&format!(
            "skopeo login --tls-verify=false {flags} -u user -p {PASSWORD} {}",
            self.address
        ));
    }
}

#[test]
fn a_pull_needs_trust_and_a_login_of_podman_or_docker() {
    let home = Home::new();
    let registry = Registry::start(&home);
    home.make_image("app");
    let name = registry.push(&home, "", "app", "team/app:1");
    let pull = || home.image(&format!("pull {name}"));
    fails(&mut pull(), &format!("certs.d/{}/ca.crt", registry.address));
    home.sh("openssl req -x509 -newkey rsa:2048 -nodes -keyout other.key -out other.crt -subj /CN=registry");
    registry.trust(&home, "other.crt");
    fails(&mut pull(), "certificate");
    registry.trust(&home, "server.crt");
    fails(&mut pull(), &format!("log in with `docker login {}`", registry.address));

    registry.log_in(&home, "");
    let id = succeeds(&mut pull());
    assert_eq!(home.in_root(&id, "cat name"), "app");
    let by_another_name = name.replace("127.0.0.1", "localhost");
    fails(
        home.image(&format!("pull {by_another_name}")).env("SSL_CERT_FILE", "server.crt"),
        "not valid for name",
    );

    home.sh("rm containers/auth.json");
    registry.log_in(&home, "--authfile .docker/config.json");
    assert_eq!(succeeds(&mut pull()), id);

    let helper = format!(
        r#"#!/bin/sh
        [ "$(cat)" = {} ] && echo '{{"Username": "user", "Secret": "'$SECRET'"}}'"#,
        registry.address
    );
    fs::write(home.path("docker-credential-test"), helper).unwrap();
    fs::write(home.path(".docker/config.json"), "\u{feff}{\"credsStore\": \"test\"}\r\n").unwrap();
    home.sh("chmod +x docker-credential-test");
    let path = format!("/usr/bin:{}", home.0.path().display());
    assert_eq!(succeeds(pull().env("PATH", &path).env("SECRET", PASSWORD)), id);
    fails(pull().env("PATH", &path).env("SECRET", "wrong"), "renew the login in");
}

#[test]
fn formats_platforms_digests_and_shared_layers() {
    let home = Home::new();
    let registry = Registry::start(&home);
    registry.trust(&home, "server.crt");
    registry.log_in(&home, "");
    for name in ["one", "two", "three"] {
        home.make_image(name);
    }
    let one = registry.push(&home, "--format v2s2 --digestfile digest", "one", "app");
    let pinned = format!("{one}@{}", home.sh("cat digest"));
    assert_eq!(home.pull(&one), home.pull(&pinned));
    assert_eq!(home.file_counts(), [1, 3, 0]);

    // The tag moves, and the first layer is there already.
    registry.push(&home, "", "two", "app");
    assert_eq!(home.in_root(&home.pull(&one), "cat name"), "two");
    assert_eq!(home.file_counts(), [2, 5, 0]);
    succeeds(&mut home.image(&format!("rm {pinned}")));
    assert_eq!(home.file_counts(), [1, 3, 0]);

    // These turn the index of a layout into a blob, which a new index points to.
    home.sh(
        r#"ARCH=s390x make-image foreign {} base.tar; cp -r foreign multi; cp three/blobs/sha256/* multi/blobs/sha256
        entry() { sed 's/.*\[//; s/"annotations.*/"platform": {"os": "linux", "architecture": "'$2'"}}/' $1/index.json; }
        nest() {
            type='"mediaType": "application/vnd.oci.image.index.v1+json"'
            printf '{"schemaVersion": 2, %s, "manifests": [%s]}' "$type" "$2" > list
            sum=$(sha256sum < list | cut -c -64); cp list $1/blobs/sha256/$sum
            printf '{"schemaVersion": 2, "manifests": [{%s, "digest": "sha256:%s", "size": %s}]}' \
                "$type" $sum $(wc -c < list) > $1/index.json
        }
        nest multi "$(entry foreign s390x), $(entry three $(dpkg --print-architecture))"
        nest foreign "$(entry foreign s390x)""#,
    );
    let multi = registry.push(&home, "--all --dest-compress-format zstd", "multi", "multi");
    assert_eq!(home.in_root(&home.pull(&multi), "cat name"), "three");
    let foreign = registry.push(&home, "--all", "foreign", "foreign");
    fails(
        &mut home.image(&format!("pull {foreign}")),
        &format!("it is for linux/s390x, and this host needs linux/{NATIVE}"),
    );
    fails(
        &mut home.image(&format!("pull {one}:missing")),
        "\"manifest unknown\"; check the image's name",
    );
}
