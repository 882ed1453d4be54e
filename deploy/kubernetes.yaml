# Three nodes that form a cluster by themselves. Build the image of deploy/Dockerfile, put it where the
# cluster can pull it, and name it below. Then, in any namespace:
#
#   ringkeep certs certs ringkeep
#   kubectl create secret generic ringkeep-tls --from-file=certs/node-ringkeep
#   kubectl apply -f deploy/kubernetes.yaml
#
# Applications reach it at ringkeep:7400, and Redis clients at ringkeep:7500.
apiVersion: v1
kind: Service
metadata:
  name: ringkeep
spec:
  selector: { app: ringkeep }
  ports:
    - { name: grpc, port: 7400 }
    - { name: redis, port: 7500 }
    - { name: http, port: 7600 }
---
# Gives each node a name that outlasts its pod's address.
apiVersion: v1
kind: Service
metadata:
  name: ringkeep-nodes
spec:
  clusterIP: None
  # A node is not ready until it has reached its peers by these names.
  publishNotReadyAddresses: true
  selector: { app: ringkeep }
  ports:
    - { name: grpc, port: 7400 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringkeep
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: ringkeep }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ringkeep
spec:
  serviceName: ringkeep-nodes
  # To grow, raise this, run `ringkeep cluster add`, and then add the new nodes to --peers.
  replicas: 3
  # One at a time, the first would wait for ever to be ready.
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: { app: ringkeep }
  template:
    metadata:
      labels: { app: ringkeep }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      # On fewer than three machines, remove this. One machine's loss then stops shards.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          minDomains: 3
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: { app: ringkeep }
      containers:
        - name: ringkeep
          image: ringkeep:0.2.0
          args:
            - serve
            - --advertise=$(POD).ringkeep-nodes.$(NAMESPACE).svc:7400
            - --peers=ringkeep-0.ringkeep-nodes:7400,ringkeep-1.ringkeep-nodes:7400,ringkeep-2.ringkeep-nodes:7400
            - --tls-dir=/certs
            - --memory=512MiB
            - --log-format=json
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
          # For scheduled backups: RINGKEEP_BACKUP_TO, the AWS_ variables, and
          # RINGKEEP_BACKUP_KEY_FILE=/backup/key, which is the entry "key" of ringkeep-backup-key.
          envFrom:
            - secretRef: { name: ringkeep-backups, optional: true }
          ports:
            - { name: grpc, containerPort: 7400 }
            - { name: redis, containerPort: 7500 }
            - { name: http, containerPort: 7600 }
          # A start replays the log, and on sled reads every record.
          startupProbe:
            httpGet: { path: /livez, port: http, scheme: HTTPS }
            periodSeconds: 2
            failureThreshold: 900
          # A node that repairs itself is silent for up to half a minute.
          livenessProbe:
            httpGet: { path: /livez, port: http, scheme: HTTPS }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http, scheme: HTTPS }
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: { cpu: "1", memory: 1280Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tls, mountPath: /certs, readOnly: true }
            - { name: backup-key, mountPath: /backup, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: ringkeep-tls, defaultMode: 288 } # 0440
        - name: backup-key
          secret: { secretName: ringkeep-backup-key, defaultMode: 288, optional: true }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
