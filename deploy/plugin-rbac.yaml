# What the group podpath-users needs for `kubectl podpath --launch-namespace podpath`. Apply rbac.yaml first.
# Whoever may start a privileged pod is root on every node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podpath-launch
  namespace: podpath
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podpath-launch
  namespace: podpath
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podpath-launch}
subjects:
  - {kind: Group, name: podpath-users}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podpath-workloads
rules:
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets], verbs: [get]}
  # For `why from:apiserver`.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podpath-users-workloads
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpath-workloads}
subjects:
  - {kind: Group, name: podpath-users}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podpath-users-names
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpath-names}
subjects:
  - {kind: Group, name: podpath-users}
