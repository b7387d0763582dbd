# A namespace that admits pod.yaml, and the rights that give it names from the API. They only read.
apiVersion: v1
kind: Namespace
metadata:
  name: podpath
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podpath
  namespace: podpath
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podpath-names
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods, services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podpath-names
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpath-names}
subjects:
  - {kind: ServiceAccount, name: podpath, namespace: podpath}
