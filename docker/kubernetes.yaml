# One service on an NVIDIA card. Push the image to your registry and name it below; then:
#   kubectl create secret generic shunter --from-literal=api-key=secret
#   kubectl apply -f docker/kubernetes.yaml
# For AMD or Intel, take the vulkan image, ask for amd.com/gpu or gpu.intel.com/i915, and add the node's render group
# to supplementalGroups. For the CPU, take the cpu image, and leave out the card and --require-gpu.
# The Service is plain HTTP, and only for the cluster's own pods. From outside, this reaches it on loopback:
#   kubectl port-forward service/shunter 8000
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shunter
spec:
  serviceName: shunter
  replicas: 1 # Each replica would have resident tensors of its own.
  selector:
    matchLabels: {app: shunter}
  template:
    metadata:
      labels: {app: shunter}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would add SHUNTER_ variables, from which the options are read.
      terminationGracePeriodSeconds: 310 # Requests in flight have until --timeout.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shunter
          image: shunter:cuda
          args: [serve, --host, 0.0.0.0, --require-gpu]
          env:
            - name: SHUNTER_API_KEY
              valueFrom:
                secretKeyRef: {name: shunter, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # The threads and the memory limit follow these limits.
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: # With --require-gpu it fails once the card is lost, so that the container is restarted.
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/shunter}
            - {name: cache, mountPath: /var/cache/shunter}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: shunter
spec:
  type: ClusterIP
  selector: {app: shunter}
  ports:
    - {name: http, port: 8000, targetPort: http}
