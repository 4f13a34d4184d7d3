apiVersion: v1
kind: Service
metadata: { name: web }
spec:
  type: NodePort
  selector: { app: web }
  ports: [{ port: 80, targetPort: 8080, nodePort: 30080 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: web }
spec:
  replicas: 2
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      runtimeClassName: ringlet
      dnsPolicy: Default
      # Each version's pods are spread evenly over the nodes that work.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector: { matchLabels: { app: web } }
          matchLabelKeys: [pod-template-hash]
      # By default, pods wait five minutes for a dead node.
      tolerations:
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 0 }
      volumes: [{ name: site, emptyDir: {} }]
      initContainers:
        - name: init
          image: localhost/busybox:latest
          imagePullPolicy: Never
          command: [sh, -e, /containers.sh, write_page]
          env: [{ name: VERSION, value: one }]
          resources: { limits: { memory: 64Mi } }
          volumeMounts: [{ name: site, mountPath: /site }]
      containers:
        - name: server
          image: localhost/busybox:latest
          imagePullPolicy: Never
          command: [sh, -e, /containers.sh, serve, "8080", /site]
          resources: { limits: { memory: 64Mi } }
          volumeMounts: [{ name: site, mountPath: /site }]
          readinessProbe: { httpGet: { port: 8080 }, timeoutSeconds: 120 }
        - name: sidecar
          image: localhost/busybox:latest
          imagePullPolicy: Never
          command: [sh, -e, /containers.sh, serve, "127.0.0.1:9090", /tmp]
          resources: { limits: { memory: 64Mi } }
