# promtool test rules alerts.test.yml
# Each alert is quiet at the first time given, and fires at the second.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="cmr-gateway", instance="gw:17080"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewayDown, eval_time: 2m}
      - alertname: CmrGatewayDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: cmr-gateway, instance: "gw:17080"}
            exp_annotations: {summary: "gw:17080 does not answer."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_controller_healthy{controller="prod"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewayControllerUnreachable, eval_time: 1m}
      - alertname: CmrGatewayControllerUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, controller: prod}
            exp_annotations: {summary: "prod has no healthy address. Run cmr-gateway doctor."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_discharge_failures_total{controller="prod"}'
        values: 3x5 4x5
    alert_rule_test:
      - {alertname: CmrGatewayDischargesFailing, eval_time: 4m}
      - alertname: CmrGatewayDischargesFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, controller: prod}
            exp_annotations: {summary: "A discharge for prod failed. Look for suspended relations in juju status."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_renewals_total{controller="prod", result="failed"}'
        values: 0+4x20
    alert_rule_test:
      - {alertname: CmrGatewayRenewalsFailing, eval_time: 5m}
      - alertname: CmrGatewayRenewalsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, controller: prod, result: failed}
            exp_annotations: {summary: "prod does not renew macaroons, so its relations are stalled."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_controller_addresses{controller="prod", state="unhealthy"}'
        values: 1x40
    alert_rule_test:
      - {alertname: CmrGatewayAddressUnhealthy, eval_time: 20m}
      - alertname: CmrGatewayAddressUnhealthy
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, controller: prod, state: unhealthy}
            exp_annotations: {summary: "An address of prod is failing. Run cmr-gateway doctor."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_service_healthy{service="postgres"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewayServiceDown, eval_time: 1m}
      - alertname: CmrGatewayServiceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, service: postgres}
            exp_annotations: {summary: "postgres has no healthy target. Run cmr-gateway doctor."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_link_open_sessions{link="public"}'
        values: 2 1 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewayLinkDown, eval_time: 2m}
      - alertname: CmrGatewayLinkDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, link: public}
            exp_annotations: {summary: "Link public reaches no hub. Run cmr-gateway doctor."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_site_open_sessions{site="dc1"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewaySiteUnlinked, eval_time: 2m}
      - alertname: CmrGatewaySiteUnlinked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, site: dc1}
            exp_annotations: {summary: "Site dc1 has no link to this hub."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_last_reload_successful{instance="gw:17080"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: CmrGatewayReloadFailed, eval_time: 2m}
      - alertname: CmrGatewayReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "gw:17080"}
            exp_annotations: {summary: "The files on disk are not in force, and a restart may fail. Run cmr-gateway status."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_certificate_expiry_time_seconds{role="tls_cert", name="prod"}'
        values: 2592180x9
    alert_rule_test:
      - {alertname: CmrGatewayCertificateExpiring, eval_time: 2m}
      - alertname: CmrGatewayCertificateExpiring
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, role: tls_cert, name: prod}
            exp_annotations: {summary: "A tls_cert certificate has under 30 days left. Run cmr-gateway check."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_refusals_total{at="prod", reason="max_connections"}'
        values: 0+5x20
    alert_rule_test:
      - {alertname: CmrGatewayLimitReached, eval_time: 5m}
      - alertname: CmrGatewayLimitReached
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, at: prod, reason: max_connections}
            exp_annotations: {summary: "prod keeps refusing callers over limits.max_connections."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_consumers_locked_out{controller="prod"}'
        values: 0 0 1 1 0
      - series: 'cmr_gateway_refusals_total{at="prod", reason="tls"}'
        values: 0+50x4
    alert_rule_test:
      - {alertname: CmrGatewayConsumersLockedOut, eval_time: 1m}
      - alertname: CmrGatewayConsumersLockedOut
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, controller: prod}
            exp_annotations: {summary: "Consumers of prod keep failing, and none gets in. Run cmr-gateway status."}
      - {alertname: CmrGatewayConsumersLockedOut, eval_time: 4m}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_site_unserved_ports{site="dc1"}'
        values: 0 1x5
    alert_rule_test:
      - {alertname: CmrGatewayPortUnserved, eval_time: 2m}
      - alertname: CmrGatewayPortUnserved
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, site: dc1}
            exp_annotations: {summary: "Site dc1 does not serve one of its ports on this hub. Run cmr-gateway status."}

  - interval: 1m
    input_series:
      - {series: 'cmr_gateway_import_open_sessions{import="db"}', values: 2 1 1 0x5}
      - {series: cmr_gateway_importer_names, values: 1 1 1 250x5}
      - {series: cmr_gateway_importer_pool_size, values: 254x8}
    alert_rule_test:
      - {alertname: CmrGatewayImportDown, eval_time: 2m}
      - {alertname: CmrGatewayImporterOutOfAddresses, eval_time: 2m}
      - alertname: CmrGatewayImportDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, import: db}
            exp_annotations: {summary: "Import db reaches no exporter. Run cmr-gateway doctor."}
      - alertname: CmrGatewayImporterOutOfAddresses
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "New names get no address, or soon will not. Run cmr-gateway status."}

  - interval: 1m
    input_series:
      - series: 'cmr_gateway_refusals_total{at="prod", reason="grant_busy"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: CmrGatewayGrantBusy, eval_time: 5m}
      - alertname: CmrGatewayGrantBusy
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, at: prod, reason: grant_busy}
            exp_annotations: {summary: "A consumer of prod keeps asking for more than its share. Run cmr-gateway status."}

  - interval: 1m
    input_series:
      - {series: cmr_gateway_revocations_missing, values: 0 1 0 1x5}
    alert_rule_test:
      - {alertname: CmrGatewayRevocationMissing, eval_time: 2m}
      - alertname: CmrGatewayRevocationMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "The files have lost a revocation, which a new replica would not enforce. Run cmr-gateway status."

  # Pods a and b are replicas, of two releases. Pod c is another gateway, with an export of the same name.
  - interval: 1m
    input_series:
      - {series: 'cmr_gateway_info{pod="a", version="1", gateway_id="east"}', values: 1x10}
      - {series: 'cmr_gateway_info{pod="b", version="2", gateway_id="east"}', values: 1x10}
      - {series: 'cmr_gateway_info{pod="c", version="1", gateway_id="west"}', values: 1x10}
      - {series: 'cmr_gateway_export_open_sessions{pod="a", export="cos"}', values: 0x10}
      - {series: 'cmr_gateway_export_open_sessions{pod="b", export="cos"}', values: 1x5 0x4}
      - {series: 'cmr_gateway_export_open_sessions{pod="c", export="cos"}', values: 1x10}
    alert_rule_test:
      - {alertname: CmrGatewayExportUnlinked, eval_time: 5m}
      - alertname: CmrGatewayExportUnlinked
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, export: cos, gateway_id: east}
            exp_annotations: {summary: "Export cos has no importer."}

  - interval: 1m
    input_series:
      - {series: cmr_gateway_importer_problems, values: 0 1 0 1x6}
      - {series: 'cmr_gateway_export_problems{export="db"}', values: 0 1 0 1x6}
      - {series: 'cmr_gateway_export_service_unready{export="db", service="db/pg"}', values: _ 1 stale 1x6}
      - {series: 'cmr_gateway_access_problems{instance="gw:17080"}', values: 0 1 0 1x6}
    alert_rule_test:
      - {alertname: CmrGatewayImportedServicesWrong, eval_time: 4m}
      - {alertname: CmrGatewayExportNotListed, eval_time: 4m}
      - {alertname: CmrGatewayAccessStoreFailing, eval_time: 4m}
      - alertname: CmrGatewayImportedServicesWrong
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "An imported name has no Service, or one that leads nowhere. Run cmr-gateway status."}
      - {alertname: CmrGatewayExportedServiceUnready, eval_time: 7m}
      - alertname: CmrGatewayExportedServiceUnready
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, export: db, service: db/pg}
            exp_annotations: {summary: "Service db/pg of export db has no ready pod."}
      - alertname: CmrGatewayExportNotListed
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, export: db}
            exp_annotations: {summary: "Export db cannot list its cluster's names. Run cmr-gateway status."}
      - alertname: CmrGatewayAccessStoreFailing
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "gw:17080"}
            exp_annotations: {summary: "gw:17080 cannot read or save its revocations. Run cmr-gateway status."}

  - interval: 1m
    input_series:
      - {series: 'up{job="cmr-gateway", instance="gw:17080"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: CmrGatewayAbsent, eval_time: 9m}
      - alertname: CmrGatewayAbsent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: cmr-gateway}
            exp_annotations: {summary: "Nothing scrapes cmr-gateway. Its machine may be down."}

  - interval: 1m
    input_series:
      - {series: 'cmr_gateway_importer_set_up{instance="gw:17080", part="rule"}', values: 1 0 1 0x5}
      - {series: 'cmr_gateway_importer_set_up{instance="gw:17080", part="dns"}', values: 1x8}
    alert_rule_test:
      - {alertname: CmrGatewayImporterNotSetUp, eval_time: 4m}
      - alertname: CmrGatewayImporterNotSetUp
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "gw:17080", part: rule}
            exp_annotations: {summary: "The rule for imports does not work on gw:17080. Run cmr-gateway status."}
