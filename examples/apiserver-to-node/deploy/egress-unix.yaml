# For kube-apiserver's --egress-selector-config-file, with the service on the apiserver's own machine.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        uds:
          udsName: /run/tunnelpool/egress.sock
