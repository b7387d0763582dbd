# podpath on one node, to `kubectl exec` into. Set NODE and IMAGE, and apply rbac.yaml first; docs/pod.md has the steps.
apiVersion: v1
kind: Pod
metadata:
  name: podpath
  namespace: podpath
spec:
  nodeName: NODE
  serviceAccountName: podpath
  hostNetwork: true
  hostPID: true
  tolerations:
    - operator: Exists
  restartPolicy: Never
  # A privileged pod that is forgotten ends after four hours.
  activeDeadlineSeconds: 14400
  terminationGracePeriodSeconds: 1
  containers:
    - name: podpath
      image: IMAGE
      imagePullPolicy: IfNotPresent
      command: [sleep, "14400"]
      env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
      securityContext:
        privileged: true
      resources:
        requests: {cpu: "0", memory: "0"}
        limits: {memory: 1Gi}
      volumeMounts:
        - {name: host, mountPath: /host, readOnly: true}
  volumes:
    - name: host
      hostPath: {path: /}
