name: cmr-gateway
summary: A proxy that makes Juju cross-model relations work across clouds
description: |
  It stands in front of an unmodified offering controller, gives consumers addresses that they can reach,
  and lets through only the calls that a cross-model relation needs. Every unit is a replica.
assumes:
  - juju >= 3.6
resources:
  binary:
    type: file
    filename: cmr-gateway
    description: The cmr-gateway program, statically linked for the machines' architecture.
provides:
  cos-agent:
    interface: cos_agent
    limit: 1
    optional: true
peers:
  replicas:
    interface: cmr_gateway_replicas
