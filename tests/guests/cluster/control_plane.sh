# shellcheck shell=sh
# What the control plane needs before it starts. This runs in the case's own network namespace.

# make_network ADDRESS: makes the switch that the nodes plug into.
make_network() {
    ip link add switch up type bridge
    ip address add "$1/24" dev switch
}

# make_credentials ADDRESS: one key signs everything, and every client is the administrator.
make_credentials() {
    openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem \
        -subj /CN=cluster -addext "subjectAltName=IP:$1" 2> /dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" > tokens.csv
    cat > kubeconfig << END
apiVersion: v1
kind: Config
current-context: test
contexts: [{ name: test, context: { cluster: test, user: admin } }]
users: [{ name: admin, user: { token: "$token" } }]
clusters:
  - name: test
    cluster:
      server: https://$1:6443
      certificate-authority-data: $(base64 -w 0 certificate.pem)
END
}
