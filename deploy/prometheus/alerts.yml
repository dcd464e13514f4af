# Example alert rules. They assume a scrape job named cmr-gateway.
groups:
  - name: cmr-gateway
    rules:
      - alert: CmrGatewayDown
        expr: up{job="cmr-gateway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: CmrGatewayAbsent
        expr: absent(up{job="cmr-gateway"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Nothing scrapes {{ or $labels.juju_unit $labels.job }}. Its machine may be down."

      - alert: CmrGatewayControllerUnreachable
        expr: cmr_gateway_controller_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} has no healthy address. Run cmr-gateway doctor."

      - alert: CmrGatewayConsumersLockedOut
        expr: cmr_gateway_consumers_locked_out == 1
        labels: {severity: critical}
        annotations:
          summary: "Consumers of {{ $labels.controller }} keep failing, and none gets in. Run cmr-gateway status."

      - alert: CmrGatewayDischargesFailing
        expr: increase(cmr_gateway_discharge_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A discharge for {{ $labels.controller }} failed. Look for suspended relations in juju status."

      - alert: CmrGatewayRenewalsFailing
        expr: increase(cmr_gateway_renewals_total{result="failed"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} does not renew macaroons, so its relations are stalled."

      - alert: CmrGatewayAddressUnhealthy
        expr: cmr_gateway_controller_addresses{state="unhealthy"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "An address of {{ $labels.controller }} is failing. Run cmr-gateway doctor."

      - alert: CmrGatewayServiceDown
        expr: cmr_gateway_service_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} has no healthy target. Run cmr-gateway doctor."

      - alert: CmrGatewayLinkDown
        expr: cmr_gateway_link_open_sessions == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Link {{ $labels.link }} reaches no hub. Run cmr-gateway doctor."

      - alert: CmrGatewaySiteUnlinked
        expr: cmr_gateway_site_open_sessions == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} has no link to this hub."

      - alert: CmrGatewayPortUnserved
        expr: cmr_gateway_site_unserved_ports > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} does not serve one of its ports on this hub. Run cmr-gateway status."

      - alert: CmrGatewayImportDown
        expr: cmr_gateway_import_open_sessions == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Import {{ $labels.import }} reaches no exporter. Run cmr-gateway doctor."

      - alert: CmrGatewayImporterNotSetUp
        expr: cmr_gateway_importer_set_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.part }} for imports does not work on {{ $labels.instance }}. Run cmr-gateway status."

      - alert: CmrGatewayExportUnlinked
        # Behind a load balancer, an importer links to only one of the replicas.
        expr: >-
          max by (job, gateway_id, export) (
            cmr_gateway_export_open_sessions * ignoring (export, version, gateway_id) group_left (gateway_id) cmr_gateway_info
          ) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Export {{ $labels.export }} has no importer."

      - alert: CmrGatewayImporterOutOfAddresses
        expr: cmr_gateway_importer_table_healthy == 0 or cmr_gateway_importer_names / cmr_gateway_importer_pool_size > 0.45
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "New names get no address, or soon will not. Run cmr-gateway status."

      - alert: CmrGatewayAccessStoreFailing
        expr: cmr_gateway_access_problems > 0 unless cmr_gateway_revocations_missing > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read or save its revocations. Run cmr-gateway status."

      - alert: CmrGatewayReloadFailed
        expr: cmr_gateway_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The files on disk are not in force, and a restart may fail. Run cmr-gateway status."

      - alert: CmrGatewayRevocationMissing
        expr: cmr_gateway_revocations_missing > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The files have lost a revocation, which a new replica would not enforce. Run cmr-gateway status."

      - alert: CmrGatewayCertificateExpiring
        expr: cmr_gateway_certificate_expiry_time_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} certificate has under 30 days left. Run cmr-gateway check."

      - alert: CmrGatewayLimitReached
        expr: rate(cmr_gateway_refusals_total{reason=~"max_.*"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.at }} keeps refusing callers over limits.{{ $labels.reason }}."

      - alert: CmrGatewayGrantBusy
        expr: rate(cmr_gateway_refusals_total{reason="grant_busy"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A consumer of {{ $labels.at }} keeps asking for more than its share. Run cmr-gateway status."

  - name: cmr-gateway-kubernetes
    rules:
      - alert: CmrGatewayImportedServicesWrong
        expr: cmr_gateway_importer_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An imported name has no Service, or one that leads nowhere. Run cmr-gateway status."

      - alert: CmrGatewayExportNotListed
        expr: cmr_gateway_export_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Export {{ $labels.export }} cannot list its cluster's names. Run cmr-gateway status."

      - alert: CmrGatewayExportedServiceUnready
        expr: cmr_gateway_export_service_unready > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Service {{ $labels.service }} of export {{ $labels.export }} has no ready pod."
