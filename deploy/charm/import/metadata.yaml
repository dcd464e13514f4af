name: cmr-gateway-import
summary: Lets an application's machines reach what another cloud exports
description: |
  On each machine of the application that it is integrated with, it runs an importer for that machine alone.
  The exported hosts then answer there under their own names, IPs and ports.
subordinate: true
assumes:
  - juju >= 3.6
resources:
  binary:
    type: file
    filename: cmr-gateway
    description: The cmr-gateway program, statically linked for the machines' architecture.
requires:
  juju-info:
    interface: juju-info
    scope: container
peers:
  replicas:
    interface: cmr_gateway_import_replicas
