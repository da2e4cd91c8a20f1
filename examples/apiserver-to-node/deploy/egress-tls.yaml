# For kube-apiserver's --egress-selector-config-file, with replicas of the service behind one address.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        tcp:
          # An address that the apiserver can reach, and that the service's certificate names.
          url: https://egress.example:8131
          tlsConfig:
            caBundle: /etc/kubernetes/egress/ca.crt
            clientCert: /etc/kubernetes/egress/client.crt
            clientKey: /etc/kubernetes/egress/client.key
