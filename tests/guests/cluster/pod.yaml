apiVersion: v1
kind: ConfigMap
metadata: { name: settings }
data: { color: red }
---
apiVersion: v1
kind: Pod
metadata: { name: single }
spec:
  runtimeClassName: ringlet
  dnsPolicy: Default
  nodeSelector: { kubernetes.io/hostname: systemd }
  volumes:
    - { name: site, emptyDir: {} }
    - { name: memory, emptyDir: { medium: Memory } }
    - { name: settings, configMap: { name: settings } }
  initContainers:
    - name: init
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sh, -e, /containers.sh, write_page]
      env: [{ name: VERSION, value: one }]
      volumeMounts: [{ name: site, mountPath: /site, subPath: public }]
  containers:
    - name: server
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sh, -e, /containers.sh, serve, "8080", /site]
      volumeMounts:
        - { name: site, mountPath: /site, subPath: public }
        - { name: memory, mountPath: /memory }
        - { name: settings, mountPath: /settings }
        - { name: settings, mountPath: /etc/color, subPath: color }
      readinessProbe: { httpGet: { port: 8080, path: /index.html }, timeoutSeconds: 120, failureThreshold: 1 }
    - name: sidecar
      image: localhost/busybox:latest
      imagePullPolicy: Never
      command: [sh, -e, /containers.sh, serve, "127.0.0.1:9090", /memory]
      volumeMounts:
        - { name: site, mountPath: /volume }
        - { name: memory, mountPath: /memory }
      readinessProbe:
        exec: { command: [test, -e, /volume/public/index.html] }
        # Each run takes seconds of an emulated CPU.
        periodSeconds: 40
        timeoutSeconds: 120
        failureThreshold: 1
