# Needs the two Secrets and the ConfigMap under `volumes`; docs/kubernetes.md makes them.
#
# The apiserver reaches admission webhooks through these pods, so they must start without asking one.
# That is why they are in kube-system, which a webhook that fails closed must exempt.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tunnelpool-egress
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tunnelpool-watch-nodes
rules:
  - apiGroups: ['']
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tunnelpool-watch-nodes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tunnelpool-watch-nodes
subjects:
  - kind: ServiceAccount
    name: tunnelpool-egress
    namespace: kube-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tunnelpool-egress
  namespace: kube-system
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: tunnelpool-egress }
  template:
    metadata:
      labels: { app: tunnelpool-egress }
    spec:
      serviceAccountName: tunnelpool-egress
      priorityClassName: system-cluster-critical
      # Longer than --linger-seconds and --drain-seconds together.
      terminationGracePeriodSeconds: 30
      # The pods must run where the apiserver reaches them without a tunnel.
      nodeSelector:
        node-role.kubernetes.io/control-plane: ''
      tolerations:
        - { key: node-role.kubernetes.io/control-plane, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: tunnelpool-egress }
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: egress
          image: tunnelpool-egress:0.2.0
          args:
            - --listen=:8131
            - --status=:8132
            - --tls-cert=/etc/egress/tls/tls.crt
            - --tls-key=/etc/egress/tls/tls.key
            - --client-ca=/etc/egress/tls/ca.crt
            - --ssh-user=tunnel
            - --ssh-key=/etc/egress/ssh/key
            - --known-hosts=/etc/egress/hosts/known_hosts
          ports:
            - { name: egress, containerPort: 8131 }
            - { name: status, containerPort: 8132 }
          readinessProbe:
            httpGet: { path: /readyz, port: status }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /livez, port: status }
            timeoutSeconds: 5
            failureThreshold: 6
          # For up to 500 nodes. docs/kubernetes.md has the figures for more.
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 768Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/egress/tls, readOnly: true }
            - { name: ssh, mountPath: /etc/egress/ssh, readOnly: true }
            - { name: hosts, mountPath: /etc/egress/hosts, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: egress-tls, defaultMode: 288 } # 0440
        - name: ssh
          secret: { secretName: egress-ssh, defaultMode: 288 }
        - name: hosts
          configMap: { name: egress-known-hosts }
---
apiVersion: v1
kind: Service
metadata:
  name: tunnelpool-egress
  namespace: kube-system
spec:
  selector: { app: tunnelpool-egress }
  ports:
    - { name: egress, port: 8131, targetPort: egress }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tunnelpool-egress
  namespace: kube-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: tunnelpool-egress }
